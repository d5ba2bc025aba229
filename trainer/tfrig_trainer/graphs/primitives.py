"""The TensorFlow 1 building blocks of the other modules here: devices, raw variable ops, staging areas and sessions."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

log = logging.getLogger(__name__)

# Job names that no user's cluster has: a server takes on a client's cluster only under a name new to it.
PS_JOB = "tfrig_ps"
WORKER_JOB = "tfrig_worker"

ops = tf.raw_ops
placeholder = tf.compat.v1.placeholder


def ps_device(task: int) -> str:
    return f"/job:{PS_JOB}/task:{task}/device:CPU:0"


def worker_device(kind: str = "CPU") -> str:
    """Return a device of a session's only worker. It names no task, so that one graph serves every worker."""
    return f"/job:{WORKER_JOB}/device:{kind}:0"


def on_each(devices: Sequence[str], build: Callable[[int], Any]) -> list[Any]:
    """Return ``build(index)`` for each device, with the ops that it makes placed on that device."""
    built = []
    for index, name in enumerate(devices):
        with tf.device(name):
            built.append(build(index))
    return built


def read(handles: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    """Return the values of variables, whose dtypes are those of ``like``."""
    return [ops.ReadVariableOp(resource=h, dtype=one.dtype) for h, one in zip(handles, like, strict=True)]


def assign(handles: Sequence[Any], values: Sequence[Any]) -> Any:
    return tf.group([ops.AssignVariableOp(resource=h, value=v) for h, v in zip(handles, values, strict=True)])


def destroy(handles: Sequence[Any]) -> list[Any]:
    return [ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True) for handle in handles]


class Staging:
    """A staging area on a task, which holds lists of tensors with the dtypes of ``like``, each under a key."""

    def __init__(self, container: str, name: str, like: Sequence[Any]) -> None:
        self._dtypes = [tf.as_dtype(one.dtype) for one in like]
        self._map = {"container": container, "shared_name": name, "dtypes": self._dtypes}

    def put(self, key: Any, values: Sequence[Any]) -> Any:
        return ops.MapStage(key=key, indices=tf.range(len(values)), values=values, **self._map)

    def take(self, key: Any) -> list[Any]:
        """Remove and return the list under the key. The op blocks until there is one."""
        return list(ops.MapUnstage(key=key, indices=tf.range(len(self._dtypes)), **self._map))

    def drop(self, key: Any) -> Any:
        """Remove the list under the key, if there is one."""
        # MapUnstage blocks on a missing key, so stage a dummy first. That is a no-op if the key exists.
        # https://tensorflow.org/api_docs/python/tf/raw_ops/MapUnstage
        dummy = [tf.zeros([0], dtype) for dtype in self._dtypes]
        with tf.control_dependencies([self.put(key, dummy)]):
            return tf.group(self.take(key))

    def clear(self) -> Any:
        return ops.MapClear(**self._map)


class Session(tf.compat.v1.Session):
    """A session over the ps tasks and at most one worker, which is what lets workers come and go.

    Its master is that worker, or else the first ps. Feeds and fetches then travel with the call itself, which saves
    more than half of the messages that a master in the trainer would send. A call to a master that is lost never
    returns, and neither does closing the session. So only ``end`` closes it, on a thread that can be abandoned.
    """

    def __init__(self, graph: Any, ps: Sequence[str], worker: tuple[int, str] | None = None) -> None:
        """Open the session. ``ps`` are addresses, and ``worker`` is a task index with an address.

        No two workers may have the same index: a server closes a master's sessions when another takes its name.
        """
        jobs = {PS_JOB: dict(enumerate(ps))}
        master = ps[0]
        if worker:
            task, master = worker
            jobs[WORKER_JOB] = {task: master}
        config = tf.compat.v1.ConfigProto(cluster_def=tf.train.ClusterSpec(jobs).as_cluster_def())
        # Soft placement moves only the ops that have no GPU kernel. WorkerConnection checks that the GPU is there.
        config.allow_soft_placement = True
        config.experimental.share_session_state_in_clusterspec_propagation = True
        # Grappler delays the first call of each kind, and does nothing for the few ops on a ps.
        config.graph_options.rewrite_options.disable_meta_optimizer = worker is None
        super().__init__(f"grpc://{master}", graph, config)

    def run_directly(
        self, targets: Sequence[Any], feeds: Mapping[Any, NDArray[Any]], fetches: Sequence[Any] = ()
    ) -> list[Any]:
        """Do what ``run`` does, without its checks and conversions, which cost more than the call itself.

        The session must have run before, and each feed must have its placeholder's dtype.
        """
        # These are private APIs of TensorFlow 2.22, as BaseSession._do_run uses them.
        # https://github.com/tensorflow/tensorflow/blob/master/tensorflow/python/client/session.py
        inputs = {tensor._as_tf_output(): value for tensor, value in feeds.items()}
        outputs = [tensor._as_tf_output() for tensor in fetches]
        return list(self._call_tf_sessionrun(None, inputs, outputs, [op._c_op for op in targets], None))

    def end(self, clear: Any = None) -> None:
        """Run ``clear``, and close. That also cancels a call which is still going on."""
        try:
            try:
                if clear is not None:
                    self.run(clear)
            finally:
                self.close()
        except Exception:  # with a lost node, either may block and then raise
            log.debug("A session did not end cleanly", exc_info=True)

    def __del__(self) -> None:
        # TensorFlow's own would close it, on whichever thread happens to drop the last reference.
        # https://github.com/tensorflow/tensorflow/blob/master/tensorflow/python/client/session.py
        if self._closed:
            super().__del__()
