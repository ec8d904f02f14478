"""The files that `apply` reads and writes."""

from pathlib import Path

import numpy as np
from PIL import Image

from torchtfutil import pictures
from torchtfutil.errors import Error, warn
from torchtfutil.files import atomic_write
from torchtfutil.gan.image_files import EXTENSIONS, upright
from torchtfutil.network.body import Template

Range = tuple[float, float]
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def listed(paths: list[Path]) -> list[Path]:
    """A folder stands for the images and arrays directly in it."""
    found = []
    for path in (each.expanduser() for each in paths):
        if not path.exists():
            raise Error(f"There is no file {path}. Check the path.")
        inside = sorted(path.glob("[!.]*")) if path.is_dir() else []
        inside = [each for each in inside if each.suffix.lower() in (*EXTENSIONS, ".npy")]
        if path.is_dir() and not inside:
            raise Error(f"{path} holds no images or .npy arrays. Check the path.")
        found += inside or [path]
    return found


def read(path: Path, template: Template, span: Range, resize: bool) -> np.ndarray:
    """An array stays as it is, but for a batch axis. An image takes the input's layout."""
    if is_array(path):
        try:
            array = np.load(path, allow_pickle=False)
            return array[None] if array.ndim == len(template.shape) - 1 else array
        except (OSError, ValueError, EOFError, AttributeError) as error:
            raise Error(f"Cannot read {path} as an array: {error}.") from error
    shape = template.shape[-3:]
    is_first = len(shape) == 3 and shape[0] in _MODES and shape[2] not in _MODES
    *size, channels = [*shape[1:], shape[0]] if is_first else shape or [0]
    if len(template.shape) not in (3, 4) or channels not in (*_MODES, None):
        raise Error(
            f"The input {template.name} has shape {template.shape}, which no image fits. Pass an "
            ".npy array."
        )
    pixels = _pixels(path, channels or 3, size, resize)
    values = pixels * ((span[1] - span[0]) / 255) + span[0]
    values = values if template.dtype.is_floating_point else values.round()
    values = values.transpose(2, 0, 1) if is_first else values
    return values[None] if len(template.shape) == 4 else values


def _pixels(path: Path, channels: int, size: list[int | None], resize: bool) -> np.ndarray:
    try:
        with Image.open(path) as stored:
            image = upright(stored, keeps_alpha=channels == 4)
    except Exception as error:  # decoders raise errors of many kinds
        reason = "it is no image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise Error(f"Cannot read {path}: {reason}. Replace it or leave it out.") from error
    wanted = size[1] or image.width, size[0] or image.height
    if wanted != image.size and not resize:
        raise Error(
            f"{path} is {image.width}x{image.height}, but the network takes {wanted[0]}x"
            f"{wanted[1]}. Add --resize; or if a graph works at any size, free its shape, as in "
            "--input x:0=?,?,?,3."
        )
    if channels == 1 and np.ptp(np.asarray(image), axis=2).any():
        warn("The network takes one channel, so images in colour are turned grey.")
    image = image.resize(wanted, Image.Resampling.LANCZOS).convert(_MODES[channels])
    return np.asarray(image, np.float64).reshape(wanted[1], wanted[0], channels)


def write(result: np.ndarray, stem: Path, span: Range, as_array: bool) -> None:
    """As a PNG if it is one picture and the input was an image; otherwise as an array."""
    image = result[0] if result.ndim == 4 and len(result) == 1 else result
    if image.ndim == 3 and image.shape[2] not in _MODES:
        image = image.transpose(1, 2, 0)
    if as_array or image.ndim != 3 or image.shape[2] not in _MODES or not image.size:
        with atomic_write(f"{stem}.npy") as temporary, temporary.open("wb") as file:
            np.save(file, result)
        return
    low, high = (0, 255) if image.dtype == np.uint8 else span
    levels = (image.astype(np.float64) - low) * (255 / (high - low))
    if not np.isfinite(levels).all():
        raise Error(f"The output for {stem.name} is not finite. Check --range and --set.")
    if np.mean((levels < -64) | (levels > 319)) > 0.1:
        warn(
            f"The output for {stem.name} runs from {image.min():.3g} to {image.max():.3g}, far "
            f"outside {low:g} to {high:g}, and was clipped. Check --range and --out-range."
        )
    pictures.save_png(np.floor(levels + 0.5).clip(0, 255).astype(np.uint8), Path(f"{stem}.png"))
