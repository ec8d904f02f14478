"""A copy of a graph for a GPU that lacks some of its kernels or types.

Such a step runs on the host, as under TensorFlow's soft placement, or in float32. A value of a type
that the GPU lacks stays on the host. This does not depend on the passes, which can be switched off.
"""

import weakref
from collections.abc import Iterator
from dataclasses import replace
from operator import getitem
from typing import Any

import torch
from torch import fx

from torchtfutil.base.devices import HOST, has_type, home_of
from torchtfutil.base.structures import TUPLES
from torchtfutil.base.transfers import upload
from torchtfutil.compat.ir.blocks import Block, Context, held_blocks
from torchtfutil.compat.ir.fx_nodes import (
    arguments,
    attribute,
    attribute_of,
    calls,
    context_of,
    pruned_copy,
)
from torchtfutil.compat.ir.kernel import Cost, Effect, kernel_of
from torchtfutil.compat.kernels import control_kernels, value_kernels

Types = dict[fx.Node, set[torch.dtype]]
_WIDE = {torch.float64, torch.complex128}
# These find the place for a value themselves, or hand it on untouched.
_ANYWHERE = (value_kernels.constant, value_kernels.size_of, value_kernels.identity)
#: Each block's copy, for GPUs with and without float64. `None` means that it needs no change.
_copies: weakref.WeakKeyDictionary[Block, dict[bool, Block | None]] = weakref.WeakKeyDictionary()


def bridged(block: Block, context: Context) -> Block:
    if context.device.type == "cpu":
        return block
    return _bridged(block, context.store, has_type(context.device, torch.float64), {})


def on_host(context: Context, is_half: bool, function: Any, *args: Any) -> Any:
    def there(x: Any) -> Any:
        if isinstance(x, torch.Generator) and x.device != HOST:
            seed = torch.randint(2**62, (), generator=x, device=x.device)
            return torch.Generator().manual_seed(int(seed))
        if isinstance(x, Context):
            return replace(x, device=HOST)
        return x.cpu() if torch.is_tensor(x) else x

    def back(y: Any) -> Any:
        return upload(y, home_of(y.dtype, context.device)) if torch.is_tensor(y) else y

    return TUPLES.map(back, in_float32(context, is_half, function, *TUPLES.map(there, args)))


def in_float32(context: Context, is_half: bool, function: Any, *args: Any) -> Any:
    """`is_half` says that the graph declares float16 results."""

    def cast(old: torch.dtype, new: torch.dtype, values: Any) -> Any:
        return TUPLES.map(
            lambda x: x.to(new) if torch.is_tensor(x) and x.dtype == old else x, values
        )

    results = function(*cast(torch.float16, torch.float32, args))
    return cast(torch.float32, torch.float16, results) if is_half else results


def _bridged(block: Block, store: Any, has_float64: bool, given: Types) -> Block:
    known = _copies.setdefault(block, {})
    if has_float64 not in known:
        known[has_float64] = _copy(block, store, has_float64, given)
    return known[has_float64] or block


def _copy(block: Block, store: Any, has_float64: bool, given: Types) -> Block | None:
    types, bridges, inner = dict(given), {}, {}
    for node in block.graph.nodes:
        types[node] = types.get(node) or {*_declared(node, store)}
        for held in held_blocks(node):
            own = attribute_of(held)
            owner = store and store.descendant(node.meta.get("component", ()))
            if (new := _bridged(own, owner, has_float64, _captured(node, own, types))) is not own:
                inner[held] = new
        if bridge := _bridge(node, types, has_float64):
            bridges[node] = bridge
    if not (bridges or inner):
        return None
    *nodes, output = block.graph.nodes
    inputs = block.graph.find_nodes(op="placeholder")[1:]
    graph, copies = pruned_copy(arguments(output)[0], inputs, nodes)
    for held, new in inner.items():
        copies[held].meta["value"] = new
    for original, bridge in bridges.items():
        node, is_half = copies[original], torch.float16 in types[original]
        with graph.inserting_before(node):
            node.args = context_of(graph), is_half, attribute(graph, node.target), *node.args
        node.target = bridge
    return Block(graph)


def _declared(node: fx.Node, store: Any) -> Iterator[torch.dtype]:
    """The types of a node's results."""
    if calls(node, value_kernels.constant):
        yield attribute_of(node.args[1]).dtype
    elif calls(node, value_kernels.read_variable, value_kernels.watched_variable):
        owner = store.descendant(node.args[1])
        yield owner.conversion(owner.declared_dtypes[node.args[2]]).torch
    elif calls(node, value_kernels.cast, value_kernels.pack_sizes):
        yield arguments(node)[2]
    else:
        parts = [node] if "dtype" in node.meta else (x for x in node.users if calls(x, getitem))
        yield from (each.meta["dtype"].torch for each in parts if each.meta.get("dtype"))


def _captured(node: fx.Node, block: Block, types: Types) -> Types:
    """What a block captures are its last inputs, and the last arguments of the node."""
    inputs = reversed(block.graph.find_nodes(op="placeholder")[1:])
    args = node.args[:-1] if calls(node, control_kernels.scan) else node.args
    given = reversed([*TUPLES.leaves(args)])
    pairs = zip(inputs, given, strict=False)
    return {x: types[y] for x, y in pairs if "dtype" not in x.meta and isinstance(y, fx.Node)}


def _bridge(node: fx.Node, types: Types, has_float64: bool) -> Any:
    record = kernel_of(node)
    is_structure = record.uses_variables or record.effect is Effect.STATE or any(held_blocks(node))
    if node.op != "call_function" or is_structure or node.target in _ANYWHERE:
        return None
    if calls(node, getitem) and type(node.args[1]) is int and not _is_tensor(arguments(node)[0]):
        return None
    used = types[node].union(*(types[x] for x in node.all_input_nodes))
    is_whole = types[node] and not any(x.is_floating_point or x.is_complex for x in types[node])
    if is_whole and record.cost >= Cost.STEEP:  # products, convolutions and pools of integers
        return on_host
    if not has_float64 and (record.lacking_on_mps or used & _WIDE):
        return on_host
    return in_float32 if record.needs_float32 and torch.float16 in used else None


def _is_tensor(node: fx.Node) -> bool:
    return "dtype" in node.meta or node.op == "placeholder" or kernel_of(node).cost is Cost.FREE
