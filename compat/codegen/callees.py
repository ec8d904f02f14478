"""Names for the functions that a graph calls. Ours are copied into the exported source."""

import ast
import builtins
import functools
import inspect
import math
import textwrap
from types import FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from torchtfutil.base.names import UniqueNames

#: What exported source imports.
MODULES: dict[str, ModuleType] = {"functools": functools, "math": math, "torch": torch, "F": F}
_NAMESPACES = {"torch": torch, "F": F} | {
    f"torch.{name}": getattr(torch, name) for name in ("linalg", "special", "fft")
}


class NotPortable(Exception):
    """Something has no spelling in plain torch."""


def literal(value: Any) -> str:
    """Only exact built-in types pass, because the text is run and a stranger chose the value."""
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return "math.nan" if math.isnan(value) else "(-math.inf)" if value < 0 else "math.inf"
    if kind in (int, float, complex):
        return f"({value!r})"
    if kind in (bool, str, type(None), torch.dtype):
        return repr(value)
    if value is ...:
        return "..."
    raise NotPortable(f"an argument of type {kind.__name__}")


@functools.cache
def _torch_names() -> dict[int, str]:
    found: dict[int, str] = {}
    for prefix, module in _NAMESPACES.items():
        for name, member in vars(module).items():
            if callable(member) and not name.startswith("_"):
                is_own_name = getattr(member, "__name__", "") == name and prefix == "torch"
                if is_own_name or id(member) not in found:
                    found[id(member)] = f"{prefix}.{name}"
    return found


class Functions:
    def __init__(self) -> None:
        self.definitions: list[str] = []
        self._names: dict[Any, str] = {}
        self._unique = UniqueNames()

    def name(self, function: Any) -> str:
        own = getattr(function, "__name__", "")
        if vars(builtins).get(own) is function:
            return own
        if id(function) in _torch_names():
            return _torch_names()[id(function)]
        if getattr(torch.Tensor, own, None) is function:
            return f"torch.Tensor.{own}"
        if function not in self._names:
            self._copy(function)
        return self._names[function]

    def _copy(self, function: Any) -> None:
        is_plain = isinstance(function, FunctionType) and function.__name__.isidentifier()
        if not (is_plain and _is_ours(function.__module__)) or function.__closure__:
            raise NotPortable(getattr(function, "__name__", type(function).__name__))
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        definition.decorator_list = []  # a kernel's record
        definition.name = self._unique.take(f"_{function.__name__.lstrip('_')}")
        self._names[function] = definition.name
        try:
            rewritten = _Detach(self, function, definition).visit(definition)
        except NotPortable:
            del self._names[function]
            raise NotPortable(function.__name__) from None
        self.definitions.append(ast.unparse(rewritten))

    def text(self, value: Any) -> str:
        """For a global of a copied function."""
        if isinstance(value, ModuleType):
            if value not in MODULES.values():
                raise NotPortable(value.__name__)
            return next(name for name, module in MODULES.items() if module is value)
        if isinstance(value, tuple):
            return f"({''.join(f'{self.text(each)}, ' for each in value)})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self.text(k)}: {self.text(v)}' for k, v in value.items())}}}"
        return self.name(value) if callable(value) else literal(value)


def _is_ours(module: str) -> bool:
    return module.startswith("torchtfutil.")


class _Detach(ast.NodeTransformer):
    """Takes out annotations, and whatever else ties a function to its module."""

    def __init__(self, functions: Functions, function: FunctionType, definition: ast.AST) -> None:
        self.functions = functions
        nodes = list(ast.walk(definition))
        local = {node.arg for node in nodes if isinstance(node, ast.arg)}
        local |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        self.globals = {k: v for k, v in function.__globals__.items() if k not in local}

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return node.value and ast.Assign([node.target], self.visit(node.value), lineno=0)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner = self.globals.get(node.value.id) if isinstance(node.value, ast.Name) else None
        if isinstance(owner, ModuleType) and _is_ours(owner.__name__):
            return self._spelled(getattr(owner, node.attr))
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._spelled(self.globals[node.id]) if node.id in self.globals else node

    def _spelled(self, value: Any) -> ast.expr:
        return ast.parse(self.functions.text(value), mode="eval").body
