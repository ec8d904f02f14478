"""How faithfully each value must be computed, judged by all that is later done with it.

Rounding noise is harmless for as long as only continuous functions see it. A comparison, a floor
or a division by 0 + 1e-8 turns it into another result. So the operands of a kernel are exact,
with all that they are computed from, unless its record says that it is continuous.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir.blocks import Block, blocks_of
from torchtfutil.compat.ir.fx_nodes import arguments, calls, context_of
from torchtfutil.compat.ir.kernel import Continuity, kernel_of
from torchtfutil.compat.kernels import control_kernels, math_kernels, value_kernels
from torchtfutil.compat.kernels.autograd_kernels import custom_gradient
from torchtfutil.compat.passes.edits import REACH, Need, either_order, number

_ORDERINGS = (torch.lt, torch.le, torch.gt, torch.ge)


def mark(graph: fx.Graph, of_results: Need) -> None:
    """Notes each node's need, for `edits.need_of`."""
    analysis = _Analysis()
    needs = analysis.of_graph(graph, of_results)
    for node in graph.nodes:
        node.meta["need"] = max(needs[node], analysis.of_gradients)


class _Analysis:
    def __init__(self) -> None:
        #: The least need of every node. It rises if a custom gradient compares its argument.
        self.of_gradients = Need.CLOSE
        self._known: dict[tuple[Block, Need, bool], list[Need]] = {}
        self._in_gradient = False

    def of_graph(self, graph: fx.Graph, of_results: Need) -> dict[fx.Node, Need]:
        needs: dict[fx.Node, Need] = defaultdict(lambda: Need.CLOSE)
        needs[graph.output_node()] = of_results
        for node in reversed(graph.nodes):
            for operands, need in self._of_operands(node, needs[node]):
                for each in _nodes_in(operands):
                    needs[each] = max(needs[each], need)
        return needs

    def _of_inputs(self, block: Block, of_results: Need) -> list[Need]:
        key = block, of_results, self._in_gradient
        if key not in self._known:
            needs = self.of_graph(block.graph, of_results)
            self._known[key] = [needs[x] for x in block.graph.find_nodes(op="placeholder")[1:]]
        return self._known[key]

    def _of_operands(self, node: fx.Node, need: Need) -> list[tuple[Any, Need]]:
        args, blocks = arguments(node), list(blocks_of(node))
        if calls(node, value_kernels.size_of):
            return []
        if calls(node, custom_gradient):
            captured = self._of_captured(blocks[0], len(args[2]), need) if blocks else []
            return [(args[2], need), *zip(args[4], captured, strict=False)]
        if calls(node, control_kernels.cond, control_kernels.call_component):
            inputs = (self._of_inputs(block, need) for block in blocks)
            pairs = [pair for each in inputs for pair in zip(args[4:], each, strict=True)]
            return [(args[1], need), *pairs]
        if blocks and calls(node, *control_kernels.LOOPS):
            return self._of_loop(node, blocks, need)
        if blocks:
            while (more := max(max([need, *self._of_inputs(x, need)]) for x in blocks)) > need:
                need = more
            return [(args, need)]
        if node.op != "call_function" or self._is_kink(node) or _is_leaky_relu(node):
            return [(args, need)]
        record = kernel_of(node)
        if record.pole is not None:
            pole = args[record.pole]
            is_smooth = _is_norm(pole) or (calls(node, torch.pow) and _is_count(args[1]))
            return [(args, need), (pole, need if is_smooth else Need.EXACT)]
        if record.continuity >= Continuity.UNBOUNDED and not _truncates(node):
            return [(args, need)]
        # Assignments count as exact too, since any later call may compare the variable.
        is_bounded = record.continuity == Continuity.BOUNDED
        return [(args, max(need, Need.INFINITIES if is_bounded else Need.EXACT))]

    def _of_loop(self, node: fx.Node, blocks: list[Block], need: Need) -> list[tuple[Any, Need]]:
        """Its results are the next turn's inputs. A counter is exact whatever the others need."""
        args = arguments(node)
        captured = args[control_kernels.LOOPS[node.target].captured]
        given = blocks[0].graph.find_nodes(op="placeholder")[1:]
        count = len(given) - len(captured)
        carried = [index for index, x in enumerate(given[:count]) if not _is_whole(x)]
        while True:
            inputs = [*map(max, zip(*(self._of_inputs(x, need) for x in blocks), strict=True))]
            if (more := max((inputs[index] for index in carried), default=need)) <= need:
                break
            need = more
        node.meta["need_of_turns"] = need
        return [(args, need), *zip(captured, inputs[count:], strict=True)]

    def _of_captured(self, gradient: Block, outputs: int, need: Need) -> list[Need]:
        outer, self._in_gradient = self._in_gradient, True
        inputs = self._of_inputs(gradient, Need.CLOSE)
        self._in_gradient = outer
        if Need.EXACT in inputs[:outputs]:
            self.of_gradients = Need.EXACT
        return [max(need, each) for each in inputs[outputs:]]

    def _is_kink(self, node: fx.Node) -> bool:
        """Whether it is a test of a sign that only chooses a slope, as in a leaky ReLU."""
        if not calls(node, *_ORDERINGS):
            return False
        if not all(calls(user, torch.where) and user.args[0] is node for user in node.users):
            return False
        choices = [arguments(user)[1:] for user in node.users]
        for x, zero in either_order(*node.args):
            if number(zero) != 0:
                continue
            if self._in_gradient:  # a leaky ReLU's derivative, which jumps as torch's own does
                return all(_is_multiple(a, b) or _is_multiple(b, a) for a, b in choices)
            return all(_is_multiple(a, x) and _is_multiple(b, x) for a, b in choices)
        return False


def _nodes_in(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(value, found.append)
    return found


def _rearranges(value: Any) -> bool:
    return kernel_of(value).continuity == Continuity.REARRANGES


def _truncates(node: fx.Node) -> bool:
    return calls(node, value_kernels.cast) and not arguments(node)[2].is_floating_point


def _is_whole(node: fx.Node) -> bool:
    dtype = node.meta.get("dtype")  # a tensor array has none
    return dtype is not None and (dtype.is_integer or dtype.is_bool)


def _is_count(value: Any) -> bool:
    return isinstance(value, int | float) and value >= 1 and value % 1 == 0


def _is_multiple(value: Any, x: Any) -> bool:
    return value is x or (calls(value, torch.mul) and x in value.args)


def _is_leaky_relu(node: fx.Node) -> bool:
    pairs = either_order(*node.args) if calls(node, math_kernels.maximum) else ()
    return any(_is_multiple(*pair) for pair in pairs)


def _is_norm(value: Any) -> bool:
    """Whether it is a sum of squares, perhaps with a root and a floor.

    That is large beside the noise of its terms, unless all of them are 0. The kernels keep such
    zeros exact: see `winograd.suits_image` and `affine.merge`.
    """
    rising = (math_kernels.sqrt, torch.add, torch.mul, torch.div, math_kernels.maximum)
    for _ in range(REACH):
        if not (_rearranges(value) or calls(value, *rising)):
            break
        operands = [x for x in value.all_input_nodes if x is not context_of(value.graph)]
        varying = [x for x in operands if number(x) is None]
        is_negative = any((number(x) or 0) < 0 for x in value.args)
        if len(varying) != 1 or (is_negative and not _rearranges(value)):
            return False
        value = varying[0]
    return calls(value, torch.sum, math_kernels.mean) and _is_square(value.args[0])


def _is_square(value: Any) -> bool:
    if calls(value, torch.mul):
        return value.args[0] is value.args[1]
    return calls(value, torch.square) or (calls(value, torch.pow) and number(value.args[1]) == 2)
