"""Recording a run on one clock: its result, its timeline, its nodes' logs and its curves for TensorBoard."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, get_args

from tfrig.common.job import Environments, Live, NodeEnvironment
from tfrig.common.protocol import AgentStatus
from tfrig.common.result import Event, NodeResult, Result, Role, name_order
from tfrig.common.run_folder import RunFolder, write_json
from tfrig.common.steps import speed
from tfrig.common.timeline import COUNTERS, Bounded, Phase, Progress, Sample, Timeline, Validated, WorkerTime
from tfrig_trainer.channel import Channel
from tfrig_trainer.profile_recorder import ProfileRecorder

log = logging.getLogger(__name__)

#: Send the run's state to the host this often.
LIVE_SECONDS = 0.5
#: Save the timeline this often while the run goes on, so that a killed trainer leaves one.
SAVE_SECONDS = 15.0
#: Keep this many of the latest phases, progress points and validation scores, and as many of the older ones.
ITEMS_KEPT = 1000
#: Keep this many of a node's latest samples, about three minutes' worth, and as many of the older ones.
SAMPLES_KEPT = 2000
LOG_LIMIT_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 20


class Recorder:
    """A thread-safe collector of all that a run measures and says. No decision of the run's is based on it.

    A background thread sends its state to the host until `close`, which writes result.json and timeline.json.
    """

    def __init__(self, folder: RunFolder, result: Result, channel: Channel) -> None:
        self.folder = folder
        self.result = result
        self.say = channel.say
        self._channel = channel
        self.timeline = Timeline()
        self.profile = ProfileRecorder()
        self._environments: dict[str, NodeEnvironment] = {}
        channel.answerers["environments"] = lambda: Environments(self._environments.copy())
        self._done_examples = 0
        self._total_examples: int | None = None
        self._started = time.monotonic()
        self._lock = threading.RLock()
        self._nodes: dict[str, NodeHistory] = {}
        self._logs: dict[str, NodeLog] = {}
        self._phases: Bounded[Phase] = Bounded(ITEMS_KEPT)
        self._progress: Bounded[Progress] = Bounded(ITEMS_KEPT)
        self._validation: Bounded[Validated] = Bounded(ITEMS_KEPT)
        self._phase = Phase(name="set-up", start=0, end=0)
        self._training_since: float | None = None
        self._closed = False
        threading.Thread(target=self._publish, daemon=True).start()

    def now(self) -> float:
        """Return the time on the run's clock, which is the seconds since the recorder was made."""
        return time.monotonic() - self._started

    def node(self, name: str, role: Role) -> NodeResult:
        """Return a node's entry in the result. The first call adds it, and counts the node as ready."""
        with self._lock:
            if name not in self._nodes:
                self._nodes[name] = NodeHistory(NodeResult(name=name, role=role))
                self._logs[name] = NodeLog(self.folder.log(name), self.say)
                self.timeline.ready_seconds[name] = self.now()
            return self._nodes[name].result

    def begin_logs(self, prefix: str) -> None:
        """Send the nodes' further lines to new logs, whose names have this prefix."""
        with self._lock:
            self._close_logs()
            self._logs = {name: NodeLog(self.folder.log(f"{prefix}-{name}"), self.say) for name in self._logs}

    def _close_logs(self) -> None:
        for name, node_log in self._logs.items():
            if missing := node_log.close():
                self.event("log-cut", name, missing)

    def add_status(self, name: str, status: AgentStatus, clock_offset: float) -> None:
        """Record a node's answer to a poll. Its times plus `clock_offset` are on the run's clock."""
        with self._lock:
            self._nodes[name].add(status, clock_offset)
            self.timeline.sampling_seconds[name] = status.sampling_seconds
            self._logs[name].append(status.lines)
            self.profile.add_windows(name, status.windows, clock_offset)
            if status.steps:
                self.profile.add_steps(name, status.steps, clock_offset)
            if status.cannot_attach and all(event.kind != "no-stacks" for event in self.result.events):
                detail = f"The script's stacks cannot be read: {status.cannot_attach}. The run goes on without them."
                self.event("no-stacks", name, detail)

    def set_environment(self, name: str, folder: str | None, variables: dict[str, str]) -> None:
        """Remember how a node's process was started, for `tfrig shell`. This is never saved, as it may hold secrets."""
        self._environments[name] = NodeEnvironment(folder=folder, variables=variables)

    def add_chunk(
        self, name: str, examples: int, compute: float, exchange: float, waiting: float, for_input: float
    ) -> None:
        """Add a chunk to a worker's totals. The last four arguments are seconds."""
        with self._lock:
            totals = self.timeline.worker_times.setdefault(name, WorkerTime())
            totals.examples += examples
            totals.chunks += 1
            totals.compute_seconds += compute
            totals.exchange_seconds += exchange
            totals.waiting_seconds += waiting
            totals.input_seconds += for_input

    def set_weights(self, weights: dict[str, dict[str, int]]) -> None:
        """Record where the variables are, as {variable: {node: bytes}}."""
        with self._lock:
            self.timeline.weights = weights
            for name, history in self._nodes.items():
                history.result.variable_bytes = sum(sizes.get(name, 0) for sizes in weights.values()) or None

    def set_examples(self, done: int, total: int, by_worker: Mapping[str, int], steps: int) -> None:
        """Record the examples and steps trained. Only `done` includes those of a run that this one resumed."""
        with self._lock:
            self._done_examples, self._total_examples = done, total
            for name, examples in by_worker.items():
                self._nodes[name].result.examples = examples
            if any(by_worker.values()) or self.result.examples:
                self.result.examples = sum(by_worker.values())
                self.result.steps = steps

    def add_progress(self, loss: float, accuracy: float | None) -> None:
        with self._lock:
            self._progress.append(Progress(self.now(), self._done_examples, loss, accuracy))

    def progress(self) -> list[Progress]:
        with self._lock:
            return self._progress.items()

    def add_validation(self, point: Validated) -> None:
        with self._lock:
            self._validation.append(point)

    def drop_validation_after(self, examples: int) -> None:
        """Forget the scores of later weights, after the run has rolled back to a checkpoint."""
        with self._lock:
            kept = [point for point in self._validation.items() if point.examples <= examples]
            self._validation = Bounded(ITEMS_KEPT)
            for point in kept:
                self._validation.append(point)

    def validation(self) -> list[Validated]:
        with self._lock:
            return self._validation.items()

    def event(self, kind: str, node: str | None, detail: str) -> None:
        """Record an event, and tell the user."""
        with self._lock:
            if not self._closed:
                self.result.events.append(Event(seconds=self.now(), kind=kind, node=node, detail=detail))
                self.say(detail)

    def begin_phase(self, name: str, start: float | None = None) -> None:
        """End the current phase and begin another, now or at an earlier time on the run's clock."""
        with self._lock:
            if name != self._phase.name:
                start = self.now() if start is None else start
                self._phases.append(self._phase.model_copy(update={"end": start}))
                self._phase = Phase(name=name, start=start, end=0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Interrupt the current phase with another for the length of the block."""
        outer = self._phase.name
        self.begin_phase(name)
        try:
            yield
        finally:
            self.begin_phase(outer)

    def begin_training(self, start: float | None = None) -> None:
        """Start the training time, now or at `start`. Later calls, after a recovery, change nothing."""
        with self._lock:
            if self._training_since is None:
                self._training_since = self.now() if start is None else start
                self.result.setup_seconds = self._training_since

    def end_training(self) -> None:
        with self._lock:
            if self._training_since is not None:
                self._time_training(self._training_since)
                self._training_since = None

    def live(self) -> Live:
        """Bring the result up to date, and return a copy of the run's current state."""
        with self._lock:
            self._add_host_events()
            if self._training_since is not None:
                self._time_training(self._training_since)
            if "script" in self.result.config:
                self._count_script_steps()
            nodes = [history.result for history in self._nodes.values()]
            self.result.nodes = sorted(nodes, key=lambda node: (get_args(Role).index(node.role), name_order(node.name)))
            progress = self._progress.latest(1)
            validation = self._validation.latest(1)
            return Live(
                result=self.result.model_copy(deep=True),
                seconds=self.now(),
                phase=self._phase.name,
                done_examples=self._done_examples,
                total_examples=self._total_examples,
                loss=progress[0].loss if progress else None,
                validation=validation[0].scores if validation else {},
                # Three samples that span the last second.
                recent={name: history.samples.latest(11)[::5] for name, history in self._nodes.items()},
            )

    def close(self) -> Live:
        """Save the result and the timeline, and return the final state. Later events are dropped."""
        with self._lock:
            self._close_logs()
            self._closed = True
            live = self.live()
            try:
                write_json(self.folder.result, live.result, indent=2)
                self._save_timeline()
            except OSError as error:
                self.say(f"The run's record could not be saved: {error.strerror}. Free some space.")
            return live

    def _time_training(self, since: float) -> None:
        result = self.result
        result.train_seconds = self.now() - since
        result.examples_per_second = result.examples / result.train_seconds if result.examples else None
        result.steps_per_second = result.steps / result.train_seconds if result.steps else None

    def _count_script_steps(self) -> None:
        """Fill in a script's counts and speeds. The speeds leave out the time before its first step has ended."""
        result = self.result
        logs = self.profile.steps()
        result.steps, result.examples = self.profile.step_totals()
        _, result.steps_per_second, result.examples_per_second = speed(list(logs.values()))
        for name, steps in logs.items():
            node = self._nodes[name].result
            if node.role == "worker":  # a chief's steps may run anywhere
                node.examples = steps.last.examples or None

    def _save_timeline(self) -> None:
        timeline = self.timeline
        timeline.samples = {name: history.samples.items() for name, history in self._nodes.items()}
        timeline.phases = [*self._phases.items(), self._phase.model_copy(update={"end": self.now()})]
        timeline.progress = self._progress.items()
        timeline.validation = self._validation.items()
        self.profile.fill(timeline)
        write_json(self.folder.timeline, timeline)

    def _add_host_events(self) -> None:
        while not self._channel.host_events.empty():
            event = self._channel.host_events.get()
            event.seconds = max(0, event.seconds - self._started)
            self.result.events.append(event)
            self.result.events.sort(key=lambda event: event.seconds)
            self.say(event.detail)

    def _publish(self) -> None:
        saved_at = self.now()
        while True:
            with self._lock:
                if self._closed:
                    return
                self._channel.live(self.live())
                if self.now() - saved_at > SAVE_SECONDS:
                    saved_at = self.now()
                    try:
                        self._save_timeline()
                    except OSError:
                        log.debug("Could not save the timeline during the run", exc_info=True)
            time.sleep(LIVE_SECONDS)


class NodeHistory:
    """One node's samples and totals over a run, across any restarts of the node."""

    def __init__(self, result: NodeResult) -> None:
        self.result = result
        self.samples: Bounded[Sample] = Bounded(SAMPLES_KEPT)
        self._boot_id = ""
        self._last_readings: dict[str, float] = {}
        self._totals: dict[str, Any] = {}
        self._latest_seconds = 0.0

    def add(self, status: AgentStatus, clock_offset: float) -> None:
        """Add a status's samples, with counters rebased to start at 0 and times moved to the run's clock."""
        if status.boot_id != self._boot_id:  # the node has restarted, and so have its counters
            self._boot_id = status.boot_id
            self._last_readings = {}
        node = self.result
        for sample in status.samples:
            self._add_to_totals(sample)
            # The offset is an estimate that changes, and time must not run backwards.
            self._latest_seconds = max(self._latest_seconds, round(sample.seconds + clock_offset, 4))
            self.samples.append(sample._replace(seconds=self._latest_seconds, **self._totals))
            if sample.memory_bytes is not None:
                node.peak_memory_bytes = max(node.peak_memory_bytes or 0, sample.memory_bytes)
        node.cpus = status.cpus
        node.cpu_seconds = self._totals.get("cpu_seconds")
        node.rx_bytes = self._totals.get("rx_bytes")
        node.tx_bytes = self._totals.get("tx_bytes")

    def _add_to_totals(self, sample: Sample) -> None:
        for counter in COUNTERS:
            reading = getattr(sample, counter)
            if reading is None:
                continue
            increase = max(0, reading - self._last_readings.get(counter, reading))
            self._totals[counter] = round(self._totals.get(counter, 0) + increase, 6)
            self._last_readings[counter] = reading


class NodeLog:
    """A node's log file in the run's folder, which stops growing at LOG_LIMIT_BYTES.

    The trainer also prints straight to its own log, so that a crash loses nothing. The size is therefore read from
    the file at each call, and what was written past the limit is cut off.
    """

    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        self._path = path
        self._say = say
        self._final_size: int | None = None  # set once the file has reached its limit
        self._lines_lost = 0
        self._why_lost = ""

    def append(self, lines: list[str]) -> None:
        try:
            with self._path.open("ab+") as file:
                if self._final_size is None:
                    file.write("".join(line + "\n" for line in lines).encode())
                else:
                    self._lines_lost += len(lines)
                if file.tell() > (self._final_size or LOG_LIMIT_BYTES):
                    self._truncate(file)
        except OSError as error:
            if lines:
                self._count_lost(len(lines), f"could not be written ({error.strerror})")

    def close(self) -> str | None:
        """Return a sentence on the lines that the log lacks, if any, and also end the log with it."""
        self.append([])
        if not self._lines_lost:
            return None
        missing = f"{self._why_lost}, and lacks {self._lines_lost:,} lines."
        try:
            with self._path.open("a") as file:
                file.write(f"tfrig: this log {missing}\n")
        except OSError:
            log.debug("Could not write the last line of %s", self._path, exc_info=True)
        return f"logs/{self._path.name} {missing}"

    def _truncate(self, file: BinaryIO) -> None:
        if self._final_size is None:
            self._final_size = _end_of_last_line(file, LOG_LIMIT_BYTES)
        file.seek(self._final_size)
        lines = 0
        while block := file.read(_BLOCK_BYTES):
            lines += block.count(b"\n")
        file.truncate(self._final_size)
        self._count_lost(lines, f"reached its limit of {LOG_LIMIT_BYTES >> 20} MiB")

    def _count_lost(self, lines: int, why: str) -> None:
        if why != self._why_lost:
            self._say(f"logs/{self._path.name} {why}. The run goes on.")
        self._why_lost = why
        self._lines_lost += lines


def _end_of_last_line(file: BinaryIO, limit: int) -> int:
    """Return the offset after the last newline before `limit`, or `limit` itself if no newline is near it."""
    start = file.seek(max(0, limit - _BLOCK_BYTES))
    newline = file.read(limit - start).rfind(b"\n")
    return limit if newline == -1 else start + newline + 1


def write_scalars(
    folder: Path, progress: Sequence[Progress], validation: Sequence[Validated], test_metrics: Mapping[str, float]
) -> None:
    """Write a run's curves for `tensorboard --logdir runs`. The step is the number of examples trained."""
    import tensorflow as tf  # a trainer that runs a script never imports it

    writer = tf.summary.create_file_writer(str(folder))
    # tf.summary.scalar needs the tensorboard package. tf.summary.write with this metadata does not.
    metadata = tf.compat.v1.SummaryMetadata(plugin_data={"plugin_name": "scalars"}).SerializeToString()

    def write(tag: str, value: float | None, step: int) -> None:
        if value is not None:
            tf.summary.write(tag, tf.constant(value, tf.float32), step, metadata)

    with writer.as_default():
        previous = None
        for point in progress:
            write("train/loss", point.loss, point.examples)
            write("train/accuracy", point.accuracy, point.examples)
            if previous and point.examples > previous.examples and point.seconds > previous.seconds:
                rate = (point.examples - previous.examples) / (point.seconds - previous.seconds)
                write("train/examples_per_second", rate, point.examples)
            previous = point
        for epoch in validation:
            for name, value in epoch.scores.items():
                write(f"validation/{name}", value, epoch.examples)
        last_step = progress[-1].examples if progress else 0
        for name, value in test_metrics.items():
            write(f"test/{name}", value, last_step)
    writer.close()
