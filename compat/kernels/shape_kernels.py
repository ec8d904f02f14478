"""Kernels that reshape, cut and pad."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torchtfutil.compat.ir.kernel import Continuity, Cost, Speller, kernel, spells
from torchtfutil.compat.ir.shapes import Sizes


class IndivisibleBatch(ValueError):
    def __init__(self, shape: Sizes, sizes: Sizes, multiple: int) -> None:
        super().__init__(f"{list(shape)} cannot be reshaped to {list(sizes)}")
        self.rows, self.multiple = shape[0], multiple


@kernel(continuity=Continuity.REARRANGES, cost=Cost.FREE)
def reshape(x: Tensor, sizes: Sizes) -> Tensor:
    if -1 not in sizes:
        return x.reshape(sizes)
    fixed = -math.prod(sizes)
    if fixed == 0:  # TensorFlow then works out the free size from the axes that are not empty
        free = math.prod(filter(None, x.shape)) // -math.prod(filter(None, sizes))
        return x.reshape([free if size == -1 else size for size in sizes])
    if x.ndim and x.numel() % fixed:
        raise IndivisibleBatch(x.shape, sizes, fixed // math.gcd(fixed, x.numel() // len(x)))
    return x.reshape(sizes)


@spells(reshape)
def _spell_reshape(s: Speller, x: fx.Node, sizes: Any) -> str:
    sizes = [0 if size == -1 else size for size in sizes] if 0 in sizes else sizes
    return f"{s(x)}.reshape({s.spread(sizes)})"


@kernel(continuity=Continuity.UNBOUNDED)
def slice_backwards(x: Tensor, axis: int, window: slice) -> Tensor:
    """torch has no negative steps."""
    kept = range(x.shape[axis])[window][::-1]
    forwards = slice(kept.start, kept.stop, kept.step) if kept else slice(0)
    return x[(slice(None),) * axis + (forwards,)].flip(axis)


@spells(slice_backwards)
def _spell_backwards(s: Speller, x: fx.Node, axis: int, window: slice) -> str | None:
    return f"{s(x)}.flip({axis:d})" if window == slice(None, None, -1) else None


@kernel(continuity=Continuity.UNBOUNDED)
def slice_by(x: Tensor, axis: int, window: slice) -> Tensor:
    """For a step whose sign is not known while tracing."""
    if window.step < 0:
        return slice_backwards(x, axis, window)
    return x[(slice(None),) * axis + (window,)]


@kernel(continuity=Continuity.UNBOUNDED)
def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    """A length of -1 takes the rest."""
    if start < 0:  # torch would count from the end
        raise ValueError(f"a slice cannot begin at {start}")
    return x.narrow(axis, start, x.shape[axis] - start if length == -1 else length)


@spells(narrow)
def _spell_narrow(s: Speller, x: fx.Node, axis: int, start: Any, length: Any) -> str:
    if not isinstance(length, fx.Node):
        return f"{s(x)}.narrow({s.spread([axis, start, length])})"
    # A traced program cannot branch on whether the length is -1.
    more = f"torch.sym_max(-{s(length)}, 0) * ({s(x)}.shape[{axis:d}] - {s(start)} + 1)"
    return f"{s(x)}.narrow({axis:d}, {s(start)}, {s(length)} + {more})"


@kernel(continuity=Continuity.UNBOUNDED)
def split(x: Tensor, parts: int | Sizes, axis: int) -> tuple[Tensor, ...]:
    size = x.shape[axis]
    if isinstance(parts, int):
        parts = [size // parts] * parts
    rest = size - sum(part for part in parts if part >= 0)
    return x.split([rest if part < 0 else part for part in parts], axis)


@kernel(spelling=lambda s, width, least: s(width))
def checked_width(width: int, least: int) -> int:
    if not torch.compiler.is_compiling() and width < least:
        raise ValueError(f"a padding cannot have the width {width}")
    return width


@kernel(continuity=Continuity.UNBOUNDED)
def pad(x: Tensor, widths: Sequence[Sizes], value: Any) -> Tensor:
    """`widths` belong to the last axes. A negative width crops."""
    return F.pad(x, [width for pair in reversed(widths) for width in pair], value=value)


@spells(pad)
def spell_pad(s: Speller, x: Any, widths: Any, value: Any = 0) -> str:
    pairs = list(widths)
    while len(pairs) > 1 and tuple(pairs[0]) == (0, 0):
        del pairs[0]
    flat = s([width for pair in reversed(pairs) for width in pair])
    filling = f", value={s(value)}" if value != 0 else ""
    return f"F.pad({x if isinstance(x, str) else s(x)}, {flat}{filling})"


@kernel(op="MirrorPad", continuity=Continuity.UNBOUNDED)
def mirror_pad(x: Tensor, widths: Sequence[Sizes], skips_edge: bool) -> Tensor:
    for axis, (before, after) in enumerate(widths):
        if before or after:
            head = x.narrow(axis, int(skips_edge), before)
            tail = x.narrow(axis, x.shape[axis] - after - skips_edge, after)
            x = torch.cat([head.flip(axis), x, tail.flip(axis)], axis)
    return x
