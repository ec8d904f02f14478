"""StyleGAN2's CUDA ops, each against the same sums in plain TensorFlow."""

from unittest import mock

import numpy as np
import pytest
import torch
from graph_support import constant, node, placeholder, text_graph
from support import assert_close, assert_gradients_close, randn

import torchtfutil as tfutil
from torchtfutil.compat.runtime import plans

NAMES = ["linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus", "swish"]


class Recording:
    """A graph that TensorFlow runs with plain ops, and that is written with the CUDA ops."""

    def __init__(self):
        from real_tensorflow import v1

        self.tf, self.graph, self.changes = v1, v1.Graph(), {}

    def op(self, plain, op, inputs, **attrs):
        y = self.tf.identity(plain)
        self.changes[y.op.name] = op, [each.name for each in inputs], attrs
        return y

    def write(self, path):
        graph_def = self.graph.as_graph_def()
        for each in (each for each in graph_def.node if each.name in self.changes):
            each.op, each.input[:], attrs = self.changes[each.name]
            for name, value in attrs.items():
                setattr(each.attr[name], "i" if isinstance(value, int) else "f", value)
        path.write_bytes(graph_def.SerializeToString())
        return path

    def run(self, outputs, feeds=None):
        with self.tf.Session(graph=self.graph) as session:
            return session.run(outputs, feeds)


@pytest.mark.parametrize("clamp", [None, 0.8], ids=["StyleGAN2", "ADA"])
def test_activations_and_their_gradient_forms(tmp_path, clamp):
    from torchtfutil.compat.oracle.cuda_ops import fused_bias_act

    recording, outputs, arrays = Recording(), [], list(randn(2, 2, 5, 3) * 2)
    tf, options = recording.tf, {"alpha": 0.3, "gain": -1.5} | ({"clamp": clamp} if clamp else {})
    with recording.graph.as_default():
        x, weights = inputs = [tf.placeholder("float32", [None, 5, 3]) for _ in arrays]
        b, none = tf.constant(randn(5)), tf.constant([])
        for act, name in enumerate(NAMES, 1):
            steps = [fused_bias_act(x, b, act=name, **options)]
            for _ in range(2):
                steps += tf.gradients(steps[-1], x, unconnected_gradients="zero")
            given = [x + b[:, None], none] if name == "swish" else [none, steps[0]]
            given = given if clamp else [given[name != "swish"]]
            forms = [(steps[0], [x, b, *[none] * len(given)])]
            forms += [(slope * (weights + b[:, None]), [weights, b, *given]) for slope in steps[1:]]
            for grad, (plain, operands) in enumerate(forms):
                attrs = {"act": act, "grad": grad, **options}
                outputs.append(recording.op(plain, "FusedBiasAct", operands, **attrs))
    names = {"inputs": [x.name for x in inputs], "outputs": [y.name for y in outputs]}
    net = tfutil.load_graph(recording.write(tmp_path / "graph.pb"), **names)
    expected = recording.run(outputs, dict(zip(inputs, arrays, strict=True)))
    for y, got, wanted in zip(outputs, net.run(*arrays), expected, strict=True):
        assert_close(got, wanted, what=str(recording.changes[y.op.name]))


def test_resampling(tmp_path):
    from torchtfutil.compat.oracle.cuda_ops import upfirdn_2d

    recording, outputs, random = Recording(), [], np.random.RandomState(0)
    tf, array = recording.tf, randn(2, 9, 8, 3)
    with recording.graph.as_default():
        x = tf.placeholder("float32", [None, None, None, 3])
        for _ in range(12):
            k, steps = randn(*random.randint(1, 4, 2)), random.randint(1, 4, 4).tolist()
            names = ["upx", "upy", "downx", "downy", "padx0", "padx1", "pady0", "pady1"]
            attrs = dict(zip(names, steps + random.randint(-2, 4, 4).tolist(), strict=True))
            plain = upfirdn_2d(x, k, **attrs)
            outputs.append(recording.op(plain, "UpFirDn2D", [x, tf.constant(k)], **attrs))
    path = recording.write(tmp_path / "graph.pb")
    net = tfutil.load_graph(path, outputs=[y.name for y in outputs])
    for got, wanted in zip(net.run(array), recording.run(outputs, {x: array}), strict=True):
        assert_close(got, wanted)


def test_a_modulated_layer_inside_custom_gradients(tmp_path, command):
    from torchtfutil.compat.oracle.cuda_ops import fused_bias_act, upfirdn_2d

    recording, array, k = Recording(), randn(3, 4, 6, 5), randn(4, 4)
    tf, attrs = recording.tf, {"upx": 2, "upy": 2, "padx0": 2, "padx1": 1, "pady0": 2, "pady1": 1}

    def plain_gradient(y, x):
        return y, lambda dy: tf.gradients(y, x, dy)[0]

    @tf.custom_gradient
    def enlarge(x):
        y = recording.op(upfirdn_2d(x, k, **attrs), "UpFirDn2D", [x, tf.constant(k)], **attrs)
        return plain_gradient(y, x)

    @tf.custom_gradient
    def activate(x):
        operands = [x, tf.constant(randn(2)), tf.constant([])]
        plain = fused_bias_act(x, operands[1], act="tanh")
        return plain_gradient(recording.op(plain, "FusedBiasAct", operands, act=4), x)

    with recording.graph.as_default():
        x = tf.placeholder("float32", [None, 4, 6, 5], "x")
        styles, w = tf.reduce_mean(x, [2, 3]), tf.constant(randn(3, 3, 4, 1, 2) / 4)
        each = tf.reshape(w * tf.transpose(styles)[..., None], [3, 3, 4, -1])
        grouped = tf.nn.conv2d(tf.reshape(x, [1, -1, 6, 5]), each, 1, "SAME", data_format="NCHW")
        scaled = tf.transpose(x * styles[..., None, None], [0, 2, 3, 1])
        plain = tf.transpose(tf.nn.conv2d(scaled, w[:, :, :, 0], 1, "SAME"), [0, 3, 1, 2])
        y = recording.op(plain, "Reshape", [grouped, tf.constant([-1, 2, 6, 5])])
        y = tf.reshape(enlarge(tf.reshape(y, [-1, 6, 5, 1])), [-1, 2, 12, 10])
        y = tf.identity(activate(y), "y")
        first = tf.gradients(y, x)[0]
        expected = recording.run([y, first, tf.gradients(first * first, x)[0]], {x: array})
    path, saved = recording.write(tmp_path / "graph.pb"), tmp_path / "net.safetensors"
    tfutil.save(tfutil.load_graph(path, outputs="y"), saved)
    net, x = tfutil.load(saved, device="cpu"), torch.tensor(array, requires_grad=True)
    with mock.patch.object(plans, "Block", wraps=plans.Block) as finished:
        assert_close(net.run(array), expected[0])
    shapes = [each.meta.get("shape") for each in finished.call_args[0][0].nodes]
    assert not {(None, 1, 12, 10), (1, None, 6, 5)} & set(shapes)  # channels, and samples, apart
    (first,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    assert_gradients_close([first, *torch.autograd.grad(first.square().sum(), x)], expected[1:])
    assert "Matches" in command("verify", path, "--output", "y", "--batch", 1)


def test_the_gradient_form_can_be_differentiated_but_not_verified(tmp_path, command):
    nodes = (
        placeholder("x", None),
        constant("none", [], 0),
        node("whole", "Floor", "x"),
        node("f", "FusedBiasAct", "x", "none", "whole", act="i: 3", grad="i: 1", alpha="f: 0.25"),
        node("y", "IdentityN", "f", "x", _gradient_op_type='s: "CustomGradient-1"'),
    )
    path, x = text_graph(tmp_path, *nodes), torch.tensor([-2.0, 2.0], requires_grad=True)
    tfutil.load_graph(path, outputs="y", device="cpu")(x).sum().backward()
    assert x.grad.tolist() == [0.25, 1]
    command("verify", path, "--output", "y", error="f is the gradient form of FusedBiasAct")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (node("y", "FusedBiasAct", "x", "none", "none", act="i: 10"), "no activation 10"),
        (node("y", "FusedBiasAct", "x", "none"), "takes 3 or 4 inputs"),
        (node("y", "UpFirDn2D", "x", "k", downx="i: 0"), "cannot resample"),
        (node("y", "UpFirDn2D", "x", "k", padx0="i: -3"), "does not fit"),
    ],
)
def test_refusals(tmp_path, step, message):
    nodes = placeholder("x", 1, 4, 4, 1), constant("none", [], 0), constant("k", [1], 2, 2), step
    with pytest.raises(tfutil.Error, match=message):
        tfutil.load_graph(text_graph(tmp_path, *nodes), outputs="y")
