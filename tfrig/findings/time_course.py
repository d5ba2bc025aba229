"""Rules on how a run went over time."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfrig.findings import thresholds as limits
from tfrig.findings.evidence import STEPPING
from tfrig.findings.span import Span
from tfrig.findings.view import Suspect, View, suspect
from tfrig.host.text import format_bytes

#: The end of a long run is kept at the full sampling rate, and is where a short period can still be seen.
DETAILED_SECONDS = 150


class SawTooth(NamedTuple):
    troughs: list[Span]
    period_seconds: float
    peak_cpus: float


def _is_held_back(run: View, name: str, trough: Span, usual_cpus: float) -> bool:
    """Whether a node wanted its usual CPUs, or all that it may use, for most of a trough.

    A mean would count the threads that queue at the trough's ends.
    """
    cpus = np.median(run.wanted_cpus(name, trough.steps()))
    return bool(cpus >= limits.SATURATED * min(usual_cpus, run.mean(name, "allowed_cpus", trough)))


def find_saw_tooth(run: View, span: Span) -> SawTooth | None:
    if span.seconds < limits.MIN_SECONDS or not run.computers:
        return None
    times = span.steps()
    step = float(times[1] - times[0])
    # Each value covers two steps, since samples and steps do not line up.
    total = np.sum([run.at(name, "cpu_seconds", times) for name in run.computers], axis=0)
    use, times = (total[2:] - total[:-2]) / (2 * step), times[1:-1]
    peak = float(np.percentile(use, 90))
    if not peak >= 5 * limits.BUSY_CPUS:
        return None
    low = use < limits.TROUGH_LEVEL * peak
    edges = np.flatnonzero(np.diff(low)) + 1
    edges = edges[1:] if low[0] else edges  # a trough that the span cuts has no known length
    troughs = [Span(float(times[a]), float(times[b])) for a, b in zip(edges[::2], edges[1::2], strict=False)]
    troughs = [trough for trough in troughs if trough.seconds >= limits.MIN_TROUGH_SECONDS - step / 2]
    # Where every node was ready to run, other programs had the CPUs, and the run itself did not pause.
    usual = {name: float(np.median(run.wanted_cpus(name, times)[~low[:-1]])) for name in run.computers}
    troughs = [t for t in troughs if not all(_is_held_back(run, name, t, cpus) for name, cpus in usual.items())]
    if len(troughs) < limits.MIN_TROUGHS:
        return None
    spacing = np.diff([trough.start for trough in troughs])
    period = float(np.median(spacing))
    is_irregular = np.median(np.abs(spacing - period)) > limits.PERIOD_SPREAD * period
    if is_irregular or np.median([trough.seconds for trough in troughs]) >= period:
        return None
    return SawTooth(troughs, period, peak)


def serial_phase(run: View) -> Iterator[Suspect]:
    span = run.work  # without a script's imports, whose CPU use comes in waves too
    end = Span(max(span.start, span.end - DETAILED_SECONDS), span.end)
    if not (tooth := find_saw_tooth(run, end) or find_saw_tooth(run, span)):
        return
    troughs, length = tooth.troughs, float(np.median([trough.seconds for trough in tooth.troughs]))
    at_work = {node.name: np.nansum([run.cpus(node.name, t) for t in troughs]) for node in run.result.nodes}
    low = float(np.mean([sum(run.cpus(name, trough) for name in run.computers) for trough in troughs]))
    cost = (tooth.peak_cpus - low) / tooth.peak_cpus * length / tooth.period_seconds
    # Waves that are there as far back as they can be seen are taken to have been there before.
    from_the_start = span.start < end.start <= troughs[0].start < end.start + 2 * tooth.period_seconds
    node = max(at_work, key=at_work.__getitem__)
    hottest = [line for chief in run.nodes("trainer") for line in run.seen.lines(chief, span)[:1]]
    if any(line.activity == "fetch" and line.share.value >= limits.ONLY_WAITS_SHARE for line in hottest):
        return  # the chief only waits for the steps that it has scheduled, so nothing serial was seen
    lines = [line for line in run.seen.lines(node, span) if line.activity not in {*STEPPING, "wait"}]
    yield suspect(
        "serial-phase",
        node,
        cost,
        Span(span.start if from_the_start else troughs[0].start, troughs[-1].start + tooth.period_seconds),
        f"Use falls from {tooth.peak_cpus:.1f} CPUs to {low:.1f} every {tooth.period_seconds:.1f} s, for "
        f"{length:.1f} s: {length / tooth.period_seconds:.0%} of the time. Without these troughs the run would be "
        f"up to {1 / (1 - min(cost, 0.99)):.1f} times as fast.",
        "Find what recurs with that period, such as evaluation, saving or reloading data at an epoch's end. "
        "Do it less often, or on a thread while training goes on.",
        next((line.frame.where for line in lines if line.share.samples >= 3), None),
    )


def slow_start(run: View) -> Iterator[Suspect]:
    if run.result.setup_seconds is None:
        return
    ready = {name: at for name, at in run.timeline.ready_seconds.items() if name not in run.nodes("trainer")}
    first = min(ready.values(), default=0)
    late = {name: at - first for name, at in ready.items() if at < run.whole.start}
    if run.place in ("workers", "all"):  # a node whose copy of the script sat idle while the others began
        copies = [name for name in ready if run.place == "all" or name in run.nodes("worker")]
        starts = {name: run.busy_from([name]) for name in copies}
        earliest = min((at for found in starts.values() for at in found), default=0)
        late |= {name: late.get(name, 0) + found[0] - earliest for name, found in starts.items() if found}
    for name, seconds in late.items():
        if seconds >= limits.LATE_SECONDS:
            evidence = f"A late node: it started {seconds:.1f} s after the first, and the others waited for it."
            advice = "The time did not go into creating variables. See that node's log and its host's load."
            yield suspect("slow-start", name, 1, Span(first, first + seconds), evidence, advice)

    # With --on all, every node is busy importing TensorFlow at first, and nothing can be told apart.
    if run.place == "chief" and run.nodes("ps") and max(late.values(), default=0) < limits.LATE_SECONDS:
        yield from _slow_variables(run)


def _slow_variables(run: View) -> Iterator[Suspect]:
    starts = run.busy_from(run.workers)
    span = Span(
        run.whole.start, max(starts[:2], default=0) if len(starts) >= min(2, len(run.workers)) else run.whole.end
    )
    (chief,) = run.nodes("trainer")
    lines = run.seen.lines(chief, run.whole, {"variables"})
    seconds = sum(line.share.value for line in lines) * run.whole.seconds
    if seconds >= limits.GRAPH_VARIABLES_SECONDS:
        # A graph's variables are only described where they are created. They are initialised as the session starts.
        seconds += sum(line.share.value for line in run.seen.lines(chief, run.whole, {"connect"})) * run.whole.seconds
    # Most samples are lost while variables are created, and sometimes all.
    batches = [b for b in run.seen.profile.variable_batches.get(chief, ()) if span.start <= b.at <= span.end]
    if (timed := sum(batch.seconds for batch in batches)) >= limits.MIN_COST_SHARE * span.seconds:
        seconds = max(seconds, timed)
    if run.seen.sees_the_work and seconds < limits.VARIABLES_SECONDS:
        return  # the time went into something else
    on_chief = run.cpus(chief, span) * span.seconds
    # Without what a ps uses when idle, which the first seconds of any script show. A health check may fall into
    # one of the two windows, and would be multiplied by the whole span.
    windows = Span(span.start + 0.5, span.start + 2), Span(span.start + 2, span.start + 3.5)
    idle = {name: min(run.cpus(name, window) for window in windows) for name in run.nodes("ps")}
    on_ps = sum((run.cpus(name, span) - cpus) * span.seconds for name, cpus in idle.items())
    times = span.steps()
    use = [np.diff(run.at(name, "cpu_seconds", times)) / np.diff(times) for name in run.workers if span.seconds]
    working = np.mean(np.max(use, axis=0) >= 3 * limits.BUSY_CPUS) if use else 1
    received = sum(run.rate(name, "rx_bytes", span) * span.seconds for name in run.nodes("ps"))
    eager = span.seconds >= limits.IMPORT_SECONDS and on_ps >= limits.PS_SETUP_CPU_SECONDS
    graph = span.seconds >= limits.GRAPH_START_SECONDS and on_ps >= limits.PS_GRAPH_CPU_SECONDS
    if (eager or (graph and not received < limits.PS_GRAPH_BYTES)) and working < 0.5:  # bytes may be unknown
        places = [line.frame.where for line in lines[:1]] or [batch.where for batch in batches if batch.where]
        yield suspect(
            "slow-start",
            chief,
            1 - limits.IMPORT_SECONDS / 2 / span.seconds,
            span,
            f"Slow variable creation, not a late node: every node answered, and for {span.seconds:.1f} s the workers "
            f"waited while the chief used {on_chief:.1f} CPU seconds and the ps tasks {on_ps:.1f}.",
            "Each variable costs ops and round trips, whatever its size. Use fewer and larger ones, or pack "
            "them with tfrig_ps.packed.PackedVariables.",
            statistics.mode(places) if places else None,
        )


def memory_growth(run: View) -> Iterator[Suspect]:
    # Allocators keep a few copies of the largest tensor, and take a while to reach that.
    sizes = [origin.output_bytes or 0 for origin in run.timeline.profile.origins.values()]
    sizes += [size for holders in run.timeline.weights.values() for size in holders.values()]
    least = max(limits.MIN_GROWTH_BYTES, limits.COPIES_KEPT * max(sizes, default=0))
    for node in run.result.nodes:
        began = run.busy_from([node.name]) if run.place in ("workers", "all") else []  # it may have been late
        start = max([run.whole.start, *began]) + (limits.IMPORT_SECONDS if run.place else 0)
        if run.seen.sees_the_work:
            start = (run.training if run.training.seconds else run.seen.after_start).start + limits.WARM_UP_SECONDS
        times = Span(start, max(start, run.whole.end)).steps()
        # Up to its peak, since a process that is ending gives its memory back.
        memory = np.nan_to_num(run.at(node.name, "memory_bytes", times))
        span = Span(start, float(times[np.argmax(memory)]))
        # The least that it held from each moment on: what is freed again is no growth.
        kept = np.minimum.accumulate(memory[times <= span.end][::-1])[::-1]
        held = np.interp(np.linspace(span.start, span.end, 5), times[: len(kept)], kept)
        growth = held[-1] - held[0]
        if span.seconds > (run.whole.end - start) / 2 and growth >= least and np.diff(held).min() >= growth / 10:
            yield suspect(
                "memory-growth",
                node.name,
                limits.MIN_COST_SHARE * 3,  # it costs no time yet, but it ends a long enough run
                span,
                f"Its memory grew steadily from {format_bytes(held[0])} to {format_bytes(held[-1])}: "
                f"{format_bytes(60 * growth / span.seconds)} a minute.",
                "Look for ops that are added to a graph in the loop, a tf.function that is traced again and again, "
                "or results that are kept in a list.",
            )


def gpu_held_idle(run: View) -> Iterator[Suspect]:
    span = run.work if run.work.seconds else run.whole
    for node in run.result.nodes:
        held, use = (run.mean(node.name, field, span) for field in ("gpu_memory_bytes", "gpu_use"))
        if held >= limits.GPU_HELD_BYTES and use < limits.GPU_IDLE_USE:
            yield suspect(
                "gpu-held-idle",
                node.name,
                0.5,
                span,
                f"{format_bytes(held)} of its GPU was held for {span.seconds:.0f} s, at {use:.0%} use.",
                "Check that the step is placed on the GPU. If it needs none, leave out --gpus; if it needs little, "
                "keep memory growth on.",
            )
