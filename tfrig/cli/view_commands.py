"""The commands that show a run."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel
from typer import Argument

from tfrig.cli.options import File, Json, ProjectName, json_output
from tfrig.common.errors import InputError
from tfrig.common.record import Result
from tfrig.explain import explain, write_report
from tfrig.project import Project
from tfrig.runs import find_run
from tfrig.tables import comparison, summary
from tfrig.top import show_top


class Comparison(BaseModel):
    runs: list[Result]
    report: str


def report(
    runs: Annotated[list[str] | None, Argument(metavar="[RUN [RUN]]", help="An id, a folder or latest.")] = None,
    json: Json = False,
    project: ProjectName = None,
    file: File = None,
) -> None:
    """Explain one run, or compare two. The cluster may be down."""
    if runs and len(runs) > 2:
        raise InputError(f"{len(runs)} runs were named. Name one to explain it, or two to compare them.")
    folders = [find_run(Path("runs"), name) for name in runs or ["latest"]]
    with json_output(json) as emit:
        explained = [explain(folder) for folder in folders]
        results = [result for result, _ in explained]
        page = (
            folders[0].report if len(folders) == 1 else folders[1].path / f"report-beside-{folders[0].path.name}.html"
        )
        print(summary(results[0]) if len(results) == 1 else comparison([(r.id, r) for r in results]))
        write_report(page, explained)
        print(f"The report is {os.path.relpath(page)}.")
        emit(results[0] if len(results) == 1 else Comparison(runs=results, report=str(page)))


def top(project: ProjectName = None, file: File = None) -> None:
    """Watch the nodes of the run that is going on."""
    show_top(Project(project))
