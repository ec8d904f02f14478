"""tf.signal's frames, windows and short-time Fourier transforms."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ops import arithmetic, arrangement, creation, gathers, segments, types
from torchtfutil.compat.ops.arithmetic import maximum
from torchtfutil.compat.ops.reductions import reduce_sum
from torchtfutil.compat.ops.registry import member, provide, relay
from torchtfutil.compat.trace import Tensor, convert
from torchtfutil.compat.trace.conversion import as_axis, as_number, as_size

_signal = partial(provide, "tensorflow.signal tensorflow.contrib.signal")


def _sizes(*values: Any) -> list[Tensor]:
    sizes = [types.cast(each, dtypes.int32) for each in values]
    if any(isinstance(n := as_size(each), int) and n < 1 for each in sizes):
        raise ValueError(f"the lengths and steps of frames must be positive, got {values}")
    return [arrangement.reshape(x, []) if x.static_shape is None else x for x in sizes]


def _positions(count: Tensor, length: Tensor, step: Tensor) -> Tensor:
    return creation.range_(count)[:, None] * step + creation.range_(length)


def _padded(x: Tensor, axis: int, length: Tensor, value: Any = 0) -> Tensor:
    missing = maximum(length - arrangement.shape_of(x)[axis], 0)
    widths = [[0, missing if each == axis else 0] for each in range(x.rank)]
    return arrangement.pad(x, widths, constant_values=value)


@_signal()
def frame(
    signal: Any,
    frame_length: Any,
    frame_step: Any,
    pad_end: bool = False,
    pad_value: Any = 0,
    axis: Any = -1,
    name: str | None = None,
) -> Tensor:
    x, (length, step) = convert(signal), _sizes(frame_length, frame_step)
    axis = as_axis(axis, x.rank)
    samples = arrangement.shape_of(x)[axis]
    count = (samples + step - 1) // step if pad_end else maximum((samples - length) // step + 1, 0)
    if pad_end:
        x = _padded(x, axis, (count - 1) * step + length, pad_value)
    return gathers.gather(x, _positions(count, length, step), name=name, axis=axis)


@_signal()
def overlap_and_add(signal: Any, frame_step: Any, name: str | None = None) -> Tensor:
    x, (step,) = convert(signal), _sizes(frame_step)
    count, length = arrangement.shape_of(x)[-2:]
    frames = arrangement.transpose(x, [-2, -1, *range(x.rank - 2)])
    y = segments.segment_sum(frames, _positions(count, length, step), (count - 1) * step + length)
    return arrangement.transpose(y, [*range(1, y.rank), 0], name)


def _cosine_window(level: float) -> Callable[..., Tensor]:
    def window(
        window_length: Any, periodic: Any = True, dtype: Any = dtypes.float32, name: Any = None
    ) -> Tensor:
        (length,) = _sizes(window_length)
        # TensorFlow makes only windows of an even length periodic.
        period = length - 1 + types.cast(periodic, dtypes.int32) * arithmetic.mod(length + 1, 2)
        steps = types.cast(creation.range_(length), dtype)
        wave = arithmetic.cos(steps * (2 * math.pi) / types.cast(maximum(period, 1), dtype))
        y = arithmetic.subtract(level, wave * (1 - level))
        return arithmetic.where_v2(arithmetic.equal(length, 1), 1, y, name)

    return window


hann_window = _signal("hann_window")(_cosine_window(0.5))
_signal("hamming_window")(_cosine_window(0.54))


def _fft_length(given: Any, frame_length: Tensor) -> Any:
    if given is not None:
        return given
    powers = convert([2**n for n in range(31)])
    return powers[member("searchsorted")(powers, frame_length[None])[0]]


@_signal()
def stft(
    signals: Any,
    frame_length: Any,
    frame_step: Any,
    fft_length: Any = None,
    window_fn: Any = hann_window,
    pad_end: bool = False,
    name: str | None = None,
) -> Tensor:
    length, step = _sizes(frame_length, frame_step)
    frames = frame(signals, length, step, pad_end)
    if window_fn is not None:
        frames *= relay(window_fn, length, dtype=frames.dtype)
    return member("signal.rfft")(frames, [_fft_length(fft_length, length)], name)


@_signal()
def inverse_stft(
    stfts: Any,
    frame_length: Any,
    frame_step: Any,
    fft_length: Any = None,
    window_fn: Any = hann_window,
    name: str | None = None,
) -> Tensor:
    length, step = _sizes(frame_length, frame_step)
    frames = member("signal.irfft")(stfts, [_fft_length(fft_length, length)])[..., :length]
    frames = _padded(frames, frames.rank - 1, length)
    if window_fn is not None:
        frames *= relay(window_fn, length, dtype=frames.dtype)
    return overlap_and_add(frames, step, name)


@_signal()
def inverse_stft_window_fn(
    frame_step: Any, forward_window_fn: Any = hann_window, name: str | None = None
) -> Callable[..., Tensor]:
    def window(frame_length: Any, dtype: Any) -> Tensor:
        length, step = _sizes(frame_length, frame_step)
        forward = relay(forward_window_fn, length, dtype=dtype)
        energy = reduce_sum(frame(forward * forward, step, step, pad_end=True), 0)
        return forward / gathers.gather(energy, arithmetic.mod(creation.range_(length), step))

    return window


@_signal()
def linear_to_mel_weight_matrix(
    num_mel_bins: Any = 20,
    num_spectrogram_bins: Any = 129,
    sample_rate: Any = 8000,
    lower_edge_hertz: float = 125.0,
    upper_edge_hertz: float = 3800.0,
    dtype: Any = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    def mel(hertz: Any) -> Tensor:
        return arithmetic.log(convert(hertz, dtype) / 700 + 1) * 1127

    if not 0 <= lower_edge_hertz < upper_edge_hertz <= as_number(sample_rate) / 2:
        raise ValueError("the edges of the mel bands must lie between 0 and half the sample rate")
    highest = convert(as_number(sample_rate) / 2, dtype)
    bins = mel(creation.linspace(0, highest, num_spectrogram_bins))[1:, None]
    edges = creation.linspace(mel(lower_edge_hertz), mel(upper_edge_hertz), num_mel_bins + 2)
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    triangles = arithmetic.minimum((bins - low) / (peak - low), (high - bins) / (high - peak))
    return arrangement.pad(maximum(triangles, 0), [[1, 0], [0, 0]], name=name)
