"""What a seed stands for in NVIDIA's scripts."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from torchtfutil.base.errors import Error
from torchtfutil.network.network import Network
from torchtfutil.state.variables import set_vars


def seed_latents(net: Network, seeds: int | Iterable[int], set_noise: bool = False) -> np.ndarray:
    """A row of latents for each seed: `np.random.RandomState(seed).randn`, as NVIDIA draws it.

    With `set_noise`, a single seed goes on to fill the network's noise variables, as in StyleGAN2's
    scripts. Calls use those if they have `randomize_noise=False`.
    """
    if not isinstance(net, Network):
        raise Error(f"seed_latents takes a Network and then seeds, not a {type(net).__name__}.")
    shape: Any = net.input_shape[1:] if net.num_inputs else [None]
    if None in shape:
        raise Error(f"{net.name} takes {net.input_shapes}, and no latents of a fixed size.")
    given: Any = seeds.tolist() if isinstance(seeds, np.ndarray | torch.Tensor) else seeds
    listed = list(given) if isinstance(given, Iterable) else [given]
    if wrong := [
        x for x in listed if not (isinstance(x, numbers.Integral) and 0 <= int(x) < 2**32)
    ]:
        raise Error(f"A seed must be a whole number from 0 to {2**32 - 1}, not {wrong[0]!r}.")
    if set_noise and len(listed) != 1:
        raise Error("All rows share the noise variables, so set_noise takes one seed at a time.")
    latents = np.empty([len(listed), *shape])
    for row, random in enumerate(map(np.random.RandomState, listed)):
        latents[row] = random.standard_normal(shape)
        if set_noise:
            set_vars({v: random.standard_normal(tuple(v.shape)) for v in _noise_variables(net)})
    return latents


def _noise_variables(net: Network) -> list[torch.Tensor]:
    trained = set(map(id, net.trainables.values()))
    variables = net.components.get("synthesis", net).vars.items()
    return [v for name, v in variables if name.startswith("noise") and id(v) not in trained]
