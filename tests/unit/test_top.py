import os
import time

import pytest

from tfrig.cli.top import Top, show_top
from tfrig.common.job import Live
from tfrig.common.result import NodeResult, Result
from tfrig.common.run_folder import RunFolder, write_json
from tfrig.common.timeline import Sample
from tfrig.host.project import Project
from tfrig.runs.folders import create_run

NAME = "a-project-with-a-name-of-forty-letters-x"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("COLUMNS", "80")
    project = Project(NAME)
    project.running = None
    monkeypatch.setattr(Project, "active_run", lambda _: project.running)
    return project


@pytest.fixture
def folder(project, tmp_path):
    project.running = RunFolder(tmp_path / "run-1")
    create_run(project.running)
    return project.running


def recent(until, cpus=1.0):
    times = (until - 1, until - 0.5, until)
    return [Sample(t, cpus * t, None, None, int(t * 2**20), int(t * 2**29), 900 * 2**20, 2) for t in times]


def publish(folder, seconds, samples, **node):
    nodes = [NodeResult(name=name, role="worker", **node) for name in samples]
    result = Result(id="run-1", runtime="docker", nodes=nodes, examples_per_second=5000)
    progress = {"phase": "epoch 3", "loss": 0.25, "done_examples": 10_000, "total_examples": 40_000}
    write_json(folder.live, Live(result=result, seconds=seconds, recent=samples, **progress))


def lines(top, height=24):
    return top.frame(80, height).plain.split("\n")


def test_without_a_terminal_it_prints_one_snapshot(folder, capsys):
    publish(folder, 65, {f"{NAME}_worker_1": recent(65)}, cpus=[0, 1], examples=10_000)
    with Project(NAME).claim(folder):
        show_top(NAME)
    title, progress, _, _, row = capsys.readouterr().out.splitlines()
    assert title == "Run run-1  docker  1:05"
    assert progress.startswith("25%  epoch 3  loss 0.250  5,000 examples/s")
    assert " ".join(row.split()) == "worker_1 0-1 ▅▅ 1.00/2 900 MiB 1 MiB 512 MiB 10,000"


def test_with_no_run_it_says_so(project, capsys):
    show_top(NAME)
    assert f"No run is in progress in the cluster {NAME}" in capsys.readouterr().out


def test_it_follows_a_run_from_before_its_first_news_to_after_its_end(project, folder):
    top = Top(NAME)
    assert lines(top) == ["Run run-1 is starting."]
    publish(folder, 5, {"worker-1": recent(5)})
    shown = lines(top)
    assert shown[-1].startswith("worker-1")
    folder.live.unlink()
    assert lines(top) == shown
    project.running = None
    assert "Waiting for one" in lines(top)[0]


def test_the_sparkline_has_one_mark_for_each_update_scaled_to_the_allowance(project, folder):
    top = Top(NAME)
    for step, cpus in enumerate([0, 0, 2, 2, 0]):
        publish(folder, 5 + step, {"worker-1": recent(5 + step, cpus)})
        lines(top)
    assert " ▁▁▁██▁ " in lines(top)[-1]


def test_a_node_whose_samples_stopped_shows_no_old_figures(project, folder):
    publish(folder, 20, {"lost": recent(12), "plain": []})
    *_, lost, plain = (" ".join(line.split()) for line in lines(Top(NAME)))
    assert lost == "lost - silent 8 s - - - - -"
    assert plain == "plain - no samples - - - - -"


def test_a_run_that_sends_no_news_is_marked(project, folder):
    publish(folder, 5, {"worker-1": recent(5)})
    os.utime(folder.live, (time.time() - 60,) * 2)
    assert "no update for 6" in lines(Top(NAME))[0]


@pytest.mark.parametrize("prefix", [NAME, "[bold]a-host-with-a-very-long-name.example.invalid"])
def test_sixteen_workers_with_long_names_fit_80_by_24(project, folder, prefix):
    names = [f"{prefix}-worker-{number}" for number in range(1, 20)]
    publish(folder, 9, dict.fromkeys(names, recent(9, 12.5)), cpus=list(range(0, 64, 2)), examples=123_456_789)
    shown = lines(Top(NAME))
    assert len(shown) <= 24
    assert max(map(len, shown)) <= 80
    for number, row in enumerate(shown[4:], 1):
        assert row.split()[0].endswith(f"worker-{number}")
        assert row.endswith("123,456,789")


def test_nodes_that_do_not_fit_the_window_are_counted(project, folder):
    publish(folder, 9, {f"worker-{number}": recent(9) for number in range(16)})
    shown = lines(Top(NAME), height=10)
    assert len(shown) == 10
    assert shown[-1].startswith("11 more nodes")
