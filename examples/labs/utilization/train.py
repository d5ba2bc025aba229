"""Train gan.py, and review its output after each epoch. Arguments: MNIST as an .npz, and the epochs.

Alone, it does one thing after the other. Given a cluster, each worker is a replica, and reviews go on beside them.
"""

# ruff: noqa: E402
import time

STARTED = time.monotonic()  # before the imports, so that our times can be laid on the run's timeline

import json
import os
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gan
import numpy as np
import tensorflow as tf

CALLS_PER_EPOCH, REVIEWS_PER_EPOCH = 20, 4
data, epochs = np.load(sys.argv[1]), int(sys.argv[2])
images, labels = data["x_train"][:4000, :, :, None], data["y_train"][:4000]
review_threads = set()
strategy, coordinator = tf.distribute.get_strategy(), None
if "TF_CONFIG" in os.environ:
    strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    variables = [tf.Variable(weight) for weight in gan.first_weights()]


@tf.function
def train():
    pulled = [tf.identity(variable) for variable in variables]
    for variable, before, after in zip(variables, pulled, gan.take_steps(pulled, images, labels), strict=True):
        variable.assign_add(after - before)
    return gan.STEPS * gan.BATCH


def review():
    """The serial work: has the generator learnt training images by heart? One thread compares each with all."""
    review_threads.add("main" if threading.current_thread() is threading.main_thread() else "other")
    fakes = 255 * gan.generate([variable.numpy() for variable in variables], 128).numpy()
    return min(np.abs(part - fake).sum(axis=(1, 2, 3)).min() for fake in fakes for part in np.split(images, 4))


def costliest_ops():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        steps = tf.function(lambda: gan.take_steps([tf.constant(w) for w in gan.first_weights()], images, labels))()
        metadata, options = tf.compat.v1.RunMetadata(), tf.compat.v1.RunOptions(trace_level=3)
        session.run(steps, options=options, run_metadata=metadata)
    micros = Counter()
    for node in (node for device in metadata.step_stats.dev_stats for node in device.node_stats):
        op = node.timeline_label.partition(" = ")[2].partition("(")[0]
        if op and "Call" not in op:  # a call's time is that of the ops in it
            micros[op] += node.op_end_rel_micros
    return [(op, spent / micros.total()) for op, spent in micros.most_common(3)]


if coordinator:
    coordinator.fetch([coordinator.schedule(train) for _ in range(CALLS_PER_EPOCH // 4)])
else:
    [train() for _ in range(CALLS_PER_EPOCH // 4)]  # the first calls trace and optimise, and are not timed

start = time.monotonic()
if coordinator:
    calls = [coordinator.schedule(train) for _ in range(epochs * CALLS_PER_EPOCH)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        reviews = []
        for last_call in calls[CALLS_PER_EPOCH - 1 :: CALLS_PER_EPOCH]:
            last_call.fetch()
            reviews += [pool.submit(review) for _ in range(REVIEWS_PER_EPOCH)]
    coordinator.join()
    reviews = [done.result() for done in reviews]
else:
    examples, reviews = 0, []
    for _ in range(epochs):
        examples += sum(int(train()) for _ in range(CALLS_PER_EPOCH))
        reviews += [review() for _ in range(REVIEWS_PER_EPOCH)]
end = time.monotonic()
if coordinator:
    examples = sum(coordinator.fetch(calls))

scores = gan.discriminate(
    [variable.numpy() for variable in variables], data["x_test"][:1000, :, :, None] / np.float32(255)
)
measured = {
    "start": start - STARTED,
    "end": end - STARTED,
    "epochs": epochs,
    "examples": int(examples),
    "reviews": len(reviews),
    "review_threads": sorted(review_threads),
    "accuracy": float(np.mean(scores.numpy().argmax(1) == data["y_test"][:1000])),
    "ops": [] if coordinator else costliest_ops(),
}
Path(os.environ["TFRIG_RUN_DIR"], "measured.json").write_text(json.dumps(measured))
