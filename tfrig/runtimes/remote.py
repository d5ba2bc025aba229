"""Clusters that the user starts by hand: `tfrig server` on each machine, and runs with --cluster-spec."""

import http.client
import logging
import os
import platform
import shutil
import socket
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from tfrig.common.cluster_spec import ClusterSpec
from tfrig.common.errors import InputError, TfrigError
from tfrig.common.job import Job, Nodes
from tfrig.common.protocol import AGENT_PORT_OFFSET, AgentStatus, agent_headers, files_root
from tfrig.common.run_folder import RunFolder
from tfrig.host.console import say
from tfrig.plan.hardware import Gpu, allowed_gpus, describe_too_old, has_driver, list_gpus
from tfrig.plan.request import NodePaths, RunRequest, Shape
from tfrig.plan.server_plan import plan_server
from tfrig.runtimes.contract import Prepared, Runtime
from tfrig.runtimes.local.host_python import tensorflow_environment
from tfrig.runtimes.local.runtime import RUN_MODULE, TrainerProcess, cpu_pool, trainer_alone
from tfrig.runtimes.local.supervisor import Supervision
from tfrig.runtimes.transfer import Upload, put_back

log = logging.getLogger(__name__)

#: How long a worker's agent has to say whether it has a GPU.
ASK_SECONDS = 2.0


class SpecRuntime(Runtime):
    """Runs on servers that are up already, with the trainer as a local process."""

    name = "cluster-spec"

    def __init__(self, spec: ClusterSpec) -> None:
        if "worker" not in spec.jobs:
            raise InputError(f"The cluster spec has no job worker, only {', '.join(spec.jobs)}. Training needs one.")
        self._spec = spec

    def prepare(self, shape: Shape, request: RunRequest, folder: RunFolder) -> Prepared:
        if shape != Shape(cpus=shape.cpus):
            raise InputError("--cluster-spec already defines the nodes. Leave out --workers, --ps and --gpus.")
        if request.requirements or request.image:
            raise InputError(
                "With --cluster-spec, a script runs on the Python of each `tfrig server`. "
                "Install its packages there, and leave out --requirements and --image."
            )
        if request.single:
            raise InputError("--on single uses no other node. Leave out --cluster-spec.")
        processes = trainer_alone([cpu.id for cpu in cpu_pool(shape.cpus)], gpus="")
        environment = trainer_environment(self._spec)
        jobs = self._spec.jobs
        nodes = Nodes(trainer_name="trainer", workers=len(jobs["worker"]), ps=len(jobs.get("ps", ())), spec=jobs)
        if "chief" in jobs:
            nodes.trainer_host, nodes.trainer_port = next(iter(jobs["chief"].values()))
        if not request.runs_script:
            node_paths = NodePaths(code=str(request.code) if request.code else None)
            return Prepared(nodes, node_paths, lambda job: TrainerProcess(processes, environment, job, folder))
        upload = Upload(request, folder, prefix=files_root(folder.path.name))
        nodes.deliveries = upload.deliveries
        return Prepared(
            nodes, upload.node_paths, lambda job: _UploadingTrainer(processes, environment, job, folder, upload)
        )


class _UploadingTrainer(TrainerProcess):
    """A local trainer that sends a script's files to the servers, and puts back what the script wrote."""

    def __init__(
        self, plan: Supervision, environment: dict[str, str], job: Job, folder: RunFolder, upload: Upload
    ) -> None:
        upload.pack()
        self._packed_at = time.time()
        self._upload = upload
        super().__init__(plan, environment, job, folder)

    def finish(self) -> None:
        super().finish()
        if not self._news or self._news.exit_code is None or self._news.exit_code < 0:
            self._rescue_outputs()
        put_back(self._folder, self._upload)

    def _rescue_outputs(self) -> None:
        """Take over what a killed trainer has left in /tmp. Files that were sent there keep their older times."""
        root = Path(files_root(self._folder.path.name))
        for path in root.rglob("*"):
            if path.is_file() and not path.is_symlink() and path.stat().st_mtime >= self._packed_at:
                target = self._folder.of_node(self._name) / path.relative_to("/")
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, target)
        shutil.rmtree(root, ignore_errors=True)


def serve(spec_argument: str | None, job: str | None, index: str | None, allow: Sequence[str] = ()) -> NoReturn:
    """Replace this process with one task of a cluster. Whatever the arguments leave open comes from TF_CONFIG."""
    launch, port = plan_server(spec_argument, job, index, allow)
    for needed_port in (port, port + AGENT_PORT_OFFSET):
        try:
            socket.create_server(("", needed_port)).close()
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise TfrigError(
                f"Port {needed_port} cannot be used: {reason}. Stop the process using it, or change the spec."
            ) from None
    environment = os.environ | server_environment(launch.job)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [cpu.id for cpu in cpu_pool(None)])
    arguments = ["--no-container", f"--port={port}", f"--permanent={launch.model_dump_json()}"]
    os.execve(sys.executable, [*RUN_MODULE, "tfrig_ps", *arguments], environment)


def server_environment(job: str) -> dict[str, str]:
    """Return the variables that give a server its TensorFlow and its GPUs. A ps needs no CUDA."""
    gpus = _usable_gpus()
    cuda = bool(gpus) and job != "ps" and _has_cuda_wheels()
    return tensorflow_environment(cuda=cuda) | {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}


def trainer_environment(spec: ClusterSpec) -> dict[str, str]:
    """Return the variables that give the trainer its TensorFlow, which is the CUDA build if a worker has a GPU.

    A script's chief places ops by its own kernels: https://github.com/tensorflow/tensorflow/issues/1850
    """
    if not _has_cuda_wheels():
        return tensorflow_environment()
    workers = spec.jobs["worker"].values()
    with ThreadPoolExecutor(len(workers)) as pool:
        cuda = any(pool.map(lambda worker: _has_gpu(worker.host, worker.port), workers))
    return tensorflow_environment(cuda=cuda)


def _has_cuda_wheels() -> bool:
    return (sys.platform, platform.machine()) == ("linux", "x86_64")


def _usable_gpus() -> list[Gpu]:
    """Return the allowed GPUs that TensorFlow supports, and say why any other allowed one is left out."""
    try:
        present = list_gpus() if has_driver() else []
    except TfrigError as error:
        say(f"This server uses no GPU, since NVIDIA's driver fails ({error.__context__}). Check it with nvidia-smi.")
        return []
    allowed = allowed_gpus(os.environ, present) if present else []
    if too_old := [gpu for gpu in allowed if not gpu.is_supported]:
        say(f"{describe_too_old(too_old)} This server skips unsupported GPUs.")
    return [gpu for gpu in allowed if gpu.is_supported]


def _has_gpu(host: str, port: int) -> bool:
    """Return whether a task's agent reports a GPU. The trainer later names any task that does not answer."""
    try:
        with closing(http.client.HTTPConnection(host, port + AGENT_PORT_OFFSET, timeout=ASK_SECONDS)) as connection:
            connection.request("GET", "/status", headers=agent_headers())
            return bool(AgentStatus.model_validate_json(connection.getresponse().read()).gpus)
    except (OSError, OverflowError, ValueError, http.client.HTTPException):
        log.debug("The agent of %s:%s did not answer", host, port, exc_info=True)
        return False
