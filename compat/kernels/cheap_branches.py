"""Branches of a few scalar steps. A GPU runs both and selects, so the host need not wait."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir.blocks import Block, Context
from torchtfutil.compat.ir.fx_nodes import attribute_of, calls
from torchtfutil.compat.ir.kernel import Effect, kernel_of
from torchtfutil.compat.kernels import value_kernels

_MOST_NODES = 32
_TYPES = (torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)
_known: weakref.WeakKeyDictionary[Block, bool] = weakref.WeakKeyDictionary()


def can_select(pred: torch.Tensor, blocks: Sequence[Block], operands: Sequence[Any]) -> bool:
    """Not under autograd, where the branch that is not taken could make a gradient NaN."""
    if pred.is_cpu or not all(_is_scalar(x) and x.device == pred.device for x in operands):
        return False
    return all(map(_is_cheap, blocks))


def select(context: Context, pred: torch.Tensor, blocks: Sequence[Block], operands: Any) -> Any:
    contexts = [context, context]
    if context.observer is not None:  # it must not see the layers of the branch that is not taken
        contexts[bool(pred)] = replace(context, observer=None)
    results = (block(own, *operands) for block, own in zip(blocks, contexts, strict=True))
    pairs = zip(*results, strict=True)
    return tuple(torch.where(pred.reshape(()), a, b) for a, b in pairs)


def _is_scalar(x: Any) -> bool:
    return torch.is_tensor(x) and x.ndim == 0 and x.dtype in _TYPES and not x.requires_grad


def _is_cheap(block: Block) -> bool:
    if block not in _known:
        steps = [node for node in block.graph.nodes if node.op == "call_function"]
        _known[block] = len(steps) <= _MOST_NODES and all(map(_is_harmless, steps))
    return _known[block]


def _is_harmless(node: fx.Node) -> bool:
    if calls(node, value_kernels.constant):
        return _is_scalar(attribute_of(node.args[1]).value)
    record, dtype = kernel_of(node), node.meta.get("dtype")
    is_plain = record.pointwise or calls(node, value_kernels.identity, value_kernels.cast)
    is_scalar = node.meta.get("shape") == () and dtype is not None and dtype.torch in _TYPES
    return is_scalar and (is_plain or record.effect is Effect.RANDOM)
