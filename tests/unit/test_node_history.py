import pytest

from tfrig.common.protocol import Report
from tfrig.common.record import NodeResult
from tfrig.common.timeline import Sample
from tfrig_trainer import node_history
from tfrig_trainer.node_history import NodeHistory


@pytest.fixture
def history(tmp_path):
    return NodeHistory(NodeResult(name="worker-1", role="worker"), tmp_path / "worker-1.log")


def report(*samples, boot_id="first", lines=()):
    return Report.model_construct(boot_id=boot_id, cpus=[3], samples=list(samples), lines=list(lines))


def test_counters_start_at_zero_and_add_up_across_a_restart(history):
    history.add(report(Sample(100, 50.0, rx_bytes=1000, memory_bytes=900)), -100)
    history.add(report(Sample(101, 52.0, rx_bytes=1500, memory_bytes=700)), -100)
    again = Sample(7, 0.5, rx_bytes=9000, memory_bytes=100), Sample(8, 1.5, rx_bytes=9020, memory_bytes=200)
    history.add(report(*again, boot_id="second"), -2)
    node = history.result
    assert (node.cpus, node.cpu_seconds, node.rx_bytes, node.peak_memory_bytes) == ([3], 3.0, 520, 900)
    series = [(sample.seconds, sample.cpu_seconds, sample.rx_bytes) for sample in history.samples.items()]
    assert series == [(0, 0, 0), (1, 2, 500), (5, 2, 500), (6, 3, 520)]


def test_what_was_never_measured_stays_none(history):
    history.add(report(Sample(1), Sample(2)), 0)
    assert history.result == NodeResult(name="worker-1", role="worker", cpus=[3])
    assert history.samples.items() == [Sample(1), Sample(2)]


def test_a_missed_reading_loses_nothing(history):
    history.add(report(Sample(1, 10.0), Sample(2), Sample(3, 12.0)), 0)
    assert history.result.cpu_seconds == 2


def test_time_never_runs_backwards_when_the_clock_offset_is_corrected(history):
    history.add(report(Sample(10)), 0)
    history.add(report(Sample(10.1), Sample(11.5)), -0.5)
    assert [sample.seconds for sample in history.samples.items()] == [10, 10, 11]


def test_a_log_ends_at_its_limit_and_says_so(history, tmp_path, monkeypatch):
    monkeypatch.setattr(node_history, "LOG_LIMIT_BYTES", 8)
    for line in ("one", "two", "three"):
        history.add(report(lines=[line]), 0)
    *kept, last = (tmp_path / "worker-1.log").read_text().splitlines()
    assert kept == ["one", "two"]
    assert "this log ends here" in last


def test_a_log_that_cannot_be_written_does_not_stop_the_measuring(tmp_path):
    history = NodeHistory(NodeResult(name="ps-1", role="ps"), tmp_path / "missing" / "ps-1.log")
    history.add(report(Sample(1, 1.0), Sample(2, 2.0), lines=["hello"]), 0)
    assert history.result.cpu_seconds == 1
