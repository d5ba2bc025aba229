"""A cluster of one's own for a test, an experiment or the benchmark, which leaves the user's untouched."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tfrig.cluster import Cluster
from tfrig.common.errors import InputError
from tfrig.compose_file import PACKAGED
from tfrig.containers.engine import NoEngine


@contextmanager
def scratch_cluster(purpose: str, runs: Path, workers: int = 2, ps: int = 1) -> Iterator[Cluster]:
    """It has a name and a copy of the Compose file of its own, and is removed at the end. The runs are kept."""
    cluster = Cluster(f"tfrig-{purpose}-{secrets.token_hex(2)}", runs=runs, workers=workers, ps=ps)
    state = cluster._project.state
    cluster._file = Path(shutil.copy(PACKAGED, state))
    try:
        yield cluster
    finally:
        if cluster._latest_run:
            cluster._latest_run.stop()
        with suppress(NoEngine, InputError):  # it had no containers
            cluster.down()
        shutil.rmtree(state, ignore_errors=True)
