"""Charts as inline SVG. Their colours are the page's CSS variables, so that one drawing suits light and dark."""

import io
import re
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from tfrig.common.record import Event
from tfrig.common.timeline import Phase
from tfrig.report.series import Series

RUN_COLOURS = ("run-0", "run-1", "run-2", "run-3", "run-4")
_VARIABLES = ("ink", "muted", "rule", "track", "band", "bad", "worker", "ps", "trainer", "pause", *RUN_COLOURS)
#: matplotlib takes only real colours, so each variable is drawn in a stand-in that _svg() replaces.
COLOUR = {name: f"#0101{number:02x}" for number, name in enumerate(_VARIABLES)}
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tfrig",
    "text.parse_math": False,
    "font.size": 12,
    "axes.edgecolor": COLOUR["rule"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "grid.color": COLOUR["rule"],
    "text.color": COLOUR["ink"],
    "xtick.color": COLOUR["muted"],
    "ytick.color": COLOUR["muted"],
    "ytick.major.size": 0,
}
_STYLE_LOCK = threading.Lock()  # matplotlib's settings are global, and runs end in threads of their own

# Lengths are in the SVG's units, which are about a pixel each.
CHARACTER, NUMBERS, STRIP, LABEL, AXIS, MARGIN = 7, 14, 18, 24, 26, 24


@dataclass(frozen=True)
class Lane:
    """One node's row in a chart over time. ``top`` is the value that fills the row."""

    name: str
    role: str
    note: str
    values: Series | None = None
    top: float = 1
    limit: Series | None = None


def lanes_chart(
    lanes: Sequence[Lane],
    phases: Sequence[Phase],
    events: Sequence[Event],
    end_seconds: float,
    width: int,
    lane_height: int,
) -> Markup:
    """A row for each node, under a strip of phases. Events are numbered from 1."""
    head = NUMBERS + (STRIP if phases else 0)
    depth = len(lanes) * (LABEL + lane_height) + 4
    per_unit = end_seconds / (width - 2 * MARGIN)
    with _axes(width, head + depth + AXIS, left=MARGIN, top=0) as axes:
        axes.set(ylim=(depth, -head), yticks=[])
        _time_axis(axes, end_seconds, width)
        _draw_phases(axes, phases, depth, per_unit)
        rows = {}
        for number, lane in enumerate(lanes):
            base = (number + 1) * (LABEL + lane_height)
            rows[lane.name] = (base - lane_height, base)
            room = max(12, (width - 2 * MARGIN) // CHARACTER - len(lane.note) - 2)
            name = lane.name if len(lane.name) <= room else "…" + lane.name[1 - room :]
            axes.text(0, base - lane_height - 5, name)
            axes.text(end_seconds, base - lane_height - 5, lane.note, ha="right", color=COLOUR["muted"])
            for series, colour in ((lane.limit, "track"), (lane.values, lane.role)):
                if series is not None:
                    _fill(axes, _areas(series, base, lane_height / lane.top), colour)
            if lane.values is not None:  # so that a measured 0 shows, and differs from a gap
                level = np.where(np.isnan(lane.values.values), np.nan, base)
                axes.plot(lane.values.seconds, level, color=COLOUR[lane.role], linewidth=1)
        _draw_events(axes, events, rows, depth, head, per_unit)
        return _svg(axes)


def lines_chart(lines: Sequence[Series | None], width: int, percent: bool) -> Markup:
    """A line for each run that has one, in the run's colour."""
    drawn = {number: line for number, line in enumerate(lines) if line is not None}
    values = np.concatenate([line.values for line in drawn.values()])
    with _axes(width, 240, left=56, top=10) as axes:
        for number, line in drawn.items():
            colour = COLOUR[RUN_COLOURS[number % len(RUN_COLOURS)]]
            axes.plot(*line, color=colour, linewidth=2, marker="o" if len(line.values) < 4 else "", clip_on=False)
        _time_axis(axes, max(line.seconds.max() for line in drawn.values()) or 1, width)
        if not percent and 0 < 20 * values.min() < values.max():
            axes.set_yscale("log")
            narrow = values.max() < 1000 * values.min()
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)) if narrow else LogLocator(numticks=6))
            axes.yaxis.set_minor_locator(NullLocator())
        else:
            axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{100 * y:.4g}%" if percent else f"{y:.4g}"))
        axes.grid(axis="y")
        return _svg(axes)


@contextmanager
def _axes(width: int, height: int, left: int, top: int) -> Iterator[Axes]:
    with _STYLE_LOCK, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        figure = Figure(figsize=(width / 72, height / 72))
        yield figure.add_axes((left / width, AXIS / height, 1 - (left + MARGIN) / width, 1 - (AXIS + top) / height))


def _time_axis(axes: Axes, end_seconds: float, width: int) -> None:
    size, unit = (3600, "h") if end_seconds > 3 * 3600 else (60, "min") if end_seconds > 300 else (1, "s")
    ticks = np.asarray(MaxNLocator(width // 90, steps=[1, 2, 5, 10]).tick_values(0, end_seconds / size))
    axes.set_xticks(ticks * size, [f"{tick:g} {unit}" for tick in ticks])
    axes.set_xlim(0, end_seconds)


def _draw_phases(axes: Axes, phases: Sequence[Phase], depth: int, per_unit: float) -> None:
    """Epochs make one band. Phases in which no worker trains are also shaded across the lanes."""
    epochs = [phase for phase in phases if phase.name.startswith("epoch ")]
    others = [p for p in phases if not p.name.startswith("epoch ") and p.end - p.start > per_unit / 2]
    pauses = [phase for phase in others if phase.name != "script"]
    bands = [phase for phase in others if phase.name == "script"]
    if epochs:
        first, last = epochs[0], epochs[-1]
        name = first.name if first.name == last.name else f"epochs {first.name[6:]} to {last.name[6:]}"
        bands.append(Phase(name=name, start=first.start, end=last.end))
    _fill(axes, [_box(phase.start, phase.end, -STRIP, 0) for phase in bands], "band")
    _fill(axes, [_box(phase.start, phase.end, -STRIP, 0) for phase in pauses], "pause", alpha=0.4)
    _fill(axes, [_box(phase.start, phase.end, 0, depth) for phase in pauses], "pause", alpha=0.12)
    starts = list({phase.name: phase.start for phase in reversed(epochs)}.values())
    if epochs and (epochs[-1].end - epochs[0].start) / len(starts) > 6 * per_unit:
        axes.vlines(starts, -3, 0, color=COLOUR["muted"], linewidth=1)
    for phase in (*bands, *pauses):
        if phase.end - phase.start > len(phase.name) * CHARACTER * per_unit:
            axes.text((phase.start + phase.end) / 2, -5.5, phase.name, ha="center", size=11)


def _draw_events(
    axes: Axes, events: Sequence[Event], rows: dict[str, tuple[int, int]], depth: int, head: int, per_unit: float
) -> None:
    """A thin line through all the lanes, thick in that of the event's node."""
    times = [event.seconds for event in events]
    axes.vlines(times, NUMBERS - head, depth, color=COLOUR["bad"], linewidth=0.8, linestyle=":", clip_on=False)
    if own := [(event.seconds, *rows[event.node]) for event in events if event.node in rows]:
        axes.vlines(*np.transpose(own), color=COLOUR["bad"], linewidth=2.5, clip_on=False)
    labelled_at = -np.inf
    for number, seconds in enumerate(times, 1):
        if seconds - labelled_at > (len(str(number)) + 1) * CHARACTER * per_unit:
            labelled_at = seconds
            axes.text(seconds, 11 - head, str(number), ha="center", color=COLOUR["bad"], size=11)


def _box(left: float, right: float, top: float, bottom: float) -> Path:
    return Path([(left, top), (right, top), (right, bottom), (left, bottom)])


def _areas(series: Series, base: float, scale: float) -> Iterator[Path]:
    """The area under each stretch between gaps, without the inner points of level stretches."""
    known = np.flatnonzero(~np.isnan(series.values))
    for stretch in np.split(known, np.flatnonzero(np.diff(known) > 1) + 1):
        x, y = series.seconds[stretch], np.round(base - series.values[stretch] * scale, 1)
        kept = (np.diff(y, prepend=np.inf) != 0) | (np.diff(y, append=np.inf) != 0)
        yield Path([(x[0], base), *zip(x[kept], y[kept], strict=True), (x[-1], base)])


def _fill(axes: Axes, shapes: Iterable[Path], colour: str, alpha: float = 1) -> None:
    path = Path.make_compound_path(*shapes)
    axes.add_artist(PathPatch(path, facecolor=COLOUR[colour], linewidth=0, alpha=alpha, snap=False))


def _svg(axes: Axes) -> Markup:
    assert isinstance(axes.figure, Figure)
    out = io.StringIO()
    axes.figure.savefig(
        out, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    svg = out.getvalue()
    svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :])
    # matplotlib has escaped every < in the text, so these edits reach no name.
    return Markup(re.sub(r"<[^>]+>", lambda tag: _tidy(tag[0]), svg))


def _tidy(tag: str) -> str:
    tag = re.sub(r"(?<=: )#0101([0-9a-f]{2})", lambda match: f"var(--{_VARIABLES[int(match[1], 16)]})", tag)
    tag = re.sub(r'(?<=^<g) id="[^"]*"| xmlns(:\w+)?="[^"]*"|font-family: [^;"]*;?', "", tag)
    return re.sub(r"\s+", " ", re.sub(r"(\.\d\d)\d+", r"\1", tag))
