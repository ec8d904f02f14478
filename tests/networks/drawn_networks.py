"""Small torch generators, whose pictures a test can work out by itself."""

import numpy as np
import torch
from torch import nn

import torchtfutil as tfutil


class Strokes(nn.Module):
    """A synthesis network with a further input, and noise of both kinds."""

    def __init__(self):
        super().__init__()
        self.paint = nn.Linear(3 * 4, 3 * 6 * 10)
        self.register_buffer("noise0", torch.randn(1, 1, 6, 10))

    def forward(self, styles, tint, randomize_noise):
        noise = torch.randn_like(self.noise0) if randomize_noise else self.noise0
        return self.paint(styles.flatten(1)).view(-1, 3, 6, 10) + 0.1 * noise + tint


class Styled(nn.Module):
    """No part has a name that tells what it is. Only the first two layers are truncated."""

    def __init__(self, tinted=False):
        super().__init__()
        self.first, self.classes, self.second = nn.Linear(5, 4), nn.Linear(3, 4), Strokes()
        self.register_buffer("centre", torch.randn(4))
        self.tinted = tinted

    def forward(self, z, labels, truncation_psi=0.5, truncation_cutoff=2, randomize_noise=True):
        w = (self.first(z) + self.classes(labels))[:, None].repeat(1, 3, 1)
        w[:, :truncation_cutoff] = self.centre.lerp(w[:, :truncation_cutoff], truncation_psi)
        tint = 0.3 * labels[:, :, None, None] if self.tinted else 0.1
        return 0.5 * self.second(w, tint, randomize_noise)


class Plain(nn.Module):
    """No mapping network. It takes a class number, and gives bytes with channels last."""

    def __init__(self, channels=3, chance=None):
        super().__init__()
        self.table, self.first = nn.Embedding(4, 2), nn.Linear(5 + 2, 8)
        self.second, self.chance = nn.Linear(8, 6 * 10 * channels), chance

    def forward(self, z, classes, truncation_psi=1.0):
        x = self.second(self.first(torch.cat([z * truncation_psi, self.table(classes)], 1)).tanh())
        if self.chance == "normal":
            x = x + torch.normal(torch.zeros_like(x), 0.2) + 0.2 * torch.empty_like(x).normal_()
        elif self.chance == "uniform":
            x = x * (torch.rand_like(x) > 0.5)
        return (x.view(len(z), 6, 10, -1) * 100 + 128).clamp(0, 255).byte()


def styled_module(**kwargs):
    return tfutil.Network("S", Styled, input_shapes=[[None, 5], [None, 3]], **kwargs)


def plain_module(**kwargs):
    inputs = {"input_shapes": [[None, 5], [None]], "input_dtypes": [torch.float32, torch.int64]}
    return tfutil.Network("P", Plain, **inputs, **kwargs)


def as_bytes(images):
    """The first of some NCHW pictures, as NVIDIA's scripts round it."""
    images = images.numpy(force=True) if torch.is_tensor(images) else images
    return np.floor(images[0] * 127.5 + 128).clip(0, 255).transpose(1, 2, 0)


def assert_same_picture(got, expected):
    np.testing.assert_allclose(np.asarray(got, int), np.asarray(expected, int), rtol=0, atol=1)


def synthesized(net, w, tint=0.1):
    """What a `Styled` draws from W, by plain torch."""
    w = torch.tensor(np.array(w), dtype=torch.float32, device=net.device)
    return as_bytes(0.5 * net.module.second(w, tint, False))
