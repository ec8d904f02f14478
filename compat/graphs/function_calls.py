"""Calls, and TensorFlow 2's conditions and loops, replaced by the nodes of their functions."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensorboard.compat.proto.attr_value_pb2 import AttrValue

from torchtfutil.base.names import join_path
from torchtfutil.compat.graphs import nodes
from torchtfutil.compat.graphs.node_tensors import constant_attrs
from torchtfutil.compat.graphs.nodes import CONTROL, Damaged, Graph, Node, Ref, type_attr
from torchtfutil.compat.graphs.result_names import RESULT_NAMES, first_result
from torchtfutil.compat.ir import supervisor

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_IFS = ("If", "StatelessIf")
_CASES = ("Case", "StatelessCase")
_WHILES = ("While", "StatelessWhile")
_MANY_WAYS = "_SwitchN"  # what freezing makes of a Case, with a Merge of as many inputs
_SIDES = ("else_branch", "then_branch")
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
        self._tests: dict[tuple[Ref, int], Ref] = {}  # shared by the switches of one index

    def run(self) -> None:
        while self.pending:
            node, depth = self.pending.popleft()
            if node.op in (*_IFS, *_CASES):
                self._replace(node, *self._branches(node, depth))
            elif node.op == _MANY_WAYS and isinstance(count := node.attr("num_outs"), int):
                self._halve_switch(node, max(count, 1))
            elif node.op == "Merge" and len(node.inputs) > 2:
                code = node.attr("T", 0)
                merged = self._merged(node.name, node.inputs, code, node.controls)
                self._replace(node, [(merged, code)], [])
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

    def _add(self, name: str, op: str, inputs: list[Ref], after: Sequence[str], code: int) -> Ref:
        attrs = {"T": type_attr(code)} if code else {}
        attrs |= {"N": AttrValue(i=2)} if op == "Merge" else {}
        return self.graph.add(Node(self.graph.free_name(name), op, inputs, list(after), attrs))

    def _typed(self, call: Node, key: str, refs: list[Ref]) -> list[_Result]:
        codes = call.attr(key, [])
        if not isinstance(codes, list) or len(codes) != len(refs):
            raise Damaged(f"the inputs of {call.name} do not fit their types")
        return list(zip(refs, codes, strict=True))

    def _branches(self, call: Node, depth: int) -> _Lowered:
        """Adds the branches between switches and Merge nodes, as TensorFlow 1 writes `tf.cond`."""
        op, kind, functions = "Switch", nodes.BOOL, [*map(call.attr, _SIDES)]
        if call.op in _CASES:
            op, kind, functions = _MANY_WAYS, nodes.INT32, call.attr("branches")
        if not (isinstance(functions, list) and functions):
            raise Damaged(f"{call.name} has no branches")
        name, choice = call.name, call.input(0)
        switches = [
            self._add(f"{name}/Switch", op, [ref, choice], call.controls, code)
            for ref, code in [(choice, kind), *self._typed(call, "Tin", call.inputs[1:])]
        ]
        for switch in switches if op == _MANY_WAYS else ():
            self._halve_switch(self.graph[switch.node], len(functions))
        sides: list[list[_Result]] = []
        for side, function in enumerate(functions):
            gate, *arguments = (Ref(each.node, side) for each in switches)
            label = _SIDES[side] if op == "Switch" else "branch"
            pivot = self._add(f"{name}/{label}", "Identity", [gate], [], kind)
            results, effects = self._body(call, function, arguments, [pivot.node], depth)
            after = [pivot.node, *effects]
            ends = [*results, (pivot, kind)]
            sides.append(
                [(self._add(f"{name}/result", "Identity", [x], after, t), t) for x, t in ends]
            )
        if len(set(map(len, sides))) > 1:
            raise Damaged(f"the branches of {name} differ in the number of their results")
        *merged, (done, _) = (
            (self._merged(f"{name}/Merge", [ref for ref, _ in each], each[0][1]), each[0][1])
            for each in zip(*sides, strict=True)
        )
        return merged, [] if merged else [done.node]

    def _halve_switch(self, switch: Node, count: int) -> None:
        """Makes it a tree of two-way switches. The last way also takes an index out of range."""
        name, index, code = switch.name, switch.input(1), switch.attr("T", 0)

        def is_past(middle: int) -> Ref:
            if (index, middle) not in self._tests:
                x = self._add(f"{name}/index", "Identity", [index], [], nodes.INT32)
                tests = [
                    self._add(f"{name}/{op}", op, [x, self._number(x, n)], [], nodes.INT32)
                    for op, n in (("Less", 0), ("GreaterEqual", middle))
                ]
                self._tests[index, middle] = self._add(f"{name}/Or", "LogicalOr", tests, [], 0)
            return self._tests[index, middle]

        def ways(x: Ref, first: int, count: int) -> list[Ref]:
            if not (half := count // 2):
                return [x]
            y = self._add(name, "Switch", [x, is_past(first + half)], switch.controls, code)
            return ways(y, first, half) + ways(Ref(y.node, 1), first + half, count - half)

        self._replace(switch, [(x, code) for x in ways(switch.input(0), 0, count)], [])

    def _merged(self, name: str, refs: list[Ref], code: int, after: Sequence[str] = ()) -> Ref:
        """The tree of Merge nodes that matches that of `_halve_switch`."""
        if not (half := len(refs) // 2):
            return refs[0]
        parts = [self._merged(name, each, code, after) for each in (refs[:half], refs[half:])]
        return self._add(name, "Merge", parts, after, code)

    def _number(self, anchor: Ref, value: int) -> Ref:
        """A constant in the branch or the loop that `anchor` is in."""
        attrs = constant_attrs(np.array(value, np.int32), nodes.INT32)
        name = self.graph.free_name(f"{anchor.node}/number")
        return self.graph.add(Node(name, "Const", [], [anchor.node], attrs))

    def _while(self, call: Node, depth: int) -> _Lowered:
        """Adds the test and the body in a frame, as TensorFlow 1 writes `tf.while_loop`."""
        codes = [code for _, code in self._typed(call, "T", call.inputs)]

        def each(op: str, refs: list[Ref], *more: Ref, after: Sequence[str] = ()) -> list[Ref]:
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
