"""`--merge auto` with real TensorFlow: what a worker's steps are given, and what the ps makes of their change."""

import numpy as np
import pytest

from counting import newest_checkpoint
from rig import SCRIPTS
from tfrig.common.job import TrainSettings
from tfrig_trainer.graphs.sharding import Layout
from tfrig_trainer.models.examples import Examples
from tfrig_trainer.training.outer_optimizer import OuterOptimizer, Scaling

STEADY = SCRIPTS / "steady_model.py"
RULE = OuterOptimizer(sync=False, epoch_examples=16, batch_size=4, epochs=10)
X = np.random.default_rng(0).normal(2, size=(16, 3)).astype(np.float32)


def recipe_for(optimizer, momentum=0.99, dtype=None):
    import keras

    from tfrig_trainer.models.recipe import Recipe

    keras.utils.set_random_seed(0)
    layers = [keras.Input((3,)), keras.layers.BatchNormalization(momentum=momentum, dtype=dtype), keras.layers.Dense(1)]
    (model := keras.Sequential(layers)).compile(optimizer, "mse")
    rate = getattr(optimizer, "inner_optimizer", optimizer).get_config()["learning_rate"]
    return Recipe(model, 10, None if isinstance(rate, dict) else rate, False, Examples(X, X[:, :1], 1), None)


def twins():
    """Each optimizer, and one with the settings that it should act on for 4 workers and a momentum of at most 0.5."""
    from keras import optimizers as o

    falling, accumulating = o.schedules.ExponentialDecay, {"gradient_accumulation_steps": 2}
    return {
        "Adam": (o.Adam(0.01), o.Adam(0.01, beta_1=0.5)),
        "Adamax": (o.Adamax(0.01), o.Adamax(0.01, beta_1=0.5)),
        "Nadam": (o.Nadam(0.01), o.Nadam(0.01, beta_1=0.5)),
        "loss scale": (o.LossScaleOptimizer(o.AdamW(0.01)), o.LossScaleOptimizer(o.AdamW(0.01, beta_1=0.5))),
        "RMSprop": (o.RMSprop(0.01, momentum=0.75), o.RMSprop(0.02, momentum=0.5)),
        "momentum": (o.SGD(0.01, 0.9, weight_decay=1.0), o.SGD(0.05, 0.5, weight_decay=0.2)),
        "low momentum": (o.SGD(0.01, 0.3), o.SGD(0.01, 0.3)),
        "moving average": (o.SGD(0.01, use_ema=True), o.SGD(0.01, use_ema=True, ema_momentum=0.99**4)),
        "schedule": (o.SGD(falling(0.1, 10, 0.5)), o.SGD(falling(0.1 * 0.5**3, 10, 0.5**4))),
        "accumulation": (
            o.SGD(falling(0.1, 10, 0.5), **accumulating),
            o.SGD(falling(0.1 * 0.5**3, 10, 0.5**4), **accumulating),
        ),
    }


@pytest.mark.parametrize(
    ("name", "compiled_steps"),
    [
        *((name, 0) for name in ("Adam", "Adamax", "Nadam", "loss scale", "RMSprop", "momentum", "low momentum")),
        *((name, 0) for name in ("moving average", "schedule", "accumulation")),
        ("schedule", 4),
    ],
)
def test_a_chunk_follows_the_global_step_and_leaves_the_model_as_it_was(name, compiled_steps):
    import keras
    import tensorflow as tf

    from tfrig_trainer.graphs.local_steps import encode_scaling, trace_step

    ours, theirs = twins()[name]
    recipe, twin = recipe_for(ours), recipe_for(theirs, momentum=0.99**4).model
    weights, config = recipe.model.get_weights(), keras.saving.serialize_keras_object(recipe.model)
    layout = Layout(weights, 1, {2, 3})
    step = trace_step(recipe, layout, 4, compiled_steps, RULE)
    assert keras.saving.serialize_keras_object(recipe.model) == config
    for variable, array in step.data:
        variable.assign(array)
    scaling = tf.constant(encode_scaling(Scaling(first_step=30, stride=4, max_inner_momentum=0.5)))
    step.function(tf.range(16), tf.constant(0), tf.constant(0.0), scaling, *(p[0] for p in layout.split(weights)))
    ours.finalize_variable_values(recipe.model.trainable_weights)
    twin.fit(X, X[:, :1], batch_size=4, shuffle=False, verbose=0)
    for got, expected in zip(recipe.model.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_in_async_a_worker_starts_ahead_by_a_part_of_its_last_update():
    import keras
    import tensorflow as tf

    from tfrig_trainer.graphs.local_steps import encode_scaling, trace_step
    from tfrig_trainer.models.recipe import Recipe

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.25), "mse")  # a step goes half the way to 8
    data = Examples(np.float32([[1]]), np.float32([[8]]), 1)
    step = trace_step(Recipe(model, 1, 0.25, False, data, None), Layout(model.get_weights(), 1), 1, outer=RULE)
    for variable, array in step.data:
        variable.assign(array)
    scaling = tf.constant(encode_scaling(Scaling(lookahead=0.5)))
    updates = [step.function(tf.range(1), tf.constant(0), tf.constant(0.0), scaling, tf.zeros(1))[-1] for _ in range(2)]
    assert np.ravel(updates).tolist() == [4, 3]


@pytest.mark.parametrize(
    ("make", "settings", "words"),
    [
        (lambda o: o.Adam(), {}, "Nesterov momentum 0.8 on the averaged update, and the optimizer's own momentum"),
        (lambda o: o.Adam(), {"local_steps": 20}, "Nesterov momentum 0.8 on the averaged update (--merge auto)."),
        (lambda o: o.SGD(1e-6, 0.9), {"local_steps": 5}, "own momentum lowered from 0.9 to 0.6"),
        (lambda o: o.RMSprop(), {}, "Nesterov momentum 0.8 on the averaged update (--merge auto)."),
        (lambda o: o.SGD(), {"mode": "sync", "local_steps": 1}, None),
        (lambda o: o.Lion(), {}, "since --merge auto does not support the optimizer Lion"),
        (lambda o: o.Adam(), {"merge": "average"}, None),
    ],
)
def test_the_run_says_what_the_rule_changes(make, settings, words):
    from dataclasses import replace

    from keras import optimizers

    from tfrig_trainer.models.inner_optimizer import choose_outer_optimizer
    from tfrig_trainer.training.outer_optimizer import describe_outer_optimizer

    recipe, chosen = replace(recipe_for(make(optimizers)), epochs=100), TrainSettings(worker_batch_size=1, **settings)
    rule = choose_outer_optimizer(chosen, recipe)
    assert words in describe_outer_optimizer(rule, 4) if words else not (rule.uses_global_step or rule.has_momentum(4))


def test_a_model_with_a_second_optimizer_gets_no_outer_momentum():
    from keras import optimizers

    from tfrig_trainer.models.inner_optimizer import choose_outer_optimizer

    recipe = recipe_for(optimizers.Adam())
    recipe.model.others = {1: "keys of two types", "critic": optimizers.Adam()}
    assert choose_outer_optimizer(TrainSettings(), recipe).why_no_momentum == "the model has several optimizers"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "mixed_float16"])
def test_batch_normalization_of_any_dtype_can_follow_the_global_step(dtype):
    import tensorflow as tf

    from tfrig_trainer.graphs.local_steps import encode_scaling, trace_step

    recipe = recipe_for(twins()["Adam"][0], dtype=dtype)
    layout = Layout(weights := recipe.model.get_weights(), 1, {2, 3})
    step = trace_step(recipe, layout, 16, outer=RULE)
    for variable, array in step.data:
        variable.assign(array)
    scaling = tf.constant(encode_scaling(Scaling(stride=8)))
    step.function(tf.range(16), tf.constant(0), tf.constant(0.0), scaling, *(p[0] for p in layout.split(weights)))
    np.testing.assert_allclose(np.float32(recipe.model.get_weights()[2]), (1 - 0.99**8) * X.mean(0), rtol=0.02)


def test_the_saved_model_keeps_its_constraints():
    import keras

    from tfrig_trainer.models.evaluation import apply_constraints

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_constraint="non_neg")])
    kernel, bias = apply_constraints(model, [np.float32([[-1], [2]]), np.float32([-3])])
    assert (kernel.ravel().tolist(), bias.tolist()) == ([0, 2], [-3])


def steady_result(rule, steps, rounds, weight=0.0, velocity=0.0):
    """Worked out from the rule, for 2 workers whose every step adds 1 to the weight."""
    for done in rounds:
        middles = [done + steps] if rule.sync else [done + steps / 2, done + 3 * steps / 2]
        for middle in middles:
            share, decay, momentum = rule.scaling(done, middle, 2).coefficients(1 / len(middles))
            velocity += steps * share - decay * velocity
            weight += steps * share + momentum * velocity
    return weight, velocity


@pytest.mark.parametrize(("mode", "steps"), [("sync", 80), ("sync", 2), ("async", 2)])
def test_the_outer_momentum_goes_through_long_and_short_chunks_and_a_resume(quick_rig, tmp_path, mode, steps):
    x = np.zeros((800, 1), np.float32)
    np.savez(data := tmp_path / "zeros.npz", x_train=x, y_train=x + 0.5, x_test=x[:2], y_test=x[:2] + 0.5)
    settings = {"model": STEADY, "data": data, "mode": mode, "worker_batch_size": 1, "local_steps": steps, "epochs": 1}
    state, earlier = (0.0, 0.0), None
    for epochs, ps in ((1, 2), (2, 1)):
        run = quick_rig.cluster(2, ps).train(**({"resume": earlier, "epochs": 2} if earlier else settings))
        result, earlier = run.wait(), run.folder
        assert "Nesterov momentum 0.6" in result.config["merge_changes"][0], result.error
        rule = OuterOptimizer(mode == "sync", 800, 1, epochs, steps)
        state = steady_result(rule, steps, range(800 * epochs - 800, 800 * epochs, 2 * steps), *state)
        saved, close = newest_checkpoint(run.folder), 1e-4 if mode == "sync" else 0.02  # async has no fixed order
        assert saved.weights[0] == pytest.approx([state[0]] * 3, rel=close)
        if (steps, epochs) == (80, 1):
            assert saved.velocity[0] == pytest.approx([state[1]] * 3, rel=10 * close)
        else:  # the cool-down has reached a round without momentum, which frees the velocity
            assert saved.velocity == []


def test_a_model_that_only_the_momentum_makes_diverge_is_trained_all_the_same(quick_rig, tmp_path):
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
