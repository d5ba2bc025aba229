"""What a run asks of its runtime."""

from dataclasses import dataclass
from pathlib import Path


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
