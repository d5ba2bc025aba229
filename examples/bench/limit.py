"""The limit: the training step in an in-graph loop on one core, with no network and nothing else to do."""

import os

import common

if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1", OMP_NUM_THREADS="1")

import keras
import tensorflow as tf

from tfrig_ps.server import keep_freed_memory

keep_freed_memory()  # as tfrig's workers do
settings = common.settings()
model = common.build_model(keras, settings)
model.compile(keras.optimizers.SGD(settings.learning_rate), "sparse_categorical_crossentropy")
model.optimizer.build(model.trainable_weights)
x, y = map(tf.Variable, common.load(settings, "train"))


@tf.function(jit_compile=settings.xla)
def call(batches: tf.Tensor) -> None:
    for batch in batches:
        with tf.GradientTape() as tape:
            loss = model.compute_loss(y=tf.gather(y, batch), y_pred=model(tf.gather(x, batch), training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


def train(calls: int) -> None:
    for _ in range(calls):
        call(tf.random.uniform([settings.steps_per_call, common.BATCH_SIZE], 0, x.shape[0], tf.int32))


common.measure(
    settings, x.shape[0], common.BATCH_SIZE, lambda: None, train, lambda: common.keras_accuracy(model, settings)
)
