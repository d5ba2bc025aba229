"""Rules on what a script's op traces show of its exchange."""

import re
from collections.abc import Iterator
from statistics import fmean

from tfrig.common.profile import ALL_WORKERS
from tfrig.common.stacks import listed
from tfrig.findings import thresholds as limits
from tfrig.findings.inside import Flow
from tfrig.findings.view import Suspect, View, suspect
from tfrig.host.text import format_bytes

_TAKES_A_PART = re.compile("Gather|Slice")


def _compute_share(run: View) -> float | None:
    """Of the worker that computes most, where that was traced."""
    shares = []
    for name in run.workers:
        traces = run.inside.traces(name, run.training)
        if run.has_gpu(name) or (seconds := sum(trace.seconds for trace in traces)) < limits.MIN_TRACED_SECONDS:
            return None
        steps = run.inside.steps(name, run.training)
        shares.append(steps.compute if steps else sum(trace.compute_seconds for trace in traces) / seconds)
    return max(shares, default=None)


def _steps_per_second(run: View) -> float:
    """Of all workers together."""
    traced = [run.inside.traces(name, run.training) for name in run.workers]
    return sum(sum(t.steps for t in traces) / sum(t.seconds for t in traces) for traces in traced if traces)


def _is_large(flow: Flow) -> bool:
    least = limits.LARGE_IF_PART_BYTES if _TAKES_A_PART.search(flow.consumer_op) else limits.LARGE_BYTES
    return (flow.origin.output_bytes or 0) >= least


def large_transfer(run: View) -> Iterator[Suspect]:
    span, compute = run.training, _compute_share(run)
    if compute is None or compute >= limits.WAITING:
        return
    flows = [flow for flow in run.inside.flows(span) if _is_large(flow)]
    same = [flow for flow in flows if (flow.source, flow.tensor) == (flows[0].source, flows[0].tensor)]
    size, per_second = flows[0].origin.output_bytes or 0 if flows else 0, sum(flow.per_second for flow in same)
    if sum(flow.times for flow in same) < 2 or size * per_second < limits.LARGE_BYTES_PER_SECOND:
        yield from _through_the_chief(run, compute)
        return
    flow, origin = flows[0], flows[0].origin
    what = f"The variable {origin.variable}" if origin.variable else f"The tensor {flow.tensor}"
    route = f"from {flow.source} to {listed(sorted(one.target for one in same))}"
    if flow.target == ALL_WORKERS:
        what, route = f"The tensor of {flow.tensor}", f"between {listed(run.workers)}"
    evidence = f"{what}, of {format_bytes(size)}, goes {route} {per_second:.2g} times a second"
    evidence += f", for {origin.where} (`{origin.source}`)." if origin.where else "."
    if _TAKES_A_PART.search(flow.consumer_op):
        evidence += f" Only then does {flow.consumer_op} take a part of it."
        advice = (
            "Take the part where the variable lives: call tf.gather or tf.nn.embedding_lookup on the variable itself, "
            "and not on a tensor that was made from it."
        )
    else:
        advice = (
            "Send less in each step: keep gradients and updates sparse, leave data on the task that uses it, or take "
            "a larger batch for each exchange."
        )
    evidence += f" No worker computed over {compute:.0%} of the time."
    where = origin.where or next(filter(None, (run.inside.stepping_line(n, span) for n in run.inside.scripts)), None)
    yield suspect("large-transfer", flow.source, 1 - compute, span, evidence, advice, where)


def _through_the_chief(run: View, compute: float) -> Iterator[Suspect]:
    """A step's arguments and results travel by no op, so they show only in the chief's counters."""
    span, per_second = run.training, _steps_per_second(run)
    for chief in run.nodes("trainer") if run.place == "chief" and per_second else ():
        received, sent = (run.rate(chief, field, span) for field in ("rx_bytes", "tx_bytes"))
        rate = max(received, sent)
        if rate >= limits.LARGE_BYTES_PER_SECOND and rate / per_second >= limits.LARGE_BYTES / 2:
            fetches = received > sent
            line = next(iter(run.inside.lines(chief, span, {"fetch", "step", "eager"}, None)), None)
            evidence = f"It {'takes in' if fetches else 'sends'} {format_bytes(rate / per_second)} for each step of a "
            evidence += f"worker, {format_bytes(rate)}/s, while no worker computes over {compute:.0%} of the time."
            advice = (
                "Return only small results from a step, and read large variables less often."
                if fetches
                else "Do not feed each step its data from the chief. Give each worker a dataset of its own."
            )
            yield suspect("large-transfer", chief, 1 - compute, span, evidence, advice, line and line.frame.where)


def traced_exchange(run: View) -> Iterator[Suspect]:
    """Workers that are in their steps, and neither compute nor wait for input there."""
    inside, span, compute = run.inside, run.training, _compute_share(run)
    steps = {name: found for name in run.workers if (found := inside.steps(name, span))}
    if compute is None or compute >= limits.LITTLE_COMPUTE or len(steps) < len(run.workers):
        return
    waiting = {name: own.in_call - own.compute - own.input for name, own in steps.items()}
    flows, per_second = inside.flows(span), _steps_per_second(run)
    known = sum(flow.per_second * (flow.origin.output_bytes or 0) for flow in flows)
    counted = sum(run.rate(name, "tx_bytes", span) for name in [*run.workers, *run.nodes("ps")])
    rate = counted if counted > 0 else known
    if min(waiting.values()) >= limits.EXCHANGE_SHARE and per_second and rate / per_second >= limits.MIN_STEP_BYTES:
        worst = max(waiting, key=waiting.__getitem__)
        evidence = (
            f"A step takes {1000 * len(steps) / per_second:.0f} ms and moves {format_bytes(rate / per_second)}. "
            f"The workers spent {fmean(waiting.values()):.0%} of their time on exchange, and none computed over "
            f"{compute:.0%} of it."
        )
        advice = "Take a larger batch or more steps for each exchange. For steps this small, one process is faster."
        where = next(filter(None, (inside.stepping_line(name, span) for name in [worst, *inside.scripts])), None)
        yield suspect("exchange-bound", worst, fmean(waiting.values()), span, evidence, advice, where)
