"""Running a guided experiment from examples/labs.

Each is a script with a function ``experiment(lab)``. It yields a name and a Run for each variant, prints what
there is to see, and asserts that the symptom and the cure showed. What rests on a timing, it only expects.
It may return "skipped".
"""

import ast
import os
import runpy
import sys
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from subprocess import SubprocessError
from typing import Literal

from pydantic import BaseModel, RootModel

from tfrig.api.cluster import Cluster
from tfrig.api.run import Run
from tfrig.api.scratch import Scratch
from tfrig.common.errors import InputError, TfrigError
from tfrig.common.folder import RunFolder
from tfrig.common.record import Result
from tfrig.host.checks import require
from tfrig.host.console import say
from tfrig.host.paths import ASSETS
from tfrig.report.summary import comparison, findings_text
from tfrig.runs.explain import Explained, explain, write_report
from tfrig.runtimes.local.isolation import UNSHARE, can_isolate, check_isolation
from tfrig.runtimes.local.python import tensorflow_environment
from tfrig.runtimes.local.supervisor import raise_loopback
from tfrig.studies.study import Study

LABS = ASSETS / "examples" / "labs"
NAMES = ("placement", "servers", "variables", "utilization", "gpu-memory")
#: Many times what any variant takes.
VARIANT_SECONDS = 600
_IN_NAMESPACE = "_TFRIG_LAB_IN_NAMESPACE"


class Lab(Study):
    """What an experiment is given: its ``folder``, ``mnist``, and these."""

    cluster: Callable[..., Cluster]  # takes workers, ps and gpus
    small: bool  # whether to run at the size that the tests use
    notes: list[str]

    def expect(self, as_usual: bool, otherwise: str) -> None:
        """For what a busy or unusual machine can change. It is said, and fails nothing."""
        if not as_usual:
            self.notes.append(otherwise)
            print(f"Note: {otherwise}. That rests on timings, so other work on this machine may be the cause.")


class Variant(BaseModel):
    name: str
    result: Result


class LabResult(BaseModel):
    status: Literal["finished", "failed", "skipped"] = "finished"
    error: str | None = None
    dataset: str | None = None
    variants: list[Variant] = []
    notes: list[str] = []  # timings that were not as usual
    report: str | None = None


def list_labs() -> RootModel[dict[str, str]]:
    """Each experiment's question: the first line of its script."""
    texts = {name: ast.get_docstring(ast.parse((LABS / name / "experiment.py").read_bytes())) for name in NAMES}
    return RootModel[dict[str, str]]({name: (text or "").partition("\n")[0] for name, text in texts.items()})


def run_lab(name: str, runs: Path, *, small: bool = False) -> LabResult:
    if name not in NAMES:
        raise InputError(f"There is no lab {name!r}. Choose among {', '.join(NAMES)}.")
    script = runpy.run_path(str(LABS / name / "experiment.py"))
    with Lab(runs, f"lab-{name}") as lab:
        if not script.get("STARTS_SERVERS") or not _must_move_to_namespace(lab):
            say(f"The experiment is {LABS / name / 'experiment.py'}.")
            with Scratch("lab", lab.folder) as scratch:
                lab.cluster, lab.small, lab.notes = scratch.cluster, small, []
                return _conduct(script["experiment"], lab)
    return os.execvpe(UNSHARE[0], [*UNSHARE, sys.executable, *sys.orig_argv[1:]], os.environ | {_IN_NAMESPACE: "1"})


def _must_move_to_namespace(lab: Lab) -> bool:
    """An experiment that starts servers on this machine needs TensorFlow here, and a network of its own."""
    if _IN_NAMESPACE in os.environ:
        raise_loopback()
        return False
    # Both are cached now, while there is a network to fetch them from.
    os.environ.update(tensorflow_environment())
    _ = lab.mnist
    require({"network": check_isolation})
    return can_isolate()


def _conduct(experiment: Callable[[Lab], Generator[tuple[str, Run], None, str | None]], lab: Lab) -> LabResult:
    outcome = LabResult()
    explained: list[Explained] = []
    with closing(experiment(lab)) as variants:
        try:
            while True:
                title, run = next(variants)
                print(f"\n== {title}", flush=True)
                result = run.wait(VARIANT_SECONDS)
                print(result.error or findings_text(result), flush=True)
                outcome.variants.append(Variant(name=title, result=result))
                explained.append(explain(RunFolder(run.folder), result))
        except StopIteration as end:
            outcome.status = "skipped" if end.value == "skipped" else "finished"
        except (AssertionError, OSError, SubprocessError, TfrigError) as error:
            if isinstance(error, TfrigError) and not outcome.variants:
                raise
            no_figures = isinstance(error, FileNotFoundError) and outcome.variants
            cause = f"the script of {outcome.variants[-1].name!r} left no figures" if no_figures else error
            outcome.status, outcome.error = "failed", f"The experiment did not show what it should: {cause}"
    outcome.notes = lab.notes
    if explained:
        outcome.report = str(lab.folder / "report.html")
        write_report(Path(outcome.report), explained, [variant.name for variant in outcome.variants])
        print(f"\n{comparison([(variant.name, variant.result) for variant in outcome.variants])}")
        print(f"\nThe comparison report is {os.path.relpath(outcome.report)}.")
    if lab.dataset:
        outcome.dataset = lab.dataset
        print(f"The data was {lab.dataset}.")
    if outcome.error:
        say(outcome.error)
    return outcome
