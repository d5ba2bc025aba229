import math
from pathlib import Path

import pytest

from tfrig.common.errors import InputError
from tfrig.common.job import Job, Nodes, ScriptPython
from tfrig.common.result import Result
from tfrig.common.run_folder import RunFolder
from tfrig.options import RunOptions, parse_variable, with_defaults
from tfrig.plan.request import Mount, NodePaths
from tfrig.plan.script_plan import ScriptPlan, parse_volume


def planned(given, **changes):
    options = given | changes
    return ScriptPlan(options.pop("path"), ["--fast"], with_defaults(RunOptions, options, "run"))


@pytest.fixture
def plain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my.py").touch()
    return {"path": Path("my.py")}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"path": Path("absent.py")}, "no script absent.py"),
        ({"requirements": Path("absent.txt")}, "no requirements file absent.txt"),
        ({"on": "worker"}, "chief, workers, all or single"),
        ({"path": None}, "Name the script"),
        *(({"module": name}, "is not a module name") for name in ("train.py", "pkg/train", ".train", "-c")),
        ({"workdir": Path("absent")}, "-w names absent"),
        ({"restarts": -1}, "--restarts is -1"),
        ({"keras": 1}, "--keras is 1"),
        *(({"timeout_seconds": seconds}, "--timeout") for seconds in (0, math.inf, math.nan)),
        ({"env": {"A B": "1"}}, "not a valid variable name"),
        ({"env": {"TF_CONFIG": "{}"}}, "tfrig sets TF_CONFIG"),
    ],
)
def test_a_wrong_request_is_refused_by_name(plain, change, words):
    with pytest.raises(InputError, match=words):
        planned(plain, **change)


def test_the_nodes_get_the_variables_and_the_result_only_their_names(plain, tmp_path):
    job = Job(result=Result(id="a", runtime="docker"), nodes=Nodes(trainer_name="trainer", workers=2, ps=1))
    planned(plain, keras=2, env={"WORD": "private"}).lay_out(job, RunFolder(tmp_path), NodePaths("/code"))
    assert (job.script.path, job.script.arguments) == ("/code/my.py", ["--fast"])
    assert job.script.environment == {"WORD": "private", "TF_USE_LEGACY_KERAS": "1"}
    assert job.result.config["env"] == ["WORD"] and "private" not in job.result.model_dump_json()


def test_the_nodes_need_the_scripts_folder(plain, tmp_path):
    request = planned(plain).request()
    assert (request.code, request.runs_script, request.single) == (tmp_path, True, False)
    assert planned(plain, on="single").request().single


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
def test_a_volume_is_read_as_docker_reads_it(plain, tmp_path, text, target, read_only):
    assert parse_volume(text) == Mount(tmp_path, target or str(tmp_path), read_only)


@pytest.mark.parametrize("text", ["", ":/data", ".:data", ".:/", ".:/data:z", "absent:/data"])
def test_a_wrong_volume_is_refused(plain, text):
    with pytest.raises(InputError, match="does not exist" if "absent" in text else "is not a volume"):
        parse_volume(text)


def laid_out(plan, **node_paths):
    job = Job(result=Result(id="a", runtime="docker"), nodes=Nodes(trainer_name="trainer", workers=2, ps=1))
    plan.lay_out(job, RunFolder(Path()), NodePaths("/code", **node_paths))
    return job.script


@pytest.fixture
def project(plain, tmp_path):
    for name in ("pyproject.toml", "scripts/train.py", "lib/helper.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    tmp_path.chmod(0o755)
    return {"path": Path("scripts/train.py")}


def test_a_working_folder_is_writable_at_its_own_path_and_so_is_the_script_in_it(project, tmp_path):
    plan = planned(project, workdir=Path(), volumes=["."])
    assert plan.request().volumes == (Mount(tmp_path, str(tmp_path), read_only=False),)
    assert (laid_out(plan).workdir, laid_out(plan).path) == (str(tmp_path), f"{tmp_path}/scripts/train.py")


def test_a_script_below_a_projects_root_can_read_the_root_unless_that_is_the_home(project, tmp_path, monkeypatch):
    assert planned(project).request().volumes == (Mount(tmp_path, str(tmp_path)),)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert planned(project).request().volumes == () and laid_out(planned(project)).path == "/code/train.py"


def test_a_src_folder_of_packages_is_put_on_the_path_with_a_word(project, tmp_path, capsys):
    Path("src/pkg").mkdir(parents=True)
    Path("src/pkg/__init__.py").touch()
    assert laid_out(planned(project, path=None, module="pkg")).python_path == [f"{tmp_path}/src"]
    assert "src/ is put on the import path" in capsys.readouterr().err
    Path("src/__init__.py").touch()
    assert laid_out(planned(project, path=None, module="src.pkg")).python_path == []


def test_pythonpath_is_made_absolute_and_shown_but_the_nodes_own_paths_stay(project, tmp_path, capsys):
    Path("pyproject.toml").unlink()
    plan = planned(project, env={"PYTHONPATH": "lib:/code/more:/data/x:/absent"}, volumes=["scripts:/data"])
    script = laid_out(plan)
    assert script.python_path == [f"{tmp_path}/lib", "/code/more", "/data/x", "/absent"] and not script.environment
    assert [mount.target for mount in plan.request().volumes] == ["/data", f"{tmp_path}/lib"]
    assert capsys.readouterr().err.count("PYTHONPATH names") == 1


@pytest.mark.parametrize("folder", ["/", "/usr", "/etc"])
def test_a_working_folder_that_would_hide_the_system_is_refused(plain, folder):
    with pytest.raises(InputError, match="would hide"):
        planned(plain, workdir=Path(folder)).request()


def test_keras_2_is_switched_to_only_where_that_is_needed_and_possible(plain):
    def environment(**versions):
        return laid_out(planned(plain, keras=2), python=ScriptPython(executable="p", versions=versions)).environment

    assert environment(keras="2.15.0") == {}
    assert environment(keras="3.4.1", tf_keras="2.17.0") == {"TF_USE_LEGACY_KERAS": "1"}
    with pytest.raises(InputError, match="needs the package tf_keras"):
        environment(keras="3.4.1")


@pytest.mark.parametrize("volume", [".:ro", "lib:{}"])
def test_a_volume_that_the_working_folder_would_replace_is_refused(project, tmp_path, volume):
    with pytest.raises(InputError, match="mounted twice"):
        planned(project, workdir=Path(), volumes=[volume.format(tmp_path)]).request()


def test_a_script_stays_in_code_when_a_volume_is_mounted_below_that(project):
    assert laid_out(planned(project, volumes=["lib:/code/data"])).path == "/code/train.py"
