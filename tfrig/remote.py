"""Clusters that are started by hand: one task with `tfrig server`, and training on a cluster spec."""

import codecs
import os
import socket
import sys
from typing import NoReturn

from tfrig.common.errors import InputError, TfrigError
from tfrig.common.folder import RunFolder
from tfrig.common.job import Nodes
from tfrig.common.protocol import AGENT_PORT_OFFSET, Launch
from tfrig.common.spec import LIMIT_CHARACTERS, ClusterSpec, as_strings, parse_spec
from tfrig.common.topology import read_topology
from tfrig.console import say
from tfrig.cpu_plan import allowed_cpus
from tfrig.local.python import tensorflow_environment
from tfrig.local.runtime import Supervised
from tfrig.paths import user_path
from tfrig.runtime import Needs, Prepared
from tfrig.shape import Shape


def read_spec(argument: str) -> ClusterSpec:
    """A spec, or the path of a file that holds one."""
    if "|" in argument or "{" in argument or not argument.strip():
        return parse_spec(argument)
    path = user_path(argument)
    if not path.is_file():
        raise InputError(f"{argument!r} is no file and no spec. Give JSON, or the form 'worker|a:2500,ps|b:2222'.")
    with path.open("rb") as file:
        content = file.read(2 * LIMIT_CHARACTERS + 4)
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's > writes
    return parse_spec(content.decode("utf-16" if utf16 else "utf-8", errors="replace"))


def serve(spec_argument: str | None, job: str | None, index: str | None) -> NoReturn:
    """Become one task of a cluster. Whatever the arguments leave open comes from TF_CONFIG."""
    launch, port = plan_server(spec_argument, job, index)
    for taken in (port, port + AGENT_PORT_OFFSET):
        try:
            socket.create_server(("", taken)).close()
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise TfrigError(
                f"Port {taken} cannot be used: {reason}. Stop what holds it, or change the spec."
            ) from None
    environment = os.environ | tensorflow_environment()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, _allowed(None))
    say(
        f"Warning: anyone who reaches port {port} or {port + AGENT_PORT_OFFSET} of this machine can run code as "
        "this user. Use a network that you trust."
    )
    arguments = ["--no-container", f"--port={port}", f"--standing={launch.model_dump_json()}"]
    os.execve(sys.executable, [sys.executable, "-P", "-m", "tfrig_ps", *arguments], environment)


def plan_server(spec_argument: str | None, job: str | None, index: str | None) -> tuple[Launch, int]:
    tf_config = os.environ.get("TF_CONFIG")
    if spec_argument is None and not tf_config:
        raise InputError("There is no cluster spec. Give --cluster_spec, or set TF_CONFIG.")
    spec = parse_spec(tf_config or "") if spec_argument is None else read_spec(spec_argument)
    job = job or spec.job
    if job is None:
        raise InputError(f"Which task is this? Give --job_name ({' or '.join(spec.jobs)}) and --task_id.")
    job, number = spec.locate(job, index if index is not None else (spec.index if job == spec.job else None) or 0)
    own = spec.jobs[job][number]
    agent = own._replace(port=own.port + AGENT_PORT_OFFSET)
    if agent.port > 65535 or any(agent in tasks.values() for tasks in spec.jobs.values()):
        raise InputError(
            f"{job} {number} at {own} also needs port {agent.port}, {AGENT_PORT_OFFSET} higher, for its agent, "
            "and cannot have it. Give the task another port."
        )
    return Launch(cluster=as_strings(spec.jobs), job=job, index=number, all_gpus=True), own.port


class SpecRuntime(Supervised):
    """The trainer as a local process, with nodes that someone has started already."""

    name = "cluster-spec"

    def __init__(self, spec: ClusterSpec) -> None:
        super().__init__()
        if "worker" not in spec.jobs:
            raise InputError(f"The cluster spec has no job worker, only {', '.join(spec.jobs)}. Training needs one.")
        self._spec = spec

    def prepare(self, shape: Shape, needs: Needs, folder: RunFolder) -> Prepared:
        if shape != Shape(cpus=shape.cpus):
            raise InputError("--cluster-spec says what the nodes are. Leave out --workers, --ps and --gpus.")
        self.trainer.cpus = _allowed(shape.cpus)
        self.environment = tensorflow_environment()
        jobs = self._spec.jobs
        nodes = Nodes(trainer_name="trainer", workers=len(jobs["worker"]), ps=len(jobs.get("ps", ())), spec=jobs)
        if "chief" in jobs:
            nodes.trainer_host, nodes.trainer_port = next(iter(jobs["chief"].values()))
        say("Warning: while the run lasts, anyone who reaches the trainer's TensorFlow port can run code here.")
        return Prepared(nodes, str(needs.code) if needs.code else None)


def _allowed(requested: str | None) -> list[int]:
    return [cpu.id for cpu in allowed_cpus(read_topology(), requested, os.environ.get("TFRIG_CPUSET"))]
