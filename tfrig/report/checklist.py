"""A run's checks, as text for the terminal and as rows for the page."""

import textwrap
from typing import NamedTuple

from tfrig.checks import example_streams, replicas_differ
from tfrig.checks.outcome import Probed, count_of
from tfrig.common.result import Check, Result
from tfrig.report.summary import findings_text

WEIGHTS_SHOWN = 12
#: A worker's strip has a cell for each of this many first batches.
BATCHES_SHOWN = 120
_LABELS = {"passed": "passed", "failed": "FAILED", "not-checked": "not checked"}


def checklist(result: Result) -> str:
    """Return a line for each check, then the findings, and then the verdict."""
    failed = {finding.code: finding for finding in result.findings}
    lines = []
    for check in result.checks:
        start = f"{_LABELS[check.status]:12} {check.name:19} "
        finding = failed.get(check.name)
        detail = check.detail
        if finding:
            detail = f"at {finding.where}" if finding.where else "see below"
        lines.append(textwrap.fill(detail, 110, initial_indent=start, subsequent_indent=" " * len(start)))
    return "\n\n".join(filter(None, ["\n".join(lines), findings_text(result), check_verdict(result)]))


def check_verdict(result: Result) -> str:
    passed, failed, unchecked = (len(checks_with(result, status)) for status in _LABELS)
    if not passed and not failed:
        return "No check could be run."
    verdict = (
        f"{count_of(failed, 'check')} failed, {passed} passed" if failed else f"{count_of(passed, 'check')} passed"
    )
    if result.status != "finished":
        verdict = f"The run did not finish. Until then, {verdict}"
    return f"{verdict}, and {unchecked} could not be run." if unchecked else f"{verdict}."


def checks_with(result: Result, status: str) -> list[Check]:
    return [check for check in result.checks if check.status == status]


def is_correct(result: Result) -> bool:
    """Return whether the run finished, some check passed, none failed, and the script's copies did connect."""
    if any(finding.code == "not-distributed" for finding in result.findings) and result.config.get("check"):
        return False
    return result.status == "finished" and bool(checks_with(result, "passed")) and not checks_with(result, "failed")


class ExampleRow(NamedTuple):
    worker: str
    examples: int
    shared: int
    #: For each batch, the share of its examples that another worker trained on too.
    batches: list[float]


def example_rows(run: Probed) -> list[ExampleRow]:
    """Return what each worker trained on in its first pass over its data."""
    streams = example_streams.streams_by_worker(run)
    if len(streams) < 2:
        return []
    length = max(1, min(map(example_streams.first_pass_length, streams.values())))
    hashes = {
        worker: [example_streams.identities(batch) for batch in stream[:length]] for worker, stream in streams.items()
    }
    rows = []
    for worker, batches in hashes.items():
        elsewhere = {example for other in hashes if other != worker for batch in hashes[other] for example in batch}
        shared = [sum(example in elsewhere for example in batch) for batch in batches]
        shares = [count / max(1, len(batch)) for count, batch in zip(shared, batches, strict=True)]
        rows.append(ExampleRow(worker, sum(map(len, batches)), sum(shared), shares[:BATCHES_SHOWN]))
    return rows


class ReplicaRow(NamedTuple):
    weight: str
    distance: float
    distance_text: str
    when: str


def replica_rows(run: Probed) -> list[ReplicaRow]:
    """Return the weights whose copies ended furthest apart."""
    rows = []
    for one in replicas_differ.compare(run):
        distance = one.points[-1].distance
        texts = (replicas_differ.format_distance(distance), one.when()) if distance else ("equal", "")
        rows.append(ReplicaRow(one.weight.name, distance, *texts))
    return sorted(rows, key=lambda row: -row.distance)[:WEIGHTS_SHOWN]
