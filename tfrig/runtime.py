"""What a run needs from wherever its nodes are."""

import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tfrig.common.folder import RunFolder
from tfrig.common.job import Nodes
from tfrig.shape import Shape


@dataclass(frozen=True)
class Mount:
    source: Path
    target: str
    read_only: bool = True


@dataclass(frozen=True)
class Needs:
    """What a run needs beyond the plain cluster."""

    #: A folder of the user's code. Nodes need it for a script; for a model file, only the trainer does.
    code: Path | None = None
    code_on_nodes: bool = False
    volumes: tuple[Mount, ...] = ()
    requirements: Path | None = None
    #: The trainer alone, on every allowed CPU and GPU.
    single: bool = False


@dataclass(frozen=True)
class Prepared:
    nodes: Nodes
    code: str | None  # the user's folder as the nodes see it


class Runtime(Protocol):
    name: str

    def prepare(self, shape: Shape, needs: Needs, folder: RunFolder) -> Prepared:
        """Get the nodes ready for a run, or raise. The run's own folder does not exist yet."""

    def start_trainer(self, folder: RunFolder, errors: Path) -> subprocess.Popen[bytes]:
        """Start the trainer, with pipes to its standard input and output."""

    def tend(self, folder: RunFolder) -> None:
        """Called every second while the run goes on."""

    def kill_trainer(self) -> None: ...

    def finish(self, folder: RunFolder) -> None:
        """Leave nothing of the run but its folder, owned by the caller."""
