"""`run --check`: the names in a program's text that we lack. None of the program is run."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from torchtfutil.base.errors import Error
from torchtfutil.compat.guard.importer import imported_name, imported_names, read_source
from torchtfutil.compat.guard.known_names import short
from torchtfutil.compat.guard.missing_names import split_dotted
from torchtfutil.compat.scripts import facade
from torchtfutil.compat.scripts.absent_names import Lacking, is_unknown_to_tensorflow
from torchtfutil.compat.scripts.alias_modules import Alias, Finder, is_replaced, usual_name

UNUSED = "only imported, which does no harm"
_UNKNOWN = "TensorFlow 1.15 lacks it too"
_PROBE = re.compile(r"\b(hasattr|getattr|dir)\(|version", re.IGNORECASE)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

#: The dotted names that each variable may stand for. Those of `*` are the modules imported so.
Scope = dict[str, list[str]]


class Finding(NamedTuple):
    path: Path
    line: int
    name: str
    note: str = ""


@dataclass
class _Module:
    name: str  # with `.__init__` after a package's
    path: Path
    tree: ast.Module
    scope: Scope = field(default_factory=dict)


class _Place(NamedTuple):
    module: _Module
    line: int
    is_probe: bool


def lacking_names(script: Path, folders: Sequence[Path]) -> list[Finding]:
    """`folders` hold the program's own modules. Methods of objects are not looked at."""
    check = _Check(folders)
    check.scan_module(check.parse("__main__", script))
    found = [each for each in check.found if usual_name(each.name) not in check.assigned]
    used = {f"{each.name}." for each in found if each.note != UNUSED}
    return sorted(
        each._replace(name=short(each.name))
        for each in found
        if each.note != UNUSED or not any(name.startswith(f"{each.name}.") for name in used)
    )


class _Check:
    def __init__(self, folders: Sequence[Path]) -> None:
        self.found: set[Finding] = set()
        self.assigned: set[str] = set()  # what the program adds to a stand-in
        self._folders, self._finder = folders, Finder(facade.members())
        self._modules: dict[str, _Module | None] = {}
        self._scanned: set[ast.AST] = set()

    def parse(self, name: str, path: Path) -> _Module:
        try:
            module = _Module(name, path, ast.parse(read_source(path).removeprefix("\ufeff")))
        except SyntaxError as error:
            raise Error(f"{path}, line {error.lineno}: {error.msg}. It must be Python 3.") from None
        module.scope = self._scope(module, module.tree, {})
        return module

    def _own_module(self, name: str) -> _Module | None:
        if name not in self._modules:
            self._modules[name] = None
            keys = () if name.partition(".")[0] == "torchtfutil" else (f"{name}.__init__", name)
            for folder, key in ((folder, key) for folder in self._folders for key in keys):
                if (path := folder / f"{key.replace('.', '/')}.py").is_file():
                    self._modules[name] = self.parse(key, path)
                    break
        return self._modules[name]

    def scan_module(self, module: _Module | None) -> None:
        """Of the program's copy of dnnlib, only what it has added and uses is ever run."""
        if module and not is_replaced(module.name) and module.tree not in self._scanned:
            self._scan_once(module, module.tree)
            for name in sorted(imported_names(module.name, module.tree)):
                self.scan_module(None if is_replaced(name) else self._own_module(name))

    def _scan_once(self, module: _Module, node: ast.AST) -> None:
        if node not in self._scanned:
            self._scanned.add(node)
            self._scan(module, node, module.scope, False)

    def _scope(self, module: _Module, owner: ast.AST, outer: Scope) -> Scope:
        nodes, own = list(_in_scope(owner)), defaultdict[str, list[str]](list)
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for variable, meaning, _ in _imports(module.name, node):
                    own[variable].append(meaning)
            elif (bound := _bound_by(node)) is not None:
                own.setdefault(bound, [])
        scope = outer | own
        for node in nodes:
            for target in node.targets if isinstance(node, ast.Assign) else ():
                first, rest = split_dotted(node.value)  # type: ignore[attr-defined]
                if isinstance(target, ast.Name) and isinstance(first, ast.Name):
                    meanings = self._resolve(module, first.id, scope)
                    scope[target.id] += [".".join([each, *rest]) for each in meanings]
        return scope

    def _scan(self, module: _Module, node: ast.AST, scope: Scope, is_probe: bool) -> None:
        place = _Place(module, getattr(node, "lineno", 0), is_probe)
        if isinstance(node, ast.Import | ast.ImportFrom):
            for *_, name in _imports(module.name, node):
                self._follow(name, place, UNUSED)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            self._follow_text(node.value, place)
        elif isinstance((parts := split_dotted(node))[0], ast.Name):
            first, rest = parts
            is_new = not isinstance(getattr(node, "ctx", None), ast.Load)
            for meaning in self._resolve(module, first.id, scope) if rest or not is_new else ():
                self._follow(".".join([meaning, *rest[: -1 if is_new else None]]), place)
                if is_new:
                    self.assigned.add(usual_name(".".join([meaning, *rest])))
            return
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            scope = self._scope(module, node, scope)
        for child in ast.iter_child_nodes(node):
            self._scan(module, child, scope, is_probe or _is_probe(node))

    def _resolve(self, module: _Module, variable: str, scope: Scope) -> list[str]:
        if is_replaced(module.name) and variable in _definitions(module):
            return [f"{module.name.removesuffix('.__init__')}.{variable}"]
        if variable in scope:  # a name that TensorFlow lacks is judged only where it is spelt
            return [x for x in scope[variable] if not is_unknown_to_tensorflow(usual_name(x))]
        return [f"{x}.{variable}" for x in scope.get("*", ()) if self._exports(x, variable, set())]

    def _exports(self, package: str, variable: str, seen: set[str]) -> bool:
        if is_replaced(package) and variable in self._finder.names_in(usual_name(package)):
            return True
        if package in seen or not (module := self._own_module(package)):
            return False
        others = module.scope.get("*", ())
        return variable in module.scope or any(
            self._exports(each, variable, seen | {package}) for each in others
        )

    def _follow_text(self, text: str, place: _Place) -> None:
        """dnnlib's programs name their functions in strings, such as "training.loss.G_wgan"."""
        if re.fullmatch(r"tf(\.[a-z_]+)*\.[A-Z]\w+Optimizer", text):
            self._follow(text.replace("tf", "tensorflow", 1), place)
        elif re.fullmatch(r"\w+(\.\w+)+", text, re.ASCII) and len(text) < 200:
            package, _, last = text.rpartition(".")
            module = self._own_module(package)
            self.scan_module(module if module and last in module.scope else self._own_module(text))

    def _follow(self, name: str, place: _Place, note: str = "", depth: int = 0) -> None:
        """`depth` ends circles of imports."""
        lacking = self._lacking_part(name) if is_replaced(name) else ""
        if lacking is None or depth > 20:
            return
        if is_unknown_to_tensorflow(lacking):
            if not place.is_probe:
                self.found.add(Finding(place.module.path, place.line, lacking, _UNKNOWN))
        elif not self._follow_own(name, place, note, depth) and lacking:
            self.found.add(Finding(place.module.path, place.line, lacking, note))

    def _follow_own(self, name: str, place: _Place, note: str, depth: int) -> bool:
        """Whether the program's own files define it."""
        parts = name.split(".")
        for count in range(len(parts) if parts[0] != "tensorflow" else 0, 0, -1):
            if module := self._own_module(".".join(parts[:count])):
                break
        else:
            return False
        if not (rest := parts[count:]):
            return True
        if is_replaced(name) and (definition := _definitions(module).get(rest[0])):
            self._scan_once(module, definition)
            return True
        meanings = self._resolve(module, rest[0], module.scope)
        for meaning in meanings:
            self._follow(".".join([meaning, *rest[1:]]), place, note, depth + 1)
        return bool(meanings) or rest[0] in module.scope

    def _lacking_part(self, name: str) -> str | None:
        """The name up to the part that we lack, or `None` if we have it."""
        path, *rest = name.split(".")
        found: Any = self._finder.module(path)
        for part in rest:
            path = usual_name(f"{path}.{part}")
            if isinstance(found, Alias | Lacking) and not part.endswith("__"):
                try:
                    found = self._finder.look_up(path, asks_forks=False)
                except AttributeError:
                    return path
            elif not isinstance(found, type | SimpleNamespace):
                return None
            elif (found := getattr(found, part, self)) is self:
                return path
        return path if isinstance(found, Lacking) else None


def _is_probe(node: ast.AST) -> bool:
    """Whether a program may use it to choose between versions of TensorFlow."""
    if isinstance(node, ast.If | ast.IfExp | ast.BoolOp):
        return bool(_PROBE.search(ast.unparse(getattr(node, "test", node))))
    caught = [ast.unparse(x.type) if x.type else "" for x in getattr(node, "handlers", ())]
    return any(re.search(r"^$|Exception|(Attribute|Import|ModuleNotFound)Error", x) for x in caught)


def _in_scope(owner: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(owner):
        yield child
        if not isinstance(child, (*_FUNCTIONS, ast.ClassDef)):
            yield from _in_scope(child)


def _bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    if isinstance(node, _DEFINITIONS):
        return node.name
    return node.arg if isinstance(node, ast.arg) else None


def _definitions(module: _Module) -> dict[str, ast.AST]:
    return {node.name: node for node in module.tree.body if isinstance(node, _DEFINITIONS)}


def _imports(module_name: str, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str, str]]:
    """Each variable that it sets, what that stands for, and what it imports."""
    for alias in node.names:
        name = imported_name(module_name, node, alias).removesuffix(".*")
        is_whole = alias.asname or isinstance(node, ast.ImportFrom)
        variable = alias.asname or alias.name.partition(".")[0]
        yield variable, name if is_whole else variable, name
