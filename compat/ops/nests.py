"""Nested lists, tuples and dicts of tensors."""

import copy
from collections import namedtuple
from collections.abc import Iterable, Iterator
from typing import Any

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.exposed import Exposed, names
from torchtfutil.compat.ops.registry import tf


def named_results(name: str, fields: str) -> Any:
    """A tuple class whose fields stored source may read."""
    members = {"EXPOSED": names(fields), "__slots__": ()}
    return type(name, (namedtuple(name, fields), Exposed), members)


@tf("nest.flatten")
def flatten(structure: Any, expand_composites: bool = False) -> list[Any]:
    supervisor.spend(supervisor.STEPS)  # a list that holds another twice doubles the work
    if isinstance(structure, dict):
        return flatten([structure[key] for key in sorted(structure)])
    if isinstance(structure, list | tuple):
        return [leaf for each in structure for leaf in flatten(each)]
    return [structure]


@tf("nest.pack_sequence_as")
def pack(structure: Any, flat_sequence: Iterable[Any], expand_composites: bool = False) -> Any:
    leaves, count = list(flat_sequence), len(flatten(structure))
    if len(leaves) != count:
        raise ValueError(f"expected a structure of {count} values, got {len(leaves)}")
    return _filled(structure, iter(leaves))


@tf("nest.map_structure")
def map_structure(func: Any, *structure: Any, check_types: bool = True) -> Any:
    rows = zip(*map(flatten, structure), strict=True)
    return pack(structure[0], [func(*row) for row in rows])


def _filled(structure: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(structure, dict):
        values = {key: _filled(structure[key], leaves) for key in sorted(structure)}
        result = copy.copy(structure)  # keeps the class, and the order of the keys
        result.update(values)
        return result
    if isinstance(structure, list | tuple):
        parts = [_filled(each, leaves) for each in structure]
        if hasattr(type(structure), "_fields"):
            return type(structure)(*parts)
        return parts if isinstance(structure, list) else tuple(parts)
    return next(leaves)
