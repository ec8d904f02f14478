"""A network's result: a tensor, or tensors and `None` in nested tuples, lists and dicts."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from torchtfutil.base.errors import Error
from torchtfutil.base.structures import leaves, map_leaves


def as_list(result: Any) -> list[Any]:
    """Its outputs, in the order of the network's templates."""
    return [each for each in leaves(result) if each is not None]


def refilled(result: Any, outputs: Iterable[Any]) -> Any:
    """The same structure around other outputs."""
    rest = iter(outputs)
    return map_leaves(lambda each: None if each is None else next(rest), result)


def is_flat(result: Any) -> bool:
    """Whether the legacy libraries could give it: one output, or a tuple of them."""
    parts = result if isinstance(result, tuple | list) else [result]
    return not any(each is None or isinstance(each, tuple | list | Mapping) for each in parts)


def named(result: Any) -> list[tuple[str, Any]]:
    """Each output under its path, such as `logits`, `output0` or `state.1`."""
    return [(name, each) for name, each in _walk(result, "") if each is not None]


def checked(network: str, result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return result
    outputs = named(result)
    wrong = [f"{type(y).__name__} as {name}" for name, y in outputs if not torch.is_tensor(y)]
    if wrong or not outputs:
        raise Error(
            f"{network} must return a tensor, or tensors and None in tuples, lists and dicts, but "
            f"returned {wrong[0] if wrong else 'no tensor'}."
        )
    return tuple(result) if isinstance(result, list) and is_flat(result) else result


def _walk(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, tuple | list | Mapping):
        yield path or "output", tree
        return
    numbers = [index if path else f"output{index}" for index in range(len(tree))]
    keys = getattr(tree, "_fields", numbers)
    for key, part in tree.items() if isinstance(tree, Mapping) else zip(keys, tree, strict=True):
        yield from _walk(part, f"{path}.{key}" if path else str(key))
