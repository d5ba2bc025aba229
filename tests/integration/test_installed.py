"""An installed copy works from an empty folder, with nothing of the checkout."""

import json
import subprocess
import sys

import pytest


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_from_an_empty_folder(rig, install, source, small_data, tmp_path):
    environment = install(source)
    command = [sys.executable, "-m", "tfrig", "train", "-p", rig.project, "--json", "--data", small_data]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["test_accuracy"] > 0.8
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
