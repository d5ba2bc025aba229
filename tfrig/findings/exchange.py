"""Rules on the ps tasks and the exchange of weights."""

import math
from collections.abc import Iterator
from statistics import fmean

from tfrig.findings import thresholds as limits
from tfrig.findings.evidence import Steps
from tfrig.findings.links import busiest_link
from tfrig.findings.view import Suspect, View, suspect
from tfrig.host.text import format_bytes


def _worker_load(run: View) -> float:
    """How much the busiest worker ran or was ready to run."""
    return max((run.demand(name, run.work) for name in run.workers), default=math.nan)


def _fewer_exchanges(run: View) -> str:
    if run.place:
        return "take more steps or a larger batch for each exchange"
    auto = run.result.config.get("local_steps") == "auto"
    return "raise --local-steps or --worker-batch-size, which can cost accuracy" if auto else "use --local-steps auto"


def ps_bottleneck(run: View) -> Iterator[Suspect]:
    # A slow enough ps keeps a script's workers from ever looking busy.
    span = run.work if run.work.seconds else run.whole._replace(start=run.whole.start + limits.IMPORT_SECONDS)
    span = run.training if run.seen.sees_the_work else span
    workers = max((run.load(name, span) for name in run.workers), default=math.nan)
    for name in run.nodes("ps"):
        load, allowed = run.load(name, span), run.mean(name, "allowed_cpus", span)
        throttled = run.rate(name, "throttled_seconds", span) >= limits.HELD_SHARE
        if (load >= limits.SATURATED or throttled) and workers < limits.WAITING:
            remedy = "Lift its CPU quota" if throttled else "Add a ps with --ps"
            yield suspect(
                "ps-bottleneck",
                name,
                1 - workers,
                span,
                f"It used {load:.0%} of its {allowed:.2g} CPUs, while no worker used over {workers:.0%} of its own.",
                f"{remedy}, or {_fewer_exchanges(run)}.",
            )


def ps_imbalance(run: View) -> Iterator[Suspect]:
    span, names = run.work, run.nodes("ps")
    if len(names) < 2:
        return
    amounts = {name: run.traffic(name, span) for name in names}
    floor, what = float(limits.MIN_BYTES_PER_SECOND), "traffic"
    if any(map(math.isnan, amounts.values())):
        amounts, floor, what = {name: run.cpus(name, span) for name in names}, limits.BUSY_CPUS, "CPU time"
    top, mean = max(amounts, key=amounts.__getitem__), fmean(amounts.values())
    if amounts[top] >= floor and amounts[top] >= limits.IMBALANCE_RATIO * mean:
        rate = f" ({format_bytes(amounts[top])}/s)" if what == "traffic" else ""
        yield suspect(
            "ps-imbalance",
            top,
            (1 - mean / amounts[top]) * limits.EXCHANGE_SHARE,
            span,
            f"It had {amounts[top] / mean / len(names):.0%} of the {what} of the {len(names)} ps tasks{rate}.",
            "Dealing whole variables in turn can put all the large ones on one ps. Split them with a "
            "variable_partitioner, or place them by size.",
        )


def exchange_bound(run: View) -> Iterator[Suspect]:
    if found := list(full_link(run)):
        yield from found
        return
    for slow in _slow_exchange(run):
        if use := busiest_link(run):
            slow.finding.evidence += f" {use.describe()}"
        yield slow


def full_link(run: View) -> Iterator[Suspect]:
    """The counters alone tell, however long a step is."""
    if not (use := busiest_link(run)) or not use.is_full:
        return
    span = use.span
    load = max((run.load(name, span) for name in run.workers), default=math.nan)
    if load < limits.WAITING:
        evidence = f"{use.describe()} No worker was busy over {load:.0%} of the time."
        is_shared = use.node not in run.workers and len(run.workers) > 1
        advice = f"{_fewer_exchanges(run)}, or rent a faster link"
        advice += ". All workers share this one, so another ps would spread its load" * is_shared
        where = run.seen.driving_line(use.node, span)
        yield suspect("exchange-bound", use.node, 1 - load, span, evidence, f"{advice[0].upper()}{advice[1:]}.", where)


def _slow_exchange(run: View) -> Iterator[Suspect]:
    span, times = run.work, run.timeline.worker_times
    advice = _fewer_exchanges(run)
    advice = f"{advice[0].upper()}{advice[1:]}."
    if times:
        worst = max(times, key=lambda name: times[name].exchange_seconds)
        exchange = fmean(time.exchange_seconds for time in times.values())
        compute = fmean(time.compute_seconds for time in times.values())
        if exchange >= limits.EXCHANGE_SHARE * (exchange + compute) and span.seconds:
            evidence = f"A worker spent {exchange:.1f} s exchanging weights and {compute:.1f} s computing, on average."
            yield suspect("exchange-bound", worst, exchange / span.seconds, span, evidence, advice)
    elif run.workers and len(steps := _traced_steps(run)) == len(run.workers):
        yield from _traced_exchange(run, steps)
    elif run.place and (load := _worker_load(run)) < limits.SATURATED:
        traffic = {name: run.traffic(name, span) for name in run.workers}
        if min(traffic.values()) >= 10 * limits.MIN_BYTES_PER_SECOND:
            worst = max(traffic, key=traffic.__getitem__)
            evidence = f"It moved {format_bytes(traffic[worst])}/s, and no worker was busy over {load:.0%} of the time."
            yield suspect("exchange-bound", worst, 1 - load, span, evidence, advice)


def _traced_steps(run: View) -> dict[str, Steps]:
    traced = {name: run.seen.steps(name, run.training) for name in run.workers if not run.has_gpu(name)}
    return {name: steps for name, steps in traced.items() if steps}


def _traced_exchange(run: View, steps: dict[str, Steps]) -> Iterator[Suspect]:
    """Workers that are in their steps, and neither compute nor wait for input there."""
    span, per_second, compute = run.training, run.steps_per_second, max(own.compute for own in steps.values())
    waiting = {name: own.in_call - own.compute - own.input for name, own in steps.items()}
    if compute >= limits.LITTLE_COMPUTE or min(waiting.values()) < limits.WAITING_IN_STEPS or not per_second:
        return
    if any(run.seen.share(name, span, {"callback"}, main=False).value >= limits.BOUND_SHARE for name in steps):
        return  # the steps may be waiting for that Python
    if all(rates := [run.seen.step_rate(name, span) for name in steps]):
        per_second = sum(rates)
    known = sum(flow.per_second * (flow.origin.output_bytes or 0) for flow in run.seen.flows(span))
    counted = sum(run.rate(name, "tx_bytes", span) for name in [*run.workers, *run.nodes("ps")])
    if (step_bytes := (counted if counted > 0 else known) / per_second) >= limits.MIN_STEP_BYTES:
        worst, share = max(waiting, key=waiting.__getitem__), fmean(waiting.values())
        evidence = (
            f"A step takes {1000 * len(steps) / per_second:.0f} ms and moves {format_bytes(step_bytes)}. The workers "
            f"spent {share:.0%} of their time on exchange, and none computed over {compute:.0%} of it."
        )
        advice = "Take a larger batch or more steps for each exchange. For steps this small, one process is faster."
        yield suspect("exchange-bound", worst, share, span, evidence, advice, run.seen.driving_line(worst, span))
