"""NCCL's reductions over the towers of one process."""

import functools
from collections.abc import Callable, Sequence

from torchtfutil.compat.ops import arithmetic, tf_scopes, types
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.program_names import offer
from torchtfutil.compat.trace import Tensor, convert_alike

_nccl = functools.partial(offer, "tensorflow.python.ops.nccl_ops tensorflow.contrib.nccl")


def _reduced(combine: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
    if not tensors:
        raise ValueError("An NCCL reduction needs at least one tensor.")
    with tf_scopes.device(tensors[0].device):
        return functools.reduce(combine, convert_alike(*tensors))


def _for_all(combine: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def reduce(tensors: Sequence[Tensor]) -> list[Tensor]:
        result, copies = _reduced(combine, tensors), []
        for each in tensors:
            with tf_scopes.device(each.device):
                copies.append(types.identity(result, "NcclAllReduce"))
        return copies

    return entry_point(reduce)


_nccl("all_sum")(_for_all(arithmetic.add))
_nccl("all_prod")(_for_all(arithmetic.multiply))
_nccl("all_min")(_for_all(arithmetic.minimum))
_nccl("all_max")(_for_all(arithmetic.maximum))
_nccl("reduce_sum")(entry_point(lambda tensors: _reduced(arithmetic.add, tensors)))
_nccl("broadcast")(entry_point(lambda tensor: types.identity(tensor, "NcclBroadcast")))
