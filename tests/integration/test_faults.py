"""A run goes on through lost nodes and resizes, and counts every example exactly once."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest

from rig import ENDLESS, REPOSITORY, SCRIPTS, await_event, await_stretches, await_work, events, eventually
from tfrig.common import checkpoint
from tfrig_trainer.ledger import permutation

COUNTING = SCRIPTS / "counting_model.py"
NUMBERED = 1000


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    path, x = tmp_path_factory.mktemp("data") / "numbered.npz", np.arange(NUMBERED, dtype=np.float32)[:, None]
    np.savez(path, x_train=x, y_train=np.sin(x / 100), x_test=x[:10], y_test=np.sin(x[:10] / 100))
    return path


@pytest.fixture
def rig(docker_rig):
    yield docker_rig
    for container in docker_rig.containers():
        if container.status == "paused" or not container.attrs["NetworkSettings"]["Networks"]:
            docker_rig.cluster().fault("clear", container.name)


def newest_checkpoint(folder):
    return checkpoint.load_newest(folder / "checkpoints", pytest.fail)


def assert_exact(folder, counts_at=0):
    """The counts in the weights are what the data position says: once for every epoch that is not still owed."""
    saved = newest_checkpoint(folder)
    position, seen = saved.header.position, saved.weights[counts_at]
    expected = np.full(len(seen), position.next_epoch)
    for epoch, start, stop in position.ranges:
        expected[permutation(saved.header.settings.seed, epoch, len(seen))[start:stop]] -= 1
    assert saved.header.examples == expected.sum() > 0
    np.testing.assert_array_equal(seen, expected)
    return saved


def finish(rig, folder, **shape):
    """Resume for a few more epochs, and check the counts in the final model."""
    epochs = newest_checkpoint(folder).header.position.next_epoch + 3
    run = rig.cluster(**shape).train(resume=folder, epochs=epochs)
    assert run.wait().status == "finished", run.wait().error
    assert assert_exact(run.folder).weights[0].tolist() == [epochs] * NUMBERED


@pytest.mark.parametrize(
    ("mode", "ps", "local_steps", "faults"),
    [
        ("sync", 2, "auto", ["kill", "pause"]),
        ("async", 2, 1, ["pause", "kill"]),
        pytest.param("async", 2, "auto", ["disconnect", "recreate"], marks=pytest.mark.long),
        pytest.param("sync", 1, "auto", ["disconnect", "recreate"], marks=pytest.mark.long),
        pytest.param("async", 1, "auto", ["kill", "pause"], marks=pytest.mark.long),
        pytest.param("sync", 2, 1, ["pause", "kill", "disconnect"], marks=pytest.mark.long),
    ],
)
def test_the_others_go_on_without_a_lost_worker_and_it_rejoins(rig, numbered, mode, ps, local_steps, faults):
    cluster = rig.cluster(ps=ps)
    with cluster.train(model=COUNTING, data=numbered, mode=mode, local_steps=local_steps, epochs=ENDLESS) as run:
        survivor, victim = run.wait_until_busy()
        for count, fault in enumerate(faults, start=1):
            if fault == "recreate":
                old = rig.docker.containers.get(victim)
                address = old.attrs["NetworkSettings"]["Networks"][rig.networks()[0].name]["IPAddress"]
                old.remove(force=True)
                squatter = rig.docker.containers.run(
                    old.image.id, ["sleep", "300"], network=rig.networks()[0].name, detach=True
                )
            else:
                cluster.fault(fault, victim)
            await_event(run, "worker-lost", victim, count)
            await_work(run, survivor)
            if local_steps == 1:
                await_stretches(run, workers=1)
            if fault == "recreate":
                try:
                    cluster.up()
                finally:
                    squatter.remove(force=True)
                new = rig.docker.containers.get(victim).attrs["NetworkSettings"]["Networks"][rig.networks()[0].name]
                assert new["IPAddress"] != address
            else:
                cluster.fault("clear", victim)
            await_event(run, "worker-joined", victim, count)
            if local_steps == 1:
                await_stretches(run, workers=2)
            await_work(run, victim)
    result = run.wait()
    assert result.status == "interrupted"
    assert {node for _, node in events(result)} == {victim}
    assert events(result)[:2] == [(f"fault-{faults[0]}", victim), ("worker-lost", victim)]
    assert assert_exact(run.folder).header.examples == result.examples == sum(n.examples or 0 for n in result.nodes)
    assert "worker-lost" in (run.folder / "report.html").read_text()


def test_a_run_follows_a_resize_outlives_a_ps_and_resumes_after_its_trainer_is_killed(rig, numbered):
    cluster = rig.cluster(ps=2)
    run = cluster.train(model=COUNTING, data=numbered, epochs=ENDLESS, worker_batch_size=16)
    with run:
        first = run.wait_until_busy()
        survivors = {container.id for container in rig.containers()}
        rig.tfrig("up", "--workers", 4)
        pinned = rig.cpu_sets("worker")
        assert len(pinned) == 4 and survivors < {container.id for container in rig.containers()}
        for name in pinned.keys() - set(first):
            await_work(run, name)
            assert [node.cpus for node in run._live.result.nodes if node.name == name] == [pinned[name]]
        rig.tfrig("up", "--workers", 1)
        for name in list(pinned)[1:]:
            await_event(run, "worker-lost", name)
        await_work(run, first[0])

        ps = rig.containers("ps")[1].name
        rig.tfrig("fault", "kill", "ps-2")
        await_event(run, "ps-recovered", ps)
        saved = max((run.folder / "checkpoints").glob("*.npz"))
        eventually(lambda: max((run.folder / "checkpoints").glob("*.npz")) > saved, "a checkpoint after the recovery")
        rig.tfrig("fault", "kill", "trainer")
        result = run.wait()
    assert (result.status, rig.containers("trainer")) == ("failed", []) and "killed" in result.error
    assert {("ps-restarted", ps), ("ps-lost", ps)} < set(events(result))
    assert "examples are redone" in next(event.detail for event in result.events if event.kind == "ps-recovered")
    assert_exact(run.folder)
    finish(rig, run.folder, workers=2, ps=1)


@pytest.mark.parametrize("local_steps", ["auto", pytest.param(2, marks=pytest.mark.long)])
def test_a_sync_run_that_is_interrupted_and_resumed_ends_with_the_same_weights(rig, small_data, local_steps):
    """With Adam, dropout and batch normalisation, so that there is state to lose."""
    flags = ["--json", "--model", SCRIPTS.parent.parent / "examples/model.py", "--data", small_data, "--mode", "sync"]
    flags += ["--epochs", 100, "--workers", 2, "--ps", 1, "--local-steps", local_steps]
    whole = json.loads(rig.tfrig("train", *flags).stdout)

    command = rig.spawn("train", *flags)
    command.send_signal(signal.SIGINT)
    part = json.loads(command.communicate(timeout=120)[0])
    assert (command.returncode, part["status"]) == (130, "interrupted") and 0 < part["examples"] < whole["examples"]
    rest = rig.json("train", "--resume", "latest")
    assert rest["weights_sha256"] == whole["weights_sha256"]
    assert part["examples"] + rest["examples"] == whole["examples"]


@pytest.mark.long
@pytest.mark.parametrize("end", ["down", "kill the command"])
def test_nothing_stays_running_or_locked_when_a_run_is_cut_off(rig, numbered, end):
    command = rig.spawn(
        "train", "--model", COUNTING, "--data", numbered, "--epochs", ENDLESS, "--workers", 2, "--ps", 1
    )
    if end == "down":
        rig.tfrig("down")
        assert rig.containers() == [] and rig.networks() == []
    else:
        command.kill()
        eventually(lambda: not any(c.status == "running" for c in rig.containers("trainer")), "the trainer to end")
    command.communicate(timeout=120)
    assert json.loads((rig.runs / "latest" / "result.json").read_text())["status"] == "interrupted"
    finish(rig, (rig.runs / "latest").resolve())


def test_a_fault_reaches_only_this_clusters_nodes(rig):
    rig.cluster().up()
    other = rig.docker.containers.run(rig.containers()[0].image.id, ["sleep", "300"], detach=True, network_mode="none")
    try:
        for name in (other.name, other.id):
            assert "has no node" in rig.tfrig("fault", "kill", name, status=2).stderr
        other.reload()
        assert other.status == "running"
    finally:
        other.remove(force=True)


@pytest.mark.long
def test_with_no_worker_left_the_run_fails_clearly_and_can_be_resumed(rig, numbered):
    cluster = rig.cluster()
    run = cluster.train(model=COUNTING, data=numbered, epochs=ENDLESS)
    for worker in run.wait_until_busy():
        cluster.fault("kill", worker)
    result = run.wait(300)
    assert result.status == "failed" and "No worker is left" in result.error
    assert "Waiting 45 s" in next(event.detail for event in result.events if event.kind == "no-workers")
    finish(rig, run.folder)


@pytest.mark.long
def test_a_step_that_takes_a_minute_is_no_dead_worker(rig, numbered):
    result = (
        rig.cluster(workers=1)
        .train(model=SCRIPTS / "slow_model.py", data=numbered, worker_batch_size=1000, epochs=1)
        .wait()
    )
    assert (result.status, result.events, result.examples) == ("finished", [], NUMBERED)
    assert result.train_seconds >= 61


@pytest.mark.long
@pytest.mark.parametrize("settings", [{"mode": "sync"}, {"local_steps": 1}], ids=["calls", "stretches"])
def test_a_server_that_hangs_behind_a_live_agent_is_replaced(rig, numbered, settings):
    with rig.cluster().train(model=COUNTING, data=numbered, epochs=ENDLESS, **settings) as run:
        victim = run.wait_until_busy()[0]
        stop_server = (  # the one process whose parent is also a forkserver
            "import psutil; forked = lambda p: p and 'forks' + 'erver' in str(p.cmdline());"
            "[p.suspend() for p in psutil.process_iter() if forked(p) and forked(p.parent())]"
        )
        rig.docker.containers.get(victim).exec_run(["python", "-c", stop_server])
        eventually(lambda: run._live.result.events, "the hang to be noticed", 150)  # after 8, 10 and 60 s of waits
        await_event(run, "worker-joined", victim)
        await_work(run, victim)
    assert {node for _, node in events(run.wait())} == {victim}
    assert_exact(run.folder)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_stretches_outlive_a_ps(rig, numbered, mode):
    cluster = rig.cluster(ps=2)
    with cluster.train(model=COUNTING, data=numbered, mode=mode, local_steps=1, epochs=ENDLESS) as run:
        worker, ps = run.wait_until_busy()[0], rig.containers("ps")[1].name
        cluster.fault("kill", ps)
        await_event(run, "ps-recovered", ps)
        await_stretches(run, workers=2)
        await_work(run, worker)
    assert_exact(run.folder)


@pytest.mark.long
def test_a_ps_that_runs_out_of_memory_is_named_and_not_restarted_for_ever(own_rig, numbered):
    own_rig.edit(workers=1)
    own_rig.cluster(workers=1).up()
    (ps,) = own_rig.containers("ps")
    ps.update(mem_limit="400m", memswap_limit="400m")
    result = (
        own_rig.cluster(workers=1).train(model=REPOSITORY / "examples/bench/large_model.py", data=numbered).wait(600)
    )
    assert result.status == "failed" and "out of memory" in result.error and "mem_limit" in result.error
    assert ("out-of-memory", ps.name) in events(result)


@pytest.mark.long
@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to mount a small disk")
def test_a_full_disk_is_named_and_loses_no_checkpoint(own_rig, numbered):
    own_rig.runs.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", own_rig.runs], check=True)
    try:
        with own_rig.cluster().train(model=COUNTING, data=numbered, epochs=ENDLESS) as run:
            eventually(lambda: len(list((run.folder / "checkpoints").glob("[0-9]*"))) > 1, "a checkpoint")
            with pytest.raises(OSError, match="No space"):
                (own_rig.runs / "filler").write_bytes(bytes(16 << 20))
            await_event(run, "checkpoint-failed", None)
            assert_exact(run.folder)
            (own_rig.runs / "filler").unlink()
        assert "No space left" in run.wait().events[0].detail
        assert assert_exact(run.folder).header.examples == run.wait().examples
    finally:
        own_rig.cluster().down()
        subprocess.run(["umount", own_rig.runs], check=True)
