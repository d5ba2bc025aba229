"""Colour and the progress bar, on a real terminal and where they are not wanted."""

import os
import pty
import re
import sys
import threading
from contextlib import redirect_stderr, redirect_stdout, suppress
from unittest.mock import Mock

import pytest
from typer import style

from tfrig.cli import colour, follow
from tfrig.common.job import Live
from tfrig.common.result import Check, Finding, Result, headline
from tfrig.host.console import say, show
from tfrig.report.checklist import check_verdict, checklist
from tfrig.report.summary import findings_text, summary

MARKUP = "[red]x[/blue] :smile: {a} 12"


@pytest.fixture(autouse=True)
def usual_terminal(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")


def on_terminal(action):
    """Return what the function prints when standard output and error are a terminal."""
    terminal, theirs = pty.openpty()
    chunks = []

    def read():
        with suppress(OSError):  # Linux raises once the other end is closed
            while chunk := os.read(terminal, 1 << 16):
                chunks.append(chunk)

    reader = threading.Thread(target=read)
    reader.start()
    with os.fdopen(theirs, "w", encoding="utf-8") as stream, redirect_stdout(stream), redirect_stderr(stream):
        action()
    reader.join(60)
    os.close(terminal)
    return b"".join(chunks).decode().replace("\r\n", "\n")


def unstyle(text):
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def bold(text, fg=None):
    return style(text, fg=fg, bold=True)


def finding(code):
    return Finding(code=code, node=None, where="[b].py:3", evidence=MARKUP, advice=f"{code} is named here too.")


@pytest.fixture
def train(tmp_path, monkeypatch):
    """A function that follows a made-up training run, which prints while it trains and then fails."""
    result = Result(id="a", runtime="docker", examples=250, examples_per_second=50, train_seconds=5)
    result.error = f"It failed.\n{MARKUP}"

    def updates(_):
        yield Live(result=Result(id="a", runtime="docker"))
        say(f"said {MARKUP}")
        yield Live(result=result, phase="epoch 1", done_examples=250, total_examples=1000, loss=0.5)
        show(f"shown {MARKUP}")

    monkeypatch.setattr(follow, "updates", updates)
    monkeypatch.setattr(follow, "ending_text", lambda _: f"{summary(result)}\n")
    return lambda: follow.follow(Mock(folder=tmp_path, wait=lambda _: result), [], with_bar=True)


def test_the_bar_has_the_phase_and_the_percentage_and_gives_way_to_other_lines(train):
    printed = on_terminal(train)
    assert re.search(r"━ +setting up", unstyle(printed))
    assert re.search(r"━ +25% epoch 1  loss 0.500  50 examples/s  0:15 left", unstyle(printed))
    erase_line = "\x1b[2K"
    assert f"{erase_line}said {MARKUP}\n" in printed and f"{erase_line}shown {MARKUP}\n" in printed
    assert printed.endswith(f"{style('It failed.', fg='red')}\n{MARKUP}\n")


def test_a_narrow_terminal_keeps_the_percentage(train, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    assert re.search(r"━ +25% epoch 1", unstyle(on_terminal(train)))


def test_output_that_is_redirected_stays_plain_and_in_its_file_beside_a_bar(train, tmp_path):
    def train_into_file():
        with (tmp_path / "out").open("w") as file, redirect_stdout(file):
            train()

    assert "━" in on_terminal(train_into_file)
    written = (tmp_path / "out").read_text()
    assert written.startswith(f"shown {MARKUP}\n") and "\x1b" not in written


@pytest.mark.parametrize(("name", "value"), [("NO_COLOR", "1"), ("TERM", "dumb")])
def test_a_terminal_that_wants_no_colour_gets_plain_lines(train, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    printed = on_terminal(train)
    assert "\n 25%  epoch 1" in printed and not re.search("[\x1b\r━]", printed)


def test_a_pipe_gets_plain_lines(train, capsys):
    train()
    output, errors = capsys.readouterr()
    assert "\n 25%  epoch 1" in errors and not re.search("[\x1b\r━]", output + errors)


def coloured_ending(text, result):
    printed = on_terminal(lambda: sys.stdout.write(colour.ending(text, result)))
    assert unstyle(printed) == text
    return printed.splitlines()


@pytest.mark.parametrize(("status", "fg"), [("finished", "green"), ("interrupted", "yellow"), ("failed", "red")])
def test_the_result_line_and_a_findings_heading_are_coloured_and_nothing_else_changes(status, fg):
    result = Result(id="a", runtime="docker", status=status, findings=[finding("straggler")])
    text = f"{summary(result)}\n{findings_text(result)}"
    assert [line for line in coloured_ending(text, result) if "\x1b" in line] == [
        bold(text.splitlines()[0]),
        bold(headline(result), fg),
        bold(findings_text(result).splitlines()[0], "yellow"),
    ]


def test_each_check_has_the_colour_of_its_status():
    statuses = {"duplicate-data": "passed", "loss-scale": "failed", "restore-incomplete": "not-checked"}
    checks = [Check(name=name, status=status, detail=MARKUP) for name, status in statuses.items()]
    result = Result(id="a", runtime="docker", status="finished", checks=checks, findings=[finding("loss-scale")])
    lines = coloured_ending(checklist(result), result)
    assert [line.partition("  ")[0] for line in lines if "\x1b" in line] == [
        bold("passed", "green"),
        bold("FAILED", "red"),
        bold("not checked", "yellow"),
        bold(findings_text(result).splitlines()[0], "red"),
        bold(check_verdict(result), "red"),
    ]


def test_a_table_has_colour_only_on_whole_cells():
    text = "check   result  found\nengine  ok      It is ok here."
    printed = on_terminal(lambda: print(colour.table(text, {"ok": colour.GOOD})))
    assert printed == f"{bold('check   result  found')}\nengine  {bold('ok', 'green')}      It is ok here.\n"
