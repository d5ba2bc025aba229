"""The merge rule that suits a model's optimizer, and fitting the model to the whole run's pace."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import optimizers

from tfrig.common.job import TrainSettings
from tfrig_trainer.model.recipe import Recipe
from tfrig_trainer.train.merge import MergeRule

#: Adam and RMSprop move each weight by about their rate, whatever the loss's scale, so one ceiling suits all models.
#: SGD has none: a rate that is safe for one loss is a thousand times too high for another.
MAX_ADAPTIVE_RATE = 0.025
_ADAPTIVE = (optimizers.Adam, optimizers.AdamW, optimizers.RMSprop)
#: A moving statistic keeps at least this of itself in a step, or it would be that of one or two batches.
MIN_STATISTICS_MOMENTUM = 0.8


def choose_rule(settings: TrainSettings, recipe: Recipe, rate_is_given: bool) -> MergeRule:
    sync = settings.mode == "sync"
    rule = MergeRule(sync, len(recipe.train), settings.worker_batch_size, recipe.epochs, settings.local_steps)
    # Under SGD, a sync round of single steps is exactly one step on the joint batch, and is left so.
    is_joint_batch = sync and settings.local_steps == 1 and type(_own_optimizer(recipe)) is optimizers.SGD
    if settings.merge == "average" or is_joint_batch:
        return replace(rule, is_paced=False)
    factor = 1 if rate_is_given else _max_rate_factor(recipe, rule.epoch_steps * rule.epochs)
    return replace(
        rule,
        why_no_gain=_why_no_gain(recipe),
        max_rate_factor=factor,
        sgd_momentum=_sgd_momentum(recipe),
        halves_gain=recipe.has_high_rate and not (sync or rate_is_given),
    )


def _own_optimizer(recipe: Recipe) -> Any:
    """Without the wrapper that scales the loss for mixed precision."""
    return getattr(recipe.model.optimizer, "inner_optimizer", recipe.model.optimizer)


def _sgd_momentum(recipe: Recipe) -> float:
    optimizer = _own_optimizer(recipe)
    return float(optimizer.momentum) if type(optimizer) is optimizers.SGD and optimizer.momentum < 1 else 0


def _why_no_gain(recipe: Recipe) -> str | None:
    """Momentum on top of an optimizer's own makes training swing, so that one has to be known, and be shortened."""
    optimizer, kind = _own_optimizer(recipe), type(_own_optimizer(recipe))
    if recipe.has_own_step:
        others = [one for one in tf.nest.flatten(list(vars(recipe.model).values())) if isinstance(one, keras.Optimizer)]
        if any(other is not recipe.model.optimizer for other in others):
            return "the model has several optimizers"
    if kind not in (*_ADAPTIVE, optimizers.SGD, optimizers.Adagrad):
        return f"it has no rule for the optimizer {kind.__name__}"
    if getattr(optimizer, "momentum", 0) and (kind is optimizers.RMSprop or recipe.has_own_step):
        return f"it has no rule for {kind.__name__} with momentum{' in a train_step of your own' * recipe.has_own_step}"
    return None


def _max_rate_factor(recipe: Recipe, total_steps: float) -> float:
    """A train_step of the user's may set the rate itself, and what a function will return cannot be known."""
    optimizer = _own_optimizer(recipe)
    if type(optimizer) not in _ADAPTIVE or recipe.has_own_step:
        return 1
    rates = [recipe.learning_rate]
    if isinstance(schedule := optimizer._learning_rate, optimizers.schedules.LearningRateSchedule):
        steps = np.unique(np.geomspace(1, total_steps + 1, 64).astype(np.int64)) - 1
        rates = [float(schedule(tf.constant(step))) for step in steps]
    elif callable(schedule):
        return 1
    return max(1, MAX_ADAPTIVE_RATE / (max(rate or 0 for rate in rates) or MAX_ADAPTIVE_RATE))


@dataclass(frozen=True)
class Pacing:
    """A chunk's Scaling, as tensors of the graph that is being traced."""

    rate_factor: Any
    first_step: Any
    stride: Any
    momentum_power: Any


@contextmanager
def at_the_runs_pace(recipe: Recipe, pacing: Pacing, rate: Any) -> Iterator[Callable[[Any], None]]:
    """Puts tensors in the place of the settings that count in steps, for as long as a chunk is traced.

    ``rate`` is the chunk's, unless there is a schedule. Call what it gives before each step, with that step's index.
    """
    optimizer, schedule, factor = _own_optimizer(recipe), _schedule(recipe), pacing.rate_factor
    power, stride = (tf.cast(count, tf.float32) for count in (pacing.momentum_power, pacing.stride))
    with ExitStack() as undo:
        for layer in recipe.model._flatten_layers():
            if isinstance(layer, keras.layers.BatchNormalization):
                least = min(layer.momentum, MIN_STATISTICS_MOMENTUM)
                momentum = tf.maximum(layer.momentum**stride, least)
                stand_in(
                    undo,
                    layer,
                    "momentum",
                    tf.cast(momentum, keras.backend.result_type(layer.variable_dtype, "float32")),
                )
        if type(optimizer) in (optimizers.Adam, optimizers.AdamW):
            stand_in(undo, optimizer, "beta_1", optimizer.beta_1**power)
        elif (before := _sgd_momentum(recipe)) and not recipe.has_own_step:
            stand_in(undo, optimizer, "momentum", _NotZero(before**power))
            longer = (1 - before**power) / (1 - before)  # so that a steady gradient gives as long a step
            factor *= longer
            if optimizer.weight_decay:  # which Keras multiplies by the rate
                stand_in(undo, optimizer, "weight_decay", optimizer.weight_decay / longer)
        if not schedule and not recipe.has_own_step:
            optimizer.learning_rate = rate * factor

        def before_step(index: Any) -> None:
            if schedule:
                step = tf.cast(pacing.first_step + index * pacing.stride, tf.int64)
                scheduled = tf.cast(schedule(step), tf.float32) * factor
                stand_in(undo, optimizer, "_learning_rate", lambda: scheduled)

        yield before_step


def stand_in(undo: ExitStack, holder: Any, name: str, value: Any) -> None:
    """Sets an attribute, past Keras's tracking of them, until ``undo`` closes."""
    undo.callback(object.__setattr__, holder, name, getattr(holder, name))
    object.__setattr__(holder, name, value)


def _schedule(recipe: Recipe) -> Callable[[Any], Any] | None:
    """Keras has no public way to the schedule itself."""
    rate = _own_optimizer(recipe)._learning_rate
    if isinstance(rate, optimizers.schedules.LearningRateSchedule):
        return rate  # type: ignore[no-any-return]
    return (lambda _: rate()) if callable(rate) else None


class _NotZero:
    """SGD asks in Python whether its momentum is 0, which a graph's tensor cannot answer."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        return tf.cast(self._tensor, dtype or self._tensor.dtype)
