"""TensorFlow 1 discriminators for the training tests."""

import tensorflow as tf


def _features(images_in, count):
    images_in.set_shape([None, 3, 8, 12])
    return tf.tanh(tf.reshape(images_in, [-1, 288]) @ tf.get_variable("weight", [288, count]))


def growing(images_in, **_):
    """It has a `lod`, so training grows it."""
    lod = tf.get_variable("lod", initializer=0.0, trainable=False)
    return tf.reduce_sum(_features(images_in, 4), axis=1) / (1 + lod)


def conditional(images_in, labels_in, **_):
    labels_in.set_shape([None, 2])
    return tf.reduce_sum(_features(images_in, 2) * labels_in, axis=1, keepdims=True)


def broken(images_in, **_):
    return tf.reduce_sum(tf.sqrt(_features(images_in, 2) - 2), axis=1)
