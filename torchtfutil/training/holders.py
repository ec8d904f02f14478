"""The modules around an optimizer's variables, which are part of each rank's replica."""

import gc
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torchtfutil.base import process_group
from torchtfutil.base.torch_internals import is_constructed
from torchtfutil.network.builds import live_networks
from torchtfutil.network.module_body import module_variables
from torchtfutil.network.moving_average import known_averages
from torchtfutil.network.network import Network
from torchtfutil.network.speed_settings import Tunable, tune
from torchtfutil.training.gradient_lists import Tensors, distinct


@dataclass(eq=False)
class Holders:
    modules: list[nn.Module] = field(default_factory=list)
    #: The networks that are set up as their moving averages.
    averages: list[Network] = field(default_factory=list)
    #: The variables that were frozen when the modules were found.
    frozen: set[torch.Tensor] = field(default_factory=set)
    #: By index of the module, the variables that another rank lacks, such as its best weights.
    unshared: dict[int, set[str]] = field(default_factory=dict)

    def variables(self) -> Tensors:
        return distinct(
            variable
            for index, module in enumerate(self.modules)
            for name, variable in _named(module).items()
            if name not in self.unshared.get(index, ())
        )


def common_holders(variables: Tensors, given: nn.Module | None) -> Holders:
    """The holders that every rank has, in the same order on each. Every rank must call this."""
    position = {id(variable): index for index, variable in enumerate(variables)}
    names = {id(network.module): network.name for network in live_networks()}
    found = [each for each in _live_modules() if each is not given and _holds(each, position)]
    sources = {target: source() for target, source in known_averages.sources.items()}
    averages = [k for k, v in sources.items() if v and _holds(v.module, position)]

    def outline(module: nn.Module) -> Hashable:
        held = [(k, position[id(v)]) for k, v in _named(module).items() if id(v) in position]
        return type(module).__name__, tuple(held)

    def description(module: nn.Module) -> Hashable:
        held = [(k, v.shape, v.dtype) for k, v in _named(module).items()]
        return outline(module), names.get(id(module)), tuple(held)

    modules = [] if given is None else [given]
    # The description tells similar modules apart. The outline also finds one that a single rank
    # has added to, or has wrapped in a `Network`.
    for key in (description, outline):
        modules += _on_every_rank(found, list(map(key, found)))
    inner = {id(part) for module in modules for part in module.modules() if part is not module}
    modules = list({id(each): each for each in modules if id(each) not in inner}.values())
    frozen = {x for x in variables_of(modules) if not x.requires_grad}
    keys = [description(each.module) for each in averages]  # in the order of their setting up
    numbered: list[Hashable] = [(key, keys[:i].count(key)) for i, key in enumerate(keys)]
    return Holders(modules, _on_every_rank(averages, numbered), frozen)


def _on_every_rank(items: list[Any], keys: list[Hashable]) -> list[Any]:
    """The items whose key each rank has exactly once, in rank 0's order."""
    everywhere = [Counter(each) for each in process_group.gather(keys)]
    common = [key for key in everywhere[0] if all(each[key] == 1 for each in everywhere)]
    return [items[keys.index(key)] for key in common]


def note_unshared(all_holders: Iterable[Holders]) -> None:
    """Fill in `Holders.unshared`. Every rank must call this, with the same holders."""
    places = [(each, index) for each in all_holders for index in range(len(each.modules))]
    own = [set(_named(each.modules[index])) for each, index in places]
    for (each, index), names, *everywhere in zip(
        places, own, *process_group.gather(own), strict=True
    ):
        each.unshared[index] = names - set.intersection(*everywhere)


def variables_of(modules: Iterable[nn.Module]) -> Tensors:
    return distinct(each for module in modules for each in _named(module).values())


def untouched_clones(variables: Tensors) -> list[tuple[nn.Module, nn.Module]]:
    """Pairs of (clone, original): modules with equal weights, of which the second is trained."""
    modules, ids = [network.module for network in live_networks()], set(map(id, variables))
    return [(a, b) for b in modules if _holds(b, ids) for a in modules if _is_clone(a, b)]


def nan_flags(variables: Tensors, given: nn.Module | None) -> dict[str, torch.Tensor]:
    """For each non-trainable in the modules that hold these variables, whether it holds NaN."""
    ids = set(map(id, variables))
    modules = [network.module for network in live_networks() if _holds(network.module, ids)]
    held = {k: v for m in [given, *modules] if m is not None for k, v in _named(m).items()}
    return {name: each.isnan().any() for name, each in held.items() if not each.requires_grad}


def refresh_frozen(written: Tensors) -> None:
    """A frozen network misses a write through `.data`, and would use the old values for good."""
    ids = set(map(id, written))
    for module in (network.module for network in live_networks()):
        is_frozen = isinstance(module, Tunable) and module.tuning.frozen
        if is_frozen and not ids.isdisjoint(map(id, variables_of([module]))):
            tune(module)


def _live_modules() -> list[nn.Module]:
    """A parameter does not know its module, so we ask the garbage collector for all modules."""
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    return [x for x in modules if is_constructed(x) and not isinstance(x, Network)]


def _holds(module: nn.Module, ids: Any) -> bool:
    return any(id(each) in ids for each in nn.Module.parameters(module))


def _named(module: nn.Module) -> dict[str, torch.Tensor]:
    """The variables that have plain values, with any parameter that `state_dict` leaves out."""
    return {
        name: each
        for name, each in (module_variables(module) | dict(module.named_parameters())).items()
        if not (nn.parameter.is_lazy(each) or each.is_meta) and each.layout == torch.strided
    }


def _is_clone(a: nn.Module, b: nn.Module) -> bool:
    if a is b or _named(a).keys() != _named(b).keys():
        return False
    pairs = zip(a.parameters(), b.parameters(), strict=False)
    return all(torch.equal(x, y.to(x.device)) for x, y in pairs)
