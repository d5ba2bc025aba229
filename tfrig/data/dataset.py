"""Turns a reader's arrays into a Dataset: checks them, converts their types, and draws the splits that they lack."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tfrig.common.errors import InputError
from tfrig.common.table_preparation import Preparation
from tfrig.common.text import itemized
from tfrig.data import preprocessing
from tfrig.data.file_formats import check_size
from tfrig.data.raw_data import (
    MAX_EXACT_FLOAT32,
    Array,
    Column,
    RawData,
    Split,
    Splits,
    are_byte_pixels,
    are_images,
    distinct,
    fits_uint8,
)
from tfrig.data.read_options import DataOptions
from tfrig.data.targets import MAX_FEW_CLASSES, Targets, is_one_hot, make_targets
from tfrig.host.paths import escape_bytes

#: The built-in data sets, by a hash of their values alone, so that neither the format nor the examples' shape matters.
_KNOWN_NAMES = {
    "bab833be44432887b8367c256dc3f6f37f73632c1eabcb1cbc894e04f779a312": "mnist",
    "704fbe75ac800b3b8ea094479d938de8be37e9c3a71c9b0410e62ad133b2c9ec": "mnist-5k",
}
_MAX_HELD_OUT = 10_000
#: Up to this many features are listed, so that the user sees a customer number or the like among them.
_MAX_LISTED_FEATURES = 12
#: Values of ``dtype.kind``.
_NUMBER_KINDS = "biuf"
_TEXT_KINDS = "US"


@dataclass(frozen=True, eq=False)
class Dataset:
    """Checked examples in the types that the workers hold, with at least a training and a test split."""

    name: str
    splits: Splits = field(repr=False)
    #: The factor for each input once it is cast to float32, by the input's name. A lone x has the name "".
    scales: dict[str, float]
    #: Whether the source had no test split, so that one was drawn from it with a fixed seed.
    held_out: bool
    #: The hash of the training and test arrays, with their shapes and types.
    sha256: str
    classes: list[str] | None = None
    #: Whether y holds the classes' own values, such as -1 and 1, and not their positions.
    needs_numbering: bool = False
    #: The preprocessing that turned a table's columns into x, unless x is as it was stored.
    preparation: Preparation | None = field(default=None, repr=False)
    #: A few lines for the user on what was inferred or changed.
    note: str = ""

    x_train = property(lambda self: self.splits["train"].xs[0])
    y_train = property(lambda self: self.splits["train"].y)
    x_test = property(lambda self: self.splits["test"].xs[0])
    y_test = property(lambda self: self.splits["test"].y)
    scale = property(lambda self: next(iter(self.scales.values())))


@dataclass(frozen=True)
class _Features:
    """The properties of the examples that decide how they are converted."""

    #: A table's columns. It is empty for other examples.
    columns: list[Column]
    #: Whether a table has text or missing values, so that no model can take it as it is.
    needs_preprocessing: bool = False
    #: The names of the columns with a number that float32 would round.
    large_columns: list[str] = field(default_factory=list)


def build_dataset(path: Path, raw: RawData, options: DataOptions) -> Dataset:
    """Check, split and preprocess a reader's arrays. They are changed in place, so that they are not held twice."""
    splits = raw.splits
    features = _check_features(path, raw, options)
    scales = _convert_inputs(path, raw, features, options)
    has_images = _has_images(splits, features, scales)
    targets = _convert_labels(path, raw, options, has_images)

    class_targets = None
    if targets and targets.classes and not targets.may_be_quantity and options.rules.checks_classes:
        class_targets = targets
        _check_class_count(path, splits, class_targets, needs_two=options.is_for_built_in)
    held_out = "test" not in splits
    if held_out:
        _hold_out_test(splits, keep_classes=class_targets is not None)
    name, sha256 = _name_and_hash(path, splits)
    if options.validation_split:
        _hold_out_validation(path, splits, options.validation_split, keep_classes=class_targets is not None)
    if class_targets:
        _check_classes_are_trained(path, splits, class_targets)

    preparation = None
    preprocessing_lines: list[str] = []
    if features.needs_preprocessing or (features.columns and options.is_for_built_in and not has_images):
        preparation, preprocessing_lines = _preprocess(path, splits, features)
    if preparation or options.validation_split:  # the arrays have changed since they were hashed
        _, sha256 = _name_and_hash(path, splits)

    note = _note(name, raw, targets, preprocessing_lines, options)
    if targets is None:
        return Dataset(name, splits, scales, held_out, sha256, note=note)
    return Dataset(name, splits, scales, held_out, sha256, targets.classes, targets.needs_numbering, preparation, note)


def _inputs(splits: Splits, position: int = 0) -> list[Array]:
    """Return one input's array from each split, the training split's first."""
    return [split.xs[position] for split in splits.values()]


# Checking the arrays


def _check_features(path: Path, raw: RawData, options: DataOptions) -> _Features:
    """Refuse arrays that cannot be trained on, and return what their conversion depends on."""
    xs = _inputs(raw.splits)
    if options.is_for_built_in and (raw.input_names or _is_text(xs[0])):
        held = f"the inputs {itemized(raw.input_names)}" if raw.input_names else "text"
        raise InputError(
            f"{path} holds {held}, but a built-in model takes a single array of numbers. "
            "Pass a model file of your own with --model."
        )
    # A built-in model takes any matrix as a table, whichever file it came from.
    is_table = xs[0].ndim == 2 and (options.is_for_built_in or raw.columns is not None)
    _check_splits(path, raw.splits, allow_nan=is_table)
    if not is_table:
        return _Features(columns=[])
    columns = raw.columns or [Column(f"column {position + 1}") for position in range(xs[0].shape[1])]
    large_columns = _large_columns(xs, columns) if options.rules.keeps_large_numbers else []
    return _Features(columns, preprocessing.has_text_or_missing_values(xs, columns), large_columns)


def _check_splits(path: Path, splits: Splits, allow_nan: bool) -> None:
    for name, split in splits.items():
        _check_split(path, "training" if name == "train" else name, split, allow_nan)
    train = splits["train"]
    if "test" not in splits and len(train) < 2:
        raise InputError(f"{path} holds one example, which leaves none to test on. Add more.")
    for name, split in splits.items():
        for x_train, x in zip(train.xs, split.xs, strict=True):
            _check_alike(path, f"{name} examples", x_train, x)
        if train.y is not None and split.y is not None:
            _check_alike(path, f"{name} labels", train.y, split.y)


def _check_alike(path: Path, what: str, training: Array, other: Array) -> None:
    if training.shape[1:] != other.shape[1:] or _is_text(training) != _is_text(other):
        seen = f"{training.dtype} {training.shape} and {other.dtype} {other.shape}"
        raise InputError(
            f"{path}: training and {what} differ in shape or type: {seen}. Save both with the same shape and type."
        )


def _check_split(path: Path, title: str, split: Split, allow_nan: bool) -> None:
    y = split.y
    for x in split.xs:
        if y is None and not (_has_rows(x) and len(x) == len(split)):
            shapes = " and ".join(str(one.shape) for one in split.xs)
            raise InputError(
                f"{path}: the {title} examples have shape {shapes}. "
                "Each input needs one entry per example along the first axis."
            )
        if y is not None and not (_has_rows(x) and _has_rows(y) and len(x) == len(y)):
            raise InputError(
                f"{path}: the {title} examples have shape {x.shape} and their labels {y.shape}. "
                "Both need one entry per example along the first axis."
            )
        _check_values(path, f"{title} examples", x, _NUMBER_KINDS + _TEXT_KINDS, allow_nan)
    if y is not None:
        _check_values(path, f"{title} labels", y, _NUMBER_KINDS + _TEXT_KINDS, allow_nan=False)
    if split.weights is not None:
        shape = split.weights.shape
        if shape[:1] != (len(split),):
            raise InputError(
                f"{path}: the {title} weights have shape {shape}, for {len(split):,} examples. "
                "Save one sample weight for each example."
            )
        _check_values(path, f"{title} weights", split.weights, _NUMBER_KINDS, allow_nan=False)


def _check_values(path: Path, what: str, array: Array, kinds: str, allow_nan: bool) -> None:
    """Refuse an array of another kind than these, and floats that are not finite as float32."""
    if array.dtype.kind not in kinds:
        raise InputError(f"{path}: the {what} are {array.dtype}. Save them as real numbers.")
    if array.dtype.kind != "f":
        return
    maximum = np.fmax if allow_nan else np.maximum  # fmax and fmin skip NaN
    minimum = np.fmin if allow_nan else np.minimum
    rows = array.reshape(len(array), -1)
    highest = maximum.reduce(rows, axis=1, initial=0)
    lowest = minimum.reduce(rows, axis=1, initial=0)
    magnitudes = maximum(highest, -lowest).astype(np.float64)
    is_finite = magnitudes <= np.finfo(np.float32).max
    if not is_finite.all():
        row = is_finite.argmin()
        raise InputError(
            f"{path}: entry {row} of the {what} holds {magnitudes[row]}, "
            "which is not a finite float32. Fill it in or remove the example."
        )


def _has_rows(array: Array) -> bool:
    return array.ndim > 0 and array.size > 0


def _is_text(array: Array) -> bool:
    return array.dtype.kind in _TEXT_KINDS


def _large_columns(xs: list[Array], columns: list[Column]) -> list[str]:
    """Return the names of a table's columns with a number above 2^24 that float32 would round."""
    is_rounded = np.zeros(len(columns), np.bool_)
    for x in xs:
        if x.dtype.itemsize < 4 or x.dtype == np.float32:
            continue
        magnitudes = np.maximum(np.fmax.reduce(x), -np.fmin.reduce(x).astype(np.float64))
        for position in np.flatnonzero(magnitudes > MAX_EXACT_FLOAT32):
            values = x[:, position].astype(np.float64)
            large = values[np.abs(values) > MAX_EXACT_FLOAT32]
            is_rounded[position] |= (large != large.astype(np.float32)).any()
    return [columns[position].name for position in np.flatnonzero(is_rounded)]


# Converting the types


def _convert_inputs(path: Path, raw: RawData, features: _Features, options: DataOptions) -> dict[str, float]:
    """Give each input the type in which the workers hold it, and return the inputs' scales."""
    exact_dtype = _dtype_for_large_columns(raw, features, options)
    scales = {}
    for position, name in enumerate(raw.input_names or [""]):
        scales[name] = 1.0
        xs = _inputs(raw.splits, position)
        if _is_text(xs[0]):
            for split, x in zip(raw.splits.values(), xs, strict=True):
                encoded = np.char.encode(x, "utf-8") if x.dtype.kind == "U" else x
                split.xs[position] = np.ascontiguousarray(encoded)
            continue

        are_pixels = not features.needs_preprocessing and are_byte_pixels(xs[0])
        _check_pixel_scales(path, dict(zip(raw.splits, xs, strict=True)), are_pixels)
        if are_pixels:
            scales[name] = 1 / 255
        dtype = _input_dtype(xs, bool(name), are_pixels, options) if exact_dtype is None else exact_dtype
        check_size(sum(x.size for x in xs) * dtype.itemsize, f"As {dtype}, the examples of {path} take")
        for split, x in zip(raw.splits.values(), xs, strict=True):
            split.xs[position] = np.require(x, dtype, ["C_CONTIGUOUS", "WRITEABLE"])
    return scales


def _dtype_for_large_columns(raw: RawData, features: _Features, options: DataOptions) -> np.dtype[Any] | None:
    """Return the type that keeps a table's large numbers exact, or None if it has none.

    Add a remark if the user's model gets the rows in that type.
    """
    if not features.large_columns:
        return None
    if features.needs_preprocessing or options.is_for_built_in:
        return np.dtype(np.float64)
    (x,) = _inputs(raw.splits)
    largest = np.abs(x).max()
    dtype = np.dtype(np.float64) if (x % 1).any() or largest >= 2**63 else _integer_dtype(int(largest))
    names = itemized([preprocessing.printable(name) for name in features.large_columns])
    raw.remarks.append(
        f"Numbers in {names} are too large for float32 (above 2^24), so the model gets its rows as {dtype}. "
        "Give its keras.Input that dtype to avoid rounding, or pass the column to --categorical or --drop."
    )
    return dtype


def _input_dtype(xs: list[Array], is_named: bool, are_pixels: bool, options: DataOptions) -> np.dtype[Any]:
    """Return uint8 for byte pixels, an integer type for ids that the user's model may look up, and else float32."""
    if are_pixels:
        return np.dtype(np.uint8 if all(map(fits_uint8, xs)) else np.float32)
    are_integers = all(x.dtype.kind in "iu" for x in xs)
    if are_integers and not options.is_for_built_in and options.rules.keeps_integer_inputs:
        largest = max(max(int(x.max()), -int(x.min())) for x in xs)
        if is_named or largest > MAX_EXACT_FLOAT32:
            return _integer_dtype(largest)
    return np.dtype(np.float32)


def _integer_dtype(largest: int) -> np.dtype[Any]:
    return np.dtype(np.int32 if largest < 2**31 else np.int64)


def _check_pixel_scales(path: Path, xs: dict[str, Array], are_training_pixels: bool) -> None:
    """Refuse images that run to 255 in one split and to about 1 in another."""
    for name, x in xs.items():
        if name == "train":
            continue
        training_max = xs["train"].max()
        other_max = x.max()
        if (training_max > 2) != (other_max > 2) and (are_training_pixels or are_byte_pixels(x)):
            raise InputError(
                f"{path}: training pixels reach {training_max:g} but {name} pixels {other_max:g}. "
                "Save both at the same scale."
            )


def _has_images(splits: Splits, features: _Features, scales: dict[str, float]) -> bool:
    if any(scale != 1 for scale in scales.values()):
        return True
    x = splits["train"].xs[0]
    return not features.needs_preprocessing and not features.large_columns and not _is_text(x) and are_images(x)


def _convert_labels(path: Path, raw: RawData, options: DataOptions, has_images: bool) -> Targets | None:
    """Give the labels and the sample weights the model's types. Return None if there are no labels."""
    splits = list(raw.splits.values())
    for split in splits:
        if split.weights is not None:
            split.weights = np.require(split.weights, np.float32, ["C_CONTIGUOUS", "WRITEABLE"])
    ys = [split.y for split in splits if split.y is not None]
    if not ys:
        if options.task:
            raise InputError(f"{path} holds no labels, so --task does not apply. Leave out --task.")
        return None
    targets = make_targets(path, np.concatenate(ys), raw, options, has_images)
    ends = np.cumsum([len(split) for split in splits])
    for split, y in zip(splits, np.split(targets.y, ends[:-1]), strict=True):
        split.y = np.array(y, order="C")
    return targets


def _preprocess(path: Path, splits: Splits, features: _Features) -> tuple[Preparation | None, list[str]]:
    """Preprocess a table unless it is standardized already. Return what was applied, and lines that describe it."""
    preparation = preprocessing.fit(path, splits["train"].xs[0], features.columns)
    if not features.needs_preprocessing and preprocessing.is_standardized(preparation):
        return None, []
    lines = preprocessing.describe(preparation, _inputs(splits), features.columns, features.large_columns)
    for split in splits.values():
        split.xs[0] = preprocessing.transform(path, preparation, split.xs[0], features.columns)
    return preparation, lines


# Drawing the test and validation splits


def _hold_out_test(splits: Splits, keep_classes: bool) -> None:
    count = min(max(1, len(splits["train"]) // 5), _MAX_HELD_OUT)
    splits["test"], splits["train"] = _shuffle_and_split(splits["train"], count, keep_classes)


def _hold_out_validation(path: Path, splits: Splits, fraction: float, keep_classes: bool) -> None:
    if "validation" in splits:
        raise InputError(f"{path} has validation data of its own. Leave out --validation-split.")
    total = len(splits["train"])
    count = round(fraction * total)
    if not 0 < count < total:
        raise InputError(
            f"--validation-split {fraction:g} takes {count:,} of {total:,} training examples. "
            "Choose a fraction that leaves examples for both training and validation."
        )
    splits["validation"], splits["train"] = _shuffle_and_split(splits["train"], count, keep_classes)


def _shuffle_and_split(whole: Split, count: int, keep_classes: bool) -> tuple[Split, Split]:
    """Shuffle examples in place with a fixed seed, and return the first ``count`` and the rest.

    With ``keep_classes``, the rest has an example of every class.
    """
    for array in whole.arrays():
        # Viewing each example as one opaque item makes the shuffle much faster.
        examples = array.reshape(len(array), -1).view(f"V{array[:1].nbytes}")[:, 0]
        # Unlike Generator, RandomState gives the same stream in every release:
        # https://numpy.org/doc/stable/reference/random/legacy.html
        np.random.RandomState(0).shuffle(examples)
    if keep_classes:
        _keep_every_class_after(whole, count)
    return whole.part(slice(count)), whole.part(slice(count, None))


def _keep_every_class_after(whole: Split, count: int) -> None:
    """Swap an example of each class that lies wholly in the first ``count`` with a later one that can be spared."""
    labels = _class_ids(whole)
    if len(labels) != len(whole):  # each example has several
        return
    _, last_from_end = np.unique(labels[::-1], return_index=True)
    last_of_class = len(labels) - 1 - last_from_end
    needed = last_of_class[last_of_class < count]
    if not len(needed):
        return
    spare = np.setdiff1d(np.arange(count, len(labels)), last_of_class)[: len(needed)]
    needed = needed[: len(spare)]
    for array in whole.arrays():
        array[np.concatenate([needed, spare])] = array[np.concatenate([spare, needed])]


def _class_ids(split: Split) -> Array:
    """Return each example's class, or its several classes, in one flat array."""
    assert split.y is not None
    return np.asarray(split.y.argmax(axis=1)) if is_one_hot(split.y) else split.y.ravel()


def _check_class_count(path: Path, splits: Splits, targets: Targets, needs_two: bool) -> None:
    """Refuse a label with one class, or with classes that hardly ever recur."""
    labels = np.concatenate([_class_ids(split) for split in splits.values()])
    count = len(distinct(labels))
    if needs_two and count == 1:
        raise InputError(
            f"{path}: every example has the label {targets.class_name(labels[0])[:40]!r}, so there is nothing to "
            "learn. Add examples of another class, or choose another label."
        )
    if count > max(MAX_FEW_CLASSES, len(labels) // 2):
        raise InputError(
            f"{path}: the label has {count:,} different values in {len(labels):,} examples, which is too many "
            "for classes. Choose another label, or give --task regression if it is a quantity."
        )


def _check_classes_are_trained(path: Path, splits: Splits, targets: Targets) -> None:
    """Refuse test and validation examples of a class that training lacks, which no model could get right."""
    classes = {name: set(distinct(_class_ids(split))) for name, split in splits.items()}
    for name in splits:
        if untrained := sorted(classes[name] - classes["train"]):
            names = itemized([repr(targets.class_name(label)[:40]) for label in untrained], 6)
            raise InputError(
                f"{path}: the {name} data has classes that the training data lacks: {names}. Add training examples "
                f"of them, or remove them from the {name} data. If the label is a quantity, give --task regression."
            )


# Naming and describing the result


def _name_and_hash(path: Path, splits: Splits) -> tuple[str, str]:
    """Return the data's name, and the hash of its training and test arrays with their shapes and types."""
    arrays = [*splits["train"].arrays(), *splits["test"].arrays()]
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.data)
    name = _KNOWN_NAMES.get(digest.hexdigest()) or _name_from_path(path)
    digest.update(repr([(array.shape, array.dtype.name) for array in arrays]).encode())
    return name, digest.hexdigest()


def _name_from_path(path: Path) -> str:
    if path.name in ("", ".."):
        path = path.resolve()
    name = escape_bytes(path.name)
    # Other data in a folder called "mnist" must not pass for the real set.
    return f"./{name}" if name in _KNOWN_NAMES.values() else name


def _note(
    name: str, raw: RawData, targets: Targets | None, preprocessing_lines: list[str], options: DataOptions
) -> str:
    """Return what to tell the user about the data, which is nothing if its arrays are used as they are."""
    left_out = f" Left out: {', '.join(raw.left_out)}." if raw.left_out else ""
    if targets is None:
        return f"{name} holds no labels, so the model gets only the inputs.{left_out}"
    has_plain_labels = not options.is_for_built_in or targets.describe().startswith("classes 0 to")
    if has_plain_labels and not preprocessing_lines and not raw.label and not left_out:
        return ""

    xs = _inputs(raw.splits)
    shape = xs[0].shape[1:]
    if raw.input_names:
        examples = f"examples of {itemized(raw.input_names)}"
    elif len(shape) == 1:
        examples = f"rows of {shape[0]} features"
    else:
        examples = f"examples of shape {shape}"
    summary = f"{name}: {sum(map(len, xs)):,} {examples}; the label is {raw.label or 'y'}, {targets.describe()}."
    if not preprocessing_lines and raw.columns and len(raw.columns) <= _MAX_LISTED_FEATURES:
        summary += f" Features: {itemized([preprocessing.printable(column.name) for column in raw.columns])}."
    return "\n  ".join([summary + left_out, *preprocessing_lines, *raw.remarks])
