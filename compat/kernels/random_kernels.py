"""Run-time primitives that draw from torch's global generator."""

import torch
from torch import Tensor

from torchtfutil.compat.kernels.kernels import Sizes


def shuffle(x: Tensor) -> Tensor:
    return x[torch.randperm(len(x), device=x.device)] if x.ndim else x


def categorical(logits: Tensor, count: int) -> Tensor:
    return torch.multinomial(logits.detach().double().softmax(-1), count, replacement=True)


def gamma(alpha: Tensor, sizes: Sizes) -> Tensor:
    distribution = torch.distributions.Gamma(alpha, torch.ones_like(alpha), validate_args=False)
    return distribution.rsample(torch.Size(sizes))


def poisson(rate: Tensor, sizes: Sizes) -> Tensor:
    return torch.poisson(rate.detach().expand((*sizes, *rate.shape)))
