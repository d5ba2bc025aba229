"""The trainer's graphs and the servers' runtime, with real TensorFlow and no cluster."""

import json
import runpy
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest

from rig import REPOSITORY
from tfrig.common.job import Address, Nodes, TrainSettings
from tfrig_trainer.graphs.sharding import Layout
from tfrig_trainer.models.examples import Examples


def traced(model="mlp", tasks=1, compiled_steps=0):
    from tfrig_trainer.graphs import local_steps
    from tfrig_trainer.models import built_in

    chance = np.random.default_rng(0)
    data = Examples(chance.integers(0, 256, (30, 28, 28), np.uint8), np.arange(30, dtype=np.int32) % 10, 1 / 255)
    recipe = built_in.built_in_recipe(TrainSettings(model, learning_rate=0.05), data, data, 0.05)
    layout = Layout(recipe.model.get_weights(), tasks)
    return recipe.model, layout, local_steps.trace_step(recipe, layout, 4, compiled_steps)


def test_a_forked_server_has_the_kernels_of_the_whole_package():
    def kernels(module):
        """In a fresh process, since XLA adds its own to one in which an earlier test has compiled or optimized."""
        listing = "from tensorflow.python.framework import kernels as k; ks = k.get_all_registered_kernels().kernel"
        code = f"import {module}, json; {listing}; print(json.dumps([x.op for x in ks]))"
        return set(json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120).stdout))

    forked, whole = kernels("tfrig_ps.preload"), kernels("tensorflow")
    assert "MatMul" in forked and whole - forked <= {"AudioMicrofrontend"}  # TensorFlow Lite's


def test_for_a_gpu_worker_the_steps_and_the_model_are_placed_on_the_gpu():
    from tfrig_trainer.graphs.primitives import worker_device
    from tfrig_trainer.graphs.ps import ShardOps
    from tfrig_trainer.graphs.worker import WorkerGraph

    _, layout, step = traced()
    graph = WorkerGraph(ShardOps(layout), step, gpu=True).graph
    variables = {
        (str(op.get_attr("dtype").name), op.device) for op in graph.get_operations() if op.name.startswith("local_")
    }
    assert graph.get_operation_by_name("steps").device == worker_device("GPU")
    assert {place for dtype, place in variables if dtype == "float32"} == {worker_device("GPU")}
    assert {place for dtype, place in variables if dtype == "uint8"} == {worker_device()}


def test_compiled_steps_give_the_plain_ones_result_for_a_chunk_of_any_length():
    import tensorflow as tf

    (model, layout, plain), (_, _, compiled) = traced(), traced(compiled_steps=7)
    weights = layout.split(model.get_weights())[0][0]
    for variable, array in [*plain.data, *compiled.data]:
        variable.assign(array)
    for count in (0, 3, 4, 14, 28):
        arguments = [tf.range(count)[::-1], tf.constant(0), tf.constant(0.5), tf.zeros(5, tf.int32), weights]
        expected = plain.function(*arguments)
        assert np.any(expected[-1]) == (count > 0)
        for ours, theirs in zip(compiled.function(*arguments), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("tasks", [1, 2])
def test_only_the_key_the_weights_and_their_change_pass_between_a_worker_and_each_ps(tasks):
    from tensorflow.python.ops.op_selector import get_backward_walk_ops

    """Each tensor that crosses costs a round trip in every exchange."""
    from tfrig_trainer.graphs.ps import ShardOps
    from tfrig_trainer.graphs.worker import WorkerGraph

    _, layout, step = traced(tasks=tasks)
    graph = WorkerGraph(ShardOps(layout), step, gpu=False)
    edges = {
        (source.name, op.device)
        for op in get_backward_walk_ops([graph.stage, graph.figures.op], control_inputs=True)
        for source in [*op.inputs, *op.control_inputs]
        if source.device != op.device and op.type != "NoOp"
    }
    assert len(edges) == 3 * tasks, edges


def test_a_stale_change_cannot_push_a_moving_statistic_past_what_the_workers_saw():
    """Two workers pull a variance of 1, and both find 0.02. It must neither overshoot nor lag behind."""
    import tensorflow as tf

    from tfrig_trainer.graphs.ps import PsGraph, ShardOps

    shards = ShardOps(Layout([np.ones(2, np.float32)], 1, untrained=[0]))
    shards.devices = ["/device:CPU:0"]
    ps = PsGraph(shards)
    with ps.graph.as_default(), tf.compat.v1.Session() as session:
        session.run(ps.write, {ps.values[0][0]: [1, -np.inf]})  # the second as in a frozen mask
        for key, commit in enumerate([ps.commit_one, ps.commit]):
            session.run(shards.changes.put(np.int64(key), [[0.02, -np.inf]]))
            session.run(commit, {ps.commits: [[key, 0.5, 1, 0]]})
            assert session.run(ps.read)[0][0] == pytest.approx([0.02, -np.inf], abs=1e-6)


def step_once(model, x, y, steps=1):
    """The mean loss of each of some chunks of one step, all from the same weights, and the traced step."""
    import tensorflow as tf

    from tfrig_trainer.graphs.local_steps import trace_step
    from tfrig_trainer.models.recipe import Recipe

    weights, data = model.get_weights(), Examples(np.float32(x), np.float32(y), 1)
    layout = Layout(weights, 1, {i for i, weight in enumerate(model.weights) if not weight.trainable})
    step = trace_step(Recipe(model, 1, None, False, data, None), layout, len(x) // steps)
    for variable, array in step.data:
        variable.assign(array)
    pulled = [parts[0] for parts in layout.split(weights)]
    chunks = np.split(np.arange(len(x), dtype=np.int32), steps)
    return [
        float(step.function(c, tf.constant(0), tf.constant(0.0), tf.zeros(5, tf.int32), *pulled)[0]) / len(c)
        for c in chunks
    ], step


@pytest.mark.parametrize("what", ["a trained weight", "a moving statistic", "nothing"])
def test_weights_that_overflow_in_a_chunks_last_step_make_its_loss_nan(what):
    import keras

    normalise = [keras.layers.BatchNormalization()] * (what == "a moving statistic")
    model = keras.Sequential([keras.Input((1,)), *normalise, keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(1e30 if what == "a trained weight" else 1e-30), "mse")
    (loss,), _ = step_once(model, [[1e25], [-1e25]], [[1], [-1]])
    assert loss == pytest.approx(1 if what == "nothing" else np.nan, nan_ok=True)


@pytest.mark.parametrize(
    ("logs", "losses", "names"),
    [(None, [1, 9], ["loss"]), (["d_loss", "g_loss", "mae"], [2, 18], ["d_loss", "g_loss"]), (["mae"], [0, 0], [])],
)
def test_an_own_train_step_that_returns_running_means_gives_each_batchs_loss(logs, losses, names):
    import keras

    class Own(keras.Sequential):
        def train_step(self, data):
            means = super().train_step(data)
            return means if logs is None else dict.fromkeys(logs, means["loss"])

    model = Own([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile("sgd", "mse")
    seen, step = step_once(model, [[1], [1]], [[1], [3]], steps=2)
    assert (seen, step.loss_names) == (losses, names)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_the_benchmarks_peers_train_the_built_in_model(name):
    import keras

    def layers(model):
        return [{k: v for k, v in layer.get_config().items() if k != "name"} for layer in model.layers]

    build = runpy.run_path(str(REPOSITORY / "examples/bench/harness.py"))["build_model"]
    assert layers(build(keras, Namespace(model=name, seed=0))) == layers(traced(name)[0])


def test_a_session_that_is_dropped_is_not_closed_on_that_thread(monkeypatch):
    import tensorflow as tf

    from tfrig_trainer.graphs import primitives

    closed = []
    monkeypatch.setattr(tf.compat.v1.Session, "close", lambda session: closed.append(type(session)))
    tf.compat.v1.Session(graph=tf.Graph())
    primitives.Session(tf.Graph(), ["127.0.0.1:1"])
    assert closed == [tf.compat.v1.Session]


@pytest.mark.parametrize("together", [1, 2])
def test_a_commit_with_momentum_follows_the_formula(together):
    import tensorflow as tf

    from tfrig_trainer.graphs.ps import PsGraph, ShardOps

    shards = ShardOps(Layout([np.ones(1, np.float32)], 1))
    shards.devices = ["/device:CPU:0"]
    ps = PsGraph(shards)
    commits = np.array([[0, 0.5, 0.2, 0.3], [1, 0.2, 0.4, 0.1]])
    commit = ps.commit_with_momentum if together > 1 else ps.commit_one_with_momentum
    changes, weight, velocity = np.float32([2, -3]), 10.0, 0.0
    with ps.graph.as_default(), tf.compat.v1.Session() as session:
        session.run(ps.write, {ps.values[0][0]: [weight], ps.values[0][1]: []})
        for _ in range(2):
            session.run([shards.changes.put(np.int64(key), [[change]]) for key, change in enumerate(changes)])
            session.run(ps.allocate_velocity)
            for rows in np.split(commits, 2 // together):
                session.run(commit, {ps.commits: rows})
                total = rows[:, 1] @ changes[rows[:, 0].astype(int)]
                velocity += total - rows[:, 2].sum() * velocity
                weight += total + rows[:, 3].sum() * velocity
        assert np.ravel(session.run([ps.read, ps.read_velocity])) == pytest.approx([weight, velocity])


def cudnn_ops(model, cudnn):
    """The cuDNN ops in a model's step, by type."""
    from tfrig_trainer.graphs.local_steps import trace_step
    from tfrig_trainer.models.recipe import Recipe

    model.compile("sgd", "mse")
    data = Examples(np.ones((4, 3, 2), np.float32), np.ones((4, 2), np.float32), 1)
    step = trace_step(Recipe(model, 1, None, False, data, None), Layout(model.get_weights(), 1), 2, cudnn=cudnn)
    functions = step.function.graph.as_graph_def().library.function
    return sorted(node.op for function in functions for node in function.node_def if "Cudnn" in node.op)


def test_recurrent_layers_use_cudnn_only_in_the_step_for_gpu_workers():
    import keras

    layers = [keras.layers.Bidirectional(keras.layers.LSTM(2, return_sequences=True, dropout=0.1)), keras.layers.GRU(2)]
    model, x = keras.Sequential([keras.Input((3, 2)), *layers]), np.ones((1, 3, 2), np.float32)
    before = model(x)
    assert cudnn_ops(model, cudnn=True) == ["CudnnRNNBackpropV3"] * 3 + ["CudnnRNNV3"] * 3
    assert cudnn_ops(model, cudnn=False) == []
    np.testing.assert_allclose(model.predict(x, verbose=0), before, rtol=1e-5)


@pytest.mark.parametrize("case", ["masked", "declined", "in a tf.function"])
def test_a_recurrent_layer_keeps_its_plain_loop_where_cudnn_could_fail(case):
    import keras
    import tensorflow as tf

    class Compiled(keras.layers.GRU):
        @tf.function
        def call(self, sequences, initial_state=None):
            return super().call(sequences, initial_state)

    layers = {
        "masked": [keras.layers.Masking(), keras.layers.LSTM(2)],
        "declined": [keras.layers.LSTM(2, use_cudnn=False)],
        "in a tf.function": [Compiled(2)],
    }
    assert cudnn_ops(keras.Sequential([keras.Input((3, 2)), *layers[case]]), cudnn=True) == []


def servers(*workers, gpus=False):
    addresses = [Address(name=f"worker-{i}", role="worker", host="", port=1, **one) for i, one in enumerate(workers)]
    ps = Address(name="ps-0", role="ps", host="", port=1)
    return Nodes(trainer_name="trainer", workers=len(workers), ps=1, gpus=gpus, addresses=[ps, *addresses])


def test_cudnn_is_used_only_if_every_worker_is_known_to_have_it():
    from tfrig_trainer.models.gpu_kernels import all_workers_have_cudnn

    gpu = {"has_gpu": True}
    assert all_workers_have_cudnn(servers(gpus=True)) and all_workers_have_cudnn(servers(gpu, gpu))
    for nodes in (servers(), servers(gpu, {}), servers(gpu | {"has_agent": False})):
        assert not all_workers_have_cudnn(nodes)


def test_an_own_test_step_is_scored_though_it_updates_no_compiled_metric():
    import keras
    import tensorflow as tf

    from tfrig_trainer.models.evaluation import Scorer
    from tfrig_trainer.models.recipe import Recipe

    class Own(keras.Sequential):
        def test_step(self, data):
            return {"loss": tf.reduce_mean(data[0])}

    model = Own([keras.Input((1,)), keras.layers.Dense(2)])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    data = Examples(np.float32([[1], [2]]), np.int32([0, 1]), 1)
    assert Scorer(Recipe(model, 1, None, False, data, None)).validate(data) == {"loss": 1.5}


def test_a_steps_other_variables_have_the_same_order_in_every_trace():
    """A resumed run restores them by position."""
    import keras
    import tensorflow as tf

    factors = [tf.Variable(1.0, trainable=False, name=f"factor_{number}") for number in range(8)]
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", lambda y, outputs: sum(factor * (y - outputs) ** 2 for factor in factors))
    _, step = step_once(model, [[1]], [[1]])
    assert [v.name for v in step.state if v.name.startswith("factor_")] == [factor.name for factor in factors]
