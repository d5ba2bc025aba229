"""Reads a CSV file: finds its title rows and its header, then parses its rows with Arrow, block by block."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from tfrig.common.errors import InputError
from tfrig.data.csv_text import Block, CsvText, describe_encoding, find_encoding
from tfrig.data.file_formats import SUPPORTED_FORMATS
from tfrig.data.raw_data import RawData
from tfrig.data.read_options import DataOptions
from tfrig.data.table_cells import MISSING_AMONG_NUMBERS, is_bare_number, is_number, is_text
from tfrig.data.table_labels import separate_label
from tfrig.data.table_reader import ALL_LABEL_NAMES, HEAD_ROWS, counts_from, read_table, system_allocator, with_count

#: Arrow needs about ten times a block's size while it parses, and spends some time on each column of each block.
#: So blocks are small, and grow by this size for every ``_COLUMNS_PER_BLOCK`` columns.
_BLOCK_CHARACTERS = 1 << 19
_COLUMNS_PER_BLOCK = 200
_MAX_BLOCK_MULTIPLE = 8
#: A wide table's head ends once it has this many rows and cells.
_MIN_HEAD_ROWS = 8
_HEAD_CELLS = 200_000
_HEAD_BLOCK_CHARACTERS = 1 << 16
#: The usual spellings of a missing value, for Arrow, which compares them exactly.
_NULL_VALUES = sorted(
    {"NaN"}.union(*({word, word.upper(), word.title(), f" {word}"} for word in MISSING_AMONG_NUMBERS))
)


def read_csv(path: Path, options: DataOptions) -> RawData:
    encoding = find_encoding(path)
    remark = describe_encoding(encoding)
    try:
        with system_allocator():
            raw = separate_label(read_table(_CsvFile(path, encoding, options.label), options), options)
    except InputError as error:
        if remark is None:
            raise
        raise InputError(f"{error}\n{remark}") from None
    if remark:
        raw.remarks.append(remark)
    return raw


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _CsvFile:
    """A CSV file, as a ``TableFile``. It keeps each row's line number for messages."""

    is_typed = False

    def __init__(self, path: Path, encoding: str, label: str | None) -> None:
        self.path = path
        self._text = CsvText(path, encoding)
        self._layout = _find_layout(path, self._head_rows(), label)
        #: The line numbers of each batch's rows.
        self._lines: list[Sequence[int]] = []
        self._ragged_count = 0
        self._first_ragged_problem = ""
        self.names = self._layout.names
        self.head = self._layout.head
        self.title_rows = self._layout.title_rows
        self.has_semicolons = self._text.delimiter == ";"
        self.index_columns: list[int] = []
        self.text_columns: list[int] = []
        self.problems: list[str] = []

    def batches(self, string_columns: Collection[int], decimal_mark: str) -> Iterator[Any]:
        self._lines = []
        self._ragged_count = 0
        width = len(self.head)
        strings = {str(column): pa.string() for column in string_columns}
        all_bytes = {str(column): pa.uint8() for column in range(width)}
        # Pixels are parsed twice as fast, and in less memory, when Arrow need not infer their type.
        as_bytes = csv.ConvertOptions(column_types=all_bytes | strings, null_values=[])
        inferred = csv.ConvertOptions(column_types=strings, null_values=_NULL_VALUES, decimal_point=decimal_mark)
        conversion = as_bytes

        def parse(text: str) -> Any:
            nonlocal conversion
            try:
                batch, _ = self._parse(text, width, conversion)
            except pa.ArrowInvalid:  # a cell is no byte
                conversion = inferred
                batch, _ = self._parse(text, width, conversion)
            return batch

        block_multiple = min(1 + width // _COLUMNS_PER_BLOCK, _MAX_BLOCK_MULTIPLE)
        for block in self._text.blocks(_BLOCK_CHARACTERS * block_multiple):
            is_all_data = block.line >= self._layout.first_line and not self._text.has_blank_row(block.text)
            batch = parse(block.text) if is_all_data else None
            if batch is not None and batch.num_rows == block.text.count("\n"):  # each line is a row of the right width
                self._lines.append(range(block.line, block.line + batch.num_rows))
                yield batch
            elif rows := self._regular_rows(block):
                self._lines.append(np.array([row.line for row in rows], np.int32).data)
                yield parse("".join(row.text for row in rows))
        self.problems = [with_count(self._first_ragged_problem, self._ragged_count)] if self._ragged_count else []

    def locate(self, row: int) -> str:
        for lines in self._lines:
            if row < len(lines):
                break
            row -= len(lines)
        return f"line {lines[row]}"

    def _head_rows(self) -> list[_Row]:
        """Return the file's first rows that are not blank."""
        rows: list[Block] = []
        cell_count = 0
        for row in chain.from_iterable(map(self._text.rows, self._text.blocks(_HEAD_BLOCK_CHARACTERS))):
            rows.append(row)
            cell_count += row.text.count(self._text.delimiter)
            if len(rows) == HEAD_ROWS or (cell_count >= _HEAD_CELLS and len(rows) >= _MIN_HEAD_ROWS):
                break
        return [_Row(row.line, cells) for row, cells in zip(rows, self._split_cells(rows), strict=True)]

    def _split_cells(self, rows: list[Block]) -> list[list[str]]:
        """Return the cells of rows that may differ in width. Arrow parses the rows of each width together."""
        widths = self._widths(rows, expected=1)
        parsed_by_width: dict[int, Iterator[tuple[str, ...]]] = {}
        for width in set(widths):
            text = "".join(row.text for row, row_width in zip(rows, widths, strict=True) if row_width == width)
            batch, _ = self._parse(text, width, _all_strings(width))
            parsed_by_width[width] = zip(*(column.to_pylist() for column in batch.columns), strict=True)
        return [list(next(parsed_by_width[width])) for width in widths]

    def _widths(self, rows: list[Block], expected: int) -> list[int]:
        """Return how many cells each row has."""
        if not rows:
            return []
        _, other_widths = self._parse("".join(row.text for row in rows), expected, _all_strings(expected))
        return [other_widths.get(position, expected) for position in range(len(rows))]

    def _regular_rows(self, block: Block) -> list[Block]:
        """Return a block's rows of data, padded or trimmed to the table's width. Note those that cannot be."""
        width = len(self.head)
        delimiter = self._text.delimiter
        rows = [row for row in self._text.rows(block) if row.line >= self._layout.first_line]
        regular = []
        for row, row_width in zip(rows, self._widths(rows, width), strict=True):
            text = row.text.removesuffix("\n")
            if row_width > width:
                text, *extra_cells = text.rsplit(delimiter, row_width - width)
                fits = all(cell.strip() in ("", '""') for cell in extra_cells)
            else:
                text += delimiter * (width - row_width)
                fits = row_width >= self._layout.min_width
            if fits:
                regular.append(Block(row.line, text + "\n"))
            else:
                self._note_ragged(row)
        return regular

    def _note_ragged(self, row: Block) -> None:
        if not self._ragged_count:
            (cells,) = self._split_cells([row])
            self._first_ragged_problem = (
                f"line {row.line}: {len(cells)} value(s) ending in {cells[-1][:40]!r}, "
                f"where the other rows have {self._layout.min_width}. Complete or remove the row."
            )
        self._ragged_count += 1

    def _parse(self, text: str, width: int, conversion: Any) -> tuple[Any, dict[int, int]]:
        """Return the rows of this width as one record batch or None, and each other row's width by its position."""
        other_widths = {}

        def skip(row: Any) -> str:
            other_widths[row.number - 1] = row.actual_columns
            return "skip"

        data = text.encode()
        names = [str(column) for column in range(width)]
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(delimiter=self._text.delimiter, newlines_in_values=True, invalid_row_handler=skip),
            conversion,
        )
        batches = table.combine_chunks().to_batches()
        return (batches[0] if batches else None), other_widths


def _all_strings(width: int) -> Any:
    return csv.ConvertOptions(column_types={str(column): pa.string() for column in range(width)})


# Finding the title rows and the header


@dataclass(frozen=True)
class _Layout:
    """The arrangement of a CSV file, as its first rows show it."""

    #: The line on which the data starts, after any titles and the header.
    first_line: int
    title_rows: int
    #: The fewest cells that a row may have. Unused columns may follow, as when some lines end with a delimiter.
    min_width: int
    names: list[str] | None
    #: The first rows of data, column by column.
    head: list[list[str]]


def _find_layout(path: Path, rows: list[_Row], label: str | None) -> _Layout:
    width = _commonest_width(path, rows)
    label_names = set(ALL_LABEL_NAMES)
    if label and not is_bare_number(label):
        label_names.add(label.casefold())
    data_start, header = _find_header(path, rows, width, label_names)
    data = [row.cells for row in rows[data_start:] if len(row.cells) == width]
    head = [[cell.strip() for cell in cells] for cells in zip(*data, strict=True)]
    if not any(map(any, head)):
        raise InputError(f"{path} has a header but no rows that match it. Add one example per line.")
    names = _column_names(path, header, head) if header else None
    last_used = max(column for column in range(width) if (names and names[column]) or any(head[column]))
    return _Layout(
        first_line=rows[data_start].line,
        title_rows=data_start - 1 if header else data_start,
        min_width=last_used + 1,
        names=names,
        head=head,
    )


def _commonest_width(path: Path, rows: list[_Row]) -> int:
    """Return the table's width. If most rows hold numbers, only those count, since the others may be titles."""
    with_numbers = [row for row in rows if any(map(is_bare_number, row.cells))]
    counted = with_numbers if len(with_numbers) >= len(rows) / 2 else rows
    frequencies = Counter(len(row.cells) for row in counted if len(row.cells) > 1)
    if not frequencies:
        seen = f"line {rows[0].line} is {rows[0].cells[0][:40]!r}" if rows else "it is empty"
        raise InputError(f"{path} has no rows of features with a label: {seen}. {SUPPORTED_FORMATS}")
    return max(frequencies, key=lambda width: (frequencies[width], width))


def _find_header(path: Path, rows: list[_Row], width: int, label_names: set[str]) -> tuple[int, _Row | None]:
    """Return the number of rows before the data, and the header among them. A doubtful row counts as data."""
    # The second half of the rows shows what the data looks like.
    data = [row.cells for row in rows[len(rows) // 2 :] if len(row.cells) == width] or [[""] * width]
    data_width = max(len(_as_names(cells, width)) for cells in data)
    numeric = {column for column, cells in enumerate(zip(*data, strict=True)) if _starts_with_numbers(cells)}

    header = None
    for position, row in enumerate(rows):
        below = rows[position + 1 :]
        names = _as_names(row.cells, width)
        filled = [name for name in names if name]
        is_wide_enough = len(names) >= data_width - 1 and len(filled) > 1
        if is_wide_enough and _names_the_label(filled, label_names, below):
            return position + 1, row
        if is_wide_enough and not header and len(filled) > 2 and counts_from(0, filled):  # pandas's default names
            if len(filled) < 8 and names[0]:
                raise InputError(
                    f"{path}, line {row.line}: {', '.join(filled)} could be a header or a row of data. "
                    'Add a header row of names, with the column to predict called "label".'
                )
            return position + 1, row

        could_be_header = is_wide_enough and _looks_like_header(names, numeric, below)
        if header is None:
            is_short = len(names) < data_width and (bool(numeric) or not is_wide_enough)
            if could_be_header:
                header = row
            elif not _is_title(row.cells, is_short):
                return position, None
            continue
        # A second such row is the header, and the first a title, only above numbers and if it names no fewer columns.
        names_fewer = len(filled) < sum(map(bool, header.cells)) <= width
        if not could_be_header or any(map(is_bare_number, filled)) or not numeric or names_fewer:
            return position, header
        header = row
    return len(rows), header


def _as_names(cells: list[str], width: int) -> list[str]:
    """Return a row's cells as column names, without the empty ones at its end."""
    names = [cell.strip() for cell in cells]
    names[0] = names[0].removeprefix("#").strip()  # numpy.savetxt writes its header as a comment
    while names and not names[-1]:
        names.pop()
    if len(names) == width + 1 and not names[0]:  # the "#" was a cell of its own
        return names[1:]
    return names


def _starts_with_numbers(cells: Sequence[str]) -> bool:
    """Return whether most of a column's first values are numbers."""
    present = [cell for cell in cells if cell.strip().casefold() not in MISSING_AMONG_NUMBERS][:9]
    return sum(map(is_number, present)) > len(present) / 2


def _names_the_label(names: list[str], label_names: set[str], below: list[_Row]) -> bool:
    """Return whether a row has a label's name. A class may itself be called "target", but then the word recurs."""
    labels = [name for name in names if name.casefold() in label_names]
    return bool(labels) and all(labels[0] not in row.cells for row in below)


def _looks_like_header(names: list[str], numeric: set[int], below: list[_Row]) -> bool:
    """Return whether a row has words above the ``numeric`` columns, or else words that do not recur in theirs."""
    above_numbers = [name for column, name in enumerate(names) if name and column in numeric]
    word_count = sum(map(_is_word, above_numbers))
    has_words_above_numbers = word_count > 0 and word_count >= len(above_numbers) / 2
    if has_words_above_numbers and word_count > 1:
        return True

    above_text = {column: name for column, name in enumerate(names) if name and column not in numeric}
    for row in below:
        if any(column < len(row.cells) and row.cells[column].strip() == name for column, name in above_text.items()):
            return False
    if len(above_numbers) > 2 and above_numbers[0].isdecimal() and counts_from(int(above_numbers[0]), above_numbers):
        return len(below) >= 20 and any(map(_is_word, above_text.values()))  # such as years, beside a named column
    return sum(map(_is_word, names)) > 1 and (has_words_above_numbers or not numeric)


def _is_word(cell: str) -> bool:
    return is_text(cell) and any(map(str.isalpha, cell))


def _is_title(cells: list[str], is_short: bool) -> bool:
    is_comment = cells[0] == "#" or cells[0].startswith(("# ", "##"))
    return is_comment or (is_short and not any(map(is_bare_number, cells)))


def _column_names(path: Path, header: _Row, head: list[list[str]]) -> list[str]:
    """Return a name for each column, which is "" where the header gives none."""
    width = len(head)
    names = _as_names(header.cells, width)
    data_width = 1 + max(column for column in range(width) if any(head[column]))
    has_row_names = len(set(head[0])) == len(head[0]) and not re.search("[.,]", "".join(head[0]))
    if len(names) == data_width - 1 and has_row_names:  # R writes no name above its row names
        names = ["", *names]
    if not data_width <= len(names) <= width:
        raise InputError(
            f"{path}, line {header.line}: the header names {len(names)} columns and the rows have "
            f"{data_width}. Make the header match the rows."
        )
    return names + [""] * (width - len(names))
