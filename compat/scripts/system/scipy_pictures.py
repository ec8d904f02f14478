"""The picture functions of `scipy.misc` in SciPy 1.2.

All stretch an array that is not uint8 to the full range, and programs were tuned with that.
"""

import numbers
from typing import Any

import numpy as np
import PIL.Image

__all__ = ["bytescale", "fromimage", "imread", "imresize", "imrotate", "imsave", "toimage"]

_CHANNELS = {"RGB": 3, "YCbCr": 3, "RGBA": 4, "CMYK": 4}


def bytescale(
    data: np.ndarray, cmin: Any = None, cmax: Any = None, high: int = 255, low: int = 0
) -> np.ndarray:
    if data.dtype == np.uint8:
        return data
    least, most = data.min() if cmin is None else cmin, data.max() if cmax is None else cmax
    if not 0 <= low <= high <= 255 or most < least:
        raise ValueError("bytescale needs 0 <= low <= high <= 255, and cmin <= cmax.")
    data = data if data.dtype.kind == "f" else data.astype(np.float64)
    # With Python's numbers, float32 pixels stay float32, as they did in NumPy 1.
    scaled = (data - np.asarray(least).item()) * ((high - low) / (float(most - least) or 1)) + low
    return (np.clip(scaled, low, high) + 0.5).astype(np.uint8)


def toimage(
    arr: Any,
    high: int = 255,
    low: int = 0,
    cmin: Any = None,
    cmax: Any = None,
    pal: Any = None,
    mode: str | None = None,
    channel_axis: int | None = None,
) -> PIL.Image.Image:
    data = np.asarray(arr)
    if data.dtype.kind == "c" or not (
        data.ndim == 2 or (data.ndim == 3 and {3, 4} & {*data.shape})
    ):
        raise ValueError(f"An array of {data.dtype} with the shape {data.shape} is no picture.")
    if data.ndim == 3:
        if channel_axis is None:
            channel_axis = data.shape.index(3 if 3 in data.shape else 4)
        pixels = np.moveaxis(bytescale(data, cmin, cmax, high, low), channel_axis, -1)
        mode = mode or ("RGB" if pixels.shape[2] == 3 else "RGBA")
        if _CHANNELS.get(mode) != pixels.shape[2]:
            raise ValueError(f"A picture of mode {mode} cannot have {pixels.shape[2]} channels.")
        return PIL.Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
    if mode == "F":
        return PIL.Image.fromarray(data.astype(np.float32))
    if mode == "I":
        least, most = data.min() if cmin is None else cmin, data.max() if cmax is None else cmax
        levels = (data * 1.0 - least) * (high - low) / (most - least) + low
        return PIL.Image.fromarray(levels.astype(np.int32))
    if mode not in (None, "L", "P"):
        raise ValueError(f"An array of two axes cannot become a picture of mode {mode}.")
    picture = PIL.Image.fromarray(bytescale(data, cmin, cmax, high, low)).copy()
    if pal is not None or mode == "P":
        colours = np.arange(256).repeat(3) if pal is None else pal
        picture.putpalette(np.asarray(colours, np.uint8).tobytes())
    return picture


def fromimage(im: PIL.Image.Image, flatten: bool = False, mode: str | None = None) -> np.ndarray:
    if mode is None and im.mode == "P":
        mode = "RGBA" if "transparency" in im.info else "RGB"
    im = im if mode in (None, im.mode) else im.convert(mode)
    if flatten or im.mode == "1":
        im = im.convert("F" if flatten else "L")
    return np.array(im)


def imread(name: Any, flatten: bool = False, mode: str | None = None) -> np.ndarray:
    with PIL.Image.open(name) as picture:
        return fromimage(picture, flatten, mode)


def imsave(name: Any, arr: Any, format: str | None = None) -> None:
    toimage(arr, channel_axis=2).save(name, format)


def imresize(arr: Any, size: Any, interp: str = "bilinear", mode: str | None = None) -> np.ndarray:
    """`size` is a percentage if whole, a factor if a float, and otherwise the height and width."""
    picture = toimage(arr, mode=mode)
    if isinstance(size, numbers.Real):
        factor = float(size) / 100 if isinstance(size, numbers.Integral) else float(size)
        size = int(picture.height * factor), int(picture.width * factor)
    # Pillow rounds between its two passes, and has since changed their order for some sizes.
    is_weighted = picture.mode == "RGBA" and interp != "nearest"
    if (wanted := (int(size[1]), int(size[0]))) != picture.size:
        result = picture.convert("RGBa") if is_weighted else picture
        for each in ((wanted[0], picture.height), wanted):
            result = result.resize(each, _filter(interp))
        picture = result.convert("RGBA") if is_weighted else result
    return fromimage(picture)


def imrotate(arr: Any, angle: float, interp: str = "bilinear") -> np.ndarray:
    return fromimage(toimage(arr).rotate(angle, _filter(interp)))


def _filter(name: str) -> PIL.Image.Resampling:
    return PIL.Image.Resampling["BICUBIC" if name == "cubic" else name.upper()]
