"""Taking short op traces of all of a script's tasks at once, as often as a small CPU budget allows."""

import re
import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tfrig.common.profile import MAX_TRACE_SECONDS, OpTrace
from tfrig.common.protocol import Answer
from tfrig.common.steps import StepLog
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.scripts.tasks import Task

FIRST_TRACE_SECONDS = 0.4
MIN_TRACE_SECONDS = 0.05
MIN_PAUSE_SECONDS = 0.5
MAX_PAUSE_SECONDS = 30.0
#: Choose a trace's length so that it costs one node this much CPU time.
TARGET_COST_SECONDS = 0.03
#: Choose the pauses so that tracing takes at most this share of a node's time.
CPU_SHARE = 0.008
#: Take this many traces of steps in quick succession, for the sake of short runs. From then on the pauses double.
EARLY_TRACES = 4
#: Costly traces have long pauses from the start. Once these add up to this, each is as long as all before it.
EARLY_SECONDS = 10.0
#: Until the script's steps are counted, trace only this often. Building a model is costly to trace, and says little.
UNCOUNTED_PAUSE_SECONDS = 4.0
#: A trace is this many calls long, so that at least two lie wholly in it.
CALLS_IN_A_TRACE = 3.2
#: Take one extra trace when the steps have become this many times as fast, as they do once a cache() is full.
SPEED_UP = 2.0
#: The steps have paused when none has ended for this long, and for that many calls' time. Counts are up to 0.5 s old.
PAUSED_SECONDS = 0.75
PAUSED_CALLS = 4
#: Take this many traces of such pauses, each this long.
PAUSE_TRACES = 3
PAUSE_TRACE_SECONDS = 0.15
#: After this long without work, trace without pauses. That costs nothing, and shows any op that runs.
IDLE_SECONDS = 2.0
#: Give up after this many failed rounds in a row.
MAX_FAILURES = 3

#: Look up the source lines of this many of each trace's most expensive ops.
OPS_LOOKED_UP = 10
#: The op names in one look-up have at most this many characters, so that the request fits in a pipe.
LOOK_UP_CHARACTERS = 50_000
MAX_LOOK_UPS = 20
#: A script that runs only these ops is polling a variable, such as the global step. That is no progress.
_READING_OP = re.compile(r"ReadVariableOp|VarHandleOp|VariableV2|Identity|Const|NoOp|_\w+")
_TASK_OF_DEVICE = re.compile(r"/job:([^/]+)(?:/replica:\d+)?/task:(\d+)")


class TraceSchedule(NamedTuple):
    """The length of the next round of traces and the pause before it, with the counts that they depend on."""

    trace_seconds: float = FIRST_TRACE_SECONDS
    pause_seconds: float = MIN_PAUSE_SECONDS
    rounds_with_steps: int = 0
    paused_seconds: float = 0  # in all, since the first round with steps

    def after(self, traces: Sequence[OpTrace]) -> "TraceSchedule":
        """Return the schedule that follows a round of traces."""
        cost_seconds = max((trace.cost_seconds for trace in traces), default=0)
        # A costly trace without ops was too large to read, and the next must be shorter. A cheap one saw nothing run.
        if cost_seconds < 10 * TARGET_COST_SECONDS and not any(trace.ops for trace in traces):
            return self._replace(trace_seconds=FIRST_TRACE_SECONDS, pause_seconds=MIN_PAUSE_SECONDS)

        rounds_with_steps = self.rounds_with_steps
        if any(trace.steps for trace in traces):
            rounds_with_steps += 1

        growth = min(2, TARGET_COST_SECONDS / max(cost_seconds, 1e-6))
        trace_seconds = min(MAX_TRACE_SECONDS, max(MIN_TRACE_SECONDS, self.trace_seconds * growth))

        doublings = min(10, max(0, rounds_with_steps - EARLY_TRACES + 1))
        backoff_seconds = MIN_PAUSE_SECONDS * 2**doublings
        if self.paused_seconds >= EARLY_SECONDS:
            backoff_seconds = max(backoff_seconds, self.paused_seconds)
        pause_seconds = max(min(backoff_seconds, MAX_PAUSE_SECONDS), cost_seconds / CPU_SHARE)

        paused_seconds = self.paused_seconds + pause_seconds if rounds_with_steps else self.paused_seconds
        return TraceSchedule(trace_seconds, pause_seconds, rounds_with_steps, paused_seconds)


class Rhythm(NamedTuple):
    """How a script's counted steps are going."""

    call_seconds: float  # the mean time from one call's end to the next's, on one worker
    last_step_at: float

    @classmethod
    def of(cls, logs: Collection[StepLog], workers: int) -> "Rhythm | None":
        """Return the rhythm, or None until a second step has ended."""
        moving = [steps for steps in logs if steps.last.at > steps.first.at]
        if not moving:
            return None
        # A coordinator counts the calls of all workers, which overlap.
        overlap = max(1, workers / len(moving))
        periods = []
        for steps in moving:
            calls = (steps.last.calls - steps.first.calls) or (steps.last.steps or 0) - (steps.first.steps or 0)
            periods.append(overlap * (steps.last.at - steps.first.at) / max(1, calls))
        return cls(max(periods), max(steps.last.at for steps in moving))

    def has_paused(self, now: float) -> bool:
        return now - self.last_step_at > PAUSED_SECONDS + PAUSED_CALLS * self.call_seconds


class Tracer:
    """A background thread that traces the tasks, and records their ops, transfers and variables."""

    def __init__(self, tasks: Sequence[Task], recorder: Recorder) -> None:
        #: When an op was last seen to run, on the run's clock.
        self.op_seen_at = 0.0
        #: When the last round ended in which every running task gave a trace.
        self.traced_at = 0.0
        self._tasks = tasks
        self._recorder = recorder
        self._node_of_task = {f"{task.job}/{task.index}": task.name for task in tasks}
        self._ops_looked_up: set[str] = set()
        self._look_ups = 0
        self._failures_in_a_row = 0
        self._saw_only_a_transfer = False  # whether data was moving in the last round, while no op ran
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Begin no more traces. This does not wait for one that is under way."""
        self._stopping.set()

    def _run(self) -> None:
        """Trace while steps are running, in a few of their pauses, and whenever all tasks are idle or wait for data."""
        schedule = TraceSchedule()
        due_at = 0.0
        first_call_seconds: float | None = None  # the rhythm at the first trace of steps, until the extra trace
        uncounted_due_at = time.monotonic() + UNCOUNTED_PAUSE_SECONDS
        traced_pauses: set[float] = set()  # by the end of the step before each
        workers = sum(task.job == "worker" for task in self._tasks)
        while not self._stopping.wait(0.1):
            running = [task for task in self._tasks if task.is_running and task.job != "evaluator"]
            rhythm = Rhythm.of(self._recorder.profile.steps().values(), workers)
            if all(task.node.idle_seconds() > IDLE_SECONDS for task in running):
                self._trace(running, MAX_TRACE_SECONDS, in_pause=rhythm is not None)
            elif self._saw_only_a_transfer and not self._look_ups:
                # On a slow link, a step's ops run in a moment between long transfers, which spaced traces would miss.
                self._trace(running, MAX_TRACE_SECONDS, in_pause=True)
            elif not rhythm:
                if time.monotonic() >= uncounted_due_at:
                    traces = self._trace(running, FIRST_TRACE_SECONDS, in_pause=False)
                    pause_seconds = max(UNCOUNTED_PAUSE_SECONDS, TraceSchedule().after(traces).pause_seconds)
                    uncounted_due_at = time.monotonic() + pause_seconds
            elif rhythm.has_paused(self._recorder.now()):
                if rhythm.last_step_at not in traced_pauses and len(traced_pauses) < PAUSE_TRACES:
                    traced_pauses.add(rhythm.last_step_at)
                    self._trace(running, PAUSE_TRACE_SECONDS, in_pause=True)
                elif time.monotonic() >= uncounted_due_at:  # to tell the watchdog whether ops still run
                    self._trace(running, PAUSE_TRACE_SECONDS, in_pause=True)
                else:
                    continue
                uncounted_due_at = time.monotonic() + UNCOUNTED_PAUSE_SECONDS
            elif first_call_seconds and SPEED_UP * rhythm.call_seconds < first_call_seconds:
                first_call_seconds = None
                due_at = time.monotonic()
            elif time.monotonic() >= due_at:
                if not schedule.rounds_with_steps:
                    first_call_seconds = rhythm.call_seconds
                seconds = min(MAX_TRACE_SECONDS, max(schedule.trace_seconds, CALLS_IN_A_TRACE * rhythm.call_seconds))
                traces = self._trace(running, seconds, in_pause=False)
                schedule = schedule._replace(trace_seconds=seconds).after(traces)
                due_at = time.monotonic() + schedule.pause_seconds

    def _trace(self, running: Sequence[Task], seconds: float, in_pause: bool) -> list[OpTrace]:
        """Take and record one round of traces. If there can be no more, say why and stop."""
        # Ask the scripts first. A server cannot know that one uses the profiler, and would get in its way.
        if any(answer.script_profiles for answer in _ask_all([task for task in running if task.runs_script])):
            self._give_up(
                "The script takes traces of its own that may reach any task, so tfrig takes no more op traces."
            )
            return []
        answers = _ask_all(running, trace_seconds=seconds)
        problems = [answer.trace_problem for answer in answers if answer.trace_problem]
        self._failures_in_a_row = self._failures_in_a_row + 1 if problems else 0
        if self._failures_in_a_row == MAX_FAILURES:
            self._give_up(f"Ops cannot be traced: {problems[0]}. The run goes on without further traces.")
            return []

        traces = [answer.trace for answer in answers if answer.trace]
        for trace in traces:
            trace.in_pause = in_pause
        no_op_ran = bool(traces) and not any(trace.ops for trace in traces)
        self._saw_only_a_transfer = no_op_ran and any(task.node.receives_data() for task in running)
        self._record(traces, complete=len(traces) == len(running))
        if not traces:
            self._stopping.wait(MIN_PAUSE_SECONDS)
        return traces

    def _give_up(self, reason: str) -> None:
        self._recorder.event("no-traces", None, reason)
        self.stop()

    def _record(self, traces: list[OpTrace], complete: bool) -> None:
        if complete:
            self.traced_at = self._recorder.now()
        if not any(trace.ops or trace.steps or trace.stages for trace in traces):
            return
        ops = [op.op for trace in traces for op in trace.ops]
        only_polls = bool(ops) and all(map(_READING_OP.fullmatch, ops))
        if not only_polls:
            self.op_seen_at = self._recorder.now()
        self._node_of_task |= {trace.task: trace.node for trace in traces if trace.task}  # a script may rename its jobs
        for trace in traces:
            trace.transfers = [
                transfer._replace(target=self._node_of_task.get(transfer.target, transfer.target))
                for transfer in trace.transfers
            ]
        self._recorder.profile.add_traces(traces)
        # Eager calls without a step are a model being built. Ops without any call are a step that outlasts the trace.
        is_training = any(trace.steps for trace in traces) or not any(trace.call_seconds for trace in traces)
        if is_training:
            self._look_up(traces)

    def _look_up(self, traces: list[OpTrace]) -> None:
        """Ask the scripts, which hold the graphs, for the source lines and sizes of new ops, and for the variables."""
        ops = self._new_ops(traces)
        if not ops or self._look_ups >= MAX_LOOK_UPS:
            return
        self._look_ups += 1
        self._ops_looked_up |= {name for name, _ in ops}
        scripts = [task for task in self._tasks if task.runs_script and task.job not in ("ps", "evaluator")]
        answers = [task.node.inspect(ops=ops) for task in scripts]
        weights: dict[str, dict[str, int]] = {}
        for task, answer in zip(scripts, answers, strict=True):
            self._recorder.profile.add_origins(answer.result().origins)
            self._add_variables(weights, task, answer.result())
        if weights:
            self._recorder.set_weights(weights)

    def _new_ops(self, traces: list[OpTrace]) -> list[tuple[str, str]]:
        """Return (name, consumer) for the expensive ops and the transferred tensors that were not looked up yet."""
        consumers = {op.name: "" for trace in traces for op in trace.ops[:OPS_LOOKED_UP] if op.op != "_Send"}
        consumers |= {transfer.tensor: transfer.consumer for trace in traces for transfer in trace.transfers}
        ops = []
        characters = 0
        for name, consumer in consumers.items():
            if name in self._ops_looked_up:
                continue
            characters += len(name) + len(consumer) + 10  # with JSON's punctuation
            if characters >= LOOK_UP_CHARACTERS:
                break
            ops.append((name, consumer))
        return ops

    def _add_variables(self, weights: dict[str, dict[str, int]], task: Task, answer: Answer) -> None:
        """Add the variables of a task's script to `weights`, which is {variable: {node: bytes}}."""
        name_counts: Counter[str] = Counter()  # eager variables may share a name
        for name, device, size in answer.variables:
            name_counts[name] += 1
            if not device:  # a graph's variable with no device goes wherever its session puts it
                continue
            label = name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"
            holder = task.name
            if match := _TASK_OF_DEVICE.search(device):
                holder = self._node_of_task.get(f"{match[1]}/{match[2]}", task.name)
            weights.setdefault(label, {})[holder] = size


def _ask_all(tasks: Sequence[Task], **question: Any) -> list[Answer]:
    """Put a question to all tasks at once, and wait for their answers."""
    answers = [task.node.inspect(**question) for task in tasks]
    return [answer.result() for answer in answers]
