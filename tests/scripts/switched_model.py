"""It trains well until a folder named `nan` or `error` appears in its --data folder."""

import keras
import tensorflow as tf


def build_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def build_dataset(path, split):
    def example(_):
        def there(name):
            return tf.size(tf.io.matching_files(f"{path}/{name}*")) > 0

        read = tf.cond(there("error"), lambda: tf.strings.length(tf.io.read_file(f"{path}/error")), lambda: 0)
        return [1.0 + tf.cast(read, tf.float32)], [tf.where(there("nan"), float("nan"), 2.0)]

    return tf.data.Dataset.range(200).map(lambda i: tuple(map(tf.stack, example(i))))
