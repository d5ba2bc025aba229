"""The image that everything is built on: found, pulled, or bootstrapped from Debian's packages."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import docker
import requests

from tfrig.common.errors import TfrigError, Unavailable
from tfrig.host.console import progress, say
from tfrig.images.calls import within
from tfrig.images.engine import ENGINE_ERRORS, connect, explanation, raise_if_error

OFFICIAL = "python:3.11.14-slim-bookworm"
BOOTSTRAPPED = "tfrig-base:bookworm"
PULL_TIMEOUT_SECONDS = 300
BOOTSTRAP_TIMEOUT_SECONDS = 900


def find_base(client: docker.DockerClient) -> str:
    """The name of a base image that the engine holds, pulled only if it holds none."""
    if held := held_base(client):
        return held
    name = wanted_base()
    if reason := pull_image(client, name):
        also = "" if name in (OFFICIAL, BOOTSTRAPPED) else " and unset TFRIG_BASE_IMAGE"
        advice = f"Where no registry is reachable, run `make base-image`{also}."
        raise Unavailable(f"Could not pull {name} ({reason}).", advice=advice)
    return name


def wanted_base() -> str:
    return os.environ.get("TFRIG_BASE_IMAGE") or OFFICIAL


def held_base(client: docker.DockerClient) -> str | None:
    candidates = [wanted_base()] if os.environ.get("TFRIG_BASE_IMAGE") else [OFFICIAL, BOOTSTRAPPED]
    return next((name for name in candidates if has_image(client, name)), None)


def has_image(client: docker.DockerClient, name: str) -> bool:
    try:
        client.api.inspect_image(name)
    except docker.errors.APIError as error:
        if error.is_client_error():  # Absent, or not a name that an image can have.
            return False
        raise
    return True


def pull_image(client: docker.DockerClient, name: str) -> str | None:
    """Returns why it failed, if it did."""

    def pull() -> None:
        try:
            events = client.api.pull(name, stream=True, decode=True)
        except (docker.errors.DockerException, OSError, ValueError) as error:
            if isinstance(error, docker.errors.APIError | requests.RequestException):
                raise
            say(f"Docker's credential helper failed, so the pull goes without a login. Check credsStore: {error}")
            events = client.api.pull(name, stream=True, decode=True, auth_config={})
        for event in events:
            raise_if_error(event)

    try:
        with progress(f"Pulling {name}"):
            within(PULL_TIMEOUT_SECONDS, pull)
        return None
    except TimeoutError:
        return f"not done after {PULL_TIMEOUT_SECONDS} s"
    except ENGINE_ERRORS as error:
        return " ".join(explanation(error).split())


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
    step = f"Bootstrapping {BOOTSTRAPPED} from Debian's packages"
    with progress(step), tempfile.TemporaryDirectory(prefix="tfrig-base-") as folder:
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
