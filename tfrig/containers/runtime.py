"""A run on the Compose cluster: its trainer container, and the care of its nodes meanwhile."""

import os
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tfrig.common.errors import TfrigError
from tfrig.common.folder import RunFolder
from tfrig.common.job import Nodes
from tfrig.containers.base_image import ENGINE_ERRORS
from tfrig.containers.machine import UNPRIVILEGED_UID
from tfrig.containers.nodes import out_of_memory
from tfrig.containers.stack import TRAINER_STOP_SECONDS, Stack
from tfrig.runs import add_note
from tfrig.shape import Shape

#: A ps container is started again at most this often in a run.
MAX_PS_RESTARTS = 20


class DockerRuntime:
    name = "docker"

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._trainer_name = f"{stack.project.name}-trainer"
        self._restarts: Counter[str] = Counter()
        self._deaths_seen: set[str] = set()

    def prepare(self, shape: Shape, folder: RunFolder) -> Nodes:
        self._clear_old_trainer()
        self._stack.up(shape, during_run=False)
        state = self._stack.state()
        return Nodes(
            trainer_name=self._trainer_name,
            workers=len(state.numbers["worker"]),
            ps=len(state.numbers["ps"]),
            gpus=bool(state.gpus),
        )

    def start_trainer(self, folder: RunFolder, errors: Path) -> subprocess.Popen[bytes]:
        inside = f"/runs/{folder.path.name}"
        if os.getuid() == 0:
            _hand_over(folder.path, UNPRIVILEGED_UID, UNPRIVILEGED_UID)
        return self._stack.compose().attach(
            *("run", "--rm", "-T", "--no-deps", "--name", self._trainer_name),
            *("--volume", f"{folder.path}:{inside}"),
            *("trainer", "python", "-m", "tfrig_trainer", inside),
            errors=errors,
        )

    def tend(self, folder: RunFolder) -> None:
        """Name the deaths that only Docker can explain, and start a dead ps again."""
        api = self._stack.client.api
        with suppress(TfrigError, *ENGINE_ERRORS):  # the trainer reports whatever stays wrong
            for node in (node for node in self._stack.nodes() if node.state == "exited"):
                details = api.inspect_container(node.id)
                death = node.id + details["State"]["FinishedAt"]
                if death not in self._deaths_seen and (cause := out_of_memory(details, node.role)):
                    add_note(folder, "out-of-memory", node.name, f"{node.name} was killed: {cause}.")
                self._deaths_seen.add(death)
                if node.role == "ps" and self._restarts[node.name] < MAX_PS_RESTARTS:
                    self._restarts[node.name] += 1
                    api.start(node.id)
                    add_note(folder, "ps-restarted", node.name, f"{node.name} had stopped, and was started again.")

    def kill_trainer(self) -> None:
        with suppress(TfrigError, *ENGINE_ERRORS):
            for container in self._stack.containers():
                if container.name == self._trainer_name:
                    self._stack.client.api.remove_container(container.id, force=True)

    def finish(self, folder: RunFolder) -> None:
        self.kill_trainer()
        if os.getuid() == 0:
            _hand_over(folder.path, 0, os.getgid())

    def _clear_old_trainer(self) -> None:
        """A trainer whose command was killed saves its run and ends. One that goes on is another run's."""
        deadline = time.monotonic() + TRAINER_STOP_SECONDS
        while running := [c for c in self._stack.containers() if c.role == "trainer" and c.state == "running"]:
            if time.monotonic() > deadline:
                run = self._stack.client.api.inspect_container(running[0].id)["Args"][-1].rpartition("/")[2]
                raise TfrigError(f"The cluster is in use by run {run}. Wait for it, or end it with `tfrig down`.")
            time.sleep(0.2)
        self.kill_trainer()


def _hand_over(folder: Path, uid: int, gid: int) -> None:
    os.chown(folder, uid, gid)
    for _, folders, files, descriptor in os.fwalk(folder):
        for name in folders + files:
            os.chown(name, uid, gid, dir_fd=descriptor, follow_symlinks=False)
