"""A cluster, and the runs on it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfrig.common.job import Job
from tfrig.common.record import Result
from tfrig.common.spec import as_strings
from tfrig.compose_file import find_compose_file
from tfrig.containers.faults import apply_fault
from tfrig.containers.stack import Stack
from tfrig.project import Project
from tfrig.remote import SpecRuntime, read_spec
from tfrig.run import Run
from tfrig.runs import create_run, find_run, name_run
from tfrig.runtimes import choose_runtime, docker_stack
from tfrig.script import ScriptPlan
from tfrig.shape import Shape
from tfrig.training import TrainingPlan, plan_training


class Cluster:
    """A cluster by name. Making this object starts nothing.

    The arguments are those of the command line: ``project`` is -p, ``file`` is -f and ``cpus`` is --cpuset-cpus.
    ``runs`` is the folder for the runs' folders. Wrong input and failures to start raise TfrigError.
    """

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
        self._latest_run: Run | None = None

    def up(self, *, workers: int | None = None, ps: int | None = None) -> None:
        """Start or resize the containers, also during a run, and wait until each answers. Needs Docker."""
        self._resize(workers, ps)
        self._stack().up(self._shape, during_run=self._project.active_run() is not None)

    def down(self) -> None:
        """Remove the containers. A run that is going on saves first. Needs Docker."""
        self._stack().down()

    def fault(self, kind: str, node: str) -> None:
        """Inject or clear a fault, as ``tfrig fault`` does: kill, pause, disconnect, slow or clear. Needs Docker."""
        apply_fault(self._stack(), kind, node)

    def train(
        self,
        *,
        model: str | os.PathLike[str] | None = None,
        data: str | os.PathLike[str] | None = None,
        epochs: int | None = None,
        worker_batch_size: int | None = None,
        learning_rate: float | None = None,
        seed: int | None = None,
        mode: str | None = None,
        local_steps: int | str | None = None,
        resume: str | os.PathLike[str] | None = None,
        cluster_spec: str | os.PathLike[str] | None = None,
    ) -> Run:
        """Start training, as ``tfrig train`` does with these flags, and return while it goes on."""
        settings = {
            "model": model and os.fspath(model),
            "data": data and os.fspath(data),
            "epochs": epochs,
            "worker_batch_size": worker_batch_size,
            "learning_rate": learning_rate,
            "seed": seed,
            "mode": mode,
            "local_steps": local_steps,
        }
        given = {name: value for name, value in settings.items() if value is not None}
        elsewhere = None if cluster_spec is None else SpecRuntime(read_spec(os.fspath(cluster_spec)))
        resumed = find_run(self._runs, os.fspath(resume)) if resume else None
        return self._start(plan_training(given, resumed), elsewhere)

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

    def _resize(self, workers: int | None, ps: int | None) -> None:
        old = self._shape
        self._shape = replace(old, workers=old.workers if workers is None else workers, ps=old.ps if ps is None else ps)

    def _stack(self) -> Stack:
        return docker_stack(self._project, self._file)

    def _start(self, plan: TrainingPlan | ScriptPlan, elsewhere: SpecRuntime | None = None) -> Run:
        folder, needs = name_run(self._runs), plan.needs()
        # Servers that run elsewhere are no part of this project, and their agents keep out a second run.
        release: Callable[[], None] = (lambda: None) if elsewhere else self._project.claim(folder).release
        try:
            runtime = elsewhere or choose_runtime(self._project, self._file)
            prepared = runtime.prepare(self._shape, needs, folder)
            create_run(folder)
            nodes = prepared.nodes
            config: dict[str, Any] = {"workers": nodes.workers, "ps": nodes.ps}
            if nodes.spec:
                config["cluster_spec"] = as_strings(nodes.spec)
            job = Job(result=Result(id=folder.path.name, runtime=runtime.name, config=config), nodes=nodes)
            plan.lay_out(job, folder, prepared.code)
            self._latest_run = Run(job, folder, runtime, release)
            return self._latest_run
        except BaseException:
            release()
            raise
