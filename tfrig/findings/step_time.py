"""Where a step's time went on each worker: input, compute, communication, Python and waiting.

A script's counters give exactly how its time divides between graphs, tf.data and Python. The op traces, which are
samples, divide the time in graphs further. `tfrig train` times its workers itself.
"""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from tfrig.common.profile import OpTrace, TimeParts
from tfrig.common.steps import StepLog, is_synchronous
from tfrig.common.timeline import WorkerTime
from tfrig.findings import thresholds
from tfrig.findings.script_profile import Floats, Span, traced_seconds
from tfrig.findings.view import View

#: The tf.data stages that mostly wait for other threads. A strategy reads its batches through a Generator.
_WAITING_STAGE = re.compile(r"Root|Model|Prefetch|Parallel|MapAndBatch|Generator")


class Shares(NamedTuple):
    """The shares of a worker's time while it trained, which add up to 1."""

    input: float = 0
    compute: float = 0
    communication: float = 0
    python: float = 0
    waiting: float = 0  # for a slower worker, or for the chief to send a step
    unexplained: float = 0

    def plus(self, other: "Shares", weight: float = 1) -> "Shares":
        return Shares(*(own + weight * others for own, others in zip(self, other, strict=True)))

    def completed(self) -> "Shares":
        """Return these shares with all that they leave open as unexplained."""
        return self._replace(unexplained=max(0, 1 - sum(self) + self.unexplained))


class Pauses(NamedTuple):
    """The stretches in which a task's steps came far more slowly than they usually did."""

    spans: list[Span]
    share: float  # of the training time, beyond what their steps would usually have taken
    share_in_graphs: float  # the part of that which was spent in calls of graphs


def shares_by_worker(run: View) -> dict[str, Shares]:
    """Return the shares of each node that runs steps, for those of which anything is known."""
    if not run.launch_mode:
        times = run.timeline.worker_times
        return {name: shares for name, time in times.items() if (shares := _timed_shares(time))}
    nodes = _working_nodes(run)
    if run.launch_mode == "all":  # the chief trains too
        nodes += [name for name in run.nodes("trainer") if name in run.profile.steps and _computes(run, name)]
    if any(name in run.profile.lasting_steps for name in nodes):
        nodes = [name for name in nodes if name in run.profile.lasting_steps]
    by_worker = {name: shares for name in nodes if (shares := _script_shares(run, name))}
    for name, shares in by_worker.items():
        span = run.profile.training_of(name)
        if run.is_throttled(name, span):  # a quota's stalls fall between the ops, and would pass for communication
            communication = min(shares.communication, max(0, 1 - run.load(name, span)))
            shares = shares._replace(communication=communication).completed()
        # A pipeline that takes the CPU holds up the exchange. Count only the part that can overlap nothing else.
        hidden = pipeline_load(run, name) - (1 - shares.communication)
        if hidden > 0:
            shares = shares._replace(input=shares.input + hidden, communication=shares.communication - hidden)
        by_worker[name] = shares
    if is_synchronous(run.profile.steps.values()) and len(by_worker) == len(nodes) > 1:
        # An all-reduce lasts until the slowest worker has joined it. Only that worker's time in it is all transfer.
        transfer = min(shares.communication for shares in by_worker.values())
        for name, shares in by_worker.items():
            by_worker[name] = shares._replace(communication=transfer, waiting=shares.communication - transfer)
    return by_worker


def pipeline_load(run: View, name: str) -> float:
    """Return the share of a node's CPUs on which tf.data stages were at work, or 0 if it had CPU time to spare."""
    span = run.profile.training_of(name)
    traces = [trace for trace in run.profile.traces(name, span) if trace.steps]
    if not traces or not run.demand(name, span) >= thresholds.SATURATED:
        return 0
    stages = [(path.rpartition("::")[2], seconds) for trace in traces for path, seconds in trace.stages.items()]
    working = sum(seconds for stage, seconds in stages if not _WAITING_STAGE.match(stage))
    return min(1, working / traced_seconds(traces) / max(1, run.allowed_cpus(name, span)))


def mean_shares(by_worker: dict[str, Shares]) -> Shares:
    return Shares(*map(fmean, zip(*by_worker.values(), strict=True)))


def step_seconds(run: View) -> float | None:
    """Return how long a worker takes from one step to its next, on average."""
    own = [run.profile.lasting_steps.get(name) for name in run.compute_nodes]
    if counted := [steps for steps in own if steps and steps.last.steps and steps.last.steps != steps.first.steps]:
        seconds = sum(steps.last.at - steps.first.at for steps in counted)
        return seconds / sum((steps.last.steps or 0) - (steps.first.steps or 0) for steps in counted)
    rate = run.worker_steps_per_second
    working = _working_nodes(run)
    return len(working) / rate if rate and working else None


def _working_nodes(run: View) -> list[str]:
    """Return the compute nodes, without any that a chief sent no steps."""
    if run.launch_mode != "chief":
        return list(run.compute_nodes)
    return [name for name in run.compute_nodes if run.profile.ran_ops(name)] or list(run.compute_nodes)


def find_pauses(steps: StepLog) -> Pauses:
    """Find the intervals between a task's counts that took several times as long as their steps usually do."""
    if len(steps.counts) < 3:
        return Pauses([], 0, 0)
    times = np.array([count.at for count in steps.counts])
    seconds = np.diff(times)
    in_graphs = np.diff([count.call_seconds for count in steps.counts])
    taken = np.maximum(1, np.diff([count.steps or count.calls for count in steps.counts]))

    def usual(amounts: Floats) -> Floats:
        """Return each interval's amount at the median rate of all steps."""
        per_step = amounts / taken
        order = np.argsort(per_step)
        median = order[np.searchsorted(np.cumsum(taken[order]), taken.sum() / 2)]
        return np.asarray(per_step[median] * taken)

    is_slow = seconds > thresholds.PAUSE_FACTOR * usual(seconds)
    # A pause holds the next count back, and makes one long interval. Slower steps, as in a second phase of training,
    # leave the intervals as they were, or make many long ones in a row.
    is_long = is_slow & (seconds > thresholds.LONG_INTERVAL * np.median(seconds))
    long_ones_nearby = np.convolve(is_long, np.ones(5))[2:-2]
    is_pause = is_long & (long_ones_nearby < 4)
    lost = np.where(is_pause, seconds - usual(seconds), 0)
    lost_in_graphs = np.clip(in_graphs - usual(in_graphs), 0, lost)
    spans = [Span(times[index], times[index + 1]) for index in np.flatnonzero(is_pause)]
    whole = times[-1] - times[0]
    return Pauses(spans, float(lost.sum() / whole), float(lost_in_graphs.sum() / whole))


def pauses_of(run: View, name: str) -> Pauses:
    """Return the pauses of a node's own steps or, if it takes none, those of the chief that sends it steps."""
    for node in (name, *run.nodes("trainer")):
        if steps := run.profile.steps.get(node):
            return find_pauses(steps)
    return Pauses([], 0, 0)


def input_stages_in_pauses(run: View, name: str) -> set[str]:
    """Return the tf.data stages that a node ran during pauses, if running them is what it did in most of those."""
    traces = run.profile.pause_traces(name)
    of_input = [
        trace
        for trace in traces
        if trace.steps <= 1 and sum(trace.stages.values()) >= thresholds.LINE_SHARE * trace.seconds
    ]
    if 2 * len(of_input) < len(traces):
        return set()
    return {stage for trace in of_input for path in trace.stages for stage in path.split("::")}


def _timed_shares(time: WorkerTime) -> Shares | None:
    total = time.compute_seconds + time.exchange_seconds + time.waiting_seconds
    if not total > 0:
        return None
    return Shares(
        input=time.input_seconds / total,
        compute=(time.compute_seconds - time.input_seconds) / total,
        communication=time.exchange_seconds / total,
        waiting=time.waiting_seconds / total,
    )


def _computes(run: View, name: str) -> bool:
    """Return whether a node's ops compute, unlike those of a chief that only coordinates."""
    return _traced_parts(run.profile.traces(name, run.training)).compute > 0 and run.profile.ran_ops(name)


def _script_shares(run: View, name: str) -> Shares | None:
    span = run.profile.training_of(name).within(run.steady)
    traced = _traced_parts(run.profile.traces(name, span))
    pauses = pauses_of(run, name)
    steps = run.profile.steps.get(name)
    if steps and steps.last.calls > steps.first.calls:
        return _counted_shares(run, name, steps, traced, pauses)
    if not sum(traced) > 0:
        return None

    # It trains eagerly, or a chief sends it the steps. Only the traces show the time between its calls.
    runs_script = name in run.profile.scripts and bool(steps or run.profile.stepping_line(name, span))
    between_calls = Shares(python=1) if runs_script else Shares(waiting=1)
    steady = _in_graphs(traced, sum(traced)).plus(between_calls, traced.between_calls / sum(traced))
    in_pauses = Shares(input=1) if input_stages_in_pauses(run, name) else between_calls
    return Shares().plus(steady, 1 - pauses.share).plus(in_pauses, pauses.share).completed()


def _counted_shares(run: View, name: str, steps: StepLog, traced: TimeParts, pauses: Pauses) -> Shares:
    """Return the shares of a node whose own script calls the graphs of its steps."""
    in_graphs = steps.share_in_graphs
    paused = min(in_graphs, pauses.share_in_graphs)
    shares = Shares(input=steps.share_in_input, python=steps.share_in_python)

    shares = shares.plus(_in_graphs(traced, sum(traced) - traced.between_calls), in_graphs - paused)
    if input_stages_in_pauses(run, name):
        return shares.plus(Shares(input=paused)).completed()
    traced_in_pauses = _traced_parts(run.profile.pause_traces(name))
    in_pauses = _in_graphs(traced_in_pauses, sum(traced_in_pauses) - traced_in_pauses.between_calls)
    return shares.plus(in_pauses, paused).completed()


def _in_graphs(parts: TimeParts, seconds: float) -> Shares:
    """Return the parts of the traced calls, as shares of so many seconds."""
    if not seconds > 0:
        return Shares()
    return Shares(
        input=parts.input / seconds,
        compute=parts.compute / seconds,
        communication=parts.communication / seconds,
        python=parts.python / seconds,
    )


def _traced_parts(traces: Sequence[OpTrace]) -> TimeParts:
    return TimeParts(*map(sum, zip(*(trace.parts or _parts_from_totals(trace) for trace in traces), strict=True)))


def _parts_from_totals(trace: OpTrace) -> TimeParts:
    """Return the parts of a trace in a stored run, which has only totals that may overlap."""
    compute = min(trace.compute_seconds, trace.covered_seconds)
    for_input = min(trace.input_seconds, trace.covered_seconds - compute)
    rest = max(0, trace.call_seconds - compute - for_input)
    return TimeParts(
        input=for_input,
        compute=compute,
        communication=rest if trace.transfers else 0,
        unexplained=0 if trace.transfers else rest,
        between_calls=max(0, trace.covered_seconds - compute - for_input - rest),
    )
