"""Running graphs.py's graphs on the cluster.

Each worker has a session of its own, over a cluster of the trainer, the ps tasks and that worker alone. That
is what lets workers come and go. All sessions have the trainer as their master: two masters would evict each
other, and with a ps as master its death would show only as a timeout.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrig.common.checkpoint import Arrays
from tfrig.common.job import Address
from tfrig.common.protocol import Launch, endpoint
from tfrig.common.timeline import OpCost
from tfrig_ps.server import start_server
from tfrig_trainer.graphs import (
    PROGRESS_UNIT,
    PS_JOB,
    TRAINER_JOB,
    WORKER_JOB,
    Names,
    Outcome,
    StoreGraph,
    WorkerGraph,
)
from tfrig_trainer.step import Step
from tfrig_trainer.stretch_graph import StretchGraph

Order = NDArray[np.int32]  # a chunk as a worker gets it

#: The data goes over in pieces, because a message is copied several times on its way.
PIECE_BYTES = 4 << 20
#: Failures that say nothing about the model: a node or a connection went away.
CONNECTION_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.FailedPreconditionError,
    tf.errors.InternalError,
    tf.errors.UnavailableError,
    tf.errors.UnknownError,
)


class _Session(tf.compat.v1.Session):
    """Closing a session that has a lost node can block for minutes, so it must never happen by surprise."""

    def end(self, clear: Any) -> None:
        try:
            self.run(clear)
        finally:
            self.close()

    def __del__(self) -> None:
        """TensorFlow's own closes it, on whichever thread happens to drop the last reference."""
        if self._closed:
            super().__del__()


class Master:
    """The trainer's own server, which coordinates every session."""

    def __init__(self, host: str, port: int) -> None:
        self.endpoint = endpoint(host, port)
        self._server = start_server(Launch(cluster={"master": {0: self.endpoint}}, job="master"), port)

    def session(self, graph: Any, ps: Sequence[Address], workers: Sequence[Address] = ()) -> Any:
        jobs = {
            TRAINER_JOB: [self.endpoint],
            PS_JOB: [endpoint(task.host, task.port) for task in ps],
            WORKER_JOB: [endpoint(task.host, task.port) for task in workers],
        }
        cluster = tf.train.ClusterSpec({job: tasks for job, tasks in jobs.items() if tasks})
        # Soft placement moves only the ops that have no GPU kernel. WorkerSession checks that the GPU is there.
        config = tf.compat.v1.ConfigProto(cluster_def=cluster.as_cluster_def(), allow_soft_placement=True)
        config.experimental.share_session_state_in_clusterspec_propagation = True
        return _Session(f"grpc://{self.endpoint}", graph, config)


class StoreSession:
    """The weights on the ps tasks."""

    def __init__(self, master: Master, names: Names, ps: Sequence[Address], weights: Arrays) -> None:
        self._layout = names.layout
        self._graph = graph = StoreGraph(names)
        self._session = master.session(graph.graph, ps)
        shards = names.layout.split(weights)
        for task, values in enumerate(graph.values):
            self._session.run(graph.write[task], {v: parts[task] for v, parts in zip(values, shards, strict=True)})
        self._commit = self._session.make_callable(graph.commit, [graph.commits])

    def commit(self, shares_by_key: Sequence[tuple[int, float]]) -> None:
        self._commit(np.array(shares_by_key, np.float64))

    def replace(self, key: int) -> None:
        """Commit a stretch: what it staged becomes the weights."""
        self._session.run(self._graph.replace, {self._graph.key: key})

    def discard(self, key: int) -> None:
        self._session.run(self._graph.discard, {self._graph.key: key})

    def read(self) -> Arrays:
        by_task = self._session.run(self._graph.read)
        return self._layout.join([list(parts) for parts in zip(*by_task, strict=True)])

    def close(self) -> None:
        self._session.end(self._graph.clear)


class WorkerSession:
    def __init__(self, master: Master, graph: WorkerGraph, ps: Sequence[Address], worker: Address) -> None:
        self._graph = graph
        self._session = master.session(graph.graph, ps, [worker])
        self._train = self._session.make_callable([graph.outcome, *graph.stage], [graph.order, graph.key])

    def has_gpu(self) -> bool:
        return any(WORKER_JOB in d.name and d.device_type == "GPU" for d in self._session.list_devices())

    def send_data(self, step: Step, stream_offset: float) -> None:
        graph, arrays = self._graph, [array for _, array in step.data]
        if not arrays:
            self._session.run(graph.open_stream, {graph.skipped: int(stream_offset * len(step.train))})
            return
        count = len(arrays[0])
        self._session.run(graph.allocate_data, {graph.row_count: count})
        rows = max(1, PIECE_BYTES // sum(array[:1].nbytes for array in arrays))
        for start in range(0, count, rows):
            feeds = {piece: array[start : start + rows] for piece, array in zip(graph.rows, arrays, strict=True)}
            feeds[graph.row_indexes] = np.arange(start, min(count, start + rows), dtype=np.int32)
            self._session.run(graph.write_rows, feeds)

    def write_state(self, values: Arrays) -> None:
        self._session.run(self._graph.write_state, dict(zip(self._graph.state_values, values, strict=True)))

    def read_optimizer(self) -> Arrays:
        return [np.asarray(value) for value in self._session.run(self._graph.read_optimizer)]

    def train(self, key: int, order: Order) -> Outcome:
        """Pull the weights, train on a chunk and stage the change under ``key``."""
        return Outcome(*self._train(order, key)[0].tolist())

    def trace(self, key: int, order: Order, tasks: dict[str, str]) -> list[OpCost]:
        """Train on a chunk, stage the change under ``key``, and say which of ``tasks`` ran which ops."""
        graph, metadata = self._graph, tf.compat.v1.RunMetadata()
        options = tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.FULL_TRACE)
        feeds = {graph.order: order, graph.key: key}
        self._session.run([graph.outcome, *graph.stage], feeds, options, metadata)
        return op_costs(metadata, tasks)

    def close(self) -> None:
        self._session.end(self._graph.clear)


class StretchSession:
    """All the workers at once."""

    def __init__(
        self, master: Master, graph: StretchGraph, ps: Sequence[Address], workers: Sequence[Address], key: int
    ) -> None:
        """The first call is slow, so it is made here, with no chunks. It stages the weights under ``key``."""
        self._graph = graph
        self._session = master.session(graph.graph, ps, workers)
        self._session.run(graph.clear_older)
        self.train(key, [], [])

    def train(self, key: int, orders: Sequence[Order], shares: Sequence[float]) -> list[Outcome]:
        """Train on these chunks, stage the resulting weights under ``key``, and say what each worker did."""
        graph = self._graph
        feeds = {
            graph.orders: np.concatenate([np.empty(0, np.int32), *orders]),
            graph.bounds: np.cumsum([0, *map(len, orders)]),
            graph.shares: shares,
            graph.key: key,
        }
        return [Outcome(*outcome.tolist()) for outcome in self._session.run([graph.outcomes, graph.stage], feeds)[0]]

    def close(self, clear: bool) -> None:
        """This also cancels a call that is still going on."""
        if clear:
            self._session.end(self._graph.clear)
        else:
            self._session.close()


def make_order(indexes: NDArray[np.int32], seed: int = 0, progress: float = 0) -> Order:
    return np.concatenate([np.array([seed, round(progress / PROGRESS_UNIT)], np.int32), indexes])


def op_costs(metadata: Any, tasks: dict[str, str]) -> list[OpCost]:
    """A traced call's ops by task and type. ``tasks`` maps "job/index" to a node's name."""
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for device in metadata.step_stats.dev_stats:
        spec = tf.DeviceSpec.from_string(device.device.partition("/device:")[0])
        if task := tasks.get(f"{spec.job}/{spec.task}"):
            for node in device.node_stats:
                if op := node.timeline_label.partition(" = ")[2].partition("(")[0]:
                    seconds[task, op].append((node.op_end_rel_micros - node.op_start_rel_micros) * 1e-6)
    costs = [OpCost(task=task, op=op, count=len(s), seconds=sum(s)) for (task, op), s in seconds.items()]
    return sorted(costs, key=lambda cost: -cost.seconds)
