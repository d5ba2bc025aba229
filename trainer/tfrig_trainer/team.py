"""The workers that are training now. Nodes that appear are made ready, and lost ones are dropped."""

import itertools
import time
from collections import Counter
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from tfrig.common.checkpoint import Arrays
from tfrig.common.cpuset import format_cpus
from tfrig.common.errors import InputError, TfrigError
from tfrig.common.record import name_order
from tfrig_trainer.fleet import Fleet
from tfrig_trainer.graphs import PS_JOB, TRAINER_JOB, WORKER_JOB, WorkerGraph
from tfrig_trainer.lane import Lane
from tfrig_trainer.member import POLL_SECONDS, Member, Unreachable
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.servers import Servers
from tfrig_trainer.sessions import CONNECTION_ERRORS, WorkerSession, make_order
from tfrig_trainer.step import Step
from tfrig_trainer.store import Store

#: How long a run waits with no worker before it fails.
NO_WORKER_SECONDS = 45.0
#: A worker that fails this often in a row, with its node still answering, is given up.
MAX_FAILURES = 4
#: A call that has taken this long, and several times as long as the worker's last, is stuck if the node is idle.
STALL_SECONDS = 60.0
IDLE_CPUS = 0.05
#: For each step of a call to a worker, however busy it is.
STEP_LIMIT_SECONDS = 3600.0


@dataclass(eq=False)
class Worker:
    member: Member
    gpu_slot: int | None
    cpus: list[int] | None  # when its server started
    lane: Lane = field(default_factory=Lane)
    joining: Future[int] | None = None  # gives the key of its warm-up's change
    session: WorkerSession | None = None
    busy: bool = True
    busy_since: float = 0.0
    steps: int = 1  # of its latest chunk
    call_seconds: float = 0.0  # of its last call
    error: str | None = None
    failed_at: float = 0.0
    idle_since: float = 0.0
    step_seconds: float | None = None
    exchange_seconds: float = 0.0

    @property
    def name(self) -> str:
        return self.member.address.name


class Team:
    def __init__(
        self, fleet: Fleet, store: Store, step: Step, batch_size: int, recorder: Recorder, servers: Servers
    ) -> None:
        self.ready: list[Worker] = []
        self.keys = itertools.count()  # every attempt at a chunk has a key of its own
        self._joins = itertools.count()
        self._fleet = fleet
        self._store = store
        self._step = step
        self._recorder = recorder
        self._servers = servers
        batch = np.arange(min(batch_size, len(step.train)), dtype=np.int32)
        self._warm_up = make_order(batch)
        self._traced = make_order(batch[1:] if len(batch) > 1 else batch)  # a short batch, which XLA does not hide
        self._graphs: dict[bool, WorkerGraph] = {}
        self._workers: dict[Member, Worker] = {}
        self._optimizers: list[Arrays] = []
        self._failures: Counter[Member] = Counter()
        self._last_failure = "none has answered"
        self._deserted_since: float | None = None
        self._started = False

    def start(self, optimizers: list[Arrays]) -> None:
        """Make the present workers ready. ``optimizers`` is restored exactly if it has one state for each."""
        self._optimizers = optimizers
        members = self._fleet.alive("worker")
        for rank, member in enumerate(members):
            self._join(member, optimizers[rank] if len(optimizers) == len(members) else None)
        while not self.ready or any(worker.joining for worker in self._workers.values()):
            self._recorder.channel.check_stop()
            time.sleep(0.01)
            self.update()
        self._started = True

    def update(self) -> None:
        """Follow the fleet. A worker that is no longer in ``ready`` afterwards will return nothing more."""
        self._store.check()
        for worker in list(self._workers.values()):
            self._review(worker)
        alive = self._fleet.alive("worker")
        for member in alive:
            if member not in self._workers and self._failures[member] < MAX_FAILURES:
                self._join(member, None)
        usable = [worker for worker in self._workers.values() if not worker.joining and not worker.error]
        self.ready = sorted(usable, key=lambda worker: name_order(worker.name))
        self._check_not_deserted(all_given_up=bool(alive))

    def fail(self, worker: Worker, error: BaseException) -> None:
        """Take a worker out after a failed call, unless the fault lies with the model."""
        if not isinstance(error, (*CONNECTION_ERRORS, Unreachable)):
            self._store.check()
            raise _model_error(worker, error)
        worker.error = str(error).strip().partition("\n")[0][:300]
        worker.failed_at, worker.joining = time.monotonic(), None
        self.ready = [other for other in self.ready if other is not worker]

    def succeed(self, worker: Worker) -> None:
        self._failures.pop(worker.member, None)

    def request_optimizers(self) -> dict[Worker, Future[Arrays]]:
        """Have each worker hand over its optimizer's state, after any chunk that it has."""
        return {worker: worker.lane.submit(worker.session.read_optimizer) for worker in self.ready if worker.session}

    def collect_optimizers(self, reads: dict[Worker, Future[Arrays]], wait_seconds: float) -> list[Arrays]:
        """The states that arrive in time. A worker that joins later starts from the first of them."""
        deadline = time.monotonic() + wait_seconds
        for worker, read in reads.items():
            while not (read.done() or worker.member.failure() or time.monotonic() > deadline):
                wait([read], timeout=0.1)
                self._store.check()
        states = [read.result() for read in reads.values() if read.done() and not read.exception()]
        self._optimizers = states or self._optimizers
        return self._optimizers

    def close(self) -> list[Future[None]]:
        return [self._remove(worker) for worker in list(self._workers.values())]

    def _review(self, worker: Worker) -> None:
        if worker.joining and worker.joining.done():
            if error := worker.joining.exception():
                self.fail(worker, error)
            else:
                self._admit(worker, worker.joining.result())
        # Until a joining worker has its new server, the failure that its node reports is the old one's.
        reason = worker.member.lost if worker.joining else worker.member.failure()
        # After a failed call, the heartbeats get time to name the cause, which may be a ps.
        if not reason and worker.error and time.monotonic() - worker.failed_at > 3 * POLL_SECONDS:
            reason = f"a call to it failed ({worker.error})"
        if not reason and self._is_stuck(worker):
            reason = f"a call to it made no progress in {self._recorder.now() - worker.busy_since:.0f} s"
        if reason:
            self._drop(worker, reason)
        elif not worker.busy and not worker.error and worker.member.cpus != worker.cpus:
            self._remove(worker)  # and join again, with thread pools to suit the new CPU set

    def _is_stuck(self, worker: Worker) -> bool:
        """Its agent answers, but its server does not get on. A slow step is no such case, since it uses the CPU."""
        seconds = self._recorder.now() - worker.busy_since
        if not worker.busy or seconds < (5 * STALL_SECONDS if worker.joining else STALL_SECONDS):
            return False
        cpus = self._recorder.recent_cpu_use(worker.name, STALL_SECONDS)
        idle = worker.gpu_slot is None and cpus is not None and cpus < IDLE_CPUS
        return seconds > STEP_LIMIT_SECONDS * worker.steps or (idle and seconds > 5 * worker.call_seconds)

    def _admit(self, worker: Worker, warm_up_key: int) -> None:
        self._store.discard(warm_up_key)
        worker.joining, worker.busy, worker.idle_since = None, False, self._recorder.now()
        worker.call_seconds = worker.idle_since - worker.busy_since
        node = self._recorder.node(worker.name, "worker")
        node.examples = node.examples or 0
        if self._started:
            where = f" on CPU {format_cpus(worker.cpus)}" if worker.cpus else ""
            self._recorder.event("worker-joined", worker.name, f"{worker.name} joined the run{where}.")

    def _drop(self, worker: Worker, reason: str) -> None:
        self._remove(worker)
        self._last_failure = f"{worker.name} was lost: {reason}"
        kind = "out-of-memory" if "out of memory" in reason else "worker-lost"
        self._failures[worker.member] += 1
        given_up = self._failures[worker.member] >= MAX_FAILURES
        ending = f" It has failed {MAX_FAILURES} times in a row, and is given up." if given_up else ""
        self._recorder.event(kind, worker.name, f"{self._last_failure}.{ending}")

    def _remove(self, worker: Worker) -> Future[None]:
        del self._workers[worker.member]

        def close() -> None:
            with suppress(Exception):  # with a lost worker, this blocks and then raises
                if worker.session:
                    worker.session.close()

        closed = worker.lane.submit(close)
        worker.lane.close()
        return closed

    def _check_not_deserted(self, all_given_up: bool) -> None:
        if self._workers:
            self._deserted_since = None
            return
        if self._deserted_since is None and not all_given_up:
            self._deserted_since = time.monotonic()
            self._recorder.event("no-workers", None, f"No worker is left. Waiting {NO_WORKER_SECONDS:.0f} s for one.")
        if all_given_up or time.monotonic() - (self._deserted_since or 0) > NO_WORKER_SECONDS:
            advice = "Raise mem_limit for worker" if "out of memory" in self._last_failure else "Start one again"
            raise TfrigError(f"No worker is left: {self._last_failure}. {advice}; the run's folder has the logs.")

    def _join(self, member: Member, optimizer: Arrays | None) -> None:
        gpu_slot, server = self._servers.take(member, [worker.gpu_slot for worker in self._workers.values()])
        gpu = gpu_slot is not None
        if gpu not in self._graphs:
            self._graphs[gpu] = WorkerGraph(self._store.names, self._step, gpu)
        graph = self._graphs[gpu]
        state = [variable.numpy() for variable in graph.state]
        if optimizer or self._optimizers:
            state[: len(self._step.optimizer)] = optimizer or self._optimizers[0]
        # Where in a streamed data set it starts, as a share: the first workers evenly apart and as far on as the
        # run is, and later ones between them.
        turn, rank = divmod(next(self._joins), self._fleet.nodes.workers)
        epochs_done = self._recorder.done_examples / len(self._step.train)
        offset = (rank + turn * 0.618 + epochs_done) / self._fleet.nodes.workers % 1
        worker = self._workers[member] = Worker(member, gpu_slot, member.cpus, busy_since=self._recorder.now())
        key, traced = next(self.keys), len(self._workers) == 1 and not self._started

        def connect() -> int:
            server.result()
            session = worker.session = WorkerSession(self._store.master, graph, self._store.addresses, member.address)
            if gpu and not session.has_gpu():
                raise InputError(
                    f"{worker.name} was given a GPU, and its TensorFlow does not see one. "
                    "Check the driver with nvidia-smi, and see that node's log in the run's folder."
                )
            session.send_data(self._step, offset)
            # The first call is slow, as TensorFlow optimises the graph. Its change is thrown away.
            session.write_state(state)
            session.train(key, self._warm_up)
            if traced:
                self._store.discard(key)
                self._recorder.timeline.ops = session.trace(key, self._traced, self._task_names(worker))
            session.write_state(state)
            return key

        worker.joining = worker.lane.submit(connect)

    def _task_names(self, worker: Worker) -> dict[str, str]:
        names = {f"{PS_JOB}/{task}": address.name for task, address in enumerate(self._store.addresses)}
        return names | {f"{WORKER_JOB}/0": worker.name, f"{TRAINER_JOB}/0": self._fleet.nodes.trainer_name}


def _model_error(worker: Worker, error: BaseException) -> BaseException:
    message = getattr(error, "message", None)
    if not isinstance(message, str):
        return error
    # TensorFlow puts a Python stack before what went wrong, and gRPC's details after it.
    lines = [line.strip() for line in message.partition("Additional GRPC")[0].splitlines()]
    cause = [line for line in lines if line and not line.startswith(("File ", "Detected at", "[[", "Node:", "From /"))]
    return TfrigError(f"The training step failed on {worker.name}: {' '.join(cause)[:600]} Check the model and data.")
