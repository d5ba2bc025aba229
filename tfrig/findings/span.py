"""A stretch of a run's time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
STEP_SECONDS = 0.1
MAX_STEPS = 4000


class Span(NamedTuple):
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return max(0.0, self.end - self.start)

    def steps(self) -> Floats:
        return np.linspace(self.start, self.end, min(MAX_STEPS, max(1, round(self.seconds / STEP_SECONDS))) + 1)

    def within(self, other: "Span") -> "Span":
        return Span(max(self.start, other.start), min(self.end, other.end))
