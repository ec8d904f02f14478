"""Kernels that convolve, pool and filter. Data and weights have torch's layouts."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torchtfutil.compat.ir.fx_nodes import dims, is_float
from torchtfutil.compat.ir.kernel import Continuity, Cost, Speller, kernel, spells
from torchtfutil.compat.ir.shapes import Sizes
from torchtfutil.compat.kernels.math_kernels import lowest, without_nan
from torchtfutil.compat.kernels.shape_kernels import pad, spell_pad

Padding = str | Sequence[Sizes]  # "SAME", or (before, after) for each spatial axis


def same_padding(size: int, span: int, stride: int) -> tuple[int, int]:
    """An odd total puts the extra sample at the end."""
    # ONNX divides towards zero, so no negative size may be divided.
    total = max(span - 1 - (size - 1) % stride, 0)
    return total // 2, total - total // 2


def padding_widths(padding: Padding, sizes: Sizes, spans: Sizes, strides: Sizes) -> Sequence[Sizes]:
    return list(map(same_padding, sizes, spans, strides)) if isinstance(padding, str) else padding


def filter_spans(w: Tensor, dilations: Sizes) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(w.shape[2:], dilations, strict=True)]


def window_counts(sizes: Sizes, widths: Sequence[Sizes], spans: Sizes, strides: Sizes) -> list[int]:
    axes = zip(sizes, widths, spans, strides, strict=True)
    return [(size + sum(pair) - span) // stride + 1 for size, pair, span, stride in axes]


def transposed_padding(
    sizes: Sizes, widths: Sequence[Sizes], spans: Sizes, strides: Sizes
) -> tuple[Sizes, Sizes, Sequence[Sizes]]:
    """torch's `padding` and `output_padding`, and the uneven rest as widths to crop afterwards."""
    axes = zip(sizes, widths, spans, strides, strict=True)
    spare = [(size + sum(pair) - span) % stride for size, pair, span, stride in axes]
    even = [min(pair) for pair in widths]
    crops = [(cut - pair[0], cut - pair[1]) for cut, pair in zip(even, widths, strict=True)]
    return even, spare, crops


@dataclass(frozen=True)
class Geometry:
    """A convolution in torch's terms. `spare` is its `output_padding`."""

    transposed: bool
    strides: Sizes
    padding: Sizes
    dilations: Sizes
    spare: Sizes
    groups: int


def torch_convolution(x: Tensor, w: Tensor, g: Geometry) -> Tensor:
    if not g.transposed:
        forwards = (F.conv1d, F.conv2d, F.conv3d)[len(g.strides) - 1]
        return forwards(x, w, None, g.strides, g.padding, g.dilations, g.groups)
    backwards = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(g.strides) - 1]
    return backwards(x, w, None, g.strides, g.padding, g.spare, g.groups, g.dilations)


@kernel(continuity=Continuity.UNBOUNDED, cost=Cost.WINDOWED, fresh=True)
def convolve(
    x: Tensor,
    w: Tensor,
    strides: Sizes,
    padding: Padding,
    dilations: Sizes,
    apply: Callable[[Tensor, Tensor, Geometry], Tensor] = torch_convolution,
) -> Tensor:
    """The filter's depth implies the number of groups."""
    widths = padding_widths(padding, x.shape[2:], filter_spans(w, dilations), strides)
    even, zeros = [before for before, _ in widths], [0] * len(widths)
    if any(before != after for before, after in widths):
        x, even = pad(x, widths, 0), zeros
    return apply(x, w, Geometry(False, strides, even, dilations, zeros, x.shape[1] // w.shape[1]))


@spells(convolve)
def _spell_convolve(
    s: Speller, x: fx.Node, w: fx.Node, strides: Any, padding: Any, gaps: Any
) -> str:
    rank, spans, even = len(strides), _spans(w, gaps), [0]
    sizes: Any = [1] * rank if max(strides) == 1 else dims(x)[2:]  # any size gives the same
    if isinstance(padding, str) and not (spans and _known(sizes, rank)):
        padded = s.call(pad_same, x, w, strides, gaps)
    else:
        widths = padding_widths(padding, sizes, spans or (), strides)
        if all(before == after for before, after in widths):
            padded, even = s(x), [before for before, _ in widths]
        else:
            padded = spell_pad(s, x, widths)
    options = s.options(stride=(strides, 1), padding=(even, 0), dilation=(gaps, 1))
    groups = _groups(s, dims(x)[1:2], f"{s(x)}.shape[1]", w)
    return f"F.conv{rank}d({padded}, {s(w)}{options}{groups})"


@kernel(continuity=Continuity.UNBOUNDED, cost=Cost.WINDOWED, fresh=True)
def convolve_transposed(
    x: Tensor,
    w: Tensor,
    shape: Sizes,
    strides: Sizes,
    padding: Padding,
    dilations: Sizes,
    apply: Callable[[Tensor, Tensor, Geometry], Tensor] = torch_convolution,
) -> Tensor:
    """The adjoint of `convolve` on an input of the given shape."""
    spans = filter_spans(w, dilations)
    widths = padding_widths(padding, shape[2:], spans, strides)
    if [shape[0], *window_counts(shape[2:], widths, spans, strides)] != [x.shape[0], *x.shape[2:]]:
        raise ValueError(f"output_shape {list(shape)} does not fit the input {list(x.shape)}")
    even, spare, crops = transposed_padding(shape[2:], widths, spans, strides)
    y = apply(x, w, Geometry(True, strides, even, dilations, spare, shape[1] // w.shape[1]))
    return pad(y, crops, 0) if any(map(any, crops)) else y


@spells(convolve_transposed)
def _spell_convolve_transposed(
    s: Speller, x: fx.Node, w: fx.Node, shape: Any, strides: Any, padding: Any, gaps: Any
) -> str:
    def call(**more: Any) -> str:
        options = s.options(stride=(strides, 1), **more, dilation=(gaps, 1))
        groups = _groups(s, shape[1:2], s(shape[1]), w)
        return f"F.conv_transpose{len(strides)}d({s(x)}, {s(w)}{options}{groups})"

    sizes, spans = shape[2:], _spans(w, gaps)
    if not (spans and _known(sizes, len(strides))):
        crop = s.name(crop_transposed)
        return f"{crop}({call()}, {s.spread([w, sizes, strides, padding, gaps])})"
    widths = padding_widths(padding, sizes, spans, strides)
    even, spare, crops = transposed_padding(sizes, widths, spans, strides)
    y = call(padding=(even, 0), output_padding=(spare, 0))
    return spell_pad(s, y, crops) if any(map(any, crops)) else y


@kernel(continuity=Continuity.BOUNDED, cost=Cost.WINDOWED)
def pool(x: Tensor, kind: str, window: Sizes, strides: Sizes, padding: Padding) -> Tensor:
    widths = padding_widths(padding, x.shape[2:], window, strides)
    if kind == "max":
        return _max_pool(x, window, strides, widths)
    is_lacking = len(window) == 3 and x.dtype.itemsize == 2  # on a CPU
    if not (is_lacking or any(map(any, widths))):
        return getattr(F, f"avg_pool{len(window)}d")(x, window, strides)
    # Padding does not count. A sum is divided only once, so that equal values average to theirs.
    inside = window_sums(pad(torch.ones_like(x[:1, :1]), widths, 0), window, strides)
    return (window_sums(pad(x, widths, 0), window, strides) / inside).to(x.dtype)


@spells(pool)
def _spell_pool(
    s: Speller, x: fx.Node, kind: str, window: Any, strides: Any, padding: Any
) -> str | None:
    sizes: Any = dims(x)[2:]
    if not is_float(s.node) or (isinstance(padding, str) and not _known(sizes, len(window))):
        return None
    if any(map(any, padding_widths(padding, sizes, window, strides))):
        return None
    name = f"F.{'max' if kind == 'max' else 'avg'}_pool{len(window)}d"
    return f"{name}({s(x)}{s.options(kernel_size=(window, 0), stride=(strides, 0))})"


def _max_pool(x: Tensor, window: Sizes, strides: Sizes, widths: Sequence[Sizes]) -> Tensor:
    """TensorFlow 1 starts from the lowest value, and skips NaN."""
    x = without_nan(pad(x, widths, lowest(x)) if any(map(any, widths)) else x, -math.inf)
    if not x.is_floating_point():  # which torch cannot pool on every device
        return _over_windows(torch.maximum, x, window, strides)
    y = getattr(F, f"max_pool{len(window)}d")(x, window, strides)
    if len(window) < 3:
        return y.clamp(min=torch.finfo(y.dtype).min)
    if not y.requires_grad:
        return y
    # For volumes alone, it hands the whole gradient to each value that is near the maximum.
    for axis in range(3):
        x = x.unfold(2 + axis, window[axis], strides[axis])
    is_near = (x - y[..., None, None, None]).abs() < 1e-5
    return y.detach() + torch.where(is_near, x - x.detach(), 0).sum((5, 6, 7))


def window_sums(x: Tensor, window: Sizes, strides: Sizes) -> Tensor:
    """In float32 at least, where a sum of float16 values could overflow."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return _over_windows(torch.add, x, window, strides)


def _over_windows(combine: Any, x: Tensor, window: Sizes, strides: Sizes) -> Tensor:
    for axis, (span, stride) in enumerate(zip(window, strides, strict=True), 2):
        length = x.shape[axis] - span + 1
        rows = (slice(None),) * axis
        parts = [x[(*rows, slice(start, start + length, stride))] for start in range(span)]
        x = functools.reduce(combine, parts)
    return x


@kernel(continuity=Continuity.UNBOUNDED, cost=Cost.WINDOWED)
def upfirdn(x: Tensor, taps: Tensor, up: Sizes, down: Sizes, widths: Sequence[Sizes]) -> Tensor:
    """Insert zeros, pad, convolve each channel with `taps`, and keep every `down`-th sample."""
    channels = x.shape[1]
    if max(up) == 1:
        w = taps.flip(0, 1).expand(channels, 1, -1, -1)
        return F.conv2d(pad(x, widths, 0), w, stride=tuple(down), groups=channels)
    # A transposed convolution skips the zeros, and yields every sample that can be non-zero.
    y = F.conv_transpose2d(x, taps.expand(channels, 1, -1, -1), stride=tuple(up), groups=channels)
    axes = zip(widths, taps.shape, up, strict=True)
    rest = [(before - size + 1, after - size + factor) for (before, after), size, factor in axes]
    return pad(y, rest, 0)[:, :, :: down[0], :: down[1]]


CONVOLUTIONS = (convolve, convolve_transposed)

# For spellings. Exports hold a copy of the last two, where sizes are only known at run time.


def _known(sizes: Sequence[Any], count: int) -> bool:
    return len(sizes) == count and all(type(size) is int for size in sizes)


def _spans(w: fx.Node, dilations: Any) -> list[int] | None:
    window: Any = dims(w)[2:]
    if not _known(window, len(dilations)):
        return None
    return [(size - 1) * gap + 1 for size, gap in zip(window, dilations, strict=True)]


def _groups(s: Speller, channels: Any, unknown: str, w: fx.Node) -> str:
    depth: Any = dims(w)[1:2]
    if _known([*channels, *depth], 2):
        return s.options(groups=(channels[0] // depth[0], 1))
    return f", groups={unknown} // {s(w)}.shape[1]"


def pad_same(x: Tensor, w: Tensor, strides: Sizes, dilations: Sizes) -> Tensor:
    spans = filter_spans(w, dilations)
    return pad(x, padding_widths("SAME", x.shape[2:], spans, strides), 0)


def crop_transposed(
    y: Tensor, w: Tensor, sizes: Sizes, strides: Sizes, padding: Padding, dilations: Sizes
) -> Tensor:
    """Cuts or extends the whole result of a transposed convolution to `sizes`."""
    widths = padding_widths(padding, sizes, filter_spans(w, dilations), strides)
    axes = zip(widths, sizes, y.shape[2:], strict=True)
    return pad(y, [(-start, size + start - whole) for (start, _), size, whole in axes], 0)
