"""What `tfrig status` shows."""

from pydantic import BaseModel

from tfrig.common.protocol import GRPC_PORT
from tfrig.common.record import Role
from tfrig.containers.nodes import ask_agents
from tfrig.containers.stack import Stack


class NodeStatus(BaseModel):
    name: str
    role: Role
    target: str
    cpus: list[int] | None  # as the node's kernel reports them
    gpu: str | None
    health: str


class ClusterStatus(BaseModel):
    project: str
    run: str | None
    nodes: list[NodeStatus]


def read_status(stack: Stack) -> ClusterStatus:
    containers = stack.nodes()
    reports = ask_agents(stack.client, containers)
    workers = [container for container in containers if container.role == "worker"]
    nodes = []
    for container in containers:
        report, gpu = reports.get(container.name), None
        if report and report.gpus and container in workers:  # the one in use, else the one that a run will give it
            gpu = report.gpu or report.gpus[workers.index(container) % len(report.gpus)]
        nodes.append(
            NodeStatus(
                name=container.name,
                role=container.role,
                target=f"grpc://{container.name}:{GRPC_PORT}",
                cpus=report.cpus if report else None,
                gpu=gpu,
                health=container.health,
            )
        )
    run = stack.project.active_run()
    return ClusterStatus(project=stack.project.name, run=run.path.name if run else None, nodes=nodes)
