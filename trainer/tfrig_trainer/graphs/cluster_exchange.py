"""The training loop's Exchange on a real cluster, which runs this package's graphs in sessions."""

import itertools
import math
import time
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfrig.common.checkpoint import Arrays
from tfrig.common.errors import TfrigError
from tfrig.common.job import Address
from tfrig.common.protocol import endpoint
from tfrig_trainer.graphs.local_steps import Step
from tfrig_trainer.graphs.primitives import PS_JOB, WORKER_JOB, Session
from tfrig_trainer.graphs.ps import PsGraph, ShardOps, Shards
from tfrig_trainer.graphs.sparse import TableStore
from tfrig_trainer.graphs.worker import FIGURES, WorkerConnection, WorkerGraph, encode_request, op_costs
from tfrig_trainer.models.dataset_stream import Stream
from tfrig_trainer.nodes.call_thread import CallThread
from tfrig_trainer.nodes.directory import NodeDirectory, ServerPool
from tfrig_trainer.nodes.node_client import POLL_SECONDS, Cause, NodeClient, NodeLoss, describe_error
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.training.exchange import Attempt, ChunkStats, PsLost

T = TypeVar("T")
#: A ps whose heartbeat goes on while a call to it takes this long counts as lost all the same.
PS_CALL_SECONDS = 300.0
#: Each connection to a worker gets an index of its own, since an abandoned one may yet open its session.
_task_indexes = itertools.count()


class ClusterExchange:
    """An Exchange over TensorFlow sessions, in which no call outlasts the loss of a ps.

    ``holders`` are the servers with the shards: those of ``ps``, or else one in the trainer. The
    Exchange protocol describes the public methods.
    """

    def __init__(
        self,
        seed: int,
        step: Step,
        shards: ShardOps,
        directory: NodeDirectory,
        servers: ServerPool,
        recorder: Recorder,
        ps: Sequence[NodeClient],
        holders: Sequence[Address],
    ) -> None:
        self._seed = seed
        self._step = step
        self._ps = ps
        self._holders = holders
        self._ps_addresses = [endpoint(holder.host, holder.port) for holder in holders]
        self._directory = directory
        self._servers = servers
        self._recorder = recorder
        self._shards = shards
        self._graph = PsGraph(self._shards)
        self._ps_thread = CallThread()
        self._tables: TableStore | None = None
        if self._shards.rows:
            self._tables = TableStore(self._shards.rows, self._graph.graph, self._run_on_ps)
        self._session: Session
        self._worker_graphs: dict[bool, WorkerGraph] = {}  # by whether the worker has a GPU
        self._connections: dict[NodeClient, WorkerConnection] = {}
        self._keys = itertools.count()
        self._calls: dict[Attempt, tuple[int, Future[Any]]] = {}  # with the key that each stages under
        self._unwanted: dict[int, Future[Any]] = {}  # by key: calls whose change must be dropped, if they stage one
        self._had_momentum: bool | None = None  # in the last commit since the weights were stored
        self.reads_in_order = isinstance(step.train, Stream)
        self.is_slow_to_seek = isinstance(step.train, Stream) and step.train.is_slow_to_seek
        self._sent = {index: step.state[index].numpy() for index in step.editable}

    # Training, and reading and writing the weights.

    def submit(self, attempt: Attempt) -> Future[ChunkStats]:
        for unwanted in [key for key, call in self._unwanted.items() if call.done()]:
            self._drop(unwanted)
        key = next(self._keys)
        started = time.monotonic()
        connection = self._connections[attempt.worker]
        chunk, _, progress, scaling = attempt.request
        request = encode_request(self._step.train.indexes(self._seed, chunk), chunk.seed(self._seed), progress, scaling)

        def pull_step_and_stage() -> ChunkStats:
            connection.seek(chunk)
            figures = connection.train(request, key)
            return self._stats(figures, time.monotonic() - started)

        call = connection.call(pull_step_and_stage)
        self._calls[attempt] = key, call
        return call

    def commit(self, attempts: Sequence[Attempt]) -> None:
        graph = self._graph
        rows = []
        for attempt in attempts:
            key, _ = self._calls.pop(attempt)
            rows.append([key, *attempt.request.scaling.coefficients(attempt.request.share)])
        commits = np.array(rows, np.float64)
        has_momentum = any(attempt.request.scaling.outer_momentum for attempt in attempts)
        if has_momentum != self._had_momentum:
            self._run_on_ps(graph.allocate_velocity if has_momentum else graph.free_velocity)
            self._had_momentum = has_momentum
        if has_momentum:
            commit = graph.commit_with_momentum if len(rows) > 1 else graph.commit_one_with_momentum
        else:
            commit = graph.commit if len(rows) > 1 else graph.commit_one
        if self._tables:
            # The tables need a call for each change. The first shares its round trip with the vectors' commit.
            (first, first_feeds), *others = self._tables.begin_commit(commits)
            calls = [([commit, first], first_feeds | {graph.commits: commits})]
            calls += [([target], feeds) for target, feeds in others]
        else:
            calls = [([commit], {graph.commits: commits})]
        for targets, feeds in calls:
            self._await_ps(self._ps_thread.submit(partial(self._session.run_directly, targets, feeds)))

    def discard(self, attempt: Attempt) -> None:
        key, call = self._calls.pop(attempt)
        self._unwanted[key] = call
        self._drop(key)

    def read(self) -> Arrays:
        shards = self._read_shards(self._graph.read)
        return self._step.layout.join(shards, self._tables.read() if self._tables else ())

    def read_velocity(self) -> Arrays:
        vectors = [np.concatenate(parts) for parts in self._read_shards(self._graph.read_velocity)]
        if self._tables and self._tables.has_velocity:
            return vectors + self._tables.read_velocity()
        return vectors if any(vector.size for vector in vectors) else []

    def write(self, weights: Arrays, velocity: Arrays) -> None:
        starting = [self._servers.take(node, []) for node in self._ps]
        for _, server in starting:
            self._await_ps(server)
        self._session = Session(self._graph.graph, self._ps_addresses)
        self._store(weights, velocity)

    def replace_weights(self, weights: Arrays) -> None:
        self._store(weights, self.read_velocity())

    def send_edited_variables(self) -> None:
        now = {index: self._step.state[index].numpy() for index in self._sent}
        edited = {index: value for index, value in now.items() if not np.array_equal(value, self._sent[index])}
        self._sent = now
        if edited:  # if this fails for a worker, so does its next chunk
            for connection in self._connections.values():
                connection.call(partial(connection.write_variables, edited))

    def _read_shards(self, fetches: Shards) -> list[Arrays]:
        """Fetch shards, and return them by vector. Each task has its own call, as all pass through the first ps."""
        by_task = [self._run_on_ps(of_task) for of_task in fetches]
        return [list(parts) for parts in zip(*by_task, strict=True)]

    def _store(self, weights: Arrays, velocity: Arrays) -> None:
        self._had_momentum = None
        shards = [*self._step.layout.split(weights), *self._step.layout.split_velocity(velocity)]
        for task, values in enumerate(self._graph.values):
            self._run_on_ps(self._graph.write[task], {v: parts[task] for v, parts in zip(values, shards, strict=True)})
        if self._tables:
            self._tables.write(weights, velocity)

    # Managing the workers.

    def connect(self, worker: NodeClient, optimizer: Arrays | None) -> Future[None]:
        gpu_slot, server = self._servers.take(
            worker, [connection.gpu_slot for connection in self._connections.values()]
        )
        gpu = gpu_slot is not None
        if gpu not in self._worker_graphs:
            self._worker_graphs[gpu] = WorkerGraph(self._shards, self._step, gpu)
        connection = WorkerConnection(worker.address.name, self._worker_graphs[gpu], gpu_slot)
        self._connections[worker] = connection
        task = next(_task_indexes)
        is_traced = len(self._connections) == 1  # one worker's ops stand for all
        key = next(self._keys)  # the warm-up stages a change, which is not wanted

        def set_up() -> None:
            server.result()
            address = endpoint(worker.address.host, worker.address.port)
            session = Session(connection.graph.graph, self._ps_addresses, (task, address))
            trace = connection.set_up(session, optimizer or [], key, trace=is_traced)
            tasks = {f"{PS_JOB}/{index}": holder.name for index, holder in enumerate(self._holders)}
            tasks[f"{WORKER_JOB}/{task}"] = worker.address.name
            self._recorder.timeline.ops = op_costs(trace, tasks) or self._recorder.timeline.ops

        self._unwanted[key] = connection.call(set_up)
        return self._unwanted[key]

    def disconnect(self, worker: NodeClient) -> None:
        self._connections.pop(worker).close()

    def read_optimizer(self, worker: NodeClient) -> Future[Arrays]:
        connection = self._connections[worker]
        return connection.call(connection.read_optimizer)

    def wait(self, calls: Collection[Future[Any]], seconds: float) -> None:
        if calls:
            wait(calls, seconds, FIRST_COMPLETED)
        else:
            time.sleep(seconds)
        for node in self._ps:
            if loss := node.failure():
                raise PsLost(node.address.name, loss)

    def close(self) -> None:
        closing = [connection.close() for connection in self._connections.values()]
        clear = [self._graph.clear, self._tables.clear if self._tables else []]
        closing.append(self._ps_thread.submit(lambda: self._session.end(clear)))
        self._ps_thread.close()
        if self._directory.has_plain_servers:  # they live on, and should keep nothing of ours
            wait(closing, timeout=5)

    def _stats(self, figures: Any, call_seconds: float) -> ChunkStats:
        examples, loss, correct, seconds, waited = figures[:FIGURES].tolist()
        known_loss = loss if self._step.loss_names or not math.isfinite(loss) else None
        known_correct = correct if self._step.counts_correct else None
        log_sums = figures[FIGURES:] if self._step.logs else None
        return ChunkStats(int(examples), known_loss, known_correct, seconds, call_seconds, waited, log_sums)

    def _drop(self, key: int) -> None:
        """Drop the change staged under a key. A call that is still running can stage later, so its key is kept."""
        if self._unwanted[key].done():
            del self._unwanted[key]
        self._run_on_ps(self._graph.discard, {self._graph.key: key})

    def _run_on_ps(self, fetches: Any, feeds: dict[Any, Any] | None = None) -> Any:
        return self._await_ps(self._ps_thread.submit(lambda: self._session.run(fetches, feeds)))

    def _await_ps(self, call: Future[T]) -> T:
        """Return the result of a call to the ps tasks. Raises PsLost if it fails or hangs, or if a ps dies."""
        deadline = time.monotonic() + PS_CALL_SECONDS
        while not wait([call], timeout=0.1).done:
            self.wait([], 0)
            if time.monotonic() > deadline:
                raise PsLost(None, NodeLoss(Cause.CALL_STUCK, f"a call to it took more than {PS_CALL_SECONDS:.0f} s"))
        try:
            return call.result()
        except (tf.errors.OpError, TfrigError) as error:
            self.wait([], 2 * POLL_SECONDS)  # until the heartbeats can say which ps it was, and why
            raise PsLost(None, NodeLoss(Cause.CALL_FAILED, describe_error(error))) from error
