"""Pure kernels between image files and pixels, which give the pixels of TensorFlow's decoders.

Those ignore rotation tags and colour profiles, unlike `base.picture_reader`.
"""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageSequence
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from torch import Tensor

from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.kernels import jpeg_pixels
from torchtfutil.compat.kernels.string_values import Strings, require_bytes, strings

MARKS = {"JPEG": b"\xff\xd8\xff", "PNG": b"\x89PNG\r\n\x1a\n", "GIF": b"GIF8", "BMP": b"BM"}
# `Image.open` would add a limit on pixels of its own, with a warning.
_READERS: dict[str, Any] = {"JPEG": JpegImageFile, "PNG": PngImageFile, "GIF": GifImageFile}
_WORKING_BYTES = 48  # that decoding can need for a pixel
#: Pillow reads only the high bytes of 16-bit colour. These layouts give the low ones.
_LOW_BYTES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L", "LA;16B": "RGBA"}
_GREY_WEIGHTS = np.array([9797, 19234, 3737])  # in 32,768ths, as libpng rounds them


def _format(contents: Strings, allowed: str) -> str:
    if contents.ndim:
        raise ValueError(f"an image must be one string, not {list(contents.shape)} of them")
    for name in allowed.split():
        if contents.item().startswith(MARKS[name]):
            return name
    kinds = allowed.replace(" ", " or ")
    raise ValueError(f"the data is no {kinds} image: it starts with {contents.item()[:12]!r}")


@contextmanager
def _opened(data: bytes, kind: str) -> Iterator[Any]:
    try:
        with _READERS[kind](io.BytesIO(data)) as image:
            yield image
    except (OSError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError) as error:
        raise ValueError(f"the {kind} image is damaged: {error}") from error


def _require_room(image: Any, frames: int) -> None:
    """A small file can hold any number of pixels."""
    needed = image.width * image.height * (_WORKING_BYTES + 6 * frames)
    require_bytes(needed, f"decoding a {image.format} of {image.width}x{image.height} pixels")


def decode(
    context: Context,
    contents: Strings,
    allowed: str,
    channels: int,
    dtype: torch.dtype = torch.uint8,
    keeps_frames: bool = False,
    jpeg_options: Any = (),
    guarded: bool = True,
) -> Tensor:
    """`allowed` lists formats. With `keeps_frames`, a GIF has a leading axis.

    Only a stranger's graph is `guarded`, and limited in its pixels.
    """
    kind, data = _format(contents, allowed), contents.item()
    if kind == "BMP":
        pixels = _bmp(data, channels)
    else:
        with _opened(data, kind) as image:
            if guarded:
                _require_room(image, 0)
            if kind == "PNG":
                pixels = _png(image, data, channels, 8 * dtype.itemsize)
            elif kind == "JPEG":
                pixels = jpeg_pixels.read(image, channels, *jpeg_options)
            else:
                pixels = _gif(image, channels, keeps_frames, guarded)
    if pixels.itemsize != dtype.itemsize:
        raise ValueError(f"a {kind} image cannot be decoded to 16 bits")
    return torch.from_numpy(np.require(pixels, requirements=["C", "W"])).to(context.device)


def jpeg_shape(context: Context, contents: Strings, dtype: torch.dtype) -> Tensor:
    with _opened(contents.item(), _format(contents, "JPEG")) as image:
        return torch.tensor([*image.size[::-1], image.layers], dtype=dtype, device=context.device)


def _gif(image: Any, channels: int, keeps_frames: bool, guarded: bool) -> np.ndarray:
    if channels not in (0, 3):
        raise ValueError(f"a GIF has 3 channels, not {channels}")
    if not keeps_frames and image.n_frames > 1:
        raise ValueError(f"the GIF has {image.n_frames} frames; use tf.image.decode_gif")
    count, frames = image.n_frames, []
    for frame in ImageSequence.Iterator(image):
        if guarded:  # each time, since a frame can enlarge the canvas
            _require_room(frame, count)
        frames.append(np.asarray(frame.convert("RGB")))
    return np.stack(frames) if keeps_frames else frames[0]


def _bmp(data: bytes, channels: int) -> np.ndarray:
    """TensorFlow takes the stored bytes as they are, with no palette or masks."""
    start, width, height, bits = struct.unpack_from("<10xi4xii2xH", data.ljust(30, b"\0"))
    if bits not in (8, 24, 32) or channels not in (0, bits // 8, 3, 4):
        raise ValueError(f"a BMP of {bits} bits cannot be decoded to {channels} channels")
    count, stride = bits // 8, (width * bits + 31) // 32 * 4
    if width <= 0 or not 0 <= start <= len(data) - stride * abs(height):
        raise ValueError("the BMP image is damaged or compressed")
    rows = np.frombuffer(data, np.uint8, stride * abs(height), start).reshape(-1, stride)
    pixels = rows[:: 1 if height < 0 else -1, : width * count].reshape(-1, width, count)
    channels = channels or count
    pixels = pixels[..., ([2, 1, 0, count - 1] if count > 1 else [0] * 4)[:channels]]
    if channels == 4 > count:
        pixels[..., 3] = 255
    return pixels


def _png(image: Any, data: bytes, channels: int, bits: int) -> np.ndarray:
    depth, colour_type = data[24:26]
    pixels, clear = _png_samples(image, data, depth), image.info.get("transparency")
    colours = pixels[..., : 3 if colour_type & 2 else 1]
    alpha, white = pixels[..., colours.shape[2] :], np.iinfo(pixels.dtype).max
    channels = channels or pixels.shape[2]
    if channels % 2 == 0 and not alpha.size:
        alpha = np.full_like(colours[..., :1], 2**depth - 1 if clear is None else white)
        if clear is not None:
            # Pillow gives the white of a 1-bit picture as 1 or as 255, by its version.
            level = np.array(bool(clear) if depth == 1 else clear) * (white // (2**depth - 1))
            alpha[(colours == level).all(2)] = 0
    if channels < 3 and colours.shape[2] == 3:
        colours = _grey(colours, 0.45455 if "srgb" in image.info else image.info.get("gamma", 1))
    elif channels >= 3 and colours.shape[2] == 1:
        colours = colours.repeat(3, 2)
    pixels = colours if channels % 2 else np.concatenate([colours, alpha], 2)
    if bits == 16:
        return pixels if depth == 16 else pixels * np.uint16(257)
    return (pixels >> 8).astype(np.uint8) if depth == 16 else pixels


def _png_samples(image: Any, data: bytes, depth: int) -> np.ndarray:
    """The stored channels in 8 or 16 bits, with a palette looked up."""
    layout = image.tile[0][3] if image.tile else None
    if image.mode in ("P", "1"):
        has_alpha = "transparency" in image.info
        image = image.convert("L" if image.mode == "1" else "RGBA" if has_alpha else "RGB")
    pixels: Any = np.atleast_3d(image).astype(np.uint16 if depth == 16 else np.uint8, copy=False)
    if layout not in _LOW_BYTES:
        return pixels
    with _opened(data, "PNG") as again:
        again.tile = [(*again.tile[0][:3], _LOW_BYTES[layout])]
        low = np.asarray(again)
    return pixels[..., ::3] << 8 | low[..., 1::2] if layout == "LA;16B" else pixels << 8 | low


def _grey(colours: np.ndarray, gamma: float) -> np.ndarray:
    """libpng mixes in linear light if the file states its gamma, and leaves grey pixels alone."""
    white = np.iinfo(colours.dtype).max
    if abs(gamma - 1) <= 0.05 or gamma <= 0:
        mixed = (colours @ _GREY_WEIGHTS + (2**14 if white > 255 else 0)) >> 15
    else:
        levels = np.arange(white + 1) / white
        linear, stored = (
            np.rint(white * levels**power).astype(int) for power in (1 / gamma, gamma)
        )
        mixed = stored[(linear[colours] @ _GREY_WEIGHTS + 2**14) >> 15]
        mixed = np.where(np.ptp(colours, 2) == 0, colours[..., 0], mixed)
    return mixed.astype(colours.dtype)[..., None]


def _pixels(image: Tensor, channels: tuple[int, ...]) -> np.ndarray:
    if image.ndim != 3 or image.shape[2] not in channels or not image.numel():
        raise ValueError(
            f"an image must be [height, width, channels], not empty, and with a count of channels "
            f"in {channels}, but is {list(image.shape)}"
        )
    return image.numpy(force=True)


def encode_png(image: Tensor, compression: int) -> Strings:
    """By hand, since Pillow cannot write 16-bit colour."""

    def chunk(content: bytes) -> bytes:
        return (len(content) - 4).to_bytes(4) + content + zlib.crc32(content).to_bytes(4)

    if image.ndim > 3:  # TensorFlow 2 takes batches
        files = [encode_png(each, compression).item() for each in image.flatten(0, -4)]
        return strings(files).reshape(image.shape[:-3])
    pixels = _pixels(image, (1, 2, 3, 4))
    height, width, channels = pixels.shape
    rows = pixels.astype(pixels.dtype.newbyteorder(">"), "C").reshape(height, -1).view(np.uint8)
    changes = np.diff(rows, axis=0, prepend=np.uint8(0))  # filter 2, which each row then names
    packed = zlib.compress(np.insert(changes, 0, 2, 1).tobytes(), compression)
    header = struct.pack(">IIBB3x", width, height, 8 * pixels.itemsize, (0, 4, 2, 6)[channels - 1])
    chunks = map(chunk, (b"IHDR" + header, b"IDAT" + packed, b"IEND"))
    return strings(MARKS["PNG"] + b"".join(chunks))


def encode_jpeg(
    image: Tensor, channels: tuple[int, ...], options: Any, is_metric: bool, xmp: str
) -> Strings:
    """`options` are pairs of Pillow's keywords and values."""
    pixels, file = _pixels(image, channels), io.BytesIO()
    note = b"http://ns.adobe.com/xap/1.0/\0" + xmp.encode()
    extra = b"\xff\xe1" + (len(note) + 2).to_bytes(2) + note if xmp else b""
    is_grey = pixels.shape[2] == 1
    settings = {**dict(options), "extra": extra, **({"subsampling": 0} if is_grey else {})}
    Image.fromarray(pixels[..., 0] if is_grey else pixels).save(file, "JPEG", **settings)
    if is_metric:
        file.getbuffer()[13] = 2  # the unit in the JFIF header
    return strings(file.getvalue())


def encode_jpeg_at(image: Tensor, quality: Tensor) -> Strings:
    if quality.ndim or not 0 <= quality <= 100:
        raise ValueError(f"the quality must be one number from 0 to 100, not {quality.tolist()}")
    options = {"quality": int(quality), "subsampling": 2, "dpi": (300, 300)}
    return encode_jpeg(image, (1, 3), options.items(), False, "")
