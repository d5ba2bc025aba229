"""Adapts a model's own optimizer, the inner optimizer of local SGD, to training on several workers.

Keras has no public access to an optimizer's schedule (``_learning_rate``) or to its step counter (``_iterations``):
https://github.com/keras-team/keras/blob/master/keras/src/optimizers/base_optimizer.py
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import optimizers

from tfrig.common.checkpoint import Arrays
from tfrig.common.job import TrainSettings
from tfrig_trainer.models.model_errors import calling_model
from tfrig_trainer.models.recipe import Recipe, all_layers, patch_attribute
from tfrig_trainer.training.outer_optimizer import OuterOptimizer

#: The optimizers that outer momentum can be added to, each with the attribute that holds its own momentum.
_MOMENTUM_ATTRIBUTES = {
    optimizers.SGD: "momentum",
    optimizers.RMSprop: "momentum",
    optimizers.Adam: "beta_1",
    optimizers.AdamW: "beta_1",
    optimizers.Adamax: "beta_1",
    optimizers.Nadam: "beta_1",
    optimizers.Adagrad: None,
}
#: BatchNormalization's momentum is not lowered below this, or its statistics would be those of one or two batches.
MIN_STATISTICS_MOMENTUM = 0.8


def choose_outer_optimizer(settings: TrainSettings, recipe: Recipe) -> OuterOptimizer:
    """Choose the outer optimizer that suits the settings and the model's own optimizer."""
    sync = settings.mode == "sync"
    optimizer = _without_loss_scaling(recipe.model.optimizer)
    rule = OuterOptimizer(sync, len(recipe.train), settings.worker_batch_size, recipe.epochs, settings.local_steps)
    # Under SGD, a sync round of single steps is exactly one step on the joint batch, and is left so.
    is_joint_batch = sync and settings.local_steps == 1 and type(optimizer) is optimizers.SGD
    if settings.merge == "average" or is_joint_batch:
        return replace(rule, uses_global_step=False)
    if len(_all_optimizers(recipe.model)) > 1:  # as in a GAN, where momentum makes the two networks oscillate
        return replace(rule, why_no_momentum="the model has several optimizers")
    if type(optimizer) not in _MOMENTUM_ATTRIBUTES:
        return replace(rule, why_no_momentum=f"--merge auto does not support the optimizer {type(optimizer).__name__}")
    return replace(rule, inner_momentum=_momentum(optimizer))


def uses_ema(model: Any) -> bool:
    return any(optimizer.use_ema for optimizer in _sub_optimizers(model.optimizer))


def has_plain_rate(model: Any) -> bool:
    """Return whether the model has one learning rate that can be set, and not a schedule or one for each part."""
    optimizer = _without_loss_scaling(model.optimizer)
    return _sub_optimizers(optimizer) == [optimizer] and not callable(optimizer._learning_rate)


def adopt_workers_state(model: Any, states: Sequence[Arrays], global_step: int) -> None:
    """Give the trainer's optimizer the mean state of those workers that have taken a step, but keep its learning rate.

    Under use_ema that state holds the moving average of the weights.
    """
    variables = model.optimizer.variables
    step_counter = _without_loss_scaling(model.optimizer)._iterations
    counter_index = [id(variable) for variable in variables].index(id(step_counter))
    states = [state for state in states if state[counter_index] > 0]
    if not states:
        return
    for variable, values in zip(variables, zip(*states, strict=True), strict=True):
        if variable.name == "learning_rate":
            continue
        if "int" in variable.dtype:
            variable.assign(values[0])
        else:
            variable.assign(sum(values) / np.float32(len(values)))
    step_counter.assign(global_step)


@dataclass(frozen=True)
class ChunkTensors:
    """The inner optimizer's settings for one chunk, as tensors of the graph that is being traced."""

    #: The global step, counted over all workers, at the chunk's start.
    first_step: Any
    #: How far each local step advances the global step.
    stride: Any
    max_inner_momentum: Any


@contextmanager
def following_global_step(model: Any, chunk: ChunkTensors) -> Iterator[Callable[[Any], None]]:
    """Make schedules and moving averages advance by the global step, and limit the inner momentum.

    Their settings are replaced by tensors for as long as the chunk is traced. Call the function that this yields
    before each step, with that step's index in the chunk.
    """
    # One local step stands for ``stride`` global steps, in which a moving average decays by momentum ** stride.
    stride = tf.cast(chunk.stride, tf.float32)
    all_optimizers = _all_optimizers(model)
    with ExitStack() as undo:
        for layer in all_layers(model):
            if isinstance(layer, keras.layers.BatchNormalization):
                momentum = tf.maximum(layer.momentum**stride, min(layer.momentum, MIN_STATISTICS_MOMENTUM))
                dtype = keras.backend.result_type(layer.variable_dtype, "float32")
                patch_attribute(undo, layer, "momentum", tf.cast(momentum, dtype))
        for optimizer in all_optimizers:
            if optimizer.use_ema:
                ema_momentum = tf.cast(optimizer.ema_momentum**stride, model.variable_dtype)
                patch_attribute(undo, optimizer, "ema_momentum", ema_momentum)
            _limit_momentum(undo, optimizer, chunk.max_inner_momentum)
        schedules = [
            (optimizer, optimizer._learning_rate)
            for optimizer in all_optimizers
            if isinstance(optimizer._learning_rate, optimizers.schedules.LearningRateSchedule)
        ]

        def before_step(index: Any) -> None:
            global_step = tf.cast(chunk.first_step + index * chunk.stride, tf.int64)
            for optimizer, schedule in schedules:
                with calling_model():
                    rate = tf.cast(schedule(global_step), tf.float32)
                patch_attribute(undo, optimizer, "_learning_rate", lambda rate=rate: rate)

        yield before_step


def _all_optimizers(model: Any) -> list[Any]:
    """Return the compiled optimizer and any that the model keeps in an attribute, alone or in a list or a dict."""
    candidates: list[Any] = []
    for value in vars(model).values():
        if isinstance(value, Mapping):
            candidates += value.values()
        elif isinstance(value, list | tuple):
            candidates += value
        else:
            candidates.append(value)
    by_id = {}
    for candidate in candidates:
        if isinstance(candidate, keras.Optimizer):
            for optimizer in _sub_optimizers(candidate):
                by_id[id(optimizer)] = optimizer
    return list(by_id.values())


def _without_loss_scaling(optimizer: Any) -> Any:
    """Return the optimizer within a LossScaleOptimizer, which mixed precision adds, or else the one itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def _sub_optimizers(optimizer: Any) -> list[Any]:
    """Return the optimizers within a MultiOptimizer, or else a list of the one itself."""
    optimizer = _without_loss_scaling(optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def _momentum(optimizer: Any) -> float:
    """Return the optimizer's own momentum, or 0 if it has none that is known here."""
    attribute = _MOMENTUM_ATTRIBUTES.get(type(optimizer))
    return float(getattr(optimizer, attribute)) if attribute else 0


def _limit_momentum(undo: ExitStack, optimizer: Any, limit: Any) -> None:
    """Cap the optimizer's momentum at the tensor ``limit`` until ``undo`` closes, and keep the size of its steps."""
    own_momentum = _momentum(optimizer)
    if not 0 < own_momentum < 1:
        return
    momentum = tf.minimum(own_momentum, limit)
    if _MOMENTUM_ATTRIBUTES[type(optimizer)] == "beta_1":
        patch_attribute(undo, optimizer, "beta_1", momentum)
        return
    # Under SGD and RMSprop, a steady gradient gives steps of rate / (1 - momentum). A higher rate makes up for the cap.
    rate_factor = (1 - momentum) / (1 - own_momentum)
    update_step = optimizer.update_step

    def update_at_higher_rate(gradient: Any, variable: Any, rate: Any) -> None:
        update_step(gradient, variable, tf.cast(rate, tf.float32) * rate_factor)

    patch_attribute(undo, optimizer, "momentum", _MomentumTensor(momentum))
    patch_attribute(undo, optimizer, "update_step", update_at_higher_rate)


class _MomentumTensor:
    """A tensor that passes for the positive float that Keras expects: it compares above 0, and takes any dtype.

    Keras tests ``self.momentum > 0`` in Python, which a symbolic tensor does not allow:
    https://github.com/keras-team/keras/blob/master/keras/src/optimizers/rmsprop.py
    """

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __gt__(self, other: float) -> bool:
        return other <= 0

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        return tf.cast(self._tensor, dtype or self._tensor.dtype)
