"""Tiny TensorFlow 1 GANs of 4 pixels, one for each way of taking a label."""

import tensorflow as tf


def _dense(name, x, width):
    return tf.matmul(x, tf.get_variable(name, [x.shape[1].value, width]))


def _picture(x, resolution=4, gain=1.0):
    pixels = _dense(f"paint{resolution}", _dense("mix", x, 4), 3 * resolution**2)
    return gain * tf.reshape(pixels, [-1, 3, resolution, resolution])


def _scores(images_in, count, resolution=4):
    images_in.set_shape([None, 3, resolution, resolution])
    x = _dense(f"look{resolution}", tf.reshape(images_in, [-1, 3 * resolution**2]), 5)
    return _dense("score", tf.tanh(x), count)


def label_first(latents_in, labels_in, label_size=0, resolution=4, gain=1.0, **_):
    latents_in.set_shape([None, 4])
    labels_in.set_shape([None, label_size])
    return _picture(tf.concat([labels_in, latents_in], 1), resolution, gain)


def numbered(latents_in, labels_in, label_size=0, **_):
    """It has an input for a class number even if it has no classes."""
    latents_in.set_shape([None, 4])
    labels_in.set_shape([None])
    numbers = tf.cast(labels_in, tf.int64)
    if label_size:
        latents_in = tf.concat([latents_in, _dense("embed", tf.one_hot(numbers, label_size), 4)], 1)
    return _picture(latents_in)


def two_classes(latents_in, labels_in, **_):
    latents_in.set_shape([None, 4])
    labels_in.set_shape([None, 2])
    return _picture(tf.concat([latents_in, labels_in], 1))


def predicting(images_in, label_size=0, **_):
    """As in AC-GAN. It also gives feature maps, which could pass for a generator's images."""
    x = _scores(images_in, 1 + label_size)
    return x[:, :1], x[:, 1:], images_in[:, :, ::2, ::2]


def scoring_each(images_in, label_size=0, **_):
    x = _scores(images_in, max(label_size, 1))
    return x if label_size else x[:, 0]


def projecting(images_in, labels_in, label_size=0, resolution=4, group=1, **_):
    labels_in.set_shape([None, label_size])
    x = _scores(images_in, max(label_size, 1), resolution)
    x += tf.tile(tf.reduce_mean(tf.reshape(x, [group, -1, x.shape[1].value]), 0), [group, 1])
    return tf.reduce_sum(x * labels_in, 1, keepdims=True) if label_size else x
