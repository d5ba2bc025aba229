"""Turns a table's columns into a model's input: fills missing values, standardizes numbers, one-hot encodes text."""

import re
from pathlib import Path

import numpy as np

from tfrig.common.errors import InputError
from tfrig.common.table_preparation import CategoryColumn, NumberColumn, Preparation
from tfrig.common.text import itemized
from tfrig.data.file_formats import check_size
from tfrig.data.raw_data import MAX_EXACT_FLOAT32, Array, Column, select_columns_in_place

MAX_CATEGORIES = 100
#: The limit for a column that the user has named with --categorical.
_MAX_DECLARED_CATEGORIES = 1000
#: An identifier has more values than this. With fewer, it names a group, such as a shop.
_MIN_IDENTIFIERS = 20
#: The spacing of float32 at a standardized value that lies far out, in standard deviations.
_SCALED_PRECISION = 1e-6
#: A word in a name such as customer_id, CustomerID or "Order #".
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|#")


def has_text_or_missing_values(xs: list[Array], columns: list[Column]) -> bool:
    has_text = any(column.vocabulary is not None for column in columns)
    return has_text or any(np.isnan(x.max()) for x in xs)


def fit(path: Path, x_train: Array, columns: list[Column]) -> Preparation:
    """Learn each column's statistics or categories, and decide which columns to leave out."""
    preparation = Preparation()
    for position, column in enumerate(columns):
        values = x_train[:, position]
        present = values[~np.isnan(values)].astype(np.float64)
        if not len(present):
            preparation.left_out[column.name] = "empty"
        elif column.vocabulary is None and _is_identifier(column.name, present):
            preparation.left_out[column.name] = "an identifier"
        elif column.vocabulary is None:
            preparation.numbers.append(_fit_numbers(column.name, present))
        elif category := _fit_categories(column, present.astype(np.int64)):
            preparation.categories.append(category)
        else:
            preparation.left_out[column.name] = f"text with {len(column.vocabulary):,} different values"
    if not preparation.numbers and not preparation.categories:
        raise InputError(
            f"{path} has no column to learn from: {_describe_left_out(preparation)}. "
            "Add columns of numbers or categories, name one with --categorical, "
            "or read the text in a model file's build_dataset()."
        )
    return preparation


def _is_identifier(name: str, values: Array) -> bool:
    """Return whether a column identifies rows. Its name must say so, since prices too can be distinct whole numbers."""
    words = [word.lower() for word in _WORD.findall(name)]
    is_called_id = any(word in ("id", "uid", "serial") for word in words)
    is_called_number = bool(words) and words[-1] in ("number", "no", "nr", "num", "#")
    if not (is_called_id or is_called_number) or (values % 1).any():
        return False
    distinct_count = len(np.unique(values))
    return distinct_count > _MIN_IDENTIFIERS and (is_called_id or distinct_count >= 0.9 * len(values))


def _fit_numbers(name: str, values: Array) -> NumberColumn:
    median = float(np.median(values))
    if ((values == 0) | (values == 1)).all():  # standardizing would make a rare flag's 1 very large
        return NumberColumn(name=name, fill=median, mean=0, deviation=1, origin=None)
    mean = float(values.mean())
    deviation = float(values.std())
    varies = values.max() > values.min() and deviation > np.finfo(np.float32).tiny
    origin = round(mean) if _needs_int64(values, deviation) else None
    return NumberColumn(name=name, fill=median, mean=mean, deviation=deviation if varies else 1, origin=origin)


def _needs_int64(values: Array, deviation: float) -> bool:
    """Return whether float32 would move these whole numbers by more than it moves any standardized number."""
    if not MAX_EXACT_FLOAT32 < np.abs(values).max() < 2**63 or (values % 1).any():
        return False
    rounding_error = np.abs(values - values.astype(np.float32)).max()
    return bool(rounding_error > _SCALED_PRECISION * deviation)


def _fit_categories(column: Column, codes: Array) -> CategoryColumn | None:
    """Return the commonest values that recur, or None if they miss most rows, as with names, dates and free text."""
    counts = np.bincount(codes)
    commonest = np.argsort(-counts, kind="stable")
    if column.is_declared:
        kept = commonest[counts[commonest] > 0][:_MAX_DECLARED_CATEGORIES]
    else:
        kept = commonest[counts[commonest] > 1][:MAX_CATEGORIES]
        if counts[kept].sum() < len(codes) / 2:
            return None
    return CategoryColumn(name=column.name, values=sorted(column.vocabulary.take(kept).to_pylist()))


def is_standardized(preparation: Preparation) -> bool:
    """Return whether all columns are numbers that are near 0 and vary by about 1 already."""
    if preparation.categories or preparation.left_out:
        return False
    return all(abs(number.mean) <= 1 and 0.2 <= number.deviation <= 2 for number in preparation.numbers)


def transform(path: Path, preparation: Preparation, x: Array, columns: list[Column]) -> Array:
    """Return the model's inputs as float32: the numbers, then the categories. This overwrites ``x``."""
    width = len(preparation.numbers) + sum(1 + len(category.values) for category in preparation.categories)
    check_size(len(x) * width * np.float32().itemsize, f"With its categories one-hot encoded, {path} takes")
    positions = {column.name: position for position, column in enumerate(columns)}
    one_hot = []
    for category in preparation.categories:
        position = positions[category.name]
        one_hot.append(_one_hot(category, columns[position], x[:, position]))
    numbers = select_columns_in_place(x, [positions[number.name] for number in preparation.numbers])
    numbers = _standardize(preparation.numbers, numbers)
    return np.column_stack([numbers, *one_hot]) if one_hot else numbers


def _one_hot(category: CategoryColumn, column: Column, codes: Array) -> Array:
    """Return a text column's one-hot rows. Slot 0 stands for a missing value and for any that is no category."""
    slots = np.zeros(len(column.vocabulary) + 1, np.int32)  # by code, and one more at -1 for a missing value
    for slot, value in enumerate(category.values, start=1):
        slots[column.vocabulary.index(value).as_py()] = slot
    row_slots = slots[np.nan_to_num(codes, nan=-1).astype(np.int32)]
    return np.eye(1 + len(category.values), dtype=np.bool_)[row_slots]


def _standardize(columns: list[NumberColumn], numbers: Array) -> Array:
    """Return (numbers - mean) / deviation as float32, with missing values filled. This overwrites ``numbers``."""
    for position, column in enumerate(columns):
        if column.origin is not None:
            numbers[:, position] -= column.origin
    numbers = numbers.astype(np.float32, copy=False)
    fill, mean, deviation = np.array([column.figures() for column in columns], np.float32).reshape(-1, 3).T
    if numbers.size and np.isnan(numbers.max()):
        np.copyto(numbers, fill, where=np.isnan(numbers))
    numbers -= mean
    numbers /= deviation
    return numbers


def describe(preparation: Preparation, xs: list[Array], columns: list[Column], large_columns: list[str]) -> list[str]:
    """Return lines on what is done to each column. ``xs`` are the splits' examples before ``transform``."""
    positions = {column.name: position for position, column in enumerate(columns)}
    scaled = []
    rounded = []
    as_int64 = []
    filled = []
    for number in preparation.numbers:
        name = printable(number.name)
        scaled.append(name)
        if number.origin is not None:
            as_int64.append(name)
        elif number.name in large_columns:
            rounded.append(name)
        if missing_count := sum(int(np.isnan(x[:, positions[number.name]]).sum()) for x in xs):
            filled.append(f"{name} ({missing_count:,})")
    categories = [_describe_categories(kept, columns[positions[kept.name]]) for kept in preparation.categories]
    lines = {
        "Numbers, scaled": itemized(scaled),
        "Rounded, as too large for float32 (use --categorical if they are codes)": itemized(rounded),
        "Too large for float32, so the saved model takes them as int64": itemized(as_int64),
        "Missing values, filled with the median": itemized(filled),
        "Categories": itemized(categories),
        "Not used": _describe_left_out(preparation),
    }
    return [f"{title}: {items}." for title, items in lines.items() if items]


def _describe_categories(category: CategoryColumn, column: Column) -> str:
    kept = len(category.values)
    total = len(column.vocabulary)
    count = f"{kept:,}" if kept == total else f"{kept:,} of {total:,}"
    return f"{printable(category.name)} ({count} values)"


def _describe_left_out(preparation: Preparation) -> str:
    return itemized([f"{printable(name)} ({reason})" for name, reason in preparation.left_out.items()])


def printable(name: str) -> str:
    """Return a column's name for a message: cut short, and quoted if it holds control characters."""
    return name[:40] if name.isprintable() else repr(name[:40])
