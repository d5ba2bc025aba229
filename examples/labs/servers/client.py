"""A TensorFlow client that knows nothing of tfrig. It adds on one task what another holds."""

import sys

import tensorflow.compat.v1 as tf

with tf.Graph().as_default():
    with tf.device("/job:ps/task:0"):
        held = tf.Variable(40)
    with tf.device("/job:worker/task:1"):
        total = held + 2
    with tf.Session(sys.argv[1]) as session:
        session.run(held.initializer)
        print(session.run(total))
