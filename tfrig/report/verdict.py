"""The sentences that follow a run's headline: where a step's time went, and what was found or examined."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from tfrig.common.text import format_seconds, listed
from tfrig.findings.coverage import coverage
from tfrig.findings.step_time import mean_shares, shares_by_worker, step_seconds
from tfrig.findings.view import View
from tfrig.report.summary import findings_text

#: The fields of `Shares`, as a reader sees them.
PART_NAMES = ("input", "compute", "communication", "Python", "waiting", "unexplained")


def verdict(run: View) -> str:
    """Return the lines that follow the summary: where a step's time went, and the findings or what was examined."""
    lines = [step_time_text(run), findings_text(run.result)]
    if not run.result.findings and not run.result.error:  # an error is printed next, and this would seem to deny it
        lines += coverage_lines(run)
    return "".join(f"{line}\n" for line in lines if line)


def step_time_text(run: View) -> str:
    """Return a sentence on where a step's time went, as a mean over the workers, or "" if that is not known."""
    by_worker = shares_by_worker(run)
    if not by_worker or run.why_untimed:
        return ""
    percents = whole_percents(mean_shares(by_worker))
    parts = sorted(zip(percents, PART_NAMES, strict=True), key=lambda part: (part[1] == "unexplained", -part[0]))
    seconds = step_seconds(run)
    subject = f"A worker takes a step every {format_seconds(seconds)}" if seconds else "The time went to"
    return f"{subject}: {', '.join(f'{percent}% {name}' for percent, name in parts if percent)}."


def whole_percents(shares: Sequence[float]) -> list[int]:
    """Round shares to percents that add up to 100."""
    running_totals = [round(100 * total) for total in accumulate(shares, initial=0.0)]
    return [after - before for before, after in pairwise(running_totals)]


def coverage_lines(run: View) -> list[str]:
    """Return what was examined and what was not, for a run with no findings."""
    examined, unexamined = coverage(run)
    lines = (
        ["No problems found.", f"Checked for {_enumerated(examined)}."] if examined else ["Nothing could be checked."]
    )
    for reason, subjects in unexamined.items():
        lines.append(f"Not checked for {_enumerated(subjects)} ({reason}).")
    return lines


def _enumerated(words: Sequence[str]) -> str:
    return listed(words, most=len(words))
