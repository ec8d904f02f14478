"""Python's operators on tensors, and the methods of variables."""

from collections.abc import Callable
from typing import Any

from torchtfutil.compat.ops import arithmetic, subscripts, tf_variables, types
from torchtfutil.compat.trace import Tensor, Variable, tracer

_BINARY = {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "truediv": arithmetic.truediv,
    "floordiv": arithmetic.floordiv,
    "mod": arithmetic.mod,
    "pow": arithmetic.power,
    "and": arithmetic.logical_and,
    "or": arithmetic.logical_or,
    "xor": arithmetic.logical_xor,
}


def _equals(self: Tensor, other: Any) -> bool:
    """TensorFlow 1 compares tensors by identity, where an array argument would compare values."""
    if tracer.has_array_inputs() and not isinstance(other, str | None):
        raise TypeError("an array argument may be compared by value")
    return self is other


def _install(name: str, op: Callable[..., Tensor]) -> None:
    setattr(Tensor, f"__{name}__", lambda self, other: op(self, other, op=name))
    setattr(Tensor, f"__r{name}__", lambda self, other: op(other, self, op=name))


for _name, _op in _BINARY.items():
    _install(_name, _op)
for _name, _method in {
    "__lt__": arithmetic.less,
    "__le__": arithmetic.less_equal,
    "__gt__": arithmetic.greater,
    "__ge__": arithmetic.greater_equal,
    "__eq__": _equals,
    "__neg__": arithmetic.negative,
    "__abs__": arithmetic.absolute,
    "__invert__": arithmetic.logical_not,
    "__matmul__": arithmetic.matmul,
    "__rmatmul__": lambda self, other: arithmetic.matmul(other, self),
    "__getitem__": subscripts.getitem,
}.items():
    setattr(Tensor, _name, _method)
for _name, _method in {
    "assign": tf_variables.assign,
    "assign_add": tf_variables.assign_add,
    "assign_sub": tf_variables.assign_sub,
    "read_value": types.identity,
    "initialized_value": types.identity,
}.items():
    setattr(Variable, _name, _method)
