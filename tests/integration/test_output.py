"""What a script prints, and what it leaves running."""

import re
import time

import psutil
import pytest

from rig import eventually

LINES = 600_000
FLOOD = f"""
import sys
sys.stdout.write("".join(f"{{number:0120}}\\n" for number in range({LINES})))
"""
BAR = """
import os, time
print("\\b\\b\\b\\r1/2", end="")
while not os.path.exists(os.environ["TFRIG_RUN_DIR"] + "/seen"):
    time.sleep(0.05)
print("\\b\\b\\b\\r2/2")
"""
DETACHES = """
import os
if not os.fork():
    os.setsid()
    if not os.fork():
        os.execve("/bin/sh", ["sh", "-c", "while :; do :; done", "%s"], {})
    os._exit(0)
os.wait()
"""
rigs = pytest.mark.parametrize("where", ["quick_rig", pytest.param("docker_rig", marks=pytest.mark.long)])


def start(rig, tmp_path, source, on):
    (tmp_path / "my.py").write_text(source)
    return rig.cluster(workers=1).run(tmp_path / "my.py", on=on)


def log_of(run, role):
    (log,) = (run.folder / "logs").glob(f"*{role}*")
    return log.read_text()


@rigs
@pytest.mark.parametrize(("on", "role"), [("workers", "worker"), ("chief", "trainer")])
def test_a_flood_is_shown_whole_and_logged_once_up_to_the_limit(request, where, tmp_path, capsys, on, role):
    run = start(request.getfixturevalue(where), tmp_path, FLOOD, on)
    (event,), (shown, said), log = run.wait().events, capsys.readouterr(), log_of(run, role)
    assert list(map(int, re.findall(r"\| (\d{120})\n", shown))) == list(range(LINES))
    kept = list(map(int, re.findall(r"^\d{120}$", log, re.MULTILINE)))
    assert kept == list(range(len(kept))) and len(log) == pytest.approx(64 << 20, abs=200)
    loss = f"reached its limit of 64 MiB, and lacks {LINES - len(kept):,} lines."
    assert event.kind == "log-cut" and loss in event.detail and loss in said and log.endswith(f"{loss}\n")


def test_a_progress_bar_is_shown_while_it_moves_and_logged_as_it_ends(quick_rig, tmp_path, capsys):
    with start(quick_rig, tmp_path, BAR, "workers") as run:
        eventually(lambda: capsys.readouterr().out.endswith("| 1/2\n"), "the open line")
        (run.folder / "seen").touch()
        run.wait()
    assert capsys.readouterr().out.endswith("| 2/2\n") and log_of(run, "worker") == "2/2\n"


@rigs
def test_a_detached_child_ends_with_the_run_which_says_so(request, where, tmp_path, capsys):
    mark = f"left-{time.time_ns()}"
    run = start(request.getfixturevalue(where), tmp_path, DETACHES % mark, "all")
    assert run.wait().status == "finished"
    assert [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())] == []
    assert len(re.findall(r"worker.1 \| tfrig: stopped .* left running: 1 \(sh\)", capsys.readouterr().out)) == 1
