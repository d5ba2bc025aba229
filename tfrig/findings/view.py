"""A saved run, as the rules ask about it."""

from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tfrig.common.record import Finding, Result, Role
from tfrig.common.stacks import Snapshot
from tfrig.common.timeline import Sample, Timeline
from tfrig.findings import thresholds as limits
from tfrig.findings.evidence import Evidence
from tfrig.findings.span import Floats, Span


class Suspect(NamedTuple):
    """A possible finding, and the time that it cost out of the span in which it was seen."""

    finding: Finding
    cost_seconds: float
    span: Span


def suspect(
    code: str,
    node: str | None,
    cost_share: float,
    span: Span,
    evidence: str,
    advice: str,
    where: str | None = None,
) -> Suspect:
    finding = Finding(code=code, node=node, evidence=evidence, advice=advice, where=where)
    return Suspect(finding, min(1.0, cost_share) * span.seconds, span)


class View:
    def __init__(self, result: Result, timeline: Timeline) -> None:
        self.result = result
        self.timeline = timeline
        self.place: str | None = result.config.get("on")  # of a script; None for tfrig's own training
        #: Whether the nodes may be on several machines, with a real network between them.
        self.remote = result.runtime == "kubernetes" or "cluster_spec" in result.config
        self._tables = {name: np.array(rows, float) for name, rows in timeline.samples.items() if len(rows) > 1}
        start = result.setup_seconds or 0.0
        end = start + (result.train_seconds or 0.0)
        start = min(end, max([start, *(event.seconds for event in result.events if event.kind == "restart")]))
        #: All of the training or of the script's last start, up to where it hung.
        self.whole = Span(start, end)
        if self.hang:
            self.whole = self.whole.within(Span(start, self.hang.seconds - self.hang.still_seconds))
        self.seen = Evidence(timeline, self.whole)
        kinds = ("worker-lost", "worker-joined", "out-of-memory", "ps-lost", "ps-recovered")
        self._changes = [
            event for event in result.events if event.kind in kinds and start < event.seconds < self.whole.end
        ]
        #: The longest part of it in which no node came or went.
        self.steady = max(
            (Span(*ends) for ends in pairwise([start, *(event.seconds for event in self._changes), self.whole.end])),
            key=lambda span: span.seconds,
        )

    @cached_property
    def hang(self) -> Snapshot | None:
        """The hang that the run never got out of."""
        kinds = [event.kind for event in self.result.events if event.kind in ("hang", "hang-over", "restart")]
        if kinds[-1:] != ["hang"] or self.result.status == "finished":
            return None
        hangs = [snapshot for snapshot in self.timeline.profile.snapshots if snapshot.reason == "hang"]
        return hangs[-1] if hangs else None

    def nodes(self, role: Role) -> list[str]:
        return [node.name for node in self.result.nodes if node.role == role]

    @cached_property
    def workers(self) -> list[str]:
        """The measured workers that took part in the steady span. What befell the others is in the events."""

        def took_part(name: str) -> bool:
            kinds = [event.kind for event in self._changes if event.node == name and event.seconds <= self.steady.start]
            first_seen = self.timeline.ready_seconds.get(name, 0)
            return kinds[-1] == "worker-joined" if kinds else first_seen <= self.whole.start

        return [name for name in self.nodes("worker") if name in self._tables and took_part(name)]

    @cached_property
    def computers(self) -> list[str]:
        """The nodes that are meant to do the work."""
        return (
            [name for name in self.nodes("trainer") if name in self._tables] if self.place == "single" else self.workers
        )

    @cached_property
    def work(self) -> Span:
        """The part of the run in which the workers should be busy: for a script, not its start-up."""
        start = self.whole.start + (limits.IMPORT_SECONDS if self.place else 0)
        if self.seen.sees_the_work:
            start = self.seen.training.start
        if self.place == "chief":
            # From the second busy worker, if there is one. The first may only be a session's master, setting up.
            start = max(self.busy_from(self.workers)[:2], default=self.whole.end)
        return Span(start, self.steady.end).within(self.training if self.seen.sees_the_work else self.steady)

    @cached_property
    def training(self) -> Span:
        """The steady part of a script's steps, as its stacks and traces show them."""
        return self.seen.training.within(self.steady)

    @cached_property
    def steps_per_second(self) -> float:
        """Of all the nodes that compute, together, as their op traces show them."""
        traced = [self.seen.traces(name, self.training) for name in self.computers]
        return sum(sum(t.steps for t in own) / seconds for own in traced if (seconds := sum(t.seconds for t in own)))

    @cached_property
    def compute_share(self) -> float | None:
        """The share of the time in which the busiest worker computed, where that was traced."""
        shares = []
        for name in self.workers:
            traces, steps = self.seen.traces(name, self.training), self.seen.steps(name, self.training)
            if (seconds := sum(trace.seconds for trace in traces)) < limits.MIN_TRACED_SECONDS:
                return None
            on_cpu = steps.compute if steps else sum(trace.compute_seconds for trace in traces) / seconds
            shares.append(max(on_cpu, self.mean(name, "gpu_use", self.training)) if self.has_gpu(name) else on_cpu)
        return max(shares, default=None)

    def has_gpu(self, name: str) -> bool:
        """Its ops' times on the host then say nothing of its work."""
        return bool(self.mean(name, "gpu_memory_bytes", self.whole) > 0)

    def busy_from(self, names: Iterable[str]) -> list[float]:
        """In order, when each of these nodes began its first second of work, if it did."""
        times = self.whole.steps()
        starts = []
        for name in names:
            now, half, later = (self.at(name, "cpu_seconds", times + lag) for lag in (0, 0.5, 1))
            busy = np.minimum(half - now, later - half) >= limits.BUSY_CPUS / 2
            starts += times[busy & (later - now[0] > limits.SERVER_START_CPU_SECONDS)][:1].tolist()
        return sorted(starts)

    @cached_property
    def steady_work(self) -> Span | None:
        """From the first steady work of any worker to the last, across faults and restarts. None without any."""
        start = self.result.setup_seconds or 0.0
        end = start + (self.result.train_seconds or 0.0)
        lags = np.arange(limits.BUSY_WINDOWS + 1) * limits.BUSY_WINDOW_SECONDS
        if end - start < lags[-1]:
            return None
        times = Span(start, end - lags[-1]).steps()
        starts: list[float] = []
        for name in self.nodes("worker"):
            used = np.diff([self.at(name, "cpu_seconds", times + lag) for lag in lags], axis=0)
            starts += times[(used >= limits.BUSY_CPUS * limits.BUSY_WINDOW_SECONDS).all(axis=0)].tolist()
        return Span(min(starts), max(starts) + float(lags[-1])) if starts else None

    def at(self, name: str, field: str, times: Floats) -> Floats:
        """A reading at these times. What was not measured is NaN, for which every comparison is false."""
        if name in self._tables:
            table = self._tables[name]
            values = table[:, Sample._fields.index(field)]
            if (known := ~np.isnan(values)).any():
                return np.asarray(np.interp(times, table[known, 0], values[known]))
        return np.full(len(times), np.nan)

    def rate(self, name: str, field: str, span: Span) -> float:
        """How fast a counter grew."""
        first, last = self.at(name, field, np.array(span))
        return float(last - first) / span.seconds if span.seconds else float("nan")

    def mean(self, name: str, field: str, span: Span) -> float:
        return float(self.at(name, field, span.steps()).mean())

    def cpus(self, name: str, span: Span) -> float:
        return self.rate(name, "cpu_seconds", span)

    def load(self, name: str, span: Span) -> float:
        """CPU use as a share of the allowance."""
        return self.cpus(name, span) / self.mean(name, "allowed_cpus", span)

    def wanted_cpus(self, name: str, times: Floats) -> Floats:
        """The CPUs that a node used or, where that was measured, waited for, from each of these times to the next."""
        wanted = self.at(name, "cpu_seconds", times) + np.nan_to_num(self.at(name, "queued_seconds", times))
        return np.diff(wanted) / np.diff(times)

    def demand(self, name: str, span: Span) -> float:
        """How much a node ran or was ready to run: its load, and its wait for each CPU where that was measured."""
        queued = self.rate(name, "queued_seconds", span)
        # A wait uses up no quota, so under a quota of less than one CPU it stays a share of the time.
        return self.load(name, span) + (queued / max(1, self.mean(name, "allowed_cpus", span)) if queued > 0 else 0)

    def traffic(self, name: str, span: Span) -> float:
        return self.rate(name, "rx_bytes", span) + self.rate(name, "tx_bytes", span)
