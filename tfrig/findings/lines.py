"""Rules on a line of the user's that holds the steps up: input, Python between steps, and retracing."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from tfrig.common.profile import Retraced
from tfrig.common.stacks import Activity
from tfrig.findings import thresholds as limits
from tfrig.findings.evidence import STEPPING, Line
from tfrig.findings.span import Span
from tfrig.findings.time_course import find_saw_tooth
from tfrig.findings.view import Suspect, View, suspect

_USERS: frozenset[Activity] = frozenset({"python", "poll", "callback", "generator"})
_FASTER_PYTHON = (
    "Prepare the data once beforehand, or load several batches at a time: map(..., num_parallel_calls=...) or "
    "interleave, and then prefetch. Pure Python runs on one core however it is called, so vectorise that."
)
_FASTER_OPS = (
    "Do that work once and cache() it, or make it cheaper. With more CPUs for each worker, map(..., "
    "num_parallel_calls=tf.data.AUTOTUNE) and prefetch also help."
)
_RETRACING = {
    "value": "Pass it as a tensor, as in tf.constant(value), or keep it in a tf.Variable.",
    "shape": "Give the tf.function an input_signature with None for the sizes that vary, or pad to a few shapes.",
    "object": "It is given a new Python object at each call. Pass tensors, or the same object every time.",
    "new function": "It is a new tf.function at each call. Define it, or the model that holds it, outside the loop.",
    "": "Pass tensors of fixed shapes, not Python values, and define the function outside the loop.",
}


def _quoted(line: Line) -> str:
    return f"{line.frame.where} (`{line.frame.source}`)" if line.frame.source else line.frame.where


def _drivers(run: View) -> list[str]:
    """The copies of the script whose main thread holds the steps up while it does something else."""
    seen, span, drivers = run.seen, run.training, []
    for name in seen.scripts:
        if name in run.nodes("ps") or seen.share(name, span, STEPPING, main=False).value >= limits.BOUND_SHARE:
            continue  # other threads take the steps
        if name in run.nodes("worker"):
            drivers += [name] * (run.place == "workers" or seen.ran_ops(name))
        elif not run.workers or fmean(_in_steps(run, worker) for worker in run.workers) < limits.WAITING:
            drivers += [name] * (run.place != "all" or not any(seen.stepping_line(w, span) for w in run.workers))
    return drivers


def _in_steps(run: View, worker: str) -> float:
    """The share of the time in which a worker had a step to run."""
    traces = run.seen.traces(worker, run.training)
    traced = sum(t.call_seconds for t in traces) / sum(t.seconds for t in traces) if traces else 0
    load = run.load(worker, run.training)
    return max(traced, load if load > 0 else 0, float(run.has_gpu(worker) and not traces))


def input_bound(run: View) -> Iterator[Suspect]:
    found = [*_streamed_input(run), *_traced_input(run), *_sampled_input(run)]
    yield from sorted(found, key=lambda one: -one.cost_seconds)[:1]


def _streamed_input(run: View) -> Iterator[Suspect]:
    for name, time in run.timeline.worker_times.items():
        total = time.compute_seconds + time.exchange_seconds
        if time.input_seconds >= limits.BOUND_SHARE * total > 0:
            evidence = f"Its steps waited {time.input_seconds:.1f} s of {total:.1f} s for build_dataset()'s batches."
            share = time.input_seconds / total
            yield suspect("input-bound", name, share, run.work, evidence, _FASTER_OPS, run.timeline.dataset_line)


def _traced_input(run: View) -> Iterator[Suspect]:
    """Steps that wait for a tf.data pipeline."""
    seen, span = run.seen, run.training
    for name in run.computers:
        steps, callbacks = seen.steps(name, span), seen.share(name, span, {"callback"}, main=False)
        waiting = seen.share(name, span, {"input"})
        if steps and steps.input >= limits.BOUND_SHARE:
            if steps.per_second * limits.MIN_WAIT_SECONDS > steps.input:
                continue
            share = steps.input
        elif steps and (busy := sum(_pipeline_ops(run, name).values())) >= limits.BOUND_SHARE and _is_full(run, name):
            evidence = f"Its input pipeline took {min(1, busy):.0%} of its CPU time, which the steps then lacked."
            cause, where, advice = _slowest_in_pipeline(run, name)
            yield suspect("input-bound", name, busy, span, evidence + cause, advice, where)
            continue
        elif not steps and waiting.at_least >= limits.SAMPLED_SHARE:
            share = waiting.value
        elif not steps and callbacks.at_least > limits.WAITING and run.load(name, span) < limits.IDLE_RATIO:
            share = callbacks.value  # each batch takes longer than a trace
        else:
            continue
        evidence = f"It waited for its input {share:.0%} of the time"
        evidence += f", and took {steps.per_second:.2g} steps a second." if steps and steps.per_second else "."
        cause, where, advice = _slowest_in_pipeline(run, name)
        yield suspect("input-bound", name, share, span, evidence + cause, advice, where)


def _is_full(run: View, name: str) -> bool:
    return run.demand(name, run.training) >= limits.SATURATED


def _pipeline_ops(run: View, name: str) -> Counter[str]:
    """The shares of a node's time in which it computed that went to each line of its input pipeline."""
    traces, seconds = run.seen.traces(name, run.training), Counter[str]()
    ops = [op for trace in traces for op in trace.ops if op.op != "_Send" and not op.op.startswith(("Coll", "Iter"))]
    computing = sum(trace.compute_seconds for trace in traces) / (sum(t.covered_seconds for t in traces) or 1)
    total = sum(op.seconds for op in ops) or 1
    for op in ops:
        if (origin := run.seen.profile.origins.get(op.name)) and origin.in_pipeline:
            seconds.update({origin.where or "": computing * op.seconds / total})
    return seconds


def _slowest_in_pipeline(run: View, name: str) -> tuple[str, str | None, str]:
    seen, span = run.seen, run.training
    for line in seen.lines(name, span, _USERS, main=False)[:1] or seen.lines(name, span, {"callback"})[:1]:
        if line.share.value >= limits.LINE_SHARE:
            cause = f" The pipeline was at {_quoted(line)} {line.share.value:.0%} of the time."
            return cause, line.frame.where, _FASTER_PYTHON
    for where, share in _pipeline_ops(run, name).most_common(1):
        if share >= limits.LINE_SHARE / 2 and where:
            source = next(origin.source for origin in seen.profile.origins.values() if origin.where == where)
            return f" The pipeline's costliest ops are those of {where} (`{source}`).", where, _FASTER_OPS
    traces = seen.traces(name, span)
    # The stages that hand on what another thread makes only wait for it.
    stages = [s for t in traces for s in t.stages.items() if "Prefetch" not in s[0].rpartition("::")[2]]
    slowest = max(stages, key=lambda stage: stage[1], default=None)
    cause = f" Its slowest stage is {slowest[0].rpartition('::')[2]}." if slowest else ""
    return cause, seen.driving_line(name, span), _FASTER_OPS


def _sampled_input(run: View) -> Iterator[Suspect]:
    """A loop that takes its batches from a Python generator, or from a queue that a thread fills."""
    seen, span = run.seen, run.training
    for name in _drivers(run):
        lines = seen.lines(name, span, {"generator", "queue"})
        if lines and (share := _holds_up(run, name, {"generator", "queue"}, lines[0])):
            line, evidence = lines[0], f"Its loop waited for the next batch {share:.0%} of the time"
            if line.activity == "queue":
                evidence += f", on a queue at {line.frame.where}"
                fillers = seen.lines(name, span, _USERS, main=False)
                line = fillers[0] if fillers and fillers[0].share.value >= limits.LINE_SHARE else line
            evidence += "." if line.activity == "queue" else f". Making the batch takes its time at {_quoted(line)}."
            yield suspect("input-bound", name, share, span, evidence, _FASTER_PYTHON, line.frame.where)


def _holds_up(run: View, name: str, activities: set[Activity], hottest: Line) -> float:
    """The share of a node's time that goes into these between its steps, if that is sure to be large. Else 0."""
    seen, span = run.seen, run.training
    share, steps = seen.share(name, span, activities), seen.steps(name, span)
    if not steps and name not in run.workers:  # a session's calls show only on the workers
        steps = max(filter(None, (seen.steps(w, span) for w in run.workers)), key=lambda s: s.in_call, default=None)
    between = 1 - steps.in_call if steps else 0
    is_sure = share.at_least >= limits.SAMPLED_SHARE or (between >= limits.BOUND_SHARE and share.at_least >= 0.2)
    return share.value if is_sure and seen.recurs(name, span, hottest) else 0


def python_bound(run: View) -> Iterator[Suspect]:
    found = [one for name in _drivers(run) for one in (*_own_python(run, name), *_library_python(run, name))]
    yield from sorted(found, key=lambda one: -one.cost_seconds)[:1]


def _own_python(run: View, name: str) -> Iterator[Suspect]:
    seen, span = run.seen, run.training
    activities: set[Activity] = {"python", "poll", "callback"}
    lines = seen.lines(name, span, activities)
    if not lines or not (share := _holds_up(run, name, activities, lines[0])):
        return
    tooth = find_saw_tooth(run, span)
    if tooth and run.steps_per_second * tooth.period_seconds >= limits.STEPS_IN_A_WAVE * len(run.computers):
        return  # it is a serial phase
    line = lines[0]
    evidence = f"Between its steps it was in Python {share:.0%} of the time, and at {_quoted(line)} for "
    evidence += f"{line.share.value * span.seconds:.1f} s of {span.seconds:.1f} s."
    if run.place == "workers" and len(run.workers) > 1:
        evidence += " Workers in step wait for each other."
    advice = "Move that work into the tf.function or a tf.data pipeline, vectorise it, or do it less often."
    if run.cpus(name, span) < share / 2:
        evidence += " It used little CPU, so it sleeps or waits for a disk or the network."
        advice = "Do that less often, or on a thread while the steps go on. If it loads data, prefetch that."
    yield suspect("python-bound", name, share, span, evidence, advice, line.frame.where)


def _library_python(run: View, name: str) -> Iterator[Suspect]:
    """Ops that are run one at a time, or a call such as Keras's predict that does much to run one small step."""
    seen, span = run.seen, run.training
    lines, steps = seen.lines(name, span, {"eager"}), seen.steps(name, span)
    if not (lines and steps) or run.has_gpu(name):
        return
    share = seen.share(name, span, {"eager"})
    if (
        share.at_least >= limits.SAMPLED_SHARE
        and (seen.recurs(name, span, lines[0]) or (not steps.per_second and seen.updates_variables(name)))
        and steps.compute < limits.LITTLE_COMPUTE
        and steps.in_call < limits.WAITING
        and steps.per_second * limits.MIN_OVERHEAD_SECONDS < share.value
    ):
        evidence = f"It was in TensorFlow's or Keras's Python {share.value:.0%} of the time, most of all at "
        evidence += f"{_quoted(lines[0])}, and its ops computed for only {steps.compute:.0%}."
        advice = (
            "Put the whole step in one tf.function, and leave run_eagerly off. In a loop, call the model itself, and "
            "not predict or fit."
        )
        yield suspect("python-bound", name, share.value, span, evidence, advice, lines[0].frame.where)


def retracing(run: View) -> Iterator[Suspect]:
    repeated = [entry for entry in run.seen.profile.retraced if entry.traces >= limits.MIN_TRACES]
    found = [one for entry in sorted(repeated, key=lambda entry: -entry.traces) for one in _retraced(run, entry)]
    yield from sorted(found, key=lambda one: -one.cost_seconds)[:1]


def _retraced(run: View, entry: Retraced) -> Iterator[Suspect]:
    def sampled(span: Span) -> Line | None:
        lines = run.seen.lines(entry.node, span, {"tracing"}, None)
        return next((line for line in lines if line.frame.where == entry.where), None)

    ends = [*(line.times if (line := sampled(run.whole)) else ()), *(run.training if run.training.seconds else ())]
    span = Span(min(ends, default=0), max(ends, default=0))
    line, steps = sampled(span), run.seen.steps(entry.node, span)
    evidence = f"The tf.function {entry.function} was traced {entry.traces:,} times by {entry.where}"
    if line and line.share.at_least >= limits.MIN_COST_SHARE:
        share = line.share.value
        evidence += f" (`{line.frame.source}`), which took {share * span.seconds:.1f} s of {span.seconds:.1f} s."
    elif (  # each new graph is also optimised as it first runs, which the samples count as running it
        steps
        and entry.node in run.computers
        and not run.has_gpu(entry.node)
        and entry.traces >= limits.TRACES_A_STEP * steps.per_second * span.seconds > 0
        and steps.compute < limits.BOUND_SHARE
    ):
        share = 1 - steps.compute
        evidence += f" in {span.seconds:.1f} s, and ops computed for only {steps.compute:.0%} of that time."
    else:
        return
    evidence += f" Its {entry.change}." if entry.change else ""
    yield suspect("retracing", entry.node, share, span, evidence, _RETRACING[entry.cause], entry.where)
