"""`restore-incomplete`: a checkpoint or a weights file that leaves the model's weights unassigned.

Leaving some is often the intent, as with a backbone under a new head. It is a fault where the file holds a value that
fits such a weight, and that nothing took.
"""

import re
from collections import Counter

from tfrig.checks.outcome import Failed, NotChecked, Outcome, Passed, Probed, count_of, some_of
from tfrig.common.evidence import ModelWeight, Restore

_MOVING_STATISTIC = re.compile(r"moving_(mean|variance)")
_SAME_NAMES = (
    "Restore into the structure that was saved: the same keywords for tf.train.Checkpoint, and the same names and "
    "nesting of layers. For a checkpoint, `assert_existing_objects_matched()` on the status would have told you."
)


def check(run: Probed) -> Outcome:
    restores = [(node, one) for node, copy in run.copies.items() for one in copy.restores if one.weights]
    if not restores:
        return NotChecked("The script restored no weights.")
    for _, restore in restores:
        if failure := _judge(restore):
            return failure
    weights = min(
        (restore.weights for _, restore in restores), key=lambda weights: len(_assigned(weights)) - len(weights)
    )
    left = [weight.name for weight in weights if not weight.is_assigned]
    if not left:
        return Passed(f"All {count_of(len(weights), 'weight')} got a value.")
    return Passed(f"{len(weights) - len(left)} of {len(weights)} weights got a value. {some_of(left)} count as new.")


def _assigned(weights: list[ModelWeight]) -> list[ModelWeight]:
    return [weight for weight in weights if weight.is_assigned]


def _judge(restore: Restore) -> Failed | None:
    weights = restore.weights
    assigned = _assigned(weights)
    if not assigned:
        evidence = (
            f"None of the model's {count_of(len(weights), 'weight')} got a value, though the file holds "
            f"{len(restore.stored_shapes)}. The model keeps its previous values."
        )
        return Failed(evidence, _SAME_NAMES, restore.line)

    if lost := _lost_matrices(restore):
        evidence = (
            f"Only {len(assigned)} of the model's {len(weights)} weights got a value. The file holds values for "
            f"others, such as {some_of(lost)}, and they were not restored."
        )
        return Failed(evidence, _SAME_NAMES, restore.line)

    is_layer_assigned = True
    for weight in weights:
        if not _MOVING_STATISTIC.search(weight.name):
            is_layer_assigned = weight.is_assigned  # a layer makes its statistics after its other weights
        elif is_layer_assigned and not weight.is_assigned:
            evidence = f"{weight.name} got no value, though the weights around it did. So the predictions change."
            advice = "Save and restore all of the model's variables, and not only the trainable ones."
            return Failed(evidence, advice, restore.line)
    return None


def _lost_matrices(restore: Restore) -> list[str]:
    """Return the unassigned weights that the file has a value for, unless they are only a new head."""
    matrices = [weight for weight in restore.weights if len(weight.shape) >= 2]
    unused = Counter(restore.stored_shapes) - Counter(weight.shape for weight in _assigned(matrices))
    left_over = [shape for shape in unused.elements() if len(shape) >= 2]
    lost = []
    for place, weight in enumerate(matrices):
        if not weight.is_assigned and unused[weight.shape]:
            unused[weight.shape] -= 1
            lost.append(place)
    head_start = max((place + 1 for place, weight in enumerate(matrices) if weight.is_assigned), default=0)
    head = range(head_start, len(matrices))
    # A new head may have the old one's shape in one layer, or in all but its last.
    is_head_lost = len(head) > 1 and set(head) <= set(lost)
    # With as many layers and the same outputs, it is the same model with another width.
    is_resized = len(head) == len(left_over) > 1 and any(shape[-1] == matrices[-1].shape[-1] for shape in left_over)
    if is_head_lost or is_resized:
        return [matrices[place].name for place in sorted({*lost, *head})]
    return [matrices[place].name for place in lost] if any(place < head_start for place in lost) else []
