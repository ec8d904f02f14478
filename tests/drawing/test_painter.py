"""`Painter`, and the noise of a picture."""

import numpy as np
import pytest
import torch
from drawn_networks import Styled, as_bytes, assert_same_picture, plain_module, styled_module
from support import assert_close, assert_same_variables, randn
from torch import nn

import torchtfutil as tfutil
from torchtfutil import Painter


def test_w_is_what_the_synthesis_network_gets(styled):
    painter, z, labels = Painter(styled), randn(2, 5), np.eye(2)
    raw, centre = styled.components.mapping.run(z, labels), styled.get_var("centre")
    assert (painter.w_shape, painter.image_shape, painter.num_classes) == ((2, 4), (3, 8, 12), 2)
    assert_close(painter.to_w(z, painter.labels([0, 1])), centre + 0.6 * (raw - centre))
    assert_close(painter.untruncated.to_w(z, labels), raw)
    assert list(painter.noise) == ["Painter/noise0", "Painter/noise1"]


def test_from_w_runs_what_the_parent_does_to_its_synthesis_network(styled):
    painter, w = Painter(styled), randn(3, 2, 4)
    styled.set_var("contrast", 0.25)
    got = painter.from_w(w)
    styled.set_var("Painter/contrast", 0.25)
    assert_close(got, styled.components.synthesis.run(w, randomize_noise=False))


def test_derivatives_reach_w_and_the_noise():
    net = styled_module()
    painter, w = Painter(net), torch.randn(2, 3, 4, requires_grad=True)
    (noise,) = (x.requires_grad_() for x in painter.noise.values())

    def derivatives(images):
        (slope,) = torch.autograd.grad(images.sin().sum(), w, create_graph=True)
        return slope, *torch.autograd.grad(slope.square().sum(), [w, noise])

    expected = derivatives(0.5 * net.module.second(w, 0.1, False))
    for got, wanted in zip(derivatives(painter.from_w(w)), expected, strict=True):
        assert_close(got, wanted)


class Bypassed(Styled):
    def forward(self, z, labels):
        return super().forward(z, labels, 1.0, 0, False) + z[:, :3, None, None]


class Flat(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.mapping, self.name = nn.Linear(5, 4), name
        self.add_module(name, nn.Sequential(nn.Linear(4, 35), nn.Unflatten(1, (1, 5, 7))))

    def forward(self, z):
        return self.get_submodule(self.name)(self.mapping(z))


def test_a_part_has_w_only_if_that_makes_the_whole_picture():
    assert not Painter(tfutil.Network("B", Bypassed, input_shapes=[[None, 5], [None, 3]])).has_w
    assert not Painter(tfutil.Network("F", Flat("decoder"), input_shapes=[[None, 5]])).has_w
    net, w = tfutil.Network("F", Flat("synthesis"), input_shapes=[[None, 5]]), torch.randn(2, 1, 4)
    assert_close(Painter(net).from_w(w), net.module.synthesis(w[:, 0]))


def test_z_stands_in_for_w_and_pictures_have_one_layout():
    net, z = plain_module(), torch.randn(2, 5)
    painter = Painter(net)
    assert (painter.has_w, painter.w_shape, painter.num_classes) == (False, (5,), 4)
    expected = net.module(z, torch.tensor([3, 1])).movedim(-1, 1) / 127.5 - 1
    assert_close(painter.from_w(painter.to_w(z), painter.labels([3, 1])), expected)
    with pytest.raises(tfutil.Error, match="classes 0 to 3"):
        painter.labels([4])


def test_drawing_leaves_no_trace(styled):
    tfutil.generate(styled, 0, classes=0)  # the network's own call copies its contrast
    before, state = styled.clone(), torch.get_rng_state()
    for noise in ("seed", "none", "random"):
        tfutil.generate(styled, 5, classes=0, noise=noise)
    assert_same_variables(styled, before)
    assert torch.equal(state, torch.get_rng_state())


def test_no_noise_zeroes_the_variables(styled):
    (got,) = tfutil.generate(styled, 3, classes=1, noise="none")
    tfutil.set_vars({x: torch.zeros_like(x) for x in Painter(styled).noise.values()})
    z = np.random.RandomState(3).randn(1, 5)
    assert_same_picture(got, as_bytes(styled.run(z, [[0, 1]], randomize_noise=False)))


def test_no_noise_zeroes_normal_draws_and_refuses_others():
    net = plain_module(chance="normal")
    (got,) = tfutil.generate(net, 3, classes=1, noise="none")
    net.module.chance = None
    assert_same_picture(got, net.run(np.random.RandomState(3).randn(1, 5), [1])[0])
    with pytest.warns(tfutil.NetworkWarning, match="does nothing"):
        tfutil.generate(net, 3, classes=1, noise="none")
    with pytest.raises(tfutil.Error, match="cannot be set to zero"):
        tfutil.generate(plain_module(chance="uniform"), 3, classes=1, noise="none")
