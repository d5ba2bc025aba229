"""The graphs that move weights between the ps tasks and a worker. Only this and sessions.py use tf.compat.v1.

    pull    the worker reads every shard and joins them
    steps   it runs step.py's function
    stage   it cuts the change into shards, and leaves each on its ps under the chunk's key
    commit  the trainer has every ps add staged changes to its shard

A commit involves no worker, so no worker's death can apply a change twice or by half.
"""

import uuid
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfrig.common.errors import InputError
from tfrig_trainer.layout import Layout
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

    def shards(self, task: int) -> list[Any]:
        return [
            self.variable(f"shard_{task}_{i}", vector.dtype, [vector.shard_sizes[task]])
            for i, vector in enumerate(self.layout.vectors)
        ]

    def read(self, shards: list[Any]) -> list[Any]:
        return [ops.ReadVariableOp(resource=s, dtype=dtype) for s, dtype in zip(shards, self.dtypes, strict=True)]

    def unstage(self, key: Any) -> list[Any]:
        return list(ops.MapUnstage(key=key, indices=tf.range(len(self.dtypes)), **self.stage))

    def per_task(self, build: Callable[[int], Any]) -> list[Any]:
        built = []
        for task, device in enumerate(self.devices):
            with tf.device(device):
                built.append(build(task))
        return built


class StoreGraph:
    """What the trainer does with the ps tasks alone. Lists are by task, then by vector."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self.graph = tf.Graph()
        with self.graph.as_default():
            shards = names.per_task(names.shards)
            self.values = names.per_task(lambda _: [placeholder(dtype, [None]) for dtype in names.dtypes])
            self.write = names.per_task(lambda task: _assign(shards[task], self.values[task]))
            self.read = names.per_task(lambda task: names.read(shards[task]))
            #: A row for each staged change: its key, and its share of the weights.
            self.commits = placeholder(tf.float64, [None, 2])
            add = tf.function(self._add_staged, autograph=False)
            self.commit = tf.group(names.per_task(lambda task: add(self.commits, shards[task])))
            self.key = placeholder(tf.int64, [])
            self.discard = tf.group(names.per_task(lambda _: names.unstage(self.key)))
            clear = names.per_task(lambda task: [ops.MapClear(**names.stage), *_destroy(shards[task])])
            self.clear = tf.group(clear)

    def _add_staged(self, commits: Any, shards: list[Any]) -> Any:
        vectors = self._names.layout.vectors

        # Read only where it is needed: while a read is in use, adding to the shard has to copy it.
        current = [
            ops.ReadVariableOp(resource=s, dtype=v.dtype) if v.is_blended else None
            for s, v in zip(shards, vectors, strict=True)
        ]

        def weighted(row: Any) -> list[Any]:
            parts = []
            staged = self._names.unstage(tf.cast(commits[row, 0], tf.int64))
            for vector, value, now in zip(vectors, staged, current, strict=True):
                change, share = tf.reshape(value, [-1]), commits[row, 1]
                if vector.is_blended:  # all the way, or the estimate would lag the more, the more workers there are
                    change, share = change - now, share / tf.reduce_sum(commits[:, 1])
                parts.append(change if vector.is_summed else change * tf.cast(share, change.dtype))
            return parts

        count = tf.shape(commits)[0]
        _, totals = tf.while_loop(  # in the order given, so that rounding is the same every time
            lambda row, _: row < count,
            lambda row, totals: (row + 1, [a + b for a, b in zip(totals, weighted(row), strict=True)]),
            (1, weighted(0)),
            parallel_iterations=1,
        )
        for shard, total in zip(shards, totals, strict=True):
            ops.AssignAddVariableOp(resource=shard, value=total)
        return count


class WorkerGraph:
    """One worker's part, with the ps tasks."""

    def __init__(self, names: Names, step: Step, gpu: bool) -> None:
        self._names = names
        self._device = WORKER_GPU if gpu else WORKER_CPU
        self.graph = tf.Graph()
        with self.graph.as_default(), tf.device(WORKER_CPU):
            handles = self._declare(step)
            if isinstance(step.train, Stream):
                layout = step.train.batch_layout()
                handles[id(step.iterator)] = ops.IteratorV2(shared_name="stream", container=names.container, **layout)
                self.skipped = placeholder(tf.int64, [])
                batches = tf.data.experimental.to_variant(step.train.endless(self.skipped, step.batch_size))
                self.open_stream = ops.MakeIterator(dataset=batches, iterator=handles[id(step.iterator)])
            self._build_chunk(step, [self._captured(tensor, handles) for tensor in step.function.captured_inputs])
            self.clear = tf.group(_destroy(list(handles.values())))
        _refuse_python_ops(self.graph)

    def _declare(self, step: Step) -> dict[int, Any]:
        """Give each variable of the traced model a twin on the worker."""
        data = {id(variable) for variable, _ in step.data}
        handles = {}
        variables = {id(v): v for v in [*step.function.variables, *step.optimizer]}
        for i, variable in enumerate(variables.values()):
            # The data stays in main memory, and TensorFlow keeps int32 off GPUs.
            with tf.device(WORKER_CPU if id(variable) in data or variable.dtype == tf.int32 else self._device):
                handles[id(variable.handle)] = self._names.variable(f"local_{i}", variable.dtype, variable.shape)

        others = variables.keys() - data - {id(variable) for variable in [*step.weights, *step.optimizer]}
        #: What a worker keeps between chunks, beginning with the optimizer's variables.
        self.state = [*step.optimizer, *(variable for key, variable in variables.items() if key in others)]
        self.state_values = [placeholder(variable.dtype, variable.shape) for variable in self.state]
        self.write_state = _assign([handles[id(variable.handle)] for variable in self.state], self.state_values)
        self.read_optimizer = [
            ops.ReadVariableOp(resource=handles[id(variable.handle)], dtype=variable.dtype)
            for variable in step.optimizer
        ]

        held = [handles[id(variable.handle)] for variable, _ in step.data]
        # A size that is fed, since a constant one would be folded into a tensor as large as the data.
        self.row_count = placeholder(tf.int32, [])
        empty = [tf.fill([self.row_count, *a.shape[1:]], tf.zeros([], a.dtype)) for _, a in step.data]
        self.allocate_data = _assign(held, empty)
        self.row_indexes = placeholder(tf.int32, [None])
        self.rows = [placeholder(variable.dtype, variable.shape) for variable, _ in step.data]
        self.write_rows = [
            ops.ResourceScatterUpdate(resource=handle, indices=self.row_indexes, updates=rows)
            for handle, rows in zip(held, self.rows, strict=True)
        ]
        return handles

    def _captured(self, tensor: Any, handles: dict[int, Any]) -> Any:
        if tensor.dtype != tf.resource:
            return tf.constant(tensor.numpy())
        if id(tensor) not in handles:
            raise InputError(
                "The model holds a resource that is no variable, such as a lookup layer's table, and that cannot "
                "be sent to the workers. Apply that layer to the data beforehand, or use `tfrig run`."
            )
        return handles[id(tensor)]

    def _build_chunk(self, step: Step, captured: list[Any]) -> None:
        names, vectors = self._names, self._names.layout.vectors
        self.order = placeholder(tf.int32, [None])
        self.key = placeholder(tf.int64, [])
        shards = names.per_task(lambda task: names.read(names.shards(task)))
        pulled = [tf.concat([held[i] for held in shards], 0) for i in range(len(vectors))]
        with tf.control_dependencies([*pulled, self.order]):
            started = tf.timestamp()
        with tf.control_dependencies([started]), tf.device(self._device):
            seed, progress = self.order[0], tf.cast(self.order[1], tf.float32) * PROGRESS_UNIT
            loss, correct, *changes = ops.StatefulPartitionedCall(
                args=[self.order[ORDER_FIELDS:], seed, progress, *pulled, *captured],
                Tout=[output.dtype for output in step.function.outputs],
                f=step.function,
                name="steps",
            )
        with tf.control_dependencies([loss, *changes]):
            seconds = tf.timestamp() - started
        #: The summed loss, the number right, and the seconds of compute.
        self.outcome = tf.stack([tf.cast(loss, tf.float64), tf.cast(correct, tf.float64), seconds])

        parts = [tf.split(change, vector.shard_sizes) for change, vector in zip(changes, vectors, strict=True)]
        self.stage = names.per_task(
            lambda task: ops.MapStage(
                key=self.key,
                indices=tf.range(len(parts)),
                values=[part[task] for part in parts],
                **names.stage,
            )
        )


def _refuse_python_ops(graph: Any) -> None:
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(node for function in definition.library.function for node in function.node_def)]
    if any("PyFunc" in node.op for node in nodes):
        raise InputError(
            "The model or its data calls Python while it runs (py_function, numpy_function or from_generator), and "
            "workers run only TensorFlow ops. Rewrite that part with ops, or use `tfrig run`."
        )


def _assign(handles: list[Any], values: list[Any]) -> Any:
    return tf.group([ops.AssignVariableOp(resource=h, value=v) for h, v in zip(handles, values, strict=True)])


def _destroy(handles: list[Any]) -> list[Any]:
    return [ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True) for handle in handles]
