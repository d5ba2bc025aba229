"""Checks: whether a script trains correctly. Each is a pure function of what its probes saw in a saved run.

docs/reference/findings.md describes them, and ps/tfrig_ps/profiler/injected/probes gathers the evidence.
"""

from tfrig.checks import duplicate_data, loss_scale, replicas_differ, restore_incomplete, weights_reset
from tfrig.checks.outcome import Failed, NotChecked, Outcome, Passed, Probed
from tfrig.common.result import Check, Finding, Result
from tfrig.common.timeline import Timeline

CHECKS = {
    "duplicate-data": duplicate_data.check,
    "replicas-differ": replicas_differ.check,
    "loss-scale": loss_scale.check,
    "restore-incomplete": restore_incomplete.check,
    "weights-reset": weights_reset.check,
}
#: These need ops in the script's graphs, which `tfrig run` does not add.
ONLY_UNDER_CHECK = ("duplicate-data", "loss-scale")


def run_checks(result: Result, timeline: Timeline) -> tuple[list[Check], list[Finding]]:
    """Return each check's outcome, and a finding for each that failed. A run without probes has none."""
    run = Probed(result, timeline)
    if not run.copies and not run.is_check:
        return [], []
    checks = []
    findings = []
    for code in CHECKS:
        match _outcome(code, run):
            case Passed(detail):
                checks.append(Check(name=code, status="passed", detail=detail))
            case NotChecked(reason):
                checks.append(Check(name=code, status="not-checked", detail=reason))
            case Failed(evidence, advice, line, node):
                checks.append(Check(name=code, status="failed", detail=evidence))
                where = line.where if line else None
                findings.append(Finding(code=code, node=node, evidence=evidence, advice=advice, where=where))
    return checks, findings


def _outcome(code: str, run: Probed) -> Outcome:
    if code in ONLY_UNDER_CHECK and not run.is_check:
        return NotChecked("Only `tfrig check` runs this check.")
    if errors := [error.name for copy in run.copies.values() for error in copy.errors]:
        return NotChecked(f"tfrig's instrumentation failed with {errors[0]}. logs/debug.log has its traceback.")
    if not run.trainers and code != "restore-incomplete":
        return NotChecked("No training step was seen.")
    outcome = CHECKS[code](run)
    if isinstance(outcome, Passed) and run.trains_on_chief_alone:
        return NotChecked("Every step ran on the chief, so nothing is distributed.")
    return outcome
