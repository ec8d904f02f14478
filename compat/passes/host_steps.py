"""Working out small values on the host, so that reading them does not wait for a GPU.

Conditions, sizes, loop counters and learning rates mostly follow from constants, shapes, feeds and
counters, which the host knows. A step on the way to one runs there if it turns out, at run time,
that the host knows all its operands. Otherwise the GPU computes it, and the reader waits.
"""

import re
from dataclasses import replace
from operator import getitem
from typing import Any

import torch
from torch import fx

from torchtfutil.base import host_copies
from torchtfutil.base.devices import HOST, is_capturing
from torchtfutil.base.host_copies import MAX_ELEMENTS
from torchtfutil.base.known_values import known, upload_known
from torchtfutil.base.reach import reached
from torchtfutil.base.structures import TUPLES
from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.ir.blocks import Block, Context, Held, Path, blocks_of
from torchtfutil.compat.ir.fx_nodes import (
    arguments,
    attribute,
    attribute_of,
    calls,
    context_of,
    whole_copy,
)
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.kernels import array_kernels, control_kernels
from torchtfutil.compat.kernels.value_kernels import (
    assign_variable,
    constant,
    pack_sizes,
    read_variable,
)
from torchtfutil.compat.passes.edits import insert

_CONTROL_FLOW = (control_kernels.cond, *control_kernels.LOOPS)
_WAITING = (control_kernels.require, array_kernels.progression)  # they read all their operands
_OUT_OF_RANGE = re.compile("out of (range|bounds|DATA bounds)")  # torch's words for an index


def where_known(context: Context, stays: bool, function: Any, *args: Any) -> Any:
    """Calls `function` on the host if that knows all `args`, and otherwise on the GPU.

    The host's result `stays` there if all its users can take it there.
    """
    values = TUPLES.map(known, args)
    is_unknown = any(torch.is_tensor(x) and not x.is_cpu for x in TUPLES.leaves(values))
    # A CUDA graph would replay the upload, from memory that has long been freed.
    if is_unknown or is_capturing(context.device):
        return function(*_uploaded(context, args))
    if any(x is context for x in values):
        host = replace(context, device=HOST, keeps_float16=True)
        values = [host if x is context else x for x in values]
    try:
        results = function(*values)
    except (IndexError, RuntimeError) as error:
        if not _OUT_OF_RANGE.search(str(error)):
            raise
        return function(*_uploaded(context, args))  # a GPU reads zeros there, and writes nothing
    return results if stays else _uploaded(context, results)


def _uploaded(context: Context, values: Any) -> Any:
    return TUPLES.map(lambda x: upload_known(x, context.device), values)


def read_where_known(context: Context, stays: bool, fetches: bool, path: Path, name: str) -> Any:
    """Reads the host's copy of a variable. If it has none, `fetches` says to wait for one."""
    store = context.owner(path)
    is_trusted = host_copies.are_trusted.get() and (store, name) not in context.reads.stand_ins
    if not (is_trusted and (fetches or host_copies.undoubted(store.readable(name)) is not None)):
        return read_variable(context, path, name)
    (value,) = host_copies.values_of([store.readable(name)], is_frozen=False)
    value = value.to(context.type_of(store, name).torch, copy=True)
    return value if stays else upload_known(value, context.device)


class _Test(Block):
    """A loop's test. Its `graph` stays as it was traced, for those that look for counters."""

    def __init__(self, test: Block, context: Context) -> None:
        super().__init__(test.graph)
        graph = whole_copy(test.graph)
        output = graph.output_node()
        output.args = ((insert(output, known, arguments(output)[0][0]),),)
        move_to_host(graph, context, with_variables=False)
        self._own = Block(graph)

    def __call__(self, context: Context, *inputs: Any) -> Any:
        return self._own(context, *inputs)


def move_to_host(graph: fx.Graph, context: Context, with_variables: bool) -> None:
    nodes, steps = [node for node in graph.nodes if node.op != "get_attr"], set[fx.Node]()
    unknown = set[fx.Node]()
    for node in nodes:
        if calls(node, control_kernels.while_loop):
            test = arguments(node)[1]
            test.meta["value"] = _Test(attribute_of(test), context)
        if calls(node, read_variable):
            store, name = context.owner(arguments(node)[1]), arguments(node)[2]
            is_step = with_variables and _is_small(node) and not store.is_trainable(name)
            (steps if is_step else unknown).add(node)
        elif _is_step(node):
            (steps if unknown.isdisjoint(node.all_input_nodes) else unknown).add(node)
        elif "dtype" in node.meta and not (_is_small(node) and _hands_on(node)):
            unknown.add(node)

    def on_way_to(users: Any) -> set[fx.Node]:
        starts = (x for user in users for x in user.all_input_nodes if x in steps)
        return reached(starts, lambda node: steps.intersection(node.all_input_nodes))

    readers = [node for node in nodes if _read_operand(node) or calls(node, known)]
    checks = [x for x in steps if calls(x, *_WAITING)]
    writes = [x for x in steps if calls(x, assign_variable)]
    counters = [x for x in writes if x.meta["dtype"].is_integer]
    optimizers = [x for x in nodes if x.meta.get("writes")]
    needed = on_way_to([*readers, *checks, *counters, *optimizers])
    # Python may later read what is written or handed on. So the host computes that too where it
    # can, but does not wait for a variable to do so.
    borders = [x for x in nodes if x.op == "output" or calls(x, *_CONTROL_FLOW) or _calls_python(x)]
    moved = {*needed, *checks, *writes, *on_way_to([*writes, *borders])}
    for node in filter(_read_operand, readers):
        place = kernel_of(node).reads_operand
        assert place is not None
        node.update_arg(place, insert(node, known, node.args[place]))
    for node in filter(moved.__contains__, nodes):
        own = context_of(graph), all(x in moved or calls(x, known) for x in node.users)
        if calls(node, read_variable):
            node.target, node.args = read_where_known, (*own, node in needed, *node.args[1:])
            continue
        with graph.inserting_before(node):
            node.args = (*own, attribute(graph, node.target), *node.args)
        node.target = where_known


def _read_operand(node: fx.Node) -> bool:
    return kernel_of(node).reads_operand is not None


def _calls_python(node: fx.Node) -> bool:
    return any(isinstance(x.meta.get("value"), Held) for x in node.all_input_nodes)


def _is_small(node: fx.Node) -> bool:
    """An unknown rank counts as small. So do lists of integers, which are mostly shapes."""
    shape, dtype = node.meta.get("shape"), node.meta["dtype"]
    if shape is None or (count := shapes.element_count(shape)) is None:
        return shape is None or (dtype.is_integer and len(shape) == 1)
    return count <= MAX_ELEMENTS and dtype is not dtypes.string


def _hands_on(node: fx.Node) -> bool:
    """Whether its value comes from elsewhere, where the host may have known it."""
    return node.op == "placeholder" or calls(node, constant, getitem)


def _is_step(node: fx.Node) -> bool:
    record = kernel_of(node)
    if calls(node, pack_sizes, *_WAITING):
        return True
    if node.op != "call_function" or calls(node, constant) or "dtype" not in node.meta:
        return False
    if calls(node, getitem) and _is_tuple(arguments(node)[0]):
        return False
    is_pure = not (node.meta.get("stateful") or record.not_portable or any(blocks_of(node)))
    return _is_small(node) and (is_pure or calls(node, assign_variable))


def _is_tuple(node: fx.Node) -> bool:
    is_tensor = "dtype" in node.meta or calls(node, constant, pack_sizes)
    return node.op == "call_function" and not is_tensor
