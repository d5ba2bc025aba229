"""Reads a CSV file as features and a label. What is ambiguous is refused, and what is inferred is said."""

import html
import itertools
import re
import unicodedata
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfrig.common.errors import InputError
from tfrig.data.csv_layout import MISSING, NAME_THE_LABEL, Layout, find_layout
from tfrig.data.csv_numbers import NumberReader
from tfrig.data.csv_text import Row, as_number, read_rows
from tfrig.data.dataset import Array, Splits, are_classes, fits_bytes
from tfrig.data.files import check_size
from tfrig.data.pixels import are_pictures

_BLOCK_CELLS = 200_000
_MAX_GUESSED_CLASSES = 100
#: Markup, colour codes, spacing and closing punctuation, none of which makes another class.
_DECORATION = re.compile(r"</?[a-z]+[^<>]*>|\x1b\[[0-9;]*m|[\s*_`'\"\u200b-\u200f\ufeff]|[.,;:]+$")
_SUMMARY_WORDS = {"total", "totals", "grand total", "subtotal", "sum", "average"}


def read_csv(path: Path) -> tuple[Splits, str]:
    """The table's one split, and a sentence on how it was read."""
    delimiter, rows = read_rows(path)
    head = next(_blocks(rows, min_rows=8, max_rows=200), [])
    layout = find_layout(path, head)
    numeric = sorted(set(range(layout.width)) - {*layout.index_columns, *layout.text_columns})
    numbers = NumberReader(path, layout, numeric, delimiter)
    text_label = _text_label(layout, numeric, head[layout.skip :], numbers)
    if not numeric:
        raise InputError(f"{path} has no column of numbers. Encode the features as numbers.")

    table, classes, codes = _read_body(path, layout, itertools.chain(head[layout.skip :], rows), numbers, text_label)
    if text_label is not None:
        label, x = text_label, table
        y = np.argsort(np.argsort(list(classes)))[codes]
        if layout.named_label is None and len(classes) > max(2, len(y) // 2):
            raise InputError(
                f"{path} has no label column: {layout.describe(label)} has {len(classes):,} different "
                f"values in {len(y):,} rows. {NAME_THE_LABEL}"
            )
        kind = "classes " + ", ".join(f"{n}={name!r}" for n, name in enumerate(sorted(classes)[:10]))
        kind += ", ..." * (len(classes) > 10)
    else:
        label = _guess_label(path, layout, numeric, table)
        position = numeric.index(label)
        x, y = np.delete(table, position, axis=1), table[:, position].astype(np.float32)
        kind = f"classes {y.min():g} to {y.max():g}" if are_classes(y) else "a regression target"
    titles = layout.skip - (layout.names is not None)
    left_out = [f"{titles} title row(s)"] * (titles > 0) + [layout.describe(c) for c in layout.index_columns]
    note = f"{path.name}: {len(x):,} rows of {x.shape[1]} features; the label is {layout.describe(label)}"
    # Few enough to read, so that a customer number or the like that slipped in among them is seen.
    features = [layout.names[c] for c in numeric if c != label] if layout.names and x.shape[1] <= 12 else []
    note = f"{note}, {kind}." + (f" Features: {', '.join(features)}." if features else "")
    return [(x, y)], note + (f" Left out: {', '.join(left_out)}." if left_out else "")


def _blocks(rows: Iterator[Row], min_rows: int = 1, max_rows: int = 10_000) -> Iterator[list[Row]]:
    block, count = [], 0
    for row in rows:
        block.append(row)
        count += len(row.cells)
        if len(block) == max_rows or (count >= _BLOCK_CELLS and len(block) >= min_rows):
            yield block
            block, count = [], 0
    if block:
        yield block


def _read_body(
    path: Path, layout: Layout, rows: Iterator[Row], numbers: NumberReader, text_label: int | None
) -> tuple[Array, dict[str, int], Array]:
    """The numeric columns, the text classes numbered as they appear, and each row's class."""
    dropped = sorted([*layout.index_columns, *layout.text_columns], reverse=True)
    classes: dict[str, int] = {}
    folded: dict[str, str] = {}
    codes = array("i")
    # One buffer that grows in place, where a list of blocks would double the memory when joined.
    values: array[Any] = array("B")
    for block in _blocks(rows):
        for line, cells in block:
            if len(cells) != layout.width:
                raise InputError(
                    f"{path}, line {line}: {len(cells)} value(s) ending in {cells[-1][:40]!r}, where the "
                    f"other rows have {layout.width}. Complete or remove the row."
                )
            for column in dropped:
                cell = cells.pop(column).strip()
                if column == 0 and cell.casefold().rstrip(":") in _SUMMARY_WORDS:
                    numbers.refuse(line, column, cell, "marks a summary, not an example. Remove the row.")
                if column == text_label:
                    name = unicodedata.normalize("NFC", " ".join(cell.split()))
                    if name not in classes and (problem := _fault_in_class(name, folded)):
                        numbers.refuse(line, column, cell, problem)
                    codes.append(classes.setdefault(name, len(classes)))
        parsed = numbers.read(block)
        wide = values.typecode == "f" or not fits_bytes(parsed)
        check_size((len(values) + parsed.size) * (4 if wide else 1), f"The values of {path} take at least")
        if wide and values.typecode == "B":
            values = array("f", np.asarray(values).astype(np.float32).tobytes())
        values.frombytes(parsed.astype(values.typecode).tobytes())
    numbers.finish()
    return np.asarray(values).reshape(-1, layout.width - len(dropped)), classes, np.asarray(codes)


def _fault_in_class(name: str, folded: dict[str, str]) -> str | None:
    if name.casefold() in MISSING:
        return "is a missing label. Fill it in or remove the row."
    if as_number(name):
        return "is a number among text labels. Give every class a name, or every class a number."
    plain = _DECORATION.sub("", unicodedata.normalize("NFKC", html.unescape(name))) or name
    # In handwriting data, a and A are different classes.
    if (other := folded.setdefault(plain.casefold() if len(plain) > 1 else plain, name)) != name:
        return f"looks like another spelling of {other!r}. Spell each class one way."
    return None


def _text_label(layout: Layout, numeric: list[int], head: list[Row], numbers: NumberReader) -> int | None:
    """The one text column that is allowed: named as the label, else at an end of the row."""
    label = layout.named_label
    if label is None and layout.text_columns and numeric:
        if layout.text_columns[-1] > numeric[-1]:
            label = layout.text_columns[-1]
        elif layout.text_columns[0] < numeric[0] and layout.names is None:
            label = layout.text_columns[0]
    for column in layout.text_columns:
        if column != label:
            line, cells = next(row for row in head if len(row.cells) == layout.width)
            fix = 'Encode the column as numbers, remove it, or call it "label" if it is the label.'
            numbers.refuse(line, column, cells[column], f"is text, and features must be numbers. {fix}")
    return label if label in layout.text_columns else None


def _guess_label(path: Path, layout: Layout, numeric: list[int], table: Array) -> int:
    if layout.named_label is not None:
        return layout.named_label
    if are_pictures(table):
        raise InputError(
            f"{path} has no label column: all {len(numeric)} columns are pixels. "
            "Add each picture's label as the first or last column."
        )
    pictures = are_pictures(table[:, 1:])
    first, last = (_could_be_label(table[:, end], pictures) for end in (0, -1))
    ends = f"{layout.describe(numeric[0])} and {layout.describe(numeric[-1])}"
    seen = f"the first row has {table[0, 0]:g} and {table[0, -1]:g}"
    # A first column of categories and a last one of quantities is also how a regression table looks.
    if first and (last or (layout.names and not pictures)):
        raise InputError(f"{path}: {ends} could each be the label ({seen}). {NAME_THE_LABEL}")
    if not first and not last:
        raise InputError(
            f"{path} has no label column: none is named as one, and {ends} do not hold class numbers "
            f"({seen}). {NAME_THE_LABEL}"
        )
    return numeric[0 if first else -1]


def _could_be_label(column: Array, beside_pictures: bool) -> bool:
    if not are_classes(column.astype(np.float32)):
        return False
    values, counts = np.unique(column, return_counts=True)
    if beside_pictures and counts.max() > 0.9 * len(column):  # a corner pixel, nearly always background
        return False
    few = 2 <= len(values) <= min(_MAX_GUESSED_CLASSES, max(10, len(column) // 2))
    return bool(few and values[-1] <= max(10, 2 * len(values)))
