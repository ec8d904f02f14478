"""tf.contrib.image's projective warps."""

from typing import Any

from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ops import arithmetic, arrangement, branches, creation, gathers, types
from torchtfutil.compat.ops.arithmetic import floor
from torchtfutil.compat.ops.registry import member, tf
from torchtfutil.compat.trace import Tensor, convert
from torchtfutil.compat.trace.conversion import as_sizes, from_sizes


@tf("contrib.image.flat_transforms_to_matrices")
def as_matrices(transforms: Any) -> Tensor:
    rows = arrangement.reshape(convert(transforms, dtypes.float32), [-1, 8])
    return arrangement.reshape(
        arrangement.pad(rows, [[0, 0], [0, 1]], constant_values=1), [-1, 3, 3]
    )


@tf("contrib.image.matrices_to_flat_transforms")
def as_rows(transform_matrices: Any) -> Tensor:
    entries = arrangement.reshape(transform_matrices, [-1, 9])
    return entries[:, :8] / entries[:, 8:]


@tf("contrib.image.compose_transforms")
def compose_transforms(first: Any, *others: Any) -> Tensor:
    product = as_matrices(first)
    for each in others:
        product = arithmetic.matmul(product, as_matrices(each))
    return as_rows(product)


def _affine(*entries: Any, like: Tensor) -> Tensor:
    zeros = creation.zeros_like(like)
    return arrangement.stack([zeros + each for each in (*entries, 0, 0)], 1)


@tf("contrib.image.angles_to_projective_transforms")
def rotations(angles: Any, image_height: Any, image_width: Any, name: str | None = None) -> Tensor:
    turns = arrangement.reshape(convert(angles, dtypes.float32), [-1])
    cos, sin = arithmetic.cos(turns), arithmetic.sin(turns)
    bottom, right = (convert(size, dtypes.float32) - 1 for size in (image_height, image_width))
    across = (right - (cos * right - sin * bottom)) / 2
    down = (bottom - (sin * right + cos * bottom)) / 2
    return _affine(cos, sin * -1, across, sin, cos, down, like=turns)


@tf("contrib.image.translations_to_projective_transforms")
def translations_of(translations: Any, name: str | None = None) -> Tensor:
    back = arrangement.reshape(convert(translations, dtypes.float32), [-1, 2]) * -1
    return _affine(1, 0, back[:, 0], 0, 1, back[:, 1], like=back[:, 0])


@tf("contrib.image.rotate")
def rotate(
    images: Any, angles: Any, interpolation: str = "NEAREST", name: str | None = None
) -> Tensor:
    height, width = types.cast(arrangement.shape_of(_batch(convert(images)))[1:3], dtypes.float32)
    return transform(images, rotations(angles, height, width), interpolation, None, name)


@tf("contrib.image.translate")
def translate(
    images: Any, translations: Any, interpolation: str = "NEAREST", name: str | None = None
) -> Tensor:
    return transform(images, translations_of(translations), interpolation, None, name)


def _batch(x: Tensor) -> Tensor:
    if x.rank not in (2, 3, 4):
        raise TypeError(f"images must have 2, 3 or 4 axes, got the shape {x.shape}")
    return x if x.rank == 4 else x[None] if x.rank == 3 else x[None, :, :, None]


@tf("contrib.image.transform")
def transform(
    images: Any,
    transforms: Any,
    interpolation: str = "NEAREST",
    output_shape: Any = None,
    name: str | None = None,
) -> Tensor:
    """Each row of `transforms` projects an output pixel into the input. Outside it is zero."""
    if interpolation.upper() not in ("NEAREST", "BILINEAR"):
        supervisor.unsupported(f"transform by {interpolation:.20}")
    given = convert(images)
    x, rows = _batch(given), types.stop_gradient(convert(transforms, dtypes.float32))
    area = arrangement.shape_of(x)[1:3]
    size = area if output_shape is None else from_sizes(as_sizes(output_shape, 2))
    is_blended = x.dtype.is_integer and interpolation.upper() == "BILINEAR"
    pixels = types.cast(x, dtypes.float32) if is_blended else types.stop_gradient(x)
    warped = types.cast(_warp(pixels, rows, interpolation.upper(), size), x.dtype)

    def gradient(dy: Tensor) -> Tensor:
        # TensorFlow does not transpose the sampling: it warps the gradient back, at each order.
        return transform(dy, as_rows(member("linalg.inv")(as_matrices(rows))), interpolation, area)

    y = branches.custom_gradient(lambda _: (warped, gradient))(x)
    return types.identity(y if given.rank == 4 else y[0] if given.rank == 3 else y[0, ..., 0], name)


def _warp(x: Tensor, rows: Tensor, interpolation: str, size: Tensor) -> Tensor:
    a, b, c, d, e, f, g, h = arrangement.unstack(arrangement.reshape(rows, [-1, 8, 1, 1]), 8, 1)
    batch, *area, _ = arrangement.shape_of(x)
    v, u = (types.cast(creation.range_(n), dtypes.float32) for n in size)
    v, per_image = v[:, None], creation.zeros([batch, 1, 1])
    depth = g * u + h * v + 1 + per_image
    places = (d * u + e * v + f) / depth, (a * u + b * v + c) / depth
    bordered = arrangement.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]])

    def read(*whole: Tensor) -> Tensor:
        indices = [
            types.cast(arithmetic.clip_by_value(i + 1, 0, types.cast(n + 1, i.dtype)), dtypes.int32)
            for i, n in zip(whole, area, strict=True)
        ]
        return gathers.gather_nd(bordered, arrangement.stack(indices, -1), batch_dims=1)

    if interpolation == "NEAREST":  # halves round away from zero
        return read(*(arithmetic.sign(i) * floor(arithmetic.absolute(i) + 0.5) for i in places))
    top, left = map(floor, places)
    down, across = (types.cast(i - floor(i), x.dtype)[..., None] for i in places)
    upper, lower = (
        (read(row, left + 1) - (first := read(row, left))) * across + first
        for row in (top, top + 1)
    )
    return (lower - upper) * down + upper
