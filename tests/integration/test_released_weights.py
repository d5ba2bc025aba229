"""Seeded `sync` runs end with the weights that the first release gave them, on each way of exchanging."""

import numpy as np
import pytest

from rig import RELEASED
from tfrig.common import checkpoint

OWN = RELEASED / "seeded_model.py"
#: The workers, the ps tasks and the settings.
RUNS = {
    "a call for each chunk": (2, 2, {"model": OWN}),
    "compiled chunks": (2, 1, {"model": "mlp", "local_steps": 40, "worker_batch_size": 4}),
    "many chunks a call": (3, 2, {"model": OWN, "local_steps": 1}),
    "many chunks a call, no ps": (2, 0, {"model": "mlp", "local_steps": 3}),
}


def train(rig, folder, name):
    chance = np.random.RandomState(0)
    x = chance.normal(size=(525, 12)).astype(np.float32)  # 420 to train on: the last round and its batch are short
    np.savez(folder / "points.npz", x=x, y=(x @ chance.normal(size=(12, 3))).argmax(axis=1))
    workers, ps, settings = RUNS[name]
    settings = {
        "data": folder / "points.npz",
        "mode": "sync",
        "seed": 5,
        "epochs": 4,
        "worker_batch_size": 32,
    } | settings
    run = rig.cluster(workers, ps).train(**settings)
    assert run.wait().status == "finished", run.wait().error
    return np.concatenate([w.ravel() for w in checkpoint.load_newest(run.folder / "checkpoints", pytest.fail).weights])


@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_sync_run_gives_the_released_weights(rig, tmp_path, name):
    with np.load(RELEASED / "weights.npz") as released:  # not bit for bit, since kernels differ between processors
        np.testing.assert_allclose(train(rig, tmp_path, name), released[name], atol=2e-5)
