"""trace.json: all nodes on one clock, in the Trace Event Format that Perfetto opens."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from tfrig.common.profile import OpTrace, Profile
from tfrig.common.record import Result, name_order
from tfrig.common.stacks import DOING
from tfrig.common.timeline import Sample, Timeline

Entry = dict[str, Any]
#: start and end in microseconds, name, category and arguments
Slice = tuple[int, int, str, str, dict[str, str]]
#: The rates are averaged over this many samples.
STRIDE = 3
_RATES = {"cpu_seconds": "CPUs in use", "rx_bytes": "bytes/s in", "tx_bytes": "bytes/s out"}


def chrome_trace(result: Result, timeline: Timeline) -> dict[str, Any]:
    profile = timeline.profile
    nodes = sorted({*timeline.samples, *profile.samples, *(trace.node for trace in profile.traces)}, key=name_order)
    phases: list[Slice] = [(_micros(p.start), _micros(p.end), p.name, "phase", {}) for p in timeline.phases]
    events: list[Slice] = [
        (_micros(e.seconds), _micros(e.seconds), e.kind, "event", {"node": e.node or "", "detail": e.detail})
        for e in result.events
    ]
    entries = list(_process(1, f"run {result.id}", {"phases": phases, "events": events}))
    for pid, node in enumerate(nodes, start=2):
        tracks = {"Python, sampled": _stacks(profile, node)}
        for trace in (trace for trace in profile.traces if trace.node == node):
            for name, one in _ops(trace, profile):
                tracks.setdefault(name, []).append(one)
        entries += [*_process(pid, node, tracks), *_counters(pid, timeline.samples.get(node, ()))]
    return {"traceEvents": entries, "displayTimeUnit": "ms"}


def _micros(seconds: float) -> int:
    return max(0, round(seconds * 1e6))


def _process(pid: int, name: str, tracks: dict[str, list[Slice]]) -> Iterator[Entry]:
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    lanes = [(track, lane) for track, slices in tracks.items() for lane in _nested(slices)]
    for tid, (track, lane) in enumerate(lanes, start=1000 * pid):
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": track}}
        for start, end, label, category, arguments in lane:
            entry = {"ph": "X", "name": label, "cat": category, "pid": pid, "tid": tid, "ts": start, "dur": end - start}
            yield entry | {"args": arguments} if arguments else entry


def _nested(slices: list[Slice]) -> list[list[Slice]]:
    """Perfetto drops a slice that overlaps another without lying inside it, so such a one gets another lane."""
    lanes: list[tuple[list[Slice], list[int]]] = []  # each with the ends of its open slices
    for one in sorted(slices, key=lambda one: (one[0], -one[1])):
        fresh: tuple[list[Slice], list[int]] = [], []
        for lane, ends in [*lanes, fresh]:
            while ends and ends[-1] <= one[0]:
                ends.pop()
            if not ends or one[1] <= ends[-1]:
                lanes += [fresh] * (lane is fresh[0])
                lane.append(one)
                ends.append(one[1])
                break
    return [lane for lane, _ in lanes]


def _stacks(profile: Profile, node: str) -> list[Slice]:
    """The main thread. Each sample lasts until the next, and equal frames in a row are joined."""
    samples = [
        (s, profile.stacks[s.stack]) for s in profile.samples.get(node, ()) if 0 <= s.stack < len(profile.stacks)
    ]
    slices: list[Slice] = []
    running: list[tuple[str, str, int]] = []
    end = 0
    for sample, stack in [*((s, stack) for s, stack in samples if stack.is_main), (None, None)]:
        start = max(end, _micros(sample.at - sample.seconds / 2)) if sample else end
        wanted = [*((f.where, f.source) for f in stack.frames), (DOING[stack.activity], "")] if stack else []
        kept = 0
        while start - end < 1e6 and kept < min(len(running), len(wanted)) and running[kept][:2] == wanted[kept]:
            kept += 1
        slices += [(at, end, name, "python", {"source": text} if text else {}) for name, text, at in running[kept:]]
        running[kept:] = [(name, text, start) for name, text in wanted[kept:]]
        end = max(start + 1, _micros(sample.at + sample.seconds / 2)) if sample else end
    return slices


def _ops(trace: OpTrace, profile: Profile) -> Iterator[tuple[str, Slice]]:
    yield "op traces", (_micros(trace.start), _micros(trace.start + trace.seconds), "op trace", "trace", {})
    for start, seconds, thread, name, kind in trace.events:
        origin = profile.origins.get(name.rpartition(":")[0])
        arguments = {"where": origin.where} if origin and origin.where else {}
        track = f"ops, thread {thread}" if thread >= 0 else f"GPU stream {-thread}"
        yield track, (_micros(trace.start + start), _micros(trace.start + start + seconds), name, kind, arguments)


def _counters(pid: int, samples: Sequence[Sample]) -> Iterator[Entry]:
    for before, after in pairwise(samples[::STRIDE]):
        values = {"memory bytes": after.memory_bytes, "GPU use": after.gpu_use}
        for field, name in _RATES.items() if after.seconds > before.seconds else ():
            if None not in (ends := (getattr(before, field), getattr(after, field))):
                values[name] = round((ends[1] - ends[0]) / (after.seconds - before.seconds), 3)
        for name, value in values.items():
            if value is not None:
                first, rest = name.split(maxsplit=1)  # Perfetto joins them again
                yield {"ph": "C", "name": first, "pid": pid, "ts": _micros(before.seconds), "args": {rest: value}}
