"""The features that speech models begin with. Like TensorFlow, they compute in float64."""

import math
from typing import Any

from torchtfutil.compat.ir.dtypes import complex128, float32, float64
from torchtfutil.compat.kernels import linalg_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, creation, signals
from torchtfutil.compat.ops.arithmetic import floor, maximum
from torchtfutil.compat.ops.registry import graph_op, member
from torchtfutil.compat.ops.types import cast
from torchtfutil.compat.trace import Tensor, convert, emit


@graph_op("AudioSpectrogram")
def spectrogram(
    samples: Tensor, *, window_size: int, stride: int, magnitude_squared: bool = False
) -> Tensor:
    if window_size < 2:
        raise ValueError(f"a window needs at least 2 samples, got {window_size}")
    samples.set_shape([None, None])
    frames = signals.frame(cast(arrangement.transpose(samples), float64), window_size, stride)
    frames *= arithmetic.cos(_count(window_size) * (2 * math.pi / window_size)) * -0.5 + 0.5
    # torch's transform fails on no frames, so it gets one more.
    frames = arrangement.pad(frames, [[0, 0], [0, 1], [0, 0]])
    length = 1 << (window_size - 1).bit_length()
    args, shape = (frames, "rfft", [length]), (*frames.dims[:2], length // 2 + 1)
    spectrum = emit("RFFT", linalg_kernels.fourier, *args, shape=shape, dtype=complex128)
    sizes = arithmetic.absolute(spectrum[:, :-1])
    return cast(sizes * sizes if magnitude_squared else sizes, float32)


@graph_op("Mfcc")
def cepstrum(
    power: Tensor,
    sample_rate: Tensor,
    *,
    upper_frequency_limit: float = 4000.0,
    lower_frequency_limit: float = 20.0,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Tensor:
    low, high, bands = lower_frequency_limit, upper_frequency_limit, filterbank_channel_count
    if not (0 <= low < high and 0 < dct_coefficient_count <= bands):
        raise ValueError("its limits must rise, and it needs a band for each coefficient")
    power.set_shape([None] * 3)
    bins = _count(arrangement.shape_of(power)[2])[:, None]
    hertz = cast(sample_rate, float64) * 0.5 / bins[-1]  # of one bin
    first, last = floor(convert(low, float64) / hertz + 1.5), floor(convert(high, float64) / hertz)
    claim = "upper_frequency_limit must not exceed half the sample rate"
    check = member("assert_less_equal")(last, bins[-1], message=claim)
    # Triangles that are evenly spaced in mels, each reaching to the peaks of its neighbours.
    places = (_mel(bins * hertz) - _mel(low)) / (_mel(high) - _mel(low)) * (bands + 1)
    triangles = maximum(arithmetic.absolute(places - _count(bands) - 1) * -1 + 1, 0)
    with member("control_dependencies")([check]):
        is_used = arithmetic.less_equal(maximum(first - bins, bins - last), 0)
    weights = arithmetic.where_v2(is_used, triangles, 0)
    energies = arithmetic.matmul(arithmetic.sqrt(cast(power, float64)), weights)
    angles = (_count(bands)[:, None] + 0.5) * _count(dct_coefficient_count) * (math.pi / bands)
    waves = arithmetic.cos(angles) * math.sqrt(2 / bands)
    return cast(arithmetic.matmul(arithmetic.log(maximum(energies, 1e-12)), waves), float32)


def _count(length: Any) -> Tensor:
    return cast(creation.range_(length), float64)


def _mel(hertz: Any) -> Tensor:
    return arithmetic.log(convert(hertz, float64) / 700 + 1)
