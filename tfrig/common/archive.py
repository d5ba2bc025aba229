"""Files on their way between machines: tar archives that can also say that a file grew or is gone."""

import io
import os
import shutil
import stat
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from tfrig.common.errors import TfrigError

BLOCK_BYTES = 1 << 20
_GONE, _UNREAD, _OFFSET, _MTIME = "TFRIG.gone", "TFRIG.unread", "TFRIG.offset", "TFRIG.mtime_ns"


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def add(self, name: str, path: Path, offset: int = 0) -> os.stat_result:
        """A folder without its contents, a link as a link, or a file from ``offset`` on. OSError adds nothing."""
        status, start = path.lstat(), self._file.tell()
        if stat.S_ISLNK(status.st_mode):
            self.add_link(name, str(path.readlink()))
        elif stat.S_ISDIR(status.st_mode):
            self.add_folder(name)
        else:
            try:
                with path.open("rb") as source:
                    self._add_file(name, source, status := os.fstat(source.fileno()), offset)
            except OSError:
                self._file.seek(start)
                self._file.truncate()
                raise
        return status

    def add_folder(self, name: str) -> None:
        self._add_header(name, type=tarfile.DIRTYPE)

    def add_link(self, name: str, target: str) -> None:
        self._add_header(name, type=tarfile.SYMTYPE, linkname=target)

    def add_gone(self, name: str) -> None:
        self._add_header(name, pax_headers={_GONE: "yes"})

    def add_unread(self, name: str, reason: str) -> None:
        self._add_header(name, pax_headers={_UNREAD: reason})

    def close(self) -> None:
        self._file.write(bytes(2 * tarfile.BLOCKSIZE))

    def _add_file(self, name: str, source: IO[bytes], status: os.stat_result, offset: int) -> None:
        offset = offset if offset <= status.st_size else 0
        left, headers = status.st_size - offset, {_OFFSET: str(offset), _MTIME: str(status.st_mtime_ns)}
        self._add_header(name, size=left, mode=status.st_mode & 0o777, pax_headers=headers)
        padding = -left % tarfile.BLOCKSIZE
        source.seek(offset)
        while left:
            if not (block := source.read(min(left, BLOCK_BYTES))):
                raise OSError(0, "It became shorter while it was read")
            left -= self._file.write(block)
        self._file.write(bytes(padding))

    def _add_header(self, name: str, **fields: Any) -> None:
        entry = tarfile.TarInfo(name.lstrip("/"))
        for field, value in fields.items():
            setattr(entry, field, value)
        self._file.write(entry.tobuf(tarfile.PAX_FORMAT))


class Body(io.RawIOBase):
    """The next so many bytes of a connection that stays open."""

    def __init__(self, stream: io.BufferedIOBase, length: int) -> None:
        self._stream, self.left = stream, length

    def read(self, size: int = -1) -> bytes:
        if not (size := self.left if size < 0 else min(size, self.left)):
            return b""
        if not (block := self._stream.read(size)):
            raise ConnectionError("The connection ended in the middle of a transfer")
        self.left -= len(block)
        return block

    def skip_the_rest(self) -> None:
        while self.read(BLOCK_BYTES):
            pass


class Unpacked(NamedTuple):
    unknown: list[str]  # the names that are gone but were not here
    unread: dict[str, str]  # those that the sender could not read, and why


def unpack(body: Body, root: Path, within: Sequence[Path] = (), replace: bool = True) -> Unpacked:
    """Write it all below ``root``, each file whole or not at all.

    Nothing is written outside the folders ``within``, by default ``root``, whatever the names and links say.
    """
    allowed, unpacked = [folder.resolve() for folder in within or [root]], Unpacked([], {})
    try:
        with tarfile.open(fileobj=body, mode="r|", bufsize=1 << 16) as archive:
            for entry in archive:
                path = root / entry.name
                place = path.resolve() if entry.isdir() else path.parent.resolve()
                if ".." in path.parts or not any(map(place.is_relative_to, allowed)):
                    raise TfrigError(f"a transfer named {entry.name!r}, which lies outside its folder")
                if _GONE in entry.pax_headers:
                    unpacked.unknown.extend([] if _remove(path, root) else [entry.name])
                elif _UNREAD in entry.pax_headers:
                    unpacked.unread[entry.name] = entry.pax_headers[_UNREAD]
                elif entry.isdir():
                    path.mkdir(parents=True, exist_ok=True)
                elif replace or not os.path.lexists(path):
                    _write(path, entry, None if entry.issym() else archive.extractfile(entry))
    except tarfile.TarError as error:
        raise ConnectionError(f"A transfer was damaged ({error})") from None
    body.skip_the_rest()
    return unpacked


def _remove(path: Path, root: Path) -> bool:
    """With the folders that it leaves empty."""
    if not (path.is_symlink() or path.is_file()):
        return False
    path.unlink()
    with suppress(OSError):
        while (path := path.parent) != root:
            path.rmdir()
    return True


def _write(path: Path, entry: tarfile.TarInfo, source: IO[bytes] | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if source and (offset := int(entry.pax_headers.get(_OFFSET, 0))):
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
            file.seek(offset)
            shutil.copyfileobj(source, file, BLOCK_BYTES)
        return
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        if source:
            flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, entry.mode & 0o777 | 0o600
            with os.fdopen(os.open(partial, flags, mode), "wb") as file:
                shutil.copyfileobj(source, file, BLOCK_BYTES)
            if nanoseconds := int(entry.pax_headers.get(_MTIME, 0)):
                os.utime(partial, ns=(nanoseconds, nanoseconds))
        else:
            partial.symlink_to(entry.linkname)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
