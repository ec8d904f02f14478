"""All that a program can import: what stored source has, and the names of this folder."""

import functools
import importlib
import pkgutil
from types import FunctionType
from typing import Any

from torchtfutil.compat import ops
from torchtfutil.compat.scripts import data, graph, library, system, train
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.program_names import PROGRAM_MEMBERS


@functools.cache
def members() -> dict[str, Any]:
    for package in (graph, data, library, system, train):  # importing a file registers its names
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    wrapped = functools.cache(entry_point)  # so that the two names of a function stay one object
    shared = {k: wrapped(v) if type(v) is FunctionType else v for k, v in ops.MEMBERS.items()}
    return shared | PROGRAM_MEMBERS
