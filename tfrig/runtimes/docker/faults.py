"""`tfrig fault`: injecting faults into containers. Only those with this project's labels can be reached."""

from contextlib import suppress
from datetime import datetime
from typing import Any

import docker

from tfrig.common.errors import InputError
from tfrig.host.console import say_if_slow
from tfrig.runs.folders import add_note
from tfrig.runtimes.docker.containers import Container, await_healthy, project_filter
from tfrig.runtimes.docker.networks import online_networks
from tfrig.runtimes.docker.stack import Stack
from tfrig.runtimes.inspection import find_node
from tfrig.runtimes.polling import attempts

SLOW_CPUS = 1 / 3
_PERIOD_MICROSECONDS = 100_000
OUTCOMES = {
    "kill": "was killed",
    "pause": "was paused",
    "disconnect": "was disconnected from the network",
    "slow": "was slowed to a third of a CPU",
    "clear": "was cleared of faults",
}
#: The next health check must be at least this far off, or half of its interval.
MARGIN_SECONDS = 2.0
#: Past its interval and this, a health check is no longer starting: it waits for the node.
LATE_SECONDS = 10.0
_DOCKERS_INTERVAL_SECONDS = 30.0


def apply_fault(stack: Stack, kind: str, name: str) -> str:
    """Inject or clear a fault, record it in the active run, and return a sentence that says what was done."""
    if kind not in OUTCOMES:
        raise InputError(f"There is no fault {kind!r}. Choose {', '.join(OUTCOMES)}.")
    node = find_node(stack.containers(), name, stack.project.name)
    api = stack.client.api
    if kind != "clear" and node.state not in ("running", "paused"):
        raise InputError(f"{node.name} is not running. Start it with `tfrig fault clear {node.name}`.")
    sentence = f"{node.name} {OUTCOMES[kind]}."
    if kind == "pause" and node.state != "paused":  # before the event, since it may wait for a few seconds
        with say_if_slow(f"Waiting for the current health check of {node.name} to end."):
            pause(stack.client, node.id)
    if run := stack.project.active_run():
        add_note(run, f"fault-{kind}", node.name, sentence)

    if kind == "kill":
        api.kill(node.id)
    elif kind == "disconnect":
        for network in node.networks:
            api.disconnect_container_from_network(node.id, network)
    elif kind == "slow":
        _set_quota(stack, node, SLOW_CPUS)
    elif kind == "clear":
        _clear(stack, node)
    return sentence


def _clear(stack: Stack, node: Container) -> None:
    api = stack.client.api
    if node.state == "paused":
        api.unpause(node.id)
    _set_quota(stack, node, None)
    if not node.networks:
        for network in api.networks(filters=project_filter(stack.project.name)):
            # Without its service's name again, the trainer would never find it.
            api.connect_container_to_network(node.id, network["Id"], aliases=[node.role])
        for network in online_networks(stack.client, stack.project.name):
            api.connect_container_to_network(node.id, network["Id"])
    if node.state in ("exited", "created"):
        api.start(node.id)
    if node.role != "trainer":
        with say_if_slow(f"Waiting for {node.name} to answer."):
            await_healthy(stack.client, stack.project.name, {node.id})


def _set_quota(stack: Stack, node: Container, cpus: float | None) -> None:
    """Limit a container to a number of CPUs, or lift the limit if that is None."""
    api = stack.client.api
    limits: dict[str, Any] = api.inspect_container(node.id)["HostConfig"]
    if limits["NanoCpus"]:  # set by `--cpus`, which excludes a quota, cannot be unset, and which the SDK lacks
        update = {"NanoCpus": int((cpus or stack.client.info()["NCPU"]) * 1e9)}
        api._raise_for_status(api._post_json(api._url("/containers/{0}/update", node.id), data=update))
    elif cpus:
        api.update_container(node.id, cpu_period=_PERIOD_MICROSECONDS, cpu_quota=int(cpus * _PERIOD_MICROSECONDS))
    elif limits["CpuQuota"] > 0:
        api.update_container(node.id, cpu_quota=-1)


def pause(client: docker.DockerClient, container: str) -> None:
    """Pause a container at a moment when the engine is not starting a process in it, such as a health check.

    A pause would freeze that process too. The engine then waits for it, and every later call on the container waits
    behind it, `docker unpause` included.
    """
    settings = client.api.inspect_container(container)["Config"].get("Healthcheck") or {}
    interval_seconds = settings.get("Interval", 0) / 1e9 or _DOCKERS_INTERVAL_SECONDS
    for _ in attempts(interval_seconds + LATE_SECONDS, interval_seconds=0.02):
        details = client.api.inspect_container(container)
        if not _is_starting_a_process(client, details) and not _check_is_due(client, details, interval_seconds):
            break
    client.api.pause(container)


def _is_starting_a_process(client: docker.DockerClient, details: dict[str, Any]) -> bool:
    for name in details["ExecIDs"] or ():
        with suppress(docker.errors.NotFound):  # it has ended
            process = client.api.exec_inspect(name)
            if process["ExitCode"] is None and not process["Pid"]:
                return True
    return False


def _check_is_due(client: docker.DockerClient, details: dict[str, Any], interval_seconds: float) -> bool:
    """Return whether a health check is about to start. Its interval counts from the end of the last one."""
    state = details["State"]
    if not state.get("Health"):
        return False
    times = [state["StartedAt"], *(check["End"] for check in state["Health"]["Log"] or ())]
    last_check = max(map(datetime.fromisoformat, times))
    now = datetime.fromisoformat(client.info()["SystemTime"])  # the engine's clock need not be this machine's
    margin_seconds = min(MARGIN_SECONDS, interval_seconds / 2)
    return (now - last_check).total_seconds() > interval_seconds - margin_seconds
