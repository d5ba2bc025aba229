"""Starts its own profiler twice, each time while one of tfrig's traces is under way."""

import os
import time
from pathlib import Path

import tensorflow as tf

square = tf.function(lambda: tf.ones([200, 200]) * tf.random.normal([]) @ tf.ones([200, 200]))
for number in range(2):
    square()
    until = time.monotonic() + 60
    while not tf.profiler.experimental.Trace("probe")._traceme:  # it is made only while some profiler runs
        assert time.monotonic() < until, "tfrig took no trace"
        square()
    for _ in range(5):
        square()
    with tf.profiler.experimental.Profile(f"{os.environ['TFRIG_RUN_DIR']}/own/{number}"):
        square()
print("profiles", len(list(Path(os.environ["TFRIG_RUN_DIR"], "own").rglob("*.xplane.pb"))))
