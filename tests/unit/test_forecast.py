"""The forecast and the full link, on made-up and recorded runs. The benchmark holds it against real links."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from faulty_scripts import CASES, recorded
from made_up import SETUP_SECONDS, all_workers, made_up
from tfrig.common.chunk_length import ChunkBounds
from tfrig.common.result import Event, Finding
from tfrig.common.timeline import Progress
from tfrig.findings import find
from tfrig.findings.forecast import Moved, NoForecast, Workload, forecast, measure_traffic
from tfrig.findings.view import View
from tfrig.report import link_forecast, render_report

pytestmark = pytest.mark.filterwarnings("error", "default::ResourceWarning")
#: 10 ms at 1 Gbit/s.
WEIGHTS = 1.25e6


def one_ps(nodes, **options):
    result, timeline = made_up(nodes, **options)
    result.nodes = [node for node in result.nodes if node.name != "ps-2"]
    return result, timeline


def training(step_seconds=0.01, step_bytes=WEIGHTS, link=None, mode="sync"):
    """Three workers that compute for 10 ms a step, and pull from and push to one ps."""
    traffic = step_bytes / step_seconds
    nodes = all_workers(cpu_seconds=0.01 / step_seconds, rx_bytes=traffic, tx_bytes=traffic)
    result, timeline = one_ps(nodes | {"ps-1": {"rx_bytes": 3 * traffic, "tx_bytes": 3 * traffic}}, mode=mode)
    result.config |= {"worker_batch_size": 64, "link": link}
    timeline.progress = [Progress(SETUP_SECONDS + t, round(3 * 64 * t / step_seconds), 1, None) for t in range(61)]
    return result, timeline


def test_a_sync_round_adds_the_time_of_all_pulls_and_pushes_on_the_link_of_the_ps():
    run = View(*training())
    found = measure_traffic(run)
    assert (found.hub, found.steps_per_second) == ("ps-1", pytest.approx(300))
    assert found.workload.worker == pytest.approx((WEIGHTS, WEIGHTS))
    assert [speed.ratio for speed in forecast(run)] == pytest.approx([10 / 70, 10 / 16, 10 / 12.4])


def test_the_link_fills_with_the_workers_whose_steps_ask_for_more_than_it_carries():
    speeds = forecast(View(*training(step_bytes=0.3 * WEIGHTS)))
    assert [speed.workers_that_fill for speed in speeds] == [4, 34, 84]


def test_a_run_over_a_link_is_taken_back_to_its_speed_without_one():
    speeds = forecast(View(*training(0.07, link="1gbit")))
    assert [speed.ratio for speed in speeds] == pytest.approx([1, 70 / 16, 70 / 12.4], rel=0.001)


def test_a_ring_fills_only_where_twice_the_gradients_are_more_than_the_link_carries():
    ring = Workload("all-reduce", 2, Moved(60, 60), Moved(0, 0))
    assert ring.round_seconds(1, 100) == pytest.approx(1.6)
    assert [ring.workers_that_fill(1, rate) for rate in (50, 101, 120)] == [2, 7, None]


sizes = st.floats(1, 1e8)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(1, 64), sizes, sizes, st.floats(1e-4, 10), st.floats(1e6, 1e10))
def test_async_is_no_slower_than_sync_and_no_faster_than_the_link_or_one_worker(workers, pull, push, free, rate):
    def seconds(pattern):
        return Workload(pattern, workers, Moved(push, pull), Moved(pull, push)).round_seconds(free, rate)

    least = max(free + (pull + push) / rate, workers * max(pull, push) / rate)
    assert least * 0.999 <= seconds("async") <= seconds("sync") * 1.001


@pytest.mark.parametrize(
    ("exchange_seconds", "step_seconds", "steps"),
    [(0.02, 0.0005, 100), (0.04, 0.001, 360), (1, 0.001, 500), (0.02, 0.1, 10), (0.2, 0.1, 40)],
    ids=["quick", "slow", "bounded", "slow-model", "slow-model-and-exchange"],
)
def test_auto_chunks_follow_the_exchange_within_their_bounds(exchange_seconds, step_seconds, steps):
    assert ChunkBounds(100, 500, 1000).steps(step_seconds, exchange_seconds) == steps


def test_the_forecast_counts_on_the_longer_chunks_that_auto_would_take():
    result, timeline = training(mode="async")
    for time in timeline.worker_times.values():
        time.examples, time.chunks, time.compute_seconds = 64 * 6000, 601, 59
    fixed = forecast(View(result, timeline))[0]
    timeline.chunk_bounds = ChunkBounds(10, 50, 1000)
    adapted = forecast(View(result, timeline))[0]
    assert (fixed.local_steps, adapted.local_steps) == (None, 50) and adapted.ratio > 2 * fixed.ratio


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (made_up(on="single"), "one process"),
        (made_up(on="chief"), "could not be counted"),
        (made_up(), "could not be counted"),
        (training(step_bytes=10), "exchange nothing"),
    ],
)
def test_where_there_is_no_forecast_the_report_says_why(run, reason):
    with pytest.raises(NoForecast, match=reason):
        forecast(View(*run))
    assert reason in render_report([run]) and not link_forecast.warning(View(*run))


@pytest.mark.parametrize("names", [["worker-2"], ["ps-1"], ["ps-1", "trainer"]])
def test_nodes_without_counters_of_their_own_get_no_forecast(names):
    result, timeline = training()
    for name in names:
        timeline.samples[name] = [sample._replace(rx_bytes=None, tx_bytes=None) for sample in timeline.samples[name]]
    assert "no network counters" in link_forecast.section(View(result, timeline)).moved


@pytest.mark.parametrize("trouble", ["kubernetes", "link-limited", "link-lost"])
def test_a_run_over_an_unknown_network_gets_its_bytes_and_no_speeds(trouble):
    result, timeline = training(0.07, link=None if trouble == "kubernetes" else "1gbit")
    if trouble == "kubernetes":
        result.runtime = trouble
    else:
        result.events.append(Event(seconds=0, kind=trouble))
    moved, _, rows, _ = link_forecast.section(run := View(result, timeline))
    assert "receives about 1.2 MiB" in moved and "no forecast" in moved and not rows and not link_forecast.warning(run)


def test_the_report_marks_the_forecast_as_one_and_shows_a_nodes_name_as_text():
    result, timeline = training()
    result.nodes[0].name, timeline.samples["<b>ps"] = "<b>ps", timeline.samples.pop("ps-1")
    text = render_report([(result, timeline)]).partition('id="network"')[2].partition("</section>")[0]
    assert all(words in text for words in ("not measured", "It assumes", "25 Gbit/s", "14%", "through &lt;b&gt;ps"))


def test_a_run_that_a_real_link_would_slow_is_told_so():
    warning = link_forecast.warning(View(*training()))
    assert "receives about 1.2 MiB" in warning and "14% on 1 Gbit/s" in warning and "25 Gbit/s" not in warning
    assert not link_forecast.warning(View(*training(step_bytes=WEIGHTS / 100)))


def codes_and_warning(result, timeline):
    result.findings = find(result, timeline)
    return [finding.code for finding in result.findings], link_forecast.warning(View(result, timeline))


def slowed_by_link(link_seconds, link="1gbit", gigabits=1):
    """Its bytes add this long to each step's 10 ms."""
    return training(0.01 + link_seconds, gigabits * WEIGHTS * link_seconds / 0.06, link)


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (slowed_by_link(0.009), "1.7 times as fast on 10 Gbit/s as on this run's 1 Gbit/s. To check that, run it"),
        (slowed_by_link(0.0036), "1.3 times as fast on 25 Gbit/s as on this run's 1 Gbit/s."),
        (slowed_by_link(0.012, "500mbit,2ms", 0.5), "on 1 Gbit/s as on this run's 500 Mbit/s, with the same delay."),
    ],
)
def test_under_a_link_that_is_costly_and_not_full_the_slowest_that_would_help_is_named(run, words):
    codes, warning = codes_and_warning(*run)
    assert not codes and words in warning


def test_no_faster_link_is_named_where_the_link_costs_little_or_is_a_finding():
    assert codes_and_warning(*slowed_by_link(0.002)) == codes_and_warning(*training(0.0106, link="100gbit")) == ([], "")
    assert codes_and_warning(*slowed_by_link(0.06)) == (["exchange-bound"], "")


def test_no_faster_link_is_named_where_a_finding_says_what_else_is_the_limit():
    result, timeline = slowed_by_link(0.009)
    result.findings = [Finding(code="slow-start", node=None, evidence="", advice="")]
    assert "times as fast" in link_forecast.warning(View(result, timeline))
    result.findings[0].code = "ps-bottleneck"
    assert not link_forecast.warning(View(result, timeline))


def test_what_longer_chunks_would_gain_is_not_put_down_to_the_link():
    result, timeline = training(0.019, WEIGHTS / 4, link="1gbit", mode="async")
    for time in timeline.worker_times.values():
        time.examples, time.chunks, time.compute_seconds = 64 * 3000, 301, 30
    timeline.chunk_bounds = ChunkBounds(10, 50, 1000)
    assert all(1 / speed.ratio < link_forecast.WORTH_SAYING for speed in forecast(View(result, timeline))), (
        "even its own"
    )
    assert not link_forecast.warning(View(result, timeline))


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_on_recorded_scripts_a_faster_link_is_never_slower_and_none_beats_no_link(case):
    for run in (View(*recorded(case.name)), View(*recorded(f"{case.name}.control"))):
        if link_forecast.section(run).rows:
            ratios = [speed.ratio for speed in forecast(run)]
            assert 0 < ratios[0] <= ratios[1] <= ratios[2] <= 1
        else:
            assert "no forecast" in link_forecast.section(run).moved


def test_exchange_bound_names_the_link_that_is_full():
    (finding,) = find(*training(0.07, link="1gbit"))
    assert (finding.code, finding.node) == ("exchange-bound", "ps-1")
    assert "1 Gbit/s link of ps-1 is saturated: it was sending for 43%" in finding.evidence
    assert "another ps" in finding.advice


def test_a_link_with_room_or_with_busy_workers_is_not_named():
    assert find(*training(link="100gbit")) == find(*training(link="3gbit")) == []


def test_a_link_whose_directions_overlap_or_that_was_passed_by_is_not_called_full():
    for run in (training(0.09, link="1gbit", mode="async"), training(0.07, link="100mbit")):
        assert not [finding for finding in find(*run) if finding.node == "ps-1"]


def test_a_slow_exchange_on_a_link_with_room_still_says_how_busy_that_was():
    result, timeline = training(0.07, link="2gbit")
    for time in timeline.worker_times.values():
        time.compute_seconds, time.exchange_seconds = 10, 50
    (finding,) = find(result, timeline)
    assert "exchanging weights" in finding.evidence and "is the busiest: it was sending for 21%" in finding.evidence


def test_the_bursts_of_workers_that_wait_for_a_full_link_are_no_serial_phase():
    nodes = all_workers(cpu_seconds=lambda t: 1.0 * (t % 5 < 2)) | {"ps-1": {"tx_bytes": 1e8}}
    result, timeline = one_ps(nodes)
    assert [finding.code for finding in find(result, timeline)] == ["serial-phase"]
    result.config["link"] = "1gbit"
    assert [(finding.code, finding.node) for finding in find(result, timeline)] == [("exchange-bound", "ps-1")]
