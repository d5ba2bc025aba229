"""The graphs that move weights between the ps tasks and a worker. sessions.py runs them.

    pull    the worker reads every shard and joins them
    steps   it runs step.py's function
    stage   it cuts the change into shards, and leaves each on its ps under the chunk's key
    commit  the trainer has every ps add staged changes to its shard

A commit involves no worker, so no worker's death can apply a change twice or by half.
"""

import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfrig.common.errors import InputError
from tfrig_trainer.layout import Layout, Vector
from tfrig_trainer.step import Step
from tfrig_trainer.stream import Stream

# Job names that no user's cluster has: a server takes on a client's cluster only under a name new to it.
TRAINER_JOB, PS_JOB, WORKER_JOB = "tfrig_trainer", "tfrig_ps", "tfrig_worker"
#: Each worker is task 0 of a cluster of its own, so one graph serves them all.
WORKER_CPU = f"/job:{WORKER_JOB}/task:0/device:CPU:0"
WORKER_GPU = f"/job:{WORKER_JOB}/task:0/device:GPU:0"
#: A chunk's order to its worker is one tensor, since each tensor costs a round trip: these, then indexes.
ORDER_FIELDS = 2
PROGRESS_UNIT = 2.0**-30

ops = tf.raw_ops
placeholder = tf.compat.v1.placeholder


class Outcome(NamedTuple):
    """What a worker says of its work, as one tensor."""

    examples: float
    loss_sum: float
    correct: float
    compute_seconds: float


class Names:
    """What the graphs of one set of weights agree on. A new set shares nothing with an older one."""

    def __init__(self, layout: Layout, on_trainer: bool) -> None:
        self.layout = layout
        job = TRAINER_JOB if on_trainer else PS_JOB
        self.devices = [f"/job:{job}/task:{task}/device:CPU:0" for task in range(layout.tasks)]
        self.container = f"tfrig{uuid.uuid4().hex}"
        self.dtypes = [tf.as_dtype(vector.dtype) for vector in layout.vectors]
        self.stage = {"container": self.container, "shared_name": "staged", "dtypes": self.dtypes}

    def variable(self, name: str, dtype: Any, shape: Any) -> Any:
        return ops.VarHandleOp(dtype=dtype, shape=shape, container=self.container, shared_name=name, name=name)

    def shards(self, task: int, name: str = "shard") -> list[Any]:
        return [
            self.variable(f"{name}_{task}_{i}", vector.dtype, [vector.shard_sizes[task]])
            for i, vector in enumerate(self.layout.vectors)
        ]

    def read(self, shards: list[Any]) -> list[Any]:
        return [ops.ReadVariableOp(resource=s, dtype=dtype) for s, dtype in zip(shards, self.dtypes, strict=True)]

    def stage_under(self, key: Any, values: list[Any]) -> Any:
        return ops.MapStage(key=key, indices=tf.range(len(values)), values=values, **self.stage)

    def unstage(self, key: Any) -> list[Any]:
        return list(ops.MapUnstage(key=key, indices=tf.range(len(self.dtypes)), **self.stage))

    def per_task(self, build: Callable[[int], Any]) -> list[Any]:
        built = []
        for task, device in enumerate(self.devices):
            with tf.device(device):
                built.append(build(task))
        return built


def weighted(vector: Vector, change: Any, now: Any, share: Any, all_shares: Any) -> Any:
    """What one worker's change adds to a shard."""
    if vector.is_blended:  # all the way, or the estimate would lag the more, the more workers there are
        change, share = change - now, share / all_shares
    return change if vector.is_summed else change * tf.cast(share, change.dtype)


class StoreGraph:
    """What the trainer does with the ps tasks alone. Lists are by task, then by vector."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self.graph = tf.Graph()
        with self.graph.as_default():
            shards = names.per_task(names.shards)
            self.values = names.per_task(lambda _: [placeholder(dtype, [None]) for dtype in names.dtypes])
            self.write = names.per_task(lambda task: assign(shards[task], self.values[task]))
            self.read = names.per_task(lambda task: names.read(shards[task]))
            #: A row for each staged change: its key, and its share of the weights.
            self.commits = placeholder(tf.float64, [None, 2])
            add = tf.function(self._add_staged, autograph=False)
            self.commit = tf.group(names.per_task(lambda task: add(self.commits, shards[task])))
            self.key = placeholder(tf.int64, [])
            self.replace = tf.group(names.per_task(lambda task: assign(shards[task], names.unstage(self.key))))
            self.discard = tf.group(names.per_task(lambda _: names.unstage(self.key)))
            clear = names.per_task(lambda task: [ops.MapClear(**names.stage), *destroy(shards[task])])
            self.clear = tf.group(clear)

    def _add_staged(self, commits: Any, shards: list[Any]) -> Any:
        vectors = self._names.layout.vectors

        # Read only where it is needed: while a read is in use, adding to the shard has to copy it.
        current = [
            ops.ReadVariableOp(resource=s, dtype=v.dtype) if v.is_blended else None
            for s, v in zip(shards, vectors, strict=True)
        ]

        def parts(row: Any) -> list[Any]:
            staged = self._names.unstage(tf.cast(commits[row, 0], tf.int64))
            return [
                weighted(vector, tf.reshape(value, [-1]), now, commits[row, 1], tf.reduce_sum(commits[:, 1]))
                for vector, value, now in zip(vectors, staged, current, strict=True)
            ]

        count = tf.shape(commits)[0]
        _, totals = tf.while_loop(  # in the order given, so that rounding is the same every time
            lambda row, _: row < count,
            lambda row, totals: (row + 1, [a + b for a, b in zip(totals, parts(row), strict=True)]),
            (1, parts(0)),
            parallel_iterations=1,
        )
        for shard, total in zip(shards, totals, strict=True):
            ops.AssignAddVariableOp(resource=shard, value=total)
        return count


class Replica:
    """The traced model on one worker: a twin of each variable, and the call that trains on a chunk."""

    def __init__(self, names: Names, step: Step, cpu: str, device: str, weights_name: str = "local") -> None:
        """Replicas on one worker share their data and state. They share the weights if ``weights_name`` agrees."""
        self._vectors, self._step, self._cpu, self._device = names.layout.vectors, step, cpu, device
        data, weights = {id(variable) for variable, _ in step.data}, set(map(id, step.weights))
        variables = {id(v): v for v in [*step.function.variables, *step.optimizer]}
        others = variables.keys() - data - weights - set(map(id, step.optimizer))
        #: What a worker keeps between chunks, beginning with the optimizer's variables.
        self.state = [*step.optimizer, *(variable for key, variable in variables.items() if key in others)]
        self.handles: dict[int, Any] = {}
        for i, (key, variable) in enumerate(variables.items()):
            # The data stays in main memory, and TensorFlow keeps int32 off GPUs.
            with tf.device(cpu if key in data or variable.dtype == tf.int32 else device):
                name = f"{weights_name if key in weights else 'local'}_{i}"
                self.handles[id(variable.handle)] = names.variable(name, variable.dtype, variable.shape)
        with tf.device(cpu):
            if isinstance(step.train, Stream):
                stream = {"shared_name": "stream", "container": names.container, **step.train.batch_layout()}
                self.handles[id(step.iterator)] = ops.IteratorV2(**stream)
            self._captured = [self._twin(tensor) for tensor in step.function.captured_inputs]

    def twins(self, variables: list[Any]) -> list[Any]:
        return [self.handles[id(variable.handle)] for variable in variables]

    def train(self, order: Any, shards: list[list[Any]]) -> tuple[Any, list[list[Any]]]:
        """The Outcome and the change. Both lists are by task, then by vector."""
        with tf.device(self._cpu):
            pulled = [tf.concat(list(parts), 0) for parts in zip(*shards, strict=True)]
            with tf.control_dependencies([*pulled, order]):
                started = tf.timestamp()
            indexes, seed, progress = order[ORDER_FIELDS:], order[0], tf.cast(order[1], tf.float32) * PROGRESS_UNIT
            with tf.control_dependencies([started]), tf.device(self._device):
                loss, correct, *changes = ops.StatefulPartitionedCall(
                    args=[indexes, seed, progress, *pulled, *self._captured],
                    Tout=[output.dtype for output in self._step.function.outputs],
                    f=self._step.function,
                    name="steps",
                )
            with tf.control_dependencies([loss, *changes]):
                seconds = tf.timestamp() - started
            outcome = tf.stack(
                [tf.cast(x, tf.float64) for x in (tf.size(order) - ORDER_FIELDS, loss, correct, seconds)]
            )
            parts = [tf.split(change, v.shard_sizes) for change, v in zip(changes, self._vectors, strict=True)]
        return outcome, [[part[task] for part in parts] for task in range(len(shards))]

    def _twin(self, tensor: Any) -> Any:
        if tensor.dtype != tf.resource:
            return tf.constant(tensor.numpy())
        if id(tensor) not in self.handles:
            raise InputError(
                "The model holds a resource that is no variable, such as a lookup layer's table, and that cannot "
                "be sent to the workers. Apply that layer to the data beforehand, or use `tfrig run`."
            )
        return self.handles[id(tensor)]


class WorkerGraph:
    """One worker's part, with the ps tasks."""

    def __init__(self, names: Names, step: Step, gpu: bool) -> None:
        self.graph = tf.Graph()
        with self.graph.as_default(), tf.device(WORKER_CPU):
            replica = Replica(names, step, WORKER_CPU, WORKER_GPU if gpu else WORKER_CPU)
            self.order = placeholder(tf.int32, [None])
            self.key = placeholder(tf.int64, [])
            shards = names.per_task(lambda task: names.read(names.shards(task)))
            self.outcome, changes = replica.train(self.order, shards)
            self.stage = names.per_task(lambda task: names.stage_under(self.key, changes[task]))

            self.state = replica.state
            self.state_values = [placeholder(variable.dtype, variable.shape) for variable in self.state]
            self.write_state = assign(replica.twins(self.state), self.state_values)
            self.read_optimizer = [
                ops.ReadVariableOp(resource=twin, dtype=variable.dtype)
                for twin, variable in zip(replica.twins(step.optimizer), step.optimizer, strict=True)
            ]
            self._build_data(replica, step)
            self.clear = tf.group(destroy(list(replica.handles.values())))
        _refuse_python_ops(self.graph)

    def _build_data(self, replica: Replica, step: Step) -> None:
        if isinstance(step.train, Stream):
            self.skipped = placeholder(tf.int64, [])
            batches = tf.data.experimental.to_variant(step.train.endless(self.skipped, step.batch_size))
            self.open_stream = ops.MakeIterator(dataset=batches, iterator=replica.handles[id(step.iterator)])
        held = replica.twins([variable for variable, _ in step.data])
        # A size that is fed, since a constant one would be folded into a tensor as large as the data.
        self.row_count = placeholder(tf.int32, [])
        empty = [tf.fill([self.row_count, *a.shape[1:]], tf.zeros([], a.dtype)) for _, a in step.data]
        self.allocate_data = assign(held, empty)
        self.row_indexes = placeholder(tf.int32, [None])
        self.rows = [placeholder(variable.dtype, variable.shape) for variable, _ in step.data]
        self.write_rows = [
            ops.ResourceScatterUpdate(resource=handle, indices=self.row_indexes, updates=rows)
            for handle, rows in zip(held, self.rows, strict=True)
        ]


def _refuse_python_ops(graph: Any) -> None:
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(node for function in definition.library.function for node in function.node_def)]
    if any("PyFunc" in node.op for node in nodes):
        raise InputError(
            "The model or its data calls Python while it runs (py_function, numpy_function or from_generator), and "
            "workers run only TensorFlow ops. Rewrite that part with ops, or use `tfrig run`."
        )


def assign(handles: list[Any], values: list[Any]) -> Any:
    return tf.group([ops.AssignVariableOp(resource=h, value=v) for h, v in zip(handles, values, strict=True)])


def destroy(handles: list[Any]) -> list[Any]:
    return [ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True) for handle in handles]
