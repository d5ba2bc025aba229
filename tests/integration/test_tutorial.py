"""The tutorial's script, edits and commands, in the order in which a reader meets them."""

import re
import shlex

import pytest
from markdown_it import MarkdownIt

from rig import REPOSITORY, needs_two_cores

#: The lines of output that do not depend on the machine: a check's outcome, and a finding with its line.
STABLE_LINES = (
    r"(passed|FAILED|not checked) +[a-z-]+",
    r"[a-z]+-[a-z]+(?: on \S+)?(?: at train\.py:\d+)?$",
    r"(one process|1|2) +-",
)


def stable_lines(output):
    matches = [re.match(pattern, line) for line in output.splitlines() for pattern in STABLE_LINES]
    return {" ".join(re.sub(r" on \S+", "", match[0]).split()) for match in matches if match}


def apply_diff(script, diff):
    (old,) = re.findall(r"^-(.*\n)", diff, re.MULTILINE)
    (new,) = re.findall(r"^\+(.*\n)", diff, re.MULTILINE)
    assert script.read_text().count(old) == 1
    script.write_text(script.read_text().replace(old, new))


def run_commands(rig, block):
    """Run a block's commands on the rig's cluster, and return what they printed."""
    output = ""
    for line in re.findall(r"^\$ ((?:make|tfrig) .*)", block, re.MULTILINE):
        _, *arguments = shlex.split(line)  # each Make target calls the command of the same name
        done = rig.tfrig(*arguments, status=1 if "FAILED" in block else 0)
        output += done.stdout + done.stderr
    return output


@needs_two_cores
@pytest.mark.measures_load
def test_the_tutorial_gives_the_checks_and_findings_that_it_shows(own_rig):
    script = own_rig.folder / "train.py"
    tokens = MarkdownIt().parse((REPOSITORY / "docs" / "tutorial.md").read_text())
    shown = set()
    for block in (token for token in tokens if token.type == "fence"):
        if block.info == "python":
            script.write_text(block.content)
        elif block.info == "diff":
            apply_diff(script, block.content)
        elif block.info == "console":
            output = run_commands(own_rig, block.content)
            print(output)
            assert stable_lines(block.content) <= stable_lines(output), output
            shown |= stable_lines(block.content)
    assert {"FAILED loss-scale", "passed loss-scale", "input-bound at train.py:16", "one process -"} <= shown
