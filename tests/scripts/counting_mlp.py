"""784-128-10, with a weight that counts each example by the number in its first two pixels."""

import keras
import numpy as np
import tensorflow as tf


class Count(keras.layers.Layer):
    def build(self, shape):
        self.seen = self.add_weight((65_536,), "zeros", "int32", trainable=False, name="seen")

    def call(self, x, training=False):
        if training:
            numbers = tf.cast(tf.round(255 * x[:, 0]) + 256 * tf.round(255 * x[:, 1]), tf.int32)
            self.seen.value.scatter_add(tf.IndexedSlices(tf.ones_like(numbers), numbers))
        return x * (np.arange(784) > 1).astype(np.float32)


def build_model():
    layers = [Count(), keras.layers.Dense(128, activation="relu"), keras.layers.Dense(10, activation="softmax")]
    model = keras.Sequential([keras.Input((784,)), *layers])
    model.compile(keras.optimizers.SGD(0.3), "sparse_categorical_crossentropy")
    return model
