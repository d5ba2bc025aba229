"""Training speed: each contender in turn, on fresh servers, several times over."""

import io
import json
import os
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median

from pydantic import BaseModel

from tfrig.common.errors import TfrigError
from tfrig.common.folder import RunFolder
from tfrig.common.record import Result
from tfrig.common.timeline import Timeline
from tfrig.console import say
from tfrig.explain import explain
from tfrig.paths import ASSETS
from tfrig.run import Run
from tfrig.scratch import Scratch, Study
from tfrig.tables import table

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
    #: CPU time spent on sampling in tfrig's runs, as a share of all that their CPUs had.
    sampling_share: float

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
        return table((f"mlp on {self.dataset}", "examples/s", "range", "against stock"), rows) + (
            f"\nSampling took {self.sampling_share:.2%} of the CPUs' time."
        )


def run_benchmark(runs: Path) -> Benchmark:
    versions: dict[str, str] = {}
    stock_rates, own_rates, sampling_shares = [], [], []

    def finished(run: Run) -> Result:
        with redirect_stdout(io.StringIO()):  # a peer's output is in its run's logs
            result = run.wait()
        if result.status != "finished":
            raise TfrigError(f"The benchmark's run in {run.folder} did not finish: {result.error}")
        versions.update(result.versions)
        return result

    with Study(runs, "bench") as study, Scratch("bench", study.folder) as scratch:
        data = study.mnist
        for repeat in range(1, REPEATS + 1):
            run = scratch.cluster().run(ASSETS / "examples/bench/stock.py", f"--data={data}", volumes=[f"{data}:ro"])
            finished(run)
            stock_rates.append(json.loads((run.folder / "measured.json").read_text())["examples_per_second"])
            run = scratch.cluster().train(data=data)
            own_rates.append(finished(run).examples_per_second or 0)
            sampling_shares.append(_sampling_share(*explain(RunFolder(run.folder))))
            say(f"Round {repeat} of {REPEATS}: stock {stock_rates[-1]:,.0f}, tfrig {own_rates[-1]:,.0f} examples/s")
    rows = [
        Row(
            name=name,
            examples_per_second=rates,
            median=median(rates),
            ratio_to_stock=median(rates) / median(stock_rates),
        )
        for name, rates in (("ParameterServerStrategy, 1 step a call", stock_rates), ("tfrig, defaults", own_rates))
    ]
    return Benchmark(dataset=study.dataset or "", versions=versions, rows=rows, sampling_share=median(sampling_shares))


def _sampling_share(result: Result, timeline: Timeline) -> float:
    """Measured directly: a run with sampling and one without would differ by far more from noise alone."""
    cpus = {cpu for node in result.nodes for cpu in node.cpus or ()}
    return sum(timeline.sampling_seconds.values()) / timeline.phases[-1].end / (len(cpus) or os.cpu_count() or 1)
