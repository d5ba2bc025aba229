"""Data that is too large to hold: a model file's build_dataset(), which each worker reads for itself."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrig.common.errors import InputError
from tfrig_trainer.model.examples import Examples
from tfrig_trainer.train.ledger import Chunk


@dataclass(frozen=True)
class Stream(Examples):
    """``x`` and ``y`` hold only the first example. A chunk says how many examples to take, and not which."""

    build: Callable[[], Any]
    count: int

    @classmethod
    def open(cls, build: Callable[[], Any]) -> "Stream | None":
        dataset = build()
        if dataset is None:
            return None
        spec = getattr(dataset, "element_spec", None)
        if not (isinstance(spec, tuple) and len(spec) == 2 and all(isinstance(s, tf.TensorSpec) for s in spec)):
            raise InputError("build_dataset() must return a tf.data.Dataset of single (x, y) pairs of tensors.")
        count = int(dataset.cardinality())
        if count == tf.data.INFINITE_CARDINALITY:
            raise InputError("build_dataset() returned an endless data set. Leave out repeat(): --epochs does that.")
        if count == tf.data.UNKNOWN_CARDINALITY:
            count = int(dataset.reduce(np.int64(0), lambda seen, _: seen + 1))
        if not count:
            raise InputError("build_dataset() returned an empty data set. Check the path given to --data.")
        x, y = next(dataset.take(1).batch(1).as_numpy_iterator())
        return cls(x, y, 1, build, count)

    def __len__(self) -> int:
        return self.count

    def indexes(self, seed: int, chunk: Chunk) -> NDArray[np.int32]:
        return np.zeros(chunk.examples, np.int32)

    def batches(self, size: int) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        yield from self.build().batch(size).as_numpy_iterator()

    def shaped(self, shape: tuple[int | None, ...]) -> "Stream":
        if Examples(self.x, self.y, 1).shaped(shape).x.shape != self.x.shape:
            raise InputError(
                f"The model takes examples of shape {shape}, and build_dataset() gives {self.x.shape[1:]}. "
                "Reshape them there, and leave out batch()."
            )
        return self

    def batch_layout(self) -> dict[str, Any]:
        """The attributes that an iterator's ops need."""
        arrays = (self.x, self.y)
        return {
            "output_types": [tf.as_dtype(array.dtype) for array in arrays],
            "output_shapes": [tf.TensorShape([None, *array.shape[1:]]) for array in arrays],
        }

    def endless(self, skipped: Any, batch_size: int) -> Any:
        """Each worker goes round all the data from a start of its own, so a lost one leaves none of it out."""
        return self.build().repeat().skip(skipped).batch(batch_size).prefetch(2)


def stream_start(joins_before: int, workers: int, epochs_done: float) -> float:
    """Where in the data a worker starts, from 0 to 1. The first ones are evenly apart, and as far on as the run is."""
    turn, rank = divmod(joins_before, workers)
    golden_ratio = (5**0.5 - 1) / 2  # steps of this size keep falling into the widest gaps that earlier ones left
    return float((rank + turn * golden_ratio + epochs_done) / workers % 1)
