"""A run on nodes that someone has started already, with the trainer as a local process."""

from tfrig.common.errors import InputError
from tfrig.common.folder import RunFolder
from tfrig.common.job import Nodes
from tfrig.common.spec import ClusterSpec
from tfrig.host.console import say
from tfrig.plan.needs import Needs, Provided
from tfrig.plan.shape import Shape
from tfrig.runtimes.contract import Prepared, Runtime
from tfrig.runtimes.local.python import tensorflow_environment
from tfrig.runtimes.local.runtime import TrainerProcess, cpu_pool, trainer_alone


class SpecRuntime(Runtime):
    name = "cluster-spec"

    def __init__(self, spec: ClusterSpec) -> None:
        if "worker" not in spec.jobs:
            raise InputError(f"The cluster spec has no job worker, only {', '.join(spec.jobs)}. Training needs one.")
        self._spec = spec

    def prepare(self, shape: Shape, needs: Needs, folder: RunFolder) -> Prepared:
        if shape != Shape(cpus=shape.cpus):
            raise InputError("--cluster-spec says what the nodes are. Leave out --workers, --ps and --gpus.")
        processes = trainer_alone(folder, [cpu.id for cpu in cpu_pool(shape.cpus)], gpus="")
        environment, jobs, log = tensorflow_environment(), self._spec.jobs, folder.log("trainer")
        nodes = Nodes(trainer_name="trainer", workers=len(jobs["worker"]), ps=len(jobs.get("ps", ())), spec=jobs)
        if "chief" in jobs:
            nodes.trainer_host, nodes.trainer_port = next(iter(jobs["chief"].values()))
        say("Warning: while the run lasts, anyone who reaches the trainer's TensorFlow port can run code here.")
        provided = Provided(code=str(needs.code) if needs.code else None)
        return Prepared(nodes, provided, lambda: TrainerProcess(processes, environment, log, folder))
