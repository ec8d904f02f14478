"""Keeping each rank's copy of the variables equal to the others."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchtfutil import distributed
from torchtfutil.errors import Error, warn
from torchtfutil.network.fields import live_networks
from torchtfutil.network.module_body import module_variables
from torchtfutil.training.gradients import Tensors, distinct

# The modules and frozen parameters of the latest optimizers, since one's loss may run another's
# network. Held strongly, because garbage collection would drop them at other times on each rank.
_recent: deque[tuple[list[nn.Module], list[nn.Parameter]]] = deque(maxlen=8)


class _Mailbox(nn.Module):
    """Parameters that only receive gradients, which DDP then averages in buckets.

    DDP around the network itself would break on gradient penalties, on two optimizers for one
    network and on unused variables, and would average half-precision gradients as they are.
    """

    def __init__(self, like: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.boxes = nn.ParameterList(nn.Parameter(each.detach()) for each in like)

    def forward(self) -> Tensors:
        return [box.view_as(box) for box in self.boxes]


class Replicas:
    """Every rank must make this, and call its methods, in the same order."""

    def __init__(self, name: str, variables: Tensors, masters: Tensors, owner: Any) -> None:
        modules = _owners(variables, owner)
        everything = distinct([*variables, *_variables_of(modules)])
        layouts = distributed.gather([(tuple(each.shape), each.dtype) for each in everything])
        if odd := [rank for rank, layout in enumerate(layouts) if layout != layouts[0]]:
            raise Error(
                f"Optimizer {name} has other variables on rank {odd[0]} than on rank 0. Build the "
                "same networks on every rank, and step their optimizers in the same order."
            )
        #: Whether this rank's first gradients were taken at weights that it no longer has.
        self.were_replaced = _adopt_rank_0(everything, modules)
        if self.were_replaced:
            warn(
                f"The ranks began {name} with different weights, and now all have rank 0's. Copies "
                "that you made yourself, other than by Network.clone, still differ."
            )
        self._holders = (
            modules,
            [each for m in modules for each in m.parameters() if not each.requires_grad],
        )
        self._count = torch.zeros((), device=masters[0].device)
        self._mailbox = _Mailbox([*masters, self._count])
        self._ddp = DistributedDataParallel(self._mailbox, init_sync=False)

    def average(self, sums: Tensors, count: int) -> Tensors:
        """Over all gradients of all ranks; this rank's `sums` are of `count` gradients."""
        with torch.enable_grad():
            torch.autograd.backward(self._ddp(), [*sums, torch.full_like(self._count, count)])
        *means, mean_count = (box.grad for box in self._mailbox.boxes)
        self._mailbox.zero_grad()
        torch._foreach_div_(means, mean_count)
        return means

    def share_state(self) -> None:
        """Give all ranks rank 0's non-trainables, which forward passes change."""
        if not any(each is self._holders for each in _recent):
            _recent.append(self._holders)
        state = distinct([x for modules, frozen in _recent for x in (*_buffers(modules), *frozen)])
        for variable, value in zip(state, distributed.rank_0_values(state), strict=True):
            variable.data.copy_(value)  # unseen by a backward pass that is still to come


def poisoned_state(variables: Tensors, owner: Any) -> list[str]:
    """The names of the non-trainables beside these variables that hold NaN."""
    held = {k: v for m in _owners(variables, owner) for k, v in module_variables(m).items()}
    return [name for name, each in held.items() if not each.requires_grad and each.isnan().any()]


def _buffers(modules: list[nn.Module]) -> Tensors:
    return [each for each in _variables_of(modules) if not isinstance(each, nn.Parameter)]


def _owners(variables: Tensors, given: Any) -> list[nn.Module]:
    """The modules of the networks that hold these variables, in an order that all ranks share."""
    position = {id(variable): index for index, variable in enumerate(variables)}
    found = []
    for network in live_networks():
        held = [position[id(each)] for each in network.module.parameters() if id(each) in position]
        if held:
            found.append((min(held), -len(network.vars), network.module))
    modules = [module for *_, module in sorted(found, key=lambda entry: entry[:2])]
    return [given, *modules] if isinstance(given, nn.Module) else modules


@torch.no_grad()
def _adopt_rank_0(variables: Tensors, modules: list[nn.Module]) -> bool:
    values = distributed.rank_0_values(variables)
    trained = [(v, x) for v, x in zip(variables, values, strict=True) if v.requires_grad]
    differ = not all(torch.equal(variable, value) for variable, value in trained)
    # Untouched clones, such as a moving average, would otherwise keep this rank's own start.
    others = [net.module for net in live_networks()] if differ else []
    twins = [(twin, module) for module in modules for twin in others if _is_twin(twin, module)]
    for variable, value in zip(variables, values, strict=True):
        variable.data.copy_(value)
    for twin, module in twins:
        for variable, value in zip(_variables_of([twin]), _variables_of([module]), strict=True):
            variable.data.copy_(value)
    return differ


def _is_twin(a: nn.Module, b: nn.Module) -> bool:
    if a is b or module_variables(a).keys() != module_variables(b).keys():
        return False
    pairs = zip(a.parameters(), b.parameters(), strict=False)
    return all(torch.equal(x, y.to(x.device)) for x, y in pairs)


def _variables_of(modules: Sequence[nn.Module]) -> Tensors:
    return [each for module in modules for each in module_variables(module).values()]
