"""TensorFlow 1 networks whose variables have the names and widths of the rosinality layout."""

import dnnlib
import dnnlib.tflib as tflib
import numpy as np
import tensorflow as tf
from dnnlib.tflib.ops.upfirdn_2d import conv_downsample_2d, upsample_2d, upsample_conv_2d

TAPS, STYLE, WIDE = [1, 3, 3, 1], 6, 512


def _draw(name, shape, **options):
    return tf.get_variable(name, shape, initializer=tf.initializers.random_normal(), **options)


def _scaled(name, *shape):
    return _draw(name, shape) / np.sqrt(np.prod(shape[:-1]))


def _biased(x):
    return tf.nn.bias_add(x, _draw("bias", [x.shape[1]]), "NCHW")


def _bend(x, slope=0.2):
    return tf.nn.leaky_relu(x, slope) * 2**0.5


def _convolve(x, w):
    return tf.nn.conv2d(x, w, [1] * 4, "SAME", data_format="NCHW")


def mapping(z, labels, mapping_lrmul=0.01, **_):
    z.set_shape([None, STYLE])
    labels.set_shape([None, 0])
    with tf.variable_scope("Dense0"):
        z /= tf.sqrt(tf.reduce_mean(z * z, 1, keepdims=True) + 1e-8)
        return _bend(_biased(z @ _scaled("weight", STYLE, STYLE)) * mapping_lrmul)


def synthesis(style, width=WIDE, slope=0.2, **_):
    style.set_shape([None, STYLE])

    def paint(scope, x, size, channels, noise=None, convolve=_convolve):
        with tf.variable_scope(scope):
            w = _scaled("weight", size, size, width, channels)
            gains = 1 + style @ _scaled("mod_weight", STYLE, width) + _draw("mod_bias", [width])
            x = convolve(x * gains[:, :, None, None], w)
            if noise is None:
                return _biased(x)
            norms = tf.sqrt(tf.einsum("ni,hwio->no", gains**2, w**2) + 1e-8)[:, :, None, None]
            return _bend(_biased(x / norms + noise * _draw("noise_strength", [])), slope)

    maps = [_draw(f"noise{i}", [1, 1, n, n], trainable=False) for i, n in enumerate([4, 8, 8])]
    x = paint("4x4/Conv", _draw("4x4/Const/const", [1, width, 4, 4]), 3, width, maps[0])
    coarse = upsample_2d(paint("4x4/ToRGB", x, 1, 3), TAPS)
    x = paint("8x8/Conv0_up", x, 3, width, maps[1], lambda x, w: upsample_conv_2d(x, w, TAPS))
    return coarse + paint("8x8/ToRGB", paint("8x8/Conv1", x, 3, width, maps[2]), 1, 3)


def generator(z, labels, components=dnnlib.EasyDict(), **kwargs):  # noqa: B008
    if not components:
        components.mapping = tflib.Network("M", mapping, **kwargs)
        components.synthesis = tflib.Network("S", synthesis, **kwargs)
    _draw("dlatent_avg", [STYLE], trainable=False)
    return components.synthesis.get_output_for(components.mapping.get_output_for(z, labels))


def discriminator(images, **_):
    images.set_shape([None, 3, 8, 8])

    def layer(scope, x, size, apply=_convolve):
        with tf.variable_scope(scope):
            window = [size, size] if size else []
            return _bend(_biased(apply(x, _scaled("weight", *window, int(x.shape[1]), WIDE))))

    x = layer("8x8/FromRGB", images, 1)
    skip = conv_downsample_2d(x, _scaled("8x8/Skip/weight", 1, 1, WIDE, WIDE), TAPS)
    x = layer("8x8/Conv0", x, 3)
    x = layer("8x8/Conv1_down", x, 3, lambda x, w: conv_downsample_2d(x, w, TAPS))
    x = (x + skip) * 0.5**0.5
    spread = tf.reduce_mean(tf.sqrt(tf.nn.moments(x, [0])[1] + 1e-8))
    x = layer("4x4/Conv", tf.concat([x, tf.ones_like(x[:, :1]) * spread], 1), 3)
    x = layer("4x4/Dense0", tf.reshape(x, [-1, WIDE * 16]), 0, tf.matmul)
    with tf.variable_scope("Output"):
        return _biased(x @ _scaled("weight", WIDE, 1))
