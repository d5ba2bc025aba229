"""Starting a program to which every folder seems empty.

For each sample, py-spy lists /proc/PID/task and reads the state of every thread, to tell the idle ones. TensorFlow
starts over a hundred, and Linux goes through all of them for each, so that takes most of a sample's time. tfrig keeps
idle samples too and has no use for the states, but py-spy has no option to leave them out. Without the list, it does.
"""

import ctypes
import platform
import struct
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_GETDENTS64 = {"x86_64": 217, "aarch64": 61}
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2
_LOAD_CALL_NUMBER, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ANSWER_ZERO, _ALLOW = 0x00050000, 0x7FFF0000


def start_unlisted(start: Callable[[], T]) -> T:
    """Where the system has no such filter, the program starts without it."""

    def filtered() -> T:
        _filter_this_thread()
        return start()

    # A seccomp filter holds for the thread that sets it and for what that starts, so it gets a thread of its own.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(filtered).result()


def _filter_this_thread() -> None:
    if sys.platform != "linux" or not (call := _GETDENTS64.get(platform.machine())):
        return
    steps = [(_LOAD_CALL_NUMBER, 0, 0, 0), (_JUMP_IF_EQUAL, 0, 1, call), (_RETURN, 0, 0, _ANSWER_ZERO)]
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    prctl(_PR_SET_SECCOMP, _MODE_FILTER, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0)
