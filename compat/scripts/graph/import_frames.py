"""Tracing a file's nodes into a program's graph, where each of them can be fetched or fed."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from torchtfutil.base.limits import limits
from torchtfutil.compat.graphs import node_tensors, nodes, op_support
from torchtfutil.compat.graphs.conditions import Condition
from torchtfutil.compat.graphs.frames import Frame, NodeFailure
from torchtfutil.compat.graphs.graph_function import guarded
from torchtfutil.compat.graphs.nodes import OWN_OP, SWITCHES, Node, Ref
from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.ir.kernel import Effect, kernel
from torchtfutil.compat.ops import arrangement, branches, tensor_arrays, types
from torchtfutil.compat.ops.registry import member
from torchtfutil.compat.scripts.graph import tensor_methods, unknown_ranks
from torchtfutil.compat.scripts.graph.graph_decoding import decoded
from torchtfutil.compat.scripts.graph.tf_errors import UnimplementedError
from torchtfutil.compat.trace import Tensor, Variable, tracer

_RESOURCE = 20  # the type of a resource variable's handle
_SEEDED = {
    "RandomStandardNormal": "random_normal",
    "RandomUniform": "random_uniform",
    "RandomUniformInt": "random_uniform",
    "TruncatedNormal": "truncated_normal",
    "RandomShuffle": "random_shuffle",
}


@kernel(effect=Effect.STATE)
def unavailable(message: str) -> NoReturn:
    raise UnimplementedError.of(message)


@contextmanager
def guarded_import() -> Iterator[None]:
    """Under the limits for graph files. No code of a stranger's runs, so it may see the graph."""
    with guarded("The imported graph", for_program=True):
        yield


@dataclass
class ProgramFrame(Frame):
    """A node that cannot be traced becomes one that fails when a run needs it."""

    producer: int = 0
    #: For a node's name, how many of its results the file uses.
    counts: Any = None
    #: Is given the results of each node outside the branches, and returns what stands for them.
    adopt: Any = None

    def _steps(self, node: Node) -> Iterator[str]:
        supervisor.spend(supervisor.STEPS, 1 + len(node.inputs))
        if problem := _refusal(node):
            self._give_up(node, problem)
        else:
            try:
                if node.op in (*SWITCHES, *nodes.EXITS) or node.name in self.conditions:
                    yield from super()._steps(node)
                else:
                    yield from node.needs
                    self._trace(node)
            except NodeFailure as failure:
                self._give_up(node, str(failure.reported(str(failure))), node.needs)
        if len(self.values.maps) == 1 and node.op not in SWITCHES:
            # All results of a condition or a loop get their values together.
            condition, loop = self.conditions.get(node.name), self.loops.ended.get(node.name)
            together = condition.merges if condition else loop.exits if loop else [node.name]
            for name in filter(self.values.__contains__, together):
                self.values[name] = self.adopt(name, self.values[name])

    def _give_up(self, node: Node, problem: str, needs: Iterable[str] = ()) -> None:
        """Its results wait for `needs`, so that a run reports the first fault on the way."""
        refs = (Ref(node.name, index) for index in range(self.counts.get(node.name, 1)))
        with tracer.current().changed(after=self._waiting_for(needs)):
            self.values[node.name] = [self.missing(ref, problem) for ref in refs]

    def missing(self, ref: Ref, problem: str) -> Tensor:
        message = f"A run needs a node of an imported graph that cannot run here: {problem}."
        name = node_tensors.type_name(node_tensors.type_of(self.graph, ref))
        dtype = dtypes.as_dtype(name if name in (*dtypes.BY_NAME, "string") else "float32")
        shape = node_tensors.shape_of(self.graph, ref, self.producer)
        return tracer.emit("Missing", unavailable, message, shape=shape, dtype=dtype)

    def _waiting_for(self, names: Iterable[str]) -> tuple[Any, ...]:
        found = (x.node for name in names for x in self.values.get(name, ()))
        return tuple(dict.fromkeys(each for each in found if each is not None))

    def _is_pivot(self, name: str) -> bool:
        """Waiting for one only says which branch or loop a node is in."""
        node = self.graph[name]
        is_plain = node.op == "Identity" and not node.controls
        gate = self.graph[node.input(0).node if is_plain else name]
        return gate.op in SWITCHES or bool(self.graph.turns_of(gate))

    def _merge(self, node: Node, condition: Condition) -> Iterator[str]:
        """What the branches wait for from outside is among the operands."""
        yield condition.predicate.node
        yield from condition.operands
        with tracer.current().changed(after=self._waiting_for(condition.operands)):
            yield from super()._merge(node, condition)

    def _trace(self, node: Node) -> None:
        trace, inputs = tracer.current(), list(map(self._value, node.inputs))
        after = self._waiting_for(name for name in node.controls if not self._is_pivot(name))
        with trace.changed(after=after):
            if node.op.startswith(OWN_OP):
                with trace.scopes.naming(node.name):
                    results = [decoded(node, inputs)]
            else:
                with self._tracing(node):
                    results = self.values[node.name] = self._convert(node, inputs)
        for x in (each for each in results if isinstance(each, Tensor)):
            if (shapes.element_count(x.static_shape) or 0) * x.dtype.size > limits.tensor_bytes:
                raise NodeFailure(f"{node.name} {x.shape} is over torchtfutil.limits.tensor_bytes")
        self.values[node.name] = results

    def _convert(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        trace = tracer.current()
        match node.op, inputs:
            case "Placeholder" | "PlaceholderV2", []:
                shape = node_tensors.shape_of(self.graph, Ref(node.name), self.producer)
                with trace.outermost():
                    return [trace.input(node.name, shape, dtypes.as_dtype(node.attr("dtype")))]
            case "PlaceholderWithDefault", [x]:
                sizes = nodes.shape_from(node.attr("shape"))
                return [types.placeholder_with_default(x, sizes)]
            case "Const", []:
                return [tracer.as_operation_result(self.constant(node))]
            case "NoOp", []:
                return [branches.group().result]
            case "IsVariableInitialized" | "VarIsInitializedOp", [Variable() as x]:
                return [tensor_methods.is_variable_initialized(x)]
            case "Identity" | "RefIdentity" | "Enter" | "RefEnter", [Variable()] if is_reference(
                node
            ):
                return inputs
            case "Identity" | "Merge", [x] if trace.after or node.op == "Merge":
                return [tensor_arrays.identity(x)]
        try:
            results = self._function(node)(*inputs)
        except shapes.UnknownRank:
            if (results := unknown_ranks.postponed(self._function(node), inputs, {})) is None:
                raise
        return tracer.as_one_op([types.identity(y) if _is_shared(y) else y for y in results])

    def _function(self, node: Node) -> Callable[..., list[Tensor]]:
        """It stays under the limits, even if a run calls it for the shapes that it meets."""

        def function(*inputs: Tensor) -> list[Tensor]:
            seeds = node.attr("seed", 0), node.attr("seed2", 0)
            if node.op == "Squeeze" and len(inputs) == 1 and not node.attr("squeeze_dims"):
                return [types.identity(arrangement.squeeze(inputs[0]))]
            if node.op in _SEEDED and any(seeds) and inputs:
                typed = {"dtype": node.attr("dtype")} if "dtype" in node.attrs else {}
                typed |= {"dtype": inputs[-1].dtype} if node.op == "RandomUniformInt" else {}
                seed = zlib.crc32(repr(seeds).encode()) // 2
                return [member(_SEEDED[node.op])(*inputs, **typed, seed=seed)]
            return Frame._convert(self, node, list(inputs))

        def under_limits(*inputs: Tensor) -> list[Tensor]:
            with guarded_import():
                return function(*inputs)

        return lambda *x: (function if supervisor.current().for_program else under_limits)(*x)


def is_reference(node: Node) -> bool:
    """Whether an Identity of a variable is the variable, and not its value at that moment.

    TensorFlow's `read` node shares the variable's memory, so it shows later assignments too.
    """
    is_read = node.name.endswith("/read") and not node.controls
    return node.op in ("RefIdentity", "RefEnter") or node.attr("T") == _RESOURCE or is_read


def _is_shared(y: Tensor) -> bool:
    return isinstance(y, Variable) or (isinstance(y, Tensor) and y.is_imported)


def _refusal(node: Node) -> str:
    if node.op.startswith(OWN_OP) or node.op == "PlaceholderV2":
        return ""
    if node.op in nodes.VARIABLES:
        return f"the variable {node.name} has a type or a shape that is not supported"
    if not op_support.is_supported(node.op) or (node.op == "Merge" and not node.inputs):
        is_training = "Apply" in node.op or node.op.endswith(("Grad", "GradientArgs"))
        advice = ". To train, make a new optimizer for the imported loss" * is_training
        return f"{node.name} is a {node.op}, which is not supported{advice}"
    ignored = op_support.unread(node)
    return f"{node.name} ({node.op}) has the attribute {min(ignored)}" if ignored else ""
