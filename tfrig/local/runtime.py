"""A run whose trainer is a process of this machine, with nodes that are local processes or run elsewhere."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from random import SystemRandom

import psutil

from tfrig.common.errors import InputError, TfrigError
from tfrig.common.folder import RunFolder
from tfrig.common.job import Address, Nodes
from tfrig.common.protocol import AGENT_PORT_OFFSET
from tfrig.common.record import Role
from tfrig.common.topology import read_topology
from tfrig.compose_file import read_compose_file
from tfrig.console import say
from tfrig.cpu_plan import allowed_cpus, describe_sharing, plan_cpus
from tfrig.gpus import list_gpus, select_gpus
from tfrig.local import supervisor
from tfrig.local.python import tensorflow_environment
from tfrig.local.supervisor import Orders, Process
from tfrig.project import Project
from tfrig.runtime import Needs, Prepared
from tfrig.shape import Shape, check_memory

#: A user namespace, in which the caller may have a network of their own with nothing but loopback.
UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
#: Below the range from which the kernel takes ports for outgoing connections.
FIRST_PORTS = range(10_000, 30_000, 2 * AGENT_PORT_OFFSET)


class Supervised:
    """The processes of one run, under supervisor.py."""

    def __init__(self) -> None:
        self.nodes: list[Process] = []
        self.trainer = Process(command=[], cpus=None)
        self.in_namespace = False
        self.environment: dict[str, str] = {}
        self._process: subprocess.Popen[bytes] | None = None

    def start_trainer(self, folder: RunFolder, errors: Path) -> subprocess.Popen[bytes]:
        # -P keeps the current folder off the import path, where a user's file could hide a module.
        self.trainer.command = [sys.executable, "-P", "-m", "tfrig_trainer", str(folder.path)]
        orders = Orders(host_pid=os.getpid(), in_namespace=self.in_namespace, nodes=self.nodes, trainer=self.trainer)
        command = [sys.executable, "-P", "-m", supervisor.__name__, orders.model_dump_json()]
        with errors.open("ab") as stderr:
            self._process = subprocess.Popen(
                [*UNSHARE, *command] if self.in_namespace else command,
                env=os.environ | self.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
            )
        return self._process

    def tend(self, folder: RunFolder) -> None:
        """Nothing to do: a server that dies is started again by its agent, at the trainer's request."""

    def kill_trainer(self) -> None:
        if self._process:
            with suppress(psutil.Error):  # scripts have process groups of their own
                for process in psutil.Process(self._process.pid).children(True) if self._process.poll() is None else ():
                    process.kill()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def finish(self, folder: RunFolder) -> None:
        self.kill_trainer()


class LocalRuntime(Supervised):
    name = "local"

    def __init__(self, project: Project, compose_file: Path, *, explicit: bool) -> None:
        super().__init__()
        self._project = project
        self._compose_file = compose_file
        self._explicit = explicit

    def prepare(self, shape: Shape, needs: Needs, folder: RunFolder) -> Prepared:
        if moved := [mount for mount in needs.volumes if Path(mount.target).resolve() != mount.source]:
            raise InputError(
                f"Showing {moved[0].source} as {moved[0].target} needs Docker. "
                "Local processes see this machine's files where they are, so use that path."
            )
        file = read_compose_file(self._compose_file)
        workers, ps = shape.workers or file.scales["worker"], file.scales["ps"] if shape.ps is None else shape.ps
        check_memory(workers, ps, psutil.virtual_memory().total)
        pool = allowed_cpus(read_topology(), shape.cpus or file.cpuset, os.environ.get("TFRIG_CPUSET"))
        plan = plan_cpus(pool, workers, ps)
        gpus = ",".join(gpu.uuid for gpu in select_gpus(shape.gpus, os.environ, list_gpus())) if shape.gpus else ""
        self.in_namespace = choose_isolation(self._explicit)
        self.environment = tensorflow_environment(cuda=bool(gpus), requirements=needs.requirements) | {
            "CUDA_VISIBLE_DEVICES": ""
        }

        nodes = Nodes(trainer_name=f"{self._project.name}-trainer", workers=0, ps=0, gpus=bool(gpus), addresses=[])
        with_gpus = {"CUDA_VISIBLE_DEVICES": gpus}
        if needs.single:
            self.trainer = Process(command=[], cpus=[cpu.id for cpu in pool], environment=with_gpus)
        else:
            self.trainer.cpus, nodes.workers, nodes.ps = plan.trainer, workers, ps
            ports = _free_ports()
            nodes.addresses = [
                *self._add_nodes("ps", plan.ps, ports, {}),
                *self._add_nodes("worker", plan.workers, ports, with_gpus),
            ]
            names = [address.name for address in nodes.addresses if address.role == "worker"]
            if sharing := describe_sharing(dict(zip(names, plan.workers, strict=True))):
                say(f"Workers share cores: {sharing}")
        return Prepared(nodes, str(needs.code) if needs.code else None)

    def _add_nodes(
        self, role: Role, cpu_sets: list[list[int]], ports: Iterator[int], environment: dict[str, str]
    ) -> Iterator[Address]:
        for number, (cpus, port) in enumerate(zip(cpu_sets, ports, strict=False), start=1):
            command = [sys.executable, "-P", "-m", "tfrig_ps", "--no-container", "--host=127.0.0.1", f"--port={port}"]
            self.nodes.append(Process(command=command, cpus=cpus, environment=environment))
            yield Address(name=f"{self._project.name}-{role}-{number}", role=role, host="127.0.0.1", port=port)


def choose_isolation(explicit: bool) -> bool:
    """Whether local servers get a network of their own. Without one, they run only at the user's explicit wish."""
    if can_isolate():
        return True
    exposure = "anyone who can reach this machine could run code on its TensorFlow servers"
    if not explicit:
        raise TfrigError(
            f"This system allows no private network for local processes, so {exposure}. "
            "To accept that, set TFRIG_RUNTIME=local."
        )
    say(f"Warning: this system allows no private network. While this command lasts, {exposure}.")
    return False


def can_isolate() -> bool:
    if not shutil.which(UNSHARE[0]):
        return False
    return subprocess.run([*UNSHARE, "true"], capture_output=True, timeout=30).returncode == 0


def _free_ports() -> Iterator[int]:
    """Ports that are free, each with its agent's port."""
    candidates = [first + step for first in FIRST_PORTS for step in range(AGENT_PORT_OFFSET)]
    SystemRandom().shuffle(candidates)
    for port in candidates:
        with suppress(OSError):
            with socket.create_server(("", port)), socket.create_server(("", port + AGENT_PORT_OFFSET)):
                pass
            yield port
