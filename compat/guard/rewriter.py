"""Compiling source so that attributes, imports, calls, operators and loop turns pass the guard.

RestrictedPython does a similar job, but it rejects what real build modules often use: names that
begin with an underscore, `nonlocal`, and augmented assignment to items.
"""

import __future__

import ast
import functools
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torchtfutil.compat.guard.value_sizes import ITERATOR_STEPS
from torchtfutil.compat.ir.supervisor import GUARD_KEY

#: The name that replaces `__builtins__` in source.
BUILTINS_COPY = "<builtins>"
# Statements that look attributes up by themselves. No TensorFlow 1 build function needs them.
_REFUSED = ("AsyncFor", "AsyncWith", "Match", "TryStar")
# Newer syntax, such as a template string, makes objects that the guard does not know.
_GRAMMAR = (3, 11)
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Pow: "pow",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.MatMult: "matmul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
}
_COMPARISONS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}


@functools.lru_cache(maxsize=16)
def compile_source(text: str, label: str) -> CodeType:
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore"
        )  # old source has bad escapes and `is 0`, and cannot be edited
        parsed = ast.parse(text.removeprefix("\ufeff"), f"<{label}>", feature_version=_GRAMMAR)
        tree = _Rewriter().visit(parsed)
        _hide_builtins(tree)
        flags = __future__.annotations.compiler_flag
        return compile(ast.fix_missing_locations(tree), f"<{label}>", "exec", flags, True)


def _hide_builtins(tree: ast.AST) -> None:
    """Source gets a copy: its own `__import__` in the original would be handed the real globals."""
    for node in ast.walk(tree):
        for field in {"id", "name", "arg"}.intersection(node._fields):
            if getattr(node, field) == "__builtins__":
                setattr(node, field, BUILTINS_COPY)


def _guard(method: str, origin: ast.AST, *args: Any) -> ast.Call:
    function = ast.Attribute(ast.Name(GUARD_KEY, ast.Load()), method, ast.Load())
    arguments = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in args]
    return ast.copy_location(ast.Call(function, arguments, []), origin)


def _checked(method: str, node: ast.expr) -> ast.expr:
    return node if isinstance(node, ast.Constant | ast.Starred) else _guard(method, node, node)


def _statement(call: ast.Call) -> ast.stmt:
    return ast.copy_location(ast.Expr(call), call)


def _assign(target: str | ast.expr, value: ast.expr, origin: ast.AST) -> ast.stmt:
    target = ast.Name(target, ast.Store()) if isinstance(target, str) else target
    return ast.copy_location(ast.Assign([target], value), origin)


def _has_star(target: ast.expr) -> bool:
    return any(isinstance(each, ast.Starred) for each in ast.walk(target))


def _import(node: ast.Import) -> Iterator[ast.stmt]:
    for alias in node.names:
        name = alias.name if alias.asname else alias.name.partition(".")[0]
        if name != alias.name:
            yield _statement(_guard("import_module", node, alias.name))
        yield _assign(alias.asname or name, _guard("import_module", node, name), node)


def _import_from(node: ast.ImportFrom) -> Iterator[ast.stmt]:
    for alias in node.names:
        value = _guard("import_from", node, node.module or "", node.level, alias.name)
        name = alias.asname or alias.name
        yield _statement(value) if alias.name == "*" else _assign(name, value, node)


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._class_name = ""
        self._function_name = ""  # of the outermost function
        self._reassigned: set[str] = set()  # those of its parameters that it assigns to

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        outer, self._class_name = self._class_name, node.name.lstrip("_")
        self.generic_visit(node)
        self._class_name = outer
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if self._function_name:
            return self.generic_visit(node)
        names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
        stored = {each.id for each in names if isinstance(each.ctx, ast.Store)}
        defaulted = node.args.args[len(node.args.args) - len(node.args.defaults) :]
        self._reassigned = stored & {each.arg for each in (*defaulted, *node.args.kwonlyargs)}
        self._function_name = node.name
        self.generic_visit(node)
        self._function_name, self._reassigned = "", set()
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target, setup = node.target, []
        current: ast.expr
        if isinstance(target, ast.Name):
            current = self.visit(ast.copy_location(ast.Name(target.id, ast.Load()), target))
        else:  # the owner and the key are evaluated once, into names that source cannot write
            setup.append(_assign("<owner>", self.visit(target.value), node))
            target.value = ast.Name("<owner>", ast.Load())
            if isinstance(target, ast.Subscript):
                setup.append(_assign("<key>", self.visit(target.slice), node))
                target.slice = ast.Name("<key>", ast.Load())
                current = self.visit(ast.Subscript(target.value, target.slice, ast.Load()))
            else:
                current = _guard("attribute", node, target.value, self._mangled(target.attr))
        operation = f"i{_OPERATORS[type(node.op)]}"
        result = _guard("binary", node, operation, current, self.visit(node.value))
        return [*setup, _assign(self.visit(target), result, node)]

    def generic_visit(self, node: Any) -> Any:
        """Rewrites the node's children, and then adds the node's own calls of the guard."""
        if type(node).__name__ in _REFUSED:
            return _statement(_guard("refuse_syntax", node, type(node).__name__))
        super().generic_visit(node)
        match node:
            case ast.Name(ctx=ast.Load()) if node.id in self._reassigned:
                return _guard("loaded", node, self._function_name, node.id, node)
            case ast.Attribute(ctx=ast.Load()):
                return _guard("attribute", node, node.value, self._mangled(node.attr))
            case ast.Attribute():
                node.attr = self._mangled(node.attr)
                node.value = _guard("writable", node, node.value, node.attr)
            case ast.Subscript():
                node.value = _guard("items", node.value, node.value)
            case ast.Call():
                node.func = _guard("callee", node.func, node.func)
            case ast.withitem():
                node.context_expr = _guard("managed", node.context_expr, node.context_expr)
            case ast.Import():
                return list(_import(node))
            case ast.ImportFrom():
                return list(_import_from(node))
            case ast.AsyncFunctionDef():
                node.body = [_statement(_guard("refuse_syntax", node, "async def"))]

            # Operations that can take much time or memory.
            case ast.BinOp():
                return _guard("binary", node, _OPERATORS[type(node.op)], node.left, node.right)
            case ast.UnaryOp() if not isinstance(node.op, ast.Not):
                node.operand = _checked("weighed", node.operand)
            case ast.Compare(ops=[op]) if name := _COMPARISONS.get(type(op)):
                return _guard("binary", node, name, node.left, node.comparators[0])
            case ast.Compare() if not all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
                operands = [_checked("compared", each) for each in (node.left, *node.comparators)]
                node.left, *node.comparators = operands
            case ast.Starred(ctx=ast.Load()):
                node.value = _checked("spread", node.value)
            case ast.Assign() if any(map(_has_star, node.targets)):
                node.value = _checked("spread", node.value)
            case ast.JoinedStr():
                return _guard("joined", node, *node.values)
            case ast.FormattedValue():
                spec = node.format_spec or ""
                return _guard("formatted", node, node.value, spec, node.conversion)

            # Keys and the members of sets get hashed. `**other` in a dict has the key None.
            case ast.Dict():
                node.keys = [key and _checked("weighed", key) for key in node.keys]
            case ast.DictComp():
                node.key = _checked("weighed", node.key)
            case ast.Set():
                node.elts = [_checked("weighed", each) for each in node.elts]
            case ast.SetComp():
                node.elt = _checked("weighed", node.elt)

            # Each call and each turn of a loop counts as a step.
            case ast.FunctionDef():
                has_docstring = ast.get_docstring(node) is not None
                node.body.insert(int(has_docstring), _statement(_guard("tick", node)))
            case ast.For() | ast.While():
                node.body.insert(0, _statement(_guard("tick", node)))
            case ast.Lambda():
                node.body = ast.BoolOp(ast.And(), [_guard("tick", node), node.body])
            case ast.comprehension():
                node.ifs.insert(0, _guard("tick", node.iter))
            case ast.GeneratorExp():
                return ast.BoolOp(ast.And(), [_guard("tick", node, ITERATOR_STEPS), node])

            # A handler must not swallow a refusal.
            case ast.ExceptHandler():
                node.body.insert(0, _statement(_guard("caught", node)))
            case ast.Try() if node.finalbody:
                node.finalbody.insert(0, _statement(_guard("caught", node.finalbody[0])))
        return node

    def _mangled(self, name: str) -> str:
        is_private = name.startswith("__") and not name.endswith("__")
        return f"_{self._class_name}{name}" if is_private and self._class_name else name
