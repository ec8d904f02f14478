"""Build functions see their modules as the program has left them, and not as the files are.

The guard runs a copy of each module. For one that the program has imported, only its imports and
functions are made anew, and all else is the program's own object.
"""

import ast
import copy
import functools
import inspect
import sys
from pathlib import Path
from typing import Any

import numpy as np

from torchtfutil.base import modes
from torchtfutil.base.structures import Walker
from torchtfutil.compat.guard import importer
from torchtfutil.compat.guard.source_module import SourceModule
from torchtfutil.compat.runtime.traced_module import TracedModule

_PLAIN = (int, float, str, bytes, type(None), np.ndarray, np.number, np.bool_)
_CONTAINERS = Walker((list, tuple, dict))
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
    if (live := _live_globals(module)) is None:
        module.execute()
    elif module.importer.trusted:
        module.globals.update({k: v for k, v in live.items() if not k.startswith("__")})
        module.execute(_definitions(module.text, live))
        module.globals.update({**_data(live), _LIVE: live})
    else:  # a module that stored source imports, such as one of settings
        module.execute()
        for name, value in _data(live).items():
            if all(isinstance(each, _PLAIN) for each in _CONTAINERS.leaves(value)):
                module.globals[name] = copy.deepcopy(_CONTAINERS.map(lambda x: x, value))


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
    for node in _parsed(text).body:
        if isinstance(node, ast.FunctionDef):  # unless the program has put another in its place
            value = live.get(node.name)
            home = getattr(value, "__module__", None), getattr(value, "__name__", None)
            is_wanted = home == (live["__name__"], node.name)
        else:
            is_wanted = isinstance(node, ast.Import | ast.ImportFrom)
        if is_wanted:
            first = min(x.lineno for x in [node, *getattr(node, "decorator_list", ())])
            kept[first - 1 : node.end_lineno] = lines[first - 1 : node.end_lineno]
    return "\n".join(kept)


_parsed = functools.lru_cache(16)(ast.parse)
