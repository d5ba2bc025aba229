"""The host's handle on a trainer, wherever that runs."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tfrig.common.job import Message

KILLED = "The trainer was killed, by hand or for lack of memory."


class Trainer(ABC):
    """A local command whose standard input and output lead to the trainer's, out of reach of the terminal's Ctrl-C."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self._log = log
        self._has_reported = False
        pipe = subprocess.PIPE
        with log.open("ab") as errors:
            self._process = subprocess.Popen(
                command, env=environment, stdin=pipe, stdout=pipe, stderr=errors, start_new_session=True
            )

    def messages(self) -> Iterator[Message]:
        """Until the trainer has ended."""
        with self._process:
            for line in self._process.stdout or ():
                with suppress(ValueError):  # a line of the command that attaches to the trainer
                    message, self._has_reported = Message.model_validate_json(line), True
                    yield message

    def ask_to_stop(self) -> None:
        with suppress(OSError):
            if self._process.stdin:
                self._process.stdin.close()

    def tend(self) -> None:  # noqa: B027
        """Called every second while the run goes on, to look after its nodes."""

    @abstractmethod
    def kill(self) -> None:
        """End the trainer and whatever belongs to its run alone. It may have ended already."""

    def explain_end(self) -> str:
        """Why a trainer ended with no last message. Called before ``finish``."""
        if self._process.returncode in (137, -9):
            return KILLED
        last_lines = "\n".join(self._log.read_text(errors="replace").strip().splitlines()[-5:])
        return f"The trainer ended with status {self._process.returncode}. The end of {self._log}:\n{last_lines}"

    def finish(self) -> None:
        """Leave nothing of the run but its folder, complete and owned by the caller."""
        self.kill()
