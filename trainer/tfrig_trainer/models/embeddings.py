"""Sparse exchange of large Embedding tables: a worker pulls and updates only the rows that its chunk looks up.

``find_tables`` decides for which tables that gives the same result as exchanging them whole, and traces a function from
a chunk's data to its rows. ``HeldRows`` then makes the traced training step work on just those rows.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras import optimizers

from tfrig_trainer.models.dataset_stream import Stream
from tfrig_trainer.models.model_errors import calling_model
from tfrig_trainer.models.recipe import Recipe, all_layers, patch_attribute

#: A smaller table costs less to send whole.
MIN_TABLE_BYTES = 8 << 20
#: To know its rows, a worker reads a whole chunk of a stream ahead, so that must fit in memory.
MAX_STREAMED_EXAMPLE_BYTES = 8 << 10
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class Tables:
    """The Embedding layers whose tables are exchanged by rows."""

    layers: list[Any]
    #: Each table's index in the model's weights.
    weights: list[int]
    #: A traced function from a batch of any size to the sorted row numbers that it looks up in each table.
    find_rows: Any


def find_tables(recipe: Recipe, say: Callable[[str], None]) -> Tables | None:
    """Return the large tables that can be exchanged by rows, if any, and tell the user why the others cannot."""
    large = [
        layer
        for layer in all_layers(recipe.model)
        if isinstance(layer, keras.layers.Embedding) and layer.built and _table_bytes(layer) > MIN_TABLE_BYTES
    ]
    obstacles = {layer: _obstacle_in_settings(recipe, layer) for layer in large}
    candidates = [layer for layer in large if not obstacles[layer]]
    if candidates:
        traced, ids = _trace_lookups(recipe, candidates)
        for layer in candidates:
            obstacles[layer] = _obstacle_in_graph(traced, layer, ids[layer])

    for layer, obstacle in obstacles.items():
        table = f"the Embedding {layer.name} ({_table_bytes(layer) / 2**20:,.0f} MiB)"
        if obstacle:
            say(f"Workers exchange all of {table}, since {obstacle}.")
        else:
            say(f"Workers exchange only the rows that they need of {table}.")

    chosen = [layer for layer in candidates if not obstacles[layer]]
    if not chosen:
        return None
    with traced.graph.as_default():
        rows = [_sorted_unique(ids[layer]) for layer in chosen]
    batch_inputs = traced.inputs[: len(recipe.train.arrays)]  # the other inputs are captured variables
    weight_indexes = {id(weight): index for index, weight in enumerate(recipe.model.weights)}
    return Tables(chosen, [weight_indexes[id(layer.embeddings)] for layer in chosen], traced.prune(batch_inputs, rows))


def _table_bytes(layer: Any) -> int:
    return int(_FLOAT32_BYTES * layer.input_dim * layer.output_dim)


def _sorted_unique(tensors: list[Any]) -> Any:
    values = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
    return tf.sort(tf.unique(values).y)


def _obstacle_in_settings(recipe: Recipe, layer: Any) -> str | None:
    """Return why the layer, the data or the optimizer rules out an exchange by rows, or None if nothing does."""
    if type(layer) is not keras.layers.Embedding or len(layer.weights) > 1 or layer.weights[0].dtype != "float32":
        return "it is subclassed, uses LoRA or is not float32"
    if recipe.has_own_step:
        return "the model has a train_step of its own"
    if isinstance(recipe.train, Stream) and recipe.train.example_bytes > MAX_STREAMED_EXAMPLE_BYTES:
        return "the examples of build_dataset() are too large to prefetch"
    if not layer.embeddings.trainable:
        return None
    optimizer = recipe.model.optimizer
    if type(optimizer) not in (optimizers.SGD, optimizers.Adagrad):
        name = type(optimizer).__name__
        return f"{name} changes every row in each step. SGD and Adagrad change only those that a batch needs"
    for setting in ("momentum", "weight_decay", "use_ema", "gradient_accumulation_steps"):
        if getattr(optimizer, setting, None):
            return f"its {setting} changes every row in each step"
    for setting in ("regularizer", "constraint"):
        if getattr(layer.embeddings, setting):
            return f"its {setting} changes every row in each step"
    return None


def _trace_lookups(recipe: Recipe, layers: list[Any]) -> tuple[Any, dict[Any, list[Any]]]:
    """Trace the model's loss with these layers returning zeros. Return the trace, and each layer's row numbers in it.

    A table that the trace still captures is therefore used in some other way than by a dense lookup.
    """
    ids: dict[Any, list[Any]] = {layer: [] for layer in layers}

    def record_lookup(layer: Any, inputs: Any) -> Any:
        if not isinstance(inputs, tf.Tensor):  # ragged or sparse
            return type(layer).call(layer, inputs)
        ids[layer].append(_row_numbers(layer, inputs))
        return tf.zeros_like(inputs, layer.compute_dtype)[..., None] * tf.zeros([layer.output_dim], layer.compute_dtype)

    def loss(*batch: Any) -> None:
        x, y, weights = recipe.feed(recipe.train, batch)
        with calling_model():
            outputs = recipe.model(x, training=True)
        recipe.loss(x, y, outputs, weights, training=True)

    with ExitStack() as undo:
        for layer in layers:
            patch_attribute(undo, layer, "call", partial(record_lookup, layer))
        specs = [tf.TensorSpec([None, *array.shape[1:]], array.dtype) for array in recipe.train.arrays]
        return tf.compat.v1.wrap_function(loss, specs), ids


def _obstacle_in_graph(traced: Any, layer: Any, ids: list[Any]) -> str | None:
    """Return why the rows that a batch needs cannot be known before the step, or None if they can."""
    if not ids or any(tensor is layer.embeddings.value.handle for tensor in traced.captured_inputs):
        return "the model uses it for more than looking up rows"
    if any(tensor.graph is not traced.graph for tensor in ids):
        return "its rows are looked up inside a loop or a branch"
    handles = {id(variable.handle) for variable in traced.variables}
    variable_ops = {placeholder.op for captured, placeholder in traced.graph.captures if id(captured) in handles}
    if any(op in variable_ops or _is_random(op) for op in _upstream_ops(ids)):
        return "its ids depend on weights or random ops, and not only on the data"
    return None


def _upstream_ops(tensors: list[Any]) -> set[Any]:
    """Return every op that these tensors are computed from."""
    seen = set()
    waiting = [tensor.op for tensor in tensors]
    while waiting:
        op = waiting.pop()
        if op not in seen:
            seen.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return seen


def _is_random(op: Any) -> bool:
    return "Random" in op.type or "Sampler" in op.type or op.type == "Multinomial"


def _row_numbers(layer: Any, inputs: Any) -> Any:
    """Return the rows that an Embedding's inputs select. As in Keras, a negative input counts from the end."""
    ids = tf.cast(inputs, tf.int32)
    return tf.where(ids < 0, ids + layer.input_dim, ids)


class HeldRows:
    """The rows of one table that a worker holds for a chunk. They replace the whole table while the chunk is traced."""

    def __init__(self, layer: Any, optimizer: Any) -> None:
        self._layer = layer
        self._optimizer = optimizer
        table = layer.embeddings
        #: The values of the held rows.
        self.values = _variable_for_rows(table)
        # The sorted numbers of the held rows. As a plain tensor of the loop over the steps, TensorFlow would place them
        # on a ps, which would then take part in every step.
        self._rows = tf.Variable(tf.zeros([0], tf.int32), shape=[None], trainable=False)
        #: Adagrad's accumulator for the whole table, which stays on the worker. A chunk updates a copy of its rows.
        self.slot = None
        if table.trainable and isinstance(optimizer, optimizers.Adagrad):
            self.slot = optimizer._accumulators[optimizer._get_variable_index(table)]
            self._slot_values = _variable_for_rows(self.slot)

    @contextmanager
    def holding(self, rows: Any, pulled: Any) -> Iterator[None]:
        """Make the layer and the optimizer use only these rows, with the values that were pulled from the ps tasks."""
        self.values.assign(pulled)
        self._rows.assign(rows)
        accumulator = None if self.slot is None else self.slot.value
        with ExitStack() as undo:
            patch_attribute(undo, self._layer, "call", self._look_up)
            patch_attribute(undo, self._layer.embeddings, "_value", self.values)
            if accumulator is not None:
                self._slot_values.assign(tf.gather(accumulator, rows))
                update_step = partial(self._adagrad_step, self._optimizer.update_step)
                patch_attribute(undo, self._optimizer, "update_step", update_step)
            yield
        if accumulator is not None:
            accumulator.scatter_update(tf.IndexedSlices(self._slot_values.read_value(), rows))

    def _adagrad_step(self, usual_step: Callable[..., None], gradient: Any, variable: Any, rate: Any) -> None:
        """Apply Adagrad to a batch's rows of the table, or ``usual_step`` to any other variable.

        Keras's own step takes the square root of the whole accumulator:
        https://github.com/keras-team/keras/blob/master/keras/src/optimizers/adagrad.py
        """
        if variable is not self.values:
            usual_step(gradient, variable, rate)
            return
        if isinstance(gradient, tf.IndexedSlices):
            rows = gradient.indices
            gradient = gradient.values
        else:  # clipping can make it dense
            rows = tf.range(tf.shape(gradient)[0])
        # accumulator += gradient ** 2
        # values -= rate * gradient / sqrt(accumulator + epsilon)
        self._slot_values.scatter_add(tf.IndexedSlices(tf.square(gradient), rows))
        root = tf.sqrt(tf.gather(self._slot_values, rows) + self._optimizer.epsilon)
        self.values.scatter_sub(tf.IndexedSlices(tf.cast(rate, tf.float32) * gradient / root, rows))

    def _look_up(self, inputs: Any) -> Any:
        """Return what the layer's call() would, from the held rows."""
        rows = self._rows.read_value()
        ids = _row_numbers(self._layer, inputs)
        wanted = tf.reshape(ids, [-1])
        indexes = tf.searchsorted(rows, wanted)
        # A row that is not held gets an index past the end, so that the gather fails and returns no other row.
        indexes = tf.where(tf.equal(tf.gather(rows, indexes), wanted), indexes, tf.size(rows))
        found = tf.gather(self.values, tf.ensure_shape(tf.reshape(indexes, tf.shape(ids)), ids.shape))
        return tf.cast(found, self._layer.compute_dtype)


def _variable_for_rows(whole: Any) -> Any:
    """Return a variable for any number of rows of a Keras variable, which optimizers take for the whole one."""
    width = whole.shape[1]
    part = tf.Variable(tf.zeros([0, width]), shape=[None, width], trainable=whole.trainable)
    # Optimizers know a weight by this id. See _var_key in
    # https://github.com/keras-team/keras/blob/master/keras/src/backend/tensorflow/optimizer.py
    part._unique_id = whole.value._unique_id
    return part


def hold_rows(undo: ExitStack, held: Sequence[HeldRows], rows: Sequence[Any], pulled: Sequence[Any]) -> None:
    """Enter ``HeldRows.holding`` for every table, until ``undo`` closes."""
    for table, table_rows, values in zip(held, rows, pulled, strict=True):
        undo.enter_context(table.holding(table_rows, values))
