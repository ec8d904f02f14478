"""Run-time primitives of `tf.gradients`. They use autograd even where the caller has it off."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def _recording() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _recordable(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_recordable, value))
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


def watch(x: Tensor) -> Tensor:
    """A copy to differentiate by, which still passes gradients on to `x`."""
    with _recording():
        return x.clone().requires_grad_()


def recorded(function: Callable[..., Any], *args: Any) -> Any:
    with _recording():
        return function(*_recordable(args))


def gradients(
    ys: Sequence[Tensor], seeds: Sequence[Tensor], xs: Sequence[Tensor], gates: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Nothing flows back through `gates`."""
    with _recording(), ExitStack() as stack:
        pairs = [pair for pair in zip(ys, seeds, strict=True) if pair[0].requires_grad]
        if not pairs:  # the branch that ran does not depend on `xs`
            return tuple(map(torch.zeros_like, xs))
        for gate in gates:
            stack.enter_context(gate.register_hook(torch.zeros_like))
        outputs, weights = zip(*pairs, strict=True)
        weights = _recordable(weights)
        return torch.autograd.grad(outputs, xs, weights, create_graph=True, materialize_grads=True)
