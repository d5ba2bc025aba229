"""The commands that look into a node."""

import sys
from typing import Annotated

from typer import Argument, Exit

from tfrig.api import Cluster
from tfrig.cli.options import File, Json, ProjectName, json_output
from tfrig.common.errors import InputError
from tfrig.report.summary import stacks_text


def stacks(json: Json = False, project: ProjectName = None, file: File = None) -> None:
    """Print where each node of the current run is, with equal stacks grouped."""
    with json_output(json) as emit:
        snapshot = Cluster(project, file=file).stacks()
        emit(snapshot)
        if not json:
            print(stacks_text(snapshot))


def shell(
    words: Annotated[
        list[str] | None,
        Argument(metavar="[NODE] [-- COMMAND]", help="NODE is a name in `tfrig status`, or worker-2, ps-1 or trainer."),
    ] = None,
    project: ProjectName = None,
    file: File = None,
) -> None:
    """Open a shell on a node, with the run's variables and working folder if a run is going on."""
    command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []  # the parser drops the dashes
    node, *extra = (words or [])[: len(words or []) - len(command)] or [""]
    if extra:
        raise InputError(f"Put -- before the command, as in: tfrig shell {node} -- {' '.join(extra + command)}")
    raise Exit(Cluster(project, file=file).shell(node or None, *command))
