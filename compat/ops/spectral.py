"""Complex numbers and Fourier transforms."""

import operator
from typing import Any

import torch

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.kernels import linalg_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, creation, permutations, types
from torchtfutil.compat.ops.registry import tf, tf_math
from torchtfutil.compat.trace import Tensor, bounded, conversion, convert, convert_alike, emit
from torchtfutil.compat.trace.conversion import as_ints, as_sizes, static

_PARTS = (dtypes.float32, dtypes.float64)  # of a complex number


@tf("complex", "dtypes.complex")
def complex_(real: Any, imag: Any, name: str | None = None) -> Tensor:
    real, imag = convert_alike(real, imag)
    if real.dtype not in _PARTS:
        raise TypeError(f"complex numbers need float32 or float64 parts, not {real.dtype.name}")
    dtype = dtypes.as_dtype(real.dtype.torch.to_complex())
    return arithmetic.binary("Complex", torch.complex, dtype=dtype)(real, imag, name)


@tf_math("imag")
def imag(input: Any, name: str | None = None) -> Tensor:
    x = convert(input)
    if not x.dtype.is_complex:
        return creation.zeros_like(x, name=name)
    return arithmetic.unary("Imag", torch.imag, x.dtype.real_dtype)(x, name)


@tf_math("angle")
def angle(input: Any, name: str | None = None) -> Tensor:
    x = convert(input)
    if not x.dtype.is_complex:  # as in TensorFlow 1, even for a negative number
        return creation.zeros_like(x, name=name)
    return arithmetic.unary("Angle", torch.angle, x.dtype.real_dtype)(x, name)


def _transform(kind: str, rank: int, x: Tensor, fft_length: Any, name: str | None) -> Tensor:
    if x.rank < rank or not (x.dtype in _PARTS if kind == "rfft" else x.dtype.is_complex):
        raise TypeError(f"{kind} over {rank} axes cannot take {x!r}")
    lengths = conversion.sizes_of(x)[-rank:] if fft_length is None else as_sizes(fft_length)
    if len(lengths) != rank:
        raise ValueError(f"fft_length needs {rank} sizes, got {len(lengths)}")
    if kind == "irfft" and fft_length is None:
        bins = conversion.combine_sizes(operator.sub, lengths[-1], 1)
        lengths[-1] = conversion.product([bins, 2])
    *leading, last = static(lengths)
    last = last // 2 + 1 if kind == "rfft" and last is not None else last
    dtype = x.dtype.real_dtype if kind == "irfft" else dtypes.as_dtype(x.dtype.torch.to_complex())
    shape, args = (*x.dims[:-rank], *leading, last), (linalg_kernels.fourier, x, kind, lengths)
    with bounded(dtype, [*(size or 1 for size in x.dims[:-rank]), *lengths]):
        return emit(kind.upper(), *args, shape=shape, dtype=dtype, name=name)


def _register(direction: str, rank: int) -> None:
    suffix = f"{rank}d" if rank > 1 else ""

    @tf(*(f"{home}{direction}fft{suffix}" for home in ("", "signal.", "spectral.")))
    def of_complex(input: Any, name: str | None = None) -> Tensor:
        x = types.convert_to_tensor(input, preferred_dtype=dtypes.complex64)
        return _transform(f"{direction}fft", rank, x, None, name)

    @tf(*(f"{home}.{direction}rfft{suffix}" for home in ("signal", "spectral")))
    def of_real(input_tensor: Any, fft_length: Any = None, name: str | None = None) -> Tensor:
        usual = dtypes.complex64 if direction else dtypes.float32
        x = types.convert_to_tensor(input_tensor, preferred_dtype=usual)
        return _transform(f"{direction}rfft", rank, x, fft_length, name)


for _rank in (1, 2, 3):
    _register("", _rank)
    _register("i", _rank)


def _shift(sign: int) -> Any:
    def apply(x: Any, axes: Any = None, name: str | None = None) -> Tensor:
        x = convert(x)
        axes, sizes = range(x.rank) if axes is None else as_ints(axes), arrangement.shape_of(x)
        return permutations.roll(x, [sizes[axis] // 2 * sign for axis in axes], axes, name)

    return apply


tf("signal.fftshift")(_shift(1))
tf("signal.ifftshift")(_shift(-1))
