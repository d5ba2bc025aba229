"""The work is spread, as Docker and the kernel see it."""

import json
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from rig import CPUS, ENDLESS, SCRIPTS, assert_even, eventually
from tfrig import Result, assert_balanced
from tfrig.common.timeline import Sample

pytestmark = pytest.mark.measures_load
MEASURED_SECONDS = 6


@pytest.fixture(scope="module")
def healthy(shared_rig, full_size_data):
    """One run of the command with 2 workers and 2 ps, ended by Ctrl-C, and what was seen of it from outside."""
    rig, seen = shared_rig, SimpleNamespace()

    def traffic():
        return [figures["networks"]["eth0"] for figures in rig.stats("ps").values()] if rig.docker else []

    if rig.docker:
        rig.cluster(ps=2).up()
        before = rig.cpu_seconds("worker")
    with rig.spawn(
        "train", "--json", "--data", full_size_data, "--workers", 2, "--ps", 2, "--epochs", ENDLESS
    ) as command:
        try:
            seen.folder, seen.cpu_sets = (rig.runs / "latest").resolve(), rig.cpu_sets("worker")
            seen.traffic = [traffic()]
            seen.used = rig.cpu_seconds_over(MEASURED_SECONDS)
            seen.traffic.append(traffic())
        finally:
            command.send_signal(signal.SIGINT)
        seen.result = Result.model_validate_json(command.communicate(timeout=120)[0])
    seen.status, seen.timeline = command.returncode, json.loads((seen.folder / "timeline.json").read_text())
    seen.workers, seen.ps = ([node for node in seen.result.nodes if node.role == role] for role in ("worker", "ps"))
    if rig.docker:
        seen.in_all = {name: seconds - before[name] for name, seconds in rig.cpu_seconds("worker").items()}
    return seen


def test_each_worker_does_an_even_share_on_its_own_cpus_and_both_ps_carry_traffic(rig, healthy):
    first, second = healthy.cpu_sets.values()
    assert not set(first) & set(second)
    assert {node.name: node.cpus for node in healthy.workers} == healthy.cpu_sets
    assert_even(healthy.used)
    assert min(healthy.used.values()) > 1
    assert_balanced(healthy.result)
    assert sum(node.examples for node in healthy.workers) == healthy.result.examples
    assert [node.variable_bytes for node in healthy.ps] == [203_540, 203_540]
    for direction in ("rx_bytes", "tx_bytes") if rig.docker else ():
        moved = {
            i: end[direction] - start[direction] for i, (start, end) in enumerate(zip(*healthy.traffic, strict=True))
        }
        assert_even(moved)
        assert min(moved.values()) > 10 * 203_540


def test_a_healthy_run_is_measured_as_docker_measures_it(needs_docker, healthy):
    result, timeline, worker = healthy.result, healthy.timeline, healthy.workers[0].name
    assert (healthy.status, result.status, result.events, result.findings) == (130, "interrupted", [], [])
    assert {node.name: node.cpu_seconds for node in healthy.workers} == pytest.approx(healthy.in_all, rel=0.05)
    for rows in timeline["samples"].values():
        samples = [Sample(*row) for row in rows if row[0] > result.setup_seconds]
        assert len(samples) >= 10 * (samples[-1].seconds - samples[0].seconds)
        assert None not in samples[-1][:8]
    assert {"set-up", "epoch 1", "checkpoint"} < {phase["name"] for phase in timeline["phases"]}
    assert timeline["weights"]["mlp/hidden/kernel"] == {healthy.ps[0].name: 203_540, healthy.ps[1].name: 197_868}
    assert {cost["task"] for cost in timeline["ops"] if "MatMul" in cost["op"]} == {worker}
    assert {cost["task"] for cost in timeline["ops"] if cost["op"] == "MapStage"} == {node.name for node in healthy.ps}
    spent = timeline["worker_times"][worker]
    total = spent["compute_seconds"] + spent["exchange_seconds"] + spent["waiting_seconds"]
    assert total == pytest.approx(result.train_seconds, rel=0.1)


def test_a_run_is_explained_later_without_docker(rig, healthy):
    (healthy.folder / "report.html").unlink()
    no_docker = {"DOCKER_HOST": "unix:///nonexistent"}
    assert rig.json("report", env=no_docker) == json.loads(healthy.result.model_dump_json())
    assert healthy.workers[0].name in (healthy.folder / "report.html").read_text()


def test_the_balance_checks_fail_when_one_worker_gets_no_work(quick_rig):
    with quick_rig.cluster(workers=2, ps=2).run(SCRIPTS / "one_worker.py", "600") as run:
        eventually((run.folder / "working").exists, "the script to start its work")
        used = quick_rig.cpu_seconds_over(MEASURED_SECONDS)
    with pytest.raises(AssertionError, match="uneven"):
        assert_even(used)
    with pytest.raises(AssertionError, match=r"(?s)uneven.*CPU s"):
        assert_balanced(run.wait())
    first, second = used
    assert [(f.code, f.node) for f in run.wait().findings] == [("not-distributed", first), ("idle-worker", second)]


def test_three_workers_on_two_cpus_share_evenly_and_are_told_that_they_share(quick_rig, full_size_data):
    if not quick_rig.helper:
        pytest.skip("needs user namespaces")
    with ExitStack() as pins:
        for number in range(3):
            pins.enter_context(quick_rig.pinned(number, CPUS))
        with quick_rig.cluster(workers=3).train(data=full_size_data, epochs=ENDLESS) as run:
            run.wait_until_busy()
            used = quick_rig.cpu_seconds_over(MEASURED_SECONDS)
    assert_even(used)
    assert_balanced(run.wait())
    assert [finding.code for finding in run.wait().findings] == ["shared-cores"]


@pytest.mark.long
def test_three_workers_share_evenly_after_scaling_by_hand_and_the_loss_of_a_replica(docker_rig, full_size_data):
    """The replicas are then numbered from 2, so nothing can rest on their names."""
    rig = docker_rig
    rig.cluster().up()
    first, second = rig.containers("worker")
    rig.plain_compose("up", "-d", "--scale", "worker=3")
    rig.cluster(workers=None).up()
    kept = {container.id for container in rig.containers("worker")} - {first.id}
    assert len(kept) == 2 and second.id in kept
    first.remove(force=True)
    with rig.cluster(workers=None).train(data=full_size_data, epochs=ENDLESS) as run:
        assert run.wait_until_busy() == [container.name for container in rig.containers("worker")]
        used = rig.cpu_seconds_over(MEASURED_SECONDS)
    assert len(used) == 3 and kept < {container.id for container in rig.containers("worker")}
    assert_even(used)
    assert_balanced(run.wait())
    assert [node.cpus for node in run.wait().nodes if node.role == "worker"] == [CPUS] * 3
    assert [finding.code for finding in run.wait().findings] == ["shared-cores"]
    assert rig.cluster().down() and rig.containers() == [] and rig.networks() == []
