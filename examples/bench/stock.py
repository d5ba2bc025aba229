"""Stock ParameterServerStrategy with a ClusterCoordinator, as TensorFlow's guide to it recommends."""

import time

import common
import keras
import tensorflow as tf

settings = common.settings()
strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    model = common.build_model(keras)
    optimizer = keras.optimizers.SGD(settings.learning_rate)
    optimizer.build(model.trainable_variables)
loss_of = keras.losses.SparseCategoricalCrossentropy()
x, y = common.load(settings, "train")


def dataset() -> tf.data.Dataset:
    return common.batches(tf, x, y, settings.batch_size)


def step(batch: tuple[tf.Tensor, tf.Tensor]) -> None:
    with tf.GradientTape() as tape:
        loss = loss_of(batch[1], model(batch[0], training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


@tf.function
def call(iterator: tf.data.Iterator) -> None:
    for _ in tf.range(settings.steps_per_call) if settings.steps_per_call > 1 else range(1):
        strategy.run(step, (next(iterator),))


iterator = iter(coordinator.create_per_worker_dataset(dataset))


def train(steps: int) -> int:
    calls = max(1, steps // settings.steps_per_call)
    for _ in range(calls):
        coordinator.schedule(call, (iterator,))
    coordinator.join()
    return calls * settings.steps_per_call * settings.batch_size


train(200)
started, examples = time.monotonic(), 0
while time.monotonic() - started < settings.seconds:
    examples += train(500)
common.report(examples, time.monotonic() - started)
