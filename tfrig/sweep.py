"""`tfrig sweep`: running a script or a model briefly at several sizes, and as one plain process."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tfrig.common.errors import InputError, TfrigError, check_range
from tfrig.common.result import headline
from tfrig.common.run_folder import RunFolder
from tfrig.common.text import format_size
from tfrig.findings.speedup import Sweep, summarise
from tfrig.findings.view import View
from tfrig.host.console import say
from tfrig.plan.request import MAX_REPLICAS
from tfrig.report.page import render_sweep
from tfrig.run import Run, updates
from tfrig.runs.explain import explain, write_page

#: Each size runs for this long after its first step, unless --stop-after says otherwise.
DEFAULT_SECONDS = 10.0
MAX_FORECAST_WORKERS = 64


class Size(NamedTuple):
    workers: int  # 0 for one plain process
    ps: int

    def __str__(self) -> str:
        return format_size(self.workers, self.ps) if self.workers else "One process"


class Sizes(NamedTuple):
    measured: list[Size]  # the smallest first
    forecast_workers: list[int]


def choose_sizes(workers: Sequence[int], ps: Sequence[int], capacity: int | None) -> Sizes:
    """Return what to run and what to forecast, on a machine that holds `capacity` workers, or any number if None."""
    if not workers or not ps:
        raise InputError("--workers and --ps must each name a size. Write them as in --workers 1,2,4.")
    for count in workers:
        check_range("--workers", count, 1, MAX_REPLICAS)
    for count in ps:
        check_range("--ps", count, 0, MAX_REPLICAS)
    too_large = sorted({count for count in workers if capacity and count > capacity})
    if too_large and too_large[-1] > MAX_FORECAST_WORKERS:
        raise InputError(
            f"This machine has room for {capacity} workers, and forecasts go up to {MAX_FORECAST_WORKERS}. "
            f"Leave out {too_large[-1]}, or run it on Kubernetes."
        )
    run = set(workers) - set(too_large)
    if too_large and capacity:  # a forecast needs two sizes, to see how the batch changes
        run |= {1, min(2, capacity)}
    return Sizes([Size(count, tasks) for count in sorted(run) for tasks in sorted(set(ps))], too_large)


def run_sweep(sizes: Sizes, start: Callable[[Size], Run], seconds: float, tries_plain: bool) -> Sweep:
    """Measure each size, and write the page into the folder of the largest run.

    Raise TfrigError if the first size fails or a run is stopped from outside. A later failure ends the sweep there.
    """
    runs: list[View] = []
    forecast_workers = sizes.forecast_workers
    failure = None
    for size in sizes.measured:
        try:
            folder, run = _measure(size, start, seconds)
        except _NotMeasured as error:
            if not runs:
                raise
            failure = str(error)
            forecast_workers = []
            break
        runs.append(run)

    plain = None
    if tries_plain:
        try:
            _, plain = _measure(Size(0, 0), start, seconds)
        except _NotMeasured:
            say("  The script does not train without TF_CONFIG, so the speed of one process is forecast.")
    sweep = summarise(plain, runs, forecast_workers)
    sweep.failure = failure
    page = folder / "sweep.html"
    write_page(page, render_sweep(sweep, runs[-1].result))
    sweep.report = str(page)
    return sweep


class _NotMeasured(TfrigError):
    """A size gave no speed."""


def _measure(size: Size, start: Callable[[Size], Run], seconds: float) -> tuple[Path, View]:
    say(f"{size}: starting, and then training for about {seconds:g} s.")
    try:
        run = start(size)
    except InputError:
        raise
    except TfrigError as error:
        raise _NotMeasured(f"{size} could not be started. {error}") from None
    with run:
        has_enough = _watch(run, seconds)
    measured = View(*explain(RunFolder(run.folder)))
    result = measured.result
    if result.status == "interrupted" and not has_enough:
        raise TfrigError(f"The run of {size} was stopped, and so is the sweep.")
    if result.error or not result.steps_per_second:
        problem = result.error or "It took fewer than two training steps that can be counted."
        raise _NotMeasured(f"{size} could not be measured. {problem}\nIts logs are in {os.path.relpath(run.folder)}.")
    codes = "".join(f" It has the finding {finding.code}." for finding in result.findings[:1])
    say(f"  {headline(result).partition(': ')[2]}{codes} The run is {result.id}.")
    return run.folder, measured


def _watch(run: Run, seconds: float) -> bool:
    """Wait until the run ends, or return true once a model has trained for long enough. A script's trainer stops it."""
    try:
        for live in updates(run):
            if live.total_examples is not None and (live.result.train_seconds or 0) >= seconds:
                return True
    except KeyboardInterrupt:
        say("Stopping the sweep.")
        raise
    return False
