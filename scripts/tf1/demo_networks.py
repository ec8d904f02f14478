"""A small class-conditional GAN for 32x32 digits, in TensorFlow 1. The demo pickle embeds this."""

import dnnlib.tflib as tflib
import numpy as np
import tensorflow as tf


def weight(shape):
    """Stored with unit variance and scaled on use, so one learning rate suits every layer."""
    stored = tf.get_variable("weight", shape, initializer=tf.initializers.random_normal())
    return stored * np.sqrt(2 / np.prod(shape[:-1]))


def biased(x):
    return x + tf.get_variable("bias", [x.shape[-1]], initializer=tf.initializers.zeros())


def dense(x, units):
    return biased(tf.matmul(x, weight([x.shape[1].value, units])))


def convolve(x, channels, size, stride=1):
    kernel = weight([size, size, x.shape[3].value, channels])
    return biased(tf.nn.conv2d(x, kernel, [1, stride, stride, 1], "SAME"))


def double_size(x):
    _, height, width, channels = x.shape.as_list()
    x = tf.concat([x, x], axis=3)
    x = tf.concat([x, x], axis=2)
    return tf.reshape(x, [-1, 2 * height, 2 * width, channels])


def unit_length(x):
    return x * tf.rsqrt(tf.reduce_mean(x * x, axis=-1, keepdims=True) + 1e-8)


def draw(codes_in, code_size=64, randomize_noise=True, **_):
    codes_in.set_shape([None, code_size])
    with tf.variable_scope("4x4"):
        x = tf.nn.leaky_relu(tf.reshape(dense(codes_in, 4 * 4 * 32), [-1, 4, 4, 32]))
    for index, (size, channels) in enumerate([(8, 48), (16, 32), (32, 12)]):
        normal = tf.initializers.random_normal()
        noise = tf.get_variable(f"noise{index}", [1, size, size, 1], None, normal, trainable=False)
        if randomize_noise:
            noise = tf.random_normal([tf.shape(x)[0], size, size, 1])
        with tf.variable_scope(f"{size}x{size}"):
            x = convolve(double_size(unit_length(x)), channels, 3)
            x += noise * tf.get_variable("grain", [], initializer=tf.initializers.zeros())
            x = tf.nn.leaky_relu(x)
    with tf.variable_scope("ToGrey"):
        x = tf.tanh(convolve(x, 1, 3))
    return tf.transpose(x, [0, 3, 1, 2], name="images_out")


def generator(latents_in, labels_in, truncation_psi=0.8, is_training=False, components=None, **kw):
    latents_in.set_shape([None, 24])
    labels_in.set_shape([None, 10])
    kw.pop("is_template_graph", None)
    if "synthesis" not in components:
        components.synthesis = tflib.Network("G_synthesis", func_name=draw, **kw)
    with tf.variable_scope("Code"):
        latents = latents_in if is_training else latents_in * truncation_psi
        codes = tf.nn.leaky_relu(dense(tf.concat([latents, labels_in * 4], axis=1), 64))
    return tf.identity(components.synthesis.get_output_for(codes, **kw), name="images_out")


def discriminator(images_in, labels_in, **_):
    images_in.set_shape([None, 1, 32, 32])
    labels_in.set_shape([None, 10])
    x = tf.transpose(images_in, [0, 2, 3, 1])
    for size, channels in [(16, 16), (8, 32), (4, 48)]:
        with tf.variable_scope(f"{size}x{size}"):
            x = tf.nn.leaky_relu(convolve(x, channels, 4, stride=2))
    with tf.variable_scope("Features"):
        x = tf.nn.leaky_relu(dense(tf.reshape(x, [-1, 4 * 4 * 48]), 56))
    with tf.variable_scope("Scores"):
        scores = tf.reduce_sum(dense(x, 10) * labels_in, axis=1, keepdims=True)
    return tf.identity(scores, name="scores_out")
