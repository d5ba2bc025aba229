"""Decides whether labels are classes or a quantity, and gives them the type that a model takes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tfrig.common.errors import InputError
from tfrig.common.job import CLASSIFICATION, REGRESSION
from tfrig.common.text import itemized
from tfrig.data.raw_data import MAX_EXACT_FLOAT32, Array, RawData, distinct
from tfrig.data.read_options import DataOptions

#: Labels with at most this many distinct values may be classes even if each value occurs only once or twice.
MAX_FEW_CLASSES = 20
_MAX_CLASS_ID = 999
#: A value that occurs less often than this is rare, as most values of a quantity are.
_MIN_RECURRENCE = 3
#: Classes are balanced if the rarest has this share of the mean count. A counted quantity thins out towards its top.
_MIN_BALANCED_SHARE = 0.25


@dataclass(frozen=True)
class Targets:
    """The labels of all splits as the model takes them, and the names of their classes if they have any."""

    y: Array
    classes: list[str] | None = None
    #: Whether ``y`` holds the classes' own values, such as -1 and 1, and not their positions.
    needs_numbering: bool = False
    #: Whether these whole numbers may as well be a quantity, which the loss of the user's model decides.
    may_be_quantity: bool = False

    def describe(self) -> str:
        low = self.y.min()
        high = self.y.max()
        if self.classes is None:
            return f"a regression target from {low:g} to {high:g}"
        if self.may_be_quantity:
            return (
                f"whole numbers from {low:g} to {high:g}, taken as classes or a quantity according to the model's loss"
            )
        if self.classes == _id_names(len(self.classes)):
            return f"classes {low:g} to {high:g}"
        if self.needs_numbering:
            return "classes " + itemized([repr(name) for name in self.classes], 10)
        return "classes " + itemized([f"{number}={name[:40]!r}" for number, name in enumerate(self.classes)], 10)

    def class_name(self, label: float) -> str:
        if self.classes and not self.needs_numbering:
            return self.classes[int(label)]
        return _format_number(label)


def make_targets(path: Path, y: Array, raw: RawData, options: DataOptions, has_images: bool) -> Targets:
    """Return labels as the model takes them. Raise InputError if a built-in model's task is in doubt."""
    subject = f"{path}: the label, {raw.label or 'y'},"
    classes = raw.classes
    if y.dtype.kind in "US":
        names, ids = np.unique(y, return_inverse=True)
        classes = [name.decode(errors="replace") if isinstance(name, bytes) else name for name in names.tolist()]
        y = ids.reshape(y.shape)
    if options.task == REGRESSION and classes:
        seen = itemized([repr(name[:40]) for name in classes], 4)
        raise InputError(f"{subject} holds names and not numbers: {seen}. Leave out --task regression.")

    # Keras stores CIFAR's labels as a column. Only a column of floats for the user's model may be meant as one.
    if y.shape[1:] == (1,) and (y.dtype.kind != "f" or options.is_for_built_in or options.task == CLASSIFICATION):
        y = y[:, 0]
    if options.task == REGRESSION:
        return Targets(y.astype(np.float32))
    if is_one_hot(y):
        return _one_hot_targets(path, y, options)
    if classes:
        return Targets(y.astype(np.int32), classes)

    task = options.task or _infer_task(y, raw.conventional_label, has_images)
    if not options.is_for_built_in and not options.task:
        if task == REGRESSION:
            return Targets(_as_32_bits(path, y))
        would_merge_classes = options.rules.keeps_large_numbers and _is_rounded_by_float32(y)
        if not would_merge_classes:
            return _with_own_ids(_as_32_bits(path, y), may_be_quantity=task is None)
    if task is None:
        values = distinct(y)
        raise InputError(
            f"{subject} has {len(values):,} different whole numbers from {_format_number(values[0])} to "
            f"{_format_number(values[-1])}, which could be classes or a quantity. "
            "Give --task classification or --task regression."
        )
    if task == REGRESSION:
        return Targets(y.astype(np.float32))
    if y.ndim != 1:
        raise InputError(
            f"{subject} has shape {y.shape[1:]} for each example and is not one-hot. Save one class for each example, "
            "or leave out --task classification."
        )
    if options.rules.renumbers_classes or not options.is_for_built_in or not _can_be_output_ids(distinct(y)):
        return _renumbered(y)
    return _with_own_ids(y.astype(np.int32), may_be_quantity=False)


def are_class_ids(y: Array) -> bool:
    """Return whether each example has one label, a whole number from 0 to 999."""
    return bool(y.ndim == 1 and y.min() >= 0 and y.max() <= _MAX_CLASS_ID and not (y % 1).any())


def is_one_hot(y: Array) -> bool:
    return bool(y.ndim == 2 and y.shape[1] > 1 and ((y == 0) | (y == 1)).all() and (y.sum(axis=1) == 1).all())


def _one_hot_targets(path: Path, y: Array, options: DataOptions) -> Targets:
    """Return one-hot labels as they are for the user's model, and as class ids for a built-in one."""
    classes = _id_names(y.shape[1])
    if not options.is_for_built_in:
        return Targets(_as_32_bits(path, y), classes)
    ids = y.argmax(axis=1)
    if options.rules.renumbers_classes:
        return _renumbered(ids)
    return Targets(ids.astype(np.int32), classes)


def _infer_task(y: Array, conventional_name: str | None, has_images: bool) -> str | None:
    """Return the task that numeric labels call for, or None if they could serve either."""
    if y.ndim != 1 or (y % 1).any():
        return REGRESSION
    values, counts = np.unique(y, return_counts=True)
    lowest = values[0]
    highest = values[-1]
    if len(values) <= 2 or (conventional_name in ("class", "digit") and are_class_ids(values)):
        return CLASSIFICATION

    are_few = len(values) <= MAX_FEW_CLASSES
    fill_their_range = lowest in (0, 1) and len(values) >= 0.8 * highest and np.median(counts) > 1
    if has_images and are_class_ids(values) and (are_few or fill_their_range):
        return CLASSIFICATION
    run_from_zero = lowest == 0 and highest == len(values) - 1  # Keras's convention: 0 to N - 1
    are_balanced = counts.min() >= max(2, _MIN_BALANCED_SHARE * counts.mean())
    if conventional_name and run_from_zero and are_balanced:
        return CLASSIFICATION
    if not are_few and not fill_their_range and _rarely_recur(counts):
        return REGRESSION
    return None


def _rarely_recur(counts: Array) -> bool:
    """Return whether most values are rare, and no few common ones make up most examples."""
    commonest = np.sort(counts[counts >= _MIN_RECURRENCE])[-MAX_FEW_CLASSES:]
    return bool(np.median(counts) < _MIN_RECURRENCE and commonest.sum() < counts.sum() / 2)


def _is_rounded_by_float32(y: Array) -> bool:
    """Return whether these whole numbers are floats that float32 would round."""
    return bool(y.dtype.kind == "f" and np.abs(y).max() > MAX_EXACT_FLOAT32 and (y != y.astype(np.float32)).any())


def _renumbered(y: Array) -> Targets:
    """Number the classes that occur, from 0 and in rising order."""
    values, ids = np.unique(y, return_inverse=True)
    return Targets(ids.astype(np.int32), [_format_number(value) for value in values])


def _with_own_ids(y: Array, may_be_quantity: bool) -> Targets:
    """Keep the labels' values, as ``fit`` does. If they cannot index a model's outputs, the trainer renumbers them."""
    values = distinct(y)
    if _can_be_output_ids(values):
        class_count = max(int(values[-1]) + 1, 2)
        return Targets(y, _id_names(class_count), may_be_quantity=may_be_quantity)
    names = [_format_number(value) for value in values]
    return Targets(y, names, needs_numbering=True, may_be_quantity=may_be_quantity)


def _can_be_output_ids(values: Array) -> bool:
    """Return whether sorted distinct labels can index a model's outputs without leaving very many unused."""
    return bool(values[0] >= 0 and values[-1] <= max(_MAX_CLASS_ID, 2 * len(values)))


def _as_32_bits(path: Path, y: Array) -> Array:
    """Return integers and class ids as int32, and other labels as float32."""
    if y.dtype.kind == "f":
        return y.astype(np.int32 if are_class_ids(y) else np.float32)
    if max(int(y.max()), -int(y.min())) >= 2**31:
        raise InputError(
            f"{path}: the labels run from {y.min()} to {y.max()}, beyond int32. "
            "Give --task classification or --task regression."
        )
    return y.astype(np.int32)


def _id_names(class_count: int) -> list[str]:
    return [str(number) for number in range(class_count)]


def _format_number(value: float) -> str:
    return str(value) if value % 1 else str(int(value))
