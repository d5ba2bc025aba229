"""The connection to the Docker engine."""

import docker
import requests
import urllib3

from tfrig.common.errors import Unavailable

API_TIMEOUT_SECONDS = 120
#: The SDK reads streamed answers straight from urllib3, whose errors it does not wrap.
ENGINE_ERRORS = (docker.errors.DockerException, requests.RequestException, urllib3.exceptions.HTTPError)


def explanation(error: BaseException) -> str:
    """The engine's own words, without the URL and status that the SDK puts around them."""
    return str(getattr(error, "explanation", None) or error)


def connect() -> docker.DockerClient:
    """A client for the engine that the ``docker`` command would use."""
    try:
        client = docker.from_env(timeout=API_TIMEOUT_SECONDS)
        client.ping()
    except (docker.errors.DockerException, requests.RequestException) as error:
        if "Permission" in str(error):
            raise Unavailable(
                "The Docker engine refused this user. Join the docker group, or use a rootless engine."
            ) from error
        raise Unavailable(
            "The Docker engine is not running or not installed. "
            "Start Docker (or Docker Desktop), and check it with `docker info`."
        ) from error
    return client
