"""The graph on the ps tasks: it holds the shards, and applies staged changes to them with the outer optimizer.

The coefficients ``rate``, ``decay`` and ``momentum`` are those of ``Scaling.coefficients``.
"""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfrig_trainer.graphs.local_steps import difference
from tfrig_trainer.graphs.primitives import Staging, assign, destroy, on_each, ops, placeholder, ps_device, read
from tfrig_trainer.graphs.sharding import Layout, Vector
from tfrig_trainer.graphs.sparse import RowOps

Shards = list[list[Any]]  # by ps task, then by vector


class ShardOps:
    """The names of one set of shards and their staging areas, with ops on them for any graph to include.

    Each set has a resource container of its own, so a new one shares nothing with an older one.
    """

    def __init__(self, layout: Layout, may_have_momentum: bool = False) -> None:
        self.vectors = layout.vectors
        self.devices = [ps_device(task) for task in range(layout.tasks)]
        self.container = f"tfrig{uuid.uuid4().hex}"
        self.changes = Staging(self.container, "changes", self.vectors)
        #: The indexes of the vectors that have a velocity.
        self.trained = [i for i, vector in enumerate(self.vectors) if vector.is_trained]
        self.trained_vectors = [self.vectors[i] for i in self.trained]
        self.rows = RowOps(layout.tables, self.devices, self.container, may_have_momentum) if layout.tables else None

    def variable(self, name: str, dtype: Any, shape: Any) -> Any:
        return ops.VarHandleOp(dtype=dtype, shape=shape, container=self.container, shared_name=name, name=name)

    def handles(self, task: int) -> list[Any]:
        """Return the variables that hold a task's shard of each vector."""
        return [self.variable(f"shard_{task}_{i}", v.dtype, [v.shard_sizes[task]]) for i, v in enumerate(self.vectors)]

    def velocity_handles(self, task: int) -> list[Any]:
        """Return the variables for a task's velocity. They are empty while there is no momentum, to save memory."""
        return [self.variable(f"velocity_{task}_{i}", self.vectors[i].dtype, [None]) for i in self.trained]

    def pull(self) -> Shards:
        return on_each(self.devices, lambda task: read(self.handles(task), self.vectors))

    def stage(self, key: Any, shards: Shards) -> Any:
        return tf.group(on_each(self.devices, lambda task: self.changes.put(key, shards[task])))


def weighted_change(vector: Vector, change: Any, now: Any, rate: Any, all_rates: Any) -> Any:
    """Return one worker's term in the sum that updates a shard, whose value is ``now``."""
    if vector.is_estimate:  # the change is the new value; going only part of the way would lag with more workers
        change = difference(change, now)
        rate = rate / all_rates
    if vector.is_summed:
        return change
    return change * tf.cast(rate, change.dtype)


def add_momentum(shard: Any, velocity: Any, total: Any, decay: Any, momentum: Any) -> Any:
    """Return the op that does this in place, where ``total`` is the weighted sum of the pseudo-gradients:

    velocity += total - decay * velocity
    shard += momentum * velocity

    The caller then adds ``total`` to the shard as well, which makes it Nesterov momentum.
    """
    decay = tf.cast(decay, total.dtype)
    momentum = tf.cast(momentum, total.dtype)
    return ops.ResourceApplyMomentum(
        var=shard, accum=velocity, lr=-momentum, grad=total, momentum=1 - decay, use_locking=True
    )


class PsGraph:
    """The ops that the trainer runs on the ps tasks alone: write, read, commit, discard and clear."""

    def __init__(self, shards: ShardOps) -> None:
        self._shards = shards
        self.graph = tf.Graph()
        devices = shards.devices
        trained = shards.trained_vectors

        def on_all(build: Callable[[int], Any]) -> Any:
            return tf.group(on_each(devices, build))

        with self.graph.as_default():
            handles = on_each(devices, shards.handles)
            velocity = on_each(devices, shards.velocity_handles)

            #: What ``write`` is fed for each task: the shards of the weights, and then those of the velocity.
            self.values = on_each(
                devices, lambda _: [placeholder(v.dtype, [None]) for v in (*shards.vectors, *trained)]
            )
            self.write = on_each(devices, lambda task: assign([*handles[task], *velocity[task]], self.values[task]))
            self.read = shards.pull()
            self.read_velocity = on_each(devices, lambda task: read(velocity[task], trained))
            #: Before a commit with momentum an empty velocity must become zeros, and one without has no use for it.
            self.allocate_velocity = on_all(lambda task: self._allocate_velocity(task, velocity[task]))
            self.free_velocity = on_all(lambda task: assign(velocity[task], [tf.zeros([0], v.dtype) for v in trained]))

            #: What a commit is fed: a row of (key, rate, decay, momentum) for each staged change.
            self.commits = placeholder(tf.float64, [None, 4])
            self.commit = on_all(lambda task: self._commit(task, handles[task]))
            self.commit_with_momentum = on_all(lambda task: self._commit(task, handles[task], velocity[task]))
            #: For a single row, as most are in async. With no loop, its first call is several times quicker.
            self.commit_one = on_all(lambda task: self._commit(task, handles[task], one=True))
            self.commit_one_with_momentum = on_all(
                lambda task: self._commit(task, handles[task], velocity[task], one=True)
            )

            #: What ``discard`` is fed.
            self.key = placeholder(tf.int64, [])
            areas = [shards.changes, shards.rows.changes] if shards.rows else [shards.changes]
            self.discard = on_all(lambda _: [area.drop(self.key) for area in areas])
            self.clear = on_all(
                lambda task: [*(area.clear() for area in areas), *destroy([*handles[task], *velocity[task]])]
            )

    def _allocate_velocity(self, task: int, handles: Sequence[Any]) -> Any:
        """Return the op that fills a task's empty shards of the velocity with zeros."""
        vectors = self._shards.trained_vectors
        padded = []
        for vector, velocity in zip(vectors, read(handles, vectors), strict=True):
            padded.append(tf.pad(velocity, [[0, vector.shard_sizes[task] - tf.size(velocity)]]))
        return assign(handles, padded)

    def _commit(self, task: int, handles: list[Any], velocity: Sequence[Any] = (), one: bool = False) -> Any:
        """Return the op that applies the staged changes to a task's shards, with momentum if given ``velocity``."""
        vectors = self._shards.vectors
        commits = self.commits
        # Read only where it is needed: while a read is in use, adding to the shard has to copy it.
        current = [read([h], [v])[0] if v.is_estimate else None for h, v in zip(handles, vectors, strict=True)]
        if one:
            totals = self._terms(commits, 0, current)
        else:
            totals = tf.function(self._sum_of_terms, autograph=False)(commits, current)
        momentum_steps = []
        if velocity:
            decay, momentum = tf.unstack(tf.reduce_sum(commits[:, 2:], axis=0), 2)
            for i, handle in zip(self._shards.trained, velocity, strict=True):
                momentum_steps.append(add_momentum(handles[i], handle, totals[i], decay, momentum))
        writes = []
        with tf.control_dependencies(momentum_steps):  # in a fixed order, so that rounding is the same every time
            for shard, now, total in zip(handles, current, totals, strict=True):
                if now is None:
                    writes.append(ops.AssignAddVariableOp(resource=shard, value=total))
                else:
                    writes.append(ops.AssignVariableOp(resource=shard, value=now + total))
        return tf.group(writes)

    def _terms(self, commits: Any, row: Any, current: list[Any]) -> list[Any]:
        """Unstage the change that a row of ``commits`` names, and return its weighted term for each vector."""
        staged = self._shards.changes.take(tf.cast(commits[row, 0], tf.int64))
        return [
            weighted_change(vector, tf.reshape(change, [-1]), now, commits[row, 1], tf.reduce_sum(commits[:, 1]))
            for vector, change, now in zip(self._shards.vectors, staged, current, strict=True)
        ]

    def _sum_of_terms(self, commits: Any, current: list[Any]) -> list[Any]:
        """Return the sum of the terms of all rows, added in order so that rounding is the same every time."""

        def add(row: Any, totals: list[Any]) -> tuple[Any, list[Any]]:
            return row + 1, [a + b for a, b in zip(totals, self._terms(commits, row, current), strict=True)]

        first = self._terms(commits, 0, current)
        count = tf.shape(commits)[0]
        _, totals = tf.while_loop(lambda row, _: row < count, add, (1, first), parallel_iterations=1)
        return list(totals)
