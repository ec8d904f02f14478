"""Looking at and changing the graphs that `flatten` makes."""

import enum
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch import fx

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.blocks import Block, Constant
from torchtfutil.compat.ir.shapes import Dims
from torchtfutil.compat.kernels import kernels

#: Is given a node and its arguments. Returns a node of equal value, or None to leave it.
Rule = Callable[..., fx.Node | None]

_LITERALS = (fx.Node, int, float, str, type(None), type(...), slice, torch.dtype)
_INHERITED = ("path", "line", "dtype", "shape", "need")


class Need(enum.IntEnum):
    """What a value must have in common with TensorFlow's. Each includes those before it."""

    CLOSE = 0  # all but its rounding; it may be infinite in place of NaN
    INFINITIES = 1  # which elements are infinite, since `relu` or `tanh` makes numbers of those
    EXACT = 2  # each digit that TensorFlow computes without rounding
    VERBATIM = 3  # also the order of its products, once a call has met a value that is not finite


def need_of(node: fx.Node) -> Need:
    return node.meta.get("need", Need.VERBATIM)


class Rules:
    """A set of local rewrites, applied until none matches."""

    def __init__(self) -> None:
        self._by_target: dict[Any, list[tuple[Rule, Need]]] = defaultdict(list)

    def on(self, *targets: Any, meets: Need = Need.VERBATIM) -> Callable[[Rule], Rule]:
        """A rule that changes any digit says which need it still `meets`."""

        def register(rule: Rule) -> Rule:
            for target in targets:
                self._by_target[target].append((rule, meets))
            return rule

        return register

    def __add__(self, other: "Rules") -> "Rules":
        both = Rules()
        for target, rules in [*self._by_target.items(), *other._by_target.items()]:
            both._by_target[target] += rules
        return both

    def __call__(self, graph: fx.Graph) -> None:
        while sum(self._rewrite(node) for node in graph.nodes):
            pass

    def _rewrite(self, node: fx.Node) -> bool:
        for rule, meets in self._by_target.get(node.target, ()):
            if need_of(node) <= meets and (better := rule(node, *node.args)) is not None:
                better.meta["need"] = max(need_of(better), need_of(node))
                node.replace_all_uses_with(better)
                erase_unused([node])
                return True
        return False


def calls(value: Any, *targets: Any) -> TypeGuard[fx.Node]:
    return isinstance(value, fx.Node) and value.target in targets


def feeds_one(value: Any, *targets: Any) -> TypeGuard[fx.Node]:
    """Whether it is such a call, and goes away with its only user."""
    return calls(value, *targets) and len(value.users) == 1


def arguments(node: fx.Node) -> tuple[Any, ...]:
    return node.args


def dims(value: Any) -> Dims:
    """The static shape. It is empty for a number, and where the rank is unknown."""
    return (value.meta.get("shape") or ()) if isinstance(value, fx.Node) else ()


def has_rank(value: Any) -> bool:
    return not isinstance(value, fx.Node) or value.meta.get("shape") is not None


def is_float(node: fx.Node) -> bool:
    return "dtype" in node.meta and node.meta["dtype"].is_floating


def is_single(node: fx.Node) -> bool:
    """Whether a CPU computes it in float32."""
    return node.meta.get("dtype") in (dtypes.float16, dtypes.float32)


def either_order(a: Any, b: Any) -> Iterable[tuple[Any, Any]]:
    return (a, b), (b, a)


def number(value: Any) -> float | None:
    """The value of a real scalar that is fixed."""
    if calls(value, kernels.constant):
        fixed = attribute_of(value.args[1]).value
        return fixed.item() if fixed.ndim == 0 and fixed.is_floating_point() else None
    return value if isinstance(value, int | float) else None


def attribute_of(node: Any) -> Any:
    return node.meta["value"]


def context_of(graph: fx.Graph) -> fx.Node:
    return next(iter(graph.nodes))


def attribute(graph: fx.Graph, value: Any) -> fx.Node:
    """A node for any Python object, at the graph's point of insertion."""
    node = graph.create_node("get_attr", "attribute")
    node.target, node.meta["value"] = node.name, value
    return node


def insert(place: fx.Node, function: Any, *args: Any, shape: Any = ...) -> fx.Node:
    """A call ahead of `place`, whose location, type and need it takes, and by default its shape."""

    def as_argument(value: Any) -> Any:
        if isinstance(value, _LITERALS):
            return value
        if isinstance(value, list | tuple):
            return tuple(map(as_argument, value))
        return attribute(place.graph, value)

    with place.graph.inserting_before(place):
        node = place.graph.create_node("call_function", function, as_argument(args))
    node.meta = {key: place.meta[key] for key in _INHERITED if key in place.meta}
    if shape is not ...:
        node.meta["shape"] = None if shape is None else tuple(shape)
    return node


def insert_constant(place: fx.Node, value: torch.Tensor) -> fx.Node:
    fixed = Constant(value, place.meta["dtype"].torch)
    return insert(place, kernels.constant, context_of(place.graph), fixed, shape=value.shape)


def insert_permute(place: fx.Node, x: fx.Node, axes: Iterable[int]) -> fx.Node:
    order = tuple(axes)
    return insert(place, torch.permute, x, order, shape=[dims(x)[axis] for axis in order])


def insert_leading_axes(place: fx.Node, x: fx.Node, rank: int) -> fx.Node:
    while len(dims(x)) < rank:
        x = insert(place, torch.unsqueeze, x, 0, shape=(1, *dims(x)))
    return x


def insert_reshape(place: fx.Node, x: fx.Node, shape: Dims) -> fx.Node:
    sizes = [-1 if size is None else size for size in shape]
    return insert(place, kernels.reshape, x, sizes, shape=shape)


def blocks_of(node: fx.Node) -> Iterator[Block]:
    for each in node.all_input_nodes:
        if each.op == "get_attr" and isinstance(attribute_of(each), Block):
            yield attribute_of(each)


def is_pure(node: fx.Node) -> bool:
    """Random draws count as effects, so that a seed gives the same noise with any passes."""
    if node.op != "call_function":
        return node.op == "get_attr"
    return not node.meta.get("stateful") and not any(blocks_of(node))


def erase_unused(candidates: Iterable[fx.Node]) -> None:
    pending, erased = list(candidates), set()
    while pending:
        node = pending.pop()
        if node not in erased and not node.users and is_pure(node):
            pending += node.all_input_nodes
            erased.add(node)
            node.graph.erase_node(node)


def ancestors(results: Iterable[fx.Node]) -> list[fx.Node]:
    """These nodes and all that they are computed from, in the graph's order."""
    found, pending = set(), list(results)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def extract(results: list[fx.Node]) -> Block:
    """A block that computes nodes which depend on no input."""
    graph = fx.Graph()
    context = graph.placeholder("context")
    copies: dict[fx.Node, fx.Node] = {}
    for node in ancestors(results):
        is_context = node.op == "placeholder"
        copies[node] = context if is_context else graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[each] for each in results))
    return as_block(graph)


def as_block(graph: fx.Graph) -> Block:
    held = {str(node.target): attribute_of(node) for node in graph.find_nodes(op="get_attr")}
    return Block(graph, held)
