"""Checks of the Docker engine before a cluster starts on it. They build nothing."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import docker
from docker.utils.config import find_config_file

from tfrig.common.errors import InputError, TfrigError, Unavailable
from tfrig.environments.base_image import find_base, held_base, wanted_base
from tfrig.environments.docker_api import engine_address, explanation, run_python
from tfrig.environments.image_build import has_tensorflow, platform_of
from tfrig.environments.wheels import lock_file
from tfrig.host.machine_checks import Checks, Found, check_disk
from tfrig.host.paths import cache_folder
from tfrig.plan.hardware import describe_gpus, describe_pool, gpus_for, list_gpus
from tfrig.plan.request import check_memory
from tfrig.runtimes.docker.compose import Compose, check_compose
from tfrig.runtimes.docker.machine import Machine

OLDEST_API_VERSION = "1.41"  # Engine 20.10
#: What the first build takes at its peak, in tfrig's cache and in the engine's folder. CUDA's are estimates.
WHEELS_BYTES = {False: 500 << 20, True: 4 << 30}
BUILD_BYTES = {False: 3 << 30, True: 14 << 30}
#: These hold for as long as a cluster is up, and take most of a second each.
ONLY_AT_FIRST = ("compose", "compose file", "mounts")


def engine_checks(
    machine: Machine, file: Path, workers: int, ps: int, cpus: str | None, gpus: str | None, *, pull: bool
) -> Checks:
    """Return the checks in order. Those that need a container are skipped without a base image or ``pull``."""
    return {
        "engine": lambda: check_engine(machine),
        "compose": lambda: check_compose(machine.client.version().get("MinAPIVersion", "1.0")),
        "client": check_client,
        "compose file": lambda: _check_file(file),
        "cgroups": lambda: _check_cgroups(machine),
        "memory": lambda: check_memory(workers, ps, machine.info["MemTotal"]),
        "base image": lambda: _check_base(machine.client, pull),
        "cpus": lambda: _check_cpus(machine, cpus, workers),
        "gpus": lambda: _check_gpus(machine, gpus),
        "mounts": lambda: _check_mounts(machine),
        "disk": lambda: _check_disk(machine, cuda=bool(gpus)),
    }


def check_engine(machine: Machine) -> Found:
    """Raise Unavailable unless the engine is Docker with Linux containers, and warn of odd client settings."""
    version = machine.client.version()
    address = engine_address()
    if any("podman" in part["Name"].lower() for part in version.get("Components") or ()):
        raise Unavailable(
            f"The engine at {address} is Podman {version['Version']}, which tfrig does not support.",
            advice="Use Docker, or set TFRIG_RUNTIME=local for `tfrig train` and `tfrig run`.",
        )
    if version["Os"] != "linux":
        raise Unavailable(f"The engine runs {version['Os']} containers.", advice="Switch it to Linux containers.")
    lock_file(version["Arch"], cuda=False)  # raises if TensorFlow has no wheels for this architecture
    rootless = ", rootless" if machine.has("rootless") else ""
    text = f"Docker {version['Version']} for {version['Arch']}{rootless}, at {address}."
    if docker.utils.version_lt(version["ApiVersion"], OLDEST_API_VERSION):
        return Found(text, "tfrig is tested with 20.10 and later. Upgrade it if anything fails.")
    forced = os.environ.get("DOCKER_DEFAULT_PLATFORM")
    if forced and forced.split("/")[:2] != ["linux", version["Arch"]]:
        advice = "Unset it before you use plain Compose on this cluster."
        return Found(f"{text} tfrig builds for that, and ignores DOCKER_DEFAULT_PLATFORM={forced}.", advice)
    settings = find_config_file()
    try:
        if settings:
            json.loads(Path(settings).read_bytes())
    except (OSError, ValueError) as error:
        return Found(f"{text} The client configuration {settings} is ignored: {error}.", "Correct or remove that file.")
    return Found(text)


def check_client() -> Found:
    """Raise Unavailable without the `docker` command, whose `exec` is the way into the containers."""
    path = shutil.which("docker")
    if not path:
        raise Unavailable(
            "The `docker` command is not installed, and tfrig reaches its containers with `docker exec`.",
            advice="Install Docker's command-line client.",
        )
    return Found(f"{path}.")


def _check_file(file: Path) -> Found:
    """Have Compose read the file, with placeholders for the variables that `up` sets later."""
    images = dict.fromkeys(("TFRIG_NODE_IMAGE", "TFRIG_TRAINER_IMAGE"), "tfrig")
    numbers = dict.fromkeys(("TFRIG_OWNER", "TFRIG_USER", "TFRIG_CPUS", "TFRIG_TRAINER_CPUS"), "0")
    try:
        Compose("tfrig", (file,), images | numbers).run("config", "--quiet")
    except Unavailable:
        return Found(f"{file} cannot be checked until Compose is installed.")
    except TfrigError as error:
        found, _, advice = str(error).rpartition("\n")
        raise InputError(" ".join(found.split()), advice=advice) from None
    return Found(f"Compose can read {file}.")


def _check_cgroups(machine: Machine) -> Found:
    text = f"Version {machine.info.get('CgroupVersion', 1)}, with the driver {machine.info.get('CgroupDriver')}."
    uses = {"CPUSet": "pin nodes", "CpuCfsQuota": "slow a node", "MemoryLimit": "limit memory"}
    lacking = [use for key, use in uses.items() if not machine.info.get(key)]
    if not lacking:
        return Found(text)
    advice = "Enable the cpuset, cpu and memory controllers on the engine's machine."
    if machine.has("rootless"):
        advice = "A rootless engine needs cgroup v2, and `Delegate=cpu cpuset memory` in systemd's user@.service."
    return Found(f"{text} The engine cannot {' or '.join(lacking)}.", advice)


def _check_base(client: docker.DockerClient, pull: bool) -> Found:
    base = find_base(client) if pull else held_base(client)
    if not base:
        if os.environ.get("TFRIG_BASE_IMAGE"):
            text = f"TFRIG_BASE_IMAGE names {wanted_base()!r}, which Docker does not have locally."
            return Found(text, "`up` will try to pull it. Check the name, or unset the variable.")
        return Found(f"{wanted_base()} will be pulled. Where no registry is reachable, `make base-image` makes one.")
    if has_tensorflow(client, cuda=False):
        return Found(f"{base}, and the TensorFlow image is already built.")
    return Found(f"{base}, with Python {platform_of(client, base).python_version}. The first `up` builds on it.")


def _check_cpus(machine: Machine, requested: str | None, workers: int) -> Found:
    if not held_base(machine.client):
        return Found(f"{machine.info['NCPU']} CPUs. Their layout is checked after the first `up`.")
    return describe_pool(machine.cpu_pool(requested), workers)


def _check_gpus(machine: Machine, requested: str | None) -> Found:
    """Try the reservation on a throw-away container, before any of the cluster depends on it."""
    gpus = gpus_for(requested)
    found = describe_gpus(gpus)
    base = held_base(machine.client) if gpus else None
    if not base:
        return found
    lock_file(machine.client.version()["Arch"], cuda=True)
    ids = machine.device_ids([gpu.uuid for gpu in gpus])
    request = docker.types.DeviceRequest(driver="nvidia", device_ids=ids, capabilities=[["gpu"]])
    try:
        run_python(machine.client, base, "", device_requests=[request])
    except docker.errors.APIError as error:
        raise InputError(
            f"The Docker engine cannot give a container GPUs ({error.explanation}).",
            advice="Install the NVIDIA Container Toolkit and restart Docker, or leave out --gpus.",
        ) from None
    if machine.is_wsl and len(gpus) < len(list_gpus()):
        text = f"{found.text} Under WSL2 a container gets every GPU, and only TensorFlow is limited to these."
        return Found(text, "A script that sets CUDA_VISIBLE_DEVICES itself can reach the others.")
    return found


def _check_mounts(machine: Machine) -> Found:
    """Check that a container can write in a mounted folder. Failure is a warning, since only runs need it."""
    if not (base := held_base(machine.client)):
        return Found("Not checked yet: that needs the base image.")
    if problem := _try_to_write(machine, base):
        advice = (
            "Runs need the engine to share this machine's folders: run tfrig where the engine is, or see its settings."
        )
        if machine.info.get("DockerRootDir", "").startswith("/var/snap/"):
            advice = "Docker's snap is confined too tightly for tfrig. Install Docker Engine from a package instead."
        return Found(f"A container could not write to a mounted folder: {problem}", advice)
    protections = {"userns": "userns-remap", "selinux": "SELinux"}
    lifted = [name for option, name in protections.items() if machine.has(option)]
    if lifted:
        return Found(
            f"Containers that mount your files are exempted from the engine's {' and '.join(lifted)}.",
            "They still have no root, capabilities or internet. TFRIG_RUNTIME=local uses no containers.",
        )
    return Found("Containers can write to a mounted folder.")


def _try_to_write(machine: Machine, base: str) -> str | None:
    """Write a file from a container that is as confined as a node. Return what went wrong, or None."""
    user = machine.container_user(os.getuid(), os.getgid())
    options = machine.mount_settings()
    options |= {"cap_drop": ["ALL"], "security_opt": ["no-new-privileges:true", *options.get("security_opt", ())]}
    with tempfile.TemporaryDirectory(dir=cache_folder("projects"), prefix=".probe-") as folder:
        if os.getuid() == 0:
            os.chown(folder, *map(int, user.split(":")))
        mounts = [docker.types.Mount("/probe", folder, type="bind")]
        try:
            run_python(machine.client, base, "open('/probe/written', 'w')", mounts=mounts, user=user, **options)
        except (TfrigError, docker.errors.APIError) as error:
            reason = explanation(error).removesuffix(getattr(error, "advice", "")).strip()
            return f"{reason.splitlines()[-1].rstrip('.')}."
        return None if Path(folder, "written").exists() else "the file that it wrote is not on this machine."


def _check_disk(machine: Machine, cuda: bool) -> Found:
    is_built = has_tensorflow(machine.client, cuda=cuda)
    needed = {Path.cwd(): 0, cache_folder(): 0 if is_built else WHEELS_BYTES[cuda]}
    if folder := machine.image_folder():
        return check_disk(needed | {folder: 0 if is_built else BUILD_BYTES[cuda]})
    text, advice = check_disk(needed)
    return Found(f"{text} The engine's own disk cannot be seen from here.", advice)
