"""The counting model with a sleep in each step, so that a long run leaves the CPUs to other tests."""

import keras
import tensorflow as tf
from counting_model import Count


class Sleep(keras.layers.Layer):
    def call(self, x, training=False):
        if not training:
            return x
        one = tf.data.Dataset.from_tensors(0.0)
        layout = {"output_types": [tf.float32], "output_shapes": [[]]}
        slept = tf.raw_ops.SleepDataset(
            input_dataset=tf.data.experimental.to_variant(one), sleep_microseconds=20_000, **layout
        )
        return x + tf.raw_ops.DatasetToSingleElement(dataset=slept, **layout)[0]


def build_model():
    model = keras.Sequential([keras.Input((1,)), Count(), Sleep(), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(1e-4), "mse")
    return model
