"""A copy of a program that computes in the type of a converted network, as after `half()`.

A trace keeps the types that the source declares, since the source may look at them. What it works
out about sizes and places keeps float32 in the copy, for rounding would change the result.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from torchtfutil.base.reach import reached
from torchtfutil.base.structures import TUPLES
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.blocks import Block, Constant, GraphStore, held_blocks
from torchtfutil.compat.ir.dtypes import Conversion, DType
from torchtfutil.compat.ir.fx_nodes import (
    arguments,
    attribute,
    attribute_of,
    calls,
    context_of,
    whole_copy,
)
from torchtfutil.compat.ir.kernel import Cost, Effect, kernel_of
from torchtfutil.compat.kernels import (
    array_kernels,
    autograd_kernels,
    control_kernels,
    value_kernels,
)
from torchtfutil.compat.kernels.value_kernels import cast, constant, read_variable
from torchtfutil.compat.passes.edits import number

# For what is spared the new type. A declared float16 would be no safer than that.
_SPARED = Conversion(dtypes.float32, includes_float64=False)
_GROWING = (torch.square, torch.pow, torch.sum)
_WITH_BLOCKS = (control_kernels.cond, *control_kernels.LOOPS, autograd_kernels.custom_gradient)
# Blocks convert what they are given, and gradients need the very tensors that autograd knows.
_TAKING_ANY_TYPE = (cast, value_kernels.size_of, autograd_kernels.gradients, *_WITH_BLOCKS)


def converted(block: Block, module: Any) -> Block:
    """It takes and gives tensors of the types that `module.conversion` says."""
    return _Converter(block, module).result()


class _Converter:
    """Branches, loops and gradients are looked at together with the graph that holds them."""

    def __init__(self, block: Block, store: GraphStore) -> None:
        self.store: Any = store
        self.conversion: Conversion = self.store.conversion
        self.graph = whole_copy(block.graph)
        self.nodes: list[fx.Node] = []
        self.inner: dict[fx.Node, fx.Graph] = {}  # by the node that holds the block
        #: What an inner block's input or a block's result may be.
        self.links: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        self.declared: dict[fx.Node, DType | None] = {}
        self._enter(self.graph)
        self.users: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in self.nodes:
            for source in self._sources(node):
                self.users[source].append(node)
        self.changed = self._chosen()

    # Looking

    def _enter(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            if node.op in ("get_attr", "output") or node is context_of(graph):
                continue
            self.nodes.append(node)
            self.declared[node] = self._declared(node)
            if not calls(node, control_kernels.call_component):
                held = {x: whole_copy(attribute_of(x).graph) for x in held_blocks(node)}
                self.inner |= held
                self._link(node)
                for each in held.values():
                    self._enter(each)

    def _declared(self, node: fx.Node) -> DType | None:
        if calls(node, constant) and isinstance(attribute_of(node.args[1]).value, torch.Tensor):
            return dtypes.as_dtype(attribute_of(node.args[1]).dtype)
        if calls(node, read_variable):
            _, path, name = arguments(node)
            return self.store.descendant(path).declared_dtypes[name]
        if calls(node, value_kernels.pack_sizes):
            return dtypes.as_dtype(node.args[2])
        known = (self.declared.get(x) for x in self.links.get(node, ()))
        return node.meta.get("dtype") or next(filter(None, known), None)

    def _link(self, node: fx.Node) -> None:
        args = arguments(node)
        graphs = [self.inner[x] for x in held_blocks(node)]
        inputs = [each.find_nodes(op="placeholder")[1:] for each in graphs]
        outputs = [arguments(each.output_node())[0] for each in graphs]
        if calls(node, control_kernels.cond):
            given, results = [(0, args[4:])], outputs
        elif calls(node, control_kernels.while_loop):
            given, results = [(0, (*args[4], *args[5])), (0, outputs[1])], [args[4], outputs[1]]
        elif calls(node, control_kernels.scan):
            carried = (len(args[4]), outputs[0][: len(args[5])])
            given, results = [(0, (*args[4], *args[5], *args[6])), carried], [args[5], outputs[0]]
        elif calls(node, autograd_kernels.custom_gradient):
            given, results = [(0, (*args[2], *args[4]))], [args[2]]
        else:
            return
        pairs = [x for each in inputs for at, xs in given for x in zip(each[at:], xs, strict=False)]
        items = [(x, arguments(x)[1]) for x in node.users if calls(x, operator.getitem)]
        pairs += [(x, each[index]) for each in results for x, index in items if index < len(each)]
        for taker, source in pairs:
            if isinstance(source, fx.Node):
                self.links[taker].append(source)

    def _sources(self, node: fx.Node) -> list[fx.Node]:
        if calls(node, value_kernels.size_of):  # which does not depend on any value
            return []
        return self.links.get(node) or [x for x in node.all_input_nodes if x in self.declared]

    def _is_whole(self, node: fx.Node) -> bool:
        """Whether it gives integers or booleans."""
        dtype = self.declared[node]
        return dtype is not None and (dtype.is_integer or dtype.is_bool)

    def _arrays(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        """Without the scalars."""
        return [x for x in nodes if self._shape(x) != ()]

    def _shape(self, node: fx.Node) -> Any:
        if calls(node, read_variable):
            _, path, name = arguments(node)
            return self.store.descendant(path).variable(name).shape
        return node.meta.get("shape")

    def _chosen(self) -> set[fx.Node]:
        """The nodes that compute in the new type. The others are spared."""
        inputs = self.graph.find_nodes(op="placeholder")[1:]
        given = [*inputs, *filter(_has_variables_type, self.nodes)]
        draws = [x for x in self.nodes if kernel_of(x).effect is Effect.RANDOM]
        data = reached([*given, *draws], self.users.__getitem__)
        # A seed gives the same noise in any type, and a bitcast has its own.
        kept = {*draws, *(x for x in self.nodes if calls(x, array_kernels.bitcast))}
        if self.conversion.target is None or self.conversion.target.size > 2:
            sizes = (x for x in self.nodes if x not in data and self._is_whole(x))
            return set(self.nodes) - kept - reached(sizes, self._sources)

        def on_way_to_index(node: fx.Node) -> Iterable[fx.Node]:
            floats = (x for x in self._sources(node) if not self._is_whole(x))
            return (x for x in floats if x in self.links or _is_small_step(x))

        indices = (x for x in self.nodes if calls(x, cast) and self._is_whole(x))
        kept |= reached(indices, on_way_to_index)
        limits = torch.finfo(self.conversion.target.torch)
        steps = (x for x in self.nodes if not calls(x, *_WITH_BLOCKS))
        kept.update(x for x in steps if self._needs_float32(x, data, limits))
        # The rest follows from the inputs, the variables and the layers, as far as it is real.
        heavy = [x for x in data if kernel_of(x).cost >= Cost.STEEP]
        # A rounded draw can be 1, and would make a dropout's mask wrong even where it keeps all.
        features = reached(self._arrays([*given, *heavy]), lambda x: self._arrays(self.users[x]))
        kept |= reached(draws, self.users.__getitem__) - features

        def following(node: fx.Node) -> Iterable[fx.Node]:
            return () if self._is_whole(node) else (x for x in self.users[node] if x not in kept)

        return reached([*given, *(x for x in heavy if x not in kept)], following)

    def _needs_float32(self, node: fx.Node, data: set[fx.Node], limits: torch.finfo) -> bool:
        """Squares and sums soon overflow float16, as under autocast. So may a scalar operand."""
        args, kinds = arguments(node), {x: self.declared.get(x) for x in node.all_input_nodes}
        is_square = calls(node, torch.mul) and args[0] is args[1]
        if is_square or calls(node, *_GROWING) or kernel_of(node).needs_float32:
            return True
        if any(each and each.is_complex for each in (self.declared[node], *kinds.values())):
            return True
        fixed = [x for x, kind in kinds.items() if kind and kind.is_floating and x not in data]
        if any(x.meta.get("shape") == () and number(x) is None for x in fixed):
            return True  # such as a count of pixels
        # Another kernel's own small number, such as an epsilon, is no operand.
        literals = [x for x in args if type(x) is float]
        literals = [x for x in literals if kernel_of(node).takes_number or abs(x) > 1]
        sizes = (abs(x) for x in (*map(number, fixed), *literals) if x and math.isfinite(x))
        return any(not limits.tiny <= size <= limits.max for size in sizes)

    # Rewriting

    def _type(self, node: fx.Node, of: fx.Node | None = None) -> DType | None:
        """That in which `node` has its own value, or the value `of` an operand."""
        if (declared := self.declared.get(of or node)) is None or not _is_real_or_complex(declared):
            return None
        if calls(node, read_variable, control_kernels.call_component):
            return self.store.descendant(node.args[1]).conversion(declared)
        return self._conversion_of(node)(declared)

    def _conversion_of(self, node: fx.Node) -> Conversion:
        if calls(node, array_kernels.bitcast):  # which needs the very bits
            return Conversion(None, includes_float64=False)
        return self.conversion if node in self.changed else _SPARED

    def result(self) -> Block:
        for node in self.nodes:
            self._convert_operands(node)
        for node in self.nodes:
            self._convert_result(node)
        output = self.graph.output_node()
        output.args = fx.map_arg(output.args, lambda y: self._for_caller(y, output))
        for graph in (self.graph, *self.inner.values()):
            for node in graph.find_nodes(op="call_function", target=constant):
                if not node.users:
                    graph.erase_node(node)
        for held, graph in reversed(self.inner.items()):
            held.meta["value"] = Block(graph)
        return Block(self.graph)

    def _for_caller(self, y: fx.Node, output: fx.Node) -> fx.Node:
        origin = y if y in self.declared else arguments(y)[1]  # before its own cast
        if self._type(origin) is None:
            return y
        declared: Any = self.declared[origin]
        return _as(y, self._type(origin), self.conversion(declared), output)

    def _convert_operands(self, node: fx.Node) -> None:
        if calls(node, control_kernels.call_component):
            _, path, _, held, *_ = arguments(node)
            held.meta["value"] = self.store.descendant(path).in_own_type(attribute_of(held))
        elif calls(node, value_kernels.rounded_to_half):
            node.target = value_kernels.identity
        of_torch = self._conversion_of(node).of_torch
        node.args = TUPLES.map(lambda x: of_torch(x) if type(x) is torch.dtype else x, node.args)
        if not calls(node, *_TAKING_ANY_TYPE):
            casts = {
                x: _as(x, own, self._type(node, x), node)
                for x in node.all_input_nodes
                if (own := self._type(x))
            }
            node.args = fx.map_arg(node.args, lambda x: casts.get(x, x))

    def _convert_result(self, node: fx.Node) -> None:
        if (dtype := self._type(node)) is None:
            return
        node.meta["dtype"] = dtype
        if calls(node, constant):
            with node.graph.inserting_before(node):
                node.update_arg(1, attribute(node.graph, _constant(node, dtype)))
        elif self._may_differ(node):
            after = max(node, *node.graph.find_nodes(op="placeholder")).next
            node.replace_all_uses_with(same := _as(node, None, dtype, after))
            same.update_arg(1, node)
            same.meta |= {k: node.meta[k] for k in ("path", "observable") if k in node.meta}
            del node.meta["dtype"]

    def _may_differ(self, node: fx.Node) -> bool:
        """Whether its value can arrive in another type, since no operand or argument sets it."""
        if node in self.links:
            return any(self._type(x) is not self._type(node) for x in self.links[node])
        if node.op == "placeholder" or calls(node, read_variable):
            return False
        is_told = any(isinstance(x, torch.dtype) for x in node.args)
        kinds = (x.meta.get("dtype") or self.declared.get(x) for x in node.all_input_nodes)
        return not (is_told or any(map(_is_real_or_complex, filter(None, kinds))))


def _has_variables_type(node: fx.Node) -> bool:
    return calls(node, read_variable, value_kernels.assign_variable, control_kernels.call_component)


def _is_real_or_complex(dtype: DType) -> bool:
    return dtype.is_floating or dtype.is_complex


def _is_small_step(node: fx.Node) -> bool:
    """No convolution or product, and neither a variable nor an input."""
    is_cheap = kernel_of(node).cost < Cost.STEEP
    return node.op == "call_function" and is_cheap and not _has_variables_type(node)


def _constant(node: fx.Node, dtype: DType) -> Constant:
    held = attribute_of(node.args[1])
    is_exact = dtype is dtypes.float64 and held.exact is not None
    return Constant(held.exact if is_exact else held.value, dtype.torch, held.exact)


def _as(x: fx.Node, own: DType | None, wanted: Any, user: fx.Node) -> fx.Node:
    """`x` in the wanted type, made just ahead of `user`."""
    if own is wanted:
        return x
    graph = user.graph
    with graph.inserting_before(user):
        if calls(x, constant):
            args = context_of(graph), attribute(graph, _constant(x, wanted))
            node = graph.call_function(constant, args)
        else:
            node = graph.call_function(cast, (context_of(graph), x, wanted.torch))
    place = {key: user.meta.get(key, x.meta.get(key, "")) for key in ("path", "line")}
    node.meta = {**place, "shape": x.meta.get("shape"), "dtype": wanted, "op": "Cast", "after": ()}
    return node
