"""A run that has been started: following its trainer, stopping it, and completing its folder."""

import math
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tfrig.balance import busy_workers
from tfrig.common.errors import TfrigError
from tfrig.common.folder import RunFolder, write_json
from tfrig.common.job import Job, Live, Message
from tfrig.common.record import Result
from tfrig.console import say
from tfrig.explain import explain, write_report
from tfrig.runs import mark_latest
from tfrig.runtime import Runtime
from tfrig.tables import node_table

#: How long a trainer has to save and end once it is asked to.
STOP_SECONDS = 60
#: A trainer reports twice a second. One that is silent for this long is stuck, and is killed.
SILENCE_SECONDS = 300


class Run:
    """A run in the background. Leaving a ``with`` block stops it, if it has not ended."""

    def __init__(self, job: Job, folder: RunFolder, runtime: Runtime, on_end: Callable[[], None]) -> None:
        self._folder = folder
        self._runtime = runtime
        self._on_end = on_end
        self._live = Live(result=job.result)
        self._exit_status: int | None = None
        self._silent_seconds = 0.0
        self._stop_by: float | None = None
        self._trainer_gone = threading.Event()
        self._ended = threading.Event()
        self._log = folder.log(job.nodes.trainer_name)
        self._log.touch()
        folder.notes.touch()
        write_json(folder.job, job)
        self._process = runtime.start_trainer(folder, self._log)
        mark_latest(folder)
        threading.Thread(target=self._follow, daemon=True).start()

    @property
    def folder(self) -> Path:
        return self._folder.path

    def wait(self, timeout_seconds: float = 3600) -> Result:
        """The result, once the run has ended in any way. Raises TimeoutError if it is still going on."""
        if not self._ended.wait(timeout_seconds):
            raise TimeoutError(f"Run {self.folder.name} is still in its {self._live.phase} after {timeout_seconds} s.")
        return self._live.result

    def wait_until_busy(self, timeout_seconds: float = 120) -> list[str]:
        """Wait until every worker is at work, and return their names. Raises if the run ends first."""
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
        """Interrupt the run as Ctrl-C does, and wait until it has saved."""
        self._stop_by = self._stop_by or time.monotonic() + STOP_SECONDS
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.close()
        return self.wait(3 * STOP_SECONDS)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _follow(self) -> None:
        threading.Thread(target=self._read, daemon=True).start()
        try:
            while not self._trainer_gone.wait(1):
                self._silent_seconds += 1  # counted, not read off a clock, which also runs while we are suspended
                if self._silent_seconds > SILENCE_SECONDS or time.monotonic() > (self._stop_by or math.inf):
                    self._runtime.kill_trainer()
                    self._process.kill()
                elif not self._stop_by:
                    self._runtime.tend(self._folder)
            self._complete()
        except (OSError, TfrigError) as error:
            say(f"The folder of run {self.folder.name} could not be completed: {error}")
        finally:
            self._on_end()
            self._ended.set()

    def _read(self) -> None:
        assert self._process.stdout is not None
        try:
            with self._process:
                for line in self._process.stdout:
                    self._silent_seconds = -math.inf  # time spent on our own output, behind a pager say, is not silence
                    # Lines that are no message are Compose's. Nobody may be reading our output any more.
                    with suppress(ValueError, OSError):
                        self._handle(Message.model_validate_json(line))
                    self._silent_seconds = 0
        finally:
            self._trainer_gone.set()

    def _handle(self, message: Message) -> None:
        self._live = message.live or self._live
        if message.kind == "live":
            write_json(self._folder.live, self._live)
        elif message.kind == "say":
            say(message.text)
        elif message.kind == "output":
            print("\n".join(f"{message.node} | {line}" for line in message.text.split("\n")), flush=True)
        elif message.kind == "end":
            self._exit_status = message.exit_status

    def _complete(self) -> None:
        result = self._live.result
        self._runtime.finish(self._folder)
        if self._exit_status is None:
            self._explain_sudden_end(result)
        shutil.rmtree(self._folder.work, ignore_errors=True)
        explained = explain(self._folder, result)
        write_json(self._folder.result, result, indent=2)
        write_report(self._folder.report, [explained])

    def _explain_sudden_end(self, result: Result) -> None:
        if self._stop_by:
            result.status = "interrupted"
            return
        result.status, code = "failed", self._process.returncode
        if code in (137, -9):
            result.error = "The trainer was killed, by hand or for lack of memory."
        else:
            last_lines = "\n".join(self._log.read_text(errors="replace").strip().splitlines()[-5:])
            result.error = f"The trainer ended with status {code}. The end of {self._log}:\n{last_lines}"
