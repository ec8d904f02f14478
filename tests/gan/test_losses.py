"""The losses and the growing schedule, against their formulas."""

import math

import pytest
import torch
from torch_networks import linear_judge

import torchtfutil as tfutil
from torchtfutil.gan.losses import Losses
from torchtfutil.gan.players import Players
from torchtfutil.gan.trainer import at_lod, lod_at


def softplus(x):
    return math.log1p(math.exp(x))


@pytest.mark.parametrize("classes", [0, 3])
@pytest.mark.parametrize("scaling", [False, True])
def test_losses_of_a_linear_judge(classes, scaling):
    def ones(latents, labels):
        return torch.ones(len(latents), 1, 2, 2)

    G = tfutil.Network("G", ones, input_shapes=[[None, 2], [None, classes]])
    D = tfutil.Network("D", linear_judge, input_shapes=[[None, 1, 2, 2]], label_size=classes)
    optimizer = tfutil.Optimizer(use_loss_scaling=scaling, loss_scaling_init=9)
    r1, wgan = (Losses(Players(G, D, G), kind, 10, optimizer) for kind in ("r1", "wgan-gp"))
    batch = torch.full([3, 1, 2, 2], 4.0), torch.eye(3)[:, :classes]
    fake, real, slope, guess = 0.5, 2, 0.25, math.log(classes or 1)
    for got, expected in [
        (r1.generator(*batch), softplus(-fake) + guess),
        (r1.discriminator(*batch), softplus(fake) + softplus(-real) + 2 * guess),
        (r1.r1(*batch), 5 * slope**2),
        (wgan.generator(*batch), -fake + guess),
        (wgan.discriminator(*batch), fake - real + 10 * (slope - 1) ** 2 + 0.004 + 2 * guess),
    ]:
        assert got.item() == pytest.approx(expected, abs=1e-6)
    (gradient,) = torch.autograd.grad(r1.r1(*batch), D.vars["weight"])
    assert gradient.flatten().tolist() == pytest.approx([10 * 0.125] * 4)


def test_each_level_is_held_and_then_faded():
    lods = [lod_at(kimg, 2, 3, 2) for kimg in range(12)]
    assert lods == [2, 2, 2, 2, 1.5, 1, 1, 1, 1, 0.5, 0, 0]
    assert [lod_at(kimg, 1.5, 3, 2) for kimg in range(8)] == lods[4:]


def test_reals_lose_the_detail_that_the_generator_lacks():
    images = torch.tensor([0.0, 2, 4, 10]).expand(1, 1, 4, 4)
    rows = {lod: at_lod(images, lod)[0, 0, 0].tolist() for lod in (0, 1, 1.25, 2)}
    assert rows == {0: [0, 2, 4, 10], 1: [1, 1, 7, 7], 1.25: [1.75, 1.75, 6.25, 6.25], 2: [4] * 4}
