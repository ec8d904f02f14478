"""Finding a TensorFlow 1 build function by name, without importing its module."""

import ast
import inspect
import sys
import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from torchtfutil.base.errors import Error
from torchtfutil.compat.guard.import_aliases import LEGACY_PACKAGES
from torchtfutil.compat.guard.importer import Importer, read_source
from torchtfutil.compat.source.source_function import CURRENT_VERSION, SourceFunction

_TORCH_PACKAGES = ("torch", "torchtfutil")


def find_tf1_function(func: Any) -> SourceFunction | None:
    """For a dotted name or a function object. `None` if it is not written on TensorFlow."""
    if isinstance(func, SourceFunction):
        return func
    located = _by_name(func) if isinstance(func, str) else _by_object(func)
    if located is None:
        return None
    path, module_name, func_name = located
    text = read_source(path)
    if not _uses_tensorflow(text, func_name, path):
        return None
    if "<" in func_name:
        raise Error(
            f"{func_name} is not at the top level of {path.name}. A TensorFlow 1 build function "
            "must be, because it is stored as the text of its module."
        )
    module_name += ".__init__" if path.stem == "__init__" else ""
    root = path.parents[min(module_name.count("."), len(path.parents) - 1)]
    is_installed = root in map(Path, (sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))
    # The user's own module is trusted, as any import is. Installed packages are not its siblings.
    importer = Importer({}, root, True, only=module_name.partition(".")[0] if is_installed else "")
    importer.is_users_own = True
    return SourceFunction.from_text(
        text, func_name, CURRENT_VERSION, module_name, path.name, importer
    )


def _by_name(dotted: str) -> tuple[Path, str, str] | None:
    parts, search, found = dotted.split("."), list(sys.path), None
    if parts[0] in _TORCH_PACKAGES:
        return None
    for count, part in enumerate(parts[:-1], 1):
        spec = PathFinder.find_spec(part, search) if part else None
        if spec is None:
            break
        if spec.origin and spec.origin.endswith(".py"):
            found = Path(spec.origin).absolute(), ".".join(parts[:count]), ".".join(parts[count:])
        search = [str(Path(each, part)) for each in search if Path(each, part).is_dir()]
    return found


def _by_object(func: Any) -> tuple[Path, str, str] | None:
    if not inspect.isfunction(func):
        return None
    path = Path(inspect.unwrap(func).__code__.co_filename).absolute()
    return (path, func.__module__, func.__qualname__) if path.is_file() else None


def _uses_tensorflow(text: str, func_name: str, path: Path) -> bool:
    try:
        tree = ast.parse(text, path.name)
    except SyntaxError as error:
        raise Error(f"{path} is not valid Python 3: {error.msg} (line {error.lineno}).") from error
    bound: dict[str, str] = {}  # imported name to its top-level package
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                package = (getattr(node, "module", None) or alias.name).partition(".")[0]
                bound[alias.asname or alias.name.partition(".")[0]] = package
    if not set(bound.values()) & set(_TORCH_PACKAGES):
        return bool(set(bound.values()) & set(LEGACY_PACKAGES))
    # The module knows both frameworks, so the function's own names decide.
    definitions = [n for n in tree.body if isinstance(n, ast.FunctionDef) and n.name == func_name]
    used = {n.id for each in definitions for n in ast.walk(each) if isinstance(n, ast.Name)}
    return any(bound.get(name) == "tensorflow" or name == "tflib" for name in used)
