"""Asking every task of a script where it is."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from typing import Any

from tfrig.common.stacks import Position, Snapshot
from tfrig_trainer.scripts.task import Task

#: A node that is paused or cut off does not hold up what the others say.
ANSWER_SECONDS = 6.0
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]", "0.0.0.0")


def take_snapshot(tasks: Sequence[Task], seconds: float) -> Snapshot:
    calls = [task.node.inspect(position=True) for task in tasks]
    wait(calls, ANSWER_SECONDS)
    positions = []
    for task, call in zip(tasks, calls, strict=True):
        position = (call.done() and call.result().position) or Position(detail="its node did not answer")
        if loss := task.node.failure():
            detail = "" if task.node.exit_code() == 0 else loss.reason
            position = Position(state="unknown" if task.node.lost else "ended", detail=detail)
        position.node, position.task = task.name, task.address and f"{task.job} {task.index}"
        positions.append(position)
    given = {task.address: position for task, position in zip(tasks, positions, strict=True) if task.address}
    return Snapshot(seconds=seconds, reason="request", positions=positions, absent=dict(_absent(given, positions)))


def _absent(given: dict[str, Position], positions: list[Position]) -> Iterator[tuple[str, str]]:
    """Told from the ports that the tasks listen on. No address is dialled, since a script may name any."""
    on_one_host = all(address.rpartition(":")[0] in _LOOPBACK for address in given)
    for position in positions:
        activity = position.main and position.main.activity
        connects = activity in ("mirror", "connect")
        # A session connects in its first step. Where no task serves, a step waits for something else.
        if not (connects or (activity in ("variables", "step") and any(other.listening for other in positions))):
            continue
        listed = _tasks_of(position.own_tf_config) or {p.task or "": address for address, p in given.items()}
        for task, address in listed.items():
            host, _, port = address.removeprefix("grpc://").rpartition(":")
            if task == position.task or (task == "chief 0" and address in given):  # a chief needs no server
                continue
            if address in given:
                hosts = [given[address]]
            else:
                hosts = (positions if on_one_host else [position]) if host in _LOOPBACK else []
            if not connects and any(other.finished for other in hosts):
                continue
            if not any(other.state == "unknown" or port in map(str, other.listening) for other in hosts):
                yield task, address[:200]


def _tasks_of(tf_config: str | None) -> dict[str, str]:
    try:
        cluster: dict[str, Any] = json.loads(tf_config or "")["cluster"]
        return {
            f"{job} {index}": str(address)
            for job, tasks in cluster.items()
            for index, address in (tasks.items() if isinstance(tasks, dict) else enumerate(tasks))
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}
