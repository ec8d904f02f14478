"""Many small dense layers on the rows of one tensor, as one batched product.

Its result is `[N, layers, width]`, and each layer becomes a row of that. So the layers that follow
them can be batched in turn. Narrow layers are padded with zeros.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torchtfutil.compat.ir.blocks import Constant
from torchtfutil.compat.ir.fx_nodes import (
    arguments,
    attribute_of,
    calls,
    context_of,
    dims,
    needed_for,
)
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.kernels import value_kernels
from torchtfutil.compat.passes import edits, unit_axes
from torchtfutil.compat.passes.edits import Need, insert
from torchtfutil.compat.passes.folds import is_fixed

#: With fewer, stacking and splitting would take as many calls as they save.
MIN_LAYERS = 4
#: How many times as many weights as the layers have their padded stack may hold.
MAX_PADDING = 2
_MOST_ROUNDS = 4
_ALL = slice(None)


class _Layer(NamedTuple):
    node: fx.Node
    row: int | None  # of the source, or `None` if it takes the whole of a matrix
    w: fx.Node
    bias: fx.Node | None

    @property
    def size(self) -> Any:
        return dims(self.w)


def batch(graph: fx.Graph) -> None:
    """For a graph whose fixed values will be folded."""
    stacks: list[fx.Node] = []
    for _ in range(_MOST_ROUNDS):
        groups = _siblings(graph)
        batches: list[Any] = [
            (*key, each) for key, layers in groups.items() for each in _alike(layers)
        ]
        if not batches:
            break
        _put_fixed_values_first(graph)
        # A source may itself be one of the layers, so the last go first.
        for source, steps, layers in sorted(batches, key=lambda each: each[0], reverse=True):
            stacks.append(_with_common_steps(_stack(source, steps, layers)))
    for stack in stacks:
        _split(stack)


def _step_of(node: Any) -> tuple[Any, ...] | None:
    """The function and its numbers, if it is a function of each element of one tensor."""
    is_unary = isinstance(node, fx.Node) and node.all_input_nodes == list(node.args[:1])
    if not (is_unary and kernel_of(node).pointwise and edits.is_single(node)):
        return None
    is_plain = all(isinstance(each, int | float) for each in node.args[1:])
    return (node.target, *node.args[1:]) if is_plain else None


def _row_of(node: fx.Node) -> int | None:
    """Its index along the middle axis of the tensor that it is cut from."""
    source, key = arguments(node) if calls(node, operator.getitem) else (None, ())
    if len(dims(source)) != 3 or not all(dims(source)[1:]) or not isinstance(key, tuple):
        return None
    is_whole = key[:1] == (_ALL,) and key[2:] in ((), (_ALL,), (slice(*dims(node)[-1:] or [0]),))
    is_row = is_whole and len(key) > 1 and type(key[1]) is int
    return key[1] % (dims(source)[1] or 1) if is_row else None


def _siblings(graph: fx.Graph) -> dict[Any, list[_Layer]]:
    """The dense layers, by the tensor that they read and the element-wise steps in between."""
    groups, from_images = defaultdict(list), set[fx.Node]()
    taken = defaultdict[Any, set[Any]](set)
    for node in graph.nodes:
        # A matrix made from an image may have a row for each pixel. A batch of such layers would
        # hold all their results at once.
        is_image = len(dims(node)) > 3 and not is_fixed(node)
        is_from_image = is_image or not from_images.isdisjoint(node.all_input_nodes)
        if is_from_image and not calls(node, value_kernels.size_of):
            from_images.add(node)
        if not calls(node, torch.matmul, torch.addmm) or edits.need_of(node) > Need.EXACT:
            continue
        *bias, x, w = arguments(node)
        is_dense = len(dims(x)) == len(dims(w)) == 2 and all(dims(w)) and edits.is_single(node)
        if not (is_dense and all(map(is_fixed, (w, *bias)))) or is_fixed(x) or x in from_images:
            continue
        steps, source = list[Any](), x
        while len(source.users) == 1 and (step := _step_of(source)):
            steps, source = [step, *steps], arguments(source)[0]
        row = _row_of(source)
        key = (x, ()) if row is None else (source.args[0], tuple(steps))
        # The steps of a recurrent layer share their weights, and a stack would copy them for each.
        if taken[key].isdisjoint(weights := _stored_weights(w)):
            taken[key] |= weights
            groups[key].append(_Layer(node, row, w, *(bias or [None])))
    return groups


def _stored_weights(w: fx.Node) -> set[Any]:
    """The names of the variables, and the constants, that it is made from. Gains do not count."""
    large = [x for x in needed_for([w], with_controls=False) if len(dims(x)) > 1]
    variables = {x.args[1:] for x in large if calls(x, value_kernels.read_variable)}
    return variables | {attribute_of(x.args[1]) for x in large if calls(x, value_kernels.constant)}


def _alike(layers: list[_Layer]) -> Iterator[list[_Layer]]:
    """Groups that need little padding, each in the graph's order."""
    rest = sorted(layers, key=lambda layer: -math.prod(layer.size))
    while len(rest) >= MIN_LAYERS:
        count = inputs = outputs = weights = 0
        for number, layer in enumerate(rest, 1):
            inputs, outputs = map(max, (inputs, outputs), layer.size)
            weights += math.prod(layer.size)
            count = number if number * inputs * outputs <= MAX_PADDING * weights else count
        if count >= MIN_LAYERS:
            yield sorted(rest[:count], key=lambda layer: layer.node)
        del rest[:count]


def _put_fixed_values_first(graph: fx.Graph) -> None:
    last = graph.find_nodes(op="placeholder")[-1]
    for node in [x for x in graph.nodes if x.op != "placeholder" and is_fixed(x)]:
        if node is not last.next:
            last.append(node)
        last = node


def _stack(source: fx.Node, steps: Sequence[Any], layers: list[_Layer]) -> fx.Node:
    place, count, samples = layers[0].node, len(layers), dims(source)[0]
    inputs, outputs = map(max, zip(*(layer.size for layer in layers), strict=True))

    def constant(values: list[Any], dtype: torch.dtype) -> fx.Node:
        held = Constant(torch.tensor(values, dtype=dtype, device="cpu"), dtype)
        return insert(place, value_kernels.constant, context_of(place.graph), held, shape=None)

    def step(function: Any, *args: Any) -> fx.Node:
        return insert(place, function, *args, shape=(samples, count, inputs))

    x, rows = source, [layer.row for layer in layers]
    if len(dims(source)) == 3:
        if rows != list(range(dims(source)[1] or 0)):
            x = step(torch.index_select, x, 1, constant(rows, torch.int64))
        if inputs != dims(source)[2]:
            x = step(torch.narrow, x, 2, 0, inputs)
        for function, *numbers in steps:
            x = step(function, x, *numbers)
    if any(layer.size[0] < inputs for layer in layers):  # 0 times an infinity there would be NaN
        padding = [[column >= layer.size[0] for column in range(inputs)] for layer in layers]
        x = step(torch.masked_fill, x, constant(padding, torch.bool), 0)
    pairs = [(layer.w, layer.bias) for layer in layers]
    weights = insert(place, _stacked_weights, pairs, inputs, outputs, shape=None)
    stack = insert(place, _products, x, weights, shape=(samples, count, outputs))
    for index, layer in enumerate(layers):
        key = _ALL, index, slice(layer.size[1])
        layer.node.replace_all_uses_with(insert(layer.node, operator.getitem, stack, key))
    edits.erase_unused(layer.node for layer in layers)
    return stack


def _stacked_weights(pairs: Sequence[Any], inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    weights = [F.pad(w, (0, outputs - w.shape[1], 0, inputs - len(w))) for w, _ in pairs]
    biases = [w.new_zeros(1, w.shape[1]) + (0 if b is None else b) for w, b in pairs]
    biases = [F.pad(b, (0, outputs - b.shape[1])) for b in biases]
    return torch.stack(weights), torch.stack(biases)


def _products(x: Tensor, stacked: tuple[Tensor, Tensor]) -> Tensor:
    w, biases = stacked
    x = x.expand(len(w), -1, -1) if x.ndim == 2 else x.transpose(0, 1)
    return torch.baddbmm(biases, x, w).transpose(0, 1)


def _with_common_steps(stack: fx.Node) -> fx.Node:
    """What is next done to each of its rows is done to the stack."""
    while True:
        rows = list(stack.users)
        users = [user for row in rows for user in row.users]
        steps = set(map(_step_of, users))
        if len(users) != len(rows) or len(steps) != 1 or not (step := steps.pop()):
            return stack
        stack = insert(stack.next, step[0], stack, *step[1:], shape=dims(stack))
        stack.meta["dtype"] = users[0].meta["dtype"]
        for user in users:
            key = arguments(arguments(user)[0])[1]
            user.replace_all_uses_with(insert(user, operator.getitem, stack, key))
        edits.erase_unused(users)


def _split(stack: fx.Node) -> None:
    """Cuts all rows that are wanted in one form with one call."""
    forms: dict[Any, dict[int, list[fx.Node]]] = defaultdict(lambda: defaultdict(list))
    for row in stack.users:
        if (index := _row_of(row)) is None:
            continue
        views = [x for x in row.users if unit_axes.is_view(x) and dims(x)[0] == dims(row)[0]]
        for each in views if len(views) == len(row.users) else [row, *views]:
            sizes = dims(each)[1:]
            axis = 1 + next((at for at, size in enumerate(sizes) if size != 1), 0)
            if sizes:
                forms[len(dims(each)), axis][index].append(each)
    count, width = dims(stack)[1:]
    for (rank, axis), wanted in sorted(forms.items(), reverse=True):
        if len(wanted) < MIN_LAYERS or not (count and width):
            continue
        kept = [dims(wanted[at][0])[axis] or 0 if at in wanted else 0 for at in range(count)]
        widths = [size for each in kept for size in (each, width - each) if size]
        shape = [count * width if at == axis else 1 for at in range(1, rank)]
        parts = insert(stack.next, _parts, stack, shape, widths, axis, shape=None)
        place = 0
        for index, size in enumerate(kept):
            for each in wanted.get(index, ()):
                each.replace_all_uses_with(insert(each, operator.getitem, parts, place))
                edits.erase_unused([each])
            place += bool(size) + (size < width)


def _parts(stack: Tensor, shape: Sequence[int], sizes: Sequence[int], axis: int) -> Any:
    return stack.reshape(len(stack), *shape).split_with_sizes(sizes, axis)
