"""`tfrig sweep` on real containers. `make forecast` runs the measurement of its forecast."""

import json
import os
from pathlib import Path

import pytest

from faulty_scripts import record
from rig import SCRIPTS
from tfrig.common.run_folder import RunFolder
from tfrig.findings.speedup import summarise
from tfrig.findings.view import View
from tfrig.runs.explain import explain

SCRIPT = SCRIPTS / "scaling.py"


def test_an_endless_script_is_measured_alone_and_on_a_cluster_and_forecast_beyond(docker_rig):
    rig = docker_rig
    rig.cluster(workers=2, ps=1).up()
    runs_before = set(rig.runs.glob("2*"))
    done = rig.tfrig(
        "sweep", "--json", "--on", "workers", "--workers", "2,64", "--stop-after", 3, SCRIPT, "--", "fixed"
    )
    sweep = json.loads(done.stdout)
    rows = {row["workers"]: row for row in sweep["rows"]}
    assert {workers: row["measured"] for workers, row in rows.items()} == {0: True, 1: True, 2: True, 64: False}, (
        done.stderr
    )
    for row in rows.values():
        assert row["examples_per_second"] == pytest.approx(256 * row["steps_per_second"], rel=0.03)
        assert row["speedup"] == pytest.approx(row["examples_per_second"] / rows[0]["examples_per_second"])
    assert "global batch is fixed" in done.stderr
    assert "With 64 workers, the bottleneck is all-reduce latency" in done.stderr
    assert sweep["recommendation"] in done.stderr

    results = [explain(RunFolder(folder))[0] for folder in set(rig.runs.glob("2*")) - runs_before]
    assert [result.status for result in results] == ["finished"] * 3
    assert len({len(node.cpus) for result in results for node in result.nodes if node.role == "worker"}) == 1
    assert [len(rig.containers(role)) for role in ("worker", "ps")] == [2, 1]


@pytest.mark.measurement
@pytest.mark.measures_load
@pytest.mark.parametrize("link", [None, "100mbit"])
@pytest.mark.parametrize("on", ["chief", "workers"])
def test_4_and_6_throttled_workers_are_forecast_from_1_and_2(own_rig, on, link):
    own_rig.file.write_text(own_rig.original.replace("    scale:", "    cpus: 0.15\n    scale:"))
    runs = []
    for workers in (6, 4, 2, 1):  # downwards, since a throttled node takes long to start
        cluster = own_rig.cluster(workers=workers, ps=1 if on == "chief" else 0)
        run = cluster.run(SCRIPT, on=on, link=link, stop_after_seconds=12)
        assert run.wait().status == "finished"
        runs.insert(0, View(*explain(RunFolder(run.folder))))
    if kept := os.environ.get("TFRIG_TEST_RECORD"):
        for workers, run in zip((1, 2, 4, 6), runs, strict=True):
            record(own_rig.runs / run.result.id, Path(kept, f"scaling_{on}_{link}_{workers}.json.gz"))
    rows = summarise(None, runs[:2], [4, 6], ps=runs[0].result.config["ps"]).rows[-2:]
    ratios = [row.examples_per_second / run.result.examples_per_second for row, run in zip(rows, runs[2:], strict=True)]
    speeds = [round(run.result.examples_per_second) for run in runs]
    print(f"\nFORECAST {on}, {link}: measured {speeds}, forecast over measured {ratios}")
    assert ratios == pytest.approx([1, 1], rel=0.2)
