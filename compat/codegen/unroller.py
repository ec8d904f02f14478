"""A flat graph in which each loop of fixed length is written out, turn by turn."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torchtfutil.base.limits import limits
from torchtfutil.base.structures import TUPLES
from torchtfutil.compat.ir.blocks import Context, Path
from torchtfutil.compat.ir.fx_nodes import attribute_of, context_of, dims, needed_for
from torchtfutil.compat.kernels import control_kernels, value_kernels
from torchtfutil.compat.kernels.list_values import Elements
from torchtfutil.compat.passes.flat_copy import Flattener


class _NotFixed(Exception):
    """The inputs decide how often a loop turns, or which place of an array is meant."""


@dataclass(frozen=True)
class _Element:
    """Stands for a tensor in an array, which the arrays' own kernels can then work on."""

    node: fx.Node
    shape, nbytes = None, 0


class Unroller(Flattener):
    """Tensor arrays are worked out too. What cannot be is left for the speller to refuse."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, differentiable=False, whole=True)
        self._values: dict[fx.Node, Any] = {}
        self._shared: dict[str, fx.Node] = {}
        self._depth = 0

    def call(self, target: Any, args: Any, meta: dict[str, Any], path: Path, label: str) -> Any:
        is_loop = target in control_kernels.LOOPS
        self._depth += is_loop
        try:
            if is_loop:
                unroll = self._scan if target is control_kernels.scan else self._while
                return unroll(meta, path, label, *args[1:])
            is_array = any(isinstance(each, Elements) for each in args[:2])
            if is_array or target is control_kernels.new_array:
                return self._on_array(target, args, meta)
            return self._once(super().call(target, args, meta, path, label))
        except _NotFixed:
            return self.add(target if is_loop else control_kernels.new_array, (), meta)
        finally:
            self._depth -= is_loop

    def _once(self, node: Any) -> Any:
        """All turns share what is made of the weights, or the export would hold it many times."""
        if not (self._depth and isinstance(node, fx.Node) and node in self.known_on_entry):
            return node
        args = fx.map_arg(node.args, lambda x: id(attribute_of(x)) if x.op == "get_attr" else x)
        return self._shared.setdefault(repr((id(node.target), args)), node)

    def add(self, target: Any, args: Any, meta: dict[str, Any]) -> fx.Node:
        if any(isinstance(each, Elements) for each in TUPLES.leaves(args)):
            raise _NotFixed
        return super().add(target, args, meta)

    def outcome(self, condition: fx.Node) -> bool:
        return bool(self._value(condition)) if self._depth else super().outcome(condition)

    def _value(self, value: Any) -> Any:
        """What it is at each call. Unlike a block, this does not redo the earlier turns."""
        self._values[context_of(self.graph)] = self.context

        def of(node: fx.Node) -> Any:
            if node not in self.known_on_entry:
                raise _NotFixed
            for each in sorted(needed_for([node], self._values)):
                args = fx.map_arg(each.args, self._values.__getitem__)
                found = operator.call(each.target, *args) if callable(each.target) else None
                self._values[each] = attribute_of(each) if each.op == "get_attr" else found
                if getattr(found, "nbytes", 0) > limits.source_bytes:
                    raise _NotFixed
            self.conditions.append(node)
            return self._values[node]

        return fx.map_arg(value, of)

    def _turn(self, block: Any, inputs: Sequence[Any], path: Path, label: str) -> list[Any]:
        if len(self.graph.nodes) > limits.graph_operations:
            raise _NotFixed
        return self.copy(attribute_of(block), inputs, path, label)

    def _while(self, meta: Any, path: Path, label: str, test: Any, body: Any, *rest: Any) -> Any:
        _, state, captured = rest
        for _ in range(limits.loop_iterations):
            if not self._value(self._turn(test, [*state, *captured], path, label)[0]):
                return list(state)
            state = self._turn(body, [*state, *captured], path, label)
        raise _NotFixed

    def _scan(self, meta: Any, path: Path, label: str, body: Any, *rest: Any) -> Any:
        _, reverse, sequences, state, captured, _ = rest
        count = next((dims(x)[0] for x in sequences if dims(x)[0] is not None), None)
        if not count or count > limits.loop_iterations:
            raise _NotFixed
        rows: list[Any] = []
        for index in range(count)[:: -1 if reverse else 1]:
            given = [self._part(x, index, meta) for x in sequences]
            results = self._turn(body, [*given, *state, *captured], path, label)
            state = results[: len(state)]
            rows.insert(0 if reverse else index, results[len(state) :])
        return [*state, *(self._joined(torch.stack, x, meta) for x in zip(*rows, strict=True))]

    def _on_array(self, target: Any, args: Any, meta: dict[str, Any]) -> Any:
        match target, args:
            case control_kernels.new_array, [size, *_]:
                return control_kernels.new_array(self._value(size), True)
            case control_kernels.write, [array, index, x, *options]:
                return target(array, self._value(index), _Element(x), *options)
            case control_kernels.write_all, [array, x, *options] if dims(x)[0] is not None:
                return self._with_rows(array, range(dims(x)[0] or 0), x, options, meta)
            case control_kernels.write_each, [array, indices, x, *options]:
                return self._with_rows(array, self._value(indices).tolist(), x, options, meta)
            case control_kernels.read, [_, array, index, *kind]:
                return self._read(array, self._value(index), kind, meta)
            case control_kernels.stack | control_kernels.concatenate, [_, array, *kind] if array:
                parts = [self._read(array, index, kind, meta) for index in range(len(array))]
                join = torch.stack if target is control_kernels.stack else torch.cat
                return self._joined(join, parts, meta)
            case control_kernels.detached | value_kernels.identity, [array]:
                return array
            case _ if target in (len, control_kernels.resized, control_kernels.selected):
                return target(*self._value(args))
        raise _NotFixed

    def _with_rows(self, array: Any, places: Any, x: fx.Node, options: Any, meta: Any) -> Elements:
        for row, index in enumerate(places):
            element: Any = _Element(self._part(x, row, meta))
            array = control_kernels.write(array, index, element, *options)
        return array

    def _read(self, array: Any, index: int, kind: Any, meta: dict[str, Any]) -> fx.Node:
        shape, dtype = kind
        if (element := array.get(index)) is not None:
            return element.node
        if shape is None or None in shape or not 0 <= index < len(array):
            raise _NotFixed
        zeros = context_of(self.graph), shape, 0, dtype
        return self.add(value_kernels.fill, zeros, {**meta, "shape": shape})

    def _part(self, x: fx.Node, index: int, meta: dict[str, Any]) -> fx.Node:
        return self.add(operator.getitem, (x, (index,)), _like(x, dims(x)[1:], meta))

    def _joined(self, join: Any, parts: Sequence[fx.Node], meta: dict[str, Any]) -> fx.Node:
        shape = (len(parts), *dims(parts[0])) if join is torch.stack else meta["shape"]
        return self.add(join, (tuple(parts), 0), _like(parts[0], meta.get("shape", shape), meta))


def _like(x: fx.Node, shape: Any, meta: dict[str, Any]) -> dict[str, Any]:
    return {**meta, "shape": shape, "dtype": x.meta.get("dtype"), "stateful": False}
