"""A process's output: cut into lines as a terminal would show them, and held until the trainer takes them."""

import codecs
import re
import threading
import time

from tfrig.common.protocol import OUTPUT_BATCH_CHARACTERS, OUTPUT_BATCH_LINES

#: A longer line is broken in two.
LINE_LIMIT_CHARACTERS = 1 << 20
#: print() writes a line's end apart from its text, so a line counts as left open only after this long.
LEFT_OPEN_SECONDS = 1.0
#: Of one run's output, this much also goes to the node's own log, which nothing else limits.
ECHO_LIMIT_CHARACTERS = 1 << 20


def last_drawn(line: str) -> str:
    """What is left of a line that was redrawn with carriage returns or backspaces, as a progress bar is."""
    shown = ""
    for text, backspaces in re.findall("([^\b]*)(\b*)", line.rstrip("\r\b").rpartition("\r")[2]):
        shown = (shown + text)[: max(0, len(shown + text) - len(backspaces))]
    return shown


class LineSplitter:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rest = ""
        self._opened_at = 0.0

    def feed(self, data: bytes) -> list[str]:
        """The lines that ``data`` completes. No data stands for the end of the output."""
        text = self._rest + self._decoder.decode(data, final=not data)
        *lines, rest = text.split("\n")
        if lines or not self._rest:
            self._opened_at = time.monotonic()
        rest = rest[rest.rstrip("\r\b").rfind("\r") + 1 :]
        if rest and (not data or len(rest) > LINE_LIMIT_CHARACTERS):
            lines, rest = [*lines, rest], ""
        self._rest = rest
        return [last_drawn(line) for line in lines] if "\r" in text or "\b" in text else lines

    def open_line(self) -> str:
        return last_drawn(self._rest) if time.monotonic() - self._opened_at > LEFT_OPEN_SECONDS else ""


class HeldLines:
    """Nothing is dropped. While this is full, the process waits, as it would behind any slow reader."""

    def __init__(self, echo: bool) -> None:
        self._echo = echo
        self._lock = threading.Lock()
        self._lines: list[str] | None = None  # None between runs
        self._characters = self._echoed = 0

    def reset(self, *, hold: bool) -> None:
        with self._lock:
            self._lines, self._characters, self._echoed = [] if hold else None, 0, 0

    def is_full(self) -> bool:
        return self._characters >= OUTPUT_BATCH_CHARACTERS or len(self._lines or ()) >= OUTPUT_BATCH_LINES

    def add(self, lines: list[str]) -> None:
        text, echoed = "".join(line + "\n" for line in lines), self._echoed
        with self._lock:
            if self._lines is not None:
                self._lines += lines
                self._characters += len(text)
                self._echoed += len(text)
        if self._echo and echoed < ECHO_LIMIT_CHARACTERS:
            if self._echoed >= ECHO_LIMIT_CHARACTERS:
                text += "tfrig: the rest of this run's output is in the run's folder only.\n"
            print(text, end="", flush=True)

    def take(self) -> list[str]:
        with self._lock:
            lines, self._lines, self._characters = self._lines, None if self._lines is None else [], 0
        return lines or []
