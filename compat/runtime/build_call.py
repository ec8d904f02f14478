"""One call of a build function, recorded as a `Program`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import fx

from torchtfutil.base import keywords
from torchtfutil.compat.ir.blocks import Block, Context, GraphStore, needed_for
from torchtfutil.compat.runtime import tensor_sizes
from torchtfutil.compat.runtime.arguments import Slot, map_values
from torchtfutil.compat.trace import tracer
from torchtfutil.compat.trace.tensor import Tensor
from torchtfutil.compat.trace.tracer import Role, Trace
from torchtfutil.network.body import Signature, Template


class BuildFunction(Protocol):
    """Stored source, or a TensorFlow graph."""

    name: str
    trusted: bool
    input_names: list[str]

    @property
    def words(self) -> frozenset[str]:
        """The names that occur in it."""

    @property
    def keywords(self) -> Collection[str]:
        """The keyword arguments that it declares."""

    def __call__(
        self, inputs: Sequence[Tensor], kwargs: dict[str, Any], components: Any, is_template: bool
    ) -> Any: ...


@dataclass
class Program:
    """`block` takes the network's inputs, then the keyword arguments that are tensors."""

    block: Block
    inputs: list[Tensor]
    outputs: list[Tensor]
    returns_tuple: bool
    log: list[tuple[str, Tensor, Role]]
    initializers: dict[str, Any]
    #: The keyword arguments, static or not, that nothing read.
    unread: frozenset[str]

    def __post_init__(self) -> None:
        self.signature = Signature(
            *([describe(x) for x in xs] for xs in (self.inputs, self.outputs))
        )


def describe(x: Tensor, name: str = "") -> Template:
    shape = list((None,) if x.static_shape is None else x.static_shape)
    return Template(name or x.name.rpartition("/")[2].removesuffix(":0"), shape, x.dtype.torch)


def record(
    trace: Trace,
    function: BuildFunction,
    input_slots: Sequence[Slot],
    kwargs: dict[str, Any],
    components: Any,
) -> Program:
    def supply(value: Any) -> Any:
        if isinstance(value, Slot):
            return trace.input("argument", value.shape, value.dtype)
        return value.copy() if isinstance(value, np.ndarray | set) else value

    is_template = trace.is_template
    with tracer.tracing(trace):
        pairs = zip(function.input_names, input_slots, strict=True)
        inputs = [trace.input(name, slot.shape, slot.dtype) for name, slot in pairs]
        trace.log += [(n, x, "landmark") for n, x in zip(function.input_names, inputs, strict=True)]
        supplied = keywords.followed(map_values(supply, kwargs))
        result = function(inputs, dict(supplied), components, is_template)
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        if not outputs or not all(isinstance(each, Tensor) for each in outputs):
            raise TypeError(f"{function.name} must return a tensor or a tuple of tensors")
        # The template keeps its dead nodes, because some are the initial values of variables.
        block = trace.block.finish([trace.node_of(y) for y in outputs], prune=not is_template)
    tensor_sizes.check(block, inputs)
    for y in outputs:
        if y.node is not None and "/" not in y.node.meta["path"]:
            trace.log.append((y.node.meta["path"], y, "landmark"))
    returns_tuple, unread = not isinstance(result, Tensor), keywords.unread_among(supplied)
    return Program(block, inputs, outputs, returns_tuple, trace.log, trace.initializers, unread)


def initial_value(store: GraphStore, template: Program, name: str) -> torch.Tensor:
    """Run a variable's initializer: a function to trace now, or a tensor of the template."""
    start, block = template.initializers[name], template.block
    context = Context(store, store.variable(name).device)
    if not isinstance(start, Tensor) or start.node is None:
        trace = Trace(store)
        with tracer.tracing(trace):
            value = start if isinstance(start, Tensor) else start()
            return trace.block.finish([trace.node_of(value)])(context)[0]
    needed: set[fx.Node] = needed_for([start.node])
    nodes = [node for node in block.graph.nodes if node in needed]
    if len(nodes) < len(needed) or any(
        n.op == "placeholder" and n.name != "context" for n in nodes
    ):
        raise ValueError(f"the initial value of {name} depends on an input or on a branch")
    return block.interpret(nodes, start.node, context, ())
