"""The ops of 8-bit weights, and of networks that were trained to be quantized."""

from torchtfutil.compat.graphs.nodes import FLOAT
from torchtfutil.compat.ops import arithmetic, types
from torchtfutil.compat.ops.arithmetic import clip_by_value, floor, greater, less, where_v2
from torchtfutil.compat.ops.registry import graph_op
from torchtfutil.compat.trace import Tensor, convert


@graph_op("Dequantize")
def dequantize(
    x: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    mode: str = "MIN_COMBINED",
    axis: int = -1,
    narrow_range: bool = False,
    dtype: int = FLOAT,
) -> Tensor:
    """For the 8-bit weights that TensorFlow's graph transforms leave."""
    if x.dtype.name != "uint8" or axis != -1 or mode not in ("MIN_COMBINED", "MIN_FIRST"):
        raise ValueError("only quint8 with one range, as MIN_COMBINED or MIN_FIRST, is supported")
    step = (high - low) / 255.0
    if mode == "MIN_FIRST":  # moves the range so that zero is exact
        steps = floor(arithmetic.absolute(low / step) + 0.5) * arithmetic.sign(low)
        low = where_v2(arithmetic.equal(step, 0.0), low, steps * step)
    return types.cast(types.cast(x, FLOAT) * step + low, dtype)


def _quantized(
    x: Tensor, low: Tensor, high: Tensor, num_bits: int, narrow_range: bool, divides: bool
) -> Tensor:
    """As in TensorFlow, the gradient passes through the rounding unchanged.

    TensorFlow's kernels either divide by the step or multiply by its inverse, which decides ties.
    """
    if not 2 <= num_bits <= 16:
        raise ValueError(f"num_bits is {num_bits}")
    first, last = float(narrow_range), 2.0**num_bits - 1
    start, end = types.stop_gradient(low), types.stop_gradient(high)
    step = (end - start) / (last - first)
    zero = floor(clip_by_value(arithmetic.subtract(first, start / step), first, last) + 0.5)
    # The ends move so that 0 is a level. Each takes the gradient of what it clips.
    start, end = (arithmetic.subtract(level, zero) * step for level in (first, last))
    offsets = clip_by_value(x, start, end) - start
    levels = offsets / step if divides else offsets * arithmetic.truediv(1.0, step)
    # A range from 0 to 0 is one that training has yet to set.
    is_unset = arithmetic.logical_and(arithmetic.equal(low, 0.0), arithmetic.equal(high, 0.0))
    rounded = where_v2(is_unset, 0.0, floor(levels + 0.5) * step + start)
    moving = where_v2(less(x, start), low, where_v2(greater(x, end), high, x))
    return types.with_gradient_of(moving, rounded)


@graph_op("FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(
    x: Tensor, low: Tensor, high: Tensor, *, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    return _quantized(x, low, high, num_bits, narrow_range, divides=True)


@graph_op("FakeQuantWithMinMaxArgs")
def fake_quantize_in_fixed_range(
    x: Tensor, *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    if min >= max:
        raise ValueError(f"its range from {min} to {max} is empty")
    return _quantized(x, convert(min), convert(max), num_bits, narrow_range, divides=False)
