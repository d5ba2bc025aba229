"""Parses a table's text cells: tells numbers from missing values and text, and converts numbers as people write them.

The regular expressions for cells are valid both in Python and in Arrow.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrig.data.preprocessing import MAX_CATEGORIES
from tfrig.data.raw_data import Array
from tfrig.data.read_options import DataOptions

#: The spellings of a missing value in a column of text, in lower case.
MISSING_AMONG_TEXT = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null"})
#: The spellings of a missing value in a column of numbers. Among text, the further ones may be values of their own.
MISSING_AMONG_NUMBERS = MISSING_AMONG_TEXT.union(
    {"-", "--", "n.a.", ".", "..", "none", "unknown", "missing", "inf", "-inf", "#div/0!", "#value!", "\\n"}
)
SUMMARY_WORDS = ("total", "totals", "grand total", "subtotal", "sum", "average")
SUMMARY_PROBLEM = "looks like a row of totals, not an example. Remove the row."
#: Digits with a leading zero, as in a postal code. Shorter ones may be months or times of day.
ZERO_PADDED_CODE = "0[0-9]{4,}"

_BOOLEANS = {"true": "1", "false": "0"}
_DECIMAL_MARKS = (".", ",")
#: The thousands separators that cannot be decimal marks.
_SEPARATORS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_SPACE_GROUPED = f"[1-9][0-9]{{0,2}}(?:[{_SEPARATORS}][0-9]{{3}})+"
#: Commas may also group digits in the Indian way, as in 1,20,000.
_COMMA_GROUPED = "[1-9][0-9]{0,2}(?:,[0-9]{2,3})*,[0-9]{3}"
_POINT_GROUPED = r"[1-9][0-9]{0,2}(?:\.[0-9]{3})+"
_EXPONENT = "(?:e[-+]?[0-9]+)?"
#: The digits of a number, by its decimal mark.
_DIGITS = {
    ".": rf"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+){_EXPONENT}|(?:{_SPACE_GROUPED}|{_COMMA_GROUPED})(?:\.[0-9]*)?",
    ",": rf"(?:[0-9]+(?:,[0-9]+)?|,[0-9]+){_EXPONENT}|(?:{_SPACE_GROUPED}|{_POINT_GROUPED})(?:,[0-9]+)?",
}
_CURRENCY = "r\\$|us\\$|[$€£¥₹₽₩₺]"
_SPACES = "[ \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]*"
#: A number in any format, with its sign and its unit, such as -$1,234.50, 8.9%, (12.50) or 12.50-.
_NUMBER = re.compile(
    f"(?P<sign>[-+(]?){_SPACES}(?P<prefix>{_CURRENCY}|){_SPACES}(?P<inner_sign>[-+(]?)"
    f"(?P<digits>{_DIGITS['.']}|{_DIGITS[',']}){_SPACES}(?P<suffix>{_CURRENCY}|%|)(?P<closing>[-)]?)"
)
#: A number without a unit or grouped digits.
_BARE_NUMBER = re.compile(rf"[-+]?(?:[0-9]+(?:[.,][0-9]+|\.)?|[.,][0-9]+){_EXPONENT}")
#: The valid signs of a number, with those before and after its digits joined.
_NEGATIVE_SIGNS = ("-", "()")
_POSITIVE_SIGNS = ("", "+")
#: A unit such as " kg" or "°C" after a number's last digit.
_UNIT_WORD = re.compile(r"[0-9]( [^\W\d_][\w/²³]{0,7}| ?°[CF]?)$")

#: A column with more distinct numbers than this is a quantity, unless they recur as categories do.
_FEW_NUMBERS = 20
#: In a quantity, text with no more spellings than this stands for values that were not measured.
_FEW_PLACEHOLDERS = 5
_MAX_EXACT_FLOAT64 = 2**53


def is_number(cell: str) -> bool:
    """Return whether a cell is a number in any format."""
    return bool(_NUMBER.fullmatch(_normalized(cell)))


def is_bare_number(cell: str) -> bool:
    """Return whether a cell is a number without a unit or grouped digits."""
    return bool(_BARE_NUMBER.fullmatch(_normalized(cell)))


def is_text(cell: str) -> bool:
    """Return whether a cell is neither a number nor a missing value."""
    return _normalized(cell) not in MISSING_AMONG_NUMBERS and not is_number(cell)


def _normalized(cell: str) -> str:
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    return _BOOLEANS.get(text, text)


def missing_numbers(missing: Collection[str]) -> list[float]:
    """Return those of the ``--missing`` values that are numbers, so that -200 also finds -200.0."""
    numbers = pa.array([value.strip() for value in missing if is_bare_number(value)], pa.string())
    parsed = _ParsedCells(numbers, missing=())
    values = np.where(parsed.contains(","), parsed.values(","), parsed.values("."))
    return [float(value) for value in values]


def to_numpy(values: Any) -> Array:
    return np.asarray(values.to_numpy(zero_copy_only=False))


@dataclass(frozen=True)
class DecimalMarks:
    """The evidence in a whole file on how to read an ambiguous number such as 1,234."""

    #: The marks that some cell uses where they cannot be thousands separators.
    proven: frozenset[str]
    #: Whether the delimiter is a semicolon, which hints at a locale in which 1.234 is over a thousand.
    has_semicolons: bool

    @property
    def likeliest(self) -> str:
        return "," if self.proven == {","} else "."

    @property
    def is_settled(self) -> bool:
        """Whether the likeliest mark is taken as the decimal one even where it could be a thousands separator."""
        if self.proven:
            return len(self.proven) == 1
        return not self.has_semicolons


def proven_decimal_marks(columns: list[list[str]]) -> frozenset[str]:
    """Return the marks that some column of numbers uses where they cannot be thousands separators."""
    proven = set()
    for cells in columns:
        for mark in _DECIMAL_MARKS:
            if mark in proven or not any(_proves_decimal_mark(cell, mark) for cell in set(cells)):
                continue
            if sum(map(is_text, cells)) < len(cells) / 2:
                proven.add(mark)
    return frozenset(proven)


def _proves_decimal_mark(cell: str, mark: str) -> bool:
    if mark not in cell:
        return False
    number = _NUMBER.fullmatch(_normalized(cell))
    if number is None:
        return False
    return [one for one in _DECIMAL_MARKS if re.fullmatch(_DIGITS[one], number["digits"])] == [mark]


class _ParsedCells:
    """Cells split into sign, unit and digits. Each attribute and each result has one entry for each cell."""

    def __init__(self, cells: Any, missing: Collection[str]) -> None:
        """Parse an Arrow array of stripped strings. ``missing`` are further spellings of a missing value."""
        text = pc.replace_substring(pc.utf8_lower(cells), "\N{MINUS SIGN}", "-")
        self.is_missing = _is_in(text, MISSING_AMONG_NUMBERS | {value.strip().lower() for value in missing})
        for word, number in _BOOLEANS.items():
            text = pc.if_else(pc.equal(text, word), number, text)
        is_bare = _matches(text, _BARE_NUMBER.pattern) & ~self.is_missing
        #: Whether every cell is a bare number or missing.
        self.are_all_bare = bool((is_bare | self.is_missing).all())
        if self.are_all_bare:  # extracting groups is several times as slow as matching
            self.is_number = is_bare
            self._is_negative = to_numpy(pc.starts_with(text, "-"))
            self.units = pa.repeat("", len(text))
            digits = pc.utf8_ltrim(text, "+-")
        else:
            groups = pc.extract_regex(text, f"^{_NUMBER.pattern}$")
            signs = _join_groups(groups, "sign", "inner_sign", "closing")
            self.is_number = _is_in(signs, _NEGATIVE_SIGNS + _POSITIVE_SIGNS) & ~self.is_missing
            self._is_negative = _is_in(signs, _NEGATIVE_SIGNS)
            self.units = _join_groups(groups, "prefix", "suffix").fill_null("")
            digits = pc.struct_field(groups, "digits")
        self._digits = pc.if_else(self.is_number, digits, "0")

    def fits(self, mark: str) -> Array:
        """Return which cells can be read with this decimal mark. A cell that is no number fits both."""
        return _matches(self._digits, _DIGITS[mark])

    def contains(self, mark: str) -> Array:
        return to_numpy(pc.match_substring(self._digits, mark))

    def values(self, mark: str) -> Array:
        """Return the numbers as float64, with NaN for any other cell and for one that does not fit the mark."""
        fits = self.fits(mark)
        digits = pc.if_else(fits, self._digits, "0")
        other_mark = "," if mark == "." else "."
        for separator in _SEPARATORS + other_mark:
            digits = pc.replace_substring(digits, separator, "")
        magnitudes = to_numpy(pc.replace_substring(digits, ",", ".").cast(pa.float64()))
        signed = np.where(self._is_negative, -magnitudes, magnitudes)
        return np.where(self.is_number & fits, signed, np.nan)


@dataclass(frozen=True)
class CellProblem:
    """The rows whose cells the user must change in one way, and the message that follows such a cell."""

    rows: Array
    message: str


class StringColumn:
    """A column of strings, which may hold numbers or text.

    Each distinct cell is parsed once. So the masks in this class have one entry for each distinct cell, not each row.
    """

    def __init__(self, cells: Any, options: DataOptions) -> None:
        encoded = pc.utf8_trim_whitespace(cells.cast(pa.large_string())).combine_chunks().dictionary_encode()
        self._options = options
        self._cells = encoded.dictionary.cast(pa.string())
        self._cell_of_row = to_numpy(encoded.indices)
        self._row_counts = np.bincount(self._cell_of_row, minlength=len(self._cells))
        to_parse = _without_unit_word(self._cells) if options.rules.parses_formatted_numbers else self._cells
        self._parsed = _ParsedCells(to_parse, options.missing)
        self._is_text = ~self._parsed.is_number & ~self._parsed.is_missing

    def holds_numbers(self) -> bool:
        """Return whether the column holds numbers.

        A little text among numbers is a mistake, to be corrected. More of it, as in 1, 2, 3+, makes them all text.
        """
        if not self._options.rules.parses_formatted_numbers:
            return self._parsed.are_all_bare
        text_rows = self._count_rows(self._is_text)
        number_rows = self._count_rows(self._parsed.is_number)
        if text_rows > number_rows or self._holds_codes():
            return False
        if text_rows < max(3, 0.02 * (text_rows + number_rows)):
            return True
        is_quantity = self._parsed.is_number.sum() > max(_FEW_NUMBERS, min(MAX_CATEGORIES, number_rows // 2))
        return bool(is_quantity and self._is_text.sum() <= _FEW_PLACEHOLDERS)

    def proven_marks(self) -> set[str]:
        """Return the decimal mark that fits all cells, if only one does."""
        fitting = {mark for mark in _DECIMAL_MARKS if self._parsed.fits(mark).all()}
        return fitting if len(fitting) == 1 else set()

    def to_numbers(self, marks: DecimalMarks) -> tuple[Array, list[CellProblem]]:
        """Return each row's number as float64, with NaN for a missing value, and the cells that must change."""
        mark, problems = self._choose_decimal_mark(marks)
        values = self._parsed.values(mark)
        values[np.isin(values, missing_numbers(self._options.missing))] = np.nan
        problems += self._stray_text()
        problems += self._other_units(values)
        is_too_large = np.abs(values) > np.finfo(np.float32).max
        problems += self._problem(is_too_large, "is too large for float32. Rescale the column.")
        values[is_too_large] = 0
        return values[self._cell_of_row], problems

    def _holds_codes(self) -> bool:
        """Return whether the digits name things: grades such as 2-, zero-padded codes or very long ones."""
        cells = self._cells.filter(self._parsed.is_number)
        if not len(cells):
            return False
        if _matches(cells, "[0-9]-?").all() and not _matches(cells, "[0-9]").all():
            return True
        if not _matches(cells, "-?[0-9]+").all():
            return False
        values = to_numpy(cells.cast(pa.float64()))
        if np.abs(values).max() >= _MAX_EXACT_FLOAT64:
            return len(np.unique(values)) < len(values)  # as numbers, some would merge
        do_recur = len(cells) <= self._count_rows(self._parsed.is_number) / 2
        return do_recur and bool(_matches(cells, ZERO_PADDED_CODE).any())

    def _choose_decimal_mark(self, marks: DecimalMarks) -> tuple[str, list[CellProblem]]:
        """Return the decimal mark by the column's own cells, else by the rest of the file, else by its currency."""
        misfits = {mark: ~self._parsed.fits(mark) for mark in _DECIMAL_MARKS}
        better, worse = sorted(misfits, key=lambda mark: self._count_rows(misfits[mark]))
        if misfits[worse].any():
            example = self._first_cell(misfits[worse])
            message = f"uses a different decimal mark from {example[:40]!r}. Write the column with one kind."
            return better, self._problem(misfits[better], message)
        if len(marks.proven) == 1:
            return marks.likeliest, []
        if _is_in(self._parsed.units, ["$", "£"]).any() and "," not in marks.proven:
            return ".", []
        is_ambiguous = self._parsed.contains(",")
        if not marks.is_settled:
            is_ambiguous = is_ambiguous | self._parsed.contains(".")
        message = (
            "could have a decimal mark or a thousands separator. If it is a decimal mark, add a 0 to this value. "
            "If not, remove the separators."
        )
        return ".", self._problem(is_ambiguous, message)

    def _stray_text(self) -> list[CellProblem]:
        if not self._is_text.any():
            return []
        if self._first_cell(self._is_text).strip().casefold().rstrip(":") in SUMMARY_WORDS:
            return self._problem(self._is_text, SUMMARY_PROBLEM)
        message = (
            "is not a number. Correct it, name it with --missing if it means a missing value, "
            "or name the column with --categorical or --drop."
        )
        return self._problem(self._is_text, message)

    def _other_units(self, values: Array) -> list[CellProblem]:
        """Return the cells in another unit than most rows have."""
        needs_unit = ~np.isnan(values) & (values != 0)  # zero is the same in any unit
        if not needs_unit.any():
            return []
        unit_ids = to_numpy(self._parsed.units.dictionary_encode().indices)
        commonest = np.bincount(unit_ids[needs_unit], weights=self._row_counts[needs_unit]).argmax()
        example = self._first_cell(needs_unit & (unit_ids == commonest))
        message = (
            f"has a different unit from {example[:40]!r}. Write the column in one unit, or name it with --categorical."
        )
        return self._problem(needs_unit & (unit_ids != commonest), message)

    def _problem(self, mask: Array, message: str) -> list[CellProblem]:
        """Return one problem for all rows with these cells, or none if the mask selects none."""
        if not mask.any():
            return []
        return [CellProblem(np.flatnonzero(mask[self._cell_of_row]), message)]

    def _count_rows(self, mask: Array) -> int:
        return int(self._row_counts[mask].sum())

    def _first_cell(self, mask: Array) -> str:
        return str(self._cells[int(mask.argmax())].as_py())


def _without_unit_word(cells: Any) -> Any:
    """Remove a unit such as " kg" from many distinct cells, if all but a few placeholders end in it."""
    if len(cells) <= _FEW_NUMBERS:
        return cells
    unit = _first_unit_word(cells[:_FEW_NUMBERS].to_pylist())
    if unit is None:
        return cells
    has_unit = pc.ends_with(cells, unit)
    others = _ParsedCells(cells.filter(pc.invert(has_unit)), missing=())
    if others.is_number.any() or (~others.is_missing).sum() > _FEW_PLACEHOLDERS:
        return cells
    return pc.if_else(has_unit, pc.utf8_slice_codeunits(cells, 0, -len(unit)), cells)


def _first_unit_word(cells: list[str]) -> str | None:
    for cell in cells:
        if match := _UNIT_WORD.search(cell):
            return match[1]
    return None


def _matches(text: Any, pattern: str) -> Array:
    return to_numpy(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def _is_in(text: Any, values: Collection[str]) -> Array:
    return to_numpy(pc.is_in(text, pa.array(values, pa.string())))


def _join_groups(groups: Any, *names: str) -> Any:
    return pc.binary_join_element_wise(*(pc.struct_field(groups, name).cast(pa.string()) for name in names), "")
