"""A program's graph as a GraphDef, in an encoding of our own. See docs/format.md.

Placeholders, constants and variables are TensorFlow's nodes. Any other node has an op that begins
with `OWN_OP`, and a `step`: JSON with the name of a kernel and its arguments. A node that cannot be
written has no step, and fails when an imported graph runs it.
"""

import itertools
import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from tensorboard.compat.proto.graph_pb2 import GraphDef
from torch import fx

from torchtfutil.base.names import join_path
from torchtfutil.compat.graphs import node_tensors
from torchtfutil.compat.graphs.nodes import OWN_OP, Ref, shape_attr, type_attr
from torchtfutil.compat.ir.blocks import Block, Constant, Path
from torchtfutil.compat.ir.dtypes import as_dtype
from torchtfutil.compat.ir.fx_nodes import arguments, attribute_of, context_of, needed_for
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.ir.op_types import type_for
from torchtfutil.compat.kernels import control_kernels, value_kernels
from torchtfutil.compat.scripts.graph.array_values import to_array
from torchtfutil.compat.scripts.graph.kernel_names import names_by_kernel
from torchtfutil.compat.trace import Tensor, Variable
from torchtfutil.state.collection_store import GraphKeys

FORMAT = 1
#: The entries of a node's `meta` that are written as they are.
FLAGS = (
    "from_data",
    "initializes",
    "is_fixed",
    "is_watched",
    "observable",
    "stateful",
    "updates",
)
_PRODUCER = 134  # TensorFlow 1.15's
_ROOM = 2**30  # bytes of constants; a message cannot exceed twice that


class _Unwritable(Exception):
    """Ends the sentence: the node was not saved, because it..."""


def op_type(node: fx.Node) -> str:
    if node.op == "placeholder":
        return "Placeholder"
    if node.target is value_kernels.constant:
        return "Const"
    kind = node.meta.get("type") or node.meta.get("op")
    return kind or type_for(getattr(node.target, "__name__", "call"))


class Encoding:
    """`graph_def` holds the whole graph of `trace`."""

    def __init__(self, trace: Any) -> None:
        self._trace, self._room = trace, _ROOM
        self.graph_def = GraphDef(versions={"producer": _PRODUCER})
        self._refs: dict[fx.Node, str] = {}
        self._taken, self._count = set(trace.tensors), itertools.count()
        self._constants: dict[Constant, str] = {}
        self._variables: dict[tuple[Any, str], str] = {}
        for each in trace.imports:
            self._refs |= each.traced_nodes()
        networks = trace.variables_of_networks(GraphKeys.GLOBAL_VARIABLES)
        for variable in (*trace.ledger.variables.values(), *networks):
            self._variable(variable)
        self._write_nodes()
        for each in trace.imports:
            each.write(self.graph_def, self.ref_of)

    def ref_of(self, x: Tensor) -> str:
        """How another node names it as an input."""
        if isinstance(x, Variable):
            return self._variable(x)
        if x.is_imported or x.node is None:
            return str(Ref.parse(x.name))
        return self._refs[x.node]

    def _write_nodes(self) -> None:
        trace, named = self._trace, dict[fx.Node, list[tuple[Ref, Tensor]]]()
        variables = set(self._variables.values())
        for path, x in list(trace.tensors.items()):
            if not (x.is_imported or path in variables):
                named.setdefault(trace.node_of(x), []).append((Ref.parse(path), x))
        counts = Counter(ref.node for each in named.values() for ref, _ in each)
        groups: dict[str, dict[int, fx.Node]] = {}
        own = (x for x in trace.block.graph.nodes if not x.meta.get("is_imported"))
        for node in sorted(needed_for([*own, *named], self._refs)):
            if node.op == "get_attr" or node is trace.block.context:
                continue
            ref, x = next(iter(named.get(node, ())), (None, None))
            is_alone = ref is not None and counts[ref.node] == 1
            self._write(node, ref.node if ref and is_alone else self._free_name(node), x)
            for ref, _ in named.get(node, [])[is_alone:]:
                groups.setdefault(ref.node, {})[ref.output] = node
                if len(groups[ref.node]) == counts[ref.node]:
                    self._join(ref.node, [x for _, x in sorted(groups[ref.node].items())])

    def _join(self, name: str, results: list[fx.Node]) -> None:
        """An op with several results, or a second name for one. Later nodes use this name."""
        self.graph_def.node.add(name=name, op="IdentityN", input=[self._refs[x] for x in results])
        self._refs |= {node: str(Ref(name, index)) for index, node in enumerate(results)}

    def _free_name(self, node: fx.Node) -> str:
        scope = node.meta.get("path", "").replace(":", "_")
        name = join_path(scope, f"step_{next(self._count)}")
        while name in self._taken:
            name += "_"
        return name

    def _variable(self, x: Variable) -> str:
        name = x.name.removesuffix(":0")
        if (x.store, x.local_name) not in self._variables and not x.is_imported:
            attrs = {"dtype": type_attr(x.dtype.as_datatype_enum), "shape": shape_attr(x.dims)}
            self.graph_def.node.add(name=name, op="VariableV2", device=x.device, attr=attrs)
        return self._variables.setdefault((x.store, x.local_name), name)

    def _constant(self, constant: Constant, name: str) -> Any:
        dtype = as_dtype(constant.dtype)
        value = to_array(constant.value, dtype)
        if value.nbytes > self._room:
            raise _Unwritable("is too large for a graph file")
        self._room -= value.nbytes
        message = self.graph_def.node.add(name=name, op="Const")
        node_tensors.write_constant(message, value, dtype.as_datatype_enum)
        return message

    def _write(self, node: fx.Node, name: str, x: Tensor | None) -> None:
        self._refs[node], inputs = name, dict[str, int]()
        shape = node.meta.get("shape") if x is None else x.static_shape
        dtype = node.meta.get("dtype") if x is None else x.dtype
        try:
            if node.op == "placeholder":
                message = self.graph_def.node.add(name=name, op="Placeholder")
                message.attr["shape"].CopyFrom(shape_attr(shape))
            elif node.target is value_kernels.constant:
                message = self._constant(attribute_of(node.args[1]), name)
                message.attr["_is_fixed"].b = node.meta.get("is_fixed", False)
            else:
                step = json.dumps(self._step(node, inputs, {}, ()), separators=(",", ":"))
                message = self._call(name, node, "step", step)
        except _Unwritable as reason:
            inputs = {self._refs[x]: 0 for x in node.all_input_nodes if x in self._refs}
            message = self._call(name, node, "missing", str(reason))
        message.input.extend(inputs)
        after = (Ref.parse(self._refs[each]).node for each in node.meta.get("after", ()))
        message.input.extend(f"^{each}" for each in dict.fromkeys(after))
        message.device = node.meta.get("device", "")
        if dtype is not None:
            message.attr["dtype"].type = dtype.as_datatype_enum
            message.attr["_output_shapes"].list.shape.append(shape_attr(shape).shape)

    def _call(self, name: str, node: fx.Node, key: str, text: str) -> Any:
        message = self.graph_def.node.add(name=name, op=f"{OWN_OP}{op_type(node)}")
        message.attr["format"].i = FORMAT
        message.attr[key].s = text.encode()
        return message

    def _step(
        self, node: fx.Node, inputs: dict[str, int], steps: dict[fx.Node, int], owner: Path
    ) -> dict[str, Any]:
        """`inputs` are the NodeDef's, and `steps` are the earlier nodes of the same block."""

        def given(name: str) -> dict[str, int]:
            return {"input": inputs.setdefault(name, len(inputs))}

        def written(value: Any) -> Any:
            if type(value) in (int, float, bool, str, type(None)):
                return value
            if isinstance(value, tuple | list):
                return list(map(written, value))
            if isinstance(value, slice):
                return {"slice": written((value.start, value.stop, value.step))}
            if isinstance(value, torch.dtype):
                return {"dtype": as_dtype(value).name}
            if value is ...:
                return {"ellipsis": 0}
            if isinstance(value, Block):
                return {"block": self._block(value, inputs, owner + node.meta.get("component", ()))}
            if isinstance(value, Constant):
                if value not in self._constants:
                    self._constants[value] = self._constant(value, self._free_name(node)).name
                return {"constant": given(self._constants[value])}
            if not isinstance(value, fx.Node):
                raise _Unwritable("calls Python, as optimizers, iterators and py_func do")
            if value.op == "get_attr":
                return written(attribute_of(value))
            if value is context_of(value.graph):
                return {"context": 0}
            return {"step": steps[value]} if value in steps else given(self._refs[value])

        def known(nodes: Iterable[fx.Node]) -> list[Any]:
            """Those of the outermost graph. A finished block has already marked its own."""
            return [given(name) for name in sorted(self._refs[x] for x in nodes if x in self._refs)]

        step: dict[str, Any] = {key: True for key in FLAGS if node.meta.get(key)}
        if steps and "dtype" in node.meta:
            step["result"] = [node.meta.get("shape"), node.meta["dtype"].name, op_type(node)]
        if node.op == "placeholder":
            return step
        function, args = (
            node.meta["written"](node) if "written" in node.meta else (node.target, node.args)
        )
        args = written(args)
        if function not in names_by_kernel():
            raise _Unwritable("has a kernel that a graph file may not name")
        if node.target is control_kernels.call_component:
            args[1] = []
        elif kernel_of(node).uses_variables:
            store = self._trace.store.descendant(owner + arguments(node)[1])
            args[1:3] = [given(self._variable(Variable(store, arguments(node)[2])))]
        if "tape" in node.meta:
            step["tape"] = list(map(known, node.meta["tape"]))
        return {"kernel": names_by_kernel()[function], "arguments": args, **step}

    def _block(self, block: Block, inputs: dict[str, int], owner: Path) -> dict[str, Any]:
        context, *nodes, output = (x for x in block.graph.nodes if x.op != "get_attr")
        steps, found = {context: -1}, list[Any]()
        for node in nodes:
            found.append(self._step(node, inputs, steps, owner))
            steps[node] = len(found) - 1
        return {"steps": found, "results": [steps.get(x) for x in arguments(output)[0]]}
