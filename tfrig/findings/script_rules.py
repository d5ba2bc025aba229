"""Rules on a line of the user's code that stalls the steps: input-bound, python-bound and retracing."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean

from tfrig.common.profile import Retraced, Stage
from tfrig.common.stacks import Activity
from tfrig.common.text import format_seconds
from tfrig.findings import thresholds
from tfrig.findings.progress_rules import find_saw_tooth
from tfrig.findings.script_profile import STEPPING, Line, Span, traced_seconds
from tfrig.findings.step_time import input_stages_in_pauses, pauses_of, pipeline_load, step_seconds
from tfrig.findings.view import Candidate, Cause, View, candidate

_USER_PYTHON: frozenset[Activity] = frozenset({"python", "poll", "callback", "generator"})
_SLOW_PYTHON_INPUT_ADVICE = (
    "Prepare the data once beforehand, or load several batches at a time: map(..., num_parallel_calls=...) or "
    "interleave, and then prefetch. Pure Python runs on one core however it is called, so vectorise that."
)
_SLOW_INPUT_OPS_ADVICE = (
    "Do that work once and cache() it, or make it cheaper, as by mapping whole batches. With more CPUs for each "
    "worker, map(..., num_parallel_calls=tf.data.AUTOTUNE) and prefetch also help."
)
_EAGER_ADVICE = (
    "Put the whole step in one tf.function, and leave run_eagerly off. In a loop, call the model itself on a whole "
    "batch, and not predict or fit."
)
#: By `Retraced.cause`.
_RETRACING_ADVICE = {
    "value": "Pass it as a tensor, as in tf.constant(value), or keep it in a tf.Variable.",
    "shape": "Give the tf.function an input_signature with None for the sizes that vary, or pad to a few shapes.",
    "object": "The function gets a new Python object at each call. Pass tensors, or the same object every time.",
    "new function": "Each call creates a new tf.function. Define it, or the model that owns it, outside the loop.",
    "": "Pass tensors of fixed shapes, not Python values, and define the function outside the loop.",
}


def _costliest(candidates: Iterable[Candidate | None]) -> Iterator[Candidate]:
    """Yield only the most costly candidate, since all nodes run the same lines."""
    found = [one for one in candidates if one]
    if found:
        yield max(found, key=lambda one: one.cost_seconds)


def _quoted(line: Line) -> str:
    quoted = f"{line.frame.where} (`{line.frame.source}`)" if line.frame.source else line.frame.where
    return f"{quoted} in {' > '.join(line.library)}" if line.library else quoted


def _drivers(run: View) -> list[str]:
    """Return the nodes whose main thread runs the training loop, so that the steps wait while it does anything else."""
    return [name for name in run.profile.scripts if _is_driver(run, name)]


def _is_driver(run: View, name: str) -> bool:
    if name in run.nodes("ps"):
        return False
    if run.profile.steps and name not in run.profile.steps:
        return False  # it took no step while others did
    if run.profile.share(name, run.training, STEPPING, main=False).value >= thresholds.BOUND_SHARE:
        return False  # other threads run the steps
    if name in run.nodes("worker"):
        return run.launch_mode == "workers" or run.profile.ran_ops(name)
    # This is the chief. It stalls no worker that has enough steps to run, or that runs a loop of its own.
    if run.workers and fmean(_share_with_a_step(run, worker) for worker in run.workers) >= thresholds.WAITING:
        return False
    if run.launch_mode == "all":
        return not any(run.profile.stepping_line(worker, run.training) for worker in run.workers)
    return True


def _share_with_a_step(run: View, worker: str) -> float:
    """Return the share of the time in which a worker had a step to run, from its traces or its CPU use."""
    traces = run.profile.traces(worker, run.training)
    if traces:
        share = sum(trace.call_seconds for trace in traces) / traced_seconds(traces)
    else:
        share = 1 if run.has_gpu(worker) else 0  # CPU use cannot show that a GPU is idle
    load = run.load(worker, run.training)
    return load if load > share else share


def _stalling_share(run: View, name: str, activities: set[Activity], hottest: Line) -> float:
    """Return the share of a node's time that these activities take between its steps, or 0 unless surely large."""
    span = run.profile.training_of(name)
    if counted := _counted_share(run, name, activities):
        return counted if run.profile.recurs(name, span, hottest) else 0

    stats = run.profile.step_stats(name, span)
    if not stats and name not in run.workers:  # a session's calls are traced only on the workers
        of_workers = [run.profile.step_stats(worker, span) for worker in run.workers]
        stats = max((own for own in of_workers if own), key=lambda own: own.call_share, default=None)

    # Fewer samples will do if the traces agree that much of the time lies between the steps.
    traces_agree = stats and 1 - stats.call_share >= thresholds.BOUND_SHARE
    needed = thresholds.SAMPLED_SHARE / 2 if traces_agree else thresholds.SAMPLED_SHARE
    share = run.profile.share(name, span, activities)
    return share.value if share.lower_bound >= needed and run.profile.recurs(name, span, hottest) else 0


def _counted_share(run: View, name: str, activities: set[Activity]) -> float:
    """Return the share that these activities have of a node's time, going by its counts, or 0 unless that is large."""
    if name not in run.compute_nodes or name not in run.profile.steps or not run.profile.steps[name].last.calls:
        return 0
    steps = run.profile.steps[name]
    span = run.profile.training_of(name)
    sampled = run.profile.share(name, span, activities)
    sampled_outside = 1 - run.profile.share(name, span, STEPPING).value
    if sampled.samples < thresholds.MIN_SAMPLES:
        return 0
    share = steps.share_in_python * sampled.value / sampled_outside
    return share if share >= thresholds.SAMPLED_SHARE else 0


# ---- input-bound


def input_bound(run: View) -> Iterator[Candidate]:
    """Find steps that wait for their batches."""
    yield from _costliest(
        [
            *_timed_input(run),
            *(_slow_pipeline(run, name) or _pipeline_pauses(run, name) for name in run.compute_nodes),
            *(_slow_python_input(run, name) for name in _drivers(run)),
        ]
    )


def _timed_input(run: View) -> Iterator[Candidate]:
    """Find workers of `tfrig train` that wait for the user's build_dataset()."""
    for name, time in run.timeline.worker_times.items():
        total = time.compute_seconds + time.exchange_seconds
        if total > 0 and time.input_seconds >= thresholds.BOUND_SHARE * total:
            yield candidate(
                "input-bound",
                name,
                run.work,
                cost_share=time.input_seconds / total,
                evidence=f"Training waited {time.input_seconds:.1f} s of {total:.1f} s for build_dataset()'s batches.",
                advice=_SLOW_INPUT_OPS_ADVICE,
                where=run.timeline.dataset_line,
            )


def _slow_pipeline(run: View, name: str) -> Candidate | None:
    """Find a tf.data pipeline that a node's steps wait for, or that takes their CPU."""
    stats = run.profile.step_stats(name, run.training)
    if counted := _counted_input_wait(run, name):
        share = counted
        evidence = f"Training waited for its input {share:.0%} of the time."
    elif stats and stats.input_share < thresholds.BOUND_SHARE:
        share = min(1, sum(_pipeline_cpu_by_line(run, name).values()))
        load = pipeline_load(run, name)
        if load - stats.compute_share >= thresholds.LINE_SHARE:  # beside ops that compute, a stage may only be blocked
            share = max(share, load)
        if not (share >= thresholds.BOUND_SHARE and run.demand(name, run.training) >= thresholds.SATURATED):
            return None
        evidence = f"The input pipeline competed with training for this node's CPU {share:.0%} of the time."
    else:
        if not stats:
            share = _sampled_input_wait(run, name)
        elif stats.input_share >= stats.per_second * thresholds.MIN_WAIT_SECONDS:
            share = stats.input_share
        else:  # the steps are so short that even fetching a ready batch takes this share
            share = 0
        if not share:
            return None
        evidence = f"Training waited for its input {share:.0%} of the time."

    cause = _slowest_in_pipeline(run, name)
    return candidate(
        "input-bound",
        name,
        run.training,
        cost_share=share,
        evidence=evidence + cause.evidence,
        advice=cause.advice,
        where=cause.where,
    )


def _counted_input_wait(run: View, name: str) -> float:
    """Return the share of the time in which a node's loop waited for tf.data, or 0 unless that is large."""
    steps = run.profile.steps.get(name)
    if not steps:
        return 0
    seconds = steps.last.input_seconds - steps.first.input_seconds
    fetches = max(1, steps.last.calls or steps.last.steps or 0)
    if seconds / fetches < thresholds.MIN_WAIT_SECONDS:
        return 0
    share = steps.share_in_input
    outlasts_steps = steps.last.calls and share >= max(steps.share_in_graphs, thresholds.INPUT_SHARE)
    return share if share >= thresholds.BOUND_SHARE or outlasts_steps else 0


def _pipeline_pauses(run: View, name: str) -> Candidate | None:
    """Find steps that pause again and again while the pipeline works, as it does to fill a shuffle buffer."""
    pauses = pauses_of(run, name)
    if pauses.share < thresholds.SAMPLED_SHARE or not input_stages_in_pauses(run, name):
        return None
    span = run.profile.training_of(name)
    cause = _slowest_in_pipeline(run, name)
    evidence = f"Training paused for input {len(pauses.spans)} times, for {pauses.share:.0%} of the time."
    return candidate(
        "input-bound",
        name,
        span,
        cost_share=pauses.share,
        evidence=evidence + cause.evidence,
        advice=cause.advice,
        where=cause.where,
    )


def _stage_line(run: View, traced_name: str) -> Stage | None:
    """Return the line of the stage that traces call "ShuffleV3", say, if only one line adds such a stage."""
    kind = re.sub(r"V\d+$|AndRepeat|AndBatch|^Parallel|^Memory|Impl$", "", traced_name)
    stages = [stage for stage in run.timeline.profile.stages if stage.kind.removeprefix("Parallel") == kind]
    return stages[0] if len(stages) == 1 else None


def _refilling_shuffle(run: View, name: str) -> Cause | None:
    """Return the shuffle whose buffer is filled while the steps pause, if that is what slows them."""
    if pauses_of(run, name).share < thresholds.SAMPLED_SHARE:
        return None
    shuffles = [stage for stage in input_stages_in_pauses(run, name) if stage.startswith("Shuffle")]
    line = _stage_line(run, shuffles[0]) if shuffles else None
    if not line:
        return None
    advice = (
        "No batch comes until the buffer is full. Put repeat() before shuffle() so that it is filled only once, make "
        "it smaller, or shuffle before the costly stages."
    )
    return Cause(f" It was refilling the shuffle buffer of {line.where} (`{line.source}`).", line.where, advice)


def _sampled_input_wait(run: View, name: str) -> float:
    """Return the share of the time in which a node's stacks show it waiting for tf.data, or 0 unless that is large."""
    waiting = run.profile.share(name, run.training, {"input"})
    if waiting.lower_bound >= thresholds.SAMPLED_SHARE:
        return waiting.value
    # If a batch takes longer than a trace, all that shows is an idle node with a thread in a py_function.
    callbacks = run.profile.share(name, run.training, {"callback"}, main=False)
    if callbacks.lower_bound > thresholds.WAITING and run.load(name, run.training) < thresholds.IDLE_RATIO:
        return callbacks.value
    return 0


def _pipeline_cpu_by_line(run: View, name: str) -> dict[str, float]:
    """Return the share of a node's time that the ops of each line of its pipeline took. "" is an unknown line."""
    traces = run.profile.traces(name, run.training)
    # Sends, collectives and iterators only wait.
    ops = [op for trace in traces for op in trace.ops if op.op != "_Send" and not op.op.startswith(("Coll", "Iter"))]
    all_op_seconds = sum(op.seconds for op in ops) or 1
    covered_seconds = sum(trace.covered_seconds for trace in traces) or 1
    compute_share = sum(trace.compute_seconds for trace in traces) / covered_seconds
    shares: dict[str, float] = defaultdict(float)
    for op in ops:
        origin = run.timeline.profile.origins.get(op.name)
        if origin and origin.in_pipeline:
            shares[origin.where or ""] += compute_share * op.seconds / all_op_seconds
    return shares


def _slowest_in_pipeline(run: View, name: str) -> Cause:
    """Return the pipeline's hottest line of Python, or else that of its costliest ops, or else its slowest stage."""
    if shuffle := _refilling_shuffle(run, name):
        return shuffle
    profile = run.profile
    span = run.training
    line = profile.hottest_line(name, span, _USER_PYTHON, main=False) or profile.hottest_line(name, span, {"callback"})
    if line and line.share.value >= thresholds.LINE_SHARE:
        evidence = f" The pipeline was at {_quoted(line)} {line.share.value:.0%} of the time."
        return Cause(evidence, line.frame.where, _SLOW_PYTHON_INPUT_ADVICE)

    shares = _pipeline_cpu_by_line(run, name)
    where = max(shares, key=lambda where: shares[where], default="")
    if where and shares[where] >= thresholds.LINE_SHARE / 2:
        sources = [origin.source for origin in run.timeline.profile.origins.values() if origin.where == where]
        evidence = f" The pipeline's costliest ops are those of {where} (`{sources[0]}`)."
        return Cause(evidence, where, _SLOW_INPUT_OPS_ADVICE)

    stages = []
    for trace in [*profile.traces(name, span), *profile.pause_traces(name)]:
        for path, seconds in trace.stages.items():
            stage = path.rpartition("::")[2]  # of a path such as "Root::Prefetch::Map"
            # A prefetch only waits for another thread, and so does the generator that a strategy reads through.
            only_waits = "Prefetch" in stage or (stage == "Generator" and not _stage_line(run, stage))
            if not only_waits:
                stages.append((stage, seconds))
    if not stages:
        return Cause("", profile.driving_line(name, span), _SLOW_INPUT_OPS_ADVICE)
    slowest, _ = max(stages, key=lambda stage: stage[1])
    if stage_line := _stage_line(run, slowest):
        evidence = f" The slowest stage is {slowest}, of {stage_line.where} (`{stage_line.source}`)."
        return Cause(evidence, stage_line.where, _SLOW_INPUT_OPS_ADVICE)
    return Cause(f" The slowest stage is {slowest}.", profile.driving_line(name, span), _SLOW_INPUT_OPS_ADVICE)


def _slow_python_input(run: View, name: str) -> Candidate | None:
    """Find a loop that waits for a Python generator, or for a queue that a thread fills."""
    activities: set[Activity] = {"generator", "queue"}
    line = run.profile.hottest_line(name, run.training, activities)
    if not line:
        return None
    share = _stalling_share(run, name, activities, line)
    if not share:
        return None
    evidence = f"The training loop waited for the next batch {share:.0%} of the time"
    if line.activity == "queue":
        evidence += f", on a queue at {line.frame.where}"
        producer = run.profile.hottest_line(name, run.training, _USER_PYTHON, main=False)
        if producer and producer.share.value >= thresholds.LINE_SHARE:
            line = producer
    evidence += "." if line.activity == "queue" else f". Most of that time goes to {_quoted(line)}."
    return candidate(
        "input-bound",
        name,
        run.training,
        cost_share=share,
        evidence=evidence,
        advice=_SLOW_PYTHON_INPUT_ADVICE,
        where=line.frame.where,
    )


# ---- python-bound


def python_bound(run: View) -> Iterator[Candidate]:
    """Find a training loop that spends its time in Python, the user's or TensorFlow's."""
    found = []
    for name in _drivers(run):
        found += [_slow_user_python(run, name), _slow_library_python(run, name)]
    yield from _costliest(found)


def _slow_user_python(run: View, name: str) -> Candidate | None:
    span = run.profile.training_of(name)
    activities: set[Activity] = {"python", "poll", "callback"}
    line = run.profile.hottest_line(name, span, activities)
    if not line:
        return None
    share = _stalling_share(run, name, activities, line)
    if not share:
        return None
    if saw_tooth := find_saw_tooth(run, span):
        steps_per_period = run.calls_per_second * saw_tooth.period_seconds
        if steps_per_period >= thresholds.SERIAL_PHASE_STEPS * len(run.compute_nodes):
            return None  # serial-phase reports this

    evidence = (
        f"Python code between the steps took {share:.0%} of the time. {_quoted(line)} took "
        f"{line.share.value * span.seconds:.1f} s of {span.seconds:.1f} s."
    )
    if run.launch_mode == "workers" and len(run.workers) > 1:
        evidence += " Synchronous workers wait for each other."
    if run.cpus(name, span) < share / 2:
        evidence += " It used little CPU, so it sleeps or waits for a disk or the network."
        advice = "Do that work less often, or in a background thread. If it loads data, prefetch the data."
    else:
        advice = "Move that work into the tf.function or a tf.data pipeline, vectorise it, or do it less often."
    where = line.frame.where
    return candidate("python-bound", name, span, cost_share=share, evidence=evidence, advice=advice, where=where)


def _slow_library_python(run: View, name: str) -> Candidate | None:
    """Find ops that run eagerly, or a call such as Keras's predict that does much to run one small step."""
    span = run.profile.training_of(name)
    line = run.profile.hottest_line(name, span, {"eager"})
    if line and (counted := _eager_between_steps(run, name, line)):
        return counted
    stats = run.profile.step_stats(name, span)
    if not line or not stats or run.has_gpu(name):
        return None
    share = run.profile.share(name, span, {"eager"})
    usual_overhead = stats.per_second * thresholds.MIN_OVERHEAD_SECONDS
    if share.lower_bound < thresholds.SAMPLED_SHARE or share.value <= usual_overhead:
        return None
    if stats.compute_share >= thresholds.LITTLE_COMPUTE or stats.call_share >= thresholds.WAITING:
        return None
    trains_eagerly = not stats.per_second and run.profile.updates_variables(name)
    if not trains_eagerly and not run.profile.recurs(name, span, line):
        return None

    evidence = (
        f"Python overhead in TensorFlow or Keras took {share.value:.0%} of the time, mostly at {_quoted(line)}, "
        f"and ops computed for only {stats.compute_share:.0%}."
    )
    advice = _EAGER_ADVICE
    where = line.frame.where
    return candidate("python-bound", name, span, cost_share=share.value, evidence=evidence, advice=advice, where=where)


def _eager_between_steps(run: View, name: str, line: Line) -> Candidate | None:
    """Find a line that runs TensorFlow's or Keras's Python between every two counted steps, for most of the time."""
    share = _counted_share(run, name, {"eager"})
    seconds = step_seconds(run)
    if share < thresholds.BOUND_SHARE or not seconds or share * seconds < thresholds.MIN_OVERHEAD_SECONDS:
        return None
    if pauses_of(run, name).share >= share / 2:
        return None  # it does so only now and then, which is a serial phase
    evidence = (
        f"Between the steps, Python overhead in TensorFlow or Keras took {share:.0%} of the time, mostly at "
        f"{_quoted(line)}. That is {format_seconds(share * seconds)} for each step."
    )
    span = run.profile.training_of(name)
    where = line.frame.where
    return candidate("python-bound", name, span, cost_share=share, evidence=evidence, advice=_EAGER_ADVICE, where=where)


# ---- retracing


def retracing(run: View) -> Iterator[Candidate]:
    """Find a tf.function that is traced again and again."""
    repeated = [entry for entry in run.timeline.profile.retraced if entry.traces >= thresholds.MIN_TRACES]
    repeated.sort(key=lambda entry: entry.traces, reverse=True)
    yield from _costliest(_costly_retracing(run, entry) for entry in repeated)


def _costly_retracing(run: View, entry: Retraced) -> Candidate | None:
    # The span covers the training, and every sample of this tracing.
    times = []
    if line := _tracing_line(run, entry, run.whole):
        times += line.times
    if run.training.seconds:
        times += [run.training.start, run.training.end]
    span = Span(min(times, default=0), max(times, default=0))

    evidence = f"The tf.function {entry.function} was traced {entry.traces:,} times by {entry.where}"
    line = _tracing_line(run, entry, span)
    if line and line.share.lower_bound >= thresholds.MIN_COST_SHARE:
        share = line.share.value
        evidence += f" (`{line.frame.source}`), which took {share * span.seconds:.1f} s of {span.seconds:.1f} s."
    else:
        # Each new graph is also optimised when it first runs, which the samples count as a step. Traces show that.
        stats = run.profile.step_stats(entry.node, span)
        if not stats or entry.node not in run.compute_nodes or run.has_gpu(entry.node):
            return None
        steps = stats.per_second * span.seconds
        is_frequent = steps > 0 and entry.traces >= thresholds.TRACES_PER_STEP * steps
        if not is_frequent or stats.compute_share >= thresholds.BOUND_SHARE:
            return None
        share = 1 - stats.compute_share
        evidence += f" in {span.seconds:.1f} s, and ops computed for only {stats.compute_share:.0%} of that time."
    if entry.change:
        evidence += f" Its {entry.change}."
    advice = _RETRACING_ADVICE[entry.cause]
    return candidate(
        "retracing", entry.node, span, cost_share=share, evidence=evidence, advice=advice, where=entry.where
    )


def _tracing_line(run: View, entry: Retraced, span: Span) -> Line | None:
    """Return the samples in which the entry's line was tracing, if there are any."""
    for line in run.profile.lines(entry.node, span, {"tracing"}, main=None):
        if line.frame.where == entry.where:
            return line
    return None
