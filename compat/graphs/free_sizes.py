"""Nodes that hold sizes of the saved input, rewritten for an input of another shape.

A constant does not say how it was worked out. It follows the data where the plausible readings
agree, and otherwise its node refuses a size other than the saved one.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from torchtfutil.base.errors import Error
from torchtfutil.compat.graphs import nodes
from torchtfutil.compat.graphs.forward_pass import WEIGHTED
from torchtfutil.compat.graphs.loop_frames import find_loops
from torchtfutil.compat.graphs.nodes import Graph, Node, Ref
from torchtfutil.compat.graphs.shape_survey import survey
from torchtfutil.compat.graphs.size_nodes import Operand, Size, follow, pin
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.shapes import Dims, Shape
from torchtfutil.compat.ops.convolution import Layout
from torchtfutil.compat.trace import Tensor
from torchtfutil.compat.trace.conversion import python_sizes

_TRANSPOSED = ("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
_RESIZES = (
    *("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor", "ResizeArea"),
    *("FusedResizeAndPadConv2D", "ScaleAndTranslate"),
)
_POOLS = ("AvgPool", "MaxPool", "AvgPool3D", "MaxPool3D", "MaxPoolWithArgmax")
_WINDOWS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Pad", "MirrorPad", *_POOLS)
_FOURIER = [f"{way}RFFT{rank}" for way in ("", "I") for rank in ("", "2D", "3D")]
#: By op, the input whose rows it puts in a tensor array.
_UNSTACKS = {"TensorListFromTensor": 0, "TensorArrayScatterV3": 2}
_ORDERINGS = ("Less", "LessEqual", "Greater", "GreaterEqual")
_VARYING = (*nodes.SIZES, *nodes.VARIABLES, "Placeholder", "PlaceholderWithDefault")
_Group = tuple[range, range]  # axes of a reshape's input, and those of its result that hold them


class Freeing:
    """`saved` has the shapes that the inputs with a new one had, or None where that is unknown."""

    def __init__(self, graph: Graph, ends: Sequence[Ref], saved: Mapping[str, Shape]) -> None:
        self.graph, self.is_known = graph, None not in saved.values()
        self.seen = survey(graph, ends, {n: s for n, s in saved.items() if s is not None})
        #: By reshape, each run of axes that it makes into one.
        self.merges: dict[str, list[Size]] = {}
        rules = {
            **dict.fromkeys(_TRANSPOSED, self._transposed),
            **dict.fromkeys(_RESIZES, self._resize),
            **dict.fromkeys(_POOLS, self._pool),
            **dict.fromkeys(("Slice", "StridedSlice"), self._slice),
            **dict.fromkeys(("Gather", "GatherV2"), self._gather),
            **dict.fromkeys(_UNSTACKS, self._unstack),
            **dict.fromkeys(_FOURIER, self._fourier),
            "Reshape": self._reshape,
            "ScatterNd": self._scatter,
        }
        layers = [name for name, node in graph.items() if WEIGHTED.search(node.op)]
        self.feed_layers = {node.name for node in graph.ordered(layers)}
        self.in_loops = find_loops(graph).around
        #: The constants that loops compare their counters with.
        self.bounds = {
            value
            for node in map(graph.__getitem__, self.in_loops)
            if node.op in _ORDERINGS and self._is_seen(node)
            for x in (self._operand(node, 0), self._operand(node, 1))
            if x.saved.dtype.is_integer and x.saved.rank == 0
            for value in self._constants(x)
            if value
        }
        affected = set(saved)
        for node in list(graph.ordered(ref.node for ref in ends)):
            # A loop's Merge comes after the nodes that use it.
            if any(ref.node in affected or graph[ref.node].op == "Merge" for ref in node.inputs):
                affected.add(node.name)
                if node.op in rules and self._is_seen(node):
                    rules[node.op](node)
                elif node.op in _RESIZES and self._is_constant(node.input(1)):
                    self._refuse(node)

    def _transposed(self, node: Node) -> None:
        sizes, w, x = (self._operand(node, place) for place in range(3))
        layout, values = _layout(x), self._constants(sizes)
        axes = layout.reorder(range(x.saved.rank))[2:]
        places = range(2) if len(values) == 2 else axes
        readings = {0: [Size(x, [0])]} if len(values) > 2 and values[0] else {}
        strides, gaps = (layout.spatial(node.attr(name)) for name in ("strides", "dilations"))
        explicit, is_same = node.attr("explicit_paddings"), node.attr("padding") == "SAME"
        for index, (place, axis, stride) in enumerate(zip(places, axes, strides, strict=True)):
            if not (size := values[place]) or not (taps := w.saved.dims[index]):
                continue
            # The least size that gives one step, and the size that layers choose for it.
            least = 1 if is_same else (taps - 1) * gaps[index] + 1
            least -= sum(explicit[2 * axis : 2 * axis + 2]) if explicit else 0
            usual = {stride} if is_same else {least, max(least, stride)}
            first = least + (size - least) % stride
            readings[place] = [Size(x, [axis], stride, first - stride)]
            if first not in usual:  # it may have been chosen to restore an earlier size
                earlier = self._earlier(x, index, size)
                if earlier is None or x.saved.dims[axis] is None:
                    del readings[place]  # the op then takes only the saved size
                else:
                    readings[place] += earlier
        follow(self.graph, sizes, readings)

    def _resize(self, node: Node) -> None:
        x, sizes = self._operand(node, 0), self._operand(node, 1)
        values, area = self._constants(sizes), x.saved.dims[1:3]
        if any(values) and None in area and not self.is_known:
            self._refuse(node)
        pairs = [(i, new, old) for i, new in enumerate(values) if new and (old := area[i])]
        if self._prepares(node):  # for a fixed size, unless it looks like a factor such as 3/2
            ratios = {Fraction(new, old) for _, new, old in pairs}
            low, high = sorted(max(ratios, default=1).as_integer_ratio())
            if len(ratios) == 1 and (low == 1 < high or (low, high) == (2, 3)):
                pin(self.graph, x, [index + 1 for index, _, _ in pairs])
            return
        readings = {}
        for index, new, old in pairs:
            earlier = self._earlier(x, index, new)
            scaled = [Size(x, [index + 1], new // old)] if new % old == 0 and old > 1 else []
            has_own_scale = node.op == "ScaleAndTranslate"
            if earlier is not None and (scaled or (earlier and not has_own_scale)):
                readings[index] = scaled + earlier
            else:
                pin(self.graph, x, [index + 1])
        follow(self.graph, sizes, readings)

    def _pool(self, node: Node) -> None:
        """A window over the whole picture may be meant to grow with it, or may not."""
        x, window = self._operand(node, 0), node.attr("ksize")
        axes = _layout(x).reorder(range(x.saved.rank))[2:]
        if len(window) == x.saved.rank and all(window[i] == x.saved.dims[i] for i in axes):
            pin(self.graph, x, [axis for axis in axes if window[axis] > 1])

    def _slice(self, node: Node) -> None:
        """An end that is counted from the start may stand for one near the other edge."""
        x = self._operand(node, 0)
        starts, ends = (self._constants(self._operand(node, place)) for place in (1, 2))

        def is_masked(place: int, *masks: str) -> bool:
            return any(node.attr(f"{mask}_mask", 0) >> place & 1 for mask in masks)

        places = [place for place in range(len(ends)) if not is_masked(place, "new_axis")]
        axis, axes = 0, []
        for place in places:
            if is_masked(place, "ellipsis"):
                axis += x.saved.rank - len(places) + 1
                continue
            start = 0 if is_masked(place, "begin") else starts[place]
            end = 0 if is_masked(place, "end", "shrink_axis") else ends[place] or 0
            size = x.saved.dims[axis]
            if 1 < end < 2**31 - 1 or end == size or self._may_come_from(start, size):
                axes.append(axis)
            axis += 1
        if not _may_be_a_shape(x):
            pin(self.graph, x, axes)

    def _gather(self, node: Node) -> None:
        x, places = self._operand(node, 0), self._operand(node, 1)
        (axis,) = self._constants(self._operand(node, 2)) if node.op == "GatherV2" else [0]
        if axis is None or _may_be_a_shape(x):
            return
        last, size = None, x.saved.dims[axis]
        if (known := places.saved.constant) is not None and self._is_constant(places.ref):
            last = int(known.max()) if known.numel() else 0
        elif node.name not in self.in_loops and self._is_constant(places.ref):
            last = size  # they are too many to be worked out
        if self._may_come_from(last, size):
            pin(self.graph, x, [axis % x.saved.rank])

    def _unstack(self, node: Node) -> None:
        x = self._operand(node, _UNSTACKS[node.op])
        if self._may_come_from(None, x.saved.dims[0]):
            pin(self.graph, x, [0])

    def _may_come_from(self, place: int | None, size: int | None) -> bool:
        """Whether a place may have been worked out from its axis's size. None is one that varies.

        That goes for a place in the far half, and for a loop that takes about that many turns.
        """
        if place is None:
            return size is not None and not self.bounds.isdisjoint([size - 1, size])
        return size is not None and place > 1 and 2 * place >= size

    def _fourier(self, node: Node) -> None:
        x, lengths = self._operand(node, 0), self._constants(self._operand(node, 1))
        first = x.saved.rank - len(lengths)
        pin(self.graph, x, [axis for axis, length in enumerate(lengths, first) if length])

    def _scatter(self, node: Node) -> None:
        if any(self._constants(self._operand(node, 2))):
            x = self._operand(node, 1)
            pin(self.graph, x, range(x.saved.rank))

    def _reshape(self, node: Node) -> None:
        x, sizes = self._operand(node, 0), self._operand(node, 1)
        values, result = self._constants(sizes), self.seen[node.name].results[0].dims
        if x.saved.sizes is not None or x.saved.constant is not None or len(values) != len(result):
            return
        target = tuple(None if v == -1 else n for v, n in zip(values, result, strict=True))
        values = [None if value == -1 else value for value in values]
        groups, readings = _groups(x.saved.dims, target), {}
        if len(groups) > 1 and groups[-1] == (range(0), range(1)):
            # A batch of one leaves no trace in a product, so a new first axis may undo a merge.
            old, new = groups[-2]
            if self._merges_into(x, old):
                groups[-2:] = [(old, range(new.stop))]
        for old, new in groups:
            fixed = [i for i in new if values[i] and (values[i] != 1 or len(new) == 1)]
            if len(new) == 1 and len(old) > 1:
                self.merges.setdefault(node.name, []).append(Size(x, old))
            if len(new) == 1 and fixed and old:
                readings[new[0]] = [Size(x, old)]
            elif fixed and old:
                is_batch = old[0] == 0 and target[new[0]] is None  # as in [-1, frames, ...]
                readings |= self._split(x, old, new, {i: values[i] for i in fixed}, is_batch)
            elif not new:
                pin(self.graph, x, old)
        # A -1 beside the batch may be there to take it, as in [-1, 4, ...] or [1, -1, ...].
        first = next((place for place in readings if [*readings[place][0].axes] == [0]), None)
        if first in (0, 1) and x.saved.rank > 3 and target[1 - first : 2 - first] == (None,):
            taken = next(len(old) for old, new in groups if 1 - first in new)
            if not taken:
                del readings[first]
            elif taken == 1 == values[0]:
                pin(self.graph, x, [0])
        follow(self.graph, sizes, readings)

    def _merges_into(self, x: Operand, axes: range) -> list[Size]:
        """The earlier merges that may have made these axes."""
        count = _count(x.saved.dims, axes)
        merges = [size for node in self._reached(x.ref) for size in self.merges.get(node.name, ())]
        return [size for size in merges if _count(size.of.saved.dims, size.axes) == count]

    def _split(
        self, x: Operand, old: range, new: range, fixed: dict[int, Any], is_batch: bool
    ) -> dict[int, list[Size]]:
        """Several axes can follow only those that an earlier reshape has made into one."""
        merges, places, values = self._merges_into(x, old), list(fixed), list(fixed.values())
        for merged, axes, *_ in merges[::-1]:
            last = axes[-len(values) :]
            is_undone = [merged.saved.dims[axis] for axis in last] == values
            if is_undone and places == [*new[-len(places) :]] and self._are_together(merged, x):
                return {place: [Size(merged, [i])] for place, i in zip(places, last, strict=True)}
        if not self.is_known and None in x.saved.dims[max(old[0], 1) : old.stop]:
            self._refuse(x.node)
        for merged, axes, *_ in merges:
            pin(self.graph, merged, axes)
        pin(self.graph, x, old[is_batch:])
        return {}

    def _earlier(self, x: Operand, index: int, size: int) -> list[Size] | None:
        """The first picture ahead of `x` with this height or width. None if it is out of reach."""
        for node in self._reached(x.ref):
            if node.op in _WINDOWS and self._is_seen(node):
                if (y := self._operand(node, 0)).saved.rank != x.saved.rank:
                    continue
                axis = _layout(x if "Pad" in node.op else y).reorder(range(y.saved.rank))[2 + index]
                if y.saved.dims[axis] == size:
                    return [Size(y, [axis])] if self._are_together(y, x) else None
        return []

    def _prepares(self, node: Node) -> bool:
        """Whether it comes ahead of the network's layers."""
        is_first = not any(WEIGHTED.search(each.op) for each in self._reached(node.input(0)))
        return is_first and node.name in self.feed_layers

    def _refuse(self, node: Node) -> None:
        if node.op == "Reshape" or not self._prepares(node):
            raise Error(
                f"{node.name} ({node.op}) holds a constant size, and the graph does not say "
                "what size it had before, so it cannot follow another. Give the inputs the sizes "
                "that the graph was built for, or choose inputs that it has shapes for."
            )

    def _is_seen(self, node: Node) -> bool:
        if (found := self.seen.get(node.name)) is None:
            return False
        tensors = (x for x in found.inputs + found.results if isinstance(x, Tensor))
        return all(x.static_shape is not None for x in tensors)

    def _operand(self, node: Node, place: int) -> Operand:
        return Operand(node, place, self.seen[node.name].inputs[place])

    def _are_together(self, a: Operand, b: Operand) -> bool:
        return self.seen[a.node.name].place is self.seen[b.node.name].place

    def _reached(self, ref: Ref, stops: Sequence[str] = nodes.SIZES) -> Iterator[Node]:
        def needs(node: Node) -> list[str]:
            supervisor.spend(supervisor.STEPS)
            return [] if node.op in stops else [self.graph.origin(x).node for x in node.inputs]

        return self.graph.ordered([self.graph.origin(ref).node], needs)

    def _is_constant(self, ref: Ref) -> bool:
        return not any(node.op in _VARYING for node in self._reached(ref, _VARYING))

    def _constants(self, sizes: Operand) -> list[int | None]:
        """A list of sizes, with None for those that are computed from a shape or an input."""
        node = self.graph[self.graph.source(sizes.ref).node]
        if sizes.saved.rank == 1 and node.op in ("Pack", "ConcatV2") and self._is_seen(node):
            count = len(node.inputs) - (node.op == "ConcatV2")
            return [
                n for place in range(count) for n in self._constants(self._operand(node, place))
            ]
        values: Any = python_sizes(sizes.saved) if self._is_constant(sizes.ref) else None
        return list(values or [None] * (_count(sizes.saved.dims, range(sizes.saved.rank)) or 0))


def _layout(x: Operand) -> Layout:
    return Layout(x.node.attr("data_format"), x.saved.rank - 2)


def _may_be_a_shape(x: Operand) -> bool:
    return x.saved.rank <= 1 and x.saved.dtype.is_integer


def _count(dims: Dims, axes: Sequence[int]) -> int | None:
    sizes: Any = [dims[axis] for axis in axes]
    return None if None in sizes else math.prod(sizes)


def _groups(old: Dims, new: Dims) -> list[_Group]:
    """The shortest runs of axes that hold the same elements. One run takes all unknown sizes."""
    pairs = zip(old, new, strict=False)
    start = len(list(itertools.takewhile(lambda pair: pair[0] and pair[0] == pair[1], pairs)))
    groups = [(range(axis, axis + 1),) * 2 for axis in range(start)]
    i, j = len(old), len(new)
    while (i, j) != (start, start):
        cuts = [
            (a, b)
            for a, b in itertools.product(range(i, start - 1, -1), range(j, start - 1, -1))
            if (a, b) != (i, j) and (_count(old, range(a, i)) or -1) == _count(new, range(b, j))
        ]
        is_open = None in (*old[start:i][-1:], *new[start:j][-1:])
        a, b = (start, start) if is_open or not cuts else cuts[0]
        a, b = (i - 1, j - 1) if (i - 1, j - 1) in cuts else (a, b)
        groups.append((range(a, i), range(b, j)))
        i, j = a, b
    return groups
