"""Symbolic tensors, and the torch.fx graphs that they record. Ops are written with these names."""

# ruff: noqa: F401
from torchtfutil.compat.trace.conversion import convert, convert_alike
from torchtfutil.compat.trace.tensor import Operation, Size, Tensor, Variable
from torchtfutil.compat.trace.tracer import CONTEXT, bounded, emit, emit_like, emit_many
