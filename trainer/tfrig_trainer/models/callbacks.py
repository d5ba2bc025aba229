"""Does in the trainer what fit does between epochs: validates the weights, and calls the user's Keras callbacks."""

import csv
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from keras.callbacks import (
    BackupAndRestore,
    Callback,
    CallbackList,
    CSVLogger,
    EarlyStopping,
    History,
    LearningRateScheduler,
    ModelCheckpoint,
    ProgbarLogger,
    ReduceLROnPlateau,
    SwapEMAWeights,
    TensorBoard,
    TerminateOnNaN,
)
from numpy.typing import NDArray

from tfrig.common.checkpoint import Arrays, CallbackState, Checkpoint
from tfrig.common.errors import InputError
from tfrig.common.text import itemized
from tfrig.common.timeline import Validated
from tfrig_trainer.models.evaluation import Scorer, apply_constraints
from tfrig_trainer.models.inner_optimizer import adopt_workers_state, uses_ema
from tfrig_trainer.models.model_errors import calling_model
from tfrig_trainer.models.recipe import Recipe, patch_attribute
from tfrig_trainer.models.saving import ModelSaver
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.training.epoch_ends import EpochEnd, Verdict
from tfrig_trainer.training.outer_optimizer import OuterOptimizer

_BATCH_HOOKS = (
    "on_batch_begin",
    "on_batch_end",
    "on_train_batch_begin",
    "on_train_batch_end",
    "on_test_batch_begin",
    "on_test_batch_end",
)
#: The attributes in which Keras's callbacks keep their progress. Checkpoints hold them.
_COUNTERS = ("wait", "best", "best_epoch", "cooldown_counter")
#: Callbacks that change nothing which the workers use.
_OBSERVERS = (EarlyStopping, ModelCheckpoint, CSVLogger, History, SwapEMAWeights)
#: Callbacks that change only the learning rate.
_RATE_SETTERS = (LearningRateScheduler, ReduceLROnPlateau)
#: Callbacks that need every batch, each with the reason why a run can do without it.
_REDUNDANT = {
    TensorBoard: "tfrig writes the run's curves for TensorBoard itself",
    TerminateOnNaN: "tfrig stops on NaN itself",
    BackupAndRestore: "tfrig keeps checkpoints itself, for --resume",
    ProgbarLogger: "tfrig shows the progress itself",
}


class TrainingLogs:
    """An epoch's training metrics for the callbacks' logs, computed from sums that the workers keep.

    The sums are one vector: the number of examples, each logged value times its examples, and the state of every
    metric. A metric's state adds up over batches and workers, so one such as AUC is the whole epoch's, as under fit.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        # All three are set when the step is traced.
        self.names: list[str] = []
        self.sums: Any = None
        self._metric_variables: list[Any] = []

    def add(self, logs: Mapping[str, Any], examples: Any) -> None:
        """Trace the adding of one step's logs. The model's metrics must have been reset before that step."""
        values = {name: tf.cast(value, tf.float64) for name, value in logs.items()}
        self.names = [name for name, value in values.items() if value.shape.rank == 0]
        self._metric_variables = list(self._model.metrics_variables)
        per_example = tf.stack([tf.constant(1, tf.float64), *(values[name] for name in self.names)])
        states = [tf.reshape(tf.cast(variable.value, tf.float64), [-1]) for variable in self._metric_variables]
        terms = tf.concat([per_example * tf.cast(examples, tf.float64), *states], 0)
        if self.sums is None:
            with tf.init_scope():
                self.sums = tf.Variable(tf.zeros(terms.shape, tf.float64), trainable=False)
        self.sums.assign_add(terms)

    def take(self) -> Any:
        """Trace the reading of a chunk's sums, which also clears them for the next."""
        sums = self.sums.read_value()
        self.sums.assign(tf.zeros_like(sums))
        return sums

    def results(self, sums: NDArray[np.float64]) -> dict[str, float]:
        """Return the logs for an epoch's sums: each metric's result, and the mean of any other logged value."""
        state_sizes = [math.prod(variable.shape) for variable in self._metric_variables]
        ends = np.cumsum([1, len(self.names), *state_sizes])
        (examples,), totals, *states = np.split(sums, ends[:-1])
        for variable, state in zip(self._metric_variables, states, strict=True):
            variable.assign(state.reshape(variable.shape))
        with calling_model():
            metrics = self._model.get_metrics_result()
        means = dict(zip(self.names, totals / examples, strict=True))
        return {name: float(metrics.get(name, mean)) for name, mean in means.items()}


class EpochReviewer:
    """A runner of validation and callbacks on the trainer's copy of the model, which is idle while the workers train.

    The training loop calls ``begin`` once, and again whenever it goes back to a checkpoint. It calls ``review`` after
    each epoch, and ``end`` last. Epochs count from 0, as in Keras.
    """

    def __init__(
        self,
        recipe: Recipe,
        rule: OuterOptimizer,
        variables: Sequence[Any],
        training_logs: TrainingLogs | None,
        scorer: Scorer,
        saver: ModelSaver,
        recorder: Recorder,
    ) -> None:
        """Set up the callbacks. ``variables`` are those besides the weights that the step reads and they may assign."""
        self._recipe = recipe
        self._model = recipe.model
        self._rule = rule
        self._training_logs = training_logs
        self._scorer = scorer
        self._saver = saver
        self._recorder = recorder
        self._epochs = math.ceil(recipe.epochs)
        with calling_model():
            self._callbacks = CallbackList(
                list(recipe.callbacks),
                add_history=True,
                model=self._model,
                epochs=self._epochs,
                steps=rule.epoch_steps,
                verbose=0,
            )
        restorers = [callback for callback in recipe.callbacks if getattr(callback, "restore_best_weights", False)]
        #: The EarlyStopping that restores the best weights, if there is one.
        self._restorer = restorers[0] if restorers else None
        self._training_has_begun = False
        self._last_logs: dict[str, float] = {}

        # A subclass may do anything, so only the exact types count as known.
        acting_types = {type(callback) for callback in recipe.callbacks} - set(_OBSERVERS)
        self._may_edit_weights = bool(acting_types - set(_RATE_SETTERS))
        #: Whether the next epoch waits for the callbacks. For sync to be repeatable, a new learning rate must not
        #: take effect at a time that depends on the machine.
        self.holds_workers = self._may_edit_weights or (rule.sync and bool(acting_types))
        #: Whether a review needs the workers' optimizer state, which holds the moving average of the weights.
        self.needs_optimizers = uses_ema(self._model)
        self._variables = variables if self._may_edit_weights else []
        changeable = list(self._variables)
        if self.needs_optimizers:
            changeable += self._model.optimizer.variables
        #: The initial values of all that reviews change besides the weights, for a run that goes back to its start.
        self._initial_values = [(variable, variable.numpy()) for variable in changeable]

    def check(self, counted: list[str], in_container: bool) -> None:
        """Refuse validation or a callback that cannot work, before any training.

        ``counted`` names the values that every epoch's logs have, beside the model's training metrics.
        """
        known_logs = list(counted)
        if self._training_logs:
            known_logs += [name for name in self._training_logs.names if name not in counted]
        if self._recipe.validation:
            if not self._scorer.can_score:
                raise InputError(
                    "The model cannot be validated without a test_step(), or a call() and labels. "
                    "Add a test_step(), or leave out the validation data."
                )
            known_logs += [f"val_{name}" for name in self._scorer.validate(self._recipe.validation, max_batches=1)]
        for callback in self._recipe.callbacks:
            check_callback(callback, known_logs, self._recipe, in_container)

    def begin(self, start: Checkpoint, epoch: int) -> Verdict:
        """Put the callbacks in the checkpoint's state, and begin this epoch."""
        state = start.header.callbacks
        # An epoch whose review was not finished has lost its weights, so the callbacks go on after it.
        epoch_had_begun = state.next_has_begun and state.epochs == epoch
        has_plain_rate = self._recipe.learning_rate is not None

        self._model.stop_training = False
        for variable, value in self._initial_values:
            variable.assign(value)
        self._restore_variables(start.variables)
        self._load_state(start.weights, start.optimizers, start.header.examples)
        self._rewind_callbacks(epoch)
        if has_plain_rate:
            self._model.optimizer.learning_rate = self._recipe.learning_rate
        self._call(self._callbacks.on_train_begin)

        self._restore_counters(state, start.best_weights)
        self._training_has_begun = True
        if has_plain_rate and (epoch > 0 or epoch_had_begun):
            self._model.optimizer.learning_rate = self._recipe.base_rate * state.rate_scale
        rate = self._learning_rate()
        self._begin_epoch(epoch)
        if epoch_had_begun:  # the checkpoint holds what on_epoch_begin did, and that must not be done twice
            self._model.set_weights(start.weights)
            self._restore_variables(start.variables)
            if rate is not None:
                self._model.optimizer.learning_rate = rate
        return self._outcome(epoch, start.weights, self._recipe.learning_rate)

    def review(self, end: EpochEnd) -> Verdict:
        """Validate, end the epoch and begin the next."""
        seconds = self._recorder.now()
        rate = self._learning_rate()
        weights = apply_constraints(self._model, end.weights)
        self._load_state(weights, end.optimizers, end.examples)
        metrics = {}
        if self._training_logs and end.log_sums is not None:
            metrics = self._training_logs.results(end.log_sums)
        scores = self._validate()
        if scores:
            point = Validated(epoch=end.epoch + 1, seconds=seconds, examples=end.examples, scores=scores)
            self._recorder.add_validation(point)
        validation_logs = {f"val_{name}": value for name, value in scores.items()}
        logs = {**metrics, **end.logs, **validation_logs}
        self._call(self._callbacks.on_epoch_end, end.epoch, logs)
        self._last_logs = logs
        self._begin_epoch(end.epoch + 1)
        return self._outcome(end.epoch + 1, weights, rate)

    def end(self, verdict: Verdict) -> None:
        """Call on_train_end, which may restore the best weights, and tell the user what the callbacks did."""
        self._call(self._callbacks.on_train_end, self._last_logs)
        best_epoch = self._restorer.best_epoch + 1 if self._restorer and self._restorer.best_weights else None
        if verdict.stops:
            last_epoch = verdict.state.epochs
            detail = (
                f"A callback ended training after epoch {last_epoch}. "
                f"The model has the weights of epoch {best_epoch or last_epoch}."
            )
            self._recorder.event("stopped-early", None, detail)
        elif best_epoch:
            self._recorder.say(f"The model has the weights of epoch {best_epoch}, which EarlyStopping found best.")
        folder = self._recorder.folder.script_cwd
        files = sorted(path.name for path in folder.glob("*"))
        if files:
            self._recorder.say(f"The callbacks' files are in {folder.name}/ of the run's folder: {itemized(files, 5)}.")

    def _call(self, hook: Callable[..., None], *arguments: Any) -> None:
        """Call a hook of the callbacks. A model that they save gets a table's preprocessing, as the final one does."""
        with ExitStack() as undo:
            if self._recipe.callbacks and self._saver.whole_model is not self._model:
                patch_attribute(undo, self._model, "save", self._saver.whole_model.save)
            with calling_model():
                hook(*arguments)

    def _load_state(self, weights: Arrays, optimizers: list[Arrays], examples: int) -> None:
        self._model.set_weights(weights)
        if self.needs_optimizers:
            adopt_workers_state(self._model, optimizers, self._rule.global_step(examples))

    def _rewind_callbacks(self, epoch: int) -> None:
        """Prepare those of Keras's callbacks that expect on_train_begin only once, and only before the first epoch."""
        for callback in self._recipe.callbacks:
            if isinstance(callback, CSVLogger) and (epoch > 0 or self._training_has_begun):
                _continue_csv_log(callback, epoch)
            if isinstance(callback, SwapEMAWeights):
                # The model has just been given plain weights, which the callback must not swap back:
                # https://github.com/keras-team/keras/blob/master/keras/src/callbacks/swap_ema_weights.py
                callback._ema_weights_in_model = False

    def _restore_variables(self, saved: Arrays) -> None:
        """Give the variables a checkpoint's values, unless it has none or is of a model file that had others."""
        if [np.shape(value) for value in saved] == [tuple(variable.shape) for variable in self._variables]:
            for variable, value in zip(self._variables, saved, strict=True):
                variable.assign(value)

    def _restore_counters(self, state: CallbackState, best_weights: Arrays) -> None:
        for key, callback in self._callbacks_by_key().items():
            # After going back, ModelCheckpoint's file still holds the best model so far, and must stay that.
            if self._training_has_begun and isinstance(callback, ModelCheckpoint):
                continue
            for name, value in state.counters.get(key, {}).items():
                setattr(callback, name, value)
        if self._restorer and best_weights:
            self._restorer.best_weights = best_weights

    def _will_run(self, epoch: int) -> bool:
        return epoch < self._epochs and not self._model.stop_training

    def _begin_epoch(self, epoch: int) -> None:
        if self._will_run(epoch):
            self._call(self._callbacks.on_epoch_begin, epoch)

    def _outcome(self, epoch: int, weights_before: Arrays, rate_before: float | None) -> Verdict:
        """Return the callbacks' state at this epoch's start, and what they have changed since these values."""
        stops = bool(self._model.stop_training)
        begins = self._will_run(epoch)
        rate = self._learning_rate()
        if begins and rate is not None and not np.isclose(rate, rate_before or 0, rtol=1e-6, atol=0):
            self._recorder.say(f"For epoch {epoch + 1}, the callbacks set the learning rate to {rate:.3g}.")
        counters = {key: _read_counters(callback) for key, callback in self._callbacks_by_key().items()}
        # In float32, as the optimizer holds it, so that a rate which no callback has changed gives exactly 1.
        scale = 1 if rate is None else rate / float(np.float32(self._recipe.base_rate))
        state = CallbackState.model_validate(
            {"epochs": epoch, "next_has_begun": begins, "rate_scale": scale, "counters": counters}
        )
        best_weights = []
        if self._restorer and self._restorer.best_weights:
            best_weights = self._restorer.best_weights
        edited = None if stops else self._edited_weights(weights_before)
        return Verdict(state, best_weights, stops, edited, [variable.numpy() for variable in self._variables])

    def _edited_weights(self, before: Arrays) -> Arrays | None:
        """Return the model's weights if a callback has changed them."""
        if not self._may_edit_weights:
            return None
        weights: Arrays = self._model.get_weights()
        return None if all(map(np.array_equal, before, weights)) else weights

    def _validate(self) -> dict[str, float]:
        if not self._recipe.validation:
            return {}
        self._call(self._callbacks.on_test_begin)
        scores = self._scorer.validate(self._recipe.validation)
        self._call(self._callbacks.on_test_end, dict(scores))
        return scores

    def _learning_rate(self) -> float | None:
        """Return the optimizer's learning rate, or None under a schedule, which no callback can change."""
        if self._recipe.learning_rate is None:
            return None
        return float(self._model.optimizer.learning_rate.numpy())

    def _callbacks_by_key(self) -> dict[str, Any]:
        """Return the callbacks by the keys under which a checkpoint holds their counters, such as "0 EarlyStopping"."""
        return {f"{index} {type(callback).__name__}": callback for index, callback in enumerate(self._recipe.callbacks)}


def _read_counters(callback: Any) -> dict[str, float]:
    counters = {}
    for name in _COUNTERS:
        value = getattr(callback, name, None)
        if isinstance(value, int | float) and math.isfinite(value):
            counters[name] = value
    return counters


def _continue_csv_log(logger: Any, epoch: int) -> None:
    """Have a CSVLogger append to its file, after dropping the rows of this epoch and later ones, which are redone."""

    def is_redone(row: list[str]) -> bool:
        return bool(row) and row[0].isdigit() and int(row[0]) >= epoch

    logger.append = True
    path = Path(logger.filename)
    if not path.exists():
        return
    with path.open(newline="") as file:
        rows = list(csv.reader(file, delimiter=logger.sep))
    while rows and is_redone(rows[-1]):
        rows.pop()
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=logger.sep).writerows(rows)


def check_callback(callback: Any, known_logs: list[str], recipe: Recipe, in_container: bool) -> None:
    """Refuse a callback that would not do here what it does under fit."""
    name = type(callback).__name__
    hook = _used_batch_hook(callback)
    if hook:
        fix = 'Give it save_freq="epoch"' if isinstance(callback, ModelCheckpoint) else "Leave it out"
        for kind, reason in _REDUNDANT.items():
            if isinstance(callback, kind):
                fix += f": {reason}"
        raise InputError(
            f"The callback {name} runs on every batch ({hook}), but tfrig calls callbacks only between epochs. {fix}."
        )

    # ModelCheckpoint has a monitor even when it saves every epoch, and then ignores it.
    monitor = getattr(callback, "monitor", None) if getattr(callback, "save_best_only", True) else None
    if isinstance(monitor, str) and monitor not in known_logs:
        fix = f"Choose one of {', '.join(known_logs)}."
        if monitor.startswith("val_") and not recipe.validation:
            fix = (
                "Give it validation data: --validation-split 0.1, x_val and y_val in a .npz file, "
                "or VALIDATION = True with build_dataset()."
            )
        raise InputError(f"The callback {name} monitors {monitor}, which this run does not log. {fix}")

    if isinstance(callback, _RATE_SETTERS) and recipe.learning_rate is None:
        raise InputError(f"The callback {name} sets the learning rate, and the optimizer has a schedule. Keep one.")

    path = getattr(callback, "filepath", None) or getattr(callback, "filename", None)
    if in_container and isinstance(path, str | Path) and not Path(path).resolve().is_relative_to(Path.cwd()):
        raise InputError(
            f"The callback {name} would write {path} inside the trainer's container, and not on this machine. "
            "Give a relative path, which goes into cwd/ of the run's folder."
        )


def _used_batch_hook(callback: Any) -> str | None:
    """Return the name of the first per-batch hook in which the callback does something, if there is one."""
    classes_with_idle_hooks = [Callback]
    if isinstance(callback, ModelCheckpoint) and callback.save_freq == "epoch":
        classes_with_idle_hooks.append(ModelCheckpoint)
    for hook in _BATCH_HOOKS:
        # LambdaCallback sets plain functions as its hooks, and those have no __func__.
        function = getattr(getattr(callback, hook), "__func__", None)
        if function not in [getattr(kind, hook) for kind in classes_with_idle_hooks]:
            return hook
    return None
