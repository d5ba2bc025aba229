"""Tab completion, by pressing Tab in real shells that are set up as docs/reference/commands.md says."""

import os
import pty
import select
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tfrig.cli import completion
from tfrig.runtimes.docker import faults

RUN_ID = "20260102-030405-ab12"
#: Each shell's command line without start-up files, and how to turn on completion in it.
SHELLS = {
    "bash": ("bash --norc --noprofile", 'eval "$(tfrig --show-completion)"'),
    "zsh": ("zsh -f", 'autoload -Uz compinit && compinit -u -D; eval "$(tfrig --show-completion)"'),
    "fish": ("fish --no-config", "tfrig --show-completion | source"),
}
COMPLETIONS = {
    "doc": "doctor",
    "train --worker-b": "train --worker-batch-size",
    "train --cluster-s": "train --cluster-spec",  # whose description has quotes and other special characters
    "run --on wo": "run --on workers",
    "train --local-steps ": "train --local-steps auto",
    "train --model so": "train --model softmax",
    "train --model my_": "train --model my_script.py",
    "check my_": "check my_script.py",
    "run --fail-on stra": "run --fail-on straggler",
    "lab pla": "lab placement",
    "report 2": f"report {RUN_ID}",
}


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """An empty home, and a working folder with a script and a saved run."""
    (tmp_path / "home").mkdir()
    (tmp_path / "my_script.py").touch()
    (tmp_path / "runs" / RUN_ID).mkdir(parents=True)
    (tmp_path / "runs" / RUN_ID / "result.json").touch()
    monkeypatch.chdir(tmp_path)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return {"PATH": path, "HOME": str(tmp_path / "home"), "TERM": "dumb", "LANG": "C.UTF-8"}


def type_into(command, keys, environment):
    """Start a shell on a terminal, type the keys, and wait until it exits."""
    terminal, theirs = pty.openpty()
    # Opening the terminal by name in a new session makes it the shell's controlling terminal.
    attach = f"exec {command} <>{os.ttyname(theirs)} >&0 2>&0"
    seen = b""
    with subprocess.Popen(["sh", "-c", attach], env=environment, start_new_session=True) as shell:
        try:
            os.write(terminal, keys.encode())
            deadline = time.monotonic() + 120
            while shell.poll() is None:
                assert time.monotonic() < deadline, seen
                if select.select([terminal], [], [], 0.1)[0]:
                    seen += os.read(terminal, 1 << 16)
        finally:
            shell.kill()
            os.close(terminal)
            os.close(theirs)


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_flags_choices_files_labs_and_runs(shell, environment):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    command, turn_on = SHELLS[shell]
    # Ctrl-A goes to the start of the completed line, so that it is written to a file and not run.
    lines = [f"tfrig {typed}\t\x01echo >>completed " for typed in COMPLETIONS]
    type_into(command, "\n".join([turn_on, *lines, "exit\n"]), environment)
    assert Path("completed").read_text().splitlines() == [f"tfrig {whole}" for whole in COMPLETIONS.values()]
    assert [path for path in Path("home").rglob("*") if path.name.endswith(("rc", "tfrig.fish"))] == []


def test_install_completion_keeps_the_rc_file_and_works_in_the_next_shell(environment):
    bashrc = Path("home/.bashrc")
    bashrc.write_text("# mine\n")
    type_into("bash --norc", "tfrig --install-completion\nexit\n", environment)
    type_into("bash", "tfrig doc\t\x01echo >completed \nexit\n", environment)
    assert Path("completed").read_text() == "tfrig doctor\n"
    assert bashrc.read_text().startswith("# mine\n")


def test_a_run_folder_with_an_unusual_name_is_not_offered(environment):
    Path("runs/1 (copy)").mkdir()
    Path("runs/1 (copy)/result.json").touch()
    assert completion.run_ids() == ["latest", RUN_ID]


def test_every_kind_of_fault_is_offered():
    assert set(completion.fault_kinds()) == set(faults.OUTCOMES)
