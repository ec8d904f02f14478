"""The settings that trade a traced network's generality for speed."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from torchtfutil.base import host_copies
from torchtfutil.base.pickled_names import pickled_by_name
from torchtfutil.base.torch_internals import own_tensors


@pickled_by_name
@dataclass(frozen=True)
class Tuning:
    passes: bool = True
    frozen: bool = False
    compile_options: tuple[tuple[str, Any], ...] | None = None


class Tunable:
    """For modules that run a traced graph."""

    tuning = Tuning()

    def settings(self) -> Any:
        """What decides its results, besides the variables. A copy is valid while this is equal."""
        raise NotImplementedError


def tune(module: nn.Module, **changes: Any) -> None:
    """Components too, and traced networks inside a torch module."""
    for each in module.modules():
        if isinstance(each, Tunable):
            each.tuning = replace(each.tuning, **changes)
            host_copies.doubt(own_tensors([each]))
