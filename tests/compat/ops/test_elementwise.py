import pytest
import torch
from support import assert_op_parity, load_source

import torchtfutil as tfutil

ANYWHERE = "tan atan sinh cosh asinh expm1 erf erfc log_sigmoid"
BOUNDED = "asin acos atanh"
POSITIVE = "acosh lgamma digamma bessel_i0e bessel_i1e bessel_i0 bessel_i1"


@pytest.mark.parametrize(
    "body",
    [
        ", ".join(f"tf.math.{name}(x / 3)" for name in ANYWHERE.split()),
        ", ".join(f"tf.math.{name}(tf.sin(x) * 0.9)" for name in BOUNDED.split()),
        ", ".join(f"tf.math.{name}(tf.sin(x) + 2.5)" for name in POSITIVE.split()),
        "tf.atan2(x, y), tf.div(x, y * y + 1), tf.realdiv(x, 2), tf.scalar_mul(3, x)",
        "tf.div_no_nan(x, tf.round(y)), tf.math.reciprocal_no_nan((x + 9) * tf.round(y))",
        "tf.math.xdivy(tf.nn.relu(x), y * y + 1), tf.math.xlogy(tf.nn.relu(x), y * y + 1)",
        "tf.math.polyval([2.0, y, -1.0], x), tf.lbeta(x * x + 1), tf.math.multiply_no_nan(x, y)",
        "tf.clip_by_norm(x, 2.0, [2]), tf.clip_by_norm(x, 99), tf.clip_by_norm(0 * x, 1.0)",
        "x * tf.global_norm([x, None, y]), tf.clip_by_global_norm([x, y], 1.5)[0][0]",
        "tf.math.reduce_variance(x, 1), tf.math.reduce_std(x, [1, 2], True)",
        "tf.reduce_logsumexp(x, 1), tf.math.reduce_euclidean_norm(x, -1, keepdims=True)",
        "tf.cumsum(x, 1), tf.cumsum(x, -1, True), tf.cumsum(x, exclusive=True, reverse=True)",
        "tf.cumprod(x, 1, reverse=True), tf.cumprod(x, 2, True)",
        "tf.identity_n([x, y])[0], x * tf.placeholder_with_default(2.0, [])",
        "x * tf.convert_to_tensor(2, preferred_dtype='float32'), tf.to_double(x), tf.to_int64(x)",
    ],
)
def test_values_and_derivatives(body):
    assert_op_parity(body, x=(2, 3, 5), y=(5,))


@pytest.mark.parametrize(
    "body",
    [
        "z = x / tf.round(x) * tf.round(y)\nreturn tf.is_nan(z), tf.is_inf(z), tf.is_finite(z)",
        "z = tf.round(x)\nreturn tf.math.multiply_no_nan(1 / z, z), tf.math.xdivy(z, z)",
        "tf.polygamma(tf.range(5.0), x * x + 1), tf.math.cumulative_logsumexp(x, 1, reverse=True)",
        "tf.div(n, -4), tf.floor_div(n, 4), tf.truncatediv(n, 4), tf.truncatemod(n, 4)",
        "tf.floordiv(n, 4), tf.mod(n, 4), tf.cumsum(n, 1), tf.bitwise.invert(n)",
        "tf.bitwise.bitwise_and(n, 6), tf.bitwise.bitwise_or(n, 6), tf.bitwise.bitwise_xor(n, 6)",
        "tf.bitwise.left_shift(n, 2), tf.bitwise.right_shift(n, 1)",
        "a, b = x > 0, y > 0\nreturn tf.logical_and(a, b), tf.logical_or(a, b)",
        "tf.logical_xor(x > 0, y > 0), tf.logical_not(x > 0), tf.where(x > 0), tf.where_v2(n)",
        "tf.saturate_cast(x * 200, tf.uint8), tf.saturate_cast(n * 20, 'int8')",
        "tf.bitcast(x, 'uint8'), tf.bitcast(tf.bitcast(x, 'int16'), 'float32')",
        "tf.to_float(tf.to_bfloat16(x)), tf.count_nonzero(n // 4, 1, dtype='int32')",
        "tf.argmin(n // 9, 1), tf.arg_max(n // 9, 2), tf.arg_min(x, -1, tf.int32)",
    ],
)
def test_values_and_first_derivatives(body):
    body = body if "return " in body else f"return {body}"
    assert_op_parity(f"n = tf.to_int32(x * 9)\n{body}", gradients="first", x=(2, 3, 5), y=(5,))


@pytest.mark.parametrize(
    "body",
    [
        "tf.rint(x * 3), tf.math.xlogy(0 * x, 0 * x), tf.accumulate_n([x, 2 * x])",
        "a, b = x * x + 1, y * y + 1\nreturn tf.igamma(a, b), tf.igammac(a, b), tf.zeta(a + 1, b)",
    ],
)
def test_values(body):
    """TensorFlow's gradient of xlogy(0, 0) is NaN, and torch has none of igamma by a."""
    body = body if "return " in body else f"return {body}"
    assert_op_parity(body, gradients=False, x=(2, 3, 5), y=(5,))


@pytest.mark.parametrize("name", ["igamma", "igammac"])
def test_the_incomplete_gamma_function_has_a_gradient_by_x_and_refuses_one_by_a(name):
    a = "tf.stop_gradient(y * y + 1)"
    assert_op_parity(f"tf.{name}({a}, x * x + 1) + y", gradients="first", x=(2, 5), y=(5,))
    y = load_source(f"tf.{name}(x, 2.0)").module(torch.ones(1, 3, requires_grad=True))
    with pytest.raises(tfutil.Error, match=f"gradient of tf.{name} by a, which is not supported"):
        y.sum().backward()


def test_questions_that_are_answered_while_tracing():
    body = """
        tf.disable_eager_execution()
        facts = [tf.is_tensor(x), tf.is_tensor(1), tf.dimension_value(x.shape[1])]
        facts += [tf.get_static_value(tf.constant(7)), tf.get_static_value(x) is None]
        facts += tf.broadcast_static_shape(tf.TensorShape([3, 1]), tf.TensorShape([2])).as_list()
        facts += [x.shape.with_rank_at_least(2).with_rank_at_most(2).ndims, tf.Dimension(4)]
        facts += [tf.as_dtype('complex64').real_dtype.size, isinstance(x.dtype, tf.DType)]
        facts += [tf.identity(x, 'copy').op.name.endswith('/copy')]
        nested = tf.nest.map_structure(lambda a: 2 * a, {'b': [1, (2,)], 'a': 3})
        facts += tf.nest.flatten(tf.nest.pack_sequence_as(nested, tf.nest.flatten(nested)[::-1]))
        return x[:, :1] * [int(fact) for fact in facts]
    """
    assert_op_parity(body, x=(2, 3))
