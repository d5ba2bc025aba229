"""Checking a training job on the host, before any node is touched, and laying it out for the trainer."""

import importlib.util
import os
import re
import reprlib
import shutil
import symtable
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from traceback import format_exception_only
from typing import Any

import numpy as np

from tfrig.common import checkpoint
from tfrig.common.checkpoint import Checkpoint, Header, LossHistory
from tfrig.common.errors import InputError
from tfrig.common.job import BUILT_IN_MODELS, Job, Training, TrainSettings
from tfrig.common.run_folder import RunFolder, write_json
from tfrig.common.text import listed
from tfrig.data import DataChangedError, DataOptions, Dataset, ModelKind, read_dataset, reread_dataset
from tfrig.host.console import say, say_if_slow
from tfrig.host.paths import escape_bytes, given, real_path, require_utf8, unescape_bytes, user_path
from tfrig.options import TrainOptions
from tfrig.plan.request import Mount, NodePaths, RunRequest
from tfrig.plan.user_folders import files_named_in

_REPEATABLE = ("drop", "categorical", "missing")


@dataclass(frozen=True)
class TrainingPlan:
    """A training run whose settings have been checked and whose data has been read."""

    settings: TrainSettings
    dataset: Dataset | None  # None where the model file's build_dataset() reads it on the workers
    start: Checkpoint | None = None  # from the run that is resumed
    resumed: RunFolder | None = None

    @property
    def model_file(self) -> Path | None:
        return None if self.settings.model in BUILT_IN_MODELS else Path(self.settings.model)

    @property
    def data_name(self) -> str:
        return self.dataset.name if self.dataset else Path(self.settings.data or "build_dataset()").name

    @property
    def data_sha256(self) -> str:
        return self.dataset.sha256 if self.dataset else ""

    def request(self) -> RunRequest:
        streamed = None if self.dataset else self.settings.data
        volumes = (Mount(Path(streamed), streamed, is_whole=True),) if streamed else ()
        if not self.model_file:
            return RunRequest(volumes=volumes)
        folder = self.model_file.parent
        return RunRequest(folder, named=(self.model_file, *files_named_in(self.model_file, folder)), volumes=volumes)

    def lay_out(self, job: Job, folder: RunFolder, paths: NodePaths) -> None:
        """Describe the training in the job, and put the data and any checkpoint in the run's folder."""
        data = self.dataset
        if data:
            with say_if_slow(f"Preparing {data.name} for the trainer."):
                _save_dataset(data, folder)
        job.result.dataset = self.data_name
        if self.start and self.resumed:
            with say_if_slow(f"Copying the checkpoint of run {self.resumed.path.name}."):
                checkpoint.save(folder.checkpoints, self.start)
                if self.resumed.script_cwd.is_dir():  # the callbacks go on with their files
                    shutil.copytree(self.resumed.script_cwd, folder.script_cwd, symlinks=True, dirs_exist_ok=True)
            say(f"Resuming run {self.resumed.path.name} after its first {self.start.header.examples:,} examples.")
            job.result.config["resumed_from"] = escape_bytes(self.resumed.path.name)
            job.result.config["resumed_examples"] = self.start.header.examples
        job.training = Training(
            settings=self.settings,
            data_sha256=self.data_sha256,
            data_scales=data.scales if data else {},
            classes=data.classes if data else None,
            needs_numbering=bool(data and data.needs_numbering),
            preparation=data.preparation if data else None,
            model_file=f"{paths.code}/{self.model_file.name}" if self.model_file else None,
            streams=self.dataset is None,
            resume=self.start is not None,
        )


def _save_dataset(dataset: Dataset, folder: RunFolder) -> None:
    for split_name, split in dataset.splits.items():
        arrays = {f"x{position}": x for position, x in enumerate(split.xs)} | {"y": split.y, "w": split.weights}
        for name, array in arrays.items():
            if array is not None:
                np.save(folder.array(f"{name}_{split_name}"), array)
    if dataset.preparation:
        write_json(folder.table, dataset.preparation, indent=2)


def named_settings(options: TrainOptions) -> dict[str, Any]:
    """Return the options that the user gave and for which TrainSettings has a field."""
    values = {field.name: options.get(field.name) for field in fields(TrainSettings)}
    values["model"] = given("--model", options["model"])
    values["data"] = given("--data", options["data"])
    return {name: value for name, value in values.items() if value is not None}


def plan_training(named: dict[str, Any], resume: RunFolder | None) -> TrainingPlan:
    """Check the settings and read the data. Settings that are not ``named`` are the resumed run's, or the defaults."""
    named = _parse_settings(named)
    if resume:
        return _plan_resumed(named, resume)
    defaults = TrainSettings(data=os.environ.get("TFRIG_DATA") or None)
    return _plan(replace(defaults, **named))


def _parse_settings(named: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in the types that TrainSettings stores."""
    parsed = dict(named)
    steps = named.get("local_steps")
    if isinstance(steps, str):
        if not re.fullmatch(r"auto|-?\d{1,20}", steps):
            raise InputError(f"--local-steps is {reprlib.repr(steps)}. Give a whole number up to 1000000, or auto.")
        parsed["local_steps"] = None if steps == "auto" else int(steps)
    if "label" in named:
        parsed["label"] = str(named["label"])
        require_utf8("--label", parsed["label"])
    for name in _REPEATABLE:
        if name in named:
            parsed[name] = _repeated(f"--{name}", named[name])
    return parsed


def _plan_resumed(named: dict[str, Any], resume: RunFolder) -> TrainingPlan:
    """Plan a run that goes on from another's newest checkpoint. It must see the same examples in the same order."""
    run_id = resume.path.name
    with say_if_slow(f"Reading the checkpoint of run {run_id}."):
        start = checkpoint.load_newest(resume.checkpoints, say)
    saved = start.header.settings
    if saved.data:
        saved = replace(saved, data=unescape_bytes(saved.data))
    for name in ("worker_batch_size", "seed", "validation_split"):
        if name in named and named[name] != getattr(saved, name):
            raise InputError(
                f"Run {run_id} has {name} {getattr(saved, name)}, which sets the order of its examples. "
                "That cannot change: leave the flag out to resume the run."
            )

    settings = replace(saved, **named)
    try:
        plan = _plan(settings, start.header)
    except DataChangedError as error:
        names = ("label", "task", *_REPEATABLE)
        if flags := [f"--{name}" for name in names if getattr(settings, name) != getattr(saved, name)]:
            raise InputError(
                f"Run {run_id} read its data with a different {listed(flags)}. "
                "Leave that out to resume it, or start a new run."
            ) from None
        raise InputError(
            f"The data in {error.source} is not the data that run {run_id} trained on. "
            "Pass the same data with --data, or start a new run."
        ) from None

    # The examples of an epoch that has begun may have been assigned as far as the saved run was to go.
    epochs_assigned = min(start.header.position.next_epoch, saved.epochs or 0)
    if (plan.settings.epochs or 0) < epochs_assigned:
        raise InputError(f"Run {run_id} is past epoch {plan.settings.epochs} already. Raise --epochs.")
    if "merge" in named or plan.settings.learning_rate != saved.learning_rate:
        # Forget the losses seen so far, so that an outer momentum that they switched off gets another try.
        start = replace(start, header=start.header.model_copy(update={"losses": LossHistory()}))
    return replace(plan, start=start, resumed=resume)


def _repeated(flag: str, values: Any) -> tuple[str, ...]:
    """Return the values of a repeatable flag as strings. From Python, one value needs no list."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    strings = tuple(dict.fromkeys(map(str, values)))
    for value in strings:
        require_utf8(flag, value)
        if not value.strip():
            raise InputError(f"{flag} is empty. Give it a value, or leave it out.")
    return strings


def _plan(settings: TrainSettings, resumed: Header | None = None) -> TrainingPlan:
    """Read the data, and make the paths absolute so that the run can be resumed from any folder."""
    data = user_path(settings.data) if settings.data else None
    settings = replace(settings, data=escape_bytes(str(real_path(data))) if data else None)
    if settings.model not in BUILT_IN_MODELS:
        model = user_path(settings.model)
        settings = replace(settings, model=str(real_path(model)))
        require_utf8("The path", settings.model)
        if "build_dataset" in _names_in_model_file(model):
            if data and not data.exists():
                raise InputError(f"There is no {data}. Check the path given to --data.")
            require_utf8("The path", real_path(data) if data else "")
            _refuse_flags_for_arrays(settings)
            if resumed and resumed.data_sha256:  # the run trained on arrays, and its model file now streams
                raise DataChangedError(settings.data or "build_dataset()")
            return TrainingPlan(settings, None)
    options = _data_options(settings)
    with say_if_slow(f"Reading {settings.data or 'the data'}."):
        if resumed:
            dataset = reread_dataset(data, options, resumed.data_rules, resumed.data_sha256)
        else:
            dataset = read_dataset(data, options)
    if dataset.note:
        say(dataset.note)
    return TrainingPlan(settings, dataset)


def _data_options(settings: TrainSettings) -> DataOptions:
    return DataOptions(
        label=settings.label,
        task=settings.task,
        drop=settings.drop,
        categorical=settings.categorical,
        missing=settings.missing,
        validation_split=settings.validation_split,
        model_kind=ModelKind.BUILT_IN if settings.model in BUILT_IN_MODELS else ModelKind.OWN,
    )


def _refuse_flags_for_arrays(settings: TrainSettings) -> None:
    """Raise InputError for a flag that cannot apply to a model file's build_dataset()."""
    flags = _data_options(settings).table_flags()
    if settings.task:
        flags.append("--task")
    if flags:
        raise InputError(f"The model file's build_dataset() gives the examples and labels. Leave out {listed(flags)}.")
    if settings.validation_split:
        raise InputError(
            "--validation-split does not work with build_dataset(). Set VALIDATION = True in the model file, and have "
            'build_dataset(path, "validation") return the validation data.'
        )


def _names_in_model_file(path: Path) -> set[str]:
    """Return the names that the file defines at its top level, without running it."""
    if not path.is_file():
        raise InputError(f"There is no model file {path}. Check the path given to --model.")
    try:
        source = importlib.util.decode_source(path.read_bytes())
        symbols = symtable.symtable(source, str(path), "exec").get_symbols()
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python:\n{''.join(format_exception_only(error)).rstrip()}") from None
    names = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    if "build_model" not in names and "import *" not in source:
        raise InputError(f"{path} defines no build_model(). Add that function, returning a Keras model.")
    return names
