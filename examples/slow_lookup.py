"""Word vectors on a parameter server, with a fault for `tfrig run` to find. With the argument "fixed" it has none."""

import sys
import time

import tensorflow as tf

WORDS = 80_000
strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    vectors = tf.Variable(lambda: tf.random.normal([WORDS, 128]))


def look_up(ids: tf.Tensor) -> tf.Tensor:
    if "fixed" in sys.argv:
        return tf.gather(vectors, ids)
    return tf.gather(tf.identity(vectors), ids)


@tf.function
def step() -> None:
    """Push a few words' vectors apart."""
    ids = tf.random.uniform([1000], maxval=WORDS, dtype=tf.int32)
    rows = look_up(ids)
    nearness = tf.nn.softmax(tf.matmul(rows, rows, transpose_b=True) / 128)
    vectors.scatter_sub(tf.IndexedSlices(0.01 * nearness @ rows, ids))


steps, until = 0, time.monotonic() + 8
while time.monotonic() < until:
    for _ in range(20):
        coordinator.schedule(step)
    coordinator.join()
    steps += 20
print(steps, "steps")
