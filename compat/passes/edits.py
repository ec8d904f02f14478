"""Rewrite rules, and the changes that they make to a flat copy of a graph."""

import enum
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard

import torch
from torch import fx

from torchtfutil.base.structures import TUPLES
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.blocks import Constant, blocks_of
from torchtfutil.compat.ir.fx_nodes import attribute, attribute_of, calls, context_of, dims
from torchtfutil.compat.ir.kernel import Kernel, kernel_of
from torchtfutil.compat.ir.shapes import Dims
from torchtfutil.compat.kernels import shape_kernels, value_kernels

#: Is given a node and its arguments. Returns a node of equal value, or None to leave it.
Rule = Callable[..., fx.Node | None]

#: How many nodes a rule may gather or look through. More would make a long chain cost its square.
REACH = 32

_LITERALS = (fx.Node, int, float, str, type(None), type(...), slice, torch.dtype)
_INHERITED = ("path", "line", "dtype", "shape", "need", "device")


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

    def __init__(self, entries: Iterable[tuple[Callable[[Any], bool], Rule, Need]] = ()) -> None:
        self._entries = list(entries)

    def on(
        self,
        *targets: Any,
        where: Callable[[Kernel], bool] = lambda record: False,
        meets: Need = Need.VERBATIM,
    ) -> Callable[[Rule], Rule]:
        """For these kernels, or those with such a record.

        A rule that changes any digit says which need it still `meets`.
        """

        def register(rule: Rule) -> Rule:
            self._entries.append((lambda x: x in targets or where(kernel_of(x)), rule, meets))
            return rule

        return register

    def __add__(self, other: "Rules") -> "Rules":
        return Rules([*self._entries, *other._entries])

    def __call__(self, graph: fx.Graph) -> None:
        @functools.cache
        def rules_for(target: Any) -> list[tuple[Rule, Need]]:
            return [(rule, meets) for matches, rule, meets in self._entries if matches(target)]

        while sum(self._rewrite(node, rules_for(node.target)) for node in graph.nodes):
            pass

    def _rewrite(self, node: fx.Node, rules: list[tuple[Rule, Need]]) -> bool:
        for rule, meets in rules:
            if need_of(node) <= meets and (better := rule(node, *node.args)) is not None:
                better.meta["need"] = max(need_of(better), need_of(node))
                node.replace_all_uses_with(better)
                erase_unused([node])
                return True
        return False


def first_operand(node: fx.Node, x: fx.Node, *others: Any) -> fx.Node:
    """The rule that drops a call."""
    return x


def feeds_one(value: Any, *targets: Any) -> TypeGuard[fx.Node]:
    """Whether it is such a call, and goes away with its only user."""
    return calls(value, *targets) and len(value.users) == 1


def is_single(node: fx.Node) -> bool:
    """Whether it is float32. `number_types.settle` relabels a float16 that a CPU computes so."""
    return node.meta.get("dtype") is dtypes.float32


def either_order(a: Any, b: Any) -> Iterable[tuple[Any, Any]]:
    return (a, b), (b, a)


def number(value: Any) -> float | None:
    """The value of a real scalar that is fixed."""
    if calls(value, value_kernels.constant):
        fixed = attribute_of(value.args[1]).value
        return fixed.item() if fixed.ndim == 0 and fixed.is_floating_point() else None
    return value if isinstance(value, int | float) else None


def insert(place: fx.Node, function: Any, *args: Any, shape: Any = ...) -> fx.Node:
    """A call ahead of `place`, whose location, type and need it takes, and by default its shape."""

    def as_argument(value: Any) -> Any:
        return value if isinstance(value, _LITERALS) else attribute(place.graph, value)

    with place.graph.inserting_before(place):
        node = place.graph.create_node("call_function", function, TUPLES.map(as_argument, args))
    node.meta = {key: place.meta[key] for key in _INHERITED if key in place.meta}
    if shape is not ...:
        node.meta["shape"] = None if shape is None else tuple(shape)
    return node


def insert_first(graph: fx.Graph, function: Any, *args: Any) -> fx.Node:
    return insert(next(node for node in graph.nodes if node.op != "placeholder"), function, *args)


def insert_constant(place: fx.Node, value: torch.Tensor) -> fx.Node:
    fixed = Constant(value, place.meta["dtype"].torch)
    return insert(place, value_kernels.constant, context_of(place.graph), fixed, shape=value.shape)


def insert_view(place: fx.Node, function: Any, x: fx.Node, *args: Any, shape: Any) -> fx.Node:
    """It has the type of `x`."""
    node = insert(place, function, x, *args, shape=shape)
    node.meta |= {"dtype": x.meta["dtype"]} if "dtype" in x.meta else {}
    return node


def insert_permute(place: fx.Node, x: fx.Node, axes: Iterable[int]) -> fx.Node:
    order = tuple(axes)
    return insert_view(place, torch.permute, x, order, shape=[dims(x)[axis] for axis in order])


def insert_leading_axes(place: fx.Node, x: fx.Node, rank: int) -> fx.Node:
    while len(dims(x)) < rank:
        x = insert_view(place, torch.unsqueeze, x, 0, shape=(1, *dims(x)))
    return x


def insert_reshape(place: fx.Node, x: fx.Node, shape: Dims) -> fx.Node:
    sizes = [-1 if size is None else size for size in shape]
    return insert_view(place, shape_kernels.reshape, x, sizes, shape=shape)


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
