"""Checking a training job on the host, before any node is touched, and laying it out for the trainer."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tfrig.common import checkpoint
from tfrig.common.checkpoint import Checkpoint
from tfrig.common.errors import InputError
from tfrig.common.folder import RunFolder
from tfrig.common.job import Job, Training, TrainSettings
from tfrig.console import say
from tfrig.data import Dataset, load_dataset
from tfrig.runtime import Needs


@dataclass(frozen=True)
class TrainingPlan:
    settings: TrainSettings
    dataset: Dataset
    start: Checkpoint | None = None
    resumed: RunFolder | None = None

    def needs(self) -> Needs:
        return Needs()

    def lay_out(self, job: Job, folder: RunFolder, code: str | None) -> None:
        for name in ("x_train", "y_train", "x_test", "y_test"):
            np.save(folder.array(name), getattr(self.dataset, name))
        job.result.dataset = self.dataset.name
        if self.start and self.resumed:
            checkpoint.save(folder.checkpoints, self.start)
            job.result.config["resumed_from"] = self.resumed.path.name
            job.result.config["resumed_examples"] = self.start.header.examples
        job.training = Training(
            settings=self.settings,
            data_sha256=self.dataset.sha256,
            data_scale=self.dataset.scale,
            resume=self.start is not None,
        )


def plan_training(given: dict[str, Any], resume: RunFolder | None) -> TrainingPlan:
    """``given`` are the fields of TrainSettings that the user named."""
    if isinstance(steps := given.get("local_steps"), str):
        if steps != "auto":
            raise InputError(f"--local-steps is {steps!r}. Give a whole number, or auto.")
        given = given | {"local_steps": None}
    if resume is None:
        settings = replace(TrainSettings(data=os.environ.get("TFRIG_DATA") or None), **given)
        return TrainingPlan(*_with_data(settings))
    start = checkpoint.load_newest(resume.checkpoints, say)
    saved = start.header.settings
    for name in ("worker_batch_size", "seed"):
        if given.get(name, getattr(saved, name)) != getattr(saved, name):
            raise InputError(
                f"Run {resume.path.name} has {name} {getattr(saved, name)}, which sets the order of its examples. "
                "Leave that flag out to resume it."
            )
    settings, dataset = _with_data(replace(saved, **given))
    if dataset.sha256 != start.header.data_sha256:
        raise InputError(
            f"Run {resume.path.name} trained on other data than {settings.data or dataset.name} holds now. "
            "Pass the same data with --data, or start a new run."
        )
    if (settings.epochs or 0) < start.header.position.next_epoch:
        raise InputError(f"Run {resume.path.name} is past epoch {settings.epochs} already. Raise --epochs.")
    return TrainingPlan(settings, dataset, start, resume)


def _with_data(settings: TrainSettings) -> tuple[TrainSettings, Dataset]:
    path = Path(settings.data).expanduser() if settings.data else None
    dataset = load_dataset(path)
    return replace(settings, data=str(path.resolve()) if path else None), dataset
