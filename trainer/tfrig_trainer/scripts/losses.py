"""Watching a script's output for a loss that has gone wrong."""

import math
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass

from tfrig.common.profile import BadLoss

#: A finite loss has diverged once it is this many times its first value, and at least this large.
DIVERGED = 1e4
NAMES_KEPT, LINE_CHARACTERS = 200, 400
_NUMBER = r"(?:tf\.Tensor\(|(?:np\.\w+|array)\(|\[| )*([-+]?(?:nan|inf(?:inity)?|\d+\.?\d*(?:e[-+]?\d+)?))\b"
#: As in "loss: 0.3", "'d_loss': nan", "loss 0.3" and "Training loss at step 200: 0.3".
_LOSS = re.compile(
    r"(\w+ )?\b(\w*(?:loss|cost)\w*)['\"]?(?: *[:=]| is| (?:\(|at |after |for |on |in )[^:=,.]{0,40}[:=]| )" + _NUMBER,
    re.IGNORECASE,
)
#: These start at infinity, or are NaN for lack of data, in a script that learns well.
_OTHER = re.compile(r"val|test|eval|best|min_|lowest|prev|max|clip|limit|thresh|scale|time", re.IGNORECASE)
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


@dataclass
class Series:
    first: float | None = None
    bad: BadLoss | None = None
    is_finite: bool = True
    is_sure: bool = False  # one large or infinite figure may be a setting or a sum


class LossWatch:
    def __init__(self, now: Callable[[], float], report: Callable[[BadLoss | None], None]) -> None:
        self._now, self._report = now, report
        self._series: dict[tuple[str, str], Series] = {}
        self._lock = threading.Lock()

    def read(self, node: str, lines: list[str]) -> None:
        with self._lock:
            for line in (_ESCAPES.sub("", line[:LINE_CHARACTERS]) for line in lines if _may_tell(line)):
                for before, name, number in _LOSS.findall(line):
                    key = node, (before * before.strip().isalpha() + name).lower()
                    if not _OTHER.search(before + name) and (key in self._series or len(self._series) < NAMES_KEPT):
                        value = float(number)
                        if "loss" in key[1] or not math.isfinite(value) or value < DIVERGED:  # a cost may be in ms
                            self._add(self._series.setdefault(key, Series()), node, line.strip(), value)
            bad = [series.bad for series in self._series.values() if series.bad and series.is_sure]
            self._report(min(bad, key=lambda loss: loss.seconds, default=None))

    def _add(self, series: Series, node: str, line: str, value: float) -> None:
        is_finite = math.isfinite(value)
        series.is_sure = math.isnan(value) or bool(series.bad) or (not is_finite and series.first is not None)
        if is_finite and series.first is None:
            series.first = value
        if is_finite and (not series.first or value < DIVERGED * max(1, abs(series.first))):
            series.bad = None
        elif not series.bad or (series.is_finite and not is_finite):  # the first that is not finite says most
            series.bad = BadLoss(node=node, seconds=self._now(), line=line, first_value=series.first)
        series.is_finite = is_finite


def _may_tell(line: str) -> bool:
    start = line[:LINE_CHARACTERS].lower()
    return "loss" in start or "cost" in start
