"""A node's log in the run's folder."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

LIMIT_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 20


class NodeLog:
    """The trainer's own output goes straight to its file, so that a crash loses none. The limit counts that too."""

    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        self._path, self._say = path, say
        self._end: int | None = None  # set once the file has reached its limit
        self._cause = ""
        self._lines_lost = 0

    def append(self, lines: list[str]) -> None:
        try:
            with self._path.open("ab+") as file:
                if self._end is None:
                    file.write("".join(line + "\n" for line in lines).encode())
                else:
                    self._lines_lost += len(lines)
                if file.tell() > (self._end or LIMIT_BYTES):
                    self._cut(file)
        except OSError as error:
            if lines:
                self._lose(len(lines), f"could not be written ({error.strerror})")

    def close(self) -> str | None:
        """A sentence on what the log lacks, if anything."""
        self.append([])
        if not self._lines_lost:
            return None
        loss = f"{self._cause}, and lacks {self._lines_lost:,} lines."
        with suppress(OSError), self._path.open("a") as file:
            file.write(f"tfrig: this log {loss}\n")
        return f"logs/{self._path.name} {loss}"

    def _cut(self, file: BinaryIO) -> None:
        if self._end is None:  # after the last whole line
            start = file.seek(max(0, LIMIT_BYTES - _BLOCK_BYTES))
            self._end = start + (file.read(LIMIT_BYTES - start).rfind(b"\n") + 1 or LIMIT_BYTES - start)
        file.seek(self._end)
        lines = sum(block.count(b"\n") for block in iter(lambda: file.read(_BLOCK_BYTES), b""))
        file.truncate(self._end)
        self._lose(lines, f"reached its limit of {LIMIT_BYTES >> 20} MiB")

    def _lose(self, lines: int, cause: str) -> None:
        if cause != self._cause:
            self._say(f"logs/{self._path.name} {cause}. The run goes on.")
        self._cause, self._lines_lost = cause, self._lines_lost + lines
