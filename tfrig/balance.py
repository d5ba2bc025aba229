"""Whether the workers are at work, and whether they shared it evenly."""

from tfrig.common.job import Live
from tfrig.common.record import Result
from tfrig.common.timeline import cpu_use
from tfrig.tables import node_table, work_by_worker

#: A script's worker is busy when it used this much of a CPU in both halves of the last second.
BUSY_CPUS = 0.1


def assert_balanced(result: Result, tolerance: float = 0.25) -> None:
    """Raise AssertionError unless each worker's work is within ``tolerance`` of an even share.

    Work is examples for a training run, and CPU seconds for a script. The message has the table of nodes.
    """
    __tracebackhide__ = True
    work = work_by_worker(result)
    total = sum(amount or 0 for amount in work.values())
    if not total:
        raise AssertionError(f"No work was measured on any worker.\n{node_table(result)}")
    even = 1 / len(work)
    shares = {name: (amount or 0) / total for name, amount in work.items()}
    if uneven := [f"{name} did {share:.0%}" for name, share in shares.items() if abs(share / even - 1) > tolerance]:
        raise AssertionError(f"The load was uneven: {', '.join(uneven)}, not about {even:.0%}.\n{node_table(result)}")


def busy_workers(live: Live) -> list[str]:
    """The workers' names if all are at work now, else nothing."""
    workers = [node for node in live.result.nodes if node.role == "worker"]
    if live.result.setup_seconds is None or len(workers) < live.result.config["workers"]:
        return []

    def is_computing(name: str) -> bool:
        recent = [sample for sample in live.recent[name] if sample.seconds > (live.result.setup_seconds or 0)]
        uses = [cpu_use(recent[i : i + 2]) or 0 for i in range(len(recent) - 1)]
        return len(uses) >= 2 and min(uses) >= BUSY_CPUS

    busy = all(node.examples if live.total_examples else is_computing(node.name) for node in workers)
    return [node.name for node in workers] if busy else []
