"""The layout of --help: commands and flags under headings, followed by examples.

Typer has headings only in its Rich help, which is slow to import. These classes read the same ``rich_help_panel``
settings and write plain text. Contexts and formatters are typed as Any because Typer does not export their classes.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from typer import Typer
from typer.core import TyperCommand, TyperGroup

from tfrig.options import Section

#: A flag or a command as the help spells it, and its description.
Row = tuple[str, str]

#: Typer's own flags, with descriptions that say which files they change.
_COMPLETION_HELP = {
    "--install-completion": "Turn on tab completion for your shell. In bash or zsh, this edits ~/.bashrc or ~/.zshrc.",
    "--show-completion": "Print the tab completion script for your shell, and change no files.",
}


def add_commands(app: Typer, commands: Mapping[str, Sequence[Callable[..., None]]]) -> None:
    """Add the functions as subcommands under their headings. A docstring's Examples section ends its help."""
    for heading, functions in commands.items():
        for function in functions:
            description, _, examples = (inspect.getdoc(function) or "").partition("\n\nExamples:\n")
            register = app.command(
                cls=GroupedCommand, help=description, epilog=textwrap.dedent(examples), rich_help_panel=heading
            )
            register(function)


def parameter_sections(command: TyperCommand | TyperGroup, context: Any) -> dict[str, list[Row]]:
    """Return a command's arguments and flags under their headings, in the order of the help."""
    sections: dict[str, list[Row]] = {heading: [] for heading in ("Arguments", "Options", *Section)}
    parameters: list[Any] = command.get_params(context)
    for parameter in parameters:
        if parameter.param_type_name == "argument":
            sections["Arguments"].append((parameter.metavar, parameter.help))
        elif record := parameter.get_help_record(context):
            spelling, description = record
            is_general = isinstance(command, TyperGroup) or spelling == "--help"
            heading = Section.GENERAL if is_general else parameter.rich_help_panel or "Options"
            sections[heading].append((spelling, _COMPLETION_HELP.get(spelling, description)))
    return {heading: rows for heading, rows in sections.items() if rows}


class GroupedCommand(TyperCommand):
    """A subcommand whose help groups its flags."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = parameter_sections(self, ctx).get("Arguments", [])
        return ["[OPTIONS]", *(spelling for spelling, _ in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_sections(formatter, parameter_sections(self, ctx))

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(formatter, self.epilog)


class GroupedApp(TyperGroup):
    """The top-level command, whose help groups the subcommands."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[Row]] = {}
        commands: Mapping[str, Any] = self.commands
        width = max(map(len, commands))  # so that all groups line up
        for name, command in commands.items():
            summary = command.help.partition("\n")[0]
            sections.setdefault(command.rich_help_panel, []).append((name.ljust(width), summary))
        _write_sections(formatter, sections | parameter_sections(self, ctx))

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(formatter, self.epilog)


def _write_sections(formatter: Any, sections: Mapping[str, Sequence[Row]]) -> None:
    for heading, rows in sections.items():
        with formatter.section(heading):
            formatter.write_dl(rows, col_max=24)


def _write_examples(formatter: Any, examples: str | None) -> None:
    """Write the examples without rewrapping them, so that they can be pasted into a shell."""
    if examples:
        with formatter.section("Examples"):
            formatter.write(textwrap.indent(examples.rstrip(), "  ") + "\n")
