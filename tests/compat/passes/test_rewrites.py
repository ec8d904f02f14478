"""Each pass fires where it should, and leaves values and derivatives as the plain graph's."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from support import assert_close, legacy_pickle, load_source, op_source, randn
from torch.autograd import forward_ad

import torchtfutil as tfutil
from torchtfutil.compat.ir import fx_nodes
from torchtfutil.compat.kernels import window_kernels
from torchtfutil.compat.kernels.tuned import bands, pointwise, winograd
from torchtfutil.compat.runtime import plans

pytestmark = pytest.mark.usefixtures("small_thresholds")

HEADER = """
def var(name, *shape):
    return tf.constant(np.random.RandomState(len(name)).randn(*shape), tf.float32)
def conv(x, w, stride=1, padding="SAME"):
    return tf.nn.conv2d(x, w, [1, 1, stride, stride], padding, data_format="NCHW")
def repeat(x, n):
    _, c, h, w = x.shape.as_list()
    spread = tf.tile(tf.reshape(x, [-1, c, h, 1, w, 1]), [1, 1, 1, n, 1, n])
    return tf.reshape(spread, [-1, c, h * n, w * n])
def modulated(x, apply, size=3, outputs=5, order=(1, 2, 3, 0, 4), demodulate=True, place=None):
    s = tf.reduce_mean(x, [2, 3]) + 2
    each = var("w", size, size, 4, outputs)[None] * s[:, None, None, :, None]
    if demodulate:
        each *= tf.rsqrt(tf.reduce_sum(tf.square(each), [1, 2, 3]) + 1e-8)[:, None, None, None]
    if place:
        each *= s[:, :size, None, None, None]
    w = tf.reshape(tf.transpose(each, order), [size, size, 4, -1])
    y = apply(tf.reshape(x, [1, -1, *x.shape[2:]]), w)
    return tf.reshape(y, [-1, outputs, *y.shape[2:]])
def unit(x, axes):
    return x * tf.rsqrt(tf.reduce_mean(tf.square(x), axes, keepdims=True) + 1e-8)
def smooth(x):
    return conv(x, var("w", 3, 3, 4, 4))
"""

# An expression; calls that the optimised graph has; calls that it lacks.
CASES = [
    ("tf.maximum(x * 0.2, x)", "leaky_relu", "maximum"),
    ("tf.maximum(x, 0.3 * x)", "leaky_relu", "maximum"),
    ("tf.maximum(x * 1.5, x)", "maximum", "leaky_relu"),
    ("tf.maximum(x * 0.2, -x)", "maximum", "leaky_relu"),
    ("tf.clip_by_value(x, -0.5, 0.25)", "clamp", "minimum"),
    ("tf.clip_by_value(x, 0.5, 0.25)", "minimum", "clamp"),
    (
        "tf.cast(tf.cast(tf.identity(x) * 1, tf.float16), tf.float32) + x",
        "add",
        "cast identity mul",
    ),
    ("tf.cast(tf.cast(x * 3, tf.int32), tf.float32) * x", "cast", ""),
    ("repeat(smooth(x), 4)", "enlarge", "tile"),
    ("repeat(x, 3)", "tile", "enlarge"),
    ("conv(repeat(x, 2), var('w', 3, 3, 4, 5))", "convolve_transposed", "enlarge"),
    ("conv(repeat(x, 2), var('w', 3, 3, 4, 5), 2)", "enlarge", "convolve_transposed"),
    ("filter_2d(x, [1, 2, 4]) + x", "convolve", "upfirdn"),
    ("downsample_2d(smooth(x), [1, 3, 5, 2])", "convolve", "upfirdn"),
    ("upsample_2d(smooth(x), [1, 3, 5, 2])", "convolve_transposed", "upfirdn"),
    ("filter_2d(x, [1, 2, 1], padding=-2)", "convolve_transposed", "upfirdn"),
    ("downsample_2d(x, [1, 2, 1], padding=-1)", "upfirdn", ""),
    ("unit(smooth(x), [1])", "normalize_pixels", "square"),
    (
        "y = smooth(x); return unit(y - tf.reduce_mean(y, [2, 3], True), [2, 3])",
        "moments_of_planes",
        "mean sub",
    ),
    ("y = smooth(x); return y - tf.reduce_mean(y, [2, 3], True)", "mean_of_planes", "mean"),
    (
        "y = smooth(x) + 3; axes = [1, 2, 3]; s = tf.math.reduce_std(y, axes, True); "
        "return (y - tf.reduce_mean(y, axes, True)) / s",
        "moments_of_planes",
        "mean square",
    ),
    ("tf.reduce_mean(tf.square(x - tf.reduce_mean(x, [1], True)), [1, 2, 3], True)", "mean", ""),
    *(
        (f"tf.image.resize_bilinear(x, {options})", *calls)
        for options, *calls in [
            ("[8, 22]", "_bilinear", "resize"),
            ("[8, 21]", "_bilinear", "resize"),
            ("[8, 22], True", "interpolate", "resize"),
        ]
    ),
    ("tf.tanh(tf.image.resize_bilinear(x, [8, 22], True))", "_bilinear", "resize interpolate"),
    *(
        (f"conv(tf.pad(x, {widths}), var('w', 3, 3, 4, 2), 2, {padding!r})", *calls)
        for widths, padding, *calls in [
            ("[[0, 0], [0, 0], [4, 1], [0, 2]]", "VALID", "convolve", "pad"),
            ("[[0, 0], [0, 0], [4, 1], [0, 2]]", "SAME", "pad", ""),
            ("[[1, 0], [0, 0], [4, 1], [0, 2]]", "VALID", "pad", ""),
            ("[[0, 0], [0, 0], [4, 1], [0, 2]], constant_values=1", "VALID", "pad", ""),
        ]
    ),
    (
        "tf.reshape(tf.transpose(tf.reshape(x, [-1, 2, 11, 2, 9]), [0, 1, 2, 4, 3]), [-1, 22, 18])",
        "_by_groups",
        "",
    ),
    ("unit(smooth(x), [2, 3])", "mean_of_planes", "mean_square"),
    ("smooth(x) * x + var('bb', 11, 9)", "addcmul", "add"),
    ("(x * var('a', 4, 1, 1) - 2) / 4 + var('bb', 4, 1, 1)", "transform", "mul sub div add"),
    ("2 - x", "sub", "transform"),
    ("smooth((x + 1) * x[:, :, :1, :1]) * 2 - var('a', 4, 1, 1)", "convolve", "transform"),
    ("smooth(x) + var('bb', 11, 9) + var('a', 4, 1, 1)", "add", "transform"),
    ("(smooth(x) + var('bb', 11, 9)) * var('a', 4, 1, 1)", "transform", ""),
    ("y = smooth(x); return (y + 1) * y", "transform", ""),
    ("conv(tf.tanh(smooth(x)) * x[:, :, :1, :1], var('w', 1, 1, 4, 3)) + 1", "tanh", "mul add"),
    ("conv(tf.tanh(smooth(x)) * x[:, :, :1, :1] + 1, var('w', 1, 1, 4, 3))", "tanh", "mul add"),
    ("upsample_2d(x[:1] * x[:, :, :1, :1], [1, 3, 3, 1])", "convolve_transposed", "mul"),
    ("smooth(x[:1]) * x[:, :, :1, :1]", "convolve", "mul"),
    ("y = smooth(x); return y * conv(y, var('w', 11, 9, 4, 4) / 9, 1, 'VALID')", "convolve", "mul"),
    ("tf.nn.avg_pool(smooth(x), [1, 1, 2, 2], [1, 1, 2, 2], 'VALID', 'NCHW')", "convolve", "pool"),
    ("y = smooth(x); return smooth(tf.concat([y[:, :1], x[:, :1], y[:, 2:]], 1))", "whole", ""),
    (
        "y = smooth(x); return conv(tf.concat([x, y, tf.tanh(y)], 1), var('w', 1, 1, 12, 2))",
        "concatenate",
        "cat",
    ),
    ("y = smooth(x); z = tf.nn.relu(y); return smooth(z + y) * y, z", "relu", ""),
    ("y = x * 2; z = smooth(y); return (y + x) * z", "add", ""),
    ("y = x * 2; z = tf.transpose(y, [0, 1, 3, 2]); return y + x, z", "add", ""),
    ("smooth(x[:1]) + smooth(x)", "add", ""),
    ("smooth(x)[:, :1] * tf.exp(x), tf.shape(smooth(x))", "mul", ""),
    (
        """
        y = tf.nn.conv2d(tf.transpose(x, [0, 2, 3, 1]), var("w", 3, 3, 4, 4), 1, "SAME")
        y = tf.nn.relu(y + var("b", 4)) * var("rows", 11, 1, 1)
        statistics = [tf.exp(var("v" * n, 4)) for n in range(4)]
        y = tf.nn.fused_batch_norm(y, *statistics, is_training=False)[0]
        mean, variance = tf.nn.moments(y, [1, 2], keep_dims=True)
        y = tf.concat([y, (y - mean) / tf.sqrt(variance + 1e-5)], 3)
        return tf.transpose(tf.nn.conv2d(y, var("w", 3, 3, 8, 2), 2, "SAME"), [0, 3, 1, 2])
        """,
        "moments_of_planes concatenate",
        "batch_norm cat",
    ),
]

SHARED = [
    "modulated(x, conv)",
    "y = modulated(x, conv); return y * tf.cast(y > -1e9, tf.float32)",
    "modulated(x, conv, size=1, outputs=3, demodulate=False)",
    "modulated(x, conv, size=1, outputs=1)",
    "modulated(x, lambda x, w: conv(x, w[::-1], 2, 'VALID'))",
    "modulated(x, lambda x, w: upsample_conv_2d(x, w, [1, 3, 3, 1]))",
    "modulated(x, lambda x, w: upsample_conv_2d(x, w, [1, 3, 3, 1]), outputs=4)",
    "modulated(x, lambda x, w: conv_downsample_2d(x, w, [1, 3, 3, 1]))",
    "modulated(x, conv, order=(2, 1, 3, 0, 4))",
    """
        gains = tf.transpose(tf.reduce_mean(x, [2, 3]))[..., None]
        w = tf.reshape(var("w", 3, 3, 4, 1, 5) * gains, [3, 3, 4, -1])
        return tf.reshape(conv(tf.reshape(x, [1, -1, 11, 9]), w), [-1, 5, 11, 9])
    """,
]
NOT_SHARED = [
    "y = modulated(x, conv, demodulate=False); return y * tf.cast(y > -1e9, tf.float32)",
    "modulated(x, conv, order=(1, 2, 3, 4, 0))",
    "modulated(x, conv, outputs=4, order=(1, 2, 0, 3, 4))",
    "modulated(x, lambda x, w: conv(x, w[:, :, ::-1]))",
    "modulated(x, conv, place=True)",
]


def network(body):
    return tfutil.load(legacy_pickle(op_source(body, HEADER, x=(1, 4, 11, 9))), device="cpu")


def calls_in_a_run(net, x):
    with mock.patch.object(plans, "Block", wraps=plans.Block) as finished:
        net.run(x)
    functions = []
    for node in finished.call_args[0][0].nodes:
        is_wrapped = fx_nodes.calls(node, bands.apply, pointwise.overwriting)
        function = node.args[0].meta["value"] if is_wrapped else node.target
        if function not in (torch.add, torch.mul) or fx_nodes.dims(node)[2:] != (1, 1):
            functions.append(function)  # and not arithmetic on one value a channel
    return {getattr(each, "__name__", "") for each in functions}


def derivatives(net, x):
    x = torch.tensor(x, requires_grad=True)
    y = net(x, return_as_list=True)[0]
    (first,) = torch.autograd.grad((y / y.detach().abs().max()).sin().sum(), x, create_graph=True)
    return [
        each.numpy(force=True) for each in (y, first, *torch.autograd.grad(first.square().sum(), x))
    ]


def assert_same_as_plain(net):
    plain = net.clone().use_passes(False)
    for x in (randn(1, 4, 11, 9), randn(3, 4, 11, 9)):
        x[0, 0, 0] = 0  # ties
        results = [
            (*each.run(x, return_as_list=True), *derivatives(each, x)) for each in (net, plain)
        ]
        for got, expected in zip(*results, strict=True):
            assert_close(got, expected)


@pytest.mark.parametrize(("body", "present", "absent"), CASES)
def test_rewrite(body, present, absent):
    net = network(body)
    found = calls_in_a_run(net, randn(2, 4, 11, 9))
    assert set(present.split()) <= found
    assert not set(absent.split()) & found
    assert_same_as_plain(net)


@pytest.mark.parametrize("body", SHARED + NOT_SHARED)
def test_modulated_convolution(body):
    net = network(body)
    assert_same_as_plain(net)
    with mock.patch.object(window_kernels, "Geometry", wraps=window_kernels.Geometry) as made:
        net(torch.ones(3, 4, 11, 9))
    has_a_group_for_each_sample = any(call.args[-1] == 3 for call in made.call_args_list)
    assert has_a_group_for_each_sample == (body in NOT_SHARED)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_samples_share_a_filter_in_16_bits(dtype):
    net, x = network("modulated(x, conv)"), randn(3, 4, 11, 9)
    expected = net.run(x)
    with mock.patch.object(window_kernels, "Geometry", wraps=window_kernels.Geometry) as made:
        with torch.autocast("cpu", dtype):
            assert_close(net(x).float(), expected, 3e-2)
        assert_close(net.to(dtype)(x).float(), expected, 3e-2)
    assert [call.args[-1] for call in made.call_args_list] == [1, 1]


def test_a_float16_operand_leaves_the_other_layers_their_passes():
    net = tfutil.Network("N", "deep_styled.with_half_operand")
    assert "whole" in calls_in_a_run(net, randn(2, 4, 11, 9))  # which joins a layer's bands
    assert_same_as_plain(net)


@pytest.mark.parametrize("grad", [False, True])
def test_a_seed_gives_the_same_noise_with_and_without_passes(styled, grad):
    def draw(net):
        torch.manual_seed(1)
        with torch.set_grad_enabled(grad):
            return net(randn(3, 5), None).numpy(force=True)

    assert_close(draw(styled), draw(styled.clone().use_passes(False)))


def test_branches_that_lod_rules_out_are_dropped(growing):
    with mock.patch.object(plans, "Block", wraps=plans.Block) as finished:
        for lod in (1.5, 1.25, 1.75):
            growing.set_var("lod", lod)
            got = growing(randn(2, 6), np.zeros([2, *growing.input_shapes[1][1:]]))
    graphs = [call.args[0] for call in finished.call_args_list]
    (graph,) = [each for each in graphs if len(each.find_nodes(op="placeholder")) > 1]
    assert not [node for node in graph.nodes if "Stage2" in node.meta.get("path", "")]
    assert_close(got.numpy(force=True), growing.use_passes(False).run(randn(2, 6), None))


def test_a_large_image_that_depends_on_no_input():
    assert_same_as_plain(network("y = smooth(var('z', 2, 4, 11, 9)); return x * smooth(y)[:1], y"))


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "vmap": lambda function, x: torch.vmap(function)(x[:, None]),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x.cos(),))[1],
    "dual": tangent,
    "trace": lambda function, x: torch.jit.trace(function, x[:1], check_trace=False)(x),
    "jacobian": lambda function, x: torch.autograd.functional.jacobian(
        lambda x: function(x)[:, 0, 0], x, vectorize=True
    ),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_s_transforms(name, grad):
    net, x = network("tf.tanh(smooth(x) / 4) * 2 + x"), torch.tensor(randn(2, 4, 11, 9))
    results = []
    for each in (net, net.clone().use_passes(False)):
        each(x)  # the source is traced outside the transform
        with torch.set_grad_enabled(grad):
            results.append(TRANSFORMS[name](each.module, x).numpy(force=True))
    assert_close(*results)


def test_winograd_s_method_needs_exact_matrix_products(request):
    settings = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    net, x = network("smooth(x)"), randn(1, 4, 11, 9)
    for precision, is_used in [("ieee", True), ("bf16", False)]:
        settings.fp32_precision = precision
        with mock.patch.object(winograd, "restore_rows", wraps=winograd.restore_rows) as spy:
            net.run(x)
            net(x)
        assert spy.called == is_used


def test_a_condition_is_not_judged_outside_its_branch():
    body = """
        i = tf.cast(tf.get_variable("i", []), tf.int32)
        inner = lambda: tf.cond(tf.gather([1.0, 0.0], i) > 0, lambda: x + 1, lambda: x + 2)
        return tf.cond(i < 2, inner, lambda: x + 3)
    """
    net = load_source(body, variables=[("i", np.float32(0))])
    for i in range(3):
        net.set_var("i", i)
        assert_close(net.run(np.zeros((1, 3))), np.full((1, 3), i + 1.0))


def test_a_float16_variable_rounds_what_is_assigned():
    body = """
        v = tf.get_variable("v", [], tf.float16, trainable=False)
        with tf.control_dependencies([tf.assign(v, v + 0.25)]):
            return x + tf.cast(v.read_value(), tf.float32)
    """
    net = load_source(body, variables=[("v", np.float16(2048))])
    assert net.run(np.zeros((1, 3))).tolist() == [[2048] * 3]
