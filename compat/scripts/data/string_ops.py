"""`tf.string` and `tf.strings`."""

import functools
from collections.abc import Callable
from typing import Any

from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.kernels import string_kernels
from torchtfutil.compat.kernels.string_values import Strings, strings
from torchtfutil.compat.ops import arrangement, types
from torchtfutil.compat.ops.registry import either
from torchtfutil.compat.scripts.data.sparse_tensors import (
    SparseTensor,
    row_coordinates,
    sparse_kinds,
)
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.program_names import offer, program
from torchtfutil.compat.trace import (
    CONTEXT,
    Tensor,
    conversion,
    convert,
    emit,
    emit_like,
    emit_many,
)

program("string", "dtypes.string")(dtypes.string)


def program_op(packages: str, *names: str) -> Callable[[Callable[..., Any]], Any]:
    return lambda function: offer(packages, *names)(entry_point(function))


_op = functools.partial(program_op, "tensorflow")


def as_strings(value: Any) -> Tensor:
    return convert(value, dtypes.string)


def one_string(value: Any) -> Tensor:
    shapes.merge((x := as_strings(value)).static_shape, ())
    return x


def _is_by_character(unit: str) -> bool:
    if unit not in ("BYTE", "UTF8_CHAR"):
        raise ValueError(f"The unit must be 'BYTE' or 'UTF8_CHAR', not {unit!r}.")
    return unit == "UTF8_CHAR"


@_op("string_join", "strings.join")
def join(inputs: Any, separator: Any = "", name: str | None = None) -> Tensor:
    parts = [as_strings(each) for each in inputs]
    shape = functools.reduce(shapes.broadcast, (x.static_shape for x in parts))
    args = (string_kernels.join, parts, one_string(separator))
    return emit("StringJoin", *args, shape=shape, dtype=dtypes.string, name=name)


@_op("reduce_join", "strings.reduce_join")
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


@_op("as_string", "dtypes.as_string", "strings.as_string")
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


@_op("string_to_number", "strings.to_number")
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


@_op("substr", "strings.substr")
def substr(input: Any, pos: Any, len: Any, name: str | None = None, unit: str = "BYTE") -> Tensor:
    parts = as_strings(input), conversion.as_indices(pos), conversion.as_indices(len)
    shape = functools.reduce(shapes.broadcast, (x.static_shape for x in parts))
    args = (string_kernels.substr, *parts, _is_by_character(unit))
    return emit_like("Substr", *args, shape=shape, name=name)


@_op("strings.length")
def length(input: Any, name: str | None = None, unit: str = "BYTE") -> Tensor:
    x = as_strings(input)
    args = (string_kernels.length, CONTEXT, x, _is_by_character(unit))
    return emit("StringLength", *args, shape=x.static_shape, dtype=dtypes.int32, name=name)


@_op("string_strip", "strings.strip")
def strip(input: Any, name: str | None = None) -> Tensor:
    return emit_like("StringStrip", string_kernels.strip, as_strings(input), name=name)


def _register_case(kind: str) -> None:
    @_op(f"strings.{kind}")
    def change(input: Any, encoding: str = "", name: str | None = None) -> Tensor:
        if encoding not in ("", "utf-8"):
            raise ValueError(f"The encoding must be '' or 'utf-8', not {encoding!r}.")
        args = (string_kernels.change_case, as_strings(input), kind == "upper", bool(encoding))
        return emit_like(f"String{kind.title()}", *args, name=name)


_register_case("lower")
_register_case("upper")


@_op("regex_replace", "strings.regex_replace")
def regex_replace(
    input: Any, pattern: Any, rewrite: Any, replace_global: bool = True, name: str | None = None
) -> Tensor:
    args = (as_strings(input), one_string(pattern), one_string(rewrite), bool(replace_global))
    return emit_like("StaticRegexReplace", string_kernels.regex_replace, *args, name=name)


@_op("strings.regex_full_match")
def regex_full_match(input: Any, pattern: Any, name: str | None = None) -> Tensor:
    x = as_strings(input)
    args = (string_kernels.regex_full_match, CONTEXT, x, one_string(pattern))
    return emit("StaticRegexFullMatch", *args, shape=x.static_shape, dtype=dtypes.bool_, name=name)


def _pieces(context: Context, x: Strings, separator: Strings, is_set: bool, option: int) -> Any:
    if x.ndim != 1:
        raise ValueError(f"only a vector of strings can be split, not {list(x.shape)}")
    split = string_kernels.split_at_any if is_set else string_kernels.split_at
    rows = [split(text, separator.item(), option) for text in x.tolist()]
    indices, sizes = row_coordinates(list(map(len, rows)), context.device)
    return indices, strings([piece for row in rows for piece in row]), sizes


def _split(x: Any, separator: Any, *args: Any, result_type: str, name: str | None) -> SparseTensor:
    if result_type != "SparseTensor":
        supervisor.unsupported(f"a split with the result_type {result_type!r}")
    args = (_pieces, CONTEXT, as_strings(x), one_string(separator), *args)
    kinds = sparse_kinds(2, dtypes.string)
    return SparseTensor(*emit_many("StringSplit", *args, results=kinds, name=name))


@_op()
def string_split(
    source: Any,
    sep: Any = None,
    skip_empty: bool = True,
    delimiter: Any = None,
    result_type: str = "SparseTensor",
    name: str | None = None,
) -> SparseTensor:
    separator = " " if (given := either(sep, delimiter)) is None else given
    args = (source, separator, True, bool(skip_empty))
    return _split(*args, result_type=result_type, name=name)


@_op("strings.split")
def split(
    input: Any = None,
    sep: Any = None,
    maxsplit: int = -1,
    result_type: str = "SparseTensor",
    source: Any = None,
    name: str | None = None,
) -> SparseTensor:
    x = as_strings(either(input, source))
    args = (x[None] if x.static_shape == () else x, "" if sep is None else sep, False, maxsplit)
    return _split(*args, result_type=result_type, name=name)
