"""What was computed from the features of real images, kept in the cache folder."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from torchtfutil.base.cache_folder import cache_folder
from torchtfutil.base.checksums import checksum
from torchtfutil.base.errors import Error, warn
from torchtfutil.base.files import atomic_write
from torchtfutil.datasets.image_cache import delete_old
from torchtfutil.judging.shared_jobs import exchange

_VERSION = 1  # raise it when the same pictures and network would give other values


def cached(key: Any, sample: torch.Tensor, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
    """What `compute` gives. Every rank must call this.

    `sample` is the features of a few of the images, as they come out now. It shows a change that
    no key can: one in the code of a torch module, or of a library.
    """
    path = cache_folder("features") / xxhash.xxh3_128_hexdigest(ascii((_VERSION, key)).encode())
    values = _read(path, sample)
    if all(exchange(values is not None)):
        assert values is not None
        return values
    values = compute()
    if os.environ.get("LOCAL_RANK", "0") == "0":
        try:
            with atomic_write(path) as temporary:
                save_file({"values": values, "sample": sample, "sum": _sum(values)}, temporary)
            delete_old(path)
        except (Error, SafetensorError) as error:
            warn(f"The real images' features are not cached, and will be computed again: {error}")
    return values


def _read(path: Path, sample: torch.Tensor) -> torch.Tensor | None:
    with suppress(OSError, SafetensorError, KeyError, RuntimeError):
        stored = load_file(path)
        is_same = (stored["sample"] - sample).abs().max() <= 1e-4 * sample.abs().max()
        if is_same and stored["sum"] == _sum(stored["values"]):
            with suppress(OSError):
                path.touch()  # its time is that of the latest use
            return stored["values"]
    return None


def _sum(values: torch.Tensor) -> torch.Tensor:
    return torch.tensor(checksum(values.numpy()))
