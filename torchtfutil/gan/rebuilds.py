"""Building a trained network again with other arguments, keeping what fits of its weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torchtfutil.base.draws import seeded
from torchtfutil.base.errors import Error, counted, listing
from torchtfutil.compat.source.source_builder import SourceBuilder
from torchtfutil.gan import recipes
from torchtfutil.gan.players import back_up
from torchtfutil.network import builds, carried_state, module_state
from torchtfutil.network.module_modes import copy_modes
from torchtfutil.network.network import Network
from torchtfutil.network.torch_builder import TorchBuilder

#: A trial must bring the network this much nearer to the old one, or it may be chance.
_CLEARLY_NEARER = 0.8


def built_again(old: Network, given: Mapping[str, Any], classes: int | None) -> Network:
    """With initial values. `classes` is their new number, or None if that stays."""
    kwargs, builder = dict(old.static_kwargs), old._builder
    if classes is not None and has_label_size(old):
        kwargs["label_size"] = classes
    kwargs |= given
    if isinstance(builder, TorchBuilder):
        shapes, dtypes = list(builder.input_shapes), builder.input_dtypes
        if classes and len(shapes) == 1 and recipes.takes_labels(builder.func, kwargs, classes):
            shapes, dtypes = [*shapes, [None, classes]], dtypes and [*dtypes, torch.float32]
        elif classes is not None and len(shapes) > 1 and _is_one_hot(old.input_templates[1]):
            shapes[1] = [None, classes]
        if "latent_size" in given:
            shapes[0] = [None, given["latent_size"]]
        if len(shapes[0]) == 4 and {"num_channels", "resolution"} & given.keys():
            _, channels, *size = shapes[0]
            size = [given["resolution"]] * 2 if "resolution" in given else size
            shapes[0] = [None, given.get("num_channels", channels), *size]
        kwargs = {"input_shapes": shapes, "input_dtypes": dtypes} | kwargs
    new = builds.built_like(old, old.name, builder.variant(kwargs), kwargs)
    if not new._body.initialized:
        new.reset_vars()
    copy_modes(new.module, old.module)
    return new


def has_label_size(net: Network) -> bool:
    """Whether its number of classes can be set by the customary argument."""
    builder = net._builder
    if isinstance(builder, TorchBuilder):
        return "label_size" in (*net.static_kwargs, *recipes.parameters(builder.func))
    return isinstance(builder, SourceBuilder) and "label_size" in builder.function.words


def _is_one_hot(template: Any) -> bool:
    return len(template.shape) == 2 and template.dtype.is_floating_point


@dataclass
class Carrying:
    """Takes the values of `old` to `new`, which has its initial ones.

    A variable that has grown or shrunk along one axis keeps the overlap. That is at the start of
    the axis, unless its name is among `at_end`.
    """

    old: Network
    new: Network
    at_end: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        old, new = self.old.vars, self.new.vars
        self._whole = [k for k in new if k in old and old[k].shape == new[k].shape]
        self._axes = {k: axis for k in new if k in old and (axis := _axis(old[k], new[k])) >= 0}
        self._initial = {name: new[name].detach().clone() for name in self._axes}

    def fill(self, source: Network, target: Network) -> None:
        """`source` and `target` are `old` and `new`, or networks that are built like them."""
        theirs, ours = source.vars, target.vars
        values = {name: theirs[name] for name in self._whole}
        for name, axis in self._axes.items():
            values[name] = value = self._initial[name].clone()
            stored = theirs[name].detach()
            count = min(value.shape[axis], stored.shape[axis])
            start = -count if name in self.at_end and count else 0
            value.narrow(axis, start, count).copy_(stored.narrow(axis, start, count))
        state = carried_state.between(target._body, source)
        assignments = [(name, ours[name], value) for name, value in values.items()]
        module_state.fill(module_state.parts_of(target), assignments, state)
        for name in values.keys() & target.trainables.keys() & source.trainables.keys():
            ours[name].requires_grad_(theirs[name].requires_grad)

    def align(self, old_call: Callable[[], Any], new_call: Callable[[], Any]) -> None:
        """Finds by trial whether a label goes before or after what it is joined to."""
        wanted = sample(self.old, old_call)

        def distance() -> float:
            self.fill(self.old, self.new)
            return (sample(self.new, new_call) - wanted).square().mean().item()

        nearest = distance()
        for name in self._axes:
            self.at_end.add(name)
            if (found := distance()) < _CLEARLY_NEARER * nearest:
                nearest = found
            else:
                self.at_end.remove(name)
        self.fill(self.old, self.new)

    def report(self, role: str) -> list[str]:
        """Names every variable that is not as it was."""
        old, new = self.old.vars, self.new.vars
        if not any(name in self.new.trainables for name in (*self._whole, *self._axes)):
            raise Error(
                f"With these arguments, none of the trained weights fits {role}. Change fewer, or "
                "train new networks with --generator."
            )
        kinds = {
            "copied in part": [
                f"{k} ({list(old[k].shape)} to {list(new[k].shape)})" for k in self._axes
            ],
            "start anew": [k for k in new if k not in self._whole and k not in self._axes],
            "dropped": [k for k in old if k not in new],
        }
        head = f"{role} is rebuilt: {len(self._whole)} of {counted(len(new), 'variable')} copied."
        return [head, *(f"  {kind}: {listing(x, len(x))}" for kind, x in kinds.items() if x)]


def _axis(old: torch.Tensor, new: torch.Tensor) -> int:
    """The only axis along which they differ, or -1."""
    axes = [axis for axis, (a, b) in enumerate(zip(old.shape, new.shape, strict=False)) if a != b]
    is_alike = old.ndim == new.ndim and len(axes) == 1 and old.numel() and new.numel()
    return axes[0] if is_alike else -1


@torch.no_grad()
def sample(net: Network, call: Callable[[], torch.Tensor]) -> torch.Tensor:
    """With the same random numbers each time, and leaving the network as it was."""
    put_back = back_up([net])
    with seeded(0, net.device):
        result = call().float()
    put_back()
    return result
