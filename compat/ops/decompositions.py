"""Matrix decompositions, inverses and solvers."""

from collections.abc import Callable
from typing import Any

import torch

from torchtfutil.compat.ir import shapes
from torchtfutil.compat.kernels import linalg_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, creation
from torchtfutil.compat.ops.nests import named_results
from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.trace import Tensor, convert, convert_alike, emit, emit_like, emit_many
from torchtfutil.compat.trace.conversion import as_number

_Qr = named_results("Qr", "q r")
_LogDeterminant = named_results("LogMatrixDeterminant", "sign log_abs_determinant")


def _sides(x: Tensor) -> tuple[shapes.Dims, int | None, int | None, int | None]:
    """The batch shape, the rows, the columns, and the lesser of those two."""
    if x.rank < 2:
        raise ValueError(f"expected matrices, got shape {x.shape}")
    rows, columns = x.dims[-2:]
    least = None if rows is None or columns is None else min(rows, columns)
    return x.dims[:-2], rows, columns, least


def _square(value: Any, adjoint: bool = False) -> Tensor:
    x = convert(value)
    _, rows, columns, _ = _sides(x)
    shapes.merge((rows,), (columns,))
    return arithmetic.matrix_transpose(x, conjugate=True) if adjoint else x


def _of_square(op: str, function: Any) -> Callable[..., Tensor]:
    def apply(input: Any, name: str | None = None) -> Tensor:
        return emit_like(op, function, _square(input), name=name)

    return apply


cholesky = tf("cholesky", "linalg.cholesky")(_of_square("Cholesky", torch.linalg.cholesky))
tf("linalg.expm")(_of_square("matrix_exponential", torch.linalg.matrix_exp))


@tf("matrix_inverse", "linalg.inv")
def inverse(input: Any, adjoint: bool = False, name: str | None = None) -> Tensor:
    return _of_square("MatrixInverse", torch.linalg.inv)(_square(input, adjoint), name)


@tf("linalg.pinv")
def pinv(a: Any, rcond: Any = None, validate_args: bool = False, name: str | None = None) -> Tensor:
    x = convert(a)
    batch, rows, columns, _ = _sides(x)
    args = (linalg_kernels.pseudo_inverse, x, None if rcond is None else as_number(rcond))
    return emit_like("pinv", *args, shape=(*batch, columns, rows), name=name)


@tf("matrix_determinant", "linalg.det")
def det(input: Any, name: str | None = None) -> Tensor:
    x = _square(input)
    return emit_like("MatrixDeterminant", torch.linalg.det, x, shape=x.dims[:-2], name=name)


@tf("linalg.slogdet")
def slogdet(input: Any, name: str | None = None) -> Any:
    x = _square(input)
    args, results = (linalg_kernels.slogdet, x), [(x.dims[:-2], x.dtype)] * 2
    return _LogDeterminant(*emit_many("LogMatrixDeterminant", *args, results=results, name=name))


@tf("linalg.logdet")
def logdet(matrix: Any, name: str | None = None) -> Tensor:
    """The matrices must be positive definite, and only their lower triangle is read."""
    return arithmetic.multiply(slogdet(cholesky(matrix))[1], 2, name)


@tf("svd", "linalg.svd")
def svd(
    tensor: Any, full_matrices: bool = False, compute_uv: bool = True, name: str | None = None
) -> Any:
    """Singular vectors are only defined up to sign, and TensorFlow's own devices differ in it."""
    x = convert(tensor)
    batch, rows, columns, rank = _sides(x)
    shape, real = (*batch, rank), x.dtype.real_dtype
    if not compute_uv:
        return emit("Svd", torch.linalg.svdvals, x, shape=shape, dtype=real, name=name)
    bases = [((*batch, side, side if full_matrices else rank), x.dtype) for side in (rows, columns)]
    args = (linalg_kernels.svd, x, bool(full_matrices))
    return tuple(emit_many("Svd", *args, results=[(shape, real), *bases], name=name))


@tf("qr", "linalg.qr")
def qr(input: Any, full_matrices: bool = False, name: str | None = None) -> Any:
    x = convert(input)
    batch, rows, columns, rank = _sides(x)
    inner = rows if full_matrices else rank
    results = [((*batch, rows, inner), x.dtype), ((*batch, inner, columns), x.dtype)]
    args = (linalg_kernels.qr, x, bool(full_matrices))
    return _Qr(*emit_many("Qr", *args, results=results, name=name))


@tf("self_adjoint_eig", "linalg.eigh")
def eigh(tensor: Any, name: str | None = None) -> tuple[Tensor, ...]:
    x = _square(tensor)
    results = [(x.dims[:-1], x.dtype), (x.dims, x.dtype)]
    return tuple(emit_many("SelfAdjointEigV2", linalg_kernels.eigh, x, results=results, name=name))


@tf("self_adjoint_eigvals", "linalg.eigvalsh")
def eigvalsh(tensor: Any, name: str | None = None) -> Tensor:
    return eigh(tensor, name)[0]


def _solved(op: str, function: Any, a: Tensor, rhs: Any, *options: Any, name: Any) -> Tensor:
    b = convert(rhs, a.dtype)
    shape = (*shapes.known_rank(shapes.merge(a.dims[:-1], b.dims[:-1])), b.dims[-1])
    return emit_like(op, function, a, b, *options, shape=shape, name=name)


@tf("matrix_solve", "linalg.solve")
def solve(matrix: Any, rhs: Any, adjoint: bool = False, name: str | None = None) -> Tensor:
    return _solved("MatrixSolve", torch.linalg.solve, _square(matrix, adjoint), rhs, name=name)


@tf("matrix_triangular_solve", "linalg.triangular_solve")
def triangular_solve(
    matrix: Any, rhs: Any, lower: bool = True, adjoint: bool = False, name: str | None = None
) -> Tensor:
    args = (_square(matrix, adjoint), rhs, bool(lower) != bool(adjoint))
    return _solved("MatrixTriangularSolve", linalg_kernels.triangular_solve, *args, name=name)


@tf("cholesky_solve", "linalg.cholesky_solve")
def cholesky_solve(chol: Any, rhs: Any, name: str | None = None) -> Tensor:
    return triangular_solve(chol, triangular_solve(chol, rhs), adjoint=True, name=name)


@tf("matrix_solve_ls", "linalg.lstsq")
def lstsq(
    matrix: Any, rhs: Any, l2_regularizer: Any = 0.0, fast: bool = True, name: str | None = None
) -> Tensor:
    a, b = convert_alike(matrix, rhs)
    if not fast:  # TensorFlow then ignores the regularizer
        return arithmetic.matmul(pinv(a), b, name=name)
    _, rows, columns, _ = _sides(a)
    is_wide = rows is not None and columns is not None and rows < columns
    gram = arithmetic.matmul(a, a, adjoint_a=not is_wide, adjoint_b=is_wide)
    ridge = creation.eye(arrangement.shape_of(gram)[-1], dtype=a.dtype) * l2_regularizer
    root = cholesky(gram + ridge)
    if is_wide:
        return arithmetic.matmul(a, cholesky_solve(root, b), adjoint_a=True, name=name)
    return cholesky_solve(root, arithmetic.matmul(a, b, adjoint_a=True), name)
