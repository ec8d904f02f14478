"""Full-size TensorFlow 1 networks for the benchmark, in the manner of the published families."""

import numpy as np
import tensorflow as tf
from dnnlib.tflib.ops.fused_bias_act import fused_bias_act
from dnnlib.tflib.ops.upfirdn_2d import conv_downsample_2d, filter_2d, upsample_2d, upsample_conv_2d

TAPS = [1, 3, 3, 1]


def _random(name, shape, scale=1.0):
    return tf.get_variable(name, shape, initializer=tf.initializers.random_normal()) * scale


def _filter(name, x, outputs, size, dtype=None):
    inputs = int(x.shape[1])
    w = _random(name, [size, size, inputs, outputs], (inputs * size * size) ** -0.5)
    return tf.cast(w, dtype or x.dtype)


def _dense(name, x, outputs):
    return x @ _random(name, [x.shape[1], outputs], int(x.shape[1]) ** -0.5)


def _same(x, w):
    return tf.nn.conv2d(x, w, [1, 1, 1, 1], "SAME", data_format="NCHW")


def _doubled(x, outputs):
    shape = [tf.shape(x)[0], outputs, x.shape[2] * 2, x.shape[3] * 2]
    w = tf.transpose(_filter("filter", x, outputs, 4), [0, 1, 3, 2])
    return tf.nn.conv2d_transpose(x, w, shape, [1, 1, 2, 2], data_format="NCHW")


def _activate(x, name="bias"):
    return fused_bias_act(x, tf.cast(_random(name, [x.shape[1]], 0.1), x.dtype), act="lrelu")


def _noisy(x, is_random):
    strength = tf.cast(_random("noise", [], 0.1), x.dtype)
    shape = [tf.shape(x)[0], 1, *x.shape[2:]]
    return x + (tf.random_normal if is_random else tf.ones)(shape, dtype=x.dtype) * strength


def _typed(x, size, resolution, num_fp16_res):
    """The largest `num_fp16_res` sizes are in float16."""
    return tf.cast(x, "float16" if size > resolution >> num_fp16_res else "float32")


def _unit(x, axes):
    return x * tf.rsqrt(tf.reduce_mean(tf.square(x), axes, keepdims=True) + 1e-8)


def _layers(resolution, width, base):
    """Each layer's channels, and whether it doubles the size, inside a scope of its own."""
    for index in range(1, 2 * int(np.log2(resolution)) - 2):
        with tf.variable_scope(f"Layer{index}"):
            yield min(width, base >> (index // 2 + 2)), index % 2 == 0


def _style_and_seed(latents_in, width):
    latents_in.set_shape([None, 512])
    style = _unit(latents_in, [1])
    for index in range(8):
        style = _activate(_dense(f"map{index}", style, width), f"map{index}_bias")
    return style, tf.tile(_random("seed", [1, width, 4, 4]), [tf.shape(style)[0], 1, 1, 1])


def pixel_normed(latents_in, resolution=1024, width=512, **_):
    latents_in.set_shape([None, 512])
    x = _unit(_activate(tf.reshape(_dense("seed", latents_in, 16 * width), [-1, width, 4, 4])), [1])
    for channels, doubles in _layers(resolution, width, 16384):
        x = _doubled(x, channels) if doubles else _same(x, _filter("filter", x, channels, 3))
        x = _unit(_activate(x), [1])
    return _same(x, _filter("paint", x, 3, 1))


def instance_normed(latents_in, resolution=1024, width=512, randomize_noise=True, **_):
    style, x = _style_and_seed(latents_in, width)
    for channels, doubles in _layers(resolution, width, 16384):
        if doubles:
            x = filter_2d(_doubled(x, channels), [1, 2, 1])
        else:
            x = _same(x, _filter("filter", x, channels, 3))
        x = _activate(_noisy(x, randomize_noise))
        x = _unit(x - tf.reduce_mean(x, [2, 3], keepdims=True), [2, 3])
        gain, shift = (
            _dense(name, style, channels)[:, :, None, None] for name in ("gain", "shift")
        )
        x = x * (1 + gain) + shift
    return _same(x, _filter("paint", x, 3, 1))


def _modulated(name, x, style, outputs, size, doubles=False):
    gains = 1 + _dense(f"{name}_gain", style, int(x.shape[1]))
    each = _filter(name, x, outputs, size, "float32")[None] * gains[:, None, None, :, None]
    if size > 1:
        each *= tf.rsqrt(tf.reduce_sum(each**2, [1, 2, 3], keepdims=True) + 1e-8)
    w = tf.reshape(tf.transpose(each, [1, 2, 3, 0, 4]), [size, size, x.shape[1], -1])
    x, w = tf.reshape(x, [1, -1, *x.shape[2:]]), tf.cast(w, x.dtype)
    x = upsample_conv_2d(x, w, k=TAPS) if doubles else _same(x, w)
    return tf.reshape(x, [-1, outputs, *x.shape[2:]])


def modulated(latents_in, resolution=1024, width=512, randomize_noise=True, num_fp16_res=0, **_):
    (style, x), image = _style_and_seed(latents_in, width), None
    for channels, doubles in _layers(resolution, width, 32768):
        x = _typed(x, int(x.shape[2]) * (1 + doubles), resolution, num_fp16_res)
        x = _activate(_noisy(_modulated("filter", x, style, channels, 3, doubles), randomize_noise))
        if not doubles:
            paint = tf.cast(_modulated("paint", x, style, 3, 1), "float32")
            image = paint if image is None else paint + upsample_2d(image, TAPS)
    return image


def discriminator(images_in, resolution=1024, width=512, num_fp16_res=0, **_):
    images_in.set_shape([None, 3, resolution, resolution])
    x = _typed(images_in, resolution, resolution, num_fp16_res)
    x = _activate(_same(x, _filter("look", x, min(width, 32768 // resolution), 1)))
    while (size := int(x.shape[2])) > 4:
        with tf.variable_scope(f"Size{size}"):
            x, channels = _typed(x, size, resolution, num_fp16_res), min(width, 65536 // size)
            y = _activate(_same(x, _filter("first", x, int(x.shape[1]), 3)))
            y = conv_downsample_2d(y, _filter("second", y, channels, 3), TAPS)
            shortcut = conv_downsample_2d(x, _filter("shortcut", x, channels, 1), TAPS)
            x = (_activate(y, "second_bias") + shortcut) * 0.5**0.5
    x = tf.reshape(tf.cast(x, "float32"), [-1, 16 * width])
    return _dense("score", _activate(_dense("gather", x, width), "last"), 1)
