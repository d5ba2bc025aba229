"""What training produces, checked with plain Keras."""

import json
import re
import shutil

import numpy as np
import pytest

from counting import newest_checkpoint
from rig import ENDLESS, REPOSITORY, SCRIPTS, eventually
from tfrig_trainer.training.ledger import permutation

#: The least test accuracy with default settings. The sample has a fifteenth of the digits to learn from.
FLOORS = {
    "mnist": {"softmax": 0.915, "mlp": 0.975, "cnn": 0.99, "mlp on 8": 0.97},
    "mnist-5k": {"softmax": 0.85, "mlp": 0.9, "cnn": 0.93, "mlp on 8": 0.88},
}


def load_model(folder):
    import keras

    return keras.saving.load_model(folder / "model.keras")


@pytest.mark.parametrize("model", ["softmax", "mlp", pytest.param("cnn", marks=pytest.mark.long)])
def test_defaults_reach_their_accuracy_and_the_saved_model_scores_the_same(quick_rig, mnist, model):
    run = quick_rig.cluster().train(model=model, mode="sync")
    result, folder = run.wait().model_dump(mode="json"), run.folder
    assert result == json.loads((folder / "result.json").read_text())
    assert (result["format"], result["status"], result["dataset"]) == (1, "finished", mnist.name)
    assert result["test_accuracy"] >= FLOORS[mnist.name][model]
    assert result["examples"] == result["config"]["epochs"] * len(mnist.x_train)
    assert result["examples_per_second"] == pytest.approx(result["examples"] / result["train_seconds"])
    assert {path.stem for path in (folder / "logs").iterdir()} == {"debug", *(n["name"] for n in result["nodes"])}
    predicted = load_model(folder).predict(mnist.x_test / 255, batch_size=500, verbose=0).argmax(axis=1)
    assert (predicted == mnist.y_test).mean() == pytest.approx(result["test_accuracy"], abs=2e-4)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("workers", [1, 4, 8])
def test_mlp_keeps_its_accuracy_with_other_worker_counts(rig, mnist, workers, mode):
    result = rig.cluster(workers=workers).train(mode=mode).wait()
    assert result.test_accuracy >= FLOORS[mnist.name]["mlp on 8" if workers == 8 else "mlp"]


@pytest.mark.long
def test_sync_with_one_seed_gives_the_same_weights_with_dropout_too(quick_rig, small_data):
    def weights(seed):
        return (
            quick_rig.cluster()
            .train(model="cnn", data=small_data, mode="sync", epochs=2, seed=seed)
            .wait()
            .weights_sha256
        )

    first = weights(7)
    assert first is not None and weights(7) == first


def test_sync_with_one_local_step_matches_one_process_on_the_same_batches(quick_rig, small_data):
    import keras

    epochs, rate, seed, joint_batch = 2, 0.1, 3, 2 * 32
    run = quick_rig.cluster(workers=2, ps=2).train(
        data=small_data, mode="sync", local_steps=1, epochs=epochs, learning_rate=rate, seed=seed, worker_batch_size=32
    )
    assert run.wait().status == "finished"

    with np.load(small_data) as data:
        x, y = data["x_train"] / np.float32(255), data["y_train"]
    reference = load_model(run.folder)
    trained = reference.get_weights()
    with np.load(min((run.folder / "checkpoints").iterdir())) as first:
        assert json.loads(first["header"].tobytes())["examples"] == 0
        reference.set_weights([first[f"weight_{i}"] for i in range(len(trained))])
    reference.compile(keras.optimizers.SGD(rate), "sparse_categorical_crossentropy")
    for epoch in range(epochs):
        order = permutation(seed, epoch, len(x))
        for start in range(0, len(x), joint_batch):
            reference.optimizer.learning_rate = rate * (1 - (epoch * len(x) + start) / (epochs * len(x)))
            reference.train_on_batch(x[order[start : start + joint_batch]], y[order[start : start + joint_batch]])
    for ours, theirs in zip(trained, reference.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("mode", ["async", pytest.param("sync", marks=pytest.mark.long)])
def test_batch_norm_dropout_and_adam_train_with_no_ps(quick_rig, small_data, mode):
    run = quick_rig.cluster(ps=0).train(
        model=REPOSITORY / "examples/model.py", data=small_data, mode=mode, local_steps=2
    )
    assert run.wait().test_accuracy > 0.83


@pytest.mark.long
def test_in_sync_workers_take_turns_at_rounds_too_small_for_all(quick_rig, small_data):
    run = quick_rig.cluster().train(data=small_data, mode="sync", local_steps=1, worker_batch_size=2000, epochs=4)
    assert [node.examples for node in run.wait().nodes if node.role == "worker"] == [2002, 2002]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("nan", r"became NaN or infinite in epoch \d+.*--learning-rate"),
        ("error", r"The training step failed on \S*worker.\d: .*Is a directory"),
    ],
)
def test_a_model_that_goes_wrong_late_stops_the_run_at_once_and_leaves_a_good_checkpoint(quick_rig, fault, words):
    """The error is a FailedPrecondition, which a lost node can cause too."""
    volume = quick_rig.folder / f"switch-{fault}"
    volume.mkdir()
    with quick_rig.cluster().train(model=SCRIPTS / "switched_model.py", data=volume, epochs=ENDLESS) as run:
        run.wait_until_busy()
        if fault == "nan":
            eventually(lambda: len(list((run.folder / "checkpoints").glob("[0-9]*"))) > 1, "a second checkpoint")
        (volume / fault).mkdir()
        result = run.wait(120)
    assert (result.status, result.test_accuracy) == ("failed", None)
    # The run goes back twice if it meets the NaN again while it redoes the examples before its back-off.
    expected = [["merge-fell-back"], ["merge-fell-back"] * 2] if fault == "nan" else [[]]
    assert [event.kind for event in result.events] in expected
    assert re.search(words, result.error), result.error
    kept = newest_checkpoint(run.folder)
    assert all(np.isfinite(weight).all() for weight in kept.weights)
    assert kept.header.examples > 0 or fault == "error"


def test_a_worker_without_the_gpu_that_it_should_have_stops_the_run(quick_rig, small_data, monkeypatch):
    from tfrig.plan import training_plan

    lay_out = training_plan.TrainingPlan.lay_out

    def claim_gpus(self, job, *rest):
        lay_out(self, job, *rest)
        job.nodes.gpus = True

    monkeypatch.setattr(training_plan.TrainingPlan, "lay_out", claim_gpus)
    result = quick_rig.cluster().train(data=small_data).wait()
    assert (result.status, result.examples) == ("failed", None)
    assert "its TensorFlow does not see one" in result.error


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
def test_on_a_gpu_each_worker_uses_it_and_the_ps_does_not(own_rig):
    run = own_rig.cluster(gpus="all").train(model="cnn", epochs=2)
    result = run.wait()
    samples = json.loads((run.folder / "timeline.json").read_text())["samples"]
    assert result.status == "finished"
    assert {n.role for n in result.nodes if any(sample[-1] for sample in samples[n.name])} == {"worker"}


def test_tensorboard_reads_the_loss_curve(quick_rig, points):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    run = quick_rig.cluster(workers=1, ps=0).train(data=points, epochs=30)
    run.wait()
    (events,) = (run.folder / "tensorboard").iterdir()
    values = [(event.step, value) for event in EventFileLoader(str(events)).Load() for value in event.summary.value]
    losses = [(step, value) for step, value in values if value.tag == "train/loss"]
    progress = json.loads((run.folder / "timeline.json").read_text())["progress"]
    assert [step for step, _ in losses] == [point[1] for point in progress]
    assert losses[0][1].metadata.plugin_data.plugin_name == "scalars"


@pytest.mark.parametrize(("number", "merge"), [(1, "average"), (2, "auto"), (3, "auto")])
def test_a_run_that_a_release_stored_trains_on(quick_rig, number, merge):
    stored = REPOSITORY / "tests" / "stored" / f"format-{number}"
    result = quick_rig.cluster().train(resume=stored / "run", data=stored / "points.npz", epochs=5).wait()
    assert (result.status, result.config["resumed_examples"], result.examples) == ("finished", 900, 600)
    assert result.test_accuracy > 0.85 and result.config["merge"] == merge


def test_a_worker_keeps_its_compiled_loop_for_the_next_run_which_ends_with_the_same_weights(docker_rig, small_data):
    def train():
        settings = {"worker_batch_size": 7, "mode": "sync", "epochs": 1}
        weights = docker_rig.cluster().train(model="softmax", data=small_data, **settings).wait().weights_sha256
        listing = docker_rig.containers("worker")[0].exec_run(["ls", "--full-time", "/tmp/tfrig-xla"])
        return weights, listing.output.decode()

    weights, programs = train()
    assert weights and "xla_compile_cache" in programs
    assert train() == (weights, programs)
