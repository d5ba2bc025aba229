"""Training speed: each contender in turn, on fresh servers, several times over."""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from tfrig.cluster import Cluster
from tfrig.common.errors import TfrigError
from tfrig.common.record import Result
from tfrig.console import say
from tfrig.paths import ASSETS
from tfrig.run import Run
from tfrig.scratch import scratch_cluster
from tfrig.tables import table
from tfrig.training import plan_training

REPEATS = 3


class Row(BaseModel):
    name: str
    examples_per_second: list[float]
    median: float
    ratio_to_stock: float


class Benchmark(BaseModel):
    dataset: str
    versions: dict[str, str]
    rows: list[Row]

    def text(self) -> str:
        rows = [
            [
                row.name,
                f"{row.median:,.0f}",
                f"{min(row.examples_per_second):,.0f} to {max(row.examples_per_second):,.0f}",
                f"{row.ratio_to_stock:.1f}x",
            ]
            for row in self.rows
        ]
        return table((f"mlp on {self.dataset}", "examples/s", "range", "against stock"), rows)


def run_benchmark(runs: Path) -> Benchmark:
    dataset = plan_training({}, None).dataset
    folder = runs.resolve() / f"bench-{time.strftime('%Y%m%d-%H%M%S')}"
    folder.mkdir(parents=True)
    data = folder / "data.npz"
    np.savez(data, x_train=dataset.x_train, y_train=dataset.y_train)
    data.chmod(0o644)
    versions: dict[str, str] = {}

    def finished(run: Run) -> Result:
        with run:
            result = run.wait()
        if result.status != "finished":
            raise TfrigError(f"The benchmark's run in {run.folder} did not finish: {result.error}")
        versions.update(result.versions)
        return result

    def stock(cluster: Cluster) -> float:
        run = cluster.run(ASSETS / "examples/bench/stock.py", f"--data={data}", volumes=[f"{data}:ro"])
        finished(run)
        return float(json.loads((run.folder / "measured.json").read_text())["examples_per_second"])

    contenders: dict[str, Callable[[Cluster], float]] = {
        "ParameterServerStrategy, 1 step a call": stock,
        "tfrig, defaults": lambda cluster: finished(cluster.train()).examples_per_second or 0,
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    try:
        with scratch_cluster("bench", folder) as cluster:
            for repeat in range(REPEATS):
                for name, measure in contenders.items():
                    rates[name].append(measure(cluster))
                    say(f"Round {repeat + 1} of {REPEATS}: {name}: {rates[name][-1]:,.0f} examples/s")
    finally:
        data.unlink()
    medians = [statistics.median(values) for values in rates.values()]
    rows = [
        Row(name=name, examples_per_second=values, median=median, ratio_to_stock=median / medians[0])
        for (name, values), median in zip(rates.items(), medians, strict=True)
    ]
    return Benchmark(dataset=dataset.name, versions=versions, rows=rows)
