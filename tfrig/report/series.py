"""A node's samples as series of bounded length. NaN stands for a time that was not measured."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfrig.common.timeline import COUNTERS, Sample

Floats = NDArray[np.float64]

#: About one point for every three pixels.
MAX_POINTS = 320
#: The kernel counts CPU time in ticks of 10 ms, which is mere noise over a shorter time.
MIN_STEP_SECONDS = 0.2
#: A silence is a gap when it lasts this long, and this many times the intervals beside it: old samples are thinned.
GAP_SECONDS, GAP_FACTOR = 2.0, 4


class Series(NamedTuple):
    seconds: Floats
    values: Floats

    @property
    def highest(self) -> float:
        return float(np.nanmax(self.values))


def resample(samples: Sequence[Sample], field: str) -> Series | None:
    """A field's mean over even steps of time or, for a counter, its rate. None where it was not measured."""
    column = Sample._fields.index(field)
    known = np.array([(s.seconds, s[column]) for s in samples if s[column] is not None], dtype=float).reshape(-1, 2)
    seconds, first = np.unique(known[:, 0], return_index=True)
    if len(seconds) < 2:
        return None
    values, intervals = known[first, 1], np.diff(seconds)
    amounts = np.diff(values).clip(0) if field in COUNTERS else intervals * (values[1:] + values[:-1]) / 2
    beside = np.maximum(np.append(intervals[1:], 0), np.append(0, intervals[:-1]))
    measured = (intervals < GAP_SECONDS) | (intervals < GAP_FACTOR * beside) | (len(intervals) == 1)

    steps = int(np.clip((seconds[-1] - seconds[0]) / MIN_STEP_SECONDS, 1, MAX_POINTS))
    edges = np.linspace(seconds[0], seconds[-1], steps + 1)

    def per_step(parts: Floats) -> Floats:
        totals: Floats = np.interp(edges, seconds, np.append(0, np.cumsum(parts * measured)))
        return totals[1:] - totals[:-1]

    covered = per_step(intervals)
    means = per_step(amounts) / np.where(covered > 1e-9, covered, np.nan)
    # Each mean stands at the middle of its step, and the outer two reach to the ends.
    middles = (edges[1:] + edges[:-1]) / 2
    return Series(np.concatenate([edges[:1], middles, edges[-1:]]), np.pad(means, 1, mode="edge"))


def thin(seconds: Sequence[float], values: Sequence[float | None]) -> Series | None:
    """At most MAX_POINTS means of neighbouring points. None where no value is a finite number."""
    points = np.array([seconds, values], dtype=float)
    points = points[:, np.isfinite(points[1])]
    if not points.size:
        return None
    groups = np.array_split(points, min(MAX_POINTS, points.shape[1]), axis=1)
    return Series(*np.array([group.mean(axis=1) for group in groups]).T)
