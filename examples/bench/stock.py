"""Stock ParameterServerStrategy with a ClusterCoordinator, as TensorFlow's guide to it recommends."""

import zipfile

import common
import keras
import numpy as np
import tensorflow as tf

#: In a race, the coordinator lowers the learning rate this often. A schedule in the step would read the ps more.
STAGES = 16

settings = common.settings()
strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    model = common.build_model(keras, settings)
    optimizer = keras.optimizers.SGD(settings.learning_rate)
    optimizer.build(model.trainable_variables)
first_weights = model.get_weights()
loss_of = keras.losses.SparseCategoricalCrossentropy()
x, y = common.load(settings, "train")
with zipfile.ZipFile(settings.data) as archive:  # it is not compressed, so the pixels end where the next array begins
    pixels_end = archive.getinfo("y_train.npy").header_offset


def dataset() -> tf.data.Dataset:
    """Each worker reads the pixels itself. As a constant in the graph they would take long to send."""
    pixels = tf.io.decode_raw(tf.io.read_file(settings.data), tf.uint8)[pixels_end - x.size : pixels_end]
    images = tf.cast(tf.reshape(pixels, x.shape), tf.float32) / 255
    return common.batches(tf, images, y).prefetch(2)


def step(batch: tuple[tf.Tensor, tf.Tensor]) -> None:
    with tf.GradientTape() as tape:
        loss = loss_of(batch[1], model(batch[0], training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


@tf.function
def call(iterator: tf.data.Iterator) -> None:
    for _ in tf.range(settings.steps_per_call) if settings.steps_per_call > 1 else range(1):
        strategy.run(step, (next(iterator),))


iterator = iter(coordinator.create_per_worker_dataset(dataset))


def train(calls: int) -> None:
    # Calls take the rate that they find, so the stages must end together. Each has work for every worker.
    workers = len(tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec().job_tasks("worker"))
    rounds = np.array_split(np.arange(calls), -(-calls // workers))
    for stage in np.array_split(np.arange(len(rounds)), min(STAGES, len(rounds)) if settings.accuracy else 1):
        optimizer.learning_rate = settings.learning_rate * (1 - stage[0] / len(rounds))
        for _ in range(sum(len(rounds[i]) for i in stage)):
            coordinator.schedule(call, (iterator,))
        coordinator.join()


train(4)  # every worker traces
common.measure(
    settings,
    len(x),
    common.BATCH_SIZE,
    lambda: model.set_weights(first_weights),
    train,
    lambda: common.keras_accuracy(model, settings),
)
