"""Colour for the terminal.

The rest of tfrig produces plain text. This module finds the parts to colour by comparing that text with the result it
describes, and wraps them in ANSI codes. It parses no markup, so the text itself is never changed.
"""

import os
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, TextIO

from typer import style

from tfrig.host.console import say

if TYPE_CHECKING:
    from tfrig.common.result import Result

GOOD = "green"
WARNING = "yellow"
BAD = "red"
_RUN_COLOURS = {"finished": GOOD, "interrupted": WARNING, "failed": BAD}
_CHECK_COLOURS = {"passed": GOOD, "not-checked": WARNING, "failed": BAD}


def is_enabled(stream: TextIO) -> bool:
    """Return whether the stream is a terminal on which the user wants colour and redrawing (https://no-color.org)."""
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") not in ("dumb", "unknown")


def paint(text: str, colour: str | None = None) -> str:
    """Return the text in bold and in this colour, or unchanged if standard output takes no colour."""
    return style(text, fg=colour, bold=True) if is_enabled(sys.stdout) else text


def say_error(message: str) -> None:
    """Print an error to standard error. On a terminal its first line is red, and any details stay plain."""
    first, newline, details = message.partition("\n")
    if is_enabled(sys.stderr):
        first = style(first, fg=BAD)
    say(first + newline + details)


def table(text: str, cell_colours: Mapping[str, str] | None = None) -> str:
    """Return a table with a bold header, and with a colour for each cell that is a key of ``cell_colours``."""
    colours = cell_colours or {}
    header, *rows = text.split("\n")
    lines = [paint(header)]
    for row in rows:
        cells_and_gaps = re.split("(  +)", row)
        lines.append("".join(paint(cell, colours[cell]) if cell in colours else cell for cell in cells_and_gaps))
    return "\n".join(lines)


def sweep(text: str, recommendation: str) -> str:
    """Return a sweep's text with its table's header and its recommendation in bold."""
    return table(text).replace(recommendation, paint(recommendation))


def ending(text: str, result: "Result") -> str:
    """Return the text that ends a run, with colour on its result line, its checks and its findings' headings."""
    from tfrig.common.result import headline
    from tfrig.report.checklist import check_verdict, is_correct
    from tfrig.report.summary import node_table

    whole_lines = {
        node_table(result).partition("\n")[0]: None,
        headline(result): _RUN_COLOURS[result.status],
        check_verdict(result): GOOD if is_correct(result) else BAD,
    }
    lines = []
    for line in text.split("\n"):
        lines.append(paint(line, whole_lines[line]) if line in whole_lines else _check_or_finding(line, result))
    return "\n".join(lines)


def _check_or_finding(line: str, result: "Result") -> str:
    """Colour a finding's heading, which starts with its code, or the status that precedes a check's name."""
    first_word = line.partition(" ")[0].rstrip(":")
    if any(finding.code == first_word for finding in result.findings):
        is_failed_check = any(check.name == first_word for check in result.checks)
        return paint(line, BAD if is_failed_check else WARNING)
    for check in result.checks:
        if status := re.match(rf"\w+( \w+)?(?= +{re.escape(check.name)}\b)", line):
            return paint(status[0], _CHECK_COLOURS[check.status]) + line[status.end() :]
    return line
