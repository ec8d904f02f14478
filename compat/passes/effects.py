"""What a call on a CPU changes, so that it can be made a second time in place of the first."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from torchtfutil.compat.passes.flatten import VariableName, assignments, nodes_within
from torchtfutil.compat.trace.program import Block, Context


@dataclass
class Effects:
    written: set[VariableName]
    may_draw: bool

    @classmethod
    def of(cls, block: Block) -> "Effects":
        may_draw = any(node.meta.get("stateful") for _, node in nodes_within(block))
        return cls(set(assignments(block)), may_draw)

    def undoing(self, context: Context) -> Callable[[], None]:
        """A function that brings back the present values and the present noise."""
        variables = [context.owner(path).variable(name) for path, name in self.written]
        values = [each.detach().clone() for each in variables]
        generator_state = torch.get_rng_state() if self.may_draw else None

        @torch.no_grad()
        def undo() -> None:
            for variable, value in zip(variables, values, strict=True):
                variable.copy_(value)
            if generator_state is not None:
                torch.set_rng_state(generator_state)

        return undo
