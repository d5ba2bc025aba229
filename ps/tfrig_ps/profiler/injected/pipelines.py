"""Hooks on the building of tf.data pipelines: the line of each stage, and the size of their batches."""

from __future__ import annotations

import math
import traceback
from types import FrameType
from typing import Any, NamedTuple

from .patching import Patch, after_constructor
from .shared_folder import SharedFolder
from .user_code import UserCode

STAGES_KEPT = 200
#: Stages that give exactly one element for each that they take.
_ONE_FOR_ONE = ("Map", "ParallelMap", "Shuffle", "Cache", "Prefetch", "Options")
#: Stages that can end although their input does not.
_ENDING = ("Take", "TakeWhile", "Zip")
#: The datasets by which tf.distribute passes another on.
_FORWARDING = ("Remote", "Variant", "PerDeviceGenerator", "ReincarnatedPerDeviceGenerator")
BATCHING = ("Batch", "ParallelBatch", "PaddedBatch")
_DISTRIBUTE_MODULE = "tensorflow.python.distribute.input_lib"


class _Batching(NamedTuple):
    size: int | None  # None unless every batch is known to be full
    is_endless: bool


class Pipelines:
    def __init__(self, code: UserCode, shared: SharedFolder) -> None:
        self._code = code
        self._shared = shared
        self._stages: list[dict[str, str]] = []  # the fields of each `Stage`, the oldest first
        self._batchings: set[_Batching] = set()
        #: The ids of the sources whose elements no stage has batched. They may be batches of any size already.
        self._unbatched: set[int] = set()
        #: Among how many replicas each distributed dataset splits its batches.
        self._splits: set[int] = set()

    def patches(self) -> list[Patch]:
        return [
            after_constructor("tensorflow.python.data.ops.dataset_ops", "DatasetV2", self._on_new_dataset),
            after_constructor(_DISTRIBUTE_MODULE, "DistributedDataset", self._on_split_dataset),
            after_constructor(_DISTRIBUTE_MODULE, "DistributedDatasetsFromFunction", self._on_own_dataset),
        ]

    def replica_batch_size(self) -> int | None:
        """Return the size of the batches that a training step reads, where their shape leaves it open.

        It is known if all pipelines give full batches of one size, or all those that never end do.
        """
        endless = [batching for batching in self._batchings if batching.is_endless]
        if self._unbatched and not endless:
            return None
        sizes = {batching.size for batching in endless or self._batchings}
        splits = self._splits or {1}
        if len(sizes) != 1 or len(splits) != 1:
            return None
        (size,) = sizes
        (replicas,) = splits
        return size // replicas if size and size % replicas == 0 else None

    def _on_new_dataset(self, dataset: Any, caller: FrameType) -> None:
        with self._shared.suppress_errors():
            kind = dataset_kind(dataset)
            if kind in BATCHING:
                self._batchings.add(_batching(dataset))
                self._unbatched -= _sources(dataset)
            elif kind not in _FORWARDING and not dataset._inputs():
                self._unbatched.add(id(dataset))
            elif kind == "Cache" and dataset._filename.shape.rank == 0 and static_value(dataset._filename):
                kind = "FileCache"
            if self._is_made_by_strategy(caller):
                return
            line = self._code.innermost_line(caller)
            if line and len(self._stages) < STAGES_KEPT and {"kind": kind, **line} not in self._stages:
                self._stages.append({"kind": kind, **line})
                self._shared.write_json("stages", self._stages)

    def _is_made_by_strategy(self, caller: FrameType) -> bool:
        """Return whether tf.distribute is adding a stage, and not the user's code, which it may have called."""
        for frame, _ in traceback.walk_stack(caller):
            if self._code.name(frame.f_code.co_filename):
                return False
            if frame.f_globals.get("__name__") == _DISTRIBUTE_MODULE:
                return True
        return False

    def _on_split_dataset(self, dataset: Any, _: FrameType) -> None:
        self._splits.add(getattr(dataset, "_num_replicas_in_sync", None) or 1)

    def _on_own_dataset(self, *_: object) -> None:
        self._splits.add(1)


def dataset_kind(dataset: Any) -> str:
    """Return "Shuffle" for a _ShuffleDataset."""
    return type(dataset).__name__.strip("_").removesuffix("V2").removesuffix("Dataset")


def dataset_inputs(dataset: Any) -> list[Any]:
    """Return the datasets that this one reads from. For TensorFlow 1's adapter, that is the one that it wraps."""
    return [dataset._dataset] if dataset_kind(dataset) == "DatasetV1Adapter" else list(dataset._inputs())


def _sources(dataset: Any) -> set[int]:
    return {id(dataset)}.union(*map(_sources, dataset_inputs(dataset)))


def static_value(tensor: Any) -> Any:
    """Return a scalar's value, or None if a graph computes it."""
    if hasattr(tensor, "numpy"):
        return tensor.numpy()
    if tensor.op.type != "Const":
        return None
    value = tensor.op.get_attr("value")
    return [*value.int64_val, *value.bool_val, *value.string_val, None][0]


def _batching(dataset: Any) -> _Batching:
    size = static_value(dataset._batch_size)
    elements = _length(dataset._input_dataset)
    is_endless = elements == math.inf
    if size is None:
        return _Batching(None, is_endless)
    is_full = is_endless or static_value(dataset._drop_remainder) or (elements is not None and elements % size == 0)
    return _Batching(int(size) if is_full else None, is_endless)


def _length(dataset: Any) -> float | None:
    """Return how many elements a dataset has, or None if that is not plain from its stages."""
    kind = dataset_kind(dataset)
    inputs = dataset._inputs()
    if kind == "DatasetV1Adapter":
        return _length(dataset._dataset)
    if kind == "Repeat" and static_value(dataset._count) == -1:
        return math.inf
    if kind == "TensorSlice":
        length: int | None = dataset._tensors[0].shape.as_list()[0]
        return length
    if kind == "Range":
        bounds = [static_value(bound) for bound in (dataset._start, dataset._stop, dataset._step)]
        return None if None in bounds else len(range(*bounds))
    if len(inputs) != 1 or kind in _ENDING:
        return None
    length_before = _length(inputs[0])
    return length_before if length_before == math.inf or kind in _ONE_FOR_ONE else None
