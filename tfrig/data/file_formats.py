"""Recognizes a data file by its content, unpacks it, and enforces the size limit that all formats share."""

import gzip
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from tfrig.common.errors import InputError
from tfrig.common.text import itemized

#: Every worker holds the whole training set, and TensorFlow cannot send a larger tensor.
MAX_BYTES = 2 << 30
BLOCK_BYTES = 1 << 20
GZIP_MAGIC = b"\x1f\x8b"
SUPPORTED_FORMATS = "Give a CSV, Parquet or .npz file, or a folder of IDX files, Parquet parts or images by class."

_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
#: Parquet's magic number and the first byte of a page header, since a CSV file's first column may be called PAR1.
_PARQUET_MAGIC = b"PAR1\x15"
#: The suffixes of files that may lie beside the parts of a Parquet table.
_METADATA_SUFFIXES = (".md", ".txt", ".json", ".crc")
_TABLE_SUFFIXES = (".csv", ".tsv", ".data")

_SAVE_SHEET = "Save the sheet as CSV, with File > Save As or pandas.read_excel(path).to_csv('table.csv', index=False)."
_SAVE_ARRAYS = "Load it, and save its arrays with numpy.savez('data.npz', x=..., y=...)."
_UNPACK = "Unpack it, and name the file or folder to train on."


def _pandas_advice(reader: str) -> str:
    return f"Convert it with pandas.{reader}.to_csv('table.csv', index=False)."


#: Formats that are not read: how such a file starts, what it is, and how to convert it. The first match counts.
_UNSUPPORTED_STARTS = (
    (rb"\xd0\xcf\x11\xe0", "an Excel 97 workbook or another old Office file", _SAVE_SHEET),
    (rb"\x93NUMPY", "a single NumPy array (.npy)", _SAVE_ARRAYS),
    (rb"\x89HDF", "an HDF5 file", _SAVE_ARRAYS),
    (rb"MATLAB \d", "a MATLAB file", _SAVE_ARRAYS),
    (rb"\x80[\x02-\x05]", "a Python pickle, which is never loaded", _SAVE_ARRAYS),
    (rb"SQLite format", "an SQLite database", "Export a table: sqlite3 -header -csv FILE 'select * from TABLE'."),
    (rb"ARROW1", "an Arrow or Feather file", _pandas_advice("read_feather(path)")),
    (rb"PAR1\x15", "a compressed Parquet file", _UNPACK),
    (rb"PK\x03\x04", "an archive within an archive", _UNPACK),
    (rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd", "compressed with bzip2, xz or zstd", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar", "a 7z, RAR or tar archive", _UNPACK),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "one image", "Name a folder that has a folder of images for each class."),
    (rb"%PDF-", "a PDF document", "Export the table as CSV from the program that made it."),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the data with `git lfs pull`."),
    (rb"(?i:<!doctype html|<html)", "a web page", "Download the raw file, and not the page that shows it."),
    (rb"<\?xml", "an XML file", _pandas_advice("read_xml(path)")),
    (rb"\{[^\n]*\}\s*\n\{", "a JSON Lines file", _pandas_advice("read_json(path, lines=True)")),
    (rb"\{\s*\"|\[\s*[\[{]", "a JSON file", _pandas_advice("read_json(path)")),
    (rb"(%[^\n]*\n\s*)*(?i:@relation)", "an ARFF file", "Convert it with scipy.io.arff.loadarff, and save a CSV file."),
    (rb"[-+.\d]+( \d+:[-+.\de]+){3}", "a LIBSVM file", f"sklearn.datasets.load_svmlight_file reads it. {_SAVE_ARRAYS}"),
)
#: Formats that are not read and are zip archives: a member of such a file, what it is, and how to convert it.
_UNSUPPORTED_MEMBERS = (
    ("xl/workbook", "an Excel workbook", _SAVE_SHEET),
    ("content.xml", "an OpenDocument file", _SAVE_SHEET),
    ("word/document.xml", "a Word document", "Copy the table to a spreadsheet, and save that as CSV."),
    ("data.pkl", "a PyTorch file, which is never loaded", _SAVE_ARRAYS),
)


def refuse_unsupported_file(path: Path, head: bytes) -> None:
    """Raise InputError, with the way to convert the file, if its first bytes are those of a format that is not read."""
    start = head.removeprefix(b"\xef\xbb\xbf")  # UTF-8's byte-order mark
    for pattern, kind, advice in _UNSUPPORTED_STARTS:
        if re.match(rb"\s*(?:" + pattern + b")", start, re.DOTALL):
            raise InputError(f"{path} is {kind}. {advice}")
    if "tfrecord" in path.name.lower() and b"\0" in head:
        raise InputError(f"{path} is a TFRecord file. Read it in a model file's build_dataset().")


def refuse_unsupported_archive(path: Path, members: list[str]) -> None:
    """Raise InputError, with the way to convert the file, if a zip archive is of a format that is not read."""
    for telltale, kind, advice in _UNSUPPORTED_MEMBERS:
        if any(name.startswith(telltale) or name.endswith(f"/{telltale}") for name in members):
            raise InputError(f"{path} is {kind}. {advice}")


def check_size(size_bytes: int, subject: str) -> None:
    """Raise InputError if a size is over the limit. ``subject`` begins the message, as in "data.csv holds"."""
    if size_bytes > MAX_BYTES:
        raise InputError(
            f"{subject} {size_bytes:,} bytes, and the limit is {MAX_BYTES:,} ({MAX_BYTES / 2**30:g} GiB). "
            "Train on a part of the data."
        )


def damaged_file_error(path: Path, cause: Exception) -> InputError:
    return InputError(f"{path} is truncated or damaged ({cause}). Fetch or save it again.")


def is_hidden(name: str) -> bool:
    """Return whether a file is hidden, or is one that an operating system leaves among a user's files."""
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


@contextmanager
def open_unpacked(path: Path) -> Iterator[IO[bytes]]:
    """Open a plain file, a gzipped one, or the one table in a zip archive. The file's name does not matter."""
    with path.open("rb") as stored:
        head = stored.peek(4)
        try:
            if head.startswith(GZIP_MAGIC):
                with gzip.GzipFile(fileobj=stored) as stream:
                    yield cast(IO[bytes], stream)
            elif head.startswith(_ZIP_MAGIC):
                with zipfile.ZipFile(stored) as archive, _open_only_table(path, archive) as member:
                    yield member
            else:
                yield stored
        except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
            raise damaged_file_error(path, error) from None


def _open_only_table(path: Path, archive: zipfile.ZipFile) -> IO[bytes]:
    files = [member for member in archive.infolist() if not member.is_dir()]
    visible = [member for member in files if not any(map(is_hidden, Path(member.filename).parts))]
    tables = [member for member in visible if member.filename.lower().endswith(_TABLE_SUFFIXES)] or visible
    if len(tables) != 1:
        held = itemized([repr(member.filename) for member in tables], 4) or "nothing"
        raise InputError(f"{path} holds {held}, and not one table. {_UNPACK}")
    check_size(tables[0].file_size, f"{path} unpacks to")
    try:
        return archive.open(tables[0])
    except RuntimeError:  # encrypted, or packed by a method that Python lacks
        raise InputError(f"{path} is encrypted, or uses an unsupported compression. Unpack it first.") from None


def zip_members(path: Path) -> list[str]:
    """Return the names in a zip archive, or an empty list for any other file."""
    with path.open("rb") as stored:
        if not stored.peek(4).startswith(_ZIP_MAGIC):
            return []
        try:
            with zipfile.ZipFile(stored) as archive:
                return archive.namelist()
        except (zipfile.BadZipFile, ValueError) as error:
            raise damaged_file_error(path, error) from None


def parquet_parts(path: Path) -> list[Path]:
    """Return a Parquet file itself, or the Parquet files in a folder that holds no other data. Else return nothing."""
    if not path.is_dir():
        return [path] if _is_parquet(path) else []
    parts = []
    for folder, subfolders, names in os.walk(path):
        # A partition's folder, such as _year=2024, holds data whatever it starts with.
        subfolders[:] = [name for name in subfolders if "=" in name or not _is_internal(name)]
        for name in names:
            if _is_internal(name) or name.lower().endswith(_METADATA_SUFFIXES):
                continue
            part = Path(folder, name)
            if not _is_parquet(part):
                return []
            parts.append(part)
    return sorted(parts)


def _is_internal(name: str) -> bool:
    """Return whether a name is hidden, or starts with an underscore as Spark's and Hive's own files do."""
    return is_hidden(name) or name.startswith("_")


def _is_parquet(path: Path) -> bool:
    """Return whether a file starts as Parquet does, or has that suffix and is cut short."""
    if not path.is_file():
        return False
    with path.open("rb") as stored:
        start = stored.read(len(_PARQUET_MAGIC))
    return start == _PARQUET_MAGIC or (path.suffix == ".parquet" and b"PAR1".startswith(start[:4]))
