"""The thresholds of the findings, each with its reason. Shares are from 0 to 1.

A node's allowance is the number of CPUs that it may use: its CPU set, or its quota if that is less.
"""

# ---- What is worth reporting

# A run on a busy machine loses a little to anything. So a cause must last MIN_SECONDS, and cost both
# MIN_COST_SECONDS and MIN_COST_SHARE of that time.
MIN_SECONDS = 3.0
MIN_COST_SECONDS = 1.0
MIN_COST_SHARE = 0.15

# ---- When a node is working

#: An idle node uses this many CPUs for its samples, heartbeats and health check.
IDLE_NODE_CPUS = 0.03
#: A node is busy above this many CPUs.
BUSY_CPUS = 0.1
#: Work is steady when a node averages BUSY_CPUS in this many consecutive windows. A health check is too small to fill
#: one window, and connecting or importing is too short to fill them all.
BUSY_WINDOWS = 4
BUSY_WINDOW_SECONDS = 5.0
#: A node's first CPU time in a run goes into starting its server, which takes 0.15 s on a slow machine.
SERVER_START_CPU_SECONDS = 0.4
#: A script is allowed this long to import TensorFlow, which is busy, serial and grows memory in any script.
IMPORT_SECONDS = 8.0
#: A node is saturated from this share of its allowance, or of its usual use. Samples are too coarse to ask for 1.
SATURATED = 0.8
#: A worker that is busy for less than this share of the time is mostly waiting.
WAITING = 0.6
#: A CPU quota or the run queue is named as the cause when it stalled a node for this share of the time.
STALLED_SHARE = 0.25
#: A node that hears only from tfrig receives less than this.
HEARTBEAT_BYTES_PER_SECOND = 8000

# ---- How far a script's stack samples and op traces are trusted

#: A sampled share is judged by the lower bound of its confidence interval, with this z-score.
CONFIDENCE_Z = 1.5
#: Fewer stack samples name no line, even where the counts show how much time there is to explain.
MIN_SAMPLES = 4
#: An op that was traced this often belongs to the training step, and not to the set-up.
STEP_RUNS = 20
#: Less traced time than this holds a few steps at most.
MIN_TRACED_SECONDS = 0.15
#: Input, Python or a wait limits the steps from this share of the time: without it they would be twice as fast.
BOUND_SHARE = 0.5
#: BOUND_SHARE for the lower bound of a sampled share.
SAMPLED_SHARE = 0.4
#: When ops compute for less than this share of the time, a step's time goes into something else.
LITTLE_COMPUTE = 0.35
#: A script that spends this share of the time waiting at one line does nothing else that matters.
ONLY_WAITS_SHARE = 0.75

# ---- not-learning

#: With fewer test examples, a model that has learnt can tie with a guess by chance.
MIN_TEST_EXAMPLES = 20
#: A classifier has learnt if its AUC is this high, though with a rare class it may always predict the commonest one.
MIN_AUC = 0.6
#: A regression has learnt if its squared or absolute error is this much below that of always predicting the mean.
MIN_ERROR_CUT = 0.01

# ---- input-bound, python-bound and retracing

#: A line is named as the cause of a wait for input when it takes this share of the time.
LINE_SHARE = 0.25
#: A wait for input that is longer than the steps themselves counts from this share of the time. It shows only part of
#: the cost: a pipeline also slows the loop's Python, and a distributed iterator waits for the other workers' batches.
INPUT_SHARE = 0.25
#: Fetching a batch that is ready takes up to this long.
MIN_WAIT_SECONDS = 0.002
#: Calling a step from Keras takes up to this long.
MIN_OVERHEAD_SECONDS = 0.01
#: Python that recurs only after this many steps of a worker is a serial phase, and not a part of each step.
SERIAL_PHASE_STEPS = 3
#: Tracing a tf.function twice is usual, and a short last batch or evaluation adds a few traces.
MIN_TRACES = 8
#: With this many traces for each step, the time between the ops goes into retracing.
TRACES_PER_STEP = 0.5

# ---- not-distributed, idle-worker, workers-take-turns and straggler

#: One node did all the work if it did this share. Relaying or serving costs the others a few per cent.
SOLE_SHARE = 0.85
#: A worker is idle below this share of the busiest one's CPU use. Waiting in a synchronous step leaves more.
IDLE_RATIO = 0.15
#: Workers take turns when fewer steps than this run at once, on average. Consecutive steps overlap a little.
ONE_AT_A_TIME = 1.1
#: A straggler has less than this share of its peers' speed. Cores of one cloud machine differ by up to a third.
SLOW_RATIO = 0.6

# ---- ps-imbalance, exchange-bound and large-transfer

#: The busiest ps's traffic over the mean. With two ps tasks, that is three quarters of the traffic on one.
IMBALANCE_RATIO = 1.5
#: Traffic below this does not slow a run, on any link. Heartbeats are a few KiB/s.
MIN_BYTES_PER_SECOND = 1 << 20
#: From this share of a worker's time on, exchange takes longer than compute.
EXCHANGE_SHARE = 0.5
#: A link is full when it is sending or receiving for this share of the time.
FULL_LINK = 0.6
#: Traffic above this multiple of a link's rate must have bypassed the link, as downloads under --online do.
BEYOND_LINK = 1.1
#: A script is exchange-bound when communication takes this share of every worker's time, and they compute little.
#: Scheduling the steps takes some of the rest.
COMMUNICATION_SHARE = 0.4
#: One op is named as the cause of a saturated ps when it takes this share of the time of all its ops.
SOLE_OP_SHARE = 0.4
#: A tensor is large from this size. Smaller ones add up to exchange-bound.
LARGE_BYTES = 16 << 20
#: LARGE_BYTES for a tensor of which the receiver uses only a part.
LARGE_IF_PART_BYTES = 2 << 20
#: A large tensor is reported when it causes this much traffic.
LARGE_BYTES_PER_SECOND = 20 << 20

# ---- serial-phase

#: The steps have paused when they take this many times as long as usual. A noisy machine halves the speed at times.
PAUSE_FACTOR = 2.5
#: The interval between two counts then is at least this many times as long as usual.
LONG_INTERVAL = 1.4

#: CPU use is in a trough below this share of its peak. One of two cores is 0.5.
TROUGH_LEVEL = 0.7
#: A trough lasts at least three samples. Shorter dips come from the scheduler, or from a quota's period.
MIN_TROUGH_SECONDS = 0.3
#: It takes this many troughs to show a period.
MIN_TROUGHS = 3
#: The spacing of the troughs may deviate from the period by this share of it.
PERIOD_SPREAD = 0.35

# ---- slow-start

#: A node is late when it answers this long after the first. Healthy ones differ by under a second.
LATE_SECONDS = 4.0
#: Creating variables eagerly is slow if it costs the ps tasks this much. Connecting and a few variables cost 0.3 s.
PS_SETUP_CPU_SECONDS = 1.0
#: A TensorFlow 1 graph's variables cost the ps tasks less CPU time, but add about 400 bytes each to the graph.
PS_GRAPH_CPU_SECONDS = 0.3
PS_GRAPH_BYTES = 600_000
GRAPH_START_SECONDS = IMPORT_SECONDS + 3
#: If stacks were sampled, they must show this much time going into creating variables.
VARIABLES_SECONDS = 2.0
#: From this much time in creating variables, the session's start counts too. Below it there are only a few variables,
#: which may be slow to initialise but not to create.
GRAPH_VARIABLES_SECONDS = 0.5

# ---- memory-growth and gpu-held-idle

#: Allocators and caches settle within this many bytes.
MIN_GROWTH_BYTES = 64 << 20
#: This many copies of the largest tensor may be in flight or cached.
COPIES_KEPT = 12
#: Fewer are a leak already if the memory grows at a line whose results the script keeps.
COPIES_KEPT_BY_A_LINE = 4
#: A leak goes on to the end, so each quarter of the time has at least this share of the growth. A buffer levels off.
QUARTER_OF_GROWTH = 0.12
#: py-spy gives its samples no times, and those worked out for them are off by about this much.
SAMPLE_TIME_ERROR_SECONDS = 0.3
#: Memory may grow for this long, during the first steps.
WARM_UP_SECONDS = 2.0
#: A node holds a GPU from this much memory. A CUDA context alone takes a few hundred MiB.
GPU_HELD_BYTES = 1 << 30
GPU_IDLE_USE = 0.1
