"""Finding the part of a generator that makes the picture from W, by watching a call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from torchtfutil.base.draws import seeded
from torchtfutil.base.structures import leaves
from torchtfutil.drawing.seeds import seed_latents
from torchtfutil.network import probes
from torchtfutil.network.network import Network
from torchtfutil.storage.network_choice import is_picture

_GREY_LEVEL = 1 / 127.5
_MOST_ROUNDING = 8 * _GREY_LEVEL  # calls that differ by more have drawn numbers that no seed fixes


@dataclass
class Synthesis:
    module: nn.Module
    w_shape: tuple[int, ...]  # with an axis of layers, even if the module takes none

    @contextmanager
    def changing(
        self, net: Network, change: Callable[[torch.Tensor], torch.Tensor]
    ) -> Iterator[None]:
        def hook(_module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            w = change(args[0][:, None])[:, 0] if args[0].ndim == 2 else change(args[0])
            return w, *args[1:]

        # Another thread's call would meet the hook too.
        with net._body.turn(writes=True), self.module.register_forward_pre_hook(hook):
            yield


@contextmanager
def trial(net: Network) -> Iterator[None]:
    """For a call that only looks at the network. It is repeatable, and leaves no trace."""
    with torch.no_grad(), seeded(0, net.device), probes.buffers_preserved(net.module):
        yield


def are_alike(
    a: torch.Tensor, b: torch.Tensor, again: Callable[[], torch.Tensor], **limits: float
) -> bool:
    """Whether two pictures differ only by rounding. `again` repeats the call that gave `a`.

    A GPU may sum in another order at each call, and 16-bit layers make much of that.
    """
    limits = limits or {"rtol": 0, "atol": 1e-3}
    if (is_close := torch.allclose(a, b, **limits, equal_nan=True)) or a.is_cpu:
        return is_close
    unsteadiness = float((again() - a).nan_to_num(0, 0, 0).abs().max())
    if unsteadiness > _MOST_ROUNDING:
        return False
    return torch.allclose(a, b, limits["rtol"], _GREY_LEVEL + 4 * unsteadiness, equal_nan=True)


def find(net: Network, draw: Callable[[Any], torch.Tensor]) -> Synthesis | None:
    """The outermost part that is called once, on styles, and makes a picture from them alone.

    Styles are a row for each layer, and the rows are equal without truncation. If they are not, or
    if there is one row for all layers, the part must be called `synthesis`.
    """
    parts = _parts(net)
    calls: dict[nn.Module, list[Any]] = {module: [] for module in parts.values()}
    if not parts:
        return None

    def note(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        draws = any(torch.is_tensor(y) and is_picture(y.shape) for y in leaves(output))
        calls[module].append(args[0] if args and draws else None)

    with trial(net), ExitStack() as hooks:
        for module in calls:
            hooks.enter_context(module.register_forward_hook(note))
        picture = draw(seed_latents(net, 0))
    for name, module in parts.items():
        w = calls[module][0] if len(calls[module]) == 1 else None
        if not (torch.is_tensor(w) and w.is_floating_point() and w.ndim > 1 and len(w) == 1):
            continue
        repeats = w.ndim == 3 and w.shape[1] > 1 and bool((w == w[:, :1]).all())
        if not (repeats or name.rpartition(".")[2] == "synthesis"):
            continue
        w = w[:, None] if w.ndim == 2 else w
        part = Synthesis(module, tuple(w.shape[1:]))
        redraw = partial(_drawn_from, w, net, part, draw)
        if are_alike(redraw(), picture, redraw, rtol=1e-2, atol=_GREY_LEVEL):
            return part
    return None


def _drawn_from(w: torch.Tensor, net: Network, part: Synthesis, draw: Any) -> torch.Tensor:
    with trial(net), part.changing(net, lambda own: w):
        return draw(seed_latents(net, 1))


def _parts(net: Network) -> dict[str, nn.Module]:
    """By name, each before those inside it."""
    if not net.components and net._body.torch_code is not None:
        return {name: x for name, x in net.module.named_modules() if name}
    parts = {}
    for key, component in net.components.items():
        parts[key] = component.module
        parts.update({f"{key}.{name}": x for name, x in _parts(component).items()})
    return parts
