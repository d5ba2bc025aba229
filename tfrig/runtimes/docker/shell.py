"""A shell or a command in a node's container."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from tfrig.common.errors import InputError, TfrigError
from tfrig.common.job import NodeSurroundings, Surroundings
from tfrig.host.console import say
from tfrig.runtimes.docker.faults import find_node
from tfrig.runtimes.docker.stack import Stack

_SHELL = ("sh", "-c", "command -v bash >/dev/null && exec bash || exec sh")


def open_shell(stack: Stack, name: str | None, command: Sequence[str]) -> int:
    containers, by_node = stack.containers(), {}
    if run := stack.project.active_run():
        with suppress(OSError, ValueError):  # it has not started its nodes yet
            by_node = Surroundings.model_validate_json(run.surroundings.read_bytes()).root
    if name is None:  # the first node that runs the script, else the first worker
        scripts = [c for c in containers if "TFRIG_RUN_DIR" in by_node.get(c.name, NodeSurroundings()).environment]
        candidates = sorted(scripts, key=lambda c: ("trainer", "worker", "ps").index(c.role))
        name = next((c.name for c in [*candidates, *containers] if c.role == "worker" or c in scripts), "worker")
    node = find_node(containers, name, stack.project.name)
    if node.state != "running":
        raise InputError(f"{node.name} is {node.state}. Start it with `tfrig fault clear {node.name}`.")
    if not shutil.which("docker"):
        raise TfrigError("`tfrig shell` needs the `docker` command, which is not installed. Install Docker's client.")

    own = by_node.get(node.name, NodeSurroundings())
    if not command:
        say(f"A shell on {node.name}" + (f", in the surroundings of run {run.path.name}." if run and by_node else "."))
    flags = ["--interactive", *["--tty"] * (sys.stdin.isatty() and sys.stdout.isatty())]
    flags += ["--workdir", own.folder] if own.folder else []
    # Values may be secrets, so they stay off the command line unless the client would mistake them for its own.
    hidden = {
        k: v for k, v in own.environment.items() if k not in ("PATH", "HOME") and not k.startswith(("DOCKER", "LD_"))
    }
    flags += [f"--env={key}" if key in hidden else f"--env={key}={value}" for key, value in own.environment.items()]
    return subprocess.call(["docker", "exec", *flags, node.id, *(command or _SHELL)], env=os.environ | hidden)
