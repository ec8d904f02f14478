"""Each operation as the expression that someone writing torch would use."""

import ast
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from torchtfutil.compat.codegen.callees import Functions, NotPortable, literal
from torchtfutil.compat.codegen.standalone import stored
from torchtfutil.compat.ir import dtypes, fx_nodes
from torchtfutil.compat.ir.blocks import Context, blocks_of
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.kernels import value_kernels


class Expressions:
    """One graph's `Speller`. In its expressions, `_7` stands for the value of `nodes["_7"]`."""

    def __init__(self, graph: fx.Graph, first_input: fx.Node, context: Context) -> None:
        self._context = context
        self.nodes = {f"_{index}": node for index, node in enumerate(graph.nodes)}
        self.keys = {node: key for key, node in self.nodes.items()}
        self.functions, self._first_input = Functions(), first_input
        self.node = first_input

    def expression(self, node: fx.Node) -> ast.expr:
        self.node, target = node, node.target
        record = kernel_of(node)
        if any(blocks_of(node)) or record.not_portable:
            # A component's loop is an argument of the call that leads into the component.
            held = [fx_nodes.attribute_of(x) for x in node.all_input_nodes if x.op == "get_attr"]
            names = (kernel_of(each).not_portable for each in [target, *held])
            raise NotPortable(next(filter(None, names), "control flow"))
        text = record.spelling and record.spelling(self, *node.args)
        return ast.parse(text or self.call(target, *node.args), mode="eval").body

    def __call__(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            if value is fx_nodes.context_of(value.graph):
                raise NotPortable(getattr(self.node.target, "__name__", "an operation"))
            if value.op == "get_attr" and not stored(value):
                return self.functions.text(fx_nodes.attribute_of(value))
            return self.keys[value]
        if isinstance(value, list | tuple):
            return f"({''.join(f'{self(each)}, ' for each in value)})"
        if isinstance(value, slice):
            return f"slice({self.spread([value.start, value.stop, value.step])})"
        # The short spelling of the largest float32 lies above it, and torch refuses that.
        is_within = type(value) is float and abs(value) < torch.finfo(torch.float32).max
        if is_within and self._is_single_precision() and float(np.float32(value)) == value:
            value = float(str(np.float32(value)))  # 0.2, and not 0.20000000298023224
        return literal(value)

    def _is_single_precision(self) -> bool:
        types = {each.meta.get("dtype") for each in (self.node, *self.node.all_input_nodes)}
        return dtypes.float32 in types and types.isdisjoint({dtypes.float64, dtypes.complex128})

    def spread(self, values: Sequence[Any]) -> str:
        return ", ".join(map(self, values)) or "()"

    def call(self, function: Any, *args: Any) -> str:
        return f"{self.name(function)}({', '.join(map(self, args))})"

    def dtype(self, declared: torch.dtype) -> torch.dtype:
        return self._context.compute_dtype(declared)

    def made_like(self, dtype: torch.dtype, sizes: Any = ()) -> str:
        measured = [each for each in sizes if fx_nodes.calls(each, value_kernels.size_of)]
        near = measured[0].args[0] if measured else self._first_input
        dtype = self.dtype(dtype)
        return f"device={self(near)}.device" + f", dtype={dtype}" * (dtype != torch.float32)

    def name(self, function: Any) -> str:
        return self.functions.name(function)

    def options(self, **options: tuple[Any, int]) -> str:
        text = ""
        for name, (value, default) in options.items():
            value = value[0] if isinstance(value, list | tuple) and len(set(value)) == 1 else value
            text += f", {name}={self(value)}" * (value != default)
        return text

    def number(self, value: Any) -> Any:
        held = stored(value)
        if not held or held.value.ndim or held.is_variable or held.value.is_complex():
            return value
        return held.value.item()
