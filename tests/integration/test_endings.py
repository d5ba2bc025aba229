"""A command's end, when it is interrupted twice or cannot print."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from counting import COUNTING
from rig import ENDLESS


@pytest.mark.parametrize("where", ["quick_rig", pytest.param("docker_rig", marks=pytest.mark.long)])
def test_a_second_ctrl_c_stops_at_once_and_still_gives_the_result_the_hint_and_the_files(request, where, numbered):
    rig = request.getfixturevalue(where)
    with rig.spawn("train", "--json", "--model", COUNTING, "--data", numbered, "--epochs", ENDLESS) as command:
        if rig.docker:  # so that the first Ctrl-C cannot end it
            rig.containers("trainer")[0].pause()
        else:
            (trainer,) = [p for p in psutil.Process(rig.helper.pid).children() if "tfrig_ps" not in p.cmdline()]
            trainer.suspend()
        for answer in ("Saving and stopping", "Stopping without saving"):
            command.send_signal(signal.SIGINT)
            assert any(answer in line for line in command.stderr)
        command.send_signal(signal.SIGINT)
        output, said = command.communicate(timeout=30)
    if not rig.docker:
        trainer.resume()
    result = json.loads(output)
    assert (command.returncode, result["status"]) == (130, "interrupted") and f"--resume {result['id']}" in said
    files = list((rig.runs / result["id"]).rglob("*"))
    assert {path.lstat().st_uid for path in files} == {os.getuid()} and "report.html" in [path.name for path in files]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_run_finishes_although_nothing_can_be_printed(quick_rig, points):
    with Path("/dev/full").open("w") as full:
        command = quick_rig.command("train", "--data", points, "--epochs", 1)
        status = subprocess.call(command, cwd=quick_rig.folder, stdout=full, stderr=full, timeout=120)
    assert json.loads((quick_rig.runs / "latest" / "result.json").read_text())["status"] == "finished"
    assert status == 1, "output that was lost is no success"
