"""Gradients of several towers."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from torchtfutil.base import autograd_history, process_group
from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error, counted, listing
from torchtfutil.state.session import get_default_session
from torchtfutil.training.gradient_lists import Tensors, as_listed, distinct, lent_gradients
from torchtfutil.training.optimizer import Optimizer

Pairs = list[tuple[torch.Tensor, torch.Tensor]]

# Options of TensorFlow's `compute_gradients` that only steered its scheduling.
_WITHOUT_EFFECT = ("gate_gradients", "aggregation_method", "colocate_gradients_with_ops")
# Optimizers that were never given a `var_list`. They also train layers that are unfrozen later.
_without_var_list: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def compute_averaged_gradients(opt: Any, tower_loss: Sequence[Any], **kwargs: Any) -> Pairs:
    """(gradient, variable) pairs, each averaged over the towers whose loss depends on it.

    `opt` is an `Optimizer`, one of `torch.optim`, or anything with `compute_gradients`. `kwargs`
    are `var_list` and `grad_loss`. The losses keep their graphs, and no `.grad` changes.
    """
    if not isinstance(tower_loss, list | tuple) or not all(map(torch.is_tensor, tower_loss)):
        raise Error("tower_loss must be a list with one loss tensor a tower.")
    by_variable: dict[torch.Tensor, Tensors] = {}
    for loss in tower_loss:
        if hasattr(opt, "compute_gradients"):
            pairs = opt.compute_gradients(loss, **kwargs)
        else:
            pairs = _gradients(opt, loss, **kwargs)
        for gradient, variable in pairs:
            if gradient is not None:
                by_variable.setdefault(variable, []).append(gradient)
    return [(_total(found, v.device) / len(found), v) for v, found in by_variable.items()]


def _gradients(
    opt: Any, loss: torch.Tensor, var_list: Any = None, grad_loss: Any = None, **options: Any
) -> Pairs:
    _check_optimizer(opt)
    if unknown := [name for name in options if name not in _WITHOUT_EFFECT]:
        raise Error(f"compute_averaged_gradients takes var_list and grad_loss, not {unknown[0]}.")
    if var_list is None:
        variables = _trained_by(opt)
        if not variables or opt in _without_var_list:
            variables = distinct([*variables, *_trainables_behind(loss)])
    else:
        variables = distinct(as_listed(var_list, "var_list"))
    variables = [each for each in variables if each.requires_grad]
    if not (variables and loss.requires_grad):
        return []
    scales = isinstance(opt, Optimizer)
    with torch.enable_grad(), torch.autocast(loss.device.type, enabled=False):
        total = (loss if grad_loss is None else loss * torch.as_tensor(grad_loss).to(loss)).sum()
        total = opt.apply_loss_scaling(total) if scales else total
        found = torch.autograd.grad(total, variables, retain_graph=True, allow_unused=True)
    pairs = [(g.to_dense(), v) for g, v in zip(found, variables, strict=True) if g is not None]
    return [(opt.undo_loss_scaling(g), v) for g, v in pairs] if scales else pairs


def _trainables_behind(loss: torch.Tensor) -> Tensors:
    """Parameters are preferred, because an input may require gradients too, as for a penalty."""
    found = autograd_history.variables_behind(loss)
    return [each for each in found if isinstance(each, torch.nn.Parameter)] or found


def apply_gradients(opt: Any, grads_and_vars: Any, var_list: Any = None) -> bool:
    """Step along these gradients now. False if an `Optimizer` skipped the step.

    An `Optimizer` first averages them over the ranks, so every rank must call this. It trains
    `var_list`, or else the last one given. If none ever was, it trains all that get a gradient.
    """
    _check_optimizer(opt)
    given = {v: g for g, v in _pairs(grads_and_vars, "grads_and_vars") if g is not None}
    if not given:
        raise Error("grads_and_vars holds no gradient. Check that the loss uses the variables.")
    trained = _trained_by(opt)
    if var_list is None and (not trained or opt in _without_var_list):
        _without_var_list.add(opt)
        trained = distinct([*trained, *given])
    elif var_list is not None and isinstance(opt, Optimizer):
        _without_var_list.discard(opt)
        trained = distinct(as_listed(var_list, "var_list"))
    if strangers := set(given).difference(trained):
        raise Error(
            f"grads_and_vars has {counted(len(strangers), 'variable')} that opt does not train. "
            "Give a torch optimizer all its variables, and an Optimizer var_list= in every step."
        )
    for variable, gradient in given.items():
        if gradient.shape != variable.shape:
            shapes = f"{list(variable.shape)}, not {list(gradient.shape)}"
            raise Error(f"A gradient in grads_and_vars must have its variable's shape {shapes}.")
    if isinstance(opt, Optimizer):
        with torch.enable_grad():  # a loss whose gradients are the given ones
            terms = [(v * g.detach().to(v.device)).sum() for v, g in given.items()]
            opt.register_gradients(_total(terms, terms[0].device), trained)
        return opt.apply_updates()
    lent = [given[each].detach().to(each, copy=True) if each in given else None for each in trained]
    with claim(writes=trained), lent_gradients(trained, lent):
        opt.step()
    return True


def split_grad_list(grad_list: Any) -> tuple[list[list[Any]], list[list[Any]]]:
    """From each tower's (gradient, variable) pairs to its gradients and its variables."""
    towers = [_pairs(tower, f"grad_list[{i}]") for i, tower in enumerate(grad_list)]
    return [[g for g, _ in each] for each in towers], [[v for _, v in each] for each in towers]


def merge_grad_list(all_grads: Any, all_vars: Any) -> list[Pairs]:
    """The inverse of `split_grad_list`."""
    sizes = _lengths(all_grads, "all_grads"), _lengths(all_vars, "all_vars")
    if sizes[0] != sizes[1]:
        raise Error(f"all_vars must have the lengths of all_grads, {sizes[0]}, not {sizes[1]}.")
    return [list(zip(*tower, strict=True)) for tower in zip(all_grads, all_vars, strict=True)]


def allreduce_grads(all_grads: Any, average: bool) -> Any:
    """For each tower, the sum or average over all towers of all ranks, on the tower's device.

    Every rank must call this. Ranks may have different numbers of towers.
    """
    process_group.require_group()
    _lengths(all_grads, "all_grads")
    layouts = [[_layout(each) for each in tower] for tower in all_grads]
    everywhere = [tower for rank in process_group.gather(layouts) for tower in rank]
    if len(everywhere) == 1:
        return all_grads
    for layout in everywhere:
        if None in layout:
            raise Error(f"all_grads must hold tensors, but entry {layout.index(None)} is none.")
        if layout != everywhere[0]:
            raise Error(
                f"all_grads must hold alike gradients for every tower, but has "
                f"{listing(everywhere[0])} and {listing(layout)}."
            )
    sums = [_total(each, each[0].device) for each in zip(*all_grads, strict=True)]
    sums = process_group.summed(sums, get_default_session().device)
    results = [each / len(everywhere) for each in sums] if average else sums
    return [
        tuple(result.to(own.device, copy=True) for result, own in zip(results, tower, strict=True))
        for tower in all_grads
    ]


def _layout(gradient: Any) -> Any:
    return f"{gradient.dtype} {list(gradient.shape)}" if torch.is_tensor(gradient) else None


def _total(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    first, *rest = (each.to_dense().to(device) for each in tensors)
    return sum(rest, first)


def _check_optimizer(opt: Any) -> None:
    if not isinstance(opt, torch.optim.Optimizer):
        raise Error(f"opt must be an Optimizer, ours or torch's, not {type(opt).__name__}.")


def _trained_by(opt: Any) -> Tensors:
    """Empty for an `Optimizer` that has not been given variables yet."""
    return [variable for group in opt.param_groups for variable in group["params"]]


def _pairs(value: Any, what: str) -> list[Any]:
    pairs = list(value) if hasattr(value, "__iter__") and not torch.is_tensor(value) else [value]
    if not all(isinstance(each, tuple | list) and len(each) == 2 for each in pairs):
        raise Error(f"{what} must be a list of (gradient, variable) pairs.")
    return pairs


def _lengths(towers: Any, what: str) -> list[int]:
    kinds = list | tuple
    if not (isinstance(towers, kinds) and towers and all(isinstance(x, kinds) for x in towers)):
        raise Error(f"{what} must be a list with one list a tower.")
    return list(map(len, towers))
