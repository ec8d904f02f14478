"""How far a generator's image moves with its styles (Karras et al., 2020, StyleGAN2)."""

import math
from typing import Any

import torch
from torch import nn

from torchtfutil.base.errors import Error
from torchtfutil.gan.players import Players, back_up
from torchtfutil.training.optimizer import Optimizer


def path_lengths(players: Players, labels: torch.Tensor, optimizer: Optimizer) -> torch.Tensor:
    """A differentiable length for each of G's samples. `optimizer` scales the inner gradient."""
    images, styles = _fakes_and_styles(players, labels)
    noise = torch.randn_like(images) / math.sqrt(images.shape[2] * images.shape[3])
    total = optimizer.apply_loss_scaling((images * noise).sum())
    with torch.autocast(images.device.type, enabled=False):
        (slopes,) = torch.autograd.grad(total, styles, create_graph=True)
    slopes = optimizer.undo_loss_scaling(slopes.float())
    layers = slopes.shape[1] if slopes.ndim > 2 else 1
    return slopes.flatten(1).norm(dim=1) / math.sqrt(layers)


def has_styles(players: Players) -> bool:
    """Whether G, as it is trained, makes its images through one call of a synthesis component."""
    if _synthesis(players) is None:
        return False
    put_back = back_up([players.G])  # a call may change its statistics
    try:
        labels = torch.zeros([2, *players.label_shape], device=players.G.device)
        images, styles = _fakes_and_styles(players, labels)
        return torch.autograd.grad(images.sum(), styles, allow_unused=True)[0] is not None
    except Error:
        return False
    finally:
        put_back()


def _synthesis(players: Players) -> nn.Module | None:
    G = players.G
    return G.components.get("synthesis", dict(G.module.named_children()).get("synthesis"))


def _fakes_and_styles(players: Players, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The styles are those that the synthesis component gets in G's own call, so after mixing."""
    found: list[torch.Tensor] = []

    def note(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        first = inputs[0] if inputs else None
        if not (torch.is_tensor(first) and first.is_floating_point() and len(first) == len(labels)):
            return None
        # Behind a frozen mapping, autograd would not follow them.
        found.append(first if first.requires_grad else first.detach().requires_grad_())
        return (found[-1], *inputs[1:])

    synthesis = _synthesis(players)
    assert synthesis is not None
    with synthesis.register_forward_pre_hook(note):
        images = players.fakes(labels).float()
    if len(found) != 1 or not images.requires_grad:
        raise Error(f"{players.G.name} does not give its synthesis one tensor of styles.")
    return images, found[0]
