"""The data that the host has checked and left in the run's folder."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfrig.common.errors import InputError
from tfrig.common.folder import RunFolder
from tfrig_trainer.train.ledger import Chunk, permutation


@dataclass(frozen=True)
class Examples:
    x: NDArray[Any]
    y: NDArray[Any]
    scale: float  # models see x times this

    @classmethod
    def load(cls, folder: RunFolder, split: str, scale: float) -> "Examples":
        x, y = (np.load(folder.array(f"{name}_{split}"), mmap_mode="r") for name in "xy")
        return cls(x, y, scale)

    def __len__(self) -> int:
        return len(self.x)

    def indexes(self, seed: int, chunk: Chunk) -> NDArray[np.int32]:
        return permutation(seed, chunk.epoch, len(self))[chunk.start : chunk.stop]

    def batches(self, size: int) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        for start in range(0, len(self), size):
            yield np.array(self.x[start : start + size]), np.array(self.y[start : start + size])

    @property
    def has_classes(self) -> bool:
        return np.issubdtype(self.y.dtype, np.integer) and self.y.size == len(self.y)

    def shaped(self, shape: tuple[int | None, ...]) -> "Examples":
        """The same examples in the shape that a model takes: 784 pixels serve as 28x28, and the reverse."""
        stored = self.x.shape[1:]
        if None in shape:
            # Sizes left open are the data's own, and a channel axis may be added.
            padded = stored + (1,) * (len(shape) - len(stored))
            if len(padded) == len(shape) and all(a in (None, b) for a, b in zip(shape, padded, strict=True)):
                return replace(self, x=self.x.reshape(len(self), *padded))
        elif math.prod(sizes := [size or 0 for size in shape]) == math.prod(stored):
            # Between two shapes that both have structure, such as 32x32x3 and 3x32x32, a reshape would scramble.
            ours, theirs = ([size for size in axes if size > 1] for axes in (stored, sizes))
            if ours == theirs or min(len(ours), len(theirs)) <= 1:
                return replace(self, x=self.x.reshape(len(self), *sizes))
        raise InputError(
            f"The model takes examples of shape {shape}, and the data's have shape {stored}. "
            "Change the model's keras.Input, or pass other --data."
        )
