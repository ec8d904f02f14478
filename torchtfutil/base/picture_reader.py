"""Reading a picture as a viewer shows it, and naming what is left out."""

import functools
import io
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms

from torchtfutil.base.errors import Error, warn

# The formats that we read. Pillow's other readers lose the range of values, or run Ghostscript.
_EXTENSIONS = {
    "PNG": ".png .apng",
    "JPEG": ".jpg .jpeg .jpe .jfif .jif .pjpeg .pjp .mpo",
    "JPEG2000": ".jp2 .j2k .jpx .jpf",
    "BMP": ".bmp .dib",
    "DIB": "",
    "GIF": ".gif",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "PPM": ".ppm .pgm .pbm .pnm .pfm",
    "QOI": ".qoi",
    "PCX": ".pcx",
    "SGI": ".sgi",
    "SUN": ".ras",
    "DDS": ".dds",
    "TGA": ".tga",
}
_SUFFIXES = tuple(" ".join(_EXTENSIONS.values()).split())
_LITTER = (".ds_store", "thumbs.db", "desktop.ini", "__macosx")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MOST_NAMED = 100  # more skipped files of one extension are counted, not named
Opener = Callable[[], IO[bytes]]


class _UnknownLevels(Exception):
    pass


class Header(NamedTuple):
    size: tuple[int, int]  # width and height, once it is upright
    is_grey: bool
    frames: int
    has_alpha: bool
    is_turned: bool


def header(path: Path, opener: Opener | None = None) -> Header:
    """Decodes no pixels, and so misses a PNG's rotation tag if that comes after them."""
    with _opened(path, opener) as image:
        # Pillow turns a TIFF by itself.
        is_on_its_side = image.format != "TIFF" and _orientation(image) in (5, 6, 7, 8)
        return Header(
            image.size[::-1] if is_on_its_side else image.size,
            Image.getmodebase(image.mode) == "L",
            getattr(image, "n_frames", 1),
            image.has_transparency_data,
            _orientation(image) in _TURNS,
        )


def read(path: Path, keeps_alpha: bool, opener: Opener | None = None) -> Image.Image:
    """The first frame, upright and in 8-bit sRGB: as RGBA, or as RGB over white."""
    with _opened(path, opener) as stored:
        _scale_clear_colour(stored)
        stored.load()
        return _as_shown(stored, keeps_alpha)


def as_shown(image: Image.Image, keeps_alpha: bool) -> Image.Image:
    """`read`, for a picture that is open already."""
    try:
        image.load()
        return _as_shown(image, keeps_alpha)
    except (_UnknownLevels, OSError) as error:
        raise Error(f"Cannot read the picture: {error}. Give one of 8 bits a channel.") from error


def _as_shown(stored: Image.Image, keeps_alpha: bool) -> Image.Image:
    image = _in_srgb(_in_8_bits(stored), stored.info)
    if (turn := _TURNS.get(_orientation(stored))) is not None:
        image = image.transpose(turn)
    if image.mode == "RGBA" and not keeps_alpha:  # transparent pixels often hold garbage
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image).convert("RGB")
    return image.convert("RGBA") if keeps_alpha else image


def has_colour(image: Image.Image) -> bool:
    """Whether its channels differ by more than the one level that a colour profile can add."""
    red, *others = (np.asarray(band, np.int16) for band in image.split()[:3])
    return any(np.abs(red - other).max() > 1 for other in others)


def is_picture(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") or _is_litter(part) for part in PurePosixPath(name).parts)


def name_left_out(folder: Path, names: Iterable[str]) -> None:
    """Warns of skipped files, except those of Windows and macOS. A folder's name ends in /."""
    kinds: dict[str, dict[str, None]] = {}
    for name in sorted(names):
        parts = name.split("/")
        if any(map(_is_litter, parts)):
            continue
        if hidden := [depth for depth, part in enumerate(parts[:-1], 1) if part.startswith(".")]:
            name = "/".join([*parts[: hidden[0]], ""])
        is_plain = not (is_hidden(name) or name.endswith("/"))
        kinds.setdefault(PurePosixPath(name).suffix.lower() if is_plain else "", {})[name] = None
    named = [
        f"all {len(each)} {kind} files" if kind and len(each) > _MOST_NAMED else ", ".join(each)
        for kind, each in kinds.items()
    ]
    if named:
        warn(f"Left out of {folder}, as hidden or no picture that can be read: {', '.join(named)}.")


def name_lost_frames(frames: Mapping[Any, int]) -> None:
    if lost := [f"{path} ({count})" for path, count in frames.items() if count > 1]:
        warn(f"All frames or pages but the first are left out of {', '.join(lost)}.")


def _is_litter(part: str) -> bool:
    return part.startswith("._") or part.lower() in _LITTER


@contextmanager
def _opened(path: Path, opener: Opener | None) -> Iterator[Any]:
    Image.init()
    formats = [name for name in _EXTENSIONS if name in Image.OPEN]
    try:
        with (
            opener() if opener else path.open("rb") as file,
            Image.open(file, "r", formats) as image,
        ):
            if _tag(image, "NewSubfileType", 0) & 1:  # as in a camera's raw file
                raise ValueError("only a small preview of it can be read")
            yield image
    except Image.UnidentifiedImageError as error:
        raise Error(
            f"Cannot read {path}: it is no image, or one of a kind that cannot be read (such as "
            "HEIC, or colour in floats). Save it as a PNG, or remove it."
        ) from error
    except _UnknownLevels as error:
        raise Error(f"Cannot read {path}: {error}. Scale it, and save it as a PNG.") from error
    except Exception as error:  # decoders raise errors of many kinds
        reason = getattr(error, "strerror", None) or error
        raise Error(f"Cannot read {path}: {reason}. Replace or remove it.") from error


def _tag(image: Any, name: str, default: int) -> int:
    """A TIFF tag's value. If there is one for each channel, the first."""
    value = getattr(image, "tag_v2", {}).get(ExifTags.Base[name], default)
    return value[0] if isinstance(value, tuple) else value


def _orientation(image: Any) -> Any:
    with suppress(SyntaxError, ValueError, struct.error):  # viewers ignore damaged tags
        # The base class's method, because a PNG's own would decode the pixels.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return None


def _scale_clear_colour(image: Any) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not the value that stands for transparent."""
    if image.format == "PNG" and (clear := image.info.get("transparency")) is not None:
        packing = image.tile[0][3]
        if packing == "RGB;16B":
            image.info["transparency"] = tuple(each >> 8 for each in clear)
        elif (white := {"1": 1, "L;2": 3, "L;4": 15}.get(packing)) and clear <= white:
            image.info["transparency"] = clear * 255 // white


def _in_8_bits(image: Any) -> Image.Image:
    """Scales grey of more than 8 bits down, which Pillow would clip instead."""
    if _tag(image, "SampleFormat", 1) == 2:
        raise _UnknownLevels("its pixels are signed integers, with no agreed black and white")
    if image.mode == "La":
        return image.convert("LA")
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if image.mode == "F":
        white, is_known = 1, values.min() >= -0.1 and values.max() <= 1.1
    else:
        values, bits = values.astype(np.uint32), _tag(image, "BitsPerSample", 16)
        white = 2**bits - 1
        # Small 32-bit values would show as black. They are more likely counts than levels.
        is_known = bits <= 16 or not 0 < values.max() < 2**24
    if not is_known:
        raise _UnknownLevels(
            f"its pixels run from {values.min():g} to {values.max():g}, where black is 0 and white "
            f"is {white}"
        )
    levels = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    is_negative = _tag(image, "PhotometricInterpretation", 1) == 0
    grey = Image.fromarray(255 - levels if is_negative else levels)
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _in_srgb(image: Image.Image, tags: dict[Any, Any]) -> Image.Image:
    """As RGB, or RGBA if it has transparency."""
    plain = image.convert("RGBA" if image.has_transparency_data else "RGB")
    mode = (
        "CMYK" if image.mode == "CMYK" else "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    )
    if profile := tags.get("icc_profile"):
        if (transform := _transform(profile, mode)) is None:
            return plain
        shown = transform.apply(image if mode == "CMYK" else plain.convert(mode))
    elif (gamma := tags.get("gamma")) and "srgb" not in tags and abs(gamma * 2.2 - 1) > 0.05:
        shown = plain.convert("RGB").point(lambda x: round(255 * (x / 255) ** (1 / (gamma * 2.2))))
    else:
        return plain
    if plain.mode == "RGBA":
        shown.putalpha(plain.getchannel("A"))
    return shown


@functools.lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Into sRGB. None if that changes nothing, or if the profile is unusable, as viewers do."""
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    colours = (17 * np.indices([16, 16, 16], np.uint8)).reshape(3, 64, 64).transpose(1, 2, 0)
    sample = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(sample), int) - np.asarray(sample.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
