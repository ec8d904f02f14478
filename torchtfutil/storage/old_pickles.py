"""Opening the Python pickles of version 1, which name modules that are gone.

`pickle` imports the module that a file names and takes a member from it. So an import hook makes up
each of those modules when it is asked for, with the members that stand for the old ones.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The old module, and the one that has its members now.
_MOVES = {
    "compat.graphs.function": "compat.graphs.graph_function",
    "compat.graphs.module": "compat.graphs.graph_module",
    "compat.source.arguments": "compat.runtime.arguments",
    "compat.source.foreign_variables": "compat.runtime.fork_variables",
    "compat.source.function": "compat.source.source_function",
    "compat.source.traced_module": "compat.runtime.traced_module",
    "compat.trace.dtypes": "compat.ir.dtypes",
    "compat.trace.shapes": "compat.ir.shapes",
    "easydict": "base.easydict",
    "network.tuning": "network.speed_settings",
    # A user's module or static arguments may hold public names from these.
    "images": "base.pixel_ranges",
    "importing": "base.dotted_names",
    "maths": "base.maths",
    "scopes": "state.scopes",
    "specs": "towers.specs",
    "summaries": "state.summaries",
    "variables": "state.variables",
}


class _OldModules:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        is_old = package == "torchtfutil" and inner in _MOVES
        return ModuleSpec(name, self) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = importlib.import_module(f"torchtfutil.{_MOVES[module.__name__.partition('.')[2]]}")
        vars(module).update({k: v for k, v in vars(new).items() if not k.startswith("__")})


def install() -> None:
    sys.meta_path.append(_OldModules())
