"""Ties, zeros, empty axes and run-time sizes, in stored source, graphs and exports.

The expected values are TensorFlow 1.15's, which tensorflow-cpu does not give for all of them.
"""

import runpy

import numpy as np
import pytest
import torch
from graph_support import constant, node, placeholder, text_graph
from support import assert_close, legacy_pickle, load_source, op_source, randn

import torchtfutil as tfutil

INF, NAN = np.inf, np.nan
ONES = "tf.ones([1, 9, 10, 1]) * x[0, 0]"
LOWEST = np.finfo(np.float32).min
HUNDREDTHS = np.full(100, 0.01, np.float32)

# An expression, the three values of x, and the result.
VALUES = [
    ("x // 0.1", [1, 0.5, INF], [10, 5, INF]),
    ("tf.size(tf.range(*tf.unstack(x[0])))", [0, 1, 0.01], 100),
    ("tf.range(*tf.unstack(x[0]))[1:]", [0, 1, 0.01], HUNDREDTHS.cumsum()[:-1]),
    ("tf.range(0.0, 1.0, 0.01)[1:]", [0, 0, 0], HUNDREDTHS.cumsum()[:-1]),
    ("tf.squared_difference(tf.complex(x, 2.0), 0j)", [1, 0, -3], [5, 4, 13]),
    ("tf.reduce_max(x[:, :0], 1)", [0, 0, 0], -INF),
    ("tf.reduce_min(tf.boolean_mask(x, x > 5))", [0, 0, 0], INF),
    ("tf.reduce_max(tf.to_int32(x)[:, :0], 1)", [0, 0, 0], -(2**31)),
    ("tf.reduce_mean(tf.to_int32(x)[:, :0], 1)", [0, 0, 0], 0),
    ("tf.reduce_max(x, 1)", [1, NAN, 3], 3),
    ("tf.argmin(x, 1)", [NAN, 2, 1], 2),
    ("tf.maximum(0.0, x)", [NAN, -1, 1], [0, 0, 1]),
    ("tf.minimum(x, 0.0)", [NAN, -1, 1], [NAN, -1, 0]),
    ("tf.angle(x)", [-1, 0, 1], [0, 0, 0]),
    ("tf.slice(x, [0, 1], tf.to_int32(x[0, :2]))", [-1, -1, 7], [-1, 7]),
    ("tf.bitwise.left_shift(1, tf.to_int32(x))", [-1, 2, 100], [1, 4, -(2**31)]),
    ("tf.pad(tf.to_int64(x[0]), [[0, 1]], constant_values=2**62 + 1) % 2", [0] * 3, [0, 0, 0, 1]),
    ("tf.histogram_fixed_width(x, [0.0, 1.0], 10)[6:]", [0.6, 0.7, 0.9], [2, 0, 1, 0]),
    (f"tf.nn.avg_pool({ONES}, 5, 2, 'SAME')", [3, 0, 0], [3] * 25),
    (f"tf.nn.max_pool(tf.to_int32({ONES}), 2, 2, 'SAME')", [-3, 0, 0], [-3] * 25),
    (f"tf.floor(tf.image.resize_bilinear({ONES}, [13, 17], True))", [3, 0, 0], [3] * 221),
    (f"tf.image.resize_area({ONES}, [3, 2])", [1, 0, 0], [1] * 6),
    ("tf.nn.max_pool(x[:, None, :, None], [1, 2], 1, 'SAME')", [NAN, 1, NAN], [1, 1, LOWEST]),
    ("tf.nn.max_pool(tf.sqrt(x)[:, None, :, None], [1, 2], 1, 'SAME')", [-1, 4, 9], [2, 3, 3]),
    ("tf.nn.max_pool3d(x[:, None, None, :, None], 2, 1, 'SAME')", [NAN, 1, NAN], [1, 1, -INF]),
    ("tf.to_float(tf.cast(x, tf.uint16) * tf.cast(x, tf.uint16))", [1, 2, 257], [1, 4, 513]),
    ("tf.to_float(-1 * tf.to_int64((tf.cast(x, tf.uint32) - 2) // 2**29))", [1, 2, 3], [-7, 0, 0]),
    ("x + tf.to_float(tf.constant(2**64 - 1, tf.uint64) % 10)", [0, 1, 2], [5, 6, 7]),
]
_SPELLED = ("x //", "tf.maximum", "tf.minimum", "tf.slice", "tf.reduce_max(tf")
EXPORTED = [case for case in VALUES if case[0].startswith(_SPELLED)]
# An expression, x, and the gradient of its sum.
GRADIENTS = [
    ("tf.nn.selu(x)", [0, 0, 1], [1.050701] * 3),
    ("tf.gradients(tf.nn.elu(x), x)[0]", [0, 0, 1], [0, 0, 0]),
    ("tf.pow([-2.0, 0.0, 1.0], x)", [2, 2, 2], [0, 0, 0]),
    ("tf.where(x > 0, tf.sqrt(x), x)", [0, 4, -1], [1, 0.25, 1]),
    ("tf.where(x > 0, tf.rsqrt(x), x)", [0, 1, -1], [1, -0.5, 1]),
    ("tf.where(x > 0, tf.reciprocal(x), x)", [0, 2, -1], [1, -0.25, 1]),
    ("tf.maximum(tf.norm(x, axis=1), 0.1)", [0, 0, 0], [0, 0, 0]),
    ("tf.gradients(tf.sqrt(x), x, x - 4)[0]", [4, 4, 4], [0.25] * 3),
    ("tf.nn.max_pool3d(x[:, None, None, :, None], [1, 1, 3], 1, 'VALID')", [1, 2, 2], [0, 1, 1]),
    ("tf.image.per_image_standardization(x[..., None])", [2, 2, 2], [0, 0, 0]),
    (
        "tf.nn.dilation2d(x[:, None, :, None], tf.zeros([1, 3, 1]), 1, 1, 'VALID')",
        [1, 2, 2],
        [0, 1, 0],
    ),
]


@pytest.mark.parametrize(("body", "x", "expected"), VALUES)
def test_values(body, x, expected):
    net = load_source(body)
    for passes in (False, True):
        np.testing.assert_array_equal(net.use_passes(passes).run([x]).ravel(), np.ravel(expected))


@pytest.mark.parametrize(("body", "values", "expected"), GRADIENTS)
def test_gradients(body, values, expected):
    x = torch.tensor([values], dtype=torch.float32, requires_grad=True)
    load_source(body)(x).sum().backward()
    assert_close(x.grad[0].numpy(), np.array(expected))


@pytest.mark.parametrize(("body", "x", "expected"), EXPORTED)
def test_exported_source(tmp_path, body, x, expected):
    tfutil.export(load_source(f"{body}, x"), tmp_path / "model.py", example=[np.float32([x])])
    module = runpy.run_path(str(tmp_path / "model.py"))["load"]()
    got = module(torch.tensor([x], dtype=torch.float32))[0]
    np.testing.assert_array_equal(got.ravel(), np.ravel(expected))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("tf.slice(x, [0, -1], [1, 1])", "cannot begin at -1"),
        ("tf.unstack(x, 1)", "do not agree"),
        ("tf.range(x[0, 0], -9.0)", "towards its limit"),
        ("x + tf.range(0.0, 1.0, 0.0)", "cannot be 0"),
        ("tf.pad(x, [[0, 0], [0, 1 - tf.shape(x)[0]]])", "cannot have the width -1"),
        ("tf.pad(x, [[0, 0], [0, -1]])", "cannot have the width -1"),
    ],
)
def test_what_tensorflow_refuses(body, message):
    with pytest.raises(tfutil.Error, match=message):
        load_source(body).run(randn(2, 3))


def test_integers_are_not_averaged():
    with pytest.raises(tfutil.Error, match="avg pooling cannot take int32 values"):
        load_source("tf.nn.avg_pool(tf.to_int32(x)[:, None, :, None], 2, 1, 'SAME')")


@pytest.mark.parametrize(
    ("version", "size", "factor", "side"),
    [(4, 3, 1, 6), (4, 3, 3, 14), (5, 3, 4, 18), (4, 1, 3, 14), (5, 1, 3, 15)],
)
def test_upsample_conv_2d_has_the_size_that_nvidias_code_gives(version, size, factor, side):
    body = f"upsample_conv_2d(x, tf.ones([{size}, {size}, 1, 1]), factor={factor})"
    net = tfutil.load(legacy_pickle(op_source(body, x=(1, 1, 5, 5)), version=version))
    assert net.run(randn(1, 1, 5, 5)).shape == (1, 1, side, side)


@pytest.mark.parametrize(
    ("low", "high", "x", "expected", "gradient"),
    [
        (0, 0, [-1, 0, 2], [0, 0, 0], [1, 1, 1]),
        (-6, 6, [2, -1.0117648, INF], [1.9764705, -1.035294, 5.9764705], [1, 1, 0]),
    ],
)
def test_fake_quantization(tmp_path, low, high, x, expected, gradient):
    ends = constant("low", [low]), constant("high", [high])
    quantized = node("y", "FakeQuantWithMinMaxVars", "x", "low", "high")
    net = tfutil.load_graph(text_graph(tmp_path, placeholder("x", 3), *ends, quantized))
    x = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    (y := net(x)).sum().backward()
    assert_close(y.detach().numpy(), np.array(expected))
    assert x.grad.tolist() == gradient


def test_a_graphs_cast_to_float16_rounds(tmp_path):
    down = node("h", "Cast", "x", DstT="type: DT_HALF")
    up = node("y", "Cast", "h", DstT="type: DT_FLOAT")
    net = tfutil.load_graph(text_graph(tmp_path, placeholder("x", 2), down, up))
    assert net.run([2049, 70000]).tolist() == [2048, INF]
