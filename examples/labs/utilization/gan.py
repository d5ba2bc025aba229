"""A small semi-supervised DCGAN, as plain functions of its weights.

The discriminator has ten outputs, one for each digit; all ten being low stands for "fake" (Salimans et al. 2016).
"""

import numpy as np
import tensorflow as tf

BATCH, STEPS, LABELLED = 64, 4, 500
GENERATOR = [(32, 7 * 7 * 32), (4, 4, 16, 32), (4, 4, 1, 16)]
DISCRIMINATOR = [(4, 4, 1, 16), (4, 4, 16, 32), (7 * 7 * 32, 10)]


def first_weights():
    random = np.random.default_rng(0)
    return [random.normal(0, 0.08, shape).astype(np.float32) for shape in GENERATOR + DISCRIMINATOR]


def generate(weights, count):
    x = tf.nn.relu(tf.reshape(tf.random.normal([count, 32]) @ weights[0], [count, 7, 7, 32]))
    x = tf.nn.relu(tf.nn.conv2d_transpose(x, weights[1], [count, 14, 14, 16], 2))
    return tf.sigmoid(tf.nn.conv2d_transpose(x, weights[2], [count, 28, 28, 1], 2))


def discriminate(weights, images):
    x = tf.nn.leaky_relu(tf.nn.conv2d(images, weights[3], 2, "SAME"))
    x = tf.nn.leaky_relu(tf.nn.conv2d(x, weights[4], 2, "SAME"))
    return tf.reshape(x, [-1, 7 * 7 * 32]) @ weights[5]


def take_steps(weights, images, labels):
    """The weights after STEPS steps. Only the first LABELLED images are used with their labels."""
    images, labels = tf.constant(images), tf.constant(labels)
    for _ in tf.range(STEPS):
        known, unknown = (tf.random.uniform([BATCH], 0, limit, tf.int32) for limit in (LABELLED, len(images)))
        real = tf.cast(tf.gather(images, tf.concat([known, unknown], 0)), tf.float32) / 255
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(weights)
            digits, unlabelled = tf.split(discriminate(weights, real), 2)
            real_score = tf.reduce_logsumexp(unlabelled, 1)
            fake_score = tf.reduce_logsumexp(discriminate(weights, generate(weights, BATCH)), 1)
            supervised = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.gather(labels, known), digits)
            judging = tf.reduce_mean(supervised + 0.1 * (tf.nn.softplus(-real_score) + tf.nn.softplus(fake_score)))
            fooling = tf.reduce_mean(tf.nn.softplus(-fake_score))
        gradients = tape.gradient(fooling, weights[:3]) + tape.gradient(judging, weights[3:])
        weights = [w - 0.1 * tf.clip_by_norm(g, 1) for w, g in zip(weights, gradients, strict=True)]
    return weights
