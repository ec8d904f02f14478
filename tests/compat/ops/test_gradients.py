"""`tf.gradients` inside a network."""

import numpy as np
import pytest
import torch
from support import assert_close, assert_op_parity, load_source, randn

import torchtfutil as tfutil


@pytest.mark.parametrize(
    "body",
    [
        "h = tf.sin(x @ w)\nreturn tuple(tf.gradients(h * h, [x, h])) + (h,)",
        "tf.gradients([tf.sin(x), x * y], x, [x @ w, None])[0], x * tf.gradients(x * x * y, y)[0]",
        "h = tf.sin(x @ w) @ w\nreturn x @ tf.gradients(h, w)[0] @ tf.gradients(h * h, w)[0] / 9",
        "g = tf.gradients(tf.sin(x @ w), x)[0]\nreturn tf.gradients(g * g, x)[0]",
        "h = 2 * x\nreturn tuple(tf.gradients(tf.sin(h * x), [x, h], stop_gradients=[h]))",
        "h = tf.cond(x[0, 0] > 0, lambda: tf.sin(x), lambda: y + x)\nreturn tf.gradients(h, x)[0]",
        "h = tf.sin(x)\nreturn tf.cond(x[0, 0] > 0, lambda: tf.gradients(h * h, x)[0], lambda: x)",
        "tf.gradients(tf.custom_gradient(lambda a: (a, lambda d: 3 * d))(x) ** 2, x)[0]",
        "h = tf.sin(x @ w)\ng = tf.gradients(h * h * x, x, stop_gradients=h)[0]\n"
        "return g, tf.gradients(g * g, x)[0], x @ tf.gradients(g, w, stop_gradients=[w, x])[0]",
        """\
h = tf.sin(x)
k = tf.custom_gradient(lambda a, b: (a * b, lambda d: (None, d * 2)))(h, x)
return x * tf.gradients(k, x, stop_gradients=[h])[0]
""",
        *(
            f"a, b, c = {parts}\nh = tf.reduce_sum(a * b * c) * x\n"
            "return tf.gradients(h, x, stop_gradients=[a])[0]"
            for parts in ("tf.split(x, 3, 1)", "tf.unstack(x, axis=1)")
        ),
        """\
flat = tf.stop_gradient(x) + tf.to_float(tf.to_int32(x)) + tf.ones_like(x)
assert tf.gradients(flat, [x, y]) == [None, None]
return x + tf.gradients(flat, x, unconnected_gradients=tf.UnconnectedGradients.ZERO)[0]
""",
    ],
)
def test_matches_tensorflow(body):
    body = body if "return " in body else f"return {body}"
    assert_op_parity(f"w = tf.get_variable('w', [3, 3])\n{body}", x=(2, 3), y=(3,))


def test_hessians():
    assert_op_parity("x @ tf.hessians(tf.sin(y * y[0]), y)[0]", gradients=False, x=(2, 3), y=(3,))


NOISY_COMPONENT = """
import tensorflow as tf, dnnlib.tflib as tflib

def part(x, **kwargs):
    x.set_shape([None, 3])
    return x * tf.random_normal(tf.shape(x))

def build(x, components=None, **kwargs):
    x.set_shape([None, 3])
    if 'part' not in components:
        components.part = tflib.Network('part', part)
    y = components.part.get_output_for(x)
    return y, x * tf.gradients(y, x)[0]
"""


def test_through_a_component_it_sees_the_noise_of_the_forward_pass(tmp_path, monkeypatch):
    (tmp_path / "noisy_component.py").write_text(NOISY_COMPONENT)
    monkeypatch.syspath_prepend(tmp_path)
    net = tfutil.Network("N", "noisy_component.build")
    np.testing.assert_array_equal(*net.run(randn(2, 3)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_works_whatever_the_callers_autograd_mode(mode):
    net, x = load_source("tf.gradients(tf.sin(x) * tf.stop_gradient(x + 1), x)[0]"), randn(2, 3)
    with mode():
        y = net(torch.tensor(x))
        assert y.requires_grad is torch.is_grad_enabled() is (mode is torch.enable_grad)
    assert_close(y.detach(), np.cos(x) * (x + 1), 1e-6)


def test_a_variable_is_followed_into_a_loop():
    body = "w = tf.get_variable('w', [])\ng, = tf.gradients(tf.map_fn(lambda r: r * w * w, x), w)"
    net, x = load_source(f"{body}\nreturn x * 0 + g", variables=[("w", 1.5)]), randn(2, 3)
    assert_close(net.run(x), np.full_like(x, 3 * x.sum()))


def test_what_it_cannot_follow_is_refused():
    with pytest.raises(tfutil.Error, match=r"tf\.gradients .* not supported"):
        load_source("c = tf.constant(2.0)\nreturn tf.gradients(x * c, c)[0]")
