"""Each guided experiment at a small size. The experiments assert their own symptom and cure as well."""

import json
import shutil

import pytest

from rig import Rig
from tfrig.labs import NAMES, run_lab
from tfrig.runtimes.local.isolation import can_isolate


@pytest.fixture
def user(tmp_path, mnist):
    return Rig(tmp_path, "labs", uses_docker=False)


def run_small(name, runs):
    """Each variant's finding codes, and a function that reads a file of its run."""
    outcome = run_lab(name, runs, small=True)
    assert (outcome.status, outcome.error) == ("finished", None)
    assert not (runs / "latest").exists()
    (folder,) = runs.iterdir()
    assert all(variant.name in (folder / "report.html").read_text() for variant in outcome.variants)
    results = {variant.name: variant.result for variant in outcome.variants}
    codes = {name: {finding.code for finding in result.findings} for name, result in results.items()}
    return codes, lambda variant, file: json.loads((folder / results[variant].id / file).read_text())


def test_the_labs_are_listed_with_their_questions(user):
    assert tuple(user.json("lab")) == NAMES
    assert "placement" in user.tfrig("lab", "plaecment", status=2).stderr


def test_correctness_shows_three_faults_and_then_none(user, quick_rig):
    codes, read = run_small("correctness", user.runs)
    assert codes == {"three faults": {"duplicate-data", "replicas-differ", "loss-scale"}, "loss-scale fixed": set()}
    assert read("three faults", "error-0.json") != read("three faults", "error-1.json")
    assert read("loss-scale fixed", "error-0.json") == read("loss-scale fixed", "error-1.json")


@pytest.mark.measures_load
def test_placement_shows_every_op_on_one_node_and_then_a_replica_on_each(user, quick_rig):
    codes, read = run_small("placement", user.runs)
    alone, spread = (
        {op["task"] for op in read(variant, "timeline.json")["ops"] if "MatMul" in op["op"]}
        for variant in ("master 0", "device setter")
    )
    assert [name[-1] for name in alone] == ["1"] and sorted(name[-1] for name in spread) == ["1", "2", "3"]
    assert {"not-distributed", "idle-worker"} <= codes["master 0"]
    assert not {"not-distributed", "idle-worker"} & codes["device setter"]


@pytest.mark.measures_load
def test_variables_shows_ops_that_grow_with_the_count_and_then_do_not(user, quick_rig):
    codes, read = run_small("variables", user.runs)
    assert codes["packed"] == set()
    separate, packed = ({row["variables"]: row["ops"] for row in read(v, "times.json")} for v in ("separate", "packed"))
    assert separate[100] - separate[25] >= 5 * 75
    assert packed[25] == packed[40_000] < separate[25]


@pytest.mark.long
@pytest.mark.measures_load
def test_utilization_shows_the_saw_tooth_and_then_the_same_work_without_it(user):
    codes, read = run_small("utilization", user.runs)
    assert "serial-phase" in codes["one process"] - codes["pinned replicas"]
    assert any("Conv" in op for op, _ in read("one process", "measured.json")["ops"])


@pytest.mark.long
@pytest.mark.skipif(not can_isolate(), reason="needs user namespaces")
def test_servers_names_each_fault_and_does_not_hang(user):
    outcome = user.json("lab", "servers")
    statuses = {variant["name"]: variant["result"]["status"] for variant in outcome["variants"]}
    assert statuses == {"three servers": "finished", "a missing task": "failed", "differing specs": "failed"}


def test_gpu_memory_measures_a_gpu_or_invents_nothing(user):
    done = user.tfrig("lab", "gpu-memory", "--json")
    outcome = json.loads(done.stdout)
    if shutil.which("nvidia-smi"):
        assert (outcome["status"], len(outcome["variants"])) == ("finished", 3)
    else:
        assert (outcome["status"], outcome["variants"]) == ("skipped", [])
        assert "each node would be given" in done.stderr and "MiB" not in done.stderr
