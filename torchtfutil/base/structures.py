"""The one walker over nested lists, tuples and dicts, in which anything else is a leaf."""

from collections.abc import Callable, Iterator, Mapping, ValuesView
from dataclasses import dataclass
from typing import Any

from torchtfutil.base.errors import Error, counted

_SEQUENCES = (list, tuple, ValuesView)


def _like(tree: Any, parts: list[Any]) -> Any:
    """A container of `tree`'s kind that holds `parts`. Named tuples and dicts keep their class."""
    if isinstance(tree, tuple):
        return tree._make(parts) if hasattr(tree, "_make") else tuple(parts)
    if isinstance(tree, Mapping):
        items = dict(zip(tree, parts, strict=True))
        return items if hasattr(tree, "default_factory") else type(tree)(items)  # type: ignore[call-arg]
    return parts


@dataclass(frozen=True)
class Walker:
    """Which containers to open, and how to make them again."""

    kinds: tuple[type, ...] = (*_SEQUENCES, Mapping)
    #: Picks containers of those kinds that stay closed.
    is_leaf: Callable[[Any], bool] | None = None
    #: Walks a dict in the order of its sorted keys, as `tf.nest` does.
    sorts_keys: bool = False
    #: Is called with each container and leaf before it is looked at, so it can charge a budget.
    visit: Callable[[Any], None] | None = None
    #: Makes a container from the old one and its new parts, which are in the order of the walk.
    rebuild: Callable[[Any, list[Any]], Any] = _like

    def leaves(self, tree: Any) -> Iterator[Any]:
        if (parts := self._parts(tree)) is None:
            yield tree
            return
        for each in parts:
            if self.visit or isinstance(each, self.kinds):
                yield from self.leaves(each)
            else:  # most parts are leaves, and this spares each of them a call
                yield each

    def map(self, function: Callable[[Any], Any], tree: Any) -> Any:
        if (parts := self._parts(tree)) is None:
            return function(tree)
        return self.rebuild(tree, [self.map(function, each) for each in parts])

    def matching(self, tree: Any, other: Any) -> list[Any]:
        """For each leaf of `tree`, what `other` has in its place, even if that is a container."""
        if (parts := self._parts(tree)) is None:
            return [other]
        others = [other[key] for key in self._keys(tree)] if isinstance(tree, Mapping) else other
        return [each for pair in zip(parts, others, strict=True) for each in self.matching(*pair)]

    def _parts(self, tree: Any) -> Any:
        """What a container holds, or `None` for a leaf."""
        if self.visit:
            self.visit(tree)
        if not isinstance(tree, self.kinds) or (self.is_leaf and self.is_leaf(tree)):
            return None
        if type(tree) is tuple or not isinstance(tree, Mapping):  # the first test is quicker
            return tree
        return [tree[key] for key in self._keys(tree)]

    def _keys(self, tree: Mapping[Any, Any]) -> Any:
        return sorted(tree) if self.sorts_keys else tree


_USUAL = Walker()
map_leaves = _USUAL.map
#: For the arguments of a graph's nodes: it opens only lists and tuples, and makes tuples of both.
TUPLES = Walker((list, tuple), rebuild=lambda tree, parts: tuple(parts))


def leaves(tree: Any) -> list[Any]:
    return list(_USUAL.leaves(tree))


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


def checked_dict(values: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise Error(f"{what} must be a dict from names to tensors, not {type(values).__name__}.")
    for name in values:
        if not isinstance(name, str):
            raise Error(f"The keys of {what} must be names, but one is {name!r}.")
    return values


def _outline(tree: Any) -> str:
    if isinstance(tree, Mapping):
        return f"a dict with the keys {', '.join(sorted(map(repr, tree)))}"
    if isinstance(tree, _SEQUENCES):
        return f"a sequence of {counted(len(tree), 'item')}"
    return "a single value"
