"""Running one contender once, on fresh servers."""

import io
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from tfrig.api.cluster import Cluster
from tfrig.api.run import Run
from tfrig.common.errors import TfrigError
from tfrig.common.folder import RunFolder
from tfrig.common.timeline import Timeline
from tfrig.host.paths import ASSETS
from tfrig.runs.explain import Explained
from tfrig.runs.folders import read_document
from tfrig.studies.bench.contenders import ACCURACY, LIMIT, RACE_EPOCHS, Contender
from tfrig.studies.bench.results import Trial
from tfrig.studies.study import Study

SCRIPTS = ASSETS / "examples" / "bench"
#: Many times what any run of the benchmark takes.
RUN_SECONDS = 1800


def finish(run: Run) -> Explained:
    """Wait in silence. The run's folder keeps its logs and report, but not its weights."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        try:
            result = run.wait(RUN_SECONDS)
        except TimeoutError as error:
            raise TfrigError(f"{error} See the logs in {run.folder}.") from None
    folder = RunFolder(run.folder)
    if result.status != "finished":
        raise TfrigError(f"A run of the benchmark did not finish: {result.error or result.status} See {run.folder}.")
    shutil.rmtree(folder.checkpoints, ignore_errors=True)
    folder.model.unlink(missing_ok=True)
    return result, read_document(folder.timeline, Timeline)


def measured(run: Run) -> Any:
    """What a script reported."""
    finish(run)
    return json.loads((run.folder / "measured.json").read_bytes())


class Track:
    def __init__(self, study: Study, cluster: Cluster) -> None:
        """Makes a first, short run, which starts the cluster and shows what it runs on."""
        self._data, self._cluster = study.mnist, cluster
        self._races = study.dataset == "mnist"  # on the sample, nobody reaches the accuracies
        self._enough_epochs: dict[Contender, float] = {}
        self.first, _ = finish(cluster.train(data=self._data, epochs=1))
        self.cpus = sorted({cpu for node in self.first.nodes for cpu in node.cpus or range(os.cpu_count() or 1)})
        self.worker_cpus = [node.cpus or self.cpus for node in self.first.nodes if node.role == "worker"]

    def run(self, contender: Contender) -> tuple[Trial, bool]:
        """Its last trial, and whether that won a race. A race begins one epoch below its last length."""
        racing = contender.epochs is None and self._races
        lengths: Sequence[float] = [RACE_EPOCHS[0] if contender.epochs is None else contender.epochs]
        if racing:
            lengths = [epochs for epochs in RACE_EPOCHS if epochs >= self._enough_epochs.get(contender, 0) - 1]
        accuracy = ACCURACY[contender.model] if racing else 0
        trial = (self._run_peer if contender.script else self._run_own)(contender, lengths, accuracy)
        self._enough_epochs[contender] = trial.epochs
        if contender.name == LIMIT:
            trial.examples *= len(self.cpus)
        return trial, racing and trial.accuracy >= accuracy

    def _run_own(self, contender: Contender, lengths: Sequence[float], accuracy: float) -> Trial:
        for epochs in lengths:
            run = self._cluster.train(
                model=contender.model,
                data=self._data,
                epochs=math.ceil(epochs) or None,
                learning_rate=contender.learning_rate,
                mode=contender.mode,
                local_steps=contender.steps_per_call,
            )
            result, _ = finish(run)
            if (result.test_accuracy or 0) >= accuracy:
                break
        figures = {"examples": result.examples, "seconds": result.train_seconds, "accuracy": result.test_accuracy}
        return Trial.model_validate(figures | {"epochs": result.config["epochs"]})

    def rate(self, peer: Contender, epochs: float, profile: bool) -> tuple[float, float]:
        """Its examples/s, and the share of the CPUs' time that profiling took."""
        result, timeline = finish(run := self._start_peer(peer, self._flags(peer, [epochs], 0), profile))
        trial = Trial.model_validate_json((run.folder / "measured.json").read_bytes())
        share = sum(timeline.profile.cost_seconds.values()) / (result.train_seconds or math.inf) / len(self.cpus)
        return trial.examples / trial.seconds, share

    def _run_peer(self, contender: Contender, lengths: Sequence[float], accuracy: float) -> Trial:
        flags = self._flags(contender, lengths, accuracy)
        if contender.on == "host":
            return self._run_on_host(SCRIPTS / f"{contender.script}.py", flags)
        return Trial.model_validate(measured(self._start_peer(contender, flags, profile=False)))

    def _flags(self, contender: Contender, lengths: Sequence[float], accuracy: float) -> list[str]:
        return [
            f"--data={self._data}",
            f"--model={contender.model}",
            f"--learning-rate={contender.learning_rate}",
            f"--steps-per-call={contender.steps_per_call or 1}",
            f"--accuracy={accuracy}",
            *["--xla"] * contender.xla,
            *["--epochs", *map(str, lengths)],
        ]

    def _start_peer(self, contender: Contender, flags: list[str], profile: bool) -> Run:
        keras = 2 if contender.on == "workers" else 3  # Keras 3's fit fails under MultiWorkerMirroredStrategy
        script, volumes = SCRIPTS / f"{contender.script}.py", [f"{self._data}:ro"]
        return self._cluster.run(script, *flags, on=contender.on, keras=keras, volumes=volumes, profile=profile)

    def _run_on_host(self, script: Path, flags: list[str]) -> Trial:
        """PyTorch is in no image, so it runs where tfrig does, pinned to the workers' CPUs."""
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {
                "TFRIG_RUN_DIR": folder,
                "RANK_CPUS": json.dumps(self.worker_cpus),
                "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            }
            run_quietly([sys.executable, str(script), *flags], Path(folder), environment)
            return Trial.model_validate_json(Path(folder, "measured.json").read_bytes())


def run_quietly(command: list[str], folder: Path, environment: dict[str, str] | None = None) -> None:
    try:
        subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=RUN_SECONDS, check=True)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        last_lines = "\n".join((error.stderr or b"").decode(errors="replace").strip().splitlines()[-5:])
        raise TfrigError(f"A step of the benchmark failed: {error}\n{last_lines}") from None
