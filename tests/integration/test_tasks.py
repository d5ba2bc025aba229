"""Tasks as TFJob has them, and the edit-and-run loop: placeholders, an evaluator, pdb, and whose lines are shown."""

import os
import pty
import select
import subprocess
import sys
import time

import pytest

from tfrig import TfrigError

FLAGS = """
import sys
import tensorflow.compat.v1 as tf
if len(sys.argv) > 1:
    job, index, workers = sys.argv[1:]
    server = tf.train.Server({"worker": workers.split(",")}, job, int(index))
    print("serving as", server.server_def.task_index, "of", len(server.server_def.cluster.job[0].tasks))
"""
EVALUATED = """
import json, os, time
import tensorflow as tf
config = json.loads(os.environ["TF_CONFIG"])
folder = os.environ["TFRIG_RUN_DIR"] + "/checkpoints"
if config["task"] == {"type": "evaluator", "index": 0}:
    assert "evaluator" not in config["cluster"]
    while not os.path.exists(folder + "/done"):
        time.sleep(0.1)
    time.sleep(7)  # longer than an idle task is otherwise waited for
    for path in tf.train.checkpoints_iterator(folder):
        print("evaluated", os.path.basename(path))
else:
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(weight=tf.Variable(1.0)), folder, 2)
    manager.save(), manager.save()
    open(folder + "/done", "w").close()
"""
PRINTS = """
import json, os
print("the same")
print("task", json.loads(os.environ["TF_CONFIG"])["task"]["index"])
print("the same")
"""
STOPS = """
import json, os
index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
breakpoint()
print("went on with", index)
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text(text)
        return tmp_path / "script.py"

    return write


def test_placeholders_give_each_task_its_own_arguments_and_variables_and_other_braces_stay(quick_rig, script):
    path = script("import os, sys; print(*sys.argv[1:], os.environ['PEERS'].count(':'))")
    arguments = "{task.job}/{task.index}", '{"a": {task.size}}', "{cluster.workers}"
    result = quick_rig.cluster().run(path, *arguments, on="all", env={"PEERS": "{cluster.ps},{cluster.worker}"}).wait()
    assert result.output("worker-2") == 'worker/1 {"a": {task.size}} 2 3\n'
    assert [line.split()[0] for line in result.output().splitlines()] == ["ps/0", "worker/0", "worker/1", "chief/0"]


def test_copies_that_never_connect_are_told_of_the_placeholders_and_then_do(quick_rig, script):
    (finding,) = quick_rig.cluster().run(script(FLAGS), on="workers").wait().findings
    assert finding.code == "not-distributed" and "{task.index}" in finding.advice
    result = (
        quick_rig.cluster().run(script(FLAGS), "{task.job}", "{task.index}", "{cluster.worker}", on="workers").wait()
    )
    assert result.findings == [] and "serving as 1 of 2" in result.output("worker-2")


def test_the_run_waits_for_an_endless_evaluator_until_it_has_seen_the_last_checkpoint(quick_rig, script):
    result = quick_rig.cluster().run(script(EVALUATED), evaluator=True).wait(120)
    assert result.status == "finished", result.error
    assert result.output("evaluator").splitlines()[-1] == "evaluated ckpt-2"


def test_an_evaluator_that_fails_fails_the_run_and_one_that_ends_leaves_the_chief_alone(quick_rig, script):
    text = (
        "import os, sys, time\nif 'evaluator' in os.environ['TF_CONFIG']: sys.exit({})\ntime.sleep(2); print('whole')"
    )
    assert "evaluator" in quick_rig.cluster().run(script(text.format(3)), evaluator=True).wait().error
    assert quick_rig.cluster().run(script(text.format(0)), evaluator=True).wait().output() == "whole\n"


def test_show_picks_one_node_and_the_logs_keep_every_line(quick_rig, script, capsys):
    result = quick_rig.cluster().run(script(PRINTS), on="workers", show="worker-2").wait()
    assert [line.partition(" | ")[2] for line in capsys.readouterr().out.splitlines()] == [
        "the same",
        "task 1",
        "the same",
    ]
    assert result.output("worker-1") == "the same\ntask 0\nthe same\n"
    assert "has no node 'ps-1'" in quick_rig.cluster().run(script(PRINTS), on="workers", show="ps-1").wait().error
    with pytest.raises(TfrigError, match="has no node 'worker-7'"):
        result.output("worker-7")


def test_a_breakpoint_on_each_worker_gives_a_prompt_in_the_terminal(rig, script):
    terminal, theirs = pty.openpty()
    command = rig.command("run", "--on", "workers", "--workers", 2, script(STOPS))
    seen = ""

    def read_until(text, count):
        nonlocal seen
        deadline = time.monotonic() + 180
        while seen.count(text) < count:
            assert time.monotonic() < deadline, seen
            if select.select([terminal], [], [], 1)[0]:
                seen += os.read(terminal, 1 << 16).decode()

    with subprocess.Popen(command, cwd=rig.folder, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            for number, line in enumerate(["index += 70", "c", "index += 70", "c"], 1):
                read_until("(Pdb) ", number)
                os.write(terminal, f"{line}\n".encode())
            read_until("report.html", 1)
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(terminal)
            os.close(theirs)
    assert "went on with 70" in seen and "went on with 71" in seen and "paused at a breakpoint" in seen


def test_a_breakpoint_without_a_terminal_says_so(quick_rig, script):
    assert "no terminal" in quick_rig.cluster().run(script(STOPS)).wait(120).error


SHARING = """
def names(cluster):
    return {node.name for node in cluster.status().nodes if node.role == "worker"}

def test_first_leaves_a_run_and_a_third_worker(tfrig_session_cluster):
    global left, project
    tfrig_session_cluster.up(workers=3)
    project = tfrig_session_cluster.name
    left = tfrig_session_cluster.run("script.py", "wait")

def test_second_finds_the_nodes_and_leaves_a_fault(tfrig_session_cluster):
    assert left.wait(0).status == "interrupted" and tfrig_session_cluster.runs() == []
    assert tfrig_session_cluster.name == project and names(tfrig_session_cluster)
    assert tfrig_session_cluster.run("script.py", on="workers").wait().output() == "ran\\nran\\n"
    tfrig_session_cluster.fault("pause", "worker-1")

def test_third_finds_no_fault(tfrig_session_cluster):
    assert tfrig_session_cluster.run("script.py", on="workers").wait().output() == "ran\\nran\\n"
"""


@pytest.mark.long
def test_the_session_cluster_keeps_its_nodes_and_nothing_else(needs_docker, script, tmp_path):
    script("import sys, time; print('ran'); time.sleep(600 * len(sys.argv[1:]))")
    (tmp_path / "test_sharing.py").write_text(SHARING)
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "3 passed" in done.stdout, done.stdout
