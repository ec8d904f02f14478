"""`tf.RegisterGradient`, whose functions `Graph.gradient_override_map` puts in an op's place."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ops import branches
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.trace import Tensor

_GRADIENTS: dict[str, Callable[..., Any]] = {"Identity": lambda op, gradient: gradient}


@program("RegisterGradient")
def register_gradient(op_type: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        if op_type in _GRADIENTS:
            raise KeyError(f"The gradient {op_type!r} is registered already.")
        _GRADIENTS[op_type] = function
        return function

    return register


def applied(name: str, operands: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    """The results, with the gradient of this name."""
    if name not in _GRADIENTS:
        supervisor.unsupported(f"the gradient {name!r} before tf.RegisterGradient has given it")
    op = SimpleNamespace(inputs=operands, outputs=results)

    def function(*inputs: Tensor) -> Any:
        return results, lambda *gradients: _GRADIENTS[name](op, *gradients)

    return branches.custom_gradient(function)(*operands)
