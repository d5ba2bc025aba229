"""The checks of the machine, as `doctor` lists them and as `up` stops at them, against a stand-in for the engine."""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import docker
import pytest

from tfrig.cli import main
from tfrig.environments import image_build
from tfrig.environments.docker_api import connect
from tfrig.host.project import Project
from tfrig.plan.compose_file import PACKAGED
from tfrig.plan.hardware import Gpu
from tfrig.runtimes.choice import runtime_for_run
from tfrig.runtimes.docker import checks, compose, machine
from tfrig.runtimes.docker.machine import Machine

GIB = 1 << 30
GPUS = [Gpu(0, "GPU-aa", "Stand-in"), Gpu(1, "GPU-bb", "Stand-in")]


class Engine:
    """A current engine that holds the base image and has built nothing."""

    def __init__(self, folder):
        self.api, self.compose = self, "2.40.3"
        self.client_path = "/usr/bin/docker"
        self.versions = {
            "Version": "29.2.0",
            "ApiVersion": "1.53",
            "MinAPIVersion": "1.44",
            "Os": "linux",
            "Arch": "amd64",
        }
        self.facts = {"CgroupVersion": "2", "CgroupDriver": "systemd", "MemTotal": 16 * GIB, "NCPU": 4}
        self.facts |= {"CPUSet": True, "CpuCfsQuota": True, "MemoryLimit": True, "DockerRootDir": str(folder)}
        self.facts |= {"Name": platform.node(), "KernelVersion": platform.release()}
        self.free_bytes, self.has_toolkit = 50 * GIB, True
        self.base, self.refusal = "x86_64 3.11.2 glibc 2.36", None

    def version(self):
        return self.versions

    def info(self):
        return self.facts

    def containers(self, **_):
        return []

    def inspect_image(self, name):
        if name.startswith("tfrig-tensorflow"):
            raise docker.errors.ImageNotFound(name, response=SimpleNamespace(status_code=404))
        return {"Id": name, "Architecture": "amd64"}

    def run_python(self, client, image, code, device_requests=None, mounts=(), **_):
        if "libc_ver" in code:
            return self.base
        for mount in mounts:
            if self.refusal:
                raise docker.errors.APIError("", explanation=self.refusal)
            Path(mount["Source"], "written").touch()
        if device_requests and not self.has_toolkit:
            raise docker.errors.APIError("", explanation="could not select device driver")
        return json.dumps([{"id": n, "core": n % 2, "numa_node": 0} for n in range(4)])


class Building(Exception):
    """`up` has passed its checks."""


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("TFRIG_", "DOCKER_", "CUDA_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setattr("tfrig.doctor.has_driver", lambda: False)
    monkeypatch.setattr("tfrig.runtimes.local.isolation.can_isolate", lambda: True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def engine(tmp_path, monkeypatch):
    def build(*_, **__):
        raise Building

    engine = Engine(tmp_path)
    monkeypatch.setattr("tfrig.runtimes.docker.runtime.connect", lambda: engine)
    monkeypatch.setattr("tfrig.runtimes.docker.stack.ensure_images", build)
    for module in (machine, checks, image_build):
        monkeypatch.setattr(module, "run_python", engine.run_python)
    monkeypatch.setattr(compose, "compose_program", lambda: ("docker", "compose"))
    monkeypatch.setattr(compose.Compose, "run", lambda *_: "")
    monkeypatch.setattr(compose, "compose_version", lambda: engine.compose)
    monkeypatch.setattr(checks, "shutil", SimpleNamespace(which=lambda _: engine.client_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=engine.free_bytes))
    return engine


@pytest.fixture
def tfrig(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["tfrig", *arguments])
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        with pytest.raises((SystemExit, Building)) as ended:
            main()
        return getattr(ended.value, "code", "builds"), *capsys.readouterr()

    return call


def troubles(tfrig):
    status, output, _ = tfrig("doctor", "--json")
    diagnosis = json.loads(output)
    assert status == (not diagnosis["ok"])
    return diagnosis["runtime"], [check for check in diagnosis["checks"] if check["status"] != "ok"]


def test_a_current_machine_passes_and_its_threads_are_told_from_its_cores(engine, tfrig):
    status, output, errors = tfrig("doctor")
    assert (status, errors) == (0, "") and "CPUs 0-3: 2 physical cores" in output and "can run tfrig" in output
    assert troubles(tfrig) == ("docker", []) and tfrig("up") == ("builds", "", "")


@pytest.mark.parametrize(
    ("name", "status", "words", "change"),
    [
        ("engine", "failed", "Podman 29.2.0", {"versions": {"Components": [{"Name": "Podman Engine"}]}}),
        ("engine", "failed", "Linux containers", {"versions": {"Os": "windows"}}),
        ("engine", "warning", "20.10 and later", {"versions": {"ApiVersion": "1.40"}}),
        ("engine", "warning", "ignores DOCKER_DEFAULT_PLATFORM", {"env": {"DOCKER_DEFAULT_PLATFORM": "linux/arm64"}}),
        ("compose", "failed", "too old for the Compose file", {"compose": "1.25.0"}),
        ("compose", "failed", "too old for this engine", {"compose": "1.29.2"}),
        ("client", "failed", "`docker exec`", {"client_path": None}),
        ("mounts", "warning", "SELinux", {"facts": {"SecurityOptions": ["name=selinux"]}}),
        ("mounts", "warning", "userns-remap", {"facts": {"SecurityOptions": ["name=userns"]}}),
        ("mounts", "warning", "where the engine is", {"refusal": "bind source path does not exist"}),
        ("mounts", "warning", "snap", {"refusal": "not permitted", "facts": {"DockerRootDir": "/var/snap/docker"}}),
        ("base image", "failed", "Debian-based", {"base": "x86_64 3.12.1 musl 1"}),
        ("cgroups", "warning", "Delegate=", {"facts": {"CPUSet": False, "SecurityOptions": ["name=rootless"]}}),
        ("memory", "failed", "there is 1.0 GiB", {"facts": {"MemTotal": GIB}}),
        ("cpus", "failed", "only CPUs 0-3", {"env": {"TFRIG_CPUSET": "8"}}),
        ("disk", "failed", "TensorFlow takes", {"free_bytes": GIB}),
        ("disk", "warning", "may not fit", {"free_bytes": 3 * GIB}),
    ],
)
def test_doctor_and_up_say_the_same_of_a_trouble(engine, tfrig, monkeypatch, name, status, words, change):
    for variable, value in (change.get("env", {}) | {"TFRIG_RUNTIME": "docker"}).items():
        monkeypatch.setenv(variable, value)
    for field, value in change.items():
        setattr(engine, field, getattr(engine, field, {}) | value if isinstance(value, dict) else value)
    runtime, (check,) = troubles(tfrig)
    sentence = f"{check['found']} {check['advice']}"
    assert (check["name"], check["status"]) == (name, status) and words in sentence and check["advice"]
    ended, _, errors = tfrig("up")
    if status == "failed":
        assert (runtime, errors) == (None, f"{sentence}\n") and ended in (1, 2)
    else:
        assert (runtime, ended, errors) == ("docker", "builds", f"Warning: {sentence}\n")


def test_files_that_cannot_be_read_and_an_absent_base_are_rows_like_any_other(engine, tfrig, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{,")
    (tmp_path / "broken.yaml").write_text("services: [")
    monkeypatch.setenv("TFRIG_BASE_IMAGE", "tfrig-tensorflow:misspelt")
    status, output, _ = tfrig("doctor", "--json", "-f", "broken.yaml")
    rows = {check["name"]: check for check in json.loads(output)["checks"] if check["status"] != "ok"}
    assert (status, list(rows)) == (1, ["compose file", "engine", "base image"])
    assert "at line" in rows["compose file"]["found"] and rows["compose file"]["advice"] == "Correct that line."
    assert "config.json is ignored" in rows["engine"]["found"] and "TFRIG_BASE_IMAGE" in rows["base image"]["found"]


def test_without_the_docker_command_runs_use_local_processes(engine, tfrig):
    engine.client_path = None
    runtime, (check, *_) = troubles(tfrig)
    assert (runtime, check["name"], check["status"]) == ("local", "client", "failed")
    assert runtime_for_run(Project(None), PACKAGED).name == "local"


def test_one_failure_hides_no_other(engine, tfrig):
    engine.free_bytes, engine.facts["MemTotal"] = 0, GIB
    assert [check["name"] for check in troubles(tfrig)[1]] == ["memory", "disk"]


def test_the_disk_of_docker_desktop_is_not_taken_for_this_machines(engine, tfrig):
    engine.facts["Name"], engine.free_bytes = "docker-desktop", 2 * GIB
    assert troubles(tfrig) == ("docker", []) and "own disk cannot be seen" in tfrig("doctor")[1]


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setattr("tfrig.doctor.has_driver", lambda: True)
    for module in ("tfrig.plan.hardware", checks.__name__):
        monkeypatch.setattr(f"{module}.list_gpus", lambda: GPUS)


def test_gpus_without_the_toolkit_stop_only_a_cluster_that_asks_for_them(engine, gpus, tfrig):
    engine.has_toolkit = False
    runtime, (check,) = troubles(tfrig)
    assert (runtime, check["name"], check["status"]) == ("docker", "gpus", "warning") and "Toolkit" in check["advice"]
    assert tfrig("up")[0] == "builds"
    assert tfrig("up", "--gpus", "all") == (2, "", f"{check['found']} {check['advice']}\n")


def test_under_wsl2_asking_for_some_gpus_says_that_containers_get_all(engine, gpus, tfrig):
    engine.facts["KernelVersion"] = "6.6.87.2-microsoft-standard-WSL2"
    assert "a container gets every GPU" in tfrig("up", "--gpus", "1")[2]
    assert tfrig("up", "--gpus", "all") == ("builds", "", "")


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"DOCKER_HOST": "unix:///nonexistent"}, "nothing answers at unix:///nonexistent"),
        ({"DOCKER_HOST": "ssh://me@127.0.0.1:1"}, "another machine, ssh://me@127.0.0.1:1"),
        ({"DOCKER_CONTEXT": "far"}, "another machine, ssh://me@127.0.0.1:1"),
        ({"DOCKER_CONTEXT": "gone"}, "context gone does not exist, and DOCKER_CONTEXT"),
        ({"DOCKER_HOST": "nonsense://"}, "settings cannot be used"),
    ],
)
def test_an_engine_that_cannot_be_reached_is_named_and_local_processes_are_checked(
    tfrig, monkeypatch, variables, words
):
    docker.ContextAPI.create_context("far", host="ssh://me@127.0.0.1:1")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    runtime, (check,) = troubles(tfrig)
    assert (runtime, check["name"], check["status"]) == ("local", "engine", "failed") and words in check["found"]
    assert words in tfrig("up")[2] and "will, using local processes" in tfrig("doctor")[1]


@pytest.mark.parametrize(("options", "caller", "user"), [(None, 1234, "1234:100"), ([], 0, "65532:65532")])
def test_containers_run_as_the_caller_unless_that_is_root(options, caller, user):
    assert Machine(SimpleNamespace(info=lambda: {"SecurityOptions": options})).container_user(caller, 100) == user


@pytest.mark.parametrize(
    ("info", "user"),
    [
        ({"SecurityOptions": ["name=seccomp,profile=default", "name=rootless"]}, "0:0"),
        ({"OperatingSystem": "Docker Desktop", "KernelVersion": "6.10.14-linuxkit"}, "0:0"),
        ({"OperatingSystem": "Docker Desktop", "KernelVersion": "6.6.87.2-microsoft-standard-WSL2"}, "1234:100"),
    ],
)
def test_where_the_engine_maps_container_root_to_the_caller_containers_run_as_that(monkeypatch, info, user):
    monkeypatch.setattr(sys, "platform", "linux")
    assert Machine(SimpleNamespace(info=lambda: info)).container_user(1234, 100) == user


def test_a_compose_of_no_version_passes_and_one_that_is_too_old_promises_no_fallback(engine, tfrig):
    engine.compose = "dev"
    assert troubles(tfrig) == ("docker", [])
    engine.compose = "1.29.2"
    assert troubles(tfrig)[0] is None


def test_a_gpu_that_nobody_asked_for_needs_no_room_for_cuda(engine, gpus, tfrig):
    engine.free_bytes = 5 * GIB
    assert troubles(tfrig) == ("docker", [])
    assert "TensorFlow takes about 18" in tfrig("up", "--gpus", "all")[2]


def test_an_empty_current_context_is_the_default_one(tfrig, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"currentContext": ""}')
    monkeypatch.setattr(docker, "from_env", lambda **_: client)
    client = Mock()
    assert connect() is client


#: Other packages are imported first, since on Windows they would have taken their own branches.
WINDOWS = """
import os, sys, docker, filelock, psutil, pydantic, rich.live, typer
sys.modules.update(dict.fromkeys(["fcntl", "termios", "resource", "pwd", "grp", "tty"]))
del os.getuid, os.getgid, os.killpg
import tfrig.pytest_plugin, tfrig.cli, tfrig.cluster, tfrig.doctor
sys.platform = "win32"
tfrig.cli.main()
"""


@pytest.mark.parametrize("command", ["up", "server", "doctor", "bench", "lab placement"])
def test_windows_is_told_of_wsl2(command):
    done = subprocess.run([sys.executable, "-c", WINDOWS, *command.split()], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "inside WSL2" in done.stderr and "Traceback" not in done.stderr
