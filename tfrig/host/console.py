"""Printing for the user. A program that uses the API may have any stream here, so neither function raises."""

import sys
from contextlib import suppress
from typing import TextIO


def say(message: str) -> None:
    """To standard error, so that ``--json`` owns standard output."""
    show(message, sys.stderr)


def show(text: str, stream: TextIO | None = None) -> None:
    """To standard output, with a question mark for each character that it cannot take."""
    stream = stream or sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with suppress(OSError, ValueError):  # ValueError: the stream is closed
        print(text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)
