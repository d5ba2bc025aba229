"""Starts its own profiler twice, and then traces a session, each time while one of tfrig's traces is under way."""

import os
import time
from pathlib import Path

import tensorflow as tf

square = tf.function(lambda: tf.ones([200, 200]) * tf.random.normal([]) @ tf.ones([200, 200]))


def await_tfrigs_trace():
    square()
    until = time.monotonic() + 60
    while not tf.profiler.experimental.Trace("probe")._traceme:  # it is made only while some profiler runs
        assert time.monotonic() < until, "tfrig took no trace"
        square()


with tf.Graph().as_default():
    total, session = tf.reduce_sum(tf.random.normal([9])), tf.compat.v1.Session()
session.run(total)
for number in range(2):
    await_tfrigs_trace()
    with tf.profiler.experimental.Profile(f"{os.environ['TFRIG_RUN_DIR']}/own/{number}"):
        square()
print("profiles", len(list(Path(os.environ["TFRIG_RUN_DIR"], "own").rglob("*.xplane.pb"))))
await_tfrigs_trace()
options, metadata = tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.FULL_TRACE), tf.compat.v1.RunMetadata()
session.run(total, options=options, run_metadata=metadata)
print("step stats", bool(metadata.step_stats.dev_stats))
