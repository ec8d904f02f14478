"""Tracing a node that `graph_encoding` has written. The file is a stranger's, so all is checked."""

import functools
import inspect
import json
import math
import operator
from collections.abc import Sequence
from typing import Any

from torch import fx

from torchtfutil.base.errors import Error, printable
from torchtfutil.base.names import join_path
from torchtfutil.compat.graphs import nodes
from torchtfutil.compat.graphs.frames import NodeFailure
from torchtfutil.compat.graphs.nodes import OWN_OP, Damaged, Node
from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.ir.blocks import Block, Constant
from torchtfutil.compat.ir.fx_nodes import pruned_copy
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.kernels import control_kernels, run_limits, value_kernels
from torchtfutil.compat.scripts.graph import tensor_methods
from torchtfutil.compat.scripts.graph.graph_encoding import FLAGS, FORMAT
from torchtfutil.compat.scripts.graph.kernel_names import kernels_by_name
from torchtfutil.compat.trace import CONTEXT, Tensor, Variable, bounded, tracer
from torchtfutil.compat.trace.block_builder import BlockBuilder, Tape

_DEEPEST = 100  # levels of arguments and blocks


def decoded(node: Node, inputs: Sequence[Tensor]) -> Tensor:
    """Where the node gives sizes or a tuple, the result only carries it to the next node."""
    if node.attr("format") != FORMAT:
        raise Error(
            f"{node.name} is in format {node.attr('format')!r:.20} of torchtfutil's graphs, and "
            f"this version reads format {FORMAT}. Upgrade torchtfutil."
        )
    if "step" not in node.attrs:
        kind, reason = node.op.removeprefix(OWN_OP), node.attr("missing")
        raise NodeFailure(f"{node.name} ({kind}) was not saved, because it {reason!s:.200}")
    decoder = _Decoder(node, inputs)
    try:
        step = json.loads(node.attr("step"))
    except (TypeError, ValueError, RecursionError):
        raise decoder.damaged("its step") from None
    if "dtype" in node.attrs and isinstance(step, dict):
        listed = node.attr("_output_shapes")
        shape = nodes.shape_from(listed[0] if listed and isinstance(listed, list) else None)
        step["result"] = [shape, node.attr("dtype"), node.op.removeprefix(OWN_OP)]
    call = decoder.call(step, None, 0)
    shape, dtype = call.meta.get("shape"), call.meta.get("dtype", dtypes.float32)
    return Tensor(shape, dtype, node=call)


@functools.cache
def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters) if inspect.isfunction(function) else []


class _Decoder:
    """`steps` are the earlier nodes of a block, and `None` outside any block."""

    def __init__(self, node: Node, inputs: Sequence[Tensor]) -> None:
        self.node, self.inputs, self.trace = node, inputs, tracer.current()

    def damaged(self, part: Any) -> Damaged:
        return Damaged(f"{self.node.name} has something wrong at {part!s:.60}")

    def call(self, step: Any, steps: list[fx.Node] | None, depth: int) -> fx.Node:
        match step:
            case {"kernel": str(name), "arguments": list(given)}:
                if (function := kernels_by_name().get(name)) is None:
                    raise NodeFailure(f"{self.node.name} needs the unknown kernel {name!r:.80}")
                node = self._call(function, given, steps, depth)
            case dict() if steps is not None and "kernel" not in step:
                node = self.trace.block.placeholder()
            case _:
                raise self.damaged(step)
        node.meta |= {key: True for key in FLAGS if step.get(key)}
        match step.get("result"):
            case [None | list() | tuple() as shape, str() | int() as kind, str(op)]:
                try:
                    node.meta.update(shape=shapes.as_shape(shape), dtype=dtypes.as_dtype(kind))
                except (TypeError, ValueError):
                    raise self.damaged(step["result"]) from None
                node.meta.update(op=op, path=join_path(self.trace.name_scope, op))
        match step.get("tape"):
            case [list(watched), list(between)]:
                node.meta["tape"] = Tape(self._nodes(watched), self._nodes(between))
        return node

    def _call(self, function: Any, given: list[Any], steps: Any, depth: int) -> fx.Node:
        is_component = function is control_kernels.call_component
        if kernel_of(function).uses_variables and not is_component:
            return self._access(function, given, steps, depth)
        args, sizes = list(self._value(given, steps, depth)), list[Any]()
        if getattr(function, "__module__", "") == "_operator" and function is not operator.getitem:
            self._require_sizes(args)  # Python would also repeat a list, or format a text
        if is_component:  # an imported graph has all variables in one store
            args[1:2] = [()]
        for index, name in enumerate(_parameters(function)[: len(args)]):
            if name == "guarded":
                args[index] = True
            elif name == "tag":  # of a summary, which is shown to the user
                args[index] = printable(str(args[index]))
            elif name == "sizes" and isinstance(args[index], tuple):
                sizes = [x.node if isinstance(x, Tensor) else x for x in args[index]]
        self._require_sizes(sizes)
        try:
            control_kernels.require_room(1, [math.prod(x for x in sizes if type(x) is int)], None)
        except run_limits.OverLimit as error:
            raise NodeFailure(f"{self.node.name} fails: {str(error).rstrip('.')}") from None
        with bounded(dtypes.float32, sizes):
            node = self.trace.call(function, *args)
        if is_component:
            node.meta["component"] = ()
        return node

    def _require_sizes(self, values: Sequence[Any]) -> None:
        if not all(isinstance(each, int | fx.Node | Tensor) for each in values):
            raise self.damaged(values)

    def _access(self, function: Any, given: list[Any], steps: Any, depth: int) -> fx.Node:
        """Freezing or `input_map` may have put another tensor in the variable's place."""
        x = self._input(given[1] if len(given) > 1 else None)
        if isinstance(x, Variable):
            place = self.trace.path_to(x.store), x.local_name
            node = self.trace.call(function, CONTEXT, *place, *self._value(given[2:], steps, depth))
            if function is tensor_methods.has_value:
                node.meta["reads"] = [place]
            return node
        if function is not value_kernels.read_variable:
            raise NodeFailure(f"{self.node.name} needs {x.name} to be a variable")
        if steps is None:
            return self.trace.call(value_kernels.identity, x)
        return self.trace.call(value_kernels.constant, CONTEXT, self._constant(x))

    def _constant(self, x: Tensor) -> Constant:
        if (value := tracer.static_value(x)) is None:
            raise NodeFailure(f"a branch or a loop of {self.node.name} needs {x.name} to be fixed")
        return Constant(value, x.dtype.torch)

    def _input(self, given: Any) -> Tensor:
        match given:
            case {"input": int(index)} if 0 <= index < len(self.inputs):
                return self.inputs[index]
        raise self.damaged(given)

    def _nodes(self, given: list[Any]) -> set[fx.Node]:
        return {x.node for x in map(self._input, given) if x.node is not None}

    def _value(self, given: Any, steps: list[fx.Node] | None, depth: int) -> Any:
        supervisor.spend(supervisor.STEPS)
        match given:
            case _ if depth > _DEEPEST:
                pass
            case None | int() | float() | str():
                return given
            case list():
                return tuple(self._value(each, steps, depth + 1) for each in given)
            case {"input": _} if steps is None:
                return self._input(given)
            case {"step": int(index)} if steps is not None and 0 <= index < len(steps):
                return steps[index]
            case {"context": 0}:
                return CONTEXT
            case {"ellipsis": 0}:
                return ...
            case {"slice": [_, _, _] as bounds}:
                return slice(*self._value(bounds, steps, depth + 1))
            case {"dtype": str(name)} if name in dtypes.BY_NAME or name == "string":
                return dtypes.as_dtype(name).torch
            case {"constant": reference}:
                return self._constant(self._input(reference))
            case {"block": {"steps": list(inner), "results": list(results)}}:
                return self._block(inner, results, depth + 1)
        raise self.damaged(given)

    def _block(self, written: list[Any], results: list[Any], depth: int) -> Block:
        builder, steps = BlockBuilder(None), list[fx.Node]()
        with self.trace.changed(block=builder, after=()):
            for step in written:
                steps.append(self.call(step, steps, depth))
        ends = [None if x is None else self._value({"step": x}, steps, depth) for x in results]
        return Block(pruned_copy(ends, builder.inputs, builder.graph.nodes)[0])
