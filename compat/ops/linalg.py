"""Contractions, norms and diagonals."""

import math
import string
from typing import Any

import torch

from torchtfutil.compat.ir import shapes, supervisor
from torchtfutil.compat.kernels import diagonal_kernels, linalg_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, decompositions, types
from torchtfutil.compat.ops.reductions import reduce_max, reduce_sum
from torchtfutil.compat.ops.registry import either, tf
from torchtfutil.compat.trace import Tensor, conversion, convert, convert_alike, emit, emit_like
from torchtfutil.compat.trace.conversion import as_axes, as_int, as_ints, as_size


@tf("einsum", "linalg.einsum")
def einsum(equation: str, *inputs: Any, name: str | None = None, optimize: Any = None) -> Tensor:
    parts, equation = convert_alike(*inputs), "".join(equation.split())
    shape = _einsum_shape(equation, [x.dims for x in parts])
    y = emit("einsum", torch.einsum, equation, *parts, shape=shape, dtype=parts[0].dtype, name=name)
    return types.retyped(y, y.dtype) if y.dtype.is_integer else y  # torch widens integer sums


def _einsum_shape(equation: str, inputs: list[shapes.Dims]) -> shapes.Dims:
    left, arrow, result = equation.replace("...", "*").partition("->")
    terms, sizes = left.split(","), dict[str, shapes.Dims]()
    if len(terms) != len(inputs) or set(left + result) - set(f"{string.ascii_letters},*"):
        raise ValueError(f"{equation!r} is no equation for {len(inputs)} inputs")
    for term, dims in zip(terms, inputs, strict=True):
        spare, rest = len(dims) - len(term.replace("*", "")), list(dims)
        if spare < 0 or (spare and "*" not in term) or term.count("*") > 1:
            raise ValueError(f"{term!r} does not fit a tensor of rank {len(dims)}")
        for label in term:
            count, join = (spare, shapes.broadcast) if label == "*" else (1, shapes.merge)
            own, rest = tuple(rest[:count]), rest[count:]
            sizes[label] = shapes.known_rank(join(sizes.get(label, own), own))
    if not arrow:
        result = "".join(sorted(k for k in sizes if k == "*" or left.count(k) == 1))
    if unknown := set(result) - set(sizes) - {"*"}:
        raise ValueError(f"{equation!r} has {min(unknown)} only in its result")
    return tuple(size for label in result for size in sizes.get(label, ()))


@tf("tensordot", "linalg.tensordot")
def tensordot(a: Any, b: Any, axes: Any, name: str | None = None) -> Tensor:
    a, b = convert_alike(a, b)
    if not isinstance(axes, list | tuple) and convert(axes).rank == 0:
        axes = range(a.rank - as_int(axes), a.rank), range(as_int(axes))
    left, right = (as_axes(chosen, x.rank) for x, chosen in zip((a, b), axes, strict=True))
    shapes.merge(tuple(a.dims[i] for i in left), tuple(b.dims[i] for i in right))
    pairs = (a, left), (b, right)
    shape = tuple(size for x, used in pairs for i, size in enumerate(x.dims) if i not in used)
    return emit_like("Tensordot", torch.tensordot, a, b, (left, right), shape=shape, name=name)


@tf("linalg.matvec")
def matvec(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    adjoint_a: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
    name: str | None = None,
) -> Tensor:
    a, b = convert_alike(a, b)
    return arithmetic.matmul(a, b[..., None], transpose_a, adjoint_a=adjoint_a, name=name)[..., 0]


@tf("cross", "linalg.cross")
def cross(a: Any, b: Any, name: str | None = None) -> Tensor:
    a, b = convert_alike(a, b)
    shape = shapes.merge(shapes.merge(a.dims, b.dims), (*a.dims[:-1], 3))
    return emit_like("Cross", torch.linalg.cross, a, b, shape=shape, name=name)


@tf("norm", "linalg.norm")
def norm(
    tensor: Any,
    ord: Any = "euclidean",
    axis: Any = None,
    keepdims: Any = None,
    name: str | None = None,
    keep_dims: Any = None,
) -> Tensor:
    x = convert(tensor)
    axes = as_axes(range(x.rank) if axis is None else axis, x.rank)
    of_matrices = axis is not None and len(axes) == 2
    if of_matrices and ord not in ("euclidean", "fro", 1, 2, math.inf):
        raise ValueError(f"{ord!r} is not a norm of matrices")
    if not of_matrices and ord != "euclidean" and (isinstance(ord, str) or ord <= 0):
        raise ValueError(f"{ord!r} is not a norm of vectors")
    if of_matrices and ord == 2:
        others = [each for each in range(x.rank) if each not in axes]
        y = decompositions.svd(arrangement.transpose(x, others + axes), compute_uv=False)[..., 0]
        y = y[[None if each in axes else slice(None) for each in range(x.rank)]]
    elif ord in ("euclidean", "fro", 2):
        y = arithmetic.sqrt(reduce_sum(x * types.conj(x), axes, True))
    elif of_matrices:
        summed, compared = axes if ord == 1 else axes[::-1]
        y = reduce_max(reduce_sum(arithmetic.absolute(x), summed, True), compared, True)
    elif ord in (1, math.inf):
        y = (reduce_sum if ord == 1 else reduce_max)(arithmetic.absolute(x), axes, True)
    else:
        powers = arithmetic.power(arithmetic.absolute(x), ord)
        y = arithmetic.power(reduce_sum(powers, axes, True), 1 / ord)
    return y if either(keepdims, keep_dims) else arrangement.squeeze(y, axes, name)


@tf("linalg.normalize")
def normalize(
    tensor: Any, ord: Any = "euclidean", axis: Any = None, name: str | None = None
) -> tuple[Tensor, Tensor]:
    x = convert(tensor)
    length = types.cast(norm(x, ord, axis, keepdims=True), x.dtype)
    return arithmetic.truediv(x, length, name), length


@tf("linalg.adjoint")
def adjoint(matrix: Any, name: str | None = None) -> Tensor:
    return arithmetic.matrix_transpose(matrix, name, conjugate=True)


@tf("matrix_diag", "linalg.diag")
def matrix_diag(
    diagonal: Any,
    name: str | None = None,
    k: Any = 0,
    num_rows: Any = -1,
    num_cols: Any = -1,
    padding_value: Any = 0,
) -> Tensor:
    _require_main_diagonal(k, as_int(num_rows) == as_int(num_cols) == -1, padding_value)
    x = convert(diagonal)
    return emit_like("diag", torch.diag_embed, x, shape=(*x.dims, x.dims[-1]), name=name)


@tf("matrix_diag_part", "linalg.diag_part")
def matrix_diag_part(
    input: Any, name: str | None = None, k: Any = 0, padding_value: Any = 0
) -> Tensor:
    _require_main_diagonal(k)
    x = convert(input)
    *batch, rows, columns = x.shape.with_rank_at_least(2).as_list()
    length = None if rows is None or columns is None else min(rows, columns)
    return emit_like("diag_part", torch.diagonal, x, 0, -2, -1, shape=(*batch, length), name=name)


@tf("matrix_set_diag", "linalg.set_diag")
def set_diag(input: Any, diagonal: Any, name: str | None = None, k: Any = 0) -> Tensor:
    _require_main_diagonal(k)
    x, values = convert_alike(input, diagonal)
    args = (diagonal_kernels.with_band, x, values, 0, 0, "LEFT_LEFT")
    shape = shapes.merge(x.dims, (*values.dims[:-1], None, None))
    return emit_like("set_diag", *args, shape=shape, name=name)


def _require_main_diagonal(k: Any, is_square: bool = True, padding: Any = 0) -> None:
    """TensorFlow 1.15 silently ignores these arguments, and TensorFlow 2 obeys them."""
    if any(as_ints(k)) or not is_square or conversion.as_number(padding):
        supervisor.unsupported("a diagonal with k, num_rows, num_cols or padding_value")


@tf("diag", "linalg.tensor_diag")
def tensor_diag(diagonal: Any, name: str | None = None) -> Tensor:
    x = convert(diagonal)
    shape = conversion.from_sizes(conversion.sizes_of(x) * 2)
    return arrangement.reshape(matrix_diag(arrangement.reshape(x, [-1])), shape, name)


@tf("diag_part", "linalg.tensor_diag_part")
def tensor_diag_part(input: Any, name: str | None = None) -> Tensor:
    x = convert(input)
    shapes.merge(x.dims[: x.rank // 2], x.dims[x.rank // 2 :])
    half = conversion.sizes_of(x)[: x.rank // 2]
    square = arrangement.reshape(x, conversion.from_sizes([conversion.product(half)] * 2))
    return arrangement.reshape(matrix_diag_part(square), conversion.from_sizes(half), name)


@tf("trace", "linalg.trace")
def trace(x: Any, name: str | None = None) -> Tensor:
    return reduce_sum(matrix_diag_part(x), -1, name=name)


@tf("matrix_band_part", "linalg.band_part")
def band_part(input: Any, num_lower: Any, num_upper: Any, name: str | None = None) -> Tensor:
    x = convert(input)
    args = (linalg_kernels.band_part, x, as_size(num_lower), as_size(num_upper))
    return emit_like("MatrixBandPart", *args, shape=x.dims, name=name)
