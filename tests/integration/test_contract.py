"""What every runtime with lasting nodes does alike. The evidence is Docker's or Kubernetes's own."""

import os
import subprocess
import sys

import pytest

from counting import COUNTING, assert_exact, finish
from kube import KubeRig
from rig import ENDLESS, REPOSITORY, await_event, await_work, events, eventually

# test_faults.py and test_inside.py show the same of Docker in `make test`.
DOCKER, KUBERNETES = pytest.param("own_rig", marks=pytest.mark.long), pytest.param("kube", marks=pytest.mark.kubernetes)
pytestmark = pytest.mark.parametrize("anywhere", [DOCKER, KUBERNETES], indirect=True)

PROJECT = """import json, os, sys, time
import tensorflow as tf
from helper import WORD
strategy = tf.distribute.MultiWorkerMirroredStrategy()
index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
total = strategy.reduce("sum", strategy.run(lambda: tf.constant(float(open(sys.argv[1]).read()))), axis=None)
open(f"sum-{index}.txt", "w").write(f"{WORD} {total:.0f}")
open(f"{os.environ['TFRIG_RUN_DIR']}/note-{index}", "w").close()
while not os.path.exists("/tmp/go-on"):
    time.sleep(0.1)
print("done")
"""


@pytest.fixture
def anywhere(request):
    return request.getfixturevalue(request.param)


def test_training_outlives_a_killed_worker_with_exact_counts(anywhere, numbered):
    cluster = anywhere.cluster()
    with cluster.train(model=COUNTING, data=numbered, epochs=ENDLESS) as run:
        survivor, victim = run.wait_until_busy()
        cluster.fault("kill", victim)
        await_event(run, "worker-lost", victim)
        await_work(run, survivor)
        cluster.fault("clear", victim)
        await_event(run, "worker-joined", victim)
        await_work(run, victim)
        assert "worker" in anywhere.tfrig("top").stdout
    result = run.wait()
    assert result.status == "interrupted" and events(result)[0] == ("fault-kill", victim)
    assert assert_exact(run.folder).header.examples == result.examples == sum(n.examples or 0 for n in result.nodes)
    assert {"report.html", "timeline.json", "trace.json", "logs"} <= {path.name for path in run.folder.iterdir()}
    assert anywhere.json("status")["run"] is None
    if isinstance(anywhere, KubeRig):
        eventually(lambda: not anywhere.node_names("trainer"), "the trainer's pod to be gone")


def test_a_script_gets_its_files_can_be_looked_into_and_leaves_its_own(anywhere, capsys):
    (project := anywhere.folder / "project").mkdir()
    (project / "my.py").write_text(PROJECT)
    (project / "helper.py").write_text("WORD = 'sum'")
    (data := anywhere.folder / "data").mkdir()
    (data / "number").write_text("21")
    options = {"on": "workers", "workdir": project, "volumes": [f"{data}:/data:ro"], "env": {"SAID": "a '$(b)'"}}
    cluster = anywhere.cluster(ps=0)
    with cluster.run(project / "my.py", "/data/number", **options) as run:
        eventually(lambda: " were in Python at my.py:10" in cluster.stacks().describe(), "both copies to wait")
        for node in ("worker-1", "worker-2"):
            shell = anywhere.command("shell", node, "--", "sh", "-c", 'echo "$SAID $PWD"; touch /tmp/go-on; exit 3')
            done = subprocess.run(shell, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
            assert (done.returncode, done.stdout) == (3, f"a '$(b)' {project}\n"), done.stderr
        result = run.wait()
    assert (result.status, result.script_exit_code) == ("finished", 0), result.error
    assert [(project / f"sum-{index}.txt").read_text() for index in (0, 1)] == ["sum 42"] * 2
    assert sorted(path.name for path in run.folder.glob("no*")) == ["note-0", "note-1"]
    kept = {
        path.relative_to(run.folder / "script-files") for path in run.folder.glob("script-files/**/*") if path.is_file()
    }
    assert set(map(str, kept)) == {f"{name}/tmp/go-on" for name in anywhere.node_names("worker")}
    assert "| done" in capsys.readouterr().out
    assert all("done" in (run.folder / "logs" / f"{name}.log").read_text() for name in anywhere.node_names("worker"))


@pytest.mark.long
def test_training_outlives_a_resize_and_a_killed_ps_and_is_resumed_after_a_killed_trainer(anywhere, numbered):
    cluster = anywhere.cluster(workers=1, ps=2)
    with cluster.train(model=COUNTING, data=numbered, mode="sync", epochs=ENDLESS) as run:
        (first,) = run.wait_until_busy()
        anywhere.tfrig("up", "--workers", 2)
        await_work(run, second := anywhere.node_names("worker")[1])
        assert "A run is in progress" in anywhere.tfrig("up", "--ps", 1, status=2).stderr
        cluster.up(workers=1)
        await_event(run, "worker-lost", second)
        cluster.fault("kill", ps := anywhere.node_names("ps")[0])
        await_event(run, "ps-recovered", ps)
        await_work(run, first)
        saved = max((run.folder / "checkpoints").glob("*.npz"))
        eventually(lambda: max((run.folder / "checkpoints").glob("*.npz")) > saved, "a checkpoint after the recovery")
        cluster.fault("kill", "trainer")
        result = run.wait()
    assert result.status == "failed" and "was killed" in result.error
    assert_exact(run.folder)
    finish(anywhere, run.folder, workers=2, ps=2)


@pytest.mark.long
def test_up_follows_the_file_and_the_flags_and_down_leaves_nothing(anywhere):
    anywhere.edit(workers=1, ps=2)
    anywhere.tfrig("up")
    nodes = anywhere.json("status")["nodes"]
    assert [(n["role"], n["health"]) for n in nodes] == [("ps", "healthy"), ("ps", "healthy"), ("worker", "healthy")]
    assert [node["name"] for node in nodes] == anywhere.node_names("ps") + anywhere.node_names("worker")
    assert anywhere.tfrig("logs").stdout.count("is ready") == 3
    for flags, scale, expected in ((["--workers", 2], 1, 2), ([], 1, 2), ([], 2, 2), ([], 1, 1)):
        anywhere.edit(workers=scale, ps=2)
        anywhere.tfrig("up", *flags)
        eventually(lambda n=expected: len(anywhere.node_names("worker")) == n, f"{expected} workers")
    assert "has no node 'worker-9'" in anywhere.tfrig("fault", "kill", "worker-9", status=2).stderr
    assert "is removed" in anywhere.tfrig("down").stdout
    eventually(lambda: anywhere.leftovers() == [], "everything to be gone")
    assert "down already" in anywhere.tfrig("down").stdout and anywhere.json("status")["nodes"] == []


@pytest.mark.long
@pytest.mark.parametrize("end", ["down", "kill the command"])
def test_a_run_that_is_cut_off_saves_and_leaves_no_trainer_going(anywhere, numbered, end):
    command = anywhere.spawn("train", "--model", COUNTING, "--data", numbered, "--epochs", ENDLESS)
    anywhere.tfrig("down") if end == "down" else command.kill()
    command.communicate(timeout=120)
    folder = (anywhere.runs / "latest").resolve()
    eventually(lambda: (folder / "result.json").exists() and not (folder / ".work").exists(), "the run to be saved")
    assert_exact(folder)
    finish(anywhere, folder)


@pytest.mark.long
@pytest.mark.measures_load  # the killed worker must be back in time to do its share of 25 s
def test_the_pytest_fixture_runs_a_users_test(anywhere):
    test = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, REPOSITORY / "examples" / "own_tests"]
    done = subprocess.run([*test, "-p", "no:cacheprovider"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout
    eventually(lambda: anywhere.leftovers() == [], "everything to be gone")
