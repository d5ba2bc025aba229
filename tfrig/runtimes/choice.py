"""Choosing the runtime that TFRIG_RUNTIME names."""

import importlib
import os
import pkgutil
from collections.abc import Callable
from functools import cache
from pathlib import Path

from tfrig import runtimes
from tfrig.common.errors import InputError, Unavailable
from tfrig.host.console import say
from tfrig.host.project import Project
from tfrig.runtimes.contract import WITHOUT_DOCKER, Runtime


def runtime_for_run(project: Project, file: Path) -> Runtime:
    """Return the runtime for `train` and `run`. ``auto`` is Docker if that works, else local processes."""
    try:
        runtime = open_named(requested_runtime() or "docker", project, file)
        runtime.check()
        return runtime
    except Unavailable as reason:
        if requested_runtime():
            raise
        _say_once(f"Running the nodes as local processes. {reason}")
        return open_named("local", project, file)


@cache
def _say_once(message: str) -> None:
    say(message)


def runtime_for_cluster(project: Project, file: Path) -> Runtime:
    """Return the runtime for commands on nodes that stay up, such as `up` and `status`."""
    try:
        return open_named(requested_runtime() or "docker", project, file)
    except Unavailable as reason:
        if requested_runtime():
            raise
        raise Unavailable(f"This command needs Docker. {reason} {WITHOUT_DOCKER}") from None


def mention_remote(project: Project) -> None:
    """Remind the user of pods that are still up: a new terminal has no TFRIG_RUNTIME, and idle pods cost money."""
    if requested_runtime() == "kubernetes":
        return
    for place in project.remote_places:
        say(
            f"This command looked only at Docker. The cluster {project.name} is also up on Kubernetes: {place}. "
            "To reach that one, set TFRIG_RUNTIME=kubernetes."
        )


def requested_runtime() -> str | None:
    """Return the name in TFRIG_RUNTIME, or None if the choice is left to tfrig."""
    name = os.environ.get("TFRIG_RUNTIME")
    return None if name in ("", "auto") else name


def open_named(name: str, project: Project, file: Path) -> Runtime:
    """Open the runtime in the subpackage of that name. No other runtime is imported, unless the name is wrong."""
    packages = [module.name for module in pkgutil.iter_modules(runtimes.__path__) if module.ispkg]
    open_runtime = _opener(name) if name in packages else None
    if open_runtime is None:
        known = [package for package in packages if _opener(package)]
        raise InputError(f"TFRIG_RUNTIME is {name!r}. Set it to one of auto, {', '.join(known)}.")
    return open_runtime(project, file)


def _opener(package: str) -> Callable[[Project, Path], Runtime] | None:
    return getattr(importlib.import_module(f"{runtimes.__name__}.{package}"), "open_runtime", None)
