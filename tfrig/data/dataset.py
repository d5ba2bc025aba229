"""Turns the arrays that a reader found into a checked data set with a test split."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfrig.common.errors import InputError
from tfrig.data.files import BLOCK_BYTES, check_size
from tfrig.data.pixels import are_byte_pixels
from tfrig.host.paths import escape_bytes

Array = NDArray[Any]
#: Examples and their labels: the training pair, then the test pair if the source has one.
Splits = list[tuple[Array, Array]]

MAX_CLASS = 999
_MAX_HELD_OUT = 10_000
#: By a hash of the values alone, so that neither the file's form nor the examples' shape matters.
_KNOWN = {
    "bab833be44432887b8367c256dc3f6f37f73632c1eabcb1cbc894e04f779a312": "mnist",
    "704fbe75ac800b3b8ea094479d938de8be37e9c3a71c9b0410e62ad133b2c9ec": "mnist-5k",
}


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    x_train: Array = field(repr=False)
    y_train: Array = field(repr=False)
    x_test: Array = field(repr=False)
    y_test: Array = field(repr=False)
    #: What x is multiplied by once it is cast to float32.
    scale: float
    #: The source had no test split, so one was drawn from it with a fixed seed.
    held_out: bool
    #: Of the four arrays, with their shapes and types.
    sha256: str


def build_dataset(path: Path, splits: Splits) -> Dataset:
    """Empties `splits`, so that arrays are freed as they are converted."""
    _check(path, splits)
    xs, ys = [x for x, _ in splits], _targets(path, [y for _, y in splits])
    splits.clear()
    pixels = are_byte_pixels(xs[0])
    if len(xs) == 2 and (xs[0].max() > 2) != (xs[1].max() > 2) and (pixels or are_byte_pixels(xs[1])):
        raise InputError(
            f"{path}: training pixels reach {xs[0].max():g} but test pixels {xs[1].max():g}. "
            "Save both at the same scale."
        )
    dtype = np.dtype(np.uint8 if pixels and all(map(fits_bytes, xs)) else np.float32)
    check_size(sum(x.size for x in xs) * dtype.itemsize, f"As {dtype}, the examples of {path} take")
    xs = [np.ascontiguousarray(x, dtype) for x in xs]
    held_out = len(xs) == 1
    if held_out:
        # Unlike Generator, RandomState gives the same stream in every NumPy release.
        order = np.random.RandomState(0).permutation(len(xs[0]))
        count = min(max(1, len(order) // 5), _MAX_HELD_OUT)
        xs, ys = ([whole[order[count:]], whole[order[:count]]] for whole in (xs[0], ys[0]))

    arrays = xs[0], ys[0], xs[1], ys[1]
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.data)
    own_name = path.absolute().name if path.name not in ("", "..") else path.resolve().name
    own_name = escape_bytes(own_name)
    # Other data in a folder called "mnist" must not pass for the real set.
    name = _KNOWN.get(digest.hexdigest(), f"./{own_name}" if own_name in _KNOWN.values() else own_name)
    digest.update(repr([(array.shape, array.dtype.name) for array in arrays]).encode())
    return Dataset(name, *arrays, 1 / 255 if pixels else 1.0, held_out, digest.hexdigest())


def fits_bytes(x: Array) -> bool:
    if x.dtype == np.uint8:
        return True
    if x.min() < 0 or x.max() > 255:
        return False
    step = max(1, BLOCK_BYTES // x[0].size)
    blocks = (x[start : start + step] for start in range(0, len(x), step))
    return all(np.array_equal(block, block.astype(np.uint8)) for block in blocks)


def are_classes(y: Array) -> bool:
    """Whether numbers that were not stored as integers are class labels, not a quantity."""
    return bool(y.ndim == 1 and y.min() >= 0 and y.max() <= MAX_CLASS and not (y % 1).any())


def _check(path: Path, splits: Splits) -> None:
    for split, (x, y) in zip(("training", "test"), splits, strict=False):
        if not (x.ndim and y.ndim and x.size and y.size and len(x) == len(y)):
            raise InputError(
                f"{path}: the {split} examples have shape {x.shape} and their labels {y.shape}. "
                "Both need one entry per example along the first axis."
            )
        for what, array, kinds in (("examples", x, "biuf"), ("labels", y, "biufUS")):
            if array.dtype.kind not in kinds:
                raise InputError(f"{path}: the {split} {what} are {array.dtype}. Save them as real numbers.")
            if array.dtype.kind == "f":
                rows = array.reshape(len(array), -1)
                largest = np.maximum(rows.max(axis=1), -rows.min(axis=1)).astype(np.float64)
                if (bad := np.flatnonzero(~(largest <= np.finfo(np.float32).max))).size:
                    raise InputError(
                        f"{path}: entry {bad[0]} of the {split} {what} holds {largest[bad[0]]}, "
                        "which is not a finite float32. Fill it in or remove the example."
                    )
    if len(splits) == 1 and len(splits[0][0]) < 2:
        raise InputError(f"{path} holds one example, which leaves none to test on. Add more.")
    for what, arrays in zip(("examples", "labels"), zip(*splits, strict=True), strict=True):
        if len({(array.shape[1:], array.dtype.kind in "US") for array in arrays}) > 1:
            seen = " and ".join(f"{array.dtype} {array.shape}" for array in arrays)
            raise InputError(f"{path}: training and test {what} differ in form, {seen}. Save both alike.")


def _targets(path: Path, ys: list[Array]) -> list[Array]:
    y = np.concatenate(ys)
    if y.dtype.kind in "US":
        y = np.unique(y, return_inverse=True)[1].reshape(y.shape)
    if y.dtype.kind == "f":
        y = y.astype(np.int32 if are_classes(y) else np.float32)
    else:
        if max(int(y.max()), -int(y.min())) >= 2**31:
            raise InputError(
                f"{path}: the labels run from {y.min()} to {y.max()}, beyond int32. "
                "Number classes from 0, or save a regression target as floats."
            )
        # Keras stores CIFAR's labels as a column.
        y = (y[:, 0] if y.shape[1:] == (1,) else y).astype(np.int32)
    return np.split(np.ascontiguousarray(y), [len(ys[0])])[: len(ys)]
