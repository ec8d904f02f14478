"""Telling that a run has diverged, from its state alone."""

import math
from collections.abc import Iterable
from contextlib import suppress

import torch

from torchtfutil.base import process_group
from torchtfutil.base.structures import leaves
from torchtfutil.gan.players import back_up
from torchtfutil.gan.trainer import Trainer

# The limits, as multiples of the size at the start (taken as at least 1). Adam moves a weight by
# about the learning rate a step, and samples belong between -1 and 1. A critic's scores have no
# natural scale, so their limit is wider.
_MOST_GROWTH = {"weights": 1e3, "samples": 1e3, "scores": 1e5}


class Health:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, settings, data = trainer, trainer.settings, trainer.data
        rows = settings.batch // settings.accumulate // process_group.get_world_size()
        labels = data.labels_of([row % len(data.images) for row in range(rows)])
        self._labels = torch.from_numpy(labels).to(trainer.players.G.device)
        # A mask may hold infinity on purpose.
        self._masks = {
            (role, name)
            for role, network in trainer.players.by_role.items()
            for name, each in network.vars.items()
            if not each.requires_grad and each.isinf().any()
        }
        self._at_start = self._sizes()

    def fault(self) -> str | None:
        """What shows that the run has diverged, if anything does."""
        for (kind, role), size in self._sizes().items():
            start = self._at_start.get((kind, role), math.inf)
            if not math.isfinite(size):
                return f"the {kind} of {role} are not finite"
            if size > _MOST_GROWTH.get(kind, math.inf) * max(1, start):
                return f"the {kind} of {role} have grown from {start:.2g} to {size:.2g}"
        return None

    @torch.no_grad()
    def _sizes(self) -> dict[tuple[str, str], float]:
        sizes, players = {}, self._trainer.players
        for role, network in players.by_role.items():
            trainables = network.trainables
            others = {k: v for k, v in network.vars.items() if k not in trainables}
            sizes["weights", role] = _largest(trainables.values())
            sizes["statistics", role] = _largest(
                v for k, v in others.items() if (role, k) not in self._masks
            )
        for role, optimizer in self._trainer.optimizers.items():
            sizes["optimizer's moments", role] = _largest(leaves(optimizer.state_dict()["slots"]))
        put_back = back_up([players.G, players.D])  # a call may change their statistics
        # If a network fails here, a step will report that. Its weights are still worth saving.
        with suppress(Exception):
            fakes = players.fakes(self._labels).float()
            sizes["samples", "G"] = _largest([fakes])
            sizes["scores", "D"] = _largest([players.judge(fakes, self._labels)[0]])
        put_back()
        return sizes


def _largest(values: Iterable[object]) -> float:
    """The largest magnitude among tensors of floats, or NaN if they hold one."""
    tensors = [x for x in values if torch.is_tensor(x) and x.is_floating_point() and x.numel()]
    return torch.stack([x.abs().max().float() for x in tensors]).max().item() if tensors else 0.0
