"""Starts its own server on every node, as TensorFlow's guide does. The chief sends one op to each."""

import json
import os

import tensorflow as tf

config = json.loads(os.environ["TF_CONFIG"])
job, index = config["task"]["type"], config["task"]["index"]
if job != "chief":
    tf.distribute.Server(tf.train.ClusterSpec(config["cluster"]), job, index).join()
tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(config["cluster"]), job_name="chief")
for device in ("/job:ps/task:0", "/job:worker/task:0", "/job:worker/task:1"):
    with tf.device(device):
        print("ran on", (tf.random.uniform([]) + 1).device)
