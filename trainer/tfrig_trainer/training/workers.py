"""The workers of a run: connecting those that appear, dropping those that are lost, and timing their chunks."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from tfrig.common.checkpoint import Arrays
from tfrig.common.cpuset import format_cpus
from tfrig.common.errors import TfrigError
from tfrig.common.job import TrainSettings
from tfrig.common.result import name_order
from tfrig_trainer.nodes.directory import NodeDirectory
from tfrig_trainer.nodes.node_client import POLL_SECONDS, Cause, NodeClient, NodeLoss
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.training.exchange import CallFailed, ChunkStats, Exchange
from tfrig_trainer.training.ledger import Ledger
from tfrig_trainer.training.outer_optimizer import OuterOptimizer

#: A worker that fails this often in a row, with its node still answering, is given up.
MAX_FAILURES = 4
#: The time limit for each step of a call to a worker, however busy it is.
STEP_LIMIT_SECONDS = 3600.0
#: The quickest of this many exchanges counts, so that a checkpoint or a busy moment lengthens no chunk.
EXCHANGES_KEPT = 3
#: A worker's first chunk only shows how long its steps take.
FIRST_STEPS = 4


@dataclass
class _Worker:
    cpus: list[int] | None  # when its server started
    connecting: Future[None] | None
    call_since: float | None  # None while it is idle
    is_restart: bool = False  # whether it replaces a server of the same node, after a change of CPUs
    call_steps: int = 1
    last_call_seconds: float = 0.0
    handing_over: Future[Arrays] | None = None  # its optimizer's state, for the server that replaces this one
    failure: tuple[NodeLoss, float] | None = None  # why its last call failed, and when


class WorkerPool:
    """The workers that are training now, and the state of each one's connection."""

    def __init__(
        self,
        directory: NodeDirectory,
        exchange: Exchange,
        ledger: Ledger,
        recorder: Recorder,
        expected: Sequence[NodeClient],
    ) -> None:
        """Start with no connections. An ``expected`` node joins silently, and is reported as lost if it is gone."""
        self._directory = directory
        self._timeouts = directory.nodes.timeouts
        self._exchange = exchange
        self._ledger = ledger
        self._recorder = recorder
        self._workers: dict[NodeClient, _Worker] = {}  # in the order of their names
        self._expected = dict.fromkeys(expected)
        self._optimizers: list[Arrays] = []
        self._failures: Counter[NodeClient] = Counter()
        self._last_loss = "none has answered", Cause.NO_ANSWER
        self._empty_since: float | None = None

    @property
    def nodes(self) -> list[NodeClient]:
        """The workers that have not been reported as lost, connected or not."""
        return list(self._expected | dict.fromkeys(self._workers))

    @property
    def ready(self) -> list[NodeClient]:
        """The workers that are connected and healthy, in the order of their names."""
        return [node for node, w in self._workers.items() if not (w.connecting or w.handing_over or w.failure)]

    @property
    def idle(self) -> list[NodeClient]:
        """The ready workers that have no call in flight."""
        return [node for node in self.ready if self._workers[node].call_since is None]

    def start(self, optimizers: list[Arrays], check_stop: Callable[[], None]) -> None:
        """Connect the workers. ``optimizers`` is restored exactly if it has one state for each."""
        self._optimizers = optimizers
        alive = self._directory.alive("worker")
        for node in self.nodes:
            if node.lost and node not in alive:
                self._report(node, node.lost)
        for rank, node in enumerate(alive):
            self._connect(node, optimizers[rank] if len(optimizers) == len(alive) else None)
        while not self.ready or len(self.ready) < len(self._workers):
            check_stop()
            self._exchange.wait([], 0.01)
            self.update()

    def update(self) -> None:
        """Connect new workers and drop lost ones. The call of a worker that is then not ready will never count."""
        self._exchange.wait([], 0)  # a lost ps fails the workers' calls too, so it has to be noticed first
        for node, worker in list(self._workers.items()):
            self._update_worker(node, worker)
        alive = self._directory.alive("worker")
        for node in alive:
            if node not in self._workers and self._failures[node] < MAX_FAILURES:
                self._connect(node, None)
        self._check_any_left(all_given_up=bool(alive))

    def restart_repinned(self) -> None:
        """Restart each idle worker whose CPU set has changed, so that its thread pools suit. It keeps its optimizer.

        One with a GPU keeps its server: under systemd, the change can close the GPU to the node's new processes.
        """
        for node in self.idle:
            if node.cpus != self._workers[node].cpus and not node.uses_gpu:
                self._workers[node].handing_over = self._exchange.read_optimizer(node)
                self.begin_call(node, 1)

    def begin_call(self, node: NodeClient, steps: int) -> None:
        worker = self._workers[node]
        worker.call_since = self._recorder.now()
        worker.call_steps = steps

    def end_call(self, node: NodeClient) -> None:
        worker = self._workers.get(node)
        if worker and worker.call_since is not None and not worker.connecting:
            worker.last_call_seconds = self._recorder.now() - worker.call_since
            worker.call_since = None

    def fail(self, node: NodeClient, failure: CallFailed) -> None:
        """Stop using a worker. It is reported only after the heartbeats could name a better cause, such as a ps."""
        worker = self._workers[node]
        worker.connecting = None
        worker.handing_over = None
        worker.failure = NodeLoss(Cause.CALL_FAILED, f"a call to it failed ({failure})"), self._recorder.now()

    def succeed(self, node: NodeClient) -> None:
        """Reset a worker's count of failures in a row."""
        self._failures.pop(node, None)

    def start_newcomers_from(self, optimizers: list[Arrays]) -> None:
        """Set the optimizer states, the first of which goes to any worker that joins later."""
        self._optimizers = optimizers

    def _update_worker(self, node: NodeClient, worker: _Worker) -> None:
        """Finish a worker's connection or restart, and drop it if it is lost."""
        try:
            if worker.connecting and worker.connecting.done():
                worker.connecting.result()
                self._admit(node, worker)
            elif worker.handing_over and worker.handing_over.done():
                optimizer = worker.handing_over.result()
                self._exchange.disconnect(node)
                self._connect(node, optimizer)
                self._workers[node].is_restart = True
                return
        except CallFailed as failure:
            self.fail(node, failure)
        if loss := node.failure() or self._loss_by_call(node, worker):
            del self._workers[node]
            self._exchange.disconnect(node)
            self._report(node, loss)

    def _loss_by_call(self, node: NodeClient, worker: _Worker) -> NodeLoss | None:
        """Return why the worker counts as lost, if its last call has failed or is stuck."""
        now = self._recorder.now()
        if worker.failure:
            loss, failed_at = worker.failure
            return loss if now - failed_at > 3 * POLL_SECONDS else None
        seconds = 0 if worker.call_since is None else now - worker.call_since
        stall_seconds = 5 * self._timeouts.stalled_call if worker.connecting else self._timeouts.stalled_call
        if seconds < stall_seconds:
            return None
        # A slow step uses the CPU. A server that hangs behind a live agent does not.
        hangs = seconds > 5 * worker.last_call_seconds and node.is_idle(self._timeouts.stalled_call)
        if hangs or seconds > STEP_LIMIT_SECONDS * worker.call_steps:
            return NodeLoss(Cause.CALL_STUCK, f"a call to it made no progress in {seconds:.0f} s")
        return None

    def _connect(self, node: NodeClient, optimizer: Arrays | None) -> None:
        if not optimizer:
            optimizer = self._optimizers[0] if self._optimizers else None
        connecting = self._exchange.connect(node, optimizer)
        self._workers[node] = _Worker(node.cpus, connecting, call_since=self._recorder.now())
        self._workers = dict(sorted(self._workers.items(), key=lambda entry: name_order(entry[0].address.name)))

    def _admit(self, node: NodeClient, worker: _Worker) -> None:
        name = node.address.name
        ledger = self._ledger
        worker.connecting = None
        self.end_call(node)
        ledger.credit(name, 0)
        self._recorder.set_examples(ledger.done, ledger.total, ledger.by_worker, ledger.steps)
        if node not in self._expected:
            where = f" on CPU {format_cpus(worker.cpus)}" if worker.cpus else ""
            action = "restarted" if worker.is_restart else "joined the run"
            self._recorder.event("worker-joined", name, f"{name} {action}{where}.")
        self._expected.pop(node, None)

    def _report(self, node: NodeClient, loss: NodeLoss) -> None:
        self._expected.pop(node, None)
        self._failures[node] += 1
        description = f"{node.address.name} was lost: {loss.reason}"
        self._last_loss = description, loss.cause
        given_up = self._failures[node] >= MAX_FAILURES
        ending = f" It has failed {MAX_FAILURES} times in a row, and is given up." if given_up else ""
        self._recorder.event(loss.event_kind("worker"), node.address.name, f"{description}.{ending}")

    def _check_any_left(self, all_given_up: bool) -> None:
        """Raise TfrigError if the run has had no worker for too long, or has given up on all that are alive."""
        if self._workers:
            self._empty_since = None
            return
        if self._empty_since is None and not all_given_up:
            self._empty_since = self._recorder.now()
            self._recorder.event(
                "no-workers", None, f"No worker is left. Waiting {self._timeouts.no_worker:.0f} s for one."
            )
        if all_given_up or self._recorder.now() - (self._empty_since or 0) > self._timeouts.no_worker:
            last_loss, cause = self._last_loss
            advice = "Raise mem_limit for worker" if cause is Cause.OUT_OF_MEMORY else "Start one again"
            raise TfrigError(f"No worker is left: {last_loss}. {advice}; the run's folder has the logs.")


@dataclass
class _Timing:
    idle_since: float
    step_seconds: float | None = None
    exchange_seconds: tuple[float, ...] = ()  # the latest


class WorkerTimings:
    """A record of where each worker's time goes, which sets the length of its chunks in async."""

    def __init__(self, settings: TrainSettings, recorder: Recorder) -> None:
        self._settings = settings
        self._recorder = recorder
        self._by_worker: dict[NodeClient, _Timing] = {}
        self._since_last_point: list[ChunkStats] = []
        self._has_lengthened = False

    def async_steps(self, worker: NodeClient, outer: OuterOptimizer, workers: int) -> int:
        """Return the most local steps for this worker's next chunk."""
        if self._settings.local_steps:
            return self._settings.local_steps
        timing = self._timing(worker)
        bounds = outer.chunk_bounds(workers)
        self._recorder.timeline.chunk_bounds = bounds
        if timing.step_seconds is None:
            return min(bounds.usual, FIRST_STEPS)
        exchange_seconds = min(timing.exchange_seconds)
        steps = bounds.steps(timing.step_seconds, exchange_seconds)
        if len(timing.exchange_seconds) < EXCHANGES_KEPT:
            return min(steps, bounds.usual)
        if bounds.mean_assigned(steps) > bounds.mean_assigned(bounds.usual) and not self._has_lengthened:
            self._has_lengthened = True
            self._recorder.say(
                f"Exchanging weights takes {1000 * exchange_seconds:.0f} ms, so workers will do it less often: "
                f"after up to {bounds.longest} steps."
            )
        return steps

    def longest_idle_first(self, workers: Sequence[NodeClient]) -> list[NodeClient]:
        return sorted(workers, key=lambda worker: self._timing(worker).idle_since)

    def keep_only(self, workers: Sequence[NodeClient]) -> None:
        """Forget all other workers, so that the time away of one that comes back does not count as waiting."""
        self._by_worker = {worker: self._timing(worker) for worker in workers}

    def account(self, worker: NodeClient, stats: ChunkStats, commit_seconds: float) -> None:
        """Record how long a worker spent computing, exchanging and waiting, for a chunk that is now committed."""
        now = self._recorder.now()
        seconds = max(1e-6, stats.call_seconds + commit_seconds)
        timing = self._timing(worker)
        compute = min(max(stats.compute_seconds, 1e-6), seconds)
        exchange = seconds - compute
        waiting = max(0, now - timing.idle_since - seconds)
        self._recorder.add_chunk(worker.address.name, stats.examples, compute, exchange, waiting, stats.input_seconds)
        steps = math.ceil(stats.examples / self._settings.worker_batch_size)
        exchanges = (*timing.exchange_seconds, exchange)[-EXCHANGES_KEPT:]
        self._by_worker[worker] = _Timing(now, compute / steps, exchanges)
        self._since_last_point.append(stats)

    def record_curves(self) -> None:
        """Add a point to the loss and accuracy curves, for all that was committed since the last point."""
        all_stats = self._since_last_point
        self._since_last_point = []
        if all_stats and all_stats[0].loss_sum is not None:
            examples = sum(stats.examples for stats in all_stats)
            accuracy = (
                None if all_stats[0].correct is None else sum(stats.correct or 0 for stats in all_stats) / examples
            )
            self._recorder.add_progress(sum(stats.loss_sum or 0 for stats in all_stats) / examples, accuracy)

    def _timing(self, worker: NodeClient) -> _Timing:
        return self._by_worker.setdefault(worker, _Timing(idle_since=self._recorder.now()))
