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


def chosen(make_layers, x, jit_compile=None, worker_steps=2000, optimizer="adam", obstacle=None):
    import keras

    from tfrig_trainer.models.recipe import Recipe
    from tfrig_trainer.models.xla import uses_xla

    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *make_layers(keras.layers)])
    model.add(keras.layers.Dense(2, "softmax"))
    model.compile(optimizer, "sparse_categorical_crossentropy")
    data = Examples(x, np.arange(len(x), dtype=np.int32) % 2, 1)
    said = []
    recipe = Recipe(model, 1, 0.001, decays=False, train=data, test=None, jit_compile=jit_compile)
    return uses_xla(recipe, 64, worker_steps, said.append, obstacle), said


def test_a_long_run_of_a_recurrent_model_is_compiled_unless_it_convolves_or_the_user_says_no():
    x = np.ones((4, 5, 3), "float32")
    assert chosen(lambda layers: [layers.GRU(4)], x) == (True, [])
    assert chosen(lambda layers: [layers.GRU(4)], x, worker_steps=100) == (False, [])
    assert chosen(lambda layers: [layers.GRU(4)], x, jit_compile=False) == (False, [])
    assert chosen(lambda layers: [layers.Conv1D(2, 2), layers.GRU(4)], x) == (False, [])
    assert chosen(lambda layers: [layers.GRU(4, dropout=0.1)], x) == (True, [])
    assert chosen(lambda layers: [layers.Flatten()], x, jit_compile=True, worker_steps=1) == (True, [])


def test_any_other_model_is_compiled_in_a_longer_run_unless_one_of_its_ops_does_not_suit():
    import tensorflow as tf

    def is_compiled(make_layer, worker_steps=10_000):
        x = np.ones((4, 5, 3), "float32")
        return chosen(
            lambda layers: [layers.Dense(3), make_layer(layers), layers.Flatten()], x, worker_steps=worker_steps
        )[0]

    assert is_compiled(lambda layers: layers.BatchNormalization())
    assert not is_compiled(lambda layers: layers.BatchNormalization(), worker_steps=2000)
    assert not is_compiled(lambda layers: layers.Dropout(0.1))
    # XLA can translate this only if the batch is a constant.
    assert not is_compiled(lambda layers: layers.Lambda(lambda x: x + tf.reduce_sum(tf.range(x[0, 0, 0])), (5, 3)))
    assert not is_compiled(lambda layers: layers.Lambda(lambda x: tf.nn.conv1d(x, tf.ones([2, 3, 1]), 1, "SAME")))
    assert not is_compiled(lambda layers: layers.Lambda(lambda x: tf.debugging.check_numerics(x, "x")))


@pytest.mark.parametrize(("highest_id", "is_compiled"), [(9, True), (10, False)])
def test_an_id_out_of_range_keeps_the_error_that_xla_would_hide(highest_id, is_compiled):
    x = np.full((4, 5), highest_id, "int32")
    assert chosen(lambda layers: [layers.Embedding(10, 2), layers.LSTM(4)], x) == (is_compiled, [])


def test_a_lookup_whose_ids_cannot_be_checked_is_not_compiled():
    import tensorflow as tf

    def shifted(layers):
        return [layers.Lambda(lambda ids: ids + 1), layers.Embedding(10, 2), layers.LSTM(4)]

    def by_hand(layers):
        return [layers.Lambda(lambda ids: tf.gather(tf.ones([10, 2]), ids)), layers.LSTM(4)]

    x = np.full((4, 5), 9, "int32")
    assert chosen(shifted, x) == chosen(by_hand, x) == (False, [])


def test_an_optimizer_that_cannot_be_compiled_trains_without():
    import keras
    import tensorflow as tf

    class TextRate(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 / (1 + tf.strings.to_number(tf.strings.as_string(step)))

    x = np.ones((4, 5, 3), "float32")
    assert chosen(lambda layers: [layers.GRU(4)], x, optimizer=keras.optimizers.SGD(TextRate())) == (False, [])


def test_a_user_who_asked_for_xla_is_told_what_rules_it_out():
    x = np.ones((4, 3), "float32")
    is_compiled, (message,) = chosen(lambda layers: [], x, jit_compile=True, obstacle="a worker has a GPU")
    assert not is_compiled and message.endswith("without XLA: a worker has a GPU.")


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
