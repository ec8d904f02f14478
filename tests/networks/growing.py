"""A TensorFlow 1 generator that grows with `lod`, its two halves, and a discriminator."""

import numpy as np
import tensorflow as tf


def _kernel(shape):
    spread = tf.constant(np.float32(np.prod(shape[:-1]) ** -0.5))
    return spread * tf.get_variable("weight", shape, initializer=tf.initializers.random_normal())


def _finish(x):
    shift = tf.get_variable("bias", [x.shape[1]], initializer=tf.zeros_initializer)
    x = x + shift[:, np.newaxis, np.newaxis]
    return tf.maximum(0.3 * x, x)


def _convolve(name, x, channels, size, stride=1):
    with tf.variable_scope(name):
        w = _kernel([size, size, x.shape[1].value, channels])
        return _finish(tf.nn.conv2d(x, w, [1, 1, stride, stride], "SAME", data_format="NCHW"))


def _stage(x, index):
    with tf.variable_scope("Stage%d" % index):  # noqa: UP031
        if index == 0:
            with tf.variable_scope("Seed"):
                flat = tf.matmul(x, _kernel([int(x.shape[1]), 4 * 2 * 3]))
                return _finish(tf.reshape(flat, [-1, 4, 2, 3]))
        with tf.variable_scope("Up"):
            shape = [tf.shape(x)[0], 4, x.shape[2] * 2, x.shape[3] * 2]
            w = _kernel([3, 3, 4, 4])
            x = _finish(tf.nn.conv2d_transpose(x, w, shape, [1, 1, 2, 2], data_format="NCHW"))
        return _convolve("Mix", x, 4, 3)


def _enlarge(image, times):
    _, channels, height, width = image.shape.as_list()
    blocks = tf.tile(image[:, :, :, None, :, None], [1, 1, 1, times, 1, times])
    return tf.reshape(blocks, [-1, channels, height * times, width * times])


def generator(latents_in, labels_in, stages=3, label_size=0, is_template_graph=False, **_):
    latents_in.set_shape([None, 6])
    labels_in.set_shape([None, label_size])
    lod = tf.get_variable("lod", initializer=np.float32(0), trainable=False)

    def descend(x, index):
        x, left = _stage(x, index), stages - 1 - index

        def here():
            return _enlarge(_convolve(f"Paint{index}", x, 3, 1), 2**left)

        def blended():
            share = tf.clip_by_value(lod - (left - 1), 0.0, 1.0)
            return share * here() + (1 - share) * descend(x, index + 1)

        if left == 0:
            return here()
        return blended() if is_template_graph else tf.cond(lod >= left, here, blended)

    with tf.variable_scope(
        tf.get_variable_scope(), reuse=tf.AUTO_REUSE, auxiliary_name_scope=False
    ):
        images = descend(tf.concat([latents_in, labels_in], 1), 0)
    return tf.identity(images, name="images_out")


def part(x_in, first=0, last=2, latent_depth=6, latent_size=None, **_):
    x_in.set_shape(latent_size or [None, latent_depth])
    for index in range(first, last + 1):
        x_in = _stage(x_in, index)
    return x_in, _convolve(f"Paint{last}", x_in, 3, 1)


def discriminator(images_in, group=4, **_):
    images_in.set_shape([None, 3, 8, 12])
    x = _convolve("Look", images_in, 4, 3, stride=2)
    with tf.variable_scope("Spread"):
        members = tf.minimum(tf.shape(x)[0], group)
        grouped = tf.reshape(x, [members, -1, 4 * 4 * 6])
        variance = tf.reduce_mean(tf.square(grouped - tf.reduce_mean(grouped, 0)), [0, 2])
        spread = tf.tile(tf.sqrt(variance + 1e-4), [members])
    with tf.variable_scope("Score"):
        pooled = tf.nn.avg_pool(x, [1, 1, 3, 3], [1, 1, 2, 2], "SAME", data_format="NCHW")
        scores = tf.matmul(tf.reshape(pooled, [-1, 24]), _kernel([24, 2])) + spread[:, None]
    return tf.identity(scores[:, :1], name="scores_out"), tf.identity(scores[:, 1:], name="rest")
