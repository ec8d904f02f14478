"""The ops of arithmetic, arrangement and state."""

import re
from functools import partial
from typing import Any

import numpy as np
import torch

from torchtfutil.compat.graphs import guesses
from torchtfutil.compat.graphs.nodes import FLOAT, INT32, INT64
from torchtfutil.compat.ir import shapes
from torchtfutil.compat.ir.dtypes import as_dtype, float16
from torchtfutil.compat.ir.kernel import Effect, kernel
from torchtfutil.compat.kernels import value_kernels
from torchtfutil.compat.ops import (
    arithmetic,
    arrangement,
    subscripts,
    tensor_arrays,
    types,
)
from torchtfutil.compat.ops.registry import REQUIRED, graph_op, member, same
from torchtfutil.compat.trace import Tensor, Variable, conversion, convert, tracer
from torchtfutil.compat.trace.conversion import as_int, as_ints

# The function has the op's name in lower case, with an underscore between words.
for _op in (
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atan2", "Atanh", "Ceil", "Conj", "Cos"),
    *("Cosh", "Cross", "Digamma", "Erf", "Erfc", "Exp", "Expm1", "Floor"),
    *("Greater", "Less", "Lgamma", "Log", "Log1p", "Maximum", "Minimum", "Pow", "Rank", "Rint"),
    *("Reciprocal", "Round", "Rsqrt", "Sigmoid", "Sign", "Sin", "Sinh", "Slice", "Tan"),
    *("Sqrt", "Square", "Tanh", "Tile", "Transpose", "Range", "Roll", "Cholesky"),
    *("FFT", "FFT2D", "IFFT", "IFFT2D", "FloorDiv", "LinSpace"),
    *("SquaredDifference", "DivNoNan", "ClipByValue", "LessEqual", "GreaterEqual"),
    *("LogicalAnd", "LogicalOr", "LogicalNot", "IsFinite", "IsInf", "IsNan"),
    *("ZerosLike", "OnesLike", "Pad", "ReverseV2", "GatherNd"),
    *("InvertPermutation", "MatrixBandPart", "MatrixDeterminant"),
):
    same(_op, re.sub("(?<=[a-z])(?=[A-Z])", "_", _op).lower())
for _op, _function in {
    "Add AddV2": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Neg": "negative",
    "Inv": "reciprocal",
    "RealDiv": "realdiv",
    "TruncateDiv": "truncatediv",
    "FloorMod": "floormod",
    "Mod TruncateMod": "truncatemod",
    "MulNoNan": "math.multiply_no_nan",
    "Xlogy": "math.xlogy",
    "Xdivy": "math.xdivy",
    "Select Where": "where",
    "SelectV2": "where_v2",
    "BroadcastArgs": "broadcast_dynamic_shape",
}.items():
    same(_op, _function)
for _op in ("Real", "Imag", "Angle", "Complex"):
    same(_op, _op.lower(), ignores="Tout")
for _op in ("And", "Or", "Xor"):
    same(f"Bitwise{_op}", f"bitwise.bitwise_{_op.lower()}")
for _op in ("RFFT", "RFFT2D", "IRFFT", "IRFFT2D"):
    same(_op, f"signal.{_op.lower()}")
for _op in ("Cumsum", "Cumprod"):
    same(_op, _op.lower(), exclusive=False, reverse=False)
same("ComplexAbs", "abs", ignores="Tout")
same("Snapshot PreventGradient ReadVariableOp", "identity", ignores="dtype message")
same("Assign AssignVariableOp", "assign", ignores="dtype validate_shape")
same("AssignAdd AssignAddVariableOp", "assign_add", ignores="dtype")
same("AssignSub AssignSubVariableOp", "assign_sub", ignores="dtype")
same("ArgMax", "argmax", output_type=INT64)
same("ArgMin", "argmin", output_type=INT64)
same("Shape VariableShape", "shape", out_type=INT32)
same("Size", "size", out_type=INT32)
same("Bitcast", "bitcast", type=REQUIRED)
same("MirrorPad", "pad", mode=REQUIRED)
same("MatMul", "matmul", transpose_a=False, transpose_b=False)
same("MatrixInverse", "matrix_inverse", adjoint=False)
same("MatrixSolve", "matrix_solve", adjoint=False)
same("OneHot", "one_hot", axis=-1)
same("Unique", "unique", out_idx=INT32)
same("CheckNumerics", "check_numerics", message=REQUIRED)
same("Unpack", "unstack", num=REQUIRED, axis=0)
same("TopK", "nn.top_k", k=REQUIRED, sorted=True)
SLICE_MASKS: dict[str, Any] = {
    f"{kind}_mask": 0 for kind in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
}
same("StridedSlice", "strided_slice", **SLICE_MASKS)


@graph_op("Enter RefEnter", ignores="frame_name is_constant parallel_iterations")
@graph_op("Identity RefIdentity NextIteration RefNextIteration LoopCond")
def identity(x: Any) -> Any:
    """A variable is passed on as itself, since in TensorFlow a later node can assign to it."""
    return x if isinstance(x, Variable) or x.node is None else tensor_arrays.identity(x)


@graph_op("IdentityN")
def identity_n(*inputs: Tensor) -> list[Tensor]:
    return list(map(identity, inputs))


@graph_op("Assert", ignores="summarize")
def assertion(condition: Tensor, *data: Tensor) -> Tensor:
    return member("Assert")(condition, [])


@graph_op("IsVariableInitialized VarIsInitializedOp", ignores="dtype")
def is_initialized(variable: Tensor) -> Tensor:
    return convert(True)


@graph_op("Div")
def divide(x: Tensor, y: Tensor) -> Tensor:
    return member("truncatediv" if x.dtype.is_integer else "truediv")(x, y)


def _compared(function: str, x: Tensor, y: Tensor, *, incompatible_shape_error: bool) -> Tensor:
    """TensorFlow 2's `==` gives one answer for shapes that do not broadcast."""
    try:
        shapes.broadcast(x.static_shape, y.static_shape)
    except ValueError:
        if not incompatible_shape_error:
            return convert(function == "not_equal")
    return member(function)(x, y)


same("Equal", partial(_compared, "equal"), incompatible_shape_error=True)
same("NotEqual", partial(_compared, "not_equal"), incompatible_shape_error=True)


@graph_op("Cast")
def cast(x: Tensor, *, DstT: int, Truncate: bool = False) -> Tensor:
    if Truncate:
        raise ValueError("a cast that truncates is not supported")
    if as_dtype(DstT) is float16 and x.dtype is not float16:  # a CPU keeps float32, so round here
        x = arithmetic.unary("Cast", value_kernels.rounded_to_half)(types.cast(x, FLOAT))
    return types.cast(x, DstT)


@graph_op("EnsureShape")
def ensure_shape(x: Tensor, *, shape: Any) -> Tensor:
    sizes = [None if each.size < 0 else each.size for each in shape.dim]
    return member("ensure_shape")(x, None if shape.unknown_rank else sizes)


@graph_op("ShapeN")
def shape_n(*inputs: Tensor, out_type: int = INT32) -> list[Tensor]:
    return arrangement.shape_n(inputs, out_type)


@graph_op("AddN AccumulateNV2", ignores="shape")
def add_n(*inputs: Tensor) -> Tensor:
    return arithmetic.add_n(inputs)


@graph_op("BatchMatMul BatchMatMulV2 BatchMatMulV3")
def batch_matmul(
    a: Tensor, b: Tensor, *, adj_x: bool = False, adj_y: bool = False, Tout: int | None = None
) -> Tensor:
    if Tout is not None:
        a, b = types.cast(a, Tout), types.cast(b, Tout)
    return arithmetic.matmul(a, b, adjoint_a=adj_x, adjoint_b=adj_y)


@graph_op("TopKV2")
def top_k(x: Tensor, k: Tensor, *, sorted: bool = True, index_type: int = INT32) -> list[Tensor]:
    values, indices = member("nn.top_k")(x, k, sorted)
    return [values, types.cast(indices, index_type)]


@graph_op("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return member("einsum")(equation, *inputs)


@graph_op("Pack")
def pack(*inputs: Tensor, axis: int = 0) -> Tensor:
    return arrangement.stack(inputs, axis)


@graph_op("ConcatV2")
def concat(*inputs: Tensor) -> Tensor:
    return arrangement.concat(inputs[:-1], inputs[-1])


@graph_op("Concat")
def concat_with_axis_first(axis: Tensor, *parts: Tensor) -> Tensor:
    return arrangement.concat(parts, axis)


@graph_op("Split")
def split(axis: Tensor, x: Tensor, *, num_split: int) -> list[Tensor]:
    return arrangement.split(x, num_split, axis)


@graph_op("SplitV", ignores="num_split")
def split_by_sizes(x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor]:
    return arrangement.split(x, sizes, axis)


def _as_shape(sizes: Tensor) -> Tensor:
    rank = guesses.assumed_rank() if sizes.static_shape == (None,) else None
    return sizes if rank is None else guesses.with_length(sizes, rank)


same("Reshape", lambda x, sizes: arrangement.reshape(x, _as_shape(sizes)))
same("BroadcastTo", lambda x, sizes: arrangement.broadcast_to(x, _as_shape(sizes)))
same("Fill", lambda sizes, x: member("fill")(_as_shape(sizes), x), ignores="index_type")


@graph_op("Squeeze")
def squeeze(x: Tensor, *, squeeze_dims: Any = ()) -> Tensor:
    if squeeze_dims:
        return arrangement.squeeze(x, squeeze_dims)
    if (rank := guesses.found_rank()) is not None:
        return guesses.with_rank(arrangement.squeeze(x), (None,) * rank)
    if free := [axis for axis, size in enumerate(x.dims) if size is None]:
        guesses.note_sizes()
        trace = tracer.current()
        x = types.identity_after([trace.call(_require_no_ones, x, free, trace.name_scope)], x)
    ones = [axis for axis, size in enumerate(x.dims) if size == 1]
    return arrangement.squeeze(x, ones) if ones else types.identity(x)


@kernel(effect=Effect.CHECK)
def _require_no_ones(x: torch.Tensor, axes: list[int], node: str) -> None:
    """A trace for the inputs' sizes still lacks those that come from data, as a decoder's do."""
    if ones := sum(x.shape[axis] == 1 for axis in axes):
        raise guesses.OtherRank(node, x.squeeze().ndim, x.squeeze().ndim + ones)


@graph_op("PadV2")
def pad_with(x: Tensor, paddings: Tensor, value: Tensor) -> Tensor:
    return arrangement.pad(x, paddings, constant_values=value)


@graph_op("Reverse")
def reverse_by_mask(x: Tensor, mask: Tensor) -> Tensor:
    chosen = as_ints(types.cast(mask, INT32))
    return subscripts.reverse(x, [axis for axis, flag in enumerate(chosen) if flag])


@graph_op("Gather GatherV2 ResourceGather", ignores="dtype")
def gather(x: Tensor, indices: Tensor, axis: Any = None, *, batch_dims: int = 0) -> Tensor:
    if x.sizes is not None and indices.constant is not None and indices.rank <= 1 <= x.rank:
        chosen = [x.sizes[index] for index in as_ints(indices)]
        return conversion.from_sizes(chosen, x.dtype, scalar=indices.rank == 0)
    axis = batch_dims if axis is None else as_int(axis)
    return member("gather")(x, indices, axis=axis, batch_dims=batch_dims)


@graph_op("ListDiff")
def list_difference(x: Tensor, y: Tensor, *, out_idx: int = INT32) -> tuple[Tensor, Tensor]:
    """Only for constants. Old versions of `tf.tensordot` use it on lists of axes."""
    values = np.array(as_ints(x), np.int64)
    (kept,) = np.nonzero(~np.isin(values, as_ints(y)))
    return convert(values[kept], x.dtype), convert(kept, out_idx)
