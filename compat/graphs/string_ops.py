"""The ops of `tf.strings`, for graph files and programs."""

import functools
from typing import Any

import torch

from torchtfutil.compat.graphs.nodes import FLOAT
from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.kernels import string_kernels
from torchtfutil.compat.kernels.string_values import Strings, require_bytes, strings
from torchtfutil.compat.ops import arrangement, types
from torchtfutil.compat.ops.registry import REQUIRED, either, graph_op, same
from torchtfutil.compat.trace import (
    CONTEXT,
    Tensor,
    conversion,
    convert,
    emit,
    emit_like,
    emit_many,
)


def as_strings(value: Any) -> Tensor:
    return convert(value, dtypes.string)


def one_string(value: Any) -> Tensor:
    shapes.merge((x := as_strings(value)).static_shape, ())
    return x


def _is_by_character(unit: str) -> bool:
    if unit not in ("BYTE", "UTF8_CHAR"):
        raise ValueError(f"The unit must be 'BYTE' or 'UTF8_CHAR', not {unit!r}.")
    return unit == "UTF8_CHAR"


def join(inputs: Any, separator: Any = "", name: str | None = None) -> Tensor:
    parts = [as_strings(each) for each in inputs]
    shape = functools.reduce(shapes.broadcast, (x.static_shape for x in parts))
    args = (string_kernels.join, parts, one_string(separator))
    return emit("StringJoin", *args, shape=shape, dtype=dtypes.string, name=name)


@graph_op("StringJoin")
def join_node(*inputs: Tensor, separator: str = "") -> Tensor:
    if not inputs:
        raise ValueError("it has nothing to join")
    return join(inputs, separator)


def reduce_join(
    inputs: Any,
    axis: Any = None,
    keep_dims: Any = None,
    separator: Any = "",
    name: str | None = None,
    reduction_indices: Any = None,
    keepdims: Any = None,
) -> Tensor:
    x, axis = as_strings(inputs), either(axis, reduction_indices)
    axes = conversion.as_axes(range(x.rank)[::-1] if axis is None else axis, x.rank)
    shape = tuple(1 if index in axes else size for index, size in enumerate(x.dims))
    args = (string_kernels.join_axes, x, axes, one_string(separator))
    x = emit_like("ReduceJoin", *args, shape=shape)
    is_kept = either(keepdims, keep_dims) or not axes
    return types.identity(x if is_kept else arrangement.squeeze(x, axes), name)


@graph_op("AsString")
def as_string(
    input: Any,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: str = "",
    name: str | None = None,
) -> Tensor:
    x = convert(input)
    if x.dtype is dtypes.string and width < 0:
        return types.identity(x, name)
    if x.dtype is dtypes.string or x.dtype.is_complex:
        raise TypeError(f"tf.as_string cannot take {x.dtype.name}.")
    is_for_floats = scientific or shortest or precision >= 0
    if (
        (is_for_floats and not x.dtype.is_floating)
        or (scientific and shortest)
        or fill not in " 0+-#"
    ):
        raise ValueError(f"These options of tf.as_string do not fit each other or {x.dtype.name}.")
    letter = "d" if x.dtype.is_integer else "e" if scientific else "g" if shortest else "f"
    form = (
        f"%{fill}{width if width >= 0 else ''}{f'.{precision}' if precision >= 0 else ''}{letter}"
    )
    return emit_like("AsString", string_kernels.as_string, x, form, dtype=dtypes.string, name=name)


def to_number(
    string_tensor: Any = None,
    out_type: Any = dtypes.float32,
    name: str | None = None,
    input: Any = None,
) -> Tensor:
    x, dtype = as_strings(either(input, string_tensor)), dtypes.as_dtype(out_type)
    if dtype not in (dtypes.float32, dtypes.float64, dtypes.int32, dtypes.int64):
        raise TypeError(f"A string cannot be read as {dtype.name}.")
    args = (string_kernels.to_number, CONTEXT, x, dtype.name)
    return emit("StringToNumber", *args, shape=x.static_shape, dtype=dtype, name=name)


@graph_op("Substr")
def substr(input: Any, pos: Any, len: Any, name: str | None = None, unit: str = "BYTE") -> Tensor:
    parts = as_strings(input), conversion.as_indices(pos), conversion.as_indices(len)
    shape = functools.reduce(shapes.broadcast, (x.static_shape for x in parts))
    args = (string_kernels.substr, *parts, _is_by_character(unit))
    return emit_like("Substr", *args, shape=shape, name=name)


@graph_op("StringLength")
def length(input: Any, name: str | None = None, unit: str = "BYTE") -> Tensor:
    x = as_strings(input)
    args = (string_kernels.length, CONTEXT, x, _is_by_character(unit))
    return emit("StringLength", *args, shape=x.static_shape, dtype=dtypes.int32, name=name)


@graph_op("StringStrip")
def strip(input: Any, name: str | None = None) -> Tensor:
    return emit_like("StringStrip", string_kernels.strip, as_strings(input), name=name)


def _in_case(kind: str, x: Any, encoding: str, name: str | None) -> Tensor:
    if encoding not in ("", "utf-8"):
        raise ValueError(f"The encoding must be '' or 'utf-8', not {encoding!r}.")
    args = (string_kernels.change_case, as_strings(x), kind == "Upper", bool(encoding))
    return emit_like(f"String{kind}", *args, name=name)


@graph_op("StringLower")
def lower(input: Any, encoding: str = "", name: str | None = None) -> Tensor:
    return _in_case("Lower", input, encoding, name)


@graph_op("StringUpper")
def upper(input: Any, encoding: str = "", name: str | None = None) -> Tensor:
    return _in_case("Upper", input, encoding, name)


@graph_op("RegexReplace")
def regex_replace(
    input: Any, pattern: Any, rewrite: Any, replace_global: bool = True, name: str | None = None
) -> Tensor:
    args = (as_strings(input), one_string(pattern), one_string(rewrite), bool(replace_global))
    return emit_like("StaticRegexReplace", string_kernels.regex_replace, *args, name=name)


@graph_op("RegexFullMatch")
def regex_full_match(input: Any, pattern: Any, name: str | None = None) -> Tensor:
    x = as_strings(input)
    args = (string_kernels.regex_full_match, CONTEXT, x, one_string(pattern))
    return emit("StaticRegexFullMatch", *args, shape=x.static_shape, dtype=dtypes.bool_, name=name)


same("ReduceJoin", reduce_join, keep_dims=False, separator="")
same("StringToNumber", to_number, out_type=FLOAT)
same("StaticRegexReplace", regex_replace, pattern=REQUIRED, rewrite=REQUIRED, replace_global=True)
same("StaticRegexFullMatch", regex_full_match, pattern=REQUIRED)


def sparse_kinds(rank: int, dtype: dtypes.DType) -> list[tuple[shapes.Shape, dtypes.DType]]:
    return [((None, rank), dtypes.int64), ((None,), dtype), ((rank,), dtypes.int64)]


def row_coordinates(lengths: list[int], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the dense shape of rows that have these lengths."""
    longest = max(lengths, default=0)
    require_bytes(len(lengths) * longest, "a sparse tensor")
    inside = torch.arange(longest) < torch.tensor(lengths, dtype=torch.int64)[:, None]
    return inside.nonzero().to(device), torch.tensor([len(lengths), longest], device=device)


def _pieces(context: Context, x: Strings, separator: Strings, is_set: bool, option: int) -> Any:
    if x.ndim != 1:
        raise ValueError(f"only a vector of strings can be split, not {list(x.shape)}")
    # A piece, with its indices, takes about 100 bytes. Without a separator, each byte can be one.
    marks = separator.item()
    most = sum(len(text) - len(text.translate(None, marks)) for text in x.array.flat)
    require_bytes(100 * (most if marks else x.nbytes))
    divide = string_kernels.split_at_any if is_set else string_kernels.split_at
    rows = [divide(text, separator.item(), option) for text in x.tolist()]
    indices, sizes = row_coordinates(list(map(len, rows)), context.device)
    return indices, strings([piece for row in rows for piece in row]), sizes


def split(x: Any, separator: Any, is_set: bool, option: int, *, name: str | None = None) -> Any:
    """The three parts of a sparse tensor."""
    args = (_pieces, CONTEXT, as_strings(x), one_string(separator), is_set, option)
    return emit_many("StringSplit", *args, results=sparse_kinds(2, dtypes.string), name=name)


@graph_op("StringSplit")
def split_at_any(x: Tensor, separators: Tensor, *, skip_empty: bool = True) -> Any:
    return split(x, separators, True, skip_empty)


@graph_op("StringSplitV2")
def split_at(x: Tensor, separator: Tensor, *, maxsplit: int = -1) -> Any:
    return split(x, separator, False, maxsplit)
