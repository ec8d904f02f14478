"""Tracing a graph's nodes, each when something first needs it."""

import inspect
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from torchtfutil.base.errors import Error, counted, is_from_check, own_fault
from torchtfutil.compat.graphs import array_ops, list_ops, nodes, picture_ops
from torchtfutil.compat.graphs.conditions import Condition
from torchtfutil.compat.graphs.loop_frames import Loop, Loops, require_depth
from torchtfutil.compat.graphs.nodes import MERGES, SWITCHES, Damaged, Graph, Node, Ref
from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.kernels import autograd_kernels
from torchtfutil.compat.ops import branches, loops, tensor_arrays, types
from torchtfutil.compat.ops.registry import CONVERTERS, REQUIRED
from torchtfutil.compat.trace import Tensor, tracer

# Ops with side effects, which must run even if nothing uses their result.
_EFFECTS = (*nodes.ASSIGNMENTS, "Assert", "CheckNumerics")
_ROUNDINGS = ("Round", "Rint", "Floor", "Ceil", "Sign")
_signature = cache(inspect.signature)


class NodeFailure(Error):
    """A node cannot be traced. Without `accident`, a check has refused its inputs or attributes."""

    def __init__(self, message: str, accident: Exception | None = None) -> None:
        super().__init__(message)
        self.accident = accident

    def reported(self, message: str) -> Error:
        """For the user: `message` if a check has failed, and otherwise a fault of ours."""
        if self.accident is None:
            return Error(message)
        return own_fault(f"tracing {self}", self.accident)


@dataclass
class Frame:
    """The values of the nodes at the top level, in one branch, or in one turn of a loop.

    `values` starts with the inputs and the variables. `constant` gives the value of a Const.
    """

    graph: Graph
    conditions: Mapping[str, Condition]
    loops: Loops
    constant: Callable[[Node], Tensor]
    values: ChainMap[str, list[Any]]  # tensors and tensor arrays
    effects: list[Any] = field(default_factory=list)

    def results(self, refs: Sequence[Ref], targets: Iterable[str] = ()) -> list[Tensor]:
        """These tensors, tied to the assignments and checks that TensorFlow would run for them."""
        self._run([*(ref.node for ref in refs), *targets])
        results = list(map(self._value, refs))
        trace = tracer.current()
        if effects := tuple(x.node for x in self.effects if x.node is not None):
            with trace.changed(after=effects):
                results[0] = tensor_arrays.identity(results[0])
        return results

    def _run(self, names: Iterable[str]) -> None:
        """Traces these nodes without recursion, since a network can be thousands of nodes deep."""
        stack: list[tuple[str | None, Iterator[str]]] = [(None, iter(names))]
        waiting: set[str | None] = set()
        while stack:
            name = next((each for each in stack[-1][1] if each not in self.values), None)
            if name is None:
                waiting.discard(stack.pop()[0])
            elif name in waiting:
                if any(c.has_gradient for n, c in self.conditions.items() if n in waiting):
                    raise NodeFailure(
                        f"{name} needs a gradient through a branch that draws random numbers or "
                        "assigns, which is supported only if a keyword chooses the branch"
                    )
                raise Damaged(f"{name} depends on itself")
            else:
                waiting.add(name)
                stack.append((name, self._steps(self.graph[name])))

    def _steps(self, node: Node) -> Iterator[str]:
        """Yields the nodes that must come first, then traces this one."""
        supervisor.spend(supervisor.STEPS, 1 + len(node.inputs))
        if condition := self.conditions.get(node.name):
            yield from self._merge(node, condition)
            return
        if loop := self.loops.ended.get(node.name):
            yield from self._loop(node, loop)
            return
        if self.graph.turns_of(node):
            raise Damaged(f"{node.name} is used outside its loop")
        # A Switch just hands its value on: only the branch that is taken gets traced.
        refs = [node.input(0)] if node.op in SWITCHES else node.inputs
        yield from (ref.node for ref in refs)
        yield from node.controls
        inputs = list(map(self._value, refs))
        if node.op in (*SWITCHES, *MERGES):
            self.values[node.name] = inputs * (2 if node.op in SWITCHES else 1)
        elif node.op == "NoOp":
            self.values[node.name] = []
        else:
            with self._tracing(node):
                self.values[node.name] = self._convert(node, inputs)
        if node.op in _EFFECTS:
            self.effects += self.values[node.name]

    def _convert(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        if node.op == "Const":
            return [self.constant(node)]
        if node.op == "PlaceholderWithDefault":
            return [array_ops.identity(*inputs)]
        if node.op not in CONVERTERS:
            raise ValueError("it has no value; pass one as a keyword argument")
        results = _converted(node, inputs)
        results = _with_gradient(self.graph, node, inputs, results)
        # Each result is a step of its own, so that it can be watched under the node's name.
        return [array_ops.identity(y) if any(y is x for x in inputs) else y for y in results]

    def _merge(self, node: Node, condition: Condition) -> Iterator[str]:
        yield condition.predicate.node
        predicate = self._value(condition.predicate)
        if predicate.constant is not None and predicate.constant.numel() == 1:
            outcome = bool(predicate.constant)
            chosen = condition.merges[node.name][outcome]
            yield chosen.node
            yield from (name for name in node.controls if name in condition.awaited[outcome])
            with self._tracing(node):
                self.values[node.name] = [array_ops.identity(self._value(chosen))]
            return
        yield from condition.operands
        frames = [self._inner({}), self._inner({})]
        sides = zip(
            frames, zip(*condition.merges.values(), strict=True), condition.awaited, strict=True
        )
        other, then = (partial(frame.results, *wanted) for frame, *wanted in sides)
        with self._tracing(node, *condition.merges):
            results = branches.cond(types.cast(predicate, dtypes.bool_), then, other, strict=True)
            if any(self.graph[name].op == "DecodeGif" for name in condition.inside):
                results = list(map(picture_ops.with_assumed_rank, results))
            self.values.update(zip(condition.merges, ([x] for x in results), strict=True))
        if any(frame.effects for frame in frames):
            self.effects.append(results[0])

    def _loop(self, node: Node, loop: Loop) -> Iterator[str]:
        """Its test, its body and its results each get a frame, which starts from the Merges."""
        if len(loop.conditions) != 1:
            raise Damaged(f"the loop {loop.name} has {counted(len(loop.conditions), 'condition')}")
        yield from loop.operands
        graph, frames = self.graph, list[Frame]()
        first = {name: self._value(start) for name, (start, _) in loop.merges.items()}
        # The others keep their value, so that a variable or a constant stays one.
        changing = [name for name in first if not graph.is_unchanged(graph[name])]
        carried = changing or list(first)[:1]  # effects need a result to be tied to

        def results(state: list[Any], refs: list[Ref], targets: Iterable[str] = ()) -> list[Any]:
            values = first | dict(zip(changing, state, strict=False))
            frames.append(self._inner({name: [x] for name, x in values.items()}))
            return frames[-1].results(refs, targets)

        def test(state: list[Any]) -> Tensor:
            return types.cast(results(state, [Ref(loop.conditions[0])])[0], dtypes.bool_)

        def turn(state: list[Any]) -> list[Any]:
            refs = [loop.merges[name][1] for name in carried]
            return results(state, refs, (ref.node for _, ref in loop.merges.values()))

        with self._tracing(node, *loop.exits), tracer.current().changed(log=[]):
            if not first:
                raise ValueError("its loop has no variables")
            finals = loops.while_with_any_shapes(test, turn, [first[name] for name in carried])
            leaving = results(finals, [graph[name].input(0) for name in loop.exits])
            _require_once(*frames[-3:])
            for name, x in zip(loop.exits, leaving, strict=True):
                self.values[name] = [array_ops.identity(x)]
        if any(frame.effects for frame in frames):
            self.effects.append(finals[0])

    def _inner(self, values: dict[str, list[Any]]) -> "Frame":
        require_depth(len(self.values.maps))
        return replace(self, values=self.values.new_child(values), effects=[])

    def _value(self, ref: Ref) -> Any:
        values = self.values[ref.node]
        if not 0 <= ref.output < len(values):
            op = self.graph[ref.node].op
            raise NodeFailure(f"{ref.node} ({op}) has no output {ref.output} that is supported")
        return values[ref.output]

    @contextmanager
    def _tracing(self, node: Node, *others: str) -> Iterator[None]:
        """Puts the steps traced for a node in a scope of its name, and names its results."""
        trace = tracer.current()
        steps, logged = trace.block.graph.nodes, len(trace.log)
        last = next(iter(reversed(steps)))
        try:
            with trace.scopes.naming(node.name):
                yield
        except supervisor.Unsupported:
            problem = f"it has {supervisor.current().missing.popitem()[0]}, which is not supported"
            raise NodeFailure(f"{self._described(node)} fails: {problem}") from None
        except shapes.UnknownRank as error:  # whose own advice is for source
            problem = "it needs the rank of an input, which is not known when the graph is traced"
            raise NodeFailure(f"{self._described(node)} fails: {problem}") from error
        except Error:
            raise
        except Exception as error:  # any exception may come from a wrong guess of a rank
            if not is_from_check(error):
                raise NodeFailure(self._described(node), error) from error
            problem = str(error).rstrip(".")[:300]
            raise NodeFailure(f"{self._described(node)} fails: {problem}") from error
        made = set(itertools.takewhile(lambda step: step is not last, reversed(steps)))
        for step in made:
            step.meta["line"] = node.op
        # The last step may be a mere transpose, so it gets the op's type only if no step has it.
        has_its_type = any(step.meta.get("op") == node.op for step in made)
        if not others:
            del trace.log[logged:]
        for name in dict.fromkeys([node.name, *others]):
            for index, x in enumerate(self.values[name]):
                if isinstance(x, Tensor) and x.node is not None and x.node in made:
                    made.remove(x.node)
                    x.node.meta["path"] = path = str(Ref(name, index))
                    if not has_its_type:
                        x.node.meta["op"] = node.op
                    trace.log.append((path, x, "compute"))

    def _described(self, node: Node) -> str:
        given = [self._value(ref) for ref in node.inputs if ref.node in self.values]
        kinds = (f"{x.dtype.name} {x.shape if isinstance(x, Tensor) else 'array'}" for x in given)
        listed = ", ".join(itertools.islice(kinds, 6))
        return f"{node.name} ({node.op}{listed and ' of '}{listed})"


def _require_once(test: Frame, *later: Frame) -> None:
    """What a loop's test shares with its body or its results is computed again there."""
    for name, values in test.values.maps[0].items():
        has_effect = any(x.node is not None and x.node.meta.get("stateful") for x in values)
        if has_effect and any(name in frame.values.maps[0] for frame in later):
            raise ValueError(f"its test and its body both use {name}, which is not supported")


def _converted(node: Node, inputs: list[Any]) -> list[Any]:
    converter = CONVERTERS[node.op]
    if not (node.op.startswith(list_ops.TAKERS) or all(isinstance(x, Tensor) for x in inputs)):
        raise TypeError("it cannot take a tensor array")
    attrs = {name: node.attr(name, default) for name, default in converter.defaults.items()}
    if missing := [name for name, value in attrs.items() if value is REQUIRED]:
        raise ValueError(f"its attribute {missing[0]} is missing")
    try:
        _signature(converter.function).bind(*inputs, **attrs)
    except TypeError:
        raise ValueError(f"it cannot take {counted(len(inputs), 'input')}") from None
    result = converter.function(*inputs, **attrs)
    return list(result) if isinstance(result, list | tuple) else [result]


def _with_gradient(
    graph: Graph, node: Node, inputs: list[Tensor], results: list[Tensor]
) -> list[Tensor]:
    """If the graph's author replaced a gradient, the file holds only the replacement's name.

    Where that does not tell what it was, the results get a gradient that refuses to be taken.
    """
    name = node.attr(nodes.GRADIENT_OVERRIDE, node.op)
    if name == node.op or any(y.node is None for y in results):
        return results
    if name == "Identity" and [x.dtype for x in inputs] == [results[0].dtype]:
        return [types.with_gradient_of(inputs[0], results[0]), *results[1:]]
    if node.op == "IdentityN" and not _exists_for_its_gradient(graph, node):
        return results  # tf.custom_gradient is mostly used to save memory, not to change a value
    message = (
        f"The gradient of {node.name} ({node.op}) is {name!r:.80}, a Python function that the "
        "graph does not hold. Differentiate only by what comes after that node."
    )
    call = tracer.current().call(
        autograd_kernels.custom_gradient, tracer.CONTEXT, message, results, inputs, []
    )
    return tracer.emit_results(node.op, call, [(y.static_shape, y.dtype) for y in results])


def _exists_for_its_gradient(graph: Graph, node: Node) -> bool:
    """Whether a function with a custom gradient rounds, or only hands its argument on."""
    result, *arguments = [ref.node for ref in node.inputs]
    if graph[result].op in nodes.CUDA_OPS:  # their gradients are known to be the plain ones
        return False

    def needs(each: Node) -> list[str]:
        supervisor.spend(supervisor.STEPS)
        return [ref.node for ref in each.inputs if ref.node not in arguments]

    ops = set() if result in arguments else {each.op for each in graph.ordered([result], needs)}
    return ops <= {"Identity"} or not ops.isdisjoint(_ROUNDINGS)
