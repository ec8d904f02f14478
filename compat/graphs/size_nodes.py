"""Sizes that follow a tensor's shape, and the plain TensorFlow nodes that compute or check them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tensorboard.compat.proto.attr_value_pb2 import AttrValue

from torchtfutil.compat.graphs import node_tensors, nodes
from torchtfutil.compat.graphs.nodes import Graph, Node, Ref, shape_attr, type_attr
from torchtfutil.compat.ir.shapes import SIZE_CHECK
from torchtfutil.compat.trace import Tensor


class Operand(NamedTuple):
    """The input of a node that holds its data, and what that was at the saved size."""

    node: Node
    place: int
    saved: Tensor

    @property
    def ref(self) -> Ref:
        return self.node.inputs[self.place]


class Size(NamedTuple):
    """The product of some of an operand's axes, times `factor`, plus `offset`."""

    of: Operand
    axes: Sequence[int]
    factor: int = 1
    offset: int = 0


def pin(graph: Graph, x: Operand, axes: Iterable[int]) -> None:
    """Has the node refuse any other size on these axes."""
    chosen = set(axes)
    shape = tuple(size if axis in chosen else None for axis, size in enumerate(x.saved.dims))
    if any(shape):
        attrs = {"T": _type_of(x.saved), "shape": shape_attr(shape)}
        check = _add(graph, x.node, "EnsureShape", x.ref, name=SIZE_CHECK, **attrs)
        x.node.inputs[x.place] = check


def follow(graph: Graph, sizes: Operand, readings: Mapping[int, Sequence[Size]]) -> None:
    """Replaces entries of a list of sizes. Where one can be read in two ways, they must agree."""
    node, kind, shapes = sizes.node, _type_of(sizes.saved), dict[Ref, Ref]()

    def constant(value: int) -> Ref:
        attrs = node_tensors.constant_attrs(np.array(value, sizes.saved.dtype.name), kind.type)
        ref = _add(graph, node, "Const", **attrs)
        graph[ref.node].controls.append(anchor.node)  # which puts it in the same branch or loop
        return ref

    def entry(vector: Ref, place: int) -> Ref:
        return _add(graph, node, "Gather", vector, constant(place), Tparams=kind, Tindices=kind)

    def shape(x: Operand) -> Ref:
        if x.ref not in shapes:
            shapes[x.ref] = _add(graph, node, "Shape", x.ref, T=_type_of(x.saved), out_type=kind)
        return shapes[x.ref]

    def computed(size: Size) -> Ref:
        y, *factors = [entry(shape(size.of), axis) for axis in size.axes]
        for factor in factors if size.factor == 1 else [*factors, constant(size.factor)]:
            y = _add(graph, node, "Mul", y, factor, T=kind)
        return _add(graph, node, "Add", y, constant(size.offset), T=kind) if size.offset else y

    def agreed(place: int) -> Ref:
        first, *others = [*map(computed, readings.get(place, ()))] or [entry(sizes.ref, place)]
        for other in others:
            is_equal = _add(graph, node, "Equal", first, other, T=kind)
            data = {"T": AttrValue(list={"type": [nodes.BOOL]})}
            check = _add(graph, node, "Assert", is_equal, is_equal, name=SIZE_CHECK, **data)
            node.controls.append(check.node)
        return first

    if readings:
        anchor = shape(next(iter(readings.values()))[0].of)
        entries = [agreed(place) for place in range(sizes.saved.dims[0] or 0)]
        count = AttrValue(i=len(entries))
        node.inputs[sizes.place] = _add(graph, node, "Pack", *entries, T=kind, N=count)


def _add(graph: Graph, owner: Node, op: str, *inputs: Ref, name: str = "size", **attrs: Any) -> Ref:
    return graph.add(Node(graph.free_name(f"{owner.name}/{name}"), op, list(inputs), [], attrs))


def _type_of(x: Tensor) -> Any:
    return type_attr(x.dtype.as_datatype_enum)
