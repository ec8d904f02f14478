"""What a seed stands for in NVIDIA's scripts."""

import numbers
import re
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
    listed = list(map(checked_seed, listed))
    if set_noise and len(listed) != 1:
        raise Error("All rows share the noise variables, so set_noise takes one seed at a time.")
    latents = np.empty([len(listed), *shape])
    for row, random in enumerate(map(np.random.RandomState, listed)):
        latents[row] = random.standard_normal(shape)
    if set_noise:
        variables = net.vars
        set_vars({variables[name]: x for name, x in seed_noise(net, listed[0]).items()})
    return latents


def checked_seed(seed: Any) -> int:
    if not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**32):
        raise Error(f"A seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}.")
    return int(seed)


def seed_noise(net: Network, seed: int) -> dict[str, np.ndarray]:
    """What the seed draws after its latent, by the names in `net.vars`."""
    random, part = np.random.RandomState(seed), net.components.get("synthesis", net)
    shape: Any = net.input_shape[1:]
    random.standard_normal(shape)
    prefix, trained = "" if part is net else f"{part.name}/", part.trainables
    return {
        prefix + name: random.standard_normal(tuple(x.shape))
        for name, x in part.vars.items()
        if name.startswith("noise") and name not in trained
    }


def noise_variables(net: Network) -> dict[str, torch.Tensor]:
    """The maps that hold noise, wherever in the network they are. They are never trained."""
    trained = net.trainables
    return {
        name: x
        for name, x in net.vars.items()
        if "noise" in re.split("[./]", name)[-1].lower()
        and name not in trained
        and x.ndim > 1
        and x.is_floating_point()
    }
