"""What a run's steps move, and how fast they would be over real links.

A round is one step of each worker. It takes what it would with no link, and the time that its bytes spend on links.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np

from tfrig.findings import thresholds as limits
from tfrig.findings.links import Pattern, exchange_pattern, given_link
from tfrig.findings.span import Span
from tfrig.findings.view import View

RATES = (1e9, 10e9, 25e9)
#: A script's first and last bytes are those of setting up and of saving.
_TRIMMED_SHARE = 0.15
#: Counters are read ten times a second.
_MIN_SECONDS = 1.0
#: A run over a link may be this much quicker than the model allows, before the model counts as wrong for it.
_MISFIT = 1.1


class Moved(NamedTuple):
    """The bytes on one node's link, for one step of one worker."""

    sent: float
    received: float


@dataclass(frozen=True)
class Workload:
    pattern: Pattern
    workers: int
    worker: Moved  # the mean worker's
    hub: Moved  # the busiest ps's or the chief's, whose link all workers share

    def round_seconds(self, free_seconds: float, bytes_per_second: float) -> float:
        """``free_seconds`` is a round's time with no link."""
        pull, push = (size / bytes_per_second for size in self.hub)
        own_push, own_pull = (size / bytes_per_second for size in self.worker)
        if self.pattern == "all-reduce":  # in a ring, each worker sends while it receives
            return free_seconds + max(own_pull, own_push)
        if self.pattern == "sync":
            return free_seconds + max(self.workers * pull, own_pull) + max(self.workers * push, own_push)
        # Mean value analysis of the hub's two directions, as queues that the workers pass through in turn.
        elsewhere, queued = free_seconds + max(0, own_pull - pull) + max(0, own_push - push), np.zeros(2)
        for count in range(1, self.workers + 1):
            waits = np.array([pull, push]) * (1 + queued)
            seconds = elsewhere + float(waits.sum())
            queued = count * waits / seconds
        return seconds

    def workers_that_fill(self, free_seconds: float, bytes_per_second: float) -> int | None:
        """The fewest that, at their speed with no link, would ask more of one than it carries."""
        capacity = free_seconds * bytes_per_second
        if self.pattern == "all-reduce":  # each of N workers sends 2 (N - 1) / N times the gradients
            most = max(self.worker) * self.workers / max(1, self.workers - 1)
            return max(2, math.ceil(most / (most - capacity))) if most > capacity else None
        return 1 if max(self.worker) >= capacity else math.ceil(capacity / max(*self.hub, 1))

    def scaled(self, factor: float) -> "Workload":
        worker, hub = (Moved(moved.sent * factor, moved.received * factor) for moved in (self.worker, self.hub))
        return replace(self, worker=worker, hub=hub)


class Speed(NamedTuple):
    bits_per_second: float
    ratio: float  # against this run
    workers_that_fill: int | None
    local_steps: float | None  # where `auto` would choose them


@dataclass(frozen=True)
class Traffic:
    """As it was measured."""

    workload: Workload
    hub: str | None
    steps_per_second: float  # of all workers together
    span: Span


class NoForecast(Exception):
    """Its message says why."""


def measure_traffic(run: View) -> Traffic:
    if run.place == "single":
        raise NoForecast("one process sends nothing to another node")
    span, per_second = _counted_steps(run)
    return Traffic(*_workload(run, span, per_second), per_second, span)


def forecast(run: View, rates: tuple[float, ...] = RATES) -> list[Speed]:
    traffic = measure_traffic(run)
    seconds, speeds = traffic.workload.workers / traffic.steps_per_second, []
    free_seconds = _seconds_with_no_link(run, traffic, seconds)
    for rate in rates:
        adapted, free, local_steps = _with_auto_steps(run, traffic.workload, free_seconds, rate / 8)
        ratio = seconds / max(free_seconds, adapted.round_seconds(free, rate / 8))
        speeds.append(Speed(rate, ratio, adapted.workers_that_fill(free, rate / 8), local_steps))
    return speeds


def _seconds_with_no_link(run: View, traffic: Traffic, seconds: float) -> float:
    """Of a round that took ``seconds``."""
    if run.remote:
        raise NoForecast("its own network may have slowed it, and how much is not known. Run it on Docker for one")
    if not (link := given_link(run)):
        return seconds
    if any(event.kind in ("link-limited", "link-lost", "link-failed") for event in run.result.events):
        raise NoForecast("its links were not as asked. Run it without --link for one")
    round_seconds = partial(traffic.workload.round_seconds, bytes_per_second=link.bytes_per_second)
    # Where the link was full, little of the time is left to go by. A step takes its CPU time at least.
    least = seconds * min(1, max(0.01, *(run.load(name, traffic.span) for name in run.workers)))
    if round_seconds(least) > _MISFIT * seconds:
        raise NoForecast("its link hides how fast it would be with none. Run it without --link for one")
    return _solve(round_seconds, seconds, least)


def _counted_steps(run: View) -> tuple[Span, float]:
    """The steady part of the training, and all workers' steps a second in it."""
    if run.place:
        span = _busy_part(run, run.training)
        per_second = _traced_steps_per_second(run, span)
    elif (batch_size := run.result.config.get("worker_batch_size")) and run.timeline.progress:
        times, examples = zip(*((point.seconds, point.examples) for point in run.timeline.progress), strict=True)
        span = run.steady.within(Span(times[0], times[-1]))
        per_second = float(np.diff(np.interp(span, times, examples))[0]) / batch_size / (span.seconds or math.inf)
    else:
        span, per_second = run.steady, 0
    if not per_second > 0:
        why = ", which needs the op traces that --no-profile turns off" * (run.result.config.get("profile") is False)
        raise NoForecast(f"its steps could not be counted{why}")
    if span.seconds < _MIN_SECONDS:
        raise NoForecast(f"it needs {_MIN_SECONDS:.0f} s of steady training")
    return span, per_second


def _traced_steps_per_second(run: View, span: Span) -> float:
    rates = [run.seen.step_rate(name, run.training) * _untraced_pace(run, name, span) for name in run.workers]
    return sum(rates) if all(rates) else 0


def _untraced_pace(run: View, name: str, span: Span) -> float:
    """A trace slows short steps, and is too brief to be typical. The bytes show by how much."""
    traces = [trace for trace in run.seen.traces(name, run.training) if trace.step_period_seconds]
    windows = [Span(t.start, t.start + t.seconds) for t in traces if t.steps * t.step_period_seconds > 0.8 * t.seconds]
    traced_bytes = sum(run.rate(name, "rx_bytes", window) * window.seconds for window in windows)
    seconds = sum(window.seconds for window in windows)
    if seconds < limits.MIN_TRACED_SECONDS or not traced_bytes > limits.HEARTBEAT_BYTES_PER_SECOND * seconds:
        return 1
    return run.rate(name, "rx_bytes", span) * seconds / traced_bytes


def _busy_part(run: View, span: Span) -> Span:
    times = span.steps()
    moved = sum((run.at(name, "rx_bytes", times) for name in run.workers), np.zeros(len(times)))
    if not moved[-1] > moved[0]:
        return span
    ends = moved[0] + (moved[-1] - moved[0]) * np.array([_TRIMMED_SHARE, 1 - _TRIMMED_SHARE])
    return Span(*np.interp(ends, moved, times).tolist())


def _workload(run: View, span: Span, per_second: float) -> tuple[Workload, str | None]:
    def moved(name: str, steps_per_second: float) -> Moved:
        return Moved(*(run.rate(name, field, span) / steps_per_second for field in ("tx_bytes", "rx_bytes")))

    count = len(run.workers)
    own = [moved(name, per_second / count) for name in run.workers]
    hubs = {name: moved(name, per_second) for name in run.nodes("ps")}
    if not own or any(math.isnan(sum(each)) for each in [*own, *hubs.values()]):
        raise NoForecast("its nodes have no network counters of their own")
    if max(run.rate(name, "rx_bytes", span) for name in run.workers) < limits.HEARTBEAT_BYTES_PER_SECOND:
        raise NoForecast("its workers exchange nothing")
    worker = Moved(*map(fmean, zip(*own, strict=True)))
    if (pattern := exchange_pattern(run)) == "all-reduce":
        return Workload(pattern, count, worker, Moved(0, 0)), None
    hubs |= {name: each for name in run.nodes("trainer") if sum(each := moved(name, per_second)) >= 0}
    if not (hub := max(hubs, key=lambda name: sum(hubs[name]), default=None)):
        raise NoForecast("the node that holds its weights has no network counters of its own")
    return Workload(pattern, count, worker, hubs[hub]), hub


def _solve(round_seconds: Callable[[float], float], measured: float, least: float) -> float:
    """The time with no link that explains a round's measured time, by bisection."""
    low, high = least, measured
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if round_seconds(middle) < measured else (low, middle)
    return low


def _with_auto_steps(
    run: View, workload: Workload, free_seconds: float, bytes_per_second: float
) -> tuple[Workload, float, float | None]:
    """The workload and its time with no link, for the chunks that `auto` would take, and their length."""
    bounds, times = run.timeline.chunk_bounds, run.timeline.worker_times.values()
    chunks = sum(time.chunks - 1 for time in times)  # a worker's first has only a few steps
    if not bounds or chunks <= 0 or run.steady != run.whole:
        return workload, free_seconds, None
    steps = sum(time.examples for time in times) / run.result.config["worker_batch_size"]
    step_seconds = min(free_seconds, max(1e-6, sum(time.compute_seconds for time in times) / steps))
    length = measured_length = steps / chunks
    for _ in range(10):  # the length and the exchange's time depend on each other
        shrink = measured_length / length
        adapted, free = workload.scaled(shrink), step_seconds + (free_seconds - step_seconds) * shrink
        exchange_seconds = (adapted.round_seconds(free, bytes_per_second) - step_seconds) * length
        length = bounds.dealt(bounds.steps(step_seconds, exchange_seconds))
    return adapted, free, length
