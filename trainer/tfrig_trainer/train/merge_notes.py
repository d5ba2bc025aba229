"""Saying what the merge rule changes, at the start and whenever that becomes something else."""

from dataclasses import replace

from tfrig_trainer.record.recorder import Recorder
from tfrig_trainer.train.merge import FALLING_PART, MIN_LOCAL_STEPS, MergeRule

NOTES_KEPT = 20
_PACED = "Schedules and moving statistics count all workers' steps, which under --merge average they do not."


def note_merge(rule: MergeRule, workers: int, recorder: Recorder) -> None:
    notes = recorder.result.config.setdefault("merge_changes", [])
    if not (rule.is_paced and workers) or (workers == 1 and not notes):
        return
    if (text := describe_changes(rule, workers)) not in notes[-1:]:
        recorder.say(text if notes else f"{text} {_PACED}")
        notes[:] = [*notes, text][-NOTES_KEPT:]
        if warning := warn_of_few_steps(rule, workers):
            recorder.say(warning)


def describe_changes(rule: MergeRule, workers: int) -> str:
    if workers == 1:
        return "For 1 worker, --merge auto changes nothing."
    if not rule.has_gain(workers):
        why = rule.why_no_gain or "there are too few rounds"
        return f"For {workers} workers, --merge auto adds no gain, since {why}. The run may need more epochs than fit."
    rate_factor, momentum_gain = rule.peak_gains(workers)
    changes = []
    if rate_factor > 1:
        changes.append(f"the learning rate {rate_factor:.2g} times as high")
    if momentum_gain > 1:
        changes.append(f"the merged change {momentum_gain:.2g} times as large, through momentum")
    text = f"For {workers} workers, --merge auto makes {' and '.join(changes)}."
    if rule.has_half_gain(workers):
        text += " This is half the usual, since in async more would overshoot at this model's learning rate."
    text += f" That fades in the last {FALLING_PART:.0%} of the run."
    if before := rule.sgd_momentum:
        after = before**workers
        text += (
            f" SGD's momentum goes from {before:g} to {after:.2g}, and to keep its steps as long, each gradient "
            f"counts {(1 - after) / (1 - before):.2g} times."
        )
    return text


def warn_of_few_steps(rule: MergeRule, workers: int) -> str | None:
    steps, needed = rule.worker_steps(workers), rule.steps_needed(workers)
    if steps >= needed:
        return None
    fewer = " or --local-steps" if (rule.given_local_steps or 0) > MIN_LOCAL_STEPS else ""
    return (
        f"Each of {workers} workers gets only {steps:.0f} steps, and with fewer than {needed} the model may end worse "
        f"than in one process. Raise --epochs, or lower --workers{fewer}."
    )


def warn_of_new_length(rule: MergeRule, workers: int, old_epochs: float, examples_done: int) -> str | None:
    """For a resumed run whose first part would have been merged otherwise, had it been planned for these epochs."""
    old, last = replace(rule, epochs=old_epochs), examples_done - 1
    if not (workers and examples_done and (old.has_gain(workers) or rule.has_gain(workers))):
        return None
    if (old.scaling(last, workers), old.local_steps(workers)) == (
        rule.scaling(last, workers),
        rule.local_steps(workers),
    ):
        return None
    return (
        f"--merge auto fits its gain to the run's length, which goes from --epochs {old_epochs} to {rule.epochs}. "
        f"The weights will differ from those of one run with --epochs {rule.epochs}."
    )
