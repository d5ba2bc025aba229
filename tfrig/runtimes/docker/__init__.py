"""The nodes as the containers of a Compose cluster."""

from tfrig.runtimes.docker.runtime import DockerRuntime as open_runtime

__all__ = ["open_runtime"]
