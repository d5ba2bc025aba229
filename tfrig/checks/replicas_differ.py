"""`replicas-differ`: weights that should be equal on all workers, and are not."""

import math
from itertools import pairwise
from typing import NamedTuple

from tfrig.checks.outcome import Failed, NotChecked, Outcome, Passed, Probed, count_of, some_of
from tfrig.common.evidence import Assignment, ComparedWeight, Evidence

#: Copies differ once their distance is this share of their norm. Equal work on unlike processors stays below it.
MIN_DISTANCE = 1e-5


class Point(NamedTuple):
    """A weight before one training call."""

    calls: int
    steps: int | None
    distance: float  # the largest from the first worker's copy to another's, as a share of their norm
    node: str  # of that other copy


class Comparison(NamedTuple):
    weight: ComparedWeight
    points: list[Point]

    @property
    def differs(self) -> bool:
        return self.points[-1].distance >= MIN_DISTANCE

    @property
    def onset(self) -> int:
        """The index of the point from which the copies stayed apart."""
        return max((index + 1 for index, point in enumerate(self.points) if not point.distance), default=0)

    def when(self) -> str:
        """Return when the copies first differed."""
        point = self.points[self.onset]
        if point.calls == 0:
            return "before the first step"
        equal = self.points[self.onset - 1] if self.onset else None
        step = point.steps or point.calls
        if not equal or (equal.steps or equal.calls) + 1 >= step:
            return f"after step {step:,}"
        return f"between steps {equal.steps or equal.calls:,} and {step:,}"

    def is_averaged_at_times(self) -> bool:
        """Return whether copies that training had moved apart were made equal again, as local SGD does."""
        return any(
            earlier.calls and earlier.distance and not later.distance for earlier, later in pairwise(self.points)
        )


def compare(run: Probed) -> list[Comparison]:
    """Return each weight that all workers have, with its distances before the calls at which all sketched it."""
    copies = run.trainers
    if len(copies) < 2:
        return []
    first_node, first = next(iter(copies.items()))
    # One worker's calls run ahead of its steps if it alone takes a gradient, as for a histogram.
    by_moment = {
        node: {(one.calls, one.steps): one.by_weight for one in copy.sketches} for node, copy in copies.items()
    }
    comparisons = []
    for weight in first.weights:
        points = []
        own_sketches = []
        for moment in first.sketches:
            sketches = {node: by_moment[node].get((moment.calls, moment.steps), {}).get(weight.key) for node in copies}
            own = sketches.pop(first_node)
            if own and all(sketches.values()):
                distance, node = max((_distance(own, other), node) for node, other in sketches.items() if other)
                points.append(Point(moment.calls, moment.steps, distance, node))
                own_sketches.append(own)
        changes = sum(earlier != later for earlier, later in pairwise(own_sketches))
        is_running_state = not weight.is_trained and changes > (len(points) - 1) / 2
        if len(points) > 1 and not is_running_state:
            comparisons.append(Comparison(weight, points))
    return comparisons


def _distance(first: list[float], second: list[float]) -> float:
    norm = max(first[0], second[0])
    return math.dist(first[1:], second[1:]) / norm if norm else 0.0


def format_distance(distance: float) -> str:
    return f"{distance:.0%}" if distance >= 0.1 else f"{100 * distance:.2g}%"


def check(run: Probed) -> Outcome:
    if not run.is_synchronous and not (run.is_check and run.result.config.get("on") == "workers"):
        return NotChecked("Each weight has one copy: the script does not use MultiWorkerMirroredStrategy.")
    if len(run.trainers) < 2:
        return NotChecked("Only one worker trained.")
    comparisons = compare(run)
    if not comparisons:
        return NotChecked("The workers had no weights in common at two of their steps.")

    differing = [one for one in comparisons if one.differs and not one.is_averaged_at_times()]
    if not differing:
        last = comparisons[0].points[-1]
        subject = f"The {len(run.trainers)} workers' copies of {count_of(len(comparisons), 'weight')}"
        if any(one.is_averaged_at_times() for one in comparisons):
            return Passed(f"{subject} moved apart and were made equal again, as in local SGD.")
        return Passed(f"{subject} were equal, up to step {last.steps or last.calls:,}.")

    differing.sort(key=lambda one: (one.points[one.onset].calls, -one.points[one.onset].distance))
    return _explain(run, differing, len(comparisons))


def _explain(run: Probed, differing: list[Comparison], compared: int) -> Failed:
    """Describe the weight that differed first, and find the line that made it so."""
    first = differing[0]
    weight = first.weight
    onset = first.points[first.onset]
    first_node = next(iter(run.trainers))
    pair = {node: run.trainers[node] for node in (first_node, onset.node)}
    evidence = (
        f"{weight.name} first differed between {first_node} and {onset.node} {first.when()}, and ended about "
        f"{format_distance(first.points[-1].distance)} apart."
    )
    if len(differing) > 1:
        others = some_of([one.weight.name for one in differing[1:]])
        evidence += f" {len(differing)} of the {compared} weights differ: also {others}."

    # A helper may make weights both inside the scope and outside it. Then the line that calls it is at fault.
    in_scope = [line for other in run.trainers[first_node].weights if other.is_mirrored for line in other.lines]
    made_at = next((line for line in weight.lines if line not in in_scope), run.step_line)
    if not weight.is_mirrored and run.is_synchronous:
        advice = "Create it inside `with strategy.scope():`, so that it starts equal and gets every worker's gradient."
        return Failed(f"{evidence} It was made outside the strategy's scope.", advice, made_at)
    if not weight.is_mirrored:
        advice = "Build the model under tf.distribute.MultiWorkerMirroredStrategy, which keeps its copies equal."
        return Failed(f"{evidence} Each worker trains a model of its own.", advice, made_at)

    equal_at = first.points[first.onset - 1].calls if first.onset else 0
    rates = {one.key for copy in pair.values() for one in copy.assignments if "learning_rate" in one.key}
    for key in (weight.key, *sorted(rates)):
        if found := _unequal_assignment(pair, key, equal_at if key == weight.key else 0, onset.calls):
            node, assignment, is_alone = found
            subject = "it" if key == weight.key else "the learning rate"
            cause = (
                f"Only {node} assigned {subject}." if is_alone else f"The workers assigned {subject} different values."
            )
            advice = "An assignment is not sent to other workers. Make it on every worker, with the same value."
            return Failed(f"{evidence} {cause}", advice, assignment.line or run.step_line, node)

    advice = (
        "Every worker must apply the same update. Let an optimizer sum the gradients inside `strategy.run`, or "
        "all-reduce each of them yourself, and give all workers the same learning rate."
    )
    copy = run.trainers[first_node]
    lines = [one.line for one in copy.updates if one.key == weight.key] + [one.line for one in copy.applications]
    applied_at = next(filter(None, lines), None)
    return Failed(f"{evidence} Each worker updates it differently.", advice, applied_at or run.step_line)


def _unequal_assignment(
    pair: dict[str, Evidence], key: str, since: int, until: int
) -> tuple[str, Assignment, bool] | None:
    """Return the first assignment that the other worker did not make alike: its node, it, and if it made none."""
    made = {
        node: [one for one in copy.assignments if one.key == key and since <= one.calls <= until]
        for node, copy in pair.items()
    }
    (first_node, first), (second_node, second) = made.items()
    for own, other in zip(first, second, strict=False):
        if own.calls != other.calls:
            return (first_node, own, True) if own.calls < other.calls else (second_node, other, True)
        if None not in (own.checksum, other.checksum) and own.checksum != other.checksum:
            return first_node, own, False
    if len(first) == len(second):
        return None
    return (
        (first_node, first[len(second)], True) if len(first) > len(second) else (second_node, second[len(first)], True)
    )
