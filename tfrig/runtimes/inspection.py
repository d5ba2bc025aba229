"""Looking into a cluster from a second command: finding the node that the user names, and asking the active run."""

import logging
from collections.abc import Sequence
from contextlib import closing
from typing import Protocol, TypeVar

from tfrig.common.errors import TfrigError
from tfrig.common.job import Environments, NodeEnvironment
from tfrig.common.node_names import match_node
from tfrig.common.result import Role
from tfrig.common.service_api import Question
from tfrig.common.stacks import Snapshot
from tfrig.host.console import say
from tfrig.host.project import Project
from tfrig.runtimes.polling import attempts
from tfrig.runtimes.tunnel import CONNECTION_ERRORS, Endpoint, Tunnel

log = logging.getLogger(__name__)

SHELL = ("sh", "-c", "command -v bash >/dev/null && exec bash || exec sh")
#: A run answers once its nodes have started.
ANSWER_SECONDS = 60


class Named(Protocol):
    """A container or a pod, as far as its name goes."""

    @property
    def name(self) -> str: ...
    @property
    def role(self) -> Role: ...


Node = TypeVar("Node", bound=Named)


def find_node(nodes: Sequence[Node], name: str, project: str) -> Node:
    """Return the node with a full name, a short one such as ``worker-2``, or a role that only one node has."""
    by_name = {node.name: node for node in nodes}
    return by_name[match_node(list(by_name), name, f"The cluster {project}")]


def node_for_shell(
    nodes: Sequence[Node], name: str | None, project: Project, is_interactive: bool
) -> tuple[Node, NodeEnvironment]:
    """Return the node on which `tfrig shell` runs, and the environment that the active run has there."""
    environments = read_environments(project).root
    if name is None:
        name = _default_shell_node(nodes, environments)
    node = find_node(nodes, name, project.name)
    if is_interactive:
        run = project.active_run() if environments else None
        say(f"A shell on {node.name}" + (f", in the environment of run {run.path.name}." if run else "."))
    return node, environments.get(node.name, NodeEnvironment())


def _default_shell_node(nodes: Sequence[Named], environments: dict[str, NodeEnvironment]) -> str:
    """Return the name of the first node that runs the user's script, or else of the first worker."""
    for role in ("trainer", "worker", "ps"):
        for node in nodes:
            variables = environments.get(node.name, NodeEnvironment()).variables
            if node.role == role and "TFRIG_RUN_DIR" in variables:
                return node.name
    workers = [node.name for node in nodes if node.role == "worker"]
    return workers[0] if workers else "worker"


def read_stacks(project: Project) -> Snapshot:
    """Return the current Python stacks of the active run's script."""
    for _ in attempts(ANSWER_SECONDS):
        folder = project.active_run()
        if not folder:
            raise TfrigError(
                f"No run is in progress in the cluster {project.name}. Try again during `tfrig run`; "
                "a finished run's report lists its hot lines."
            )
        run_id = folder.path.name
        if answer := _ask(project, "stacks"):
            return Snapshot.model_validate_json(answer)
    raise TfrigError(f"Run {run_id} did not answer within {ANSWER_SECONDS} s. It may still be starting, so try again.")


def read_environments(project: Project) -> Environments:
    """Return the variables and the working folder of each node that the run has started so far."""
    answer = _ask(project, "environments") if project.active_run() else None
    return Environments.model_validate_json(answer or "{}")


def _ask(project: Project, question: Question) -> bytes | None:
    """Return the trainer's answer, or None if its run is just starting or ending."""
    try:
        endpoint = Endpoint.model_validate_json(project.trainer_endpoint.read_bytes())
        with closing(Tunnel(endpoint, ANSWER_SECONDS)) as tunnel:
            answer = tunnel.post(f"/{question}")
    except CONNECTION_ERRORS:
        log.debug("The trainer could not be asked for %s", question, exc_info=True)
        return None
    return None if answer == b"null" else answer
