"""Embedding tables that are exchanged by rows."""

import json
import shutil

import numpy as np
import pytest

from counting import newest_checkpoint
from rig import SCRIPTS

STREAM = """
def build_dataset(path, split):
    import numpy, tensorflow as tf
    with numpy.load(path) as data:
        return tf.data.Dataset.from_tensor_slices((data["x"], data["y"].astype("float32")))
"""


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    """Some rows come up in every batch, and most in few."""
    chance = np.random.default_rng(0)
    x = (chance.zipf(1.3, (1280, 3)) * 7919 % 300_001).astype(np.int32)
    np.savez(path := tmp_path_factory.mktemp("data") / "clicks.npz", x=x, y=x[:, 0] % 5 / 5)
    return path


def model_file(folder, optimizer, embedding="layers.Embedding", more=""):
    shutil.copy(SCRIPTS / "large_table_model.py", folder)
    path = folder / f"by_{embedding[-5:]}.py"
    build = f"def build_model():\n    return build(keras.optimizers.{optimizer}, {embedding})\n"
    path.write_text(f"from large_table_model import Whole, build, keras, layers\n{build}{more}")
    return path


def train(rig, ps=1, **settings):
    run = rig.cluster(ps=ps).train(**settings)
    assert run.wait().status == "finished", run.wait().error
    return run


@pytest.mark.parametrize(
    ("optimizer", "merge", "ps"),
    [("Adagrad(0.1)", "auto", 2), pytest.param("SGD(0.05)", "average", 1, marks=pytest.mark.long)],
)
def test_rows_give_what_the_whole_table_gives_also_across_a_resume(quick_rig, clicks, tmp_path, optimizer, merge, ps):
    saved, velocities = [], []
    for embedding in ("layers.Embedding", "Whole"):
        settings = {"model": model_file(tmp_path, optimizer, embedding), "data": clicks, "merge": merge}
        first = train(quick_rig, ps, mode="sync", local_steps=1, epochs=0.75, **settings)
        second = train(quick_rig, ps, resume=first.folder, epochs=1.5)
        assert first.wait().examples == second.wait().examples == 768
        velocities.append(len(newest_checkpoint(first.folder).velocity))  # so short a run ends with momentum
        saved.append(newest_checkpoint(second.folder))
    by_rows, whole = saved
    assert velocities == ([2, 1] if merge == "auto" else [0, 0])
    for ours, theirs in zip(by_rows.weights, whole.weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-6)
    for ours, theirs in zip(by_rows.optimizers[1], whole.optimizers[1], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_workers_get_a_small_part_of_a_table_in_a_whole_run(docker_rig, clicks, tmp_path):
    cluster = docker_rig.cluster()
    cluster.up()

    def received():
        return sum(n["rx_bytes"] for s in docker_rig.stats("worker").values() for n in s["networks"].values())

    before = received()
    result = train(docker_rig, model=model_file(tmp_path, "Adagrad(0.1)"), data=clicks, epochs=10, mode="sync").wait()
    assert received() - before < 300_001 * 8 * 4 and result.examples == 10 * 1024
    assert result.test_metrics["loss"] < 0.05


def test_a_stream_is_read_ahead_for_its_rows(quick_rig, clicks, tmp_path):
    run = train(quick_rig, model=model_file(tmp_path, "Adagrad(0.1)", more=STREAM), data=clicks, epochs=5, mode="sync")
    assert run.wait().examples == 5 * 1280 and run.wait().test_metrics["loss"] < 0.03
    (ps,) = (node.name for node in run.wait().nodes if node.role == "ps")
    on_ps = {
        cost["op"] for cost in json.loads((run.folder / "timeline.json").read_bytes())["ops"] if cost["task"] == ps
    }
    assert "ResourceGather" in on_ps and "NextIteration" not in on_ps, "the ps takes part in every step"


def test_a_row_that_no_chunk_touches_moves_with_the_momentum_past_the_historys_end(monkeypatch):
    import tensorflow as tf

    from tfrig_trainer.graphs import sparse
    from tfrig_trainer.graphs.sharding import Table

    monkeypatch.setattr(sparse, "HISTORY", 5)
    chance, ops = np.random.default_rng(0), sparse.RowOps([Table(0, 9, 2, True)], ["/device:CPU:0"], "c", True)
    values, velocity = np.zeros((9, 2), np.float32), np.zeros((9, 2))
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        store = sparse.TableStore(ops, graph, session.run)
        store.write([values.copy()], [])
        for key in range(0, 40, 2):
            total, decay, momentum = np.zeros((9, 2)), 0.1, 0.4 * (key != 20)
            for own in (key, key + 1):
                touched, change = np.sort(chance.choice(9, 2, replace=False)), chance.normal(size=(2, 2))
                session.run(ops.stage(np.int64(own), [tf.constant(touched, tf.int32), tf.constant(change, tf.float32)]))
                total[touched] += change / 2
            for call in store.begin_commit(np.array([[key, 0.5, decay, momentum], [key + 1, 0.5, decay, momentum]])):
                session.run(*call)
            velocity = ((1 - 2 * decay) * velocity + total) * bool(momentum)
            values += total + 2 * momentum * velocity
            np.testing.assert_allclose(session.run(ops.pull([tf.range(9)]))[0], values, atol=1e-4)
        np.testing.assert_allclose(store.read()[0], values, atol=1e-4)
        np.testing.assert_allclose(store.read_velocity()[0], velocity.ravel(), atol=1e-4)


def test_a_table_whose_every_row_can_change_is_exchanged_whole_and_that_is_said():
    import keras
    from keras import layers, optimizers

    from tfrig_trainer.models.embeddings import find_tables
    from tfrig_trainer.models.examples import Examples
    from tfrig_trainer.models.recipe import Recipe

    def said(optimizer, before=lambda ids: ids, after=lambda table, x: x, **options):
        ids, table, lines = keras.Input((2,)), layers.Embedding(300_000, 8, **options), []
        model = keras.Model(ids, after(table, table(before(ids))))
        model.compile(optimizer, "mse")
        data = Examples(np.ones((2, 2), np.float32), np.ones((2, 2, 8), np.float32), 1)
        found = find_tables(Recipe(model, 1, 0.1, False, data, None), lines.append)
        assert (found is None) == ("exchange all of" in lines[0])
        return lines[0]

    def tied(table, x):
        return layers.Lambda(lambda x: x + keras.ops.mean(table.embeddings), output_shape=(2, 8))(x)

    assert "only the rows" in said(optimizers.SGD()) and "only the rows" in said(optimizers.Adam(), trainable=False)
    assert "Adam changes every row" in said(optimizers.Adam())
    assert "its momentum" in said(optimizers.SGD(momentum=0.9))
    assert "its regularizer" in said(optimizers.SGD(), embeddings_regularizer="l2")
    assert "weights or random ops" in said(optimizers.SGD(), before=layers.Dropout(0.1))
    assert "more than looking up" in said(optimizers.SGD(), after=tied)
