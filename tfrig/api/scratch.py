"""A cluster of one's own for a test, an experiment or the benchmark, which leaves the user's untouched."""

import secrets
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from tfrig.api.cluster import Cluster
from tfrig.common.errors import InputError, Unavailable
from tfrig.host.project import Project
from tfrig.plan.compose_file import PACKAGED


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
        with suppress(Unavailable, InputError):  # it had no containers
            self.cluster().down()
        shutil.rmtree(self._project.state, ignore_errors=True)
