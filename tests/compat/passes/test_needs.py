"""Masks stay exact, NaNs stay in their places, and smooth networks keep their fast kernels."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from support import assert_close, legacy_pickle, op_source, randn

import torchtfutil as tfutil
from torchtfutil.compat.kernels.tuned import winograd
from torchtfutil.compat.kernels.tuned.filters import Filter
from torchtfutil.compat.runtime import plans

pytestmark = pytest.mark.usefixtures("small_thresholds")

HEADER = """
WEIGHTS = np.random.RandomState(0).rand(3, 3, 4, 4).astype("float32") + 0.1
def conv(x, w=WEIGHTS):
    return tf.nn.conv2d(x, w, [1] * 4, "SAME", data_format="NCHW")
def doubled(x):
    spread = tf.tile(tf.reshape(x, [-1, 4, 14, 1, 7, 1]), [1, 1, 1, 2, 1, 2])
    return tf.reshape(spread, [-1, 4, 28, 14])
def centred(x):
    return x - tf.reduce_mean(x, [2, 3], True)
def unit(x, axes):
    return x * tf.rsqrt(tf.reduce_mean(tf.square(x), axes, True) + 1e-8)
def custom(x, gradient):
    return tf.custom_gradient(lambda x: (x + 0, lambda dy: gradient(x, dy)))(x)
"""
SHAPE = (2, 4, 14, 7)


@pytest.fixture(params=[False, True], ids=["inference", "autograd"])
def call(request):
    def call(net, x):
        with torch.set_grad_enabled(request.param):
            return net(np.float32(x)).numpy(force=True)

    return call


def network(body, **variables):
    source = op_source(body, HEADER, x=SHAPE)
    return tfutil.load(legacy_pickle(source, variables.items()), device="cpu")


def uses_winograd(net, grad=False):
    with mock.patch.object(winograd, "restore_rows", wraps=winograd.restore_rows) as spy:
        with torch.set_grad_enabled(grad):
            net(randn(*SHAPE))
        return spy.called


def mask():
    """And where a 3x3 window sees nothing but its hole."""
    x, unseen = np.ones(SHAPE), np.zeros(SHAPE, bool)
    x[:, :, 2:9, 1:6], unseen[:, :, 3:8, 2:5] = 0, True
    return x, unseen


SMOOTH = [
    "unit(tf.nn.leaky_relu(conv(x)), [1])",
    "unit(centred(conv(x)), [2, 3]) / 3",
    "tf.nn.l2_normalize(conv(x), 1)",
    "y = conv(x); return y / (tf.math.reduce_std(y, [1, 2, 3], True) + 1e-5)",
    "y = conv(x); return tf.where(y < 0, y * 0.2, y)",
    "y = conv(x); return tf.where(x > 0, y, y ** 3) / tf.reduce_max(x)",
    "y = conv(x); return y + tf.cast(tf.shape(y)[0] // 2, tf.float32)",
    "y = conv(x); return tf.cond(tf.reduce_sum(x) > 0, lambda: y * tf.floor(x), lambda: y)",
    "custom(conv(x), lambda y, dy: tf.where(y >= 0, dy, dy * 0.2))",
    "tf.reduce_min(tf.reduce_max(tf.nn.selu(tf.nn.elu(tf.nn.relu(conv(x)))), 2), 2)",
    "tf.nn.softmax(tf.clip_by_value(tf.cast(conv(x), tf.float16), 0, 1))[:, :, 1:]",
    "tf.slice(conv(x), [0, 0, 1, 0], [tf.shape(x)[0], 4, 3, -1])",
]
JUDGED = [
    "y = conv(x); return tf.where(y < 0, y + 1, y)",
    "y = conv(x); return tf.where(y < 1, y * 0.2, y)",
    "y = conv(x); return x / (tf.reduce_mean(y, [1], True) + 1e-8)",
    "y = conv(x); return x / (tf.reduce_mean(y * y, [1], True) - 1)",
    "y = conv(x); return x / (1 / tf.reduce_mean(y * y, [1], True) + y)",
    "custom(conv(x), lambda y, dy: dy * tf.floor(y))",
    "conv(custom(x, lambda _, dy: tf.sign(dy)))",
    "tf.assign(tf.get_variable('v', []), conv(x)[0, 0, 0, 0]) + x",
]


@pytest.mark.parametrize("body", SMOOTH + JUDGED)
def test_only_what_is_judged_loses_its_fast_kernel(body):
    net = network(body, **{"v": np.float32(0)} if "assign" in body else {})
    assert uses_winograd(net, grad=True) == (body in SMOOTH)


@pytest.mark.parametrize(
    ("inner", "outer", "is_smooth"),
    [
        ("conv(x)", "tf.tanh(part(x))", True),
        ("conv(x)", "tf.floor(part(x))", False),
        ("tf.tanh(x)", "part(conv(x))", True),
        ("tf.floor(x)", "part(conv(x))", False),
    ],
)
def test_needs_cross_components(inner, outer, is_smooth):
    header = f"""{HEADER}
def inner(x, **kwargs):
    x.set_shape([None, 4, 14, 7])
    return {inner}
def build(x, components=dnnlib.EasyDict(), **kwargs):
    x.set_shape([None, 4, 14, 7])
    if "part" not in components:
        components.part = tflib.Network("Part", func_name=inner)
    part = components.part.get_output_for
    return {outer}
"""
    net = tfutil.load(legacy_pickle(op_source("x", x=SHAPE) + "\n" + header), device="cpu")
    assert uses_winograd(net) == is_smooth
    assert uses_winograd(net.components.part) == ("conv" in inner)


@pytest.mark.parametrize(
    "body",
    [
        "tf.cast(conv(x) > 0, tf.float32)",
        "conv(x)",
        "tf.nn.l2_normalize(conv(x), 1)",
        "unit(conv((x * 7 + 3 - 3) * 0.1), [1])",
        "n = conv(x, np.ones([3, 3, 4, 4])); return conv(x * 0.3) * (36 / (n + 1e-8))",
    ],
)
def test_a_hole_in_a_mask_stays_zero(body, call):
    x, unseen = mask()
    assert np.array_equal(call(network(body), x) == 0, unseen)


def test_a_hole_in_a_gradient_stays_zero():
    x, (weights, unseen) = torch.tensor(randn(*SHAPE), requires_grad=True), mask()
    network("conv(x)")(x).backward(torch.tensor(weights))
    assert np.array_equal(x.grad == 0, unseen)


def test_a_filter_of_whole_numbers_counts_exactly(call):
    x = np.random.RandomState(0).randint(1, 9, SHAPE)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    got = call(network("conv(x, np.ones([3, 3, 4, 4]))"), x)
    assert np.array_equal(got[:, 0, 1:-1, 1:-1], windows.sum((1, 4, 5)))


@pytest.mark.parametrize(
    ("body", "value", "expected"),
    [
        ("tf.nn.avg_pool(x, [1, 1, 7, 7], [1] * 4, 'VALID', 'NCHW')", 1, 1),
        ("tf.floor(tf.nn.avg_pool(x, [1, 1, 7, 7], [1] * 4, 'VALID', 'NCHW'))", 1, 1),
        ("x / 41", 41, 1),
        ("tf.floor(x / tf.reduce_max(x, [2, 3], True))", 41, 1),
        ("unit(centred(x * 1.0 + 2), [2, 3]) * 3", 5, 0),
        ("unit(centred(x), [2, 3]) * 3 + 0.25", 7, 0.25),
    ],
)
def test_a_flat_picture_gives_the_exact_value(body, value, expected, call):
    assert np.unique(call(network(body), np.full(SHAPE, value))).tolist() == [expected]


def test_a_flat_picture_stays_flat_through_a_norm(call):
    body = "unit(centred(tf.nn.conv2d(x, WEIGHTS, [1] * 4, 'VALID', data_format='NCHW')), [2, 3])"
    assert not np.ptp(call(network(body), np.full(SHAPE, 0.3)), (2, 3)).any()


@pytest.mark.parametrize("body", ["conv(x)", "conv(tf.log(x))", "conv(x * 1e30 * 1e30 * 1e-30)"])
def test_an_infinity_reaches_its_window_and_no_more(body, call):
    x, reached = np.full(SHAPE, 2.0 if "log" in body else 0.0), np.zeros(SHAPE, bool)
    x[1, 2, 5, 3] = 0 if "log" in body else 1e-20 if "1e30" in body else np.inf
    reached[1, :, 4:7, 2:5] = True
    y = call(network(body), x)
    assert np.array_equal(np.isinf(y), reached)
    assert not np.isnan(y).any()


def test_a_nan_in_a_gradient_reaches_its_window_and_no_more():
    x, seed = torch.tensor(randn(*SHAPE), requires_grad=True), torch.ones(SHAPE)
    seed[1, 2, 5, 3], reached = np.nan, np.zeros(SHAPE, bool)
    reached[1, :, 4:7, 2:5] = True
    network("conv(x)")(x).backward(seed)
    assert np.array_equal(x.grad.isnan(), reached)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_infinite_weight_meets_the_padding_too(dtype, call):
    w = np.ones((3, 3, 4, 4), dtype)
    w[0, 0, 1, 2], expected = np.inf, np.ones(SHAPE)
    expected[:, 2, 0] = expected[:, 2, :, 0] = np.nan
    body = f"w = tf.get_variable('w', [3, 3, 4, 4], '{dtype}'); x = tf.cast(x, w.dtype); "
    net = network(body + "return tf.minimum(conv(x, w), 1)", w=w)
    np.testing.assert_array_equal(call(net, np.ones(SHAPE)), expected)


def test_an_infinite_weight_makes_no_nan_that_a_maximum_would_hide(call):
    w = np.abs(randn(3, 3, 4, 4))
    w[1, 1, 1, 2] = np.inf
    net = network("tf.maximum(0.0, conv(x, tf.get_variable('w', [3, 3, 4, 4])))", w=w)
    assert np.isposinf(call(net, np.abs(randn(*SHAPE)))[:, 2]).all()


def test_a_nan_in_a_filter_fills_its_channel(call):
    w = randn(3, 3, 4, 4)
    w[0, 0, 1, 2] = np.nan
    y = call(network("conv(x, tf.get_variable('w', [3, 3, 4, 4]))", w=w), randn(*SHAPE))
    assert np.array_equal(np.isnan(y), np.broadcast_to(np.arange(4)[:, None, None] == 2, SHAPE))


@pytest.mark.parametrize(
    "body",
    [
        "conv(doubled(tf.log(x)), WEIGHTS - 0.5)",
        "tf.tanh(conv(doubled(tf.log(x)), WEIGHTS - 0.5))",
        "tf.tanh(conv(x + 1, WEIGHTS - 0.5) / tf.reduce_min(x, [2, 3], True))",
        "tf.tanh(tf.image.resize_bilinear(tf.log(x), [7, 27], True))",
        "tf.tanh((x - 0.5) / tf.reduce_min(x, [2, 3], True))",
    ],
)
def test_an_infinity_is_told_from_a_nan(body, call):
    net, x = network(body), np.abs(randn(*SHAPE))
    x[0, 1, 5, 3] = 0
    expected = call(net.clone().use_passes(False), x)
    assert_close(call(net, x), expected, equal_nan=True)


def test_a_call_that_meets_a_nan_draws_and_assigns_once(call):
    body = """
        count = tf.get_variable("count", [], trainable=False)
        with tf.control_dependencies([tf.assign_add(count, 1)]):
            return conv(x / x) * 0 + tf.random_uniform(tf.shape(x))
    """
    net, x = network(body, count=np.float32(0)), mask()[0]
    torch.manual_seed(0)
    y, following = call(net, x), torch.rand(1)
    torch.manual_seed(0)
    assert np.array_equal(y[:, :, 10:], torch.rand(SHAPE)[:, :, 10:])
    assert following == torch.rand(1)
    assert np.isnan(y[:, :, 1:10]).all()
    assert net.get_var("count") == 1


def test_a_call_that_meets_a_nan_leaves_another_thread_s_noise_alone():
    net, drawn = network("conv(x / x) + tf.random_uniform(tf.shape(x))"), []
    other = network("x * 0 + tf.random_uniform(tf.shape(x))")
    real = plans.is_moderate

    def interrupted(x):
        if x.isnan().any() and not drawn:
            with ThreadPoolExecutor(1) as pool:
                drawn.append(pool.submit(other.run, np.ones(SHAPE)).result())
        return real(x)

    with mock.patch.object(plans, "is_moderate", interrupted):
        net.run(mask()[0])
    assert not np.array_equal(other.run(np.ones(SHAPE)), *drawn)


def test_a_compiled_network_stays_one_graph_and_keeps_a_nan_in_place():
    graphs, net = [], network("conv(doubled(tf.log(x)), WEIGHTS - 0.5)")
    plain, x = net.clone().use_passes(False), np.abs(randn(*SHAPE))
    net.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    for value in (1, 0):
        x[0, 1, 5, 3] = value
        assert_close(net.run(x), plain.run(x), equal_nan=True)
    assert len(graphs) == 1


def test_threads_share_one_plan_and_one_set_of_prepared_weights():
    net = network("conv(tf.tanh(conv(x)) * 2, WEIGHTS - 0.5)")
    inputs = [randn(*SHAPE, seed=seed) for seed in range(16)]
    expected = list(map(net.clone().use_passes(False).run, inputs))
    spying = mock.patch.object(Filter, "__init__", side_effect=Filter.__init__, autospec=True)
    with spying as prepared, ThreadPoolExecutor(4) as pool:
        for got, wanted in zip(pool.map(net.run, inputs), expected, strict=True):
            assert_close(got, wanted)
    assert prepared.call_count == 2
