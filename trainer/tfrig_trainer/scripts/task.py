"""One task of a script's cluster."""

from concurrent.futures import Future
from dataclasses import dataclass

from tfrig_trainer.nodes.client import AgentClient
from tfrig_trainer.scripts.output import ScriptOutput


@dataclass
class Task:
    job: str
    index: int
    node: AgentClient
    runs_script: bool
    address: str | None = None  # in TF_CONFIG
    starting: Future[None] | None = None
    down: bool = False
    output: ScriptOutput | None = None

    @property
    def name(self) -> str:
        return self.node.address.name

    @property
    def is_running(self) -> bool:
        return not self.node.failure()
