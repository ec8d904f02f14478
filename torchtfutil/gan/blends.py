"""Mixing the variables of two networks of one architecture."""

import fnmatch
import math
import numbers
import re
from collections.abc import Container, Iterable

import torch

from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error, listing
from torchtfutil.base.names import is_within
from torchtfutil.base.picture_writer import CHANNEL_COUNTS
from torchtfutil.network import variable_copies
from torchtfutil.network.network import Network
from torchtfutil.state.variables import assign


def blend(
    base: Network,
    other: Network,
    amount: float = 1.0,
    *,
    names: str | Iterable[str] | None = None,
    resolutions: int | Container[int] | None = None,
) -> Network:
    """A copy of `base` whose chosen variables lie `amount` of the way to `other`'s.

    `names` are patterns such as `*/ToRGB/*`, and `resolutions` are sizes such as `[32, 64]` or
    `range(32, 1025)`. A variable must pass both. The result's `copy_report.copied` lists them.
    """
    for each in (base, other):
        if not isinstance(each, Network):
            raise Error(f"blend takes two networks, not a {type(each).__name__}.")
    if not isinstance(amount, numbers.Real) or not math.isfinite(amount):
        raise Error(f"amount must be a finite number, such as 0.5, not {amount!r}.")
    ours, theirs = base.vars, other.vars
    chosen = {name: ours[name] for name in _chosen(base, names, resolutions)}
    problems = [f"it lacks {name}" for name in chosen if name not in theirs]
    problems += variable_copies.misfits(chosen, theirs, "the base", "the other")
    if problems:
        raise Error(
            f"The other network does not fit {base.name}: {listing(problems, 4)}. Leave those "
            "variables out by name or by resolution."
        )
    with claim(reads=[*ours.values(), *theirs.values()]):
        result = base.clone()
        blended = result.vars
        assign((k, blended[k], _between(v, theirs[k], float(amount))) for k, v in chosen.items())
    result.copy_report = variable_copies.match(ours, {name: theirs[name] for name in chosen})
    return result


@torch.no_grad()
def _between(start: torch.Tensor, end: torch.Tensor, amount: float) -> torch.Tensor:
    if amount in (0, 1) or not (start.is_floating_point() or start.is_complex()):
        return start if amount < 0.5 else end
    return torch.lerp(start, end.to(start), amount)


def _chosen(
    net: Network, names: str | Iterable[str] | None, resolutions: int | Container[int] | None
) -> list[str]:
    chosen = list(net.vars)
    if names is not None:
        matching: set[str] = set()
        for pattern in [names] if isinstance(names, str) else map(str, names):
            found = {x for x in chosen if fnmatch.fnmatchcase(x, pattern) or is_within(x, pattern)}
            if not found:
                raise Error(
                    f"No variable of {net.name} matches {pattern!r}. A pattern covers a whole "
                    f"name, such as {listing(chosen[-2:])}; * stands for any text."
                )
            matching |= found
        if not matching:
            raise Error("names is empty, so it chooses nothing. Leave it out to blend all.")
        chosen = [name for name in chosen if name in matching]
    if resolutions is not None:
        wanted = [resolutions] if isinstance(resolutions, numbers.Integral) else resolutions
        if isinstance(wanted, str) or not isinstance(wanted, Container):
            raise Error(f"resolutions must be sizes, such as [32, 64], not {resolutions!r}.")
        sizes = _resolutions(net)
        chosen = [name for name in chosen if name in sizes and sizes[name] in wanted]
        if not chosen:
            known = listing(map(str, sorted(set(sizes.values()))), 12) or "none"
            raise Error(f"That chooses no variable of {net.name}. Its resolutions are: {known}.")
    return chosen


def _resolutions(net: Network) -> dict[str, int]:
    """The longer side of the pictures that each variable works on, for those that have one."""
    variables = net.vars
    layers = {id(v): layer.output.shape for layer in net.list_layers() for v in layer.trainables}
    is_channels_last = any(_is_channels_last(x) for x in net.input_shapes + net.output_shapes)
    sizes = {}
    for name, variable in variables.items():
        # Prefer a scope such as 8x8 to the output's shape, which is smaller in a layer that pools.
        if scope := re.search(r"(?:^|[/.])(\d+(?:x\d+)+)[/.]", name):
            sizes[name] = max(map(int, scope[1].split("x")))
            continue
        is_noise = name not in net.trainables and 1 in variable.shape[:1]
        shape = layers.get(id(variable), variable.shape if is_noise else ())
        sides = shape[1:-1] if is_channels_last else shape[2:]
        if len(sides) >= 2 and None not in sides:
            sizes[name] = max(size or 0 for size in sides)
    return sizes


def _is_channels_last(shape: list[int | None]) -> bool:
    return len(shape) == 4 and shape[3] in CHANNEL_COUNTS and shape[1] not in CHANNEL_COUNTS
