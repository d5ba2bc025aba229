"""Following the changes to some folders, so that a copy on another machine keeps up with them."""

import os
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from tfrig.common.archive import Writer

#: A file is sent once it has stopped changing. One that never does, such as a log, is sent this often.
RESTLESS_SECONDS = 20.0


class Stamp(NamedTuple):
    size: int
    mtime_ns: int


class Mirror:
    """What is there when it is made counts as being in the copy. Names are relative to ``root``."""

    def __init__(self, root: Path, paths: Sequence[Path], skipped: Sequence[Path] = (), logs: Path | None = None):
        """The files in ``logs`` only grow, so only their new lines are sent."""
        self._root, self._paths, self._logs = root, paths, logs
        self._skipped = set(map(str, skipped))
        self._unread: dict[str, str] = {}  # since the last scan began, and why
        self._seen = self._scan()
        self._never_read = set(self._unread)
        self._sent, self._confirmed = dict(self._seen), dict(self._seen)
        self._waiting_since: dict[str, float] = {}

    def write_changes(self, file: IO[bytes], last_arrived: bool, is_final: bool) -> None:
        """All that the copy lacks. Files are removed there only once those that may replace them are there too."""
        self._confirmed = self._sent if last_arrived else self._confirmed | self._in_doubt()
        sent, before, now = dict(self._confirmed), self._seen, time.monotonic()
        self._seen, writer, waiting = self._scan(), Writer(file), {}
        for name, stamp in sorted(self._seen.items()):
            path = self._root / name
            is_log = path.parent == self._logs
            if sent.get(name) == stamp and not (is_log and is_final):  # a log is cut back when it reaches its limit
                continue
            since = self._waiting_since.get(name, now)
            if not (is_final or is_log or before.get(name) == stamp or now - since > RESTLESS_SECONDS):
                waiting[name] = since
                continue
            try:
                status = writer.add(name, path, sent[name].size if is_log and name in sent and not is_final else 0)
                sent[name] = Stamp(status.st_size, status.st_mtime_ns)
            except OSError as error:
                if error.filename != str(path) and error.errno:  # it is the archive that could not be written
                    raise
                self._note_unread(str(path), error)
                waiting[name] = since
        if is_final:
            for name in sorted(self._unread.keys() - self._never_read):
                writer.add_unread(name, self._unread[name])
        if is_final or waiting.keys() <= sent.keys():
            for name in sorted(sent.keys() - self._seen.keys()):
                if not any(map(Path(name).is_relative_to, self._unread)):
                    writer.add_gone(name)
                    del sent[name]
        writer.close()
        self._sent, self._waiting_since = sent, waiting

    def _in_doubt(self) -> dict[str, Stamp]:
        """Any part of an answer that was cut short may have arrived. These stamps match no file."""
        changed = {name for name, _ in self._sent.items() ^ self._confirmed.items()}
        return {name: Stamp(self._confirmed.get(name, Stamp(0, 0)).size, -1) for name in changed}

    def _scan(self) -> dict[str, Stamp]:
        self._unread = {}
        return {self._name(path): stamp for top in self._paths for path, stamp in self._walk(str(top))}

    def _name(self, path: str) -> str:
        return path[len(str(self._root).rstrip("/")) + 1 :]

    def _note_unread(self, path: str, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):  # those were removed just now
            self._unread[self._name(path)] = error.strerror or str(error)

    def _walk(self, path: str) -> Iterator[tuple[str, Stamp]]:
        name = path.rpartition("/")[2]
        if path in self._skipped or name == "__pycache__" or (name.startswith(".") and name.endswith(".partial")):
            return
        try:
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                for entry in os.listdir(path):  # noqa: PTH208
                    yield from self._walk(f"{path}/{entry}")
            elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                yield path, Stamp(status.st_size, status.st_mtime_ns)
        except OSError as error:
            self._note_unread(path, error)
