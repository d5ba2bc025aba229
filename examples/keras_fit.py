"""Keras's fit under either strategy. Keras 3 cannot do this, so pass --keras 2:

tfrig run --keras 2 --on workers examples/keras_fit.py
tfrig run --keras 2 examples/keras_fit.py
"""

import tensorflow as tf

resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
if resolver.task_type == "chief":
    strategy = tf.distribute.ParameterServerStrategy(resolver)
else:
    strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)

with strategy.scope():
    model = tf.keras.Sequential([tf.keras.Input((8,)), tf.keras.layers.Dense(1)])
    model.compile(tf.keras.optimizers.SGD(0.05), "mse")

x = tf.random.stateless_normal([1024, 8], seed=[0, 0])
dataset = tf.data.Dataset.from_tensor_slices((x, tf.reduce_sum(x, axis=1))).repeat().batch(64)
history = model.fit(dataset, epochs=3, steps_per_epoch=50, verbose=0)
print(f"final loss {history.history['loss'][-1]:.3f}")
