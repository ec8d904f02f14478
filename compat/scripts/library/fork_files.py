"""What a program's own copy of `dnnlib` or `tfutil` has beyond ours.

A module that we do not replace is imported as any other. Of one that we replace, only the
statements run that the wanted name needs, and in those our names stand for the file's.
"""

import ast
import copy
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from torchtfutil.compat import ops
from torchtfutil.compat.guard.importer import read_source
from torchtfutil.compat.scripts import program_names

TFUTIL, NETWORK = "tfutil", "dnnlib.tflib.network"
_HELPERS, _TFLIB = "dnnlib.tflib.tfutil", "dnnlib.tflib"  # which are one module here
# These are plain arithmetic, which runs as it is written. The generations and forks differ in it.
_FORMULAS = ("convert_images_", "lerp", "slerp", "log2", "exp2", "flatten")


class ReplacedFile:
    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self.body = ast.parse(read_source(path), path).body
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        self.globals: dict[str, Any] = {"__name__": name, "__package__": package}
        self.globals["__file__"] = str(path)
        self._asked: set[str] = set()
        self._done: set[ast.stmt] = set()

    def member(self, name: str) -> Any:
        """`None` if the file has none."""
        if name not in self._asked:
            self._asked.add(name)
            try:
                self._define(name)
            except BaseException:
                self._asked.remove(name)
                raise
        return self.globals.get(name)

    def methods(self, owner: str) -> dict[str, list[ast.FunctionDef]]:
        """A property with a setter has two definitions."""
        found: dict[str, list[ast.FunctionDef]] = {}
        classes = (x for x in self.body if isinstance(x, ast.ClassDef) and x.name == owner)
        for node in (each for kind in classes for each in kind.body):
            if isinstance(node, ast.FunctionDef):
                found.setdefault(node.name, []).append(node)
        return found

    def method(self, owner: str, name: str) -> Any:
        members: dict[str, Any] = {}
        for node in self.methods(owner).get(name, ()):
            self._run(node, members)
        return members.get(name)

    def run(self, statements: list[Any], names: dict[str, Any]) -> dict[str, Any]:
        """Lines of a method, with `names` for its local names. Gives the names afterwards."""
        code = self._compiled(ast.Module(statements, []))
        exec(code, names := self.globals | names)
        return names

    def value_of(self, expression: ast.expr) -> Any:
        return eval(self._compiled(ast.Expression(expression), "eval"), self.globals)

    def prevails(self, name: str, ours: Any) -> bool:
        """Whether its function is used in place of ours: a formula, or one with more options."""
        for node in self.body if inspect.isfunction(ours) else ():
            if isinstance(node, ast.FunctionDef) and node.name == name:
                args, known = node.args, inspect.signature(ours).parameters
                options = [*args.args[len(args.args) - len(args.defaults) :], *args.kwonlyargs]
                is_variadic = any(each.kind == each.VAR_POSITIONAL for each in known.values())
                is_wider = bool(args.vararg) and not is_variadic
                is_wider |= any(each.arg not in known for each in options)
                return is_wider or name.startswith(_FORMULAS)
        return False

    def _define(self, name: str) -> None:
        statements = [each for each in self.body if name in set(bound_by(each))]
        key = _usual(f"{self.name}.{name}")
        if statements and key in _ours() and not self.prevails(name, _ours()[key]):
            self.globals[name] = getattr(importlib.import_module(key.rpartition(".")[0]), name)
            return
        for each in statements:
            if each not in self._done:
                self._done.add(each)
                self._run(_only(each, name), self.globals)
                self._done -= {each} if isinstance(each, ast.Import | ast.ImportFrom) else set()
        for each in () if statements or name.startswith("_") else self.body:
            if isinstance(each, ast.ImportFrom) and each.names[0].name == "*":
                source = "." * each.level + (each.module or "")
                source = importlib.util.resolve_name(source, self.globals["__package__"])
                if (found := _exported(source, name)) is not None:
                    self.globals[name] = found

    def _run(self, statement: ast.stmt, local_names: dict[str, Any]) -> None:
        exec(self._compiled(ast.Module([statement], [])), self.globals, local_names)

    def _compiled(self, code: ast.Module | ast.Expression, mode: str = "exec") -> Any:
        """What it mentions is defined first."""
        for node in ast.walk(code):
            if isinstance(node, ast.Name):
                self.member(node.id)
        return compile(code, self.path, mode, dont_inherit=True)


def bound_by(node: ast.AST) -> Iterator[str]:
    """The names that a statement sets, or whose objects it may change."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, ast.Expr) or isinstance(getattr(node, "ctx", None), ast.Store):
        root: Any = node
        while isinstance(root, ast.Expr | ast.Call | ast.Attribute | ast.Subscript):
            root = root.func if isinstance(root, ast.Call) else root.value
        if isinstance(root, ast.Name) and root.id != "tf":  # TensorFlow needs no mending here
            yield root.id
        for each in getattr(node, "elts", ()):
            yield from bound_by(each)
    else:
        for each in ast.iter_child_nodes(node):
            yield from bound_by(each)


def _only(statement: ast.stmt, name: str) -> ast.stmt:
    """An import without its other names."""
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        return statement
    narrowed = copy.copy(statement)
    narrowed.names = [each for each in statement.names if name in bound_by(each)]
    return narrowed


def _exported(module: str, name: str) -> Any:
    if not _is_replaced(module):
        return getattr(importlib.import_module(module), name, None)
    if (key := _usual(f"{module}.{name}")) in _ours():
        return getattr(importlib.import_module(key.rpartition(".")[0]), name)
    return (file := replaced_file(module)) and file.member(name)


def _usual(name: str) -> str:
    return name.replace(_HELPERS, _TFLIB, 1)


@functools.cache
def _ours() -> dict[str, Any]:
    members = [*ops.MEMBERS.items(), *program_names.PROGRAM_MEMBERS.items()]
    return {_usual(k): v for k, v in members if not k.startswith("tensorflow.")}


def _is_replaced(module: str) -> bool:
    return any(each.startswith(f"{_usual(module)}.") for each in _ours())


def _path_of(module: str) -> Path | None:
    """Where Python would have found it, had we not come first."""
    first, *rest = module.split(".")
    for folder in sys.path:
        top = Path(folder, first)
        if top.with_suffix(".py").is_file() or (top / "__init__.py").is_file():
            home = top.joinpath(*rest).absolute()
            paths = (home / "__init__.py", home.with_suffix(".py"), home)
            return next((each for each in paths if each.exists()), None)
    return None


_replaced_file = functools.cache(ReplacedFile)


def replaced_file(module: str) -> ReplacedFile | None:
    path = _path_of(module)
    return _replaced_file(module, path) if path and path.is_file() else None


def network_file() -> ReplacedFile | None:
    """The file that defines the program's `Network`."""
    files = [each for each in map(replaced_file, (NETWORK, TFUTIL)) if each]
    used = [each for each in files if each.name.partition(".")[0] in sys.modules]
    return next((each for each in [*used, *files] if each.methods("Network")), None)


def _imported(name: str, path: Path) -> ModuleType:
    source = None if path.is_dir() else path
    is_package = source is None or path.stem == "__init__"
    folders = [str(path.parent if source else path)] if is_package else None
    spec = importlib.util.spec_from_file_location(name, source, submodule_search_locations=folders)
    module = importlib.util.module_from_spec(spec) if source and spec else ModuleType(name)
    vars(module).update({"__path__": folders} if folders else {})
    sys.modules[name] = module
    try:
        if source and spec and spec.loader:
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _own_version(name: str) -> Any:
    """The fork's version of one of our functions. It is defined at its first call."""
    ours, last = _ours()[name], name.rpartition(".")[2]
    package = name.partition(".")[0]
    homes = (
        k.rpartition(".")[0] for k, v in _ours().items() if v is ours and k.startswith(package)
    )
    for home in {_HELPERS if each == _TFLIB else each for each in homes}:
        if inspect.isfunction(ours) and (file := replaced_file(home)) and file.prevails(last, ours):
            break
    else:
        return None

    def call(*args: Any, **kwargs: Any) -> Any:
        return file.member(last)(*args, **kwargs)

    call.__name__, call.__module__ = last, home
    return call


def added(name: str) -> Any:
    if name in _ours():
        return _own_version(name)
    parent, _, last = name.rpartition(".")
    if parent and _is_replaced(parent):
        for home in (_HELPERS, parent) if parent == _TFLIB else (parent,):
            file = replaced_file(home)
            # `from . import extra` in a package leads back here, and then finds the file below.
            if file and (found := file.member(last)) is not None:
                return found
    if _is_replaced(name) or (path := _path_of(name)) is None:
        return None
    module = sys.modules.get(name)
    return module if module and "__file__" in vars(module) else _imported(name, path)


program_names.FALLBACKS.append(added)
