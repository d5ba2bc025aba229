"""`tfrig runs`: the saved runs, newest first."""

from pathlib import Path

from tfrig.checks.outcome import count_of
from tfrig.common.errors import InputError
from tfrig.common.result import Result, format_speed
from tfrig.common.run_folder import RunFolder
from tfrig.common.text import UNKNOWN, table
from tfrig.host.console import say
from tfrig.report.summary import program_name, size_text
from tfrig.runs.folders import read_result, saved_ids


def saved_runs(runs: Path) -> list[Result]:
    """Return the results of the runs in this folder, newest first. One that cannot be read is named and left out."""
    results = []
    for run_id in reversed(saved_ids(runs)):
        try:
            results.append(read_result(RunFolder(runs / run_id)))
        except InputError as error:
            say(str(error))
    return results


def runs_table(results: list[Result]) -> str:
    rows = [
        [result.id, program_name(result), size_text(result), _speed(result), _verdict(result)] for result in results
    ]
    return table(("run", "script or model", "size", "speed", "verdict"), rows, left=5)


def _speed(result: Result) -> str:
    if result.config.get("check"):  # whose probes slow it down
        return UNKNOWN
    for rate, unit in ((result.examples_per_second, "examples"), (result.steps_per_second, "steps")):
        if rate:
            return f"{format_speed(rate)} {unit}/s"
    return UNKNOWN


def _verdict(result: Result) -> str:
    failed = {check.name for check in result.checks if check.status == "failed"}
    codes = dict.fromkeys(finding.code for finding in result.findings)
    parts = [result.status, *(f"{code} failed" if code in failed else code for code in codes)]
    if result.config.get("check") and not result.findings:
        passed = sum(check.status == "passed" for check in result.checks)
        parts.append(f"{count_of(passed, 'check')} passed" if passed else "no check run")
    if result.test_accuracy is not None:
        parts.insert(1, f"{result.test_accuracy:.2%} accuracy")
    return ", ".join(parts)
