"""A user's model file: loading it, filling in what it leaves open, and showing its errors as theirs."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from tfrig.common.errors import InputError, TfrigError
from tfrig.common.job import Training
from tfrig_trainer.model.built_in import built_in_recipe, starting_rate
from tfrig_trainer.model.examples import Examples
from tfrig_trainer.model.inputs import Inputs
from tfrig_trainer.model.losses import fit_labels
from tfrig_trainer.model.recipe import Recipe
from tfrig_trainer.model.stream import Stream
from tfrig_trainer.record.channel import Interrupted
from tfrig_trainer.record.recorder import Recorder

DEFAULT_EPOCHS = 10
_SPLITS = ("train", "test", "validation")


def make_recipe(training: Training, recorder: Recorder) -> Recipe:
    settings = training.settings
    module = _import(Path(training.model_file)) if training.model_file else None
    if module and training.streams:
        splits = _open_streams(module, settings.data, recorder)
    else:
        splits = [Examples.load(recorder.folder, split, training.data_scales) for split in _SPLITS]
    train, test, validation = splits
    if train is None:
        raise InputError('build_dataset(path, "train") returned None. Return a tf.data.Dataset.')
    if module is None:
        assert test is not None
        is_table = training.preparation is not None or not train.has_classes
        rate = settings.learning_rate or starting_rate(settings, train, is_table, recorder.say)
        return replace(built_in_recipe(settings, train, test, rate, is_table, training.classes), validation=validation)

    model = module.build_model()
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise InputError(f"build_model() returned a {kind}. Return a Keras 3 model, made with `import keras`.")
    if set(train.scales) != {1} and _rescales_pixels(model):
        recorder.say("The model has a Rescaling layer, so it is given pixels from 0 to 255.")
        splits = [examples and replace(examples, scale=1) for examples in splits]
    elif set(train.scales) != {1}:
        recorder.say("Pixels reach the model scaled to between 0 and 1.")
    inputs = Inputs(model, train, recorder.say)
    train, test, validation = (examples and examples.shaped(inputs.shapes) for examples in splits)
    assert train is not None
    epochs = settings.epochs or DEFAULT_EPOCHS
    recipe = Recipe(model, epochs, None, False, train, test, validation=validation, arrange=inputs.arrange)
    outputs = recipe.first_outputs()
    if not model.weights:
        raise InputError("The model has no weights, so there is nothing to train. Check build_model().")
    recipe = fit_labels(recipe, training, outputs, recorder.say)
    keras.saving.serialize_keras_object(model)  # a model that cannot be saved should fail now, not after training
    learning_rate = _learning_rate(model, training, recorder)
    return replace(recipe, learning_rate=learning_rate, callbacks=_build_callbacks(module, recorder))


def _open_streams(module: ModuleType, path: str | None, recorder: Recorder) -> list[Examples | None]:
    asked = _SPLITS if getattr(module, "VALIDATION", False) else _SPLITS[:2]
    datasets = {split: module.build_dataset(path, split) for split in asked}
    if code := getattr(module.build_dataset, "__code__", None):
        recorder.timeline.dataset_line = f"{Path(code.co_filename).name}:{code.co_firstlineno}"
    return [None if datasets.get(split) is None else Stream.open(datasets[split], split) for split in _SPLITS]


def _build_callbacks(module: ModuleType, recorder: Recorder) -> list[Any]:
    """They work in the run's cwd/, since nothing else that the trainer writes outlasts it."""
    if not hasattr(module, "build_callbacks"):
        return []
    recorder.folder.script_cwd.mkdir(exist_ok=True)
    os.chdir(recorder.folder.script_cwd)
    built = module.build_callbacks()
    callbacks = list(built) if isinstance(built, list | tuple) else [built]
    for callback in callbacks:
        if not isinstance(callback, keras.callbacks.Callback):
            raise InputError(f"build_callbacks() gave a {type(callback).__name__}. Return a list of Keras callbacks.")
    return callbacks


def _learning_rate(model: Any, training: Training, recorder: Recorder) -> float | None:
    settings = training.settings
    scheduled = isinstance(model.optimizer.get_config().get("learning_rate"), dict)
    if settings.learning_rate and scheduled:
        raise InputError("The model's optimizer has a learning-rate schedule. Leave out --learning-rate.")
    learning_rate = None if scheduled else float(f"{model.optimizer.learning_rate.numpy():.7g}")
    if settings.learning_rate:
        if training.resume and settings.learning_rate != learning_rate:
            recorder.say(
                f"The learning rate is {settings.learning_rate:g}, not the model file's {learning_rate:g}. "
                "--learning-rate sets it."
            )
        model.optimizer.learning_rate = learning_rate = settings.learning_rate
    return learning_rate


@contextmanager
def blaming_user(training: Training) -> Iterator[None]:
    """Turn an error that a user's model causes into one that shows their lines, and none of ours or Keras's."""
    try:
        yield
    except (TfrigError, Interrupted):
        raise
    except (Exception, SystemExit) as error:
        if training.model_file is None:
            raise
        traceback.print_exc()  # all of it, in the trainer's log
        folder, theirs = Path(training.model_file).parent, Path(training.settings.model)
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if Path(frame.filename).is_relative_to(folder)
            and not {"site-packages", "tfrig_trainer"} & set(Path(frame.filename).parts)
        ]
        text = "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)]).rstrip()
        text = text.replace(f'"{folder}/', f'"{theirs.parent}/').replace("\x1b[1m", "").replace("\x1b[0m", "")
        raise InputError(f"The model in {theirs.name} failed:\n{text}") from None


def _import(path: Path) -> ModuleType:
    sys.path.append(str(path.parent))  # for its siblings; last, so that none of them hides a library
    sys.argv[1:] = []
    sys.dont_write_bytecode = True
    name = path.stem if path.stem not in sys.modules else "user_model"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _rescales_pixels(model: Any) -> bool:
    return any(
        _rescales_pixels(layer)
        if isinstance(layer, keras.Model)
        else isinstance(layer, keras.layers.Rescaling) and bool(tf.reduce_max(layer.scale) < 0.1)
        for layer in model.layers
    )
