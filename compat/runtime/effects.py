"""What a call changes, so that it can be made a second time in place of the first."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from torchtfutil.compat.ir.blocks import Block, Context, nodes_within
from torchtfutil.compat.ir.fx_nodes import calls
from torchtfutil.compat.kernels import summary_kernels
from torchtfutil.compat.passes.flat_copy import assignments

# For each running call that draws random numbers: whether no other one has overlapped with it.
_is_alone: dict[object, bool] = {}
_lock = threading.Lock()
_known: weakref.WeakKeyDictionary[Block, "Effects"] = weakref.WeakKeyDictionary()


class Effects:
    def __init__(self, block: Block) -> None:
        self.written = set(assignments(block))
        nodes = [node for _, node in nodes_within(block.graph)]
        self.may_draw = any(node.meta.get("stateful") for node in nodes)
        self.records_summaries = any(calls(node, summary_kernels.record) for node in nodes)

    @staticmethod
    def of(block: Block) -> "Effects":
        return _known.get(block) or _known.setdefault(block, Effects(block))

    def variables(self, context: Context) -> list[torch.Tensor]:
        return [context.owner(path).variable(name) for path, name in self.written]

    @contextmanager
    def undoing(self, context: Context) -> Iterator[Callable[[], None]]:
        """Yields a function that puts the variables and the CPU's random generator back."""
        variables = self.variables(context)
        values, call = [each.detach().clone() for each in variables], object()
        if self.may_draw:
            with _lock:
                _is_alone[call], generator_state = True, torch.get_rng_state()
                if len(_is_alone) > 1:
                    _is_alone.update(dict.fromkeys(_is_alone, False))

        def undo() -> None:
            with torch.no_grad(), _lock:
                for variable, value in zip(variables, values, strict=True):
                    variable.copy_(value)
                if _is_alone.get(call):  # or another thread would get its noise a second time
                    torch.set_rng_state(generator_state)

        try:
            yield undo
        finally:
            with _lock:
                _is_alone.pop(call, None)
