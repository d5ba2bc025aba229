"""Many exchanges in one call, for chunks so short that a call for each would cost more than its steps.

The graph spans every worker. It works on a copy of the weights, exchanges after each chunk just as single calls do,
and stages the weights that it ends with. Until the trainer commits those, the whole stretch can be dropped.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfrig_trainer.graphs import WORKER_JOB, Names, Outcome, Replica, assign, destroy, ops, placeholder, weighted
from tfrig_trainer.step import Step

Shards = list[list[Any]]  # by task, then by vector
_older_loops = threading.Lock()  # TensorFlow's switch for them is global


class StretchGraph:
    def __init__(
        self, names: Names, step: Step, workers: int, sync: bool, name: str, older: Sequence[str] = ()
    ) -> None:
        """``name`` is for variables of its own, since one of the ``older`` graphs may still be running."""
        self._names, self._step, self._name = names, step, name
        self._cpus = [f"/job:{WORKER_JOB}/task:{task}/device:CPU:0" for task in range(workers)]
        self.graph = tf.Graph()
        with self.graph.as_default():
            #: The chunks' orders end to end, and where each begins. In sync, a round has one for each worker.
            self.orders, self.bounds = placeholder(tf.int32, [None]), placeholder(tf.int32, [None])
            self.shares = placeholder(tf.float64, [None])  # of each chunk
            self.key = placeholder(tf.int64, [])
            self._replicas = [Replica(names, step, cpu, cpu, self._name) for cpu in self._cpus]
            # A copy for each device, or a loop would fetch them again for every chunk.
            self._orders = self._on_workers(lambda _: (tf.identity(self.orders), tf.identity(self.bounds)))
            self._shares = names.per_task(lambda _: tf.identity(self.shares))
            with tf.device(names.devices[0]):
                self._chunk_count = tf.size(self._shares[0])
            first = names.per_task(lambda task: names.read(names.shards(task)))
            #: Each worker's outcome, summed over its chunks.
            self.outcomes, last = self._in_rounds(first) if sync else self._as_they_come(first)
            self.stage = tf.group(names.per_task(lambda task: names.stage_under(self.key, last[task])))
            self.clear, self.clear_older = self._clear(name), tf.group([self._clear(other) for other in older])

    def _clear(self, name: str) -> Any:
        names, step = self._names, self._step
        used = set(map(id, step.function.variables))
        weights = [weight for weight in step.weights if id(weight) in used]
        twins = self._on_workers(
            lambda w: destroy(Replica(names, step, self._cpus[w], self._cpus[w], name).twins(weights))
        )
        shared = names.per_task(lambda task: destroy([*names.shards(task, name), self._counter(name)]))
        return tf.group(twins, shared)

    def _counter(self, name: str) -> Any:
        return self._names.variable(f"{name}_taken", tf.int32, [])

    def _in_rounds(self, first: Shards) -> tuple[list[Any], Shards]:
        names, count = self._names, len(self._replicas)

        def one_round(starts: list[Any], weights: Shards, chunks: list[Any], outcomes: list[Any]) -> tuple[Any, ...]:
            def work(worker: int) -> tuple[Any, ...]:
                with tf.control_dependencies([chunks[worker]]):
                    outcome, change = self._train(worker, chunks[worker], weights)
                    return chunks[worker] + count, outcomes[worker] + outcome, change

            def merge(task: int) -> tuple[Any, list[Any]]:
                with tf.control_dependencies([starts[task]]):
                    end, merged = starts[task] + count, []
                    shares = self._shares[task][starts[task] : end]
                    for i, (vector, now) in enumerate(zip(names.layout.vectors, weights[task], strict=True)):
                        parts = [
                            weighted(vector, change[task][i], now, shares[worker], tf.reduce_sum(shares))
                            for worker, change in enumerate(changes)
                        ]
                        merged.append(tf.ensure_shape(now + sum(parts[1:], parts[0]), now.shape))
                return end, merged

            next_chunks, next_outcomes, changes = _unzip(self._on_workers(work))
            return *_unzip(names.per_task(merge)), next_chunks, next_outcomes

        starts, chunks = names.per_task(lambda _: tf.constant(0)), self._on_workers(tf.constant)
        start = (starts, first, chunks, self._on_workers(lambda _: tf.zeros([len(Outcome._fields)], tf.float64)))
        _, last, _, outcomes = _loop(lambda starts, *_: starts[0] < self._chunk_count, one_round, start)
        return outcomes, last

    def _as_they_come(self, first: Shards) -> tuple[list[Any], Shards]:
        names, vectors = self._names, self._names.layout.vectors
        live = names.per_task(lambda task: names.shards(task, self._name))
        with tf.device(names.devices[0]):
            taken = self._counter(self._name)
            ready = [assign([taken], [tf.constant(0)]), *names.per_task(lambda task: assign(live[task], first[task]))]

        def pull(after: list[Any]) -> tuple[Any, Shards]:
            """The weights, and the next chunk: that goes to whichever worker asks first."""

            def read(task: int) -> list[Any]:
                with tf.control_dependencies([after[task]]):
                    return names.read(live[task])

            with tf.device(names.devices[0]), tf.control_dependencies([after[0]]):
                chunk = ops.ResourceCountUpTo(resource=taken, limit=2**31 - 1, T=tf.int32)
            return chunk, names.per_task(read)

        def push(task: int, change: list[Any]) -> Any:
            writes = [ops.AssignVariableOp if vector.is_blended else ops.AssignAddVariableOp for vector in vectors]
            return tf.group([w(resource=s, value=part) for w, s, part in zip(writes, live[task], change, strict=True)])

        def work(worker: int) -> Any:
            def one_chunk(chunk: Any, weights: Shards, outcomes: Any) -> tuple[Any, ...]:
                with tf.device(self._cpus[worker]):
                    outcome, change = self._train(worker, chunk, weights)
                    change = [
                        [
                            p if v.is_blended else weighted(v, p, None, share, None)
                            for v, p in zip(vectors, parts, strict=True)
                        ]
                        for parts in change
                    ]
                    pulled = pull(names.per_task(lambda task: push(task, change[task])))
                    return *tf.nest.map_structure(tf.identity, pulled), outcomes + outcome

            here = tf.nest.map_structure(tf.identity, pull([tf.group(ready)] * len(live)))
            start = (*here, tf.zeros([len(Outcome._fields)], tf.float64))
            count, share = tf.identity(self._chunk_count), 1 / len(self._cpus)
            return _loop(lambda chunk, *_: chunk < count, one_chunk, start)

        ends, last_pulls, outcomes = _unzip(self._on_workers(work))
        # A worker's last pull follows its last push, so after all of those the weights are complete.
        with tf.control_dependencies(tf.nest.flatten([ends, last_pulls])):
            return outcomes, names.per_task(lambda task: names.read(live[task]))

    def _train(self, worker: int, chunk: Any, weights: Shards) -> tuple[Any, Shards]:
        orders, bounds = self._orders[worker]
        return self._replicas[worker].train(orders[bounds[chunk] : bounds[chunk + 1]], weights)

    def _on_workers(self, build: Callable[[int], Any]) -> list[Any]:
        built = []
        for worker, cpu in enumerate(self._cpus):
            with tf.device(cpu):
                built.append(build(worker))
        return built


def _unzip(rows: list[Any]) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)]


def _loop(goes_on: Callable[..., Any], body: Callable[..., Any], start: Any) -> Any:
    """A loop in which each value stays on the device where it started.

    Every edge between two tasks costs a round trip in each pass, and so does a constant that takes its cue from
    another task. Only TensorFlow's older loops give that much control over placement.
    """

    def beside_its_input(op: Any) -> Any:
        return op.device or next((tensor.device for tensor in op.inputs), "")

    with _older_loops, tf.compat.v1.device(beside_its_input):
        tf.compat.v1.disable_control_flow_v2()
        try:
            ends = tf.compat.v1.while_loop(goes_on, body, start, parallel_iterations=1)
        finally:
            tf.compat.v1.enable_control_flow_v2()
    # The loop makes each call wait for its first value too, which the call's arguments make needless.
    for call in (op for op in tf.compat.v1.get_default_graph().get_operations() if op.type.endswith("PartitionedCall")):
        local = [op for op in call.control_inputs if op.device == call.device]
        call._remove_all_control_inputs()
        call._add_control_inputs(local)
    return ends
