"""Looking into losses through their autograd graphs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchtfutil.base import autograd_history
from torchtfutil.base.errors import Error
from torchtfutil.base.structures import checked_dict, leaves, map_leaves
from torchtfutil.state.scopes import get_variable_scope
from torchtfutil.training.gradient_lists import as_listed


def print_loss_info(losses: Mapping[str, Any], *tensors: Mapping[str, Any]) -> None:
    """Print each (loss, weight), and below it the nearest named tensors that it comes from.

    Autograd records only tensors that require gradients, so no others are listed.
    """
    names = {
        autograd_history.edge_of(tensor): name
        for group in tensors
        for name, tensor in checked_dict(group, "tensors").items()
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad
    }
    lines = [get_variable_scope().name_scope]
    for name, pair in checked_dict(losses, "losses").items():
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and torch.is_tensor(pair[0])):
            raise Error(f"losses[{name!r}] must be a pair of a loss tensor and its weight.")
        nodes = autograd_history.nodes_behind(pair[0], stop=names.__contains__)
        sources = {names[edge] for node in nodes for edge in node.next_functions if edge in names}
        lines += [f"  {name} ({pair[1]!r})", *(f"    {source}" for source in sorted(sources))]
    print("\n".join(lines))


def replace_read_ops(loss_or_losses: Any, var_list: Any) -> Any:
    """The loss or losses at the variables' current values.

    A callable is called now. A tensor cannot be computed again, so it comes back as it is, or
    raises an error if it is stale.
    """
    is_empty = isinstance(var_list, list | tuple | Mapping) and not var_list
    variables = [] if is_empty else as_listed(var_list, "var_list")

    def current(loss: Any) -> Any:
        if callable(loss):
            torch.clear_autocast_cache()  # it holds casts of the old values
            loss = loss()
        for each in leaves(loss):
            _refuse_stale(each, variables)
        return loss

    return map_leaves(current, loss_or_losses)


def _refuse_stale(loss: Any, variables: list[torch.Tensor]) -> None:
    if not isinstance(loss, torch.Tensor):
        raise Error(
            f"loss_or_losses must be tensors, or callables that compute them, not "
            f"{type(loss).__name__}."
        )
    used = set(autograd_history.variables_behind(loss))
    may_depend = any(each in used or not each.requires_grad for each in variables)
    if may_depend and (
        autograd_history.read_before_a_write(loss, variables)
        or autograd_history.has_lost_saved_values(loss)
    ):
        raise Error(
            "loss_or_losses is stale: since it was computed, a variable has changed or a backward "
            "pass has freed its graph. Pass a callable that computes it, as in "
            "replace_read_ops(lambda: loss_of(batch), var_list)."
        )


def _note_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Record a step's writes. Autograd misses fused steps, and variables that a loss only adds."""
    variables = (each for group in optimizer.param_groups for each in group["params"])
    autograd_history.note_writes(each for each in variables if each.grad is not None)


register_optimizer_step_post_hook(_note_step)
