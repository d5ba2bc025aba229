"""What the Session cases share."""

import os
from concurrent.futures import ThreadPoolExecutor

import tensorflow.compat.v1 as tf
from shared import for_seconds, new_kernel

tf.disable_eager_execution()
PS, WORKERS = "/job:ps/task:0", ["/job:worker/task:0", "/job:worker/task:1"]


def replicas(build):
    """``build(kernel)`` on each worker."""
    with tf.device(PS):
        kernel = new_kernel()
    built = []
    for device in WORKERS:
        with tf.device(device):
            built.append(build(kernel))
    return built


def open_session():
    session = tf.Session(os.environ["TFRIG_TARGET"])
    session.run(tf.global_variables_initializer())
    return session


def side_by_side(session, steps):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda step: [session.run(step) for _ in for_seconds()], steps))
