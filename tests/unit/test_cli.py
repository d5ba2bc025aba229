import inspect
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import typer

from tfrig import Cluster, TfrigError, __version__
from tfrig.cli import app, follow, main
from tfrig.common.job import Live
from tfrig.common.result import Result
from tfrig.host import console
from tfrig.options import NOT_FOR_SWEEP, SweepOptions, declared
from tfrig.plan import training_plan

NO_ENGINE = "The Docker engine is not running"


@pytest.fixture(autouse=True)
def no_engine(tmp_path, monkeypatch):
    """An empty folder and cache, a little data, and an engine's socket that does not exist."""
    np.savez(tmp_path / "data.npz", x=np.sin(np.arange(80)).reshape(20, 4), y=np.arange(20) % 2)
    (tmp_path / "caf\udce9").mkdir()
    for name, text in {
        "broken.py": "def build_model(:",
        "empty.py": "",
        "stream.py": "build_model = build_dataset = 1",
        "caf\udce9/model.py": "build_model = 1",
    }.items():
        (tmp_path / name).write_text(text)
    for name in [name for name in os.environ if name.startswith(("TFRIG_", "DOCKER_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/missing.sock")
    monkeypatch.setenv("TFRIG_RUNTIME", "docker")
    monkeypatch.setenv("TFRIG_DATA", str(tmp_path / "data.npz"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tfrig(monkeypatch, capsys):
    def call(command):
        monkeypatch.setattr(sys, "argv", ["tfrig", *command.split()])
        monkeypatch.setattr(signal, "signal", lambda *_: None)  # pytest keeps its own handlers
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return call


def python(*arguments):
    ended = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=60)
    return ended.returncode, ended.stdout, ended.stderr


def assert_one_message(outcome, expected_status, words):
    status, output, errors = outcome
    assert (status, output, len(errors.splitlines())) == (expected_status, "", 1), errors
    assert words in errors


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("up --workers 0", "--workers is 0"),
        ("train --workers 0", "--workers is 0"),
        ("up --ps -1", "--ps is -1"),
        ("up --cpuset-cpus 3-x", "3-x"),
        ("train --epochs 0", "--epochs is 0"),
        ("train --json --worker-batch-size 0", "--worker-batch-size is 0"),
        ("train --mode x", "no mode 'x'"),
        ("train --model x", "no model 'x'"),
        ("train --task x", "no task 'x'. Choose classification or regression"),
        ("train --drop a --drop b", "--drop can only be used with a table"),
        ("train --categorical a --missing -200", "Leave out --categorical and --missing"),
        ("train --drop=", "--drop is empty"),
        ("train --model stream.py --task regression --drop a", "build_dataset() gives the examples and labels. Leave"),
        ("train --local-steps x", "--local-steps is 'x'"),
        ("train --local-steps -1", "--local-steps is -1"),
        ("train --learning-rate nan", "--learning-rate is nan"),
        ("train --learning-rate inf", "--learning-rate is inf"),
        ("train --seed -1", "--seed is -1"),
        ("run empty.py --fail-on slow", "'slow', which is no finding. Choose among any, replicas-differ,"),
        (
            "run empty.py --fail-on hang,loss-scale",
            "not look for loss-scale, so it could never fail. Use `tfrig check`",
        ),
        ("train --fail-on weights-reset", "`tfrig train` does not look for weights-reset"),
        (
            "check empty.py --fail-on input-bound",
            "does not look for input-bound, so it could never fail. Use `tfrig run`",
        ),
        ("train --data missing.npz", "missing.npz"),
        ("train -f missing.yaml", "no Compose file missing.yaml"),
        ("-f missing.yaml up", "no Compose file missing.yaml"),
        ("status -p Bad/Name", "'Bad/Name' cannot name a project"),
        ("-p Bad/Name down", "'Bad/Name' cannot name a project"),
        ("train --resume latest", "no saved run latest"),
        *((f"train {flag}=", f"{flag} is empty") for flag in ("--resume", "--data", "--model", "--cluster-spec")),
        ("run data.npz --requirements=", "--requirements is empty"),
        ("down --project-name=", "-p is empty"),
        ("run empty.py --env=", "-e names no variable"),
        ("up --file=", "-f is empty"),
        ("train --model empty.py", "no build_model"),
        ("train --model caf\udce9/model.py", r"caf\xe9/model.py is not UTF-8"),
        ("run caf\udce9/model.py", r"caf\xe9/model.py is not UTF-8"),
        ("run empty.py -- caf\udce9", r"caf\xe9 is not UTF-8"),
        ("run empty.py -v caf\udce9", r"caf\xe9 is not UTF-8"),
        ("run empty.py -e WORD=caf\udce9", "WORD is not UTF-8"),
    ],
)
def test_bad_input_gets_one_message_and_status_2_before_the_engine_is_asked(tfrig, tmp_path, command, words):
    assert_one_message(tfrig(command), 2, words)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("digits", [400, 5000])
@pytest.mark.parametrize("sign", ["", "-"])
@pytest.mark.parametrize(
    "command",
    [
        *(f"train --{flag}" for flag in ("epochs", "worker-batch-size", "local-steps", "seed", "learning-rate")),
        *(f"up --{flag}" for flag in ("workers", "ps", "cpuset-cpus")),
        *(f"run empty.py --{flag}" for flag in ("keras", "timeout")),
        "server --cluster_spec=worker|a:1 --job_name=worker --task_id",
    ],
)
def test_an_enormous_number_is_refused(tfrig, command, sign, digits):
    assert tfrig(f"{command}={sign}{'9' * digits}")[:2] == (2, "")


@pytest.mark.parametrize("keyword", ["epochs", "seed", "local_steps", "learning_rate"])
def test_the_api_refuses_a_number_too_long_to_print(keyword):
    with pytest.raises(TfrigError, match="is a number of over 20 digits"):
        Cluster().train(**{keyword: 10**5000})


def test_a_model_file_that_is_not_python_is_refused_with_its_line(tfrig):
    status, _, errors = tfrig("train --model broken.py")
    assert status == 2 and "line 1" in errors


def test_a_folder_whose_name_is_not_utf8_is_refused_for_runs(tfrig, monkeypatch):
    monkeypatch.chdir("caf\udce9")
    assert_one_message(tfrig("train"), 2, r"caf\xe9/runs is not UTF-8")


@pytest.mark.parametrize(("command", "words"), [("train --epochs many", "--epochs"), ("trian", "trian")])
def test_a_command_line_that_does_not_parse_gets_status_2(tfrig, command, words):
    status, output, errors = tfrig(command)
    assert (status, output) == (2, "")
    assert words in errors.splitlines()[-1]


@pytest.mark.parametrize("command", ["up", "train", "status --json", "logs", "down"])
def test_a_stopped_engine_is_named_with_status_1(tfrig, tmp_path, command):
    assert_one_message(tfrig(command), 1, NO_ENGINE)
    assert not (tmp_path / "runs").exists()


TOP = typer.main.get_command(app)


def test_the_help_lists_every_command_with_its_whole_summary_on_one_line(tfrig, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    _, output, _ = tfrig("--help")
    lines = [line.split(None, 1) for line in output.splitlines()]
    for name, command in TOP.commands.items():
        assert [name, command.help.splitlines()[0]] in lines


@pytest.mark.parametrize("name", TOP.commands)
def test_a_commands_help_describes_every_flag_and_argument_in_80_columns(tfrig, name):
    status, output, _ = tfrig(f"{name} --help")
    assert status == 0 and max(map(len, output.splitlines())) <= 80
    assert "<" not in output  # as in Typer's <str> for a value that has no name
    for parameter in TOP.commands[name].params:
        spelling = parameter.metavar if parameter.param_type_name == "argument" else parameter.opts[0]
        assert parameter.help and (spelling in output) != parameter.hidden


@pytest.mark.parametrize("name", ["up", "train", "run", "check", "sweep", "report", "shell", "fault", "server", "lab"])
def test_a_commands_examples_are_in_its_help_and_parse(tfrig, name):
    examples = tfrig(f"{name} --help")[1].partition("\nExamples:\n")[2].replace("\\\n", "")
    commands = [words for line in examples.splitlines() if (words := shlex.split(line, comments=True))]
    assert commands
    for words in commands:
        assert words[:2] == ["tfrig", name]
        TOP.commands[name].make_context(name, words[2:])


@pytest.mark.parametrize("keyword", sorted(NOT_FOR_SWEEP))
def test_a_flag_that_the_help_of_sweep_hides_is_one_that_it_refuses(tfrig, keyword):
    flag = declared(SweepOptions)[keyword]
    spelling = flag.spelling(keyword)
    value = "" if flag.parsed_as is bool else "x"
    for subject in ("empty.py", "--model mlp"):
        assert_one_message(tfrig(f"sweep {subject} {spelling} {value}"), 2, spelling)


def test_the_version_needs_no_engine(tfrig):
    assert tfrig("--version") == (0, f"tfrig {__version__}\n", "")


@pytest.mark.parametrize(("command", "status", "words"), [("train --epochs 0", 2, "--epochs"), ("up", 1, NO_ENGINE)])
def test_the_real_program_prints_no_traceback(command, status, words):
    assert_one_message(python("-m", "tfrig", *command.split()), status, words)


SLOW_IMPORTS = {"tensorflow", "keras", "numpy", "rich", "jinja2", "tfrig.labs", "tfrig.bench", "tfrig.data"}
SLOW_IMPORTS |= {"tfrig.findings", "tfrig.runtimes.local"}


def modules_after(code, *arguments):
    listing = "import atexit, sys; atexit.register(lambda: open('modules', 'w').write(' '.join(sys.modules)))"
    outcome = python("-c", f"{listing}; {code}", *arguments)
    return set(Path("modules").read_text().split()), "".join(outcome[1:])


@pytest.mark.parametrize(
    ("command", "words", "also_unwanted"),
    [
        ("--help", "Usage", {"tfrig.report", "tfrig.cluster", "pydantic", "docker"}),
        ("status", NO_ENGINE, {"tfrig.report"}),
        ("run empty.py", NO_ENGINE, set()),
    ],
)
def test_a_command_starts_without_the_slow_imports(command, words, also_unwanted):
    modules, printed = modules_after("from tfrig.cli import main; main()", *command.split())
    assert words in printed and "typer" in modules
    assert modules & (SLOW_IMPORTS | also_unwanted) == set()


def test_the_pytest_plugin_imports_nothing_else_of_tfrig():
    modules, _ = modules_after("import tfrig.pytest_plugin")
    assert {name for name in modules if name.startswith("tfrig")} == {"tfrig", "tfrig.pytest_plugin"}


@pytest.mark.parametrize("method", ["train", "run"])
def test_an_unknown_keyword_is_a_type_error(method):
    with pytest.raises(TypeError, match=rf"Cluster.{method}\(\) got an unexpected keyword argument 'epoch'"):
        getattr(Cluster(), method)(epoch=3)


def test_help_in_python_shows_each_keyword_with_its_type_default_and_text():
    keras = inspect.signature(Cluster().run).parameters["keras"]
    assert (keras.kind, keras.annotation, keras.default) == (keras.KEYWORD_ONLY, int, 3)
    assert "epochs: Passes over the data" in Cluster.train.__doc__


def test_flags_that_are_spelled_otherwise_arrive_as_their_keywords(tfrig, monkeypatch):
    monkeypatch.setattr(Cluster, "run", run := Mock(side_effect=TfrigError("Seen.")))
    tfrig("run empty.py --no-profile --timeout 0 -e A=1 -v x -v y --fail-on hang -- a")
    usual = {"on": "chief", "keras": 3, "online": False, "restarts": 0, "evaluator": False}
    changed = {"profile": False, "timeout_seconds": 0, "env": {"A": "1"}, "volumes": ["x", "y"], "fail_on_hang": True}
    run.assert_called_once_with("empty.py", "a", **usual, **changed)


@pytest.mark.parametrize(("codes", "status"), [([], 0), (["straggler"], 1), (["replicas-differ"], 1)])
def test_fail_on_any_fails_a_run_with_any_finding_and_stops_one_that_hangs(tfrig, monkeypatch, codes, status):
    result = Mock(status="finished", findings=[Mock(code=code) for code in codes])
    monkeypatch.setattr(Cluster, "run", run := Mock(return_value=Mock(wait=lambda _: result)))
    monkeypatch.setattr("tfrig.cli.follow.follow", Mock())
    monkeypatch.setattr("tfrig.cli.subcommands.stop_signals", Mock())
    monkeypatch.setattr("tfrig.run.exit_status", lambda _: 0)
    assert tfrig("run empty.py --fail-on any")[0] == status
    assert run.call_args.kwargs["fail_on_hang"]


@pytest.mark.parametrize(("slow_seconds", "is_named"), [(0.01, True), (60, False)])
def test_reading_the_data_is_named_only_if_it_is_slow(monkeypatch, capsys, slow_seconds, is_named):
    monkeypatch.setattr(console, "SLOW_SECONDS", slow_seconds)
    monkeypatch.setattr(training_plan, "read_dataset", lambda *_: time.sleep(0.5) or Mock(note=""))
    training_plan.plan_training({}, None)
    assert ("Reading " in capsys.readouterr().err) == is_named


def test_a_phase_without_progress_is_named_once_after_two_seconds(monkeypatch, capsys):
    def states():
        for second, phase in enumerate(["set-up"] * 5 + ["script"] * 5 + ["evaluation"] * 2):
            clock.monotonic.return_value = second
            yield Live(result=Result(id="a", runtime="docker"), phase=phase)

    monkeypatch.setattr(follow, "time", clock := Mock())
    follow.show_lines(states())
    assert capsys.readouterr().err == "Still setting up.\n"
