"""How a port's inputs and outputs are paired with its original's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from port_support import Wired, channels_last_call, dense, filled, saved
from support import assert_close
from torch import nn

import torchtfutil as tfutil


def test_a_training_graph_needs_no_outputs(tmp_path):
    def build(tf, weights, x):
        y = dense(weights, "fc", x)
        ends = tf.sigmoid(y[:, :3]), tf.sigmoid(y[:, 3:])
        score = dense(weights, "critic", ends[0] * ends[1], 1)
        tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(score**2))
        return [*ends, score]

    path, _, _ = saved(tmp_path, build, [4])
    port = filled(Wired("a", lambda p, x: p["a"](x).sigmoid().split(3, 1)[::-1]), path)
    report = tfutil.compare_port(port, path)
    assert report and len(report.outputs) == 2
    port.function = lambda p, x: (p["a"](x)[:, :3].sigmoid(), p["a"](x)[:, 3:].tanh())
    assert not tfutil.compare_port(port, path)


def test_the_order_of_a_graphs_own_outputs_settles_nothing(tmp_path):
    path, _, _ = saved(tmp_path, lambda tf, w, x: [dense(w, k, x) for k in ("mean", "spread")], [4])
    port = Wired(["mean", "spread"], lambda p, x: (p["spread"](x), p["mean"](x)))
    with pytest.warns(tfutil.NetworkWarning, match="guesses at 4 variables"):
        proposal = tfutil.propose_mapping(port, path)
    assert proposal["mean/kernel"] == "parts.mean.weight"
    tfutil.restore(port, path, mapping=proposal.accept())
    report = tfutil.compare_port(port, path)
    assert report.cause == "output order" and "['output1', 'output0']" in str(report)
    assert tfutil.compare_port(port, path, outputs=["output1", "output0"])


def test_inputs_of_one_shape_in_another_order(tmp_path):
    def build(tf, weights, z, y):
        return tf.nn.relu(dense(weights, "fz", z)) * tf.tanh(dense(weights, "fy", y))

    class Named(Wired):
        def forward(self, label, *, Placeholder):
            return super().forward(label, Placeholder)

    path, (z, y), expected = saved(tmp_path, build, [4], [4])
    port = filled(Wired("ab", lambda p, y, z: p["a"](y).tanh() * p["b"](z).relu()), path)
    assert_close(channels_last_call(port, y, z)[0], expected[0])
    report = tfutil.compare_port(port, path)
    assert not report and [each.cause for each in report.departures] == ["input order"]
    assert tfutil.compare_port(port, path, z, y, module_inputs=(y, z))
    named = filled(Named("ab", port.function), path)
    assert tfutil.compare_port(named, path)
    assert tfutil.compare_port(named, path, z, y, module_inputs={"Placeholder": z, "label": y})


def test_made_up_images_of_two_sizes(tmp_path):
    def build(tf, weights):
        small, large = (tf.placeholder("float32", [None, None, None, 1]) for _ in range(2))
        return (
            tf.depth_to_space(tf.nn.conv2d(small, weights("w", 1, 1, 1, 9), 1, "SAME"), 3) + large
        )

    class Larger(nn.Conv2d):
        def forward(self, large, small):
            return F.pixel_shuffle(super().forward(small), 3) + large

    path, _, _ = saved(tmp_path, build)
    assert tfutil.compare_port(filled(Larger(1, 9, 1, bias=False), path), path)


def test_made_up_integers_are_not_all_alike(tmp_path):
    def build(tf, weights):
        return tf.gather(weights("embedding", 5, 3), tf.placeholder("int32", [None, 6]))

    path, _, _ = saved(tmp_path, build)
    port = filled(nn.Embedding(5, 3), path)
    assert "Pass real inputs" in str(report := tfutil.compare_port(port, path)) and report
    port.register_forward_hook(lambda module, args, y: y.flip(1))
    assert not tfutil.compare_port(port, path)


@pytest.mark.parametrize("name", ["argmax", "softmax"])
def test_equal_classes_do_not_show_that_the_layers_are_right(tmp_path, name):
    def build(tf, weights, x):
        return getattr(tf.math, name)(dense(weights, "fc", x), 1)

    path, _, _ = saved(tmp_path, build, [4])
    port = filled(Wired("a", lambda p, x: getattr(torch, name)(p["a"](x), 1)), path)
    x = np.float32(np.eye(4) * 1000)
    assert tfutil.compare_port(port, path, x)
    port.parts["a"].weight.data *= 2
    assert tfutil.compare_port(port, path, x).cause == "gain"
