"""Calls, and TensorFlow 2's conditions and loops, replaced by the nodes of their functions."""

from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

from tensorboard.compat.proto.attr_value_pb2 import AttrValue

from torchtfutil.base.names import join_path
from torchtfutil.compat.graphs import nodes
from torchtfutil.compat.graphs.nodes import CONTROL, Damaged, Graph, Node, Ref, type_attr
from torchtfutil.compat.graphs.result_names import RESULT_NAMES, first_result
from torchtfutil.compat.ir import supervisor

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_IFS = ("If", "StatelessIf")
_CASES = ("Case", "StatelessCase")
_WHILES = ("While", "StatelessWhile")
#: These ops are supported by being replaced.
INLINED = (*_CALLS, *_IFS, *_CASES, *_WHILES)
DEEPEST_CALL = 100
_Result = tuple[Ref, int]  # a tensor and the number of its type
_Lowered = tuple[list[_Result], list[str]]  # the results, and the nodes with side effects


def inlined(graph_def: Any) -> Graph:
    graph = Graph(map(Node.of, graph_def.node))
    _Inliner(graph, {each.signature.name: each for each in graph_def.library.function}).run()
    for node in graph.values():
        node.inputs = [graph.aliases.get(ref, ref) for ref in node.inputs]
    return graph


class _Inliner:
    def __init__(self, graph: Graph, library: Mapping[str, Any]) -> None:
        self.graph, self.library = graph, library
        self.pending = deque((node, 0) for node in graph.values())

    def run(self) -> None:
        while self.pending:
            node, depth = self.pending.popleft()
            if node.op in _IFS:
                self._replace(node, *self._if(node, depth))
            elif node.op in _CASES:
                self._replace(node, *self._case(node, depth))
            elif node.op in _WHILES:
                self._replace(node, *self._while(node, depth))
            elif node.op in _CALLS or node.op in self.library:
                named = node.attr("f") if node.op in _CALLS else None
                self._replace(node, *self._body(node, named, node.inputs, node.controls, depth))

    def _replace(self, call: Node, results: list[_Result], effects: list[str]) -> None:
        """Each result gets a node of its own, so that the others can be pruned."""
        self.graph.add(Node(call.name, "NoOp", [], effects))
        shapes = call.attrs.get("_output_shapes")
        for index, (ref, code) in enumerate(results):
            name = self.graph.free_name(call.name) if index else call.name
            node = Node(name, "Identity", [ref], list(effects), {"T": type_attr(code)})
            if shapes is not None:
                own = shapes.list.shape[index : index + 1]
                node.attrs["_output_shapes"] = AttrValue(list={"shape": own})
            self.graph.aliases[Ref(call.name, index)] = self.graph.add(node)

    def _add(self, name: str, op: str, inputs: list[Ref], after: list[str], code: int) -> Ref:
        attrs = {} if op == "LoopCond" else {"T": type_attr(code)}
        attrs |= {"N": AttrValue(i=2)} if op == "Merge" else {}
        return self.graph.add(Node(self.graph.free_name(name), op, inputs, list(after), attrs))

    def _typed(self, call: Node, key: str, refs: list[Ref]) -> list[_Result]:
        codes = call.attr(key, [])
        if not isinstance(codes, list) or len(codes) != len(refs):
            raise Damaged(f"the inputs of {call.name} do not fit their types")
        return list(zip(refs, codes, strict=True))

    def _if(self, call: Node, depth: int) -> _Lowered:
        sides = [
            partial(self._body, call, call.attr(key), depth=depth)
            for key in ("else_branch", "then_branch")
        ]
        given = self._typed(call, "Tin", call.inputs[1:])
        return self._branches(call.name, call.input(0), given, call.controls, sides)

    def _case(self, call: Node, depth: int) -> _Lowered:
        """A chain of conditions. The last branch also takes an index that is out of range."""
        functions, given = call.attr("branches"), self._typed(call, "Tin", call.inputs[1:])
        if not (isinstance(functions, list) and 0 < len(functions) <= DEEPEST_CALL):
            raise Damaged(f"{call.name} has no branches, or too many")

        def chain(number: int, refs: list[Ref], after: list[str]) -> _Lowered:
            def own(refs: list[Ref], after: list[str]) -> _Lowered:
                return self._body(call, functions[number], refs[1:], after, depth)

            if number == len(functions) - 1:
                return own(refs, after)
            label = Node(self.graph.free_name(f"{call.name}/number"), "Const", [], list(after))
            value = AttrValue(tensor={"dtype": nodes.INT32, "int_val": [number]})
            label.attrs = {"dtype": type_attr(nodes.INT32), "value": value}
            pair = [refs[0], self.graph.add(label)]
            holds = self._add(f"{call.name}/Equal", "Equal", pair, [], nodes.INT32)
            typed = list(zip(refs, [nodes.INT32, *(code for _, code in given)], strict=True))
            return self._branches(call.name, holds, typed, after, [partial(chain, number + 1), own])

        return chain(0, [call.input(0), *call.inputs[1:]], call.controls)

    def _branches(
        self, name: str, condition: Ref, given: list[_Result], after: list[str], branches: Any
    ) -> _Lowered:
        """Adds both branches between Switch and Merge nodes, as TensorFlow 1 writes `tf.cond`."""
        switches = [
            self._add(f"{name}/Switch", "Switch", [ref, condition], after, code)
            for ref, code in [(condition, nodes.BOOL), *given]
        ]
        sides: tuple[list[_Result], ...] = [], []
        for side, key in enumerate(("else_branch", "then_branch")):
            gate, *arguments = (Ref(each.node, side) for each in switches)
            pivot = self._add(f"{name}/{key}", "Identity", [gate], [], nodes.BOOL)
            results, effects = branches[side](arguments, [pivot.node])
            for ref, code in [*results, (pivot, nodes.BOOL)]:
                end = self._add(f"{name}/result", "Identity", [ref], [pivot.node, *effects], code)
                sides[side].append((end, code))
        if len(sides[0]) != len(sides[1]):
            raise Damaged(f"the branches of {name} differ in the number of their results")
        *merged, (done, _) = (
            (self._add(f"{name}/Merge", "Merge", [a, b], [], code), code)
            for (a, code), (b, _) in zip(*sides, strict=True)
        )
        return merged, [] if merged else [done.node]

    def _while(self, call: Node, depth: int) -> _Lowered:
        """Adds the test and the body in a frame, as TensorFlow 1 writes `tf.while_loop`."""
        codes = [code for _, code in self._typed(call, "T", call.inputs)]

        def each(op: str, refs: list[Ref], *more: Ref, after: Any = ()) -> list[Ref]:
            if not 0 < len(refs) == len(codes):
                raise Damaged(f"the body of {call.name} does not fit its variables")
            pairs = zip(refs, codes, strict=True)
            return [self._add(f"{call.name}/{op}", op, [x, *more], after, t) for x, t in pairs]

        enters = each("Enter", call.inputs, after=call.controls)
        merges = each("Merge", enters)
        tests, effects = self._body(call, call.attr("cond"), merges, [merges[0].node], depth)
        goes_on = self._add(f"{call.name}/LoopCond", "LoopCond", [x for x, _ in tests], effects, 0)
        switches = each("Switch", merges, goes_on)
        inside = each("Identity", [Ref(x.node, 1) for x in switches])
        results, effects = self._body(call, call.attr("body"), inside, [inside[0].node], depth)
        nexts = each("NextIteration", [x for x, _ in results], after=[inside[0].node, *effects])
        for enter, merge, following in zip(enters, merges, nexts, strict=True):
            self.graph[enter.node].attrs["frame_name"] = AttrValue(s=call.name.encode())
            self.graph[merge.node].inputs.append(following)
        return list(zip(each("Exit", switches), codes, strict=True)), []

    def _body(
        self, call: Node, named: Any, arguments: list[Ref], after: list[str], depth: int
    ) -> _Lowered:
        """Adds the nodes of the function that is `named`, or else of the one that is the op."""
        function = self.library.get(getattr(named, "name", call.op))
        if function is None or len(function.signature.input_arg) != len(arguments):
            raise Damaged(f"the function that {call.name} calls is missing or takes other inputs")
        if depth > DEEPEST_CALL:
            raise Damaged(f"the function {function.signature.name} calls itself")
        supervisor.spend(supervisor.STEPS, 1 + len(function.node_def))
        bound = dict(getattr(named, "attr", call.attrs))
        given = dict(zip((x.name for x in function.signature.input_arg), arguments, strict=True))
        # Keras names its calls `PartitionedCall`, which as a scope would only lengthen names.
        scope, _, last = call.name.rpartition("/")
        scope = scope if "PartitionedCall" in last else call.name
        ops = {each.name: each.op for each in function.node_def}
        names = {name: self.graph.free_name(join_path(scope, name)) for name in ops}
        seen: dict[str, dict[str, int]] = {name: {} for name in ops}

        def parse(text: str) -> Ref:
            name, *rest = text.removeprefix("^").split(":")
            if name in given and not (rest and name in names):
                return Ref(given[name].node, CONTROL) if text.startswith("^") else given[name]
            if name not in names:
                raise Damaged(f"the function {function.signature.name} lacks {text!r}")
            if text.startswith("^"):
                return Ref(names[name], CONTROL)
            first = first_result(self._result_names(ops[name]), "".join(rest[:1]), seen[name])
            return Ref(names[name], first + Ref.parse(text).output)

        inner = set(names.values())
        for message in function.node_def:
            node = Node.of(message, parse)
            node.name = names[message.name]
            node.attrs = {k: bound.get(v.placeholder, v) for k, v in node.attrs.items()}
            if inner.isdisjoint(node.needs):
                node.controls += after
            self.graph.add(node)
            self.pending.append((node, depth + 1))
        results = []
        for x in function.signature.output_arg:
            code = x.type or getattr(bound.get(x.type_attr), "type", 0)
            results.append((parse(function.ret.get(x.name, "")), code))
        effects = [parse(f"^{name}").node for name in sorted(function.control_ret.values())]
        return results, effects

    def _result_names(self, op: str) -> list[str]:
        if op in self.library:
            return [each.name for each in self.library[op].signature.output_arg]
        return RESULT_NAMES.get(op, [])
