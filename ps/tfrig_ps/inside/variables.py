"""Timing how a script creates variables. Its stack changes too quickly then for most samples to be read."""

from __future__ import annotations

import functools
import json
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from .own_code import OwnCode

BATCH_VARIABLES, BATCHES_KEPT = 100, 200
#: A variable takes a few milliseconds. In a longer time since the last one, the script did something else.
MAX_GAP_SECONDS = 0.03


class VariableTimer:
    def __init__(self, code: OwnCode, write: Callable[[str, bytes], None]) -> None:
        self._code, self._write = code, write
        self._batches: list[tuple[float, float, str | None]] = []
        self._gaps: list[float] = []
        self._last_at = float("-inf")

    def watch(self) -> bool:
        """This wraps a call that returns at once, so no traceback ever shows it."""
        module = sys.modules.get("tensorflow.python.ops.resource_variable_ops")
        if not (kind := getattr(module, "BaseResourceVariable", None)):
            return False
        construct = kind.__init__

        @functools.wraps(construct)
        def noting(variable: Any, *arguments: Any, **named: Any) -> None:
            construct(variable, *arguments, **named)
            # Every assignment comes here too. So do loaded and traced variables, which are left to the samples.
            if (caller := sys._getframe(1)).f_code.co_name == "_init_from_args" and len(self._batches) < BATCHES_KEPT:
                with suppress(Exception):
                    self._note(caller)

        kind.__init__ = noting
        return True

    def _note(self, caller: FrameType) -> None:
        before, self._last_at = self._last_at, time.monotonic()
        self._gaps.append(self._last_at - before)
        if len(self._gaps) >= BATCH_VARIABLES:
            seconds, self._gaps = sum(gap for gap in self._gaps if gap <= MAX_GAP_SECONDS), []
            named = ((self._code.name(frame.f_code.co_filename), line) for frame, line in traceback.walk_stack(caller))
            where = next((f"{name}:{line}" for name, line in named if name), None)
            self._batches.append((self._last_at, round(seconds, 4), where))
            self._write("variable_batches", json.dumps(self._batches).encode())
