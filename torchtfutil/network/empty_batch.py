"""A call on no rows. Some layers, such as grouped convolutions, cannot take one in torch."""

from collections.abc import Callable, Sequence

import torch

from torchtfutil.base import modes
from torchtfutil.base.errors import Error
from torchtfutil.base.structures import leaves
from torchtfutil.network.body import Outputs, Signature, Template
from torchtfutil.network.input_checks import has_free_batch

Call = Callable[[Sequence[torch.Tensor]], Outputs]


def is_given(signature: Signature, tensors: Sequence[torch.Tensor]) -> bool:
    return any(map(_is_empty, signature.inputs, tensors))


def outputs(
    name: str, signature: Signature, tensors: Sequence[torch.Tensor], call: Call
) -> Outputs:
    """The call's outputs. If it fails on no rows, empty tensors of the right shapes."""
    try:
        return call(tensors)
    except Exception as error:  # a user's module may raise anything
        failure = error
    shapes = [[0, *(size or 0 for size in y.shape[1:])] for y in signature.outputs]
    if not all(has_free_batch(y) and None not in y.shape[1:] for y in signature.outputs):
        # Each size is taken to grow evenly with the number of rows.
        pairs = zip(*(_shapes(rows, signature, tensors, call) for rows in (2, 4)), strict=True)
        shapes = [[2 * a - b for a, b in zip(*pair, strict=True)] for pair in pairs]
    if not all(min(shape, default=1) == 0 for shape in shapes):
        raise Error(f"{name} cannot compute on no rows ({failure}). Pass one or more.") from failure
    empty = tuple(
        tensors[0].new_zeros(shape, dtype=y.dtype)
        for shape, y in zip(shapes, signature.outputs, strict=True)
    )
    return empty[0] if len(empty) == 1 else empty


def _is_empty(template: Template, tensor: torch.Tensor) -> bool:
    return has_free_batch(template) and len(tensor) == 0


def _shapes(
    rows: int, signature: Signature, tensors: Sequence[torch.Tensor], call: Call
) -> list[torch.Size]:
    zeros = [
        x.new_zeros(rows, *x.shape[1:]) if _is_empty(template, x) else x
        for template, x in zip(signature.inputs, tensors, strict=True)
    ]
    with torch.no_grad(), modes.holding(modes.probing, True):
        return [y.shape for y in leaves(call(zeros))]
