"""The orders of axes that lead from TensorFlow's layouts to torch's, and back."""

import itertools
from dataclasses import dataclass

import torch

Shape = tuple[int, ...]
Axes = tuple[int, ...]


@dataclass
class Conversion:
    """Turns a stored tensor into a variable's value, and back.

    It accepts any of `shapes`, reshapes to the last of them, and permutes by `axes`. `axes=None`
    copies the tensor as it is.
    """

    shapes: list[Shape]
    axes: Axes | None = None

    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        return value if self.axes is None else value.reshape(self.shapes[-1]).permute(self.axes)

    def undo(self, value: torch.Tensor, shape: Shape) -> torch.Tensor:
        return value if self.axes is None else value.permute(inverse(self.axes)).reshape(shape)


def to_torch(rank: int) -> Axes:
    """A kernel's last two axes come first, swapped: [..., in, out] becomes [out, in, ...].

    A transposed convolution's [..., out, in] becomes [in, out, ...] in the same way.
    """
    return (rank - 1, rank - 2, *range(rank - 2))


def inverse(axes: Axes) -> Axes:
    return tuple(map(axes.index, range(len(axes))))


def permuted(shape: Shape, axes: Axes) -> Shape:
    return tuple(shape[axis] for axis in axes)


def long_axes(shape: Shape) -> Shape:
    """The sizes other than 1."""
    return tuple(size for size in shape if size != 1)


def rival_orders(stored: Shape, wanted: Shape, harmless_too: bool = False) -> list[Axes]:
    """The usual orders of axes that turn one shape into the other and rearrange the values.

    `harmless_too` adds the orders that move only axes of size 1, and so rearrange nothing.
    """
    rank = len(stored)
    if rank < 2:
        return []
    # A kernel, a kernel whose inputs and outputs keep their order, and pictures.
    likely = [to_torch(rank), (rank - 2, rank - 1, *range(rank - 2))]
    likely += [(0, rank - 1, *range(1, rank - 1))]
    likely += [*map(inverse, likely), *(itertools.permutations(range(3)) if rank == 3 else ())]

    def moves(axes: Axes) -> bool:
        long = [axis for axis in axes if harmless_too or stored[axis] > 1]
        return long != sorted(long)

    return [x for x in dict.fromkeys(likely) if permuted(stored, x) == wanted and moves(x)]
