"""A cluster of one's own for a test, an experiment or the benchmark, which leaves the user's untouched."""

import os
import secrets
import shutil
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from tfrig.cluster import Cluster
from tfrig.common.errors import InputError
from tfrig.compose_file import PACKAGED
from tfrig.containers.engine import NoEngine
from tfrig.data import load_dataset
from tfrig.paths import user_path
from tfrig.project import Project
from tfrig.runs import name_run


class Scratch:
    """It has a name and a copy of the Compose file of its own. Leaving the ``with`` block removes all but the runs."""

    def __init__(self, purpose: str, runs: Path) -> None:
        self._project = Project(f"tfrig-{purpose}-{secrets.token_hex(2)}")
        self._project.mark_scratch()
        self.file = Path(shutil.copy(PACKAGED, self._project.state))
        self._runs = runs
        self._clusters: list[Cluster] = []

    def cluster(self, workers: int = 2, ps: int = 1, gpus: str | None = None, cpus: str | None = None) -> Cluster:
        """The one cluster, in this shape from its next run on."""
        cluster = Cluster(
            self._project.name, file=self.file, runs=self._runs, workers=workers, ps=ps, gpus=gpus, cpus=cpus
        )
        self._clusters.append(cluster)
        return cluster

    def command(self, *arguments: str) -> list[str]:
        """A tfrig command for this cluster."""
        return [sys.executable, "-m", "tfrig", "-p", self._project.name, "-f", str(self.file), *arguments]

    def __enter__(self) -> "Scratch":
        return self

    def __exit__(self, *_: object) -> None:
        for cluster in self._clusters:
            if cluster._latest_run:
                cluster._latest_run.stop()
        with suppress(NoEngine, InputError):  # it had no containers
            self.cluster().down()
        shutil.rmtree(self._project.state, ignore_errors=True)


class Study:
    """The folder of an experiment or a benchmark. While the ``with`` block lasts, it can hold MNIST for scripts."""

    def __init__(self, runs: Path, name: str) -> None:
        self.folder = runs.resolve() / f"{name}-{name_run(runs).path.name}"
        self.dataset: str | None = None

    @cached_property
    def mnist(self) -> Path:
        """An .npz with Keras's keys."""
        dataset = load_dataset(user_path(data) if (data := os.environ.get("TFRIG_DATA")) else None)
        if dataset.x_train[0].size != 784 or dataset.x_train.dtype != np.uint8:
            raise InputError(f"This needs MNIST, and TFRIG_DATA holds other data ({dataset.name}). Unset it.")
        archive, self.dataset = self.folder / "mnist.npz", dataset.name
        x_train, x_test = (x.reshape(-1, 28, 28) for x in (dataset.x_train, dataset.x_test))
        np.savez(archive, x_train=x_train, y_train=dataset.y_train, x_test=x_test, y_test=dataset.y_test)
        archive.chmod(0o644)
        return archive

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True)
        return self

    def __exit__(self, *_: object) -> None:
        (self.folder / "mnist.npz").unlink(missing_ok=True)
        with suppress(OSError):  # unless it has runs
            self.folder.rmdir()
