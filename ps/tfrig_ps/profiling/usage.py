"""Whether a process is doing anything."""

import time
from collections import deque
from contextlib import suppress

import psutil

#: A TensorFlow process that only waits stays under these, with its heartbeats and its attempts to connect.
IDLE_CPUS, IDLE_BYTES_PER_SECOND = 0.05, 20_000
WINDOW_SECONDS = 3.0
RESCAN_SECONDS = 2.0


class ProcessUsage:
    """Of a process with its descendants."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.ended_at: float | None = None
        self._family: list[psutil.Process] = []
        with suppress(psutil.Error):
            self._family = [psutil.Process(pid)]
        self._scanned_at = self._busy_at = time.monotonic()
        self._readings: deque[tuple[float, float, int]] = deque()

    def is_alive(self) -> bool:
        with suppress(psutil.Error):
            return any(process.status() != psutil.STATUS_ZOMBIE for process in self._family[:1])
        return False

    def idle_seconds(self) -> float:
        return time.monotonic() - self._busy_at

    def listening(self) -> list[int]:
        ports = set()
        for process in self._family:
            with suppress(psutil.Error):
                ports |= {c.laddr.port for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN}
        return sorted(ports)

    def update(self, python_pid: int) -> None:
        """The script's Python may be another process than the one that was started for it."""
        now, cpu_seconds, moved_bytes = time.monotonic(), 0.0, 0
        if not self.is_alive():
            self.ended_at = self.ended_at or now
            return
        if now - self._scanned_at >= RESCAN_SECONDS:
            self._scanned_at = now
            with suppress(psutil.Error):
                self._family = [self._family[0], *self._family[0].children(recursive=True)]
                self._family += {psutil.Process(python_pid)} - set(self._family)
        for process in self._family:
            with suppress(psutil.Error, AttributeError, OSError):  # not every system counts bytes
                cpu_seconds += sum(process.cpu_times()[:4])
                moved = process.io_counters()
                moved_bytes += moved.read_chars + moved.write_chars
        self._readings.append((now, cpu_seconds, moved_bytes))
        while now - self._readings[0][0] > WINDOW_SECONDS:
            self._readings.popleft()
        _, cpu_before, moved_before = self._readings[0]
        used = max((cpu_seconds - cpu_before) / IDLE_CPUS, (moved_bytes - moved_before) / IDLE_BYTES_PER_SECOND)
        if used > WINDOW_SECONDS:
            self._busy_at = now
