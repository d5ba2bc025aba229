"""What the rules could examine in a run and what they could not, so that no finding is not taken for a clean bill."""

from typing import NamedTuple

from tfrig.findings import thresholds
from tfrig.findings.memory_rules import may_be_a_filling_cache
from tfrig.findings.view import View

#: The subjects of the checks that every run makes.
_CHECKED = {
    "replicas-differ": "diverging replicas",
    "restore-incomplete": "incomplete restores",
    "weights-reset": "reset weights",
}


class Coverage(NamedTuple):
    examined: list[str]
    #: The subjects that were not, by the reason.
    unexamined: dict[str, list[str]]


def coverage(run: View) -> Coverage:
    obstacles = _script_obstacles(run) if run.launch_mode else _training_obstacles(run)
    unexamined: dict[str, list[str]] = {}
    for subject, reason in obstacles.items():
        if reason:
            unexamined.setdefault(reason, []).append(subject)
    return Coverage([subject for subject, reason in obstacles.items() if not reason], unexamined)


def _training_obstacles(run: View) -> dict[str, str | None]:
    """Return each subject with the reason why it could not be examined, or with None."""
    too_short = _too_short(run.work.seconds)
    no_counters = None if run.workers else "plain TensorFlow servers report no load"
    baseline = run.timeline.baseline
    can_compare = baseline is not None and baseline.examples >= thresholds.MIN_TEST_EXAMPLES
    return {
        "failure to learn": None if can_compare else "there was no test score to compare with a baseline",
        "slow input": too_short,
        "slow communication": too_short,
        "uneven load": no_counters or too_short,
        "memory growth": no_counters or too_short,
    }


def _script_obstacles(run: View) -> dict[str, str | None]:
    profile = run.timeline.profile
    if run.result.config.get("profile") is False:
        no_steps: str | None = "--no-profile was given"
    elif not run.training.seconds and not profile.steps:
        no_steps = "no training step was seen"
    else:
        no_steps = _too_short(run.training.seconds)
    no_stacks = None if run.profile.scripts else "the script's stacks could not be read"
    is_traced = any(run.profile.traces(name, run.training) for name in run.compute_nodes)
    no_traces = None if is_traced else "no op of a worker was traced while it trained"
    no_counters = no_steps if run.profile.covers_work else _too_short(run.work.seconds)

    obstacles = {
        "hangs": None,
        "a diverging loss": None if profile.has_printed_loss else "no loss was found in the script's output",
        "slow input": no_steps or no_traces,
        "slow Python": no_steps or no_stacks,
        "retracing": no_steps,
    }
    if run.launch_mode != "single":
        obstacles["slow communication"] = no_steps or no_traces
        obstacles["uneven load"] = no_counters
    obstacles["memory growth"] = no_counters or _too_short(
        run.work.seconds, thresholds.WARM_UP_SECONDS + thresholds.MIN_SECONDS
    )
    if may_be_a_filling_cache(run):
        obstacles["memory growth"] = "it grew throughout, as a cache() does until its first epoch ends"
    if run.why_untimed:
        untimed = ("hangs", "a diverging loss")
        obstacles |= {subject: run.why_untimed for subject in obstacles if subject not in untimed}
    obstacles |= {_CHECKED[check.name]: None for check in run.result.checks if check.status == "passed"}
    if run.launch_mode != "single":
        obstacles |= dict.fromkeys(("duplicate data", "a wrongly scaled loss"), "use `tfrig check`")
    return obstacles


def _too_short(seconds: float, needed: float = thresholds.MIN_SECONDS) -> str | None:
    return f"training took less than {needed:.0f} s" if seconds < needed else None
