"""Grouping a graph's operations into layers, and each layer's into statements."""

import ast
import copy
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from torch import fx

from torchtfutil.base.errors import Error, listing
from torchtfutil.base.names import enclosing_scopes
from torchtfutil.compat.codegen.callees import NotPortable
from torchtfutil.compat.codegen.speller import Expressions
from torchtfutil.compat.codegen.standalone import Standalone, Stored, stored
from torchtfutil.compat.ir.kernel import Cost, kernel_of
from torchtfutil.compat.kernels import value_kernels

_WIDTH = 64  # of an expression before its values have names
_FIXING_A_LOOP = (
    " If a graph loops over a free axis of an input, such as the batch, give that axis a size with "
    "inputs={name: shape} (--input NAME=SIZES)."
)


@dataclass(eq=False)
class Section:
    """Consecutive operations of one scope. With weights of its own, it becomes a module."""

    scope: str
    statements: dict[str, ast.expr] = field(default_factory=dict)
    owned: list[str] = field(default_factory=list)


class Outline:
    """Values go by the speller's keys."""

    def __init__(self, network: Standalone) -> None:
        self.speller = speller = Expressions(network.graph, network.inputs[0][1], network.context)
        self.nodes = speller.nodes
        self.stored: dict[str, Stored] = {}
        self._short: dict[str, ast.expr] = {}  # what is written out wherever it is used
        self.sections = self._spell(network)
        self.results = [self._expanded(ast.Name(speller.keys[y])) for y in network.outputs]
        self._drop_unused()
        self.shared = self._assign_owners(network.layers)
        uses = Counter(self.reads(self._expressions()))
        for section in self.sections:
            self._inline(section, uses)
        self.uses = Counter(self.reads(self._expressions()))
        self.scopes = {key: each.scope for each in self.sections for key in each.statements}

    def reads(self, expressions: Iterable[ast.expr]) -> list[str]:
        """In the order of the text."""
        return [name for each in expressions for name in _names(each) if name in self.nodes]

    def _expressions(self) -> list[ast.expr]:
        return [x for each in self.sections for x in each.statements.values()] + self.results

    def _expanded(self, expression: ast.expr) -> ast.expr:
        return substituted(expression, self._short.get)

    def _spell(self, network: Standalone) -> list[Section]:
        sections: list[Section] = []
        first_keys: dict[Stored, str] = {}
        problems: dict[str, str] = {}
        for key, node in self.nodes.items():
            if value := stored(node):
                self._short[key] = ast.Name(first_keys.setdefault(value, key))
                self.stored[first_keys[value]] = value
            elif node.op == "call_function":
                try:
                    expression = self._expanded(self.speller.expression(node))
                except NotPortable as problem:
                    place = ", ".join(filter(None, map(node.meta.get, ("path", "line"))))
                    problems.setdefault(str(problem), place)
                    continue
                if node.target is value_kernels.size_of:
                    self._short[key] = expression
                    continue
                scope = _scope(node, network.layers)
                if not sections or sections[-1].scope != scope:
                    sections.append(Section(scope))
                sections[-1].statements[key] = expression
        if problems:
            raise Error(
                f"{network.name} uses what cannot be exported: "
                f"{listing(f'{what} ({place})' for what, place in problems.items())}. Choose "
                "arguments or a part that avoid it (a component, or other inputs and outputs of a "
                "graph), or keep it with torchtfutil.save."
                f"{_FIXING_A_LOOP * any('fixed' in what for what in problems)}"
            )
        return sections

    def _drop_unused(self) -> None:
        needed = set(self.reads(self.results))
        for section in reversed(self.sections):
            for key, expression in reversed(list(section.statements.items())):
                if key in needed or self.nodes[key].meta.get("stateful"):
                    needed.update(self.reads([expression]))
                else:
                    del section.statements[key]
        self.sections = [each for each in self.sections if each.statements]

    def _assign_owners(self, layers: set[str]) -> list[str]:
        """Returns the weights that belong to the whole network."""
        users: dict[str, set[Section | None]] = {}
        for section in [*self.sections, None]:
            for key in self.reads(section.statements.values() if section else self.results):
                if key in self.stored:
                    users.setdefault(key, set()).add(section)
        for key in sorted(users, key=self.nodes.__getitem__):
            if len(users[key]) == 1 and (only := next(iter(users[key]))) and only.scope:
                only.owned.append(key)
        for section in self.sections:
            if not any(self.stored[key].layer in layers for key in section.owned):
                section.owned.clear()
        owned = {key for section in self.sections for key in section.owned}
        return [key for key in users if key not in owned]

    def _inline(self, section: Section, uses: Counter[str]) -> None:
        statements = section.statements
        for key in list(statements):
            # Side calculations come last in an expression, and are absorbed first.
            for operand in reversed(self.reads([statements[key]])):
                if operand in statements and uses[operand] == 1 and self._may_move(operand):
                    merged = substituted(statements[key], {operand: statements[operand]}.get)
                    if self._width(merged) <= _WIDTH:
                        statements[key] = merged
                        del statements[operand]

    def _may_move(self, key: str) -> bool:
        node = self.nodes[key]
        return not node.meta.get("stateful") and kernel_of(node).cost != Cost.WINDOWED

    def _width(self, expression: ast.expr) -> int:
        held = [self.stored[key] for key in self.reads([expression]) if key in self.stored]
        return len(ast.unparse(expression)) + sum(len(each.name) + 2 for each in held)


def _names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [node.id]
    return [name for child in ast.iter_child_nodes(node) for name in _names(child)]


@dataclass
class _Substitution(ast.NodeTransformer):
    find: Callable[[str], ast.expr | None]

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.find(node.id) or node


def substituted(expression: ast.expr, find: Callable[[str], ast.expr | None]) -> ast.expr:
    return _Substitution(find).visit(copy.deepcopy(expression))


def _scope(node: fx.Node, layers: set[str]) -> str:
    """The outermost scope with variables around the operation, or else the operation's own."""
    path = node.meta.get("path", "")
    scopes = (each for each in [*enclosing_scopes(path), path] if each in layers)
    return next(scopes, path.rpartition("/")[0])
