"""Seeded random TensorFlow 1 programs on images, and a comparison with and without the passes."""

import random
import re
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support import IMPORTS, assert_close, legacy_pickle, randn

import torchtfutil as tfutil
from torchtfutil.compat.kernels.tuned import bands, products, winograd
from torchtfutil.compat.passes import channelwise

HEADER = """
def values(seed, shape):
    return np.random.RandomState(seed).randn(*shape) / np.sqrt(np.prod(shape[:-1]))
def fixed(seed, *shape):
    return tf.constant(values(seed, shape), tf.float32)
def whole(seed):
    return tf.constant(np.random.RandomState(seed).randint(-1, 2, [3, 3, 4, 4]), tf.float32)
def var(seed, *shape):
    return tf.get_variable("v%d" % seed, shape, initializer=tf.initializers.zeros())
def last(x):
    return tf.transpose(x, [0, 2, 3, 1])
def first(x):
    return tf.transpose(x, [0, 3, 1, 2])
def conv(x, w, s=(1, 1), padding="SAME", d=(1, 1)):
    return tf.nn.conv2d(x, w, [1, 1, *s], padding, data_format="NCHW", dilations=[1, 1, *d])
def size(x, axis):
    return x.shape.as_list()[axis] or tf.shape(x)[axis]
def deconv(x, w, s, padding):
    k = w.shape.as_list()
    area = [size(x, 2 + i) * s[i] + (padding == "VALID") * (k[i] - 1) for i in (0, 1)]
    shape = [tf.shape(x)[0], k[2], *area]
    return tf.nn.conv2d_transpose(x, w, shape, [1, 1, *s], padding, "NCHW")
def repeat(x, m, n):
    c, h, w = (size(x, axis) for axis in (1, 2, 3))
    spread = tf.tile(tf.reshape(x, [-1, c, h, 1, w, 1]), [1, 1, 1, m, 1, n])
    return tf.reshape(spread, [-1, c, h * m, w * n])
def unit(x, axes):
    return x * tf.rsqrt(tf.reduce_mean(tf.square(x), axes, keepdims=True) + 0.1)
def modulated(x, w, styles):
    each = w[None] * (tf.reduce_mean(styles, [2, 3]) + 2)[:, None, None, :, None]
    each *= tf.rsqrt(tf.reduce_sum(tf.square(each), [1, 2, 3]) + 0.1)[:, None, None, None]
    each = tf.reshape(tf.transpose(each, [1, 2, 3, 0, 4]), [*w.shape[:3], -1])
    y = conv(tf.reshape(x, [1, -1, size(x, 2), size(x, 3)]), each)
    return tf.reshape(y, [-1, w.shape[3], size(y, 2), size(y, 3)])
def after(effect, function):
    with tf.control_dependencies([effect]):
        return tf.identity(function())
def forgotten(x):
    return tf.placeholder_with_default(x, None)
def declared(x, like):
    x.set_shape(like.shape)
    return x
@tf.custom_gradient
def with_gradient(x):
    return x * 2, lambda dy: dy
@tf.custom_gradient
def steep(x):
    return tf.tanh(x), lambda dy: dy * 3 * x
"""

# {a} and {b} are images of one size with {c} channels, and {g} has one value for each channel.
SAME_SHAPE = """
    {a} {op} {b}; {a} {op} {g}; {g} {op} {a}; {a} {op} {n}; {n} {op} {a}; {a} / ({g} * {g} + 1)
    {a} * {b} + {a}; {a} * {g} + {b}; {a} {op} {b}[:, :1]; {a} {op} {b}[:, :, :1]; {a} / 4
    {a} {op} {b}[:1, :, :, :1]; {a}[:1] {op} {g}; {a}[:1]; {a}[:, :]; {a}[:, ::-1]; {a} ** 2
    first(last({a}) {op} {w}({s}, {c})); first(last({a}) {op} last({b})); first(tf.tanh(last({a})))
    tf.maximum({a} * 0.2, {a}); tf.maximum({a}, {a} * 0.2); tf.minimum({a}, {b}); tf.nn.relu({a})
    tf.nn.leaky_relu({a}); tf.nn.elu({a}); tf.nn.softplus({a}); tf.sigmoid({a}); -{a}; tf.sin({a})
    tf.clip_by_value({a}, 0, 0.5); tf.identity({a}); tf.stop_gradient({a}) + {b}; steep({a})
    unit({a}, [1]); unit({a}, [2, 3]); first(unit(last({a}), [-1])); tf.tile({a}, [1, 1, 1, 1])
    unit({a} - tf.reduce_mean({a}, [2, 3], True), [2, 3]); {a} - tf.reduce_mean({a}, [0, 1], True)
    unit({a} - tf.reduce_mean({a}, [1, 2, 3], True), [1, 2, 3]); tf.reshape({a}, tf.shape({a}))
    {a} + tf.random_normal([tf.shape({a})[0], 1, size({a}, 2), size({a}, 3)])
    tf.nn.dropout({a}, 0.5); after(tf.random_uniform([3]), lambda: {a}); tf.ones_like({a}) * {g}
    tf.cast(tf.cast({a}, tf.float16) * tf.cast({g}, tf.float16) + 1, tf.float32)
    tf.cast(unit(tf.cast({a}, tf.float64) * 2 + 1, [1]), tf.float32)
    {a} + tf.cast(tf.cast(tf.shape({b})[2], tf.int32) * 1 // 4, tf.float32)
    {a} * tf.cast(tf.reduce_mean(tf.ones_like({b}, tf.int32) * 3 - 1, [2, 3], True), tf.float32)
    tf.cond(var({s}) > 0, lambda: {a} * 2, lambda: {b} + {a})
    tf.cond(tf.size({b}) > 500, lambda: {a}, lambda: tf.tanh({a}))
    tf.cond(count > 1, lambda: after(tf.assign_add(count, -1), lambda: {a}), lambda: {a} * count)
    after(tf.cond(var({s}) > 0, lambda: tf.group(tf.assign_add(count, 1)), tf.no_op), lambda: {a})
    after(tf.assign_add(count, 0.75), lambda: {a} * count); {a} + count
    after(tf.assign(count, forgotten(count + 0.5)), lambda: {a} * count)
    tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, tf.tanh(y) + {a}), [0, {a}])[1]
    declared(forgotten({a}), {a}); declared(tf.identity(forgotten({a})), {a})
    declared(forgotten({a}) * 1, {a}); declared(first(last(forgotten({a}))), {a})
    declared(tf.tile({a}, tf.minimum(tf.shape({a}), 1)), {a})
    tf.nn.fused_batch_norm({a}, *[tf.exp({w}({s}, {c}))] * 4, 0.1, "NCHW", False)[0]
    filter_2d({a}, [1, 2, 4]); modulated({a}, {w}({s}, 3, 3, {c}, {c}), {b})
    tf.nn.depthwise_conv2d({a}, {w}({s}, {k}, {c}, 1), [1] * 4, "SAME", data_format="NCHW")
"""
OTHER_CHANNELS = """
    conv({a}, {w}({s}, {k}, {c}, {o})); conv({a}, {w}({s}, 1, 1, {c}, {o}))
    conv({a}, {w}({s}, 3, 3, {c}, {o})); conv({a}, {w}({s}, {k}, {c}, {o}), d={t})
    first(tf.nn.conv2d(last({a}), {w}({s}, {k}, {c}, {o}), 1, "SAME"))
    conv(tf.concat([{a}, {a} * {b}], 1), {w}({s}, 1, 1, {c2}, {o}))
    conv(first(tf.concat([last({a}), last({a})], -1)), {w}({s}, {k}, {c2}, {o}))
    tf.cast(conv(tf.cast({a}, tf.float64), tf.cast({w}({s}, {k}, {c}, {o}), tf.float64)), "float32")
"""
OTHER_SIZE = """
    conv({a}, {w}({s}, {k}, {c}, {c}), {t}, {p}); deconv({a}, {w}({s}, {k}, {c}, {c}), {t}, {p})
    deconv({a}, {w}({s}, {k}, {c}, {c}), (2, 2), {p}); repeat({a}, *{t})
    conv(repeat({a}, 2, 2), {w}({s}, 3, 3, {c}, {c})); upsample_2d({a}, [1, 3, 5, 2])
    downsample_2d({a}, [1, 3, 5, 2]); tf.nn.avg_pool({a}, [1, 1, {k}], [1, 1, *{t}], {p}, "NCHW")
    conv(tf.pad({a}, [[0, 0], [0, 0], [{k}], [0, 2]]), {w}({s}, {k}, {c}, {c}), {t}, "VALID")
    first(tf.image.resize_bilinear(last({a}), [2 * size({a}, 2), 2 * size({a}, 3)]))
    tf.transpose({a}, [0, 1, 3, 2]); {a}[:, :, 1:]; {a}[:, :, :1]
"""

# Each makes infinities or NaNs within the network. The first input is 0 in a corner.
FAULTS = [
    "x = tf.log(tf.abs(x))",
    "x = y * x / x",
    "x = tf.exp(tf.cast(tf.equal(x, 0), tf.float32) * 99) * y",
    "y = (y + 1) / tf.reduce_min(tf.abs(x), [2, 3], True)",
    "y = (y - 0.5) * 1e30 * 1e30",
]

# On small whole numbers, none of these rounds. {w} is a filter of -1, 0 and 1.
EXACT_STEPS = """
    conv({a}, {w}); conv({a} * 3 - 2, {w}); conv({a} * 49, {w}) / 49; {a} * 41 / (41 + 0 * {g})
    conv(repeat({a}, 2, 2), {w})[:, :, 1::2, ::2]; deconv({a}, {w}, (2, 2), "SAME")[:, :, ::2, 1::2]
    tf.nn.avg_pool(repeat({a}, 7, 7), [1, 1, 7, 7], [1, 1, 7, 7], "VALID", "NCHW")
    tf.nn.relu({a}); tf.clip_by_value({a}, 0, 1); {a} * {g} + x; first(last({a}) + 1)
    tf.reduce_mean(tf.square(tf.minimum({a}, 5)), [1], True) * 4 + {a}
    filter_2d({a}, [1, 2, 1]) * 16; tf.stop_gradient({a}); tf.concat([{a}[:, 1:], x[:, :1]], 1)
    tf.cond(tf.size(x) > 0, lambda: {a} + x, lambda: x); with_gradient({a})
    tf.while_loop(lambda i, y, z: i < 2, lambda i, y, z: (i + 1, z, {a}), [0, x, x])[1]
"""
JUDGEMENTS = """
    {a} > 0; tf.equal({a}, 1); tf.floor({a}); tf.ceil({a}); tf.round({a} / 2); tf.sign({a})
    tf.cast({a}, tf.int32); tf.cast({a}, tf.bool); tf.argmax({a}, 2); tf.nn.top_k({a}, 2)[1]
    {a} % 2; {a} // 1; tf.where({a} >= 1, x, -x); 1 / ({a} + 1e-8); tf.log(tf.abs({a}) + 1e-30)
    tf.sqrt(tf.abs({a})); (tf.abs({a}) + 1e-8) ** -1; {a} * tf.rsqrt(tf.square({a}) + 1e-16)
    tf.div_no_nan(x + 1, {a}); tf.cond(tf.size(x) > 0, lambda: tf.floor({a}), lambda: x)
    tf.while_loop(lambda i, y, z: i < 2, lambda i, y, z: (i + 1, tf.ceil(z), {a}), [0, x, x])[1]
"""


def options_in(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


class Value(NamedTuple):
    name: str
    channels: int
    size: str  # the name of the first value of this size


def program(seed, fault="pass"):
    """Source, and the shape of a sample of its two inputs."""
    rng = random.Random(seed)
    shape = rng.choice([1, 3, 4]), rng.choice([6, 11, 16]), rng.choice([5, 8])
    static = [None, shape[0], *rng.choice([shape[1:]] * 2 + [(None, None)])]
    lines = [f"x.set_shape({static})", f"y.set_shape({static})", "count = var(0)"]
    lines.append(f"z = var(1, 1, {str(shape)[1:-1]})")
    lines.append(fault)
    values = [Value(name, shape[0], "x") for name in rng.sample("xyz", 3)]
    for step in range(2, rng.randint(4, 12)):
        a = rng.choice(values[-1:] * 2 * len(values) + values)
        b = rng.choice([each for each in values if each[1:] == a[1:]]).name
        kind = rng.choices([SAME_SHAPE, OTHER_CHANNELS, OTHER_SIZE], [7, 3, 2])[0]
        choices = options_in(kind)
        outputs, weights = rng.choice([1, 2, 4]), rng.choice(["var", "var", "fixed"])
        gains = [f"fixed({step}, {a.channels}, 1, 1)", f"tf.reduce_mean({b}, [2, 3], True)"]
        text = rng.choice(choices[: rng.choice([12, None, None])]).format(
            a=a.name,
            b=b,
            c=a.channels,
            o=outputs,
            s=step,
            w=weights,
            g=rng.choice(gains),
            c2=2 * a.channels,
            op=rng.choice("+-*"),
            n=rng.choice([0, 1, -1.5, 0.3]),
            k=f"{rng.randint(1, 5)}, {rng.randint(1, 4)}",
            t=(rng.randint(1, 4), rng.randint(1, 2)),
            p=rng.choice(["'SAME'", "'VALID'"]),
        )
        name, channels = f"t{step}", outputs if kind is OTHER_CHANNELS else a.channels
        lines.append(f"{name} = {text}")
        values.append(Value(name, channels, name if kind is OTHER_SIZE else a.size))
    results = [values[-1], *rng.sample(values, rng.choice([0, 0, 1, 2]))]
    lines.append("return " + ", ".join(each.name for each in results))
    return "def build(x, y, **kwargs):\n    " + "\n    ".join(lines), shape


def observed(net, inputs, order, grad=False):
    """All that a call shows: results, derivatives up to `order`, variables and the next noise."""
    torch.manual_seed(0)
    tensors = [torch.tensor(each, requires_grad=order > 0) for each in inputs]
    with torch.set_grad_enabled(grad or order > 0):
        seen = latest = net(*tensors, return_as_list=True)
    for _ in range(order):
        loss = sum((y / max([1, *y.flatten().abs().tolist()]) + 1).square().sum() for y in latest)
        if loss.requires_grad:
            wanted = [*tensors, *net.trainables.values()]
            latest = torch.autograd.grad(loss, wanted, create_graph=True, materialize_grads=True)
            seen = [*seen, *latest]
    seen = [*seen, *tensors, *net.vars.values(), torch.rand(1)]
    return [each.numpy(force=True).copy() for each in seen]


def network(source):
    variables = {}
    for numbers in re.findall(r"var\(([\d, ]+)\)", source):
        seed, *shape = map(int, numbers.split(","))
        draws = np.random.RandomState(seed).standard_normal(shape)
        variables[f"v{seed}"] = np.float32(draws / np.sqrt(np.prod(shape[:-1])))
    return tfutil.load(legacy_pickle(IMPORTS + HEADER + source, variables.items()), device="cpu")


def compare(net, shape):
    """Returns the number of calls that were compared."""
    plain, compared = net.clone().use_passes(False), 0
    for batch, order in [(1, 0), (3, 0), (0, 0), (2, 2)]:
        inputs = [randn(batch, *shape, seed=seed) for seed in (1, 2)]
        inputs[0][..., 0, 0] = 0  # ties
        try:
            expected = observed(plain, inputs, order)
        except (tfutil.Error, RuntimeError):  # mostly an empty image; the passes need not refuse it
            plain.copy_vars_from(net)
            continue
        compared += 1
        results = observed(net, inputs, order)
        for index, (got, wanted) in enumerate(zip(results, expected, strict=True)):
            assert got.dtype == wanted.dtype
            assert_close(got, wanted, what=f"batch {batch}, order {order}, result {index}")
    return compared


def shrink_thresholds(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(bands, "BAND_BYTES", rng.choice([1, 300, 700, 3000]))
    monkeypatch.setattr(winograd, "MIN_CHANNELS", rng.choice([0, 3]))
    monkeypatch.setattr(winograd, "MIN_PIXELS", 1)
    monkeypatch.setattr(products, "MIN_WEIGHTS", rng.choice([0, 1000]))
    monkeypatch.setattr(channelwise, "MIN_PIXELS", rng.choice([1, 2, 60]))


@pytest.mark.parametrize("seed", range(24))
def test_the_passes_change_nothing_that_a_call_shows(seed, monkeypatch):
    shrink_thresholds(monkeypatch, seed)
    source, shape = program(seed)
    print(source)
    assert compare(network(source), shape)


@pytest.mark.parametrize("seed", range(100, 114))
def test_what_is_not_finite_reaches_the_same_places(seed, monkeypatch):
    shrink_thresholds(monkeypatch, seed)
    fault = [*FAULTS, "pass", "pass"][seed % 7]
    source, shape = program(seed, fault)
    print(source)
    net, inputs = network(source), [randn(2, *shape, seed=seed) for seed in (1, 2)]
    inputs[0][0, 0, 0, 0] = 0
    if fault == "pass":
        inputs[seed % 2][1, -1, 3, 2] = [np.nan, np.inf, -np.inf][seed % 3]
        net.vars["v1"].data[0, 0, 4, 1] = -np.inf
    plain = net.clone().use_passes(False)
    for grad in (False, True):
        results, expected = (observed(each, inputs, 0, grad) for each in (net, plain))
        for got, wanted in zip(results, expected, strict=True):
            assert_close(got, wanted, equal_nan=True)


def exact_program(seed):
    rng = random.Random(seed)
    lines = ["x.set_shape([None, 4, 11, 8])", "y = conv(x, whole(0))"]
    gain = "tf.reduce_max(x, [2, 3], True)"
    for step in range(1, 3):
        text = rng.choice(options_in(EXACT_STEPS)).replace("{a}", "y")
        lines.append("y = " + text.format(w=f"whole({step})", g=gain))
    judgements = options_in(JUDGEMENTS)
    lines.append("return " + judgements[seed % len(judgements)].format(a="y"))
    return "def build(x, **kwargs):\n    " + "\n    ".join(lines)


@pytest.mark.parametrize("seed", range(len(options_in(JUDGEMENTS))))
def test_exact_values_stay_exact_where_they_are_judged(seed, monkeypatch):
    shrink_thresholds(monkeypatch, seed)
    monkeypatch.setattr(winograd, "MIN_CHANNELS", 0)
    for check in ("suits_filter", "suits_image"):  # these would hide a gap in the analysis
        monkeypatch.setattr(winograd, check, lambda _: True)
    print(source := exact_program(seed))
    net, x = network(source), np.random.RandomState(seed).randint(0, 2 + seed % 3, (2, 4, 11, 8))
    x[:, :, 3:9, 2:7] = 0
    inputs = [np.float32(x)]
    expected = observed(net.clone().use_passes(False), inputs, 0)[0]
    for grad in (False, True):
        np.testing.assert_allclose(observed(net, inputs, 0, grad)[0], expected, rtol=1e-6)
