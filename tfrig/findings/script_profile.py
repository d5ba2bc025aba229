"""Queries on a script's profile: what its counted steps, sampled stacks and op traces show in a span of time."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfrig.common.profile import OpTrace, Origin, StackSample
from tfrig.common.stacks import Activity, Frame, Stack
from tfrig.common.steps import StepCount, StepLog
from tfrig.common.timeline import Timeline
from tfrig.findings import thresholds

Floats = NDArray[np.float64]

GRID_SECONDS = 0.1
MAX_GRID_INTERVALS = 4000
#: What a thread does while it runs a training step or waits for one.
STEPPING: frozenset[Activity] = frozenset({"step", "fetch", "input", "collective"})
_STARTING: frozenset[Activity] = frozenset({"import", "mirror", "connect"})
#: Ops that only a training step has. XLA hides those of a step that it has compiled, so its own ops count too.
_UPDATE_OP = re.compile(r"Assign(Add|Sub)|Apply[A-Z]|Scatter|Xla(Run|Launch)")
#: What was seen this often is a part of a loop, and not of the set-up.
_REPEATED = 3


class Span(NamedTuple):
    """An interval of time, in seconds since the run began. It is empty if it ends before it starts."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return max(0.0, self.end - self.start)

    def contains(self, time: float) -> bool:
        return self.start <= time <= self.end

    def grid(self) -> Floats:
        """Return evenly spaced times from the start to the end, about GRID_SECONDS apart unless the span is long."""
        intervals = max(1, round(self.seconds / GRID_SECONDS))
        return np.linspace(self.start, self.end, min(MAX_GRID_INTERVALS, intervals) + 1)

    def within(self, other: "Span") -> "Span":
        """Return the intersection of the two spans."""
        return Span(max(self.start, other.start), min(self.end, other.end))


class Share(NamedTuple):
    """A share of a node's time, estimated from stack samples."""

    value: float
    samples: int
    total_samples: int

    @property
    def lower_bound(self) -> float:
        """The low end of the Wilson score interval. A short run has few samples, and any line gets some by chance."""
        if not self.total_samples:
            return 0
        p = self.value
        k = thresholds.CONFIDENCE_Z**2 / self.total_samples  # z² / n
        margin = math.sqrt(k * p * max(0, 1 - p) + k**2 / 4)
        return (p + k / 2 - margin) / (1 + k)


class Line(NamedTuple):
    """A line of the user's code, and the stack samples that ended at it."""

    frame: Frame
    activity: Activity  # the commonest among those samples
    share: Share
    times: list[float]  # when each was taken
    library: tuple[str, ...]  # the commonest place in the library that the line calls


class StepStats(NamedTuple):
    """What a node's op traces show of its training steps. The shares are of `traced_seconds`."""

    traced_seconds: float
    per_second: float
    call_share: float  # in a step or an eager op
    compute_share: float
    input_share: float
    step_share: float  # in a step
    concurrency: float  # the mean number of steps under way, while there was any


class Flow(NamedTuple):
    """A tensor that one node sends to another repeatedly."""

    source: str
    target: str
    tensor: str
    consumer_op: str
    per_second: float
    times: int
    origin: Origin

    @property
    def bytes_per_second(self) -> float:
        """The traffic that it causes, or 0 if its size is unknown."""
        return self.per_second * (self.origin.output_bytes or 0)


def traced_seconds(traces: list[OpTrace]) -> float:
    return sum(trace.seconds for trace in traces)


def _steps_per_second(start: StepCount, end: StepCount) -> float:
    """Return the rate of a task's calls between two counts, or that of its steps if it trains eagerly."""
    taken = (end.calls - start.calls) or (end.steps or 0) - (start.steps or 0)
    return taken / (end.at - start.at)


def _step_count(trace: OpTrace) -> int:
    """Return the trace's steps, or its variable updates if those are more, as when a script trains eagerly."""
    updates = sum(op.runs for op in trace.ops if _UPDATE_OP.search(op.op))
    return max(trace.steps, updates)


class ScriptProfile:
    """A script's stack samples and op traces. For `tfrig train` it has no samples.

    Where a method takes `main`, true selects the main thread, false the other threads, and None all threads.
    """

    def __init__(self, timeline: Timeline, whole: Span) -> None:
        self._profile = timeline.profile
        self._op_costs = timeline.ops
        self._whole = whole
        stacks = self._profile.stacks
        self._samples = {
            node: [(sample, stacks[sample.stack]) for sample in samples if 0 <= sample.stack < len(stacks)]
            for node, samples in self._profile.samples.items()
        }
        #: The counts of the nodes that took steps.
        self.steps = {node: steps for node, steps in self._profile.steps.items() if steps.last.at > steps.first.at}
        #: The nodes that ran the script and whose stacks were sampled.
        self.scripts = [node for node, samples in self._samples.items() if samples]

    @cached_property
    def covers_work(self) -> bool:
        """Whether the work was sampled. It was not if the script only waited for a child process."""
        if not self.scripts:
            return False
        if self.training.seconds:
            return True
        waiting = [self.share(node, self.after_start, {"wait"}) for node in self.scripts]
        return not any(share.value >= thresholds.BOUND_SHARE for share in waiting)

    @cached_property
    def after_start(self) -> Span:
        """The span from when every task had imported its packages and connected."""
        start = max([self._whole.start, *map(self._end_of_start_up, self.scripts)])
        return Span(start, self._whole.end)

    def _end_of_start_up(self, node: str) -> float:
        samples = list(self.samples(node, self._whole))
        activities = [stack.activity for _, stack in samples]
        first_import = activities.index("import") if "import" in activities else 0
        for sample, stack in samples[first_import:]:
            if stack.activity not in _STARTING:
                return sample.at
        return self._whole.end

    @cached_property
    def training(self) -> Span:
        """The span from the first training step to the last. It is empty if there was none."""
        if not self.steps:
            return self._sampled_training()
        start = min(steps.first.at for steps in self.steps.values())
        end = max(steps.last.at for steps in self.steps.values())
        return Span(start, end).within(self._whole)

    @cached_property
    def lasting_steps(self) -> dict[str, StepLog]:
        """The counts of the nodes that took steps for most of the training, unlike one that came late."""
        half = self.training.seconds / 2
        return {node: steps for node, steps in self.steps.items() if self.training_of(node).seconds >= half}

    def training_of(self, node: str) -> Span:
        """Return the span of a node's own steps or, if it took none, that of the whole training."""
        if steps := self.steps.get(node):
            return Span(steps.first.at, steps.last.at).within(self._whole)
        return self.training

    def _sampled_training(self) -> Span:
        """Return the span in which samples and traces show steps, for a run in which none were counted."""
        times = self._step_times()
        if not times:
            return Span(self._whole.end, self._whole.end)
        seen = Span(min(times), max(times))
        # Very short steps are seldom sampled, so training also lasts as long as the other lines of its loop do.
        for node in self.scripts:
            counts = Counter(stack for _, stack in self.samples(node, seen) if stack.activity != "exit")
            times += [sample.at for sample, stack in self.samples(node, self._whole) if counts[stack] >= _REPEATED]
        return Span(seen.start, max(times)).within(self._whole)

    def _step_times(self) -> list[float]:
        """Return the times at which a sample or a trace saw a training step."""
        times = []
        for node in self.scripts:
            times += [s.at for s, stack in self.samples(node, self._whole, main=None) if stack.activity in STEPPING]
        for trace in self._profile.traces:
            trace_end = trace.start + trace.seconds
            is_before_restart = trace_end <= self._whole.start
            if is_before_restart or _step_count(trace) < _REPEATED:
                continue
            times += [trace.start, trace_end]
            if not trace.steps:  # the script trains eagerly, so its steps are the time in TensorFlow's Python
                later = self.samples(trace.node, Span(trace.start, self._whole.end))
                times += [sample.at for sample, stack in later if stack.activity == "eager"]
        return times

    # ---- Stack samples

    def samples(self, node: str, span: Span, main: bool | None = True) -> Iterator[tuple[StackSample, Stack]]:
        for sample, stack in self._samples.get(node, ()):
            if span.contains(sample.at) and (main is None or main == stack.is_main):
                yield sample, stack

    def share(self, node: str, span: Span, activities: Collection[Activity], main: bool = True) -> Share:
        """Return the share of the span spent on these activities. Other threads' times add up, to at most 1."""
        chosen = [sample for sample, stack in self.samples(node, span, main) if stack.activity in activities]
        return self._share_of(chosen, node, span)

    def _share_of(self, chosen: list[StackSample], node: str, span: Span) -> Share:
        main_thread = [sample for sample, _ in self.samples(node, span)]
        total_seconds = sum(sample.seconds for sample in main_thread)
        chosen_seconds = sum(sample.seconds for sample in chosen)
        return Share(
            value=min(1, chosen_seconds / total_seconds) if total_seconds > 0 else 0,
            samples=sum(sample.samples for sample in chosen),
            total_samples=sum(sample.samples for sample in main_thread),
        )

    def lines(
        self,
        node: str,
        span: Span,
        activities: Collection[Activity] | None = None,
        main: bool | None = True,
        *,
        by_library: bool = False,
    ) -> list[Line]:
        """Return the user's innermost lines at which these activities were sampled, the hottest first.

        With `by_library`, a line that calls a library, as `fit` does, comes once for each thing that it does there.
        """
        samples: dict[object, list[StackSample]] = defaultdict(list)
        stacks: dict[object, list[Stack]] = defaultdict(list)
        for sample, stack in self.samples(node, span, main):
            if stack.where and (activities is None or stack.activity in activities):
                place = (
                    (stack.where, stack.library[:2], stack.activity) if by_library and stack.library else stack.where
                )
                samples[place].append(sample)
                stacks[place].append(stack)
        lines = [
            Line(
                frame=stacks[place][0].frames[-1],
                activity=statistics.mode(stack.activity for stack in stacks[place]),
                share=self._share_of(samples[place], node, span),
                times=[sample.at for sample in samples[place]],
                library=statistics.mode(stack.library for stack in stacks[place]),
            )
            for place in samples
        ]
        return sorted(lines, key=lambda line: line.share.value, reverse=True)

    def hottest_line(
        self, node: str, span: Span, activities: Collection[Activity] | None = None, main: bool | None = True
    ) -> Line | None:
        lines = self.lines(node, span, activities, main)
        return lines[0] if lines else None

    def stepping_line(self, node: str, span: Span) -> str | None:
        """Return the "file:line" at which this node's script runs its steps or waits for them."""
        line = self.hottest_line(node, span, STEPPING, main=None)
        return line.frame.where if line else None

    def driving_line(self, node: str, span: Span) -> str | None:
        """Return this node's stepping line or, if it has none, another's: a chief may run the steps of a worker."""
        for name in [node, *self.scripts]:
            if where := self.stepping_line(name, span):
                return where
        return None

    def recurs(self, node: str, span: Span, line: Line) -> bool:
        """Return whether a line alternates with training steps, unlike one long pause such as for preparing data."""
        # Trim the ends, since a sample's time is known only roughly.
        margin = (line.times[-1] - line.times[0]) / 5
        inner = Span(line.times[0] + margin, line.times[-1] - margin)
        if inner.seconds < span.seconds / 3:
            return False
        at_line = [stack.where == line.frame.where for _, stack in self.samples(node, span)]
        visits = sum(now and not before for before, now in pairwise([False, *at_line]))
        if steps := self.steps.get(node):
            counted = {count.steps or count.calls for count in steps.counts if inner.contains(count.at)}
            if len(counted) >= _REPEATED:
                return True
        traces = [trace for name in self._traced_nodes() for trace in self.traces(name, inner)]
        return visits >= _REPEATED or any(_step_count(trace) for trace in traces)

    # ---- Op traces

    def _traced_nodes(self) -> list[str]:
        return list(dict.fromkeys(trace.node for trace in self._profile.traces))

    def traces(self, node: str, span: Span) -> list[OpTrace]:
        """Return the node's traces whose middle lies in the span, except those of pauses and of a warm-up."""
        own = [trace for trace in self._profile.traces if trace.node == node and not trace.in_pause]
        in_span = [trace for trace in own if span.contains(trace.start + trace.seconds / 2)]
        return [trace for trace in in_span if not self._is_in_warm_up(trace)]

    def _is_in_warm_up(self, trace: OpTrace) -> bool:
        """Return whether the steps up to an early trace were far slower than the rest, as while a cache fills."""
        steps = self.steps.get(trace.node) or next(iter(self.steps.values()), None)
        if not steps or trace.start < steps.first.at:
            return False
        before = next(count for count in reversed(steps.counts) if count.at <= trace.start)
        after = next((count for count in steps.counts if count.at > trace.start + trace.seconds), steps.last)
        if after.at - steps.first.at >= steps.last.at - after.at:
            return False
        early_rate = max(_steps_per_second(steps.first, after), _steps_per_second(before, after))
        return _steps_per_second(after, steps.last) > thresholds.PAUSE_FACTOR * early_rate

    def pause_traces(self, node: str) -> list[OpTrace]:
        """Return the traces that were taken of a node when the steps had paused, and before they ended for good."""
        own = [trace for trace in self._profile.traces if trace.node == node and trace.in_pause]
        return [trace for trace in own if self.training.contains(trace.start)]

    def step_stats(self, node: str, span: Span, min_steps: int = 0) -> StepStats | None:
        """Sum up the traces with at least `min_steps` steps. Return None if too few whole calls were traced.

        A step that is longer than a trace shows only some of its ops.
        """
        traces = [
            trace
            for trace in self.traces(node, span)
            if trace.call_seconds and trace.covered_seconds >= trace.seconds / 3 and trace.steps >= min_steps
        ]
        seconds = sum(trace.covered_seconds for trace in traces)
        if seconds < thresholds.MIN_TRACED_SECONDS:
            return None
        stepping_seconds = sum(trace.stepping_seconds for trace in traces)
        return StepStats(
            traced_seconds=seconds,
            per_second=sum(trace.steps for trace in traces) / seconds,
            call_share=sum(trace.call_seconds for trace in traces) / seconds,
            compute_share=sum(trace.compute_seconds for trace in traces) / seconds,
            input_share=min(1, sum(trace.input_seconds for trace in traces) / seconds),
            step_share=stepping_seconds / seconds,
            concurrency=sum(trace.step_seconds for trace in traces) / stepping_seconds if stepping_seconds else 0,
        )

    def flows(self, span: Span) -> list[Flow]:
        """Return the tensors that were sent between nodes, by falling traffic."""
        op_types = {cost.name: cost.op for cost in self._op_costs}
        flows = []
        for node in self._traced_nodes():
            traces = self.traces(node, span)
            seconds = traced_seconds(traces)
            if not seconds:
                continue
            counts: Counter[tuple[str, str, str]] = Counter()
            for trace in traces:
                for transfer in trace.transfers:
                    counts[transfer.target, transfer.tensor, op_types.get(transfer.consumer, "")] += transfer.times
            for (target, tensor, consumer_op), times in counts.items():
                origin = self._profile.origins.get(tensor, Origin())
                flows.append(Flow(node, target, tensor, consumer_op, times / seconds, times, origin))
        return sorted(flows, key=lambda flow: flow.bytes_per_second, reverse=True)

    def ran_ops(self, node: str) -> bool:
        """Return whether the node ran some op repeatedly, and not only to set something up."""
        return any(cost.task == node and cost.count >= _REPEATED for cost in self._op_costs)

    def updates_variables(self, node: str) -> bool:
        updates = sum(cost.count for cost in self._op_costs if cost.task == node and _UPDATE_OP.search(cost.op))
        return updates >= _REPEATED
