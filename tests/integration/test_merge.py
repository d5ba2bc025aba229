"""`--merge auto` with real TensorFlow: what a worker's steps are given, and what the ps makes of their change."""

import numpy as np
import pytest

from counting import newest_checkpoint
from rig import SCRIPTS, multi_chunk_log
from tfrig.common.job import TrainSettings
from tfrig_trainer.exchange.layout import Layout
from tfrig_trainer.model.examples import Examples
from tfrig_trainer.train.merge import MergeRule, Scaling

STEADY = SCRIPTS / "steady_model.py"
X = np.random.default_rng(0).normal(2, size=(16, 3)).astype(np.float32)


def recipe_for(optimizer, momentum=0.99, dtype=None):
    import keras

    from tfrig_trainer.model.recipe import Recipe

    keras.utils.set_random_seed(0)
    layers = [keras.Input((3,)), keras.layers.BatchNormalization(momentum=momentum, dtype=dtype), keras.layers.Dense(1)]
    (model := keras.Sequential(layers)).compile(optimizer, "mse")
    rate = getattr(optimizer, "inner_optimizer", optimizer).get_config()["learning_rate"]
    return Recipe(model, 10, None if isinstance(rate, dict) else rate, False, Examples(X, X[:, :1], 1), None)


def twins():
    """Each optimizer, and one with the settings that it should act on for 4 workers at twice the rate."""
    from keras import optimizers as o

    falling = o.schedules.ExponentialDecay
    return {
        "Adam": (o.Adam(0.01), o.Adam(0.02, beta_1=0.9**4)),
        "loss scale": (o.LossScaleOptimizer(o.AdamW(0.01)), o.LossScaleOptimizer(o.AdamW(0.02, beta_1=0.9**4))),
        "RMSprop": (o.RMSprop(0.01), o.RMSprop(0.02)),
        "momentum": (o.SGD(0.01, 0.5, weight_decay=1.875), o.SGD(0.02 * 1.875, 0.5**4, weight_decay=1.0)),
        "schedule": (o.SGD(falling(0.1, 10, 0.5)), o.SGD(falling(0.2 * 0.5**3, 10, 0.5**4))),
    }


@pytest.mark.parametrize(
    ("name", "compiled_steps"),
    [("Adam", 0), ("loss scale", 0), ("RMSprop", 0), ("momentum", 0), ("schedule", 0), ("schedule", 4)],
)
def test_a_chunk_steps_at_the_whole_runs_pace_and_leaves_the_model_as_it_was(name, compiled_steps):
    import keras
    import tensorflow as tf

    from tfrig_trainer.exchange.step import encode_scaling, trace_step

    ours, theirs = twins()[name]
    recipe, twin = recipe_for(ours), recipe_for(theirs, momentum=0.99**4).model
    weights, config = recipe.model.get_weights(), keras.saving.serialize_keras_object(recipe.model)
    layout = Layout(weights, 1, {2, 3})
    step = trace_step(recipe, layout, 4, compiled_steps, paced=True)
    assert keras.saving.serialize_keras_object(recipe.model) == config
    for variable, array in step.data:
        variable.assign(array)
    scaling = tf.constant(encode_scaling(Scaling(rate_factor=2, first_step=30, stride=4, momentum_power=4)))
    step.function(tf.range(16), tf.constant(0), tf.constant(0.0), scaling, *(p[0] for p in layout.split(weights)))
    twin.fit(X, X[:, :1], batch_size=4, shuffle=False, verbose=0)
    for got, expected in zip(recipe.model.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "settings", "words"),
    [
        (lambda o: o.Adam(), {}, "makes the learning rate 6 times as high. "),
        (lambda o: o.RMSprop(0.01), {}, "2.5 times as high and the merged change 2.4 times"),
        (lambda o: o.Adam(o.schedules.CosineDecay(0.0, 900, warmup_target=0.02, warmup_steps=90)), {}, "1.3 times as"),
        (lambda o: o.Adam(), {"learning_rate": 0.001}, "makes the merged change 6 times"),
        (lambda o: o.SGD(1e-6, 0.9), {}, "from 0.9 to 0.66, and to keep its steps as long, each gradient counts 3.4"),
        (lambda o: o.Adam(lambda: 1e-5), {}, "makes the merged change 6 times"),
        (lambda o: o.SGD(), {"mode": "sync", "local_steps": 1}, None),
        (lambda o: o.Lion(), {}, "adds no gain, since it has no rule for the optimizer Lion"),
        (lambda o: o.RMSprop(momentum=0.9), {}, "no rule for RMSprop with momentum"),
        (lambda o: o.Adam(), {"merge": "average"}, None),
    ],
)
def test_the_run_says_what_the_rule_changes(make, settings, words):
    from dataclasses import replace

    from keras import optimizers

    from tfrig_trainer.model.optimizer import choose_rule
    from tfrig_trainer.train.merge_notes import describe_changes

    recipe, chosen = replace(recipe_for(make(optimizers)), epochs=100), TrainSettings(worker_batch_size=1, **settings)
    rule = choose_rule(chosen, recipe, "learning_rate" in settings)
    assert words in describe_changes(rule, 4) if words else not (rule.is_paced or rule.has_gain(4))


@pytest.mark.parametrize(
    ("settings", "is_table", "gains"),
    [
        ({"model": "mlp"}, False, ["3", "3", "6"]),
        ({"model": "mlp"}, True, ["3", "6", "12"]),
        ({"model": "mlp", "mode": "sync"}, False, ["3", "6", "12"]),
        ({"model": "mlp", "learning_rate": 0.1}, False, ["3", "6", "12"]),
        ({"model": "softmax"}, False, ["3", "6", "12"]),
    ],
)
def test_only_mlps_own_rate_gets_half_the_gain_in_async_with_over_two_workers(settings, is_table, gains):
    from tfrig_trainer.model.built_in import built_in_recipe
    from tfrig_trainer.model.optimizer import choose_rule
    from tfrig_trainer.train.merge_notes import describe_changes

    chosen, data = TrainSettings(epochs=1000, worker_batch_size=1, **settings), Examples(X, np.arange(16) % 2, 1)
    rule = choose_rule(chosen, built_in_recipe(chosen, data, data, 0.1, is_table), "learning_rate" in settings)
    for workers, gain in zip((2, 4, 8), gains, strict=True):
        assert f"the merged change {gain} times as large" in (text := describe_changes(rule, workers))
        assert ("half the usual" in text) == (int(gain) < 1.5 * workers)


@pytest.mark.parametrize(("rounds_per_gain", "gain", "is_half"), [(2, 2, False), (9, 3, True)])
def test_a_gain_that_the_rounds_limit_is_not_called_half_the_usual(rounds_per_gain, gain, is_half):
    from tfrig_trainer.train.merge import MIN_ROUNDS_PER_GAIN, MergeRule
    from tfrig_trainer.train.merge_notes import describe_changes

    epochs = rounds_per_gain * MIN_ROUNDS_PER_GAIN  # of one round each
    text = describe_changes(MergeRule(sync=False, epoch_examples=4, batch_size=1, epochs=epochs, halves_gain=True), 4)
    assert f"the merged change {gain} times as large" in text
    assert ("half the usual" in text) == is_half


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "mixed_float16"])
def test_batch_normalization_of_any_dtype_can_be_paced(dtype):
    import tensorflow as tf

    from tfrig_trainer.exchange.step import encode_scaling, trace_step

    recipe = recipe_for(twins()["Adam"][0], dtype=dtype)
    layout = Layout(weights := recipe.model.get_weights(), 1, {2, 3})
    step = trace_step(recipe, layout, 16, paced=True)
    for variable, array in step.data:
        variable.assign(array)
    scaling = tf.constant(encode_scaling(Scaling(stride=8)))
    step.function(tf.range(16), tf.constant(0), tf.constant(0.0), scaling, *(p[0] for p in layout.split(weights)))
    np.testing.assert_allclose(np.float32(recipe.model.get_weights()[2]), (1 - 0.99**8) * X.mean(0), rtol=0.02)


def test_the_saved_model_keeps_its_constraints():
    import keras

    from tfrig_trainer.model.evaluation import constrained

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_constraint="non_neg")])
    kernel, bias = constrained(model, [np.float32([[-1], [2]]), np.float32([-3])])
    assert (kernel.ravel().tolist(), bias.tolist()) == ([0, 2], [-3])


def steady_result(rule, steps, rounds, weight=0.0, velocity=0.0):
    """Worked out from the rule, for 2 workers whose every step adds 1 to the weight."""
    for done in rounds:
        scaling = rule.scaling(done, 2)
        for share in [1] if rule.sync else [0.5, 0.5]:
            leak, push = scaling.leak_and_push(share)
            velocity += steps * share - leak * velocity
            weight += steps * share + push * velocity
    return weight, velocity


@pytest.mark.parametrize(("mode", "steps"), [("sync", 40), ("sync", 2), ("async", 2)])
def test_the_merges_momentum_goes_through_every_kind_of_call_and_a_resume(quick_rig, tmp_path, mode, steps):
    x = np.zeros((800, 1), np.float32)
    np.savez(data := tmp_path / "zeros.npz", x_train=x, y_train=x + 0.5, x_test=x[:2], y_test=x[:2] + 0.5)
    settings = {"model": STEADY, "data": data, "mode": mode, "worker_batch_size": 1, "local_steps": steps, "epochs": 1}
    state, earlier = (0.0, 0.0), None
    for epochs, ps in ((1, 2), (2, 1)):
        run = quick_rig.cluster(2, ps).train(**({"resume": earlier, "epochs": 2} if earlier else settings))
        result, earlier = run.wait(), run.folder
        assert "the merged change 3 times as large" in result.config["merge_changes"][0], result.error
        assert multi_chunk_log(run.folder) == ["Multi-chunk calls are ready for 2 workers."] * (steps == 2)
        rule = MergeRule(mode == "sync", 800, 1, epochs, steps)
        state = steady_result(rule, steps, range(800 * epochs - 800, 800 * epochs, 2 * steps), *state)
        saved, close = newest_checkpoint(run.folder), 1e-4 if mode == "sync" else 0.02  # async has no fixed order
        assert saved.weights[0] == pytest.approx([state[0]] * 3, rel=close)
        assert saved.velocity[0] == pytest.approx([state[1]] * 3, rel=10 * close)


def test_a_model_that_only_the_gain_makes_diverge_is_trained_all_the_same(quick_rig, tmp_path):
    """Each step overshoots the best weight by nine tenths. Three in a row do too, which momentum builds on."""
    x = np.ones((600, 1), np.float32)
    np.savez(data := tmp_path / "ones.npz", x_train=x, y_train=x / 2, x_test=x[:2], y_test=x[:2] / 2)
    (model := tmp_path / "edge.py").write_text(
        "import keras\ndef build_model():\n"
        "    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])\n"
        "    model.compile(keras.optimizers.SGD(0.95), 'mse')\n    return model\n"
    )
    run = quick_rig.cluster().train(model=model, data=data, mode="sync", worker_batch_size=1, local_steps=3, epochs=2)
    result = run.wait()
    assert [event.kind for event in result.events] == ["merge-fell-back"], result.error
    assert result.examples == 1200 and result.test_metrics["loss"] < 1e-8
