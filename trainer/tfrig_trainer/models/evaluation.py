"""Scores a model in the trainer as Keras's evaluate does, and compares it with a guess that ignores the input."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrig.common.checkpoint import Arrays
from tfrig.common.errors import TfrigError
from tfrig.common.timeline import Baseline
from tfrig_trainer.models.examples import Examples
from tfrig_trainer.models.model_errors import calling_model
from tfrig_trainer.models.recipe import Recipe, loss_name
from tfrig_trainer.models.saving import ModelSaver
from tfrig_trainer.recorder import Recorder

#: The data in one batch. Large batches are quicker, but their activations must still fit in memory.
BATCH_BYTES = 1 << 19
MAX_BATCH_SIZE = 1000
#: The fixed sample of training examples on which two sets of weights are compared.
SAMPLE_BATCHES = 4
SAMPLE_BATCH_SIZE = 256
#: Outputs and labels with more values for each example, such as images, are not kept for the baseline.
MAX_KEPT_WIDTH = 1000
_ACCURACY_METRICS = ("accuracy", "acc", "binary_accuracy", "categorical_accuracy")
_REGRESSION_LOSSES = ("mse", "mae", "meansquarederror", "meanabsoluteerror", "huber", "logcosh")

#: Some rows of each of ``Examples.arrays``.
Batch = Sequence[Any]


@dataclass(frozen=True)
class Scores:
    #: The model's own metrics, and its loss.
    metrics: dict[str, float]
    accuracy: float | None
    baseline: Baseline | None = None


class Scorer:
    """An evaluator for the weights that the trainer's own copy of the model has at the time."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._model = recipe.model
        self._test_step = tf.function(recipe.model.test_step, autograph=False, reduce_retracing=True)
        self._sample: list[Batch] = []
        lacks_labels = recipe.train.y is None and bool(getattr(recipe.model, "loss", None))
        #: Whether ``validate`` and ``test`` work. Keras's own test_step needs a call(), and labels for a compiled loss.
        self.can_score = recipe.has_own_test_step or (recipe.has_call and not lacks_labels)

    def validate(self, examples: Examples, max_batches: int | None = None) -> dict[str, float]:
        """Return the loss, the accuracy and the metrics, by their names."""
        batches = islice(examples.batches(self._batch_size()), max_batches)
        scores = self._score(examples, batches, "validation")
        if scores.accuracy is None:
            return scores.metrics
        return {"accuracy": scores.accuracy} | scores.metrics

    def test(self, examples: Examples, check_stop: Callable[[], None]) -> Scores:
        """Score the test data, and compare the model with a guess that ignores the input."""

        def batches() -> Iterator[Batch]:
            for batch in examples.batches(self._batch_size()):
                check_stop()
                yield batch

        # With sample weights or its own train_step, a model may not aim at the highest accuracy or the least error.
        has_other_objective = self._recipe.has_own_step or self._recipe.train.weights is not None
        predictions = None if has_other_objective else Predictions(self._model)
        return self._score(examples, batches(), "test", predictions)

    def sample_losses(self, weights: Arrays) -> list[float]:
        """Give the model these weights, and return its loss on each of a few fixed batches of training examples.

        A loss may be NaN or infinite. The list is empty for a model that cannot be scored.
        """
        recipe = self._recipe
        if not (recipe.has_own_test_step or (self.can_score and self._has_loss())):
            return []
        if not self._sample:
            self._sample = self._take_sample()
        self._model.set_weights(weights)
        losses = []
        for batch in self._sample:
            x, y, sample_weights = recipe.feed(recipe.train, batch)
            if recipe.has_own_test_step:
                self._model.reset_metrics()
                losses.append(self._run_test_step(x, y, sample_weights).get("loss"))
            else:
                losses.append(recipe.loss(x, y, self._outputs(x), sample_weights, training=False))
        return [float(np.mean(loss)) for loss in losses if loss is not None]

    def _take_sample(self) -> list[Batch]:
        """Return a few interleaved batches of training examples."""
        arrays = self._recipe.train.sample(SAMPLE_BATCHES * min(SAMPLE_BATCH_SIZE, self._batch_size()))
        batch_count = min(SAMPLE_BATCHES, len(arrays[0]))
        return [[array[first::batch_count] for array in arrays] for first in range(batch_count)]

    def _batch_size(self) -> int:
        if self._recipe.has_own_test_step:  # its results may depend on the batch size, as a contrastive loss does
            return self._recipe.batch_size
        return min(MAX_BATCH_SIZE, 1 + BATCH_BYTES // self._recipe.train.example_bytes)

    def _has_loss(self) -> bool:
        return bool(self._model.loss or self._model.losses or self._recipe.has_own_compute_loss)

    def _outputs(self, x: Any) -> Any:
        with calling_model():
            return self._model(x, training=False)

    def _run_test_step(self, x: Any, y: Any, weights: Any) -> dict[str, Any]:
        batch = keras.utils.pack_x_y_sample_weight(x, self._recipe.targets(y), weights)
        with calling_model():
            return dict(self._test_step(batch) or {})

    def _score(
        self, examples: Examples, batches: Iterable[Batch], split: str, predictions: "Predictions | None" = None
    ) -> Scores:
        """Score these batches of ``examples``. ``split`` names them in an error."""
        self._model.reset_metrics()
        if self._recipe.has_own_test_step:
            return self._score_by_test_step(examples, batches, split)
        return self._score_outputs(examples, batches, split, predictions)

    def _score_by_test_step(self, examples: Examples, batches: Iterable[Batch], split: str) -> Scores:
        for batch in batches:
            logs = self._run_test_step(*self._recipe.feed(examples, batch))
        # As in evaluate(), the result is that of the model's metrics if they match the logs, and else the last logs:
        # https://github.com/keras-team/keras/blob/master/keras/src/trainers/trainer.py
        # A compiled metric that the step never updated, such as the default one that tfrig adds, has no result.
        if self._model._compile_metrics is None or self._model._compile_metrics.built:
            with calling_model():
                logs = self._model._get_metrics_result_or_logs(logs)
        if not np.isfinite(logs.get("loss", 0)).all():
            raise _not_finite_error(split)
        metrics = _finite_scalars(logs)
        return Scores(metrics, _accuracy_metric(metrics))

    def _score_outputs(
        self, examples: Examples, batches: Iterable[Batch], split: str, predictions: "Predictions | None"
    ) -> Scores:
        """Do the work of Keras's test_step here, where the outputs can be checked, counted and kept."""
        example_count = 0
        loss_sum = 0.0
        correct_counts = []
        for batch in batches:
            x, y, weights = self._recipe.feed(examples, batch)
            outputs = self._outputs(x)
            if not all(np.isfinite(np.asarray(part, np.float64)).all() for part in tf.nest.flatten(outputs)):
                raise _not_finite_error(split)
            rows = len(tf.nest.flatten(x)[0])
            example_count += rows
            if self._has_loss():
                loss_sum += float(np.mean(self._recipe.loss(x, y, outputs, weights, training=False))) * rows
            targets = self._recipe.targets(y)
            with calling_model():
                logs = self._model.compute_metrics(x, targets, outputs, weights)

            if tf.is_tensor(outputs) and tf.is_tensor(y):
                values = np.asarray(outputs, np.float64)
                labels = y.numpy().reshape(rows, -1)
                if examples.has_classes and values.ndim == 2 and values.shape[1] > 1:
                    correct_counts.append(int((values.argmax(axis=1) == labels.ravel()).sum()))
                if predictions:
                    predictions.add(values.reshape(rows, -1), labels)

        loss = loss_sum / example_count if self._has_loss() else np.nan
        metrics = _finite_scalars({**logs, "loss": loss})
        accuracy = sum(correct_counts) / example_count if correct_counts else _accuracy_metric(metrics)
        return Scores(metrics, accuracy, predictions.baseline(accuracy) if predictions else None)


def _not_finite_error(split: str) -> TfrigError:
    return TfrigError(f"The model gives NaN or infinity on the {split} data. Check that data and the model.")


def _finite_scalars(logs: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in logs.items() if np.ndim(value) == 0 and np.isfinite(value)}


def _accuracy_metric(metrics: dict[str, float]) -> float | None:
    """Return the accuracy that the model itself reports, for outputs that are not one score for each class."""
    for name in _ACCURACY_METRICS:
        if name in metrics:
            return metrics[name]
    return None


class Predictions:
    """A model's outputs and the labels over the test data, from which the finding not-learning gets its baseline."""

    def __init__(self, model: Any) -> None:
        self._loss_name = loss_name(model)
        self._outputs: list[NDArray[Any]] = []
        self._labels: list[NDArray[Any]] = []

    def add(self, outputs: NDArray[Any], labels: NDArray[Any]) -> None:
        """Keep a batch, as two matrices with one row for each example."""
        if labels.shape[1] > MAX_KEPT_WIDTH:
            return
        self._labels.append(labels)
        if outputs.shape[1] <= MAX_KEPT_WIDTH:
            self._outputs.append(outputs.astype(np.float32))

    def baseline(self, accuracy: float | None) -> Baseline | None:
        """Compare the model with always guessing the mean or the commonest class.

        Returns None unless the task is a plain regression, or a classification with one class for each example.
        """
        if not self._labels:
            return None
        labels = np.concatenate(self._labels)
        outputs = np.concatenate(self._outputs) if self._outputs else None
        if self._loss_name in _REGRESSION_LOSSES and outputs is not None and outputs.shape == labels.shape:
            return _regression_baseline(outputs.astype(np.float64), labels)

        if accuracy is None or "crossentropy" not in self._loss_name:
            return None
        if (labels % 1).any():  # soft labels name no one class
            return None
        if labels.shape[1] == 1:
            classes = labels.ravel().astype(np.int64)
        elif self._loss_name.startswith("categorical"):
            classes = labels.argmax(axis=1)
        else:
            return None
        _, class_sizes = np.unique(classes, return_counts=True)
        guess_accuracy = class_sizes.max() / len(classes)
        auc = None if outputs is None else _mean_auc(outputs, classes)
        return Baseline(examples=len(classes), accuracy=(accuracy, guess_accuracy), auc=auc)


def _regression_baseline(outputs: NDArray[Any], labels: NDArray[Any]) -> Baseline:
    model_errors = outputs - labels
    guess_errors = labels.mean(axis=0) - labels
    return Baseline(
        examples=len(labels),
        squared_error=(np.square(model_errors).mean(), np.square(guess_errors).mean()),
        absolute_error=(np.abs(model_errors).mean(), np.abs(guess_errors).mean()),
    )


def _mean_auc(scores: NDArray[Any], classes: NDArray[Any]) -> float | None:
    """Return the area under the ROC curve of each class against the rest, averaged over the classes that occur.

    A single column of scores is that of class 1.
    """
    if scores.shape[1] == 1:
        scores = np.hstack([-scores, scores])
    scores = scores - scores.mean(axis=1, keepdims=True)  # logits are defined only up to a shift
    areas = []
    for number, column in enumerate(scores.T):
        positives = column[classes == number]
        negatives = np.sort(column[classes != number])
        if len(positives) and len(negatives):
            # The area is the chance that a negative scores lower than a positive, with ties counting half.
            lower = np.searchsorted(negatives, positives, "left")
            lower_or_tied = np.searchsorted(negatives, positives, "right")
            areas.append(((lower + lower_or_tied) / 2).mean() / len(negatives))
    return float(np.mean(areas)) if areas else None


def apply_constraints(model: Any, weights: Arrays) -> Arrays:
    """Return the weights within their Keras constraints, since the outer momentum can carry a weight past those."""
    allowed = []
    for variable, value in zip(model.weights, weights, strict=True):
        if variable.constraint and variable.trainable:
            value = np.asarray(variable.constraint(tf.constant(value)))
        allowed.append(value)
    return allowed


def class_names(recipe: Recipe, classes: list[str] | None) -> list[str] | None:
    """Return the classes that the model's outputs stand for, in order, or None if it predicts a quantity."""
    if not classes:
        return None
    outputs = recipe.first_outputs()
    if not tf.is_tensor(outputs) or outputs.shape.rank > 2:
        return None
    width = outputs.shape[-1]
    if width == 1:
        loss = loss_name(recipe.model)
        is_binary_classifier = len(classes) == 2 and ("entropy" in loss or "hinge" in loss)
        return classes if is_binary_classifier else None
    are_numbers = classes == [str(number) for number in range(len(classes))]
    if are_numbers and width > len(classes):  # the data lacks the model's last classes
        return [str(number) for number in range(width)]
    return classes


def evaluate_and_save(
    recipe: Recipe, scorer: Scorer, saver: ModelSaver, recorder: Recorder, check_stop: Callable[[], None]
) -> None:
    """Record the final weights' hash and their scores on the test data. Save the model, even if scoring fails."""
    result = recorder.result
    result.weights_sha256 = _weights_sha256(recipe.model)
    try:
        if recipe.test and scorer.can_score:
            scores = scorer.test(recipe.test, check_stop)
            result.test_metrics = scores.metrics
            result.test_accuracy = scores.accuracy
            recorder.timeline.baseline = scores.baseline
        elif recipe.test:
            recorder.say("The test data is not scored. To evaluate the model, give it a test_step().")
    finally:
        saver.save(recorder.folder)


def _weights_sha256(model: Any) -> str:
    digest = hashlib.sha256()
    for weight in model.get_weights():
        digest.update(weight.tobytes())
    return digest.hexdigest()
