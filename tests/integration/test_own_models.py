"""Users' own models and data."""

import subprocess
import sys

import numpy as np
import pytest

from rig import REPOSITORY, stretch_log

EXAMPLES = REPOSITORY / "examples"
SCORE = """
import sys, keras, numpy as np
data = np.load(sys.argv[2])
scores = keras.saving.load_model(sys.argv[1]).predict(data["x_test"].reshape(-1, 784) / 255, batch_size=500, verbose=0)
print((scores.argmax(axis=1) == data["y_test"]).mean())
"""
REGRESSION = """
import keras
from widths import HIDDEN

def build_model():
    frozen = keras.layers.Dense(HIDDEN, trainable=False, kernel_initializer=keras.initializers.Identity())
    model = keras.Sequential([keras.Input((3, 2)), keras.layers.Flatten(), frozen, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 500), 0.5), "mse", metrics=["mae"])
    return model
"""
BROKEN = """
import keras

class Wrong(keras.layers.Layer):
    def call(self, x, training=False):
        return self.no_such_thing if training else x

def build_model():
    return keras.Sequential([keras.Input((28, 28)), keras.layers.Flatten(), Wrong(), keras.layers.Dense(10)])
"""


def test_dropout_batch_norm_and_adam_train_and_the_model_scores_the_same_in_a_fresh_process(rig, small_data):
    run = rig.cluster().train(model=EXAMPLES / "model.py", data=small_data)
    result = run.wait()
    assert result.test_accuracy > 0.83 and result.config["learning_rate"] == 0.002
    command = [sys.executable, "-c", SCORE, run.folder / "model.keras", small_data]
    fresh = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout
    assert float(fresh) == pytest.approx(result.test_accuracy, abs=2e-4)


def test_a_stale_change_cannot_push_a_moving_statistic_past_what_the_workers_saw():
    """Two workers pull a variance of 1, and both find 0.02. It must neither overshoot nor lag behind."""
    import tensorflow as tf

    from tfrig_trainer import graphs, layout

    names = graphs.Names(layout.Layout([np.ones(1, np.float32)], 1, untrained=[0]), on_trainer=True)
    names.devices = ["/device:CPU:0"]
    store = graphs.StoreGraph(names)
    with store.graph.as_default(), tf.compat.v1.Session() as session:
        session.run(store.write, {store.values[0][0]: [1]})
        for key in range(2):
            session.run(tf.raw_ops.MapStage(key=np.int64(key), indices=[0], values=[[0.02]], **names.stage))
            session.run(store.commit, {store.commits: [[key, 0.5]]})
            assert session.run(store.read)[0][0] == pytest.approx([0.02], abs=1e-6)


def test_regression_from_a_csv_with_a_frozen_layer_and_a_sibling_import(rig, tmp_path):
    import keras

    x = np.random.default_rng(0).normal(size=(1000, 6)).round(3)
    rows = np.column_stack([x, x @ np.arange(6) + 0.5])
    np.savetxt(tmp_path / "table.csv", rows, "%.4f", ";", header="a;b;c;d;e;f;target", comments="")
    (tmp_path / "my.py").write_text(REGRESSION)
    (tmp_path / "widths.py").write_text("HIDDEN = 6\n")
    result = rig.json("train", "--model", tmp_path / "my.py", "--data", tmp_path / "table.csv", "--mode", "sync")
    assert (result["test_accuracy"], result["examples"]) == (None, 10 * 800)
    assert result["test_metrics"]["mae"] < 0.01
    frozen = keras.saving.load_model(rig.runs / "latest" / "model.keras").get_weights()[0]
    np.testing.assert_array_equal(frozen, np.eye(6))


def test_an_error_in_the_model_shows_the_users_lines_and_not_ours(rig, small_data, tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN)
    said = rig.tfrig("train", "--model", tmp_path / "broken.py", "--data", small_data, status=2).stderr
    assert f'File "{tmp_path}/broken.py", line 6' in said and "return self.no_such_thing" in said
    assert "tfrig_trainer" not in said and "keras/src" not in said


@pytest.mark.parametrize(("source", "words"), [("def build_model(:\n", "line 1"), ("x = 1\n", "no build_model")])
def test_a_model_file_that_cannot_work_is_refused_at_once(rig, tmp_path, source, words):
    (tmp_path / "my.py").write_text(source)
    assert words in rig.tfrig("train", "--model", tmp_path / "my.py", status=2).stderr


@pytest.mark.long
@pytest.mark.parametrize("local_steps", ["auto", 1])
def test_a_data_function_is_read_on_the_workers(rig, small_data, tmp_path, local_steps):
    folder = tmp_path / "records"
    folder.mkdir(mode=0o755)
    with np.load(small_data) as data:
        for split in ("train", "test"):
            records = np.column_stack([data[f"y_{split}"].astype(np.uint8), data[f"x_{split}"].reshape(-1, 784)])
            records[:1001].tofile(folder / f"{split}.bin")
    flags = ["--model", EXAMPLES / "streamed_model.py", "--data", folder, "--epochs", 20, "--local-steps", local_steps]
    result = rig.json("train", *flags, "--workers", 2)
    assert stretch_log(rig.runs / "latest") == ["Stretches are ready for 2 workers."] * (local_steps == 1)
    assert result["test_accuracy"] > 0.8 and result["examples"] == 20 * 1001
    assert all(node["examples"] for node in result["nodes"] if node["role"] == "worker")
