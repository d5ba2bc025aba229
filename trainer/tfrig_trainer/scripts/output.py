"""Passing one copy of a script's output on to the host."""

import re
import time
from collections import deque

from tfrig_trainer.record.channel import Channel
from tfrig_trainer.scripts.losses import LossWatch

#: A line that is still open, such as a progress bar, is shown at most this often, and less so the longer it stays open.
REDRAW_SECONDS = 2.0
#: What every import of TensorFlow prints twice, and each op trace at the lowest log level. The node's log has it.
_BANNER = re.compile(
    r"^WARNING: All log messages before absl|port\.cc:\d+\] oneDNN custom operations are on"
    r"|profiler_session\.cc:\d+\] Profiler session|save_profile\.cc:\d+\] .*/tfrig-profile-"
)
#: TensorFlow's own log, which goes on while it waits.
_LOGGED = re.compile(r"[IWEF]\d{4} \d|\d{4}-\d\d-\d\d [\d:.]+: [IWEF] |(INFO|WARNING|ERROR):(tensorflow|absl):")


class ScriptOutput:
    def __init__(self, node: str, channel: Channel, losses: LossWatch) -> None:
        self._node, self._channel, self._losses = node, channel, losses
        self.last_lines: deque[str] = deque(maxlen=500)
        self._open_line = ""
        self._last_open_line = ""
        self._shown_at = self._opened_at = self._news_at = time.monotonic()

    def silent_seconds(self) -> float:
        """Since it last printed something new. A script that is made to wait for its reader is not silent."""
        return time.monotonic() - self._news_at if self.takes_output() else 0

    def takes_output(self) -> bool:
        return not self._channel.is_behind

    def on_output(self, lines: list[str], open_line: str) -> None:
        now = time.monotonic()
        is_new = any(line not in self.last_lines and not _LOGGED.match(line) for line in lines[-20:])
        if is_new or open_line not in ("", self._last_open_line):
            self._news_at, self._last_open_line = now, open_line
        self.last_lines.extend(lines)
        self._losses.read(self._node, [*lines, open_line])
        if lines:
            self._open_line, self._opened_at = "", now
        shown = [line for line in lines if not _BANNER.search(line)]
        due = now - self._shown_at >= max(REDRAW_SECONDS, (now - self._opened_at) / 10)
        if due and open_line.strip() and open_line != self._open_line:
            shown, self._open_line, self._shown_at = [*shown, open_line], open_line, now
        if shown:
            self._channel.output(self._node, shown)
