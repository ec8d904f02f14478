"""Build functions see their modules as the program has left them, and not as the files are.

The guard runs a copy of each module. For one that the program has imported, only its imports and
functions are made anew, and all else is the program's own object.
"""

import ast
import inspect
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TypeGuard

import numpy as np

from torchtfutil.base import modes
from torchtfutil.base.easydict import EasyDict
from torchtfutil.compat.guard import importer
from torchtfutil.compat.guard.import_aliases import LEGACY_PACKAGES
from torchtfutil.compat.guard.source_module import SourceModule
from torchtfutil.compat.guard.stand_ins import Inert
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.runtime.traced_module import TracedModule
from torchtfutil.compat.source.source_function import STORED

_NUMBERS = (bool, int, float, type(None))
_LIVE = "<live>"  # in a copy's globals: those of the program's module


def in_use() -> Any:
    """A block in which new networks are built from the program's modules."""
    return modes.holding(importer.module_runner, _run)


def refresh(network: TracedModule) -> None:
    """TensorFlow calls a build function anew each time, so it sees the globals of that time."""
    for part in network.parts():
        source = getattr(part.function, "module", None)
        modules = [source, *source.importer.modules()] if source else []
        values = [(x, _data(x.globals[_LIVE])) for x in modules if _LIVE in x.globals]
        for module, data in values:
            module.globals.update(data)
        if any(data for _, data in values):
            part._programs.clear()


def _run(module: SourceModule) -> None:
    # A snapshot's own text starts afresh, as it does in the original.
    if module.label == STORED or (live := _live_globals(module)) is None:
        module.execute()
    elif module.importer.trusted:
        module.globals.update({k: v for k, v in live.items() if not k.startswith("__")})
        for name, value in live.items():  # however it was imported, as in a `try` block
            if inspect.ismodule(value) and value.__name__.partition(".")[0] in LEGACY_PACKAGES:
                module.globals[name] = module.importer.module(value.__name__)
        module.execute(_definitions(module.text, live))
        module.globals.update({**_data(live), _LIVE: live})
    else:  # a module that stored source imports, such as one of settings
        module.execute()
        folder = getattr(module.importer, "folder", None)
        if folder and Path(live["__file__"]).resolve().is_relative_to(folder.resolve()):
            _share_settings(module, _data(live))


class _Withheld(Inert):
    """Even a look-up in a dict is refused, which would otherwise miss in silence."""

    __hash__ = Inert.use


def _share_settings(module: SourceModule, data: dict[str, Any]) -> None:
    """Stored source gets the program's numbers, and none of its objects.

    Text and arrays may have come from a file or the environment. Source gets only those that the
    module's own text gives away.
    """
    words = {"", *re.findall(r"\w+", module.text)}

    def refuse(name: str) -> NoReturn:
        supervisor.forbid(f"use {name}, which holds text or an array that the program has set")

    def shared(value: Any, own: Any, name: str) -> Any:
        kind, own_kind = type(value), type(own)
        if kind in _NUMBERS or isinstance(value, np.number | np.bool_):
            return value
        if kind in (list, tuple):
            parts = dict(enumerate(own)) if own_kind in (list, tuple) else {}
            return kind(shared(x, parts.get(i), name) for i, x in enumerate(value))
        if kind is dict or (isinstance(value, dict) and hasattr(kind, "__getattr__")):
            parts = dict(dict.items(own)) if issubclass(own_kind, dict) else {}
            keys = (k for k in value if type(k) not in _NUMBERS)
            if all(type(k) is str and (k in words or k in parts) for k in keys):
                items = {k: shared(x, parts.get(k), name) for k, x in value.items()}
                return items if kind is dict else EasyDict(items)
        elif kind not in (str, bytes, np.ndarray):
            raise TypeError(kind)
        elif kind is str and value in words:
            return value
        elif kind is own_kind and _is_same(value, own):
            return own
        return _Withheld(name, refuse, may_wait=False)

    for name, value in data.items():
        with suppress(TypeError, RecursionError):
            module.globals[name] = shared(value, module.globals.get(name), f"{module.name}.{name}")


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is not np.ndarray:
        return a == b
    return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def _live_globals(module: SourceModule) -> dict[str, Any] | None:
    live = getattr(sys.modules.get(module.name.removesuffix(".__init__")), "__dict__", {})
    path = Path(live.get("__file__") or "")
    is_same = path.suffix == ".py" and path.is_file() and importer.read_source(path) == module.text
    return live if is_same else None


def _data(live: dict[str, Any]) -> dict[str, Any]:
    def is_code(value: Any) -> bool:
        """Whatever the stand-ins give counts too, since source has versions of its own."""
        kind = type(value)
        is_ours = kind.__module__.startswith("torchtfutil.compat.scripts.")
        return (
            is_ours
            or inspect.ismodule(value)
            or inspect.isroutine(value)
            or isinstance(value, type)
        )

    return {k: v for k, v in live.items() if not (k.startswith("__") or is_code(v))}


def _definitions(text: str, live: dict[str, Any]) -> str:
    """The text with its other lines left empty, so that errors name the right line."""
    lines = text.split("\n")
    kept = [""] * len(lines)
    for node in ast.parse(text.removeprefix("\ufeff")).body:
        if isinstance(node, ast.FunctionDef):  # unless the program has put another in its place
            value = live.get(node.name)
            home = getattr(value, "__module__", None), getattr(value, "__name__", None)
            is_wanted = home == (live["__name__"], node.name)
        else:
            is_wanted = isinstance(node, ast.Import | ast.ImportFrom)
        if is_wanted:
            decorators = node.decorator_list if _is_wrapped(node, live) else []
            first = decorators[0].lineno if decorators else node.lineno
            kept[first - 1 : node.end_lineno] = lines[first - 1 : node.end_lineno]
    return "\n".join(kept)


def _is_wrapped(node: ast.stmt, live: dict[str, Any]) -> TypeGuard[ast.FunctionDef]:
    """A decorator that gave the function back has only registered it, and must not do so again."""
    if not isinstance(node, ast.FunctionDef):
        return False
    value = live[node.name]
    return not (inspect.isfunction(value) and value.__code__.co_qualname == node.name)
