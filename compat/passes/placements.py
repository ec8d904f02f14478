"""Running each tower of a program on the GPU that `tf.device` has named.

Variables stay on the session's device. A tower copies what it reads, and autograd brings the
gradients back.
"""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from torchtfutil.base.devices import counted_from, gpu_count
from torchtfutil.base.known_values import upload_known
from torchtfutil.base.process_group import get_world_size
from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.ir.fx_nodes import context_of
from torchtfutil.compat.kernels import autograd_kernels, value_kernels
from torchtfutil.compat.passes.edits import insert

_GPU = "/device:GPU:"
# These need the very tensors that autograd knows, and give results wherever those are.
_UNMOVED = (autograd_kernels.watch, value_kernels.watched_variable, operator.getitem)


def on_gpu(context: Context, number: int) -> Context:
    """The session's own GPU is number 0. Too high a number starts again at that one."""
    first = getattr(context.store, "device", context.device)
    return replace(context, device=counted_from(first, number))


def moved(context: Context, x: Any) -> Any:
    return upload_known(x, context.device)


def place(graph: fx.Graph, device: torch.device) -> None:
    """Under torchrun, a rank keeps to its own GPU."""
    if device.type == "cpu" or get_world_size() > 1 or gpu_count(device) < 2:
        return
    calls = [node for node in graph.nodes if node.op == "call_function"]
    if not any(map(_number, calls)):
        return
    own = context_of(graph)
    contexts = {n: own if n is None else insert(calls[0], on_gpu, own, n) for n in _numbers(calls)}
    copies = {(node, _number(node)): node for node in calls if _is_placed(node)}

    def there(x: fx.Node, user: fx.Node) -> fx.Node:
        number = _number(user)
        if x is own or x.op == "get_attr":
            return contexts[number] if x is own else x
        if (x, number) not in copies:
            copies[x, number] = insert(user, moved, contexts[number], x)
        return copies[x, number]

    for node in calls:
        if node.target not in (*_UNMOVED, autograd_kernels.gradients):
            node.args = fx.map_arg(node.args, lambda x, user=node: there(x, user))  # type: ignore[misc]


def _number(node: fx.Node) -> int | None:
    name = node.meta.get("device", "")
    return int(name.removeprefix(_GPU)) if name.startswith(_GPU) else None


def _numbers(nodes: list[fx.Node]) -> list[int | None]:
    return list(dict.fromkeys(map(_number, nodes)))


def _is_placed(node: fx.Node) -> bool:
    """A Python function, such as an iterator, gives its results where it likes."""
    return node.target not in _UNMOVED and not node.meta.get("stateful")
