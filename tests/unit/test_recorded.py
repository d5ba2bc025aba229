"""The rules, the report and trace.json, on evidence that real runs of tests/cases left."""

import json
import os
import shutil
from collections import Counter
from dataclasses import replace

import pytest

from faulty_scripts import CASES, recorded
from tfrig.common.profile import Profile, VariableBatch
from tfrig.common.result import Event
from tfrig.findings import find
from tfrig.findings.coverage import coverage
from tfrig.findings.forecast import NoForecast, measure_traffic
from tfrig.findings.scaling import measure_step
from tfrig.findings.view import View
from tfrig.report import render_report
from tfrig.report.perfetto import chrome_trace
from tfrig.report.sections import hot_spots_text

# A ResourceWarning comes when the collector runs, and so may be for what another test left.
pytestmark = pytest.mark.filterwarnings("error", "default::ResourceWarning")
each_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
#: Perfetto's package would download it.
TRACE_PROCESSOR = shutil.which(os.environ.get("TFRIG_TEST_TRACE_PROCESSOR", "trace_processor_shell"))


def test_there_are_several_cases_of_each_code_and_of_each_kind_of_program():
    codes, kinds = Counter(case.code for case in CASES.values()), Counter(name.split("_")[0] for name in CASES)
    assert len(CASES) >= 25 and sum(count >= 2 for count in codes.values()) >= 9
    assert all(kinds[kind] >= 5 for kind in ("coordinator", "mirrored", "fit", "session"))


@each_case
def test_a_faulty_script_gets_its_cause_at_its_line_and_no_symptom(case):
    assert [(finding.code, finding.where) for finding in find(*recorded(case.name))] == [(case.code, case.where)]


@each_case
def test_its_control_gets_none(case):
    assert find(*recorded(f"{case.name}.control")) == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("coordinator_table_times_mask", ["variable words", "29 MiB", "ps_1 to", "worker_2", "embedding_lookup"]),
        ("session_data_on_the_ps", ["variable training_set", "49 MiB"]),
        ("coordinator_python_rate", ["argument 1 was 0.0", "tf.constant"]),
        ("mirrored_changing_shapes", ["of shape (59", "input_signature"]),
        ("fit_new_function_in_callback", ["new tf.function"]),
        ("session_divides_by_zero", ["'step': 0, 'cost': np.float32(nan)", "never finite"]),
        ("mirrored_own_addresses", ["replaced TF_CONFIG", "localhost:2345"]),
        ("mirrored_one_step_more", ["worker_1 waits for", "worker_2 was in Python at"]),
        ("session_server_never_starts", ["No server is running for ps 0", "never started its server"]),
        ("coordinator_thread_left", ["cannot exit", "daemon=True"]),
        ("session_slow_upload", ["little CPU"]),
        ("fit_outside_the_scope", ["exchanged nothing"]),
    ],
)
def test_a_finding_has_the_facts_and_the_advice(name, words):
    finding = find(*recorded(name))[0]
    assert [word for word in words if word not in finding.evidence + finding.advice] == []


def test_a_wait_for_input_under_half_of_the_time_is_found_if_it_outlasts_the_steps():
    result, timeline = recorded("eager_distributed_iterator")
    (finding,) = find(result, timeline)
    assert finding.code == "input-bound" and "41% of the time" in finding.evidence
    for steps in timeline.profile.steps.values():
        steps.counts[:] = [count._replace(call_seconds=count.at / 2) for count in steps.counts]
    assert "input-bound" not in {finding.code for finding in find(result, timeline)}


def test_a_pipeline_that_takes_the_cpu_during_the_all_reduce_is_not_taken_for_slow_communication():
    assert [finding.code for finding in find(*recorded("batching_in_background"))] == ["input-bound"]
    assert find(*recorded("batching_in_background.control")) == []


def test_a_trace_from_before_the_cache_was_full_does_not_speak_for_the_run():
    run = View(*recorded("traced_while_cache_fills"))
    assert find(run.result, run.timeline) == []
    assert "slow input" not in coverage(run).examined
    with pytest.raises(NoForecast, match="no op of its steps was traced"):
        measure_step(run)


def test_a_map_that_tensorflow_fuses_with_a_batch_is_found_at_its_line():
    assert [finding.where for finding in find(*recorded("distributed_map_and_batch"))] == ["train.py:16"]


def test_a_strategys_own_generator_is_not_named_as_the_slowest_stage():
    (finding,) = find(*recorded("distributed_slow_map"))
    assert "The slowest stage is ParallelMapV2" in finding.evidence


def test_a_graphs_many_variables_are_a_slow_start_although_most_of_the_time_goes_into_the_sessions_start():
    result, timeline = recorded("lab_variables")
    assert [(finding.code, finding.where) for finding in find(result, timeline)] == [("slow-start", "create.py:21")]
    stacks = timeline.profile.stacks
    stacks[:] = [stack for stack in stacks if stack.activity != "variables"]  # as with a few large ones
    assert "slow-start" not in {finding.code for finding in find(result, timeline)}


@pytest.mark.parametrize(
    ("at", "seconds", "starts"),
    [(15, 0.2, ["create.py:21"]), (15, 0.03, []), (15, 0.07, []), (500, 0.2, [])],
    ids=["slow", "cheap", "a small part of the wait", "after the start"],
)
def test_timed_variables_show_a_slow_start_whose_samples_were_all_lost(at, seconds, starts):
    result, timeline = recorded("lab_variables")
    profile = timeline.profile
    for samples in profile.samples.values():
        samples[:] = [sample for sample in samples if profile.stacks[sample.stack].activity != "variables"]
    profile.variable_batches = dict.fromkeys(profile.samples, [VariableBatch(at, seconds, "create.py:21")] * 36)
    assert [finding.where for finding in find(result, timeline) if finding.code == "slow-start"] == starts


def test_short_dips_and_threads_that_queue_do_not_hide_a_serial_phase():
    found = find(*recorded("lab_utilization"))
    assert [(finding.code, finding.where) for finding in found] == [("serial-phase", "train.py:47")]


@each_case
def test_no_rule_reads_a_scripts_wording(case):
    result, timeline = recorded(case.name)
    stacks = timeline.profile.stacks
    stacks[:] = [replace(s, frames=tuple(replace(f, source="", function="f") for f in s.frames)) for s in stacks]
    assert [(finding.code, finding.where) for finding in find(result, timeline)] == [(case.code, case.where)]


@pytest.mark.parametrize("lacking", ["samples", "traces", "everything"])
def test_with_evidence_missing_no_line_of_a_control_is_blamed(lacking):
    for case in CASES.values():
        result, timeline = recorded(f"{case.name}.control")
        if lacking == "everything":
            timeline.profile = Profile()
        else:
            getattr(timeline.profile, lacking).clear()
        assert [finding for finding in find(result, timeline) if finding.where] == [], case.name


def test_a_script_that_ends_before_its_first_trace_is_not_called_undistributed():
    assert find(*recorded("lab_variables_untraced")) == []


def test_a_hang_that_ended_is_no_finding():
    result, timeline = recorded("mirrored_one_step_more")
    result.events.append(result.events[-1].model_copy(update={"kind": "hang-over"}))
    assert "hang" not in [finding.code for finding in find(result, timeline)]


def test_without_a_finding_the_top_lines_and_ops_are_shown():
    text = hot_spots_text(*recorded("mirrored_one_step_more.control"))
    assert "mirrored_one_step_more.py:15" in text and "running a graph" in text and "MatMul" in text


def test_the_report_shows_source_lines_and_tensor_names_as_text():
    result, timeline = recorded("coordinator_table_times_mask")
    profile, markup = timeline.profile, '<img src="x">'
    profile.stacks = [replace(s, frames=tuple(replace(f, source=markup) for f in s.frames)) for s in profile.stacks]
    for origin in profile.origins.values():
        origin.variable, origin.source = origin.variable and f"{markup}{origin.variable}", markup
    result.findings = find(result, timeline)
    page, escaped = render_report([(result, timeline)]), "&lt;img src=&#34;x&#34;&gt;"
    assert "<img" not in page and f"{escaped}words (29 MiB" in page
    for section in ("verdict", "lines", "flames", "routes"):
        assert escaped in page.partition(f'id="{section}"')[2].partition("</section>")[0], section


@each_case
def test_the_slices_of_each_track_in_the_trace_lie_inside_each_other(case):
    ends = {}
    for entry in chrome_trace(*recorded(case.name))["traceEvents"]:
        if entry["ph"] == "X":
            open_ends = [end for end in ends.get(entry["tid"], ()) if end > entry["ts"]]
            assert entry["dur"] >= 0 and all(entry["ts"] + entry["dur"] <= end for end in open_ends)
            ends[entry["tid"]] = [*open_ends, entry["ts"] + entry["dur"]]
    assert len(ends) > 2


@pytest.mark.skipif(not TRACE_PROCESSOR, reason="needs Perfetto's trace_processor_shell")
@pytest.mark.parametrize("name", ["coordinator_table_times_mask", "fit_slow_py_function", "mirrored_one_step_more"])
def test_perfetto_reads_the_whole_trace(name, tmp_path):
    from perfetto.trace_processor import TraceProcessor, TraceProcessorConfig

    result, timeline = recorded(name)
    document, file = chrome_trace(result, timeline), tmp_path / "trace.json"
    file.write_text(json.dumps(document))
    kinds = Counter(entry["ph"] for entry in document["traceEvents"])
    with TraceProcessor(trace=str(file), config=TraceProcessorConfig(bin_path=TRACE_PROCESSOR)) as perfetto:

        def column(query):
            return [row.x for row in perfetto.query(query)]

        assert column("select name as x from stats where value > 0 and severity in ('error', 'data_loss')") == []
        assert {node.name for node in result.nodes} <= set(column("select name as x from process"))
        assert column("select count(*) as x from slice") == [kinds["X"]]
        assert column("select count(*) as x from counter") == [kinds["C"]]
        assert any(label.startswith(f"{name}.py:") for label in column("select name as x from slice"))


def test_the_steps_before_a_restart_do_not_make_training_of_the_next_starts_imports():
    result, timeline = recorded("fit_slow_callback")
    training = View(result, timeline).training
    earlier = [trace.model_copy(update={"start": trace.start - 100}) for trace in timeline.profile.traces]
    timeline.profile.traces[:0] = earlier
    result.events.append(Event(seconds=result.setup_seconds, kind="restart"))
    result.setup_seconds, result.train_seconds = result.setup_seconds - 100, result.train_seconds + 100
    assert View(result, timeline).training == pytest.approx(training)


def test_a_worker_that_waits_for_its_session_throughout_is_told_so_and_not_to_distribute():
    (finding,) = find(*recorded("session_late_worker"))
    assert (finding.code, finding.where) == ("idle-worker", "tf1.py:17") and "after 30 s" in finding.advice


def test_the_bytes_of_a_step_are_right_although_the_chief_trains_too():
    assert measure_traffic(View(*recorded("session_2_mib_each_way"))).workload.worker == pytest.approx(
        (2 << 20, 2 << 20), rel=0.05
    )
