"""The three forms of `mapping=`, each as a function from a stored name to the target's."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from torchtfutil.base.errors import Error, suggestion
from torchtfutil.compat.formats.checkpoints.tensor_names import plain

Rename = Callable[[str], str | None]
Rule = tuple[str | re.Pattern[str], str | Callable[[re.Match[str]], str] | None]
NameMapping = Mapping[str, str | None] | Sequence[Rule] | Rename | None


def as_function(mapping: NameMapping, names: Collection[str], title: str) -> Rename:
    """The function gives `None` for a name to leave out. `names` are the stored names."""
    if mapping is None:
        return lambda name: name
    if isinstance(mapping, Mapping):
        return _from_dict(mapping, names, title)
    if isinstance(mapping, list | tuple):
        return _from_rules(list(map(_compiled, mapping)))
    if not callable(mapping):
        raise Error(
            "mapping must be a dict, a list of (pattern, replacement) rules or a function, not a "
            f"{type(mapping).__name__}."
        )
    return lambda name: _checked(mapping(name), name)


def _checked(result: Any, name: str) -> str | None:
    if not isinstance(result, str | None):
        raise Error(f"mapping must give a name or None for {name!r}, not {result!r:.80}.")
    return result


def scopes_of(name: str) -> Iterator[str]:
    """The name and the scopes around it, innermost first."""
    yield name
    for separator in reversed(list(re.finditer(r"[/.]", name))):
        yield name[: separator.start()]


def _from_dict(mapping: Mapping[str, str | None], names: Collection[str], title: str) -> Rename:
    known = {scope for name in names for scope in scopes_of(name)}
    table = {}
    for key, value in mapping.items():
        if not isinstance(key, str) or (scope := plain(key).rstrip("/")) not in known:
            is_reversed = isinstance(value, str) and plain(value).rstrip("/") in known
            hint = " Swap its keys and values." if is_reversed else suggestion(str(key), known)
            raise Error(
                f"The keys of mapping are names or scopes in {title}, which has no {key!r}.{hint}"
            )
        table[scope] = _checked(value, key)

    def rename(name: str) -> str | None:
        scope = next((each for each in scopes_of(name) if each in table), None)
        if scope is None:
            return name
        if (new := table[scope]) is None:
            return None
        return (new.rstrip("/") + name[len(scope) :]) if new else name[len(scope) + 1 :]

    return rename


def _compiled(rule: Any) -> tuple[re.Pattern[str], Any]:
    try:
        if isinstance(rule, str):
            raise TypeError("it is not a pair")
        pattern, replacement = rule
        compiled = re.compile(pattern)
        if replacement is not None:
            compiled.sub(replacement, "")  # checks the groups that it refers to
    except (TypeError, ValueError, IndexError, re.error) as error:
        raise Error(f"{rule!r} in mapping is no (pattern, replacement) rule: {error}.") from error
    return compiled, replacement


def _from_rules(rules: list[tuple[re.Pattern[str], Any]]) -> Rename:
    def rename(name: str) -> str | None:
        for pattern, replacement in rules:
            if replacement is not None:
                name = pattern.sub(replacement, name)
            elif pattern.search(name):
                return None
        return name

    return rename
