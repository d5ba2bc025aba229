"""The ``tfrig`` command: its entry point, its handling of errors, and the flags that come before a subcommand."""

import atexit
import gc
import io
import signal
import sys
from typing import Annotated

import typer

from tfrig import __version__
from tfrig.cli.colour import say_error
from tfrig.cli.flags import File, ProjectName
from tfrig.cli.help_layout import GroupedApp, add_commands
from tfrig.cli.subcommands import COMMANDS, stop_signals
from tfrig.common.errors import TfrigError
from tfrig.common.streams import forgive_output_errors

_EXAMPLES = """\
# Start a cluster, train a model on it, and remove it
tfrig up
tfrig train
tfrig down
# See a command's options and examples
tfrig run --help
"""

# Rich's help is turned off because importing Rich would slow down --help.
app = typer.Typer(
    cls=GroupedApp, epilog=_EXAMPLES, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)
add_commands(app, COMMANDS)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tfrig {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    context: typer.Context,
    project: ProjectName = None,
    file: File = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run a distributed TensorFlow cluster on this machine, and find out whether your training is correct, why it is
    slow, and whether it will scale.
    """
    from tfrig.host.machine_checks import check_system

    check_system()
    # Every subcommand takes -p and -f too. Given here, they become its defaults.
    given = {name: value for name, value in (("project", project), ("file", file)) if value is not None}
    context.default_map = {command.__name__: given for commands in COMMANDS.values() for command in commands}


def main() -> None:
    atexit.register(gc.freeze)  # spares the exit a garbage collection over every imported module
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a script may print what this terminal cannot show
    output = forgive_output_errors()
    status = _run_command()
    output.flush()
    if output.error and not isinstance(output.error, BrokenPipeError):  # a reader such as `head` has seen enough
        say_error(f"Part of the standard output could not be written: {output.error.strerror}.")
        status = status or 1
    sys.exit(status)


def _run_command() -> int | str | None:
    try:
        app(prog_name="tfrig")
    except SystemExit as end:
        return end.code
    except TfrigError as error:
        say_error(str(error))
        return error.exit_status
    except OSError as error:
        say_error(f"{error.filename or 'tfrig'}: {error.strerror or error}. Check its permissions and the free space.")
    return 1
