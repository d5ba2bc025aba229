"""A script's chief runs on the trainer's node, and is called the chief wherever that node is named."""

import re

import pytest

from faulty_scripts import recorded
from made_up import made_up
from tfrig.common.chief import chief_of
from tfrig.findings import find
from tfrig.report import render_report
from tfrig.report.summary import stacks_text
from tfrig.runs.explain import ending


@pytest.mark.parametrize(
    "name",
    ["coordinator_not_used", "coordinator_thread_left", "coordinator_large_result", "session_server_never_starts"],
)
def test_the_summary_the_stacks_and_the_report_never_name_the_chiefs_node_without_its_role(name):
    result, timeline = recorded(name)
    result.findings = find(result, timeline)
    (node,) = [node.name for node in result.nodes if node.role == "trainer"]
    result.events = [event.model_copy(update={"detail": ""}) for event in result.events]  # saved as text
    stacks = [stacks_text(snapshot) for snapshot in timeline.profile.snapshots]
    for text in (ending(result, timeline), *stacks, render_report([(result, timeline)])):
        text = " ".join(text.split())  # findings are wrapped
        assert f"chief ({node})" in text
        assert re.findall(rf".{{0,40}}(?<!chief \(){re.escape(node)}", text) == []


def test_a_sentence_that_begins_with_the_chief_has_a_capital():
    (finding,) = find(*recorded("coordinator_thread_left"))
    assert f". The chief ({finding.node}) has reached its end" in finding.evidence


@pytest.mark.parametrize("on", [None, "workers", "single"])
def test_other_runs_have_no_chief(on):
    result, _ = made_up(on=on)
    assert chief_of(result) is None
