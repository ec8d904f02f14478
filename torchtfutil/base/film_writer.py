"""Writing a film as mp4, as GIF or as a folder of pictures, one frame at a time."""

import itertools
import math
import numbers
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from torchtfutil.base.errors import Error
from torchtfutil.base.files import atomic_write
from torchtfutil.base.picture_writer import save_png, write_gif
from torchtfutil.base.pil_images import as_pixels

_FASTEST_GIF = 50  # viewers slow down a frame that lasts less than two hundredths of a second
_SMALLEST_MP4 = 128
# The numbers of ITU-T H.273, and FFmpeg's for the range of 16 to 235.
_BT709, _SRGB_CURVE, _LIMITED_RANGE = 1, 13, 1


def save_film(frames: Iterable[Any], path: str | os.PathLike[str], fps: float = 25) -> None:
    """Write frames, each as `to_pil` takes it, without holding them in memory.

    `path` ends in `.mp4` or `.gif`, or else is a folder for `frame00000.png` and so on. An earlier
    film there is replaced once the last frame is drawn. mp4 needs the extra `video`.
    """
    path = Path(path).expanduser()
    check_film(path, fps)
    if path.is_dir() or not path.suffix:
        _save_folder(_alike(frames), path)
        return
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        write = write_gif if path.suffix.lower() == ".gif" else _write_mp4
        write(_alike(frames), file, fps)


def check_film(path: Path, fps: float) -> None:
    """Raises what `save_film` would raise, before any time is spent on drawing."""
    suffix = path.suffix.lower()
    if not (isinstance(fps, numbers.Real) and 0.01 <= float(fps) <= 1000):
        raise Error(f"fps must be a number from 0.01 to 1000, not {fps!r}.")
    if suffix in (".gif", ".mp4") and path.is_dir():
        raise Error(f"{path} is a folder. Move it, or choose another name for the film.")
    if suffix not in (".gif", ".mp4") and not path.is_dir() and (suffix or path.exists()):
        raise Error(f"Cannot write a film to {path}. End it in .mp4 or .gif, or name a folder.")
    if suffix == ".gif" and fps > _FASTEST_GIF:
        raise Error(f"A GIF plays at most {_FASTEST_GIF} frames a second, not {fps:g}. Write mp4.")
    if suffix == ".mp4":
        _pyav()


def _alike(frames: Iterable[Any]) -> Iterator[np.ndarray]:
    shape = None
    for index, frame in enumerate(map(as_pixels, frames)):
        if frame.shape != (shape := shape or frame.shape):
            raise Error(f"Frame {index} has shape {list(frame.shape)}, the first {list(shape)}.")
        yield frame
    if shape is None:
        raise Error("A film needs at least one frame.")


def _save_folder(frames: Iterable[np.ndarray], folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".tmp", ".", folder) as drafts:
            for index, frame in enumerate(frames):
                save_png(frame, Path(drafts, f"frame{index:05d}.png"))
            for old in [x for x in folder.iterdir() if re.fullmatch(r"frame\d{5,}\.png", x.name)]:
                old.unlink()
            for new in list(Path(drafts).iterdir()):
                new.replace(folder / new.name)
    except OSError as error:
        raise Error(f"Cannot write frames to {folder}: {error.strerror or error}.") from error


def _pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise Error(
            "mp4 needs PyAV: pip install av, or install torchtfutil with its `video` extra."
        ) from error
    return av


def _write_mp4(frames: Iterator[np.ndarray], file: Any, fps: float) -> None:
    """H.264 in yuv420p, which is what every player takes."""
    av, rest = _pyav(), map(_for_mp4, frames)
    first = next(rest)
    with av.open(file, "w", format="mp4") as film:
        rate = Fraction(float(fps)).limit_denominator(1001)
        stream = film.add_stream("libx264", rate, {"crf": "16"})
        codec = stream.codec_context
        codec.height, codec.width, _ = first.shape
        codec.pix_fmt = "yuv420p"
        # Without tags, a player guesses the colour matrix from the size of the picture.
        codec.colorspace = codec.color_primaries = _BT709
        codec.color_trc, codec.color_range = _SRGB_CURVE, _LIMITED_RANGE
        converter = av.video.reformatter.VideoReformatter()
        for pixels in itertools.chain([first], rest):
            frame = converter.reformat(
                av.VideoFrame.from_ndarray(pixels, "rgb24"),
                format="yuv420p",
                dst_colorspace=_BT709,
                dst_color_range=_LIMITED_RANGE,
            )
            film.mux(stream.encode(frame))
        film.mux(stream.encode())


def _for_mp4(pixels: np.ndarray) -> np.ndarray:
    """RGB of an even size, since yuv420p has one colour for each square of four pixels."""
    if pixels.shape[2] == 4:  # on black
        pixels = (pixels[..., :3] * (pixels[..., 3:] / 255)).round().astype(np.uint8)
    if (side := min(pixels.shape[:2])) < _SMALLEST_MP4:
        factor = 2 * math.ceil(_SMALLEST_MP4 / side / 2)  # each pixel keeps its own colour
        pixels = pixels.repeat(factor, 0).repeat(factor, 1)
    height, width, channels = pixels.shape
    return np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 3 - channels)], "edge")
