"""Saves the trained model. One that was trained on a table gets the table's preprocessing as its first layers."""

import logging
import shutil
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from tfrig.common.errors import TfrigError
from tfrig.common.run_folder import RunFolder, replacing
from tfrig.common.table_preparation import NumberColumn, Preparation
from tfrig_trainer.models.model_errors import calling_model
from tfrig_trainer.models.recipe import Recipe

log = logging.getLogger(__name__)


class ModelSaver:
    """A writer of model.keras, or of only the weights if Keras cannot serialize the model, which it says at once."""

    def __init__(self, recipe: Recipe, preparation: Preparation | None, say: Callable[[str], None]) -> None:
        self._recipe = recipe
        self._preparation = preparation if recipe.has_call else None
        self._is_serializable = _is_serializable(recipe.model)
        if not self._is_serializable:
            say(
                "Keras cannot save this whole model, since it or a layer lacks get_config(). "
                "Its weights will be in model.weights.h5, for build_model().load_weights()."
            )

    @cached_property
    def whole_model(self) -> Any:
        """The model that takes rows as the data file has them. It shares its weights with the one that is trained."""
        if not self._preparation:
            return self._recipe.model
        return with_preparation(self._recipe.model, self._preparation, self._recipe.train.x.shape[1:])

    def save(self, folder: RunFolder) -> None:
        if self._is_serializable:
            _save_atomically(folder.model, self.whole_model.save)
        else:
            _save_atomically(folder.model_weights, self._recipe.model.save_weights)


def _is_serializable(model: Any) -> bool:
    with calling_model():
        try:
            keras.saving.serialize_keras_object(model)
        except (NotImplementedError, TypeError):  # the second is for a config that holds an object without one
            log.debug("Keras cannot serialize the model", exc_info=True)
            return False
    return True


def _save_atomically(path: Path, save: Callable[[Path], None]) -> None:
    """Have ``save`` write a file that appears at ``path`` only once it is whole."""
    # Keras chooses the format by the file's suffix, so it writes under the final name in a scratch folder:
    # https://github.com/keras-team/keras/blob/master/keras/src/saving/saving_api.py
    try:
        with tempfile.TemporaryDirectory() as scratch, replacing(path) as file:
            scratch_path = Path(scratch, path.name)
            save(scratch_path)
            with scratch_path.open("rb") as source:
                shutil.copyfileobj(source, file)
    except OSError as error:
        raise TfrigError(f"{path.name} could not be written: {error.strerror}. Free some space.") from error


def with_preparation(model: Any, preparation: Preparation, shape: tuple[int, ...]) -> Any:
    """Return a compiled model that preprocesses raw rows and calls ``model``, whose input has this shape.

    It takes one array if all columns are float32 numbers, and else a dict of columns by name. It uses only Keras's own
    layers and ops, so that it loads without tfrig.
    """
    inputs, numbers = _row_inputs(preparation)
    parts = []
    if preparation.numbers:
        fill, mean, deviation = np.array([column.figures() for column in preparation.numbers], np.float32).T
        filled = ops.where(ops.isnan(numbers), fill, numbers)
        parts.append(ops.divide(ops.subtract(filled, mean), deviation))
    for column in preparation.categories:
        lookup = layers.StringLookup(vocabulary=column.values, output_mode="one_hot", oov_token="")
        parts.append(ops.cast(lookup(inputs[column.name]), "float32"))
    features = ops.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
    whole = keras.Model(inputs, model(layers.Reshape(shape)(features)), name=f"{model.name}_on_rows")

    # Two models cannot save one optimizer, so this one gets a copy.
    optimizer = type(model.optimizer).from_config(model.optimizer.get_config())
    optimizer.build(whole.trainable_variables)  # or else Keras warns of its missing variables when it loads the model
    # The public get_compile_config() gives names, from which a loss of the user's cannot be rebuilt. This gives the
    # objects: https://github.com/keras-team/keras/blob/master/keras/src/trainers/trainer.py
    compile_arguments = model._compile_config.config | {"optimizer": optimizer}
    whole.compile(**compile_arguments)
    return whole


def _row_inputs(preparation: Preparation) -> tuple[Any, Any]:
    """Return the Keras inputs for raw rows, and their numeric columns as one float32 matrix or None."""
    dtypes = {column.name: "float32" if column.origin is None else "int64" for column in preparation.numbers}
    dtypes |= {column.name: "string" for column in preparation.categories}
    if set(dtypes.values()) == {"float32"}:
        row = keras.Input((len(preparation.numbers),), name="row")
        return row, row
    # A layer's name may not hold a slash: https://github.com/keras-team/keras/pull/20130
    inputs = {
        name: keras.Input((1,), dtype=dtype, name=name.replace("/", "\N{DIVISION SLASH}"))
        for name, dtype in dtypes.items()
    }
    if not preparation.numbers:
        return inputs, None
    columns = [_subtract_origin(inputs[column.name], column) for column in preparation.numbers]
    return inputs, ops.concatenate(columns, axis=1)


def _subtract_origin(values: Any, column: NumberColumn) -> Any:
    """Return a column as float32, less its origin if it has one.

    Large integers come in as int64 to stay exact until then, since ``predict`` would round float64 to float32.
    """
    if column.origin is None:
        return values
    return ops.cast(ops.subtract(values, np.array([column.origin], np.int64)), "float32")
