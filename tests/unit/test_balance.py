import pytest

from tfrig.api.balance import assert_balanced, busy_workers
from tfrig.common.job import Live
from tfrig.common.record import Finding, NodeResult, Result
from tfrig.common.timeline import Sample

BOTH = ["worker-1", "worker-2"]


def result(examples=(None, None), cpu_seconds=(None, None), workers=2, setup_seconds=5):
    nodes = [NodeResult(name="ps-1", role="ps", cpu_seconds=99)]
    for name, own, seconds in zip(BOTH, examples, cpu_seconds, strict=True):
        nodes.append(NodeResult(name=name, role="worker", examples=own, cpu_seconds=seconds))
    total = sum(own or 0 for own in examples) or None
    config = {"workers": workers}
    return Result(id="a", runtime="docker", config=config, nodes=nodes, examples=total, setup_seconds=setup_seconds)


def test_training_is_judged_by_examples_and_the_message_has_the_table():
    assert_balanced(result(examples=(60, 40), cpu_seconds=(9, 1)))
    with pytest.raises(AssertionError, match=r"(?s)worker-1 did 70%, worker-2 did 30%, not about 50%.*CPU s.*ps-1"):
        assert_balanced(result(examples=(70, 30), cpu_seconds=(5, 5)))


def test_a_script_is_judged_by_cpu_seconds_within_the_tolerance():
    assert_balanced(result(cpu_seconds=(7, 3)), tolerance=0.5)
    with pytest.raises(AssertionError, match="uneven"):
        assert_balanced(result(cpu_seconds=(7, 3)), tolerance=0.3)


@pytest.mark.parametrize("nothing", [None, 0])
def test_no_work_does_not_pass_as_an_even_spread(nothing):
    with pytest.raises(AssertionError, match="No work was measured"):
        assert_balanced(result(cpu_seconds=(nothing, nothing)))


@pytest.mark.parametrize(
    ("run", "busy"),
    [(result((5, 5)), BOTH), (result((5, 0)), []), (result((5, 5), workers=3), [])],
)
def test_training_is_busy_once_every_worker_has_examples(run, busy):
    assert busy_workers(Live(result=run, total_examples=100)) == busy


@pytest.mark.parametrize(
    ("second", "setup_seconds", "busy"),
    [((0, 0.4, 0.8), 5, BOTH), ((0, 0.5, 0.5), 5, []), ((0, 0.4, 0.8), 10.2, []), ((0, 0.4, 0.8), None, [])],
)
def test_a_script_is_busy_once_every_worker_has_computed_for_a_second_after_set_up(second, setup_seconds, busy):
    readings = zip(BOTH, [(0, 0.5, 1), second], strict=True)
    recent = {name: list(map(Sample, (10, 10.5, 11), cpu_seconds)) for name, cpu_seconds in readings}
    assert busy_workers(Live(result=result(setup_seconds=setup_seconds), recent=recent)) == busy


def test_starting_their_servers_is_no_even_spread_where_the_chief_did_the_work():
    run = result(cpu_seconds=(0.5, 0.5))
    run.train_seconds = 4.5
    assert_balanced(run)
    run.nodes.append(NodeResult(name="trainer", role="trainer", cpu_seconds=4))
    run.findings = [Finding(code="not-distributed", node="trainer", evidence="", advice="")]
    with pytest.raises(AssertionError, match="not distributed"):
        assert_balanced(run)
