"""What a call changes, so that it can be made a second time in place of the first."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from torchtfutil.base.draws import repeatable_draws
from torchtfutil.compat.ir.blocks import Block, Context, nodes_within
from torchtfutil.compat.ir.fx_nodes import calls
from torchtfutil.compat.kernels import summary_kernels
from torchtfutil.compat.passes.flat_copy import assignments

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
        values = [each.detach().clone() for each in variables]
        with repeatable_draws() if self.may_draw else nullcontext() as rewind:

            @torch.no_grad()
            def undo() -> None:
                for variable, value in zip(variables, values, strict=True):
                    variable.copy_(value)
                if rewind is not None:
                    rewind()

            yield undo
