"""docs/reference/findings.md describes every finding, with a faulty example and its cure."""

import ast
import re
import shlex

import pytest
import typer

from rig import REPOSITORY
from tfrig.cli import app
from tfrig.findings import CODES

PAGE = (REPOSITORY / "docs" / "reference" / "findings.md").read_text()
#: Each finding's code, with the text under its heading.
ENTRIES = re.findall(r"^### (.+?)\n(.*?)(?=^##|\Z)", PAGE, re.MULTILINE | re.DOTALL)


def examples(text, language):
    return re.findall(rf"^```{language}\n(.+?)^```", text, re.MULTILINE | re.DOTALL)


def test_the_page_has_one_entry_for_each_code_and_no_other():
    assert sorted(code for code, _ in ENTRIES) == sorted(CODES)


def test_the_table_of_contents_lists_the_entries_in_their_order():
    rows = "".join(re.findall(r"^\| \[.*", PAGE, re.MULTILINE))
    assert re.findall(r"`(.+?)`", rows) == [code for code, _ in ENTRIES]


@pytest.mark.parametrize("code", CODES)
def test_an_entry_has_a_meaning_then_an_example_and_then_a_cure(code):
    entry = dict(ENTRIES)[code]
    assert re.match(r"\n\w.+?\n\n```(python|sh)\n.+?```\n\n\*\*Cure:\*\* \w", entry, re.DOTALL)


def test_the_python_examples_parse():
    sources = examples(PAGE, "python")
    assert sources
    for source in sources:
        assert ast.parse(source).body


def test_the_shell_examples_use_commands_and_flags_that_exist():
    commands = typer.main.get_command(app).commands
    lines = "".join(examples(PAGE, "sh")).splitlines()
    assert lines
    for line in lines:
        _, name, *words = shlex.split(line)
        known = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert {word for word in words if word.startswith("-")} <= known, line
