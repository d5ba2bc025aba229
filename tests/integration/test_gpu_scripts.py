"""`run --gpus` on local processes, and the packed Python, with stand-ins for NVML and for a TensorFlow with CUDA."""

import json
import os
import tarfile

import pytest

from rig import Rig
from stand_in_driver import MEMORY_BYTES, UUID, compile_nvml
from tfrig.environments.image_build import ensure_images
from tfrig.environments.interpreter import PACKED, PYTHON, packed_archive
from tfrig.plan.hardware import Gpu, has_driver
from tfrig.runtimes.local import runtime

pytestmark = pytest.mark.skipif(has_driver(), reason="has a real NVIDIA driver")
#: Its files are named as TensorFlow's are, by which a stack is recognised.
TENSORFLOW = {
    "__init__.py": "import types\nconfig = types.SimpleNamespace(list_physical_devices=lambda kind: [0])",
    "python/training/server_lib.py": "import time\ndef join(): time.sleep(600)",
}
SERVES = """
import json, os, time
from tensorflow.python.training.server_lib import join
if json.loads(os.environ["TF_CONFIG"])["task"]["type"] != "chief":
    {}
"""


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    """Puts the stand-in where the nodes find it."""
    (folder := tmp_path / "driver").mkdir()
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{compile_nvml(folder)}:{os.environ.get('LD_LIBRARY_PATH', '')}")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives a function that runs a script with --gpus all, on a host that lists a GPU and installs nothing."""
    environment = runtime.tensorflow_environment()
    monkeypatch.setenv("TFRIG_RUNTIME", "local")
    monkeypatch.setattr(runtime, "gpus_for", lambda _: [Gpu(0, UUID, "Stand-in")])
    monkeypatch.setattr(runtime, "tensorflow_environment", lambda cuda: environment)
    monkeypatch.setattr("tfrig.runs.explain.write_report", lambda *_: None)
    (code := tmp_path / "code").mkdir()
    monkeypatch.chdir(code)
    rig = Rig(tmp_path, "gpus", uses_docker=False)

    def run_script(source, on, sees_gpu=False):
        if sees_gpu:
            environment["PYTHONPATH"] = f"{tmp_path / 'site-packages'}:{environment['PYTHONPATH']}"
            for name, text in TENSORFLOW.items():
                (file := tmp_path / "site-packages" / "tensorflow" / name).parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text)
        (code / "my.py").write_text(source)
        started = rig.cluster(workers=1, ps=0, gpus="all").run(code / "my.py", on=on, timeout_seconds=90)
        return started.wait(), started.folder

    yield run_script
    rig.close()


@pytest.mark.parametrize(("on", "node"), [("chief", "worker-1"), ("workers", "worker-1"), ("single", "trainer")])
def test_a_node_without_the_driver_stops_the_run_before_the_script_starts(run, capsys, on, node):
    result, _ = run("print('began')", on)
    assert result.status == "failed" and "began" not in capsys.readouterr().out
    assert f"{node} was given a GPU" in result.error and "libnvidia-ml.so.1: cannot open" in result.error


def test_a_broken_driver_is_quoted(run, nvml, monkeypatch):
    monkeypatch.setenv("STAND_IN_ERROR", "18")
    assert "Driver/library version mismatch" in run("", "workers")[0].error


def test_a_tensorflow_that_cannot_use_the_gpu_stops_the_run(run, nvml):
    result, _ = run("", "workers")
    assert result.status == "failed" and "cannot use it: its TensorFlow" in result.error


@pytest.mark.parametrize(("waiting", "others_use"), [("join()", 80), ("time.sleep(600)", 0)])
def test_gpu_workers_that_only_wait_are_stopped_after_the_chief(run, nvml, monkeypatch, capsys, waiting, others_use):
    monkeypatch.setenv("STAND_IN_USE", str(others_use))
    result, _ = run(SERVES.format(waiting), "all", sees_gpu=True)
    assert result.status == "finished", result.error
    assert "the idle tasks are stopped" in capsys.readouterr().err


def test_a_script_that_runs_alone_has_gpu_figures(run, nvml, monkeypatch):
    monkeypatch.setenv("STAND_IN_USE", "80")
    result, folder = run("", "single", sees_gpu=True)
    assert result.status == "finished", result.error
    (samples,) = json.loads((folder / "timeline.json").read_text())["samples"].values()
    assert [0.8, MEMORY_BYTES] in [sample[-2:] for sample in samples]


def open_to_all(entry):
    entry.mode = 0o755
    return entry


def test_the_packed_python_finds_a_driver_that_only_ld_library_path_offers(needs_docker, own_rig, tmp_path):
    """It must also bring all of glibc that the driver links, since an image's may be of another release."""
    images = ensure_images(own_rig.docker, cuda=False)
    ask = "from tfrig_ps import nvml; print(*nvml.gpu_uuids()); print(open('/proc/self/maps').read())"
    container = own_rig.docker.containers.create(
        images.node,
        ["60"],
        entrypoint=["sleep"],
        environment={"LD_LIBRARY_PATH": "/absent:/driver"},
        network_mode="none",
    )
    try:
        with tarfile.open(tmp_path / "extra.tar", "w") as tar:
            tar.add(compile_nvml(tmp_path) / "libnvidia-ml.so.1", "driver/libnvidia-ml.so.1")
            tar.add(tmp_path, PACKED, recursive=False, filter=open_to_all)
        container.put_archive("/", (tmp_path / "extra.tar").read_bytes())
        container.put_archive(PACKED, packed_archive(own_rig.docker, images.trainer).read_bytes())
        container.start()
        uuid, *maps = container.exec_run([*PYTHON, "-c", ask]).output.decode().splitlines()
    finally:
        container.remove(force=True)
    assert uuid == UUID
    libraries = {line.split()[-1] for line in maps if ".so" in line}
    assert {path for path in libraries if not path.startswith(PACKED)} == {"/driver/libnvidia-ml.so.1"}
