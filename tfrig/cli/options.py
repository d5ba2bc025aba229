"""Flags that several commands share, and what --json does."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated

from pydantic import BaseModel
from typer import Option

ProjectName = Annotated[
    str | None,
    Option(
        "--project-name",
        "-p",
        metavar="NAME",
        help="The cluster's name. [default: $TFRIG_PROJECT, else tfrig]",
    ),
]
File = Annotated[
    str | None,
    Option(
        "--file", "-f", metavar="PATH", help="The Compose file. [default: compose/compose.yaml, else the packaged one]"
    ),
]
Workers = Annotated[int | None, Option(help="Number of workers, in place of the Compose file's scale.")]
Ps = Annotated[int | None, Option(help="Number of parameter servers; 0 is allowed.")]
Cpus = Annotated[str | None, Option("--cpuset-cpus", metavar="LIST", help="The CPUs to use, such as 24-35.")]
Gpus = Annotated[str | None, Option(metavar="all|LIST", help="NVIDIA GPUs for the workers, such as all or 2,3.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document; all else goes to standard error.")]


@contextmanager
def json_output(enabled: bool) -> Iterator[Callable[[BaseModel], None]]:
    """Gives a function that prints the command's document. With --json, nothing else reaches standard output."""
    stdout = sys.stdout

    def emit(document: BaseModel) -> None:
        if enabled:
            print(document.model_dump_json(indent=2), file=stdout, flush=True)

    with redirect_stdout(sys.stderr if enabled else stdout):
        yield emit
