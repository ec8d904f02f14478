"""A run-time bound on tensors whose size comes from the data, so that no trace can know it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.dtypes import DType
from torchtfutil.compat.kernels import control_kernels
from torchtfutil.compat.trace import tracer
from torchtfutil.compat.trace.conversion import is_from_data
from torchtfutil.compat.trace.tensor import Size, Tensor


@contextmanager
def bounded(dtype: DType, sizes: Sequence[Size], copies_of: Tensor | None = None) -> Iterator[None]:
    """Operations in the block first check that the product of `sizes` is not absurd."""
    if not any(map(is_from_data, sizes)) or supervisor.current().trusted:
        yield
        return
    trace = tracer.current()
    check = trace.call(control_kernels.require_room, dtype.size, sizes, copies_of)
    with trace.changed(after=(*trace.after, check)):
        yield
