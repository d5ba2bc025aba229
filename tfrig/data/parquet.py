"""Reads a Parquet file, or a folder of the parts of one table."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import parquet, types

from tfrig.common.errors import InputError
from tfrig.common.text import itemized
from tfrig.data.file_formats import check_size, damaged_file_error
from tfrig.data.raw_data import RawData
from tfrig.data.read_options import DataOptions, Rules
from tfrig.data.table_labels import separate_label
from tfrig.data.table_reader import HEAD_ROWS, describe_column, find_column, read_table, system_allocator

_BATCH_CELLS = 1 << 20
_MIN_BATCH_ROWS = 64
#: The value in a partition folder's name that stands for null.
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|val|valid|validation)(?:ing)?(?![a-z])")
#: Arrow stores an offset of this size beside each string.
_STRING_OFFSET_BYTES = 4


def read_parquet(path: Path, parts: list[Path], options: DataOptions) -> RawData:
    with system_allocator():
        return separate_label(read_table(_ParquetParts(path, parts, options), options), options)


class _ParquetParts:
    """The parts of a Parquet table, as a ``TableFile``. Partition folders such as ``year=2024`` add a column each."""

    is_typed = True
    has_semicolons = False
    title_rows = 0

    def __init__(self, path: Path, parts: list[Path], options: DataOptions) -> None:
        self.path = path
        self.problems: list[str] = []
        self._parts = parts
        _refuse_mixed_parts(path, parts)
        with _open(parts[0]) as first:
            schema = first.schema_arrow
            pandas_index = (schema.pandas_metadata or {}).get("index_columns", ())
        self._stored_names = list(schema.names)
        names = self._stored_names + list(self._partition_values(parts[0]))
        self.names: list[str] | None = names
        row_count = self._check_parts_and_count_rows()
        check_size(row_count * len(names), f"The {row_count:,} rows of {path} take at least")

        self._dropped = {find_column("--drop", asked, names, len(names)) for asked in options.drop}
        column_types = {column: one for column, one in enumerate(schema.types) if column not in self._dropped}
        _refuse_nested_types(path, names, column_types)
        self.index_columns = [column for column, name in enumerate(names) if name in pandas_index]
        self.text_columns = [column for column, one in column_types.items() if _is_text_type(one, options.rules)]
        first_rows = next(self._read(range(len(names)), HEAD_ROWS), None)
        if first_rows is None:
            raise InputError(f"{path} has no rows. Add one example per row.")
        self.head = [[cell.strip() for cell in column.to_pylist()] for column in first_rows.columns]

    def batches(self, string_columns: Collection[int], decimal_mark: str) -> Iterator[Any]:
        text_bytes = 0
        for batch in self._read(string_columns, max(_MIN_BATCH_ROWS, _BATCH_CELLS // len(self.head))):
            for column in string_columns:
                text_bytes += batch.column(column).nbytes - _STRING_OFFSET_BYTES * batch.num_rows
            check_size(text_bytes, f"The text of {self.path} takes at least")
            yield batch

    def locate(self, row: int) -> str:
        return f"row {row + 1}"

    def _read(self, string_columns: Collection[int], batch_rows: int) -> Iterator[Any]:
        for part in self._parts:
            partition = self._partition_values(part).values()
            with _open(part) as file:
                for batch in file.iter_batches(batch_rows):
                    stored = [*batch.columns, *(pa.repeat(value, batch.num_rows) for value in partition)]
                    converted = {}
                    for column, cells in enumerate(stored):
                        if column in self._dropped:  # its type may be one that cannot be cast
                            cells = pa.nulls(batch.num_rows)
                        converted[str(column)] = _as_strings(cells) if column in string_columns else _as_numbers(cells)
                    yield pa.record_batch(converted)

    def _partition_values(self, part: Path) -> dict[str, str]:
        """Return the values that a part's folders give to the columns that it does not store."""
        values = {}
        for folder in part.relative_to(self.path).parts[:-1]:
            name, equals, value = map(unquote, folder.partition("="))
            if equals and name not in self._stored_names:
                values[name] = value.replace(_NULL_PARTITION, "")
        return values

    def _check_parts_and_count_rows(self) -> int:
        """Refuse parts whose columns differ, and return the number of rows in all of them."""
        row_count = 0
        for part in self._parts:
            with _open(part) as file:
                names = [*file.schema_arrow.names, *self._partition_values(part)]
                row_count += file.metadata.num_rows
            if names != self.names:
                raise InputError(
                    f"{part} has different columns from {self._parts[0].name}: {itemized(names)}. "
                    "Name one file, or a folder with the parts of one table."
                )
        return row_count


@contextmanager
def _open(part: Path) -> Iterator[Any]:
    try:
        with part.open("rb") as stored, parquet.ParquetFile(stored) as file:
            yield file
    except (pa.ArrowException, OSError, ValueError) as error:
        if getattr(error, "errno", None):  # the operating system's own error, and not one about the content
            raise
        raise damaged_file_error(part, error) from None


def _refuse_mixed_parts(path: Path, parts: list[Path]) -> None:
    """Refuse a folder whose files are not simply the rows of one table."""
    if (path / "_delta_log").is_dir():
        raise InputError(
            f"{path} is a Delta table, whose Parquet files may hold deleted rows. Export it as plain Parquet."
        )
    splits = set()
    for part in parts:
        name = str(part.relative_to(path)).lower()
        match = _SPLIT_NAME.search(name)
        if match and "=" not in name:
            splits.add(match[1])
    if len(splits) > 1:
        raise InputError(
            f"{path} holds Parquet files of several splits ({itemized(sorted(splits))}), which must not be mixed. "
            "Name the training file, or a folder with only its parts."
        )


def _refuse_nested_types(path: Path, names: list[str], column_types: dict[int, Any]) -> None:
    """Refuse columns of lists, structs or bytes."""
    refused = []
    for column, column_type in column_types.items():
        value_type = _value_type(column_type)
        if types.is_nested(value_type) or "binary" in str(value_type):
            refused.append(f"{describe_column(names, column)} holds {str(value_type)[:60]}")
    if refused:
        raise InputError(
            f"{path}: {', '.join(refused[:5])}. Leave that out with --drop, give each number a column of its own, "
            "or save arrays in a .npz file."
        )


def _value_type(arrow_type: Any) -> Any:
    """Return the type of a column's values, also if it is dictionary-encoded as a pandas categorical is."""
    return arrow_type.value_type if types.is_dictionary(arrow_type) else arrow_type


def _is_number_type(arrow_type: Any) -> bool:
    tests = (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal)
    return any(test(_value_type(arrow_type)) for test in tests)


def _is_text_type(arrow_type: Any, rules: Rules) -> bool:
    """Return whether a column is text whatever its cells say, as the strings of a pandas categorical are."""
    if _is_number_type(arrow_type):
        return False
    return types.is_dictionary(arrow_type) or not rules.infers_parquet_columns


def _as_strings(cells: Any) -> Any:
    return cells.cast(pa.string()).fill_null("")


def _as_numbers(cells: Any) -> Any:
    """Return a column of numbers as integers or floats, and any other column as it is."""
    if _is_number_type(cells.type) and not types.is_integer(cells.type):
        return cells.cast(pa.float64(), safe=False)
    return cells
