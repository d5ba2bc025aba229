"""From the tasks' counts to the cluster's totals, speeds and shares of a step."""

import pytest

from faulty_scripts import CASES, recorded
from made_up import made_up
from tfrig.common.profile import OpTrace, TimeParts
from tfrig.common.protocol import Launch
from tfrig.common.steps import StepCount, StepLog, speed, totals
from tfrig.findings import find
from tfrig.findings.coverage import coverage
from tfrig.findings.step_time import find_pauses, shares_by_worker
from tfrig.findings.view import View
from tfrig.report.verdict import verdict, whole_percents
from tfrig_ps.profiler.injected.step_plan import Evidence
from tfrig_ps.profiler.injected.step_tally import Tally
from tfrig_ps.profiler.inspector import Inspector
from tfrig_trainer.profile_recorder import ProfileRecorder


def log(first_at, last_at, steps, batch=10, in_calls=1.0, **flags):
    first = StepCount(first_at, 1, batch, 1, 0, 0)
    last = StepCount(last_at, steps, batch and batch * steps, steps, in_calls * (last_at - first_at), 0)
    return StepLog(counts=[first, last], **flags)


def test_a_synchronous_step_counts_once_and_its_examples_on_every_worker():
    logs = [log(5, 15, 101, is_synchronous=True)] * 3
    assert totals(logs) == (101, 3030)
    assert speed(logs) == (10, 10, 300)


def test_a_worker_whose_count_was_read_earlier_does_not_lower_the_speed():
    assert speed([log(5, 15, 101, is_synchronous=True), log(5, 14, 91, is_synchronous=True)]) == (10, 10, 200)


def test_asynchronous_steps_add_up_over_the_time_in_which_any_task_trained():
    logs = [log(5, 15, 101), log(10, 25, 201)]
    assert totals(logs) == (302, 3020)
    assert speed(logs) == (20, 15, 150)


def test_a_count_that_one_task_cannot_know_is_unknown_for_all():
    logs = [log(5, 15, 101), log(5, 15, 101, batch=None)]
    assert totals(logs) == (202, None)
    assert speed(logs).examples_per_second is None


def test_a_poll_that_meets_the_scripts_end_does_not_withdraw_its_counts():
    inspector = Inspector(Launch(command=["python"], profile=True), has_gpu=False)
    tally = Tally(inspector._client.folder)
    assert inspector.steps().counts == []
    tally.accepts(Evidence.OPTIMIZER)
    tally.add_steps(3)
    tally.publish()
    assert inspector.steps().last.steps == 3
    inspector.close()
    assert inspector.steps() is None


def test_the_steps_before_a_restart_stay_in_the_totals_and_a_task_without_weights_does_not_count():
    recorder = ProfileRecorder()
    recorder.add_steps("worker", log(5, 15, 101), clock_offset=0)
    recorder.forget_start()
    recorder.add_steps("worker", log(20, 25, 51), clock_offset=0)
    recorder.add_steps("chief", log(20, 25, 999, batch=None, has_weights=False), clock_offset=0)
    assert recorder.step_totals() == (152, 1520)
    assert speed(list(recorder.steps().values())).steps_per_second == 10


@pytest.mark.parametrize(("pause_seconds", "share"), [(0, 0), (0.5, 0), (5, 0.5)])
def test_a_pause_is_the_time_beyond_what_its_steps_usually_take(pause_seconds, share):
    counts = []
    at = 0
    for number in range(31):
        counts.append(StepCount(at, 50 * number + 1, None, number, 0, 0))
        at += 0.5 + (pause_seconds if number % 10 == 5 else 0)
    assert find_pauses(StepLog(counts=counts)).share == pytest.approx(share)


def test_a_worker_that_waits_for_a_slower_one_is_not_taken_to_communicate():
    result, timeline = made_up(on="workers")
    for name, compute, in_calls in (("worker-1", 0.4, 1), ("worker-2", 0.4, 1), ("worker-3", 0.8, 0.5)):
        timeline.profile.steps[name] = log(15, 65, 500, in_calls=in_calls, is_synchronous=True)
        parts = TimeParts(compute=compute, communication=1 - compute)
        timeline.profile.traces.append(OpTrace(node=name, start=30, seconds=1, parts=parts))
    shares = shares_by_worker(View(result, timeline))
    assert shares["worker-1"] == pytest.approx((0, 0.4, 0.1, 0, 0.5, 0))
    assert shares["worker-3"] == pytest.approx((0, 0.4, 0.1, 0.5, 0, 0))


def test_time_in_graphs_that_no_trace_saw_is_unexplained():
    result, timeline = made_up(on="workers")
    timeline.profile.steps["worker-1"] = log(15, 65, 501, in_calls=0.75)
    assert "A worker takes a step every 0.1 s: 25% Python, 75% unexplained." in verdict(View(result, timeline))


@pytest.mark.parametrize("name", [*CASES, *(f"{name}.control" for name in CASES)])
def test_the_parts_of_a_real_step_add_up_to_the_whole(name):
    for shares in shares_by_worker(View(*recorded(name))).values():
        assert min(shares) >= -1e-9 and sum(shares) == pytest.approx(1) and sum(whole_percents(shares)) == 100


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"profile": False}, "--no-profile was given"), ({}, "no training step was seen")],
)
def test_a_script_whose_steps_were_not_seen_is_not_said_to_be_free_of_slow_input(change, reason):
    result, timeline = made_up(on="workers")
    result.config |= change
    examined, unexamined = coverage(View(result, timeline))
    assert "slow input" not in examined
    assert {"slow input", "slow Python", "slow communication"} <= set(unexamined[reason])


def test_growth_that_may_be_a_filling_cache_is_no_finding_and_is_not_said_to_be_examined():
    result, timeline = recorded("fit_keeps_each_prediction")
    timeline.profile.stages = recorded("mirrored_shuffle_refills.control")[1].profile.stages
    assert find(result, timeline) == []
    assert "memory growth" not in coverage(View(result, timeline)).examined


@pytest.mark.parametrize(("steps", "seconds"), [(10, 0.5), (1, 2)])
def test_a_slower_second_phase_is_no_pause(steps, seconds):
    counts = [StepCount(0.5 * number, 50 * number + 1, None, number, 0, 0) for number in range(41)]
    counts += [StepCount(20 + seconds * number, 2001 + steps * number, None, 0, 0, 0) for number in range(1, 31)]
    assert find_pauses(StepLog(counts=counts)).share < 0.06
