"""The layer that both images share: the locked packages, installed on the base image with no network.

It is a committed container and not a Dockerfile's work. The wheels lie in a volume that goes with the container,
whereas the builder that the SDK drives can only copy them into a layer.
"""

import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import docker

from tfrig.common.errors import InputError, TfrigError
from tfrig.host.console import progress
from tfrig.images.calls import run_python, within
from tfrig.images.engine import API_TIMEOUT_SECONDS, ENGINE_ERRORS, UNPRIVILEGED_UID, explanation
from tfrig.images.wheels import Platform

STEP_TIMEOUT_SECONDS = 1800
ENVIRONMENT = {
    "PATH": "/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "PYTHONPATH": "/opt/tfrig:/opt/tfrig/ps:/opt/tfrig/trainer",
    "PYTHONUNBUFFERED": "1",
    # These stand in for the passwd entry that the caller's uid does not have.
    "HOME": "/tmp",
    "USER": "tfrig",
}
#: Shell commands, by what the user is told.
STEPS = {
    # The headers serve only to compile custom ops. TensorFlow opens the CUDA libraries, if any, by name.
    "Installing the packages": """
        python3 -m venv /opt/venv
        /opt/venv/bin/pip install --quiet --disable-pip-version-check --no-cache-dir --no-compile \\
            --no-index --no-deps --find-links /wheels --require-hashes --requirement /wheels/lock.txt
        rm -r /opt/venv/lib/python3*/site-packages/tensorflow/include
        find /opt/venv/lib -type d -path '*/site-packages/nvidia/*/lib' >/etc/ld.so.conf.d/tfrig.conf
        ldconfig
    """,
    # Containers cannot write it later, and the official image ships its standard library without.
    "Compiling byte-code": """
        python -m compileall -q -j 0 /opt/venv/lib
        python -m compileall -qq -j 0 "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" || true
    """,
}


def platform_of(client: docker.DockerClient, image: str) -> Platform:
    """Asks the image's own Python which wheels it can install."""
    try:
        answer = run_python(
            client, image, "import platform as p; print(p.machine(), p.python_version(), *p.libc_ver())"
        )
    except (TfrigError, *ENGINE_ERRORS) as error:
        answer = explanation(error)
    match answer.split():
        case [machine, python_version, "glibc", glibc]:
            return Platform(machine, python_version, glibc_minor=int(glibc.split(".")[1]))
    raise InputError(
        f"The base image {image} needs python3 and glibc, but asking for them gave: {answer.strip()}",
        advice="Set TFRIG_BASE_IMAGE to a Debian-based Python image, or unset it.",
    )


def build_layer(client: docker.DockerClient, base: str, wheels: Sequence[Path], tag: str) -> None:
    # It ends and removes itself in time even if this command is killed.
    container = client.containers.create(
        base,
        ["sleep", str(2 * STEP_TIMEOUT_SECONDS)],
        environment=ENVIRONMENT,
        user=f"{UNPRIVILEGED_UID}:{UNPRIVILEGED_UID}",
        working_dir="/tmp",
        mounts=[docker.types.Mount("/wheels", None)],
        network_mode="none",
        use_config_proxy=False,
        auto_remove=True,
    )

    def send_wheels() -> None:
        container.start()
        for wheel in wheels:
            container.put_archive("/wheels", _archive(wheel))

    def run(script: str) -> None:
        status, output = container.exec_run(["sh", "-ec", script], user="root")
        if status:
            raise docker.errors.DockerException("\n".join(["", *output.decode(errors="replace").splitlines()[-15:]]))

    steps: dict[str, Callable[[], None]] = {
        "Sending the wheels to the engine": send_wheels,
        **{name: partial(run, script) for name, script in STEPS.items()},
        "Saving the image": partial(container.commit, *tag.split(":"), changes='CMD ["python"]'),
    }
    client.api.timeout = STEP_TIMEOUT_SECONDS
    try:
        for number, (name, step) in enumerate(steps.items(), start=1):
            with progress(f"[{number}/{len(steps)}] {name}"):
                within(STEP_TIMEOUT_SECONDS, step)
    except (OSError, *ENGINE_ERRORS) as error:
        reason = f"not done after {STEP_TIMEOUT_SECONDS} s" if isinstance(error, TimeoutError) else explanation(error)
        raise TfrigError(
            f"Could not build {tag}. {name} failed: {reason}\n"
            "Fix what that names, or check the engine's disk space with `docker system df`."
        ) from error
    finally:
        with suppress(*ENGINE_ERRORS):
            container.remove(force=True, v=True)
        client.api.timeout = API_TIMEOUT_SECONDS


def _archive(file: Path) -> Iterator[bytes]:
    """A tar stream of one file, since the largest wheels should not be held in memory."""
    entry = tarfile.TarInfo(file.name)
    entry.size = file.stat().st_size
    yield entry.tobuf()
    with file.open("rb") as stream:
        yield from iter(partial(stream.read, 1 << 20), b"")
    yield bytes(-entry.size % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE)
