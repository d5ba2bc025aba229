"""A run on the Compose cluster: its trainer container, and the care of its nodes meanwhile."""

import os
import subprocess
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tfrig.common.errors import TfrigError
from tfrig.common.folder import RunFolder
from tfrig.common.job import Nodes
from tfrig.containers.additions import Additions, readable_copy, write_trainer_override
from tfrig.containers.base_image import ENGINE_ERRORS
from tfrig.containers.machine import UNPRIVILEGED_UID
from tfrig.containers.nodes import out_of_memory
from tfrig.containers.stack import TRAINER_STOP_SECONDS, Stack
from tfrig.runs import add_note
from tfrig.runtime import Mount, Needs, Prepared
from tfrig.shape import Shape

#: A ps container is started again at most this often in a run.
MAX_PS_RESTARTS = 20
#: Where containers see the user's code and the runs.
CODE, RUNS = "/code", "/runs"


class DockerRuntime:
    name = "docker"

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._trainer_name = f"{stack.project.name}-trainer"
        self._trainer_mounts: list[Mount] = []
        self._single = False
        self._restarts: Counter[str] = Counter()
        self._deaths_seen: set[str] = set()

    def prepare(self, shape: Shape, needs: Needs, folder: RunFolder) -> Prepared:
        self._clear_old_trainer()
        self._single = needs.single
        code = [Mount(readable_copy(needs.code, self._stack.project.state), CODE)] if needs.code else []
        node_mounts = [*needs.volumes]
        if needs.code_on_nodes:
            # All the runs, not this one, so that the next run of the script needs no new containers.
            folder.path.parent.mkdir(parents=True, exist_ok=True)
            if os.getuid() == 0:
                folder.path.parent.chmod(folder.path.parent.stat().st_mode | 0o011)
            node_mounts += [*code, Mount(folder.path.parent, RUNS, read_only=False)]
        self._trainer_mounts = [*needs.volumes, *code, Mount(folder.path, f"{RUNS}/{folder.path.name}", False)]
        # What an earlier run added to the nodes stays unless this one needs something else: no need to recreate them.
        mounts = node_mounts if node_mounts and not needs.single else self._stack.state().additions.mounts
        additions = Additions(mounts=mounts, requirements=needs.requirements).if_still_there()
        self._stack.up(shape, during_run=False, additions=additions)
        state = self._stack.state()
        workers, ps = (0 if needs.single else len(state.numbers[role]) for role in ("worker", "ps"))
        nodes = Nodes(trainer_name=self._trainer_name, workers=workers, ps=ps, gpus=bool(state.gpus))
        return Prepared(nodes, CODE if needs.code else None)

    def start_trainer(self, folder: RunFolder, errors: Path) -> subprocess.Popen[bytes]:
        if os.getuid() == 0:
            _hand_over(folder.path, UNPRIVILEGED_UID, UNPRIVILEGED_UID)
        compose = self._stack.compose()
        override = write_trainer_override(
            self._stack.project.state,
            self._trainer_mounts,
            cpus=compose.variables["TFRIG_CPUS"] if self._single else None,
            gpus=compose.variables.get("TFRIG_GPU_IDS") if self._single else None,
        )
        return replace(compose, files=(*compose.files, override)).attach(
            *("run", "--rm", "-T", "--no-deps", "--name", self._trainer_name),
            *("trainer", "python", "-m", "tfrig_trainer", f"{RUNS}/{folder.path.name}"),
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
