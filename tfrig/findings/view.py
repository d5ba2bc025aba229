"""What every rule takes and gives: a `View` of a saved run, and a `Candidate` for a finding."""

import math
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tfrig.common.result import Finding, Result, Role
from tfrig.common.stacks import Snapshot
from tfrig.common.steps import is_synchronous
from tfrig.common.timeline import Sample, Timeline
from tfrig.findings import thresholds
from tfrig.findings.script_profile import Floats, ScriptProfile, Span, traced_seconds

_MEMBERSHIP_EVENTS = ("worker-lost", "worker-joined", "out-of-memory", "ps-lost", "ps-recovered")


class Candidate(NamedTuple):
    """A possible finding, the span in which it was seen, and how much of that time it cost."""

    finding: Finding
    cost_seconds: float  # infinite for what must always be reported, and first
    span: Span


class Cause(NamedTuple):
    """What a finding traces back to: a sentence to add to its evidence, a line, and the cure."""

    evidence: str
    where: str | None
    advice: str


def candidate(
    code: str, node: str | None, span: Span, *, cost_share: float, evidence: str, advice: str, where: str | None = None
) -> Candidate:
    """Return a candidate that cost `cost_share` of the span's time."""
    finding = Finding(code=code, node=node, evidence=evidence, advice=advice, where=where)
    return Candidate(finding, min(1.0, cost_share) * span.seconds, span)


class View:
    """A saved run, with queries on its spans, its nodes and their counters.

    A reading that was not measured is NaN. Every comparison with NaN is false, so a rule that needs it does not fire.
    That is why `not x < y` and `x >= y` are different tests in the rules.
    """

    def __init__(self, result: Result, timeline: Timeline) -> None:
        self.result = result
        self.timeline = timeline
        #: A script's --on: "chief", "workers", "all" or "single". It is None for `tfrig train`.
        self.launch_mode: str | None = result.config.get("on")
        #: Whether the nodes may be on several machines, with a real network between them.
        self.remote = result.runtime == "kubernetes" or "cluster_spec" in result.config
        self._readings = {name: np.array(rows, float) for name, rows in timeline.samples.items() if len(rows) > 1}

        setup_seconds = result.setup_seconds or 0.0
        self._after_setup = Span(setup_seconds, setup_seconds + (result.train_seconds or 0.0))
        restarts = [event.seconds for event in result.events if event.kind == "restart"]
        end = self._after_setup.end
        start = min(end, max([setup_seconds, *restarts]))
        if self.hang:
            end = min(end, self.hang.seconds - self.hang.still_seconds)
        #: The run from its set-up or its last restart, to its end or to where it hung.
        self.whole = Span(start, end)
        self.profile = ScriptProfile(timeline, self.whole)

        self._membership_changes = [
            event for event in result.events if event.kind in _MEMBERSHIP_EVENTS and start < event.seconds < end
        ]
        boundaries = [start, *(event.seconds for event in self._membership_changes), end]
        #: The longest part of `whole` in which no node came or went.
        self.steady = max((Span(*ends) for ends in pairwise(boundaries)), key=lambda span: span.seconds)

    @cached_property
    def hang(self) -> Snapshot | None:
        """The stacks of the hang that the run never got out of, if there was one."""
        kinds = [event.kind for event in self.result.events if event.kind in ("hang", "hang-over", "restart")]
        if not kinds or kinds[-1] != "hang" or self.result.status == "finished":
            return None
        hangs = [snapshot for snapshot in self.timeline.profile.snapshots if snapshot.reason == "hang"]
        return hangs[-1] if hangs else None

    @property
    def why_untimed(self) -> str | None:
        """Why the run's timings say nothing of its script, if that is so."""
        if self.result.config.get("check"):
            return "a check slows the script down"
        has_breakpoint = any(event.kind == "breakpoint" for event in self.result.events)
        return "the script paused at a breakpoint" if has_breakpoint else None

    # ---- Nodes

    def nodes(self, role: Role) -> list[str]:
        """Return the names of the nodes with this role. A script's chief runs on the "trainer" node."""
        return [node.name for node in self.result.nodes if node.role == role]

    @cached_property
    def workers(self) -> list[str]:
        """The workers that have readings and were in the cluster throughout the steady span."""
        return [name for name in self.nodes("worker") if name in self._readings and self._is_in_steady_span(name)]

    def _is_in_steady_span(self, name: str) -> bool:
        earlier = [e for e in self._membership_changes if e.node == name and e.seconds <= self.steady.start]
        if earlier:
            return earlier[-1].kind == "worker-joined"
        return self.timeline.ready_seconds.get(name, 0) <= self.whole.start

    @cached_property
    def compute_nodes(self) -> list[str]:
        """The nodes that are meant to run the steps: the workers, or the trainer for a single process."""
        if self.launch_mode == "single":
            return [name for name in self.nodes("trainer") if name in self._readings]
        return self.workers

    def has_gpu(self, name: str) -> bool:
        """Return whether a node used a GPU, in which case its ops' times on the CPU say nothing of its work."""
        return bool(self.mean(name, "gpu_memory_bytes", self.whole) > 0)

    # ---- Spans

    @cached_property
    def training(self) -> Span:
        """The part of the steady span in which a script's profile shows training steps."""
        return self.profile.training.within(self.steady)

    @cached_property
    def work(self) -> Span:
        """The part of the steady span in which the workers should be busy: for a script, not its start-up."""
        if self.launch_mode == "chief":
            # Start at the second busy worker, if there is one. The first may only be a session's master, setting up.
            start = max(self.busy_starts(self.workers)[:2], default=self.whole.end)
        elif self.profile.covers_work:
            start = self.profile.training.start
        elif self.launch_mode:
            start = self.whole.start + thresholds.IMPORT_SECONDS
        else:
            start = self.whole.start
        return Span(start, self.steady.end).within(self.training if self.profile.covers_work else self.steady)

    @cached_property
    def steady_work(self) -> Span | None:
        """The span from the first sustained work of any worker to the last, across faults and restarts."""
        window_edges = np.arange(thresholds.BUSY_WINDOWS + 1) * thresholds.BUSY_WINDOW_SECONDS
        length = float(window_edges[-1])
        if self._after_setup.seconds < length:
            return None
        times = Span(self._after_setup.start, self._after_setup.end - length).grid()
        starts: list[float] = []
        for name in self.nodes("worker"):
            used_by_window = np.diff([self.at(name, "cpu_seconds", times + edge) for edge in window_edges], axis=0)
            is_busy = used_by_window >= thresholds.BUSY_CPUS * thresholds.BUSY_WINDOW_SECONDS
            starts += times[is_busy.all(axis=0)].tolist()
        return Span(min(starts), max(starts) + length) if starts else None

    def busy_start(self, name: str) -> float | None:
        """Return when a node began its first full second of work, beyond starting its server."""
        times = self.whole.grid()
        now, half, later = (self.at(name, "cpu_seconds", times + lag) for lag in (0, 0.5, 1))
        is_busy_in_both_halves = np.minimum(half - now, later - half) >= thresholds.BUSY_CPUS / 2
        is_past_server_start = later - now[0] > thresholds.SERVER_START_CPU_SECONDS
        starts = times[is_busy_in_both_halves & is_past_server_start]
        return float(starts[0]) if len(starts) else None

    def busy_starts(self, names: Iterable[str]) -> list[float]:
        """Return the `busy_start` of each of these nodes that has one, the earliest first."""
        return sorted(start for start in map(self.busy_start, names) if start is not None)

    # ---- Steps

    @cached_property
    def worker_steps_per_second(self) -> float | None:
        """The counted steps a second, summed over the workers: a synchronous step counts for each."""
        if not self.launch_mode:
            batch_size = self.result.config.get("worker_batch_size")
            rate = self.result.examples_per_second
            return rate / batch_size if rate and batch_size else None
        rate = self.result.steps_per_second
        if rate and is_synchronous(self.profile.steps.values()):
            return rate * len(self.profile.steps)
        return rate

    @cached_property
    def calls_per_second(self) -> float:
        """The traced calls of graphs a second, summed over the compute nodes."""
        rates = []
        for name in self.compute_nodes:
            traces = self.profile.traces(name, self.training)
            if seconds := traced_seconds(traces):
                rates.append(sum(trace.steps for trace in traces) / seconds)
        return sum(rates)

    @cached_property
    def compute_share(self) -> float | None:
        """The share of the time in which the busiest worker computed. It is None unless every worker was traced."""
        shares = []
        for name in self.workers:
            traces = self.profile.traces(name, self.training)
            seconds = traced_seconds(traces)
            if seconds < thresholds.MIN_TRACED_SECONDS:
                return None
            stats = self.profile.step_stats(name, self.training)
            share = stats.compute_share if stats else sum(trace.compute_seconds for trace in traces) / seconds
            if self.has_gpu(name):
                share = max(share, self.mean(name, "gpu_use", self.training))
            shares.append(share)
        return max(shares, default=None)

    # ---- Readings. A `field` is one of `Sample`'s.

    def at(self, name: str, field: str, times: Floats) -> Floats:
        """Return a reading, interpolated at these times."""
        if name in self._readings:
            table = self._readings[name]
            values = table[:, Sample._fields.index(field)]
            known = ~np.isnan(values)
            if known.any():
                return np.asarray(np.interp(times, table[known, 0], values[known]))
        return np.full(len(times), np.nan)

    def rate(self, name: str, field: str, span: Span) -> float:
        """Return how much a counter grew each second."""
        first, last = self.at(name, field, np.array(span))
        return float(last - first) / span.seconds if span.seconds else math.nan

    def mean(self, name: str, field: str, span: Span) -> float:
        return float(self.at(name, field, span.grid()).mean())

    def cpus(self, name: str, span: Span) -> float:
        """Return the mean number of CPUs that a node used."""
        return self.rate(name, "cpu_seconds", span)

    def allowed_cpus(self, name: str, span: Span) -> float:
        return self.mean(name, "allowed_cpus", span)

    def load(self, name: str, span: Span) -> float:
        """Return a node's CPU use as a share of the CPUs that it may use."""
        return self.cpus(name, span) / self.allowed_cpus(name, span)

    def max_worker_load(self, span: Span) -> float:
        return max((self.load(name, span) for name in self.workers), default=math.nan)

    def demand(self, name: str, span: Span) -> float:
        """Return a node's load plus, where that was measured, its wait in the run queue for each of its CPUs."""
        demand = self.load(name, span)
        queued = self.rate(name, "queued_seconds", span)
        if queued > 0:
            # A wait uses up no quota, so under a quota of less than one CPU it stays a share of the time.
            demand += queued / max(1, self.allowed_cpus(name, span))
        return demand

    def wanted_cpus(self, name: str, times: Floats) -> Floats:
        """Return the CPUs that a node used or waited for, from each of these times to the next."""
        wanted = self.at(name, "cpu_seconds", times) + np.nan_to_num(self.at(name, "queued_seconds", times))
        return np.diff(wanted) / np.diff(times)

    def is_throttled(self, name: str, span: Span) -> bool:
        """Return whether a CPU quota stalled the node for much of the span."""
        return self.rate(name, "throttled_seconds", span) >= thresholds.STALLED_SHARE

    def traffic(self, name: str, span: Span) -> float:
        """Return the bytes that a node received and sent each second."""
        return self.rate(name, "rx_bytes", span) + self.rate(name, "tx_bytes", span)
