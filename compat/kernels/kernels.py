"""The run-time primitives that ops lower to, where torch has no function that fits as it is."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtfutil.base.errors import Error
from torchtfutil.compat.ir.blocks import Block, Constant, Context

Sizes = Sequence[int]
Padding = str | Sequence[Sizes]  # "SAME", or (before, after) for each spatial axis


class IndivisibleBatch(ValueError):
    def __init__(self, shape: Sizes, sizes: Sizes, multiple: int) -> None:
        super().__init__(f"{list(shape)} cannot be reshaped to {list(sizes)}")
        self.rows, self.multiple = shape[0], multiple


# Values


def identity(x: Tensor) -> Tensor:
    return x


def constant(context: Context, value: Constant) -> Tensor:
    return value.on(context)


def size_of(x: Tensor, axis: int) -> int:
    return x.shape[axis]


def pack_sizes(context: Context, sizes: Any, dtype: torch.dtype) -> Tensor:
    return torch.tensor(sizes, dtype=dtype, device=context.device)


def unpack_sizes(x: Tensor) -> list[int]:
    return x.reshape(-1).tolist()


def cast(context: Context, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(context.compute_dtype(dtype))


def rounded_to_half(x: Tensor) -> Tensor:
    return x.half().to(x.dtype)


def fill(context: Context, sizes: Sizes, value: Any, dtype: torch.dtype) -> Tensor:
    return torch.full(sizes, value, dtype=context.compute_dtype(dtype), device=context.device)


def arange(context: Context, start: Any, limit: Any, delta: Any, dtype: torch.dtype) -> Tensor:
    return torch.arange(start, limit, delta, device=context.device).to(context.compute_dtype(dtype))


def random(context: Context, kind: str, sizes: Sizes, dtype: torch.dtype) -> Tensor:
    x = torch.empty(sizes, dtype=context.compute_dtype(dtype), device=context.device)
    if kind == "truncated_normal":
        return torch.nn.init.trunc_normal_(x)  # within two standard deviations, as in TensorFlow
    return x.normal_() if kind == "normal" else x.uniform_()


def random_integers(sizes: Sizes, low: Tensor, high: Tensor) -> Tensor:
    draws = torch.randint(2**62, tuple(sizes), device=low.device)
    return (draws % (high.long() - low.long()) + low).to(low.dtype)


def orthogonal(context: Context, rows: int, columns: int) -> Tensor:
    return torch.nn.init.orthogonal_(torch.empty(rows, columns, device=context.device))


# Variables


def read_variable(context: Context, path: Sequence[str], name: str) -> Tensor:
    store = context.owner(path)
    variable = store.variable(name)
    # Autograd may keep what is read, and a later assignment must not change that.
    copy = name in store.assigned_names or (torch.is_grad_enabled() and not variable.requires_grad)
    dtype = context.compute_dtype(store.declared_dtypes[name].torch)
    return variable.to(dtype, copy=copy)


def assign_variable(context: Context, path: Sequence[str], name: str, value: Tensor) -> Tensor:
    variable = context.owner(path).variable(name)
    if value.shape != variable.shape:
        raise ValueError(f"cannot assign {list(value.shape)} to {name} {list(variable.shape)}")
    with torch.no_grad():
        variable.copy_(value)
    return value.detach()


# Control flow


def cond(context: Context, pred: Tensor, then: Block, other: Block, *operands: Any) -> Any:
    return (then if pred else other)(context, *operands)


def call_component(
    context: Context, path: Sequence[str], label: str, block: Block, *inputs: Tensor
) -> Any:
    return block(context.inside(path, label), *inputs)


def custom_gradient(
    context: Context, gradient: Block | str, outputs: Any, inputs: Any, captured: Any
) -> Any:
    """`gradient` maps the outputs' gradients and `captured` to the inputs', or says why not."""
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        return tuple(y.detach() for y in outputs)
    plan = (Context(context.store, context.device), gradient, outputs, len(inputs))
    return _CustomGradient.apply(plan, *inputs, *captured)


class _CustomGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Any, *values: Any) -> Any:
        ctx.context, ctx.gradient, outputs, count = plan
        captured, device = values[count:], ctx.context.device.type
        # What was captured has autocast's types, so the gradient must run under it too.
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        # Saved with their history, so that the gradient can be differentiated in turn.
        ctx.save_for_backward(*(each if torch.is_tensor(each) else None for each in captured))
        ctx.sizes = [None if torch.is_tensor(each) else each for each in captured]
        return tuple(y.detach() for y in outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> Any:
        if isinstance(ctx.gradient, str):
            raise Error(ctx.gradient)
        pairs = zip(ctx.saved_tensors, ctx.sizes, strict=True)
        captured = [size if tensor is None else tensor for tensor, size in pairs]
        with torch.autocast(*ctx.autocast):
            gradients = ctx.gradient(ctx.context, *output_gradients, *captured)
        return None, *gradients, *[None] * len(captured)


# Arithmetic


def maximum(x: Tensor, y: Tensor) -> Tensor:
    """As in TensorFlow 1, `x` wins a tie, with its gradient, and wins if either is NaN."""
    if torch.is_grad_enabled() and (x.requires_grad or y.requires_grad):
        return torch.where(x < y, y, x)
    return torch.maximum(x, without_nan(y, -math.inf))  # many times faster


def minimum(x: Tensor, y: Tensor) -> Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or y.requires_grad):
        return torch.where(x > y, y, x)
    return torch.minimum(x, without_nan(y, math.inf))


def without_nan(x: Tensor, value: float) -> Tensor:
    return x.nan_to_num(value, math.inf, -math.inf) if x.is_floating_point() else x


def mean(x: Tensor, axes: Sizes, keepdims: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(tuple(axes), keepdims)
    count = math.prod(x.shape[axis] for axis in axes)
    return x.sum(tuple(axes), keepdims).div(max(count, 1), rounding_mode="trunc")


def product(x: Tensor, axes: Sizes, keepdims: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keepdims)
    return x


# Arrangement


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


def slice_backwards(x: Tensor, axis: int, window: slice) -> Tensor:
    """torch has no negative steps."""
    kept = range(x.shape[axis])[window][::-1]
    forwards = slice(kept.start, kept.stop, kept.step) if kept else slice(0)
    return x[(slice(None),) * axis + (forwards,)].flip(axis)


def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    """A length of -1 takes the rest."""
    if start < 0:  # torch would count from the end
        raise ValueError(f"a slice cannot begin at {start}")
    return x.narrow(axis, start, x.shape[axis] - start if length == -1 else length)


def split(x: Tensor, parts: int | Sizes, axis: int) -> tuple[Tensor, ...]:
    size = x.shape[axis]
    if isinstance(parts, int):
        parts = [size // parts] * parts
    rest = size - sum(part for part in parts if part >= 0)
    return x.split([rest if part < 0 else part for part in parts], axis)


def checked_width(width: int, least: int) -> int:
    if not torch.compiler.is_compiling() and width < least:
        raise ValueError(f"a padding cannot have the width {width}")
    return width


def pad(x: Tensor, widths: Sequence[Sizes], value: Any) -> Tensor:
    """`widths` belong to the last axes. A negative width crops."""
    return F.pad(x, [width for pair in reversed(widths) for width in pair], value=value)


def mirror_pad(x: Tensor, widths: Sequence[Sizes], skips_edge: bool) -> Tensor:
    for axis, (before, after) in enumerate(widths):
        if before or after:
            head = x.narrow(axis, int(skips_edge), before)
            tail = x.narrow(axis, x.shape[axis] - after - skips_edge, after)
            x = torch.cat([head.flip(axis), x, tail.flip(axis)], axis)
    return x


# Windows. Data is channels-first, and weights have torch's layout.


def same_padding(size: int, span: int, stride: int) -> tuple[int, int]:
    """An odd total puts the extra sample at the end."""
    total = max((-(-size // stride) - 1) * stride + span - size, 0)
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


def pool(x: Tensor, kind: str, window: Sizes, strides: Sizes, padding: Padding) -> Tensor:
    widths = padding_widths(padding, x.shape[2:], window, strides)
    if kind == "max":
        return _max_pool(x, window, strides, widths)
    if not any(map(any, widths)):
        return getattr(F, f"avg_pool{len(window)}d")(x, window, strides)
    # Padding does not count. A sum is divided only once, so that equal values average to theirs.
    inside = window_sums(pad(torch.ones_like(x[:1, :1]), widths, 0), window, strides)
    return (window_sums(pad(x, widths, 0), window, strides) / inside).to(x.dtype)


def _max_pool(x: Tensor, window: Sizes, strides: Sizes, widths: Sequence[Sizes]) -> Tensor:
    """TensorFlow 1 starts from the lowest value, and skips NaN."""
    is_volume, is_float = len(window) == 3, x.is_floating_point()
    lowest = -math.inf if is_float else torch.iinfo(x.dtype).min
    x = without_nan(pad(x, widths, lowest) if any(map(any, widths)) else x, lowest)
    y = getattr(F, f"max_pool{len(window)}d")(x, window, strides)
    if not is_volume:
        return y.clamp(min=torch.finfo(y.dtype).min) if is_float else y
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
    for axis, (span, stride) in enumerate(zip(window, strides, strict=True), 2):
        length = x.shape[axis] - span + 1
        rows = (slice(None),) * axis
        parts = [x[(*rows, slice(start, start + length, stride))] for start in range(span)]
        x = sum(parts[1:], parts[0])
    return x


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
