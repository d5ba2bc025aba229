"""Validation and Keras callbacks, against what fit does with them."""

import csv
import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from counting import newest_checkpoint

#: With one batch for all the data, the order of the examples makes no difference, and so fit is an exact yardstick.
AS_FIT = {"mode": "sync", "local_steps": 1, "worker_batch_size": 32}
MODEL = """
import keras
from keras import callbacks

def build_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.05), "mse", metrics=["mae"])
    return model

def build_callbacks():
    return [{}]
"""
ALL_FOUR = """
    callbacks.ReduceLROnPlateau(factor=0.5, patience=2),
    callbacks.EarlyStopping(patience=5, restore_best_weights=True),
    callbacks.ModelCheckpoint("best.keras", save_best_only=True),
    callbacks.CSVLogger("log.csv"),
"""


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    """On its way to a slope of 2, the model passes the validation data's slope of 1."""
    x = np.linspace(-2, 2, 64, dtype=np.float32)[:, None]
    arrays = {"x_train": x, "y_train": 2 * x, "x_val": x, "y_val": x, "x_test": x, "y_test": 5 * x}
    np.savez(path := tmp_path_factory.mktemp("data") / "line.npz", **arrays)
    return path


def logged(path):
    with path.open() as file:
        return [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]


def write(folder, callbacks):
    (path := folder / "model.py").write_text(MODEL.format(callbacks))
    return path


def test_the_four_stock_callbacks_do_what_they_do_under_fit_across_a_resume(quick_rig, line, tmp_path, monkeypatch):
    import keras

    path = write(tmp_path, ALL_FOUR)
    first = quick_rig.cluster().train(model=path, data=line, epochs=8, **AS_FIT)
    assert first.wait().status == "finished", first.wait().error
    run = quick_rig.cluster().train(resume=first.folder, epochs=100)
    assert [event.kind for event in run.wait().events] == ["stopped-early"], run.wait().error

    monkeypatch.chdir(tmp_path)
    file, data = runpy.run_path(path), np.load(line)
    model, validation = file["build_model"](), (data["x_val"], data["y_val"])
    model.fit(data["x_train"], data["y_train"], 64, 100, 0, file["build_callbacks"](), validation_data=validation)
    expected, ours = logged(tmp_path / "log.csv"), logged(run.folder / "cwd" / "log.csv")
    assert 8 < len(expected) == len(ours) and expected[-1]["learning_rate"] < 0.02
    for theirs, row in zip(expected, ours, strict=True):
        assert row == pytest.approx({key: theirs[key] for key in row}, rel=1e-3, abs=1e-6)
    assert set(ours[0]) == {"epoch", "loss", "mae", "val_loss", "val_mae", "learning_rate"}
    for saved in ("model.keras", "cwd/best.keras"):
        assert keras.saving.load_model(run.folder / saved).get_weights()[0] == pytest.approx(
            model.get_weights()[0], 1e-5
        )
    assert newest_checkpoint(run.folder).header.examples == 64 * len(expected)


def test_in_async_an_early_stop_ends_a_long_run_with_the_best_weights(quick_rig, line, tmp_path):
    run = quick_rig.cluster().train(model=write(tmp_path, ALL_FOUR), data=line, epochs=10_000, worker_batch_size=16)
    result, log = run.wait(), logged(run.folder / "cwd" / "log.csv")
    assert [row["epoch"] for row in log] == list(range(len(log))) and result.examples <= 64 * (len(log) + 1)
    # The test data has 5 times the validation data's slope, so its error tells which weights were kept.
    best = min(log, key=lambda row: row["val_loss"])
    assert abs(result.test_metrics["mae"] - 4 * np.abs(np.linspace(-2, 2, 64)).mean()) <= best["val_mae"] + 1e-4


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        ("callbacks.TerminateOnNaN()", "TerminateOnNaN runs on every batch"),
        ("callbacks.LambdaCallback(on_train_batch_end=print)", "LambdaCallback runs on every batch"),
        ('callbacks.ModelCheckpoint("a.keras", save_freq=10)', 'Give it save_freq="epoch"'),
        ("callbacks.EarlyStopping()", "monitors val_loss.*--validation-split"),
        ('callbacks.EarlyStopping("mae")', "monitors mae.*Choose one of loss"),
        ('callbacks.CSVLogger("/log.csv")', "not on this machine"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_by_name(tmp_path, callback, message):
    from tfrig.common.errors import InputError
    from tfrig_trainer.models.callbacks import check_callback
    from tfrig_trainer.models.recipe import Recipe

    file = runpy.run_path(write(tmp_path, callback))
    recipe = Recipe(file["build_model"](), 1, 0.05, False, None, None, callbacks=file["build_callbacks"]())
    with pytest.raises(InputError, match=message):
        check_callback(recipe.callbacks[0], ["loss"], recipe, in_container=True)


def test_a_resume_within_an_epoch_does_not_apply_a_scheduler_twice(tmp_path):
    from tfrig.common.checkpoint import CallbackState, Checkpoint
    from tfrig_trainer.models.callbacks import EpochReviewer
    from tfrig_trainer.models.recipe import Recipe
    from tfrig_trainer.training.outer_optimizer import OuterOptimizer

    file, state = (
        runpy.run_path(write(tmp_path, "callbacks.LearningRateScheduler(lambda _, r: r / 2)")),
        CallbackState(),
    )
    for _ in range(2):
        recipe = Recipe(file["build_model"](), 2, 0.05, False, None, None, callbacks=file["build_callbacks"]())
        saver, recorder = SimpleNamespace(whole_model=recipe.model), SimpleNamespace(say=print)
        header = SimpleNamespace(callbacks=state, examples=0)
        start = Checkpoint(header, recipe.model.get_weights(), [])
        state = (
            EpochReviewer(recipe, OuterOptimizer(True, 1, 1, 2), [], None, None, saver, recorder).begin(start, 0).state
        )
        assert state.rate_scale == pytest.approx(0.5)
