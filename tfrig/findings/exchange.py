"""Rules on the ps tasks and the exchange of weights."""

import math
from collections.abc import Iterator
from statistics import fmean

from tfrig.findings import thresholds as limits
from tfrig.findings.transfers import traced_exchange
from tfrig.findings.view import Suspect, View, suspect
from tfrig.host.text import format_bytes


def _worker_load(run: View) -> float:
    """How much the busiest worker ran or was ready to run."""
    loads = []
    for name in run.workers:
        queued = run.rate(name, "queued_seconds", run.work)
        loads.append(run.load(name, run.work) + (queued if queued > 0 else 0))
    return max(loads, default=math.nan)


def _fewer_exchanges(run: View) -> str:
    if run.place:
        return "take more steps or a larger batch for each exchange"
    auto = run.result.config.get("local_steps") == "auto"
    return "raise --local-steps or --worker-batch-size" if auto else "use --local-steps auto"


def ps_bottleneck(run: View) -> Iterator[Suspect]:
    # A slow enough ps keeps a script's workers from ever looking busy.
    span = run.work if run.work.seconds else run.whole._replace(start=run.whole.start + limits.IMPORT_SECONDS)
    span = run.training if run.inside.scripts else span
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
    elif run.timeline.profile.traces:
        yield from traced_exchange(run)
    elif run.place and (load := _worker_load(run)) < limits.SATURATED:
        traffic = {name: run.traffic(name, span) for name in run.workers}
        if min(traffic.values()) >= 10 * limits.MIN_BYTES_PER_SECOND:
            worst = max(traffic, key=traffic.__getitem__)
            evidence = f"It moved {format_bytes(traffic[worst])}/s, and no worker was busy over {load:.0%} of the time."
            yield suspect("exchange-bound", worst, 1 - load, span, evidence, advice)
