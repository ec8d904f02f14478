"""Each operation as the expression that someone writing torch would use."""

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from torchtfutil.compat.codegen import free_sizes
from torchtfutil.compat.codegen.callees import Functions, NotPortable, literal
from torchtfutil.compat.codegen.standalone import stored
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.kernels import (
    array_kernels,
    autograd_kernels,
    control_kernels,
    kernels,
    math_kernels,
)
from torchtfutil.compat.kernels.tuned import enlargement
from torchtfutil.compat.passes import edits
from torchtfutil.compat.passes.edits import dims

_INFIX: dict[Any, str] = {
    torch.add: "+",
    torch.sub: "-",
    torch.mul: "*",
    torch.div: "/",
    torch.matmul: "@",
    torch.eq: "==",
    torch.ne: "!=",
    torch.lt: "<",
    torch.le: "<=",
    torch.gt: ">",
    torch.ge: ">=",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
}
_METHODS = (torch.square, torch.transpose, torch.unsqueeze, torch.narrow, torch.detach, torch.flip)
_CONTROL_FLOW = {
    kernels.cond: "a branch that assigns variables",
    control_kernels.while_loop: "tf.while_loop",
    control_kernels.scan: "tf.map_fn or tf.scan",
    control_kernels.new_array: "tf.TensorArray",
    autograd_kernels.watch: "tf.gradients",
}
_spellings: dict[Any, Callable[..., str | None]] = {}


def _spells(*targets: Any) -> Callable[[Any], Any]:
    """A spelling that returns None leaves its call to the function itself."""

    def register(spelling: Any) -> Any:
        _spellings.update(dict.fromkeys(targets, spelling))
        return spelling

    return register


class Speller:
    """In its expressions, `_7` stands for the value of `nodes["_7"]`."""

    def __init__(self, graph: fx.Graph, first_input: fx.Node) -> None:
        self.nodes = {f"_{index}": node for index, node in enumerate(graph.nodes)}
        self.keys = {node: key for key, node in self.nodes.items()}
        self.functions, self._first_input = Functions(), first_input
        self.node = first_input

    def expression(self, node: fx.Node) -> ast.expr:
        self.node, target = node, node.target
        if any(edits.blocks_of(node)) or target in _CONTROL_FLOW:
            held = [edits.attribute_of(x) for x in node.all_input_nodes if x.op == "get_attr"]
            known = (
                _CONTROL_FLOW[x] for x in [target, *held] if callable(x) and x in _CONTROL_FLOW
            )
            raise NotPortable(next(known, "control flow"))
        text = _spellings[target](self, *node.args) if target in _spellings else None
        return ast.parse(text or self.call(target, *node.args), mode="eval").body

    def __call__(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            if value is edits.context_of(value.graph):
                raise NotPortable(getattr(self.node.target, "__name__", "an operation"))
            if value.op == "get_attr" and not stored(value):
                return self.functions.text(edits.attribute_of(value))
            return self.keys[value]
        if isinstance(value, list | tuple):
            return f"({''.join(f'{self(each)}, ' for each in value)})"
        if isinstance(value, slice):
            return f"slice({self.spread([value.start, value.stop, value.step])})"
        if type(value) is float and self._is_single_precision():
            with np.errstate(over="ignore"):
                if float(single := np.float32(value)) == value:
                    value = float(str(single))  # 0.2, and not 0.20000000298023224
        return literal(value)

    def _is_single_precision(self) -> bool:
        types = {each.meta.get("dtype") for each in (self.node, *self.node.all_input_nodes)}
        return dtypes.float32 in types and types.isdisjoint({dtypes.float64, dtypes.complex128})

    def spread(self, values: Sequence[Any]) -> str:
        return ", ".join(map(self, values)) or "()"

    def call(self, function: Any, *args: Any) -> str:
        return f"{self.functions.name(function)}({', '.join(map(self, args))})"

    def made_like(self, dtype: torch.dtype, sizes: Any = ()) -> str:
        """The arguments that place a new tensor."""
        measured = [each for each in sizes if edits.calls(each, kernels.size_of)]
        near = measured[0].args[0] if measured else self._first_input
        dtype = _computed(dtype)
        return f"device={self(near)}.device" + f", dtype={dtype}" * (dtype != torch.float32)


def _computed(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 else dtype


def _number(value: Any) -> Any:
    """The value, or the number in it if it is a scalar constant."""
    held = stored(value)
    is_scalar = held and held.value.ndim == 0 and not (held.is_variable or held.value.is_complex())
    return held.value.item() if held and is_scalar else value


# Arithmetic


@_spells(*_INFIX)
def _infix(s: Speller, a: Any, b: Any) -> str:
    if stored(a) is None or _number(a) is a:
        b = _number(b)
    elif isinstance(b, fx.Node):
        a = _number(a)
    return f"{s(a)} {_INFIX[s.node.target]} {s(b)}"


@_spells(*_METHODS)
def _method(s: Speller, x: fx.Node, *args: Any) -> str:
    return f"{s(x)}.{s.node.target.__name__}({', '.join(map(s, args))})"  # type: ignore[union-attr]


@_spells(math_kernels.sqrt, math_kernels.rsqrt, math_kernels.reciprocal)
def _without_hook(s: Speller, x: fx.Node) -> str:
    return f"torch.{s.node.target.__name__}({s(x)})"  # type: ignore[union-attr]


@_spells(min, max)
def _extreme_size(s: Speller, a: Any, b: Any) -> str:
    return s.call(torch.sym_min if s.node.target is min else torch.sym_max, a, b)


@_spells(kernels.maximum, kernels.minimum)
def _extreme(s: Speller, a: Any, b: Any) -> str:
    is_maximum = s.node.target is kernels.maximum
    if _number(b) is not b:
        return f"{s(a)}.clamp({'min' if is_maximum else 'max'}={s(_number(b))})"
    return f"torch.where({s(a)} {'<' if is_maximum else '>'} {s(b)}, {s(b)}, {s(a)})"


@_spells(kernels.mean, torch.sum)
def _reduce(s: Speller, x: fx.Node, axes: Any, keepdims: bool = False) -> str | None:
    name = "mean" if s.node.target is kernels.mean else "sum"
    if name == "mean" and not edits.is_float(s.node):
        return None
    return f"{s(x)}.{name}({s(axes[0] if len(axes) == 1 else axes)}{', keepdim=True' * keepdims})"


# Making tensors


@_spells(kernels.cast)
def _cast(s: Speller, context: Any, x: fx.Node, dtype: torch.dtype) -> str:
    return f"{s(x)}.to({_computed(dtype)})"


@_spells(kernels.fill)
def _fill(s: Speller, context: Any, sizes: Any, value: Any, dtype: torch.dtype) -> str:
    value = float(value) if dtype.is_floating_point else value
    return f"torch.full({s(sizes)}, {s(value)}, {s.made_like(dtype, sizes)})"


@_spells(kernels.arange)
def _arange(s: Speller, context: Any, start: Any, limit: Any, step: Any, dtype: Any) -> str:
    place = s.made_like(torch.float32, [limit])
    return f"torch.arange({s.spread([start, limit, step])}, {place}).to({_computed(dtype)})"


@_spells(array_kernels.progression)
def _progression(s: Speller, first: fx.Node, step: fx.Node, count: Any) -> str:
    return f"{s(first)} + {s(step)} * torch.arange({s(count)}, device={s(first)}.device)"


@_spells(kernels.pack_sizes)
def _pack(s: Speller, context: Any, sizes: Any, dtype: torch.dtype) -> str:
    listed = sizes if isinstance(sizes, tuple) else [sizes]
    # torch.tensor would fix the batch size in a traced program.
    parts = [f"torch.full((), {s(size)}, {s.made_like(dtype, listed)})" for size in listed]
    return f"torch.stack([{', '.join(parts)}])" if sizes is listed else parts[0]


@_spells(kernels.random)
def _random(s: Speller, context: Any, kind: str, sizes: Any, dtype: torch.dtype) -> str:
    arguments = f"{s(sizes)}, {s.made_like(dtype, sizes)}"
    if kind == "truncated_normal":
        return f"torch.nn.init.trunc_normal_(torch.empty({arguments}))"
    return f"torch.{'randn' if kind == 'normal' else 'rand'}({arguments})"


# Arrangement


@_spells(kernels.size_of)
def _size(s: Speller, x: fx.Node, axis: int) -> str:
    return f"{s(x)}.shape[{axis:d}]"


@_spells(kernels.reshape)
def _reshape(s: Speller, x: fx.Node, sizes: Any) -> str:
    sizes = [0 if size == -1 else size for size in sizes] if 0 in sizes else sizes
    return f"{s(x)}.reshape({s.spread(sizes)})"


@_spells(torch.permute, torch.tile)
def _per_axis(s: Speller, x: fx.Node, values: Any) -> str:
    is_repeat = s.node.target is torch.tile and len(values) == len(dims(x))
    name = "repeat" if is_repeat else s.node.target.__name__  # type: ignore[union-attr]
    return f"{s(x)}.{name}({s.spread(values)})"


@_spells(operator.getitem)
def _index(s: Speller, x: fx.Node, key: Any) -> str:
    def entry(each: Any) -> str:
        if not isinstance(each, slice):
            return s(each)
        bounds = (each.start, each.stop, each.step)
        return ":".join("" if bound is None else s(bound) for bound in bounds)

    entries = list(key) if isinstance(key, tuple) else [key]
    while len(entries) > 1 and entries[-1] == slice(None) and ... not in entries:
        entries.pop()
    return f"{s(x)}[{', '.join(map(entry, entries)) or '()'}]"


@_spells(kernels.narrow)
def _narrow(s: Speller, x: fx.Node, axis: int, start: Any, length: Any) -> str:
    if not isinstance(length, fx.Node):
        return _method(s, x, axis, start, length)
    # A traced program cannot branch on whether the length is -1.
    more = f"torch.sym_max(-{s(length)}, 0) * ({s(x)}.shape[{axis:d}] - {s(start)} + 1)"
    return f"{s(x)}.narrow({axis:d}, {s(start)}, {s(length)} + {more})"


@_spells(kernels.slice_backwards)
def _backwards(s: Speller, x: fx.Node, axis: int, window: slice) -> str | None:
    return f"{s(x)}.flip({axis:d})" if window == slice(None, None, -1) else None


@_spells(kernels.checked_width)
def _width(s: Speller, width: Any, least: int) -> str:
    return s(width)


@_spells(kernels.pad)
def _pad(s: Speller, x: Any, widths: Any, value: Any = 0) -> str:
    pairs = list(widths)
    while len(pairs) > 1 and tuple(pairs[0]) == (0, 0):
        del pairs[0]
    flat = s([width for pair in reversed(pairs) for width in pair])
    return (
        f"F.pad({x if isinstance(x, str) else s(x)}, {flat}{f', value={s(value)}' * (value != 0)})"
    )


@_spells(enlargement.enlarge)
def _enlarge(s: Speller, x: fx.Node, factors: Any) -> str:
    return f"F.interpolate({s(x)}{_options(s, scale_factor=(tuple(map(float, factors)), 1))})"


# Windows


def _options(s: Speller, **options: tuple[Any, int]) -> str:
    """Keywords from (value, default), with one number where all axes agree."""
    text = ""
    for name, (value, default) in options.items():
        value = value[0] if isinstance(value, list | tuple) and len(set(value)) == 1 else value
        text += f", {name}={s(value)}" * (value != default)
    return text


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
        return _options(s, groups=(channels[0] // depth[0], 1))
    return f", groups={unknown} // {s(w)}.shape[1]"


@_spells(kernels.convolve)
def _convolve(s: Speller, x: fx.Node, w: fx.Node, strides: Any, padding: Any, gaps: Any) -> str:
    rank, spans, even = len(strides), _spans(w, gaps), [0]
    sizes: Any = [1] * rank if max(strides) == 1 else dims(x)[2:]  # any size gives the same
    if isinstance(padding, str) and not (spans and _known(sizes, rank)):
        padded = s.call(free_sizes.pad_same, x, w, strides, gaps)
    else:
        widths = kernels.padding_widths(padding, sizes, spans or (), strides)
        if all(before == after for before, after in widths):
            padded, even = s(x), [before for before, _ in widths]
        else:
            padded = _pad(s, x, widths)
    options = _options(s, stride=(strides, 1), padding=(even, 0), dilation=(gaps, 1))
    groups = _groups(s, dims(x)[1:2], f"{s(x)}.shape[1]", w)
    return f"F.conv{rank}d({padded}, {s(w)}{options}{groups})"


@_spells(kernels.convolve_transposed)
def _convolve_transposed(
    s: Speller, x: fx.Node, w: fx.Node, shape: Any, strides: Any, padding: Any, gaps: Any
) -> str:
    def call(**more: Any) -> str:
        options = _options(s, stride=(strides, 1), **more, dilation=(gaps, 1))
        groups = _groups(s, shape[1:2], s(shape[1]), w)
        return f"F.conv_transpose{len(strides)}d({s(x)}, {s(w)}{options}{groups})"

    sizes, spans = shape[2:], _spans(w, gaps)
    if not (spans and _known(sizes, len(strides))):
        crop = s.functions.name(free_sizes.crop_transposed)
        return f"{crop}({call()}, {s.spread([w, sizes, strides, padding, gaps])})"
    widths = kernels.padding_widths(padding, sizes, spans, strides)
    even, spare, crops = kernels.transposed_padding(sizes, widths, spans, strides)
    y = call(padding=(even, 0), output_padding=(spare, 0))
    return _pad(s, y, crops) if any(map(any, crops)) else y


@_spells(kernels.pool)
def _pool(s: Speller, x: fx.Node, kind: str, window: Any, strides: Any, padding: Any) -> str | None:
    sizes: Any = dims(x)[2:]
    if isinstance(padding, str) and not _known(sizes, len(window)):
        return None
    if any(map(any, kernels.padding_widths(padding, sizes, window, strides))):
        return None
    name = f"F.{'max' if kind == 'max' else 'avg'}_pool{len(window)}d"
    return f"{name}({s(x)}{_options(s, kernel_size=(window, 0), stride=(strides, 0))})"
