"""The less common ops: special functions, linear algebra, searches and sparse operands."""

from functools import partial
from typing import Any

from torchtfutil.compat.graphs.nodes import FLOAT, INT32, INT64
from torchtfutil.compat.ops import arithmetic, arrangement, creation, gathers, reductions, types
from torchtfutil.compat.ops.registry import REQUIRED, graph_op, member, same
from torchtfutil.compat.trace import Tensor
from torchtfutil.compat.trace.conversion import as_number

for _op, _function in {
    **{f"Bessel{kind}": f"math.bessel_{kind.lower()}" for kind in ("I0", "I0e", "I1", "I1e")},
    **{op: op.lower() for op in ("Igamma", "Igammac", "Polygamma", "Zeta")},
    **{op: f"signal.{op.lower()}" for op in ("FFT3D", "IFFT3D", "RFFT3D", "IRFFT3D")},
    "Invert": "bitwise.invert",
    "LeftShift": "bitwise.left_shift",
    "RightShift": "bitwise.right_shift",
    "InTopKV2": "nn.in_top_k",
    "UnravelIndex": "unravel_index",
    "LogMatrixDeterminant": "linalg.slogdet",
}.items():
    same(_op, _function)
same("CumulativeLogsumexp", "math.cumulative_logsumexp", exclusive=False, reverse=False)
same("HistogramFixedWidth", "histogram_fixed_width", dtype=INT32)
same("InTopK", "nn.in_top_k", k=REQUIRED)
same("UniqueWithCounts", "unique_with_counts", out_idx=INT32)
same("LowerBound", partial(member("searchsorted"), side="left"), out_type=INT32)
same("UpperBound", partial(member("searchsorted"), side="right"), out_type=INT32)
same("ConjugateTranspose", partial(arrangement.transpose, conjugate=True))
same("SelfAdjointEigV2", "self_adjoint_eig", ignores="compute_v")
same("Qr", "qr", full_matrices=False)
same("MatrixTriangularSolve", "matrix_triangular_solve", lower=True, adjoint=False)


@graph_op("MatrixSolveLs")
def least_squares(a: Tensor, b: Tensor, regularizer: Tensor, *, fast: bool = True) -> Tensor:
    return member("matrix_solve_ls")(a, b, types.cast(regularizer, a.dtype), fast)


@graph_op("Svd")
def singular_values(x: Tensor, *, compute_uv: bool = True, full_matrices: bool = False) -> Any:
    """The op gives them the type of `x`, even if that is complex."""
    found = member("svd")(x, full_matrices, compute_uv)
    values, *vectors = found if compute_uv else [found]
    return [types.cast(values, x.dtype), *vectors]


@graph_op("EuclideanNorm")
def euclidean_norm(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    return reductions.reduce_euclidean_norm(x, axes, keep_dims)


@graph_op("ParallelConcat", ignores="shape")
def parallel_concat(*rows: Tensor) -> Tensor:
    return arrangement.concat(rows, 0)


@graph_op("RandomPoisson", ignores="dtype")
def poisson_like_rate(shape: Tensor, rate: Tensor) -> Tensor:
    return member("random_poisson")(rate, shape, rate.dtype)


@graph_op("RandomPoissonV2")
def poisson(shape: Tensor, rate: Tensor, *, dtype: int = INT64) -> Tensor:
    return member("random_poisson")(rate, shape, dtype)


@graph_op(
    "ImageProjectiveTransform ImageProjectiveTransformV2 ImageProjectiveTransformV3",
    ignores="dtype",
)
def projective_transform(
    images: Tensor,
    transforms: Tensor,
    size: Any = None,
    fill: Any = 0,
    *,
    interpolation: str,
    fill_mode: str = "CONSTANT",
) -> Tensor:
    if fill_mode != "CONSTANT" or as_number(fill):
        raise ValueError("only zeros are supported outside the image")
    return member("contrib.image.transform")(images, transforms, interpolation, size)


# TensorFlow builds some dense functions and gradients of these. A sparse tensor is three dense
# ones: the coordinates of its entries, their values, and its shape.


@graph_op("SparseMatMul", ignores="a_is_sparse b_is_sparse")
def sparse_matmul(
    a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    return arithmetic.matmul(types.cast(a, FLOAT), types.cast(b, FLOAT), transpose_a, transpose_b)


@graph_op("SparseToDense")
def sparse_to_dense(places: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    places = places if places.rank == 2 else arrangement.reshape(places, [-1, 1])
    values = member("broadcast_to")(values, arrangement.shape_of(places)[:1])
    return member("tensor_scatter_update")(creation.fill(shape, default), places, values)


@graph_op("SparseTensorDenseAdd")
def sparse_add(places: Tensor, values: Tensor, shape: Tensor, x: Tensor) -> Tensor:
    return member("tensor_scatter_add")(x, places, values)


@graph_op("SparseTensorDenseMatMul")
def sparse_product(
    places: Tensor,
    values: Tensor,
    shape: Tensor,
    b: Tensor,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Tensor:
    outer, inner = (1, 0) if adjoint_a else (0, 1)
    rows = gathers.gather(member("linalg.adjoint")(b) if adjoint_b else b, places[:, inner])
    terms = rows * (types.conj(values) if adjoint_a else values)[:, None]
    return member("unsorted_segment_sum")(terms, places[:, outer], shape[outer])


@graph_op("SparseSlice")
def sparse_slice(places: Any, values: Tensor, shape: Any, start: Any, size: Any) -> list[Tensor]:
    inside = reductions.reduce_all((places >= start) & (places < start + size), 1)
    kept = [gathers.boolean_mask(each, inside) for each in (places - start, values)]
    return [*kept, arithmetic.clip_by_value(shape - start, 0, size)]
