"""The report's charts: measurements cut down to series of bounded length, and drawn as inline SVG.

Colours are the names of page.css's variables, so one drawing suits both light and dark. Lengths are in the SVG's own
units, which are about a pixel each, and y grows downwards.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from tfrig.common.result import Event
from tfrig.common.timeline import COUNTERS, Phase, Sample

Floats = NDArray[np.float64]

#: About one point for every three pixels.
MAX_POINTS = 320
#: The kernel counts CPU time in ticks of 10 ms, which is mere noise over a shorter step.
MIN_STEP_SECONDS = 0.2
#: An interval between samples is a gap if it is both this long and this many times its neighbours. Length alone would
#: not do, since a long run keeps only some of its old samples.
GAP_SECONDS = 2.0
GAP_FACTOR = 4

RUN_COLOURS = ("run-0", "run-1", "run-2", "run-3", "run-4")
CHARACTER_WIDTH = 7
MARGIN = 24
EVENT_NUMBERS_HEIGHT = 14
PHASE_STRIP_HEIGHT = 18
LANE_LABEL_HEIGHT = 24
TIME_AXIS_HEIGHT = 26
LINE_CHART_HEIGHT = 240
SPEEDUP_CHART_HEIGHT = 340
#: A line chart has a logarithmic axis if its largest value is over this many times its smallest.
LOG_SCALE_RATIO = 20


class Series(NamedTuple):
    """Values over time. NaN stands for a time that was not measured."""

    seconds: Floats
    values: Floats

    @property
    def highest(self) -> float:
        return float(np.nanmax(self.values))


def resample(samples: Sequence[Sample], field: str) -> Series | None:
    """Return a field's mean over even steps of time or, for a counter, its rate. None if it was not measured."""
    column = Sample._fields.index(field)
    readings = [(sample.seconds, sample[column]) for sample in samples if sample[column] is not None]
    known = np.array(readings, dtype=float).reshape(-1, 2)
    seconds, first_indexes = np.unique(known[:, 0], return_index=True)
    if len(seconds) < 2:
        return None
    values = known[first_indexes, 1]
    intervals = np.diff(seconds)

    # A mean over a step is an integral over the step's length. A counter is the integral of its rate already.
    trapezoids = intervals * (values[1:] + values[:-1]) / 2
    integrals = np.diff(values).clip(0) if field in COUNTERS else trapezoids
    longer_neighbour = np.maximum(np.append(intervals[1:], 0), np.append(0, intervals[:-1]))
    is_gap = (intervals >= GAP_SECONDS) & (intervals >= GAP_FACTOR * longer_neighbour) & (len(intervals) > 1)

    steps = int(np.clip((seconds[-1] - seconds[0]) / MIN_STEP_SECONDS, 1, MAX_POINTS))
    edges = np.linspace(seconds[0], seconds[-1], steps + 1)

    def sum_by_step(by_interval: Floats) -> Floats:
        running_total = np.append(0, np.cumsum(np.where(is_gap, 0, by_interval)))
        sums: Floats = np.diff(np.interp(edges, seconds, running_total))
        return sums

    measured_seconds = sum_by_step(intervals)
    means = sum_by_step(integrals) / np.where(measured_seconds > 1e-9, measured_seconds, np.nan)
    # Each mean stands at the middle of its step, and the outer two reach to the ends.
    middles = (edges[1:] + edges[:-1]) / 2
    return Series(np.concatenate([edges[:1], middles, edges[-1:]]), np.pad(means, 1, mode="edge"))


def downsample(seconds: Sequence[float], values: Sequence[float | None]) -> Series | None:
    """Return at most MAX_POINTS means of neighbouring points, or None if no value is a finite number."""
    points = np.array([seconds, values], dtype=float)
    points = points[:, np.isfinite(points[1])]
    if not points.size:
        return None
    groups = np.array_split(points, min(MAX_POINTS, points.shape[1]), axis=1)
    return Series(*np.array([group.mean(axis=1) for group in groups]).T)


@dataclass(frozen=True)
class Lane:
    """One node's row in a chart over time."""

    name: str
    role: str
    note: str
    values: Series | None = None
    #: The value that fills the row.
    top: float = 1
    #: What the node was allowed, which is drawn behind the values.
    limit: Series | None = None
    #: The text to show, if it is not the name.
    label: str = ""


class _Canvas:
    """An SVG whose x axis is time, from 0 at ``left`` to ``end_seconds`` at the right margin."""

    def __init__(self, width: int, height: int, left: int, end_seconds: float) -> None:
        self.width = width
        self.height = height
        self.left = left
        self.right = width - MARGIN
        self.end_seconds = end_seconds
        self._elements: list[Markup] = []

    def x(self, seconds: float) -> float:
        return self.left + (self.right - self.left) * seconds / self.end_seconds

    def _add(self, template: str, *values: object) -> None:
        """Add an element. Every value is escaped, so a user's names stay text."""
        rounded = [round(float(value), 2) if isinstance(value, float) else value for value in values]
        self._elements.append(Markup(template).format(*rounded))

    def text(self, x: float, y: float, text: str, anchor: str = "start", colour: str = "ink", size: int = 12) -> None:
        template = '<text x="{}" y="{}" text-anchor="{}" font-size="{}" fill="var(--{})">{}</text>'
        self._add(template, x, y, anchor, size, colour, text)

    def fill(self, path: str, colour: str, opacity: float = 1) -> None:
        if path:
            self._add('<path d="{}" fill="var(--{})" opacity="{}"/>', path, colour, opacity)

    def stroke(self, path: str, colour: str, width: float = 1, dashes: str = "none") -> None:
        if path:
            template = '<path d="{}" fill="none" stroke="var(--{})" stroke-width="{}" stroke-dasharray="{}"/>'
            self._add(template, path, colour, width, dashes)

    def dot(self, x: float, y: float, colour: str) -> None:
        self._add('<circle cx="{}" cy="{}" r="3.5" fill="var(--{})"/>', x, y, colour)

    def draw_time_axis(self) -> None:
        y = self.height - TIME_AXIS_HEIGHT
        unit, unit_seconds = _time_unit(self.end_seconds)
        self.stroke(_horizontal(y, self.left, self.right), "rule")
        for tick in _linear_ticks(0, self.end_seconds / unit_seconds, max_intervals=self.width // 90):
            x = self.x(tick * unit_seconds)
            self.stroke(_vertical(x, y, y + 4), "muted", width=0.8)
            self.text(x, y + 18, f"{tick:g} {unit}", "middle", "muted")

    def svg(self) -> Markup:
        return Markup('<svg viewBox="0 0 {} {}">{}</svg>').format(
            self.width, self.height, Markup().join(self._elements)
        )


def lanes_chart(
    lanes: Sequence[Lane],
    phases: Sequence[Phase],
    events: Sequence[Event],
    end_seconds: float,
    width: int,
    lane_height: int,
) -> Markup:
    """Draw a row for each node, under a strip of the run's phases. Events are numbered from 1."""
    top = EVENT_NUMBERS_HEIGHT + (PHASE_STRIP_HEIGHT if phases else 0)
    row_height = LANE_LABEL_HEIGHT + lane_height
    bottom = top + len(lanes) * row_height + 4
    canvas = _Canvas(width, bottom + TIME_AXIS_HEIGHT, MARGIN, end_seconds)

    _draw_phases(canvas, phases, top, bottom)
    extents = {}
    for number, lane in enumerate(lanes, start=1):
        baseline = top + number * row_height
        extents[lane.name] = (baseline - lane_height, baseline)
        _draw_lane(canvas, lane, baseline, lane_height)
    _draw_events(canvas, events, extents, bottom)
    canvas.draw_time_axis()
    return canvas.svg()


def _draw_lane(canvas: _Canvas, lane: Lane, baseline: int, height: int) -> None:
    max_characters = max(12, (canvas.right - canvas.left) // CHARACTER_WIDTH - len(lane.note) - 2)
    name = lane.label or lane.name
    if len(name) > max_characters:  # nodes' names differ at the end
        name = "…" + name[-(max_characters - 1) :]
    label_y = baseline - height - 5
    canvas.text(canvas.left, label_y, name)
    canvas.text(canvas.right, label_y, lane.note, "end", "muted")

    def draw_area(series: Series, colour: str) -> None:
        for stretch in _split_at_gaps(series):
            points = [(canvas.x(at), baseline - height * value / lane.top) for at, value in stretch]
            canvas.fill(_polyline([(points[0][0], baseline), *points, (points[-1][0], baseline)]), colour)

    if lane.limit is not None:
        draw_area(lane.limit, "track")
    if lane.values is not None:
        draw_area(lane.values, lane.role)
        for stretch in _split_at_gaps(lane.values):  # a line, so that a measured 0 differs from a gap
            canvas.stroke(_horizontal(baseline, canvas.x(stretch[0][0]), canvas.x(stretch[-1][0])), lane.role)


def _split_at_gaps(series: Series) -> list[list[tuple[float, float]]]:
    """Return each stretch of measured values, as (seconds, value) pairs."""
    stretches: list[list[tuple[float, float]]] = [[]]
    for seconds, value in zip(series.seconds.tolist(), series.values.tolist(), strict=True):
        if math.isnan(value):
            stretches.append([])
        else:
            stretches[-1].append((seconds, value))
    return [stretch for stretch in stretches if stretch]


def _draw_phases(canvas: _Canvas, phases: Sequence[Phase], top: int, bottom: int) -> None:
    """Draw the strip above ``top``. Epochs make one band, and pauses in training are also shaded across the lanes."""

    def width_of(phase: Phase) -> float:
        return canvas.x(phase.end) - canvas.x(phase.start)

    def boxes(chosen: Sequence[Phase], upper: int, lower: int) -> str:
        return "".join(_box(canvas.x(phase.start), canvas.x(phase.end), upper, lower) for phase in chosen)

    epochs = [phase for phase in phases if phase.name.startswith("epoch ")]
    others = [phase for phase in phases if not phase.name.startswith("epoch ") and width_of(phase) > 0.5]
    pauses = [phase for phase in others if phase.name != "script"]
    bands = [phase for phase in others if phase.name == "script"]
    if epochs:
        bands.append(_join_epochs(epochs))
    canvas.fill(boxes(bands, top - PHASE_STRIP_HEIGHT, top), "band")
    canvas.fill(boxes(pauses, top - PHASE_STRIP_HEIGHT, top), "pause", opacity=0.4)
    canvas.fill(boxes(pauses, top, bottom), "pause", opacity=0.12)

    epoch_starts: dict[str, float] = {}
    for epoch in epochs:  # a pause cuts an epoch into several phases of one name
        epoch_starts.setdefault(epoch.name, epoch.start)
    if epochs and width_of(bands[-1]) / len(epoch_starts) > 6:
        canvas.stroke("".join(_vertical(canvas.x(start), top - 3, top) for start in epoch_starts.values()), "muted")

    for phase in (*bands, *pauses):
        if width_of(phase) > len(phase.name) * CHARACTER_WIDTH:
            canvas.text(canvas.x((phase.start + phase.end) / 2), top - 5.5, phase.name, "middle", size=11)


def _join_epochs(epochs: Sequence[Phase]) -> Phase:
    first, last = epochs[0], epochs[-1]
    name = first.name
    if last.name != first.name:
        name = f"epochs {first.name.removeprefix('epoch ')} to {last.name.removeprefix('epoch ')}"
    return Phase(name=name, start=first.start, end=last.end)


def _draw_events(canvas: _Canvas, events: Sequence[Event], extents: dict[str, tuple[int, int]], bottom: int) -> None:
    """Draw each event as a dotted line through all the lanes, which is thick in the lane of its node."""
    last_label_x = -math.inf
    for number, event in enumerate(events, start=1):
        x = canvas.x(event.seconds)
        canvas.stroke(_vertical(x, EVENT_NUMBERS_HEIGHT, bottom), "bad", width=0.8, dashes="1 1.5")
        if event.node in extents:
            canvas.stroke(_vertical(x, *extents[event.node]), "bad", width=2.5)
        label = str(number)
        if x - last_label_x > (len(label) + 1) * CHARACTER_WIDTH:
            canvas.text(x, 11, label, "middle", "bad", size=11)
            last_label_x = x


def lines_chart(lines: Sequence[Series | None], width: int, percent: bool, from_zero: bool = False) -> Markup:
    """Draw a line for each run that has one, in the run's colour."""
    drawn = {number: line for number, line in enumerate(lines) if line is not None}
    values = np.concatenate([line.values for line in drawn.values()])
    axis = _ValueAxis(np.append(values, 0) if from_zero else values, may_be_log=not percent)
    number_format = ",.10g" if from_zero else ".4g"
    labels = {tick: f"{100 * tick:.4g}%" if percent else format(tick, number_format) for tick in axis.ticks()}
    left = max(56, 8 + CHARACTER_WIDTH * max(map(len, labels.values()), default=0))
    end_seconds = max(float(line.seconds.max()) for line in drawn.values()) or 1
    canvas = _Canvas(width, LINE_CHART_HEIGHT, left, end_seconds)
    top = 10
    bottom = LINE_CHART_HEIGHT - TIME_AXIS_HEIGHT

    def y(value: float) -> float:
        return bottom - (bottom - top) * axis.fraction(value)

    for tick, label in labels.items():
        canvas.stroke(_horizontal(y(tick), canvas.left, canvas.right), "rule", width=0.8)
        canvas.text(canvas.left - 6, y(tick) + 4, label, "end", "muted")
    canvas.draw_time_axis()
    for number, line in drawn.items():
        colour = run_colour(number)
        points = [(canvas.x(at), y(value)) for at, value in zip(line.seconds, line.values, strict=True)]
        canvas.stroke(_polyline(points), colour, width=2)
        if len(points) < 4:
            for point in points:
                canvas.dot(*point, colour)
    return canvas.svg()


def speedup_chart(points: Sequence[tuple[int, float, bool]], width: int) -> Markup:
    """Draw (workers, speed-up, is measured) on logarithmic axes, beside one process and perfect scaling."""
    most_workers = max(2, *(workers for workers, _, _ in points))
    low = math.floor(math.log2(min(1, *(speedup for _, speedup, _ in points))))
    high = math.ceil(math.log2(max(most_workers, *(speedup for _, speedup, _ in points))))
    canvas = _Canvas(width, SPEEDUP_CHART_HEIGHT, 64, end_seconds=1.04 * math.log2(most_workers))
    top = 12
    bottom = SPEEDUP_CHART_HEIGHT - 2 * TIME_AXIS_HEIGHT

    def place(workers: int, speedup: float) -> tuple[float, float]:
        return canvas.x(math.log2(workers)), bottom - (bottom - top) * (math.log2(speedup) - low) / (high - low)

    for exponent in range(low, high + 1):
        _, y = place(1, 2.0**exponent)
        canvas.stroke(_horizontal(y, canvas.left, canvas.right), "muted" if exponent == 0 else "rule", width=0.8)
        canvas.text(canvas.left - 12, y + 4, f"{2.0**exponent:.3g}x", "end", "muted")
    for workers in {workers for workers, _, _ in points}:
        canvas.text(place(workers, 1)[0], bottom + 20, str(workers), "middle", "muted")
    canvas.text((canvas.left + canvas.right) / 2, bottom + 42, "workers", "middle", "muted")
    canvas.stroke(_polyline([place(1, 1), place(most_workers, most_workers)]), "waiting", dashes="2 3")

    best = {workers: (speedup, measured) for workers, speedup, measured in sorted(points)}  # of each size's ps counts
    for (before, (speedup_before, _)), (workers, (speedup, measured)) in pairwise(best.items()):
        line = _polyline([place(before, speedup_before), place(workers, speedup)])
        canvas.stroke(line, "run-0" if measured else "run-1", width=2, dashes="none" if measured else "6 4")
    for workers, speedup, measured in points:
        canvas.dot(*place(workers, speedup), "run-0" if measured else "run-1")
    return canvas.svg()


def run_colour(number: int) -> str:
    return RUN_COLOURS[number % len(RUN_COLOURS)]


class _ValueAxis:
    """A linear or logarithmic axis that spans some values, with 5% to spare at each end."""

    def __init__(self, values: Floats, may_be_log: bool) -> None:
        lowest = float(values.min())
        highest = float(values.max())
        self._is_log = may_be_log and 0 < LOG_SCALE_RATIO * lowest < highest
        low = self._transform(lowest)
        high = self._transform(highest)
        # Labels have four digits, so even a level line needs a range of 1% of its value.
        padding = max(0.05 * (high - low), 0.005 * abs(high) - (high - low) / 2) or 0.05
        self._low = low - padding
        self._high = high + padding

    def _transform(self, value: float) -> float:
        return math.log10(value) if self._is_log else value

    def fraction(self, value: float) -> float:
        """Return how far up the axis a value lies, from 0 to 1."""
        return (self._transform(value) - self._low) / (self._high - self._low)

    def ticks(self) -> list[float]:
        if not self._is_log:
            return _linear_ticks(self._low, self._high, max_intervals=5)
        decades = self._high - self._low
        multiples = (1, 3) if decades < 3.3 else (1,)
        exponents = range(math.floor(self._low), math.ceil(self._high), math.ceil(decades / 6))
        candidates = [float(f"{multiple}e{exponent}") for exponent in exponents for multiple in multiples]
        return [tick for tick in candidates if tick > 0 and 0 <= self.fraction(tick) <= 1]


def _linear_ticks(low: float, high: float, max_intervals: int) -> list[float]:
    """Return the multiples of a round step (1, 2 or 5 times a power of 10) from low to high."""
    least_step = (high - low) / max_intervals
    if not 0 < least_step < math.inf:
        return []
    power = 10.0 ** math.floor(math.log10(least_step))
    step = min(multiple * power for multiple in (1, 2, 5, 10) if multiple * power >= least_step)
    rounding_error = 1e-9
    first = math.ceil(low / step - rounding_error)
    last = math.floor(high / step + rounding_error)
    return [index * step for index in range(first, last + 1)]


def _time_unit(end_seconds: float) -> tuple[str, int]:
    """Return the unit for an axis of this length, and its size in seconds."""
    if end_seconds > 3 * 3600:
        return "h", 3600
    if end_seconds > 300:
        return "min", 60
    return "s", 1


def _polyline(points: Sequence[tuple[float, float]]) -> str:
    """Return the SVG path through some points. The inner points of level stretches are left out to save space."""
    ys = [round(y, 1) for _, y in points]
    kept = []
    for index, (x, _) in enumerate(points):
        is_inner = 0 < index < len(ys) - 1 and ys[index - 1] == ys[index] == ys[index + 1]
        if not is_inner:
            kept.append(f"{x:.1f},{ys[index]:g}")
    return "M" + " ".join(kept)


def _horizontal(y: float, left: float, right: float) -> str:
    return f"M{left:.1f},{y:.1f}H{right:.1f}"


def _vertical(x: float, top: float, bottom: float) -> str:
    return f"M{x:.1f},{top}V{bottom}"


def _box(left: float, right: float, top: float, bottom: float) -> str:
    return f"M{left:.1f},{top}H{right:.1f}V{bottom}H{left:.1f}Z"
