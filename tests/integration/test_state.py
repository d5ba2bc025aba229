"""Optimizer state and staged changes through dropped calls, new CPU sets and resuming, on real servers."""

import numpy as np
import pytest

from counting import COUNTING, assert_exact, newest_checkpoint
from rig import CPUS, ENDLESS, RELEASED, SCRIPTS, await_event, await_work, events
from tfrig.common.errors import TfrigError


def steps_by_optimizer(folder):
    return [int(state[0]) for state in newest_checkpoint(folder).optimizers]


def trainer_log(folder):
    (log,) = (folder / "logs").glob("*trainer*")
    return log.read_text()


def test_a_failed_calls_chunk_is_trained_again_and_its_change_leaves_the_ps(quick_rig, numbered):
    run = quick_rig.cluster().train(model=SCRIPTS / "lost_answers.py", data=numbered, mode="sync", epochs=3)
    assert run.wait().status == "finished"
    assert_exact(run.folder)
    assert "changes left: 0" in trainer_log(run.folder)


@pytest.mark.parametrize("local_steps", [1, pytest.param("auto", marks=pytest.mark.long)])
def test_a_worker_with_a_new_cpu_set_gets_a_new_server_and_keeps_its_optimizer(quick_rig, numbered, local_steps):
    if not quick_rig.helper or len(CPUS) < 2:
        pytest.skip("needs user namespaces and two CPUs")
    settings = {"data": numbered, "mode": "sync", "local_steps": local_steps, "worker_batch_size": 50}
    with quick_rig.cluster().train(model=COUNTING, epochs=ENDLESS, **settings) as run:
        run.wait_until_busy()
        with quick_rig.pinned(1, CPUS):
            await_event(run, "worker-joined", "worker-2")
            await_work(run, "worker-2")
            result = run.stop()
    assert events(result) == [("worker-joined", "worker-2")]
    assert result.events[0].detail.startswith("worker-2 restarted on CPU")
    assert steps_by_optimizer(run.folder) == [node.examples // 50 for node in result.nodes if node.role == "worker"]
    assert_exact(run.folder)


@pytest.mark.parametrize(
    "choices",
    [
        pytest.param({}, id="auto"),
        pytest.param({"local_steps": 2, "learning_rate": 0.002}, id="short chunks", marks=pytest.mark.long),
        pytest.param({"local_steps": 2, "merge": "average"}, id="average", marks=pytest.mark.long),
    ],
)
def test_a_sync_run_that_is_interrupted_and_resumed_ends_with_the_same_weights(quick_rig, points, choices, capsys):
    """With Adam, dropout and batch normalisation, so that there is state to lose."""
    cluster = quick_rig.cluster()
    settings = {"model": RELEASED / "seeded_model.py", "data": points, "mode": "sync"} | choices
    with cluster.train(epochs=ENDLESS, **settings) as run:
        run.wait_until_busy()
    part, saved = run.wait(), newest_checkpoint(run.folder)
    assert bool(saved.velocity) == ("merge" not in choices)
    # However far the endless run got, a run of this length has not begun to cool down there.
    # One of under 20 epochs would have too few rounds for the endless run's warm-up and momentum.
    epochs = 2 * saved.header.position.next_epoch + 20
    rest, whole = cluster.train(resume="latest", epochs=epochs).wait(), cluster.train(epochs=epochs, **settings).wait()
    assert (part.status, whole.status) == ("interrupted", "finished") and 0 < part.examples < whole.examples
    assert rest.weights_sha256 == whole.weights_sha256
    assert part.examples + rest.examples == whole.examples
    assert "The weights will differ" not in capsys.readouterr().err


def test_a_run_may_end_within_an_epoch_and_be_resumed_from_there(quick_rig, points, capsys):
    cluster, count = quick_rig.cluster(), 420
    part = cluster.train(model="softmax", data=points, epochs=1.5).wait()
    assert (part.status, part.examples, part.config["epochs"]) == ("finished", count * 1.5, 1.5)
    with pytest.raises(TfrigError, match=r"is past epoch 1\.25 already"):
        cluster.train(resume="latest", epochs=1.25)
    rest = cluster.train(resume="latest", epochs=2.0).wait()
    assert (rest.status, rest.examples, repr(rest.config["epochs"])) == ("finished", count * 0.5, "2")
    assert "goes from --epochs 1.5 to 2. The weights will differ" in capsys.readouterr().err


def test_a_new_learning_rate_takes_effect_on_resuming_and_the_rest_of_the_state_stays(quick_rig, points, capsys):
    cluster = quick_rig.cluster(workers=1, ps=0)
    first = cluster.train(model=RELEASED / "seeded_model.py", data=points, epochs=1)
    first.wait()
    second = cluster.train(resume="latest", epochs=2, learning_rate=1e-9)
    assert second.wait().config["learning_rate"] == 1e-9
    before, after = newest_checkpoint(first.folder), newest_checkpoint(second.folder)
    np.testing.assert_allclose(after.weights[0], before.weights[0], atol=1e-6)  # 7e-3 apart at the old rate
    assert steps_by_optimizer(second.folder) == [2 * steps for steps in steps_by_optimizer(first.folder)]
    assert "The learning rate is 1e-09, not the model file's 0.001" in capsys.readouterr().err
