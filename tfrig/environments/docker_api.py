"""The connection to the Docker engine, and the calls that its SDK lacks."""

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any

import docker
import requests
import urllib3
from docker.context.config import get_current_context_name
from docker.utils.config import find_config_file

from tfrig.common.errors import TfrigError, Unavailable
from tfrig.host.console import progress, say

log = logging.getLogger(__name__)

API_TIMEOUT_SECONDS = 120
#: Containers run as this uid for a caller who is root.
UNPRIVILEGED_UID = 65532
#: The SDK reads streamed answers straight from urllib3, whose errors it does not wrap.
ENGINE_ERRORS = (docker.errors.DockerException, requests.RequestException, urllib3.exceptions.HTTPError)

PROBE_TIMEOUT_SECONDS = 60
PULL_TIMEOUT_SECONDS = 300


def explanation(error: BaseException) -> str:
    """Return the engine's own message, without the URL and status that the SDK puts around it."""
    return str(getattr(error, "explanation", None) or error)


def raise_if_error(event: Mapping[str, Any]) -> None:
    """Raise the error that an event of a pull, push or build reports, in either of its two fields."""
    if "errorDetail" in event or "error" in event:
        detail = event.get("errorDetail") or {}
        raise docker.errors.DockerException(detail.get("message") or event.get("error") or detail)


def engine_address() -> str:
    """Return the address at which the ``docker`` command would look for the engine."""
    try:
        address = os.environ.get("DOCKER_HOST") or docker.ContextAPI.kwargs_from_context().get("base_url")
    except docker.errors.DockerException:
        log.debug("The current Docker context cannot be read", exc_info=True)
        return "the current Docker context"
    return str(address or "unix:///var/run/docker.sock").removeprefix("http+")


def connect() -> docker.DockerClient:
    """Return a client for the engine that the ``docker`` command would use, or raise Unavailable."""
    try:
        _check_context()
        client = docker.from_env(timeout=API_TIMEOUT_SECONDS)
        client.ping()
    except Unavailable:
        raise
    except Exception as error:  # the SDK passes on whatever its transports and its files' parsers raise
        raise _connection_error(error) from error
    # Our builds are offline. The SDK would ask every credential helper for them, and fail on one that is gone.
    # https://github.com/docker/docker-py/issues/3379
    client.api._set_auth_headers = lambda headers: None
    return client


def _check_context() -> None:
    """Raise Unavailable if the chosen context does not exist. The SDK would silently use the default engine."""
    named = os.environ.get("DOCKER_CONTEXT")
    context = named or get_current_context_name()
    if context and not os.environ.get("DOCKER_HOST") and not docker.ContextAPI.get_context(context):
        source = "DOCKER_CONTEXT" if named else find_config_file()
        raise Unavailable(
            f"The Docker context {context} does not exist, and {source} names it.",
            advice="Unset DOCKER_CONTEXT." if named else "Run `docker context use default`.",
        )


def _connection_error(error: Exception) -> Unavailable:
    address = engine_address()
    if address.startswith("ssh://"):
        return Unavailable(
            f"Docker is set to use another machine, {address}, and tfrig's containers must share folders with it.",
            advice="Run tfrig on that machine, or unset DOCKER_HOST and run `docker context use default`.",
        )
    if "Permission" in str(error):
        return Unavailable(
            f"The Docker engine at {address} refused this user.",
            advice="Join the docker group, or use a rootless engine.",
        )
    if "server API version" not in str(error) and not isinstance(error, requests.RequestException):
        return Unavailable(
            f"Docker's settings cannot be used: {str(error).rstrip('.')}.",
            advice="Check the variables that start with DOCKER_, and `docker context ls`.",
        )
    chosen = "Check DOCKER_HOST, which names that address. " if os.environ.get("DOCKER_HOST") else ""
    return Unavailable(
        f"The Docker engine is not running or not installed: nothing answers at {address}.",
        advice=f"{chosen}Start Docker (or Docker Desktop), and check it with `docker info`.",
    )


class ContainerFailed(TfrigError):
    """A temporary container ended with a status other than 0. ``output`` has all that it printed."""

    def __init__(self, image: str, output: bytes) -> None:
        text = output.decode(errors="replace").strip()[-300:]
        super().__init__(f"A test container of {image} failed: {text}", advice="Check `docker info`.")
        self.output = output


def run_python(client: docker.DockerClient, image: str, code: str, program: str = "python3", **options: Any) -> str:
    """Run ``code`` in a temporary container with no network, and return what it prints."""
    options.setdefault("user", f"{UNPRIVILEGED_UID}:{UNPRIVILEGED_UID}")
    return run_container(client, image, ["-c", code], entrypoint=[program], network_mode="none", **options)


def run_container(client: docker.DockerClient, image: str, arguments: Sequence[str], **options: Any) -> str:
    """Run a temporary container, and return its standard output. The engine's errors are raised unchanged."""
    container = client.containers.create(image, list(arguments), **options)
    try:
        # Attached, since not every logging driver lets the output be read afterwards.
        output = container.attach(stream=True, demux=True)
        with closing(output._response):  # which the stream's own close() leaves open
            container.start()
            has_failed = container.wait(timeout=PROBE_TIMEOUT_SECONDS)["StatusCode"] != 0
            text = b""
            for stdout, stderr in output:
                if stdout:
                    text += stdout
                elif stderr and has_failed:
                    text += stderr
    finally:
        container.remove(force=True)
    if has_failed:
        raise ContainerFailed(image, text)
    return text.decode(errors="replace")


def remove_container(client: docker.DockerClient, container_id: str) -> None:
    """Remove a container and wait until it is gone, also if another process is removing it."""
    try:
        client.api.remove_container(container_id, force=True, v=True)
    except docker.errors.APIError as error:
        if error.status_code not in (404, 409):  # gone, or going already
            raise
        with suppress(docker.errors.NotFound):
            client.api.wait(container_id, timeout=60, condition="removed")


def call_with_timeout(timeout_seconds: float, work: Callable[[], None]) -> None:
    """Call ``work``, or raise TimeoutError. The SDK has no deadline for a whole pull or build."""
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


def has_image(client: docker.DockerClient, name: str) -> bool:
    try:
        client.api.inspect_image(name)
    except docker.errors.APIError as error:
        if error.is_client_error():  # Absent, or not a name that an image can have.
            return False
        raise
    return True


def pull_image(client: docker.DockerClient, name: str) -> str | None:
    """Pull an image. Return None if that worked, and otherwise the reason why it did not."""

    def pull() -> None:
        try:
            events = client.api.pull(name, stream=True, decode=True)
        except (docker.errors.DockerException, OSError, ValueError) as error:
            if isinstance(error, docker.errors.APIError | requests.RequestException):
                raise
            say(f"Docker's credential helper failed, so the image is pulled anonymously. Check credsStore: {error}")
            events = client.api.pull(name, stream=True, decode=True, auth_config={})
        for event in events:
            raise_if_error(event)

    try:
        with progress(f"Pulling {name}"):
            call_with_timeout(PULL_TIMEOUT_SECONDS, pull)
        return None
    except TimeoutError:
        return f"not done after {PULL_TIMEOUT_SECONDS} s"
    except ENGINE_ERRORS as error:
        return " ".join(explanation(error).split())
