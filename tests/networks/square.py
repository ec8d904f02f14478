"""A TensorFlow 1 build function whose kernel fits whether or not it is transposed."""

import tensorflow as tf


def dense(x, **kwargs):
    x.set_shape([None, 3])
    return tf.matmul(x, tf.get_variable("fc/weight", [3, 3]))
