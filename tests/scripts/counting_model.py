"""A model whose weights count the examples that it has trained on. Example i is the single feature i."""

import keras
import tensorflow as tf

EXAMPLES = 1000


class Count(keras.layers.Layer):
    def build(self, shape):
        self.seen = self.add_weight((EXAMPLES,), "zeros", "int64", trainable=False, name="seen")

    def call(self, x, training=False):
        if training:
            self.seen.assign_add(tf.math.bincount(tf.cast(x[:, 0], tf.int32), None, EXAMPLES, EXAMPLES, tf.int64))
        return x / EXAMPLES


def build_model():
    layers = [Count(), keras.layers.Dense(256, activation="relu"), keras.layers.Dense(256), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((1,)), *layers])
    model.compile(keras.optimizers.Adam(1e-4), "mse")
    return model
