"""Rules on how a run goes over time: hang, not-learning, input-exhausted, serial-phase and slow-start."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfrig.common.hang import explain_hang
from tfrig.common.profile import BadLoss
from tfrig.common.result import Finding
from tfrig.common.stacks import DOING, Stack
from tfrig.common.timeline import Baseline
from tfrig.findings import thresholds
from tfrig.findings.script_profile import STEPPING, Span
from tfrig.findings.step_time import Pauses, find_pauses
from tfrig.findings.view import Candidate, View, candidate

#: A long run keeps only this much of its end at the full sampling rate, so a short period shows only there.
DETAILED_SECONDS = 150


# ---- hang, not-learning and input-exhausted


def hang(run: View) -> Iterator[Candidate]:
    if run.hang:
        yield Candidate(explain_hang(run.hang), math.inf, run.whole)


def not_learning(run: View) -> Iterator[Candidate]:
    """Find a trained model that is no better than a guess, or a script whose printed loss diverged."""
    baseline = run.timeline.baseline
    if baseline and (evidence := no_better_than(baseline)):
        advice = "Check that the label is the right one, and that the inputs can predict it and are normalised."
        if rate := run.result.config.get("learning_rate"):
            advice = f"Try more --epochs, or a --learning-rate ten times lower or higher than {rate:g}. {advice}"
        yield Candidate(Finding(code="not-learning", node=None, evidence=evidence, advice=advice), math.inf, run.whole)
    if loss := run.timeline.profile.bad_loss:
        yield Candidate(_explain_bad_loss(run, loss), math.inf, run.whole)


def input_exhausted(run: View) -> Iterator[Candidate]:
    """Find a `fit` that ended early, since its dataset had fewer batches than its epochs needed."""
    wanted = run.timeline.profile.steps_wanted
    taken = run.result.steps
    if not wanted or (taken and taken >= wanted):
        return
    stages = run.timeline.profile.stages
    evidence = f"Training ended early, since its dataset ran out of batches: fit was to take {wanted:,} steps"
    evidence += f", and took {taken:,}." if taken else "."
    advice = "Add repeat() with no count to the dataset, or loop in the generator. fit does not start it again."
    if run.nodes("ps") and run.launch_mode in ("chief", "all"):
        advice += (
            " Under ParameterServerStrategy, each worker reads a dataset of its own, and the first to end stops all."
        )
    stages = [stage for stage in stages if stage.kind == "Repeat"] or stages  # one with a count, since it ended
    where = stages[0].where if stages else run.profile.driving_line("", run.whole)
    finding = Finding(code="input-exhausted", node=None, evidence=evidence, advice=advice, where=where)
    yield Candidate(finding, math.inf, run.whole)


def no_better_than(baseline: Baseline) -> str | None:
    """Return the evidence that the model is no better than a constant prediction, or None if it has learnt."""
    count = baseline.examples
    if count < thresholds.MIN_TEST_EXAMPLES:
        return None
    if baseline.auc is not None and baseline.auc >= thresholds.MIN_AUC:
        return None
    if baseline.accuracy:
        model, guess = baseline.accuracy
        # Allow one standard error, since random answers beat the guess about half of the time.
        if guess < 1 and model <= guess + math.sqrt(guess * (1 - guess) / count):
            return (
                f"The model gets {model:.1%} of {count:,} test examples right, and always predicting the most common "
                f"class would get {guess:.1%}."
            )
    elif baseline.squared_error and baseline.absolute_error:
        errors = [baseline.squared_error, baseline.absolute_error]
        if all(guess > 0 and model >= (1 - thresholds.MIN_ERROR_CUT) * guess for model, guess in errors):
            model, guess = baseline.absolute_error
            return (
                f"On {count:,} test examples the model is off by {model:,.4g} on average, and always predicting the "
                f"mean would be off by {guess:,.4g}."
            )
    return None


def _explain_bad_loss(run: View, loss: BadLoss) -> Finding:
    seconds = loss.seconds - run.whole.start
    evidence = f"The loss diverged {seconds:.0f} s into the script, and did not recover: `{loss.line}`."
    if loss.first_value is None:
        advice = "The loss was never finite. Look for NaN in the data, and for a log, a root or a division in the loss."
    else:
        evidence += f" It had started at {loss.first_value:.4g}."
        advice = "Lower the learning rate, or clip the gradients."
        if run.launch_mode == "workers" and len(run.workers) > 1:
            advice += (
                f" The gradients of the {len(run.workers)} workers are summed, so divide each one's loss by the "
                "global batch size, as tf.nn.compute_average_loss does."
            )
    where = run.profile.stepping_line(loss.node, run.whole)
    return Finding(code="not-learning", node=loss.node, evidence=evidence, advice=advice, where=where)


# ---- serial-phase


class SawTooth(NamedTuple):
    """Regular drops in the compute nodes' total CPU use."""

    troughs: list[Span]
    trough_seconds: float  # their median length
    period_seconds: float
    peak_cpus: float


_SERIAL_ADVICE = "Do that work less often, or in a background thread."


def serial_phase(run: View) -> Iterator[Candidate]:
    """Find something that stops the steps again and again, such as evaluation or saving."""
    if paused := _counted_pauses(run):
        yield paused
    else:
        yield from _troughs_in_cpu_use(run)


def _counted_pauses(run: View) -> Candidate | None:
    """Find pauses between the counted steps that take much of the time, and the line that runs in them."""
    by_node = {name: find_pauses(steps) for name, steps in run.profile.steps.items()}
    name = max(by_node, key=lambda name: by_node[name].share, default="")
    if not name or by_node[name].share < thresholds.SAMPLED_SHARE or len(by_node[name].spans) < 2:
        return None
    pauses = by_node[name]
    span = run.profile.training_of(name)
    building = run.profile.share(name, span, {"variables", "tracing"})
    if building.value >= thresholds.LINE_SHARE * pauses.share:
        return None  # it trains one model after another, as a search does
    stack = _stack_in_pauses(run, name, span, pauses)
    if not stack:
        return None
    line = stack.frames[-1]
    inside = f", in {' > '.join(stack.library)}" if stack.library else ""
    return candidate(
        "serial-phase",
        name,
        span,
        cost_share=pauses.share,
        evidence=f"Training paused {len(pauses.spans)} times, for {pauses.share * span.seconds:.1f} s of "
        f"{span.seconds:.1f} s. The script was then at {line.where} (`{line.source}`){inside}. Without these pauses "
        f"the run would be {1 / (1 - min(pauses.share, 0.99)):.1f} times as fast.",
        advice=_SERIAL_ADVICE,
        where=line.where,
    )


def _stack_in_pauses(run: View, name: str, span: Span, pauses: Pauses) -> Stack | None:
    """Return the place that is most particular to the pauses, of those that take a fair part of their time."""
    everywhere: Counter[Stack] = Counter()
    in_pauses: Counter[Stack] = Counter()
    for sample, stack in run.profile.samples(name, span):
        if stack.frames and stack.activity != "fetch":  # that only waits for the steps
            place = Stack(stack.frames[-1:], "python", library=stack.library[:2])
            everywhere[place] += sample.samples
            if any(pause.contains(sample.at) for pause in pauses.spans):
                in_pauses[place] += sample.samples
    least = max(thresholds.MIN_SAMPLES, thresholds.LINE_SHARE * in_pauses.total())
    places = [place for place, count in in_pauses.items() if count >= least]
    if not places:
        return None
    typical = max(places, key=lambda place: in_pauses[place] / everywhere[place])
    # The steps pause inside their own call if no other line runs at all. Then the stacks say nothing of the cause.
    is_stepping_line = everywhere[typical] >= thresholds.SOLE_SHARE * run.profile.share(name, span, DOING).samples
    return None if is_stepping_line else typical


def _troughs_in_cpu_use(run: View) -> Iterator[Candidate]:
    """Find regular drops in the workers' CPU use. These also show pauses that are too short for the counts."""
    work = run.work  # without a script's imports, whose CPU use rises and falls too
    detailed = Span(max(work.start, work.end - DETAILED_SECONDS), work.end)
    saw_tooth = find_saw_tooth(run, detailed) or find_saw_tooth(run, work)
    if not saw_tooth or _chief_only_waits(run):
        return
    troughs, length, period, peak = saw_tooth
    low = float(np.mean([sum(run.cpus(name, trough) for name in run.compute_nodes) for trough in troughs]))
    cost_share = (peak - low) / peak * length / period
    speedup = 1 / (1 - min(cost_share, 0.99))

    start = troughs[0].start
    if work.start < detailed.start <= start < detailed.start + 2 * period:
        start = work.start  # the troughs go back as far as they can be seen, so assume that they were always there

    # Blame the node that is busiest during the troughs.
    cpus = {node.name: np.nansum([run.cpus(node.name, trough) for trough in troughs]) for node in run.result.nodes}
    busiest = max(cpus, key=lambda name: cpus[name])
    lines = [
        line
        for line in run.profile.lines(busiest, work)
        if line.activity not in {*STEPPING, "wait"} and line.share.samples >= 3
    ]
    yield candidate(
        "serial-phase",
        busiest,
        Span(start, troughs[-1].start + period),
        cost_share=cost_share,
        evidence=f"CPU use falls from {peak:.1f} CPUs to {low:.1f} every {period:.1f} s, for {length:.1f} s: "
        f"{length / period:.0%} of the time. Without these dips the run would be up to {speedup:.1f} times as fast.",
        advice="Find what recurs with that period, such as evaluation, saving or reloading data at an epoch's end. "
        + _SERIAL_ADVICE,
        where=lines[0].frame.where if lines else None,
    )


def _chief_only_waits(run: View) -> bool:
    """Return whether the chief only waited for the steps that it had scheduled, and so did nothing serial."""
    for chief in run.nodes("trainer"):
        line = run.profile.hottest_line(chief, run.work)
        if line and line.activity == "fetch" and line.share.value >= thresholds.ONLY_WAITS_SHARE:
            return True
    return False


def find_saw_tooth(run: View, span: Span) -> SawTooth | None:
    if span.seconds < thresholds.MIN_SECONDS or not run.compute_nodes:
        return None
    grid = span.grid()
    interval = float(grid[1] - grid[0])
    cpu_seconds = np.sum([run.at(name, "cpu_seconds", grid) for name in run.compute_nodes], axis=0)
    # Take central differences, since the readings do not line up with the grid.
    cpus = (cpu_seconds[2:] - cpu_seconds[:-2]) / (2 * interval)
    times = grid[1:-1]
    peak = float(np.percentile(cpus, 90))
    if not peak >= 5 * thresholds.BUSY_CPUS:
        return None

    # A trough goes from a fall to the next rise. One that an end of the span cuts has no known length.
    is_low = cpus < thresholds.TROUGH_LEVEL * peak
    edges = times[1:][np.diff(is_low)].tolist()
    if is_low[0]:
        edges = edges[1:]
    troughs = [Span(fall, rise) for fall, rise in zip(edges[::2], edges[1::2], strict=False)]
    troughs = [trough for trough in troughs if trough.seconds >= thresholds.MIN_TROUGH_SECONDS - interval / 2]

    # If every node was ready to run in a trough, other programs had the CPUs, and the run itself did not pause.
    usual_cpus = {name: float(np.median(run.wanted_cpus(name, times)[~is_low[:-1]])) for name in run.compute_nodes}
    troughs = [
        trough
        for trough in troughs
        if not all(_was_runnable(run, name, trough, usual_cpus[name]) for name in run.compute_nodes)
    ]
    if len(troughs) < thresholds.MIN_TROUGHS:
        return None

    spacing = np.diff([trough.start for trough in troughs])
    period = float(np.median(spacing))
    deviation = np.median(np.abs(spacing - period))
    length = float(np.median([trough.seconds for trough in troughs]))
    if deviation > thresholds.PERIOD_SPREAD * period or length >= period:
        return None
    return SawTooth(troughs, length, period, peak)


def _was_runnable(run: View, name: str, trough: Span, usual_cpus: float) -> bool:
    """Return whether a node wanted its usual CPUs, or all that it may use, for most of a trough."""
    wanted = np.median(run.wanted_cpus(name, trough.grid()))  # a mean would count threads that queue at its ends
    return bool(wanted >= thresholds.SATURATED * min(usual_cpus, run.allowed_cpus(name, trough)))


# ---- slow-start


def slow_start(run: View) -> Iterator[Candidate]:
    """Find a node that started late, or workers that waited while the chief created variables."""
    if run.result.setup_seconds is None:
        return
    ready = {name: at for name, at in run.timeline.ready_seconds.items() if name not in run.nodes("trainer")}
    first_ready = min(ready.values(), default=0)
    delays = {name: at - first_ready for name, at in ready.items() if at < run.whole.start}
    for name, seconds in _script_delays(run, list(ready)).items():
        delays[name] = delays.get(name, 0) + seconds

    late = {name: seconds for name, seconds in delays.items() if seconds >= thresholds.LATE_SECONDS}
    for name, seconds in late.items():
        yield candidate(
            "slow-start",
            name,
            Span(first_ready, first_ready + seconds),
            cost_share=1,
            evidence=f"A late node: it started {seconds:.1f} s after the first, and the others waited for it.",
            advice="The time did not go into creating variables. See that node's log and its host's load.",
        )
    # With --on all, the ps tasks' work on variables cannot be told from their importing TensorFlow.
    if not late and run.launch_mode == "chief" and run.nodes("ps"):
        yield from _slow_variables(run)


def _script_delays(run: View, names: list[str]) -> dict[str, float]:
    """Return how long after the first each of these nodes got busy, for those that run the script themselves."""
    starts = {}
    for name in names:
        if run.launch_mode == "all" or (run.launch_mode == "workers" and name in run.nodes("worker")):
            start = run.busy_start(name)
            if start is not None:
                starts[name] = start
    earliest = min(starts.values(), default=0)
    return {name: start - earliest for name, start in starts.items()}


def _slow_variables(run: View) -> Iterator[Candidate]:
    # The start-up ends when a second worker gets busy. The first may only be a session's master, setting up.
    starts = run.busy_starts(run.workers)[:2]
    has_started = len(starts) == min(2, len(run.workers))
    span = Span(run.whole.start, max(starts, default=0) if has_started else run.whole.end)

    (chief,) = run.nodes("trainer")
    seconds, where = _variable_creation(run, chief, span)
    if run.profile.covers_work and seconds < thresholds.VARIABLES_SECONDS:
        return  # the time went into something else

    ps_cpu_seconds = sum(_cpu_seconds_above_idle(run, name, span) for name in run.nodes("ps"))
    ps_received = sum(run.rate(name, "rx_bytes", span) * span.seconds for name in run.nodes("ps"))
    is_slow_eagerly = span.seconds >= thresholds.IMPORT_SECONDS and ps_cpu_seconds >= thresholds.PS_SETUP_CPU_SECONDS
    is_slow_in_a_graph = (
        span.seconds >= thresholds.GRAPH_START_SECONDS
        and ps_cpu_seconds >= thresholds.PS_GRAPH_CPU_SECONDS
        and (math.isnan(ps_received) or ps_received >= thresholds.PS_GRAPH_BYTES)
    )
    if (is_slow_eagerly or is_slow_in_a_graph) and _workers_mostly_idle(run, span):
        chief_cpu_seconds = run.cpus(chief, span) * span.seconds
        yield candidate(
            "slow-start",
            chief,
            span,
            cost_share=1 - thresholds.IMPORT_SECONDS / 2 / span.seconds,
            evidence=f"Slow variable creation, not a late node: every node answered, and for {span.seconds:.1f} s the "
            f"workers waited while the chief used {chief_cpu_seconds:.1f} CPU seconds and the ps tasks "
            f"{ps_cpu_seconds:.1f}.",
            advice="Each variable costs ops and round trips, whatever its size. Use fewer and larger ones, or pack "
            "them with tfrig_ps.packed.PackedVariables.",
            where=where,
        )


def _variable_creation(run: View, chief: str, start_up: Span) -> tuple[float, str | None]:
    """Return the seconds in which the chief was seen to create variables, and the line that created most."""
    lines = run.profile.lines(chief, run.whole, {"variables"})
    seconds = sum(line.share.value for line in lines) * run.whole.seconds
    if seconds >= thresholds.GRAPH_VARIABLES_SECONDS:
        # A TensorFlow 1 graph only describes its variables. They are initialised as the session starts.
        connecting = run.profile.lines(chief, run.whole, {"connect"})
        seconds += sum(line.share.value for line in connecting) * run.whole.seconds

    # Most stack samples are lost while variables are created, and sometimes all. So they are also timed directly.
    batches = [batch for batch in run.timeline.profile.variable_batches.get(chief, ()) if start_up.contains(batch.at)]
    timed_seconds = sum(batch.seconds for batch in batches)
    if timed_seconds >= thresholds.MIN_COST_SHARE * start_up.seconds:
        seconds = max(seconds, timed_seconds)

    if lines:
        return seconds, lines[0].frame.where
    timed_lines = [batch.where for batch in batches if batch.where]
    return seconds, statistics.mode(timed_lines) if timed_lines else None


def _cpu_seconds_above_idle(run: View, ps: str, start_up: Span) -> float:
    """Return a ps's CPU time beyond its idle use, which shows in the first seconds, while the chief imports."""
    # Take the lower of two windows. A health check may fall into one, and would be multiplied by the whole span.
    windows = [Span(start_up.start + 0.5, start_up.start + 2), Span(start_up.start + 2, start_up.start + 3.5)]
    idle_cpus = min(run.cpus(ps, window) for window in windows)
    return (run.cpus(ps, start_up) - idle_cpus) * start_up.seconds


def _workers_mostly_idle(run: View, span: Span) -> bool:
    if not run.workers:
        return False
    times = span.grid()
    cpus = [np.diff(run.at(name, "cpu_seconds", times)) / np.diff(times) for name in run.workers]
    is_any_working = np.max(cpus, axis=0) >= 3 * thresholds.BUSY_CPUS
    return bool(is_any_working.mean() < 0.5)
