"""The scores in docs/reference/profiling.md. TFRIG_TEST_RECORD names a folder for the evidence."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

from faulty_scripts import CASES, record
from rig import CPUS

pytestmark = [pytest.mark.measurement, pytest.mark.measures_load]
REPORTED = Path(__file__).parents[1] / "reported"
SILENT = REPORTED.with_name("silent")


def marked_lines(script):
    lines = enumerate(script.read_text().splitlines(), 1)
    return [f"{script.name}:{number}" for number, line in lines if "# HERE" in line]


@contextmanager
def another_process_at_work():
    code = f"import os\nos.sched_setaffinity(0, {CPUS})\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("machine", ["quiet", "loaded", "quiet-again"])
def test_nine_in_ten_faulty_scripts_get_their_finding_first_and_no_control_gets_any(rig, machine, monkeypatch):
    monkeypatch.setattr("tfrig.runs.explain.write_report", lambda *_: None)
    missed, accused = {}, {}
    with another_process_at_work() if machine == "loaded" else nullcontext():
        for case, control in ((case, control) for case in CASES.values() for control in (False, True)):
            result = (run := case.start(rig.cluster(), control)).wait()
            found = [(finding.code, finding.where) for finding in result.findings]
            if control and (found or result.status != "finished"):
                accused[case.name] = result.error or result.findings
            elif not control and found[:1] != [(case.code, case.where)]:
                missed[case.name] = found or result.error
            print(case.name, "control" * control, "got", found, flush=True)
            if kept := os.environ.get("TFRIG_TEST_RECORD"):
                Path(kept, machine).mkdir(parents=True, exist_ok=True)
                record(run.folder, Path(kept, machine, f"{case.name}{'.control' * control}.json.gz"))
    print(f"\nSCORE {machine}: {len(CASES) - len(missed)} of {len(CASES)} right; {len(accused)} false alarms")
    print(missed, accused, sep="\n")
    assert len(missed) <= len(CASES) / 10 and not accused


def test_scripts_from_public_reports_get_their_finding_and_their_exact_counts(rig):
    cases = json.loads((REPORTED / "cases.json").read_text())
    missed, accused, miscounted = [], [], []
    at_marked_line = 0
    for case in cases:
        script = REPORTED / case["script"]
        command = rig.command("run", "--json", "--timeout", 120, *case["flags"], script)
        result = json.loads(subprocess.run(command, cwd=rig.folder, capture_output=True, timeout=600).stdout)
        marked = marked_lines(script)
        first = result["findings"][0] if result["findings"] else {}
        if case["expect"] == ["error"] and case["error_has"] in (result["error"] or ""):
            at_marked_line += any(f"{where}." in result["error"] for where in marked)
        elif first.get("code") in case["expect"]:
            at_marked_line += first["where"] in marked
        elif first or (result["error"] and not case["expect"]):
            accused.append(script.name)
        elif case["expect"]:
            missed.append(script.name)
        if any(case[count] not in (None, result[count]) for count in ("steps", "examples")):
            miscounted.append(script.name)
    faulty = sum(bool(case["expect"]) for case in cases)
    print(f"\nSCORE: missed {missed} of {faulty}; {at_marked_line} at a marked line; wrong findings for {accused}")
    assert len(missed) <= 0.15 * faulty and not accused and not miscounted


def test_silently_wrong_scripts_fail_their_check_at_their_line_and_correct_ones_pass(rig):
    cases = json.loads((SILENT / "cases.json").read_text())
    missed, accused = [], []
    for case in cases:
        script = SILENT / case["script"]
        command = rig.command("check", "--json", *case["flags"], script)
        result = json.loads(subprocess.run(command, cwd=rig.folder, capture_output=True, timeout=600).stdout)
        found = [(finding["code"], finding["where"]) for finding in result["findings"]]
        print(script.name, case["expect"], found, result["error"] or "", flush=True)
        if case["expect"] and not any((case["expect"], where) in found for where in marked_lines(script)):
            missed.append(script.name)
        elif not case["expect"] and (found or result["error"]):
            accused.append(script.name)
    faulty = sum(bool(case["expect"]) for case in cases)
    print(f"\nSCORE: missed {missed} of {faulty}; false alarms for {accused}")
    assert len(missed) <= 0.1 * faulty and not accused
