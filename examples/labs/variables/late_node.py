"""One variable, and as slow a start: here the second ps comes up eight seconds late. It runs on every node."""

import importlib
import json
import os
import time

config = json.loads(os.environ["TF_CONFIG"])
job, index = config["task"]["type"], config["task"]["index"]
if job == "worker":
    raise SystemExit  # they have no part in this
if (job, index) == ("ps", 1):
    time.sleep(8)

tf = importlib.import_module("tensorflow.compat.v1")
tf.disable_eager_execution()
server = tf.distribute.Server(tf.train.ClusterSpec({j: config["cluster"][j] for j in ("chief", "ps")}), job, index)
if job == "ps":
    server.join()
with tf.device("/job:ps/task:1"):
    tf.Variable(0)
started = time.monotonic()
with tf.train.MonitoredTrainingSession(server.target):
    print(f"One variable was ready after {time.monotonic() - started:.1f} s.")
