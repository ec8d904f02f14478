import copy
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graph_support import unpack
from port_support import Wired, channels_last_call, dense, filled, saved
from support import FIXTURES, assert_close
from torch import nn

import torchtfutil as tfutil
from torchtfutil import layers

GAIN = math.sqrt(2 / 6)


def classifier(tf, weights, x):
    x = tf.nn.conv2d(x, weights("c1/kernel", 3, 3, 3, 4), 2, "SAME", name="c1") + weights(
        "c1/bias", 4
    )
    names = "moving_mean", "moving_variance", "beta", "gamma"
    x = tf.nn.batch_normalization(x, *(weights(f"bn/{name}", 4) for name in names), 1e-3)
    x = tf.image.resize_bilinear(tf.nn.leaky_relu(x), [12, 8])
    x = tf.nn.conv2d(x, weights("c2/kernel", 3, 3, 4, 4), 1, "SAME") + weights("c2/bias", 4)
    x = tf.reshape(tf.nn.avg_pool(tf.nn.relu(x) * math.sqrt(2), 3, 2, "SAME"), [-1, 96])
    x = tf.tanh(x @ weights("d1/kernel", 96, 6) + weights("d1/bias", 6))
    x = tf.tanh(x @ weights("d2/kernel", 6, 6) + weights("d2/bias", 6))
    x = x @ (weights("d3/kernel", 6, 48) * GAIN) + weights("d3/bias", 48)
    x, size = tf.nn.relu(tf.reshape(x, [-1, 2, 3, 8])), [tf.shape(x)[0], 4, 6, 8]
    x = tf.nn.conv2d_transpose(x, weights("up/kernel", 3, 3, 8, 8), size, 2)
    return tf.depth_to_space(x, 2)


class Scaled(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight * GAIN, self.bias)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.norm = layers.SameConv2d(3, 4, 3, 2), nn.BatchNorm2d(4, eps=1e-3)
        self.act, self.grow = nn.LeakyReLU(0.2, inplace=True), layers.Resize(scale_factor=2)
        self.mix, self.relu, self.gain = nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(), math.sqrt(2)
        self.pool, self.flat = layers.SameAvgPool(3, 2), lambda x: x.movedim(1, -1).flatten(1)
        self.fc1, self.fc2, self.fc3 = nn.Linear(96, 6), nn.Linear(6, 6), Scaled(6, 48)
        self.unflat = lambda x: x.view(-1, 2, 3, 8).permute(0, 3, 1, 2)
        self.up = layers.SameConvTranspose2d(8, 8, 3, 2, bias=False)
        self.spread = layers.DepthToSpace(2)

    def forward(self, x):
        x = self.mix(self.grow(self.act(self.norm(self.down(x)))))
        x = self.flat(self.pool(self.relu(x) * self.gain if self.gain else self.relu(x)))
        x = self.fc3(self.fc2(self.fc1(x).tanh()).tanh())
        return self.spread(self.up(F.relu(self.unflat(x))))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path, arrays, expected = saved(tmp_path_factory.mktemp("original"), classifier, [12, 8, 3])
    port = filled(Classifier(), path)
    assert_close(channels_last_call(port, *arrays)[0], expected[0])
    return tfutil.load_graph(path), port


def swap(name, other):
    def plant(port):
        if isinstance(other, nn.Module):
            other.load_state_dict(getattr(port, name).state_dict())
        setattr(port, name, other)

    return plant


def turn(name, *axes):
    def plant(port):
        weight = getattr(port, name).weight
        weight.data = weight.data.permute(*axes).contiguous()

    return plant


SHIFTED = {"padding": 1, "output_padding": 1, "bias": False}
FAULTS = [
    (swap("down", nn.Conv2d(3, 4, 3, 2, 1)), "down", "padding", "layers.SameConv2d"),
    (swap("norm", nn.BatchNorm2d(4)), "norm", "epsilon", "eps=0.001"),
    (swap("act", nn.LeakyReLU()), "act", "slope", "negative_slope=0.2"),
    (
        swap("grow", nn.Upsample(scale_factor=2, mode="bilinear")),
        "grow",
        "resize",
        "Resize(scale_factor=2.0, mode='bilinear')",
    ),
    (turn("mix", 1, 0, 2, 3), "mix", "transposed kernel", "mix.weight.transpose(0, 1) in"),
    (swap("gain", None), "relu", "gain", "1.414214, which is sqrt(2)"),
    (swap("pool", nn.AvgPool2d(3, 2, 1)), "pool", "padding", "layers.SameAvgPool"),
    (swap("flat", lambda x: x.flatten(1)), "fc1", "flatten order", "x.movedim(1, -1)"),
    (turn("fc2", 1, 0), "fc2", "transposed kernel", "fc2.weight.transpose(0, 1)"),
    (swap("fc3", nn.Linear(6, 48)), "fc3", "gain", "fc3.weight by 0.57735"),
    (
        swap("unflat", lambda x: x.view(-1, 8, 2, 3)),
        "up",
        "flatten order",
        "x.reshape(-1, 2, 3, 8).movedim(-1, 1)",
    ),
    (swap("up", nn.ConvTranspose2d(8, 8, 3, 2, **SHIFTED)), "up", "padding", "SameConvTranspose2d"),
    (swap("spread", nn.PixelShuffle(2)), "spread", "channel order", "layers.DepthToSpace"),
]
VARIANTS = [
    (swap("down", nn.Conv2d(3, 4, 3, 2)), "down", "padding", "SameConv2d"),  # and a later failure
    (swap("grow", nn.Upsample(scale_factor=2)), "grow", "resize", "mode='bilinear'"),
    (
        swap("grow", layers.Resize(None, 2, align_corners=True)),
        "grow",
        "resize",
        "mode='bilinear')",
    ),
    (swap("flat", lambda x: x.transpose(1, 3).flatten(1)), "fc1", "flatten order", "movedim(1, 2)"),
    (turn("mix", 0, 1, 3, 2), "mix", "transposed kernel", "transpose(2, 3)"),
    (turn("mix", 1, 0, 3, 2), "mix", "transposed kernel", "transpose(0, 1).transpose(2, 3)"),
    (lambda port: port.fc2.bias.data.mul_(100), "fc2", "gain", "multiplies fc2.bias by 0.01"),
    (lambda port: port.fc1.bias.data.sub_(1), "fc1", "offset", "adds 1 to the result"),
    (lambda port: port.mix.reset_parameters(), "mix", "weights", "the original uses c2/kernel"),
    (swap("relu", nn.ELU()), "relu", None, "goes on with Relu"),
]


def planted(port, *faults):
    port = copy.deepcopy(port)
    for plant in faults:
        plant(port)
    return port


def test_a_right_port_matches_and_its_layers_are_paired(original):
    net, port = original
    report = tfutil.compare_port(port, net)
    assert report and report.layer is None and report.difference < 1e-5
    assert [name for name, _, _ in report.layers] == [
        *("down", "norm", "act", "grow", "mix", "relu", "pool", "fc1", "fc2", "fc3", "up", "spread")
    ]
    assert {name: other for name, other, _ in report.layers}["pool"].startswith("AvgPool")
    assert all(gap < 1e-5 for _, _, gap in report.layers)


@pytest.mark.parametrize(("plant", "layer", "cause", "remedy"), FAULTS + VARIANTS)
def test_a_planted_fault_is_named(original, plant, layer, cause, remedy):
    net, port = original
    report = tfutil.compare_port(planted(port, plant), net)
    assert not report and (report.layer, report.cause) == (layer, cause)
    assert len(report.departures) == 1 and remedy in str(report)
    assert re.fullmatch(r"test_port_comparison.py, line \d+", report.departures[0].line)
    assert ("With that change it matches" in str(report)) == (cause not in (None, "weights"))


def test_all_faults_are_found_at_once_and_do_not_hide_the_mapping(original):
    net, port = original
    port = planted(port, *(each[0] for each in FAULTS))
    found = tfutil.compare_port(port, net).departures
    assert [(x.layer, x.cause) for x in found] == [each[1:3] for each in FAULTS]
    proposal = tfutil.propose_mapping(port, net)
    assert not proposal.doubts and "faults of its own" in str(proposal)


def test_nothing_is_changed(original):
    net, port = original
    port = planted(port, FAULTS[1][0]).train()
    before, draws = copy.deepcopy(port.state_dict()), torch.get_rng_state()
    x = torch.linspace(-1, 1, 2 * 3 * 12 * 8).reshape(2, 3, 12, 8)  # in the port's layout
    tfutil.compare_port(port, net, given := x.clone())
    tfutil.propose_mapping(port, net, given)
    assert torch.equal(given, x) and torch.equal(draws, torch.get_rng_state())
    assert all(torch.equal(before[k], v) for k, v in port.state_dict().items())
    assert all(
        x.training and not (x._forward_hooks or x._forward_pre_hooks) for x in port.modules()
    )


@pytest.mark.parametrize(
    ("ending", "cause"),
    [(lambda y: y * 0.5, "gain"), (lambda y: y.transpose(2, 3), None), (torch.tanh, None)],
)
def test_a_fault_after_the_last_layer(original, ending, cause):
    net, port = original
    port = copy.deepcopy(port)
    port.register_forward_hook(lambda module, args, y: ending(y))
    report = tfutil.compare_port(port, net)
    assert not report and report.departures and report.cause == cause


def test_one_wrong_value_in_a_large_output_is_found(tmp_path):
    path, _, _ = saved(tmp_path, lambda tf, weights, x: x * weights("scale", 3), [200, 150, 3])

    class Spoilt(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.error = nn.Parameter(torch.ones(3)), 0

        def forward(self, x):
            y = x * self.scale[:, None, None]
            y[0, 0, 1, 1] += self.error
            return y

    port = filled(Spoilt(), path)
    assert tfutil.compare_port(port, path)
    port.error = 0.01
    assert not tfutil.compare_port(port, path)
    assert tfutil.compare_port(port, path, tolerance=0.1)


class Painter(nn.Module):
    """A port of the fixture `styled.pkl`, with bare parameters in torch's layouts."""

    def __init__(self):
        super().__init__()
        self.style = nn.Linear(7, 4, bias=False)
        self.mean, self.seed = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4, 2, 3))
        self.blocks = nn.ModuleList([Block(4, 4, 6), Block(3, 8, 12)])
        self.contrast = nn.Parameter(torch.ones(1))

    def forward(self, z, labels):
        style = self.mean.lerp(self.style(torch.cat([z, labels], 1)).tanh(), 0.6)
        x = self.seed
        for block in self.blocks:
            x = block(x * (1 + style[:, :, None, None]))
        return x * self.contrast


class Block(nn.Module):
    def __init__(self, width, *size):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, 4, 3, 3))
        self.bias, self.gain = nn.Parameter(torch.zeros(1, width, 1, 1)), math.sqrt(2)
        self.register_buffer("noise", torch.zeros(1, 1, *size))

    def forward(self, x):
        x = F.conv_transpose2d(x, self.weight.flip(2, 3).transpose(0, 1), stride=2)
        taps = torch.outer(*[torch.tensor([1.0, 3, 3, 1]) / 4] * 2).expand(x.shape[1], 1, 4, 4)
        x = F.conv2d(x, taps, padding=1, groups=x.shape[1]) + 0.1 * self.noise + self.bias
        return (F.leaky_relu(x, 0.2) * self.gain).clamp(-2, 2)


def test_a_pickle_with_noise_and_layers_of_ones_own():
    path = FIXTURES / "styled.pkl"
    port = filled(Painter(), path, randomize_noise=False)
    assert tfutil.compare_port(port, path, randomize_noise=False)
    report = tfutil.compare_port(port, path)
    assert (report.layer, report.cause) == ("blocks.0", "random numbers")
    port.blocks[1].gain = 1.0
    report = tfutil.compare_port(port, path, randomize_noise=False)
    assert (report.layer, report.cause) == ("blocks.1", "gain")


def test_a_norm_that_is_written_out_and_one_that_uses_the_batch(tmp_path):
    def build(tf, weights, x):
        x = x @ weights("dense/kernel", 4, 5) * 0.01
        x *= tf.rsqrt(tf.reduce_mean(x * x, 1, keepdims=True) + 3e-7)
        return tf.nn.batch_normalization(x, *tf.nn.moments(x, 0), None, None, 1e-5)

    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.norm = nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5, affine=False)

        def forward(self, x):
            x = self.fc(x) / 100
            return self.norm(x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt())

    path, arrays, _ = saved(tmp_path, build, [4])
    port = Normed()
    tfutil.restore(port.fc, path, network="dense")
    first, second = tfutil.compare_port(port, path, *arrays).departures
    assert (first.cause, second.cause) == ("epsilon", "batch statistics")
    assert "3e-07, not 1e-05" in first.remedy


def test_an_epsilon_is_not_taken_for_the_gain_before_it(tmp_path):
    def build(tf, weights, x):
        x = dense(weights, "fc", x) * 0.02
        return tf.nn.batch_normalization(x, *tf.nn.moments(x, 1, keepdims=True), None, None, 1e-12)

    path, _, _ = saved(tmp_path, build, [4])
    port = filled(Wired("a", lambda p, x: F.layer_norm(p["a"](x) * 0.02, [4], eps=1e-8)), path)
    assert tfutil.compare_port(port, path).cause == "epsilon"


def test_the_epsilon_of_an_untrained_norm_before_another_fault(tmp_path):
    def build(tf, weights, x):
        x = tf.nn.batch_normalization(dense(weights, "fc", x), 0.0, 1.0, None, None, 1e-3)
        return tf.nn.leaky_relu(x)

    path, arrays, _ = saved(tmp_path, build, [4])
    port = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU())
    tfutil.restore(port[0], path, network="fc")
    assert tfutil.compare_port(port, path).cause == "epsilon"
    found = tfutil.compare_port(port, path, arrays[0] * 10).departures
    assert [(each.layer, each.cause) for each in found] == [("1", "epsilon"), ("2", "slope")]


def test_the_gain_of_a_single_score_and_of_a_shared_layer(tmp_path):
    def build(tf, weights, x):
        w = weights("fc/kernel", 4, 4) * 0.5
        return tf.tanh(tf.tanh(x @ w) @ w) @ weights("score/kernel", 4, 1) * 0.25

    path, _, _ = saved(tmp_path, build, [4])
    shared = nn.Linear(4, 4, bias=False)
    port = nn.Sequential(shared, nn.Tanh(), shared, nn.Tanh(), nn.Linear(4, 1, bias=False))
    found = tfutil.compare_port(filled(port, path), path).departures
    assert [(each.layer, each.cause) for each in found] == [("0", "gain"), ("4", "gain")]


def test_wrong_calls(original, tmp_path):
    net, port = original

    def refusal(*args, **options):
        with pytest.raises(tfutil.Error) as caught:
            tfutil.compare_port(*args, **options)
        return str(caught.value)

    assert "takes your nn.Module first" in refusal("model.pb", port)
    assert "compiled module" in refusal(torch.jit.script(nn.Linear(2, 2)), net)
    assert "must have shape" in refusal(port, net, np.ones([2, 5]))
    assert "tolerance must be" in refusal(port, net, tolerance=-1)
    assert "constant or not finite" in refusal(port, net, np.full([2, 12, 8, 3], np.nan))
    assert "with outputs=" in refusal(nn.Linear(7, 7), unpack(tmp_path, "dcgan")[0] / "checkpoint")
    assert "the same data" in refusal(port, net, module_inputs=torch.ones(2, 3, 12, 8))
    assert "Call float()" in refusal(copy.deepcopy(port).bfloat16(), net)
    tfutil.save([net, net.clone("other")], tmp_path / "two.safetensors")
    assert "Pick one with network=" in refusal(port, tmp_path / "two.safetensors")
    assert tfutil.compare_port(port, tmp_path / "two.safetensors", network="other")

    unpacking = nn.Sequential(nn.Unflatten(1, (3, 12, 8)), port)
    assert "module_inputs=" in refusal(unpacking, net)
    x = torch.linspace(-1, 1, 2 * 12 * 8 * 3).reshape(2, 12, 8, 3)
    assert tfutil.compare_port(unpacking, net, x, module_inputs=x.movedim(-1, 1).flatten(1))
