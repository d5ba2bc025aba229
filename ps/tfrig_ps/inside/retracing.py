"""Counting the traces of each tf.function, and telling what changed from one to the next."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

CALLS_KEPT = 200


class Retracing:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], dict[str, Any]] = {}
        self._newest: dict[tuple[str, str], tuple[weakref.ref[Any], dict[str, tuple[str, str]] | None]] = {}

    def add(self, function: str, where: str, graph: Any) -> None:
        """A trace begins. Its arguments are known only once it has ended, so it is the two before that are compared."""
        key = function, where
        if key not in self._counts and len(self._counts) >= CALLS_KEPT:
            return
        entry = self._counts.setdefault(key, {"function": function, "where": where, "traces": 0})
        entry["traces"] += 1
        arguments = None
        if key in self._newest:
            last, before = self._newest[key]
            arguments = _arguments(last())
            if arguments is None:  # its graph is gone, and so is the tf.function that held it
                entry.update(cause="new function", change="")
            elif before is not None:
                entry.update(_difference(before, arguments))
        self._newest[key] = weakref.ref(graph), arguments

    def repeated(self) -> list[dict[str, Any]]:
        return [entry for entry in self._counts.values() if entry["traces"] > 2]


def _arguments(graph: Any) -> dict[str, tuple[str, str]] | None:
    if not (signature := getattr(graph, "structured_input_signature", None)):
        return None
    positional, named = signature
    labelled = [*((f"argument {number}", value) for number, value in enumerate(positional, 1)), *named.items()]
    return {label: leaf for name, value in labelled for label, leaf in _leaves(name, value)}


def _leaves(label: str, value: Any) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each with its kind, and words for it. Text is not quoted, since it may be a secret."""
    if isinstance(value, (list, tuple, dict)):
        yield label, ("shape", f"{len(value)} items long")
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value))[:100]:
            yield from _leaves(f"{label}[{key!r}]", item)
    elif isinstance(value, (int, float)) or value is None:
        yield label, ("value", f"{value:.6g}" if isinstance(value, float) else str(value))
    elif isinstance(value, (str, bytes)):
        yield label, ("value", f"a text with the hash {hash(value) & 0xFFFF:04x}")
    elif hasattr(value, "_value_specs"):  # one tensor for each replica
        yield from _leaves(label, value._value_specs[0])
    elif hasattr(value, "shape"):
        yield label, ("shape", f"of shape {value.shape}")
    else:
        yield label, ("object", f"a {type(value).__name__}")


def _difference(before: dict[str, tuple[str, str]], after: dict[str, tuple[str, str]]) -> dict[str, str]:
    for label, (kind, words) in after.items():
        if label in before and before[label][1] != words:
            return {"cause": kind, "change": f"{label} was {before[label][1]}, and then {words}"}
    has_objects = any(kind == "object" for kind, _ in after.values())
    # One tf.function does not trace the same arguments twice.
    return {"cause": "object" if has_objects else "new function" if before == after else "", "change": ""}
