"""A run that has been started: following its trainer, stopping it, and completing its folder.

The findings and the report are slow to import and needed only at the end. So they are imported while the trainer works,
and not at the top of this file.
"""

import atexit
import importlib
import logging
import math
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from tfrig.common.errors import TfrigError
from tfrig.common.job import Live, Message
from tfrig.common.result import Result
from tfrig.common.run_folder import RunFolder, write_json
from tfrig.common.service_api import TYPED
from tfrig.common.timeline import Timeline
from tfrig.host.console import ask, say, say_if_slow, show
from tfrig.runs.folders import RunLog, add_note, mark_latest
from tfrig.runs.leftovers import clear_homes, name_new_files, name_stray_files
from tfrig.runtimes.trainer import Trainer

log = logging.getLogger(__name__)

#: How long a trainer has to save and end once it is asked to.
STOP_SECONDS = 60
#: A trainer reports twice a second. One that is silent for this long is stuck, and is killed.
SILENCE_SECONDS = 300
_NEEDED_AT_THE_END = ("tfrig.runs.explain", "tfrig.report.page")


class Run:
    """A run in the background. Leaving a ``with`` block stops it, if it has not ended."""

    # Two threads serve it. One reads the trainer's messages. The other kills a trainer that is silent or overdue, and
    # completes the folder once the trainer is gone.

    def __init__(
        self,
        result: Result,
        folder: RunFolder,
        trainer: Trainer,
        debug_log: RunLog,
        held: ExitStack,
        *,
        quiet: bool = False,
    ) -> None:
        """Start the run. ``held`` has its lock and its log, and is closed at its end.

        A ``quiet`` run's messages and its script's output go only to its logs.
        """
        self._quiet = quiet
        self._folder = folder
        self._trainer = trainer
        self._debug_log = debug_log
        self._held = held
        self._live = Live(result=result)
        self._timeline: Timeline | None = None  # set once the findings have been computed from it
        self._exit_status: int | None = None
        self._failure: TfrigError | None = None  # why the trainer could not be followed to its end
        self._silent_seconds = 0.0
        self._kill_at: float | None = None  # set once the run was asked to stop
        self._trainer_answered = threading.Event()  # by its first message, or by its end
        self._trainer_gone = threading.Event()
        self._ended = threading.Event()
        mark_latest(folder)
        atexit.register(self.stop)  # so that a program that ends early still leaves a whole folder
        threading.Thread(target=self._supervise, daemon=True).start()

    @property
    def folder(self) -> Path:
        return self._folder.path

    def wait(self, timeout_seconds: float = 3600) -> Result:
        """Return the result once the run has ended in any way. Raise TimeoutError if it is still going on."""
        if not self._ended.wait(timeout_seconds):
            raise TimeoutError(f"Run {self.folder.name} is still in its {self._live.phase} after {timeout_seconds} s.")
        return self._live.result

    def wait_until_busy(self, timeout_seconds: float = 120) -> list[str]:
        """Wait until every worker is at work, and return their names. Raise if the run ends first."""
        from tfrig.report.summary import node_table
        from tfrig.testing import busy_workers

        deadline = time.monotonic() + timeout_seconds
        while True:
            live = self._live
            if busy := busy_workers(live):
                return busy
            if self._ended.wait(0.1):
                result = self._live.result
                raise TfrigError(f"The run ended before its workers were busy: {result.error or result.status}")
            if time.monotonic() > deadline:
                table = node_table(live.result)
                raise TimeoutError(f"The workers were not all busy within {timeout_seconds} s:\n{table}")

    def stop(self) -> Result:
        """Interrupt the run as Ctrl-C does, and wait until it has saved. A Ctrl-C meanwhile skips the saving."""
        self._ask_to_stop(STOP_SECONDS)
        try:
            return self.wait(3 * STOP_SECONDS)
        except KeyboardInterrupt:
            self._ask_to_stop(0)
            self.wait(STOP_SECONDS)
            raise

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _ask_to_stop(self, grace_seconds: float) -> None:
        if self._trainer_gone.is_set():
            return
        self._kill_at = min(self._kill_at or math.inf, time.monotonic() + grace_seconds)
        self._trainer.ask_to_stop()

    def _supervise(self) -> None:
        threading.Thread(target=self._read_messages, daemon=True).start()
        try:
            self._trainer_answered.wait(1)  # importing now would hold up the thread that is starting the trainer
            for module in _NEEDED_AT_THE_END:
                importlib.import_module(module)
            self._watch_trainer()
            self._complete()
        except (OSError, TfrigError) as error:
            say(f"The folder of run {self.folder.name} could not be completed: {error}")
        finally:
            self._held.close()
            atexit.unregister(self.stop)
            self._ended.set()

    def _watch_trainer(self) -> None:
        """Return once the trainer is gone. Kill it if it stays silent, or does not stop in time when asked to."""
        while not self._trainer_gone.wait(1):
            self._silent_seconds += 1  # counted, not read off a clock, which also runs while we are suspended
            is_overdue = self._kill_at is not None and time.monotonic() > self._kill_at
            if self._silent_seconds > SILENCE_SECONDS or is_overdue:
                self._trainer.kill()
                self._trainer_gone.set()  # its last messages may be stuck behind whoever reads our output
            elif self._kill_at is None:
                self._trainer.tend()

    def _read_messages(self) -> None:
        try:
            self._trainer.follow(self._receive)
        except TfrigError as error:
            self._failure = error
        finally:
            self._trainer_gone.set()
            self._trainer_answered.set()

    def _receive(self, message: Message) -> None:
        self._trainer_answered.set()
        self._silent_seconds = -math.inf  # time spent on our own output, behind a pager say, is not silence
        self._handle(message)
        self._silent_seconds = 0

    def _handle(self, message: Message) -> None:
        if not self._trainer_gone.is_set():  # or a late message would replace the completed result
            self._live = message.live or self._live
        if message.kind == "live":
            try:
                write_json(self._folder.live, self._live)
            except OSError:  # `tfrig top` says when this file is out of date
                log.debug("The live file could not be written", exc_info=True)
        elif message.kind == "say" and self._quiet:
            log.debug("%s", message.text)
        elif message.kind == "say":
            say(message.text)
        elif message.kind == "progress":
            say(message.text)
            if self._kill_at and self._kill_at > time.monotonic():  # a transfer that is moving gets more time
                self._kill_at = time.monotonic() + STOP_SECONDS
        elif message.kind == "output" and not self._quiet:
            show(f"{message.node} | " + message.text.replace("\n", f"\n{message.node} | "))
        elif message.kind == "prompt":
            threading.Thread(target=self._answer_prompt, args=(message.node,), daemon=True).start()
        elif message.kind == "debug":
            self._debug_log.add(message.text)
        elif message.kind == "end":
            self._exit_status = message.exit_status

    def _answer_prompt(self, node: str) -> None:
        """Read a command for a script's pdb from the terminal. Without one, pdb gets the end of its input."""
        add_note(self._folder, TYPED, node, ask(f"{node} (Pdb) ", self._trainer_gone))

    def _complete(self) -> None:
        result = self._live.result
        result._origin.folder = self.folder
        try:
            if self._exit_status is None and self._kill_at:
                result.status = "interrupted"
            elif self._exit_status is None:
                result.status = "failed"
                result.error = self._explain_early_end()
        finally:
            self._trainer.finish()
        with say_if_slow("Writing the run's report."):
            self._write_files(result)

    def _write_files(self, result: Result) -> None:
        """Write result.json with the findings, sort out what the run left behind, and write the report and trace."""
        from tfrig.runs.explain import explain, write_report, write_trace

        folder = self._folder
        shutil.rmtree(folder.work, ignore_errors=True)
        explained = explain(folder, result)
        _, self._timeline = explained
        write_json(folder.result, result, indent=2)

        if "script" in result.config:  # a training run names its callbacks' files itself
            name_new_files(folder)
        name_stray_files(folder)
        clear_homes(folder, was_online=bool(result.config.get("online")))

        write_report(folder.report, [explained])
        trace = folder.trace
        if trace.exists():
            trace = trace.with_name(f"tfrig-{trace.name}")
            say(f"The script wrote a trace.json of its own, so tfrig's is {trace.name}.")
        write_trace(trace, explained)

    def _explain_early_end(self) -> str:
        if self._silent_seconds > SILENCE_SECONDS:
            return f"The trainer sent nothing for {SILENCE_SECONDS} s, and was killed. See its log."
        return str(self._failure) if self._failure else self._trainer.explain_end()


# The command line needs the functions below. They are not methods, since every method of Run is public API.


def updates(run: Run) -> Iterator[Live]:
    """Yield the state of the run four times a second, until it has ended."""
    while not run._ended.wait(0.25):
        yield run._live


def interrupt(run: Run) -> None:
    """Ask the run to save and stop, without waiting. If it was asked before, have its trainer killed."""
    if run._ended.is_set():
        return
    if run._kill_at is None:
        run._ask_to_stop(STOP_SECONDS)
        say("Saving and stopping. Press Ctrl-C again to stop at once.")
    else:
        run._ask_to_stop(0)
        say("Stopping at once.")


def exit_status(run: Run) -> int:
    """Return the command's exit status for a run that has ended."""
    return {"finished": 0, "interrupted": 130, "failed": run._exit_status or 1}[run.wait(0).status]


def ending_text(run: Run) -> str:
    """Return the lines to print for a run that has ended."""
    from tfrig.report.summary import summary
    from tfrig.runs.explain import ending

    result = run.wait(0)
    return f"{summary(result)}\n" if run._timeline is None else ending(result, run._timeline)
