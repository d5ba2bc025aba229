"""Choosing what each chart shows, and filling page.html with the charts and tables of one or more runs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from tfrig.checks.outcome import Probed
from tfrig.common.chief import chief_of, node_label, node_phrase
from tfrig.common.result import Result, headline, name_order
from tfrig.common.steps import is_synchronous
from tfrig.common.text import format_bytes
from tfrig.common.timeline import Sample, Timeline, cpu_use
from tfrig.findings import thresholds
from tfrig.findings.speedup import Sweep
from tfrig.findings.view import View
from tfrig.report import checklist, link_forecast, sections, summary, sweep_table, verdict
from tfrig.report.charts import (
    MAX_POINTS,
    Lane,
    Series,
    downsample,
    lanes_chart,
    lines_chart,
    resample,
    run_colour,
    speedup_chart,
)

Runs = Sequence[tuple[Result, Timeline]]

EVENTS_SHOWN = 100
SNAPSHOTS_SHOWN = 2
#: A chart's width by the page's number of columns, so that its text comes out about as large as the page's.
LANES_CHART_WIDTHS = {1: 1000, 2: 620, 3: 480}
PAGE_WIDTHS = {1: 1000, 2: 1300, 3: 1600}
LINES_CHART_WIDTHS = {1: 490, 2: 620, 3: 620}
#: The speed is drawn as its mean over this long. Counts come twice a second.
SPEED_STEP_SECONDS = 0.5
#: A run with more nodes gets lower lanes.
MAX_NODES_AT_FULL_HEIGHT = 8


def render(runs: Runs, titles: Sequence[str]) -> str:
    columns = 2 if len(runs) == 4 else min(len(runs), 3)
    contents = []
    for number, ((result, timeline), title) in enumerate(zip(runs, titles, strict=True)):
        charts = _node_charts(result, timeline, runs, LANES_CHART_WIDTHS[columns])
        contents.append({"title": title, "colour": run_colour(number), **_tables(result, timeline), **charts})
    results = [result for result, _ in runs]
    return _template("page.html").render(
        runs=contents,
        columns=columns,
        comparison=summary.comparison_table(results, with_differences=True),
        speeds=_speed_chart(runs, PAGE_WIDTHS[columns]),
        curves=_learning_curves(runs, LINES_CHART_WIDTHS[columns]),
        settings=sections.setting_rows(results),
        node_header=summary.NODE_HEADER,
        part_names=verdict.PART_NAMES,
    )


def render_sweep(sweep: Sweep, largest: Result) -> str:
    """Return a sweep's page. `largest` is its largest measured run."""
    clusters = [row for row in sweep.rows if row.workers]
    return _template("sweep.html").render(
        program=summary.program_name(largest),
        sweep=sweep,
        header=sweep_table.HEADER,
        rows=[(sweep_table.cells(row), row.measured) for row in sweep.rows],
        chart=speedup_chart([(row.workers, row.speedup, row.measured) for row in clusters], PAGE_WIDTHS[1]),
    )


def _template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("tfrig.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name)


def _tables(result: Result, timeline: Timeline) -> dict[str, Any]:
    """Return all that the template shows of one run, apart from its charts."""
    run = View(result, timeline)
    probed = Probed(result, timeline)
    routes = sections.routes(run)
    snapshots = timeline.profile.snapshots[-SNAPSHOTS_SHOWN:]
    return {
        "result": result,
        "has_chief": chief_of(result) is not None,
        "label": partial(node_label, result),
        "phrase": partial(node_phrase, result),
        "headline": checklist.check_verdict(result) if probed.is_check else headline(result),
        "figures": [] if probed.is_check else sections.key_figures(result),
        "checks": result.checks,
        "examples": checklist.example_rows(probed),
        "replicas": checklist.replica_rows(probed),
        "stacks": [(snapshot.reason, snapshot.seconds, summary.stacks_text(snapshot)) for snapshot in snapshots],
        "lines": sections.hot_lines(run),
        "flames": sections.flame_graphs(run),
        "shares": sections.share_rows(result),
        "times": [] if probed.is_check else sections.time_rows(run),
        "step_time": verdict.step_time_text(run),
        "coverage": [] if result.error or probed.is_check else verdict.coverage_lines(run),
        "idle": idle_nodes(result, timeline),
        "servers": sections.ps_rows(result),
        "network": None if probed.is_check else link_forecast.section(run),
        "weights": sections.weight_rows(result, timeline),
        "ops": sections.op_rows(result, timeline),
        "traced_seconds": timeline.profile.traced_seconds,
        "routes": routes,
        "senders": sorted({route.source for route in routes}, key=name_order),
        "receivers": sorted({route.target for route in routes}, key=name_order),
        "events": result.events[:EVENTS_SHOWN],
        "nodes": summary.node_rows(result),
    }


def _node_charts(result: Result, timeline: Timeline, all_runs: Runs, width: int) -> dict[str, Markup | None]:
    """Draw one run's charts over time, on the time axis and memory scales that all runs on the page share."""
    end_seconds = max(_end_seconds(*run) for run in all_runs) or 1

    def chart(lanes: list[Lane], lane_height: int) -> Markup | None:
        if not lanes:
            return None
        if len(result.nodes) > MAX_NODES_AT_FULL_HEIGHT:
            lane_height = lane_height * 3 // 5
        lanes = [replace(lane, label=node_label(result, lane.name)) for lane in lanes]
        return lanes_chart(lanes, timeline.phases, result.events[:EVENTS_SHOWN], end_seconds, width, lane_height)

    def memory_chart(field: str) -> Markup | None:
        peaks = [_peak(samples, field) for _, other in all_runs for samples in other.samples.values()]
        return chart(_memory_lanes(result, timeline, field, top=max(peaks, default=0) or 1), 26)

    return {
        "cpu": chart(cpu_lanes(result, timeline), 44),
        "memory": memory_chart("memory_bytes"),
        "gpu": chart(_gpu_lanes(result, timeline), 36),
        "gpu_memory": memory_chart("gpu_memory_bytes"),
    }


def _end_seconds(result: Result, timeline: Timeline) -> float:
    ends = [samples[-1].seconds for samples in timeline.samples.values() if samples]
    ends += [phase.end for phase in timeline.phases]
    ends += [event.seconds for event in result.events]
    return max([0, *ends])


def cpu_lanes(result: Result, timeline: Timeline) -> list[Lane]:
    """Return a lane for every node, or none if no node was measured."""
    setup_end = _setup_end(result, timeline)
    lanes = []
    for name, role, samples in _nodes(result, timeline):
        used = resample(samples, "cpu_seconds")
        if used is None:
            lanes.append(Lane(name, role, "not measured"))
            continue
        allowed = resample(samples, "allowed_cpus")
        top = max(used.highest, allowed.highest if allowed else 1) or 1
        lanes.append(Lane(name, role, _cpu_note(samples, setup_end), used, top, allowed))
    return lanes if any(lane.values for lane in lanes) else []


def _setup_end(result: Result, timeline: Timeline) -> float:
    if result.setup_seconds:
        return result.setup_seconds
    for phase in timeline.phases:
        if phase.name == "set-up":
            return phase.end
    return 0


def _cpu_note(samples: Sequence[Sample], setup_end: float) -> str:
    mean = cpu_use([sample for sample in samples if sample.seconds >= setup_end and sample.cpu_seconds is not None])
    note = "set-up only" if mean is None else f"mean {mean:.2f}"
    limits = sorted({round(sample.allowed_cpus, 2) for sample in samples if sample.allowed_cpus is not None})
    if limits:
        note += f", limit {limits[0]:g}"
    if len(limits) > 1:
        note += f" to {limits[-1]:g}"
    return note


def _memory_lanes(result: Result, timeline: Timeline, field: str, top: float) -> list[Lane]:
    lanes = []
    for name, role, samples in _nodes(result, timeline):
        if used := resample(samples, field):
            lanes.append(Lane(name, role, f"peak {format_bytes(_peak(samples, field))}", used, top))
    return lanes


def _gpu_lanes(result: Result, timeline: Timeline) -> list[Lane]:
    lanes = []
    for name, role, samples in _nodes(result, timeline):
        if used := resample(samples, "gpu_use"):
            whole_gpu = Series(used.seconds, np.where(np.isnan(used.values), np.nan, 1))
            lanes.append(Lane(name, role, f"peak {_peak(samples, 'gpu_use'):.0%}", used, limit=whole_gpu))
    return lanes


def _peak(samples: Sequence[Sample], field: str) -> float:
    return max((getattr(sample, field) or 0 for sample in samples), default=0)


def _nodes(result: Result, timeline: Timeline) -> Iterator[tuple[str, str, list[Sample]]]:
    """Yield the name, role and samples of each node that is drawn. One that only the timeline knows is a worker."""
    roles = {node.name: node.role for node in result.nodes}
    idle = idle_nodes(result, timeline)
    for name in [*roles, *sorted(timeline.samples.keys() - roles.keys(), key=name_order)]:
        if name not in idle:
            yield name, roles.get(name, "worker"), timeline.samples.get(name, [])


def idle_nodes(result: Result, timeline: Timeline) -> list[str]:
    """Return the nodes that the charts leave out: those that had no part in the run, or never got busy in it.

    A worker is drawn all the same, and so is a node that a finding or an event names.
    """
    named = {*(finding.node for finding in result.findings), *(event.node for event in result.events)}
    idle = []
    for node in result.nodes:
        use = cpu_use(timeline.samples.get(node.name, []))
        has_no_task = result.config.get("on") == "workers"
        is_unused = use is not None and use < thresholds.IDLE_NODE_CPUS and node.name not in timeline.profile.samples
        if (
            node.role != "worker"
            and node.name not in named
            and (has_no_task or (is_unused and not node.variable_bytes))
        ):
            idle.append(node.name)
    return idle


def _speed_chart(runs: Runs, width: int) -> tuple[str, Markup] | None:
    """Return the unit and the chart of the runs' speeds over time, if any run counted its steps."""
    by_examples = all(result.examples_per_second for result, _ in runs)
    lines = [_speed_series(result, timeline, by_examples) for result, timeline in runs]
    if not any(lines) or all(result.config.get("check") for result, _ in runs):
        return None
    return "Examples a second" if by_examples else "Steps a second", lines_chart(
        lines, width, percent=False, from_zero=True
    )


def _speed_series(result: Result, timeline: Timeline, by_examples: bool) -> Series | None:
    logs = list(timeline.profile.steps.values())
    if logs:
        counters = [
            [(count.at, count.examples if by_examples else count.steps) for count in log.counts] for log in logs
        ]
    elif by_examples:
        counters = [[(point.seconds, point.examples) for point in timeline.progress]]
    else:
        return None
    tables = [np.array(counter, float) for counter in counters if len(counter) > 1]
    if not tables:
        return None
    start = min(table[0, 0] for table in tables)
    end = max(table[-1, 0] for table in tables)
    if end <= start:
        return None
    edges = np.linspace(start, end, 1 + int(np.clip((end - start) / SPEED_STEP_SECONDS, 1, MAX_POINTS)))
    rates = np.array([np.diff(np.interp(edges, *table.T)) / np.diff(edges) for table in tables])
    is_shared_step = is_synchronous(logs) and not by_examples
    speeds = rates.max(axis=0) if is_shared_step else rates.sum(axis=0)
    return downsample(((edges[1:] + edges[:-1]) / 2 - start).tolist(), speeds.tolist())


def _learning_curves(runs: Runs, width: int) -> dict[str, Markup]:
    """Draw the loss and accuracy on the training and validation data, where any run has them."""
    charts = {}
    for name in ("loss", "accuracy", "validation loss", "validation accuracy"):
        lines = [_learning_curve(result, timeline, name) for result, timeline in runs]
        if any(lines):
            charts[name] = lines_chart(lines, width, percent=name.endswith("accuracy"))
    return charts


def _learning_curve(result: Result, timeline: Timeline, name: str) -> Series | None:
    metric = name.removeprefix("validation ")
    if name.startswith("validation "):
        points = [(point.seconds, point.scores.get(metric)) for point in timeline.validation]
    else:
        points = [(point.seconds, getattr(point, metric)) for point in timeline.progress]
    training_start = result.setup_seconds or 0
    return downsample([max(0, at - training_start) for at, _ in points], [value for _, value in points])
