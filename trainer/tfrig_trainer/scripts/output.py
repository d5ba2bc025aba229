"""Passing one copy of a script's output on to the host."""

import re
import time
from collections import deque

from tfrig_trainer.record.channel import Channel

#: A line that is still open, such as a progress bar, is shown at most this often, and less so the longer it stays open.
REDRAW_SECONDS = 2.0
#: What every import of TensorFlow prints twice, at any log level. It is kept in the node's log.
_BANNER = re.compile(r"^WARNING: All log messages before absl|port\.cc:\d+\] oneDNN custom operations are on")


class ScriptOutput:
    def __init__(self, node: str, channel: Channel) -> None:
        self._node, self._channel = node, channel
        self.last_lines: deque[str] = deque(maxlen=200)
        self._open_line = ""
        self._shown_at = self._opened_at = time.monotonic()

    def takes_output(self) -> bool:
        return not self._channel.is_behind

    def on_output(self, lines: list[str], open_line: str) -> None:
        now = time.monotonic()
        self.last_lines.extend(lines)
        if lines:
            self._open_line, self._opened_at = "", now
        shown = [line for line in lines if not _BANNER.search(line)]
        due = now - self._shown_at >= max(REDRAW_SECONDS, (now - self._opened_at) / 10)
        if due and open_line.strip() and open_line != self._open_line:
            shown, self._open_line, self._shown_at = [*shown, open_line], open_line, now
        if shown:
            self._channel.output(self._node, shown)
