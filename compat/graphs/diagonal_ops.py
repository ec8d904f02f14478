"""The ops that make, read and replace the diagonals of matrices."""

import operator
from functools import partial

from torchtfutil.compat.ir import shapes
from torchtfutil.compat.kernels import diagonal_kernels
from torchtfutil.compat.ops import creation, types
from torchtfutil.compat.ops.registry import graph_op, same
from torchtfutil.compat.trace import Size, Tensor, emit_like
from torchtfutil.compat.trace.conversion import (
    as_size,
    as_sizes,
    combine_sizes,
    from_sizes,
    sizes_of,
    static,
    with_sizes,
)

_ALIGNMENTS = ("LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT")

same("Diag", "diag")
same("DiagPart", "diag_part")
same("MatrixDiag BatchMatrixDiag", "matrix_diag")
same("MatrixDiagPart BatchMatrixDiagPart", "matrix_diag_part")
same("MatrixSetDiag BatchMatrixSetDiag", "matrix_set_diag")


def _band(k: Tensor, align: str) -> tuple[Size, Size]:
    """The lowest and the highest diagonal.

    Two that are known only at run time are taken to differ, since the result's rank depends on it.
    """
    if align not in _ALIGNMENTS:
        raise ValueError(f"{align!r:.40} is not an alignment")
    if len(ends := as_sizes(k)) not in (1, 2):
        raise ValueError(f"k must be one number or two, not {len(ends)}")
    return ends[0], ends[-1]


@graph_op("MatrixDiagPartV3")
def diagonals_of(x: Tensor, k: Tensor, padding: Tensor, *, align: str = "RIGHT_LEFT") -> Tensor:
    x.shape.with_rank_at_least(2)
    low, high = _band(k, align)
    length = combine_sizes(diagonal_kernels.band_length, *sizes_of(x)[-2:], low, high)
    count = combine_sizes(operator.add, combine_sizes(operator.sub, high, low), 1)
    shape = (*x.dims[:-2], *static([length] if low == high else [count, length]))
    args = (x, low, high, low == high, _scalar(padding), align)
    return emit_like("MatrixDiagPartV3", diagonal_kernels.band_of, *args, shape=shape)


@graph_op("MatrixSetDiagV3")
def with_diagonals(x: Tensor, band: Tensor, k: Tensor, *, align: str = "RIGHT_LEFT") -> Tensor:
    x.shape.with_rank_at_least(2)
    shape = shapes.merge(x.dims, (*band.dims[: x.rank - 2], None, None))
    args = (x, band, *_band(k, align), align)
    return emit_like("MatrixSetDiagV3", diagonal_kernels.with_band, *args, shape=shape)


@graph_op("MatrixDiagV3")
def from_diagonals(
    band: Tensor,
    k: Tensor,
    rows: Tensor,
    columns: Tensor,
    padding: Tensor,
    *,
    align: str = "RIGHT_LEFT",
) -> Tensor:
    low, high = _band(k, align)
    packed = 1 if low == high else 2
    band.shape.with_rank_at_least(packed)
    sizes = sizes_of(band)
    given = (sizes[-1], low, high, as_size(rows), as_size(columns))
    sides = [combine_sizes(diagonal_kernels.matrix_side, *given, axis) for axis in (0, 1)]
    for side in sides:
        if not isinstance(side, int):
            side.meta["from_data"] = True  # so that each call checks it against the limits
    empty = creation.fill(from_sizes([*sizes[:-packed], *sides]), _scalar(padding))
    return with_diagonals(empty, band, k, align=align)


def _scalar(padding: Tensor) -> Tensor:
    """TensorFlow gives the padding no gradient."""
    shapes.merge(padding.static_shape, ())
    return padding if padding.constant is not None else types.stop_gradient(with_sizes(padding, ()))


same("MatrixDiagPartV2", partial(diagonals_of, align="LEFT_LEFT"))
same("MatrixSetDiagV2", partial(with_diagonals, align="LEFT_LEFT"))
same("MatrixDiagV2", partial(from_diagonals, align="LEFT_LEFT"))
