"""What the state dicts of rosinality/stylegan2-pytorch compute, to check an export against."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtfutil.compat.kernels import window_kernels

State = Mapping[str, Tensor]
MAPPING_RATE = 0.01  # the constructor's lr_mlp
GROUP = 4  # of the discriminator's minibatch statistic


def _equalized(w: Tensor) -> Tensor:
    return w / math.sqrt(w[0].numel())


def _activate(x: Tensor, bias: Tensor) -> Tensor:
    return F.leaky_relu(x + bias.reshape(-1, *[1] * (x.ndim - 2)), 0.2) * math.sqrt(2)


def _filter(x: Tensor, taps: Tensor, before: int, after: int, up: int = 1) -> Tensor:
    return window_kernels.upfirdn(x, taps, (up, up), (1, 1), [(before, after)] * 2)


def _modulated(s: State, name: str, x: Tensor, style: Tensor, normalizes: bool) -> Tensor:
    w = _equalized(s[f"{name}.weight"][0])
    modulation = _equalized(s[f"{name}.modulation.weight"])
    gains = F.linear(style, modulation, s[f"{name}.modulation.bias"])
    x = x * gains[:, :, None, None]
    if f"{name}.blur.kernel" in s:
        x = F.conv_transpose2d(x, w.transpose(0, 1), stride=2)
        x = _filter(x, s[f"{name}.blur.kernel"], 1, 1)
    else:
        x = F.conv2d(x, w, padding="same")
    energy = gains.square() @ w.square().sum((2, 3)).T
    return x * (energy + 1e-8).rsqrt()[:, :, None, None] if normalizes else x


def generator(s: State, z: Tensor) -> Tensor:
    """With the stored noise, and without truncation."""
    style = z * (z.square().mean(1, keepdim=True) + 1e-8).rsqrt()
    biases = [key for key in s if key.startswith("style.") and "bias" in key]
    for name in (key.removesuffix(".bias") for key in biases):
        w, bias = _equalized(s[f"{name}.weight"]), s[f"{name}.bias"]
        style = _activate(F.linear(style, w * MAPPING_RATE), bias * MAPPING_RATE)
    x, image = s["input.input"], torch.zeros(())
    for index in range(sum(key.startswith("noises.") for key in s)):
        name = f"convs.{index - 1}" if index else "conv1"
        x = _modulated(s, f"{name}.conv", x, style, True)
        noise = s[f"{name}.noise.weight"] * s[f"noises.noise_{index}"]
        x = _activate(x + noise, s[f"{name}.activate.bias"])
        if index % 2 == 0:
            name = f"to_rgbs.{index // 2 - 1}" if index else "to_rgb1"
            image = _filter(image, s[f"{name}.upsample.kernel"], 2, 1, up=2) if index else image
            image = image + _modulated(s, f"{name}.conv", x, style, False) + s[f"{name}.bias"]
    return image


def discriminator(s: State, x: Tensor) -> Tensor:
    def convolve(name: str, x: Tensor, stride: int = 1) -> Tensor:
        padding = "same" if stride == 1 else "valid"
        return F.conv2d(x, _equalized(s[f"{name}.weight"]), stride=stride, padding=padding)

    x = _activate(convolve("convs.0.0", x), s["convs.0.1.bias"])
    for index in range(1, x.shape[2].bit_length() - 2):
        name = f"convs.{index}"
        skip = convolve(f"{name}.skip.1", _filter(x, s[f"{name}.skip.0.kernel"], 1, 1), 2)
        x = _activate(convolve(f"{name}.conv1.0", x), s[f"{name}.conv1.1.bias"])
        x = convolve(f"{name}.conv2.1", _filter(x, s[f"{name}.conv2.0.kernel"], 2, 2), 2)
        x = (_activate(x, s[f"{name}.conv2.2.bias"]) + skip) / math.sqrt(2)
    members = min(len(x), GROUP)
    spread = (x.reshape(members, -1, x[0].numel()).var(0, correction=0) + 1e-8).sqrt().mean(1)
    x = torch.cat([x, spread.repeat(members)[:, None, None, None].expand(-1, 1, 4, 4)], 1)
    x = _activate(convolve("final_conv.0", x), s["final_conv.1.bias"]).flatten(1)
    x = _activate(F.linear(x, _equalized(s["final_linear.0.weight"])), s["final_linear.0.bias"])
    return F.linear(x, _equalized(s["final_linear.1.weight"]), s["final_linear.1.bias"])
