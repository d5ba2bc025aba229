"""Deciding whether XLA compiles the workers' steps on a CPU.

The decision rests on the model's ops and the run's length, and on no timing, so that a seeded run repeats. XLA fuses
small ops, which makes a step 1.1 to 4 times as fast. But its random numbers are slow, so that dropout usually costs
more than the rest gains, and it makes a convolution up to 40 times as slow.
"""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfrig_trainer.models.dataset_stream import Stream
from tfrig_trainer.models.examples import flatten_parts
from tfrig_trainer.models.recipe import Recipe, all_layers

log = logging.getLogger(__name__)

#: XLA gains nothing on a loop of dense steps that is shorter than this.
MIN_DENSE_STEPS = 32
#: Compiling takes each worker seconds, which it does not win back in fewer steps. A recurrent step gains the most.
MIN_WORKER_STEPS = 4000
MIN_RECURRENT_WORKER_STEPS = 500
#: The types of ops that XLA makes slow, whose shapes it must pad, or that it leaves out although the user wants them.
_UNSUITED_OPS = re.compile(r"Conv[23]D|DepthwiseConv|^Where$|^Unique|^Assert$|^CheckNumerics|^Print")
_DENSE_LAYERS = (keras.Model, layers.InputLayer, layers.Flatten, layers.Reshape, layers.Rescaling, layers.Dense)


@contextmanager
def noting_automatic_choice() -> Iterator[list[Any]]:
    """Yield a list of the models that this block compiles with jit_compile="auto", which Keras does not record."""
    models = []

    def resolve(model: Any) -> bool:
        models.append(model)
        return False  # as on any machine without a GPU

    with patch.object(keras.Model, "_resolve_auto_jit_compile", resolve):
        yield models


def uses_xla(
    recipe: Recipe, chunk_steps: int, worker_steps: float, say: Callable[[str], None], obstacle: str | None = None
) -> bool:
    """Return whether to compile the steps: as the user chose with `jit_compile`, or else if that pays.

    ``worker_steps`` is how many steps one worker takes in the run. ``obstacle`` is a reason why XLA cannot be used.
    """
    if recipe.jit_compile is False:
        return False
    if isinstance(recipe.train, Stream):
        obstacle = "its data is a stream"
    if not obstacle:
        if recipe.jit_compile is None and _is_plain_dense(recipe):
            return chunk_steps >= MIN_DENSE_STEPS
        try:
            return _check_step(recipe, worker_steps)
        except Exception:  # an error of the model's own comes again when its step is traced
            log.debug("XLA cannot compile the model", exc_info=True)
            obstacle = "XLA cannot compile one of its ops"
    if recipe.jit_compile:
        say(f"The model has jit_compile=True, but trains without XLA: {obstacle}.")
    return False


def _check_step(recipe: Recipe, worker_steps: float) -> bool:
    """Return whether XLA is wanted for the step, and raise if it then cannot translate it. This runs nothing."""
    model = recipe.model
    is_automatic = recipe.jit_compile is None
    is_recurrent = any(isinstance(layer, layers.RNN) for layer in all_layers(model))
    if is_automatic and worker_steps < (MIN_RECURRENT_WORKER_STEPS if is_recurrent else MIN_WORKER_STEPS):
        return False
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_weights)
    step = partial(_trial_step, recipe)
    batch = [tf.constant(array[:2]) for array in recipe.train.arrays]
    if is_automatic:
        nodes = _graph_nodes(tf.function(step, autograph=False).get_concrete_function(*batch))
        if any(_UNSUITED_OPS.search(node.op) for node in nodes) or not _has_only_valid_lookups(recipe, nodes):
            return False
        if not is_recurrent and any("Random" in node.op for node in nodes):
            return False
    _translate_in_loop(step, batch)
    return True


def _translate_in_loop(step: Callable[..., Any], batch: list[Any]) -> None:
    """Raise unless XLA can translate the step as a worker runs it: in a loop, where no value of a batch is constant."""

    def take_step(number: Any) -> list[Any]:
        step(*(tf.roll(part, number, axis=0) for part in batch))
        return [number + 1]

    @tf.function(autograph=False, jit_compile=True)
    def take_steps(count: Any) -> Any:
        return tf.while_loop(lambda number: number < count, take_step, [0])

    take_steps.experimental_get_compiler_ir(tf.constant(2))("hlo")


def _trial_step(recipe: Recipe, *batch: Any) -> Any:
    """Do all that a training step does with the user's code: its gradients, its update and, for callbacks, metrics."""
    model = recipe.model
    x, y, sample_weight = recipe.feed(recipe.train, batch)
    if recipe.has_own_step:
        return model.train_step(keras.utils.pack_x_y_sample_weight(x, recipe.targets(y), sample_weight))
    with tf.GradientTape() as tape:
        outputs = model(x, training=True)
        loss = recipe.loss(x, y, outputs, sample_weight, training=True)
    if trained := model.trainable_weights:
        model.optimizer.apply_gradients(zip(tape.gradient(loss, trained), trained, strict=True))
    return model.compute_metrics(x, recipe.targets(y), outputs, sample_weight) if recipe.callbacks else loss


def _graph_nodes(function: Any) -> list[Any]:
    """Return the NodeDef of each op in a traced function, and in those that it calls."""
    graph = function.graph.as_graph_def()
    called = [node for inner in graph.library.function for node in inner.node_def]
    return [*graph.node, *called]


def _is_plain_dense(recipe: Recipe) -> bool:
    """Return whether it is a chain of dense layers whose plain SGD tfrig schedules, which is sure to compile."""
    return recipe.decays and all(isinstance(layer, _DENSE_LAYERS) for layer in all_layers(recipe.model))


def _has_only_valid_lookups(recipe: Recipe, nodes: list[Any]) -> bool:
    """Return whether no lookup can be out of range, since XLA would clamp its index instead of failing.

    That is known only for an Embedding that takes its ids straight from the data.
    """
    embeddings = [layer for layer in all_layers(recipe.model) if isinstance(layer, layers.Embedding)]
    if sum(map(_looks_up_floats, nodes)) > len(embeddings):
        return False
    if not embeddings:
        return True
    model_inputs = getattr(recipe.model, "inputs", None) or ()
    if not all(any(getattr(layer, "input", None) is given for given in model_inputs) for layer in embeddings):
        return False
    rows = min(layer.input_dim for layer in embeddings)
    arrays = flatten_parts(recipe.train.x)
    return all(np.issubdtype(x.dtype, np.number) and 0 <= x.min() <= x.max() < rows for x in arrays)


def _looks_up_floats(node: Any) -> bool:
    """Return whether an op gathers from a tensor of floats. TensorFlow's own gathers from shapes are of integers."""
    if node.op.startswith("ResourceGather"):
        return True
    return node.op.startswith("Gather") and bool(tf.as_dtype(node.attr["Tparams"].type).is_floating)
