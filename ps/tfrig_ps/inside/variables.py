"""Counting the variables that a script creates. Its stack changes too quickly then for most samples to be read."""

from __future__ import annotations

import functools
import json
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from .own_code import OwnCode

#: Only every so many variables is the line looked up and the count written.
NOTE_EVERY = 100


class VariableCounter:
    def __init__(self, code: OwnCode, write: Callable[[str, bytes], None]) -> None:
        self._code, self._write = code, write
        self._count = 0
        self._lines: Counter[str | None] = Counter()

    def watch(self) -> bool:
        """This wraps a call that returns at once, so no traceback ever shows it."""
        module = sys.modules.get("tensorflow.python.ops.resource_variable_ops")
        if not (kind := getattr(module, "BaseResourceVariable", None)):
            return False
        construct = kind.__init__

        @functools.wraps(construct)
        def noting(variable: Any, *arguments: Any, **named: Any) -> None:
            construct(variable, *arguments, **named)
            # Other callers only give an existing variable another object, as every assignment does.
            if (caller := sys._getframe(1)).f_code.co_name == "_init_from_args":
                with suppress(Exception):
                    self._note(caller)

        kind.__init__ = noting
        return True

    def _note(self, caller: FrameType) -> None:
        self._count += 1
        if self._count % NOTE_EVERY == 0:
            named = ((self._code.name(frame.f_code.co_filename), line) for frame, line in traceback.walk_stack(caller))
            self._lines[next((f"{name}:{line}" for name, line in named if name), None)] += 1
            created = {"at_least": self._count, "where": self._lines.most_common(1)[0][0]}
            self._write("created_variables", json.dumps(created).encode())
