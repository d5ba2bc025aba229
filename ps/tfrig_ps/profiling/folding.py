"""From a thread's whole Python stack to the user's lines in it, and what it does at the last of them."""

import ast
import functools
import re
import tokenize
from collections.abc import Sequence
from typing import NamedTuple

from tfrig.common.stacks import Activity, Frame, Stack
from tfrig_ps.inside.own_code import OwnCode

FRAMES_KEPT, SOURCE_CHARACTERS = 12, 200


class RawFrame(NamedTuple):
    path: str
    function: str
    line: int


_TF = r"/tensorflow/python/"
_TRACING = re.compile(rf"{_TF}.*:(_maybe_define_function|func_graph_from_py_func)$")
_SAVING = re.compile(rf"{_TF}(checkpoint/|saved_model/|training/saver\.py)|keras/src/saving/.*:(save|load)")
_CALLBACK = re.compile(rf"{_TF}ops/script_ops\.py:__call__$")
#: Searched in "path:function" of each library frame below the user's last. The first that any frame fits counts.
_ACTIVITIES: list[tuple[Activity, str]] = [
    ("import", r"^<frozen importlib"),
    ("mirror", rf"{_TF}distribute/collective_all_reduce_strategy\.py:(__init__|_initialize_\w+)$"),
    ("connect", rf"{_TF}(distribute/\w*strategy\w*\.py:(__init__|_initialize_\w+)|eager/remote\.py:\w+)$"),
    ("connect", rf"{_TF}(training/session_manager\.py:\w+|client/session\.py:(_extend_session|list_devices))$"),
    ("save", _SAVING.pattern),
    ("fetch", rf"{_TF}distribute/coordinator/\w+\.py:(fetch|join|get|put)$"),
    ("variables", rf"{_TF}ops/variables\.py:__call__$"),
    ("input", rf"{_TF}data/ops/\w*iterator_ops\.py:(_next_internal|get_next|get_next_as_optional)$"),
    ("step", rf"{_TF}(eager/polymorphic_function/atomic_function\.py:\w+|client/session\.py:_do_run)$"),
    ("collective", rf"{_TF}(ops/\w*collective_ops|distribute/cross_device_utils)\.py:"),
    ("serve", rf"{_TF}training/server_lib\.py:join$"),
    ("eager", r"/(tensorflow/(python|_api)|(tf_)?keras/src)/"),
    ("exit", r"/threading\.py:_shutdown$|/util\.py:_exit_function$"),
    ("queue", r"/(queue|multiprocessing/queues)\.py:get$|/multiprocessing/pool\.py:next$"),
    ("wait", r"/(threading|subprocess|multiprocessing/\w+)\.py:_?(wait|join|communicate|recv|acquire)\w*$"),
]


def fold(raw: Sequence[RawFrame], code: OwnCode, is_main: bool) -> Stack:
    """``raw`` begins with the outermost frame."""
    labels = ["" if code.name(frame.path) else f"{frame.path}:{frame.function.rpartition('.')[2]}" for frame in raw]
    activity: Activity
    if (traced := next((n for n, label in enumerate(labels) if _TRACING.search(label)), None)) is not None:
        # The line to change is the one whose call is traced, and not one in the traced function.
        raw, labels = raw[:traced], labels[:traced]
        activity = "save" if any(map(_SAVING.search, labels)) else "tracing"
        own = [frame for frame, label in zip(raw, labels, strict=True) if not label]
    else:
        own = [frame for frame, label in zip(raw, labels, strict=True) if not label]
        below = labels[len(labels) - labels[::-1].index("") :] if own else labels
        activity = _activity(below)
        if activity in ("python", "eager", "queue", "wait") and any(map(_CALLBACK.search, labels)):
            activity = "callback"
        elif activity == "python" and any(frame.line in _read(frame.path).polling for frame in own[-1:]):
            activity = "poll"
        elif activity == "python" and any(frame.line in _read(frame.path).yielding for frame in own):
            activity = "generator"
    # A comprehension or a lambda is a frame of its own, on the line of the one before it.
    own = [frame for n, frame in enumerate(own) if not n or frame[::2] != own[n - 1][::2]]
    frames = [Frame(f"{code.name(f.path)}:{f.line}", f.function, _read(f.path).text(f.line)) for f in own]
    return Stack(tuple(frames[-FRAMES_KEPT:]), activity, is_main)


def _activity(labels: list[str]) -> Activity:
    order = min(map(_rank, labels), default=len(_ACTIVITIES))
    return _ACTIVITIES[order][0] if order < len(_ACTIVITIES) else "python"


@functools.lru_cache(maxsize=10_000)
def _rank(label: str) -> int:
    return next((n for n, (_, pattern) in enumerate(_ACTIVITIES) if re.search(pattern, label)), len(_ACTIVITIES))


class Source(NamedTuple):
    lines: list[str]
    yielding: set[int]  # the lines of generator functions
    polling: set[int]  # the lines of loops that only test a condition again and again

    def text(self, line: int) -> str:
        return self.lines[line - 1].strip()[:SOURCE_CHARACTERS] if 0 < line <= len(self.lines) else ""


@functools.lru_cache(maxsize=200)
def _read(path: str) -> Source:
    source = Source([], set(), set())
    try:
        with tokenize.open(path) as file:
            source.lines.extend(file)
        tree = ast.parse("".join(source.lines))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return source
    for node in ast.walk(tree):
        if isinstance(node, ast.While) and all(isinstance(part, ast.Pass | ast.Continue) for part in node.body):
            source.polling.update(range(node.lineno, (node.end_lineno or 0) + 1))
        elif isinstance(node, ast.FunctionDef) and _yields(node):
            source.yielding.update(range(node.lineno, (node.end_lineno or 0) + 1))
    return source


def _yields(node: ast.AST) -> bool:
    parts = [part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.FunctionDef | ast.Lambda)]
    return any(isinstance(part, ast.Yield | ast.YieldFrom) or _yields(part) for part in parts)


def forget_sources() -> None:
    """An agent outlives a run, and the user edits their files between runs."""
    _read.cache_clear()
