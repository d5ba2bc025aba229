"""A run goes on through lost nodes and resizes, and counts every example exactly once."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from counting import COUNTING, NUMBERED, assert_exact, finish
from rig import ENDLESS, REPOSITORY, SCRIPTS, await_event, await_work, events, eventually
from tfrig.runtimes.docker.faults import pause


@pytest.fixture
def rig(docker_rig):
    yield docker_rig
    for container in docker_rig.containers():
        if container.status == "paused" or not container.attrs["NetworkSettings"]["Networks"]:
            docker_rig.cluster().fault("clear", container.name)


def lose_and_regain(rig, run, victim, survivor, fault, count):
    cluster = rig.cluster(workers=None, ps=None)
    if fault == "recreate":
        old, network = rig.docker.containers.get(victim), rig.networks()[0].name
        address = old.attrs["NetworkSettings"]["Networks"][network]["IPAddress"]
        old.remove(force=True)
        squatter = rig.docker.containers.run(old.image.id, ["sleep", "300"], network=network, detach=True)
    else:
        cluster.fault(fault, victim)
    await_event(run, "worker-lost", victim, count)
    await_work(run, survivor)
    if fault == "recreate":
        try:
            cluster.up(workers=2)
        finally:
            squatter.remove(force=True)
        assert rig.docker.containers.get(victim).attrs["NetworkSettings"]["Networks"][network]["IPAddress"] != address
    else:
        cluster.fault("clear", victim)
    await_event(run, "worker-joined", victim, count)
    await_work(run, victim)


def test_one_run_outlives_lost_workers_a_resize_and_lost_ps_until_its_trainer_is_removed(rig, numbered):
    cluster = rig.cluster(ps=2)
    with cluster.train(model=SCRIPTS / "drowsy_model.py", data=numbered, local_steps=1, epochs=ENDLESS) as run:
        survivor, victim = run.wait_until_busy()
        lose_and_regain(rig, run, victim, survivor, "pause", 1)
        assert events(run._live.result)[:2] == [("fault-pause", victim), ("worker-lost", victim)]
        cluster.fault("kill", victim)
        await_event(run, "worker-lost", victim, 2)
        await_work(run, survivor)

        before = {container.id for container in rig.containers()}
        rig.tfrig("up", "--workers", 3)  # which also starts the victim again
        pinned = rig.cpu_sets("worker")
        assert len(pinned) == 3 and before < {container.id for container in rig.containers()}
        for name in list(pinned)[1:]:
            await_work(run, name)
            assert [node.cpus for node in run._live.result.nodes if node.name == name] == [pinned[name]]
        cluster.up(workers=1)
        await_event(run, "worker-lost", list(pinned)[2])
        await_work(run, survivor)

        killed, removed = rig.containers("ps")
        removed.remove(force=True)
        await_event(run, "ps-lost", removed.name)
        cluster.fault("kill", "ps-1")
        await_event(run, "ps-restarted", killed.name)
        rig.tfrig("up")
        await_event(run, "ps-recovered", removed.name)
        saved = max((run.folder / "checkpoints").glob("*.npz"))
        eventually(lambda: max((run.folder / "checkpoints").glob("*.npz")) > saved, "a checkpoint after the recovery")
        rig.containers("trainer")[0].remove(force=True)
        result = run.wait()
    assert (result.status, rig.containers("trainer")) == ("failed", []) and "container was removed" in result.error
    assert "examples are redone" in next(event.detail for event in result.events if event.kind == "ps-recovered")
    assert result.examples == sum(node.examples or 0 for node in result.nodes)
    assert "worker-lost" in (run.folder / "report.html").read_text()
    assert_exact(run.folder)


@pytest.mark.long
@pytest.mark.parametrize(
    ("mode", "ps", "local_steps", "faults"),
    [
        ("sync", 2, "auto", ["kill", "pause"]),
        ("async", 2, "auto", ["disconnect", "recreate"]),
        ("sync", 1, "auto", ["disconnect", "recreate"]),
        ("async", 1, "auto", ["kill", "pause"]),
        ("sync", 2, 1, ["pause", "kill", "disconnect"]),
    ],
)
def test_the_others_go_on_without_a_lost_worker_and_it_rejoins(rig, numbered, mode, ps, local_steps, faults):
    with rig.cluster(ps=ps).train(
        model=COUNTING, data=numbered, mode=mode, local_steps=local_steps, epochs=ENDLESS
    ) as run:
        survivor, victim = run.wait_until_busy()
        for count, fault in enumerate(faults, start=1):
            lose_and_regain(rig, run, victim, survivor, fault, count)
    result = run.wait()
    assert result.status == "interrupted"
    assert {node for _, node in events(result)} == {victim}
    assert events(result)[:2] == [(f"fault-{faults[0]}", victim), ("worker-lost", victim)]
    assert assert_exact(run.folder).header.examples == result.examples == sum(n.examples or 0 for n in result.nodes)


@pytest.mark.long
def test_a_worker_killed_before_the_first_step_is_an_event_and_a_killed_trainer_is_named(rig, numbered):
    cluster = rig.cluster()
    with cluster.train(model=COUNTING, data=numbered, mode="sync", epochs=ENDLESS) as run:
        eventually(lambda: len(run._live.result.nodes) == 4, "the nodes to answer")
        survivor, victim = (container.name for container in rig.containers("worker"))
        cluster.fault("kill", victim)
        await_work(run, survivor)
        rig.tfrig("fault", "kill", "trainer")
        result = run.wait()
    assert ("worker-lost", victim) in events(result)
    assert (result.status, rig.containers("trainer")) == ("failed", []) and "was killed" in result.error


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
        (trainer,) = rig.containers("trainer")  # its init, the service and the process that forks
        eventually(lambda: len(trainer.top()["Processes"]) == 3, "the trainer to end")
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


@pytest.fixture
def short_timeouts(monkeypatch):
    """test_loop.py has the default ones, on a simulated clock."""
    monkeypatch.setenv("TFRIG_TEST_TIMEOUTS", '{"no_worker": 5, "stalled_call": 12}')


@pytest.mark.long
def test_with_no_worker_left_the_run_fails_clearly_and_can_be_resumed(rig, numbered, short_timeouts):
    cluster = rig.cluster()
    run = cluster.train(model=COUNTING, data=numbered, epochs=ENDLESS)
    for worker in run.wait_until_busy():
        cluster.fault("kill", worker)
    result = run.wait(300)
    assert result.status == "failed" and "No worker is left" in result.error
    assert "Waiting 5 s" in next(event.detail for event in result.events if event.kind == "no-workers")
    finish(rig, run.folder)


@pytest.mark.long
def test_a_step_that_outlasts_the_limit_for_a_stalled_call_is_no_dead_worker(rig, numbered, short_timeouts):
    result = (
        rig.cluster(workers=1)
        .train(model=SCRIPTS / "slow_model.py", data=numbered, worker_batch_size=1000, epochs=1)
        .wait()
    )
    assert (result.status, result.events, result.examples) == ("finished", [], NUMBERED)
    assert result.train_seconds >= 13


@pytest.mark.long
@pytest.mark.parametrize("settings", [{"mode": "sync"}, {"local_steps": 1}], ids=["sync", "one_step"])
def test_a_server_that_hangs_behind_a_live_agent_is_replaced(rig, numbered, settings, short_timeouts):
    with rig.cluster().train(model=COUNTING, data=numbered, epochs=ENDLESS, **settings) as run:
        victim = run.wait_until_busy()[0]
        stop_server = (  # the one process whose parent is also a forkserver
            "import psutil; forked = lambda p: p and 'forks' + 'erver' in str(p.cmdline());"
            "[p.suspend() for p in psutil.process_iter() if forked(p) and forked(p.parent())]"
        )
        rig.docker.containers.get(victim).exec_run(["python", "-c", stop_server])
        eventually(lambda: run._live.result.events, "the hang to be noticed", 150)  # after 8, 10 and 12 s of waits
        await_event(run, "worker-joined", victim)
        await_work(run, victim)
    assert {node for _, node in events(run.wait())} == {victim}
    assert_exact(run.folder)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_run_that_exchanges_after_every_step_outlives_a_ps(rig, numbered, mode):
    cluster = rig.cluster(ps=2)
    with cluster.train(model=COUNTING, data=numbered, mode=mode, local_steps=1, epochs=ENDLESS) as run:
        worker, ps = run.wait_until_busy()[0], rig.containers("ps")[1].name
        cluster.fault("kill", ps)
        await_event(run, "ps-recovered", ps)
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


@pytest.mark.long
@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to mount a small disk")
def test_a_disk_that_stays_full_ends_no_run_and_the_last_lines_promise_no_report(own_rig, numbered, tmp_path):
    """The trainer's log and the command's own output are on that disk, and the model prints all the time."""
    chatter = (
        "import threading, time\ndef talk():\n    while True:\n        print('x' * 999)\n        time.sleep(0.01)\n"
    )
    (tmp_path / "my.py").write_text(
        f"{COUNTING.read_text()}{chatter}threading.Thread(target=talk, daemon=True).start()"
    )
    own_rig.runs.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", own_rig.runs], check=True)
    try:
        flags = ["--model", tmp_path / "my.py", "--data", numbered, "--epochs", ENDLESS, "--local-steps", 1]
        with (own_rig.runs / "said").open("w") as said:
            command = subprocess.Popen(
                own_rig.command("train", *flags), cwd=own_rig.folder, stdout=subprocess.PIPE, stderr=said, text=True
            )
        eventually(lambda: "examples/s" in (own_rig.runs / "said").read_text(), "training")
        with pytest.raises(OSError, match="No space"):
            (own_rig.runs / "filler").write_bytes(bytes(16 << 20))
        for array in (own_rig.runs / "latest" / ".work").glob("*.npy"):  # mapped, so freed only as the trainer exits
            (own_rig.runs / array.name).hardlink_to(array)
        shutil.rmtree(own_rig.runs / "latest" / ".work")  # which would make room at the end
        with pytest.raises(OSError, match="No space"):
            (own_rig.runs / "more").write_bytes(bytes(16 << 20))
        own_rig.cluster().fault("kill", "worker-2")  # so that the trainer has something to log
        assert min(own_rig.cpu_seconds_over(8, "ps").values()) > 0.2 and command.poll() is None
        command.send_signal(signal.SIGINT)
        output = command.communicate(timeout=120)[0]
        assert command.returncode == 130 and "Interrupted:" in output
        assert not (own_rig.runs / "latest" / "report.html").exists() and "report.html" not in output
    finally:
        own_rig.cluster().down()
        subprocess.run(["umount", "--lazy", own_rig.runs], check=True)


def test_a_pause_that_is_asked_for_as_a_health_check_starts_waits_until_that_is_over(rig):
    """Frozen while it starts, the check would block `docker unpause` for good."""
    rig.cluster().up()
    check = {"test": ["CMD", "sleep", "0.5"], "interval": 2 * 10**9}
    image = rig.containers("worker")[0].image.id
    node = rig.docker.containers.run(image, ["sleep", "120"], healthcheck=check, network_mode="none", detach=True)
    try:
        eventually(lambda: rig.docker.api.inspect_container(node.id)["ExecIDs"], "a health check")
        pause(rig.docker, node.id)
        node.reload()
        assert node.status == "paused" and not node.attrs["ExecIDs"]
        assert [row[-1] for row in node.top()["Processes"]] == ["sleep 120"]
        node.unpause()
    finally:
        node.remove(force=True)
