"""The engine's machine. Under Docker Desktop that is a virtual one, so nothing here is read from the host."""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any

import docker

from tfrig.common.errors import InputError, TfrigError
from tfrig.common.folder import replacing
from tfrig.common.topology import Cpu
from tfrig.host.paths import cache_folder
from tfrig.plan.gpus import Gpu

#: Containers run as this uid for a caller who is root.
UNPRIVILEGED_UID = 65532


def container_user(info: dict[str, Any], uid: int, gid: int) -> tuple[int, int]:
    """The uid and gid under which a container writes files that the caller can own."""
    if any("rootless" in option for option in info.get("SecurityOptions") or ()):
        return 0, 0  # which such an engine maps to the caller
    return (uid, gid) if uid else (UNPRIVILEGED_UID, UNPRIVILEGED_UID)


def engine_topology(client: docker.DockerClient, info: dict[str, Any], image: str) -> list[Cpu]:
    """The CPUs that a container can have. Asking takes a container, so the answer is cached."""
    identity = [info.get(key) for key in ("ID", "Name", "NCPU", "MemTotal", "KernelVersion")]
    cached = cache_folder("engines") / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}.json"
    if not cached.exists():
        answer = _run_once(client, image, ["python", "-m", "tfrig.common.topology"])
        with replacing(cached) as file:
            file.write(answer)
    return [Cpu(**cpu) for cpu in json.loads(cached.read_bytes())]


def check_gpu_support(client: docker.DockerClient, image: str, gpus: Sequence[Gpu]) -> None:
    """Try the reservation on a throw-away container, before any of the cluster depends on it."""
    request = docker.types.DeviceRequest(driver="nvidia", device_ids=[g.uuid for g in gpus], capabilities=[["gpu"]])
    try:
        _run_once(client, image, ["true"], device_requests=[request])
    except docker.errors.APIError as error:
        raise InputError(
            f"The Docker engine cannot give a container GPUs ({error.explanation}). "
            "Install the NVIDIA Container Toolkit and restart Docker, or leave out --gpus."
        ) from None


def _run_once(client: docker.DockerClient, image: str, command: list[str], **options: Any) -> bytes:
    user = f"{UNPRIVILEGED_UID}:{UNPRIVILEGED_UID}" if os.getuid() == 0 else None
    container = client.containers.create(image, command, network_mode="none", user=user, **options)
    try:
        container.start()
        if container.wait(timeout=60)["StatusCode"]:
            raise TfrigError(f"A test container failed: {container.logs().decode()[-300:]} Check `docker info`.")
        return bytes(container.logs(stderr=False))
    finally:
        container.remove(force=True)
