"""Large embedding tables on the ps tasks. A worker pulls only the rows that its chunk needs, and stages only those.

The outer momentum moves every row in each commit. For a row that no chunk touches, the velocity decays and the row
moves along it, by factors that all rows share. So momentum is applied lazily: each row notes the commit at which it was
last written, a small history holds the two factors since each commit, and a row catches up when it is next used.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrig.common.checkpoint import Arrays
from tfrig_trainer.graphs.primitives import Staging, assign, destroy, on_each, ops, placeholder
from tfrig_trainer.graphs.sharding import Table

#: After this many commits every row catches up, and the history starts afresh.
HISTORY = 4096
Feeds = dict[Any, Any]


class _Shard(NamedTuple):
    """One table's variables on one task. Only ``values`` exists where the table has no momentum."""

    values: Any
    velocity: Any
    written_at: Any


class RowOps:
    """The names of the tables' variables, with the ops by which a worker pulls rows and stages changes to them.

    A table's ``number`` is its index in ``tables``.
    """

    def __init__(
        self, tables: Sequence[Table], devices: Sequence[str], container: str, may_have_momentum: bool
    ) -> None:
        self.tables = tables
        self.devices = devices
        self._container = container
        self.has_momentum = [may_have_momentum and table.is_trained for table in tables]
        kinds = [tf.TensorSpec(None, dtype) for dtype in (tf.int32, tf.float32) for _ in tables]
        self.changes = Staging(container, "rows", kinds)

    def shard(self, task: int, number: int) -> _Shard:
        width = self.tables[number].width
        return _Shard(
            values=self._variable(f"values_{task}_{number}", tf.float32, [None, width]),
            velocity=self._variable(f"velocity_{task}_{number}", tf.float32, [None, width]),
            written_at=self._variable(f"written_at_{task}_{number}", tf.int32, [None]),
        )

    def history(self, task: int) -> Any:
        """Return the variable that has a row of two factors for each commit.

        They are how much remains of a velocity written then, and how much of it has since been added to its row.
        """
        return self._variable(f"history_{task}", tf.float32, [HISTORY, 2])

    def pull(self, rows: Sequence[Any]) -> list[Any]:
        """Return the current values of these rows of each table.

        In async a row may be read in the middle of a commit. That only blurs the point at which a chunk starts.
        """
        return [self._pull_table(number, wanted) for number, wanted in enumerate(rows)]

    def _pull_table(self, number: int, rows: Any) -> Any:
        local_rows = self._by_task(rows, rows // len(self.devices))

        def read(task: int) -> Any:
            shard = self.shard(task, number)
            values = _gather(shard.values, local_rows[task])
            if not self.has_momentum[number]:
                return values
            since = _gather(self.history(task), _gather(shard.written_at, local_rows[task], tf.int32))
            return values + since[:, 1:] * _gather(shard.velocity, local_rows[task])

        parts = on_each(self.devices, read)
        places = self._by_task(rows, tf.range(tf.size(rows)))
        return tf.dynamic_stitch(places, parts) if len(parts) > 1 else parts[0]

    def stage(self, key: Any, by_rows: list[Any]) -> Any:
        """Stage ``by_rows``, which is the row numbers for each table followed by the changes to those rows."""
        rows = by_rows[: len(self.tables)]
        changes = by_rows[len(self.tables) :]
        for number, table in enumerate(self.tables):
            if not table.is_trained:  # nothing needs to travel
                rows[number] = tf.zeros([0], tf.int32)
                changes[number] = tf.zeros([0, table.width])
        parts = [self._by_task(own, own // len(self.devices)) for own in rows]
        parts += [self._by_task(own, change) for own, change in zip(rows, changes, strict=True)]
        return tf.group(on_each(self.devices, lambda task: self.changes.put(key, [part[task] for part in parts])))

    def _by_task(self, rows: Any, values: Any) -> list[Any]:
        """Partition ``values`` by the task that holds each of ``rows``."""
        tasks = len(self.devices)
        if tasks == 1:
            return [values]
        return list(tf.dynamic_partition(values, tf.reshape(rows % tasks, [-1]), tasks))

    def _variable(self, name: str, dtype: Any, shape: Any) -> Any:
        return ops.VarHandleOp(
            dtype=dtype, shape=shape, container=self._container, shared_name=f"rows_{name}", name=name
        )


class TableStore:
    """The trainer's means to write, read and commit to the tables.

    It adds its ops to ``graph``, which ``run`` runs on the ps tasks.
    """

    def __init__(self, rows: RowOps, graph: Any, run: Callable[[Any, Feeds], Any]) -> None:
        self._rows = rows
        self._run = run
        self._numbers = range(len(rows.tables))
        self._commits = 0  # since the history started
        self.has_velocity = False

        def table_placeholders(task: int) -> list[Any]:
            return [placeholder(tf.float32, [None, table.width]) for table in rows.tables]

        def clear(task: int) -> list[Any]:
            handles = [rows.history(task)]
            for number in self._numbers:
                handles.extend(rows.shard(task, number))
            return destroy(handles)

        with graph.as_default():
            #: (key, rate, decay for the history, momentum for the history, the round's momentum, the commit's number)
            self._commit_inputs = placeholder(tf.float64, [6])
            self._commit = tf.group(on_each(rows.devices, self._commit_on))
            self._values = on_each(rows.devices, table_placeholders)
            self._velocities = on_each(rows.devices, table_placeholders)
            self._write = on_each(
                rows.devices, lambda task: self._fill(task, self._values[task], self._velocities[task])
            )
            now = on_each(rows.devices, lambda task: [self._caught_up(task, number) for number in self._numbers])
            self._read_values = [[values for values, _ in tables] for tables in now]
            self._read_velocities = [[velocity for _, velocity in tables] for tables in now]
            self._catch_up = on_each(
                rows.devices, lambda task: self._fill(task, self._read_values[task], self._read_velocities[task])
            )
            self.clear = on_each(rows.devices, clear)

    def write(self, weights: Arrays, velocity: Arrays) -> None:
        """Store a checkpoint's tables. Its ``velocity`` is empty, or ends with that of the trained tables."""
        tables = self._rows.tables
        tasks = len(self._rows.devices)
        trained = [table for table in tables if table.is_trained]
        saved = dict(zip(reversed(trained), reversed(velocity), strict=False))
        self.has_velocity = bool(saved) and any(self._rows.has_momentum)
        self._commits = 0  # the history starts afresh
        for task, write in enumerate(self._write):
            feeds = {}
            for number, table in enumerate(tables):
                table_velocity = saved.get(table, np.empty(0, np.float32)).reshape(-1, table.width)
                feeds[self._values[task][number]] = weights[table.weight][task::tasks]
                feeds[self._velocities[task][number]] = table_velocity[task::tasks]
            self._run(write, feeds)

    def read(self) -> Arrays:
        return self._joined(self._read_values, self._numbers)

    def read_velocity(self) -> Arrays:
        numbers = [number for number in self._numbers if self._rows.has_momentum[number]]
        return [table.ravel() for table in self._joined(self._read_velocities, numbers)]

    def begin_commit(self, changes: Any) -> list[tuple[Any, Feeds]]:
        """Return the calls that commit a round, to be made in turn.

        ``changes`` has a row of (key, rate, decay, momentum) for each staged change.
        """
        if self._commits == HISTORY - 1:
            self._commits = 0
            self._run(self._catch_up if any(self._rows.has_momentum) else [], {})
        self._commits += 1
        keys, rates, decays, momenta = changes.T
        momentum = momenta.sum()
        decay = decays.sum() if momentum else 1
        self.has_velocity = bool(momentum)
        calls = []
        for index, (key, rate) in enumerate(zip(keys, rates, strict=True)):
            for_history = (decay, momentum) if index == 0 else (0, 0)  # the untouched rows move once in a round
            inputs = np.array([key, rate, *for_history, momentum, self._commits], np.float64)
            calls.append((self._commit, {self._commit_inputs: inputs}))
        return calls

    def _commit_on(self, task: int) -> Any:
        """Return the op that applies one staged change to a task's rows."""
        rows = self._rows
        key = tf.cast(self._commit_inputs[0], tf.int64)
        commit = tf.cast(self._commit_inputs[5], tf.int32)
        rate, history_decay, history_momentum, momentum = tf.unstack(tf.cast(self._commit_inputs[1:5], tf.float32))
        staged = rows.changes.take(key)
        writes = []
        if any(rows.has_momentum):
            before = ops.ReadVariableOp(resource=rows.history(task), dtype=tf.float32)
            remaining = before[:, 0] * (1 - history_decay)
            travelled = before[:, 1] + history_momentum * remaining
            history = tf.tensor_scatter_nd_update(tf.stack([remaining, travelled], 1), [[commit]], [[1.0, 0.0]])
            writes.append(assign([rows.history(task)], [history]))
        for number, table in enumerate(rows.tables):
            shard = rows.shard(task, number)
            touched = tf.reshape(staged[number], [-1])
            update = rate * tf.reshape(staged[len(rows.tables) + number], [-1, table.width])
            if rows.has_momentum[number]:
                since = tf.gather(history, _gather(shard.written_at, touched, tf.int32))
                velocity = _gather(shard.velocity, touched)
                # The sign is 0 in a round without momentum, which leaves no velocity.
                new_velocity = since[:, :1] * velocity + update * tf.sign(momentum)
                update = since[:, 1:] * velocity + (1 + momentum) * update
                with tf.control_dependencies([update]):
                    writes.append(
                        ops.ResourceScatterUpdate(resource=shard.velocity, indices=touched, updates=new_velocity)
                    )
                    writes.append(ops.ResourceScatterUpdate(resource=shard.written_at, indices=touched, updates=commit))
            writes.append(ops.ResourceScatterAdd(resource=shard.values, indices=touched, updates=update))
        return tf.group(writes)

    def _caught_up(self, task: int, number: int) -> tuple[Any, Any]:
        """Return all rows' current values and velocities. Nothing is written, so a checkpoint changes no rounding."""
        shard = self._rows.shard(task, number)
        values = ops.ReadVariableOp(resource=shard.values, dtype=tf.float32)
        if not self._rows.has_momentum[number]:
            return values, None
        velocity = ops.ReadVariableOp(resource=shard.velocity, dtype=tf.float32)
        since = _gather(self._rows.history(task), ops.ReadVariableOp(resource=shard.written_at, dtype=tf.int32))
        return values + since[:, 1:] * velocity, since[:, :1] * velocity

    def _fill(self, task: int, values: Sequence[Any], velocities: Sequence[Any]) -> Any:
        """Return the op that overwrites a task's tables and resets its history. An empty velocity stands for zeros."""
        with tf.control_dependencies([tensor for tensor in (*values, *velocities) if tensor is not None]):
            writes = [assign([self._rows.history(task)], [tf.tile([[1.0, 0.0]], [HISTORY, 1])])]
            for number in self._numbers:
                shard = self._rows.shard(task, number)
                count = tf.shape(values[number])[0]
                writes.append(assign([shard.values], [values[number]]))
                if self._rows.has_momentum[number]:
                    velocity = tf.pad(velocities[number], [[0, count - tf.shape(velocities[number])[0]], [0, 0]])
                    writes.append(assign([shard.velocity, shard.written_at], [velocity, tf.zeros([count], tf.int32)]))
        return tf.group(writes)

    def _joined(self, fetches: list[list[Any]], numbers: Sequence[int]) -> Arrays:
        """Fetch each of these tables from all tasks, and interleave its rows."""
        joined = []
        for number in numbers:
            parts = [self._run(of_task[number], {}) for of_task in fetches]
            if len(parts) == 1:
                joined.append(parts[0])
                continue
            table = self._rows.tables[number]
            whole = np.empty((table.rows, table.width), np.float32)
            for task, part in enumerate(parts):
                whole[task :: len(parts)] = part
            joined.append(whole)
        return joined


def _gather(handle: Any, rows: Any, dtype: Any = tf.float32) -> Any:
    return ops.ResourceGather(resource=handle, indices=rows, dtype=dtype)
