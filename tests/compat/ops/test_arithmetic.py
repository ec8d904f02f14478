import numpy as np
import pytest
from support import assert_op_parity, load_source, randn

import torchtfutil as tfutil

UNARY = "abs negative square sign round exp sin cos floor ceil tanh sigmoid identity stop_gradient"
POSITIVE = "sqrt rsqrt reciprocal log log1p"
BINARY = "add subtract multiply divide truediv maximum minimum squared_difference"
TESTS = "equal not_equal less less_equal greater greater_equal"


@pytest.mark.parametrize(
    "body",
    [
        *(f"tf.{name}(x) * y" for name in UNARY.split()),
        *(f"tf.math.{name}(x * x + 0.5) * y" for name in POSITIVE.split()),
        *(f"tf.{name}(x, y + 3 * tf.sign(y))" for name in BINARY.split()),
        *(f"tf.{name}(tf.round(x), tf.round(y))" for name in TESTS.split()),
        "2 - x, 2 / (x * x + 1), x ** 2, 2.0 ** x, -x, abs(x), tf.pow(x * x + 1, y)",
        "x % 0.7, tf.stop_gradient(x // 0.3)",
        "(x > 0) & (y > 0), (x > 0) | (y <= 0), (x >= 0) ^ (y < 0), ~(x > 0)",
        "np.arange(5) * x, np.float64(2) * x, np.ones([3, 1]) - x, np.arange(5) < x",
        "tf.add_n([x, x * y, x])",
        "tf.round(tf.constant([0.5, 1.5, 2.5, -0.5])) + x[:, 0, :4]",
        "tf.clip_by_value(x, -0.5, y * y)",
        "tf.where(x > 0, x, x * y)",
        "tf.where_v2(y > 0, x, 2.0)",
        "tf.cast(x * 3, tf.int32), tf.cast(x, 'float64') * 0.1, tf.to_float(x > 0)",
        # At a tie the whole gradient goes to the first argument, where torch would share it.
        "tf.maximum(x - tf.stop_gradient(x), 3 * (x - tf.stop_gradient(x)))",
        "tf.minimum(x - tf.stop_gradient(x), 3 * (x - tf.stop_gradient(x)))",
        "n = tf.to_int32(x * 9)\nreturn n // 4, n % -4, n / 4, n * 2 - 1, tf.maximum(n, 2)",
        "a = np.ones(5, np.float32)\na *= x\nreturn a",
    ],
)
def test_elementwise(body):
    assert_op_parity(body, x=(2, 3, 5), y=(5,))


def test_where_with_a_vector_picks_rows():
    assert_op_parity("tf.where(x[:, 0] > 0, x, 2 * x)", x=(4, 4))


@pytest.mark.parametrize(
    ("body", "x", "y"),
    [
        ("x @ y", (2, 3), (3, 5)),
        ("tf.matmul(x, y, transpose_b=True)", (2, 3), (5, 3)),
        ("tf.matmul(x, y, True, True)", (2, 3, 4), (2, 5, 3)),
    ],
)
def test_matmul(body, x, y):
    assert_op_parity(body, x=x, y=y)


@pytest.mark.parametrize(
    "body",
    [
        *(
            f"tf.nn.{name}(x)"
            for name in ("relu", "elu", "selu", "softplus", "swish", "leaky_relu", "softmax")
        ),
        "tf.nn.leaky_relu(x, 0.05), tf.nn.softmax(x, 1)",
        "tf.nn.bias_add(x, y), tf.nn.bias_add(x, y[:3], data_format='NCHW')",
        "tf.nn.l2_normalize(x, [1, 3]), tf.nn.l2_normalize(x)",
    ],
)
def test_activations(body):
    assert_op_parity(body, x=(2, 3, 4, 5), y=(5,))


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "max", "min"])
def test_reductions(name):
    calls = [
        "x, 1",
        "x, [1, -1], keepdims=True",
        "x, reduction_indices=[2], keep_dims=True",
        "x, []",
    ]
    calls += ["tf.to_int32(x * 3), 2"]
    assert_op_parity(", ".join(f"tf.reduce_{name}({each})" for each in calls), x=(2, 3, 5))
    assert_op_parity(f"x * tf.reduce_{name}(x)", x=(2, 3))


def test_logical_reductions_and_argmax():
    body = "tf.reduce_all(x > -1, 1), tf.reduce_any(x > 1, [1, 2]), tf.argmax(x, -1)"
    assert_op_parity(body, x=(2, 3, 5))


def test_float16_layers_compute_in_float32_on_a_cpu():
    net = load_source("tf.cast(tf.cast(x, 'float16') * tf.constant(0.1, 'float16'), 'float32')")
    np.testing.assert_array_equal(net.run(randn(2, 3)), randn(2, 3) * np.float32(0.1))
    assert load_source("tf.cast(x, 'float16')").run(randn(2, 3)).dtype == np.float16


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x + tf.to_int32(x)", "expected a float32 tensor, got int32"),
        ("tf.to_int32(x) * 0.5", "expected int32, got 0.5"),
        ("x + np.ones(4)", r"\[None, 3\] and \[4\] cannot be broadcast"),
        ("x if x > 0 else x", "use tf.cond"),
    ],
)
def test_what_tensorflow_rejects_is_rejected_with_its_line(body, message):
    with pytest.raises(tfutil.Error, match=f"{message}.*stored source, line 7"):
        load_source(body)
