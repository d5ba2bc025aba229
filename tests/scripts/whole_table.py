"""Reads all of a table from the ps in each step, until it is stopped."""

import time

import tensorflow as tf

strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    words = tf.Variable(tf.ones([1000, 100]))
step = tf.function(lambda: tf.reduce_sum(words * tf.random.normal([100])))
while True:
    coordinator.schedule(step).fetch()
    time.sleep(0.02)
