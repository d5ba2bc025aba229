"""Tells byte pixels from other features that happen to lie between 0 and 255."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MIN_SIDE = 8
_CHANNELS = (1, 3, 4)


def _row_lengths(shape: tuple[int, ...]) -> list[int]:
    """The values in one row, for each way in which an example of this shape could be a picture."""
    if len(shape) == 1:
        sides = [(math.isqrt(shape[0] // channels), channels) for channels in (1, 3)]
        fits = [(side, c) for side, c in sides if side >= _MIN_SIDE and side * side * c == shape[0]]
        return [length for side, channels in fits for length in {side, side * channels}]
    if len(shape) == 3 and shape[2] in _CHANNELS and min(shape[:2]) >= _MIN_SIDE:
        return [shape[1] * shape[2]]
    planar = len(shape) == 2 or (len(shape) == 3 and shape[0] in _CHANNELS)
    return [shape[-1]] if planar and min(shape[-2:]) >= _MIN_SIDE else []


def are_pictures(x: NDArray[Any]) -> bool:
    """Whether values are nearer to the one a row below than to the one half a row along.

    That holds for pictures at any scale. It does not for table columns or token ids, which are about equally
    far from both, nor for padded sequences and smooth signals, which are nearer to the closer one.
    """
    lengths = _row_lengths(x.shape[1:])
    if not lengths:
        return False
    count = max(1, 200_000 // x[0].size)
    some = x[:: max(1, len(x) // count)].astype(np.float32)
    some = some.reshape(len(some), -1)

    def distance(step: int) -> float:
        return float(np.abs(some[:, step:] - some[:, :-step]).mean())

    return any(distance(length) < 0.8 * distance(length // 2) for length in lengths)


def are_byte_pixels(x: NDArray[Any]) -> bool:
    if not _row_lengths(x.shape[1:]):
        return False
    if x.dtype == np.uint8 and x.ndim > 2:
        return bool(x.max() > 1)
    return bool(x.min() >= 0 and 128 <= x.max() <= 255 and are_pictures(x))
