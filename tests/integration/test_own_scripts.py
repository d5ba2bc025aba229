"""Users' own scripts and tests."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from rig import CPUS, REPOSITORY, SCRIPTS

EXAMPLES = REPOSITORY / "examples"
SURROUNDINGS = """
import json, os, pathlib, sys, time
import sibling
index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
seen = [sibling.WORD, os.environ["SECRET"], open("notes.txt").read(), *(open(path).read() for path in sys.argv[2:])]
pathlib.Path(os.environ["TFRIG_RUN_DIR"], f"{index}.json").write_text(json.dumps([sys.argv[1], *seen]))
print("[bold]hello from", index)
while index == 0 or not os.path.exists(os.environ["TFRIG_RUN_DIR"] + "/0.json"):
    time.sleep(0.1)
sys.exit(3)
"""


def test_a_parameter_server_script_saves_from_two_ps_what_another_process_restores(quick_rig):
    import tensorflow as tf

    done = quick_rig.tfrig("run", "--json", "--workers", 2, "--ps", 2, EXAMPLES / "parameter_server.py", "--", 3)
    result = json.loads(done.stdout)
    assert re.search(r"chief \| y = 3.00 x \+ 2.00", done.stderr)
    assert (result["script_exit_code"], result["test_accuracy"]) == (0, None)
    assert {finding["code"] for finding in result["findings"]} <= ({"shared-cores"} if len(CPUS) == 1 else set())
    saved = tf.train.load_checkpoint(str(quick_rig.runs / "latest" / "line"))
    assert saved.get_tensor("intercept/.ATTRIBUTES/VARIABLE_VALUE") == pytest.approx(2, abs=0.01)
    assert saved.get_tensor("slopes/.ATTRIBUTES/VARIABLE_VALUE")[0] == pytest.approx(3, abs=0.01)
    assert not any(path.is_symlink() for path in (quick_rig.runs / "latest").rglob("*"))


def fit(rig, on, keras):
    return rig.cluster(ps=2).run(EXAMPLES / "keras_fit.py", on=on, keras=keras, timeout_seconds=200).wait()


def test_fit_under_parameter_servers_is_explained_with_keras_3(quick_rig):
    error = fit(quick_rig, "chief", keras=3).error
    assert "under ParameterServerStrategy" in error and "--keras 2" in error


@pytest.mark.long
def test_fit_on_workers_without_tfrig_keras_fails_and_is_explained(quick_rig, tmp_path):
    script = tmp_path / "unpatched.py"
    script.write_text((EXAMPLES / "keras_fit.py").read_text().replace("tfrig_keras.enable_multi_worker()", ""))
    result = quick_rig.cluster(ps=2).run(script, on="workers", timeout_seconds=200).wait()
    assert "tfrig_keras.enable_multi_worker()" in result.error


@pytest.mark.parametrize(
    ("on", "keras"),
    [("workers", 2), *(pytest.param(*case, marks=pytest.mark.long) for case in [("chief", 2), ("workers", 3)])],
)
def test_fit_under_a_strategy_works(quick_rig, on, keras):
    result = fit(quick_rig, on, keras)
    assert result.status == "finished"
    losses = re.findall(r"final loss (\S+)", result.output())
    assert len(losses) == (2 if on == "workers" else 1) and max(map(float, losses)) < 0.01


@pytest.mark.long
def test_a_script_can_start_its_own_servers(rig):
    output = rig.tfrig("run", "--on", "all", "--workers", 2, "--ps", 1, SCRIPTS / "own_servers.py").stdout
    assert re.findall(r"ran on /job:(\w+)/replica:0/task:(\d)", output) == [
        ("ps", "0"),
        ("worker", "0"),
        ("worker", "1"),
    ]


def test_a_session_program_that_knows_no_chief_runs_until_its_first_worker_ends(quick_rig, capsys):
    result = quick_rig.cluster().run(SCRIPTS / "no_chief.py", on="all", timeout_seconds=180).wait()
    assert (result.status, result.script_exit_code) == ("finished", 0), result.error
    printed = capsys.readouterr()
    assert [event.kind for event in result.events] == ["no-chief"] and "| step 2" in printed.out
    assert "the idle tasks are stopped" in printed.err


def test_every_node_has_the_scripts_surroundings_and_the_first_failure_stops_the_rest(rig, tmp_path):
    code, shared = tmp_path / "my $code", tmp_path / "shared.txt"
    code.mkdir(mode=0o700)
    for name, text in (("my.py", SURROUNDINGS), ("sibling.py", "WORD = 'sibling'"), ("notes.txt", "notes")):
        (code / name).write_text(text)
    shared.write_text("shared")
    target = "/shared.txt" if rig.docker else shared
    flags = ["--on", "workers", "--workers", 2, "-e", "SECRET=a b=$c", "-v", f"{shared}:{target}:ro"]
    done = rig.tfrig("run", *flags, code / "my.py", "--", "--flag; ls", target, status=1)

    folder = rig.runs / "latest"
    result = json.loads((folder / "result.json").read_text())
    workers = [node["name"] for node in result["nodes"] if node["role"] == "worker"]
    assert (result["status"], result["script_exit_code"]) == ("failed", 3) and workers[1] in result["error"]
    for index in range(2):
        assert json.loads((folder / f"{index}.json").read_text()) == [
            "--flag; ls",
            "sibling",
            "a b=$c",
            "notes",
            "shared",
        ]
    assert f"{workers[1]} | [bold]hello from 1" in done.stdout
    assert "a b=$c" not in (folder / "result.json").read_text() + (folder / "report.html").read_text()


@pytest.mark.long
def test_a_single_process_has_every_cpu_and_a_failed_download_is_explained(rig, tmp_path):
    script = tmp_path / "my.py"
    lines = ["import os, urllib.request", "print(sorted(os.sched_getaffinity(0)), 'TF_CONFIG' in os.environ)"]
    script.write_text("\n".join([*lines, "urllib.request.urlopen('http://data.invalid/mnist')"]))
    done = rig.tfrig("run", "--on", "single", "--workers", 2, script, status=1)
    assert f"| {CPUS} False" in done.stdout and "no outside network" in done.stderr
    script.write_text("import time; time.sleep(600)")
    assert "--timeout" in rig.tfrig("run", "--on", "single", "--timeout", 1, script, status=1).stderr


@pytest.mark.long
def test_requirements_are_installed_once_and_a_conflict_is_refused(rig, tmp_path):
    with zipfile.ZipFile(tmp_path / "greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", f"WORD = {tmp_path.parent.name!r}")
        wheel.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greeting-1.0.dist-info/RECORD", "")
    (tmp_path / "my.py").write_text("import greeting; print(greeting.WORD)")
    requirements = tmp_path / "requirements.txt"
    flags = ["run", "--on", "workers", "--workers", 2, "--requirements", requirements, tmp_path / "my.py"]
    requirements.write_text("tensorflow>=2.16\n./greeting-1.0-py3-none-any.whl\n")
    first, second = rig.tfrig(*flags), rig.tfrig(*flags)
    assert [run.output().count(tmp_path.parent.name) for run in rig.cluster().runs()[:2]] == [2, 2]
    assert "Downloading" in first.stderr and not re.search("Downloading|Recreated", second.stderr)
    requirements.write_text("--no-index\n./greeting-1.0-py3-none-any.whl\ngreeting==2\n")
    assert "greeting==2" in rig.tfrig(*flags, status=2).stderr


@pytest.mark.measures_load  # its test asserts that the workers were busy
def test_another_repository_tests_its_script_with_the_fixture_and_only_the_wheel(needs_docker, install, tmp_path):
    shutil.copytree(EXAMPLES / "own_tests", tmp_path / "tests")
    shutil.copy(EXAMPLES / "parameter_server.py", tmp_path)
    command = [sys.executable, "-m", "pytest", "tests"]
    done = subprocess.run(command, cwd=tmp_path, env=install("wheel"), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout
