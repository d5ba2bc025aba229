"""Each finding is provoked for real, and the advice that names a setting clears it.

gpu-held-idle needs a GPU. tests/unit/test_findings.py covers it with stand-in NVML values.
"""

import json
import subprocess
import time

import numpy as np
import pytest

from rig import ENDLESS, SCRIPTS, eventually
from tfrig import assert_balanced

pytestmark = pytest.mark.measures_load
SYMPTOMS = SCRIPTS / "symptoms.py"


@pytest.fixture(autouse=True)
def full_size(full_size_data, monkeypatch):
    monkeypatch.setenv("TFRIG_DATA", str(full_size_data))


def found(result):
    return {(finding.code, finding.node) for finding in result.findings}


def codes(result):
    return {finding.code for finding in result.findings}


def names(result, role):
    return [node.name for node in result.nodes if node.role == role]


def train_for(seconds, cluster, **settings):
    with cluster.train(epochs=ENDLESS, **settings) as run:
        run.wait_until_busy()
        time.sleep(seconds)  # the length of the measurement
    return run.wait()


def limit(container, cpus):
    subprocess.run(["docker", "update", f"--cpus={cpus}", container.id], check=True, capture_output=True, timeout=60)


def test_a_late_worker_held_to_a_third_of_a_core_is_a_slow_start_and_a_straggler(docker_rig):
    cluster = docker_rig.cluster()
    cluster.up()
    slow = docker_rig.containers("worker")[1]
    limit(slow, 0.33)
    try:
        cluster.fault("pause", slow.name)
        with cluster.train(epochs=ENDLESS) as run:
            eventually(lambda: run._live.seconds > 6, "the others to have waited")
            slow.unpause()
            run.wait_until_busy()
            time.sleep(6)  # the length of the measurement
    finally:
        cluster.fault("clear", slow.name)
    evidence = {finding.code: finding.evidence for finding in run.wait().findings}
    assert found(run.wait()) == {("straggler", slow.name), ("slow-start", slow.name)}
    assert "throttling" in evidence["straggler"] and "late node" in evidence["slow-start"]


def test_one_local_step_is_exchange_bound_and_fail_on_says_so(quick_rig):
    flags = ["--local-steps", 1, "--worker-batch-size", 1, "--workers", 2, "--ps", 1, "--epochs", 8]
    data = quick_rig.folder / "few.npz"
    np.savez(data, x_train=[[0.5], [1.5]] * 500, y_train=[0, 1] * 500)
    done = quick_rig.tfrig("train", "--json", "--data", data, "--fail-on", "exchange-bound", *flags, status=1)
    result = json.loads(done.stdout)
    assert result["status"] == "finished" and "exchange-bound on" in done.stderr
    assert [finding["code"] for finding in result["findings"]] == ["exchange-bound"]


def test_a_ps_short_of_cpu_is_the_bottleneck(docker_rig):
    cluster = docker_rig.cluster()
    cluster.up()
    (ps,) = docker_rig.containers("ps")
    try:
        with cluster.train(epochs=ENDLESS, local_steps=1) as run:
            run.wait_until_busy()
            limit(ps, 0.1)
            time.sleep(6)  # the length of the measurement
    finally:
        cluster.fault("clear", ps.name)
    assert found(run.wait()) == {("ps-bottleneck", ps.name)}


@pytest.mark.parametrize(
    ("symptom", "where", "code", "role", "words"),
    [
        ("no_strategy", "quick_rig", "not-distributed", "trainer", "the chief used"),
        ("serial_phase", "quick_rig", "serial-phase", "trainer", "every 1."),
        pytest.param("many_variables", "rig", "slow-start", "trainer", "variable creation", marks=pytest.mark.long),
        pytest.param("memory_growth", "rig", "memory-growth", "trainer", "grew steadily", marks=pytest.mark.long),
        pytest.param("ps_imbalance", "docker_rig", "ps-imbalance", "ps", "of the traffic", marks=pytest.mark.long),
    ],
)
def test_a_scripts_fault_is_found_on_its_node(request, symptom, where, code, role, words):
    result = request.getfixturevalue(where).cluster(ps=1 + (role == "ps")).run(SYMPTOMS, symptom).wait()
    assert result.status == "finished"
    assert (code, names(result, role)[0]) in found(result)
    if code == "not-distributed":
        with pytest.raises(AssertionError, match="not distributed"):
            assert_balanced(result)
    assert words in next(finding.evidence for finding in result.findings if finding.code == code)


@pytest.mark.long
@pytest.mark.parametrize(
    ("symptom", "ps", "code"),
    [
        ("serial_phase", 1, "serial-phase"),
        ("many_variables", 1, "slow-start"),
        ("memory_growth", 1, "memory-growth"),
        ("ps_imbalance", 2, "ps-imbalance"),
    ],
)
def test_following_the_advice_clears_a_scripts_finding(rig, symptom, ps, code):
    result = rig.cluster(ps=ps).run(SYMPTOMS, symptom, "cured").wait()
    assert result.status == "finished" and code not in codes(result)


@pytest.mark.long
def test_following_the_advice_clears_a_training_runs_finding(own_rig):
    crowded = train_for(5, own_rig.cluster(workers=4))
    assert codes(crowded) == {"shared-cores"} and "--workers 2" in crowded.findings[0].advice
    cluster = own_rig.cluster(workers=2)
    chatty = train_for(5, cluster, local_steps=1)
    assert codes(chatty) == {"exchange-bound"} and "--local-steps auto" in chatty.findings[0].advice
    worker, ps = names(chatty, "worker")[0], names(chatty, "ps")[0]
    cluster.fault("slow", worker)
    slowed = train_for(6, cluster)
    assert found(slowed) == {("straggler", worker)} and f"tfrig fault clear {worker}" in slowed.findings[0].advice
    cluster.fault("clear", worker)
    limit(own_rig.containers("ps")[0], 0.15)
    assert found(train_for(6, cluster, local_steps=1)) == {("ps-bottleneck", ps)}
    cluster.fault("clear", ps)
    assert train_for(6, cluster, local_steps="auto").findings == []


@pytest.mark.long
def test_ten_default_runs_in_a_row_give_no_finding_and_leave_no_memory_behind(docker_rig):
    def memory():
        stats = {name: figures["memory_stats"]["stats"] for name, figures in docker_rig.stats().items()}
        return {name: held.get("total_rss") or held["anon"] for name, held in stats.items()}

    held = []
    for _ in range(10):
        result = docker_rig.cluster().train().wait()
        assert (result.status, result.findings) == ("finished", [])
        held.append(memory())
    assert held[-1] == pytest.approx(held[0], rel=0.2)
