"""Following a run from the command line: showing its progress, passing on Ctrl-C, and printing how it ended."""

import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence

from tfrig.cli import colour
from tfrig.common.job import Live
from tfrig.common.result import Result
from tfrig.common.run_folder import RunFolder
from tfrig.host.console import SLOW_SECONDS, say
from tfrig.run import Run, ending_text, interrupt, updates

PLAIN_LINE_SECONDS = 2.0
#: A signal that has had no answer for this long shows that printing is blocked, and the next one ends the command.
UNANSWERED_SECONDS = 3.0
#: What a run is doing in each phase. An epoch is shown under its own name.
_ACTIVITIES = {
    "set-up": "setting up",
    "checkpoint": "saving a checkpoint",
    "validation": "validating",
    "evaluation": "evaluating the model",
    "recovery": "waiting for the ps and restoring the last checkpoint",
}


def follow(run: Run, stop_signals: Sequence[signal.Signals], *, with_bar: bool) -> Result:
    """Show the run's progress until it ends, print its summary, and return its result."""
    states = _updates_obeying_signals(run, stop_signals)
    if with_bar and colour.is_enabled(sys.stderr):
        _show_bar(states)
    else:
        show_lines(states)
    _print_ending(run)
    return run.wait(0)


def describe(live: Live) -> str:
    """Return one line with the run's phase and, once it trains, its losses, its speed and the time left."""
    rate = live.result.examples_per_second
    activity = _ACTIVITIES.get(live.phase, live.phase)
    if not rate or not live.total_examples:
        return activity
    parts = [activity]
    if live.loss is not None:
        parts.append(f"loss {live.loss:.3f}")
    for metric in ("loss", "accuracy"):
        if metric in live.validation:
            parts.append(f"val_{metric} {live.validation[metric]:.3f}")
    seconds_left = round((live.total_examples - live.done_examples) / rate)
    minutes, seconds = divmod(seconds_left, 60)
    parts += [f"{rate:,.0f} examples/s", f"{minutes}:{seconds:02d} left"]
    return "  ".join(parts)


def show_lines(states: Iterator[Live]) -> None:
    """Print progress as whole lines, which suit a log."""
    shown_at = 0.0
    shown_examples = 0
    for live in _naming_slow_phases(states):
        interval = max(PLAIN_LINE_SECONDS, live.seconds / 50)  # it grows, so that a run of hours does not fill a log
        is_due = time.monotonic() - shown_at >= interval
        if is_due and live.total_examples and live.result.examples and live.done_examples != shown_examples:
            shown_at = time.monotonic()
            shown_examples = live.done_examples
            say(f"{live.done_examples / live.total_examples:4.0%}  {describe(live)}")


def _naming_slow_phases(states: Iterator[Live]) -> Iterator[Live]:
    """Pass the states on, and name each phase, once, that makes no progress for SLOW_SECONDS."""
    named = {"script", "reference"}  # a script prints its own progress
    position = None
    since = 0.0
    for live in states:
        if position != (live.phase, live.done_examples):
            position = (live.phase, live.done_examples)
            since = time.monotonic()
        kind = live.phase.rstrip(" 0123456789")  # all epochs count as one
        if kind not in named and time.monotonic() - since >= SLOW_SECONDS:
            named.add(kind)
            say(f"Still {_ACTIVITIES.get(live.phase, f'in {live.phase}')}.")
        yield live


def _show_bar(states: Iterator[Live]) -> None:
    """Draw a progress bar below anything else that is printed meanwhile, and erase it at the end."""
    from rich.console import Console  # only a terminal needs rich
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
    from rich.table import Column

    # On a narrow terminal the description is cut short, so that the bar and the percentage stay whole.
    description = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    bar = Progress(
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        description,
        console=Console(stderr=True, soft_wrap=True, markup=False, emoji=False, highlight=False),
        expand=True,
        transient=True,
        auto_refresh=False,
        # A model's own prints must go through the bar's console, unless they are bound for a file or a pipe.
        redirect_stdout=os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()),
    )
    task = bar.add_task(_ACTIVITIES["set-up"], total=None)  # the bar pulses until it has a total
    with bar:
        for live in states:
            bar.update(
                task, description=describe(live), total=live.total_examples, completed=live.done_examples, refresh=True
            )


def _updates_obeying_signals(run: Run, stop_signals: Sequence[signal.Signals]) -> Iterator[Live]:
    """Yield the run's updates, and interrupt it on a signal.

    From here on no signal raises, so any number of them still ends in a complete folder and the result.
    """
    unanswered: list[float] = []  # the times at which they came

    def receive(*_: object) -> None:
        unanswered.append(time.monotonic())
        if unanswered[-1] - unanswered[0] > UNANSWERED_SECONDS:
            os._exit(130)

    for number in stop_signals:
        signal.signal(number, receive)
    for live in updates(run):
        # Two in one moment count as one, since `timeout` signals both the command and its process group.
        if count := len(unanswered):
            interrupt(run)
            del unanswered[:count]  # one that came as the answer was printed is a second Ctrl-C
        yield live


def _print_ending(run: Run) -> None:
    result = run.wait(0)
    folder = RunFolder(run.folder)
    if result.train_seconds or not result.error:
        has_report = folder.report.exists()
        subject = "The run and its report.html are" if has_report else "The run's partial results are"
        print(f"\n{colour.ending(ending_text(run), result)}{subject} in {os.path.relpath(run.folder)}.", flush=True)
    if result.error:
        colour.say_error(result.error)

    # A checkpoint is named for the number of examples trained on.
    saved = max((int(path.stem) for path in folder.checkpoints.glob("[0-9]*.npz")), default=None)
    if result.status != "finished" and saved is not None and (saved or result.examples):
        say(f"To resume from the last checkpoint, at {saved:,} examples, train again with --resume {result.id}")
