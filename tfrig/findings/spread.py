"""Rules on how the work was spread over the workers."""

from collections.abc import Iterator
from statistics import median

from tfrig.common.cpuset import format_cpus
from tfrig.findings import thresholds as limits
from tfrig.findings.view import Suspect, View, suspect


def not_distributed(run: View) -> Iterator[Suspect]:
    if run.place == "chief" and run.workers and not run.busy_from(run.nodes("worker")):
        (chief,) = run.nodes("trainer")
        own = run.cpus(chief, run.whole)
        others = sum(run.cpus(name, run.whole) for name in run.workers + run.nodes("ps"))
        idle_overhead = limits.IDLE_NODE_CPUS * len(run.workers + run.nodes("ps"))
        if own >= limits.BUSY_CPUS and own >= limits.SOLE_SHARE * (own + others - idle_overhead):
            yield suspect(
                "not-distributed",
                chief,
                1 - 1 / (len(run.workers) + 1),
                run.whole,
                f"The work was not distributed: the chief used {own * run.whole.seconds:.1f} CPU seconds, and all "
                f"the other nodes together {others * run.whole.seconds:.1f}.",
                "Build the model under a tf.distribute strategy made from TF_CONFIG, and run its steps through that.",
            )
    use = {name: max(0.0, run.cpus(name, run.work) - limits.IDLE_NODE_CPUS) for name in run.workers}
    if len(use) > 1 and (top := max(use.values())) >= limits.BUSY_CPUS:
        share = top / sum(use.values())
        if share >= limits.SOLE_SHARE and not any(_throttled(run, name) for name in use):
            yield suspect(
                "not-distributed",
                max(use, key=use.__getitem__),
                1 - 1 / len(use),
                run.work,
                f"The work was not distributed: it used {share:.0%} of the {len(use)} workers' CPU time.",
                "Ops with no device all go to one task. Give each worker a replica of the model: use a "
                "tf.distribute strategy, or replica_device_setter with a worker_device for each.",
            )


def idle_worker(run: View) -> Iterator[Suspect]:
    use = {name: run.cpus(name, run.work) for name in run.workers}
    top = max(use.values(), default=0)
    for name, cpus in use.items():
        if (
            top >= limits.BUSY_CPUS
            and cpus - limits.IDLE_NODE_CPUS < limits.IDLE_RATIO * top
            and not _throttled(run, name)
        ):
            yield suspect(
                "idle-worker",
                name,
                max(limits.MIN_COST_SHARE, 0.9 / len(use)),  # a whole worker counts, among however many
                run.work,
                f"It used {cpus:.2f} CPUs over {run.work.seconds:.0f} s, while the busiest worker used {top:.2f}.",
                "Nothing was placed on it. Give it a replica, or use fewer --workers."
                if run.place
                else "An epoch has too few batches to go round. Lower --worker-batch-size, or use fewer --workers.",
            )


def straggler(run: View) -> Iterator[Suspect]:
    span, times = run.work, run.timeline.worker_times
    speeds = {name: time.examples / time.compute_seconds for name, time in times.items() if time.compute_seconds}
    for name in run.nodes("worker"):
        throttled, queued = (run.rate(name, field, span) for field in ("throttled_seconds", "queued_seconds"))
        if name in speeds and len(speeds) > 1:
            peers = median(speed for other, speed in speeds.items() if other != name)
            ratio = speeds[name] / peers
            evidence = f"It computed {speeds[name]:,.0f} examples/s, and the other workers {peers:,.0f}."
        elif run.place and name in run.workers and len(run.workers) > 1:
            ratio, evidence = _speed_from_samples(run, name)
        else:
            continue
        if not ratio < limits.SLOW_RATIO:
            continue
        if throttled >= limits.HELD_SHARE:
            quota = run.mean(name, "allowed_cpus", span)
            evidence += f" The cause is throttling: a quota of {quota:.2f} CPUs held it back"
            evidence += f" {min(1, throttled):.0%} of the time."
            advice = f"Lift the quota: raise cpus for worker in the Compose file, or `tfrig fault clear {name}`."
        elif queued >= limits.HELD_SHARE:
            evidence += f" It waited for a CPU {min(1, queued):.0%} of the time."
            advice = "Something else runs on its CPUs. Stop that, or choose others with --cpuset-cpus."
        else:
            advice = "Its CPU is slower or its work larger. Even out the work; --mode async lets the others go on."
        # In async the others go on. Otherwise they wait for it.
        alone = run.result.config.get("mode") == "async"
        cost = max(limits.MIN_COST_SHARE, (1 - ratio) / len(speeds)) if alone else 1 - ratio
        yield suspect("straggler", name, cost, span, evidence, advice)


def _speed_from_samples(run: View, name: str) -> tuple[float, str]:
    """A worker that is always running or ready to run, while its peers wait, is the one that they wait for."""
    span, others = run.work, [other for other in run.workers if other != name]

    def held(node: str) -> float:
        shares = (run.rate(node, field, span) for field in ("throttled_seconds", "queued_seconds"))
        return min(1.0, max([0.0, *(share for share in shares if share > 0)]))

    peers = median(run.load(other, span) for other in others)
    evidence = f"It used {run.load(name, span):.0%} of its allowance, and the other workers {peers:.0%} of theirs."
    if _throttled(run, name) and not all(_throttled(run, other) for other in others):
        return run.mean(name, "allowed_cpus", span) / max(run.mean(o, "allowed_cpus", span) for o in others), evidence
    wanted = [min(1.0, run.load(other, span) + held(other)) for other in others]
    if run.load(name, span) + held(name) >= limits.SATURATED and peers >= limits.IDLE_RATIO:
        return max(wanted), evidence
    return 1.0, evidence


def shared_cores(run: View) -> Iterator[Suspect]:
    """Only among workers. A ps and a trainer that share their cores run while those workers wait for them."""
    sets = {node.name: set(node.cpus or ()) for node in run.result.nodes if node.name in run.workers}
    queued = {name: run.rate(name, "queued_seconds", run.work) for name in sets}
    busy = [name for name in sets if queued[name] >= limits.HELD_SHARE]
    sharing = {name: [other for other in busy if other != name and sets[other] & sets[name]] for name in busy}
    if crowded := [name for name in busy if len(sharing[name]) >= len(sets[name]) > 0]:
        worst, pool = max(crowded, key=queued.__getitem__), set().union(*sets.values())
        # Workers on different machines have the same CPU numbers.
        if "cluster_spec" not in run.result.config:
            yield suspect(
                "shared-cores",
                worst,
                min(0.5, queued[worst]),
                run.work,
                f"It shares CPU {format_cpus(sets[worst])} with {', '.join(sharing[worst])}, and its threads queued "
                f"for {queued[worst] * run.work.seconds:.1f} s within {run.work.seconds:.1f} s.",
                f"More workers than cores add no speed. Use --workers {len(pool)}, or a wider --cpuset-cpus.",
            )


def _throttled(run: View, name: str) -> bool:
    return run.rate(name, "throttled_seconds", run.work) >= limits.HELD_SHARE
