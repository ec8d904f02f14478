"""The kernel that hands the summaries of stored source to the session."""

# mypy: disable-error-code="import-untyped"
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtfutil.base import torch_internals
from torchtfutil.base.errors import Error, warn
from torchtfutil.base.limits import limits
from torchtfutil.compat.ir.kernel import Continuity, Effect, kernel
from torchtfutil.state import summaries

_BUCKETS = 30
_ANCHOR = torch.zeros((), device="cpu")
# The pictures that wait to be written, which a stranger's source must not pile up.
_waiting: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()


@kernel(effect=Effect.STATE, continuity=Continuity.UNBOUNDED)
def record(kind: str, tag: str, value: Tensor, *conditions: Tensor) -> None:
    """Nothing is recorded unless all `conditions` hold."""
    is_symbolic = torch.compiler.is_exporting() or torch.jit.is_tracing()
    if torch.compiler.is_dynamo_compiling():
        _record_opaquely(_ANCHOR, kind, tag, value, list(conditions))
    elif not (is_symbolic or torch_internals.in_func_transform()):
        _record(kind, tag, value, conditions)


@torch.library.custom_op("torchtfutil::record_summary", mutates_args=["anchor"])
def _record_opaquely(
    anchor: Tensor, kind: str, tag: str, value: Tensor, conditions: list[Tensor]
) -> None:
    """A compiler keeps an operation without results only if it claims to change an input."""
    _record(kind, tag, value, conditions)


def _record(kind: str, tag: str, value: Tensor, conditions: Sequence[Tensor]) -> None:
    value = value.detach().real if value.is_complex() else value.detach()
    if kind == "average":
        holds = torch.stack([each.all() for each in conditions]).all() if conditions else True
        summaries.autosummary(tag, value, condition=holds)
    elif summaries.is_recording() and all(each.all() for each in conditions):
        try:
            _KINDS[kind](tag, value)
        except Error as error:  # TensorFlow's run of the outputs would not have failed
            summaries.add_summary(tag, partial(_left_out, tag, str(error)), None)


def _scalar(tag: str, value: Tensor) -> None:
    if value.numel() != 1:
        raise Error(f"A scalar cannot have the shape {list(value.shape)}.")
    summaries.add_summary(tag, partial(_encoded, "scalar", tag, value.float().sum()), None)


def _histogram(tag: str, value: Tensor) -> None:
    value = value.cpu()  # one wait, and float64
    x = value[value.isfinite()].double()
    if not len(x):
        raise Error("It has no finite values.")
    low, high = x.min().item(), x.max().item()
    edges = [low + (high - low) * (index + 1) / _BUCKETS for index in range(_BUCKETS)]
    buckets = torch.bucketize(x, x.new_tensor(edges[:-1]), right=high > low)
    counts = buckets.bincount(minlength=_BUCKETS).tolist()
    moments = low, high, len(x), x.sum().item(), x.square().sum().item()
    encode = partial(_encoded, "histogram_raw", tag, *moments, edges, counts)
    summaries.add_summary(tag, encode, None)


def _image(tag: str, value: Tensor) -> None:
    images = summaries.channels_last(value, "It", (1, 3, 4)) if value.ndim == 4 else None
    if images is None or not images.numel():
        raise Error(f"The shape {list(value.shape)} is not that of a batch of pictures.")
    for index, image in enumerate(images):
        if image.numel() + sum(x.numel() for x in list(_waiting.values())) > limits.source_bytes:
            raise Error("The waiting pictures would exceed torchtfutil.limits.source_bytes.")
        name = f"{tag}/{index}"
        _waiting[name] = pixels = as_pixels(image)
        encode = partial(_encoded, "image", name, pixels, dataformats="HWC")
        summaries.add_summary(name, encode, None)


def as_pixels(image: Tensor) -> Tensor:
    """As in tf.summary.image: the largest value is white, and 0 is grey if any is negative.

    A pixel with a value that is not finite is red.
    """
    if image.dtype == torch.uint8:
        return image.clone()
    x = image.float()
    is_finite = x.isfinite().all(-1, keepdim=True)
    x = torch.where(is_finite, x, 0)
    largest, is_signed = x.abs().max(), x.min() < 0
    scale = torch.where(largest < 1e-6, 0, torch.where(is_signed, 127, 255) / largest)
    red = 255 * (torch.arange(x.shape[-1], device=x.device) % 3 == 0)
    return torch.where(is_finite, x * scale + 128 * is_signed, red).to(torch.uint8)


def _other(tag: str, value: Tensor) -> None:
    raise Error("Only averages, tf.summary.scalar, histogram and image are supported.")


def _encoded(function: str, *args: Any, **options: Any) -> Any:
    from torch.utils.tensorboard import summary  # the writer has imported it

    return getattr(summary, function)(*args, **options)


def _left_out(tag: str, reason: str) -> Any:
    from tensorboard.compat.proto import summary_pb2

    warn(f"The summary {tag} of a network's source was not written. {reason}")
    return summary_pb2.Summary()


_KINDS = {"scalar": _scalar, "histogram": _histogram, "image": _image, "other": _other}
