"""Reads the record batches of a CSV or Parquet file into a Table, under one set of column rules.

Columns of plain numbers go straight into one matrix, which keeps a file of pixels small. Any other column is kept as
strings, and is taken as numbers or as text once all of it has been seen. A column is given by its position, from 0.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrig.common.errors import InputError
from tfrig.common.text import itemized
from tfrig.data.file_formats import check_size
from tfrig.data.raw_data import MAX_EXACT_FLOAT32, Array, fits_uint8
from tfrig.data.read_options import DataOptions, Rules
from tfrig.data.table_cells import (
    MISSING_AMONG_NUMBERS,
    MISSING_AMONG_TEXT,
    ZERO_PADDED_CODE,
    DecimalMarks,
    StringColumn,
    missing_numbers,
    proven_decimal_marks,
    to_numpy,
)

#: The conventional names of a label. An earlier group wins over a later one.
LABEL_NAMES = ({"label", "labels"}, {"target", "class", "digit"})
ALL_LABEL_NAMES = frozenset().union(*LABEL_NAMES)
#: The number of first rows from which a file's layout and its columns' types are guessed.
HEAD_ROWS = 200

_INDEX_NAME = re.compile(r"id|idx|index|row|unnamed: \d+|__index_level_\d+__")
#: A number that Arrow's parser can be left to convert.
_PLAIN_NUMBER = re.compile(rf"(?!{ZERO_PADDED_CODE}$)[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_SWAP_MARKS = str.maketrans(".,", ",.")
#: With no header, a first column of such numbers that only rise is a serial number.
_SERIAL_NUMBER = re.compile("[0-9]{6,18}")
_MIN_SERIAL_ROWS = 20
_MAX_LISTED_COLUMNS = 30
_MAX_LISTED_PROBLEMS = 12


class TableFile(Protocol):
    """A CSV or Parquet file, as ``read_table`` needs it."""

    path: Path
    #: The columns' names, or None if there is no header.
    names: list[str] | None
    #: The first rows' cells, column by column.
    head: list[list[str]]
    #: The columns that the file itself declares to be an index.
    index_columns: list[int]
    #: The columns that the file itself declares to be text.
    text_columns: list[int]
    #: Whether the file stores numbers as such, and not as text.
    is_typed: bool
    #: Whether its delimiter is a semicolon, which hints at decimal commas.
    has_semicolons: bool
    title_rows: int
    #: Messages on malformed rows, once the batches have been read.
    problems: list[str]

    def batches(self, string_columns: Collection[int], decimal_mark: str) -> Iterator[Any]:
        """Yield all rows as record batches, with ``string_columns`` as strings without nulls.

        Other columns come as numbers if all of a batch's cells are plain ones, with this decimal mark.
        """

    def locate(self, row: int) -> str:
        """Return where a row is in the file, such as "line 7"."""


@dataclass
class Table:
    """A file's columns as numbers and text, before its label is chosen."""

    path: Path
    names: list[str] | None
    #: The columns that ``numbers`` holds, in order.
    number_columns: list[int]
    #: A matrix in the narrowest of uint8, float32 and float64 that keeps whole numbers. NaN is a missing value.
    numbers: Array
    #: All other columns, as Arrow strings.
    texts: dict[int, Any]
    #: Returns where a row is in the file, such as "line 7".
    locate: Callable[[int], str]
    #: The user's spellings of a missing value.
    missing: Collection[str]
    title_rows: int
    index_columns: set[int]
    dropped_columns: set[int]
    categorical_columns: set[int]
    #: Messages on what the user must change, each with its place and the fix.
    problems: list[str]

    @property
    def width(self) -> int:
        return len(self.number_columns) + len(self.texts)

    @property
    def row_count(self) -> int:
        return len(self.numbers)

    def describe(self, column: int) -> str:
        return describe_column(self.names, column)

    def folded_name(self, column: int) -> str:
        """Return a column's name in lower case, or "" if it has none."""
        return self.names[column].casefold() if self.names else ""

    def values(self, column: int) -> Array:
        """Return a column of numbers."""
        return self.numbers[:, self.number_columns.index(column)]

    def encode(self, column: int, missing: Collection[str] = MISSING_AMONG_TEXT) -> tuple[Array, Any]:
        """Return a text column as each row's position in a vocabulary, or NaN if it is missing, and that vocabulary."""
        text = pc.utf8_trim_whitespace(self.texts[column].cast(pa.large_string())).combine_chunks()
        spellings = pa.array([*missing, *(value.strip().lower() for value in self.missing)])
        is_missing = pc.is_in(pc.utf8_lower(text), spellings)
        encoded = pc.if_else(is_missing, None, text).dictionary_encode()
        return to_numpy(encoded.indices).astype(np.float32), encoded.dictionary

    def add_problem(self, row: int, column: int, cell: str, message: str, count: int = 1) -> None:
        """Note a cell that the user must change, as the first of ``count`` like it."""
        problem = f"{self.locate(row)}, {self.describe(column)}: {cell.strip()[:40]!r} {message}"
        self.problems.append(with_count(problem, count))

    def raise_problems(self) -> None:
        """Raise one InputError that lists all problems, if there are any."""
        if not self.problems:
            return
        if len(self.problems) == 1:
            raise InputError(f"{self.path}, {self.problems[0]}")
        lines = [f"{self.path} needs {len(self.problems):,} changes:", *self.problems[:_MAX_LISTED_PROBLEMS]]
        if len(self.problems) > _MAX_LISTED_PROBLEMS:
            lines.append(f"and {len(self.problems) - _MAX_LISTED_PROBLEMS:,} more")
        raise InputError("\n  ".join(lines))


def with_count(problem: str, count: int) -> str:
    return problem if count == 1 else f"{problem} This occurs {count:,} times."


@contextmanager
def system_allocator() -> Iterator[None]:
    """Make Arrow use the system's allocator, since its own keeps freed memory.

    See https://github.com/apache/arrow/issues/36100.
    """
    before = pa.default_memory_pool()
    pa.set_memory_pool(pa.system_memory_pool())
    try:
        yield
    finally:
        pa.set_memory_pool(before)


def read_table(file: TableFile, options: DataOptions) -> Table:
    width = len(file.head)
    dropped = {find_column("--drop", asked, file.names, width) for asked in options.drop}
    categorical = {find_column("--categorical", asked, file.names, width) for asked in options.categorical}
    label = set(matching_columns(options.label, file.names, width)) if options.label else set()
    if dropped & categorical or (len(label) == 1 and dropped & label):
        other = "--categorical" if dropped & categorical else "--label"
        raise InputError(f"--drop and {other} name the same column of {file.path}. Leave out one of them.")
    index = _index_columns(file, options.rules) - label - categorical - dropped
    never_numbers = {*index, *dropped, *categorical, *file.text_columns}

    maybe_numbers = [cells for column, cells in enumerate(file.head) if column not in never_numbers]
    marks = DecimalMarks(proven_decimal_marks(maybe_numbers), file.has_semicolons)
    numbers, strings = _read_columns(file, never_numbers | _columns_not_plain_in_head(file, marks), marks, options)
    table = Table(
        path=file.path,
        names=file.names,
        number_columns=[column for column in range(width) if column not in strings],
        numbers=numbers,
        texts=strings,
        locate=file.locate,
        missing=options.missing,
        title_rows=file.title_rows,
        index_columns=index,
        dropped_columns=dropped,
        categorical_columns=categorical,
        problems=list(file.problems),
    )
    _parse_strings(table, sorted(strings.keys() - never_numbers), marks, options)
    return table


# Finding and naming columns


def describe_column(names: Sequence[str] | None, column: int) -> str:
    if names and names[column]:
        return f"column {column + 1} ({names[column][:40]!r})"
    return f"column {column + 1}"


def list_columns(names: Sequence[str], columns: Iterable[int]) -> str:
    items = [repr(names[column][:40]) if names[column] else f"column {column + 1}" for column in columns]
    return itemized(items, _MAX_LISTED_COLUMNS)


def matching_columns(asked: str, names: Sequence[str] | None, width: int) -> list[int]:
    """Return the columns of this name, or else of this name in another case, or else of this number from 1."""
    names = names or ()
    if exact := [column for column, name in enumerate(names) if name == asked]:
        return exact
    if folded := [column for column, name in enumerate(names) if name.casefold() == asked.strip().casefold()]:
        return folded
    if asked.isdecimal() and len(asked) < 9 and 1 <= int(asked) <= width:
        return [int(asked) - 1]
    return []


def find_column(flag: str, asked: str, names: Sequence[str] | None, width: int) -> int:
    """Return the one column that a flag's value names. Raise InputError, with the choices, if there is not just one."""
    found = matching_columns(asked, names, width)
    if len(found) > 1:
        raise InputError(f"{flag}: {len(found)} columns are called {asked!r}. Give the number, such as {found[0] + 1}.")
    if not found:
        known = f"The columns are {list_columns(names, range(width))}." if names else "The file has no header."
        message = f"{flag}: there is no column {asked[:40]!r}. {known} Numbers count from 1 to {width}."
        if "," in asked and flag != "--label":
            message += f" Repeat {flag} for each column."
        raise InputError(message)
    return found[0]


def _index_columns(file: TableFile, rules: Rules) -> set[int]:
    """Return the columns that number the rows: by their name, by the file's metadata, or a first one by its values."""
    names = [name.casefold() for name in file.names] if file.names else [""] * len(file.head)
    index = {column for column, name in enumerate(names) if _INDEX_NAME.fullmatch(name)}
    if file.is_typed and not rules.infers_parquet_columns:
        return index
    index.update(file.index_columns)
    used = [column for column, name in enumerate(names) if name or any(file.head[column])]
    if len(used) > 2:  # with fewer, a feature and the label take both
        first = used[0]
        if _numbers_the_rows(names[first], file.head[first], bool(file.names), rules):
            index.add(first)
    return index


def _numbers_the_rows(name: str, cells: list[str], has_header: bool, rules: Rules) -> bool:
    """Return whether a table's first column is an index, judging by its first cells."""
    if name in ALL_LABEL_NAMES:
        return False
    if len(cells) >= 4 and (counts_from(0, cells) or counts_from(1, cells)):
        return True
    if not has_header:
        return rules.drops_serial_numbers and _are_serial_numbers(cells)
    if name:
        return False
    # pandas and R leave their index unnamed. It repeats after pandas.concat.
    return len(set(cells)) == len(cells) or (rules.drops_repeating_index and all(map(str.isdigit, cells)))


def counts_from(start: int, cells: list[str]) -> bool:
    return all(cell == str(number) for number, cell in enumerate(cells, start))


def _are_serial_numbers(cells: list[str]) -> bool:
    if len(cells) < _MIN_SERIAL_ROWS or not all(map(_SERIAL_NUMBER.fullmatch, cells)):
        return False
    return bool((np.diff([int(cell) for cell in cells]) > 0).all())


# Reading the rows


class _NotPlainError(Exception):
    """Columns that began as plain numbers hold other cells further down."""

    def __init__(self, columns: set[int]) -> None:
        self.columns = columns


def _columns_not_plain_in_head(file: TableFile, marks: DecimalMarks) -> set[int]:
    """Return the columns whose first cells are all empty, or not all plain numbers and missing values."""
    decimal_mark = "." if file.is_typed else marks.likeliest
    other_cells = {cell for cell in set().union(*file.head) if not _is_plain_cell(cell, decimal_mark)}
    return {column for column, cells in enumerate(file.head) if not any(cells) or not other_cells.isdisjoint(cells)}


def _is_plain_cell(cell: str, decimal_mark: str) -> bool:
    if decimal_mark == ",":
        cell = cell.translate(_SWAP_MARKS)
    return bool(_PLAIN_NUMBER.fullmatch(cell)) or cell.lower() in MISSING_AMONG_NUMBERS


def _read_columns(
    file: TableFile, string_columns: set[int], marks: DecimalMarks, options: DataOptions
) -> tuple[Array, dict[int, Any]]:
    """Return the matrix of the plain columns, and the strings of ``string_columns`` and of all that are not plain."""
    while True:
        try:
            return _read_once(file, string_columns, marks, options)
        except _NotPlainError as error:  # the spelling of their earlier cells is lost, so read the file again
            string_columns = string_columns | error.columns


def _read_once(
    file: TableFile, string_columns: set[int], marks: DecimalMarks, options: DataOptions
) -> tuple[Array, dict[int, Any]]:
    plain = [column for column in range(len(file.head)) if column not in string_columns]
    missing = np.array([n for n in missing_numbers(options.missing) if abs(n) <= MAX_EXACT_FLOAT32], np.float32)
    trusts_fractions = file.is_typed or marks.is_settled
    matrix = _GrowingMatrix(file.path, len(plain))
    chunks: dict[int, list[Any]] = {column: [] for column in sorted(string_columns)}
    not_plain: set[int] = set()
    for batch in file.batches(string_columns, marks.likeliest):
        types = batch.schema.types
        if other_types := {one for one in set(types) if not _is_plain_type(one, trusts_fractions)}:
            not_plain.update(column for column in plain if types[column] in other_types)
        still_plain = [column for column in plain if column not in not_plain]
        block = _to_matrix(batch.select(still_plain))
        not_plain.update(still_plain[position] for position in _columns_beyond_float32(block))
        if not_plain and not matrix.row_count:
            break  # starting again costs little so far
        if not_plain:
            continue  # find all such columns, so that one more pass is enough
        if len(missing):
            block = np.where(np.isin(block.astype(np.float32), missing), np.nan, block)
        matrix.append(block)
        for column, cells in chunks.items():
            cells.append(batch.column(column))
    if not_plain:
        raise _NotPlainError(not_plain)
    return matrix.to_array(), {column: pa.chunked_array(cells, pa.string()) for column, cells in chunks.items()}


def _is_plain_type(arrow_type: Any, trusts_fractions: bool) -> bool:
    if pa.types.is_floating(arrow_type):
        return trusts_fractions
    return bool(pa.types.is_integer(arrow_type) or pa.types.is_null(arrow_type))


def _to_matrix(batch: Any) -> Array:
    """Return the rows of a record batch of numbers, with NaN for a null."""
    if not batch.num_columns:
        return np.empty((batch.num_rows, 0), np.uint8)
    types = batch.schema.types
    if len(set(types)) > 1 or not pa.types.is_integer(types[0]):
        columns = [column.cast(pa.float64(), safe=False) for column in batch.columns]
        batch = pa.record_batch(columns, batch.schema.names)
    try:
        tensor = batch.to_tensor()
    except pa.ArrowTypeError:  # there are nulls; null_to_nan always turns integers into floats, so it comes second
        tensor = batch.to_tensor(null_to_nan=True)
    return np.asarray(tensor.to_numpy())


def _columns_beyond_float32(matrix: Array) -> list[int]:
    """Return the columns with a number so large that float32 would round a whole one."""
    highest = np.fmax.reduce(matrix, axis=0, initial=0).astype(np.float64)
    lowest = np.fmin.reduce(matrix, axis=0, initial=0).astype(np.float64)
    return [int(column) for column in np.flatnonzero(np.maximum(highest, -lowest) > MAX_EXACT_FLOAT32)]


class _GrowingMatrix:
    """Rows of numbers, as uint8 while they fit and then as float32.

    It grows in place, since joining blocks at the end would double the memory.
    """

    def __init__(self, path: Path, width: int) -> None:
        self._path = path
        self._width = width
        self._bytes = bytearray()
        self._dtype: np.dtype[Any] = np.dtype(np.uint8)
        self.row_count = 0

    def append(self, block: Array) -> None:
        dtype = self._dtype
        if dtype == np.uint8 and not fits_uint8(block):
            dtype = np.dtype(np.float32)
        self.row_count += len(block)
        check_size(self.row_count * self._width * dtype.itemsize, f"The values of {self._path} take at least")
        if dtype != self._dtype:
            self._bytes = bytearray(np.frombuffer(self._bytes, np.uint8).astype(dtype).data)
            self._dtype = dtype
        self._bytes += np.ascontiguousarray(block, dtype).reshape(-1).view(np.uint8).data

    def to_array(self) -> Array:
        return np.frombuffer(self._bytes, self._dtype).reshape(self.row_count, self._width)


# Parsing the columns that were kept as strings


def _parse_strings(table: Table, columns: list[int], marks: DecimalMarks, options: DataOptions) -> None:
    """Move those of these columns that hold numbers from the table's texts into its matrix."""
    numeric = {}
    for column in columns:
        strings = StringColumn(table.texts[column], options)
        if strings.holds_numbers():
            numeric[column] = strings
            marks = replace(marks, proven=marks.proven | strings.proven_marks())

    parsed = {}
    for column in list(numeric):
        values, problems = numeric.pop(column).to_numbers(marks)  # popped, to free each column's memory in turn
        for problem in problems:
            row = int(problem.rows[0])
            table.add_problem(row, column, table.texts[column][row].as_py(), problem.message, len(problem.rows))
        if np.isnan(values).all() and not problems:  # it stays behind as an empty column of text
            table.texts[column] = pa.chunked_array([pa.repeat("", len(values))])
            continue
        needs_float64 = options.rules.keeps_large_numbers and _columns_beyond_float32(values[:, None])
        if not needs_float64:
            values = values.astype(np.uint8 if fits_uint8(values) else np.float32)
        parsed[column] = values
        del table.texts[column]
    if parsed:
        _add_number_columns(table, parsed)


def _add_number_columns(table: Table, columns: dict[int, Array]) -> None:
    """Widen the table's matrix by these columns, keeping the file's order."""
    all_columns = sorted([*table.number_columns, *columns])
    dtype = np.result_type(table.numbers, *{values.dtype for values in columns.values()})
    final_itemsize = min(dtype.itemsize, 4)  # preprocessing turns float64 into float32
    check_size(table.row_count * len(all_columns) * final_itemsize, f"The values of {table.path} take")
    matrix = np.empty((table.row_count, len(all_columns)), dtype)
    matrix[:, np.searchsorted(all_columns, table.number_columns)] = table.numbers
    for position, values in zip(np.searchsorted(all_columns, list(columns)), columns.values(), strict=True):
        matrix[:, position] = values
    table.number_columns = all_columns
    table.numbers = matrix
