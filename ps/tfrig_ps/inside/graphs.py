"""What the script's graphs know and an op trace does not: sizes, variables, lines, and why each graph was made."""

from __future__ import annotations

import functools
import json
import linecache
import math
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from .own_code import OwnCode
from .retracing import Retracing

GRAPHS_KEPT, OPS_SEARCHED, VARIABLES_LISTED = 2000, 50_000, 5000
#: How far back from a collective op its tensor's own line is looked for.
HOPS = 6
_PASSING_ON = ("ReadVariableOp", "Identity")


class Graphs:
    def __init__(self, code: OwnCode, write: Callable[[str, bytes], None]) -> None:
        self._code, self._write = code, write
        #: Each with whether it belongs to an input pipeline.
        self._graphs: deque[tuple[weakref.ref[Any], bool]] = deque(maxlen=GRAPHS_KEPT)
        self._retracing = Retracing()

    def watch(self) -> bool:
        """Have every new graph noted. This wraps a call that returns at once, so no traceback ever shows it."""
        if not (kind := getattr(sys.modules.get("tensorflow.python.framework.ops"), "Graph", None)):
            return False
        construct = kind.__init__

        @functools.wraps(construct)
        def noting(graph: Any, *arguments: Any, **named: Any) -> None:
            construct(graph, *arguments, **named)
            with suppress(Exception):
                self._note(graph, list(_callers(sys._getframe(1))))

        kind.__init__ = noting
        return True

    def _note(self, graph: Any, callers: list[FrameType]) -> None:
        in_pipeline = any(frame.f_code.co_filename.endswith("structured_function.py") for frame in callers)
        self._graphs.append((weakref.ref(graph), in_pipeline))
        # The trace of a tf.function, and not of one that another trace calls.
        if [n for n, frame in enumerate(callers) if frame.f_code.co_name == "_maybe_define_function"] == [1]:
            for frame in callers:
                if name := self._code.name(frame.f_code.co_filename):
                    self._retracing.add(str(callers[0].f_locals["name"]), f"{name}:{frame.f_lineno}", graph)
                    self._write("retraced", json.dumps(self._retracing.repeated()).encode())
                    return

    def describe(self, wanted: list[tuple[str, str]]) -> dict[str, Any]:
        indexes, searched = [], 0
        graphs = [(graph, in_pipeline) for ref, in_pipeline in reversed(self._graphs.copy()) if (graph := ref())]
        for graph, in_pipeline in graphs:
            if searched < OPS_SEARCHED:
                indexes.append(({op.name: op for op in graph.get_operations()}, in_pipeline))
                searched += len(indexes[-1][0])
        origins = {}
        for name, consumer in wanted:
            with suppress(Exception):
                if origin := self._origin(name, consumer, indexes):
                    origins[name] = origin
        return {"origins": origins, "variables": _variables([graph for graph, _ in graphs])}

    def _origin(self, name: str, consumer: str, indexes: list[tuple[dict[str, Any], bool]]) -> dict[str, Any]:
        """Only what all the ops of that name agree on. An inlined function's ops have its call's name before theirs."""
        for part in _endings(name):
            found = [(ops[part], in_pipeline, ops) for ops, in_pipeline in indexes if part in ops]
            found = [entry for entry in found if any(end in entry[2] for end in _endings(consumer))] or found
            if found:
                first, *others = (self._facts(op) | {"in_pipeline": in_pipeline} for op, in_pipeline, _ in found[:8])
                return {key: value for key, value in first.items() if all(o.get(key) == value for o in others)}
        return {}

    def _facts(self, op: Any) -> dict[str, Any]:
        facts: dict[str, Any] = {"variable": _variable_read(op)}
        if op.outputs:
            facts["output_bytes"] = _size_bytes(op.outputs[0])
        # A collective op is made where the replicas meet, so its own line is only that of strategy.run.
        line = own = self._line(op)
        for _ in range(HOPS if op.type.startswith("Collective") else 0):
            if line == own and op.inputs:
                op = op.inputs[0].op
                line = self._line(op) or own
        return facts | line

    def _line(self, op: Any) -> dict[str, str]:
        for frame in reversed(list(op.traceback or ())):
            if name := self._code.name(frame.filename):
                source = linecache.getline(frame.filename, frame.lineno).strip()[:200]
                return {"where": f"{name}:{frame.lineno}", "source": source}
        return {}


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _endings(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _size_bytes(tensor: Any) -> int | None:
    shape, dtype = tensor.shape, tensor.dtype
    is_plain = shape.is_fully_defined() and dtype.name.removesuffix("_ref") not in ("string", "variant", "resource")
    return int(math.prod(shape.as_list()) * dtype.size) if is_plain else None


def _variable_read(op: Any) -> str | None:
    """The variable whose whole value this op gives."""
    reads = False
    while op.type in _PASSING_ON:
        op, reads = op.inputs[0].op, reads or op.type == "ReadVariableOp"
    if op.type == "VariableV2" or (reads and op.type == "VarHandleOp"):
        return str(op.name)
    handles = [outer for outer, inner in getattr(op.graph, "captures", ()) if reads and inner.op is op]
    for variable in _held_by(op.graph) if handles else ():
        if getattr(variable, "_handle", None) is handles[0]:
            return _name_of(variable)
    return None


def _held_by(graph: Any) -> list[Any]:
    """The variables that a graph uses, each by the part of it that this process addresses."""
    with suppress(Exception):
        found = graph.variables if hasattr(graph, "captures") else graph.get_collection("variables")
        return [_inner(variable) for variable in found]
    return []


def _inner(variable: Any) -> Any:
    """A strategy wraps each variable."""
    fields = vars(variable)
    wrapped = fields.get("_v", fields.get("_primary"))
    return variable if wrapped is None else _inner(wrapped)


def _name_of(variable: Any) -> str:
    """Its own name or, where it was given none, that of the script's global which holds it."""
    name = str(variable.name).removesuffix(":0")
    if re.fullmatch(r"Variable(_\d+)?", name):
        kind = sys.modules["tensorflow.python.ops.variables"].Variable
        for key, value in vars(sys.modules["__main__"]).copy().items():
            if kind in type(value).__mro__ and _inner(value) is variable:
                return str(key)
    return name


def _variables(graphs: list[Any]) -> list[tuple[str, str, int]]:
    unique = list({id(variable): variable for graph in reversed(graphs) for variable in _held_by(graph)}.values())
    listed = []
    for variable in unique[:VARIABLES_LISTED]:
        with suppress(Exception):
            listed.append((_name_of(variable), str(variable.device), _size_bytes(variable) or 0))
    return listed
