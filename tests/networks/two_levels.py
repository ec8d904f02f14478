"""A layer that a variable chooses, as a growing network's `lod` does."""

import numpy as np
import tensorflow as tf


def build(x, **kwargs):
    x.set_shape([None, 3])
    w = tf.get_variable("w", [3, 3], initializer=tf.constant_initializer(np.cos(np.arange(9))))
    level = tf.get_variable("lod", [], initializer=tf.zeros_initializer(), trainable=False)
    return tf.cond(level < 1, lambda: tf.tanh(x @ w), lambda: tf.sin(x @ w) * level)
