"""Rules on moving weights and tensors between tasks: ps-bottleneck, ps-imbalance, exchange-bound and large-transfer."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from statistics import fmean

from tfrig.common.chief import node_phrase
from tfrig.common.profile import ALL_WORKERS, OpTime
from tfrig.common.text import format_bytes, format_seconds, listed
from tfrig.findings import thresholds
from tfrig.findings.forecast import NoForecast, busiest_link, is_shared_by_workers, measure_traffic
from tfrig.findings.script_profile import Flow, Span
from tfrig.findings.step_time import Shares, mean_shares, shares_by_worker
from tfrig.findings.view import Candidate, Cause, View, candidate

#: Ops that use only a part of their input.
_PARTIAL_READ_OP = re.compile("Gather|Slice")
_SPARSE_OP = re.compile("ResourceGather|Scatter")


def _how_to_exchange_less(run: View) -> str:
    if run.launch_mode:
        return "use a larger batch, or take several local steps between exchanges of weights"
    if run.result.config.get("local_steps") == "auto":
        return "give --local-steps more steps than auto chose, or raise --worker-batch-size, which can cost accuracy"
    return "use --local-steps auto"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


# ---- ps-bottleneck and ps-imbalance


def ps_bottleneck(run: View) -> Iterator[Candidate]:
    """Find a ps that is saturated or throttled while the workers wait."""
    if run.profile.covers_work:
        span = run.training
    elif run.work.seconds:
        span = run.work
    else:  # a slow enough ps keeps a script's workers from ever looking busy
        span = Span(run.whole.start + thresholds.IMPORT_SECONDS, run.whole.end)
    worker_load = run.max_worker_load(span)
    for name in run.nodes("ps"):
        load = run.load(name, span)
        is_throttled = run.is_throttled(name, span)
        # A ps that shares its CPUs with a worker cannot use them all, and queues for them instead.
        is_busiest = all(run.cpus(name, span) >= 2 * run.cpus(worker, span) for worker in run.workers)
        is_saturated = load >= thresholds.SATURATED or (is_busiest and run.demand(name, span) >= 1)
        if (is_saturated or is_throttled) and worker_load < thresholds.WAITING:
            remedy = "Raise its CPU quota" if is_throttled else "Add a ps with --ps"
            evidence = (
                f"This parameter server used {load:.0%} of its {run.allowed_cpus(name, span):.2g} CPUs, while no "
                f"worker used over {worker_load:.0%} of its own."
            )
            advice = f"{remedy}, or {_how_to_exchange_less(run)}."
            where = None
            if cause := _costliest_on_ps(run, name, span):
                evidence += cause.evidence
                advice = cause.advice or advice
                where = cause.where
            yield candidate(
                "ps-bottleneck", name, span, cost_share=1 - worker_load, evidence=evidence, advice=advice, where=where
            )


def _costliest_on_ps(run: View, ps: str, span: Span) -> Cause | None:
    """Return the optimizer or the line whose ops take most of a ps's time, if any does."""
    profile = run.timeline.profile
    ops = [op for trace in run.profile.traces(ps, span) for op in trace.ops if not op.op.startswith("_")]
    by_line: dict[str, list[OpTime]] = defaultdict(list)
    lines = {}
    for op in ops:
        scopes = op.name.lower().split("/")
        optimizers = [name for name in profile.created if name.lower().removesuffix("optimizer") in scopes]
        line = profile.created[optimizers[0]] if optimizers else profile.origins.get(op.name)
        if line and line.where:
            by_line[line.where].append(op)
            lines[line.where] = line
    seconds = {where: sum(op.seconds for op in own) for where, own in by_line.items()}
    where = max(seconds, key=seconds.__getitem__, default="")
    share = seconds.get(where, 0) / (sum(op.seconds for op in ops) or 1)
    if share < thresholds.SOLE_OP_SHARE:
        return None

    costliest = max(by_line[where], key=lambda op: op.seconds)
    evidence = (
        f" The ops of {where} (`{lines[where].source}`) took {share:.0%} of its time, most of all {costliest.name}, "
        f"at {format_seconds(costliest.seconds / costliest.runs)} a run."
    )
    has_sparse_gradients = any(_SPARSE_OP.search(op.op) for op in ops)
    if has_sparse_gradients and any("Adam" in name and line is lines[where] for name, line in profile.created.items()):
        advice = (
            "Adam rewrites a whole embedding table and both its moments in every step, however few rows the batch "
            "has. Use Adagrad or SGD for the tables, which touch only those rows."
        )
        return Cause(evidence, where, advice)
    return Cause(evidence, where, "")


def ps_imbalance(run: View) -> Iterator[Candidate]:
    """Find a ps with far more than its share of the traffic or, without byte counters, of the CPU time."""
    names = run.nodes("ps")
    if len(names) < 2:
        return
    amounts = {name: run.traffic(name, run.work) for name in names}
    has_traffic = not any(math.isnan(amount) for amount in amounts.values())
    if not has_traffic:
        amounts = {name: run.cpus(name, run.work) for name in names}
    busiest = max(amounts, key=lambda name: amounts[name])
    most = amounts[busiest]
    mean = fmean(amounts.values())
    minimum = thresholds.MIN_BYTES_PER_SECOND if has_traffic else thresholds.BUSY_CPUS
    if not (most >= minimum and most >= thresholds.IMBALANCE_RATIO * mean):
        return
    share = most / mean / len(names)
    if has_traffic:
        evidence = f"This ps handled {share:.0%} of the traffic of the {len(names)} ps tasks ({format_bytes(most)}/s)."
    else:
        evidence = f"This ps used {share:.0%} of the CPU time of the {len(names)} ps tasks."
    advice = (
        "Round-robin placement can put all the large variables on one ps. Split them with a "
        "variable_partitioner, or place them by size."
    )
    cost_share = (1 - mean / most) * thresholds.EXCHANGE_SHARE
    yield candidate("ps-imbalance", busiest, run.work, cost_share=cost_share, evidence=evidence, advice=advice)


# ---- exchange-bound


def exchange_bound(run: View) -> Iterator[Candidate]:
    """Find workers that spend longer on exchange than on compute, from the best evidence that the run has."""
    if full := list(full_link(run)):
        yield from full
        return
    by_worker = {name: shares for name, shares in shares_by_worker(run).items() if name in run.workers}
    is_traced = all(run.profile.traces(name, run.training) and not run.has_gpu(name) for name in by_worker)
    if run.timeline.worker_times:
        found = _timed_exchange(run)
    elif by_worker and is_traced:
        found = _exchange_in_steps(run, by_worker)
    else:
        found = _counted_exchange(run)
    if found:
        if use := busiest_link(run):
            found.finding.evidence += f" {use.describe(run)}"
        yield found


def full_link(run: View) -> Iterator[Candidate]:
    """Find a full --link with waiting workers. This needs only counters, so it works however long a step is."""
    use = busiest_link(run)
    if not use or not use.is_full:
        return
    load = run.max_worker_load(use.span)
    if load < thresholds.WAITING:
        advice = _sentence(f"{_how_to_exchange_less(run)}, or get a faster link")
        if is_shared_by_workers(run, use.node):
            advice += " All workers share this link, so another ps would spread its load."
        yield candidate(
            "exchange-bound",
            use.node,
            use.span,
            cost_share=1 - load,
            evidence=f"{use.describe(run)} No worker was busy over {load:.0%} of the time.",
            advice=advice,
            where=run.profile.driving_line(use.node, use.span),
        )


def _timed_exchange(run: View) -> Candidate | None:
    """Judge `tfrig train` by the times that it took of each worker's exchange and compute."""
    times = run.timeline.worker_times
    exchange = fmean(time.exchange_seconds for time in times.values())
    compute = fmean(time.compute_seconds for time in times.values())
    if exchange < thresholds.EXCHANGE_SHARE * (exchange + compute) or not run.work.seconds:
        return None
    return candidate(
        "exchange-bound",
        max(times, key=lambda name: times[name].exchange_seconds),
        run.work,
        cost_share=exchange / run.work.seconds,
        evidence=f"A worker spent {exchange:.1f} s exchanging weights and {compute:.1f} s computing, on average.",
        advice=_sentence(_how_to_exchange_less(run)),
    )


def _exchange_in_steps(run: View, by_worker: dict[str, Shares]) -> Candidate | None:
    """Judge a script by where its steps' time went."""
    span = run.training
    compute = max(shares.compute for shares in by_worker.values())
    least = min(shares.communication for shares in by_worker.values())
    if compute >= thresholds.LITTLE_COMPUTE or least < thresholds.COMMUNICATION_SHARE:
        return None
    if any(
        run.profile.share(name, span, {"callback"}, main=False).value >= thresholds.BOUND_SHARE for name in by_worker
    ):
        return None  # the steps may be waiting for a py_function

    mean = mean_shares(by_worker)
    evidence = (
        f"The workers spent {mean.communication:.0%} of their time on communication, and none computed for over "
        f"{compute:.0%} of it."
    )
    with suppress(NoForecast):  # its steps or its bytes were not counted
        moved = measure_traffic(run).workload.worker.total
        evidence += f" Each transfers {format_bytes(moved, fine=True)} per step."
    advice = _sentence(_how_to_exchange_less(run))
    # One process would have only the compute, input and Python of one worker's step to do.
    if len(by_worker) * (mean.compute + mean.input + mean.python) < 1:
        advice += " For steps this small, one process is faster than these workers together."
    worst = max(by_worker, key=lambda name: by_worker[name].communication)
    where = run.profile.driving_line(worst, span)
    return candidate(
        "exchange-bound", worst, span, cost_share=mean.communication, evidence=evidence, advice=advice, where=where
    )


def _counted_exchange(run: View) -> Candidate | None:
    """Judge a script by its counters: all workers move many bytes, and none is short of CPU."""
    demand = max((run.demand(name, run.work) for name in run.workers), default=math.nan)
    if not run.launch_mode or not demand < thresholds.SATURATED:
        return None
    traffic = {name: run.traffic(name, run.work) for name in run.workers}
    if not min(traffic.values()) >= 10 * thresholds.MIN_BYTES_PER_SECOND:
        return None
    worst = max(traffic, key=lambda name: traffic[name])
    rate = format_bytes(traffic[worst])
    evidence = f"This worker transferred {rate}/s, and no worker was busy over {demand:.0%} of the time."
    advice = _sentence(_how_to_exchange_less(run))
    return candidate("exchange-bound", worst, run.work, cost_share=1 - demand, evidence=evidence, advice=advice)


# ---- large-transfer


def large_transfer(run: View) -> Iterator[Candidate]:
    """Find one large tensor that is sent in every step, while the workers wait."""
    compute = run.compute_share
    if compute is None or compute >= thresholds.WAITING:
        return
    if found := _large_tensor(run, compute):
        yield found
    else:
        yield from _large_arguments_or_results(run, compute)


def _large_tensor(run: View, compute: float) -> Candidate | None:
    """Find the large tensor of a graph that causes the most traffic."""
    large = [flow for flow in _flows_with_sizes(run) if _is_large(flow)]
    if not large:
        return None
    top = large[0]
    flows = [flow for flow in large if flow.source == top.source and flow.tensor == top.tensor]  # to all its targets
    bytes_per_second = sum(flow.bytes_per_second for flow in flows)
    if sum(flow.times for flow in flows) < 2 or bytes_per_second < thresholds.LARGE_BYTES_PER_SECOND:
        return None

    origin = top.origin
    if top.target == ALL_WORKERS:
        what = f"The tensor of {top.tensor}"
        route = f"between {listed(run.workers)}"
    else:
        what = f"The variable {origin.variable}" if origin.variable else f"The tensor {top.tensor}"
        targets = sorted(node_phrase(run.result, flow.target) for flow in flows)
        route = f"from {node_phrase(run.result, top.source)} to {listed(targets)}"
    per_second = sum(flow.per_second for flow in flows)
    evidence = f"{what} ({format_bytes(origin.output_bytes)}) is sent {route} {per_second:.3g} times a second"
    evidence += f", for {origin.where} (`{origin.source}`)." if origin.where else "."
    if _PARTIAL_READ_OP.search(top.consumer_op):
        evidence += f" {top.consumer_op} then uses only part of it."
        advice = (
            "Call tf.gather or tf.nn.embedding_lookup on the variable itself, not on a tensor made from it, so that "
            "only the rows in use are sent."
        )
    elif origin.variable:
        advice = (
            "If a step needs only some rows, call tf.gather or tf.nn.embedding_lookup on the variable itself, so that "
            "only those are sent. Otherwise use a larger batch, or take several steps per read."
        )
    else:
        advice = (
            "Send less in each step: keep gradients and updates sparse, leave data on the task that uses it, or use "
            "a larger batch."
        )
    return candidate(
        "large-transfer",
        top.source,
        run.training,
        cost_share=1 - compute,
        evidence=f"{evidence} No worker computed over {compute:.0%} of the time.",
        advice=advice,
        where=origin.where or run.profile.driving_line(top.source, run.training),
    )


def _is_large(flow: Flow) -> bool:
    is_partly_used = _PARTIAL_READ_OP.search(flow.consumer_op)
    min_bytes = thresholds.LARGE_IF_PART_BYTES if is_partly_used else thresholds.LARGE_BYTES
    return (flow.origin.output_bytes or 0) >= min_bytes


def _flows_with_sizes(run: View) -> list[Flow]:
    """Return the flows by falling traffic, with an estimate for some of the sizes that the graph leaves open.

    If one tensor of unknown size takes most of a node's time for sending, the node's unexplained bytes are its bytes.
    """
    flows = run.profile.flows(run.training)
    for source in {flow.source for flow in flows}:
        tensor = _dominant_sent_tensor(run, source)
        own = [flow for flow in flows if flow.source == source]
        unsized = [flow for flow in own if flow.tensor == tensor and flow.origin.output_bytes is None]
        unexplained = run.rate(source, "tx_bytes", run.training) - sum(flow.bytes_per_second for flow in own)
        if unsized and unexplained > 0:
            size = round(unexplained / sum(flow.per_second for flow in unsized))
            for flow in unsized:
                flows[flows.index(flow)] = flow._replace(origin=flow.origin.model_copy(update={"output_bytes": size}))
    return sorted(flows, key=lambda flow: flow.bytes_per_second, reverse=True)


def _dominant_sent_tensor(run: View, name: str) -> str | None:
    """Return the tensor that took nearly all of a node's time for sending, if one did."""
    seconds: dict[str, float] = defaultdict(float)
    for trace in run.profile.traces(name, run.training):
        for op in trace.ops:
            if op.op == "_Send" or op.op.startswith("Collective"):
                tensor = re.sub(r"/_\d+$", "", op.name)  # a _Send is named after its input, as in "kernel/read/_12"
                seconds[tensor] += op.seconds
    if not seconds:
        return None
    slowest = max(seconds, key=lambda tensor: seconds[tensor])
    return slowest if seconds[slowest] >= thresholds.SOLE_SHARE * sum(seconds.values()) else None


def _large_arguments_or_results(run: View, compute: float) -> Iterator[Candidate]:
    """Find large arguments or results of a step. No op sends those, so they show only in the chief's counters."""
    if run.launch_mode != "chief" or not run.calls_per_second:
        return
    span = run.training
    for chief in run.nodes("trainer"):
        received = run.rate(chief, "rx_bytes", span)
        sent = run.rate(chief, "tx_bytes", span)
        rate = max(received, sent)
        step_bytes = rate / run.calls_per_second
        if not (rate >= thresholds.LARGE_BYTES_PER_SECOND and step_bytes >= thresholds.LARGE_BYTES / 2):
            continue
        if received > sent:
            verb = "receives"
            advice = "Return only small results from a step, and read large variables less often."
        else:
            verb = "sends"
            advice = "Do not feed each step its data from the chief. Give each worker a dataset of its own."
        evidence = (
            f"The chief {verb} {format_bytes(step_bytes)} for each step of a worker ({format_bytes(rate)}/s), while no "
            f"worker computes over {compute:.0%} of the time."
        )
        line = run.profile.hottest_line(chief, span, {"fetch", "step", "eager"}, main=None)
        where = line.frame.where if line else None
        yield candidate(
            "large-transfer", chief, span, cost_share=1 - compute, evidence=evidence, advice=advice, where=where
        )
