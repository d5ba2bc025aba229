"""The engine's machine, and the checks of it. Under Docker Desktop it is a virtual one, so the engine is asked."""

import hashlib
import json
import os
import platform
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import docker

from tfrig.common import topology
from tfrig.common.errors import InputError, Unavailable
from tfrig.common.folder import replacing
from tfrig.common.topology import Cpu
from tfrig.host.checks import Checks, Found, check_disk
from tfrig.host.paths import cache_folder
from tfrig.images.base import find_base, held_base, wanted_base
from tfrig.images.build import has_tensorflow
from tfrig.images.engine import UNPRIVILEGED_UID, engine_address, run_python
from tfrig.images.wheels import lock_file
from tfrig.plan.cpus import allowed_cpus, describe_pool
from tfrig.plan.gpus import describe_gpus, gpus_for, list_gpus
from tfrig.plan.shape import check_memory
from tfrig.runtimes.docker.compose import check_compose

OLDEST_API_VERSION = "1.41"  # Engine 20.10
#: What the first build takes at its peak, by whether it has CUDA: in tfrig's cache, and in the engine's folder.
WHEELS_BYTES = {False: 500 << 20, True: 4 << 30}
BUILD_BYTES = {False: 3 << 30, True: 14 << 30}


class Machine:
    """It asks the engine once, so make one for each command."""

    def __init__(self, client: docker.DockerClient) -> None:
        self._client = client

    @cached_property
    def _info(self) -> dict[str, Any]:
        return dict(self._client.info())

    def checks(self, workers: int, ps: int, cpus: str | None, gpus: str | None, *, pull: bool) -> Checks:
        """They build nothing. Without ``pull`` and a base image, they leave out what takes a container."""
        return {
            "engine": self.check_engine,
            "compose": lambda: check_compose(self._client.version().get("MinAPIVersion", "1.0")),
            "mounts": self._check_mounts,
            "cgroups": self._check_cgroups,
            "memory": lambda: check_memory(workers, ps, self._info["MemTotal"]),
            "base image": lambda: self._check_base(pull),
            "cpus": lambda: self._check_cpus(cpus, workers),
            "gpus": lambda: self._check_gpus(gpus),
            "disk": lambda: self._check_disk(cuda=bool(gpus)),
        }

    def check_engine(self) -> Found:
        version, address = self._client.version(), engine_address()
        if any("podman" in part["Name"].lower() for part in version.get("Components") or ()):
            raise Unavailable(
                f"The engine at {address} is Podman {version['Version']}, which tfrig does not support.",
                advice="Use Docker, or set TFRIG_RUNTIME=local for `tfrig train` and `tfrig run`.",
            )
        if version["Os"] != "linux":
            raise Unavailable(f"The engine runs {version['Os']} containers.", advice="Switch it to Linux containers.")
        text = f"Docker {version['Version']} for {version['Arch']}{', rootless' * self._has('rootless')}, at {address}."
        if docker.utils.version_lt(version["ApiVersion"], OLDEST_API_VERSION):
            return Found(text, "tfrig is tested with 20.10 and later. Upgrade it if anything fails.")
        lock_file(version["Arch"], cuda=False)
        forced = os.environ.get("DOCKER_DEFAULT_PLATFORM")
        if forced and forced.split("/")[:2] != ["linux", version["Arch"]]:
            advice = "Unset it before you use plain Compose on this cluster."
            return Found(f"{text} tfrig builds for that, and ignores DOCKER_DEFAULT_PLATFORM={forced}.", advice)
        return Found(text)

    def container_user(self, uid: int, gid: int) -> tuple[int, int]:
        """The uid and gid under which a container writes files that the caller can own."""
        if self._has("rootless"):
            return 0, 0  # which such an engine maps to the caller
        return (uid, gid) if uid else (UNPRIVILEGED_UID, UNPRIVILEGED_UID)

    def mount_settings(self) -> dict[str, Any]:
        """What a Compose service needs to use the caller's files. Relabelling or re-owning would change those."""
        settings: dict[str, Any] = {"userns_mode": "host"} if self._has("userns") else {}
        return settings | ({"security_opt": ["label=disable"]} if self._has("selinux") else {})

    @property
    def can_hide_gpus(self) -> bool:
        """Under WSL2, a container gets all the GPUs or none."""
        return "microsoft" not in self._info["KernelVersion"].lower()

    def cpu_pool(self, requested: str | None) -> list[Cpu]:
        return allowed_cpus(self._topology(), requested, os.environ.get("TFRIG_CPUSET"))

    def _has(self, feature: str) -> bool:
        return any(option.split(",")[0] == f"name={feature}" for option in self._info.get("SecurityOptions") or ())

    def _check_mounts(self) -> Found:
        address = urlsplit(engine_address())
        if address.hostname not in (None, "localhost", "127.0.0.1", "::1"):
            return Found(
                f"The engine is on another machine, {address.hostname}.",
                "Runs work only if it sees this folder and your code at the same paths. If not, run tfrig there.",
            )
        lifted = [name for feature, name in (("userns", "userns-remap"), ("selinux", "SELinux")) if self._has(feature)]
        if lifted:
            return Found(
                f"Containers that mount your files are exempted from the engine's {' and '.join(lifted)}.",
                "They still have no root, capability or outside network. TFRIG_RUNTIME=local uses no containers.",
            )
        return Found("Containers use your files as they are.")

    def _check_cgroups(self) -> Found:
        text = f"Version {self._info.get('CgroupVersion', 1)}, with the driver {self._info.get('CgroupDriver')}."
        uses = {"CPUSet": "pin nodes", "CpuCfsQuota": "slow a node", "MemoryLimit": "limit memory"}
        if lacking := [use for key, use in uses.items() if not self._info.get(key)]:
            return Found(
                f"{text} The engine cannot {' or '.join(lacking)}.",
                "A rootless engine needs cgroup v2, and `Delegate=cpu cpuset memory` in systemd's user@.service."
                if self._has("rootless")
                else "Enable the cpuset, cpu and memory controllers on the engine's machine.",
            )
        return Found(text)

    def _check_base(self, pull: bool) -> Found:
        held = find_base(self._client) if pull else held_base(self._client)
        return Found(f"{held} is present." if held else f"{wanted_base()} will be pulled, or see `make base-image`.")

    def _check_cpus(self, requested: str | None, workers: int) -> Found:
        if not held_base(self._client):
            return Found(f"{self._info['NCPU']} CPUs. Their cores are read once the base image is there.")
        return describe_pool(self.cpu_pool(requested), workers)

    def _topology(self) -> list[Cpu]:
        """The CPUs that a container can have. Asking takes a container, so the answer is cached."""
        identity = [self._info.get(key) for key in ("ID", "Name", "NCPU", "MemTotal", "KernelVersion")]
        cached = cache_folder("engines") / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}.json"
        if not cached.exists():
            answer = run_python(self._client, find_base(self._client), Path(topology.__file__).read_text())
            with replacing(cached) as file:
                file.write(answer.encode())
        return [Cpu(**cpu) for cpu in json.loads(cached.read_bytes())]

    def _check_gpus(self, requested: str | None) -> Found:
        """Try the reservation on a throw-away container, before any of the cluster depends on it."""
        gpus = gpus_for(requested)
        found = describe_gpus(gpus)
        if not (gpus and (base := held_base(self._client))):
            return found
        ids = [gpu.uuid for gpu in gpus] if self.can_hide_gpus else ["all"]
        request = docker.types.DeviceRequest(driver="nvidia", device_ids=ids, capabilities=[["gpu"]])
        try:
            run_python(self._client, base, "", device_requests=[request])
        except docker.errors.APIError as error:
            raise InputError(
                f"The Docker engine cannot give a container GPUs ({error.explanation}).",
                advice="Install the NVIDIA Container Toolkit and restart Docker, or leave out --gpus.",
            ) from None
        if self.can_hide_gpus or len(gpus) == len(list_gpus()):
            return found
        advice = "A script that sets CUDA_VISIBLE_DEVICES itself can reach the others."
        return Found(
            f"{found.text} Under WSL2 a container gets every GPU, and only TensorFlow is kept to these.", advice
        )

    def _check_disk(self, cuda: bool) -> Found:
        to_build = not has_tensorflow(self._client, cuda=cuda)
        needed = {Path.cwd(): 0, cache_folder(): WHEELS_BYTES[cuda] * to_build}
        folder = Path(self._info.get("DockerRootDir") or "/nonexistent")
        is_here = (self._info["Name"], self._info["KernelVersion"]) == (platform.node(), platform.release())
        if is_here and os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises where permission is lacking)
            return check_disk(needed | {folder: BUILD_BYTES[cuda] * to_build})
        text, advice = check_disk(needed)
        return Found(f"{text} The engine's own disk cannot be seen from here.", advice)
