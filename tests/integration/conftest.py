import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import lasting
from counting import NUMBERED
from kube import KUBECONFIG, KubeRig
from rig import CPUS, REPOSITORY, Rig
from tfrig.common.cpuset import format_cpus
from tfrig.data import load_dataset, sample_file
from tfrig.host.project import Project
from tfrig.plan.compose_file import PACKAGED
from tfrig.runtimes.choice import runtime_for_run
from tfrig.runtimes.docker.compose import compose_program
from tfrig.runtimes.local.isolation import can_isolate

SHARED_RIG = pytest.StashKey[Rig]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """The shared cluster goes with its group of tests: each idle node's health check takes 2.5% of a core."""
    outcome = yield
    rig = item.config.stash.get(SHARED_RIG, None)
    ends_group = nextitem and nextitem.get_closest_marker("xdist_group") != item.get_closest_marker("xdist_group")
    if ends_group and rig and rig.docker and rig.containers():
        rig.cluster().down()
    return outcome


@pytest.fixture(scope="session", autouse=True)
def same_cpus_everywhere():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFRIG_CPUSET", format_cpus(CPUS))
        yield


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
    return runtime_for_run(Project("tfrig-test"), PACKAGED).name == "docker"


@pytest.fixture(scope="session")
def shared_rig(pytestconfig, tmp_path_factory, uses_docker, mnist):
    rig = pytestconfig.stash[SHARED_RIG] = Rig(tmp_path_factory.mktemp("shared"), "shared", uses_docker)
    yield rig
    rig.close()


@pytest.fixture
def rig(shared_rig):
    """The cluster that most tests share. Each names the shape that it needs."""
    yield shared_rig
    shared_rig.edit()


@pytest.fixture(scope="session")
def lasting_nodes(mnist):
    with tempfile.TemporaryDirectory() as folder, lasting.serving(Path(folder)) as (helper, variables):
        rig = Rig(Path(folder), "quick", uses_docker=False)
        rig.helper = helper
        yield rig, variables
        rig.close()


@pytest.fixture
def quick_rig(request, monkeypatch):
    """Real servers, without the seconds that containers and imports take. Up to 2 ps and 3 workers."""
    if not can_isolate():
        return request.getfixturevalue("rig")
    rig, variables = request.getfixturevalue("lasting_nodes")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(rig.folder)  # or the helper, which is in the checkout, would count as the script's own code
    monkeypatch.setattr(
        "tfrig.runs.explain.write_report", lambda *_: None
    )  # a second for each run; commands still draw it
    return rig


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


@pytest.fixture
def kube(mnist, monkeypatch):
    if not KUBECONFIG:
        pytest.skip("needs a Kubernetes cluster for tests, in TFRIG_TEST_KUBECONFIG")
    with tempfile.TemporaryDirectory() as folder:
        rig = KubeRig(Path(folder))
        for name, value in rig.environment.items():
            monkeypatch.setenv(name, value)
        yield rig
        rig.close()


@pytest.fixture
def other_compose(own_rig, monkeypatch):
    """Makes `docker compose` the release that TFRIG_TEST_OTHER_COMPOSE names, if it names one."""
    if other := os.environ.get("TFRIG_TEST_OTHER_COMPOSE"):
        (plugins := own_rig.folder / "docker" / "cli-plugins").mkdir(parents=True)
        (plugins / "docker-compose").symlink_to(other)
        monkeypatch.setenv("DOCKER_CONFIG", str(plugins.parent))
        compose_program.cache_clear()
    yield other
    compose_program.cache_clear()


@pytest.fixture(scope="session")
def small_data(tmp_path_factory, mnist):
    """1,001 digits, so that the last batch of an epoch is short."""
    path = tmp_path_factory.mktemp("data") / "small.npz"
    chosen = np.random.default_rng(0).permutation(len(mnist.x_train))[:1001]
    np.savez(
        path, x_train=mnist.x_train[chosen], y_train=mnist.y_train[chosen], x_test=mnist.x_test, y_test=mnist.y_test
    )
    return path


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    """For counting_model.py. The labels are easy to learn, so that no stalled loss sends a run back to its start."""
    path, x = tmp_path_factory.mktemp("data") / "numbered.npz", np.arange(NUMBERED, dtype=np.float32)[:, None]
    np.savez(path, x_train=x, y_train=x / NUMBERED, x_test=x[:10], y_test=x[:10] / NUMBERED)
    return path


@pytest.fixture(scope="session")
def points(tmp_path_factory):
    """420 to train on, so that an epoch's last round and its last batch are short."""
    path, chance = tmp_path_factory.mktemp("data") / "points.npz", np.random.RandomState(0)
    x = chance.normal(size=(525, 12)).astype(np.float32)
    np.savez(path, x=x, y=(x @ chance.normal(size=(12, 3))).argmax(axis=1))
    return path


@pytest.fixture(scope="session")
def full_size_data(mnist, tmp_path_factory):
    """The sample's epochs are so short that a run on it is mostly exchange. Here it is repeated to MNIST's size."""
    if not (repeats := 60_000 // len(mnist.x_train) - 1):
        return os.environ["TFRIG_DATA"]
    path = tmp_path_factory.mktemp("data") / "repeated.npz"
    x, y = (np.repeat(array, repeats + 1, axis=0) for array in (mnist.x_train, mnist.y_train))
    np.savez(path, x_train=x, y_train=y, x_test=mnist.x_test, y_test=mnist.y_test)
    return path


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
        where = [sys.executable, "-c", "import tfrig.host.paths; print(tfrig.host.paths.ASSETS)"]
        environment = os.environ | {"PYTHONPATH": str(folder / "site")}
        assets = subprocess.run(where, cwd=folder, env=environment, capture_output=True, text=True, timeout=60).stdout
        assert assets.startswith(str(folder))
        return environment

    return installed
