"""tf.image's resizing."""

from functools import partial
from typing import Any

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.kernels import resize_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, types
from torchtfutil.compat.ops.convolution import IMAGES, Layout
from torchtfutil.compat.ops.registry import either, named, provide, tf
from torchtfutil.compat.trace import Size, Tensor, convert
from torchtfutil.compat.trace.conversion import as_number, as_sizes, static

# In the order of the numbers of tf.image.ResizeMethod.
_METHODS = {
    "BILINEAR": "bilinear",
    "NEAREST_NEIGHBOR": "nearest",
    "BICUBIC": "bicubic",
    "AREA": "area",
}
for _number, _name in enumerate(_METHODS):
    provide("tensorflow.image.ResizeMethod", _name)(_number)


def resized(
    layout: Layout,
    method: str,
    images: Any,
    size: Any,
    align_corners: bool = False,
    name: str | None = None,
    half_pixel_centers: bool = False,
) -> Tensor:
    if align_corners and half_pixel_centers:
        raise ValueError("align_corners and half_pixel_centers cannot both be set")
    x, sizes = layout.enter(convert(images)), _height_and_width(size)
    x = x if method == "nearest" else types.cast(x, dtypes.float32)
    args = (sizes, method, bool(align_corners), bool(half_pixel_centers))
    op, shape = f"Resize{method.title()}", (*x.dims[:2], *static(sizes))
    return layout.emit(op, resize_kernels.resize, x, *args, shape=shape, name=name)


def _height_and_width(size: Any) -> list[Size]:
    sizes = as_sizes(size, 2)
    if len(sizes) != 2 or 0 in static(sizes):
        raise ValueError(f"the new size must be a positive height and width, got {sizes}")
    return sizes


_in_image = provide("tensorflow.image")
resize_bilinear = _in_image(named("resize_bilinear", partial(resized, IMAGES, "bilinear")))
_in_image(named("resize_nearest_neighbor", partial(resized, IMAGES, "nearest")))
_in_image(named("resize_bicubic", partial(resized, IMAGES, "bicubic")))


@tf("image.resize_area")
def resize_area(
    images: Any, size: Any, align_corners: bool = False, name: str | None = None
) -> Tensor:
    return resized(IMAGES, "area", images, size, align_corners, name)


@tf("image.resize", "image.resize_images")
def resize(
    images: Any,
    size: Any,
    method: Any = 0,
    align_corners: bool = False,
    preserve_aspect_ratio: bool = False,
    name: str | None = None,
) -> Tensor:
    x = convert(images)
    if x.rank == 3:
        return resize(x[None], size, method, align_corners, preserve_aspect_ratio, name)[0]
    method = dict(enumerate(_METHODS.values())).get(method, method)
    if method not in _METHODS.values():
        raise ValueError(f"{method!r} is not a resize method")
    if preserve_aspect_ratio:
        area = types.cast(arrangement.shape_of(x)[1:3], dtypes.float32)
        ratios = types.cast(size, dtypes.float32) / area
        size = types.cast(arithmetic.round_(area * arithmetic.minimum(*ratios)), dtypes.int32)
    if None not in x.dims[1:3] and x.dims[1:3] == static(_height_and_width(size)):
        return x  # and so keeps its type, as in TensorFlow
    return resized(IMAGES, method, x, size, align_corners, name)


@tf("image.crop_and_resize")
def crop_and_resize(
    image: Any,
    boxes: Any,
    box_ind: Any = None,
    crop_size: Any = None,
    method: str = "bilinear",
    extrapolation_value: Any = 0,
    name: str | None = None,
    box_indices: Any = None,
) -> Tensor:
    if method not in ("bilinear", "nearest"):
        raise ValueError(f"method must be bilinear or nearest, got {method!r}")
    x, sizes = IMAGES.enter(types.cast(image, dtypes.float32)), _height_and_width(crop_size)
    boxes, images = convert(boxes, dtypes.float32), convert(either(box_indices, box_ind))
    boxes.set_shape([*images.dims, 4])
    args = (boxes, images, sizes, method == "nearest", as_number(extrapolation_value))
    shape, kernel = (boxes.dims[0], x.dims[1], *static(sizes)), resize_kernels.crop_and_resize
    return IMAGES.emit("CropAndResize", kernel, x, *args, shape=shape, name=name)
