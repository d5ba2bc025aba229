"""From a CSV file's bytes to numbered rows of cells: encoding, line ends, quoting and the delimiter."""

import codecs
import csv
import io
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from tfrig.common.errors import InputError
from tfrig.data.files import BLOCK_BYTES, check_size, unpacked

MAX_LINE_CHARACTERS = 4 << 20
FORMS = "Give a folder of IDX files, a .npz file or a CSV file (plain or gzipped)."
_DELIMITERS = "\t;,| "
_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]+|\.)?|[.,][0-9]+)(e[-+]?[0-9]+)?")
_SPELLINGS = {"true": "1", "false": "0"}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")


class Row(NamedTuple):
    line: int
    cells: list[str]


def as_number(cell: str) -> str | None:
    """The cell in a plain spelling, with its own decimal mark, or None if it is not a number."""
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    return text if _NUMBER.fullmatch(text) else _SPELLINGS.get(text)


def read_rows(path: Path) -> tuple[str, Iterator[Row]]:
    """The delimiter, and every row that is not blank, less the empty cells at its end."""
    encoding = _survey(path)
    with closing(_lines(path, encoding)) as lines:
        sample, size = [], 0
        for line in lines:
            if line.strip(_DELIMITERS + '"\r\n'):
                sample.append(line)
                size += len(line)
            if len(sample) == 50 or (size > 50_000 and len(sample) >= 8):
                break
    delimiter = max(_DELIMITERS, key=lambda candidate: _share_of_numbers(path, sample, candidate))
    return delimiter, _rows(path, _lines(path, encoding), delimiter, strict=True)


def _survey(path: Path) -> str:
    """Finds the encoding, and refuses an oversized file before any of it is kept in memory."""
    check_size(path.stat().st_size, f"{path} holds")
    utf8, is_utf8, size = codecs.getincrementaldecoder("utf-8")(), True, 0
    with unpacked(path) as stream:
        head = block = stream.read(BLOCK_BYTES)
        encoding = _wide_encoding(head)
        if control := _CONTROL.search(head[:4096].decode(encoding or "latin-1", "replace")):
            raise InputError(f"{path} is not text: character {control.end()} is {control[0]!r}. {FORMS}")
        while block:
            size += len(block)
            check_size(size, f"{path} unpacks to at least")
            try:
                utf8.decode(block if is_utf8 else b"")
            except UnicodeDecodeError:
                is_utf8 = False
                utf8.reset()
            block = stream.read(BLOCK_BYTES)
    # Only names and text labels can be other than ASCII, and Latin-1 keeps distinct ones distinct.
    return encoding or ("utf-8" if is_utf8 else "latin-1")


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[:200:2].count(0), head[1:200:2].count(0)
    if abs(even - odd) > min(len(head), 200) // 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _lines(path: Path, encoding: str) -> Generator[str, None, None]:
    with unpacked(path) as stream, io.TextIOWrapper(stream, encoding) as text:
        try:
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters, the limit. "
                        "Put each example on a line of its own, or save a .npz file."
                    )
                # Joined files have byte-order marks after the first line; DOS ends a file with Ctrl-Z.
                yield line.lstrip("\ufeff\x1a").removeprefix("\xef\xbb\xbf")
        except UnicodeError as error:
            raise InputError(f"{path} is truncated or damaged ({error}). Save it again as UTF-8.") from None


def _rows(path: Path, lines: Iterable[str], delimiter: str, *, strict: bool) -> Iterator[Row]:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check the quotes and delimiters there.") from None


def _share_of_numbers(path: Path, lines: list[str], delimiter: str) -> float:
    """The right delimiter is the one that cuts the lines into numbers."""
    try:
        rows = [row.cells[:200] for row in _rows(path, lines, delimiter, strict=False)]
    except InputError:
        return 0
    return sum(sum(map(bool, map(as_number, cells))) / len(cells) for cells in rows if len(cells) > 1)
