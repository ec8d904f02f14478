"""The kernels that a graph file may name. They compute with their arguments, and no more."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchtfutil.compat import ops  # noqa: F401 (which imports all kernels)
from torchtfutil.compat.ir.kernel import Effect, declared_kernels, kernel_of

_OURS = "torchtfutil.compat."
# Files in `kernels/` whose functions are only helpers, which no node calls.
_WITHOUT_KERNELS = ("cheap_branches", "jpeg_pixels", "run_limits", "string_values", "torch_kernels")
# torch's functions that ops call, and that need no record.
_WITHOUT_RECORD = {
    torch: (
        "acos acosh all any asin asinh atan atan2 atanh bitwise_and bitwise_left_shift "
        "bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil complex conj_physical cosh "
        "diag_embed diagonal diagonal_scatter digamma erfc erfinv expm1 floor fmod "
        "imag isfinite isinf isnan lgamma log log1p logical_and logical_not logical_or logical_xor "
        "mean nonzero real remainder round sgn sign sinh tan"
    ),
    torch.special: "i0 i0e i1 i1e zeta",
}


def _candidates() -> Iterator[Any]:
    for module, names in _WITHOUT_RECORD.items():
        yield from (getattr(module, name) for name in names.split())
    for function in declared_kernels():
        # A program's own kernels with effects reach its session, its files or its functions.
        is_for_programs = (function.__module__ or "").startswith(f"{_OURS}scripts.")
        if not (is_for_programs and kernel_of(function).effect is Effect.STATE):
            yield function
    for name, module in list(sys.modules.items()):
        package, _, file = name.rpartition(".")
        if package == f"{_OURS}kernels" and file not in _WITHOUT_KERNELS:
            own = (x for x in vars(module).values() if getattr(x, "__module__", "") == name)
            yield from (x for x in own if inspect.isfunction(x) and x.__name__[0] != "_")


def _name(function: Any) -> str:
    module = function.__module__ or "torch"
    home = module.rpartition(".")[2] if module.startswith(_OURS) else module.partition(".")[0]
    return f"{home.lstrip('_')}.{function.__name__}"


@functools.cache
def kernels_by_name() -> dict[str, Callable[..., Any]]:
    found = (
        x for x in _candidates() if inspect.isroutine(x) and ".tuned." not in f"{x.__module__}"
    )
    return {_name(x): x for x in found if "<" not in x.__qualname__}


@functools.cache
def names_by_kernel() -> dict[Any, str]:
    return {function: name for name, function in kernels_by_name().items()}
