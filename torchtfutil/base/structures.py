"""Nested lists, tuples and dicts, with anything else as a leaf."""

from collections.abc import Callable, Mapping, ValuesView
from typing import Any

from torchtfutil.base.errors import Error, counted

_SEQUENCES = (list, tuple, ValuesView)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return _like(tree, [map_leaves(function, each) for each in tree.values()])
    if isinstance(tree, _SEQUENCES):
        return _like(tree, [map_leaves(function, each) for each in tree])
    return function(tree)


def zip_leaves(
    function: Callable[[list[Any], str], Any], trees: list[Any], what: str, depth: int = -1
) -> Any:
    """One tree of `function(matching leaves, their place)`. What lies at `depth` is a leaf."""
    first = trees[0]
    if depth == 0:
        return function(trees, what)
    for tree in trees[1:]:
        if _outline(tree) != _outline(first):
            raise Error(
                f"{what} must have the same structure each time, but is {_outline(first)} and "
                f"then {_outline(tree)}."
            )
    if not isinstance(first, (Mapping, *_SEQUENCES)):
        return function(trees, what)
    trees = trees if isinstance(first, Mapping) else list(map(list, trees))
    keys = first if isinstance(first, Mapping) else range(len(first))
    parts = [zip_leaves(function, [t[k] for t in trees], f"{what}[{k!r}]", depth - 1) for k in keys]
    return _like(first, parts)


def _outline(tree: Any) -> str:
    if isinstance(tree, Mapping):
        return f"a dict with the keys {', '.join(sorted(map(repr, tree)))}"
    if isinstance(tree, _SEQUENCES):
        return f"a sequence of {counted(len(tree), 'item')}"
    return "a single value"


def _like(tree: Any, parts: list[Any]) -> Any:
    if isinstance(tree, Mapping):
        items = dict(zip(tree, parts, strict=True))
        return items if hasattr(tree, "default_factory") else type(tree)(items)  # type: ignore[call-arg]
    if hasattr(tree, "_make"):
        return tree._make(parts)
    return tuple(parts) if isinstance(tree, tuple) else parts
