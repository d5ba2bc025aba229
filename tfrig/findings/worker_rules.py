"""Rules on how the work is spread over the workers.

They are not-distributed, idle-worker, workers-take-turns, straggler and shared-cores.
"""

import math
from collections.abc import Iterator
from statistics import median

from tfrig.common.cpuset import format_cpus
from tfrig.common.profile import covered
from tfrig.common.result import Finding
from tfrig.common.steps import is_synchronous
from tfrig.common.text import listed
from tfrig.findings import thresholds
from tfrig.findings.script_profile import Line, Span, traced_seconds
from tfrig.findings.step_time import shares_by_worker
from tfrig.findings.view import Candidate, View, candidate

_SCHEDULE_MANY_ADVICE = "Schedule many steps, then call join() once, and fetch the results after that."
_NO_SESSION_ADVICE = (
    "It never finished starting. In TensorFlow 1, a worker that finds the variables uninitialised retries only "
    "after 30 s, and a session waits for every task unless it has device_filters. Train for longer, or start it after "
    "the chief."
)


def _runs_own_steps(run: View, name: str) -> bool:
    """Return whether a worker's script runs steps, however little CPU it needs while it waits for another worker."""
    if name in run.profile.steps:
        return True
    if name not in run.profile.scripts:
        return False
    return run.profile.ran_ops(name) or bool(run.profile.stepping_line(name, run.work))


def _connecting_line(run: View, name: str) -> Line | None:
    """Return the line at which a worker's script kept waiting for its session while the others trained, if it did."""
    line = run.profile.hottest_line(name, run.work, {"connect"})
    return line if line and line.share.value >= thresholds.ONLY_WAITS_SHARE else None


def _cpu_use_is_training(run: View, name: str) -> bool:
    """Return false if traces show that a busy worker ran no steps, as when a session's master sets up the graph."""
    if not run.profile.covers_work or not run.timeline.profile.traces:
        return True
    traces = run.profile.traces(name, run.work)
    if sum(trace.compute_seconds for trace in traces) > thresholds.LITTLE_COMPUTE * traced_seconds(traces):
        return True
    return any(cost.task == name and cost.count >= thresholds.STEP_RUNS for cost in run.timeline.ops)


# ---- not-distributed


def not_distributed(run: View) -> Iterator[Candidate]:
    """Find work that was all done by one node, or by workers that never exchanged anything."""
    yield from _all_on_the_chief(run)
    yield from list(unconnected_copies(run)) or _independent_workers(run)
    yield from _all_on_one_worker(run)


def _all_on_the_chief(run: View) -> Iterator[Candidate]:
    if run.launch_mode != "chief" or not run.workers:
        return
    (chief,) = run.nodes("trainer")
    servers = run.workers + run.nodes("ps")
    if run.profile.covers_work and _trains_on_the_chief(run, chief):
        span = run.training
        others = run.workers  # a ps that only serves the chief's variables does none of the work
    elif _never_uses_the_cluster(run, chief):
        span = run.whole
        others = servers
    else:
        return
    chief_cpus = run.cpus(chief, span)
    other_cpus = sum(run.cpus(name, span) for name in others)
    working_cpus = chief_cpus + other_cpus - thresholds.IDLE_NODE_CPUS * len(servers)
    if chief_cpus >= thresholds.BUSY_CPUS and chief_cpus >= thresholds.SOLE_SHARE * working_cpus:
        who = "the workers" if others == run.workers else "all the other nodes"
        yield candidate(
            "not-distributed",
            chief,
            span,
            cost_share=1 - 1 / (len(run.workers) + 1),
            evidence=f"The work was not distributed: the chief used {chief_cpus * span.seconds:.1f} CPU seconds, and "
            f"{who} together {other_cpus * span.seconds:.1f}.",
            advice="Build the model under a tf.distribute strategy made from TF_CONFIG, and run its steps through "
            "that strategy.",
            where=run.profile.stepping_line(chief, span),
        )


def _trains_on_the_chief(run: View, chief: str) -> bool:
    """Return whether the op traces show steps on the chief, and none on any worker."""
    stats = run.profile.step_stats(chief, run.training)
    if not stats or run.training.seconds < thresholds.MIN_SECONDS:
        return False
    if any(run.profile.ran_ops(name) for name in run.workers):
        return False
    return stats.compute_share > thresholds.LITTLE_COMPUTE or run.profile.updates_variables(chief)


def _never_uses_the_cluster(run: View, chief: str) -> bool:
    if run.result.status == "failed" or run.hang:
        return False  # it may only not have got that far
    if run.busy_starts(run.nodes("worker")):
        return False
    if not run.profile.covers_work:
        return True
    if any(cost.task != chief for cost in run.timeline.ops) or run.profile.lines(chief, run.whole, {"connect"}):
        return False
    # Without an op trace, the few stack samples of a short script can all miss its calls to the cluster.
    needed_seconds = thresholds.MIN_COST_SECONDS if run.timeline.profile.traces else thresholds.MIN_SECONDS
    return run.profile.after_start.seconds >= needed_seconds


def unconnected_copies(run: View) -> Iterator[Candidate]:
    """Find copies of a script that all use TensorFlow, and of which none starts a server or joins a cluster."""
    evidence = run.timeline.profile.evidence
    workers = [name for name in run.nodes("worker") if name in evidence and evidence[name].imports]
    if len(workers) < 2 or run.result.status == "failed" or any(copy.connections for copy in evidence.values()):
        return
    if any(log.is_synchronous for log in run.timeline.profile.steps.values()):  # by other means, as Horovod is
        return
    if run.result.status != "finished" and not all(evidence[name].first_calls for name in workers):
        return  # it may only not have got that far
    advice = (
        "If the script reads its task from flags or variables, and not from TF_CONFIG, set them with placeholders: "
        "{task.job}, {task.index}, {cluster.ps}, {cluster.worker}, {cluster.chief} and {cluster.workers}, as in "
        "`-- --job_name={task.job} --task_index={task.index}` or `-e DTENSOR_JOBS={cluster.worker}`."
    )
    if run.launch_mode == "workers":
        advice += " Otherwise create a MultiWorkerMirroredStrategy first, and build the model inside strategy.scope()."
    first_calls = evidence[workers[0]].first_calls
    finding = Finding(
        code="not-distributed",
        node=workers[0],
        evidence=f"The workers never connected: {listed(workers)} each ran alone, and none started a TensorFlow "
        "server.",
        advice=advice,
        where=first_calls[0].line.where if first_calls and first_calls[0].line else None,
    )
    yield Candidate(finding, math.inf, run.whole)


def _independent_workers(run: View) -> Iterator[Candidate]:
    """Find workers that each train a model of their own."""
    span = run.training
    workers = [name for name in run.workers if name in run.profile.scripts and run.profile.updates_variables(name)]
    if len(workers) < 2 or any(trace.transfers for name in workers for trace in run.profile.traces(name, span)):
        return
    # Traces may miss an exchange that comes only after many steps. Byte counters do not.
    received = max(run.rate(name, "rx_bytes", span) for name in workers)
    if math.isnan(received):
        exchanged = any(trace.transfers for trace in run.timeline.profile.traces)
    else:
        exchanged = received >= thresholds.HEARTBEAT_BYTES_PER_SECOND
    if not exchanged:
        yield candidate(
            "not-distributed",
            workers[0],
            span,
            cost_share=1 - 1 / len(workers),
            evidence=f"The work was not distributed: {listed(workers)} each trained a model of its own for "
            f"{span.seconds:.0f} s, and they exchanged nothing.",
            advice="Create a MultiWorkerMirroredStrategy first, and build and compile the model inside "
            "strategy.scope().",
            where=run.profile.stepping_line(workers[0], span),
        )


def _all_on_one_worker(run: View) -> Iterator[Candidate]:
    if len(run.workers) < 2:
        return
    cpus = {name: max(0.0, run.cpus(name, run.work) - thresholds.IDLE_NODE_CPUS) for name in run.workers}
    busiest = max(cpus, key=lambda name: cpus[name])
    if cpus[busiest] < thresholds.BUSY_CPUS:
        return
    share = cpus[busiest] / sum(cpus.values())
    if share < thresholds.SOLE_SHARE or not _cpu_use_is_training(run, busiest):
        return
    taking_part = [name for name in run.workers if _runs_own_steps(run, name) or _connecting_line(run, name)]
    if len(taking_part) > 1 or any(run.is_throttled(name, run.work) for name in run.workers):
        return
    yield candidate(
        "not-distributed",
        busiest,
        run.work,
        cost_share=1 - 1 / len(cpus),
        evidence=f"The work was not distributed: this worker used {share:.0%} of the {len(cpus)} workers' CPU time.",
        advice="Ops with no device all go to one task. Give each worker a replica of the model: use a "
        "tf.distribute strategy, or replica_device_setter with a worker_device for each.",
    )


# ---- idle-worker


def idle_worker(run: View) -> Iterator[Candidate]:
    """Find workers that do next to nothing while another task works."""
    if without_session := [found for name in run.workers if (found := _without_session(run, name))]:
        first, *others = without_session
        if others:
            first.finding.evidence += f" So did {listed([other.finding.node or '' for other in others])}."
        yield first
        return
    yield from _steps_that_run_elsewhere(run)
    cpus_by_worker = {name: run.cpus(name, run.work) for name in run.workers}
    most = max((cpus for name, cpus in cpus_by_worker.items() if _cpu_use_is_training(run, name)), default=0)
    if not most >= thresholds.BUSY_CPUS:
        return
    for name, cpus in cpus_by_worker.items():
        is_idle = cpus - thresholds.IDLE_NODE_CPUS < thresholds.IDLE_RATIO * most
        if not is_idle or run.is_throttled(name, run.work) or _runs_own_steps(run, name):
            continue
        line = _connecting_line(run, name)
        if line:
            advice = _NO_SESSION_ADVICE
        elif run.launch_mode:
            advice = "No ops were placed on it. Give it a replica of the model, or use fewer --workers."
        else:
            advice = "An epoch has too few batches for all workers. Lower --worker-batch-size, or use fewer --workers."
        yield candidate(
            "idle-worker",
            name,
            run.work,
            # A whole worker is always worth reporting, however many there are.
            cost_share=max(thresholds.MIN_COST_SHARE, 0.9 / len(run.workers)),
            evidence=f"This worker used {cpus:.2f} CPUs over {run.work.seconds:.0f} s, while the busiest worker used "
            f"{most:.2f}.",
            advice=advice,
            where=line.frame.where if line else None,
        )


def _steps_that_run_elsewhere(run: View) -> Iterator[Candidate]:
    """Find a worker whose script takes steps although it runs none of their ops, while another worker computes."""
    if is_synchronous(run.profile.steps.values()):
        return
    by_worker = shares_by_worker(run)
    busiest = max(by_worker, key=lambda name: by_worker[name].compute, default=None)
    if not busiest or by_worker[busiest].compute < thresholds.WAITING:
        return
    for name in set(run.workers) & set(by_worker) & set(run.profile.steps):
        span = run.profile.training_of(name)
        is_idle = run.cpus(name, span) < thresholds.IDLE_RATIO * run.cpus(busiest, span)
        if is_idle and not run.profile.ran_ops(name) and not run.is_throttled(name, span):
            yield candidate(
                "idle-worker",
                name,
                span,
                cost_share=max(thresholds.MIN_COST_SHARE, 0.9 / len(run.workers)),
                evidence=f"This worker's script takes steps, but none of their ops ran on it, while {busiest} computed "
                f"{by_worker[busiest].compute:.0%} of the time.",
                advice="Place each replica on its own task: give replica_device_setter a worker_device with that "
                "task's index.",
                where=run.profile.stepping_line(name, span),
            )


def _without_session(run: View, name: str) -> Candidate | None:
    """Find a worker that waited for its session during most of the other tasks' steps."""
    if not run.profile.steps:
        return None
    own = run.profile.steps.get(name)
    absent = Span(run.training.start, own.first.at if own else run.training.end)
    line = run.profile.hottest_line(name, absent, {"connect"})
    is_mostly_absent = absent.seconds >= thresholds.BOUND_SHARE * run.training.seconds
    if not line or line.share.value < thresholds.ONLY_WAITS_SHARE or not is_mostly_absent:
        return None
    return candidate(
        "idle-worker",
        name,
        absent,
        cost_share=max(thresholds.MIN_COST_SHARE, 0.9 / len(run.workers)),
        evidence=f"This worker waited for its session at {line.frame.where} (`{line.frame.source}`) during "
        f"{absent.seconds:.0f} s of the {run.training.seconds:.0f} s in which other tasks trained.",
        advice=_NO_SESSION_ADVICE,
        where=line.frame.where,
    )


# ---- workers-take-turns


def workers_take_turns(run: View) -> Iterator[Candidate]:
    """Find a chief that gives only one worker a step at a time."""
    workers = len(run.workers)
    if run.launch_mode not in ("chief", "all") or workers < 2:
        return
    span = run.training
    for chief in run.nodes("trainer"):
        stats = run.profile.step_stats(chief, span, min_steps=3)
        fetch = run.profile.hottest_line(chief, span, {"fetch"})
        if fetch and stats and stats.per_second:  # a ClusterCoordinator, whose own trace shows every step under way
            waiting = min(stats.step_share, run.profile.share(chief, span, {"fetch"}).value)
            if stats.concurrency >= thresholds.ONE_AT_A_TIME or waiting < thresholds.BOUND_SHARE:
                continue
            where: str | None = fetch.frame.where
            evidence = (
                f"The chief waits for each step at {where} (`{fetch.frame.source}`) before it schedules the next, so "
                f"only one of the {workers} workers works at a time."
            )
        else:
            concurrency = _compute_concurrency(run)
            if concurrency is None or concurrency >= thresholds.ONE_AT_A_TIME:
                continue
            where = run.profile.stepping_line(chief, span)
            evidence = f"On average, only {concurrency:.2f} of the {workers} workers computed at the same time."
        if fetch:
            advice = _SCHEDULE_MANY_ADVICE
        else:
            advice = "Run all the replicas' steps in one session.run, or each from a thread or a process of its own."
        yield candidate(
            "workers-take-turns", chief, span, cost_share=1 - 1 / workers, evidence=evidence, advice=advice, where=where
        )


def _compute_concurrency(run: View) -> float | None:
    """Return how many workers compute while any does. Return None if they are mostly idle, or only one computes."""
    all_intervals = []
    busy_seconds = []
    longest_traced = 0.0
    for name in run.workers:
        traces = run.profile.traces(name, run.training)
        intervals = [(trace.start + start, trace.start + end) for trace in traces for start, end in trace.busy]
        all_intervals += intervals
        busy_seconds.append(covered(intervals))
        longest_traced = max(longest_traced, traced_seconds(traces))
    any_busy_seconds = covered(all_intervals)
    if longest_traced < thresholds.MIN_TRACED_SECONDS or any_busy_seconds < thresholds.BOUND_SHARE * longest_traced:
        return None
    *_, second_most, most = sorted(busy_seconds)
    if second_most < most / 4:
        return None
    return sum(busy_seconds) / any_busy_seconds


# ---- straggler and shared-cores


def straggler(run: View) -> Iterator[Candidate]:
    """Find workers that are much slower than their peers."""
    times = run.timeline.worker_times
    speeds = {name: time.examples / time.compute_seconds for name, time in times.items() if time.compute_seconds}
    for name in run.nodes("worker"):
        if name in speeds and len(speeds) > 1:
            peer_speed = median(speed for other, speed in speeds.items() if other != name)
            ratio = speeds[name] / peer_speed
            evidence = f"This worker computed {speeds[name]:,.0f} examples/s, and the other workers {peer_speed:,.0f}."
        elif run.launch_mode and name in run.workers and len(run.workers) > 1:
            ratio, evidence = min(_speed_ratio_from_counters(run, name), _speed_ratio_from_waits(run, name))
        else:
            continue
        if not ratio < thresholds.SLOW_RATIO:
            continue

        throttled = run.rate(name, "throttled_seconds", run.work)
        queued = run.rate(name, "queued_seconds", run.work)
        if throttled >= thresholds.STALLED_SHARE:
            evidence += (
                f" The cause is throttling: a quota of {run.allowed_cpus(name, run.work):.2f} CPUs held it back "
                f"{min(1, throttled):.0%} of the time."
            )
            advice = f"Raise cpus for worker in the Compose file, or run `tfrig fault clear {name}`."
        elif queued >= thresholds.STALLED_SHARE:
            evidence += f" It waited for a CPU {min(1, queued):.0%} of the time."
            advice = "Something else runs on its CPUs. Stop that, or choose others with --cpuset-cpus."
        else:
            advice = "Its CPU is slower or its work larger. Even out the work"
            advice += (
                ", such as the sizes of the batches." if run.launch_mode else "; --mode async lets the others go on."
            )

        cost_share = 1 - ratio
        if run.result.config.get("mode") == "async":  # the other workers do not wait for it
            cost_share = max(thresholds.MIN_COST_SHARE, cost_share / len(speeds))
        yield candidate("straggler", name, run.work, cost_share=cost_share, evidence=evidence, advice=advice)


def _speed_ratio_from_counters(run: View, name: str) -> tuple[float, str]:
    """Estimate a worker's speed over its peers' from its CPU use. Add the evidence."""
    span = run.work
    peers = [other for other in run.workers if other != name]
    peer_load = median(run.load(peer, span) for peer in peers)
    load = run.load(name, span)
    evidence = f"This worker used {load:.0%} of its available CPU, and the other workers {peer_load:.0%} of theirs."
    if run.is_throttled(name, span) and not all(run.is_throttled(peer, span) for peer in peers):
        ratio = run.allowed_cpus(name, span) / max(run.allowed_cpus(peer, span) for peer in peers)
    elif _runnable_share(run, name) >= thresholds.SATURATED and peer_load >= thresholds.IDLE_RATIO:
        # This worker never waits, so it sets the speed. Its peers do the same work in a part of the time.
        ratio = max(min(1.0, _runnable_share(run, peer)) for peer in peers)
    else:
        ratio = 1.0
    return ratio, evidence


def _speed_ratio_from_waits(run: View, name: str) -> tuple[float, str]:
    """Return a synchronous worker's speed over its peers', from how long they wait for it. Add the evidence."""
    by_worker = shares_by_worker(run)
    if not is_synchronous(run.profile.steps.values()) or name not in by_worker or len(by_worker) < 2:
        return 1, ""
    own = by_worker[name]
    peers_wait = median(shares.waiting for other, shares in by_worker.items() if other != name)
    if own.waiting or own.compute < thresholds.WAITING:
        return 1, ""
    evidence = (
        f"This worker computed for {own.compute:.0%} of each step, and the others waited for it for {peers_wait:.0%}."
    )
    return max(0, own.compute - peers_wait) / own.compute, evidence


def _runnable_share(run: View, name: str) -> float:
    """Return a worker's load, plus the share of the time in which its quota or the run queue stalled it."""
    stalls = [run.rate(name, field, run.work) for field in ("throttled_seconds", "queued_seconds")]
    stalled = max((share for share in stalls if share > 0), default=0.0)
    return run.load(name, run.work) + min(1.0, stalled)


def shared_cores(run: View) -> Iterator[Candidate]:
    """Find more busy workers than cores on one CPU set.

    A ps or the trainer on those cores does not count, since it runs while the workers wait for it.
    """
    if run.remote:  # equal CPU numbers may be on different machines
        return
    cpus = {node.name: set(node.cpus or ()) for node in run.result.nodes if node.name in run.workers}
    queued = {name: run.rate(name, "queued_seconds", run.work) for name in cpus}
    queuing = [name for name in cpus if queued[name] >= thresholds.STALLED_SHARE]
    rivals = {name: [other for other in queuing if other != name and cpus[other] & cpus[name]] for name in queuing}
    crowded = [name for name in queuing if cpus[name] and len(rivals[name]) >= len(cpus[name])]
    if not crowded:
        return
    worst = max(crowded, key=lambda name: queued[name])
    all_cpus = set().union(*cpus.values())
    yield candidate(
        "shared-cores",
        worst,
        run.work,
        cost_share=min(0.5, queued[worst]),
        evidence=f"This worker shares CPU {format_cpus(cpus[worst])} with {', '.join(rivals[worst])}, and its threads "
        f"waited for a CPU for {queued[worst] * run.work.seconds:.1f} s within {run.work.seconds:.1f} s.",
        advice=f"More workers than cores add no speed. Use --workers {len(all_cpus)}, or a wider --cpuset-cpus.",
    )
