"""Turns rows of cells into numbers, and names the line and value of any that it cannot."""

import re
from pathlib import Path
from typing import NoReturn

import numpy as np

from tfrig.common.errors import InputError
from tfrig.data.csv_layout import MISSING, Layout
from tfrig.data.csv_text import Row, as_number
from tfrig.data.dataset import Array

_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_PLAIN = "Write numbers without thousands separators, and with one kind of decimal mark."


class NumberReader:
    """Reads blocks of rows, and gathers the evidence on which mark is the file's decimal mark."""

    def __init__(self, path: Path, layout: Layout, columns: list[int], delimiter: str) -> None:
        self._path, self._layout, self._columns = path, layout, columns
        self._first_use: dict[str, tuple[int, int, str]] = {}
        # 1,234 may be a thousand anywhere. So may 1.234 where a semicolon hints at a European locale.
        self._doubtful = {",", "."} if delimiter == ";" else {","}

    def read(self, rows: list[Row]) -> Array:
        lines = [";".join(row.cells) for row in rows]
        if (block := self._parse(lines)) is None:
            lines = [";".join(self._respell(row)) for row in rows]
            block = self._parse(lines)
            assert block is not None
        for row, line in zip(rows, lines, strict=True):
            for mark in ".,":
                if mark in line and (mark not in self._first_use or mark in self._doubtful):
                    self._note(mark, row)
        return block

    def finish(self) -> None:
        if len(self._first_use) == 2:
            (line, _, cell), later = sorted(self._first_use.values())
            self.refuse(*later, f"has another decimal mark than {cell!r} on line {line}. {_PLAIN}")
        for mark in self._doubtful & self._first_use.keys():
            self.refuse(
                *self._first_use[mark],
                f"could have a decimal mark or a thousands separator. {_PLAIN} "
                "If it is a decimal mark, add a 0 to the end of this value.",
            )

    def refuse(self, line: int, column: int, cell: str, problem: str) -> NoReturn:
        raise InputError(f"{self._path}, line {line}, {self._layout.describe(column)}: {cell.strip()[:40]!r} {problem}")

    def _parse(self, lines: list[str]) -> Array | None:
        if not all(lines):
            return None
        try:
            dotted = [line.replace(",", ".") for line in lines]
            block = np.loadtxt(dotted, np.float32, comments=None, delimiter=";", ndmin=2)
        except ValueError:
            return None
        whole = block.shape == (len(lines), len(self._columns))
        return block if whole and np.isfinite(block).all() else None

    def _respell(self, row: Row) -> list[str]:
        numbers = []
        for column, cell in zip(self._columns, row.cells, strict=True):
            number = as_number(cell)
            if cell.strip().casefold() in MISSING:
                self.refuse(row.line, column, cell, "is a missing value. Fill it in or remove the row.")
            if number is None:
                fix = "Write a plain number, without units or thousands separators, or remove the row."
                self.refuse(row.line, column, cell, f"is not a number. {fix}")
            if abs(float(number.replace(",", "."))) > float(np.finfo(np.float32).max):
                self.refuse(row.line, column, cell, "is too large for float32. Rescale the column.")
            numbers.append(number)
        return numbers

    def _note(self, mark: str, row: Row) -> None:
        for column, cell in zip(self._columns, row.cells, strict=True):
            if mark in cell:
                self._first_use.setdefault(mark, (row.line, column, cell))
                if not _GROUPED.fullmatch(as_number(cell) or ""):
                    self._doubtful.discard(mark)
