"""Questions about the nodes of a torch.fx graph.

A call has in its `meta`: `path` (its scope and name), `line`, `after` (its control dependencies)
and `stateful`. One that yields a tensor also has `shape`, `dtype` and `op`, which is TensorFlow's
type for it. A call of a component has the path to that as `component`, a `tf.gradients` node has
its `tape`, a variable that it differentiates by has `is_watched`, and the results of one op of
TensorFlow's list each other as `siblings`. A `get_attr` node has its Python object as `value`.
For hooks, a component's call also has its `program` and `call`, and a call of hooks `is_hooked`.

In a whole program, a call also has its `device`. One that reads or writes variables in a Python
function lists them as `reads` and `writes`. A variable's initializer has `initializes`, and a read
for `assign_add` has `updates`. A constant whose value the trace has used has `is_fixed`.
`type` is the type of op that a program sees, if it is not `op`, and `written` gives the kernel and
the arguments that a graph file has in place of the node's own.
"""

from collections.abc import Container, Iterable, Sequence
from typing import Any, TypeGuard

from torch import fx

from torchtfutil.compat.ir.shapes import Dims


class Unfed(ValueError):
    def __init__(self, node: fx.Node) -> None:
        super().__init__(f"the input {node.meta.get('path', node.name)} needs a value")
        self.node = node


def calls(value: Any, *targets: Any) -> TypeGuard[fx.Node]:
    return isinstance(value, fx.Node) and value.target in targets


def arguments(node: fx.Node) -> tuple[Any, ...]:
    return node.args


def dims(value: Any) -> Dims:
    """The static shape. It is empty for a number, and where the rank is unknown."""
    return (value.meta.get("shape") or ()) if isinstance(value, fx.Node) else ()


def has_rank(value: Any) -> bool:
    return not isinstance(value, fx.Node) or value.meta.get("shape") is not None


def is_float(node: fx.Node) -> bool:
    return "dtype" in node.meta and node.meta["dtype"].is_floating


def attribute_of(node: Any) -> Any:
    return node.meta["value"]


def context_of(graph: fx.Graph) -> fx.Node:
    return next(iter(graph.nodes))


def attribute(graph: fx.Graph, value: Any) -> fx.Node:
    """A node for any Python object, at the graph's point of insertion."""
    node = graph.create_node("get_attr", "attribute")
    node.target, node.meta["value"] = node.name, value
    return node


def needed_for(
    results: Iterable[fx.Node], given: Container[fx.Node] = (), with_controls: bool = True
) -> set[fx.Node]:
    """What TensorFlow would run to fetch these nodes, if it had the `given` ones."""
    needed: set[fx.Node] = set()
    pending = list(results)
    while pending:
        if (node := pending.pop()) not in needed and node not in given:
            needed.add(node)
            pending += node.all_input_nodes
            pending += node.meta.get("after", ()) if with_controls else ()
    return needed


def whole_copy(graph: fx.Graph) -> fx.Graph:
    *nodes, output = graph.nodes
    return pruned_copy(output.args[0], graph.find_nodes(op="placeholder")[1:], nodes)[0]


def pruned_copy(
    fetches: Sequence[fx.Node | None],
    feeds: Sequence[fx.Node] = (),
    kept: Iterable[fx.Node] | None = None,
) -> tuple[fx.Graph, dict[fx.Node, fx.Node]]:
    """A graph from the context and `feeds` to `fetches`, and the copy of each node in it.

    `kept` are the nodes to copy, with all their operands. By default, those that `fetches` need.
    """
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    context = graph.placeholder("context")
    for node in feeds:
        copies[node] = graph.placeholder(f"arg{len(copies)}")
        copies[node].meta = {**node.meta, "after": ()}
    kept = needed_for(filter(None, fetches), copies) if kept is None else kept
    for node in sorted(each for each in kept if each not in copies):
        if node.op == "get_attr":
            copies[node] = attribute(graph, attribute_of(node))
        elif node.op != "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta["after"] = [
                copies[x] for x in node.meta.get("after", ()) if x in copies
            ]
        elif node is context_of(node.graph):
            copies[node] = context
        else:
            raise Unfed(node)
    graph.output(fx.map_arg(tuple(fetches), copies.__getitem__))
    return graph, copies
