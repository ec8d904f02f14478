"""Identifiers and comments made from a stranger's names."""

import builtins
import itertools
import keyword
import re
from collections.abc import Iterable, Iterator

from torch import fx, nn

_RESERVED = {
    *(*keyword.kwlist, *dir(builtins)),
    *dir(fx.GraphModule(nn.Module(), fx.Graph())),  # torch.export moves the layers into one
    *("self", "functools", "math", "torch", "nn", "F", "Path", "load", "load_file"),
}


def _words(name: str) -> list[str]:
    return re.findall(r"[A-Za-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))


def identifier(name: str, default: str = "x") -> str:
    """`8x8/ToRGB` gives `layer_8x8_to_rgb`."""
    text = "_".join(_words(name)).lower() or default
    return _allowed(f"layer_{text}" if text[0].isdigit() else text)


def class_name(name: str) -> str:
    text = "".join(word[0].upper() + word[1:] for word in _words(name)) or "Network"
    return _allowed(f"Layer{text}" if text[0].isdigit() else text)


def _allowed(name: str) -> str:
    return f"{name}_" if name in _RESERVED else name


class Namespace:
    """Hands out `name`, then `name2`, `name3` and so on: the first that is not in use."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._asked = {name: name for name in taken}  # for each name in use, the one asked for
        self._untried: dict[str, Iterator[str]] = {}

    def take(self, name: str) -> str:
        joint = "_" if name[-1].isdigit() else ""
        numbered = (f"{name}{joint}{number}" for number in itertools.count(2))
        untried = self._untried.setdefault(name, itertools.chain([name], numbered))
        found = next(x for x in untried if x not in self._asked and x == _allowed(x))
        self._asked[found] = name
        return found

    def release(self, name: str) -> None:
        self._untried.pop(self._asked.pop(name), None)


def prose(text: str) -> str:
    """Text that cannot end the comment or docstring that holds it."""
    return re.sub(r"[^A-Za-z0-9 _/.,:=+'()\[\]-]", "?", text)
