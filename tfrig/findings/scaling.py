"""Forecasting a run's speed at more workers, from its measured step.

Every node is taken to have CPUs of its own, as many and as fast as in the run, and a link of its own.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tfrig.common.network_link import Link, format_rate
from tfrig.findings import thresholds
from tfrig.findings.forecast import NoForecast, Pattern, closed_network_seconds, given_link, measure_traffic
from tfrig.findings.step_time import mean_shares, shares_by_worker, step_seconds
from tfrig.findings.view import View

#: The CPU time that a worker spends on each byte that it sends in an all-reduce, and on the byte that it receives.
CPU_SECONDS_PER_BYTE = 3e-9
#: A cluster has enough ps tasks when it gets this share of the speed that one for each worker would give.
ENOUGH_PS = 0.9
#: A shared resource is named as the limit when it is in use for this share of the time.
LIMITING_USE = 0.7


class Forecast(NamedTuple):
    round_seconds: float  # in which each worker takes one step
    ps: int
    limit: str  # completes "The bottleneck is ..."


@dataclass(frozen=True)
class Step:
    """One worker's step, as measured on a cluster of this size. Times are in seconds."""

    pattern: Pattern
    workers: int
    ps: int
    seconds: float
    compute: float
    #: In an all-reduce, with the wait for the other workers.
    communication: float
    sent_bytes: float
    worker_cpus: float
    #: What one step asks of each resource that all workers share, by its name. That of the ps tasks is of all together.
    on_ps: dict[str, float]
    on_chief: dict[str, float]
    link: Link | None


def measure_step(run: View) -> Step:
    """Return the run's step, or raise NoForecast."""
    traffic = measure_traffic(run)
    span = traffic.span
    by_worker = shares_by_worker(run)
    if not any(shares.compute for shares in by_worker.values()):
        raise NoForecast("no op of its steps was traced")
    shares = mean_shares(by_worker)
    link = given_link(run)

    def cpu_seconds(name: str, usable_cpus: float) -> float:
        """Return the time for which one step takes up all that a node can compute."""
        used = max(0, run.cpus(name, span) - thresholds.IDLE_NODE_CPUS)
        available = min(usable_cpus, run.allowed_cpus(name, span) - thresholds.IDLE_NODE_CPUS)
        return used / max(available, thresholds.IDLE_NODE_CPUS) / traffic.steps_per_second

    def link_seconds(names: list[str], field: str, link: Link) -> float:
        return sum(run.rate(name, field, span) for name in names) / traffic.steps_per_second / link.bytes_per_second

    ps_names = run.nodes("ps") if traffic.workload.pattern != "all-reduce" else []
    # A chief that trains by itself is no shared resource. One that sends the steps does so in Python, on one CPU.
    chiefs = [
        name for name in run.nodes("trainer") if name not in by_worker and traffic.workload.pattern != "all-reduce"
    ]
    chief = "the chief" if run.launch_mode else "the trainer"
    on_ps = {"the CPU of the ps": sum(cpu_seconds(name, math.inf) for name in ps_names)} if ps_names else {}
    on_chief = {f"the CPU of {chief}": cpu_seconds(name, 1) for name in chiefs}
    if link:
        rate = format_rate(link.bits_per_second)
        for demands, names, owner in ((on_ps, ps_names, "the ps"), (on_chief, chiefs, chief)):
            demands[f"the {rate} link from {owner}"] = link_seconds(names, "tx_bytes", link)
            demands[f"the {rate} link to {owner}"] = link_seconds(names, "rx_bytes", link)
    return Step(
        pattern=traffic.workload.pattern,
        workers=traffic.workload.workers,
        ps=len(ps_names),
        seconds=traffic.round_seconds,
        compute=shares.compute * traffic.round_seconds,
        communication=(shares.communication + shares.waiting + shares.unexplained) * traffic.round_seconds,
        sent_bytes=traffic.workload.worker.sent,
        worker_cpus=run.allowed_cpus(run.workers[0], span),
        on_ps=on_ps,
        on_chief=on_chief,
        link=link,
    )


def against_one_worker(step: Step, run: View, alone: View, is_batch_shared: bool) -> Step:
    """Return an all-reduce's step with its communication cut down to what it adds to the step of one worker alone.

    Traces count all that happens while an all-reduce is pending, and so overrate it.
    """
    alone_seconds = step_seconds(alone)
    by_worker = shares_by_worker(alone)
    if not alone_seconds or not by_worker:
        return step
    batch_factor = 1.0  # what sharing the batch leaves of the lone worker's step
    if is_batch_shared:
        shares = mean_shares(by_worker)
        batch_factor -= (shares.compute + shares.unexplained) * (1 - 1 / step.workers)
    # The added time shows in the step's length, in the CPUs' idle time or in their work. A quota's period rounds the
    # first, and the speed of the CPUs varies from run to run, so any one of them can miss it.
    load_alone = alone.max_worker_load(alone.work)
    load = run.max_worker_load(run.work)
    added_seconds = max(
        step.seconds - batch_factor * alone_seconds,
        step.seconds * (load_alone - load),
        (step.seconds * load - batch_factor * alone_seconds * load_alone) / max(load, thresholds.BUSY_CPUS),
        _seconds_for_bytes(step),
    )
    return replace(step, communication=min(step.communication, added_seconds))


def forecast_size(step: Step, workers: int, batch_ratio: float = 1, ps: int | None = None) -> Forecast:
    """Return the forecast for so many workers, each with `batch_ratio` times the measured batch.

    Without `ps`, it is for the fewest ps tasks that are enough, with the variables spread evenly over them.
    """
    saved_seconds = step.compute * (1 - batch_ratio)
    if step.pattern == "all-reduce":
        return _forecast_ring(step, workers, saved_seconds)
    measured_own_seconds = _own_seconds(step)
    own_seconds = max(measured_own_seconds - saved_seconds, measured_own_seconds * batch_ratio)
    if ps is None and step.ps:
        fastest = _round_seconds(step, own_seconds, workers, max(workers, step.ps))
        ps = step.ps
        while _round_seconds(step, own_seconds, workers, ps) > fastest / ENOUGH_PS:
            ps += 1
    ps = ps or 0
    seconds = _round_seconds(step, own_seconds, workers, ps)
    demands = _demands(step, ps)
    busiest = max(demands, key=demands.__getitem__, default=None)
    if busiest and (use := workers * demands[busiest] / seconds) >= LIMITING_USE:
        return Forecast(seconds, ps, f"{busiest}, which is in use {min(1, use):.0%} of the time")
    return Forecast(seconds, ps, _compute_or("communication", step.compute * batch_ratio / seconds))


def _compute_or(other: str, compute_share: float) -> str:
    if compute_share >= thresholds.BOUND_SHARE:
        return f"the workers' own compute, which takes {compute_share:.0%} of a step"
    return f"{other}: only {compute_share:.0%} of a step is compute"


# ---- All-reduce


def _seconds_for_bytes(step: Step) -> float:
    seconds_per_byte = CPU_SECONDS_PER_BYTE / min(1, step.worker_cpus)
    if step.link:
        seconds_per_byte = max(seconds_per_byte, 1 / step.link.bytes_per_second)
    return step.sent_bytes * seconds_per_byte


def _forecast_ring(step: Step, workers: int, saved_seconds: float) -> Forecast:
    """In a ring of N, each worker sends 2 (N - 1) messages in turn, which hold 2 (N - 1) / N of the gradients."""
    if step.workers < 2:
        raise NoForecast("one worker does no all-reduce, and two could not be measured")
    for_bytes = min(step.communication, _seconds_for_bytes(step))
    for_messages = step.communication - for_bytes

    bytes_ratio = ((workers - 1) / workers) / ((step.workers - 1) / step.workers)
    messages_ratio = (workers - 1) / (step.workers - 1)
    communication = for_bytes * bytes_ratio + for_messages * messages_ratio
    seconds = step.seconds - step.communication - saved_seconds + communication
    cause = "all-reduce latency" if for_messages * messages_ratio > for_bytes * bytes_ratio else "all-reduce bandwidth"
    return Forecast(seconds, 0, _compute_or(cause, (step.compute - saved_seconds) / seconds))


# ---- Parameter servers


def _demands(step: Step, ps: int) -> dict[str, float]:
    """Return what one step asks of one ps and of the chief."""
    return {name: seconds / max(1, ps) for name, seconds in step.on_ps.items()} | step.on_chief


def _round_seconds(step: Step, own_seconds: float, workers: int, ps: int) -> float:
    demands = list(_demands(step, ps).values())
    if step.pattern == "sync":  # all workers come at once
        return own_seconds + workers * sum(demands)
    # Steps are regular, and a queue with constant service times has half the wait of one with random ones.
    without_waits = max(own_seconds + sum(demands), workers * max(demands, default=0))
    return (without_waits + closed_network_seconds(own_seconds, demands, workers)) / 2


def _own_seconds(step: Step) -> float:
    """Return the part of a step that no shared resource accounts for, by bisecting for the measured time."""
    low = 0.0
    high = step.seconds
    for _ in range(30):
        middle = (low + high) / 2
        if _round_seconds(step, middle, step.workers, step.ps) < step.seconds:
            low = middle
        else:
            high = middle
    return low
