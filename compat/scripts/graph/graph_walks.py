"""The part of `tf.contrib.graph_editor` that only reads. A graph that only grows has no edits."""

from typing import Any

from torchtfutil.base.structures import TUPLES
from torchtfutil.compat.ir.blocks import accessed
from torchtfutil.compat.ir.fx_nodes import needed_for
from torchtfutil.compat.kernels.value_kernels import read_variable
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.trace import Operation, Variable


@program("contrib.graph_editor.get_walks_intersection_ops")
def get_walks_intersection_ops(forward_seed_ops: Any, backward_seed_ops: Any) -> list[Operation]:
    """The operations on the paths of data from the first ones to the second, with their ends."""
    starts, ends = (list(TUPLES.leaves(x)) for x in (forward_seed_ops, backward_seed_ops))
    trace = next((x.home for x in ends if x.home), None) or default_graph().trace
    sources = [x.result if isinstance(x, Operation) else x for x in starts]
    variables = {
        (trace.path_to(x.store), x.local_name): x for x in sources if isinstance(x, Variable)
    }
    reached = needed_for((x.node for x in ends if x.node is not None), with_controls=False)
    between, found = {x.node for x in sources} & reached, list[Any]()
    for node in sorted(reached):
        read = [variables[k] for k in accessed(node, read_variable, "reads") if k in variables]
        if read or not between.isdisjoint(node.all_input_nodes):
            between.add(node)
            found += read
    found += [x for x in trace.tensors.values() if x.node in between]
    return list(dict.fromkeys(x.op for x in found))
