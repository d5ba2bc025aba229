"""The trainer's graphs and the servers' runtime, with real TensorFlow and no cluster."""

import json
import runpy
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest

from rig import REPOSITORY
from tfrig.common.job import TrainSettings
from tfrig_trainer.examples import Examples
from tfrig_trainer.layout import Layout


def traced(model="mlp", tasks=1, compiled_steps=0):
    from tfrig_trainer import models, step

    chance = np.random.default_rng(0)
    data = Examples(chance.integers(0, 256, (30, 28, 28), np.uint8), np.arange(30, dtype=np.int32) % 10, 1 / 255)
    recipe = models.built_in_recipe(TrainSettings(model, learning_rate=0.05), data, data)
    layout = Layout(recipe.model.get_weights(), tasks)
    return recipe.model, layout, step.trace_step(recipe, layout, 4, compiled_steps)


def test_for_a_gpu_worker_the_steps_and_the_model_are_placed_on_the_gpu():
    from tfrig_trainer import graphs

    _, layout, step = traced()
    graph = graphs.WorkerGraph(graphs.Names(layout, False), step, gpu=True).graph
    variables = {
        (str(op.get_attr("dtype").name), op.device) for op in graph.get_operations() if op.name.startswith("local_")
    }
    assert graph.get_operation_by_name("steps").device == graphs.WORKER_GPU
    assert {device for dtype, device in variables if dtype == "float32"} == {graphs.WORKER_GPU}
    assert {device for dtype, device in variables if dtype == "uint8"} == {graphs.WORKER_CPU}


def test_compiled_steps_give_the_plain_ones_result_for_a_chunk_of_any_length():
    import tensorflow as tf

    (model, layout, plain), (_, _, compiled) = traced(), traced(compiled_steps=7)
    weights = layout.split(model.get_weights())[0][0]
    for variable, array in [*plain.data, *compiled.data]:
        variable.assign(array)
    for count in (0, 3, 4, 14, 28):
        arguments = [tf.range(count)[::-1], tf.constant(0), tf.constant(0.5), weights]
        expected = plain.function(*arguments)
        assert np.any(expected[-1]) == (count > 0)
        for ours, theirs in zip(compiled.function(*arguments), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("sync", "tasks", "expected"), [(True, 1, 3), (True, 2, 5), (False, 1, 3), (False, 2, 5)])
def test_in_a_stretch_little_but_the_weights_passes_between_a_worker_and_the_ps(sync, tasks, expected):
    """A pull and a push for each ps, and one scalar: whether to go on, or with which chunk."""
    from tfrig_trainer import graphs, stretch_graph

    _, layout, step = traced(tasks=tasks)
    graph = stretch_graph.StretchGraph(graphs.Names(layout, False), step, 2, sync, "own").graph
    in_loop = [op for op in graph.get_operations() if op._control_flow_context]
    edges = {
        (source.name, op.device)
        for op in in_loop
        for source in [*op.inputs, *op.control_inputs]
        if source.device != op.device and graphs.WORKER_CPU in (source.device, op.device)
    }
    assert len(edges) == expected, edges


def test_a_forked_server_has_the_kernels_of_the_whole_package():
    def kernels(module):
        listing = "from tensorflow.python.framework import kernels as k; ks = k.get_all_registered_kernels().kernel"
        code = f"import {module}, json; {listing}; print(json.dumps([x.op for x in ks]))"
        return set(json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120).stdout))

    forked = kernels("tfrig_ps.preload")
    assert "MatMul" in forked and kernels("tensorflow") - forked <= {"AudioMicrofrontend"}  # TensorFlow Lite's


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_the_benchmarks_peers_train_the_built_in_model(name):
    import keras

    def layers(model):
        return [{k: v for k, v in layer.get_config().items() if k != "name"} for layer in model.layers]

    build = runpy.run_path(str(REPOSITORY / "examples/bench/common.py"))["build_model"]
    assert layers(build(keras, Namespace(model=name, seed=0))) == layers(traced(name)[0])


def test_a_session_that_is_dropped_is_not_closed_on_that_thread(monkeypatch):
    import tensorflow as tf

    from tfrig_trainer import sessions

    closed = []
    monkeypatch.setattr(tf.compat.v1.Session, "close", lambda session: closed.append(type(session)))
    for kind in (tf.compat.v1.Session, sessions._Session):
        kind(graph=tf.Graph())
    assert closed == [tf.compat.v1.Session]
