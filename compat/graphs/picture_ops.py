"""The decoders and encoders of `tf.image`, for graph files and programs."""

from functools import partial
from typing import Any

import torch

from torchtfutil.compat.graphs import guesses
from torchtfutil.compat.graphs.nodes import UINT8
from torchtfutil.compat.graphs.string_ops import one_string, substr
from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.ir.kernel import kernel
from torchtfutil.compat.kernels import picture_codecs
from torchtfutil.compat.ops import arithmetic, arrangement, branches, subscripts
from torchtfutil.compat.ops.registry import CONVERTERS, graph_op, member, named, same
from torchtfutil.compat.trace import CONTEXT, Tensor, convert, emit, emit_like

_BYTE, _WORD = dtypes.as_dtype("uint8"), dtypes.as_dtype("uint16")
_STILL = "JPEG PNG GIF"  # TensorFlow's decoders of the first two take all three


def _decoded(
    op: str,
    contents: Any,
    allowed: str,
    channels: Any,
    dtype: dtypes.DType = _BYTE,
    keeps_frames: bool = False,
    jpeg_options: Any = (),
    name: str | None = None,
) -> Tensor:
    if (channels := int(channels or 0)) not in range(5):
        raise ValueError(f"An image cannot have {channels} channels.")
    shape: shapes.Shape = (None, None, channels or None)
    if keeps_frames:
        shape = (None, None, None, 3) if allowed == "GIF" else None
    options = dtype.torch, keeps_frames, jpeg_options, not supervisor.current().trusted
    args = (picture_codecs.decode, CONTEXT, one_string(contents), allowed, channels, *options)
    return emit(op, *args, shape=shape, dtype=dtype, name=name)


@graph_op("DecodePng")
def decode_png(
    contents: Any, channels: int = 0, dtype: Any = _BYTE, name: str | None = None
) -> Tensor:
    if (dtype := dtypes.as_dtype(dtype)) not in (_BYTE, _WORD):
        raise TypeError(f"A PNG is decoded to uint8 or uint16, not {dtype.name}.")
    return _decoded("DecodePng", contents, _STILL, channels, dtype, name=name)


def _jpeg(
    window: Tensor | None,
    contents: Any,
    channels: int = 0,
    ratio: int = 1,
    fancy_upscaling: bool = True,
    try_recover_truncated: bool = False,
    acceptable_fraction: float = 1,
    dct_method: str = "",
    name: str | None = None,
) -> Tensor:
    """A file that is cut off is an error, even with `try_recover_truncated`."""
    if ratio not in (1, 2, 4, 8) or dct_method not in ("", "INTEGER_FAST", "INTEGER_ACCURATE"):
        raise ValueError(f"A JPEG has no ratio {ratio} with the dct_method {dct_method!r}.")
    if not (is_fast := dct_method != "INTEGER_ACCURATE") and not fancy_upscaling:
        supervisor.unsupported("INTEGER_ACCURATE without fancy_upscaling")
    if try_recover_truncated and acceptable_fraction < 1:
        supervisor.unsupported("the recovery of a JPEG that is cut off")
    options = (int(ratio), bool(fancy_upscaling), is_fast, window)
    return _decoded("DecodeJpeg", contents, _STILL, channels, jpeg_options=options, name=name)


decode_jpeg = graph_op("DecodeJpeg")(named("decode_jpeg", partial(_jpeg, None)))


def decode_and_crop_jpeg(contents: Any, crop_window: Any, *args: Any, **options: Any) -> Tensor:
    window = convert(crop_window, dtypes.int32)
    top, left, height, width = arrangement.unstack(window, 4)
    image = _jpeg(window, contents, *args, **options)
    return subscripts.slice_(image, [top, left, 0], [height, width, -1])


same("DecodeAndCropJpeg", decode_and_crop_jpeg, **CONVERTERS["DecodeJpeg"].defaults)


@graph_op("DecodeBmp")
def decode_bmp(contents: Any, channels: int = 0, name: str | None = None) -> Tensor:
    return _decoded("DecodeBmp", contents, "BMP", channels, name=name)


@graph_op("DecodeGif")
def decode_gif(contents: Any, name: str | None = None) -> Tensor:
    return _decoded("DecodeGif", contents, "GIF", 3, keeps_frames=True, name=name)


def decode_image(
    contents: Any,
    channels: Any = None,
    dtype: Any = _BYTE,
    name: str | None = None,
    expand_animations: bool = True,
) -> Tensor:
    """Its rank is unknown, since an animation has frames."""
    if channels not in (None, 0, 1, 3, 4):
        raise ValueError(f"tf.image.decode_image cannot give {channels} channels.")
    x, scaled = one_string(contents), partial(member("image.convert_image_dtype"), dtype=dtype)

    def in_bytes() -> Tensor:
        image = _decoded("decode_image", x, f"{_STILL} BMP", channels, keeps_frames=True, name=name)
        if not expand_animations:
            shape = (None, None, channels or None)
            image = emit_like("Identity", _first_frame, image, shape=shape)
        return scaled(image)

    if dtype == _BYTE:
        return in_bytes()
    return branches.cond(_is("PNG", x), lambda: scaled(decode_png(x, channels, _WORD)), in_bytes)


@graph_op("DecodeImage")
def decode_image_node(
    contents: Tensor, *, channels: int = 0, dtype: int = UINT8, expand_animations: bool = True
) -> Tensor:
    image = decode_image(contents, channels, dtypes.as_dtype(dtype), None, expand_animations)
    return with_assumed_rank(image, channels or None)


def with_assumed_rank(image: Tensor, channels: int | None = None) -> Tensor:
    if image.static_shape is not None or (rank := guesses.assumed_rank()) is None:
        return image
    if rank not in (3, 4):
        raise ValueError("a decoded image has 3 axes, or 4 if it is a GIF")
    return guesses.with_rank(image, (*[None] * (rank - 1), channels))


@kernel()
def _first_frame(x: torch.Tensor) -> torch.Tensor:
    return x[0] if x.ndim == 4 else x


def _is(kind: str, contents: Any, name: str | None = None) -> Tensor:
    mark = picture_codecs.MARKS[kind]
    return arithmetic.equal(substr(contents, 0, len(mark)), mark, name)


def is_jpeg(contents: Any, name: str | None = None) -> Tensor:
    return _is("JPEG", contents, name)


@graph_op("ExtractJpegShape")
def extract_jpeg_shape(
    contents: Any, output_type: Any = dtypes.int32, name: str | None = None
) -> Tensor:
    dtype = dtypes.as_dtype(output_type)
    args = (picture_codecs.jpeg_shape, CONTEXT, one_string(contents), dtype.torch)
    return emit("ExtractJpegShape", *args, shape=(3,), dtype=dtype, name=name)


def _encoded(op: str, function: Any, image: Tensor, *args: Any, name: str | None) -> Tensor:
    shapes.merge(image.static_shape, (None,) * 3)
    return emit(op, function, image, *args, shape=(), dtype=dtypes.string, name=name)


@graph_op("EncodePng")
def encode_png(image: Any, compression: int = -1, name: str | None = None) -> Tensor:
    x = convert(image, _WORD if getattr(image, "dtype", None) == "uint16" else _BYTE)
    batch = (x.static_shape or ())[:-3]
    shapes.merge(x.static_shape, (*batch, None, None, None))
    args = (picture_codecs.encode_png, x, int(compression))
    return emit("EncodePng", *args, shape=batch, dtype=dtypes.string, name=name)


@graph_op("EncodeJpeg")
def encode_jpeg(
    image: Any,
    format: str = "",
    quality: int = 95,
    progressive: bool = False,
    optimize_size: bool = False,
    chroma_downsampling: bool = True,
    density_unit: str = "in",
    x_density: int = 300,
    y_density: int = 300,
    xmp_metadata: str = "",
    name: str | None = None,
) -> Tensor:
    channels = {"": (1, 3), "grayscale": (1,), "rgb": (3,)}.get(format)
    if channels is None or density_unit not in ("in", "cm") or not 0 <= quality <= 100:
        raise ValueError(
            f"A JPEG cannot have the format {format!r}, the density_unit {density_unit!r} and the "
            f"quality {quality}."
        )
    options = {
        "quality": int(quality),
        "progressive": bool(progressive),
        "optimize": bool(optimize_size),
        "subsampling": 2 if chroma_downsampling else 0,
        "dpi": (int(x_density), int(y_density)),
    }
    args = (channels, list(options.items()), density_unit == "cm", xmp_metadata)
    return _encoded(
        "EncodeJpeg", picture_codecs.encode_jpeg, convert(image, _BYTE), *args, name=name
    )


@graph_op("EncodeJpegVariableQuality")
def encode_jpeg_at(image: Tensor, quality: Tensor) -> Tensor:
    args = (picture_codecs.encode_jpeg_at, convert(image, _BYTE), quality)
    return _encoded("EncodeJpegVariableQuality", *args, name=None)
