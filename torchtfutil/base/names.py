"""Slash-separated names, made unique the way TensorFlow does it."""

from collections import ChainMap
from collections.abc import MutableMapping


def join_path(*parts: str) -> str:
    return "/".join(part for part in parts if part)


def is_within(path: str, scope: str) -> bool:
    return path == scope or path.startswith(f"{scope}/")


def enclosing_scopes(path: str) -> list[str]:
    """The scopes around a path, outermost first."""
    return [path[:index] for index, character in enumerate(path) if character == "/"]


class UniqueNames:
    """Hands out `name`, then `name_1`, `name_2` and so on, as TensorFlow's graphs do."""

    def __init__(self, uses: MutableMapping[str, int] | None = None) -> None:
        self._uses = {} if uses is None else uses

    def take(self, name: str) -> str:
        # TensorFlow compares names without regard to case.
        count = self._uses.get(name.lower(), 0)
        self._uses[name.lower()] = count + 1
        if count == 0:
            return name
        while f"{name}_{count}".lower() in self._uses:
            count += 1
        self._uses[f"{name}_{count}".lower()] = 1
        return f"{name}_{count}"

    def copy(self) -> "UniqueNames":
        """It reads through to this one, which must hand out no name while the copy is in use."""
        return UniqueNames(ChainMap({}, self._uses))


def without_output_index(name: str) -> str:
    """`conv/W:0` is the tensor of the variable `conv/W`."""
    return name[:-2] if len(name) > 2 and name[-2] == ":" and name[-1].isdigit() else name
