"""Nodes whose gradient the graph's author replaced. The file holds only the replacement's name."""

from torchtfutil.compat.graphs.nodes import GRADIENT_OVERRIDE, Graph, Node
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.kernels import autograd_kernels
from torchtfutil.compat.ops import types
from torchtfutil.compat.trace import Tensor, tracer

_STEPS = ("Round", "Rint", "Floor", "Ceil", "Sign")


def applied(graph: Graph, node: Node, inputs: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    """The results, with the gradient that the node names, or with one that refuses to be taken."""
    name = node.attr(GRADIENT_OVERRIDE, node.op)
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

    def needs(each: Node) -> list[str]:
        supervisor.spend(supervisor.STEPS)
        return [ref.node for ref in each.inputs if ref.node not in arguments]

    ops = set() if result in arguments else {each.op for each in graph.ordered([result], needs)}
    return ops <= {"Identity"} or not ops.isdisjoint(_STEPS)
