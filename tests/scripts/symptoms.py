"""Scripts with one fault each. Arguments: the fault's name, and "cured" for the same work without it."""

import os
import sys
import threading
import time

import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
cured = "cured" in sys.argv


def for_seconds(seconds, *calls):
    def repeat(call):
        while time.monotonic() < until:
            call()

    until = time.monotonic() + seconds
    threads = [threading.Thread(target=repeat, args=(call,)) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def on_workers(build):
    """A call for each of two workers, which runs build()'s tensor there."""
    work = []
    for task in range(2):
        with tf.device(f"/job:worker/task:{task}"):
            work.append(tf.reduce_sum(build()))
    session = tf.Session(os.environ["TFRIG_TARGET"])
    session.run(tf.global_variables_initializer())
    return [lambda tensor=tensor: session.run(tensor) for tensor in work]


def product():
    matrix = tf.random.normal([700, 700])
    return matrix @ matrix @ matrix


def no_strategy():
    session, work = tf.Session(), product()
    for_seconds(4, lambda: session.run(work))


def serial_phase():
    calls = on_workers(product)
    for _ in range(6):
        for_seconds(0.8, *calls)
        for_seconds(0 if cured else 0.7, lambda: sum(range(1000)))


def ps_imbalance():
    sizes = (200_000, 200_000) if cured else (400_000, 10)
    variables = []
    for task, size in enumerate(sizes):
        with tf.device(f"/job:ps/task:{task}"):
            variables.append(tf.Variable(tf.ones([size])))
    for_seconds(7, *on_workers(lambda: product() + tf.reduce_sum(tf.concat(variables, 0))))


def many_variables():
    for index in range(1 if cured else 6000):
        with tf.device("/job:ps/task:0"):
            tf.Variable(tf.zeros([2]), name=f"v{index}")
    for_seconds(2, *on_workers(product))


def memory_growth():
    kept = []
    for_seconds(13, lambda: (kept.append(b"x" * (3 << 20)), cured and kept.clear(), time.sleep(0.1)))


globals()[sys.argv[1]]()
