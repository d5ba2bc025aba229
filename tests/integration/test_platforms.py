"""Settings and mishaps of users' machines, with the real engine and Compose. GPUs and SELinux are stand-ins."""

import gc
import json
import os
import subprocess
from types import SimpleNamespace

import docker
import psutil
import pytest
import yaml

from rig import RELEASED, REPOSITORY, eventually
from tfrig.common.errors import InputError
from tfrig.common.run_folder import RunFolder
from tfrig.doctor import diagnose
from tfrig.environments import image_build
from tfrig.environments.base_image import find_base
from tfrig.environments.docker_api import connect, run_python
from tfrig.host.project import Project
from tfrig.plan.request import Mount
from tfrig.runtimes.docker.compose import compose_program
from tfrig.runtimes.docker.machine import Machine
from tfrig.runtimes.docker.overrides import ComposeOverride, write_gpu_overrides

COMPOSE_FILE = REPOSITORY / "compose/compose.yaml"
LINUX, WSL2 = "6.8.0-generic", "6.6.87.2-microsoft-standard-WSL2"


def machine(kernel=LINUX, *options):
    return Machine(SimpleNamespace(info=lambda: {"KernelVersion": kernel, "SecurityOptions": options}))


@pytest.fixture(params=["the machine's", "TFRIG_TEST_OTHER_COMPOSE"])
def merged(request, needs_docker):
    """Gives the services as a real Compose reads them from the shipped file and some overrides."""
    other = os.environ.get(request.param)
    if not other and request.param != "the machine's":
        pytest.skip(f"{request.param} is not set")

    def services(*overrides):
        files = [word for path in (COMPOSE_FILE, *overrides) for word in ("-f", path)]
        command = [*([other] if other else compose_program()), *files, "config"]
        return yaml.safe_load(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)["services"]

    return services


@pytest.mark.parametrize(
    ("template", "kernel", "ids"),
    [
        (COMPOSE_FILE.parent, LINUX, ["GPU-a", "GPU-b"]),
        (RELEASED, LINUX, ["GPU-a", "GPU-b"]),
        (RELEASED, WSL2, ["all"]),
    ],
    ids=["shipped", "first release's", "WSL2"],
)
def test_each_gpu_is_an_item_of_its_own_and_the_ps_gets_none(merged, tmp_path, template, kernel, ids):
    overrides = write_gpu_overrides(tmp_path, machine(kernel), template / "compose.gpu.yaml", "GPU-a,GPU-b")
    alone = ComposeOverride(has_gpus=True).write_trainer_override(
        tmp_path, machine(kernel), COMPOSE_FILE, "my", "GPU-a,GPU-b"
    )
    services = merged(*overrides, alone)
    for name in ("worker", "trainer"):
        devices = services[name]["deploy"]["resources"]["reservations"]["devices"]
        assert devices == [{"driver": "nvidia", "device_ids": ids, "capabilities": ["gpu"]}]
        assert services[name]["environment"] == {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}
    assert "resources" not in services["ps"].get("deploy", {}) or not services["ps"]["deploy"]["resources"]


def test_under_selinux_only_the_services_with_mounts_lose_their_label_and_nothing_else(merged, tmp_path):
    selinux, mounts = machine(LINUX, "name=selinux"), [Mount(tmp_path, "/code")]
    trainer = ComposeOverride(mounts=mounts).write_trainer_override(tmp_path, selinux, COMPOSE_FILE, "my", "")
    kept, lifted = ["no-new-privileges:true"], ["label=disable", "no-new-privileges:true"]
    for overrides, nodes in (
        ([], kept),
        ([ComposeOverride(mounts=mounts).write_override(tmp_path, selinux, COMPOSE_FILE)], lifted),
    ):
        options = {name: sorted(service["security_opt"]) for name, service in merged(*overrides, trainer).items()}
        assert options == {"ps": nodes, "worker": nodes, "trainer": lifted}


def test_a_stale_credential_helper_does_not_stop_a_build(needs_docker, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(
        json.dumps({"credsStore": "desktop.exe", "credHelpers": {"a.invalid": "gone"}})
    )
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    recipe = image_build._Recipe(f"tfrig-test-{os.getpid()}", "", {"Dockerfile": b"FROM scratch\nCOPY a /\n", "a": b""})
    image_build._build(connect(), recipe)
    assert docker.from_env().api.remove_image(recipe.tag)


def test_a_worker_that_loses_its_gpu_is_recreated_under_odd_docker_settings(own_rig, other_compose, monkeypatch):
    """A file stands in for the driver's device. The worker's own becomes closed to it, and a new one is not."""
    rig, device = own_rig, own_rig.folder / "nvidiactl"
    (rig.folder / "docker").mkdir(exist_ok=True)
    (rig.folder / "docker/config.json").write_text(json.dumps({"credsStore": "desktop.exe"}))
    monkeypatch.setenv("DOCKER_CONFIG", str(rig.folder / "docker"))
    monkeypatch.setenv("DOCKER_DEFAULT_PLATFORM", "linux/s390x")
    device.touch()
    device.chmod(0o666)
    rig.original = rig.original.replace("interval: 5s", "interval: 1s")
    lines = f'volumes: ["{device}:/dev/nvidiactl"]\n    ulimits: {{nofile: {{soft: 1024, hard: 4096}}}}'
    rig.edit(workers=1, ps=0, worker=lines)
    assert "ignores DOCKER_DEFAULT_PLATFORM=linux/s390x" in rig.tfrig("up").stderr
    (first,) = rig.nodes()
    limits = first.exec_run(["sh", "-c", "grep -h 'open files' /proc/[0-9]*/limits"]).output.decode().splitlines()
    assert [line.split()[3] for line in limits].count("4096") >= 2, "the agent, and the helper that forks servers"

    device.chmod(0)
    eventually(lambda: rig.nodes()[0].attrs["State"]["Health"]["Status"] == "unhealthy", "the loss to show")
    device.unlink()
    device.touch()
    device.chmod(0o666)
    claim = Project(rig.project).claim(RunFolder(rig.folder))  # as a run does
    assert "This run keeps the GPU" in rig.tfrig("up").stderr and rig.nodes() == [first]
    claim.release()
    assert f"{first.name} has lost access to its GPU" in rig.tfrig("up").stderr
    (second,) = rig.nodes()
    assert second.id != first.id and second.attrs["State"]["Health"]["Status"] == "healthy"


@pytest.mark.long
def test_without_a_health_check_up_still_waits_for_the_agents(own_rig):
    own_rig.edit(
        workers=1, ps=0, worker='healthcheck: {disable: true}\n    command: [sh, -c, "sleep 8; python -m tfrig_ps"]'
    )
    own_rig.tfrig("up")
    assert b"is ready" in own_rig.nodes()[0].logs()


def test_doctor_passes_here_and_leaves_nothing(needs_docker, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    client, created, create = docker.from_env(), [], docker.APIClient.create_container
    monkeypatch.setattr(
        "docker.APIClient.create_container", lambda *a, **k: created.append(create(*a, **k)) or created[-1]
    )
    diagnosis = diagnose(None, None)
    found = {check.name: check.found for check in diagnosis.checks}
    assert (diagnosis.ok, diagnosis.runtime) == (True, "docker") and client.version()["Version"] in found["engine"]
    assert {"compose", "cgroups", "cpus", "memory", "disk", "python", "gpus"} < found.keys()
    assert "can write" in found["mounts"] or "exempted" in found["mounts"]
    assert len(created) >= 2 and not {c["Id"] for c in created} & {c["Id"] for c in client.api.containers(all=True)}
    assert list(tmp_path.glob("tfrig/projects/.probe*")) == []


def test_a_throw_away_container_leaves_no_socket_open(needs_docker):
    def sockets():
        return len(psutil.Process().net_connections("unix"))

    gc.collect()
    gc.disable()  # the collector would close it, with a warning in whichever test was running
    try:
        before, client = sockets(), connect()
        assert run_python(client, find_base(client), "print(7)") == "7\n"
        client.close()
        assert sockets() <= before
    finally:
        gc.enable()


def test_doctor_and_a_first_up_refuse_a_file_that_compose_does(own_rig):
    own_rig.edit(worker="restrat: always")
    (row,) = [check for check in diagnose(None, own_rig.file).checks if check.status == "failed"]
    with pytest.raises(InputError, match="restrat") as refusal:
        own_rig.cluster().up()
    assert (row.name, f"{row.found} {row.advice}") == ("compose file", str(refusal.value))
