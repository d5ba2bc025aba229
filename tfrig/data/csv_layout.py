"""Finds a table's header, index columns and named label from its first rows."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tfrig.common.errors import InputError
from tfrig.data.csv_text import FORMS, Row, as_number

MISSING = {"", "?", "-", "na", "n/a", "#n/a", "<na>", "nan", "null", "inf", "-inf"}
NAME_THE_LABEL = 'Call the column to predict "label" in a header row.'
#: An earlier group wins over a later one.
_LABEL_NAMES = ({"label", "labels"}, {"target", "class", "digit"})
_INDEX_NAME = re.compile(r"id|idx|index|row|unnamed: \d+")


@dataclass(frozen=True)
class Layout:
    #: How many rows come before the data: titles and the header.
    skip: int
    width: int
    names: list[str] | None
    index_columns: list[int]
    text_columns: list[int]
    named_label: int | None

    def describe(self, column: int) -> str:
        name = f" ({self.names[column][:40]!r})" if self.names and self.names[column] else ""
        return f"column {column + 1}{name}"


def find_layout(path: Path, rows: list[Row]) -> Layout:
    with_numbers = [row.cells for row in rows if any(map(as_number, row.cells))]
    widths = Counter(len(cells) for cells in with_numbers if len(cells) > 1)
    if not widths:
        seen = f"line {rows[0].line} starts with {rows[0].cells[0][:40]!r}" if rows else "it is empty"
        raise InputError(f"{path} has no rows of numbers with a label: {seen}. {FORMS}")
    width = max(widths, key=lambda count: (widths[count], count))
    skip, header = _find_header(path, rows, width)
    body = [row.cells for row in rows[skip:] if len(row.cells) == width]
    if not body:
        raise InputError(f"{path} has a header but no rows that match it. Add one example per line.")
    columns = [[cell.strip() for cell in column] for column in zip(*body, strict=True)]

    names = _names(header.cells, width) if header else None
    if header and names and len(names) != width:
        # R writes no name for its row names.
        row_names = len(set(columns[0])) == len(body) and not re.search("[.,]", "".join(columns[0]))
        if len(names) > width or not row_names:
            raise InputError(
                f"{path}, line {header.line}: the header names {len(names)} columns and the rows have "
                f"{width}. Give every column a name and values."
            )
        names = ["", *names]
    keys = [name.casefold() for name in names] if names else [""] * width
    used = [c for c in range(width) if keys[c] or any(columns[c])]
    text = [c for c in used if 2 * sum(map(_is_word, columns[c])) > len(body)]
    index = [c for c in range(width) if c not in used or _INDEX_NAME.fullmatch(keys[c])]
    first = used[0]
    unnamed = names is not None and not keys[first] and len(set(columns[first])) == len(body)
    counts = len(body) >= 4 and any(_counts_from(start, columns[first]) for start in (0, 1))
    is_label = any(keys[first] in group for group in _LABEL_NAMES)
    if (unnamed or counts) and len(used) > 2 and first not in index and not is_label:
        index.append(first)
    kept = [c for c in used if c not in index]
    text = [c for c in text if c in kept]
    if len(kept) < 2:
        raise InputError(f"{path} needs a column of features and one of labels, beside any index. Add them.")
    return Layout(skip, width, names, sorted(index), text, _named_label(path, keys, kept, text))


def _is_word(cell: str) -> bool:
    """Text, as opposed to a number, a gap, or a number with grouped digits or a unit sign."""
    return not as_number(cell) and cell.strip().casefold() not in MISSING and any(map(str.isalpha, cell))


def _counts_from(start: int, cells: list[str]) -> bool:
    return all(cell.strip() == str(number) for number, cell in enumerate(cells, start))


def _names(cells: list[str], width: int) -> list[str]:
    """numpy.savetxt writes its header as a comment."""
    names = [cells[0].strip().removeprefix("#").strip(), *(cell.strip() for cell in cells[1:])]
    return names[1:] if len(names) == width + 1 and not names[0] else names


def _find_header(path: Path, rows: list[Row], width: int) -> tuple[int, Row | None]:
    """The number of rows before the data, and the header among them. A doubtful row counts as data."""
    header = None
    for position, row in enumerate(rows):
        names = _names(row.cells, width)
        filled = [name for name in names if name]
        numbers, words = sum(map(bool, map(as_number, filled))), sum(map(_is_word, filled))
        fits = len(names) >= width - 1 and len(filled) > 1
        labels = [name for name in filled if any(name.casefold() in group for group in _LABEL_NAMES)]
        # A class may itself be called "target", but then the word recurs.
        if fits and labels and (words > 1 or all(labels[0] not in r.cells for r in rows[position + 1 :])):
            return position + 1, row
        if fits and not header and len(filled) > 2 and _counts_from(0, filled):  # pandas's default names
            if len(filled) < 8 and names[0]:
                raise InputError(
                    f"{path}, line {row.line}: {', '.join(filled)} could be a header or an example. {NAME_THE_LABEL}"
                )
            return position + 1, row
        if fits and words > 1 and 2 * words > len(filled) and not (header and numbers):
            if header and len(filled) < sum(map(bool, header.cells)) <= width:
                return position, header
            header = row
        elif header or not _is_title(row.cells, width):
            return position, header
    return len(rows), header


def _is_title(cells: list[str], width: int) -> bool:
    comment = cells[0] == "#" or cells[0].startswith(("# ", "##"))
    return comment or (len(cells) < width and not any(map(as_number, cells)))


def _named_label(path: Path, keys: list[str], kept: list[int], text: list[int]) -> int | None:
    for group in _LABEL_NAMES:
        named = [c for c in kept if keys[c] in group]
        if len(named) > 1:
            seen = " and ".join(f"{c + 1} ({keys[c]!r})" for c in named)
            raise InputError(f'{path}: columns {seen} could each be the label. Call only that one "label".')
        if named:
            return named[0]
    # Elsewhere in the row, or beside a text label, y is a coordinate.
    return next((c for c in (kept[-1], kept[0]) if keys[c] == "y" and set(text) <= {c}), None)
