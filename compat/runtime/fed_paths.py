"""A run that feeds a tensor through which `tf.gradients` goes."""

import operator
from collections.abc import Sequence

from torch import fx

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.blocks import Block, accessed, blocks_of
from torchtfutil.compat.ir.fx_nodes import arguments, calls, needed_for, pruned_copy
from torchtfutil.compat.kernels import autograd_kernels, math_kernels, value_kernels
from torchtfutil.compat.trace.block_builder import BlockBuilder

#: Their gradients need only their operands. That of a `Tanh`, say, would use the fed result.
_PASSABLE = frozenset(
    """Identity PlaceholderWithDefault Add AddV2 AddN Sub Mul Neg Square BiasAdd MatMul
    BatchMatMulV2 Conv2D Conv2DBackpropInput Conv3D Reshape Transpose ExpandDims Squeeze ConcatV2
    Pack Tile StridedSlice GatherV2 Cast Sum Mean""".split()  # noqa: SIM905
)


def extract(
    builder: BlockBuilder, fetches: Sequence[fx.Node], feeds: Sequence[fx.Node], cut: set[fx.Node]
) -> Block:
    """As `builder.extract`. Those of `feeds` that are in `cut` lie on a gradient's path.

    As in TensorFlow, the ops after such a feed use the fed value, and a gradient that is needed
    goes on through the op that would have computed it.
    """
    given = {builder.context, *feeds} - cut
    unfed = [x for x in needed_for(fetches, given) if x.op == "placeholder"]
    inputs = [*(x for x in feeds if x not in cut), *unfed]
    graph, copies = builder.copy(fetches, inputs)
    origins = _drop_unused_gradients(graph)
    fed = {x: copies[x] for x in inputs}
    for original in sorted(cut):
        with graph.inserting_after(graph.find_nodes(op="placeholder")[0]):
            fed[original] = graph.placeholder("fed")
        fed[original].meta = {**original.meta, "after": ()}
        if (node := copies.get(original)) is None:
            continue
        if origins is None or _follows(node, origins):
            _pass_through(node, fed[original])
        else:
            node.replace_all_uses_with(fed[original])
            for each in graph.nodes:
                each.meta["after"] = [x for x in each.meta.get("after", ()) if x is not node]
    return Block(pruned_copy(arguments(graph.output_node())[0], [fed[x] for x in feeds])[0])


def _drop_unused_gradients(graph: fx.Graph) -> set[fx.Node] | None:
    """Returns what the others are taken by, or `None` if a branch or a loop takes some too."""
    origins = set[fx.Node]()
    for node in graph.find_nodes(op="call_function", target=autograd_kernels.gradients):
        ys, seeds, xs, gates = arguments(node)
        users = [x for x in node.users if calls(x, operator.getitem)]
        kept = [xs[arguments(x)[1]] for x in users]
        for index, user in enumerate(users):
            user.update_arg(1, index)
        node.args = ys, seeds, kept, gates
        origins.update(kept)
    is_nested = any(each.watched is not None for x in graph.nodes for each in blocks_of(x))
    return None if is_nested else origins


def _follows(node: fx.Node, origins: set[fx.Node]) -> bool:
    watched = {arguments(x)[1:] for x in origins if calls(x, value_kernels.watched_variable)}
    return any(
        each in origins or watched & accessed(each, value_kernels.read_variable, "reads")
        for each in needed_for([node])
    )


def _pass_through(node: fx.Node, fed: fx.Node) -> None:
    if (kind := node.meta.get("type", node.meta.get("op"))) not in _PASSABLE:
        supervisor.unsupported(f"a gradient through a fed {kind} ({node.meta['path']})")
    with node.graph.inserting_after(node):
        joined = node.graph.call_function(math_kernels.pass_through)
    joined.meta = {**node.meta, "op": "Identity", "after": ()}
    node.replace_all_uses_with(joined)
    joined.args = node, fed
