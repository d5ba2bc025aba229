"""The graph that runs on a worker, which pulls, trains and stages, and the trainer's connection to that worker."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrig.common.checkpoint import Arrays
from tfrig.common.errors import InputError, TfrigError
from tfrig.common.timeline import OpCost
from tfrig_trainer.graphs.local_steps import SCALING_SIZE, Step, encode_scaling
from tfrig_trainer.graphs.primitives import (
    WORKER_JOB,
    Session,
    assign,
    destroy,
    on_each,
    ops,
    placeholder,
    read,
    worker_device,
)
from tfrig_trainer.graphs.ps import ShardOps, Shards
from tfrig_trainer.models.dataset_stream import CALLS_PYTHON, Stream, calls_python
from tfrig_trainer.nodes.call_thread import CallThread
from tfrig_trainer.nodes.node_client import Leased, Unreachable, describe_error
from tfrig_trainer.training.exchange import CallFailed
from tfrig_trainer.training.ledger import Chunk
from tfrig_trainer.training.outer_optimizer import Scaling

log = logging.getLogger(__name__)

T = TypeVar("T")
#: The data goes over in pieces, because a message is copied several times on its way.
PIECE_BYTES = 4 << 20
#: These always mean that a node or a connection went away. Any other kind can come from a model's op as well.
CONNECTION_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)
#: A request's progress travels as a whole number of these.
PROGRESS_UNIT = 2.0**-30
#: A chunk's figures are a tensor that begins with this many sums: examples, loss, correct predictions, seconds,
#: and seconds spent waiting for input. The sums of the training logs follow, if there are any.
FIGURES = 5


def encode_request(
    indexes: NDArray[np.int32], seed: int = 0, progress: float = 0, scaling: Scaling | None = None
) -> NDArray[np.int32]:
    """Return a chunk's indexes and settings as one tensor, since each tensor that is fed costs a round trip."""
    head = [seed, round(progress / PROGRESS_UNIT), *encode_scaling(scaling or Scaling())]
    return np.concatenate([np.array(head, np.int32), indexes])


class Replica:
    """The traced model on a worker: a variable there for each of the model's, and the call that trains on a chunk."""

    def __init__(self, shards: ShardOps, step: Step, cpu: str, compute: str) -> None:
        self._shards = shards
        self._step = step
        self._cpu = cpu
        self._compute = compute
        #: The handle on the worker for each resource that was traced in the trainer, by the id of its handle there.
        self._handles: dict[int, Any] = {}
        data = [variable for variable, _ in step.data]
        for i, variable in enumerate([*data, *step.weights, *step.state]):
            is_data = i < len(data)
            # The data stays in main memory, and TensorFlow keeps int32 and strings off GPUs.
            with tf.device(cpu if is_data or variable.dtype in (tf.int32, tf.string) else compute):
                self._handles[id(variable.handle)] = shards.variable(f"local_{i}", variable.dtype, variable.shape)
        self.data = [self._on_worker(variable.handle) for variable in data]
        self.weights = [self._on_worker(variable.handle) for variable in step.weights]
        self.state = [self._on_worker(variable.handle) for variable in step.state]
        with tf.device(cpu):
            self.iterator = None
            if isinstance(step.train, Stream):
                self.iterator = ops.IteratorV2(
                    shared_name="stream", container=shards.container, **step.train.batch_layout()
                )
                self._handles[id(step.iterator)] = self.iterator
            for i, (table, _, _) in enumerate(step.lookups):
                self._handles[id(table.resource_handle)] = ops.HashTableV2(
                    key_dtype=table.key_dtype,
                    value_dtype=table.value_dtype,
                    container=shards.container,
                    shared_name=f"lookup_{i}",
                )
            self.lookups = [self._handles[id(table.resource_handle)] for table, _, _ in step.lookups]
            self._captured = [self._on_worker(tensor) for tensor in step.function.captured_inputs]

    def train(self, request: Any, pulled: Shards) -> tuple[Any, Shards, list[Any]]:
        """Build the ops that train on a request, from the pulled weights.

        Returns the figures, the change in shards, and the rows of each table followed by the changes to them.
        """
        vectors = self._shards.vectors
        function = self._step.function
        with tf.device(self._cpu):
            weights = [tf.concat(list(parts), 0) for parts in zip(*pulled, strict=True)]
            seed = request[0]
            progress = tf.cast(request[1], tf.float32) * PROGRESS_UNIT
            _, scaling, indexes = tf.split(request, [2, SCALING_SIZE, -1])
            rows, finding_seconds = self._find_rows(indexes)
            row_values = self._shards.rows.pull(rows) if self._shards.rows else []
            with tf.control_dependencies([*weights, *row_values, request]):
                started = tf.timestamp()
            with tf.control_dependencies([started]), tf.device(self._compute):
                arguments = [indexes, seed, progress, scaling, *weights, *rows, *row_values, *self._captured]
                loss, correct, waited, logs, *changes = _call(function, arguments, "steps")
            with tf.control_dependencies([loss, *changes]):
                seconds = tf.timestamp() - started
            if rows:
                seconds += finding_seconds
                if self.iterator is not None:  # the stream was read while finding the rows
                    waited = finding_seconds
            figures = tf.stack([tf.cast(x, tf.float64) for x in (tf.size(indexes), loss, correct, seconds, waited)])
            if self._step.logs:
                figures = tf.concat([figures, logs], 0)
            parts = [tf.split(change, v.shard_sizes) for change, v in zip(changes, vectors, strict=False)]
        by_task = [[part[task] for part in parts] for task in range(len(pulled))]
        row_changes = changes[len(vectors) :]
        return figures, by_task, [*rows, *row_changes]

    def _find_rows(self, indexes: Any) -> tuple[list[Any], Any]:
        """Return the rows of each table that a chunk needs, and the seconds that it took to find them."""
        function = self._step.find_rows
        if not function:
            return [], None
        with tf.control_dependencies([indexes]):
            started = tf.timestamp()
        with tf.control_dependencies([started]):
            rows = _call(function, [indexes, *map(self._on_worker, function.captured_inputs)], "rows")
        with tf.control_dependencies(rows):
            return rows, tf.timestamp() - started

    def _on_worker(self, tensor: Any) -> Any:
        """Return the worker's counterpart of a tensor that the traced function has captured."""
        return self._handles[id(tensor)] if tensor.dtype == tf.resource else tf.constant(tensor.numpy())


def _call(function: Any, arguments: list[Any], name: str) -> list[Any]:
    types = [output.dtype for output in function.outputs]
    return list(ops.StatefulPartitionedCall(args=arguments, Tout=types, f=function, name=name))


class _StateVariable:
    """The ops that read and write one variable of a worker's state.

    An optimizer slot that is as large as a table has an ``initial`` value, and only rows that differ from it travel.
    For any other variable, ``initial`` is None.
    """

    def __init__(self, handle: Any, variable: Any, initial: Any) -> None:
        self._variable = variable
        self._initial = initial
        self._by_rows = initial is not None
        self._values = placeholder(variable.dtype, None if self._by_rows else variable.shape)
        (now,) = read([handle], [variable])
        if not self._by_rows:
            self.write = assign([handle], [self._values])
            self.read = now
            return
        # The shape is fed, since a constant one would be folded into a tensor as large as the table.
        self._shape = placeholder(tf.int32, [2])
        self._rows = placeholder(tf.int32, [None])
        with tf.control_dependencies([assign([handle], [tf.fill(self._shape, initial)])]):
            self.write = ops.ResourceScatterUpdate(resource=handle, indices=self._rows, updates=self._values)
        changed = tf.where(tf.reduce_any(tf.not_equal(now, initial), axis=1))[:, 0]
        self.read = tf.cast(changed, tf.int32), tf.gather(now, changed)

    def feeds(self, value: Any) -> dict[Any, Any]:
        """Return the feeds with which ``write`` sets this value."""
        if not self._by_rows:
            return {self._values: value}
        rows = np.flatnonzero((value != self._initial).any(axis=1))
        return {self._shape: value.shape, self._rows: rows, self._values: value[rows]}

    def whole(self, fetched: Any) -> Any:
        """Return the variable's value, from the result of ``read``."""
        if not self._by_rows:
            return np.asarray(fetched)
        rows, row_values = fetched
        value = np.full(self._variable.shape, self._initial)
        value[rows] = row_values
        return value


class WorkerGraph:
    """The ops that pull, train and stage, and those that set a worker up, read its state and clear up.

    One graph serves all workers of the same kind.
    """

    def __init__(self, shards: ShardOps, step: Step, gpu: bool) -> None:
        self.graph = tf.Graph()
        self.step = step
        self.gpu = gpu
        cpu = worker_device()
        with self.graph.as_default(), tf.device(cpu):
            replica = Replica(shards, step, cpu, worker_device("GPU") if gpu else cpu)
            self.request = placeholder(tf.int32, [None])
            self.key = placeholder(tf.int64, [])
            self.figures, change, by_rows = replica.train(self.request, shards.pull())
            stage_vectors = shards.stage(self.key, change)
            stage_rows = shards.rows.stage(self.key, by_rows) if shards.rows else []
            self.stage = tf.group(stage_vectors, stage_rows)

            self.state = [
                _StateVariable(handle, step.state[i], step.row_slots.get(i)) for i, handle in enumerate(replica.state)
            ]
            self.write_state = tf.group([variable.write for variable in self.state])
            self.lookups = [[placeholder(a.dtype, [None]) for a in arrays] for _, *arrays in step.lookups]
            self.write_lookups = [
                ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)
                for handle, (keys, values) in zip(replica.lookups, self.lookups, strict=True)
            ]
            present = on_each(shards.devices, lambda task: ops.VarIsInitializedOp(resource=shards.handles(task)[0]))
            self.reaches_weights = tf.reduce_all(present)

            held = [*replica.data, *replica.weights, *replica.state, *replica.lookups]
            if isinstance(step.train, Stream):
                # The pipeline may hold its data as constants, so it is sent once, and a seek sends only the position.
                self.pipeline = placeholder(tf.string, [])
                self.position = placeholder(tf.string, [])
                pipeline = shards.variable("pipeline", tf.string, [])
                self.write_pipeline = assign([pipeline], [self.pipeline])
                whole = tf.strings.join([*read([pipeline], [self.pipeline]), self.position])
                batches = tf.data.experimental.to_variant(step.train.batched(whole, step.batch_size))
                self.open_stream = ops.MakeIterator(dataset=batches, iterator=replica.iterator)
                held += [replica.iterator, pipeline]
            self.clear = tf.group(destroy(held))
            # The size is fed, since a constant one would be folded into a tensor as large as the data.
            self.row_count = placeholder(tf.int32, [])
            self.row_indexes = placeholder(tf.int32, [None])
            empty = [tf.fill([self.row_count, *a.shape[1:]], tf.zeros([], variable.dtype)) for variable, a in step.data]
            self.allocate_data = assign(replica.data, empty)
            self.rows = [placeholder(variable.dtype, variable.shape) for variable, _ in step.data]
            self.write_rows = [
                ops.ResourceScatterUpdate(resource=handle, indices=self.row_indexes, updates=rows)
                for handle, rows in zip(replica.data, self.rows, strict=True)
            ]
        if calls_python(self.graph.as_graph_def()):
            raise InputError(CALLS_PYTHON)


class WorkerConnection:
    """The trainer's session with one worker. Its calls run in turn, on a thread that can be abandoned."""

    def __init__(self, name: str, graph: WorkerGraph, gpu_slot: int | None) -> None:
        self.graph = graph
        self.gpu_slot = gpu_slot
        self._name = name
        self.session: Session
        self._thread = CallThread()
        self._is_closed = False
        self._has_written = False  # whether the worker has variables of this connection's
        self._cursor: tuple[int, int] | None = None  # the epoch and the example that the worker's stream gives next

    def call(self, work: Callable[[], T]) -> Future[T]:
        """Queue work on this connection's thread.

        The future raises TfrigError if the model is at fault, and CallFailed if a node or a connection is.
        """

        def explained() -> T:
            try:
                return work()
            except (Unreachable, Leased, tf.errors.OpError) as error:
                if not self._is_models_fault(error):
                    raise CallFailed(describe_error(error)) from error
                cause = describe_error(error)
                raise TfrigError(
                    f"The training step failed on {self._name}: {cause}. Check the model and data."
                ) from error

        return self._thread.submit(explained)

    def set_up(self, session: Session, optimizer: Arrays, key: int, trace: bool) -> Any:
        """Send the data and the state, and warm up, which stages a change under ``key``.

        Returns RunMetadata, which holds the trace of one step if ``trace`` is set.
        """
        self.session = session
        graph = self.graph
        step = graph.step
        # The first call waits for a server. If the worker was lost meanwhile, that server is another connection's.
        session.run(graph.reaches_weights)
        if self._is_closed:
            raise CallFailed("the worker was replaced before it was set up")
        self._has_written = True
        if graph.gpu and not any(WORKER_JOB in d.name and d.device_type == "GPU" for d in session.list_devices()):
            raise InputError(
                f"{self._name} was given a GPU, and its TensorFlow does not see one. "
                "Check the driver with nvidia-smi, and see that node's log in the run's folder."
            )
        self._send_data()
        values = [*optimizer, *(variable.numpy() for variable in step.state[len(optimizer) :])]
        state = {}
        for variable, value in zip(graph.state, values, strict=True):
            state.update(variable.feeds(value))
        metadata = tf.compat.v1.RunMetadata()
        batch = np.arange(min(step.batch_size, len(step.train)), dtype=np.int32)
        session.run(graph.write_state, state)
        # The first call is slow, as TensorFlow optimises the graph.
        self.train(encode_request(batch), key)
        if trace:  # of a short batch, whose ops XLA does not hide
            options = tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.FULL_TRACE)
            short_batch = batch[1:] if len(batch) > 1 else batch
            feeds = {graph.request: encode_request(short_batch), graph.key: key}
            session.run([graph.figures, graph.stage], feeds, options, metadata)
        session.run(graph.write_state, state)  # undo the warm-up's steps
        self.read_optimizer()  # its first call is slow too, and would hold up the first checkpoint
        return metadata

    def train(self, request: NDArray[np.int32], key: int) -> NDArray[np.float64]:
        """Pull the weights, train on a request and stage the change under ``key``. Return the chunk's figures."""
        graph = self.graph
        feeds: dict[Any, NDArray[Any]] = {graph.request: request, graph.key: np.array(key, np.int64)}
        (figures,) = self.session.run_directly([graph.stage], feeds, [graph.figures])
        return np.asarray(figures)

    def seek(self, chunk: Chunk) -> None:
        """Move the worker's stream, if it has one, to the start of the chunk that it is about to train on."""
        graph = self.graph
        stream = graph.step.train
        if not isinstance(stream, Stream):
            return
        reads_on = stream.is_slow_to_seek and chunk.epoch > 0 and self._cursor is not None
        if self._cursor != (chunk.epoch, chunk.start) and not reads_on:
            self.session.run(graph.open_stream, {graph.position: stream.position(chunk.epoch, chunk.start)})
        unused = -chunk.examples % graph.step.batch_size  # a short batch is read as a whole one
        self._cursor = chunk.epoch, chunk.stop + unused

    def write_variables(self, values: Mapping[int, Any]) -> None:
        """Set variables of the worker's state, by their index in ``Step.state``."""
        for index, value in values.items():
            self.session.run(self.graph.state[index].write, self.graph.state[index].feeds(value))

    def read_optimizer(self) -> Arrays:
        variables = self.graph.state[: self.graph.step.optimizer_count]
        fetched = self.session.run([variable.read for variable in variables])
        return [variable.whole(value) for variable, value in zip(variables, fetched, strict=True)]

    def close(self) -> Future[None]:
        self._is_closed = True
        closed = self._thread.submit(lambda: self.session.end(self.graph.clear if self._has_written else None))
        self._thread.close()
        return closed

    def _is_models_fault(self, error: Exception) -> bool:
        """Return whether the model caused the error: true if this worker can still reach every ps."""
        if not isinstance(error, tf.errors.OpError) or isinstance(error, CONNECTION_ERRORS):
            return False
        if not hasattr(self, "session"):
            return False
        try:
            return bool(self.session.run(self.graph.reaches_weights))
        except tf.errors.OpError:
            log.debug("%s cannot reach the weights", self._name, exc_info=True)
            return False

    def _send_data(self) -> None:
        graph = self.graph
        step = graph.step
        for write, inputs, (_, *arrays) in zip(graph.write_lookups, graph.lookups, step.lookups, strict=True):
            self.session.run(write, dict(zip(inputs, arrays, strict=True)))
        if isinstance(step.train, Stream):
            self.session.run(graph.write_pipeline, {graph.pipeline: step.train.pipeline})
            self.session.run(graph.open_stream, {graph.position: step.train.position(0, 0)})  # for the warm-up
            return
        arrays = [array for _, array in step.data]
        count = len(arrays[0])
        example_bytes = sum(array[:1].nbytes for array in arrays)
        rows = max(1, PIECE_BYTES // example_bytes)
        self.session.run(graph.allocate_data, {graph.row_count: count})
        for start in range(0, count, rows):
            feeds = {piece: array[start : start + rows] for piece, array in zip(graph.rows, arrays, strict=True)}
            feeds[graph.row_indexes] = np.arange(start, min(count, start + rows), dtype=np.int32)
            self.session.run(graph.write_rows, feeds)


def op_costs(metadata: Any, tasks: Mapping[str, str]) -> list[OpCost]:
    """Return the time of a traced call's ops, by task and type. ``tasks`` maps "job/index" to a node's name."""
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for stats in metadata.step_stats.dev_stats:
        spec = tf.DeviceSpec.from_string(stats.device.partition("/device:")[0])
        task = tasks.get(f"{spec.job}/{spec.task}")
        if not task:
            continue
        for node in stats.node_stats:
            op = node.timeline_label.partition(" = ")[2].partition("(")[0]  # the label is "name = Op(inputs)"
            if op:
                seconds[task, op].append((node.op_end_rel_micros - node.op_start_rel_micros) * 1e-6)
    costs = [OpCost(task=task, op=op, count=len(times), seconds=sum(times)) for (task, op), times in seconds.items()]
    return sorted(costs, key=lambda cost: -cost.seconds)
