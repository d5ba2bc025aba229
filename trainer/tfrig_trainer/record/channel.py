"""The trainer's line to the host: messages go out on standard output, and closed input means stop."""

import os
import queue
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

from tfrig.common.job import Live, Message
from tfrig.common.streams import forgive_output_errors

#: With this many messages unsent, the host is not keeping up, and scripts are made to wait.
BEHIND_MESSAGES = 4
#: How long the last messages wait for a host that has stopped reading, as behind a pager, unless it asks to stop.
UNREAD_SECONDS = 3600


class Interrupted(Exception):
    """The run was asked to stop."""


class Channel:
    def __init__(self, log: Path) -> None:
        """Take over standard output. From here on, whatever else is printed goes to ``log``."""
        self._out = os.fdopen(os.dup(1), "wb")
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        forgive_output_errors()
        self._queue: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.stopping = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._stop())
        threading.Thread(target=self._watch_input, daemon=True).start()
        # On a thread of its own, so that a host that has stopped reading cannot hold up heartbeats.
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    @property
    def is_behind(self) -> bool:
        return self._queue.qsize() >= BEHIND_MESSAGES

    def check_stop(self) -> None:
        if self.stopping:
            raise Interrupted

    def say(self, text: str) -> None:
        self._queue.put(Message(kind="say", text=text.encode(errors="backslashreplace").decode()))

    def output(self, node: str, lines: list[str]) -> None:
        self._queue.put(Message(kind="output", node=node, text="\n".join(lines)))

    def live(self, live: Live) -> None:
        if self._queue.qsize() < 100:
            self._queue.put(Message(kind="live", live=live))

    def end(self, live: Live, exit_status: int) -> None:
        self._queue.put(Message(kind="end", live=live, exit_status=exit_status))
        deadline = time.monotonic() + UNREAD_SECONDS
        while self._writer.is_alive() and not self.stopping and time.monotonic() < deadline:
            self._writer.join(timeout=1)
        self._writer.join(timeout=30)

    def _stop(self) -> None:
        self.stopping = True

    def _watch_input(self) -> None:
        while os.read(0, 4096):
            pass
        self._stop()  # the host asked for it, or has died

    def _write(self) -> None:
        while True:
            message = self._queue.get()
            with suppress(OSError):
                self._out.write(message.model_dump_json().encode() + b"\n")
                self._out.flush()
            if message.kind == "end":
                return
