"""Operations on each element or each pixel, which can write over their operand."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtfutil.compat.ir.kernel import kernel, kernel_of


@kernel(measures=True)
def mean_square(x: Tensor, axes: Sequence[int]) -> Tensor:
    if tuple(axes) != (1,) or x.dtype != torch.float32:
        return x.square().mean(tuple(axes), keepdim=True)
    return torch.linalg.vector_norm(x, dim=1, keepdim=True).square_().div_(x.shape[1])


@kernel(pixelwise=True, takes_out=True)
def normalize_pixels(x: Tensor, epsilon: float, out: Tensor | None = None) -> Tensor:
    return torch.mul(x, mean_square(x, (1,)).add_(epsilon).rsqrt_(), out=out)


def overwriting(function: Callable[..., Tensor], spare: int | None, *operands: Any) -> Tensor:
    """Writes into the operand at index `spare`, if the result has its shape and type."""
    if spare is None or not _covers(operands[spare], operands):
        return function(*operands)
    if in_place := kernel_of(function).in_place:
        return in_place(*operands)
    return function(*operands, out=operands[spare])


def _covers(x: Tensor, operands: Sequence[Any]) -> bool:
    others = [each for each in operands if isinstance(each, Tensor) and each is not x]
    if any(each.dtype != x.dtype for each in others):
        return False
    return broadcast([x.shape, *(each.shape for each in others)]) == x.shape


def broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """`torch.broadcast_shapes` is slow, and imports SymPy."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and result[axis] not in (1, size):
                raise ValueError(f"the shapes {list(map(list, shapes))} do not fit each other")
            result[axis] = result[axis] if size == 1 else size
    return tuple(result)


def broadcast_size(*sizes: int) -> int:
    return broadcast([[size] for size in sizes])[0]
