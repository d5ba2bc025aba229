"""A project's containers: listing, pinning and starting them, and waiting until they answer.

They are found by their labels, since names and numbers differ between Compose versions.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import docker

from tfrig.common.cpuset import format_cpus, parse_cpus
from tfrig.common.errors import InputError, TfrigError
from tfrig.common.protocol import AgentStatus
from tfrig.common.result import Role
from tfrig.common.service_api import RELAY_MODULE
from tfrig.host.console import say, say_if_slow
from tfrig.plan.compose_file import OWNER_LABEL
from tfrig.plan.hardware import CpuPlan, assign_cpu_sets, describe_sharing
from tfrig.runtimes.polling import attempts
from tfrig.runtimes.tunnel import Endpoint

PROJECT_LABEL = "com.docker.compose.project"
#: Marks a container that runs the user's image, with tfrig's Python mounted into it.
OWN_IMAGE_LABEL = "tfrig.packed-python"
#: How long the nodes have to become healthy: this much, and more for each, as they share the CPUs.
HEALTHY_SECONDS = 60
HEALTHY_SECONDS_PER_NODE = 15
ASK_SECONDS = 10


@dataclass(frozen=True)
class Container:
    """A ps, worker or trainer container, as Docker listed it."""

    id: str
    name: str
    role: Role
    number: int
    state: str  # Docker's: created, running, paused, exited and so on
    summary: str  # such as "Up 2 minutes (healthy)"
    networks: tuple[str, ...]
    has_own_image: bool = False

    @property
    def endpoint(self) -> Endpoint:
        """The way to a trainer's service."""
        python = ["python"]
        if self.has_own_image:
            from tfrig.environments.interpreter import PYTHON  # late, to keep image building out of `tfrig status`

            python = PYTHON
        return Endpoint(command=["docker", "exec", "--interactive", self.id, *python, "-m", RELAY_MODULE])

    @property
    def health(self) -> str:
        if self.state != "running":
            return self.state
        if not self.networks:
            return "disconnected"
        for word in ("unhealthy", "healthy", "starting"):
            if word in self.summary:
                return word
        return "running"


def list_containers(client: docker.DockerClient, project: str) -> list[Container]:
    """Return the project's ps, workers and trainer, in that order. Raise if any container belongs to someone else."""
    containers = []
    for entry in client.api.containers(all=True, filters=project_filter(project)):
        name = container_name(entry)
        labels = entry["Labels"]
        owner = labels.get(OWNER_LABEL)
        if owner not in ("", str(os.getuid())):
            whose = "another product" if owner is None else f"the user with uid {owner}"
            raise InputError(
                f"The project name {project} is taken: its container {name} belongs to {whose}. "
                "Choose another name with -p or TFRIG_PROJECT."
            )
        role = labels.get("com.docker.compose.service")
        if role in ("ps", "worker", "trainer"):
            container = Container(
                id=entry["Id"],
                name=name,
                role=role,
                number=int(labels.get("com.docker.compose.container-number") or 0),
                state=entry["State"],
                summary=entry["Status"],
                networks=tuple(entry["NetworkSettings"]["Networks"] or ()),
                has_own_image=OWN_IMAGE_LABEL in labels,
            )
            containers.append(container)
    return sorted(containers, key=lambda container: (container.role == "trainer", container.role, container.number))


def list_nodes(client: docker.DockerClient, project: str) -> list[Container]:
    """Return the project's ps and workers, without the trainer."""
    return [container for container in list_containers(client, project) if container.role != "trainer"]


def project_filter(project: str) -> dict[str, Any]:
    """Return the API filter for the containers or networks that Compose made for a project."""
    return {"label": f"{PROJECT_LABEL}={project}"}


def container_name(entry: Mapping[str, Any]) -> str:
    """Return the name in an entry of the API's list of containers."""
    names = entry["Names"] or [entry["Id"]]
    return str(names[0]).lstrip("/")


def healthcheck_command(has_own_image: bool) -> list[str]:
    """Return the command that prints the status of a node's agent, when it is run in the node's container."""
    if has_own_image:
        from tfrig.environments.interpreter import (
            PACKED,
            PYTHON,  # late, to keep image building out of `tfrig status`
        )

        return [*PYTHON, f"{PACKED}/tfrig/ps/tfrig_ps/healthcheck.py"]
    return ["python", "-I", "-S", "/opt/tfrig/ps/tfrig_ps/healthcheck.py"]


def pin(client: docker.DockerClient, container: Container, cpus: Sequence[int]) -> bool:
    """Give a container its CPU set, and return whether that was a change."""
    wanted = format_cpus(cpus)
    if client.api.inspect_container(container.id)["HostConfig"]["CpusetCpus"] == wanted:
        return False
    try:
        client.api.update_container(container.id, cpuset_cpus=wanted)
    except docker.errors.APIError as error:
        say(f"The engine refused to pin {container.name}: {error.explanation}")
    return True


def ask_agents(client: docker.DockerClient, containers: Sequence[Container]) -> dict[str, AgentStatus]:
    """Return the status of each running node whose agent answers, by name. Each is asked from inside its container."""

    def ask(container: Container) -> AgentStatus | None:
        command = [*healthcheck_command(container.has_own_image), str(ASK_SECONDS)]
        try:
            return AgentStatus.model_validate_json(client.api.exec_start(client.api.exec_create(container.id, command)))
        except (docker.errors.APIError, ValueError):  # it does not answer
            return None

    running = [node for node in containers if node.state == "running" and node.role != "trainer"]
    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(ask, running))
    return {node.name: status for node, status in zip(running, statuses, strict=True) if status}


def await_healthy(client: docker.DockerClient, project: str, ids: set[str], *, ask_early: bool = False) -> None:
    """Wait until Docker finds these nodes healthy. Raise if one stops or takes too long.

    Docker's first health check comes after 5 s. With ``ask_early``, an answer from the node's agent is enough.
    """
    # "running" means that the engine reports no health, as when a Compose file turns the check off.
    health_to_ask = ("running", "starting") if ask_early else ("running",)
    timeout_seconds = HEALTHY_SECONDS + HEALTHY_SECONDS_PER_NODE * len(ids)
    for _ in attempts(timeout_seconds):
        unconfirmed = [node for node in list_containers(client, project) if node.id in ids and node.health != "healthy"]
        answering = ask_agents(client, [node for node in unconfirmed if node.health in health_to_ask])
        waiting = [node for node in unconfirmed if node.name not in answering]
        if not waiting:
            return
        for node in waiting:
            if node.state != "running":
                raise TfrigError(_diagnosis(client, node, "stopped while starting"))
    raise TfrigError(_diagnosis(client, waiting[0], f"did not answer within {timeout_seconds} s"))


def out_of_memory(details: dict[str, Any], role: str) -> str | None:
    """Return the cause and advice if the output of `docker inspect` shows an OOM kill, else None."""
    if not details["State"]["OOMKilled"]:
        return None
    if limit := details["HostConfig"]["Memory"]:
        return f"it ran out of memory, at its limit of {limit >> 20} MiB. Raise mem_limit for {role}"
    return "it ran out of memory. Use fewer nodes, or give the engine more"


def last_log_lines(client: docker.DockerClient, container: Container) -> str:
    return str(client.api.logs(container.id, tail=5).decode(errors="replace").strip())


def _diagnosis(client: docker.DockerClient, container: Container, what_happened: str) -> str:
    details = client.api.inspect_container(container.id)
    cause = out_of_memory(details, container.role) or f"its state is {container.summary!r}"
    lines = [f"{container.name} {what_happened}: {cause}."]
    if output := last_log_lines(client, container):
        lines.append(f"Its last lines:\n{output}")
    lines.append("See `tfrig logs`, or start afresh with `tfrig down`.")
    return "\n".join(lines)


def pin_and_start(client: docker.DockerClient, project: str, plan: CpuPlan) -> dict[str, list[int]]:
    """Pin every container and start the stopped ones. Return the CPU sets of those started or re-pinned, by name."""
    containers = list_containers(client, project)
    planned = dict.fromkeys(containers, plan.trainer)
    for role, cpu_sets in (("ps", plan.ps), ("worker", plan.workers)):
        nodes = [container for container in containers if container.role == role][: len(cpu_sets)]
        current = [_current_cpus(client, node) for node in nodes]
        planned.update(zip(nodes, assign_cpu_sets(cpu_sets, current), strict=False))

    def apply(container: Container) -> bool:
        was_changed = pin(client, container, planned[container])
        if container.state in ("created", "exited"):
            client.api.start(container.id)
            return True
        return was_changed

    with ThreadPoolExecutor(4) as pool:
        changes = list(pool.map(apply, containers))
    return {node.name: planned[node] for node, was_changed in zip(containers, changes, strict=True) if was_changed}


def _current_cpus(client: docker.DockerClient, node: Container) -> list[int] | None:
    if node.state != "running":
        return None
    cpus = client.api.inspect_container(node.id)["HostConfig"]["CpusetCpus"]
    return parse_cpus(cpus) if cpus else None


def nodes_that_lost_gpus(client: docker.DockerClient, project: str, has_gpus: bool) -> list[Container]:
    """Return the nodes that have lost access to their GPUs, which a health check shows only after ten seconds.

    See https://github.com/NVIDIA/nvidia-container-toolkit/issues/48.
    """
    doubtful = ("unhealthy", "healthy") if has_gpus else ("unhealthy",)
    nodes = [node for node in list_containers(client, project) if node.health in doubtful]
    agents = ask_agents(client, nodes)
    return [node for node in nodes if node.name in agents and agents[node.name].gpus_lost]


def await_nodes(
    client: docker.DockerClient, project: str, pinned: dict[str, list[int]], skipped: Collection[Container]
) -> None:
    """Wait until the nodes answer. Warn of faults, of shared cores, and of ``pinned`` sets that did not apply."""
    nodes = list_nodes(client, project)
    faulty = [node for node in nodes if node.health in ("paused", "disconnected")]
    awaited = {node.id for node in nodes} - {node.id for node in [*faulty, *skipped]}
    with say_if_slow("Waiting for the nodes to start."):
        await_healthy(client, project, awaited, ask_early=True)
    for node in faulty:
        say(f"{node.name} is {node.health}. `tfrig fault clear {node.name}` brings it back.")
    if not pinned:
        return
    reports = ask_agents(client, [node for node in nodes if node not in faulty])
    if unpinned := [name for name, cpus in pinned.items() if name in reports and reports[name].cpus != cpus]:
        say(
            f"Not pinned: the engine did not apply the CPU sets of {', '.join(unpinned)}. "
            "A rootless engine needs the cpuset controller delegated to it."
        )
    workers = [node.name for node in nodes if node.role == "worker" and node.name in reports]
    if sharing := describe_sharing({name: reports[name].cpus or [] for name in workers}):
        say(f"Workers share cores: {sharing}")
