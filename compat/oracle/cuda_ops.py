"""dnnlib's CUDA operations from their definitions, in plain (and slow) TensorFlow.

Resampling is done the long way: insert zeros, filter, convolve, then drop samples.
"""

from typing import Any

import numpy as np

from .overlay import tf

_ACTIVATIONS = {
    "linear": (tf.identity, 1),
    "relu": (tf.nn.relu, 2**0.5),
    "tanh": (tf.tanh, 1),
    "sigmoid": (tf.sigmoid, 1),
    "elu": (tf.nn.elu, 1),
    "selu": (tf.nn.selu, 1),
    "softplus": (tf.nn.softplus, 1),
    "swish": (lambda x: x * tf.sigmoid(x), 2**0.5),
}


def fused_bias_act(
    x: Any,
    b: Any = None,
    axis: Any = 1,
    act: Any = "linear",
    alpha: Any = None,
    gain: Any = None,
    clamp: Any = None,
    impl: Any = None,
) -> Any:
    leaky = (lambda x: tf.nn.leaky_relu(x, 0.2 if alpha is None else alpha), 2**0.5)
    function, default_gain = leaky if act == "lrelu" else _ACTIVATIONS[act]
    if b is not None:
        x += b[(slice(None),) + (None,) * (x.shape.rank - axis - 1)]
    y = function(x) * (default_gain if gain is None else gain)
    return y if clamp is None else tf.clip_by_value(y, -clamp, clamp)


def _spread(x: Any, axis: Any, factor: Any, before: Any, after: Any) -> Any:
    """Each sample followed by `factor - 1` zeros, in a window widened by `before` and `after`."""
    size = x.shape.as_list()[axis] or tf.shape(x)[axis]
    matrix = tf.one_hot(tf.range(size) * factor + before, size * factor + before + after)
    return tf.einsum({1: "nhwc,hy->nywc", 2: "nhwc,wx->nhxc"}[axis], x, matrix)


def upfirdn_2d(
    x: Any,
    k: Any,
    upx: Any = 1,
    upy: Any = 1,
    downx: Any = 1,
    downy: Any = 1,
    padx0: Any = 0,
    padx1: Any = 0,
    pady0: Any = 0,
    pady1: Any = 0,
    impl: Any = None,
) -> Any:
    x = _spread(_spread(x, 1, upy, pady0, pady1), 2, upx, padx0, padx1)
    k = np.array(k, np.float32)[::-1, ::-1]
    rows, columns = ([slice(i, i + 1 - n or None) for i in range(n)] for n in k.shape)
    taps = [x[:, rows[i], columns[j]] * k[i, j] for i, j in np.ndindex(*k.shape)]
    return tf.add_n(taps)[:, ::downy, ::downx]


def _resample(
    x: Any,
    w: Any,
    k: Any,
    up: Any,
    down: Any,
    gain: Any,
    padding: Any,
    data_format: Any,
    cut: Any = 0,
) -> Any:
    k = np.array([1] * max(up, down) if k is None else k, np.float64)
    k = np.outer(k, k) if k.ndim == 1 else k
    k = k / k.sum() * gain * up**2
    # The margin keeps the picture centred and makes its size (size + 2 * padding) * up / down.
    margin = len(k) - down + (0 if w is None else int(w.shape[0]) - 1) + 2 * padding * down
    before = (margin + up) // 2
    after = margin - before - cut
    if data_format == "NCHW":
        x = tf.transpose(x, [0, 2, 3, 1])
    x = upfirdn_2d(x, k, up, up, 1, 1, before, after, before, after)
    if w is not None:
        x = tf.nn.conv2d(x, w, [1, 1, 1, 1], "VALID")
    x = x[:, ::down, ::down]
    return tf.transpose(x, [0, 3, 1, 2]) if data_format == "NCHW" else x


def filter_2d(
    x: Any, k: Any, gain: Any = 1, padding: Any = 0, data_format: Any = "NCHW", impl: Any = None
) -> Any:
    return _resample(x, None, k, 1, 1, gain, padding, data_format)


def upsample_2d(x: Any, *args: Any, **kwargs: Any) -> Any:
    return upsample_conv_2d(x, None, *args, **kwargs)


def downsample_2d(x: Any, *args: Any, **kwargs: Any) -> Any:
    return conv_downsample_2d(x, None, *args, **kwargs)


def upsample_conv_2d(
    x: Any,
    w: Any,
    k: Any = None,
    factor: Any = 2,
    gain: Any = 1,
    padding: Any = None,
    data_format: Any = "NCHW",
    impl: Any = None,
) -> Any:
    # dnnlib's convolution keeps only two samples from the last input on, unless its filter is 1x1
    # and a padding is given.
    cut = 0 if w is None or (int(w.shape[0]) == 1 and padding is not None) else factor - 2
    return _resample(x, w, k, factor, 1, gain, padding or 0, data_format, cut)


def conv_downsample_2d(
    x: Any,
    w: Any,
    k: Any = None,
    factor: Any = 2,
    gain: Any = 1,
    padding: Any = 0,
    data_format: Any = "NCHW",
    impl: Any = None,
) -> Any:
    return _resample(x, w, k, 1, factor, gain, padding, data_format)


def _setup_kernel(k: Any) -> Any:
    k = np.array(k, np.float32)
    k = np.outer(k, k) if k.ndim == 1 else k
    return k / k.sum()


def _simple_upfirdn_2d(
    x: Any,
    k: Any,
    up: int = 1,
    down: int = 1,
    pad0: int = 0,
    pad1: int = 0,
    data_format: str = "NCHW",
    impl: Any = None,
) -> Any:
    if data_format == "NCHW":
        x = tf.transpose(x, [0, 2, 3, 1])
    x = upfirdn_2d(x, k, up, up, down, down, pad0, pad1, pad0, pad1)
    return tf.transpose(x, [0, 3, 1, 2]) if data_format == "NCHW" else x
