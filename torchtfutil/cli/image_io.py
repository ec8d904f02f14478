"""The files that `apply` reads and writes."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from torchtfutil.base import picture_reader
from torchtfutil.base.arrays import dtype_name
from torchtfutil.base.errors import Error, warn
from torchtfutil.base.files import atomic_write
from torchtfutil.cli.value_ranges import Range
from torchtfutil.compat.formats.file_kinds import Kind, identify
from torchtfutil.network.body import Template

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def read_array(path: Path, template: Template) -> np.ndarray:
    """Adds the batch axis if the array lacks it."""
    if (found := identify(path)).kind not in (Kind.NPY, Kind.UNREADABLE):
        raise Error(f"{path} {found.complaint('an array', 'Write the array with numpy.save.')}")
    try:
        array = np.load(path, allow_pickle=False)
        return array[None] if array.ndim == len(template.shape) - 1 else array
    except (OSError, ValueError, EOFError) as error:
        raise Error(f"Cannot read {path} as an array: {error}.") from error


def read_picture(path: Path, template: Template, resize: bool) -> np.ndarray:
    """Bytes, [height, width, channels], that fit the input."""
    shape = template.shape[-3:]
    *size, channels = [*shape[1:], shape[0]] if _has_channels_first(template) else shape or [0]
    if len(template.shape) not in (3, 4) or channels not in (*_MODES, None):
        raise Error(
            f"The input {template.name} has shape {template.shape}, which no image fits. Pass an "
            ".npy array."
        )
    image = picture_reader.read(path, keeps_alpha=channels == 4)
    wanted = size[1] or image.width, size[0] or image.height
    if wanted != image.size and not resize:
        raise Error(
            f"{path} is {image.width}x{image.height}, but the network takes {wanted[0]}x"
            f"{wanted[1]}. Add --resize; or if a graph works at any size, free its shape, as in "
            "--input x:0=?,?,?,3."
        )
    if channels == 1 and picture_reader.has_colour(image):
        warn("The network takes one channel, so images in colour are turned grey.")
    image = image.resize(wanted, Image.Resampling.LANCZOS).convert(_MODES[channels or 3])
    return np.atleast_3d(np.asarray(image))


def as_input(pixels: np.ndarray, template: Template, span: Range) -> np.ndarray:
    """The values are looked up, so that only the result is as large as the picture."""
    levels = np.arange(256)
    values = levels * ((span[1] - span[0]) / 255) + span[0]
    if template.dtype == torch.bool:
        values = levels > 127
    elif not template.dtype.is_floating_point:
        bounds = torch.iinfo(template.dtype)
        if span[0] < bounds.min or span[1] > bounds.max:
            raise Error(
                f"The input {template.name} is {bounds.dtype}, which cannot hold "
                f"{span[0]:g},{span[1]:g}. Give a --range within {bounds.min},{bounds.max}."
            )
        values = values.round()
    pixels = pixels.transpose(2, 0, 1).copy() if _has_channels_first(template) else pixels
    values = values.astype(dtype_name(template.dtype))[pixels]
    return values[None] if len(template.shape) == 4 else values


def as_picture(result: np.ndarray) -> np.ndarray | None:
    """An output as [height, width, channels], if it is one picture."""
    if result.dtype == object:
        return None
    image = result[0] if result.ndim == 4 and len(result) == 1 else result
    if image.ndim == 3 and image.shape[2] not in _MODES:
        image = image.transpose(1, 2, 0)
    return image if image.ndim == 3 and image.shape[2] in _MODES and image.size else None


def write_array(result: np.ndarray, path: Path) -> None:
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        np.save(file, result)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Replace or remove it.") from error


def write_bytes(data: bytes, path: Path) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(data)


def _has_channels_first(template: Template) -> bool:
    shape = template.shape[-3:]
    return len(shape) == 3 and shape[0] in _MODES and shape[2] not in _MODES
