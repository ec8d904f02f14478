"""Finding all that a network needs and we lack, instead of only the first thing.

After the first, the trace goes on with guesses, and its result is thrown away. If the guesses
lead to a dead end, the text of the functions that it might have reached is searched instead.
"""

import ast
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from torchtfutil.compat.guard.stand_ins import Inert, StandIn
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.trace.tensor import Tensor


class Missing(Inert):
    """A name of TensorFlow, dnnlib or NumPy that is not supported."""

    def __init__(self, name: str) -> None:
        super().__init__(name, supervisor.unsupported, may_wait=True)

    def member(self, name: str) -> "Missing":
        return Missing(f"{self.name}.{name}"[:200])

    def __call__(self, *args: Any, **kwargs: Any) -> Inert:
        # Loading never runs an initializer.
        return self if "initializer" in self.name else super().__call__()


class _Guess(Inert):
    """Stands for the result of something missing. Using it reports no further missing name."""

    def __init__(self) -> None:
        super().__init__("an unknown value", _give_up, may_wait=False)

    def member(self, name: str) -> "_Guess":
        return self

    def __enter__(self) -> "_Guess":  # type: ignore[override]
        return self

    def __exit__(self, *details: Any) -> None:  # type: ignore[override]
        pass


def _give_up(name: str) -> NoReturn:
    supervisor.check()
    supervisor.unsupported(name)


def attempt(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of an operation, or a guess if it fails because something is missing."""
    watcher = supervisor.current()
    known = len(watcher.missing)
    try:
        return function(*args, **kwargs)
    except (RecursionError, MemoryError):
        raise
    except Exception:
        values = _flattened([*args, *kwargs.values()])
        if len(watcher.missing) == known:
            for value in values:
                if isinstance(value, Missing):
                    watcher.missing.setdefault(value.name, supervisor.location())
        if watcher.refusal or not watcher.missing:
            raise
    if watcher.importing and len(watcher.missing) == known + 1:
        # Modules make things at import that the network never touches.
        return Inert(watcher.missing.popitem()[0], supervisor.unsupported, may_wait=True)
    return next((value for value in values if isinstance(value, Tensor)), _Guess())


def _flattened(values: list[Any]) -> list[Any]:
    return [x for each in values for x in (each[:8] if type(each) in (list, tuple) else [each])]


def named_after(text: str, line: int, scope: Mapping[str, Any]) -> dict[str, int]:
    """The missing names, with lines, in the definition around `line` and in all that it names."""
    kinds = (ast.FunctionDef, ast.ClassDef)
    definitions = {node.name: node for node in ast.parse(text).body if isinstance(node, kinds)}
    reached = [d for d in definitions.values() if d.lineno <= line <= (d.end_lineno or 0)]
    found: dict[str, int] = {}
    for definition in reached:  # the list grows during the loop
        local = {node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)}
        for first, rest, number in _dotted_names(definition):
            if first in local:
                continue
            if first in definitions and definitions[first] not in reached:
                reached.append(definitions[first])
            value: Any = scope.get(first)
            for name in rest:
                is_package = isinstance(value, StandIn) and value.is_library
                value = value.member(name) if is_package or isinstance(value, Missing) else None
            if isinstance(value, Missing) and "initializer" not in value.name:
                found.setdefault(value.name, number)
    return dict(sorted(found.items(), key=lambda pair: pair[1]))


def split_dotted(node: Any) -> tuple[Any, list[str]]:
    """For `a.b.c`, the node of `a` and the names after it."""
    rest: list[str] = []
    while isinstance(node, ast.Attribute):
        node, rest = node.value, [node.attr, *rest]
    return node, rest


def _dotted_names(node: ast.AST) -> Iterator[tuple[str, list[str], int]]:
    inner, rest = split_dotted(node)
    if isinstance(inner, ast.Name):
        yield inner.id, rest, inner.lineno
    else:
        for child in ast.iter_child_nodes(inner):
            yield from _dotted_names(child)
