"""Lets the trainer, which sees no GPU, trace a training step for workers that have one."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import tensorflow as tf
from keras.src.backend.tensorflow import rnn

from tfrig.common.job import Nodes


def all_workers_have_cudnn(nodes: Nodes) -> bool:
    """Return whether every worker is known to have an NVIDIA GPU, as they must to share a trace that uses cuDNN."""
    if nodes.gpus:
        return True
    workers = [address for address in nodes.addresses if address.role == "worker"]
    # The GPU of a server without tfrig's agent may be AMD's.
    return bool(workers) and all(worker.has_gpu and worker.has_agent for worker in workers)


@contextmanager
def using_cudnn() -> Iterator[None]:
    """Trace the LSTM and GRU layers that this block calls with cuDNN's kernels, which only a GPU can run.

    Keras chooses by the devices of the process that traces, and not by those that will run the graph. See cudnn_ok in
    https://github.com/keras-team/keras/blob/master/keras/src/backend/tensorflow/rnn.py
    """
    graph = tf.compat.v1.get_default_graph()
    with patch.multiple(rnn, lstm=_assuming_gpu(rnn.lstm, graph), gru=_assuming_gpu(rnn.gru, graph)):
        yield


def _assuming_gpu(fused_loop: Callable[..., Any], graph: Any) -> Callable[..., Any]:
    """Wrap Keras's lstm or gru function so that it finds a GPU while it traces into ``graph``.

    Where the wrapper raises NotImplementedError, the layer falls back on its plain loop.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        # cuDNN gives other outputs at masked steps, and fails on sequences that are padded on the left or empty:
        # https://github.com/tensorflow/tensorflow/issues/36139
        if inspect.signature(fused_loop).bind(*args, **kwargs).arguments["mask"] is not None:
            raise NotImplementedError
        # Another graph is that of the user's own tf.function, whose trace the trainer may reuse to evaluate on its CPU.
        if tf.compat.v1.get_default_graph() is not graph:
            raise NotImplementedError
        with patch.object(rnn, "_is_gpu_available", lambda: True):
            return fused_loop(*args, **kwargs)

    return call
