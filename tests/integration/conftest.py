import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from rig import REPOSITORY, Rig
from tfrig.compose_file import PACKAGED
from tfrig.data import load_dataset, sample_file
from tfrig.project import Project
from tfrig.runtimes import choose_runtime


@pytest.fixture(scope="session")
def mnist():
    """The full set if TFRIG_DATA has it, else the sample. No test downloads MNIST."""
    path = Path(os.environ.get("TFRIG_DATA") or sample_file()).resolve()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFRIG_DATA", str(path))
        yield load_dataset(path)


@pytest.fixture(scope="session")
def uses_docker():
    """Raises under TFRIG_RUNTIME=docker when there is none, so that nothing skips in CI."""
    return choose_runtime(Project("tfrig-test"), PACKAGED).name == "docker"


@pytest.fixture(scope="session")
def shared_rig(tmp_path_factory, uses_docker, mnist):
    rig = Rig(tmp_path_factory.mktemp("shared"), "shared", uses_docker)
    yield rig
    rig.close()


@pytest.fixture
def rig(shared_rig):
    """The cluster that most tests share. Each names the shape that it needs."""
    yield shared_rig
    shared_rig.edit()


@pytest.fixture
def needs_docker(uses_docker):
    if not uses_docker:
        pytest.skip("needs Docker")


@pytest.fixture
def docker_rig(needs_docker, rig):
    return rig


@pytest.fixture
def own_rig(needs_docker, mnist):
    """For a test that starts from nothing, or leaves the cluster unfit for others."""
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        rig = Rig(Path(folder), "own", uses_docker=True)
        yield rig
        rig.close()


@pytest.fixture(scope="session")
def small_data(tmp_path_factory, mnist):
    """1,001 digits, so that the last batch of an epoch is short."""
    path = tmp_path_factory.mktemp("data") / "small.npz"
    chosen = np.random.default_rng(0).permutation(len(mnist.x_train))[:1001]
    np.savez(
        path, x_train=mnist.x_train[chosen], y_train=mnist.y_train[chosen], x_test=mnist.x_test, y_test=mnist.y_test
    )
    return path


@pytest.fixture
def full_size_data(mnist, tmp_path, monkeypatch):
    """The sample's epochs are so short that a run on it is mostly exchange. Here it is repeated to MNIST's size."""
    if repeats := 60_000 // len(mnist.x_train) - 1:
        x, y = (np.repeat(array, repeats + 1, axis=0) for array in (mnist.x_train, mnist.y_train))
        np.savez(tmp_path / "repeated.npz", x_train=x, y_train=y, x_test=mnist.x_test, y_test=mnist.y_test)
        monkeypatch.setenv("TFRIG_DATA", str(tmp_path / "repeated.npz"))


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    """Gives a function that installs tfrig apart from the checkout, and returns an environment that uses it."""

    @functools.cache
    def installed(source):
        folder = tmp_path_factory.mktemp("installed")
        if source == "wheel":
            build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, REPOSITORY]
            subprocess.run(build, check=True, capture_output=True, timeout=300)
            (requirement,) = folder.glob("*.whl")
        else:
            requirement = f"git+file://{REPOSITORY}"
        pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
        subprocess.run([*pip, "--target", folder / "site", requirement], check=True, capture_output=True, timeout=300)
        where = [sys.executable, "-c", "import tfrig.paths; print(tfrig.paths.ASSETS)"]
        environment = os.environ | {"PYTHONPATH": str(folder / "site")}
        assets = subprocess.run(where, cwd=folder, env=environment, capture_output=True, text=True, timeout=60).stdout
        assert assets.startswith(str(folder))
        return environment

    return installed
