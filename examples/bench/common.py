"""What the benchmark's peers share: the same models, data and batch as tfrig's own run."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import numpy as np


def settings() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", required=True)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--learning-rate", type=float, default=0.1)
    parser.add_argument("--steps-per-call", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=5)
    return parser.parse_args()


def load(settings: argparse.Namespace, split: str) -> tuple[Any, Any]:
    with np.load(settings.data) as data:
        return data[f"x_{split}"].reshape(-1, 28, 28), data[f"y_{split}"]


def build_model(keras: Any) -> Any:
    layers = keras.layers
    hidden = [layers.Flatten(), layers.Dense(128, activation="relu")]
    return keras.Sequential([keras.Input((28, 28)), *hidden, layers.Dense(10, activation="softmax")])


def batches(tf: Any, x: Any, y: Any, batch_size: int) -> Any:
    """Shuffling indexes and gathering whole batches is several times quicker than shuffling examples."""
    x, y = tf.constant(x), tf.constant(y)
    indexes = tf.data.Dataset.range(len(x)).shuffle(len(x)).repeat().batch(batch_size, drop_remainder=True)
    return indexes.map(lambda i: (tf.cast(tf.gather(x, i), tf.float32) / 255, tf.gather(y, i))).prefetch(2)


def report(examples: int, seconds: float) -> None:
    measured = {"examples_per_second": examples / seconds}
    Path(os.environ["TFRIG_RUN_DIR"], "measured.json").write_text(json.dumps(measured))
