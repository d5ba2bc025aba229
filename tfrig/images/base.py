"""The image that everything is built on: found, pulled, or bootstrapped from Debian's packages."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import docker

from tfrig.common.errors import TfrigError, Unavailable
from tfrig.host.console import say
from tfrig.images.engine import ENGINE_ERRORS, connect, explanation

OFFICIAL = "python:3.11.14-slim-bookworm"
BOOTSTRAPPED = "tfrig-base:bookworm"
PULL_TIMEOUT_SECONDS = 300
BOOTSTRAP_TIMEOUT_SECONDS = 900


def find_base(client: docker.DockerClient) -> str:
    """The name of a base image that the engine holds, pulled only if it holds none."""
    chosen = os.environ.get("TFRIG_BASE_IMAGE")
    candidates = [chosen] if chosen else [OFFICIAL, BOOTSTRAPPED]
    for name in candidates:
        if has_image(client, name):
            return name
    _pull(client, candidates[0])
    return candidates[0]


def has_image(client: docker.DockerClient, name: str) -> bool:
    try:
        client.api.inspect_image(name)
    except docker.errors.APIError as error:
        if error.is_client_error():  # Absent, or not a name that an image can have.
            return False
        raise
    return True


def within(timeout_seconds: float, work: Callable[[], None]) -> None:
    """Runs ``work`` or raises TimeoutError: the SDK has no deadline for a whole pull or build."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    # A daemon, so that a stuck call cannot keep the process alive.
    threading.Thread(target=run, daemon=True).start()
    outcome.result(timeout_seconds)


def _pull(client: docker.DockerClient, name: str) -> None:
    def pull() -> None:
        for event in client.api.pull(name, stream=True, decode=True):
            if "error" in event:
                raise docker.errors.DockerException(event["error"])

    say(f"Pulling {name}")
    try:
        within(PULL_TIMEOUT_SECONDS, pull)
        return
    except TimeoutError:
        reason = f"not done after {PULL_TIMEOUT_SECONDS} s"
    except ENGINE_ERRORS as error:
        reason = " ".join(explanation(error).split())
    also = "" if name in (OFFICIAL, BOOTSTRAPPED) else " and unset TFRIG_BASE_IMAGE"
    raise Unavailable(f"Could not pull {name} ({reason}). Where no registry is reachable, run `make base-image`{also}.")


def bootstrap(client: docker.DockerClient) -> None:
    """Makes the base image from Debian's packages, unless the engine already holds it."""
    if has_image(client, BOOTSTRAPPED):
        say(f"{BOOTSTRAPPED} already exists")
        return
    if shutil.which("mmdebstrap") is None:
        raise TfrigError(
            f"mmdebstrap, which bootstraps {BOOTSTRAPPED}, is not installed. "
            "On Debian or Ubuntu: `sudo apt-get install mmdebstrap debian-archive-keyring uidmap`."
        )
    say(f"Bootstrapping {BOOTSTRAPPED} from Debian's packages")
    with tempfile.TemporaryDirectory(prefix="tfrig-base-") as folder:
        archive = Path(folder, "base.tar")
        _mmdebstrap(archive)
        try:
            repository, tag = BOOTSTRAPPED.split(":")
            answer = client.api.import_image_from_file(str(archive), repository=repository, tag=tag)
        except ENGINE_ERRORS as error:
            answer = str(error)
    if not has_image(client, BOOTSTRAPPED):
        raise TfrigError(f"Docker did not import {BOOTSTRAPPED}: {answer.strip()}\nCheck its disk space.")
    say(f"Imported {BOOTSTRAPPED}")


def _mmdebstrap(archive: Path) -> None:
    # mmdebstrap picks its own mode: a user namespace for callers other than root.
    command = ["mmdebstrap", "--variant=apt", "--include=python3,python3-venv", "bookworm", str(archive)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        output, _ = process.communicate(timeout=BOOTSTRAP_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.terminate()  # Not killed: it has mounts to undo.
        raise TfrigError(
            f"mmdebstrap was not done after {BOOTSTRAP_TIMEOUT_SECONDS} s. Check that apt reaches a mirror."
        ) from None
    if process.returncode:
        last_lines = "\n".join(output.splitlines()[-15:])
        raise TfrigError(
            f"mmdebstrap failed:\n{last_lines}\n"
            "It needs a Debian mirror, debian-archive-keyring, and either root or user namespaces (uidmap)."
        )


def main() -> None:
    try:
        bootstrap(connect())
    except TfrigError as error:
        say(str(error))
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
