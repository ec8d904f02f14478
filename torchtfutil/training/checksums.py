"""Checksums of tensors' bytes. Version counters would miss a write through `.data` or NumPy."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import xxhash

_ROW_BYTES = 1024


def checksum(data: Any) -> int:
    """Of text or bytes. It fits an int64."""
    return xxhash.xxh3_64_intdigest(data.encode() if isinstance(data, str) else data) >> 1


def checksums(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """An int64 for each tensor. On a GPU it takes a few kernels in all, and no wait."""
    memories = [each.detach().to(device).contiguous() for each in tensors]
    memories = [each.as_strided([each.numel()], [1]).view(torch.uint8) for each in memories]
    if device.type == "cpu":
        return torch.tensor([checksum(each.numpy()) for each in memories], device=device)
    return weighted_sums(memories)


def weighted_sums(memories: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each 8 bytes times an odd number that depends on their place, summed with overflow."""
    sizes = tuple(map(len, memories))
    padding, owners, row_weights, column_weights = _plan(sizes, memories[0].device)
    parts = [part for each in memories for part in (each, padding[: -len(each) % _ROW_BYTES])]
    rows = torch.cat(parts).view(torch.int64).view(-1, len(column_weights))
    sums = rows.mul_(column_weights).sum(1) * row_weights
    return sums.new_zeros(len(sizes)).index_add_(0, owners, sums)


@functools.lru_cache(maxsize=16)
def _plan(sizes: tuple[int, ...], device: torch.device) -> list[torch.Tensor]:
    with torch.device("cpu"):
        counts = torch.tensor([-(-size // _ROW_BYTES) for size in sizes])
        row_weights = torch.cat([2 * torch.arange(count) + 1 for count in counts.tolist()])
        column_weights = torch.tensor([checksum(str(i)) | 1 for i in range(_ROW_BYTES // 8)])
        padding = torch.zeros(_ROW_BYTES, dtype=torch.uint8)
    plan = padding, torch.repeat_interleave(counts), row_weights, column_weights
    return [each.to(device) for each in plan]
