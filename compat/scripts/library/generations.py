"""Which library a program was written for, which decides the form of its snapshots."""

import ast
import sys
from typing import NamedTuple

from torchtfutil.compat.scripts.library import fork_files
from torchtfutil.compat.source.source_function import VERSIONS


class Generation(NamedTuple):
    library: str  # the module of its `Network`
    version: int | None  # of the states that it writes, if we can tell


def own() -> Generation:
    """From the program's copy of the library, or else from what it has imported."""
    if (file := fork_files.network_file()) is None:
        is_oldest = fork_files.TFUTIL in sys.modules and "dnnlib" not in sys.modules
        return (
            Generation(fork_files.TFUTIL, 2) if is_oldest else Generation(fork_files.NETWORK, None)
        )
    for method in file.methods("Network").get("__getstate__", ()):
        for node in ast.walk(method):
            pairs = []
            if isinstance(node, ast.Dict):
                pairs = list(zip(node.keys, node.values, strict=True))
            elif isinstance(node, ast.Assign):
                pairs = [(getattr(node.targets[0], "slice", None), node.value)]
            for key, value in pairs:
                number = getattr(value, "value", None)
                if getattr(key, "value", None) == "version" and number in VERSIONS:
                    return Generation(file.name, number)
    return Generation(file.name, None)
