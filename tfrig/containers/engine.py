"""The connection to the Docker engine, and what the engine says about its machine."""

import docker
import requests

from tfrig.common.errors import TfrigError

API_TIMEOUT_SECONDS = 120


class NoEngine(TfrigError):
    """No Docker engine can be used."""


def connect() -> docker.DockerClient:
    """A client for the engine that the ``docker`` command would use."""
    try:
        client = docker.from_env(timeout=API_TIMEOUT_SECONDS)
        client.ping()
    except (docker.errors.DockerException, requests.RequestException) as error:
        if "Permission" in str(error):
            raise NoEngine(
                "The Docker engine refused this user. Join the docker group, or use a rootless engine."
            ) from error
        raise NoEngine(
            "The Docker engine is not running or not installed. "
            "Start Docker (or Docker Desktop), and check it with `docker info`."
        ) from error
    return client
