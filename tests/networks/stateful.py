"""Torch modules whose results depend on more than their variables."""

import torch
from torch import nn

import torchtfutil as tfutil


class Fading(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha, self.history = 0.0, torch.zeros(0)

    def get_extra_state(self):
        return {"alpha": self.alpha, "history": self.history}

    def set_extra_state(self, state):
        self.alpha, self.history = state["alpha"], state["history"]

    def forward(self, x):
        return x + self.alpha + self.history.sum()


class Shifting(nn.Module):
    """Its extra state is a tensor of any length."""

    def __init__(self):
        super().__init__()
        self.shifts = [0.0]

    def get_extra_state(self):
        return torch.tensor(self.shifts)

    def set_extra_state(self, state):
        self.shifts = state.tolist()

    def forward(self, x):
        return x + sum(self.shifts)


class Whole(nn.Module):
    def __init__(self, gain=1.0, cache=4, frozen=False):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.norm, self.fade, self.shift = nn.BatchNorm1d(3), Fading(), Shifting()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("phases", torch.randn(3, dtype=torch.complex128), persistent=False)
        self.register_buffer("gains", torch.full([3], gain), persistent=False)
        self.register_buffer("cache", torch.arange(cache), persistent=False)
        self.register_buffer("late", None, persistent=False)
        self.first.bias.requires_grad_(not frozen)

    def forward(self, x):
        x = self.shift(self.fade(self.norm(self.second(self.first(x)))))
        return (x + self.phases.imag.float() + (0 if self.late is None else self.late)) * self.gains

    def use(self):
        self.fade.alpha, self.fade.history, self.shift.shifts = 0.25, torch.ones(2), [1.0, 2.0]
        self.late = torch.ones(3)
        self.count += 2**40 + 1
        self.norm.eval()
        self.second.bias.requires_grad_(False)


class Hooked(nn.Module):
    """Stores its weight doubled and its label as text, and caches its weight's sum."""

    def __init__(self):
        super().__init__()
        self.weight, self.label = nn.Parameter(torch.randn(3, 3)), "1"
        self.total = self.weight.sum().item()
        self.register_state_dict_post_hook(_store)
        self.register_load_state_dict_pre_hook(_fetch)
        self.register_load_state_dict_post_hook(_add_up)

    def forward(self, x):
        return x @ self.weight + self.total + int(self.label)


def _store(module, state, prefix, _):
    state.update({f"{prefix}weight": 2 * module.weight.detach(), f"{prefix}label": module.label})


def _fetch(module, state, prefix, *_):
    state[f"{prefix}weight"] /= 2
    module.label = state.pop(f"{prefix}label", module.label)


def _add_up(module, _):
    module.total = module.weight.sum().item()


class Bank(nn.Module):
    """Its buffer grows, and takes the stored size when it is loaded."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(0, 3))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.rows = torch.empty_like(state[f"{prefix}rows"])
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x):
        return x + self.rows.sum(0)


def around(x, components):
    if not components:
        components.inner = tfutil.Network("Inner", Whole, input_shapes=[[None, 3]])
    return components.inner(x) * tfutil.get_variable("scale", [3])
