"""Seeing inside real scripts. test_score.py runs all the faulty ones."""

import json
import subprocess

import pytest

from rig import SCRIPTS, await_event, eventually
from tfrig.common.timeline import Timeline

TWO_PLACES = """import json, os, time
def wait():
    print("waiting")
    time.sleep(600)
if json.loads(os.environ["TF_CONFIG"])["task"]["type"] == "worker":
    wait()
time.sleep(600)
"""
SLOW_STREAM = """import keras, tensorflow as tf
def build_dataset(path, split):
    decode = lambda n: (tf.reduce_mean(tf.random.normal([100_000, 2]), 0), n % 2)
    return tf.data.Dataset.range(4000).map(decode) if split == "train" else None
def build_model():
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
"""
MANY_VARIABLES = """import time, tensorflow as tf
few = [tf.Variable(0) for _ in range(110)]
for _ in range(300):
    few[0].assign_add(1)
time.sleep(1)
with tf.Graph().as_default():
    many = [tf.Variable(0) for _ in range(120)]
assert few[0].numpy() == 300
"""


HEALTHY = """import os, pickle, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
os.kill(os.getpid(), signal.SIGUSR1)
time.sleep(0.3)
assert signal.sigwait({signal.SIGUSR1}) == signal.SIGUSR1
assert all(pickle.loads(pickle.dumps(function)) is function for function in (os.putenv, os.unsetenv))

import tensorflow as tf
from tensorflow.python.profiler.internal._pywrap_traceme import traceme_enabled
deadline = time.monotonic() + 60
while not traceme_enabled():
    assert time.monotonic() < deadline, "tfrig took no trace"
    tf.ones([100, 100]) @ tf.ones([100, 100])
if not (child := os.fork()):
    os._exit(traceme_enabled())
assert os.waitpid(child, 0)[1] == 0, "the child inherited a running profiler"
"""


def last_lines(snapshot):
    return {p["task"]: [f["where"] for t in p["threads"] for f in t["frames"][-1:]] for p in snapshot["positions"]}


def timeline_of(run):
    return json.loads((run.folder / "timeline.json").read_text())


def test_profiling_leaves_a_script_its_signals_forks_and_pickles_and_no_secret_is_recorded(quick_rig, tmp_path):
    (tmp_path / "my.py").write_text(HEALTHY)
    arguments = ["--api-key", "made-up-1", "postgres://me:made-up-2@db"]
    run = quick_rig.cluster().run(tmp_path / "my.py", *arguments, on="single", env={"TOKEN": "made-up-3"})
    assert run.wait().status == "finished", run.wait().error
    assert [path.name for path in run.folder.rglob("*") if path.is_file() and b"made-up" in path.read_bytes()] == []


def test_a_tensor_is_traced_to_its_variable_its_tasks_and_its_line(quick_rig):
    with quick_rig.cluster().run(SCRIPTS / "whole_table.py") as run:
        eventually(
            lambda: (run.folder / "timeline.json").exists() and timeline_of(run)["weights"], "a trace of its steps"
        )
    result, timeline = run.wait(), timeline_of(run)
    (ps,) = [node for node in result.nodes if node.role == "ps"]
    origins = timeline["profile"]["origins"]
    sent = [(t["node"], origins.get(one[0], {})) for t in timeline["profile"]["traces"] for one in t["transfers"]]
    tables = {(node, o["where"], o["output_bytes"]) for node, o in sent if o.get("variable") == "words"}
    assert tables == {(ps.name, "whole_table.py:11", 400_000)}
    assert timeline["weights"]["words"] == {ps.name: 400_000} and ps.variable_bytes == 400_000
    assert any(
        entry["name"].startswith("whole_table.py:")
        for entry in json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    )


def test_eager_and_graph_variables_are_timed_and_assignments_and_pauses_are_not(quick_rig, tmp_path):
    (script := tmp_path / "my.py").write_text(MANY_VARIABLES)
    run = quick_rig.cluster().run(script)
    assert run.wait().status == "finished"
    timeline = Timeline.model_validate(timeline_of(run))
    ((eager, graph),) = timeline.profile.variable_batches.values()
    assert (eager.where, graph.where) == ("my.py:2", "my.py:7")
    assert 0 < eager.at < graph.at < timeline.phases[-1].end
    assert 0 < graph.seconds < graph.at - eager.at - 0.99


def test_a_scripts_own_profiler_wins(quick_rig, capsys):
    assert quick_rig.cluster().run(SCRIPTS / "own_profiler.py").wait().status == "finished"
    output = capsys.readouterr().out
    assert "| profiles 2" in output and "| step stats True" in output


def test_a_hang_is_said_while_the_run_goes_on_and_stacks_and_a_shell_show_each_node(rig, tmp_path):
    (script := tmp_path / "my.py").write_text(TWO_PLACES)
    with rig.cluster().run(script, on="all", env={"WORD": "a b"}) as run:
        eventually(lambda: run._live.phase == "script", "the script to start")
        wanted = {"chief 0": ["my.py:7"], "ps 0": ["my.py:7"], "worker 0": ["my.py:4"], "worker 1": ["my.py:4"]}
        eventually(lambda: last_lines(rig.json("stacks")) == wanted, f"the nodes to be at {wanted}")
        assert rig.tfrig("stacks").stdout.count("in Python at my.py:") == 2
        if rig.docker:
            shell = rig.command("shell", "worker-2", "--", "sh", "-c", 'echo "$WORD $PWD $TF_CONFIG"; exit 3')
            done = subprocess.run(
                shell, cwd=rig.folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60
            )
            assert done.returncode == 3 and done.stdout.startswith(f"a b /runs/{run.folder.name}/cwd")
            assert '"type": "worker", "index": 1' in done.stdout
        await_event(run, "hang", f"{rig.project}-trainer")
    result = run.wait()
    assert (result.status, result.findings[0].code, result.findings[0].where) == ("interrupted", "hang", "my.py:7")
    assert [event.kind for event in result.events] == ["hang", "stopped"] and "my.py:4" in result.events[1].detail
    assert timeline_of(run)["profile"]["snapshots"][0]["still_seconds"] < 30
    assert "No run is in progress" in rig.tfrig("stacks", status=1).stderr


@pytest.mark.measures_load  # both copies must reach their line before the timeout
def test_no_profile_leaves_no_samples_and_a_timeout_still_says_where_each_copy_was(quick_rig, tmp_path):
    (script := tmp_path / "my.py").write_text(TWO_PLACES)
    done = quick_rig.tfrig("run", "--no-profile", "--on", "workers", "--workers", 2, "--timeout", 4, script, status=1)
    profile = json.loads((quick_rig.runs / "latest" / "timeline.json").read_text())["profile"]
    assert "were in Python at my.py:4" in done.stderr and not profile["samples"] and not profile["traces"]


def test_a_mirrored_script_on_the_chief_alone_is_ended_with_one_piece_of_advice(quick_rig, tmp_path):
    (script := tmp_path / "my.py").write_text("import tensorflow as tf\ntf.distribute.MultiWorkerMirroredStrategy()")
    result = quick_rig.cluster().run(script, timeout_seconds=120).wait()
    assert "at my.py:2" in result.error and result.error.endswith("Add --on workers.")
    assert (result.findings, result.events) == ([], [])


def test_training_counts_the_time_that_it_waits_for_a_stream(quick_rig, tmp_path):
    (model := tmp_path / "slow.py").write_text(SLOW_STREAM.replace("4000", "640"))
    run = quick_rig.cluster().train(model=model, data=tmp_path, epochs=1)
    assert run.wait().status == "finished" and timeline_of(run)["dataset_line"] == "slow.py:2"
    assert all(0 < t["input_seconds"] <= t["compute_seconds"] for t in timeline_of(run)["worker_times"].values())


@pytest.mark.long
@pytest.mark.measures_load
def test_training_on_a_slow_stream_is_input_bound(rig, tmp_path):
    (model := tmp_path / "slow.py").write_text(SLOW_STREAM)
    result = rig.cluster().train(model=model, data=tmp_path, epochs=2).wait()
    assert [(finding.code, finding.where) for finding in result.findings] == [("input-bound", "slow.py:2")]


@pytest.mark.long
def test_a_script_has_tensorboard_and_room_in_dev_shm_and_is_told_when_that_is_full(docker_rig, tmp_path):
    lines = [
        "import tensorflow as tf",
        "with tf.summary.create_file_writer('board').as_default(): tf.summary.scalar('x', 1.0, 0)",
        "from multiprocessing import shared_memory",
        "block = shared_memory.SharedMemory(create=True, size=100 << 20)",
        "block.buf[:] = bytes(100 << 20)",
        "block.unlink()",
    ]
    (script := tmp_path / "my.py").write_text("\n".join(lines))
    assert docker_rig.cluster().run(script, on="workers").wait().status == "finished"
    docker_rig.edit(worker="shm_size: 10mb")
    assert "Raise shm_size" in docker_rig.cluster().run(script, on="workers").wait().error
