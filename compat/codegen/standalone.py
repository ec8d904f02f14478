"""One flat graph that holds its own weights, and refers to no network."""

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torchtfutil.base.arrays import as_tensor
from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.base.modes import collector_paused
from torchtfutil.base.names import join_path
from torchtfutil.compat.codegen.unroller import Unroller
from torchtfutil.compat.ir import fx_nodes
from torchtfutil.compat.ir.blocks import Constant, Context
from torchtfutil.compat.ir.fx_nodes import calls, dims
from torchtfutil.compat.ir.kernel import Effect, kernel_of
from torchtfutil.compat.ir.shapes import SIZE_CHECK
from torchtfutil.compat.kernels import math_kernels, shape_kernels, value_kernels, window_kernels
from torchtfutil.compat.kernels.control_kernels import require_shape
from torchtfutil.compat.passes import edits, idioms, simplifications
from torchtfutil.compat.passes.edits import Rules, insert
from torchtfutil.compat.passes.flat_copy import VariableName
from torchtfutil.compat.runtime import plans
from torchtfutil.compat.runtime.traced_module import TracedModule

rules = Rules()
rules.on(math_kernels.maximum)(idioms.leaky_relu_reversed)


@rules.on(require_shape)
def _drop_check(node: fx.Node, x: fx.Node, shape: Any) -> fx.Node:
    node.meta["stateful"] = False  # or it would stay, and match again without end
    return x


@dataclass(eq=False)
class Stored:
    """A variable or a constant. `layer` is the scope that made it."""

    name: str
    value: torch.Tensor
    layer: str = ""
    is_variable: bool = False
    trainable: bool = False


@dataclass
class Standalone:
    """Each `get_attr` node that is still used holds a `Stored`."""

    name: str
    graph: fx.Graph
    inputs: list[tuple[str, fx.Node]]
    returns_tuple: bool
    layers: set[str]
    context: Context

    @property
    def outputs(self) -> tuple[fx.Node, ...]:
        return fx_nodes.arguments(self.graph.output_node())[0]


@torch.no_grad()
@collector_paused()
def make(
    module: TracedModule,
    kwargs: Mapping[str, Any],
    exposed: Mapping[str, torch.Tensor],
    folds_weights: bool,
) -> Standalone:
    """The inputs are the network's, without those of width 0, and then the `exposed` arguments."""
    program, extras = module.plan({**kwargs, **exposed}, summaries=False)
    context = Context(module, torch.device("cpu"), is_converted=module.is_converted())
    graph, assumptions = Unroller(context).flatten(module.executable(program).block)
    _drop_assignments(graph, module.network_name)
    placeholders = graph.find_nodes(op="placeholder")[1:]
    pairs = zip(program.signature.inputs, placeholders, strict=False)
    inputs = _without_empty([(template.name, node) for template, node in pairs])
    lifted = {}
    for (value, dtype), node in zip(extras, placeholders[len(program.inputs) :], strict=True):
        if any(value is each for each in exposed.values()):
            lifted[id(value)] = node
        elif node.users:
            fixed = Constant(as_tensor(value, "An argument").to("cpu", dtype), dtype)
            _replace_input(node, value_kernels.constant, fixed)
    inputs += [(name, lifted[id(value)]) for name, value in exposed.items()]
    _require_settled_sizes(graph, module.network_name)
    plans.restructure(graph, plans.Mode.of(context), portable=True)
    rules(graph)
    layers = {_variable(node, context).layer for node in _reads(graph)} - {""}
    # Variables such as `lod` have chosen the branches, so they must not look adjustable.
    decided = set(map(_variable_name, _reads(assumptions.conditions.graph)))
    _store_values(graph, context, None if folds_weights else decided)
    return Standalone(module.network_name, graph, inputs, program.returns_tuple, layers, context)


def _require_settled_sizes(graph: fx.Graph, name: str) -> None:
    """An export has no checks, so it would give a wrong result for a size that they refuse."""
    for node in graph.nodes:
        path = node.meta.get("path", "")
        is_check = SIZE_CHECK in path and node.meta.get("stateful")
        if is_check and not calls(node.args[0], value_kernels.constant):
            raise Error(
                f"{name} takes only some sizes at {path}, which an export cannot check. Give its "
                "inputs fixed sizes, with inputs={name: shape} or --input."
            )


def stored(node: Any) -> Stored | None:
    value = node.meta.get("value") if isinstance(node, fx.Node) else None
    return value if isinstance(value, Stored) else None


def _reads(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="call_function", target=value_kernels.read_variable))


def _variable_name(node: Any) -> VariableName:
    return node.args[1], node.args[2]


def _variable(node: fx.Node, context: Context) -> Stored:
    path, name = _variable_name(node)
    scope, _, last = name.rpartition("/")
    value = value_kernels.read_variable(context, path, name).detach()
    layer = join_path(*path, scope) if scope else ""
    return Stored(last, value, layer, True, context.owner(path).is_trainable(name))


def _drop_assignments(graph: fx.Graph, title: str) -> None:
    """Flattening has already passed each assigned value on to those who read it."""
    changing = []
    for node in graph.find_nodes(op="call_function", target=value_kernels.assign_variable):
        _, path, name, value = fx_nodes.arguments(node)
        if not calls(value, value_kernels.read_variable):  # a mere copy is the same at every call
            changing.append(join_path(*path, name))
        node.replace_all_uses_with(value)
        graph.erase_node(node)
        edits.erase_unused([value])
    if names := listing(dict.fromkeys(changing)):
        warn(f"{title} updates {names} at each call. The export keeps today's values.")


def _replace_input(node: fx.Node, function: Any, *args: Any) -> fx.Node:
    """By a call of a kernel that takes the context and `args`."""
    result = edits.insert_first(node.graph, function, fx_nodes.context_of(node.graph), *args)
    result.meta = {**node.meta, "path": ""}
    node.replace_all_uses_with(result)
    return result


def _without_empty(inputs: list[tuple[str, fx.Node]]) -> list[tuple[str, fx.Node]]:
    kept = [(name, node) for name, node in inputs if 0 not in dims(node)]
    for _, node in inputs:
        if 0 in dims(node) and node.users:
            zeros = _replace_input(node, value_kernels.fill, (), 0, node.meta["dtype"].torch)
            batch = insert(zeros, value_kernels.size_of, kept[0][1], 0)
            zeros.update_arg(1, tuple(batch if size is None else size for size in dims(node)))
    return kept


@rules.on(torch.cat)
def drop_empty_parts(node: fx.Node, parts: Any, axis: int) -> fx.Node | None:
    kept = [each for each in parts if 0 not in dims(each)]
    if len(kept) == 1:
        return kept[0]
    return insert(node, torch.cat, kept, axis) if 0 < len(kept) < len(parts) else None


@rules.on(shape_kernels.reshape)
def reshape_once(node: fx.Node, x: Any, sizes: Any) -> fx.Node | None:
    is_needless = simplifications.only_reshapes(x)
    if calls(x, torch.permute) and dims(source := x.args[0]):
        moved = [axis for axis in fx_nodes.arguments(x)[1] if dims(source)[axis] != 1]
        is_needless = moved == sorted(moved)
    return insert(node, shape_kernels.reshape, x.args[0], sizes) if is_needless else None


def _store_values(graph: fx.Graph, context: Context, fixed: set[VariableName] | None) -> None:
    """Work out all that depends only on constants and the `fixed` variables (None for all)."""
    for node in [each for each in graph.nodes if kernel_of(each).effect is Effect.CHECK]:
        node.meta["stateful"] = False
        edits.erase_unused([node])
    variable = functools.cache(lambda name: _variable(reads[name], context))
    reads = {_variable_name(node): node for node in _reads(graph)}
    values: dict[fx.Node, Any] = {fx_nodes.context_of(graph): context}
    origins: dict[fx.Node, Stored] = {}
    for node in graph.nodes:
        if node.op == "get_attr":
            values[node] = fx_nodes.attribute_of(node)
        elif node.target is value_kernels.read_variable:
            origins[node] = variable(_variable_name(node))
            if fixed is None or _variable_name(node) in fixed:
                values[node] = origins[node].value
        elif edits.is_pure(node) and all(each in values for each in node.all_input_nodes):
            values[node] = operator.call(node.target, *fx.map_arg(node.args, values.__getitem__))
            if origin := next((origins[x] for x in node.all_input_nodes if x in origins), None):
                origins[node] = origin
    results = [
        node
        for node in graph.nodes
        if node.op == "call_function"
        and (node in origins or node in values)
        and any(user not in values for user in node.users)
    ]
    for node in results:
        if node not in values:
            _replace(node, origins[node])
        elif isinstance(values[node], torch.Tensor):
            origin = origins.get(node) or _stored_constant(node, values[node])
            _replace(node, Stored(origin.name, values[node], origin.layer))
        else:  # a size
            for user in list(node.users):
                operands = {x: values[x] if x is node else x for x in user.all_input_nodes}
                user.args = fx.map_arg(user.args, operands.get)
    edits.erase_unused(graph.nodes)


def _stored_constant(node: fx.Node, value: torch.Tensor) -> Stored:
    """It is named after its use, and belongs to the scope of its first user."""
    is_filter = all(calls(user, *window_kernels.CONVOLUTIONS) for user in node.users)
    scope = next(iter(node.users)).meta.get("path", "").rpartition("/")[0]
    return Stored("taps" if is_filter else "const", value, scope)


def _replace(node: fx.Node, value: Stored) -> None:
    with node.graph.inserting_before(node):
        held = fx_nodes.attribute(node.graph, value)
    held.meta |= {"shape": tuple(value.value.shape)}
    node.replace_all_uses_with(held)
