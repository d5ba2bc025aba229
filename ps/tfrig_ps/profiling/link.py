"""The agent's end of tfrig_ps.inside: a folder with a pipe for requests, and files for all that comes back."""

import json
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tfrig_ps import inside

#: A process whose Python does not let another thread run for this long gets no request until it has answered.
ANSWER_SECONDS = 5.0


class Link:
    def __init__(self, code: list[str]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="tfrig-profile-"))
        self._code = code
        os.mkfifo(self.folder / "requests")
        self._requests: int | None = os.open(self.folder / "requests", os.O_RDWR | os.O_NONBLOCK)
        self._asking, self._sending = threading.Lock(), threading.Lock()
        self._awaits_answer = False

    def environment(self, others: Mapping[str, str], is_script: bool) -> dict[str, str]:
        """What makes a process with the variables ``others`` take up this link."""
        variables = {inside.VARIABLE: json.dumps([str(self.folder), self._code])}
        if is_script:
            boot = str(Path(inside.__file__).with_name("boot"))
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, others.get("PYTHONPATH")]))
        return variables

    def read(self, name: str) -> bytes | None:
        with suppress(OSError):
            return (self.folder / name).read_bytes()
        return None

    def take_trace(self) -> bytes | None:
        data = next((path.read_bytes() for path in self.folder.glob("trace/**/*.xplane.pb")), None)
        shutil.rmtree(self.folder / "trace", ignore_errors=True)
        return data

    def ask(self, request: dict[str, Any], is_alive: Callable[[], bool]) -> dict[str, Any]:
        """Empty if the process cannot answer now."""
        answer = self.folder / "answer"
        with self._asking, suppress(OSError, ValueError):
            if not self.read("pid") or (self._awaits_answer and not answer.exists()):
                return {}
            answer.unlink(missing_ok=True)
            with self._sending:
                if self._requests is None:
                    return {}
                os.write(self._requests, json.dumps(request).encode() + b"\n")
            self._awaits_answer = True
            deadline = time.monotonic() + request.get("seconds", 0) + ANSWER_SECONDS
            while not answer.exists() and is_alive() and time.monotonic() < deadline:
                time.sleep(0.05)
            return dict(json.loads(answer.read_bytes()))
        return {}

    def close(self) -> None:
        with self._sending:
            if self._requests is not None:
                os.close(self._requests)
                self._requests = None
        shutil.rmtree(self.folder, ignore_errors=True)
