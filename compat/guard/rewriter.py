"""Compiling source so that attributes, imports, calls, operators and loop turns pass the guard.

RestrictedPython does a similar job, but it rejects on sight what real build modules use every
day: names that begin with an underscore, `nonlocal`, and augmented assignment to items.
"""

import __future__

import ast
import functools
import warnings
from types import CodeType
from typing import Any

from torchtfutil.compat.guard.value_sizes import ITERATOR_STEPS
from torchtfutil.compat.ir.supervisor import GUARD_KEY

#: What `__builtins__` means in source.
BUILTINS_COPY = "<builtins>"
# Statements that look attributes up by themselves. No TensorFlow 1 build function needs them.
_REFUSED = ("AsyncFor", "AsyncWith", "Match", "TryStar", "TypeAlias")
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
        warnings.simplefilter("ignore")  # about old escapes and `is 0`, which nobody can mend now
        tree = _Rewriter().visit(ast.parse(text.removeprefix("\ufeff"), f"<{label}>"))
        _hide_builtins(tree)
        flags = __future__.annotations.compiler_flag
        return compile(ast.fix_missing_locations(tree), f"<{label}>", "exec", flags, True)


def _hide_builtins(tree: ast.AST) -> None:
    """C code passes the real globals, guard included, to the `__import__` in `__builtins__`."""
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


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._class_name = ""
        self._function_name = ""  # of the outermost function
        self._reassigned: set[str] = set()  # those of its parameters that it assigns to

    def visit(self, node: ast.AST) -> Any:
        if type(node).__name__ in _REFUSED:
            return _statement(_guard("refuse_syntax", node, type(node).__name__))
        return super().visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        outer, self._class_name = self._class_name, node.name.lstrip("_")
        self.generic_visit(node)
        self._class_name = outer
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if self._function_name:
            return self._ticking(node)
        names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
        stored = {each.id for each in names if isinstance(each.ctx, ast.Store)}
        defaulted = node.args.args[len(node.args.args) - len(node.args.defaults) :]
        self._reassigned = stored & {each.arg for each in (*defaulted, *node.args.kwonlyargs)}
        self._function_name = node.name
        self._ticking(node)
        self._function_name, self._reassigned = "", set()
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if isinstance(node.ctx, ast.Load) and node.id in self._reassigned:
            return _guard("loaded", node, self._function_name, node.id, node)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner, name = self.visit(node.value), self._mangled(node.attr)
        if isinstance(node.ctx, ast.Load):
            return _guard("attribute", node, owner, name)
        writable = _guard("writable", node, owner, name)
        return ast.copy_location(ast.Attribute(writable, name, node.ctx), node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        left, right = self.visit(node.left), self.visit(node.right)
        return _guard("binary", node, _OPERATORS[type(node.op)], left, right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Not):
            node.operand = _checked("weighed", node.operand)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) == 1 and (name := _COMPARISONS.get(type(node.ops[0]))):
            return _guard("binary", node, name, node.left, node.comparators[0])
        if not all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
            operands = [_checked("compared", each) for each in (node.left, *node.comparators)]
            node.left, *node.comparators = operands
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _guard("callee", node.func, node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        node.value = _guard("items", node.value, node.value)
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            node.value = _checked("spread", node.value)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        has_star = any(isinstance(n, ast.Starred) for each in node.targets for n in ast.walk(each))
        self.generic_visit(node)
        node.value = _checked("spread", node.value) if has_star else node.value
        return node

    def _hashing(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        for field in {"keys", "elts"}.intersection(node._fields):
            setattr(node, field, [key and _checked("weighed", key) for key in getattr(node, field)])
        for field in {"key", "elt"}.intersection(node._fields):
            setattr(node, field, _checked("weighed", getattr(node, field)))
        return node

    visit_Dict = visit_Set = visit_DictComp = visit_SetComp = _hashing

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        return _guard("joined", node, *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        spec = self.visit(node.format_spec) if node.format_spec else ""
        return _guard("formatted", node, self.visit(node.value), spec, node.conversion)

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        self.generic_visit(node)
        return ast.BoolOp(ast.And(), [_guard("tick", node, ITERATOR_STEPS), node])

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target, setup = node.target, []
        current: ast.expr
        if isinstance(target, ast.Name):
            current = self.visit_Name(ast.copy_location(ast.Name(target.id, ast.Load()), target))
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

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        statements = []
        for alias in node.names:
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            if name != alias.name:
                statements.append(_statement(_guard("import_module", node, alias.name)))
            module = _guard("import_module", node, name)
            statements.append(_assign(alias.asname or name, module, node))
        return statements

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        statements = []
        for alias in node.names:
            value = _guard("import_from", node, node.module or "", node.level, alias.name)
            is_star = alias.name == "*"
            name = alias.asname or alias.name
            statements.append(_statement(value) if is_star else _assign(name, value, node))
        return statements

    def _ticking(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        method = "caught" if isinstance(node, ast.ExceptHandler) else "tick"
        has_docstring = isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None
        node.body.insert(int(has_docstring), _statement(_guard(method, node)))
        return node

    visit_For = visit_While = visit_ExceptHandler = _ticking

    def visit_Try(self, node: ast.Try) -> ast.AST:
        self.generic_visit(node)
        if node.finalbody:
            node.finalbody.insert(0, _statement(_guard("caught", node.finalbody[0])))
        return node

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        self.generic_visit(node)
        node.context_expr = _guard("managed", node.context_expr, node.context_expr)
        return node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        self.generic_visit(node)
        node.body = [_statement(_guard("refuse_syntax", node, "async def"))]
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        self.generic_visit(node)
        node.body = ast.BoolOp(ast.And(), [_guard("tick", node), node.body])
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.ifs.insert(0, _guard("tick", node.iter))
        return node

    def _mangled(self, name: str) -> str:
        is_private = name.startswith("__") and not name.endswith("__")
        return f"_{self._class_name}{name}" if is_private and self._class_name else name
