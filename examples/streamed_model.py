"""tfrig train --model examples/streamed_model.py --data FOLDER

FOLDER holds train.bin and test.bin, each a run of records: one byte for the label and 784 for the pixels.
"""

import keras
import tensorflow as tf


def build_dataset(path: str, split: str) -> tf.data.Dataset:
    def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        values = tf.reshape(tf.io.decode_raw(record, tf.uint8), [785])
        return tf.cast(values[1:], tf.float32) / 255, tf.cast(values[0], tf.int32)

    return tf.data.FixedLengthRecordDataset(f"{path}/{split}.bin", 785).shuffle(1000).map(parse)


def build_model() -> keras.Model:
    return keras.Sequential([keras.Input((784,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)])
