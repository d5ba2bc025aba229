"""Rules on memory: memory-growth and gpu-held-idle."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tfrig.common.stacks import Frame
from tfrig.common.text import format_bytes
from tfrig.findings import thresholds
from tfrig.findings.script_profile import Span
from tfrig.findings.view import Candidate, View, candidate

_ADVICE = (
    "Look for ops that are added to a graph in the loop, a tf.function that is traced again and again, or results that "
    "are kept in a list."
)
_KEPT_ADVICE = (
    "Keep only the numbers that you need, as with float(loss) or history.history, and not tensors, batches or objects "
    "that hold a model."
)


def memory_growth(run: View) -> Iterator[Candidate]:
    """Find the node whose memory grows most, of those where it grows in every quarter of the training."""
    if not _has_cache(run) and (found := _growths(run)):
        _, largest = max(found, key=lambda growth: growth[0])
        yield largest


def may_be_a_filling_cache(run: View) -> bool:
    """Return whether memory grew in a script with a cache(), which does that throughout its first epoch."""
    return _has_cache(run) and bool(_growths(run))


def _has_cache(run: View) -> bool:
    return any(stage.kind == "Cache" for stage in run.timeline.profile.stages)


def _growths(run: View) -> list[tuple[float, Candidate]]:
    return [growth for node in run.result.nodes if (growth := _growth_on(run, node.name))]


def _growth_on(run: View, name: str) -> tuple[float, Candidate] | None:
    """Return the bytes by which a node's memory grew, and the candidate for that."""
    span = _span_to_judge(run, name)
    times = span.grid()
    memory = np.nan_to_num(run.at(name, "memory_bytes", times))
    # What is freed again is no growth, so take the least that the node held from each moment on.
    retained = np.minimum.accumulate(memory[::-1])[::-1]
    at_quarters = np.interp(np.linspace(span.start, span.end, 5), times, retained)
    growth = float(at_quarters[-1] - at_quarters[0])
    if growth < thresholds.MIN_GROWTH_BYTES or np.diff(at_quarters).min() < thresholds.QUARTER_OF_GROWTH * growth:
        return None
    line = _allocating_line(run, name, span)
    copies = thresholds.COPIES_KEPT_BY_A_LINE if line and line.kept_at else thresholds.COPIES_KEPT
    if growth < copies * _largest_tensor_bytes(run):  # an allocator caches a few
        return None

    evidence = (
        f"Memory use grew steadily from {format_bytes(at_quarters[0])} to {format_bytes(at_quarters[-1])}: "
        f"{format_bytes(60 * growth / span.seconds)} a minute."
    )
    where = None
    advice = _ADVICE
    if line and line.kept_at:
        where = line.kept_at
        keeps = "which keeps its results" if line.kept_at == line.where else f"whose result {line.kept_at} keeps"
        evidence += f" It grew at {line.where} (`{line.source}`), {keeps}."
        advice = _KEPT_ADVICE
    elif line:
        where = line.where
        evidence += f" It grew most at {line.where} (`{line.source}`)."
    cost_share = thresholds.MIN_COST_SHARE * 3  # it costs no time yet, but it ends a long enough run
    return growth, candidate(
        "memory-growth", name, span, cost_share=cost_share, evidence=evidence, advice=advice, where=where
    )


def _largest_tensor_bytes(run: View) -> int:
    sizes = [origin.output_bytes or 0 for origin in run.timeline.profile.origins.values()]
    sizes += [size for size_by_node in run.timeline.weights.values() for size in size_by_node.values()]
    return max(sizes, default=0)


def _span_to_judge(run: View, name: str) -> Span:
    """Return the time in which a healthy node's memory stays level."""
    if run.profile.steps and run.profile.training.seconds:
        training = run.profile.training_of(name)
        return Span(min(training.start + thresholds.WARM_UP_SECONDS, training.end), training.end)

    if run.profile.covers_work:
        start = (run.training if run.training.seconds else run.profile.after_start).start + thresholds.WARM_UP_SECONDS
    elif not run.launch_mode:
        start = run.whole.start
    elif run.launch_mode in ("workers", "all"):  # its script may have started late
        start = max([run.whole.start, *run.busy_starts([name])]) + thresholds.IMPORT_SECONDS
    else:
        start = run.whole.start + thresholds.IMPORT_SECONDS
    # With no count of steps to show the end, stop at the peak: a process that is ending gives its memory back.
    times = Span(start, max(start, run.whole.end)).grid()
    peak_at = float(times[np.argmax(np.nan_to_num(run.at(name, "memory_bytes", times)))])
    return Span(start, peak_at if peak_at - start > (run.whole.end - start) / 2 else start)


def _allocating_line(run: View, name: str, span: Span) -> Frame | None:
    """Return the line that ran while the memory rose. One whose result is kept goes before those that it calls."""
    samples = list(run.profile.samples(name, span))
    times = np.array([sample.at for sample, _ in samples])
    margin = thresholds.SAMPLE_TIME_ERROR_SECONDS
    rises = run.at(name, "memory_bytes", times + margin) - run.at(name, "memory_bytes", times - margin)

    kept: dict[Frame, float] = defaultdict(float)
    innermost: dict[Frame, float] = defaultdict(float)
    total = 0.0
    for (sample, stack), rise in zip(samples, rises, strict=True):
        weight = max(0, rise) * sample.seconds
        total += weight
        for frame in set(stack.frames):
            if frame.kept_at:
                kept[frame] += weight
        if stack.frames:
            innermost[stack.frames[-1]] += weight
    for weights in (kept, innermost):
        line = max(weights, key=weights.__getitem__, default=None)
        if line and weights[line] >= thresholds.BOUND_SHARE * total > 0:
            return line
    return None


def gpu_held_idle(run: View) -> Iterator[Candidate]:
    """Find nodes that hold much of a GPU's memory and hardly use the GPU."""
    span = run.work if run.work.seconds else run.whole
    for node in run.result.nodes:
        held = run.mean(node.name, "gpu_memory_bytes", span)
        use = run.mean(node.name, "gpu_use", span)
        if held >= thresholds.GPU_HELD_BYTES and use < thresholds.GPU_IDLE_USE:
            yield candidate(
                "gpu-held-idle",
                node.name,
                span,
                cost_share=0.5,
                evidence=f"{format_bytes(held)} of GPU memory was reserved for {span.seconds:.0f} s, while the GPU was "
                f"busy {use:.0%} of the time.",
                advice="Check that the step is placed on the GPU. If it needs none, leave out --gpus; if it needs "
                "little, keep memory growth on.",
            )
