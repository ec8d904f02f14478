"""One call of a build function, recorded as a `Program`."""

import functools
from collections import deque
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from torchtfutil.base import keywords
from torchtfutil.compat.formats.pickles.plain_objects import NAMESPACES
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ir.blocks import Block, Context, GraphStore
from torchtfutil.compat.ir.fx_nodes import arguments as arguments_of
from torchtfutil.compat.ir.fx_nodes import needed_for, whole_copy
from torchtfutil.compat.kernels import autograd_kernels
from torchtfutil.compat.runtime import tensor_sizes
from torchtfutil.compat.runtime.arguments import KWARGS, Slot
from torchtfutil.compat.runtime.compiler import Executable, compile
from torchtfutil.compat.runtime.gpu_gaps import bridged
from torchtfutil.compat.trace import tracer
from torchtfutil.compat.trace.block_builder import interpose
from torchtfutil.compat.trace.tensor import Tensor
from torchtfutil.compat.trace.tracer import Trace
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
    trace: Trace
    inputs: list[Tensor]
    arguments: list[Tensor]  # the keyword arguments that are tensors
    outputs: list[Tensor]
    returns_tuple: bool
    #: The keyword arguments, static or not, that nothing read.
    unread: frozenset[str]

    def __post_init__(self) -> None:
        store = self.trace.store
        if self.trace.is_template:
            declared = (*(x.dtype for x in self.inputs), *store.declared_dtypes.values())
            store.is_float64 = any(each is dtypes.float64 for each in declared)
        sides = ([describe(x, store=store) for x in side] for side in (self.inputs, self.outputs))
        self.signature = Signature(*sides)
        #: Rewritten copies of `run` and `run_with_links`, by what they were rewritten for.
        self.variants: dict[Hashable, Executable] = {}

    @functools.cached_property
    def run(self) -> Executable:
        """Takes the inputs, then the arguments. A template's is only looked at, and is whole."""
        trace, feeds = self.trace, [*self.inputs, *self.arguments]
        with supervisor.supervised(trace.store.network_name, trusted=True):  # no source runs
            return compile(trace, self.outputs, feeds, prune=not trace.is_template)

    @functools.cached_property
    def linked_outputs(self) -> list[int]:
        """The places of the outputs that others are computed from, and can be differentiated by."""
        nodes = [y.node for y in self.outputs]
        if len(nodes) == 1:
            return []
        used = needed_for(each for node in filter(None, nodes) for each in node.all_input_nodes)
        pairs = zip(nodes, self.outputs, strict=True)
        return [nodes.index(n) for n, y in dict(pairs).items() if n in used and y.dtype.is_floating]

    @functools.cached_property
    def run_with_links(self) -> Executable:
        """As `run`, but each of the linked outputs is a copy, and the one that the others use."""
        graph = whole_copy(self.run.block.graph)
        for index in self.linked_outputs:
            interpose(autograd_kernels.handed_out, arguments_of(graph.output_node())[0][index])
        return Executable(Block(graph))


def describe(x: Tensor, name: str = "", store: GraphStore | None = None) -> Template:
    """In the type that `store` computes it in."""
    dtype = x.dtype if store is None else store.conversion(x.dtype)
    shape = list((None,) if x.static_shape is None else x.static_shape)
    return Template(name or x.name.rpartition("/")[2].removesuffix(":0"), shape, dtype.torch)


def record(
    trace: Trace,
    function: BuildFunction,
    input_slots: Sequence[Slot],
    kwargs: dict[str, Any],
    components: Any,
) -> Program:
    arguments: list[Tensor] = []

    def supply(value: Any) -> Any:
        if isinstance(value, Slot):
            arguments.append(trace.input("argument", value.shape, value.dtype))
            return arguments[-1]
        if type(value) in NAMESPACES and not function.trusted:  # source may write into its copy
            return type(value)(**KWARGS.map(supply, vars(value)))
        if type(value) is deque:
            return deque(KWARGS.map(supply, list(value)), value.maxlen)
        return value.copy() if isinstance(value, np.ndarray | set) else value

    is_template = trace.is_template
    with tracer.tracing(trace):
        pairs = zip(function.input_names, input_slots, strict=True)
        inputs = [trace.input(name, slot.shape, slot.dtype) for name, slot in pairs]
        trace.log += [(n, x, "landmark") for n, x in zip(function.input_names, inputs, strict=True)]
        supplied = keywords.followed(KWARGS.map(supply, kwargs))
        result = function(inputs, dict(supplied), components, is_template)
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        if not outputs or not all(isinstance(each, Tensor) for each in outputs):
            raise TypeError(f"{function.name} must return a tensor or a tuple of tensors")
        for y in outputs:
            trace.node_of(y)  # fails if it belongs to a branch or to another call
    for y in outputs:
        if y.node is not None and "/" not in y.node.meta["path"]:
            trace.log.append((y.node.meta["path"], y, "landmark"))
    returns_tuple, unread = not isinstance(result, Tensor), keywords.unread_among(supplied)
    program = Program(trace, inputs, arguments, outputs, returns_tuple, unread)
    # All of a template is checked, since its unused nodes are the initial values of variables.
    tensor_sizes.check((trace.block if is_template else program.run.block).graph, inputs)
    return program


def initial_value(store: GraphStore, template: Program, name: str) -> torch.Tensor:
    """Run a variable's initializer: a function to trace now, or a tensor of the template."""
    start = template.trace.initializers[name]
    is_in_template = isinstance(start, Tensor) and start.node is not None
    trace = template.trace if is_in_template else Trace(store)
    with tracer.tracing(trace):
        value = start if isinstance(start, Tensor) else start()
    try:
        block = compile(trace, [value]).block
    except ValueError:
        message = f"the initial value of {name} depends on an input or on a branch"
        raise ValueError(message) from None
    context = Context(store, store.variable(name).device)
    return bridged(block, context)(context)[0]
