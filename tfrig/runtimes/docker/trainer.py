"""A run's trainer container, and the care of the nodes while it lasts."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import docker

from tfrig.common.errors import TfrigError
from tfrig.common.folder import RunFolder
from tfrig.images.engine import ENGINE_ERRORS, UNPRIVILEGED_UID
from tfrig.plan.needs import Mount
from tfrig.runs.folders import add_note
from tfrig.runtimes.docker.additions import write_trainer_override
from tfrig.runtimes.docker.gpu_override import GPU_IDS
from tfrig.runtimes.docker.nodes import out_of_memory
from tfrig.runtimes.docker.stack import TRAINER_STOP_SECONDS, Stack
from tfrig.runtimes.trainer import KILLED, Trainer

#: A ps container is started again at most this often in a run.
MAX_PS_RESTARTS = 20
#: Where containers see the runs.
RUNS = "/runs"


class TrainerContainer(Trainer):
    """The run's folder is mounted, so no file is moved. For a caller who is root, it changes owner and back."""

    def __init__(self, stack: Stack, folder: RunFolder, mounts: Sequence[Mount], has_whole_machine: bool) -> None:
        self._stack, self._folder, self._name = stack, folder, trainer_name(stack)
        self._restarts: Counter[str] = Counter()
        self._deaths_seen: set[str] = set()
        compose, inside = stack.compose(), f"{RUNS}/{folder.path.name}"
        override = write_trainer_override(
            stack.project.state,
            stack.machine,
            stack.file,
            [*mounts, Mount(folder.path, inside, read_only=False)],
            cpus=compose.variables["TFRIG_CPUS"] if has_whole_machine else None,
            gpus=compose.variables.get(GPU_IDS) if has_whole_machine else None,
        )
        compose = replace(compose, files=(*compose.files, override))
        # Without --rm, so that the container can be asked why it ended.
        run = ("run", "-T", "--no-deps", "--name", self._name, "trainer", "python", "-m", "tfrig_trainer", inside)
        _hand_over(folder.path, UNPRIVILEGED_UID, UNPRIVILEGED_UID)
        super().__init__(compose.command(*run), compose.environment(), folder.log(self._name))

    def tend(self) -> None:
        """Name the deaths that only Docker can explain, and start a dead ps again."""
        api = self._stack.client.api
        with suppress(TfrigError, *ENGINE_ERRORS):  # the trainer reports whatever stays wrong
            for node in (node for node in self._stack.nodes() if node.state == "exited"):
                details = api.inspect_container(node.id)
                death = node.id + details["State"]["FinishedAt"]
                if death not in self._deaths_seen and (cause := out_of_memory(details, node.role)):
                    add_note(self._folder, "out-of-memory", node.name, f"{node.name} was killed: {cause}.")
                self._deaths_seen.add(death)
                if node.role == "ps" and self._restarts[node.name] < MAX_PS_RESTARTS:
                    self._restarts[node.name] += 1
                    api.start(node.id)
                    add_note(
                        self._folder, "ps-restarted", node.name, f"{node.name} had stopped, and was started again."
                    )

    def kill(self) -> None:
        self._process.kill()  # first, or Compose might yet create the container
        with suppress(TfrigError, *ENGINE_ERRORS):
            _remove_trainer(self._stack)

    def explain_end(self) -> str:
        try:
            details = self._stack.client.api.inspect_container(self._name)
        except docker.errors.NotFound:
            details = None
        except ENGINE_ERRORS:
            return "The trainer was lost with the Docker engine, which no longer answers. Check `docker info`."
        if details and (cause := out_of_memory(details, "trainer")):
            return f"The trainer was killed: {cause}."
        if not (details or self._has_reported):
            errors = self._log.read_text(errors="replace")
            return f"Compose could not start the trainer:\n{self._stack.compose().explain(errors)}"
        if not details or details["State"]["Status"] in ("removing", "dead"):
            return "The trainer's container was removed, as by `docker rm -f`, while the run went on."
        return KILLED if details and details["State"]["ExitCode"] == 137 else super().explain_end()

    def finish(self) -> None:
        self.kill()
        _hand_over(self._folder.path, 0, os.getgid())


def trainer_name(stack: Stack) -> str:
    return f"{stack.project.name}-trainer"


def clear_old_trainer(stack: Stack) -> None:
    """A trainer whose command was killed saves its run and ends. One that goes on is another run's."""
    deadline = time.monotonic() + TRAINER_STOP_SECONDS
    while running := [c for c in stack.containers() if c.role == "trainer" and c.state == "running"]:
        if time.monotonic() > deadline:
            run = stack.client.api.inspect_container(running[0].id)["Args"][-1].rpartition("/")[2]
            raise TfrigError(f"The cluster is in use by run {run}. Wait for it, or end it with `tfrig down`.")
        time.sleep(0.2)
    _remove_trainer(stack)


def _remove_trainer(stack: Stack) -> None:
    for container in stack.containers():
        if container.name == trainer_name(stack):
            stack.remove(container)


def _hand_over(folder: Path, uid: int, gid: int) -> None:
    """Only root's containers run as another user than their caller."""
    if os.getuid() == 0:
        os.chown(folder, uid, gid)
        for _, folders, files, descriptor in os.fwalk(folder):
            for name in folders + files:
                os.chown(name, uid, gid, dir_fd=descriptor, follow_symlinks=False)
