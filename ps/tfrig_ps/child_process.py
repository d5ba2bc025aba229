"""The one process that an agent supervises, a TensorFlow server or a user's script: its environment and its output."""

import codecs
import ctypes
import logging
import math
import multiprocessing
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import ClassVar

import psutil

from tfrig.common.protocol import OUTPUT_BATCH_CHARACTERS, OUTPUT_BATCH_LINES, SAFE_INTER_OP_THREADS, Launch
from tfrig_ps import server

log = logging.getLogger(__name__)


#: The most that a pipe can hold when its writer ends.
PIPE_BYTES = 1 << 20
KILL_SECONDS = 10
#: Enough for sharded data and many peers. Far more would slow any program that closes every possible file.
OPEN_FILES = 65_536

#: A longer line is broken in two.
LINE_LIMIT_CHARACTERS = 1 << 20
#: print() writes a line's end apart from its text, so a line counts as left open only after this long.
LEFT_OPEN_SECONDS = 1.0
#: Of one run's output, this much also goes to the node's own log, which nothing else limits.
ECHO_LIMIT_CHARACTERS = 1 << 20

#: XLA's compiled programs are kept here from one run to the next.
XLA_CACHE_FOLDER = Path("/tmp/tfrig-xla")
#: A built-in model's compiled loop takes about 200 kB, and each shape of data or batch has its own.
PROGRAMS_KEPT = 50
#: A training step fails if its compiled program cannot be written.
MIN_FREE_BYTES = 64 << 20

_PACKAGE_FOLDER = Path(__file__).parent
_PYTHON = sys.executable
_PR_SET_CHILD_SUBREAPER = 36

_fork_server = multiprocessing.get_context("forkserver")


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent ends, so that a daemon can still be found and killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def allow_open_files() -> None:
    """Raise the limit on open files, which is 1,024 in a container of Docker Engine 29, and 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (OSError, ValueError):  # macOS may have a lower limit than the one that it reports
            log.debug("Could not raise the limit on open files to %d", wanted, exc_info=True)


def preload_tensorflow() -> None:
    """Start a fork server that imports TensorFlow and runs no op. A TensorFlow server forked from it starts at once."""
    _fork_server.set_forkserver_preload(["tfrig_ps.preload", server.__name__])
    first = _fork_server.Process(target=os.getpid)
    first.start()
    first.join()


def thread_environment(allowed_cpus: float, min_inter_op_threads: int = SAFE_INTER_OP_THREADS) -> dict[str, str]:
    """Return the variables that size TensorFlow's thread pools. Its own default overlooks a CPU quota."""
    threads = math.ceil(allowed_cpus)
    return {
        "TF_NUM_INTRAOP_THREADS": str(threads),
        "TF_NUM_INTEROP_THREADS": str(max(threads, min_inter_op_threads)),
        "OMP_NUM_THREADS": str(threads),
    }


def python_environment(launch: Launch) -> dict[str, str]:
    """Return the variables that select the launch's Python and its packages."""
    if launch.python:
        return {
            "PYTHONPATH": os.pathsep.join([*launch.python_path, str(_PACKAGE_FOLDER / "alone")]),
            "PATH": os.pathsep.join([str(Path(launch.python).parent), *os.get_exec_path()]),
        }
    if not launch.python_path:
        return {}
    entries = [*launch.python_path, os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(entry for entry in entries if entry)}


def xla_cache_environment(folder: Path) -> dict[str, str]:
    """Prune XLA's cache, and return the variables that make a server use it. Return none if it cannot be written."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        for old in sorted(folder.iterdir(), key=os.path.getmtime)[:-PROGRAMS_KEPT]:
            old.unlink()
        if not os.access(folder, os.W_OK) or shutil.disk_usage(folder).free < MIN_FREE_BYTES:
            return {}
    except OSError:
        log.debug("The XLA cache in %s cannot be used", folder, exc_info=True)
        return {}
    # The node's own flags come last, and so override this one.
    flags = f"--tf_xla_persistent_cache_directory={folder} {os.environ.get('TF_XLA_FLAGS', '')}"
    return {"TF_XLA_FLAGS": flags.strip()}


def _command(launch: Launch, port: int) -> list[str]:
    python = launch.python or _PYTHON
    if not launch.command:
        return [python, "-m", server.__name__, launch.model_dump_json(exclude={"environment"}), str(port)]
    command = [launch.command[0] or python, *launch.command[1:]]
    if launch.code and sys.platform == "linux":
        return [python, "-I", "-S", str(_PACKAGE_FOLDER / "become.py"), *command]
    return command


def last_drawn(line: str) -> str:
    """Return what a terminal shows of a line that was redrawn with carriage returns or backspaces."""
    after_last_return = line.rstrip("\r\b").rpartition("\r")[2]
    shown = ""
    for text, backspaces in re.findall("([^\b]*)(\b*)", after_last_return):
        shown += text
        shown = shown[: max(0, len(shown) - len(backspaces))]
    return shown


class LineSplitter:
    """Splits a stream of bytes into lines as a terminal would show them."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._opened_at = 0.0

    def feed(self, data: bytes) -> list[str]:
        """Return the lines that ``data`` completes. Empty data stands for the end of the output."""
        text = self._unfinished + self._decoder.decode(data, final=not data)
        *lines, rest = text.split("\n")
        if lines or not self._unfinished:
            self._opened_at = time.monotonic()
        rest = rest[rest.rstrip("\r\b").rfind("\r") + 1 :]  # keep only the latest drawing of a progress bar
        if rest and (not data or len(rest) > LINE_LIMIT_CHARACTERS):
            lines.append(rest)
            rest = ""
        self._unfinished = rest
        return [last_drawn(line) for line in lines] if "\r" in text or "\b" in text else lines

    def open_line(self) -> str:
        """Return the text since the last newline, such as a progress bar, once it has been left open for a while."""
        return last_drawn(self._unfinished) if time.monotonic() - self._opened_at > LEFT_OPEN_SECONDS else ""


class OutputBuffer:
    """The lines that wait for the trainer's next poll. None is dropped: while this is full, the process blocks."""

    def __init__(self, echo: bool) -> None:
        self._echo = echo
        self._lock = threading.Lock()
        self._lines: list[str] | None = None  # None between runs
        self._characters = 0
        self._echoed = 0  # characters of this run

    def reset(self, *, hold: bool) -> None:
        """Empty the buffer. Lines that come later are kept only with ``hold``."""
        with self._lock:
            self._lines = [] if hold else None
            self._characters = 0
            self._echoed = 0

    def is_full(self) -> bool:
        return self._characters >= OUTPUT_BATCH_CHARACTERS or len(self._lines or ()) >= OUTPUT_BATCH_LINES

    def add(self, lines: list[str]) -> None:
        text = "".join(line + "\n" for line in lines)
        echoed_before = self._echoed
        with self._lock:
            if self._lines is not None:
                self._lines += lines
                self._characters += len(text)
                self._echoed += len(text)
        if self._echo and echoed_before < ECHO_LIMIT_CHARACTERS:
            if self._echoed >= ECHO_LIMIT_CHARACTERS:
                text += "tfrig: the rest of this run's output is in the run's folder only.\n"
            print(text, end="", flush=True)

    def take(self) -> list[str]:
        with self._lock:
            if self._lines is None:
                return []
            lines = self._lines
            self._lines = []
            self._characters = 0
            return lines


class ChildProcess:
    """A running process, with its descendants and a thread that reads their output."""

    #: The pids of those that have not been stopped. A trainer has two when a script has an evaluator.
    _started: ClassVar[set[int]] = set()

    def __init__(
        self, launch: Launch, port: int, environment: dict[str, str], fork: bool, output: OutputBuffer
    ) -> None:
        self._output = output
        self._unrelated = set(psutil.Process().children(recursive=True))  # such as the fork server
        reader, writer = multiprocessing.Pipe(duplex=False)
        self._process: subprocess.Popen[bytes] | multiprocessing.process.BaseProcess
        if fork:
            self._process = _fork_server.Process(target=server.serve_forked, args=(launch, port, environment, writer))
            self._process.start()
        else:
            # A server changes to its folder only after its imports, or the user's files there could hide a module.
            changes_folder_itself = not launch.command and bool(launch.folder)
            self._process = subprocess.Popen(
                _command(launch, port),
                cwd="/" if changes_folder_itself else launch.folder,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL if launch.command else subprocess.PIPE,  # a server ends when this closes
                stdout=writer.fileno(),
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        self.pid = self._process.pid or 0
        self._started.add(self.pid)
        writer.close()
        self._exit_code_lock = threading.Lock()  # a forked process's exit code can be read only once
        self._exit_code: int | None = None
        self._drain_bytes = 0  # how much may still be read without waiting, once the process has ended
        self.lines = LineSplitter()
        self._reader = threading.Thread(target=self._read_output, args=(reader,), daemon=True)
        self._reader.start()

    def exit_code(self) -> int | None:
        """Return the exit code, or None while it runs. Once there is a code, all of its output is in the buffer."""
        with self._exit_code_lock:
            if self._exit_code is None:
                process = self._process
                self._exit_code = process.poll() if isinstance(process, subprocess.Popen) else process.exitcode
                if self._exit_code is not None:
                    self._drain_output()
            self._reap_orphans()
            return self._exit_code

    def wait(self) -> None:
        """Block until the process has ended. For a forked server, whose end only polls notice, return at once."""
        if isinstance(self._process, subprocess.Popen):
            self._process.wait()

    def stop(self) -> None:
        """Kill the process and its descendants, and wait until they are gone and its port is free."""
        left_behind = [] if self.exit_code() is None else self._process_tree()
        names = ", ".join(sorted({process.info["name"] or "?" for process in left_behind}))
        deadline = time.monotonic() + KILL_SECONDS
        if isinstance(self._process, subprocess.Popen):  # where orphans cannot be adopted, most are in its group
            with suppress(ProcessLookupError, PermissionError):  # the group has no living process
                os.killpg(self._process.pid, signal.SIGKILL)
        while time.monotonic() < deadline:
            processes = self._process_tree()
            if not processes and self.exit_code() is not None:
                break
            for process in processes:
                with suppress(psutil.Error):  # one that survives is logged at the deadline
                    process.kill()
            time.sleep(0.005)
        else:
            log.debug("Still running %d s after SIGKILL: %s", KILL_SECONDS, self._process_tree())
        self._started.discard(self.pid)
        self._drain_output()
        if left_behind:
            self._output.add(
                [f"tfrig: stopped the processes that the script left running: {len(left_behind)} ({names})."]
            )

    def open_files(self) -> list[str] | None:
        """Return the paths that the process and its descendants have open, or None if the system does not tell."""
        paths: list[str] = []
        for process in self._process_tree():
            try:
                paths += [file.path for file in process.open_files()]
            except psutil.NoSuchProcess:
                continue
            except (psutil.Error, OSError):
                log.debug("Could not list the open files of process %d", process.pid, exc_info=True)
                return None
        return paths

    def _process_tree(self) -> list[psutil.Process]:
        """Return the process and its descendants, orphans included, as far as they are alive."""
        processes = []
        others = self._started - {self.pid}
        for process in set(psutil.Process().children(recursive=True)) - self._unrelated:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                process.info = process.as_dict(["name", "status"])
                # Each script leads a process group.
                if process.info["status"] != psutil.STATUS_ZOMBIE and os.getpgid(process.pid) not in others:
                    processes.append(process)
        return processes

    def _reap_orphans(self) -> None:
        """Reap adopted processes that have ended. Leave the exit codes of the others to those who started them."""
        if sys.platform != "linux":
            return
        not_orphans = {self.pid, *self._started, *(process.pid for process in self._unrelated)}
        with suppress(ChildProcessError):  # there is no child
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid in not_orphans:
                    return
                os.waitpid(ended.si_pid, 0)

    def _drain_output(self) -> None:
        """Read what the ended process left in the pipe, even if the buffer is full."""
        self._drain_bytes = PIPE_BYTES
        self._reader.join(timeout=1)  # the pipe does not close while an orphan holds it

    def _read_output(self, reader: Connection) -> None:
        with reader:
            while data := os.read(reader.fileno(), 1 << 16):
                self._output.add(self.lines.feed(data))
                self._drain_bytes -= len(data)
                while self._output.is_full() and self._drain_bytes <= 0:
                    time.sleep(0.01)
        self._output.add(self.lines.feed(b""))
