"""Base image choice, tags and build contexts, against a stand-in for the engine."""

import importlib.util
import re
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import docker
import pytest

from tfrig.common.errors import InputError, TfrigError, Unavailable
from tfrig.environments import base_image, docker_api, image_build, wheels
from tfrig.environments.base_image import BOOTSTRAPPED, OFFICIAL, find_base
from tfrig.environments.image_build import ensure_images
from tfrig.host import console


class Engine:
    """Stands in for the Docker client, and records what it is asked to do."""

    def __init__(self, *held, machine="amd64"):
        self.api = self
        self.machine = machine
        self.held = {name: f"sha256:{name}" for name in held}
        self.pulled, self.built, self.contexts = [], [], {}
        self.pull_events, self.build_events = [], []

    def version(self):
        return {"Arch": self.machine}

    def inspect_image(self, name):
        if name not in self.held:
            raise docker.errors.ImageNotFound(name, response=SimpleNamespace(status_code=404))
        return {"Id": self.held[name], "Architecture": "amd64"}

    def pull(self, name, **_):
        self.pulled.append(name)
        return self.pull_events

    def build(self, fileobj, tag, network_mode, **_):
        assert network_mode == "none"
        repository = tag.split(":")[0]
        self.built.append(repository)
        with tarfile.open(fileobj=fileobj) as context:
            self.contexts[repository] = {entry.name: entry.mode for entry in context}
        yield from self.build_events
        self.held[tag] = tag

    def tag(self, image, repository, tag):
        self.held[f"{repository}:{tag}"] = image

    def build_layer(self, base, wheels, tag):
        self.built.append(tag.split(":")[0])
        self.held[tag] = tag


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.delenv("TFRIG_BASE_IMAGE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def sources(monkeypatch, tmp_path):
    """Small packages and one wheel in place of the real ones."""
    host = ["tfrig/__init__", "tfrig/cli", "tfrig/common/spec"]
    for name in [*host, "tfrig_keras", "tfrig_ps/agent", "tfrig_trainer/loop"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.py").touch(mode=0o600)
    (tmp_path / "a.whl").touch(mode=0o600)
    packages = {name: tmp_path / name for name in image_build.source_packages()}
    monkeypatch.setattr(image_build, "source_packages", lambda: packages)
    monkeypatch.setattr(image_build, "platform_of", lambda *_: wheels.Platform("x86_64", "3.11.2", 36))
    monkeypatch.setattr(image_build, "build_layer", Engine.build_layer)
    monkeypatch.setattr(image_build, "download_wheels", lambda *_: [tmp_path / "a.whl"])
    return tmp_path


@pytest.mark.parametrize("held", [[OFFICIAL, BOOTSTRAPPED], [BOOTSTRAPPED]])
def test_a_base_that_is_present_is_used_without_a_pull(held):
    engine = Engine(*held)
    assert (find_base(engine), engine.pulled) == (held[0], [])


def test_the_official_base_is_pulled_when_there_is_none():
    engine = Engine()
    assert (find_base(engine), engine.pulled) == (OFFICIAL, [OFFICIAL])


@pytest.mark.parametrize(("held", "pulled"), [([OFFICIAL, "mine:1"], []), ([OFFICIAL], ["mine:1"])])
def test_a_chosen_base_wins_and_is_pulled_only_when_absent(monkeypatch, held, pulled):
    monkeypatch.setenv("TFRIG_BASE_IMAGE", "mine:1")
    engine = Engine(*held)
    assert (find_base(engine), engine.pulled) == ("mine:1", pulled)


def test_a_failed_pull_is_one_line_that_names_the_make_target():
    engine = Engine()
    engine.pull_events = [{"error": "no such\nhost"}]
    with pytest.raises(Unavailable, match=r"^Could not pull .*no such host.*`make base-image`\.$"):
        find_base(engine)


def test_a_pull_that_hangs_ends_at_its_deadline(monkeypatch):
    monkeypatch.setattr(docker_api, "PULL_TIMEOUT_SECONDS", 0.01)
    engine, release = Engine(), threading.Event()
    engine.pull_events = iter(lambda: release.wait(5), True)
    with pytest.raises(Unavailable, match=r"not done after 0\.01 s"):
        find_base(engine)
    release.set()


def test_bootstrapping_needs_mmdebstrap_only_when_the_base_is_absent(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    base_image.bootstrap(Engine(BOOTSTRAPPED))
    with pytest.raises(TfrigError, match="apt-get install mmdebstrap"):
        base_image.bootstrap(Engine())


def test_a_warm_call_builds_and_prints_nothing(sources, capsys):
    engine = Engine(OFFICIAL)
    first = ensure_images(engine, cuda=False)
    capsys.readouterr()
    assert ensure_images(engine, cuda=False) == first
    assert sorted(engine.built) == ["tfrig-node", "tfrig-tensorflow", "tfrig-trainer"]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("edited", "rebuilt"),
    [
        ("tfrig/cli.py", []),
        ("tfrig_ps/__pycache__/agent.pyc", []),
        ("tfrig_ps/.agent.py.swp", []),
        ("tfrig_trainer/loop.py", ["tfrig-trainer"]),
        ("tfrig_ps/agent.py", ["tfrig-node", "tfrig-trainer"]),
        ("tfrig/common/new.py", ["tfrig-node", "tfrig-trainer"]),
    ],
)
def test_an_edit_rebuilds_only_the_images_that_hold_the_file(sources, edited, rebuilt):
    engine = Engine(OFFICIAL)
    ensure_images(engine, cuda=False)
    (sources / edited).parent.mkdir(exist_ok=True)
    (sources / edited).write_text("edited")
    ensure_images(engine, cuda=False)
    assert sorted(engine.built[3:]) == rebuilt


def test_a_new_base_under_the_same_name_rebuilds_everything(sources):
    engine = Engine(OFFICIAL)
    ensure_images(engine, cuda=False)
    engine.held[OFFICIAL] = "sha256:newer"
    ensure_images(engine, cuda=False)
    assert len(engine.built) == 6


def test_commands_that_start_together_build_each_image_once(sources):
    engine = Engine(OFFICIAL)
    with ThreadPoolExecutor(3) as pool:
        results = set(pool.map(lambda _: ensure_images(engine, cuda=False), range(3)))
    assert (len(results), len(engine.built)) == (1, 3)


def test_cuda_images_have_their_own_tags_and_never_become_latest(sources):
    engine = Engine(OFFICIAL)
    cpu, cuda = ensure_images(engine, cuda=False), ensure_images(engine, cuda=True)
    assert engine.held["tfrig-node:latest"] == cpu.node != cuda.node


def test_contexts_hold_only_what_the_image_needs_readable_by_all(sources):
    engine = Engine(OFFICIAL)
    ensure_images(engine, cuda=False)
    node = ["tfrig/__init__.py", "tfrig/common/spec.py", "ps/tfrig_keras.py", "ps/tfrig_ps/agent.py"]
    trainer = [*node, "trainer/tfrig_trainer/loop.py"]
    for repository, names in {
        "tfrig-node": [*node, *map(importlib.util.cache_from_source, node)],
        "tfrig-trainer": [*trainer, *map(importlib.util.cache_from_source, trainer)],
    }.items():
        assert engine.contexts[repository] == dict.fromkeys(["Dockerfile", *names], 0o644)


@pytest.mark.parametrize("failure", [{"error": "code 1"}, {"errorDetail": {"message": "code 1"}}])
def test_a_failed_build_or_pull_is_noticed_by_either_field(sources, failure):
    engine = Engine(OFFICIAL)
    engine.build_events = engine.pull_events = [{"stream": "disk full\n"}, failure]
    with pytest.raises(TfrigError, match=r"(?s)Could not build tfrig-node:\w+: code 1.*disk full"):
        ensure_images(engine, cuda=False)
    engine.held.clear()
    with pytest.raises(Unavailable, match="code 1"):
        find_base(engine)


def test_a_failed_step_of_the_shared_layer_shows_its_last_lines_and_leaves_nothing(tmp_path):
    client = Mock()
    container = client.containers.create.return_value
    container.exec_run.return_value = (1, b"No space left on device")
    with pytest.raises(TfrigError, match=r"(?s)Installing the packages failed.*No space left"):
        image_build.build_layer(client, "base", [], "a:b")
    container.commit.assert_not_called()
    container.remove.assert_called_once_with(force=True, v=True)


def test_a_stale_credential_helper_costs_a_pull_only_its_login(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.json").write_text('{"credsStore": "desktop.exe"}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    client = docker.DockerClient(f"unix://{tmp_path}/none", version="1.45")
    monkeypatch.setattr(client.api, "_post", sent := Mock())
    monkeypatch.setattr(client.api, "_stream_helper", lambda *_, **__: [])
    with pytest.warns(UserWarning, match="desktop.exe"):
        assert docker_api.pull_image(client, OFFICIAL) is None
    assert sent.call_count == 1 and "pulled anonymously" in capsys.readouterr().err


def test_a_long_step_shows_how_far_it_has_come(monkeypatch, capsys):
    monkeypatch.setattr(console, "PROGRESS_SECONDS", 0.001)
    asked = threading.Semaphore(0)
    with console.progress("Working", lambda: asked.release() or "2 of 3"):
        assert asked.acquire(timeout=60) and asked.acquire(timeout=60)
    assert re.match(r"Working\n  \d+ s: 2 of 3\n", capsys.readouterr().err)


def test_a_base_with_a_python_that_has_no_tensorflow_is_refused_before_any_download():
    with pytest.raises(InputError, match=r"Python 3\.15\.0.*3\.11 to 3\.14"):
        wheels.download_wheels(wheels.lock_file("amd64", cuda=False), wheels.Platform("x86_64", "3.15.0", 36))


def test_a_base_for_another_architecture_is_refused():
    with pytest.raises(InputError, match="is for amd64, but the engine runs on arm64"):
        ensure_images(Engine(OFFICIAL, machine="arm64"), cuda=False)


@pytest.mark.parametrize(
    ("machine", "cuda", "pin"),
    [("amd64", False, "tensorflow-cpu=="), ("arm64", False, "tensorflow=="), ("x86_64", True, "cudnn")],
)
def test_each_platform_has_a_lock_with_its_own_tensorflow(machine, cuda, pin):
    assert pin in wheels.lock_file(machine, cuda=cuda).read_text()


@pytest.mark.parametrize(("machine", "cuda"), [("aarch64", True), ("s390x", False)])
def test_a_platform_without_wheels_is_refused_by_name(machine, cuda):
    with pytest.raises(TfrigError, match=machine):
        wheels.lock_file(machine, cuda=cuda)


def test_pip_accepts_wheels_for_the_images_glibc_and_older_but_not_newer():
    flags = wheels.Platform("aarch64", "3.11", glibc_minor=36).pip_flags()
    for tag in ["manylinux_2_36", "manylinux_2_27", "manylinux2014"]:
        assert f"--platform={tag}_aarch64" in flags
    assert "--platform=manylinux_2_37_aarch64" not in flags


def test_a_pip_failure_says_what_it_was_for_and_what_pip_said():
    with pytest.raises(TfrigError, match=r"Fetching it failed:\n.*unknown command"):
        wheels.run_pip("Fetching it", "", "no-such-command")
