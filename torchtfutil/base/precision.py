"""True float32 for a network's convolutions, which torch rounds to TF32 on newer GPUs.

torch has only a switch for the whole process. It is off while any network computes, forwards or
backwards, and on again afterwards.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import unserializable_hook

from torchtfutil.base.structures import leaves
from torchtfutil.base.torch_internals import after_backward_pass, hidden_from_dynamo


class _Switch:
    lock = threading.RLock()  # the garbage collector may end a block while this is held
    blocks = 0
    was_turned_off = False


@contextmanager
def true_float32() -> Iterator[None]:
    with _Switch.lock:
        _Switch.blocks += 1
        if _rounds_unasked():
            torch.backends.cudnn.allow_tf32, _Switch.was_turned_off = False, True
    try:
        yield
    finally:
        with _Switch.lock:
            _Switch.blocks -= 1
            if _Switch.was_turned_off and not _Switch.blocks:
                torch.backends.cudnn.allow_tf32, _Switch.was_turned_off = True, False


@hidden_from_dynamo
def _rounds_unasked() -> bool:
    """Whether convolutions use TF32 only because that is torch's default for them.

    It is off by default for matrix products, so if it is on there, the user has asked for TF32.
    """
    try:
        is_on = torch.backends.cudnn.allow_tf32
    except RuntimeError:  # the user has chosen for each kind of operation, with `fp32_precision`
        return False
    return is_on and torch.backends.cuda.matmul.fp32_precision != "tf32"


@hidden_from_dynamo
def cover_derivatives(module: nn.Module, inputs: Sequence[Any], outputs: Any) -> None:
    """Have every backward pass through this call of `module` compute in true float32 too."""
    if not torch.is_grad_enabled():
        return
    sources = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    # Only leaves are kept: a hook that held a computed tensor could keep its own graph alive.
    cover = _Cover(module, [x for x in sources if x.is_leaf])
    for x in sources:
        if not x.is_leaf:
            x.register_hook(cover.watch)
    for y in leaves(outputs):
        cover.watch(y)


class _Cover:
    """Turns TF32 off from the point where a backward pass reaches one call until the pass ends.

    A first derivative reaches the call at its outputs, and a higher one at the gradients that the
    pass before gave for its inputs and parameters.
    """

    def __init__(self, module: nn.Module, inputs: list[torch.Tensor]) -> None:
        self._module, self._inputs = module, inputs

    @unserializable_hook
    def watch(self, tensor: torch.Tensor | None) -> None:
        if tensor is not None and tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(self._enter)

    def _enter(self, _gradients: Any) -> None:
        rest_of_pass = ExitStack()
        rest_of_pass.enter_context(true_float32())
        if torch.is_grad_enabled():  # this pass will be differentiated in turn
            for x in (*self._inputs, *self._module.parameters()):
                if x.requires_grad:
                    rest_of_pass.enter_context(x.register_hook(self.watch))
        # If the pass fails, torch drops the callback, and that ends the block as well.
        after_backward_pass(rest_of_pass.close)
