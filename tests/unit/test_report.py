import html
import math
import re
import subprocess
import sys

import numpy as np
import pytest

from tfrig.common.result import Event, Finding, NodeResult, Result
from tfrig.common.timeline import OpCost, Phase, Progress, Sample, Timeline, WorkerTime
from tfrig.findings.view import View
from tfrig.report import render_report
from tfrig.report.charts import MAX_POINTS, downsample, lines_chart, resample
from tfrig.report.page import cpu_lanes
from tfrig.report.sections import WEIGHTS_SHOWN, share_rows, time_rows, weight_rows


def steady(cpus, times, **fields):
    return [Sample(t, cpus * t, **fields) for t in times]


def tenths(start, end):
    return [tick / 10 for tick in range(10 * start, 10 * end + 1)]


def run(name="worker-1", seconds=10, **fields):
    result = Result(id="a", runtime="local", status="finished", nodes=[NodeResult(name=name, role="worker")], **fields)
    return result, Timeline(samples={name: steady(0.5, tenths(0, seconds), allowed_cpus=2)})


def sections(page):
    return dict(re.findall(r'<section id="(\w+)"(.*?)</section>', page, re.DOTALL))


def test_drawing_the_report_does_not_import_matplotlib():
    code = "import sys, tfrig.report.page; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def test_the_verdict_comes_first_with_the_error_and_every_part_of_a_finding():
    result, timeline = run(error="The ps died.")
    result.status = "failed"
    result.findings = [Finding(code="straggler", node="worker-7", evidence="It did 9%.", advice="Lift its quota.")]
    name, verdict = next(iter(sections(render_report([(result, timeline)])).items()))
    assert name == "verdict"
    assert re.search("Failed.*The ps died.*straggler.*worker-7.*It did 9%.*Lift its quota", verdict, re.DOTALL)
    assert "No problems found" not in verdict


def test_a_run_with_nothing_measured_says_so_and_draws_nothing():
    result, _ = run()
    result.nodes.append(NodeResult(name="ps-1", role="ps"))
    page = render_report([(result, Timeline())])
    assert list(sections(page)) == ["verdict", "network", "nodes", "settings"]
    assert "no forecast" in sections(page)["network"]
    assert "Nothing could be checked." in page and "No problems found" not in page
    assert "Not measured." in page
    assert "<svg" not in page


def test_a_node_without_samples_is_not_drawn_as_idle():
    result, timeline = run()
    result.nodes.append(NodeResult(name="plain", role="worker"))
    assert [(lane.note, lane.values is None) for lane in cpu_lanes(result, timeline)] == [
        ("mean 0.50, limit 2", False),
        ("not measured", True),
    ]


def test_the_mean_leaves_out_set_up_and_a_changed_allowance_is_named():
    result, timeline = run(setup_seconds=5)
    later = [Sample(t, 5 + (t - 5) / 4, allowed_cpus=1 / 3) for t in tenths(5, 10)]
    timeline.samples["worker-1"] = steady(1, tenths(0, 4), allowed_cpus=1) + later
    assert cpu_lanes(result, timeline)[0].note == "mean 0.25, limit 0.33 to 1"


def test_names_from_users_stay_text_everywhere():
    name = "<b>$x^$ & 模型 fill: #010101"
    result, timeline = run(name, error=name, dataset=name, config={name: [name]}, versions={name: name})
    result.events = [Event(seconds=1, kind=name, node=name, detail=name)]
    result.findings = [Finding(code=name, node=name, evidence=name, advice=name)]
    timeline.phases = [Phase(name=name, start=0, end=10)]
    timeline.weights = {name: {name: 4}}
    timeline.ops = [OpCost(task=name, op=name, count=1, seconds=1)]
    timeline.worker_times = {name: WorkerTime(compute_seconds=1)}
    page = render_report([(result, timeline)], [name])
    assert "<b>$" not in page
    for section, text in sections(page).items():
        assert ("no forecast" if section == "network" else name) in html.unescape(text), section


def test_two_runs_share_a_time_axis_and_differing_settings_are_marked():
    first, second = run(config={"seed": 0, "mode": "sync"}), run(seconds=30, config={"seed": 1, "mode": "sync"})
    first[1].progress = [Progress(1, 10, 2.0, None), Progress(2, 20, 1.0, None)]
    first[1].weights = {"kernel": {"ps-1": 4}}
    parts = sections(render_report([first, second], ["before", "after"]))
    assert parts["cpu"].count(">30 s<") == 2
    assert re.findall(r'class="differs">\s*<td[^>]*>(\w+)', parts["settings"]) == ["seed"]
    assert re.search("before.*kernel.*after.*Not measured", parts["weights"], re.DOTALL)
    assert parts["curves"].count("<svg") == 1  # there is a loss, and no accuracy


def test_any_number_of_runs_are_compared_by_what_differed_and_their_speeds_first():
    runs = [
        run(config={"script": "/code/my.py", "workers": workers, "ps": 1}, steps_per_second=speed)
        for workers, speed in ((1, 10), (2, 19), (4, 30), (8, 33), (16, 20))
    ]
    name, table = next(iter(sections(render_report(runs)).items()))
    assert name == "comparison" and re.findall(r"<th>([^<]+)", table)[:3] == ["workers", "steps/s", "speed by steps"]
    assert re.search(r"my.py on 4 workers and 1 ps</span></td><td>4</td><td>30</td><td>3.00x", table)


def test_a_node_that_had_no_part_in_the_run_takes_no_room_in_the_charts():
    result, timeline = run(config={"on": "workers"})
    result.nodes.append(NodeResult(name="ps-1", role="ps"))
    timeline.samples["ps-1"] = steady(0.02, tenths(0, 10))
    assert [lane.name for lane in cpu_lanes(result, timeline)] == ["worker-1"]
    assert "Idle, and not drawn: ps-1." in render_report([(result, timeline)])


def test_events_past_the_limit_are_counted():
    events = [Event(seconds=n / 100, kind="worker-lost") for n in range(130)]
    text = sections(render_report([run(events=events)]))["events"]
    assert text.count("worker-lost") == 100
    assert "30 more" in text


def test_resampling_hours_keeps_the_rate_and_finds_no_gap_among_thinned_samples():
    series = resample(steady(0.75, [*range(0, 36_000, 20), *tenths(36_000, 36_200)]), "cpu_seconds")
    assert len(series.values) <= MAX_POINTS + 2
    assert series.values == pytest.approx(0.75)


def test_a_time_without_samples_is_a_gap_and_not_zero():
    series = resample(steady(1, tenths(0, 5) + tenths(15, 20)), "cpu_seconds")
    assert np.isnan(series.values[(series.seconds > 5.5) & (series.seconds < 14.5)]).all()
    assert series.values[(series.seconds < 5) | (series.seconds > 15)] == pytest.approx(1)


@pytest.mark.parametrize("samples", [[], [Sample(1, 1)], [Sample(1, 1), Sample(1, 2)], [Sample(1), Sample(2)]])
def test_fewer_than_two_readings_make_no_series(samples):
    assert resample(samples, "cpu_seconds") is None


def test_a_curve_is_bounded_and_leaves_out_what_is_not_finite():
    assert len(downsample(range(5000), [1.0] * 5000).values) == MAX_POINTS
    assert list(downsample([1, 2, 3, 4], [2.0, math.nan, math.inf, None]).values) == [2]
    assert downsample([1], [None]) is None


@pytest.mark.parametrize(
    ("values", "percent", "labels"),
    [
        ([2.0, 1.0], False, ["1", "1.5", "2"]),
        ([0.9, 0.98], True, ["90%", "92%", "94%", "96%", "98%"]),
        ([2.3, 0.05], False, ["0.1", "0.3", "1"]),
        ([1e30, 1.0], False, ["1e+04", "1e+10", "1e+16", "1e+22", "1e+28"]),
        ([-3.0, 5.0], False, ["-2", "0", "2", "4"]),
        ([0.0, 0.0], False, ["-0.04", "-0.02", "0", "0.02", "0.04"]),
        ([7.0, 7.0 + 1e-12], False, ["6.98", "7", "7.02"]),
    ],
)
def test_a_curves_axis_has_round_labels_and_holds_every_point(values, percent, labels):
    svg = lines_chart([downsample([1, 2], values)], 490, percent)
    assert re.findall(r'text-anchor="end"[^>]*>([^<]*)', svg) == labels
    heights = [float(y) for y in re.findall(r'cy="([^"]*)"', svg)]
    assert len(heights) == 2 and all(0 < y < 240 for y in heights)
    assert (heights[0] < heights[1]) == (values[0] > values[1])


def test_a_time_without_samples_is_left_blank_in_the_chart():
    result, timeline = run()
    timeline.samples["worker-1"] = steady(1, tenths(0, 5) + tenths(15, 20))
    areas = re.findall(r'd="M([^"]*)" fill="var\(--worker\)"', sections(render_report([(result, timeline)]))["cpu"])
    (start, before_gap), (after_gap, end) = (
        [float(area.split()[index].partition(",")[0]) for index in (0, -1)] for area in areas
    )
    assert (after_gap - before_gap) / (end - start) == pytest.approx(0.5, abs=0.02)


def test_thousands_of_weights_give_the_largest_and_the_rest_by_task():
    weights = {f"w{n}": {f"ps-{n % 2 + 1}": 1} for n in range(1000)}
    weights |= {f"large{n}": {"ps-1": 100 + n} for n in range(WEIGHTS_SHOWN)}
    first, *_, rest = table = weight_rows(run()[0], Timeline(weights=weights))
    assert len(table) == WEIGHTS_SHOWN + 1
    assert first == ("large39", "139 B", ["ps-1"])
    assert rest == ("1,000 smaller weights", "1 KiB", ["ps-1 (500 B)", "ps-2 (500 B)"])


def test_a_scripts_shares_come_from_cpu_time():
    nodes = [NodeResult(name=f"w{n}", role="worker", cpu_seconds=s) for n, s in enumerate([3, 1, None])]
    shares = share_rows(Result(id="a", runtime="local", nodes=nodes))
    assert [row.cells for row in shares] == [["3.0", "75.0%"], ["1.0", "25.0%"], ["not measured", ""]]


def test_a_workers_time_is_split_into_shares():
    time = WorkerTime(compute_seconds=6, exchange_seconds=3, waiting_seconds=1)
    (row,) = time_rows(View(run()[0], Timeline(worker_times={"busy": time, "never-started": WorkerTime()})))
    assert row.cells == ["0%", "60%", "30%", "0%", "10%", "0%"]
