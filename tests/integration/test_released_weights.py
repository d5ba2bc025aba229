"""Seeded `sync` runs under `--merge average` end with the first release's weights."""

import numpy as np
import pytest

from counting import newest_checkpoint
from rig import RELEASED

OWN = RELEASED / "seeded_model.py"
#: The workers, the ps tasks and the settings, by the names under which the release's weights are stored.
RUNS = {
    "a call for each chunk": (2, 2, {"model": OWN}),
    "a call for each chunk, too few for all": (3, 1, {"model": OWN, "worker_batch_size": 84}),
    "compiled chunks": (2, 1, {"model": "mlp", "local_steps": 40, "worker_batch_size": 4}),
    "many chunks a call": (3, 2, {"model": OWN, "local_steps": 1}),
    "many chunks a call, no ps": (2, 0, {"model": "mlp", "local_steps": 3}),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_sync_run_gives_the_released_weights(quick_rig, points, name):
    workers, ps, settings = RUNS[name]
    settings = {"data": points, "mode": "sync", "seed": 5, "epochs": 4, "worker_batch_size": 32} | settings
    run = quick_rig.cluster(workers, ps).train(merge="average", **settings)
    assert run.wait().status == "finished", run.wait().error
    weights = np.concatenate([weight.ravel() for weight in newest_checkpoint(run.folder).weights])
    with np.load(RELEASED / "weights.npz") as released:  # not bit for bit, since kernels differ between processors
        np.testing.assert_allclose(weights, released[name], atol=2e-5)
