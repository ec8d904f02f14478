"""The `Summary` messages that TensorFlow's summary ops make of arrays."""

import functools
import io
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import summary_pb2

from torchtfutil.base import picture_writer
from torchtfutil.compat.kernels.codec_kernels import encode_wav
from torchtfutil.compat.kernels.summary_kernels import as_pixels
from torchtfutil.compat.scripts.graph.tf_errors import InvalidArgumentError

Summary: Any = summary_pb2.Summary
_LARGEST = sys.float_info.max


def of_scalar(tag: str, x: Any) -> Any:
    if np.size(x) != 1:
        raise InvalidArgumentError.of(f"The summary {tag} is a scalar, not {list(np.shape(x))}.")
    return Summary(value=[{"tag": tag, "simple_value": float(np.asarray(x).item())}])


@functools.cache
def _bucket_limits() -> np.ndarray:
    """Each is a tenth above the one before, on both sides of zero."""
    limits = [1e-12]
    while limits[-1] * 1.1 < 1e20:
        limits.append(limits[-1] * 1.1)
    positive = np.array([*limits, _LARGEST])
    return np.concatenate([-positive[::-1], [0], positive])


def of_histogram(tag: str, values: Any) -> Any:
    x, limits = np.asarray(values, np.float64).ravel(), _bucket_limits()
    if not np.isfinite(x).all():
        culprit = "Nan" if np.isnan(x).any() else "Infinity"
        raise InvalidArgumentError.of(f"{culprit} in summary histogram for: {tag}")
    counts = np.bincount(np.searchsorted(limits[:-1], x, "right"), minlength=len(limits))
    kept = (counts > 0) | np.append(counts[1:] > 0, True)  # a run of empty buckets becomes one
    histogram = {
        "min": x.min(initial=_LARGEST),
        "max": x.max(initial=-_LARGEST),
        "num": x.size,
        "sum": x.sum(),
        "sum_squares": x @ x,
        "bucket_limit": limits[kept].tolist(),
        "bucket": counts[kept].tolist(),
    }
    return Summary(value=[{"tag": tag, "histo": histogram}])


def _numbered(tag: str, kind: str, items: Iterable[dict[str, Any]], limit: int) -> Any:
    stem = f"{tag}/{kind}"
    values = [{"tag": f"{stem}/{i}" if limit > 1 else stem, kind: x} for i, x in enumerate(items)]
    return Summary(value=values)


def of_images(tag: str, images: np.ndarray, limit: int) -> Any:
    if images.ndim != 4 or images.shape[3] not in (1, 3, 4) or 0 in images.shape[1:]:
        raise InvalidArgumentError.of(
            f"The summary {tag} needs [batch, height, width, 1, 3 or 4], not {list(images.shape)}."
        )

    def encoded(image: np.ndarray) -> dict[str, Any]:
        file, sizes = io.BytesIO(), zip(("height", "width", "colorspace"), image.shape, strict=True)
        picture_writer.as_image(as_pixels(torch.from_numpy(image)).numpy()).save(file, "PNG")
        return dict(sizes, encoded_image_string=file.getvalue())

    return _numbered(tag, "image", map(encoded, images[:limit]), limit)


def of_sounds(tag: str, sounds: np.ndarray, rate: Any, limit: int) -> Any:
    if sounds.ndim not in (2, 3) or 0 in sounds.shape[2:] or not rate > 0:
        raise InvalidArgumentError.of(
            f"The summary {tag} needs [batch, frames] or [batch, frames, channels] and a positive "
            f"sample rate, not {list(sounds.shape)} and {rate}."
        )

    def encoded(sound: np.ndarray) -> dict[str, Any]:
        frames = np.nan_to_num(sound if sound.ndim == 2 else sound[:, None])
        data = encode_wav(torch.from_numpy(frames), torch.tensor(max(round(float(rate)), 1)))
        return {
            "sample_rate": float(rate),
            "num_channels": frames.shape[1],
            "length_frames": len(sound),
            "encoded_audio_string": data.item(),
            "content_type": "audio/wav",
        }

    return _numbered(tag, "audio", map(encoded, sounds[:limit]), limit)


def of_tensor(tag: str, x: np.ndarray, metadata: Any) -> Any:
    from tensorboard.util.tensor_util import make_tensor_proto  # slow to import

    return Summary(value=[Summary.Value(tag=tag, tensor=make_tensor_proto(x), metadata=metadata)])


def merged(parts: Iterable[bytes]) -> Any:
    try:
        summary = Summary(value=[x for each in parts for x in Summary.FromString(each).value])
    except DecodeError:
        raise InvalidArgumentError.of("An input of tf.summary.merge is no summary.") from None
    seen = set()
    for value in summary.value:
        if value.tag and value.tag in seen:
            raise InvalidArgumentError.of(f"Duplicate tag {value.tag} found in summary inputs")
        seen.add(value.tag)
    return summary
