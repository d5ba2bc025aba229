"""The benchmark runs and measures what it names. No time is asserted."""

import json

import pytest

from tfrig.data import sample_file
from tfrig.studies.bench import results
from tfrig.studies.bench.contenders import CONTENDERS
from tfrig.studies.bench.rounds import run_benchmark


@pytest.mark.long
@pytest.mark.measures_load  # its 16 workers would starve any other test
def test_every_contender_and_cost_gets_a_figure(needs_docker, own_rig, monkeypatch):
    monkeypatch.setenv("TFRIG_DATA", str(sample_file()))
    own_rig.folder.chmod(0o755)
    benchmark = run_benchmark(own_rig.runs, everything=True, rounds=1)
    assert benchmark.failures == []
    names = {(row.model, row.name) for row in benchmark.rows}
    assert names >= {(contender.model, contender.name) for contender in CONTENDERS if contender.on != "host"}
    for row in benchmark.rows:
        assert row.examples_per_second.median > 0 and row.seconds_to_accuracy.median is None, row
        assert row.accuracy[0] > 0.5 or row.epochs[0] < 1, f"it did not learn: {row}"
    wanted = {results.FIRST_STEP, results.UP.format(16), results.DELAYED, results.LINK, results.LARGE_EXCHANGE}
    assert (
        wanted | {results.EXCHANGE_COST.format("ps", 16), results.ONE_EPOCH, results.IMPORTS} < benchmark.figures.keys()
    )
    assert all(figure.median > 0 for figure in benchmark.figures.values())
    (folder,) = own_rig.runs.iterdir()
    assert json.loads((folder / "benchmark.json").read_text())["versions"]["tensorflow"]
    assert (folder / "benchmark.png").read_bytes().startswith(b"\x89PNG")
