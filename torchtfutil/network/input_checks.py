"""Checking a call's inputs against the network's templates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import STRING, as_strings, as_tensor, as_type, fits
from torchtfutil.base.errors import Error, counted
from torchtfutil.network.body import Template


def check_count(network: str, templates: Sequence[Template], inputs: Sequence[Any]) -> None:
    if len(inputs) != len(templates):
        expected = ", ".join(f"{each.name} {each.shape}" for each in templates)
        given = ", ".join(str(list(x.shape)) if hasattr(x, "shape") else _kind(x) for x in inputs)
        hint = " Pass None for an input that is not used." if len(inputs) < len(templates) else ""
        raise Error(
            f"{network} takes {counted(len(templates), 'input')} ({expected}) but was given "
            f"{len(inputs)} ({given}).{hint}"
        )
    if inputs and all(each is None for each in inputs):
        raise Error(f"All inputs of {network} are None. At least one must give the batch size.")


def check_shape(network: str, template: Template, shape: Sequence[int]) -> None:
    expected, given = template.shape, list(shape)
    if fits(expected, given):
        return
    hint = ""
    if fits(expected[1:], given):
        hint = f" Add a batch axis, as in {'[x]' if template.dtype == STRING else 'x[None]'}."
    elif len(given) > 2 and fits(expected, [given[0], given[-1], *given[1:-1]]):
        hint = " Move the channels ahead of the height and width."
    elif 0 in expected:
        hint = " The network does not use this input; pass None."
    raise Error(
        f"Input {template.name} of {network} must have shape {expected}, but has {given}.{hint}"
    )


def has_free_batch(template: Template) -> bool:
    return bool(template.shape) and template.shape[0] is None


def common_rows(network: str, rows_by_input: dict[str, int]) -> int | None:
    if len(set(rows_by_input.values())) > 1:
        sizes = ", ".join(f"{name} has {rows}" for name, rows in rows_by_input.items())
        raise Error(f"The inputs of {network} must have equally many rows, but {sizes}.")
    return next(iter(rows_by_input.values()), None)


def prepare(
    network: str, templates: Sequence[Template], inputs: Sequence[Any], device: torch.device
) -> list[Any]:
    """Checked tensors of the right type on the network's device. `None` becomes zeros.

    Strings are NumPy's object arrays.
    """
    check_count(network, templates, inputs)
    tensors: list[Any] = []
    rows = {}
    for template, value in zip(templates, inputs, strict=True):
        if value is None:
            tensors.append(None)
            continue
        what = f"Input {template.name} of {network}"
        is_text = template.dtype == STRING
        tensor: Any = as_strings(value, what) if is_text else as_tensor(value, what)
        check_shape(network, template, tensor.shape)
        # Labels of width 0 hold nothing, so their row count does not matter.
        if has_free_batch(template) and 0 not in template.shape:
            rows[template.name] = len(tensor)
        tensors.append(tensor if is_text else as_type(tensor, template.dtype, what).to(device))
    batch = common_rows(network, rows)
    if batch is None:
        batch = next((len(each) for each in tensors if each is not None and each.ndim), 1)
    return [
        zeros(network, template, batch, device) if tensor is None or 0 in template.shape else tensor
        for template, tensor in zip(templates, tensors, strict=True)
    ]


def zeros(network: str, template: Template, batch: int, device: torch.device) -> Any:
    if None in template.shape[1:]:
        raise Error(
            f"Input {template.name} of {network} cannot be None: its shape {template.shape} "
            "leaves the size open. Pass an array."
        )
    shape = [batch if size is None else size for size in template.shape]
    if template.dtype == STRING:
        return np.full(shape, b"", object)
    return torch.zeros(shape, dtype=template.dtype, device=device)


def _kind(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"
