"""Kernels of `tf.custom_gradient`, and of `tf.gradients`, which works with autograd off too."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchtfutil.base.errors import Error
from torchtfutil.compat.ir.blocks import Block, Context
from torchtfutil.compat.ir.kernel import Continuity, Effect, kernel


@kernel(effect=Effect.STATE, continuity=Continuity.UNBOUNDED, not_portable="tf.gradients")
def watch(x: Tensor) -> Tensor:
    """A view to differentiate by, which still passes gradients on to `x`. No pass looks past it."""
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


@kernel(effect=Effect.STATE, continuity=Continuity.UNBOUNDED, fresh=True)
def handed_out(x: Tensor) -> Tensor:
    """A copy for the caller, from which the other outputs are computed. No pass looks past it."""
    return x.clone(memory_format=torch.contiguous_format)


def _zeros(handed_back: tuple[Tensor | None, ...], received: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else torch.zeros_like(each) for each in handed_back)


@kernel(
    effect=Effect.STATE, continuity=Continuity.UNBOUNDED, fresh=True, not_portable="tf.gradients"
)
def gradients(
    ys: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    xs: Sequence[Tensor],
    gates: Sequence[Tensor],
    is_differentiated: bool = True,
    is_last: bool = False,
) -> tuple[Tensor, ...]:
    """Nothing flows back through `gates`, though they may be among `xs`."""
    pairs = [
        (y, torch.ones_like(y) if seed is None else seed.to(y.device).expand_as(y))
        for y, seed in zip(ys, seeds, strict=True)
        if y.requires_grad
    ]
    if not (pairs and xs):  # the branch that ran does not depend on `xs`
        return tuple(map(torch.zeros_like, xs))
    with ExitStack() as stack:
        for gate in gates:
            if gate.grad_fn is not None:  # which hands the gradient of `watch`'s view back
                stack.enter_context(gate.grad_fn.register_hook(_zeros))
        outputs, weights = zip(*pairs, strict=True)
        return torch.autograd.grad(
            outputs, xs, weights, not is_last, is_differentiated, materialize_grads=True
        )


def custom_gradient(
    context: Context, gradient: Block | str, outputs: Any, inputs: Any, captured: Any
) -> Any:
    """`gradient` maps the outputs' gradients and `captured` to the inputs', or says why not."""
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        return tuple(y.detach() for y in outputs)
    plan = (replace(context, observer=None, prefix=""), gradient, outputs, len(inputs))
    return _CustomGradient.apply(plan, *inputs, *captured)


class _CustomGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Any, *values: Any) -> Any:
        ctx.context, ctx.gradient, outputs, count = plan
        captured, device = values[count:], ctx.context.device.type
        # What was captured has autocast's types, so the gradient must run under it too.
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        # Saved with their history, so that the gradient can be differentiated in turn.
        ctx.save_for_backward(*(each if torch.is_tensor(each) else None for each in captured))
        ctx.sizes = [None if torch.is_tensor(each) else each for each in captured]
        return tuple(y.detach() for y in outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> Any:
        if isinstance(ctx.gradient, str):
            raise Error(ctx.gradient)
        pairs = zip(ctx.saved_tensors, ctx.sizes, strict=True)
        captured = [size if tensor is None else tensor for tensor, size in pairs]
        with torch.autocast(*ctx.autocast):
            gradients = ctx.gradient(ctx.context, *output_gradients, *captured)
        return None, *gradients, *[None] * len(captured)
