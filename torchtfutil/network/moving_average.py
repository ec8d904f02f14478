"""One network as the moving average of another."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.spectral_norm import SpectralNorm

from torchtfutil.claims import claim
from torchtfutil.errors import Error, listing, warn
from torchtfutil.network.copying import match, misfits
from torchtfutil.session import current_value
from torchtfutil.variables import catch_up

if TYPE_CHECKING:
    from torchtfutil.network.network import Network

_SQUARINGS = 10  # as good as 1,024 turns of the power method


def moving_average(
    target: "Network", source: "Network", default: Any, default_nontrainable: Any
) -> Callable[..., None]:
    if wrong := misfits(target.vars, source.vars, target.name, source.name):
        raise Error(f"{target.name} cannot average {source.name}: {listing(wrong, 4)}.")
    if leftovers := match(target.vars, source.vars).leftovers(target.name, source.name):
        warn(f"{target.name} will not average the variables that are {'; '.join(leftovers)}.")

    @torch.no_grad()
    def update(beta: Any = default, beta_nontrainable: Any = default_nontrainable) -> None:
        kept = [current_value(beta_nontrainable, "beta_nontrainable"), current_value(beta, "beta")]
        variables, values = target.vars, source.vars
        trainables = {*target.trainables, *source.trainables}  # an average is often frozen
        with claim(reads=values.values(), writes=variables.values()):
            for name, variable in variables.items():
                if name in values:
                    _move(target, name, variable, values[name], kept[name in trainables])
            if kept[True]:
                for matrix, u, v in _spectral_norms(target.module):
                    _fit_singular_vectors(matrix, u, v)

    return update


def _move(net: "Network", name: str, variable: torch.Tensor, to: torch.Tensor, kept: float) -> None:
    if kept == 0 or not (variable.is_floating_point() or variable.is_complex()):
        variable.copy_(to)
        net._exact_averages.pop(name, None)
    elif variable.itemsize >= 4:
        variable.lerp_(to.to(variable), 1 - kept)
    else:  # one step is less than a 16-bit type can show, so the steps add up in float32
        exact = net._exact_averages.get(name, variable).to(variable.device, torch.float32)
        catch_up(exact, variable)
        variable.copy_(exact.lerp_(to.to(exact), 1 - kept))
        net._exact_averages[name] = exact


def _spectral_norms(module: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """The weight as a matrix, `u` and `v` of each, in both of torch's forms."""
    for layer in module.modules():
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                weight, u, v = (getattr(layer, f"{hook.name}_{x}") for x in ("orig", "u", "v"))
                yield hook.reshape_weight_to_matrix(weight), u, v
        if isinstance(layer, parametrize.ParametrizationList):
            for index, step in enumerate(layer):
                if isinstance(step, parametrizations._SpectralNorm) and hasattr(step, "_u"):
                    given: Any = tuple(layer.parameters(recurse=False))
                    for earlier in list(layer)[:index]:
                        given = (earlier(*given),)
                    yield step._reshape_weight_to_matrix(*given), step._u, step._v


def _fit_singular_vectors(matrix: torch.Tensor, u: torch.Tensor, v: torch.Tensor) -> None:
    """The source's vectors suit its own weight, and would understate the average's norm."""
    if len(u) > len(v):
        matrix, u, v = matrix.T, v, u
    with torch.autocast(matrix.device.type, enabled=False):
        matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
        power = matrix / matrix.norm()
        power = power @ power.T
        for _ in range(_SQUARINGS):
            power = power @ power
            power /= power.trace()
        left = F.normalize(power.index_select(0, power.diagonal().argmax()[None])[0], dim=0)
        # A weight of zeros has no such vectors, and torch would divide by their product.
        u.copy_(torch.where(matrix.any(), left, u))
        v.copy_(torch.where(matrix.any(), F.normalize(left @ matrix, dim=0), v))
