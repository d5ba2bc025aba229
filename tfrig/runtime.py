"""What a run needs from wherever its nodes are."""

import subprocess
from pathlib import Path
from typing import Protocol

from tfrig.common.folder import RunFolder
from tfrig.common.job import Nodes
from tfrig.shape import Shape


class Runtime(Protocol):
    name: str

    def prepare(self, shape: Shape, folder: RunFolder) -> Nodes:
        """Get the nodes ready for a run, or raise. The folder does not exist yet."""

    def start_trainer(self, folder: RunFolder, errors: Path) -> subprocess.Popen[bytes]:
        """Start the trainer, with pipes to its standard input and output."""

    def tend(self, folder: RunFolder) -> None:
        """Called every second while the run goes on."""

    def kill_trainer(self) -> None: ...

    def finish(self, folder: RunFolder) -> None:
        """Leave nothing of the run but its folder, owned by the caller."""
