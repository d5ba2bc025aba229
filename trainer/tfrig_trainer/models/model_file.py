"""Makes a run's Recipe: loads the user's model file, fits the data to the model, and fills in what it leaves open."""

import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrig.common.errors import InputError
from tfrig.common.job import Training
from tfrig_trainer.models.built_in import built_in_recipe, default_learning_rate
from tfrig_trainer.models.dataset_stream import Stream
from tfrig_trainer.models.examples import Examples, Parts, Shape, flatten_parts
from tfrig_trainer.models.inner_optimizer import has_plain_rate
from tfrig_trainer.models.model_errors import calling_model
from tfrig_trainer.models.recipe import Recipe, loss_name
from tfrig_trainer.models.xla import noting_automatic_choice
from tfrig_trainer.recorder import Recorder

DEFAULT_EPOCHS = 10
#: A Rescaling layer with a smaller factor, such as 1/255, is taken to expect pixels from 0 to 255.
MAX_PIXEL_RESCALING = 0.1


class _Splits(NamedTuple):
    train: Examples
    test: Examples | None
    validation: Examples | None

    def map(self, change: Callable[[Examples], Examples]) -> "_Splits":
        """Return the splits with ``change`` applied to each one that has examples."""
        train = change(self.train)
        test = change(self.test) if self.test else self.test
        validation = change(self.validation) if self.validation else self.validation
        return _Splits(train, test, validation)


def make_recipe(training: Training, recorder: Recorder) -> Recipe:
    """Load the data and build the compiled model: the user's if there is a model file, and else a built-in one."""
    module = _import_model_file(Path(training.model_file)) if training.model_file else None
    if module and training.streams:
        train, test, validation = _open_streams(module, training.settings.data, recorder)
    else:
        train, test, validation = (
            Examples.load(recorder.folder, split, training.data_scales) for split in _Splits._fields
        )
    if train is None:
        raise InputError('build_dataset(path, "train") returned None. Return a tf.data.Dataset.')
    splits = _Splits(train, test, validation)
    if module is None:
        return _recipe_of_built_in(training, splits, recorder.say)
    return _recipe_of_model_file(module, training, splits, recorder)


def _recipe_of_built_in(training: Training, splits: _Splits, say: Callable[[str], None]) -> Recipe:
    assert splits.test is not None
    settings = training.settings
    is_table = training.preparation is not None or not splits.train.has_classes
    rate = settings.learning_rate or default_learning_rate(settings, splits.train, is_table, say)
    recipe = built_in_recipe(settings, splits.train, splits.test, rate, is_table, training.classes)
    return replace(recipe, validation=splits.validation)


def _recipe_of_model_file(module: ModuleType, training: Training, splits: _Splits, recorder: Recorder) -> Recipe:
    with noting_automatic_choice() as automatic:
        model = _build_model(module)
    has_chosen_xla = model.compiled and (model.jit_compile or not any(other is model for other in automatic))
    has_scaled_pixels = set(splits.train.scales) != {1}
    if has_scaled_pixels and _rescales_pixels(model):
        recorder.say("The model has a Rescaling layer, so it is given pixels from 0 to 255.")
        splits = splits.map(lambda examples: replace(examples, scale=1))
    elif has_scaled_pixels:
        recorder.say("Pixels reach the model scaled to between 0 and 1.")
    inputs = InputMapping(model, splits.train, recorder.say)
    splits = splits.map(lambda examples: examples.shaped(inputs.shapes))
    recipe = Recipe(
        model,
        epochs=training.settings.epochs or DEFAULT_EPOCHS,
        learning_rate=None,  # known once the model is compiled
        decays=False,
        train=splits.train,
        test=splits.test,
        validation=splits.validation,
        batch_size=training.settings.worker_batch_size,
        arrange=inputs.arrange,
        jit_compile=bool(model.jit_compile) if has_chosen_xla else None,
    )

    if not recipe.has_call:
        _build_by_train_step(recipe)
    outputs = recipe.first_outputs()  # this also builds a subclassed model
    if not model.weights:
        raise InputError("The model has no weights, so there is nothing to train. Check build_model().")
    recipe = _match_loss_and_labels(recipe, training, outputs, recorder.say)
    learning_rate = _set_learning_rate(model, training, recorder.say)
    return replace(recipe, learning_rate=learning_rate, callbacks=_build_callbacks(module, recorder))


# Calling the file's functions


def _import_model_file(path: Path) -> ModuleType:
    sys.path.append(str(path.parent))  # for its siblings; last, so that none of them hides a library
    sys.argv[1:] = []  # in case it parses arguments
    sys.dont_write_bytecode = True
    name = "user_model" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    with calling_model():
        spec.loader.exec_module(module)
    return module


def _open_streams(module: ModuleType, path: str | None, recorder: Recorder) -> list[Examples | None]:
    """Return the train, test and validation splits from build_dataset(), with None for any that the file lacks."""
    wanted = ["train", "test"]
    if getattr(module, "VALIDATION", False):
        wanted.append("validation")
    datasets = {}
    for split in wanted:
        with calling_model():
            datasets[split] = module.build_dataset(path, split)
    code = getattr(module.build_dataset, "__code__", None)
    if code:
        recorder.timeline.dataset_line = f"{Path(code.co_filename).name}:{code.co_firstlineno}"
    streams: list[Examples | None] = []
    for split in _Splits._fields:
        dataset = datasets.get(split)
        streams.append(None if dataset is None else Stream.open(dataset, split))
    return streams


def _build_model(module: ModuleType) -> Any:
    with calling_model():
        model = module.build_model()
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise InputError(f"build_model() returned a {kind}. Return a Keras 3 model, made with `import keras`.")
    return model


def _build_by_train_step(recipe: Recipe) -> None:
    """Create the weights of a model that has no call(), by tracing its train_step without running it."""
    model = recipe.model
    if not (recipe.has_own_step and model.compiled):
        raise InputError("The model has no call(). Give it one, or else give it a train_step() and compile it.")
    batch = keras.utils.pack_x_y_sample_weight(*recipe.feed(recipe.train, recipe.train.first))
    with calling_model():
        tf.function(model.train_step, autograph=False).get_concrete_function(batch)
    model.built = True


def _build_callbacks(module: ModuleType, recorder: Recorder) -> list[Any]:
    """Return the file's callbacks, and change to the run's cwd/ so that the files which they write are kept."""
    if not hasattr(module, "build_callbacks"):
        return []
    recorder.folder.script_cwd.mkdir(exist_ok=True)
    os.chdir(recorder.folder.script_cwd)
    with calling_model():
        built = module.build_callbacks()
    callbacks = list(built) if isinstance(built, list | tuple) else [built]
    for callback in callbacks:
        if not isinstance(callback, keras.callbacks.Callback):
            raise InputError(f"build_callbacks() gave a {type(callback).__name__}. Return a list of Keras callbacks.")
    return callbacks


def _set_learning_rate(model: Any, training: Training, say: Callable[[str], None]) -> float | None:
    """Apply --learning-rate if it was given. Return the optimizer's rate, or None if it has no single fixed one."""
    given_rate = training.settings.learning_rate
    if not has_plain_rate(model):
        if given_rate:
            raise InputError(
                "The model's optimizer has a learning-rate schedule, or several rates. Leave out --learning-rate."
            )
        return None
    own_rate = float(f"{model.optimizer.learning_rate.numpy():.7g}")  # as it was typed, before float32 rounded it
    if not given_rate:
        return own_rate
    if training.resume and given_rate != own_rate:
        say(f"The learning rate is {given_rate:g}, not the model file's {own_rate:g}. Change it with --learning-rate.")
    model.optimizer.learning_rate = given_rate
    return given_rate


# Fitting the data to the model's inputs


def _rescales_pixels(model: Any) -> bool:
    for layer in model.layers:
        if isinstance(layer, keras.Model) and _rescales_pixels(layer):
            return True
        if isinstance(layer, keras.layers.Rescaling) and tf.reduce_max(layer.scale) < MAX_PIXEL_RESCALING:
            return True
    return False


class InputMapping:
    """The array of x that goes to each input of a model: by name if the data has names, and else by order."""

    def __init__(self, model: Any, train: Examples, say: Callable[[str], None]) -> None:
        """Raise an InputError if the data lacks an input, or has text where the model takes numbers or the reverse."""
        self._inputs = list(getattr(model, "inputs", None) or ())  # a subclassed model has none
        self._structure = _input_structure(model) if self._inputs else None
        if isinstance(self._structure, Mapping):
            names = sorted(self._structure)
        else:
            names = [tensor.name for tensor in self._inputs]
        arrays = flatten_parts(train.x)
        self._array_count = len(arrays)
        #: For each input of the model, the index of its array.
        self._indexes = _match_inputs(names, train, say)
        for name, tensor, index in zip(names, self._inputs, self._indexes, strict=True):
            has_text = arrays[index].dtype.kind in "SO"
            if has_text != (tensor.dtype == "string"):
                kind = "text" if has_text else "numbers"
                raise InputError(
                    f"The model's input {name} takes {tensor.dtype}, and the data has {kind} there. "
                    'For text, use keras.Input(dtype="string") and a layer such as TextVectorization.'
                )

    @property
    def shapes(self) -> list[Shape | None]:
        """The shape that the model takes for each array of x, or None if it declares no input for that array."""
        shapes: list[Shape | None] = [None] * self._array_count
        for index, tensor in zip(self._indexes, self._inputs, strict=True):
            shapes[index] = tuple(tensor.shape[1:])
        return shapes

    def arrange(self, x: Parts) -> Any:
        """Return a batch's x with the structure and the dtypes that the model takes."""
        if not self._inputs:
            if tf.is_tensor(x) and (x.dtype.is_integer or x.dtype.is_bool):
                return tf.cast(x, tf.float32)
            return x
        parts = flatten_parts(x)
        arranged = []
        for index, tensor in zip(self._indexes, self._inputs, strict=True):
            part = parts[index]
            arranged.append(part if part.dtype.is_floating else tf.cast(part, tensor.dtype))
        return tf.nest.pack_sequence_as(self._structure, arranged)


def _input_structure(model: Any) -> Any:
    """Return the model's inputs as it was given them: one tensor, a list or a dict."""
    # A Sequential model has them only in the functional model that it builds:
    # https://github.com/keras-team/keras/blob/master/keras/src/models/sequential.py
    return (getattr(model, "_functional", None) or model).input


def _match_inputs(names: list[str], train: Examples, say: Callable[[str], None]) -> list[int]:
    """Return the index among the arrays of x for each of the model's inputs, which have these names."""
    if not names:
        return []
    data_names = sorted(train.x) if isinstance(train.x, Mapping) else []
    is_single_input = len(data_names) == len(names) == 1  # then the names need not agree
    if not data_names or is_single_input:
        if len(names) != len(flatten_parts(train.x)):
            raise _missing_input_error(names, data_names, train)
        return list(range(len(names)))
    if not set(names) <= set(data_names):
        raise _missing_input_error(names, data_names, train)
    unused = sorted(set(data_names) - set(names))
    if unused:
        say(f"The model has no input called {' or '.join(unused)}, so that part of the data is not used.")
    return [data_names.index(name) for name in names]


def _missing_input_error(names: list[str], data_names: list[str], train: Examples) -> InputError:
    found = f"the inputs {', '.join(data_names)}" if data_names else f"{len(flatten_parts(train.x))} x"
    keys = ", ".join(f"x_train_{name}" for name in names)
    fix = "a dict with those keys as x" if isinstance(train, Stream) else f"{keys} and y_train in a .npz file"
    return InputError(
        f"The model has the inputs {', '.join(names)}, and the data has {found}. Give it {fix}. "
        "keras.Input(name=...) sets the names."
    )


# Fitting the labels to the loss


def _match_loss_and_labels(recipe: Recipe, training: Training, outputs: Any, say: Callable[[str], None]) -> Recipe:
    """Compile the model if it is not compiled, and return the recipe with the labels as its loss takes them."""
    model = recipe.model
    is_compiled = model.compiled and model.optimizer is not None
    if recipe.train.y is None:
        _check_needs_no_labels(recipe)
        if not is_compiled:
            model.compile("adam")
        return recipe
    if not tf.is_tensor(outputs):
        if not is_compiled:
            raise InputError("The model has several outputs, so no loss can be chosen for it. Compile it.")
        return recipe

    width = outputs.shape[-1] if outputs.shape.rank > 1 else 1
    if is_compiled:
        is_classifier = "crossentropy" in loss_name(model)
    else:
        is_classifier = width > 1 or _last_activation(model) == "sigmoid"
    if training.needs_numbering and is_classifier and not _labels_fit(recipe.train, max(2, width)):
        recipe = _number_classes(recipe, training.classes or [], say)
    if not is_compiled:
        _compile_with_defaults(model, width, recipe.train)

    loss = loss_name(model)
    if "categorical" in loss:
        for examples in (recipe.train, recipe.test, recipe.validation):
            if examples and examples.has_classes:
                _check_labels_fit(examples, width)
    needs_one_hot = recipe.train.has_classes and loss.startswith("categorical")
    return replace(recipe, one_hot_classes=width if needs_one_hot else 0)


def _check_needs_no_labels(recipe: Recipe) -> None:
    """Refuse a model that computes no loss of its own, as it must under fit(x)."""
    model = recipe.model
    has_only_added_losses = bool(model.losses) and not getattr(model, "loss", None)
    if not (recipe.has_own_step or recipe.has_own_compute_loss or has_only_added_losses):
        raise InputError(
            "The data has no labels, and the model's loss needs them. Add y_train, which for an autoencoder is "
            "x_train itself, or compute the loss in a train_step(), compute_loss() or add_loss()."
        )


def _labels_fit(examples: Examples, class_count: int) -> bool:
    return bool(0 <= examples.y.min() <= examples.y.max() < class_count)


def _check_labels_fit(examples: Examples, class_count: int) -> None:
    if _labels_fit(examples, class_count):
        return
    fix = "Widen its last layer"
    if examples.y.min() != 0:
        fix += ", or give --task classification to number them from 0"
    raise InputError(
        f"The labels go from {examples.y.min()} to {examples.y.max()}, but the model has outputs for classes 0 to "
        f"{class_count - 1}. {fix}."
    )


def _number_classes(recipe: Recipe, classes: list[str], say: Callable[[str], None]) -> Recipe:
    """Return the recipe with each integer label replaced by its index in the sorted ``classes``."""
    values = np.array(classes, np.int64)
    say(f"For the loss, the labels {classes[0]} to {classes[-1]} become the classes 0 to {len(classes) - 1}.")
    splits = _Splits(recipe.train, recipe.test, recipe.validation)
    splits = splits.map(lambda examples: replace(examples, y=np.searchsorted(values, examples.y).astype(np.int32)))
    return replace(recipe, train=splits.train, test=splits.test, validation=splits.validation)


def _last_activation(model: Any) -> str:
    """Return the name of the last layer's activation. For a layer such as Softmax, that is its class's name."""
    last = model
    while getattr(last, "layers", None):
        last = last.layers[-1]
    activation = getattr(last, "activation", None)
    return str(getattr(activation, "__name__", type(last).__name__.lower()))


def _compile_with_defaults(model: Any, width: int, train: Examples) -> None:
    """Compile with Adam and, unless the model has a loss, the one that the labels and the last activation call for."""
    activation = _last_activation(model)
    metric = "accuracy"
    if train.has_classes and width > 1:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=activation != "softmax")
    elif train.has_classes and activation == "sigmoid":
        loss = keras.losses.BinaryCrossentropy()
    elif activation == "softmax":
        loss = keras.losses.CategoricalCrossentropy()
    else:
        loss = "mse"
        metric = "mae"
    model.compile("adam", getattr(model, "loss", None) or loss, metrics=[metric])
