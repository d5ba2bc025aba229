"""Separates a table's label from its features: finds the label's column, or asks for it, and numbers its classes."""

import html
import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrig.common.errors import InputError
from tfrig.data.file_formats import check_size
from tfrig.data.raw_data import Array, Column, RawData, Split, are_images, select_columns_in_place
from tfrig.data.read_options import DataOptions
from tfrig.data.table_cells import MISSING_AMONG_TEXT, SUMMARY_PROBLEM, SUMMARY_WORDS, is_bare_number
from tfrig.data.table_reader import ALL_LABEL_NAMES, LABEL_NAMES, Table, find_column, list_columns, matching_columns
from tfrig.data.targets import MAX_FEW_CLASSES, are_class_ids

#: A column of numbers that is not named as the label is not taken for it if it has more values than this.
_MAX_UNNAMED_CLASSES = 100
#: With fewer rows, columns of 0 and 1 can add up to 1 by chance.
_MIN_ONE_HOT_ROWS = 12
#: Enough rows to tell images from other numbers.
_IMAGE_SAMPLE_ROWS = 256
#: Markup, colour codes, spacing and closing punctuation, none of which makes another class.
_DECORATION = re.compile(r"</?[a-z]+[^<>]*>|\x1b\[[0-9;]*m|[\s*_`'\"\u200b-\u200f\ufeff]|[.,;:]+$")
#: Numbers among text labels are mistakes if they are rarer than this. Otherwise they are names, as in 1, 2, 3+.
_STRAY_SHARE = 0.05
_MAX_CLASS_PROBLEMS = 20


def separate_label(table: Table, options: DataOptions) -> RawData:
    """Return the table's features and labels, or raise one InputError for all its problems. This overwrites it."""
    unused = table.index_columns | table.dropped_columns
    empty = _empty_columns(table, options) - unused
    kept = sorted(set(range(table.width)) - unused - empty)
    if len(kept) < 2 or not table.row_count:
        table.raise_problems()
        raise InputError(
            f"{table.path} needs rows with a label and at least one feature. Index and dropped columns do not count."
        )
    _check_for_summary_row(table)
    try:
        label_columns = _choose_label(table, kept, options)
        y, classes = _read_labels(table, label_columns)
    except InputError as error:
        table.problems.append(str(error))
    table.raise_problems()

    x, columns = _read_features(table, [column for column in kept if column not in label_columns])
    left_out = [f"{table.title_rows} title row(s)"] if table.title_rows else []
    named_but_empty = {column for column in empty if table.folded_name(column)}
    left_out += [table.describe(column) for column in sorted(unused | named_but_empty)]
    is_unlabelled = np.isnan(y)
    if is_unlabelled.any():
        first = table.locate(int(is_unlabelled.argmax()))
        left_out.append(f"{is_unlabelled.sum():,} row(s) without a label, the first at {first}")
        x = x[~is_unlabelled]
        y = y[~is_unlabelled]

    label = table.describe(label_columns[0])
    if len(label_columns) > 1:
        label += f" to {table.describe(label_columns[-1])}, one-hot"
    return RawData(
        {"train": Split([x], y.astype(np.int32) if classes else y)},
        columns=columns,
        classes=classes,
        label=label,
        conventional_label=_conventional_name(table, label_columns[0]),
        left_out=left_out,
    )


def _empty_columns(table: Table, options: DataOptions) -> set[int]:
    """Return the columns without values. Surplus delimiters make one whose name and cells are all punctuation."""
    empty = set()
    for column, cells in table.texts.items():
        name = table.folded_name(column)
        may_be_surplus = table.names and not any(map(str.isalnum, name)) and options.rules.drops_punctuation_columns
        if not may_be_surplus:
            value_pattern = r"\S"
        elif name:
            value_pattern = r"[\pL\pN]"  # a letter or a digit
        else:
            value_pattern = r"[^\s,;|]"
        if not pc.any(pc.match_substring_regex(cells, value_pattern)).as_py():
            empty.add(column)
    for position in np.flatnonzero(np.isnan(table.numbers[:1])):  # only these can be missing throughout
        if np.isnan(table.numbers[:, position]).all():
            empty.add(table.number_columns[position])
    return empty


def _check_for_summary_row(table: Table) -> None:
    """Note a row that starts with "Total" or the like. Among text, such a word that recurs is an ordinary value."""
    if 0 not in table.texts:
        return
    words = pc.utf8_lower(pc.utf8_trim(table.texts[0], " \t:"))
    rows = np.flatnonzero(pc.is_in(words, pa.array(SUMMARY_WORDS)).to_numpy())
    if not len(rows):
        return
    if len(rows) == 1 or 0 in table.index_columns or "subtotal" in words.take(rows).to_pylist():
        table.add_problem(rows[0], 0, table.texts[0][rows[0]].as_py(), SUMMARY_PROBLEM)


def _read_features(table: Table, features: list[int]) -> tuple[Array, list[Column]]:
    """Return one matrix of the numbers and then the text columns' codes, and its columns."""
    names = _unique_names(table)
    x = select_columns_in_place(table.numbers, _matrix_positions(table, features))
    columns = [Column(names[column]) for column in features if column not in table.texts]
    text_codes = []
    for column in features:
        if column in table.texts:
            codes, vocabulary = table.encode(column)
            text_codes.append(codes)
            columns.append(Column(names[column], vocabulary, is_declared=column in table.categorical_columns))
    if text_codes:
        check_size(len(x) * len(features) * np.float32().itemsize, f"The values of {table.path} take")
        x = np.column_stack([x, *text_codes])
    return x, columns


def _matrix_positions(table: Table, columns: list[int]) -> list[int]:
    """Return where ``table.numbers`` holds those of these columns that are numbers."""
    wanted = set(columns)
    return [position for position, column in enumerate(table.number_columns) if column in wanted]


def _unique_names(table: Table) -> list[str]:
    """Return a distinct name for each column, since the names become the keys of a saved model's inputs."""
    names: dict[str, None] = {}  # an ordered set
    for number, name in enumerate(table.names or [""] * table.width, start=1):
        name = name or f"column {number}"
        while name in names:
            name += f" (column {number})"
        names[name] = None
    return list(names)


# Finding the label's column


def _choose_label(table: Table, kept: list[int], options: DataOptions) -> list[int]:
    """Return the label's column, or its several one-hot columns. Raise InputError if it would have to be guessed."""
    if options.label is not None:
        return _one_hot_group(table, _label_from_flag(table, kept, options.label))
    if options.rules.label_position is not None:
        column = kept[options.rules.label_position]
    else:
        named = _label_by_name(table, kept)
        if named is not None:
            return [named]
        column = _label_at_an_end(table, kept)
    return _one_hot_group(table, column) if options.rules.infers_one_hot_labels else [column]


def _label_from_flag(table: Table, kept: list[int], asked: str) -> int:
    """Return the column that --label names. `species` also finds the first of one-hot species_a, species_b, ..."""
    found = [column for column in matching_columns(asked, table.names, table.width) if column in kept]
    if len(found) == 1:
        return found[0]
    prefixed = [column for column in kept if table.folded_name(column).startswith(f"{asked.casefold()}_")]
    if not found and len(prefixed) > 1 and _one_hot_group(table, prefixed[0]) == prefixed:
        return prefixed[0]
    column = find_column("--label", asked, table.names, table.width)
    raise InputError(f"--label: {table.describe(column)} has no values. Choose another column.")


def _label_by_name(table: Table, kept: list[int]) -> int | None:
    for names in LABEL_NAMES:
        found = [column for column in kept if table.folded_name(column) in names]
        if len(found) > 1:
            seen = " and ".join(map(table.describe, found))
            raise InputError(f"{seen} could each be the label. Choose one with --label.")
        if found:
            return found[0]
    # A column called y is a coordinate if it is not at an end, or if it holds numbers beside x and further columns.
    has_x = len(kept) > 2 and any(table.folded_name(column) == "x" for column in kept)
    for column in (kept[-1], kept[0]):
        if table.folded_name(column) == "y" and (column in table.texts or not has_x):
            return column
    return None


def _label_at_an_end(table: Table, kept: list[int]) -> int:
    """Return the one end of the row that holds classes: beside pixels, or in a file that names no column."""
    first = kept[0]
    last = kept[-1]
    if first in table.number_columns and last in table.number_columns and _are_pixels(table, kept):
        raise InputError(
            f"no label column: all {len(kept)} columns are pixels. "
            "Add each picture's label as the first or last column."
        )
    if table.names:
        advice = f'Choose it with --label, or call it "label". The columns are {list_columns(table.names, kept)}.'
    else:
        advice = f"Give its number, from 1 to {table.width}, with --label."

    is_beside_pixels = {first: _are_pixels(table, kept[1:]), last: _are_pixels(table, kept[:-1])}
    ends = [end for end in (first, last) if is_beside_pixels[end] or not _has_real_names(table)]
    if not ends:
        raise InputError(f"no label column: none is called label, target, class, digit or y. {advice}")
    found = [end for end in ends if _could_be_classes(table, end, is_beside_pixels[end])]
    seen = f"{table.describe(first)} and {table.describe(last)}"
    if len(found) > 1:
        raise InputError(f"{seen} could each be the label. {advice}")
    if not found:
        raise InputError(f"no label column: none is named as one, and {seen} do not hold classes. {advice}")
    return found[0]


def _has_real_names(table: Table) -> bool:
    """Return whether the table has a header other than pandas's default of 0, 1, 2 and so on."""
    names = [name for name in table.names or () if name]
    return names != [str(number) for number in range(len(names))]


def _conventional_name(table: Table, column: int) -> str | None:
    """Return the label's name if that is a conventional one, or "y" if the file names no column."""
    if not _has_real_names(table):
        return "y"
    name = table.folded_name(column)
    return name if name == "y" or name in ALL_LABEL_NAMES else None


def _are_pixels(table: Table, columns: list[int]) -> bool:
    """Return whether the numbers among these columns make an image of each row."""
    positions = _matrix_positions(table, columns)
    stride = max(1, table.row_count // _IMAGE_SAMPLE_ROWS)
    return bool(positions) and are_images(table.numbers[::stride, positions])


def _could_be_classes(table: Table, column: int, is_beside_pixels: bool) -> bool:
    if column in table.texts:
        _, vocabulary = table.encode(column)
        return len(vocabulary) <= max(2, table.row_count // 2)
    cells = table.values(column).astype(np.float64)
    present = cells[~np.isnan(cells)]
    values, counts = np.unique(present, return_counts=True)
    if values.tolist() == [-1, 1]:
        return True
    if len(values) < 2 or not are_class_ids(values):
        return False
    if is_beside_pixels and counts.max() > 0.9 * len(present):  # a corner pixel, which is nearly always background
        return False
    are_few = len(values) <= min(_MAX_UNNAMED_CLASSES, max(10, table.row_count // 2))
    fill_their_range = values[-1] <= max(10, 2 * len(values))
    return bool(are_few and fill_their_range)


def _one_hot_group(table: Table, column: int) -> list[int]:
    """Return the adjacent columns around this one of which just one is 1 in each row, or else this column alone."""
    if table.row_count < _MIN_ONE_HOT_ROWS or not _is_binary(table, column):
        return [column]
    group = [column]
    row_sums = table.values(column).astype(np.float32)
    for direction in (1, -1):
        neighbour = column + direction
        while _is_binary(table, neighbour) and (row_sums + table.values(neighbour)).max() == 1:
            group.append(neighbour)
            row_sums = row_sums + table.values(neighbour)
            neighbour += direction
    leaves_features = len(group) < table.width - len(table.index_columns)
    return sorted(group) if row_sums.min() == 1 and leaves_features else [column]


def _is_binary(table: Table, column: int) -> bool:
    return column in table.number_columns and np.unique(table.values(column)).tolist() == [0, 1]


# Reading the labels


def _read_labels(table: Table, columns: list[int]) -> tuple[Array, list[str] | None]:
    """Return the labels as floats, with NaN for a missing one, and the classes if they have names."""
    if len(columns) > 1:
        ids = np.stack([table.values(column) for column in columns]).argmax(axis=0)
        return ids.astype(np.float32), _one_hot_class_names(table, columns)
    (column,) = columns
    if column in table.texts:
        return _read_text_labels(table, column)
    values = table.values(column)
    return values.astype(np.promote_types(values.dtype, np.float32)), None


def _one_hot_class_names(table: Table, columns: list[int]) -> list[str]:
    """Return the columns' names without a common prefix such as `species_`. An unnamed class gets its number."""
    names = [table.names[column] if table.names else "" for column in columns]
    prefix = ""
    for word in names[0].split("_")[:-1]:
        if not all(name.startswith(f"{prefix}{word}_") for name in names):
            break
        prefix += f"{word}_"
    return [name.removeprefix(prefix) or str(number) for number, name in enumerate(names)]


def _read_text_labels(table: Table, column: int) -> tuple[Array, list[str]]:
    codes, vocabulary = table.encode(column)
    are_abbreviations = all(len(value) <= 3 and value.isupper() for value in vocabulary[:300].to_pylist())
    if are_abbreviations and len(vocabulary) > 2:  # among codes such as EU and AS, NA is North America
        codes, vocabulary = table.encode(column, MISSING_AMONG_TEXT - {"na"})
    names = [unicodedata.normalize("NFC", " ".join(value.split())) for value in vocabulary.to_pylist()]
    classes = sorted(set(names))
    if "-" in classes and "+" not in classes:  # a dash is a missing value, unless it is the opposite of a plus
        classes.remove("-")
    if not classes:
        raise InputError(f"the label, {table.describe(column)}, has only missing values. Choose another with --label.")

    sorted_ids = {name: number for number, name in enumerate(classes)}
    id_of_code = np.array([*(sorted_ids.get(name, np.nan) for name in names), np.nan], np.float32)  # -1 is missing
    y = id_of_code[np.nan_to_num(codes, nan=-1).astype(np.int32)]
    ids = {name: sorted_ids[name] for name in names if name in sorted_ids}  # in the order of the file
    for name, message in _class_problems(ids, y):
        first_row = int((y == ids[name]).argmax())
        table.add_problem(first_row, column, name, message)
    return y, classes


def _class_problems(ids: dict[str, int], y: Array) -> list[tuple[str, str]]:
    """Return the class names that look like mistakes, each with a message."""
    numbers = [name for name in ids if is_bare_number(name)]
    if len(numbers) > MAX_FEW_CLASSES and len(ids) / 2 < len(numbers) < len(ids):
        texts = [name for name in ids if not is_bare_number(name)]
        return [(texts[0], "is text, but the other labels are numbers. Correct the cell, or empty it.")]

    problems = []
    if numbers and np.isin(y, [ids[name] for name in numbers]).mean() < _STRAY_SHARE:
        message = "is a number among text labels. Give every class a name, or every class a number."
        problems.append((numbers[0], message))
    first_spellings: dict[str, str] = {}
    for name in ids:
        first = first_spellings.setdefault(_canonical_spelling(name), name)
        if first != name:
            problems.append((name, f"looks like another spelling of {first!r}. Spell each class one way."))
    return problems[:_MAX_CLASS_PROBLEMS]


def _canonical_spelling(name: str) -> str:
    plain = _DECORATION.sub("", unicodedata.normalize("NFKC", html.unescape(name))) or name
    return plain.casefold() if len(plain) > 1 else plain  # in handwriting data, a and A are different classes
