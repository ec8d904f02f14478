"""A copy of a program in which each hooked layer and component is a call of its module.

A layer's nodes move into a block of their own. All else stays as it was, and gets the passes.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from torchtfutil.base.errors import listing, warn
from torchtfutil.base.names import enclosing_scopes
from torchtfutil.compat.ir.blocks import Block, held_blocks
from torchtfutil.compat.ir.fx_nodes import (
    arguments,
    attribute,
    attribute_of,
    calls,
    context_of,
    dims,
    pruned_copy,
    whole_copy,
)
from torchtfutil.compat.kernels import autograd_kernels, control_kernels, value_kernels
from torchtfutil.compat.runtime import hook_calls
from torchtfutil.compat.runtime.build_call import Program
from torchtfutil.compat.runtime.layer_modules import Hooks

# These stand just behind a value for the sake of gradients, so a hook must come before them.
_MARKERS = (autograd_kernels.watch, autograd_kernels.handed_out)
_HOOKED = {"stateful": True, "is_hooked": True, "after": ()}


@dataclass
class Places:
    """Where the hooked layers of a network are in one of its programs."""

    names: Collection[str]  # of all layers. A node belongs to the innermost one around it.
    #: The path of a layer's output. Otherwise that is its last value which is used outside it.
    ends: Mapping[str, str]
    #: The layers that are an output of the network, and have no node of their name in this call.
    outputs: Mapping[str, int]
    found: set[str] = field(default_factory=set)  # those that have been met so far


def with_hooks(block: Block, program: Program, hooks: Hooks) -> Block:
    """`block` is the program's."""
    module: Any = program.trace.store
    places = module.places(program, hooks.layers) if hooks.layers else Places((), {}, {})
    graph = whole_copy(block.graph)
    first = next(node for node in graph.nodes if node.op != "placeholder")
    inputs = {x.meta["path"]: x for x in graph.find_nodes(op="placeholder")[1:]}
    inputs = {name: x for name, x in inputs.items() if name in hooks.layers}
    for name, x in inputs.items():
        x.replace_all_uses_with(same := _identity(x, first, name))
        same.args = (x,)
    output, results = graph.output_node(), list(arguments(graph.output_node())[0])
    for name, index in places.outputs.items():
        results[index] = _identity(results[index], output, name)
    output.args = (tuple(results),)
    places.ends = {**places.ends, **{name: name for name in (*inputs, *places.outputs)}}
    block = _rewritten(graph, places, hooks, set(hooks.layers))
    idle = [name for name in hooks.layers if name not in places.found]
    if idle and not set(module.layer_names()).issubset(hooks.layers):  # as in a loop over them
        warn_of_idle_hooks(idle, program)
    return block


def warn_of_idle_hooks(layers: Collection[str], program: Program) -> None:
    if layers:
        warn(
            f"The hooks on {listing(layers)} do not fire: this call of "
            f"{program.trace.store.network_name} does not compute such a layer, or names it "
            "differently than list_layers does."
        )


def _rewritten(graph: fx.Graph, places: Places, hooks: Hooks, wanted: set[str]) -> Block:
    members: dict[str, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op != "call_function" or calls(node, *_MARKERS):
            continue
        path = node.meta.get("path", "")
        name = next((x for x in [path, *enclosing_scopes(path)[::-1]] if x in places.names), None)
        if name in wanted:
            members[name].append(node)
        if calls(node, control_kernels.cond, *control_kernels.LOOPS):
            # A layer around a branch ends after it, unless it says itself where it ends.
            inner = wanted if name in places.ends else wanted - {name}
            for held in held_blocks(node):
                copy = whole_copy(attribute_of(held).graph)
                held.meta["value"] = _rewritten(copy, places, hooks, inner)
    for node in graph.find_nodes(op="call_function", target=control_kernels.call_component):
        _hook_component(node, hooks)
    ends = {name: _end(nodes, places.ends.get(name)) for name, nodes in members.items()}
    data = _data(graph)
    for end, name in sorted((end, name) for name, end in ends.items() if end is not None):
        _outline(name, end, set(members[name]), data)
        places.found.add(name)
    return Block(graph)


def _hook_component(node: fx.Node, hooks: Hooks) -> None:
    """Its path leads through other components if the source has reached into one."""
    _, path, _, held, *operands = arguments(node)
    inner: Hooks | None = hooks
    for name in path:
        found = {each[0]: each[1:] for each in (inner.components if inner else ())}
        is_hooked, inner = found.get(name, (False, None))
    if inner:
        held.meta["value"] = with_hooks(attribute_of(held), node.meta["program"](), inner)
    if not is_hooked:
        return
    # The call moves into a block of its own, which takes each operand in a place of its own.
    graph, call = fx.Graph(), node.meta["call"]
    context = graph.placeholder("context")
    inputs = [_input(graph, x) for x in operands]
    args = (context, *node.args[1:3], attribute(graph, attribute_of(held)), *inputs)
    moved = graph.call_function(control_kernels.call_component, args)
    moved.meta = {**node.meta, "after": ()}
    graph.output(tuple(_item(moved, index, {}) for index in range(len(call.shapes))))
    held.meta["value"] = Block(graph)
    with node.graph.inserting_before(node):
        node.args = (node.args[0], attribute(node.graph, call), held, *operands)
    node.target = hook_calls.call_component
    node.meta = {"path": node.meta["path"], "line": node.meta["line"], **_HOOKED}


def _end(members: list[fx.Node], path: str | None) -> fx.Node | None:
    inside = set(members)
    for node in reversed(members):
        is_output = node.meta["path"] == path if path else not inside.issuperset(node.users)
        if is_output and "dtype" in node.meta and not calls(node, value_kernels.constant):
            return node
    return None


def _data(graph: fx.Graph) -> set[fx.Node]:
    """All but the weights, and what is made of them alone."""
    found = set(graph.find_nodes(op="placeholder")[1:])
    for node in graph.nodes:
        if node.meta.get("stateful") or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _outline(name: str, end: fx.Node, members: set[fx.Node], data: set[fx.Node]) -> None:
    """Moves all from the layer's first use of data to its end, so that no order changes.

    Nodes of other layers may lie between. They go on using the values that no hook has seen.
    """
    graph, span = end.graph, [min(members & data | {end})]
    while span[-1] is not end:
        span.append(span[-1].next)
    # A constant is copied, so that the passes still see it for what it is.
    span = [x for x in span if not _is_shared(x)]
    moved, context = set(span), context_of(graph)
    used = {x: None for node in span for x in node.all_input_nodes if x not in moved}
    shared = {y for x in used if _is_shared(x) for y in (x, *x.all_input_nodes)} | {context}
    others = [x for x in used if x not in shared]
    taken = (x for node in span if node in members for x in node.all_input_nodes)
    entering = [x for x in dict.fromkeys(taken) if x in data and x not in moved]
    results = [end, *(x for x in span if x is not end and not moved.issuperset(x.users))]

    inner, copies = pruned_copy(results, others, moved | shared)
    with inner.inserting_before(context_of(inner).next):
        given = [_input(inner, x) for x in entering]
    inside = {copies[x] for x in span if x in members}
    for x, own in zip(entering, given, strict=True):
        copies[x].replace_all_uses_with(own, inside.__contains__)
    for x in others:
        copies[x].meta["observable"] = False  # it was seen when it was computed

    place, block = end.next, Block(inner)
    call = _call_before(place, hook_calls.call_layer)
    with graph.inserting_before(call):
        call.args = (context, name, len(dims(end)), attribute(graph, block), entering, *others)
    call.meta |= {"path": name, **_HOOKED}
    for index, x in enumerate(results):
        with graph.inserting_before(place):
            item = _item(call, index, {**x.meta, "observable": x is end})
        x.replace_all_uses_with(item)
        data.update([item] * (x in data))
    for node in (*reversed(span), *(x for x in used if x.op == "get_attr")):
        if not node.users:
            graph.erase_node(node)
    data -= moved


def _is_shared(node: fx.Node) -> bool:
    return node.op == "get_attr" or calls(node, value_kernels.constant)


def _kind(meta: Mapping[str, Any]) -> dict[str, Any]:
    return {key: meta[key] for key in ("shape", "dtype", "path", "observable") if key in meta}


def _input(graph: fx.Graph, like: fx.Node) -> fx.Node:
    node = graph.placeholder("given")
    node.target, node.meta = node.name, {**_kind(like.meta), "observable": False}
    return node


def _item(results: fx.Node, index: int, meta: Mapping[str, Any]) -> fx.Node:
    node = results.graph.call_function(operator.getitem, (results, index))
    node.meta = {"path": "", **_kind(meta)}
    return node


def _identity(x: fx.Node, place: fx.Node, path: str) -> fx.Node:
    node = _call_before(place, value_kernels.identity, x)
    node.meta = {**_kind(x.meta), "path": path, "observable": True}
    return node


def _call_before(place: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
    with place.graph.inserting_before(place):
        node = place.graph.call_function(function, args)
    node.meta = {"path": "", "stateful": True}
    return node
