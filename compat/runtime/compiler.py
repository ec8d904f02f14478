"""`compile`: from a part of a traced graph to something that runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from torchtfutil.base.host_copies import MAX_ELEMENTS
from torchtfutil.compat.ir.blocks import (
    Block,
    Context,
    VariableName,
    accessed,
    blocks_of,
    nodes_within,
)
from torchtfutil.compat.ir.fx_nodes import needed_for
from torchtfutil.compat.kernels import autograd_kernels
from torchtfutil.compat.kernels.value_kernels import read_variable
from torchtfutil.compat.runtime import fed_paths, fed_sizes, plans, run_order
from torchtfutil.compat.trace.tensor import Tensor
from torchtfutil.compat.trace.tracer import Trace


@dataclass(frozen=True)
class Executable:
    """Takes a value for each feed, and gives a tuple with one for each fetch."""

    #: The pruned copy. Calling it directly runs each operation as it was traced.
    block: Block
    may_repeat: bool = True

    def __call__(self, context: Context, *values: Any) -> tuple[Any, ...]:
        """The passes run at the first call of each kind, and their result is kept."""
        return plans.run(self.block, context, *values, may_repeat=self.may_repeat)


def compile(
    trace: Trace, fetches: Sequence[Tensor], feeds: Sequence[Tensor] = (), prune: bool = True
) -> Executable:
    """What TensorFlow would run for these fetches and feeds. The graph can go on growing.

    A computed tensor can be fed too, and what only it needs is then left out.
    """
    fed = [trace.block.local(x.node) for x in feeds if x.node is not None]
    if len(set(fed)) < len(feeds):
        raise ValueError("a feed must be an input or a computed tensor, and be given once")
    results = [trace.node_of(y) for y in fetches]
    calls = (node for node in trace.block.graph.nodes if node.op == "call_function")
    return Executable(trace.block.extract(results, fed, () if prune else calls))


@dataclass(frozen=True)
class Run:
    """What one `Session.run` of a program does."""

    block: Block
    writes: set[VariableName]
    copied: set[VariableName]  # for `Reads`
    has_effects: bool
    sized: dict[int, Tensor]  # the feeds that come from `tf.shape`, by their place
    small_network_variables: list[VariableName]  # that it reads; the host may have copies of them

    def __call__(self, context: Context, *values: Any) -> tuple[Any, ...]:
        if self.sized:
            values = fed_sizes.spread(values, self.sized)
        return plans.run(self.block, context, *values, may_repeat=not self.has_effects)


def compile_run(trace: Trace, fetches: Sequence[Tensor], feeds: Sequence[Tensor]) -> Run:
    """`compile` for a program's graph, whose nodes do not run in the order of their making."""
    for x in fetches:  # an imported tensor is traced now, and may then use a feed as a shape
        _ = x.node
    sized = {index: x for index, x in enumerate(feeds) if x.sizes is not None}
    feeds = fed_sizes.as_nodes(feeds) if sized else feeds
    for x in feeds:
        if x.node is None or x.node.meta.get("is_fixed"):
            raise ValueError(
                f"Tensor {x.name} may not be fed: the graph has used it as a shape or an axis. "
                "Make it with tf.placeholder_with_default."
            )
    with trace.outermost():
        if cut := _fed_on_paths(fetches, feeds):
            ends, fed = ([trace.node_of(x) for x in each] for each in (fetches, feeds))
            block = fed_paths.extract(trace.block, ends, fed, cut)
        else:
            block = compile(trace, fetches, feeds).block
    nodes = [node for _, node in nodes_within(block.graph)]
    writes, copied = run_order.arrange(block.graph)
    _spare_autograd(block.graph)
    has_effects = any(node.meta.get("stateful") for node in nodes)
    return Run(block, writes, copied, has_effects, sized, _small_in_networks(trace, block))


def _small_in_networks(trace: Trace, block: Block) -> list[VariableName]:
    read = {x for node in block.graph.nodes for x in accessed(node, read_variable, "reads")}
    held = (((path, x), trace.store.descendant(path).variable(x)) for path, x in read if path)
    return [name for name, variable in held if variable.numel() <= MAX_ELEMENTS]


def _fed_on_paths(fetches: Sequence[Tensor], feeds: Sequence[Tensor]) -> set[fx.Node]:
    """The fed nodes that lie between the ends of a gradient that the run takes."""
    fed = {x.node for x in feeds if x.node is not None}
    if all(node.op == "placeholder" for node in fed):
        return set()
    needed = needed_for((x.node for x in fetches if x.node is not None), fed)
    inner = [x for node in needed for each in blocks_of(node) for _, x in nodes_within(each.graph)]
    tapes = [node.meta["tape"] for node in (*needed, *inner) if "tape" in node.meta]
    return {node for tape in tapes for node in fed & tape.between}


def _spare_autograd(graph: fx.Graph) -> None:
    """Nothing differentiates a run's results, so most of its backward passes need no record."""

    def differentiates(node: fx.Node) -> bool:
        return "tape" in node.meta or any(each.watched is not None for each in blocks_of(node))

    passes = list(filter(differentiates, graph.nodes))
    # Control dependencies count too, which at worst records more than is needed.
    feeding = needed_for(each for node in passes for each in node.all_input_nodes)
    for node in passes:
        if node.target is autograd_kernels.gradients:
            node.args = (*node.args[:4], node in feeding, node is passes[-1])
