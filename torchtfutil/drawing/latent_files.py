"""The file of W, with all else that its pictures depend on."""

import os
import zipfile
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchtfutil.base.arrays import as_array
from torchtfutil.base.errors import Error, listing
from torchtfutil.base.files import atomic_write
from torchtfutil.base.limits import limits

VERSION = 1
_MARK = "torchtfutil_latents"
_NOISE = "noise/"
_OWN_KEYS = ("w", "z", "classes", "seeds", "noise_mode", "truncation_psi", "truncation_cutoff")
AnyPath = str | os.PathLike[str]


@dataclass(eq=False)
class Latents:
    """Points of W or Z, a row for each picture. Arrays and tensors are kept as NumPy arrays."""

    #: [rows, layers, width]. One layer stands for all. [layers, width] or [width] is one row.
    w: Any = None
    z: Any = None  #: The network's first input. It is drawn if there is no `w`.
    classes: Any = None  #: A class number for each row.
    #: Values for the noise variables, by their names in `net.vars`: [rows, *variable.shape].
    noise: Mapping[str, Any] = field(default_factory=dict)
    seeds: Any = None  #: The seed of each row, for its noise and its name.
    noise_mode: str | None = None  #: The `noise` that `generate` uses by default.
    truncation_psi: float | None = None  #: The default for drawing `z`. A `w` has had it already.
    truncation_cutoff: int | None = None  #: Likewise.

    def __post_init__(self) -> None:
        if self.w is None and self.z is None:
            raise Error("Latents need w or z.")
        self.w, self.z = (as_numbers(getattr(self, key), key, np.float32) for key in ("w", "z"))
        if self.w is not None and self.w.ndim < 3:
            self.w = self.w.reshape(1, -1, self.w.shape[-1])
        self.z = None if self.z is None else np.atleast_2d(self.z)
        self.classes = as_numbers(self.classes, "classes", np.int64)
        self.seeds = as_numbers(self.seeds, "seeds", np.int64)
        self.noise = {k: as_numbers(v, f"noise {k}", np.float32) for k, v in self.noise.items()}
        arrays = {"z": self.z, "classes": self.classes, "seeds": self.seeds, **self.noise}
        for key, array in arrays.items():
            if array is not None and len(array) != len(self):
                raise Error(f"{key} must have {len(self)} rows, but has shape {list(array.shape)}.")

    def __len__(self) -> int:
        return len(self.z if self.w is None else self.w)

    def save(self, path: AnyPath) -> None:
        """Write an `.npz` file. stylegan2-ada-pytorch reads it with `--projected-w`."""
        own = {key: value for key in _OWN_KEYS if (value := getattr(self, key)) is not None}
        noise = {_NOISE + name: value for name, value in self.noise.items()}
        write_arrays(path, {_MARK: VERSION, **own, **noise})

    @staticmethod
    def load(path: AnyPath) -> "Latents":
        """Read what `save` or NVIDIA's projectors wrote, or one array in `.npy` or `.npz`."""
        arrays = read_arrays(path, _MARK, VERSION)
        try:
            if _MARK in arrays:
                own: dict[str, Any] = {
                    k: v if v.ndim else v.item() for k, v in arrays.items() if k in _OWN_KEYS
                }
                noise = {k.removeprefix(_NOISE): v for k, v in arrays.items() if _NOISE in k}
                return Latents(**own, noise=noise)
            key = _only_array(arrays)
            return Latents(z=arrays[key]) if key == "z" else Latents(arrays[key])
        except Error as error:
            raise Error(f"{path} is no usable file of W. {error}") from error


def _only_array(keys: Collection[str]) -> str:
    for key in ("w", "dlatents", "z", *(keys if len(keys) == 1 else ())):
        if key in keys:
            return key
    raise Error(f"It holds {listing(keys) or 'nothing'}, but no array named w, dlatents or z.")


def as_numbers(value: Any, name: str, dtype: type) -> Any:
    if value is None:
        return None
    array, is_whole = as_array(value, name), dtype is np.int64
    if array.dtype.kind not in ("iu" if is_whole else "iuf") or not array.ndim or not array.size:
        wanted = "whole numbers" if is_whole else "numbers"
        raise Error(f"{name} must be rows of {wanted}, not {array.dtype} {list(array.shape)}.")
    if is_whole and array.ndim != 1:
        raise Error(f"{name} must have one number for each row, but has shape {list(array.shape)}.")
    if not np.isfinite(array).all():
        raise Error(f"{name} has values that are not finite.")
    return array.astype(dtype)


def write_arrays(path: AnyPath, arrays: Mapping[str, Any]) -> None:
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        np.savez(file, **arrays)


def read_arrays(path: AnyPath, mark: str, version: int) -> dict[str, np.ndarray]:
    """The arrays of an `.npz` or `.npy` file. `mark` names the one that has the version."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = np.load(file)
            if not isinstance(content, np.ndarray):
                _check_size(path, content.zip)
            arrays = {"": content} if isinstance(content, np.ndarray) else dict(content)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(
            f"{path} is not a whole .npz or .npy file of numbers. Write it with np.save."
        ) from error
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from error
    if not all(isinstance(each, np.ndarray) for each in arrays.values()):  # as in torch.save's zip
        raise Error(f"{path} holds more than NumPy's arrays. Write it with np.save or np.savez.")
    if mark in arrays and arrays[mark].tolist() not in range(1, version + 1):
        raise Error(
            f"{path} has version {arrays[mark]} of its format, and this torchtfutil reads up to "
            f"{version}. Upgrade torchtfutil."
        )
    return arrays


def _check_size(path: AnyPath, archive: zipfile.ZipFile) -> None:
    if sum(each.file_size for each in archive.infolist()) > limits.decompressed_bytes:
        raise Error(f"{path} expands to more than torchtfutil.limits.decompressed_bytes allows.")
