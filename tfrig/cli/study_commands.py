"""The commands that run studies on clusters of their own."""

from pathlib import Path

from tfrig.bench.speed import run_benchmark
from tfrig.cli.options import File, Json, ProjectName, json_output


def bench(json: Json = False, project: ProjectName = None, file: File = None) -> None:
    """Measure tfrig beside its peers, on a cluster of its own."""
    with json_output(json) as emit:
        benchmark = run_benchmark(Path("runs"))
        print(benchmark.text())
        emit(benchmark)
