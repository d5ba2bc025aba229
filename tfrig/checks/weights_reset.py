"""`weights-reset`: an initializer that runs again on trained weights, or a global step that falls."""

from collections import Counter
from itertools import groupby

from tfrig.checks.outcome import Failed, NotChecked, Outcome, Passed, Probed, count_of, some_of
from tfrig.common.chief import as_sentence, node_phrase
from tfrig.common.evidence import Evidence, Reset

#: Another worker is training if it has ended a step within this time. Counts are up to half a second old.
TRAINING_SECONDS = 1.5
_ONCE = (
    "Initialise once, before any restore and on the chief alone. In a session, MonitoredTrainingSession with "
    "`is_chief` for one task does that."
)


def check(run: Probed) -> Outcome:
    for find_fault in (_own_reset, _others_reset, _fall):
        for node, copy in run.copies.items():
            if failure := find_fault(run, node, copy):
                return failure
    if any(copy.skips for copy in run.copies.values()):
        return NotChecked("The script assigns its weights too often to look at each value.")
    steps = f"In {count_of(run.result.steps, 'step')}, no" if run.result.steps else "No"
    return Passed(f"{steps} trained weight or step counter was reset.")


def _own_reset(_run: Probed, node: str, copy: Evidence) -> Failed | None:
    """Find an initializer that ran on weights which the same process had trained or restored."""
    resets = [reset for reset in copy.resets if reset.has_learnt]
    # Outside a session, each weight has a record of its own.
    events = [list(group) for _, group in groupby(resets, key=lambda reset: (_where(reset), reset.calls))]
    times_at_line = Counter(_where(event[0]) for event in events)
    for event in events:
        reset = event[0]
        names = sorted(name for part in event for name in part.weights)
        times = times_at_line[_where(reset)]
        is_new_head = len(names) == 1 and reset.model_matrices > 1
        # Going back to the first values once is how a script undoes a warm-up step or a search for the learning rate.
        if times > 1 or not (is_new_head or reset.is_rollback):
            evidence = f"{some_of(names)} got initial values again, which erased the trained or restored ones."
            repeats = f" That happened {times} times." if times > 1 else ""
            return Failed(evidence + repeats, _ONCE, reset.line, node)
    return None


def _others_reset(run: Probed, node: str, copy: Evidence) -> Failed | None:
    """Find an initializer that ran on a server's weights after other workers had trained them."""
    for number, reset in enumerate(copy.resets):
        others = _others_training(run, node, reset.at, any_time_before=number == 0)
        if reset.is_shared and others:
            who = as_sentence(node_phrase(run.result, node))
            trained_by = some_of([node_phrase(run.result, other) for other in others])
            evidence = f"{who} initialised {some_of(sorted(reset.weights))} after {trained_by} had trained them."
            return Failed(f"{evidence} That erased what they had learnt.", _ONCE, reset.line, node)
    return None


def _fall(run: Probed, node: str, copy: Evidence) -> Failed | None:
    times_to_step = Counter(fall.after for fall in copy.falls)
    for fall in copy.falls:
        # One restore of an earlier checkpoint is how a script recovers.
        is_recovery = fall.is_restore and times_to_step[fall.after] == 1
        undoes_others = not run.is_synchronous and _others_training(run, node, fall.at, any_time_before=False)
        if is_recovery and not undoes_others:
            continue
        evidence = (
            f"{fall.counter} fell from {fall.before:,} to {fall.after:,}, and training went on. Learning-rate "
            "schedules and checkpoint numbers depend on it."
        )
        if fall.is_restore:
            advice = "That restore also undoes the steps between. Restore once, before training and on the chief alone."
        else:
            advice = "Leave the step counter to the optimizer, and count an epoch's steps in a variable of your own."
        return Failed(evidence, advice, fall.line, node)
    return None


def _where(reset: Reset) -> str | None:
    return reset.line.where if reset.line else None


def _others_training(run: Probed, node: str, at: float, any_time_before: bool) -> list[str]:
    """Return the other nodes that had taken more than one step just before this time, or at any time before it."""
    since = 0 if any_time_before else at - TRAINING_SECONDS
    return [
        other
        for other, log in run.profile.steps.items()
        if other != node and log.has_weights and any(since < count.at < at for count in log.counts[1:])
    ]
