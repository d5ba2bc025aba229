import math
from dataclasses import replace
from pathlib import Path

import pytest

from tfrig.common.errors import InputError
from tfrig.common.folder import RunFolder
from tfrig.common.job import Job, Nodes
from tfrig.common.record import Result
from tfrig.plan.needs import Mount
from tfrig.plan.script import ScriptPlan, parse_variable, parse_volume


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my.py").touch()
    return ScriptPlan(Path("my.py"), ["--fast"], "chief", 3, {}, [], None, None)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"path": Path("absent.py")}, "no script absent.py"),
        ({"requirements": Path("absent.txt")}, "no requirements file absent.txt"),
        ({"on": "worker"}, "chief, workers, all or single"),
        ({"keras": 1}, "--keras is 1"),
        *(({"timeout_seconds": seconds}, "--timeout") for seconds in (0, math.inf, math.nan)),
        ({"environment": {"A B": "1"}}, "cannot name a variable"),
        ({"environment": {"TF_CONFIG": "{}"}}, "tfrig sets TF_CONFIG"),
    ],
)
def test_a_wrong_request_is_refused_by_name(plan, change, words):
    with pytest.raises(InputError, match=words):
        replace(plan, **change)


def test_the_nodes_get_the_variables_and_the_result_only_their_names(plan, tmp_path):
    job = Job(result=Result(id="a", runtime="docker"), nodes=Nodes(trainer_name="trainer", workers=2, ps=1))
    replace(plan, keras=2, environment={"WORD": "private"}).lay_out(job, RunFolder(tmp_path), "/code")
    assert (job.script.path, job.script.arguments) == ("/code/my.py", ["--fast"])
    assert job.script.environment == {"WORD": "private", "TF_USE_LEGACY_KERAS": "1"}
    assert job.result.config["env"] == ["WORD"] and "private" not in job.result.model_dump_json()


def test_the_nodes_need_the_scripts_folder(plan, tmp_path):
    needs = plan.needs()
    assert (needs.code, needs.code_on_nodes, needs.single) == (tmp_path, True, False)
    assert replace(plan, on="single").needs().single


def test_a_variable_without_a_value_takes_the_callers(monkeypatch):
    monkeypatch.setenv("WORD", "here")
    assert list(map(parse_variable, ["WORD", "WORD=", "WORD=a=b"])) == [("WORD", v) for v in ("here", "", "a=b")]
    monkeypatch.delenv("WORD")
    with pytest.raises(InputError, match="not set here"):
        parse_variable("WORD")


@pytest.mark.parametrize(
    ("text", "target", "read_only"),
    [(".", None, False), (".:ro", None, True), (".:/data", "/data", False), (".:/data:ro", "/data", True)],
)
def test_a_volume_is_read_as_docker_reads_it(plan, tmp_path, text, target, read_only):
    assert parse_volume(text) == Mount(tmp_path, target or str(tmp_path), read_only)


@pytest.mark.parametrize("text", ["", ":/data", ".:data", ".:/", ".:/data:z", "absent:/data"])
def test_a_wrong_volume_is_refused(plan, text):
    with pytest.raises(InputError, match="does not exist" if "absent" in text else "is not a volume"):
        parse_volume(text)
