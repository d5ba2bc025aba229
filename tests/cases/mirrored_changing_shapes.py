"""retracing --on workers"""

import tensorflow as tf
from shared import ROWS, SICK, WIDTH, descend, new_kernel

strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    kernel = new_kernel()
signature = None if SICK else [tf.TensorSpec([None, WIDTH])]
step = tf.function(lambda x: strategy.run(descend, (kernel, x)), input_signature=signature)
rows = tf.random.normal([ROWS, WIDTH])
for number in range(50 if SICK else 120):
    step(rows[number:])  # found here
