"""TensorFlow 1 generators with as many layers as a style-based one has, and few channels."""

import dnnlib.tflib as tflib
import numpy as np
import tensorflow as tf
from dnnlib.tflib.ops.fused_bias_act import fused_bias_act
from dnnlib.tflib.ops.upfirdn_2d import upsample_2d, upsample_conv_2d

TAPS, STYLE = [1, 3, 3, 1], 8


def _draw(name, *shape, **options):
    return tf.get_variable(name, shape, initializer=tf.initializers.random_normal(), **options)


def _weight(name, *shape):
    return _draw(name, *shape) * np.prod(shape[:-1]) ** -0.5


def _same(x, w):
    return tf.nn.conv2d(x, w, [1] * 4, "SAME", data_format="NCHW")


def _doubling(x, w):
    return upsample_conv_2d(x, w, k=TAPS)


def mapping(z, levels=9, depth=8, **_):
    z.set_shape([None, STYLE])
    z *= tf.rsqrt(tf.reduce_mean(z * z, 1, keepdims=True) + 1e-8)
    for index in range(depth):
        bias = _draw(f"bias{index}", STYLE) * 0.1
        z = fused_bias_act(z @ _weight(f"weight{index}", STYLE, STYLE), bias, act="lrelu")
    return tf.tile(z[:, None], [1, 2 * levels, 1])


def modulate(x, style, outputs, size, convolve=_same, grouped=True):
    """With a filter for each sample, or with the styles on the activations."""
    inputs = x.shape[1].value
    w = _weight("weight", size, size, inputs, outputs)
    gains = style @ _weight("style_weight", STYLE, inputs) + _draw("style_bias", inputs) + 1
    each = w[None] * gains[:, None, None, :, None]
    norms = tf.rsqrt(tf.reduce_sum(tf.square(each), [1, 2, 3]) + 1e-8)
    if not grouped:
        y = convolve(x * tf.cast(gains[:, :, None, None], x.dtype), tf.cast(w, x.dtype))
        return y * tf.cast(norms[:, :, None, None], x.dtype) if size > 1 else y
    each = each * norms[:, None, None, None] if size > 1 else each
    w = tf.reshape(tf.transpose(each, [1, 2, 3, 0, 4]), [size, size, inputs, -1])
    y = convolve(tf.reshape(x, [1, -1, *x.shape[2:]]), tf.cast(w, x.dtype))
    return tf.reshape(y, [-1, outputs, *y.shape[2:]])


def layer(x, style, size=3, declared="float32", **_):
    """`declared` is "float16" for the layer itself, or "beside float16" for the other output."""
    x.set_shape([None, 16, 5, 5])
    style.set_shape([None, STYLE])
    y = modulate(tf.cast(x, "float16" if declared == "float16" else "float32"), style, 4, size)
    return y, tf.cast(style, "float16" if declared == "beside float16" else "float32") * 2


def with_half_operand(x, components=None, **_):
    x.set_shape([None, 4, 11, 9])
    if not components:
        components.inner = tflib.Network("Inner", _mixed_operands)
    return components.inner.get_output_for(x, tf.cast(x, "float16"))


def _mixed_operands(x, other, **_):
    for each in (x, other):
        each.set_shape([None, 4, 11, 9])
    return _same(x, _weight("weight", 3, 3, 4, 4)) + tf.cast(other * 2, "float32")


def synthesis(
    styles, levels=9, randomize_noise=True, half_levels=0, grouped=True, grows=False, **_
):
    styles.set_shape([None, 2 * levels, STYLE])
    lod = tf.get_variable("lod", initializer=np.float32(0), trainable=False)

    def styled(x, index, channels, convolve):
        with tf.variable_scope(f"Layer{index}"):
            x = modulate(x, styles[:, index], channels, 3, convolve, grouped)
            noise = _draw("noise", 1, 1, *x.shape[2:], trainable=False)
            if randomize_noise:
                noise = tf.random_normal([tf.shape(x)[0], 1, *x.shape[2:]])
            x += tf.cast(noise, x.dtype) * tf.cast(_draw("strength"), x.dtype)
            return fused_bias_act(x, tf.cast(_draw("bias", channels), x.dtype), act="lrelu")

    def onwards(x, image, level):
        left, channels = levels - 1 - level, max(8 >> max(level - levels // 2, 0), 1)
        x = tf.cast(x, "float16" if left < half_levels else "float32")
        x = styled(x, 2 * level - 1, channels, _doubling) if level else x
        x = styled(x, 2 * level, channels, _same)
        with tf.variable_scope(f"Paint{level}"):
            paint = modulate(x, styles[:, 2 * level + 1], 3, 1, _same, grouped)
            paint = tf.cast(fused_bias_act(paint, tf.cast(_draw("bias", 3), x.dtype)), "float32")
        image = paint if image is None else upsample_2d(image, TAPS) + paint
        if not (left and grows):
            return onwards(x, image, level + 1) if left else image

        def enlarged():
            return tf.tile(image, [1, 1, 2**left, 2**left])

        return tf.cond(lod < left, lambda: onwards(x, image, level + 1), enlarged)

    return onwards(tf.tile(_draw("start", 1, 8, 4, 4), [tf.shape(styles)[0], 1, 1, 1]), None, 0)


def generator(z, labels, levels=9, psi=0.5, is_training=False, components=None, **kwargs):
    if not components:
        components.mapping = tflib.Network("Mapping", mapping, levels=levels, **kwargs)
        components.synthesis = tflib.Network("Synthesis", synthesis, levels=levels, **kwargs)
    z.set_shape([None, STYLE])
    labels.set_shape([None, 0])
    lod = tf.get_variable("lod", initializer=np.float32(0), trainable=False)
    centre = _draw("centre", STYLE, trainable=False)
    styles = components.mapping.get_output_for(z)
    updates = []
    if kwargs.get("grows"):
        updates.append(tf.assign(components.synthesis.vars["lod"], lod))
    if is_training:
        updates.append(tf.assign(centre, 0.9 * centre + 0.1 * tf.reduce_mean(styles, [0, 1])))
        count = 2 * (levels - tf.cast(lod, tf.int32))
        is_mixed = tf.random_uniform([]) < 0.5
        cut = tf.cond(is_mixed, lambda: tf.random_uniform([], 1, count, tf.int32), lambda: count)
        is_early = tf.broadcast_to(np.arange(2 * levels)[:, None] < cut, tf.shape(styles))
        styles = tf.where(is_early, styles, components.mapping.get_output_for(z[:, ::-1]))
    else:
        styles = tflib.lerp(centre, styles, psi)
    with tf.control_dependencies(updates):
        return components.synthesis.get_output_for(styles, **kwargs)
