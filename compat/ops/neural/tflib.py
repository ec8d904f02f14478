"""tflib's helpers for scopes, variables and images."""

from typing import Any

import torch

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ops import (
    arithmetic,
    arrangement,
    convolution,
    tf_scopes,
    tf_variables,
    types,
)
from torchtfutil.compat.ops.convolution import Layout
from torchtfutil.compat.ops.dnnlib import tflib_name
from torchtfutil.compat.trace.tensor import Tensor

tflib_name("erfinv")(arithmetic.unary("erfinv", torch.erfinv))
tflib_name("create_var_with_large_initial_value")(tf_variables.create_variable)


@tflib_name("absolute_name_scope")
def absolute_name_scope(scope: str) -> Any:
    return tf_scopes.name_scope(f"{scope}/")


@tflib_name("absolute_variable_scope")
def absolute_variable_scope(scope: str, **kwargs: Any) -> Any:
    target = tf_scopes.absolute_scope(name=scope, **kwargs)
    return tf_scopes.variable_scope(target, auxiliary_name_scope=False)


@tflib_name("convert_images_from_uint8", "convert_3d_images_from_uint8")
def convert_images_from_uint8(
    images: Any, drange: Any = (-1, 1), nhwc_to_nchw: bool = False, *, nhwdc_to_nchwd: bool = False
) -> Tensor:
    x, (low, high) = types.cast(images, dtypes.float32), drange
    x = Layout(None, x.rank - 2).enter(x) if nhwc_to_nchw or nhwdc_to_nchwd else x
    return x * ((high - low) / 255) + low


@tflib_name("convert_images_to_uint8", "convert_3d_images_to_uint8")
def convert_images_to_uint8(
    images: Any,
    drange: Any = (-1, 1),
    nchw_to_nhwc: bool = False,
    shrink: int = 1,
    uint8_cast: bool = True,
    *,
    nchwd_to_nhwdc: bool = False,
) -> Tensor:
    x, (low, high) = types.cast(images, dtypes.float32), drange
    if shrink > 1:
        layout = Layout.of(x.rank - 2, channels_first=True)
        x = convolution.pool(layout, x, "avg", shrink, shrink, "VALID", None)
    if nchw_to_nhwc or nchwd_to_nhwdc:
        x = arrangement.transpose(x, [0, *range(2, x.rank), 1])
    gain = 255 / (high - low)
    x = x * gain + (0.5 - low * gain)
    return types.cast(arithmetic.clip_by_value(x, 0, 255), "uint8") if uint8_cast else x
