"""Whether XLA compiles a model's steps: the user's choice, and otherwise its ops and the run's length."""

import numpy as np
import pytest

from tfrig_trainer.models.examples import Examples

GRU = """
import keras
def build_model():
    model = keras.Sequential([keras.Input((4, 3)), keras.layers.GRU(8), keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", jit_compile={})
    return model
"""


def chosen(make_layers, x, jit_compile=None, run_steps=5000):
    import keras

    from tfrig_trainer.models.recipe import Recipe
    from tfrig_trainer.models.xla import uses_xla

    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *make_layers(keras.layers)])
    model.add(keras.layers.Dense(2, "softmax"))
    model.compile("adam", "sparse_categorical_crossentropy")
    data = Examples(x, np.arange(len(x), dtype=np.int32) % 2, 1)
    said = []
    recipe = Recipe(model, 1, 0.001, decays=False, train=data, test=None, jit_compile=jit_compile)
    return uses_xla(recipe, 64, run_steps, said.append), said


def test_a_long_run_of_a_recurrent_model_is_compiled_unless_it_convolves_or_the_user_says_no():
    x = np.ones((4, 5, 3), "float32")
    assert chosen(lambda layers: [layers.GRU(4)], x) == (True, [])
    assert chosen(lambda layers: [layers.GRU(4)], x, run_steps=100) == (False, [])
    assert chosen(lambda layers: [layers.GRU(4)], x, jit_compile=False) == (False, [])
    assert chosen(lambda layers: [layers.Conv1D(2, 2), layers.GRU(4)], x) == (False, [])
    assert chosen(lambda layers: [layers.GRU(4, dropout=0.1)], x) == (True, [])
    assert chosen(lambda layers: [layers.Flatten()], x, jit_compile=True, run_steps=1) == (True, [])


def test_any_other_model_is_compiled_in_a_longer_run_unless_one_of_its_ops_does_not_suit():
    import tensorflow as tf

    def is_compiled(make_layer, run_steps=10_000):
        x = np.ones((4, 5, 3), "float32")
        return chosen(lambda layers: [layers.Dense(3), make_layer(layers), layers.Flatten()], x, run_steps=run_steps)[0]

    assert is_compiled(lambda layers: layers.BatchNormalization())
    assert not is_compiled(lambda layers: layers.BatchNormalization(), run_steps=5000)
    assert not is_compiled(lambda layers: layers.Dropout(0.1))
    assert not is_compiled(lambda layers: layers.Lambda(lambda x: tf.nn.conv1d(x, tf.ones([2, 3, 1]), 1, "SAME")))
    assert not is_compiled(lambda layers: layers.Lambda(lambda x: tf.debugging.check_numerics(x, "x")))


@pytest.mark.parametrize(("highest_id", "is_compiled"), [(9, True), (10, False)])
def test_an_id_out_of_range_keeps_the_error_that_xla_would_hide(highest_id, is_compiled):
    x = np.full((4, 5), highest_id, "int32")
    assert chosen(lambda layers: [layers.Embedding(10, 2), layers.LSTM(4)], x) == (is_compiled, [])


def test_a_model_that_cannot_be_compiled_trains_without_and_is_told_only_if_it_asked():
    x = np.ones((4, 5), "int64")

    def hashed(layers):
        return [layers.Hashing(8), layers.Embedding(8, 2), layers.GRU(4)]

    assert chosen(hashed, x) == (False, [])
    is_compiled, (message,) = chosen(hashed, x, jit_compile=True)
    assert not is_compiled and "trains without XLA" in message


def test_compiled_steps_repeat_with_a_seed_and_end_where_plain_ones_do(quick_rig, tmp_path):
    chance = np.random.default_rng(0)
    x = chance.normal(size=(500, 4, 3)).astype("float32")
    np.savez(tmp_path / "data.npz", x=x, y=x.sum(axis=1).argmax(axis=1))

    def train(jit_compile):
        (tmp_path / "gru.py").write_text(GRU.format(jit_compile))
        options = {"model": tmp_path / "gru.py", "data": tmp_path / "data.npz", "mode": "sync", "worker_batch_size": 16}
        return quick_rig.cluster().train(epochs=2, **options).wait()

    compiled, again, plain = train(True), train(True), train(False)
    assert compiled.weights_sha256 == again.weights_sha256 != plain.weights_sha256
    assert compiled.test_metrics["loss"] == pytest.approx(plain.test_metrics["loss"], rel=1e-3)
