"""Gives all the work to the first worker, for as many seconds as its argument says."""

import os
import sys
import time
from pathlib import Path

import tensorflow as tf

with tf.Graph().as_default(), tf.device("/job:worker/task:0"):
    matrix = tf.random.normal([700, 700])
    work = tf.reduce_sum(matrix @ matrix @ matrix)
    session = tf.compat.v1.Session(os.environ["TFRIG_TARGET"])
session.run(work)
Path(os.environ["TFRIG_RUN_DIR"], "working").touch()
until = time.monotonic() + float(sys.argv[1])
while time.monotonic() < until:
    session.run(work)
