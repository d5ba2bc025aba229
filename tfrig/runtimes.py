"""Choosing between Docker and local processes."""

import os
from pathlib import Path

from tfrig.common.errors import InputError
from tfrig.console import say
from tfrig.containers.base_image import NoBaseImage, find_base
from tfrig.containers.compose import compose_program
from tfrig.containers.engine import NoEngine, connect
from tfrig.containers.runtime import DockerRuntime
from tfrig.containers.stack import Stack
from tfrig.local.runtime import LocalRuntime
from tfrig.project import Project
from tfrig.runtime import Runtime


def requested_runtime() -> str:
    name = os.environ.get("TFRIG_RUNTIME") or "auto"
    if name not in ("auto", "docker", "local"):
        raise InputError(f"TFRIG_RUNTIME is {name!r}. Set it to auto, docker or local.")
    return name


def choose_runtime(project: Project, file: Path) -> Runtime:
    requested = requested_runtime()
    if requested != "local":
        try:
            client = connect()
            compose_program()
            find_base(client)
            return DockerRuntime(Stack(client, project, file))
        except (NoEngine, NoBaseImage) as reason:
            if requested == "docker":
                raise
            say(f"Running the nodes as local processes. {reason}")
    return LocalRuntime(project, file, explicit=requested == "local")


def docker_stack(project: Project, file: Path) -> Stack:
    """For the commands that make sense only with containers."""
    without = "`tfrig train` and `tfrig run` work without it, on local processes that last for one command."
    if requested_runtime() == "local":
        raise InputError(f"This command needs Docker, and TFRIG_RUNTIME is local. {without}")
    try:
        return Stack(connect(), project, file)
    except NoEngine as reason:
        raise NoEngine(f"This command needs Docker. {reason} {without}") from None
