"""Which variables get gradients, and getting those into a form that can be summed in place."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchtfutil.base.autograd_history import nodes_behind
from torchtfutil.base.errors import Error, listing
from torchtfutil.network.network import Network

Tensors = list[torch.Tensor]
Named = Mapping[str, torch.Tensor]


def as_named(given: Any, what: str, may_be_empty: bool = False) -> tuple[Named, bool]:
    """The variables by name, and whether those names are their own and not just numbers."""
    if isinstance(given, Network):
        given = given.trainables
    elif isinstance(given, nn.Module):
        given = dict(given.named_parameters())
    has_names = isinstance(given, Mapping)
    if isinstance(given, Iterable) and not has_names:
        items: list[Any] = [given] if isinstance(given, torch.Tensor) else list(given)
        if any(isinstance(x, Mapping) and "params" in x for x in items):
            raise Error(f"{what} takes variables here. Groups go to Optimizer(params=groups).")
        if all(isinstance(x, tuple) and len(x) == 2 for x in items):  # as from `named_parameters`
            given, items = dict(items), [each for _, each in items]
            has_names = len(given) == len(items)
        if not has_names:
            given = {f"number {index}": each for index, each in enumerate(items)}
    are_tensors = isinstance(given, Mapping) and all(map(torch.is_tensor, given.values()))
    if not (are_tensors and (given or may_be_empty)):
        raise Error(f"{what} needs one or more variables, such as net.trainables.")
    return given, has_names


def as_listed(given: Any, what: str) -> Tensors:
    return list(as_named(given, what)[0].values())


@contextmanager
def followed(variables: Iterable[torch.Tensor]) -> Iterator[None]:
    """Autograd follows these in the block, except parameters that are frozen."""
    others = [x for x in variables if not (x.requires_grad or isinstance(x, nn.Parameter))]
    others = [x.requires_grad_() for x in others if x.is_floating_point()]
    try:
        yield
    finally:
        for each in others:
            each.requires_grad_(False)


def refuse_frozen(named: Named, known: Container[torch.Tensor], title: str) -> None:
    frozen = [name for name, variable in named.items() if not variable.requires_grad]
    # If some variables train, it is fine to freeze a parameter, or a variable given before.
    if len(frozen) < len(named):
        frozen = [name for name in frozen if not isinstance(named[name], nn.Parameter)]
        frozen = [name for name in frozen if named[name] not in known]
    if frozen:
        raise Error(
            f"{title} cannot train variables that do not require gradients: "
            f"{listing(map(str, frozen))}. Pass net.trainables, and undo any "
            "requires_grad_(False). For others, such as noise, pass the loss as a function."
        )


def refuse_reentrant_checkpoints(loss: torch.Tensor) -> None:
    """Variables inside such a checkpoint get no gradient here, and would silently not train."""
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes_behind(loss)):
        raise Error("Optimizer needs torch.utils.checkpoint(..., use_reentrant=False).")


def dense(gradient: torch.Tensor | None, master: torch.Tensor) -> torch.Tensor:
    if gradient is None:
        return torch.zeros_like(master)
    if gradient.is_sparse:
        gradient = gradient.to_dense()
    if gradient.dtype == master.dtype and gradient.stride() == master.stride():
        return gradient
    return torch.empty_like(master).copy_(gradient)  # fused kernels need the variable's layout


@contextmanager
def lent_gradients(variables: Tensors, lent: Sequence[torch.Tensor | None]) -> Iterator[None]:
    """Set each `.grad` for a torch optimizer's step, and put the user's back afterwards."""
    theirs = [each.grad for each in variables]
    try:
        for variable, gradient in zip(variables, lent, strict=True):
            variable.grad = gradient
        yield
    finally:
        for variable, gradient in zip(variables, theirs, strict=True):
            variable.grad = gradient


def distinct(tensors: Iterable[torch.Tensor]) -> Tensors:
    return list({id(each): each for each in tensors}.values())


def unshared(gradients: Tensors) -> Tensors:
    """Copies gradients that share memory, as autograd's may, because we change them in place."""
    seen, result = set(), []
    for each in gradients:
        address = each.untyped_storage().data_ptr()
        result.append(each.clone() if address in seen else each)
        seen.add(address)
    return result
