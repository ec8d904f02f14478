"""A network as a part of a program's graph: its calls, its template and its moving average."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchtfutil.base.known_values import known
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.fx_nodes import needed_for
from torchtfutil.compat.ops import tf_scopes
from torchtfutil.compat.runtime.traced_module import TracedModule
from torchtfutil.compat.scripts.graph import network_variables
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.graph.host_calls import host_operation
from torchtfutil.compat.scripts.graph.program_graph import Graph
from torchtfutil.compat.scripts.graph.program_session import chosen_session
from torchtfutil.compat.scripts.library import live_modules
from torchtfutil.compat.source.components import Component
from torchtfutil.compat.trace import Operation, Tensor, convert
from torchtfutil.compat.trace.block_copies import inline
from torchtfutil.network import moving_average as averages
from torchtfutil.network.network import Network


class Template(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]


@entry_point
def call(module: TracedModule, *in_expr: Any, **kwargs: Any) -> Any:
    live_modules.refresh(module)
    return Component(module).get_output_for(*in_expr, **kwargs)


def without_unused(module: TracedModule, arrays: Sequence[Any]) -> Sequence[Any]:
    """TensorFlow takes any labels for a network that has none and never reads them."""
    template = module.template
    empty = [x for x in template.inputs if 0 in x.dims]
    if not empty or len(arrays) != len(template.inputs):
        return arrays
    used = needed_for(y.node for y in template.outputs if y.node is not None)
    unused = {id(x) for x in empty if x.node not in used}
    pairs = zip(template.inputs, arrays, strict=True)
    return [None if id(x) in unused and np.size(array) else array for x, array in pairs]


def add_template(graph: Graph, module: TracedModule, scope: str) -> Template:
    """Its tensors have their names from TensorFlow, under `scope`."""
    trace, template = graph.trace, module.template
    with graph.lock, graph.as_default(), trace.outermost(), trace.changed(may_grow=True):
        with tf_scopes.name_scope(f"{scope}/"):
            pairs = zip(template.signature.inputs, template.inputs, strict=True)
            inputs = [trace.input(each.name, x.static_shape, x.dtype) for each, x in pairs]
        return Template(inputs, inline(template.run.block, module, scope, inputs, template.outputs))


class _Update(Operation):
    """It can also be called, as what torchtfutil's own `Network` gives."""

    def __call__(self) -> None:
        chosen_session().run(self)


@entry_point
def moving_average(
    target: Network, source: Network, trainables: frozenset[str], *betas: Any
) -> Operation:
    update = averages.moving_average(target, source, None, None, trainables)

    def step(state: Any, *now: Any) -> None:
        update(*map(known, now))

    with tf_scopes.name_scope(f"{target.scope}/_MovingAvg/"):
        written, read = map(network_variables.with_components, (target, source))
        values = [
            convert(each, None if isinstance(each, Tensor) else dtypes.float32) for each in betas
        ]
        operation = host_operation("MovingAverage", step, *values, reads=read, writes=written)
    operation.__class__ = _Update
    return operation
