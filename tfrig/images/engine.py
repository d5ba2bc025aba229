"""The connection to the Docker engine."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import docker
import requests
import urllib3
from docker.context.config import get_current_context_name
from docker.utils.config import find_config_file

from tfrig.common.errors import Unavailable

API_TIMEOUT_SECONDS = 120
#: Containers run as this uid for a caller who is root.
UNPRIVILEGED_UID = 65532
#: The SDK reads streamed answers straight from urllib3, whose errors it does not wrap.
ENGINE_ERRORS = (docker.errors.DockerException, requests.RequestException, urllib3.exceptions.HTTPError)


def explanation(error: BaseException) -> str:
    """The engine's own words, without the URL and status that the SDK puts around them."""
    return str(getattr(error, "explanation", None) or error)


def raise_if_error(event: Mapping[str, Any]) -> None:
    """For an event of a pull or a build. Its field ``error`` is deprecated, and ``errorDetail`` may be bare."""
    if "errorDetail" in event or "error" in event:
        detail = event.get("errorDetail") or {}
        raise docker.errors.DockerException(detail.get("message") or event.get("error") or detail)


def engine_address() -> str:
    """Where the ``docker`` command would look for the engine."""
    with suppress(docker.errors.DockerException):
        named = os.environ.get("DOCKER_HOST") or docker.ContextAPI.kwargs_from_context().get("base_url")
        return str(named or "unix:///var/run/docker.sock").removeprefix("http+")
    return "the current Docker context"


def connect() -> docker.DockerClient:
    """A client for the engine that the ``docker`` command would use."""
    try:
        _check_context()
        client = docker.from_env(timeout=API_TIMEOUT_SECONDS)
        client.ping()
    except Unavailable:
        raise
    except Exception as error:  # the SDK passes on whatever its transports and its files' parsers raise
        raise _why_not_connected(error) from error
    # Our builds are offline. The SDK would ask every credential helper for them, and fail on one that is gone.
    client.api._set_auth_headers = lambda headers: None
    return client


def _check_context() -> None:
    """Given a context that does not exist, the SDK would go to the default engine without a word."""
    named = os.environ.get("DOCKER_CONTEXT")
    context = named or get_current_context_name()
    if context and not os.environ.get("DOCKER_HOST") and not docker.ContextAPI.get_context(context):
        source = "DOCKER_CONTEXT" if named else find_config_file()
        raise Unavailable(
            f"The Docker context {context} does not exist, and {source} names it.",
            advice="Unset DOCKER_CONTEXT." if named else "Run `docker context use default`.",
        )


def _why_not_connected(error: Exception) -> Unavailable:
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
