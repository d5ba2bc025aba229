"""The ``tfrig_cluster`` fixture. pytest finds it wherever tfrig is installed."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tfrig.api.cluster import Cluster


@pytest.fixture
def tfrig_cluster(tmp_path: Path) -> Iterator["Cluster"]:
    """A tfrig.Cluster of this test's own, with 1 ps and 2 workers. It starts on first use, and is removed after."""
    from tfrig.api.scratch import Scratch  # here, so that suites that do not use it start no slower

    with Scratch("pytest", tmp_path / "runs") as scratch:
        yield scratch.cluster()
