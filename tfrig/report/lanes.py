"""What each node's row shows in the charts over time. A chart with nothing measured has no rows."""

from collections.abc import Iterator

from tfrig.common.record import Result, name_order
from tfrig.common.timeline import Sample, Timeline, cpu_use
from tfrig.host.text import format_bytes
from tfrig.report.charts import Lane
from tfrig.report.series import resample


def cpu_lanes(result: Result, timeline: Timeline) -> list[Lane]:
    lanes = []
    began = result.setup_seconds or next((phase.end for phase in timeline.phases if phase.name == "set-up"), 0)
    for name, role, samples in _nodes(result, timeline):
        use, allowed = resample(samples, "cpu_seconds"), resample(samples, "allowed_cpus")
        if use is None:
            lanes.append(Lane(name, role, "not measured"))
            continue
        after_setup = cpu_use([s for s in samples if s.seconds >= began and s.cpu_seconds is not None])
        note = "set-up only" if after_setup is None else f"mean {after_setup:.2f}"
        if limits := sorted({round(s.allowed_cpus, 2) for s in samples if s.allowed_cpus is not None}):
            note += f", allowed {limits[0]:g}" + (f" to {limits[-1]:g}" if len(limits) > 1 else "")
        top = max(use.highest, allowed.highest if allowed else 1) or 1
        lanes.append(Lane(name, role, note, use, top, allowed))
    return lanes if any(lane.values for lane in lanes) else []


def byte_lanes(result: Result, timeline: Timeline, field: str, top: float) -> list[Lane]:
    return [
        Lane(name, role, f"peak {format_bytes(max(getattr(s, field) or 0 for s in samples))}", series, top or 1)
        for name, role, samples in _nodes(result, timeline)
        if (series := resample(samples, field))
    ]


def gpu_lanes(result: Result, timeline: Timeline) -> list[Lane]:
    lanes = []
    for name, role, samples in _nodes(result, timeline):
        if use := resample(samples, "gpu_use"):
            full = use._replace(values=use.values * 0 + 1)
            lanes.append(Lane(name, role, f"peak {max(s.gpu_use or 0 for s in samples):.0%}", use, 1, full))
    return lanes


def _nodes(result: Result, timeline: Timeline) -> Iterator[tuple[str, str, list[Sample]]]:
    roles = {node.name: node.role for node in result.nodes}
    for name in [*roles, *sorted(timeline.samples.keys() - roles.keys(), key=name_order)]:
        yield name, roles.get(name, "worker"), timeline.samples.get(name, [])
