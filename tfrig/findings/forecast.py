"""A model of a run's network: how busy its links were, what each step moves, and its speed on other links.

A round is one step of each worker. Its time is its base time, which it would take on an infinitely fast network, plus
the time that its bytes spend on links. The hub is the node whose link all workers share: the busiest ps, or the chief.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from tfrig.common.chief import node_phrase
from tfrig.common.errors import InputError
from tfrig.common.network_link import Link, format_rate, parse_link
from tfrig.common.profile import ALL_WORKERS
from tfrig.findings import thresholds
from tfrig.findings.script_profile import Span
from tfrig.findings.view import View

Pattern = Literal["all-reduce", "sync", "async"]

#: The links that are forecast, in bits a second.
RATES = (1e9, 10e9, 25e9)
#: A shorter span has too few readings, at ten a second.
_MIN_SECONDS = 1.0
#: The model counts as wrong for a run under --link that is this many times as fast as the model allows.
_MAX_MISFIT = 1.1


def given_link(run: View) -> Link | None:
    """Return the run's --link, if it had one."""
    try:
        return parse_link(str(run.result.config.get("link")))
    except InputError:
        return None


def exchange_pattern(run: View) -> Pattern:
    if run.launch_mode == "workers" or any(flow.target == ALL_WORKERS for flow in run.profile.flows(run.training)):
        return "all-reduce"
    return "sync" if run.result.config.get("mode") == "sync" else "async"


# ---- How busy the links were


class LinkUse(NamedTuple):
    """The shares of a span in which a node's link was in use, going by its traffic and the link's rate."""

    node: str
    link: Link
    span: Span
    sending: float
    receiving: float
    busy: float  # in at least one direction

    @property
    def is_full(self) -> bool:
        return self.busy >= thresholds.FULL_LINK

    def describe(self, run: View) -> str:
        verdict = "is saturated" if self.is_full else "is the busiest"
        rate = format_rate(self.link.bits_per_second)
        return (
            f"The {rate} link of {node_phrase(run.result, self.node)} {verdict}: it was sending for "
            f"{min(1, self.sending):.0%} of the time and receiving for {min(1, self.receiving):.0%}."
        )


def busiest_link(run: View) -> LinkUse | None:
    """Return the use of the busiest node's link, for a run whose --link lasted throughout."""
    link = given_link(run)
    if not link or any(event.kind == "link-lost" for event in run.result.events):
        return None
    span = run.training if run.launch_mode and run.training.seconds else run.work
    pattern = exchange_pattern(run)
    uses = []
    for node in run.result.nodes:
        sending = run.rate(node.name, "tx_bytes", span) / link.bytes_per_second
        receiving = run.rate(node.name, "rx_bytes", span) / link.bytes_per_second
        if pattern == "all-reduce":  # in a ring, a worker sends while it receives
            overlap = min(sending, receiving)
        elif pattern == "async" and is_shared_by_workers(run, node.name):  # pulls and pushes are independent
            overlap = sending * receiving
        else:
            overlap = 0
        if sending + receiving > 0 and max(sending, receiving) <= thresholds.BEYOND_LINK:
            uses.append(LinkUse(node.name, link, span, sending, receiving, busy=sending + receiving - overlap))
    return max(uses, key=lambda use: use.busy, default=None)


def is_shared_by_workers(run: View, name: str) -> bool:
    """Return whether several workers go through this node's link."""
    return name not in run.workers and len(run.workers) > 1


# ---- The model


def closed_network_seconds(seconds_elsewhere: float, service_seconds: Sequence[float], workers: int) -> float:
    """Return the time of a round, for workers that each pass through these shared queues independently.

    Mean value analysis solves that by adding one worker at a time: a worker that arrives at a queue finds the length
    that it had without that worker.
    """
    service = np.array(service_seconds)
    queue_lengths = np.zeros(len(service))
    seconds = seconds_elsewhere
    for count in range(1, workers + 1):
        seconds_in_queues = service * (1 + queue_lengths)
        seconds = seconds_elsewhere + float(seconds_in_queues.sum())
        queue_lengths = count * seconds_in_queues / seconds  # Little's law
    return seconds


class Moved(NamedTuple):
    """The bytes on one node's link, for one step of one worker."""

    sent: float
    received: float

    @property
    def total(self) -> float:
        return self.sent + self.received

    def scaled(self, factor: float) -> "Moved":
        return Moved(self.sent * factor, self.received * factor)


@dataclass(frozen=True)
class Workload:
    """What one step of one worker asks of the network."""

    pattern: Pattern
    workers: int
    worker: Moved  # the mean over the workers
    hub: Moved

    def round_seconds(self, base_seconds: float, bytes_per_second: float) -> float:
        """Return the time of a round, on links of this rate."""
        hub_pull = self.hub.sent / bytes_per_second
        hub_push = self.hub.received / bytes_per_second
        worker_pull = self.worker.received / bytes_per_second
        worker_push = self.worker.sent / bytes_per_second
        if self.pattern == "all-reduce":  # in a ring, a worker sends while it receives
            return base_seconds + max(worker_pull, worker_push)
        if self.pattern == "sync":  # all workers pull at once, and then push at once
            return base_seconds + max(self.workers * hub_pull, worker_pull) + max(self.workers * hub_push, worker_push)

        seconds_elsewhere = base_seconds + max(0, worker_pull - hub_pull) + max(0, worker_push - hub_push)
        return closed_network_seconds(seconds_elsewhere, [hub_pull, hub_push], self.workers)

    def workers_that_fill(self, base_seconds: float, bytes_per_second: float) -> int | None:
        """Return the fewest workers that would saturate a link at their base speed, or None if no number would."""
        capacity = base_seconds * bytes_per_second  # the bytes that a link carries in one round
        if self.pattern == "all-reduce":
            # Each of N workers sends (N - 1) / N * limit, where the limit is twice the gradients' size.
            limit = max(self.worker) * self.workers / max(1, self.workers - 1)
            return max(2, math.ceil(limit / (limit - capacity))) if limit > capacity else None
        if max(self.worker) >= capacity:
            return 1
        return math.ceil(capacity / max(self.hub.sent, self.hub.received, 1))

    def scaled(self, factor: float) -> "Workload":
        return replace(self, worker=self.worker.scaled(factor), hub=self.hub.scaled(factor))


# ---- Measuring a run's workload


@dataclass(frozen=True)
class Traffic:
    """A run's measured workload and speed."""

    workload: Workload
    hub: str | None  # an all-reduce has none
    steps_per_second: float  # of all workers together
    span: Span

    @property
    def round_seconds(self) -> float:
        return self.workload.workers / self.steps_per_second


class NoForecast(Exception):
    """The run cannot be forecast. The message completes "There is no forecast for this run: "."""


def measure_traffic(run: View) -> Traffic:
    """Return what the run's steps moved. Raise NoForecast if its steps or its bytes were not counted."""
    if run.launch_mode == "single":
        raise NoForecast("one process sends nothing to another node")
    span, steps_per_second = _script_step_rate(run) if run.launch_mode else _train_step_rate(run)
    if not steps_per_second > 0:
        if run.result.config.get("profile") is False:
            raise NoForecast("its steps could not be counted, since --no-profile was given")
        raise NoForecast("its steps could not be counted")
    if span.seconds < _MIN_SECONDS:
        raise NoForecast(f"it needs {_MIN_SECONDS:.0f} s of steady training")
    workload, hub = _measure_workload(run, span, steps_per_second)
    return Traffic(workload, hub, steps_per_second, span)


def _train_step_rate(run: View) -> tuple[Span, float]:
    """Return the steady span of a `tfrig train` run, and all workers' steps a second in it, or 0."""
    batch_size = run.result.config.get("worker_batch_size")
    if not batch_size or not run.timeline.progress:
        return run.steady, 0
    times = [point.seconds for point in run.timeline.progress]
    span = run.steady.within(Span(times[0], times[-1]))
    if not span.seconds:
        return span, 0
    examples_before, examples_after = np.interp(span, times, [point.examples for point in run.timeline.progress])
    return span, float(examples_after - examples_before) / batch_size / span.seconds


def _script_step_rate(run: View) -> tuple[Span, float]:
    """Return the span in which a script's workers trained together, and their counted steps a second in it, or 0."""
    logs = list(run.profile.lasting_steps.values())
    if not logs or any(steps.last.steps is None for steps in logs):
        return run.training, 0
    span = Span(max(steps.first.at for steps in logs), min(steps.last.at for steps in logs)).within(run.steady)
    if not span.seconds:
        return span, 0
    taken = 0.0
    for steps in run.profile.steps.values():
        before, after = np.interp(
            span, [count.at for count in steps.counts], [count.steps or 0 for count in steps.counts]
        )
        taken += float(after - before)
    return span, taken / span.seconds


def _measure_workload(run: View, span: Span, steps_per_second: float) -> tuple[Workload, str | None]:
    """Return the workload and the name of its hub."""

    def per_step(name: str, step_rate: float) -> Moved:
        return Moved(run.rate(name, "tx_bytes", span) / step_rate, run.rate(name, "rx_bytes", span) / step_rate)

    names = run.workers
    if any(name in run.profile.lasting_steps for name in names):
        names = list(run.profile.lasting_steps)  # a chief that takes steps of its own counts as one more worker
    count = len(names)
    workers = [per_step(name, steps_per_second / count) for name in names]
    hubs = {name: per_step(name, steps_per_second) for name in run.nodes("ps")}
    if not workers or any(math.isnan(moved.total) for moved in [*workers, *hubs.values()]):
        raise NoForecast("the nodes had no network counters, which only containers provide")
    if max(run.rate(name, "rx_bytes", span) for name in run.workers) < thresholds.HEARTBEAT_BYTES_PER_SECOND:
        raise NoForecast("its workers exchange nothing")

    mean_worker = Moved(fmean(moved.sent for moved in workers), fmean(moved.received for moved in workers))
    pattern = exchange_pattern(run)
    if pattern == "all-reduce":
        return Workload(pattern, count, mean_worker, hub=Moved(0, 0)), None

    for name in set(run.nodes("trainer")) - set(names):
        moved = per_step(name, steps_per_second)
        if moved.total >= 0:  # and not NaN
            hubs[name] = moved
    if not hubs:
        raise NoForecast("the node that holds its weights has no network counters of its own")
    hub = max(hubs, key=lambda name: hubs[name].total)
    return Workload(pattern, count, mean_worker, hubs[hub]), hub


# ---- The forecast


class Speed(NamedTuple):
    """The forecast for links of one rate."""

    bits_per_second: float
    ratio: float  # the speed there, over this run's
    workers_that_fill: int | None
    local_steps: float | None  # what `--local-steps auto` would choose there, if the run used that


def forecast(run: View, rates: tuple[float, ...] = RATES) -> list[Speed]:
    """Return the run's speed on links of each of these rates, or raise NoForecast."""
    traffic = measure_traffic(run)
    measured_base_seconds = _base_seconds(run, traffic)
    speeds = []
    for bits_per_second in rates:
        rate = bits_per_second / 8
        workload, base_seconds, local_steps = _with_auto_local_steps(run, traffic.workload, measured_base_seconds, rate)
        round_seconds = max(measured_base_seconds, workload.round_seconds(base_seconds, rate))
        ratio = traffic.round_seconds / round_seconds
        speeds.append(Speed(bits_per_second, ratio, workload.workers_that_fill(base_seconds, rate), local_steps))
    return speeds


def _base_seconds(run: View, traffic: Traffic) -> float:
    """Return the base time of a round: its measured time, less what the run's own --link added."""
    if run.remote:
        raise NoForecast("its own network may have slowed it, and how much is not known. Run it on Docker instead")
    measured = traffic.round_seconds
    link = given_link(run)
    if not link:
        return measured
    if any(event.kind in ("link-limited", "link-lost", "link-failed") for event in run.result.events):
        raise NoForecast("its links did not run at the requested rate. Run it without --link instead")

    # On a full link, the measured time says little of the base time. But a step takes at least its CPU time.
    cpu_share = min(1, max(0.01, *(run.load(name, traffic.span) for name in run.workers)))
    low = measured * cpu_share
    if traffic.workload.round_seconds(low, link.bytes_per_second) > _MAX_MISFIT * measured:
        raise NoForecast("its link was too saturated to tell its unlimited speed. Run it without --link instead")

    # Bisect for the base time at which the model gives the measured time.
    high = measured
    for _ in range(30):
        middle = (low + high) / 2
        if traffic.workload.round_seconds(middle, link.bytes_per_second) < measured:
            low = middle
        else:
            high = middle
    return low


def _with_auto_local_steps(
    run: View, workload: Workload, base_seconds: float, bytes_per_second: float
) -> tuple[Workload, float, float | None]:
    """Return the workload, the base time and the local steps, once `--local-steps auto` has adapted to this rate.

    A chunk is the local steps between two exchanges. Longer chunks spread one exchange over more steps.
    """
    bounds = run.timeline.chunk_bounds
    times = run.timeline.worker_times.values()
    chunks = sum(time.chunks - 1 for time in times)  # a worker's first chunk has only a few steps
    if not bounds or chunks <= 0 or run.steady != run.whole:
        return workload, base_seconds, None
    steps = sum(time.examples for time in times) / run.result.config["worker_batch_size"]
    compute_per_step = min(base_seconds, max(1e-6, sum(time.compute_seconds for time in times) / steps))
    overhead_per_step = base_seconds - compute_per_step
    measured_local_steps = steps / chunks

    # The local steps and the time of an exchange depend on each other, so iterate to a fixed point.
    local_steps = measured_local_steps
    for _ in range(10):
        exchange_frequency = measured_local_steps / local_steps  # against this run's
        new_workload = workload.scaled(exchange_frequency)
        new_base_seconds = compute_per_step + overhead_per_step * exchange_frequency
        exchange_per_step = new_workload.round_seconds(new_base_seconds, bytes_per_second) - compute_per_step
        local_steps = bounds.mean_assigned(bounds.steps(compute_per_step, exchange_per_step * local_steps))
    return new_workload, new_base_seconds, local_steps
