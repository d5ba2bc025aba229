"""A cluster, and the runs on it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfrig.common.job import Job
from tfrig.common.record import Result
from tfrig.compose_file import find_compose_file
from tfrig.containers.stack import Stack
from tfrig.project import Project
from tfrig.run import Run
from tfrig.runs import create_run, find_run, name_run
from tfrig.runtimes import choose_runtime, docker_stack
from tfrig.script import ScriptPlan
from tfrig.shape import Shape
from tfrig.training import TrainingPlan, plan_training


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

        return self._start(plan)

    def run(
        self,
        script: str | os.PathLike[str],
        *arguments: str,
        on: str = "chief",
        keras: int = 3,
        env: Mapping[str, str] | None = None,
        volumes: Sequence[str] = (),
        requirements: str | os.PathLike[str] | None = None,
        timeout_seconds: float | None = None,
    ) -> Run:
        """Start a script with the TF_CONFIG of this cluster, as ``tfrig run`` does, and return at once."""
        packages = Path(requirements) if requirements else None
        return self._start(
            ScriptPlan(Path(script), arguments, on, keras, env or {}, volumes, packages, timeout_seconds)
        )

    def _stack(self) -> Stack:
        return docker_stack(self._project, self._file)

    def _start(self, plan: TrainingPlan | ScriptPlan) -> Run:
        folder, needs = name_run(self._runs), plan.needs()
        claim = self._project.claim(folder)
        try:
            runtime = choose_runtime(self._project, self._file)
            prepared = runtime.prepare(self._shape, needs, folder)
            create_run(folder)
            nodes = prepared.nodes
            config = {"workers": nodes.workers, "ps": nodes.ps}
            job = Job(result=Result(id=folder.path.name, runtime=runtime.name, config=config), nodes=nodes)
            plan.lay_out(job, folder, prepared.code)
            return Run(job, folder, runtime, claim.release)
        except BaseException:
            claim.release()
            raise
