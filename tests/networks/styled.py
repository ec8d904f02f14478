"""A TensorFlow 1 generator with components, styles, noise, state and a custom gradient."""

import dnnlib
import dnnlib.tflib as tflib
import numpy as np
import tensorflow as tf
from dnnlib.tflib.ops.fused_bias_act import fused_bias_act
from dnnlib.tflib.ops.upfirdn_2d import upsample_conv_2d


def _normal(name, shape, stddev=1.0, **options):
    start = tf.initializers.random_normal(0, stddev)
    return tf.get_variable(name, shape, initializer=start, **options)


@tf.custom_gradient
def _damped(x):
    """Its gradient is deliberately not its derivative."""
    y = tf.tanh(x)
    return y, lambda dy: dy * (0.5 + y * y)


def mapping(latents_in, labels_in, label_size=0, **_):
    latents_in.set_shape([None, 5])
    labels_in.set_shape([None, label_size])
    with tf.variable_scope("Dense"):
        joined = tf.concat([latents_in, labels_in], axis=1)
        style = _damped(tf.matmul(joined, _normal("weight", [joined.shape[1], 4], 0.5)))
    return tf.tile(style[:, np.newaxis], [1, 2, 1], name="styles_out")


def synthesis(
    styles_in, randomize_noise=True, grouped=True, dtype="float32", is_template_graph=False, **_
):
    styles_in.set_shape([None, 2, 4])
    contrast = tf.get_variable("contrast", initializer=np.float32(1), trainable=False)
    x = tf.cast(_normal("start", [1, 4, 2, 3]), dtype)
    for index, channels in enumerate([4, 3]):
        height, width = 2 * x.shape[2].value, 2 * x.shape[3].value
        noise = _normal(f"noise{index}", [1, 1, height, width], trainable=False)
        with tf.variable_scope(f"Block{index}"):
            w = tf.cast(_normal("weight", [3, 3, 4, channels], 0.2), dtype)
            gains = tf.cast(1 + styles_in[:, index], dtype)
            if grouped and index and not is_template_graph:
                each = tf.reshape(w[:, :, :, None] * tf.transpose(gains)[..., None], [3, 3, 4, -1])
                x = upsample_conv_2d(tf.reshape(x, [1, -1, *x.shape[2:]]), each, k=[1, 3, 3, 1])
                x = tf.reshape(x, [-1, channels, height, width])
            else:
                x = upsample_conv_2d(x * gains[:, :, None, None], w, k=[1, 3, 3, 1])
            if randomize_noise:
                noise = tf.random_normal([tf.shape(x)[0], 1, height, width])
            x += tf.cast(noise, dtype) * 0.1
            bias = tf.get_variable("bias", [channels], initializer=tf.initializers.constant(0.25))
            x = fused_bias_act(x, tf.cast(bias, dtype), act="lrelu", clamp=2)
    return tf.multiply(tf.cast(x, tf.float32), contrast, name="images_out")


def generator(
    latents_in,
    labels_in,
    truncation_psi=0.6,
    is_training=False,
    return_styles=False,
    synthesis_func="synthesis",
    components=dnnlib.EasyDict(),  # noqa: B008
    is_template_graph=False,
    **kwargs,
):
    if not components:
        components.synthesis = tflib.Network("Painter", globals()[synthesis_func], **kwargs)
        components.mapping = tflib.Network("Mapper", func_name=mapping, **kwargs)
    contrast = tf.get_variable("contrast", initializer=np.float32(1), trainable=False)
    centre = tf.get_variable("centre", [4], initializer=tf.initializers.zeros(), trainable=False)
    styles = components.mapping.get_output_for(latents_in, labels_in, **kwargs)
    updates = [tf.assign(components.synthesis.find_var("contrast"), contrast)]
    if is_training:
        updates.append(tf.assign(centre, tflib.lerp(centre, tf.reduce_mean(styles, [0, 1]), 0.25)))
    else:
        strengths = np.ones([1, 2, 1], np.float32)
        strengths *= truncation_psi
        styles = tflib.lerp(centre, styles, strengths)
    if is_template_graph:
        kwargs["grouped"] = False
    with tf.control_dependencies(updates):
        images = components.synthesis.get_output_for(styles, **kwargs)
    return (images, styles) if return_styles else images
