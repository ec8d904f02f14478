"""One network as the moving average of another."""

import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.network import carried_state, module_state
from torchtfutil.network.body import BuiltNetwork, Variables
from torchtfutil.network.spectral_norms import refit_spectral_norms
from torchtfutil.network.variable_copies import match, misfits
from torchtfutil.state.session import current_value
from torchtfutil.state.variables import caught_up


class _KnownAverages:
    """Which networks are moving averages of which. Optimizers keep them equal on all ranks."""

    def __init__(self) -> None:
        self.sources: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.count = 0  # of all that were ever set up

    def add(self, target: BuiltNetwork, source: BuiltNetwork) -> None:
        if target not in self.sources or self.sources[target]() is not source:
            self.sources[target] = weakref.ref(source)
            self.count += 1


known_averages = _KnownAverages()


def moving_average(
    target: BuiltNetwork,
    source: BuiltNetwork,
    default: Any,
    default_nontrainable: Any,
    chosen: Collection[str] | None = None,
) -> Callable[..., None]:
    """`chosen` are the names that count as trainable, if not those that the networks say."""
    if wrong := misfits(target.vars, source.vars, target.name, source.name):
        raise Error(f"{target.name} cannot average {source.name}: {listing(wrong, 4)}.")
    if leftovers := match(target.vars, source.vars).leftovers(target.name, source.name):
        warn(f"{target.name} will not average the variables that are {'; '.join(leftovers)}.")
    module_state.refuse_computed(target, list(target.vars), "A moving average")
    known_averages.add(target, source)
    other = module_state.capture(module_state.parts_of(source))
    has_other_state = bool(other["entries"] or other["tensors"])
    has_other_state = has_other_state and carried_state.are_built_alike(target._body, source._body)

    @torch.no_grad()
    def update(beta: Any = default, beta_nontrainable: Any = default_nontrainable) -> None:
        beta_nontrainable = current_value(beta_nontrainable, "beta_nontrainable")
        beta = current_value(beta, "beta")
        variables, values = target.vars, source.vars
        trainables = _trainables(target, source) if chosen is None else chosen
        with claim(reads=values.values(), writes=variables.values()):
            for name, variable in variables.items():
                if name in values:
                    kept = beta if name in trainables else beta_nontrainable
                    _move(target._exact_averages, name, variable, values[name], kept)
            if beta:
                refit_spectral_norms(target.module)
        if has_other_state:
            module_state.fill(
                module_state.parts_of(target), [], carried_state.between(target._body, source)
            )

    return update


def _trainables(target: BuiltNetwork, source: BuiltNetwork) -> set[str]:
    names = {*target.trainables, *source.trainables}  # an average is often frozen
    # A loop may have gradients on only during its own steps. Then all parameters count.
    return names or {k for k, v in source.vars.items() if isinstance(v, nn.Parameter)}


def _move(
    copies: Variables, name: str, variable: torch.Tensor, to: torch.Tensor, kept: float
) -> None:
    if kept == 0 or not (variable.is_floating_point() or variable.is_complex()):
        variable.copy_(to)
        copies.pop(name, None)
    elif variable.itemsize >= 4:
        variable.lerp_(to.to(variable), 1 - kept)
    else:  # one step is less than a 16-bit type can show, so the steps add up in float32
        exact = copies.get(name, variable).to(variable.device, torch.float32)
        exact = caught_up(exact, variable).lerp_(to.to(exact), 1 - kept)
        variable.copy_(exact)
        copies[name] = exact
