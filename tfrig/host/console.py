"""Printing for the user. A program that uses the API may have any stream here, so nothing here raises."""

import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

PROGRESS_SECONDS = 15.0
SLOW_SECONDS = 2.0


def say(message: str) -> None:
    """Print a line to standard error, so that ``--json`` owns standard output."""
    show(message, sys.stderr)


def show(text: str, stream: TextIO | None = None) -> None:
    """Print to standard output, with a question mark for each character that it cannot take."""
    stream = stream or sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with suppress(OSError, ValueError):  # ValueError: the stream is closed
        print(text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)


def ask(prompt: str, give_up: threading.Event) -> str:
    """Return a line that the user types at this prompt, or "" if there is no terminal or `give_up` is set first."""
    with suppress(OSError, ValueError, AttributeError):  # the stream is closed or missing
        if sys.stdin.isatty():
            print(prompt, end="", file=sys.stderr, flush=True)
            # A thread that is blocked in sys.stdin would abort the interpreter's exit.
            while not give_up.is_set():
                if select.select([sys.stdin], [], [], 0.1)[0]:
                    return os.read(sys.stdin.fileno(), 1 << 16).decode(errors="replace")
    return ""


@contextmanager
def progress(step: str, detail: Callable[[], str] = str) -> Iterator[None]:
    """Announce a long step, and report its progress at intervals. It prints whole lines, which suit a CI log too."""
    done = threading.Event()
    started = time.monotonic()

    def report() -> None:
        while not done.wait(PROGRESS_SECONDS):
            say(f"  {time.monotonic() - started:.0f} s: {detail() or 'still working'}")

    say(step)
    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def say_if_slow(text: str) -> Iterator[None]:
    """Say what is being waited for, if the block is still running after SLOW_SECONDS."""
    timer = threading.Timer(SLOW_SECONDS, say, [text])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
