"""`tfrig check` names each fault at its line, and passes the same program without it, in real TensorFlow."""

import json
import subprocess
import sys

import pytest

from rig import REPOSITORY, SCRIPTS
from tfrig import assert_correct
from tfrig.checks import CHECKS, run_checks
from tfrig.common.evidence import parse_evidence
from tfrig.common.result import NodeResult, Result
from tfrig.common.timeline import Timeline

RUNNER = SCRIPTS / "fork_programs.py"
LINES = (SCRIPTS / "checked" / "programs.py").read_text().splitlines()


def judge(run):
    """Return the checks and the findings of one of the runner's runs."""
    nodes = [NodeResult(name=f"worker-{number}", role="worker") for number in (1, 2)]
    result = Result(id="", runtime="", config={"check": True, "on": run["on"], "workers": 2}, nodes=nodes)
    timeline = Timeline()
    for field, copies in (("evidence", run["copies"]), ("reference", run["reference"])):
        setattr(timeline.profile, field, {n: parse_evidence(c.get("evidence", "").encode()) for n, c in copies.items()})
    return run_checks(result, timeline)


def mistakes(runs):
    assert runs
    wrong = {}
    for run in runs:
        checks, findings = judge(run)
        crashes = [copy["first_error"] for copy in run["copies"].values() if "first_error" in copy]
        found = [(finding.code, finding.where) for finding in findings]
        if run["bug"]:
            marked = next(n for n, line in enumerate(LINES, 1) if n > run["line"] and "# HERE" in line)
            is_right = found == [(run["check"], f"programs.py:{marked}")]
        else:
            is_right = not found and (run["check"], "passed") in [(check.name, check.status) for check in checks]
        if crashes or not is_right:
            own = [check for check in checks if check.name == run["check"]]
            wrong[run["name"], run["bug"]] = crashes or findings or own
    return wrong


@pytest.mark.parametrize("check", CHECKS)
def test_each_fault_is_named_at_its_line_and_each_correct_program_passes(check, tmp_path):
    subprocess.run(
        [sys.executable, RUNNER, tmp_path / "runs.json", check], capture_output=True, timeout=900, check=True
    )
    assert mistakes(json.loads((tmp_path / "runs.json").read_text())) == {}


@pytest.mark.long
@pytest.mark.parametrize("release", ["2.15", "2.17"])
def test_so_it_is_on_an_older_tensorflow(rig, tmp_path, release):
    (requirements := tmp_path / "requirements.txt").write_text(f"tensorflow=={release}.*")
    run = rig.cluster().run(RUNNER, "runs.json", on="single", profile=False, requirements=requirements)
    assert run.wait().status == "finished"
    assert mistakes(json.loads((run.folder / "cwd" / "runs.json").read_text())) == {}


def test_the_command_prints_a_checklist_names_the_line_and_fails_and_the_report_agrees(rig):
    script = REPOSITORY / "examples" / "mean_loss.py"
    line = next(number for number, text in enumerate(script.read_text().splitlines(), 1) if "reduce_mean" in text)
    printed = rig.tfrig("check", "--on", "workers", "--workers", 2, script, status=1).stdout
    assert f"FAILED       loss-scale          at mean_loss.py:{line}\n" in printed
    assert "1 check failed, 3 passed, and 1 could not be run." in printed

    saved = Result.model_validate(rig.json("report"))
    assert (saved.status, saved.steps, saved.examples) == ("finished", 64, 4096)  # without the run on one worker
    with pytest.raises(AssertionError, match="2 times as large"):
        assert_correct(saved)
    page = (rig.runs / "latest" / "report.html").read_text()
    assert "Which worker saw which examples" in page and page.count(">equal<") == 2


def test_a_script_that_takes_no_step_passes_nothing(quick_rig, tmp_path):
    (script := tmp_path / "idle.py").write_text("print('no training here')")
    result = quick_rig.cluster().check(script, on="workers").wait()
    assert (result.status, {check.status for check in result.checks}) == ("finished", {"not-checked"})
    with pytest.raises(AssertionError, match="No check could be run"):
        assert_correct(result)


def test_a_plain_run_hears_of_replicas_that_differ_and_is_told_what_needs_a_check(quick_rig):
    script = REPOSITORY / "examples" / "labs" / "correctness" / "train.py"
    result = quick_rig.cluster().run(script, "chief-only", "no-shard", on="workers").wait()
    assert result.findings[0].code == "replicas-differ" and "assign" in result.findings[0].advice
    assert {check.name for check in result.checks if "tfrig check" in check.detail} == {"duplicate-data", "loss-scale"}
