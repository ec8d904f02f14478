"""Loops, tensor arrays and many-way branches."""

import numpy as np
import pytest
import torch
from support import assert_close, assert_op_parity, assert_parity, load_source, op_source, randn

import torchtfutil as tfutil
from torchtfutil.base.limits import limits

LOOPS = [
    """
    w = tf.get_variable('w', [4])
    step = lambda i, s: (i + 1, {'a': tf.sin(s['a'] * w) + x, 'b': s['b'] + x[:, i]})
    _, s = tf.while_loop(lambda i, s: i < 3, step, [0, {'b': x[:, 0], 'a': x}])
    return s['a'], s['b']
    """,
    """
    y = tf.while_loop(lambda y: tf.reduce_max(y) < 20, lambda y: 2 * y, [x])
    z = tf.while_loop(lambda y: True, tf.cos, [x], maximum_iterations=3)
    (z,) = tf.while_loop(lambda y: False, tf.cos, [z], return_same_structure=True)
    return y / 20, z, x * tf.while_loop(lambda y: False, tf.cos, [x], back_prop=False)
    """,
    """
    grow = lambda i, y: (i + 1, tf.concat([y, tf.sin(y)], 1))
    free = tf.TensorShape([]), tf.TensorShape([None, None, 4])
    return tf.while_loop(lambda i, y: i < 2, grow, (0, x), free)[1]
    """,
    """
    rows = tf.TensorArray(tf.float32, tf.shape(x)[0]).unstack(x)
    def step(i, out):
        return i + 1, tf.cond(i > 0, lambda: out.write(i, rows.read(i)), lambda: out.write(i, x[1]))
    out = tf.TensorArray('float32', 0, dynamic_size=True)
    out = tf.while_loop(lambda i, _: i < rows.size(), step, [0, out])[1]
    return out.stack()
    """,
    """
    array = tf.TensorArray(tf.float32, 3, clear_after_read=False).write(0, x).write(2, 2 * x)
    pair = tf.TensorArray(tf.float32, 2).write(1, x).write(0, -x)
    return array.stack()[1], array.gather([2, 0])[0], pair.concat()[1:3]
    """,
    """
    blank = tf.TensorArray(tf.float32, 2)
    written = blank.write(0, x)  # which tells the shape of the elements to both
    return written.read(0) * blank.element_shape.as_list()[-1]
    """,
    "tf.map_fn(lambda r: tf.map_fn(lambda v: v * x[0, 0] * r[1], r), x)",
    "tf.vectorized_map(tf.sin, x[0])[:2]",
    "tf.map_fn(lambda r: tf.gradients(tf.sin(r * r), r)[0], x)",
    "tf.map_fn(lambda p: (p[0] * p[1], tf.argmax(p[0])), (x, x[:, 0]), (tf.float32, tf.int64))",
    "tf.scan(lambda a, r: tf.sin(a) * r, x)",
    "tf.scan(lambda a, r: a * r + 1, x, x[0], reverse=True)",
    "t = tf.transpose(x, [1, 0, 2])\nreturn tf.scan(lambda a, r: a - 2 * r, t, reverse=True)[0]",
    """
    f = lambda a, r: tf.sin(a) - r
    return x * tf.foldl(f, x) + tf.foldr(f, x) * tf.foldr(f, x, x[0])
    """,
]
WITH_GRADIENT = """
def build(x, **kwargs):
    ys = tf.nest.flatten(loop(x))
    (slope,) = tf.gradients([tf.sin(y) for y in ys if y.dtype.is_floating], x)
    return (*ys, tf.reshape(slope, [2, 3, 4]))
"""


@pytest.mark.parametrize("body", LOOPS)
def test_loops(body):
    """TensorFlow has no second derivative of a loop, so the first is taken as an output."""
    source = op_source(body, x=(2, 3, 4)).replace("def build", "def loop")
    assert_parity(source + WITH_GRADIENT, "build", [(2, 3, 4)], gradients=False)


def test_a_loop_has_the_second_derivative_of_its_unrolled_form():
    looped = "tf.while_loop(lambda y: True, lambda y: tf.sin(y) * x, [x], maximum_iterations=2)"
    hessians = [
        torch.autograd.functional.hessian(lambda x, net=net: net(x).sum(), torch.ones(1, 3))
        for net in map(load_source, [looped, "tf.sin(tf.sin(x) * x) * x"])
    ]
    assert_close(*hessians)


def test_many_way_branches():
    body = """
        n = tf.shape(x)[0]
        f, g, h = (lambda: tf.sin(x)), (lambda: 2 * x), (lambda: x * x)
        return (
            tf.case([(n > 5, f), (n > 1, g), (n > 0, h)]),
            tf.case({n > 5: f, n < 0: g}, h, exclusive=True),
            tf.switch_case(n - 1, [f, g, h]),
            tf.switch_case(n, {1: f, 0: g}),
            tf.switch_case(-n, [(0, f)], h),
            tf.tuple([x, 2 * x])[1],
        )
    """
    assert_op_parity(body, x=(2, 3))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("tf.case([(x[0, 0] > 0, lambda: x)] * 2, lambda: x, True)", "between 0 and 1 conditions"),
        ("tf.case([(x[0, 0] < 0, lambda: x)] * 2)", "between 1 and 2 conditions"),
        ("tf.while_loop(lambda y: False, lambda y: y[:, 1:], [x])", "shape_invariants"),
        ("tf.while_loop(lambda y: False, lambda y: (y, y), [x])", "returns 2"),
        ("tf.map_fn(tf.argmax, x)", "expected a float32 tensor"),
        ("tf.TensorArray('float32', 1).write(1, x).read(0)", "cannot be written"),
    ],
)
def test_misuse_is_an_error(body, message):
    with pytest.raises(tfutil.Error, match=message):
        load_source(body).run(np.ones([2, 3]))


def test_mapping_over_nothing_keeps_the_shape():
    assert load_source("tf.map_fn(tf.diag, x[:0])")(torch.ones(2, 3)).shape == (0, 3, 3)


def test_each_turn_draws_anew():
    y = load_source("tf.map_fn(lambda row: tf.random_normal([3]), x)").run(randn(2, 3))
    assert (y[0] != y[1]).all()


ENDLESS = "tf.while_loop(lambda y: True, tf.sin, [x])"
NESTED = """
    repeat = lambda f: lambda y: tf.while_loop(lambda y: True, f, [y], maximum_iterations=20)
    return repeat(repeat(tf.sin))(x)
"""
GROWING = """
    double = lambda y: tf.concat([y, y], 0)
    return tf.while_loop(lambda y: True, double, [x], [tf.TensorShape([None, 3])])
"""


@pytest.mark.parametrize(
    ("body", "limit", "value"),
    [
        (ENDLESS, "loop_iterations", 100),
        (NESTED, "loop_iterations", 100),
        ("x * tf.foldl(tf.add, tf.ones([101]))", "loop_iterations", 99),
        ("tf.TensorArray('float32', 0, True).write(10**9, x).read(0)", "loop_iterations", 100),
        (ENDLESS, "source_seconds", 0),
        (GROWING, "source_bytes", 2**20),
        (ENDLESS, "source_bytes", 2**10),  # what autograd keeps
    ],
)
def test_loops_are_bounded(monkeypatch, body, limit, value):
    net = load_source(body)
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(tfutil.Error, match=rf"stored source, line \d+.*limits.{limit}.*trust=True"):
        net(torch.ones(2, 3, requires_grad=True))


def test_trust_lifts_the_bound(monkeypatch):
    monkeypatch.setattr(limits, "loop_iterations", 100)
    expected = x = randn(2, 3)
    for _ in range(400):
        expected = np.sin(expected)
    assert_close(load_source(NESTED, trust=True).run(x), expected)
