"""Copied into exported source, for convolutions whose sizes are only known at run time."""

from torch import Tensor

from torchtfutil.compat.kernels import kernels
from torchtfutil.compat.kernels.kernels import Padding, Sizes


def pad_same(x: Tensor, w: Tensor, strides: Sizes, dilations: Sizes) -> Tensor:
    spans = kernels.filter_spans(w, dilations)
    return kernels.pad(x, kernels.padding_widths("SAME", x.shape[2:], spans, strides), 0)


def crop_transposed(
    y: Tensor, w: Tensor, sizes: Sizes, strides: Sizes, padding: Padding, dilations: Sizes
) -> Tensor:
    """Cuts or extends the whole result of a transposed convolution to `sizes`."""
    widths = kernels.padding_widths(padding, sizes, kernels.filter_spans(w, dilations), strides)
    axes = zip(widths, sizes, y.shape[2:], strict=True)
    return kernels.pad(y, [(-start, size + start - whole) for (start, _), size, whole in axes], 0)
