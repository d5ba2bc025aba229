"""The beginners' softmax MNIST, against grpc:// targets. Each master has a client thread of its own."""

import argparse
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow.compat.v1 as tf

parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("--masters", type=int, nargs="+")
parser.add_argument("--replicas", action="store_true", help="the cure: say where each replica's ops go")
parser.add_argument("--send-cluster", action="store_true", help="describe the cluster in each session's config")
flags = parser.parse_args()
workers = json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"]
data = np.load(flags.data)
images, labels = data["x_train"].reshape(-1, 784) / np.float32(255), data["y_train"]
tf.disable_eager_execution()


def build(master):
    setter = tf.train.replica_device_setter(ps_tasks=1, worker_device=f"/job:worker/task:{master}")
    with tf.device(setter if flags.replicas else None), tf.variable_scope("softmax", reuse=tf.AUTO_REUSE):
        x, y = tf.placeholder(tf.float32, [None, 784]), tf.placeholder(tf.int32, [None])
        weights = tf.get_variable("weights", [784, 10], initializer=tf.zeros_initializer())
        bias = tf.get_variable("bias", [10], initializer=tf.zeros_initializer())
        loss = tf.losses.sparse_softmax_cross_entropy(y, x @ weights + bias)
        return x, y, tf.train.GradientDescentOptimizer(0.5).minimize(loss)


def client(session, replica):
    """Train for five seconds."""
    x, y, step = replica
    until = time.monotonic() + 5
    while time.monotonic() < until:
        batch = np.random.randint(len(images), size=100)
        session.run(step, {x: images[batch], y: labels[batch]})


replicas = [build(master) for master in flags.masters]
initialise = tf.global_variables_initializer()
config = tf.ConfigProto()
if flags.send_cluster:
    config.cluster_def.CopyFrom(tf.train.ClusterSpec({"node": workers}).as_cluster_def())  # the job needs a new name
    config.experimental.share_session_state_in_clusterspec_propagation = True
sessions = [tf.Session(f"grpc://{workers[master]}", config=config) for master in flags.masters]
sessions[0].run(initialise)
with ThreadPoolExecutor() as pool:
    list(pool.map(client, sessions, replicas))
