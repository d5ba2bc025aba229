"""Gathering what the nodes see inside a script. However long the run, it stays within these sizes."""

import heapq
import threading
from collections.abc import Sequence
from dataclasses import replace

from tfrig.common.profile import BadLoss, OpTrace, Origin, Profile, Retraced, StackSample, StackWindow
from tfrig.common.protocol import Answer
from tfrig.common.stacks import Snapshot, Stack
from tfrig.common.timeline import Bounded, OpCost, Timeline

SAMPLES_KEPT, STACKS_KEPT = 4000, 1500
OPS_KEPT, ORIGINS_KEPT, SNAPSHOTS_KEPT = 500, 2000, 10
#: This many of the newest rounds of traces, and as many older ones. Only the newest keep their single events.
ROUNDS_KEPT, ROUNDS_WITH_EVENTS = 8, 3
OPS_IN_A_TRACE = 30


class ProfileRecorder:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._profile = Profile()
        self._stacks: dict[Stack, int] = {}
        self._rounds: Bounded[list[OpTrace]] = Bounded(ROUNDS_KEPT)
        self._ops: dict[str, dict[tuple[str, str, str], OpCost]] = {}
        self._retraced: dict[str, list[Retraced]] = {}

    def add_answer(self, node: str, answer: Answer, clock_offset: float) -> None:
        """Its trace is moved to the run's clock, and is added with the other nodes' by ``add_traces``."""
        self.add_windows(node, answer.windows, clock_offset)
        if answer.trace:
            answer.trace.node, answer.trace.start = node, round(answer.trace.start + clock_offset, 6)
        with self._lock:
            self._profile.cost_seconds[node] = max(answer.cost_seconds, self._profile.cost_seconds.get(node, 0))
            if answer.retraced:
                self._retraced[node] = [entry.model_copy(update={"node": node}) for entry in answer.retraced]
            if batches := answer.variable_batches:
                self._profile.variable_batches[node] = [b._replace(at=round(b.at + clock_offset, 3)) for b in batches]

    def add_windows(self, node: str, windows: Sequence[StackWindow], clock_offset: float) -> None:
        with self._lock:
            for window in (window for window in windows if window.ticks):
                samples, seconds = self._profile.samples.setdefault(node, []), window.end - window.start
                indexes, weight = [self._index(stack) for stack in window.stacks], round(seconds / window.ticks, 4)
                for thread in window.threads:
                    for number, stack in enumerate(thread):
                        at = window.start + clock_offset + seconds * (number + 0.5) / len(thread)
                        samples.append(StackSample(round(at, 3), weight, indexes[stack]))
                samples.sort()
                if len(samples) > SAMPLES_KEPT:
                    recent = SAMPLES_KEPT // 4
                    samples[:-recent] = _merge(samples[:-recent], SAMPLES_KEPT // 2)

    def add_traces(self, traces: list[OpTrace]) -> None:
        """Those of one round, which the nodes took together."""
        with self._lock:
            self._profile.traced_seconds += max(trace.seconds for trace in traces)
            for trace in traces:
                costs = self._ops.setdefault(trace.node, {})
                for name, op, device, runs, seconds in trace.ops:
                    fresh = OpCost(task=trace.node, op=op, count=0, seconds=0, name=name, device=device)
                    cost = costs.setdefault((name, op, device), fresh)
                    cost.count, cost.seconds = cost.count + runs, round(cost.seconds + seconds, 6)
                self._ops[trace.node] = dict(heapq.nlargest(OPS_KEPT, costs.items(), key=lambda item: item[1].seconds))
                del trace.ops[OPS_IN_A_TRACE:]
            self._rounds.append(traces)
            for older in self._rounds.items()[:-ROUNDS_WITH_EVENTS]:
                for trace in older:
                    trace.events = []

    def add_origins(self, origins: dict[str, Origin]) -> None:
        with self._lock:
            if len(self._profile.origins) < ORIGINS_KEPT:
                self._profile.origins = origins | self._profile.origins

    def add_snapshot(self, snapshot: Snapshot) -> None:
        with self._lock:
            self._profile.snapshots = [*self._profile.snapshots, snapshot][-SNAPSHOTS_KEPT:]

    def set_bad_loss(self, loss: BadLoss | None) -> None:
        self._profile.bad_loss = loss

    def forget_start(self) -> None:
        """Drop what has no time on it, and would be held against the script's next start."""
        with self._lock:
            self._profile.bad_loss, self._retraced = None, {}

    def fill(self, timeline: Timeline) -> None:
        with self._lock:
            profile = self._profile
            profile.stacks = list(self._stacks)
            profile.traces = [trace for traces in self._rounds.items() for trace in traces]
            profile.retraced = [entry for entries in self._retraced.values() for entry in entries]
            timeline.profile = profile.model_copy(
                update={
                    "samples": {n: list(s) for n, s in profile.samples.items()},
                    "cost_seconds": dict(profile.cost_seconds),
                    "variable_batches": dict(profile.variable_batches),
                }
            )
            if self._ops:
                timeline.ops = [cost.model_copy() for costs in self._ops.values() for cost in costs.values()]

    def _index(self, stack: Stack) -> int:
        """Past the limit, a new stack keeps only its last line, and in the end only its activity."""
        if stack not in self._stacks and len(self._stacks) >= STACKS_KEPT * 2 // 3:
            stack = replace(stack, frames=stack.frames[-1:])
        if stack not in self._stacks and len(self._stacks) >= STACKS_KEPT:
            stack = replace(stack, frames=())
        return self._stacks.setdefault(stack, len(self._stacks))


def _merge(samples: list[StackSample], most: int) -> list[StackSample]:
    """Those of one stack in one stretch of time become one, which loses their order and none of their seconds."""
    width_seconds = 1.0
    while True:
        merged: dict[tuple[int, int], StackSample] = {}
        for sample in samples:
            key = int(max(0, sample.at) / width_seconds), sample.stack
            if before := merged.get(key):
                seconds, count = round(before.seconds + sample.seconds, 4), before.samples + sample.samples
                sample = before._replace(seconds=seconds, samples=count)
            merged[key] = sample
        if len(merged) <= most:  # at the latest when one stretch holds all, since there are fewer stacks
            return sorted(merged.values())
        width_seconds *= 2
