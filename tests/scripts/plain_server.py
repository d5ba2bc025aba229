"""A TensorFlow server that knows nothing of tfrig. Arguments: the cluster as JSON, the job and the index."""

import json
import sys

import tensorflow as tf

server = tf.distribute.Server(tf.train.ClusterSpec(json.loads(sys.argv[1])), sys.argv[2], int(sys.argv[3]))
print("is ready", flush=True)
server.join()
