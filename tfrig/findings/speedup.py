"""From a sweep's runs to its table: each size's speed-up, the forecasts of larger ones, and one recommendation."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from tfrig.common.steps import is_synchronous
from tfrig.common.text import format_size
from tfrig.findings import thresholds
from tfrig.findings.forecast import NoForecast
from tfrig.findings.scaling import against_one_worker, forecast_size, measure_step
from tfrig.findings.step_time import mean_shares, shares_by_worker
from tfrig.findings.view import View

#: A cluster that is not this many times as fast as one process is not worth its trouble. Runs differ by a tenth.
WORTHWHILE_SPEEDUP = 1.2
#: More workers are recommended only while each gives this share of one process's speed.
WORTHWHILE_EFFICIENCY = 0.5
#: Of those sizes, the smallest that has this share of the best speed is recommended.
NEARLY_BEST = 0.9

_NOT_ABOUT_SPEED = ("not-learning", "input-exhausted", "slow-start", "memory-growth")

GlobalBatch = Literal["fixed", "grows", "unknown"]


class Row(BaseModel):
    workers: int  # 0 for one plain process
    ps: int
    examples_per_second: float | None
    steps_per_second: float
    speedup: float = 1  # against one plain process
    efficiency: float = 1  # the speed-up for each worker
    measured: bool


class Sweep(BaseModel):
    """What `tfrig sweep --json` prints."""

    rows: list[Row]
    recommendation: str
    #: Sentences on the global batch, on what limits the largest size, and on what the forecasts assume.
    notes: list[str] = Field(default=[], exclude=True)
    #: Why the sweep ended before its largest size, if it did.
    failure: str | None = Field(default=None, exclude=True)
    report: str = Field(default="", exclude=True)  # the page's path


class _Point(NamedTuple):
    row: Row
    worker_steps_per_second: float
    tasks: int  # that take steps: the workers, and a chief that trains too


def summarise(
    plain: View | None, runs: Sequence[View], forecast_workers: Sequence[int], ps: int | None = None
) -> Sweep:
    """Return the sweep of these measured runs, the smallest first. `plain` is None if it could not be run.

    The forecasts are for `ps` tasks, or else for as many as each size needs.
    """
    largest = runs[-1]
    points = [_measured(run) for run in runs]
    global_batch = _global_batch(points)
    notes = [_describe_batch(global_batch, points, _is_in_step(largest))]
    limit = _measured_limit(largest)
    try:
        for workers in forecast_workers:
            point, limit = _forecast(largest, runs[0], workers, ps, global_batch)
            points.append(point)
        if forecast_workers:
            notes.append(_describe_assumptions(largest))
    except NoForecast as reason:
        notes.append(f"There is no forecast for more workers: {reason}.")
    notes.insert(1, f"With {_size(points[-1].row)}, the bottleneck is {limit}.")

    baseline = _measured(plain, is_plain=True) if plain else _without_cluster(runs[0])
    if not plain:
        notes.append(f"One process is forecast from {_size(points[0].row)}, by leaving out communication and waiting.")
    if _shares_cpus(largest):
        notes.append("The other nodes shared the workers' CPUs here, so the measured sizes may be faster elsewhere.")
    points.insert(0, baseline)
    by_examples = all(point.row.examples_per_second for point in points)
    for row, worker_steps_per_second, tasks in points:
        if by_examples:
            row.speedup = (row.examples_per_second or 0) / (baseline.row.examples_per_second or 1)
        else:
            row.speedup = worker_steps_per_second / baseline.worker_steps_per_second
        row.efficiency = row.speedup / tasks
    rows = [point.row for point in points]
    recommendation = recommend(rows)
    if any(finding.code == "not-distributed" for finding in largest.result.findings):
        recommendation = "Use one process until the work is distributed: `tfrig run` shows why it is not."
    elif (
        not by_examples and is_synchronous(largest.profile.steps.values()) and not recommendation.startswith("Use one")
    ):
        recommendation = (
            "There is no recommendation: the speed-ups hold only if each worker's batch stayed the same, and that is "
            "not known. Batch with drop_remainder=True, so that the examples can be counted, and sweep again."
        )
    return Sweep(rows=rows, recommendation=recommendation, notes=notes)


def recommend(rows: Sequence[Row]) -> str:
    clusters = [row for row in rows if row.workers > 1] or rows[1:]
    worthwhile = [
        row
        for row in clusters
        if row.workers > 1 and row.speedup >= WORTHWHILE_SPEEDUP and row.efficiency >= WORTHWHILE_EFFICIENCY
    ]
    if not worthwhile:
        best = max(clusters, key=lambda row: row.speedup)
        return (
            f"Use one process. The fastest cluster, of {_size(best)}, {_is(best)} {best.speedup:.1f} times as fast, at "
            f"{best.efficiency:.0%} efficiency."
        )
    top_speedup = max(row.speedup for row in worthwhile)
    enough = [row for row in worthwhile if row.speedup >= NEARLY_BEST * top_speedup]
    row = min(enough, key=lambda row: (row.workers, row.ps))
    return (
        f"Use {_size(row)}: that {_is(row)} {row.speedup:.1f} times as fast as one process, at {row.efficiency:.0%} "
        "efficiency."
    )


def _size(row: Row) -> str:
    return format_size(row.workers, row.ps)


def _is(row: Row) -> str:
    return "is" if row.measured else "is forecast to be"


def _measured(run: View, is_plain: bool = False) -> _Point:
    result = run.result
    row = Row(
        workers=0 if is_plain else result.config["workers"],
        ps=0 if run.launch_mode == "workers" else result.config["ps"],
        examples_per_second=result.examples_per_second,
        steps_per_second=result.steps_per_second or 0,
        measured=True,
    )
    training_chiefs = [name for name in run.nodes("trainer") if name in shares_by_worker(run)]
    return _Point(row, run.worker_steps_per_second or 0, result.config["workers"] + len(training_chiefs))


def _without_cluster(run: View) -> _Point:
    """Return the forecast for one process, whose step has only the input, compute and Python of a worker's."""
    by_worker = shares_by_worker(run)
    shares = mean_shares(by_worker) if by_worker else None
    own_share = max(0.01, 1 - shares.communication - shares.waiting) if shares else 1
    factor = 1 / own_share / max(1, len(by_worker))
    steps_per_second = (run.worker_steps_per_second or 0) * factor
    examples_per_second = run.result.examples_per_second
    row = Row(
        workers=0,
        ps=0,
        examples_per_second=examples_per_second * factor if examples_per_second else None,
        steps_per_second=steps_per_second,
        measured=False,
    )
    return _Point(row, steps_per_second, 1)


def _forecast(run: View, smallest: View, workers: int, ps: int | None, global_batch: GlobalBatch) -> tuple[_Point, str]:
    """Return the forecast for so many workers, and what limits them."""
    step = measure_step(run)
    if step.pattern == "all-reduce" and len(smallest.compute_nodes) == 1 < step.workers:
        step = against_one_worker(step, run, smallest, is_batch_shared=global_batch == "fixed")
    training_tasks = workers + step.workers - len(run.workers)  # with a chief that trains too
    batch_ratio = step.workers / training_tasks if global_batch == "fixed" else 1
    forecast = forecast_size(step, training_tasks, batch_ratio, ps)
    worker_steps_per_second = training_tasks / forecast.round_seconds
    measured = _measured(run)
    batch = _worker_batch(measured)
    row = Row(
        workers=workers,
        ps=forecast.ps,
        examples_per_second=batch * batch_ratio * worker_steps_per_second if batch else None,
        steps_per_second=1 / forecast.round_seconds if _is_in_step(run) else worker_steps_per_second,
        measured=False,
    )
    return _Point(row, worker_steps_per_second, training_tasks), forecast.limit


def _is_in_step(run: View) -> bool:
    return is_synchronous(run.profile.steps.values()) or run.result.config.get("mode") == "sync"


def _worker_batch(point: _Point) -> float | None:
    examples_per_second = point.row.examples_per_second
    return examples_per_second / point.worker_steps_per_second if examples_per_second else None


def _global_batch(points: Sequence[_Point]) -> GlobalBatch:
    """Return whether a worker's batch shrank as workers were added, or stayed."""
    smallest = points[0]
    largest = points[-1]
    batch_before = _worker_batch(smallest)
    batch_after = _worker_batch(largest)
    if not batch_before or not batch_after or largest.row.workers == smallest.row.workers:
        return "unknown"
    fixed_ratio = smallest.tasks / largest.tasks
    return "fixed" if batch_after / batch_before < (1 + fixed_ratio) / 2 else "grows"


def _describe_batch(global_batch: GlobalBatch, points: Sequence[_Point], is_in_step: bool) -> str:
    largest = points[-1]
    batch = _worker_batch(largest) or 0
    if global_batch == "fixed":
        return f"The global batch is fixed at {batch * largest.tasks:,.0f}, and the workers share it."
    if global_batch == "grows" and not is_in_step:
        return f"Training is asynchronous: each worker takes its own steps, on batches of {batch:,.0f} examples."
    if global_batch == "grows":
        return f"The global batch grows with the workers: each adds {batch:,.0f} examples to a step."
    reason = "Only one size was measured" if batch else "The batch size could not be read from the script's steps"
    return f"{reason}, so tfrig assumes that each worker keeps its batch as workers are added."


def _measured_limit(run: View) -> str:
    for finding in run.result.findings:
        if finding.code not in _NOT_ABOUT_SPEED:
            return f"{finding.code} at {finding.where}" if finding.where else finding.code
    by_worker = shares_by_worker(run)
    if not by_worker:
        return "not known, since none of its ops was traced"
    shares = mean_shares(by_worker)._asdict()
    part = max(shares, key=shares.__getitem__)
    if part == "unexplained":
        return f"not known: {shares[part]:.0%} of a step is unexplained"
    name = {"compute": "the workers' own compute", "python": "Python"}.get(part, part)
    return f"{name}, which takes {shares[part]:.0%} of a step"


def _describe_assumptions(run: View) -> str:
    link = run.result.config.get("link")
    network = f" and a link of {link}." if link else " and an unlimited network. Add --link to limit it."
    return f"Forecasts can be off by a third. They assume dedicated CPUs for each node{network}"


def _shares_cpus(run: View) -> bool:
    """Return whether a busy ps or chief ran on the workers' CPUs, and these had no quota that leaves room for it."""
    if run.remote or any(run.allowed_cpus(name, run.work) < 1 for name in run.workers):
        return False
    of_workers = {cpu for node in run.result.nodes if node.role == "worker" for cpu in node.cpus or ()}
    others = [node for node in run.result.nodes if node.role != "worker" and of_workers & set(node.cpus or ())]
    return sum(run.cpus(node.name, run.work) for node in others) >= 2 * thresholds.BUSY_CPUS
