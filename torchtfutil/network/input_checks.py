"""Checking a call's inputs against the network's templates."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import STRING, as_strings, as_tensor, as_type, fits
from torchtfutil.base.devices import home_of
from torchtfutil.base.errors import Error, counted, listing
from torchtfutil.base.keywords import CUSTOMARY_ARGUMENTS
from torchtfutil.base.transfers import upload
from torchtfutil.network.body import Body, Template


def by_name(
    network: str, body: Body, given: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[int, Any], dict[str, Any]]:
    """A call's inputs by their place, and its other keywords. One dict may hold named inputs."""
    is_dict = len(given) == 1 and isinstance(given[0], Mapping)
    inputs, rest = {} if is_dict else dict(enumerate(given)), dict(kwargs)
    names = [each.name for each in body.signature().inputs] if is_dict or kwargs else []
    for key, value in [*given[0].items(), *kwargs.items()] if is_dict else kwargs.items():
        # A plain copy, since comparing a followed keyword would count as reading it.
        index = _place(str(key), names, body)
        if index is None and is_dict and key in given[0]:
            raise Error(f"{network} has no input {key!r}. Its inputs are {listing(names)}.")
        if index is None or (index in inputs and str(key) in CUSTOMARY_ARGUMENTS):
            continue
        if index in inputs:
            raise Error(f"Input {names[index]} of {network} is given twice. Leave one out.")
        inputs[index] = value
        rest.pop(key, None)
    return inputs, rest


def _place(key: str, names: list[str], body: Body) -> int | None:
    """A graph's input also goes by its tensor's name, and by the last part of its own."""
    bare = [name.removesuffix(":0") for name in names]
    if (key := key.removesuffix(":0")) in bare:
        return bare.index(key)
    found = [index for index, name in enumerate(bare) if name.endswith(f"/{key}")]
    return found[0] if len(found) == 1 and not body.takes_argument(key) else None


def in_order(
    network: str, body: Body, inputs: Mapping[int, Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """All inputs, with `None` for those that are left out. The call must have no use for them."""
    templates = body.signature().inputs
    if missing := [x for index, x in enumerate(templates) if index not in inputs]:
        unused = body.unused_inputs(kwargs)
        if needed := [x.name for x in missing if x.name not in unused]:
            hint = f" It uses {listing(needed)}: pass a value, or None for zeros."
            raise Error(_miscounted(network, templates, list(inputs.values())) + hint)
    return [inputs.get(index) for index in range(max(len(inputs), len(templates)))]


def _miscounted(network: str, templates: Sequence[Template], inputs: Sequence[Any]) -> str:
    expected = ", ".join(f"{each.name} {each.shape}" for each in templates)
    given = ", ".join(str(list(x.shape)) if hasattr(x, "shape") else _kind(x) for x in inputs)
    return (
        f"{network} takes {counted(len(templates), 'input')} ({expected}) but was given "
        f"{len(inputs)} ({given})."
    )


def check_count(network: str, templates: Sequence[Template], inputs: Sequence[Any]) -> None:
    if len(inputs) != len(templates):
        hint = " Pass None for an input of zeros." if len(inputs) < len(templates) else ""
        raise Error(_miscounted(network, templates, inputs) + hint)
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
    first = next(iter(rows_by_input.values()), None)
    if any(rows != first for rows in rows_by_input.values()):
        sizes = ", ".join(f"{name} has {rows}" for name, rows in rows_by_input.items())
        raise Error(f"The inputs of {network} must have equally many rows, but {sizes}.")
    return first


def prepare(
    network: str, templates: Sequence[Template], inputs: Sequence[Any], device: torch.device
) -> list[Any]:
    """Checked tensors of the right type on the network's device. `None` becomes zeros.

    Strings are NumPy's object arrays.
    """
    if all(0 in each.shape for each in templates[len(inputs) :]):  # labels of width 0
        inputs = [*inputs, *[None] * (len(templates) - len(inputs))]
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
            rows[template.name] = tensor.shape[0]  # `len` would fix the size in an export
        if (home := home_of(template.dtype, device)) != device:  # the GPU could not make the cast
            tensor = tensor.to(home)
        tensors.append(tensor if is_text else upload(as_type(tensor, template.dtype, what), home))
    batch = common_rows(network, rows)
    if batch is None:
        batch = next((x.shape[0] for x in tensors if x is not None and x.ndim), 1)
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
    return torch.zeros(shape, dtype=template.dtype, device=home_of(template.dtype, device))


def _kind(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"
