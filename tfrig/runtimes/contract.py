"""The interface of a runtime, which does everything that depends on where the nodes live."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from tfrig.common.errors import InputError, TfrigError
from tfrig.common.job import Job, Nodes
from tfrig.common.result import Role
from tfrig.common.run_folder import RunFolder
from tfrig.host.machine_checks import Checks
from tfrig.plan.request import NodePaths, RunRequest, Shape
from tfrig.runtimes.trainer import Trainer

WITHOUT_DOCKER = "`tfrig train`, `run`, `check` and `sweep` work without it, on local processes that end with them."


class NodeStatus(BaseModel):
    """One row of `tfrig status`."""

    name: str
    role: Role
    target: str
    cpus: list[int] | None  # as the node's kernel reports them
    gpu: str | None
    health: str


@dataclass(frozen=True)
class Prepared:
    """Nodes that are ready for a run, and the way to start the run on them."""

    nodes: Nodes
    node_paths: NodePaths
    #: Called once the run's folder holds the job's data. It readies the service, and the Trainer then starts the job.
    open_trainer: Callable[[Job], Trainer]


class Runtime(ABC):
    """A way to run nodes, such as Docker. Its methods raise TfrigError when they fail.

    Only ``prepare`` is required. ``up`` and the methods after it are for nodes that stay up between commands.
    """

    name: str
    #: Whether it can give each node the link that --link asks for.
    shapes_links = False
    #: Whether its nodes stay up between commands.
    has_lasting_nodes = False

    @abstractmethod
    def prepare(self, shape: Shape, request: RunRequest, folder: RunFolder) -> Prepared:
        """Get the nodes ready for a run. The run's own folder does not exist yet."""

    def check(self) -> None:  # noqa: B027
        """Raise Unavailable if this machine lacks what a run needs."""

    def checks(self, shape: Shape) -> Checks:
        """Return the checks that starting nodes of this shape makes, so that `tfrig doctor` can run them all."""
        return {}

    def worker_capacity(self, shape: Shape) -> int | None:
        """Return how many workers can have CPUs of their own, or None if that is for a scheduler to say."""
        return None

    def up(self, shape: Shape, runs: Path) -> None:
        """Start or resize the nodes. ``runs`` is where the next run's folder will probably be."""
        raise self._no_lasting_nodes()

    def down(self) -> bool:
        """Remove the nodes, and return whether there were any."""
        raise self._no_lasting_nodes()

    def status(self) -> list[NodeStatus]:
        raise self._no_lasting_nodes()

    def logs(self) -> dict[str, str]:
        """Return each node's output, by its name."""
        raise self._no_lasting_nodes()

    def fault(self, kind: str, node: str) -> str:
        """Inject a fault, record it in the active run, and return a sentence that says what was done."""
        raise self._no_lasting_nodes()

    def shell(self, node: str | None, command: Sequence[str]) -> int:
        """Run a command or a shell on a node, in the active run's environment, and return its exit status."""
        raise self._no_lasting_nodes()

    def _no_lasting_nodes(self) -> TfrigError:
        return InputError(
            f"This command needs Docker or Kubernetes, and TFRIG_RUNTIME is {self.name}. {WITHOUT_DOCKER}"
        )
