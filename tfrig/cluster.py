"""A cluster, and the runs on it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfrig import __version__
from tfrig.common.folder import RunFolder
from tfrig.common.job import Job, Nodes
from tfrig.common.record import Result
from tfrig.compose_file import find_compose_file
from tfrig.containers.engine import connect
from tfrig.containers.runtime import DockerRuntime
from tfrig.containers.stack import Stack
from tfrig.project import Project
from tfrig.run import Run
from tfrig.runs import create_run, find_run, name_run
from tfrig.runtime import Runtime
from tfrig.shape import Shape
from tfrig.training import plan_training


class Cluster:
    def __init__(
        self,
        project: str | None = None,
        *,
        file: str | os.PathLike[str] | None = None,
        runs: str | os.PathLike[str] = "runs",
        workers: int | None = None,
        ps: int | None = None,
        cpus: str | None = None,
        gpus: str | None = None,
    ) -> None:
        self._project = Project(project)
        self._file = find_compose_file(Path(file) if file else None)
        self._runs = Path(runs).resolve()
        self._shape = Shape(workers, ps, cpus, gpus)

    def up(self) -> None:
        self._stack().up(self._shape, during_run=self._project.active_run() is not None)

    def down(self) -> None:
        self._stack().down()

    def train(self, *, resume: str | os.PathLike[str] | None = None, **settings: Any) -> Run:
        resumed = find_run(self._runs, os.fspath(resume)) if resume else None
        plan = plan_training({name: value for name, value in settings.items() if value is not None}, resumed)

        def describe(folder: RunFolder, result: Result, nodes: Nodes) -> Job:
            result.dataset = plan.dataset.name
            if resumed and plan.start:
                result.config |= {
                    "resumed_from": resumed.path.name,
                    "resumed_examples": plan.start.header.examples,
                }
            return Job(result=result, nodes=nodes, training=plan.lay_out(folder))

        return self._start(DockerRuntime(self._stack()), describe)

    def _stack(self) -> Stack:
        return Stack(connect(), self._project, self._file)

    def _start(self, runtime: Runtime, describe: Callable[[RunFolder, Result, Nodes], Job]) -> Run:
        folder = name_run(self._runs)
        claim = self._project.claim(folder)
        try:
            nodes = runtime.prepare(self._shape, folder)
            create_run(folder)
            config = {"workers": nodes.workers, "ps": nodes.ps}
            result = Result(id=folder.path.name, runtime=runtime.name, config=config, versions={"tfrig": __version__})
            return Run(describe(folder, result, nodes), folder, runtime, claim.release)
        except BaseException:
            claim.release()
            raise
