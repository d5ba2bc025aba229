"""Runs that a release stored keep opening. tests/stored is never rewritten: a new format adds a folder."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from tfrig.common import checkpoint
from tfrig.common.folder import RunFolder
from tfrig.common.record import FORMAT
from tfrig.explain import explain, write_report
from tfrig.training import plan_training

STORED = Path(__file__).parent.parent / "stored"


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    return RunFolder(shutil.copytree(STORED / f"format-{request.param}", tmp_path / "copy") / "run")


def assert_holds(read, saved):
    if isinstance(saved, dict):
        for key, value in saved.items():
            assert_holds(read[key], value)
    elif isinstance(saved, list):
        for ours, theirs in zip(read, saved, strict=True):
            assert_holds(ours, theirs)
    else:
        assert read == saved


def test_a_stored_run_is_read_whole_and_gets_a_report(stored):
    result, timeline = explain(stored)
    for read, path in ((result, stored.result), (timeline, stored.timeline)):
        assert_holds(read.model_dump(mode="json"), json.loads(path.read_text()))
    write_report(stored.report, [(result, timeline)])
    assert "88.00%" in stored.report.read_text()


def test_a_stored_checkpoint_has_the_runs_weights_and_can_be_resumed(stored):
    saved = checkpoint.load_newest(stored.checkpoints, pytest.fail)
    digest = hashlib.sha256(b"".join(weight.tobytes() for weight in saved.weights)).hexdigest()
    assert digest == json.loads(stored.result.read_text())["weights_sha256"]
    assert (saved.header.examples, saved.header.position.next_epoch, len(saved.optimizers)) == (900, 3, 2)
    plan = plan_training({"data": str(stored.path.parent / "points.npz"), "epochs": 5}, stored)
    assert (plan.settings.model, plan.settings.mode, plan.settings.epochs) == ("softmax", "sync", 5)
