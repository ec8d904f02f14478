"""Computes what depends only on variables once, and again when one of them has changed."""

import operator
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import xxhash
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from torchtfutil.base import torch_internals
from torchtfutil.base.devices import is_capturing
from torchtfutil.compat.ir.blocks import Block, Constant, Context, GraphStore, VariableName
from torchtfutil.compat.ir.fx_nodes import arguments, attribute_of, calls, context_of, pruned_copy
from torchtfutil.compat.ir.kernel import Cost, kernel_of
from torchtfutil.compat.kernels import value_kernels
from torchtfutil.compat.passes import edits, kernel_choice

# Each part has its own copy of all that it needs. Parts that share a long chain would multiply it.
_MOST_COPIES = 4


@dataclass
class _Kept:
    """By formula and by the state of the variables, so that a network's traces share their values.

    Each value comes with its block, which keeps alive the functions that a formula names by id.
    """

    values: dict[Hashable, tuple[Any, Block]] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    #: The store's settings. Each `freeze` makes a new object, and so drops the older values.
    tuning: object = None
    #: A CUDA graph reads these at each replay, and does not keep them alive.
    captured: dict[int, Any] = field(default_factory=dict)


_kept: weakref.WeakKeyDictionary[GraphStore, _Kept] = weakref.WeakKeyDictionary()


class _Part:
    """How to compute one value that is taken out of a graph."""

    def __init__(self, root: fx.Node, formula: bytes) -> None:
        graph = pruned_copy([root])[0]
        reads = graph.find_nodes(op="call_function", target=value_kernels.read_variable)
        self.variables: list[VariableName] = [arguments(node)[1:] for node in reads]
        kernel_choice.reuse_buffers(graph)  # its convolutions may give bands too
        self.block, self.formula = Block(graph), formula


def content(variable: torch.Tensor) -> Hashable:
    """A version counter misses writes through `.data`, NumPy and fused optimizers."""
    return _place(variable), _digest(variable)


def version(variable: torch.Tensor) -> Hashable:
    """Costs nothing, and sees what autograd would see."""
    if variable.is_inference():  # which counts no versions
        return content(variable)
    return _place(variable), id(variable), torch_internals.version(variable)


def _place(x: torch.Tensor) -> Hashable:
    """A kept value may be a view of this memory. An address alone could be handed out again."""
    return StorageWeakRef(x.untyped_storage()), x.storage_offset(), x.stride()


def _digest(x: torch.Tensor) -> Hashable:
    memory = x.detach().contiguous().cpu().as_strided([x.numel()], [1]).view(torch.uint8).numpy()
    return x.dtype, x.shape, xxhash.xxh3_128_digest(memory.data)


class Folded:
    """The values that `fold` took out of a graph."""

    def __init__(self, parts: list[_Part], state_of: Callable[[torch.Tensor], Hashable]) -> None:
        self._parts, self._state_of = parts, state_of
        self._variables = {name for part in parts for name in part.variables}

    def __call__(self, context: Context) -> list[Any]:
        assert context.store is not None
        states = {
            (path, name): self._state_of(context.owner(path).variable(name))
            for path, name in self._variables
        }
        keys = [
            (part.formula, context.device, *(states[name] for name in part.variables))
            for part in self._parts
        ]
        kept = _kept.setdefault(context.store, _Kept())
        with kept.lock:  # or each thread would prepare all the weights for itself
            if kept.tuning is not context.store.tuning:
                kept.values, kept.tuning = {}, context.store.tuning
            if is_capturing(context.device):  # what is computed now has no values to keep
                pairs = zip(keys, self._parts, strict=True)
                kept.captured |= {id(x): x for x, _ in kept.values.values()}
                return [(kept.values.get(key) or part.block(context))[0] for key, part in pairs]
            # Only the latest call's values are kept, and old ones go before new ones are made.
            kept.values = {key: kept.values[key] for key in keys if key in kept.values}
            for key, part in zip(keys, self._parts, strict=True):
                if key not in kept.values:
                    # torch cannot swap a variable while a kept value is a tracked view of it.
                    untracked = replace(context, reads=replace(context.reads, are_detached=True))
                    kept.values[key] = part.block(untracked)[0], part.block
            return [kept.values[key][0] for key in keys]


def fold(graph: fx.Graph, context: Context, state_of: Callable[[torch.Tensor], Hashable]) -> None:
    formulas: dict[fx.Node, bytes] = {}
    costly: set[fx.Node] = set()
    mark(graph, context)
    for node in graph.nodes:
        if is_fixed(node):
            formulas[node] = _formula(node, formulas)
            is_work = node.op == "call_function" and not _is_free(node, context)
            if is_work or not costly.isdisjoint(node.all_input_nodes):
                costly.add(node)
    parts: dict[fx.Node, _Part] = {}
    room = _MOST_COPIES * len(graph.nodes)
    for node in formulas:
        if room > 0 and node in costly and any(user not in formulas for user in node.users):
            parts[node] = _Part(node, formulas[node])
            room -= len(parts[node].block.graph.nodes)
    if not (roots := list(parts)):
        return
    folded = Folded(list(parts.values()), state_of)
    values = edits.insert_first(graph, operator.call, folded, context_of(graph))
    for index, root in enumerate(roots):
        root.replace_all_uses_with(edits.insert(root, operator.getitem, values, index))
    edits.erase_unused(roots)


def _is_free(node: fx.Node, context: Context) -> bool:
    """On a GPU, a view takes the host about as long as any other call."""
    if context.device.type == "cpu":
        return kernel_of(node).cost == Cost.FREE
    return calls(node, value_kernels.read_variable, value_kernels.constant)


def mark(graph: fx.Graph, context: Context) -> None:
    """Prepares for `is_fixed`."""
    for node in graph.nodes:
        node.meta.pop("is_folded", None)
        if calls(node, value_kernels.read_variable):
            _, path, name = arguments(node)
            node.meta["is_folded"] = name not in context.owner(path).assigned_names
        is_fixed(node)


def is_fixed(value: Any) -> bool:
    """Whether it depends only on constants, and on variables that no call writes."""
    if not isinstance(value, fx.Node) or value is context_of(value.graph):
        return True
    if "is_folded" not in value.meta:
        value.meta["is_folded"] = edits.is_pure(value) and all(map(is_fixed, value.all_input_nodes))
    return value.meta["is_folded"]


def _formula(node: fx.Node, formulas: dict[fx.Node, bytes]) -> bytes:
    described: Any = id(node.target), fx.map_arg(node.args, formulas.__getitem__)
    if node.op == "placeholder":
        described = "context"
    elif node.op == "get_attr":
        held = attribute_of(node)
        has_numbers = isinstance(held, Constant) and isinstance(held.value, torch.Tensor)
        described = (_digest(held.value), held.dtype) if has_numbers else id(held)
    return xxhash.xxh3_128_digest(repr(described).encode())
