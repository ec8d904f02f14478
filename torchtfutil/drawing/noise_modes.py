"""Where the noise of a picture comes from."""

import enum
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchtfutil.base.draws import seeded
from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.drawing.painter import Painter
from torchtfutil.drawing.seeds import seed_latents
from torchtfutil.drawing.synthesis_part import are_alike
from torchtfutil.network import probes
from torchtfutil.state.variables import assign

#: Values for variables, by their names in `net.vars`.
NoiseValues = Mapping[str, Any]


class Noise(enum.StrEnum):
    SEED = "seed"
    STORED = "stored"
    RANDOM = "random"
    NONE = "none"


def named(name: str) -> Noise:
    if name not in list(Noise):
        raise Error(f"noise must be one of {listing(Noise)}, not {name!r}.")
    return Noise(name)


class _WithoutSpread(TorchFunctionMode):
    """Each normal draw gives its mean."""

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (torch.randn, torch.randn_like):
            return result.zero_()
        if func in (torch.normal, torch.Tensor.normal_):
            rest = args if func is torch.normal else args[1:]
            return result.zero_().add_(rest[0] if rest else kwargs.get("mean", 0))
        return result


@contextmanager
def applied(painter: Painter, mode: Noise, seed: int, values: NoiseValues) -> Iterator[bool]:
    """Gives `random_noise` for the calls in the block. Afterwards the network is as it was."""
    net, is_random = painter.net, mode is Noise.RANDOM
    if mode is Noise.NONE:
        values = {name: torch.zeros_like(x) for name, x in painter.noise.items()}
        is_random = not values  # what it stores may have a name that we do not know
    variables = net.vars if values else {}
    with (
        net._body.turn(writes=True),
        seeded(secrets.randbits(63) if mode is Noise.RANDOM else seed, net.device),
        _WithoutSpread() if mode is Noise.NONE else nullcontext(),
    ):
        before = [(name, variables[name], variables[name].clone()) for name in values]
        assign((name, variables[name], value) for name, value in values.items())
        try:
            yield is_random
        finally:
            assign(before)


@torch.no_grad()
def check_silence(painter: Painter) -> None:
    """Raises unless `Noise.NONE` takes all chance out of a picture."""
    net = painter.net

    def picture(mode: Noise = Noise.NONE, seed: int = 0) -> torch.Tensor:
        with probes.buffers_preserved(net.module), applied(painter, mode, seed, {}) as is_random:
            return painter.from_latents(seed_latents(net, 0), None, is_random)

    first = picture()
    is_steady, has_no_noise = (
        are_alike(first, picture(mode, 1), picture) for mode in (Noise.NONE, Noise.RANDOM)
    )
    if not is_steady:
        raise Error(
            f"{net.name} draws random numbers that are not normal noise, as dropout does, and "
            "those cannot be set to zero. Leave out --noise none."
        )
    if has_no_noise and not painter.noise:
        warn(f"{net.name} shows no random noise or noise variables, so --noise none does nothing.")
