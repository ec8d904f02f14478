"""Checksums of tensors' bytes. Version counters would miss a write through `.data` or NumPy."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import xxhash

from torchtfutil.base.transfers import upload

_ROW_BYTES = 1024


def checksum(data: Any) -> int:
    """Of text or bytes. It fits an int64."""
    return xxhash.xxh3_64_intdigest(data.encode() if isinstance(data, str) else data) >> 1


def checksums(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """An int64 for each tensor. On a GPU it takes a few kernels in all, and no wait."""
    memories = [each.detach().to(device).resolve_conj().contiguous() for each in tensors]
    memories = [each.as_strided([each.numel()], [1]).view(torch.uint8) for each in memories]
    if device.type == "cpu":
        return torch.tensor([checksum(each.numpy()) for each in memories], device=device)
    return weighted_sums(memories)


def weighted_sums(memories: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each 4 bytes times an odd number that depends on their place, summed with overflow.

    With 8 bytes, two changes of sign in the top bit would cancel each other.
    """
    sizes = tuple(map(len, memories))
    padding, owners, row_weights, column_weights = _plan(sizes, memories[0].device)
    parts = [part for each in memories for part in (each, padding[: -len(each) % _ROW_BYTES])]
    rows = torch.cat(parts).view(torch.int32).view(-1, len(column_weights))
    sums = (rows * column_weights).sum(1) * row_weights
    return sums.new_zeros(len(sizes)).index_add_(0, owners, sums)


@functools.lru_cache(maxsize=16)
def _plan(sizes: tuple[int, ...], device: torch.device) -> list[torch.Tensor]:
    counts, seeded = [-(-size // _ROW_BYTES) for size in sizes], torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        column_weights = torch.randint(2**62, [_ROW_BYTES // 4], generator=seeded) | 1
        weights = torch.randint(2**62, [max(counts)], generator=seeded) | 1
        row_weights = torch.cat([weights[:count] for count in counts])
        owners = torch.repeat_interleave(torch.tensor(counts))
        padding = torch.zeros(_ROW_BYTES, dtype=torch.uint8)
    return [upload(each, device) for each in (padding, owners, row_weights, column_weights)]
