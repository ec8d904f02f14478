"""Finding the output shapes of torch code by calling it on zeros of two sizes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from torchtfutil.base import host_copies, modes
from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error
from torchtfutil.base.torch_internals import buffer_places, registered_modules
from torchtfutil.network.body import Template

# Each attempt probes with two pairs of (batch size, size of any other free axis). The larger one
# is for networks that downsample many times, or that split the batch into groups.
_ATTEMPTS = (((2, 32), (4, 64)), ((16, 256), (32, 512)))

Result = TypeVar("Result")


def probe(
    name: str,
    inputs: Sequence[Template],
    device: torch.device,
    call: Callable[[list[torch.Tensor]], Result],
) -> tuple[Result, Result]:
    failures = []
    for sizes in _ATTEMPTS:
        try:
            with torch.no_grad(), modes.holding(modes.probing, True):
                small, large = (call([_zeros(x, *size, device) for x in inputs]) for size in sizes)
            return small, large
        except Error:
            raise
        except Exception as error:
            failures.append(error)
    raise Error(
        f"{name} failed on zeros of input_shapes={[each.shape for each in inputs]}: "
        f"{type(failures[0]).__name__}: {failures[0]}. Check input_shapes and input_dtypes."
    ) from failures[0]


def describe(name: str, tensor: torch.Tensor) -> Template:
    return Template(name, list(tensor.shape), tensor.dtype)


def generalize(small: Template, large: Template) -> Template:
    """An axis whose size differs between the two probes is free."""
    pairs = zip(small.shape, large.shape, strict=False)
    return Template(small.name, [a if a == b else None for a, b in pairs], small.dtype)


def check_arguments(name: str, bind: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    try:
        bind(*args, **kwargs)
    except TypeError as error:
        raise Error(f"The arguments do not fit {name}: {error}.") from error


@contextmanager
def buffers_preserved(module: nn.Module) -> Iterator[None]:
    """Looking at a network must not advance its counters and running statistics."""
    buffers = [b for b in module.buffers() if not nn.parameter.is_lazy(b)]
    with claim(writes=[*module.modules(), *buffers]):
        saved = [b.clone() for b in buffers]
        try:
            yield
        finally:
            for buffer, value in zip(buffers, saved, strict=True):
                buffer.data.copy_(value)
            host_copies.doubt(buffers)  # they may hold what the block has assigned


@contextmanager
def attributes_preserved(module: nn.Module) -> Iterator[None]:
    """Undoes assignments such as `self.cache = x`, to buffers too."""
    tables = [t for x in registered_modules(module) for t in (vars(x), buffer_places(x))]
    saved = list(map(dict, tables))
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.update(before)
            for name in table.keys() - before.keys():
                del table[name]


def _zeros(template: Template, batch: int, other: int, device: torch.device) -> torch.Tensor:
    sizes = [(other if i else batch) if n is None else n for i, n in enumerate(template.shape)]
    return torch.zeros(sizes, dtype=template.dtype, device=device)
