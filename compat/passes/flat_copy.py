"""A copy of a traced graph, without the branches that the variables rule out."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from torchtfutil.base.names import join_path
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.blocks import (
    Block,
    Context,
    Path,
    VariableName,
    blocks_of,
    nodes_within,
)
from torchtfutil.compat.ir.fx_nodes import (
    arguments,
    attribute,
    attribute_of,
    calls,
    context_of,
    pruned_copy,
)
from torchtfutil.compat.kernels import control_kernels, summary_kernels, value_kernels
from torchtfutil.compat.kernels.autograd_kernels import custom_gradient
from torchtfutil.compat.passes import edits
from torchtfutil.compat.passes.branch_choice import Assumptions, Judge

# Replacing one operand rewrites them all, so a call with more than these is made in groups.
_WIDEST = 128


def assignments(block: Block, path: Path = ()) -> Iterator[VariableName]:
    """The variables that a block may write."""
    node: Any
    for owner, node in nodes_within(block.graph, path):
        if node.target is value_kernels.assign_variable:
            _, inner, name, _ = node.args
            yield owner + inner, name
        yield from node.meta.get("writes", ())


def call_inside(context: Context, path: Path, label: str, function: Any, *args: Any) -> Any:
    """A component's call that takes the context, such as a loop, in its parent's graph."""
    return function(context.inside(path, label), *args)


class Flattener:
    """With `whole`, components are copied in as well, and other conditions become selections."""

    def __init__(
        self, context: Context, differentiable: bool, whole: bool, judge: Judge | None = None
    ) -> None:
        self.context, self.differentiable, self.whole = context, differentiable, whole
        self._judge = judge or Judge(context)
        self.graph = fx.Graph()
        self.conditions: list[fx.Node] = []
        self.outcomes: list[bool] = []
        self.known_on_entry: set[fx.Node] = set()
        self._written: dict[VariableName, fx.Node | None] = {}  # None if the value is unknown

    def flatten(self, block: Block) -> tuple[fx.Graph, Assumptions]:
        graph = self.graph
        inputs = [graph.node_copy(node) for node in block.graph.find_nodes(op="placeholder")][1:]
        graph.output(tuple(self.copy(block, inputs, (), "")))
        assumptions = Assumptions(Block(pruned_copy(self.conditions)[0]), self.outcomes)
        edits.erase_unused(graph.nodes)
        return graph, assumptions

    def outcome(self, condition: fx.Node) -> bool:
        self.conditions.append(condition)
        self.outcomes += self._judge.outcomes(Block(pruned_copy([condition])[0]))
        return self.outcomes[-1]

    def copy(self, block: Block, inputs: Sequence[Any], path: Path, label: str) -> list[Any]:
        def step(node: fx.Node, args: Any) -> Any:
            if node.op == "placeholder":
                return args[0]
            if node.op == "get_attr":
                self.known_on_entry.add(held := attribute(self.graph, args[0]))
                return held
            meta = {**node.meta, "path": join_path(label, node.meta["path"]), "after": ()}
            return self.call(node.target, args, meta, path, label)

        return list(block.walk([context_of(self.graph), *inputs], step))

    def call(self, target: Any, args: Any, meta: dict[str, Any], path: Path, label: str) -> Any:
        if target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if target is custom_gradient and not self.differentiable:
            return args[2]
        if target is control_kernels.cond and (results := self._branch(args, meta, path, label)):
            return results
        if target is control_kernels.call_component and self.whole:
            inner = attribute_of(args[3])
            return self.copy(inner, args[4:], path + args[1], join_path(label, args[2]))
        if target in (value_kernels.read_variable, value_kernels.assign_variable):
            return self._access(target, (args[0], path + args[1], *args[2:]), meta)
        if target is value_kernels.watched_variable:
            args = (args[0], path + args[1], args[2])
        if target is control_kernels.call_component:
            meta["sources"] = tuple(self._sources())
        node = self.add(target, args, meta)
        self._written |= dict.fromkeys(meta.get("writes", ()))
        owner = path + meta.get("component", ())
        for block in blocks_of(node):
            self._written |= dict.fromkeys(assignments(block, owner))
        if path and any(blocks_of(node)) and args[0] is context_of(self.graph):
            with self.graph.inserting_before(node):
                node.args = (
                    args[0],
                    path,
                    label,
                    attribute(self.graph, target),
                    *args[1:],
                )
            node.target = call_inside
        return node

    def add(self, target: Any, args: Any, meta: dict[str, Any]) -> fx.Node:
        if target in (torch.cat, torch.stack) and len(args[0]) > _WIDEST:
            groups = (args[0][i : i + _WIDEST] for i in range(0, len(args[0]), _WIDEST))
            parts = [self.add(target, (each, args[1]), meta | {"shape": None}) for each in groups]
            return self.add(torch.cat, (parts, args[1]), meta)
        node = self.graph.create_node("call_function", target, tuple(args))
        node.meta = meta
        context = context_of(self.graph)
        if target is value_kernels.constant:
            fixed = attribute_of(args[1])
            meta |= {"shape": tuple(fixed.value.shape), "dtype": dtypes.as_dtype(fixed.dtype)}
        inputs = set(node.all_input_nodes) - {context}
        if edits.is_pure(node) and inputs <= self.known_on_entry:
            self.known_on_entry.add(node)
        return node

    def _sources(self) -> Iterator[tuple[VariableName, VariableName]]:
        """Each variable that now holds a copy of another, which has not been written."""
        for name, value in self._written.items():
            while calls(value, value_kernels.identity):
                value = arguments(value)[0]
            if not calls(value, value_kernels.read_variable) or value.args[1:] in self._written:
                continue
            pair = name, arguments(value)[1:]
            if len({self.context.type_of(self.context.owner(path), x) for path, x in pair}) == 1:
                yield pair

    def _access(self, target: Any, args: Any, meta: dict[str, Any]) -> fx.Node:
        _, path, name = args[:3]
        if target is value_kernels.assign_variable:
            self._written[path, name] = args[3]
            return self.add(target, args, meta)
        store = self.context.owner(path)
        dtype = self.context.type_of(store, name)
        meta |= {"shape": tuple(store.variable(name).shape), "dtype": dtype}
        value = self._written.get((path, name))
        # A CPU computes float16 in float32, and only the variable rounds it.
        is_rounded = self.context.compute_dtype(dtype.torch) != dtype.torch
        if value is not None and not (self.differentiable or is_rounded):
            return value
        node = self.add(target, args, meta)
        if (path, name) in self._written:
            self.known_on_entry.discard(node)
            meta["stateful"] = True
        return node

    def _branch(self, args: Any, meta: dict[str, Any], path: Path, label: str) -> list[Any] | None:
        condition, operands = args[1], args[4:]
        then, other = map(attribute_of, args[2:4])
        if condition in self.known_on_entry:
            return self.copy(then if self.outcome(condition) else other, operands, path, label)
        if not self.whole or any(assignments(then)) or any(assignments(other)):
            return None
        results = []
        for branch, sense in ((then, value_kernels.identity), (other, torch.logical_not)):
            holds = self.add(sense, (condition,), dict(condition.meta, stateful=False))
            results.append(self.copy(branch, operands, path, label))
            latest = reversed(self.graph.nodes)
            for node in itertools.takewhile(partial(operator.is_not, holds), latest):
                if node.target is summary_kernels.record:  # both branches run, but one counts
                    node.args += (holds,)
        pairs = list(zip(*results, strict=True))
        return [a if a is b else self._selection(condition, a, b, meta) for a, b in pairs]

    def _selection(self, condition: fx.Node, a: Any, b: Any, meta: dict[str, Any]) -> fx.Node:
        node = self.add(torch.where, (condition, a, b), meta)
        node.meta = a.meta | meta
        return node
