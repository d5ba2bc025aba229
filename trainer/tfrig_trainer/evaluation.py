"""The end of a run: score the final weights on the test data, which training never saw, and save the model."""

import hashlib
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tfrig.common.checkpoint import Arrays
from tfrig.common.errors import TfrigError
from tfrig.common.folder import replacing
from tfrig_trainer.examples import Examples
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.step import scaled

BATCH_SIZE = 500


def evaluate_and_save(model: Any, weights: Arrays, test: Examples, recorder: Recorder) -> None:
    result = recorder.result
    model.set_weights(weights)
    result.weights_sha256 = hashlib.sha256(b"".join(weight.tobytes() for weight in weights)).hexdigest()

    model.reset_metrics()
    correct: int | None = 0 if test.has_classes else None
    loss_sum = 0.0
    for start in range(0, len(test), BATCH_SIZE):
        x, y = (np.array(array[start : start + BATCH_SIZE]) for array in (test.x, test.y))
        x = scaled(x, test.scale)
        outputs = model(x, training=False)
        loss_sum += float(model.compute_loss(x, y, outputs, training=False)) * len(y)
        metrics = model.compute_metrics(x, y, outputs)
        predicted = _classes(np.asarray(outputs), test)
        correct = None if correct is None or predicted is None else correct + int((predicted == y.ravel()).sum())
    scalars = {name: float(value) for name, value in metrics.items() if np.ndim(value) == 0}
    scalars["loss"] = loss_sum / len(test)
    result.test_metrics = {name: value for name, value in scalars.items() if np.isfinite(value)}
    result.test_accuracy = None if correct is None else correct / len(test)

    try:
        with tempfile.TemporaryDirectory() as scratch, replacing(recorder.folder.model) as file:
            model.save(saved := Path(scratch, "model.keras"))
            with saved.open("rb") as source:
                shutil.copyfileobj(source, file)
    except OSError as error:
        raise TfrigError(f"model.keras could not be written: {error.strerror}. Free some space.") from error


def _classes(outputs: Any, test: Examples) -> Any:
    """The classes that the outputs stand for, or None if they are not scores of classes."""
    return outputs.argmax(axis=1) if outputs.ndim == 2 and outputs.shape[1] > 1 else None
