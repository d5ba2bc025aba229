"""One node's measurements over a run, across any restarts of it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tfrig.common.protocol import Report
from tfrig.common.record import NodeResult
from tfrig.common.timeline import COUNTERS, Bounded, Sample

#: About three minutes at full rate, and as many samples again for all that came before.
SAMPLES_KEPT = 2000
LOG_LIMIT_BYTES = 64 << 20


class NodeHistory:
    def __init__(self, result: NodeResult, log: Path) -> None:
        self.result = result
        self.samples: Bounded[Sample] = Bounded(SAMPLES_KEPT)
        self._log = log
        self._log_bytes = 0
        self._boot_id = ""
        self._readings: dict[str, float] = {}
        self._totals: dict[str, Any] = {}
        self._latest_seconds = 0.0
        with suppress(OSError):
            log.touch()

    def add(self, report: Report, clock_offset: float) -> None:
        """Take in a report, with counters rebased to start at 0 and times moved to the run's clock."""
        if report.boot_id != self._boot_id:
            self._boot_id, self._readings = report.boot_id, {}
        node = self.result
        for sample in report.samples:
            for name in COUNTERS:
                if (reading := getattr(sample, name)) is not None:
                    gained = max(0, reading - self._readings.get(name, reading))
                    self._totals[name] = round(self._totals.get(name, 0) + gained, 6)
                    self._readings[name] = reading
            self._latest_seconds = max(self._latest_seconds, round(sample.seconds + clock_offset, 4))
            self.samples.append(sample._replace(seconds=self._latest_seconds, **self._totals))
            if sample.memory_bytes is not None:
                node.peak_memory_bytes = max(node.peak_memory_bytes or 0, sample.memory_bytes)
        node.cpus = report.cpus
        node.cpu_seconds = self._totals.get("cpu_seconds")
        node.rx_bytes, node.tx_bytes = self._totals.get("rx_bytes"), self._totals.get("tx_bytes")
        if report.lines and self._log_bytes < LOG_LIMIT_BYTES:
            self._append_log("".join(line + "\n" for line in report.lines).encode())

    def _append_log(self, text: bytes) -> None:
        self._log_bytes += len(text)
        if self._log_bytes >= LOG_LIMIT_BYTES:
            text += f"tfrig: this log ends here, at its limit of {LOG_LIMIT_BYTES >> 20} MiB.\n".encode()
        with suppress(OSError), self._log.open("ab") as file:  # a full disk must not end the run
            file.write(text)
