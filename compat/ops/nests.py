"""Nested lists, tuples and dicts of tensors."""

import copy
from collections import namedtuple
from collections.abc import Iterable
from typing import Any

from torchtfutil.base.structures import Walker
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.exposed import Exposed, names
from torchtfutil.compat.ops.registry import relay, tf


def named_results(name: str, fields: str) -> Any:
    """A tuple class whose fields stored source may read."""
    members = {"EXPOSED": names(fields), "__slots__": ()}
    return type(name, (namedtuple(name, fields), Exposed), members)


def _rebuilt(structure: Any, parts: list[Any]) -> Any:
    if isinstance(structure, list):
        return parts
    if isinstance(structure, tuple):
        return type(structure)(*parts) if hasattr(type(structure), "_fields") else tuple(parts)
    result = copy.copy(structure)  # keeps the class, and the order of the keys
    result.update(dict(zip(sorted(structure), parts, strict=True)))
    return result


# Each step is charged, because a list that holds another list twice doubles the work.
NEST = Walker(
    (list, tuple, dict),
    sorts_keys=True,
    visit=lambda part: supervisor.spend(supervisor.STEPS),
    rebuild=_rebuilt,
)


@tf("nest.flatten")
def flatten(structure: Any, expand_composites: bool = False) -> list[Any]:
    return list(NEST.leaves(structure))


@tf("nest.pack_sequence_as")
def pack(structure: Any, flat_sequence: Iterable[Any], expand_composites: bool = False) -> Any:
    leaves, count = list(flat_sequence), len(flatten(structure))
    if len(leaves) != count:
        raise ValueError(f"expected a structure of {count} values, got {len(leaves)}")
    remaining = iter(leaves)
    return NEST.map(lambda leaf: next(remaining), structure)


@tf("nest.map_structure")
def map_structure(func: Any, *structure: Any, check_types: bool = True) -> Any:
    rows = zip(*map(flatten, structure), strict=True)
    return pack(structure[0], [relay(func, *row) for row in rows])
