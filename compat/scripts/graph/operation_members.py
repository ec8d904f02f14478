"""What a program can ask about the structure of its graph.

An operation is a tensor with a name. The nodes between those, such as a change of layout inside a
convolution, are passed over. A number that an op was given is no input of its own.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from tensorboard.compat.proto.node_def_pb2 import NodeDef
from torch import fx

from torchtfutil.compat.graphs.nodes import WITHOUT_RESULTS, shape_attr, type_attr
from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.ir.fx_nodes import arguments, attribute_of
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.kernels import control_kernels, value_kernels
from torchtfutil.compat.scripts.graph.graph_encoding import op_type
from torchtfutil.compat.trace import Operation, Tensor, Variable
from torchtfutil.state.collection_store import GraphKeys


def _type(op: Operation) -> str:
    if isinstance(op.result, Variable):
        return "VariableV2"
    if op.node is None:
        return "Const" if op.result.sizes is None else "Shape"
    return op_type(op.node)


def _outputs(op: Any) -> list[Tensor]:
    if op.type in WITHOUT_RESULTS or (op.node and "dtype" not in op.node.meta):
        return []
    return list(vars(op).get("results", [op.result]))


def _tensors_behind(trace: Any, starts: Iterable[Any]) -> Iterator[Tensor]:
    pending, seen = list(starts)[::-1], set()
    while pending:
        node = pending.pop()
        if not isinstance(node, fx.Node) or node.op == "get_attr":
            continue
        if (x := trace.named.get(node)) is not None:
            yield x
        elif node.target is value_kernels.constant:
            constant = attribute_of(node.args[1])
            dtype, value = dtypes.as_dtype(constant.dtype), constant.value
            yield Tensor(tuple(value.shape), dtype, constant=value)
        elif node not in seen:
            seen.add(node)
            yield from _variable_of(trace, node)
            # The size of an operand is no further input.
            following = (x for x in node.all_input_nodes if x.target is not value_kernels.size_of)
            pending += list(following)[::-1]


def _variable_of(trace: Any, node: fx.Node) -> list[Variable]:
    if not kernel_of(node).uses_variables or node.target is control_kernels.call_component:
        return []
    _, path, name, *_ = arguments(node)
    store, known = trace.store.descendant(path), trace.ledger.variables
    if store is trace.store:
        return [_own(known, name)]
    shared = trace.variables_of_networks(GraphKeys.GLOBAL_VARIABLES)
    return [x for x in shared if x.store is store and x.local_name == name]


def _own(known: dict[str, Variable], name: str) -> Variable:
    found = (known[key] for key in (name, f"{name}:0") if key in known)
    return next(x for each in (found, known.values()) for x in each if x.local_name == name)


def _inputs(op: Operation) -> list[Tensor]:
    if op.node is None or op.node.target is value_kernels.constant:
        return []
    operands = (x for x in op.node.all_input_nodes if x.target is not value_kernels.size_of)
    found = [*_variable_of(op.home, op.node), *_tensors_behind(op.home, operands)]
    if len(op.node.args) == 2 and op.node.args[0] is op.node.args[1]:  # as in x * x
        return found * 2
    return [x for x in found if x.op is not op]


def _control_inputs(op: Operation) -> list[Operation]:
    after = () if op.node is None else op.node.meta.get("after", ())
    return list(dict.fromkeys(x.op for x in _tensors_behind(op.home, after)))


def _node_def(op: Any) -> Any:
    """With TensorFlow's type, and no attributes but those of a placeholder or a variable."""
    inputs = [x.name.removesuffix(":0") for x in op.inputs]
    inputs += [f"^{each.name}" for each in op.control_inputs]
    attrs = {}
    if op.type in ("Placeholder", "VariableV2"):
        x = op.result
        attrs = {"dtype": type_attr(x.dtype.as_datatype_enum), "shape": shape_attr(x.static_shape)}
    return NodeDef(name=op.name, op=op.type, input=inputs, device=op.device, attr=attrs)


def _get_attr(op: Any, name: str) -> Any:
    attrs = op.node_def.attr
    if name not in attrs:
        raise ValueError(f"Operation {op.name!r} has no attribute {name!r} here.")
    kind = attrs[name].WhichOneof("value")
    if kind == "list":
        return [x for _, values in attrs[name].list.ListFields() for x in values]
    return dtypes.as_dtype(attrs[name].type) if kind == "type" else getattr(attrs[name], kind)


def _consumers(x: Any) -> list[Operation]:
    return [op for op in x.graph.get_operations() for each in op.inputs if each is x]


def _default(function: Any) -> Any:
    """A member that an object may replace with one of its own."""
    member = functools.cached_property(function)
    member.__set_name__(Operation, function.__name__.removeprefix("_"))
    return member


for _name, _member in {
    "type": _default(_type),
    "outputs": property(_outputs),
    "values": lambda op: tuple(op.outputs),
    "inputs": property(_inputs),
    "control_inputs": property(_control_inputs),
    "node_def": property(_node_def),
    "get_attr": _get_attr,
}.items():
    setattr(Operation, _name, _member)
for _name, _member in {
    "consumers": _consumers,
    "value_index": property(lambda x: int(x.name.rpartition(":")[2])),
}.items():
    setattr(Tensor, _name, _member)
setattr(shapes.TensorShape, "_dims", shapes.TensorShape.dims)  # noqa: B010
