"""All that an agent can tell about the inside of its process, for as long as that lives."""

import json
import os
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from tfrig.common.errors import TfrigError
from tfrig.common.profile import MAX_TRACE_SECONDS, OpTrace, Origin, Retraced, StackWindow, VariableBatch
from tfrig.common.protocol import Answer, Launch, Question
from tfrig.common.stacks import Position, Stack
from tfrig_ps.inside.own_code import OwnCode
from tfrig_ps.profiling import spy
from tfrig_ps.profiling.folding import forget_sources
from tfrig_ps.profiling.link import Link
from tfrig_ps.profiling.usage import ProcessUsage
from tfrig_ps.profiling.xspace import schema, summarise

TICK_SECONDS = 0.5
#: Starting py-spy costs 30 ms, and the order of its samples is all that is known of their times.
WINDOW_SECONDS = 15.0
#: Where even the lowest rate is too dear, so is starting py-spy that often.
LONG_WINDOW_SECONDS = 45.0
#: Attaching also fails while Python starts or ends.
ATTACH_TRIES = 3


class Inspector:
    def __init__(self, launch: Launch, has_gpu: bool) -> None:
        self.cannot_attach: str | None = None
        self._code, self._is_script, self._profiles = OwnCode(*launch.code), bool(launch.command), launch.profile
        self._given_tf_config = launch.environment.get("TF_CONFIG")
        self._has_gpu = has_gpu
        self._link = Link(launch.code)
        self._windows: deque[StackWindow] = deque(maxlen=100)
        self._recording: spy.Recording | None = None
        self._spent_seconds = self._spent_inside_seconds = 0.0
        self._failures = 0  # in a row
        self._sample_seconds: float | None = None  # the CPU time of one, in the last window
        self._threads = 1  # when the recording began
        self._stopping = threading.Event()
        self._usage: ProcessUsage
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        forget_sources()

    def environment(self, others: Mapping[str, str]) -> dict[str, str]:
        return self._link.environment(others, self._is_script) if self._profiles else {}

    def begin(self, pid: int) -> None:
        self._usage = ProcessUsage(pid)
        self._watcher.start()

    def idle_seconds(self) -> float:
        return self._usage.idle_seconds()

    def cost_seconds(self) -> float:
        """The CPU time that profiling has taken, but for what TensorFlow spends on noting its ops."""
        recording = self._recording
        return self._spent_seconds + self._spent_inside_seconds + (recording.cpu_seconds() if recording else 0)

    def take_windows(self) -> list[StackWindow]:
        return [self._windows.popleft() for _ in range(len(self._windows))]

    def answer(self, question: Question) -> Answer:
        answer, cpu_before = Answer(), time.thread_time()
        if question.position:
            answer.position = self._position()
        if question.trace_seconds:
            try:
                answer.trace = self._trace(min(question.trace_seconds, MAX_TRACE_SECONDS))
            except Exception as error:  # whatever this TensorFlow's profiler does, the run goes on
                answer.trace_problem = str(error) or type(error).__name__
        if question.ops:
            found = self._link.ask({"ops": question.ops}, self._usage.is_alive)
            answer.origins = {name: Origin(**facts) for name, facts in found.get("origins", {}).items()}
            answer.variables = [tuple(variable) for variable in found.get("variables", ())]
        if question.finish:
            self._stopping.set()
            self._watcher.join(spy.STOP_SECONDS + 2)
            answer.windows = self.take_windows()
        answer.script_profiles = bool(self._link.read("script_profiles"))
        answer.retraced = [Retraced(**entry) for entry in json.loads(self._link.read("retraced") or "[]")]
        batches = json.loads(self._link.read("variable_batches") or "[]")
        answer.variable_batches = [VariableBatch(*batch) for batch in batches]
        self._spent_seconds += time.thread_time() - cpu_before
        answer.cost_seconds = self.cost_seconds()
        return answer

    def close(self) -> None:
        self._stopping.set()
        deadline = time.monotonic() + spy.STOP_SECONDS
        while self._watcher.is_alive() and time.monotonic() < deadline:
            if recording := self._recording:
                recording.kill()
            self._watcher.join(0.05)
        self._link.close()

    def _position(self) -> Position:
        position = Position(state="running" if self._is_script else "serving", listening=self._usage.listening())
        own = (self._link.read("tf_config") or b"").decode(errors="replace")[:100_000]
        position.own_tf_config = own if own and _cluster_of(own) != _cluster_of(self._given_tf_config) else None
        try:
            position.threads = spy.dump(self._python_pid(), self._code) if self._is_script else []
            if position.threads and not position.threads[0].frames and self._link.read("exiting"):
                position.threads[0] = Stack((), "exit")
        except spy.CannotAttach as problem:
            if self._link.read("exiting") or not self._usage.is_alive():  # its Python is gone
                position.threads = [Stack((), "exit")]
            else:
                position.state, position.detail = "unknown", str(problem)
        return position

    def _trace(self, seconds: float) -> OpTrace | None:
        # The profiler would start CUDA, and then a script could no longer choose its GPUs.
        if self._has_gpu and not _has_opened_a_gpu(self._python_pid()):
            return None
        self._link.take_trace()  # one that came too late
        done = self._link.ask({"seconds": seconds}, self._usage.is_alive)
        if "error" in done:
            raise TfrigError(done["error"])
        if (data := self._link.take_trace()) is None or "start" not in done:
            return None
        schema()  # loading it once is no cost of this trace
        trace, cpu_before = OpTrace(start=done["start"], seconds=done["end"] - done["start"]), time.thread_time()
        summarise(data, trace, done["start_ns"])
        trace.cost_seconds = done["cost"] + time.thread_time() - cpu_before
        self._spent_inside_seconds += done["cost"]
        return trace

    def _python_pid(self) -> int:
        """The process that was started may only be a wrapper, as the `python` of some tools is."""
        return int(self._link.read("pid") or self._usage.pid)

    def _watch(self) -> None:
        while True:
            stopping = self._stopping.wait(TICK_SECONDS)
            self._usage.update(self._python_pid())
            if self._is_script and self._profiles and not self.cannot_attach:
                try:
                    self._tend_recording(stopping)
                except Exception as problem:  # this thread must go on, or the process would seem idle
                    self._failures += 1
                    if self._failures >= ATTACH_TRIES and not self._link.read("exiting"):
                        self.cannot_attach = str(problem)
            if stopping:
                return

    def _tend_recording(self, stopping: bool) -> None:
        """Keep one going, at about the rate that can be afforded."""
        threads, ended_at = self._threads, self._usage.ended_at
        with suppress(psutil.Error):
            threads = psutil.Process(self._python_pid()).num_threads()
        if recording := self._recording:
            seconds = LONG_WINDOW_SECONDS if (self._sample_seconds or 0) > spy.SHARE else WINDOW_SECONDS
            # New threads show that TensorFlow has started, which is worth an exact time.
            is_current = time.monotonic() - recording.start < seconds and threads < 2 * self._threads + 4
            if is_current and not (stopping or ended_at or recording.has_ended()):
                return
            try:
                if window := recording.finish(self._code, ended_at):
                    self._windows.append(window)
                    self._failures = 0
                    is_typical = window.ticks and window.end - window.start >= WINDOW_SECONDS
                    self._sample_seconds = recording.cpu_seconds() / window.ticks if is_typical else None
            finally:
                self._recording = None
                self._spent_seconds += recording.cpu_seconds()
        if not (self._stopping.is_set() or ended_at):
            self._threads, rate = threads, spy.sampling_rate(self._sample_seconds)
            self._recording = spy.Recording(self._python_pid(), rate, self._link.folder)


def _cluster_of(tf_config: str | None) -> object:
    """What decides whom a task waits for. A script may add other settings."""
    try:
        config = json.loads(tf_config or "{}")
        return config.get("cluster"), config.get("task")
    except (ValueError, AttributeError):
        return tf_config


def _has_opened_a_gpu(pid: int) -> bool:
    with suppress(OSError):
        return any(
            os.path.realpath(link).startswith(("/dev/nvidia", "/dev/dxg")) for link in Path(f"/proc/{pid}/fd").iterdir()
        )
    return False
