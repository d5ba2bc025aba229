"""The one process that an agent looks after: a TensorFlow server or a user's script."""

import math
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

from tfrig.common.protocol import SAFE_INTER_OP_THREADS, Launch
from tfrig_ps import server

LINE_LIMIT_BYTES = 16_384

_forks = multiprocessing.get_context("forkserver")


def preload_tensorflow() -> None:
    """Start a helper that imports TensorFlow and runs no op. A server forked from it starts at once."""
    _forks.set_forkserver_preload(["tfrig_ps.preload", server.__name__])
    first = _forks.Process(target=os.getpid)
    first.start()
    first.join()


def thread_environment(allowed_cpus: float, min_inter_op_threads: int = SAFE_INTER_OP_THREADS) -> dict[str, str]:
    """Thread pools that follow the allowance. TensorFlow's own default overlooks a quota."""
    threads = math.ceil(allowed_cpus)
    return {
        "TF_NUM_INTRAOP_THREADS": str(threads),
        "TF_NUM_INTEROP_THREADS": str(max(threads, min_inter_op_threads)),
        "OMP_NUM_THREADS": str(threads),
    }


class Child:
    def __init__(
        self,
        launch: Launch,
        port: int,
        environment: dict[str, str],
        fork: bool,
        on_line: Callable[[str], None],
    ) -> None:
        reader, writer = multiprocessing.Pipe(duplex=False)
        self._process: subprocess.Popen[bytes] | multiprocessing.process.BaseProcess
        if fork:
            self._process = _forks.Process(target=server.serve_forked, args=(launch, port, environment, writer))
            self._process.start()
        else:
            self._process = subprocess.Popen(
                launch.command or [sys.executable, "-m", server.__name__, launch.model_dump_json(), str(port)],
                cwd=launch.folder,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL if launch.command else subprocess.PIPE,
                stdout=writer.fileno(),
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        writer.close()
        self._polling = threading.Lock()  # a forked process's exit code can be read only once

        def forward_lines() -> None:
            with reader, open(reader.fileno(), "rb", closefd=False) as output:
                while line := output.readline(LINE_LIMIT_BYTES):
                    on_line(line.decode(errors="replace").rstrip("\r\n"))

        self._output = threading.Thread(target=forward_lines, daemon=True)
        self._output.start()

    def exit_code(self) -> int | None:
        """None while it runs. Once there is a code, the process's last words have been passed on."""
        with self._polling:
            process = self._process
            code = process.poll() if isinstance(process, subprocess.Popen) else process.exitcode
        if code is not None:
            self._output.join(timeout=0.2)
        return code

    def stop(self) -> None:
        """Kill it and all that it started, and wait until its port is free."""
        if self.exit_code() is None:
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(self._process.pid)
                for process in [root, *root.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        if isinstance(self._process, subprocess.Popen):  # its group holds whatever it left behind on ending
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with self._polling, suppress(subprocess.TimeoutExpired):
            if isinstance(self._process, subprocess.Popen):
                self._process.wait(timeout=10)
            else:
                self._process.join(timeout=10)
