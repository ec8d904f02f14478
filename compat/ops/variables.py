"""Creating variables, and assigning to them in the forward pass."""

import functools
from typing import Any

import torch

from torchtfutil.compat.ops import arithmetic, initializers
from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.ops.scopes import get_variable_scope
from torchtfutil.compat.trace import dtypes, graph, kernels, shapes, supervisor
from torchtfutil.compat.trace.conversion import convert
from torchtfutil.compat.trace.graph import CONTEXT, emit
from torchtfutil.compat.trace.tensor import Tensor, Variable
from torchtfutil.names import join_path


@tf("get_variable")
def get_variable(
    name: str,
    shape: Any = None,
    dtype: Any = None,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: Any = None,
    collections: Any = None,
    caching_device: Any = None,
    partitioner: Any = None,
    validate_shape: bool = True,
    use_resource: Any = None,
    custom_getter: Any = None,
    constraint: Any = None,
) -> Variable:
    if any(each is not None for each in (collections, partitioner, custom_getter)):
        supervisor.unsupported("get_variable with collections, a partitioner or a custom getter")
    trace, scope = graph.current(), get_variable_scope()
    store, name = trace.store, join_path(scope.local_name, f"{name}")
    dims = shapes.as_shape(shape)
    if trace.is_template and name not in trace.initializers:
        initializer = scope.initializer if initializer is None else initializer
        if initializer is None or callable(initializer):
            dtype = dtypes.as_dtype(dtype or scope.dtype)
            start: Any = functools.partial(_initial_value, initializer, dims, dtype)
        else:
            start = convert(initializer, dtype)
            dims, dtype = shapes.merge(dims, start.static_shape), start.dtype
        if (count := shapes.element_count(dims)) is None:
            raise ValueError(f"the shape of variable {name} is not fully known: {dims}")
        trace.initializers[name] = start
        if trace.device is not None and not store.has_variable(name):
            supervisor.spend(supervisor.VARIABLE_BYTES, count * dtype.size)
            with torch.inference_mode(False):
                memory = torch.empty(dims, dtype=dtype.torch, device=trace.device)  # type: ignore[arg-type]
                store.add_variable(name, memory, trainable is None or bool(trainable))
            store.declared_dtypes[name] = dtype
    if not store.has_variable(name):
        raise ValueError(f"these arguments need a variable {name}, which the network does not have")
    variable = Variable(store, name)
    if not variable.shape.is_compatible_with(dims):
        raise ValueError(f"variable {name} has shape {variable.dims}, but is needed as {dims}")
    trace.log.append((name, variable, "variable"))
    return variable


def _initial_value(initializer: Any, dims: Any, dtype: dtypes.DType) -> Tensor:
    if initializer is None:
        initializer = initializers.glorot_uniform if dtype.is_floating else initializers.zeros
    if any(initializer is factory for factory in initializers.FACTORIES):
        initializer = initializer()
    return convert(initializer(list(dims), dtype=dtype, partition_info=None), dtype)


@tf("assign")
def assign(
    ref: Any,
    value: Any,
    validate_shape: Any = None,
    use_locking: Any = None,
    name: str | None = None,
) -> Tensor:
    """As in TensorFlow, it happens only if an output depends on its result."""
    if not isinstance(ref, Variable):
        raise TypeError(f"only a variable can be assigned to, not {ref!r}")
    value, path = convert(value, ref.dtype), graph.current().path_to(ref.store)
    shapes.merge(ref.dims, value.static_shape)
    ref.store.assigned_names.add(ref.local_name)
    args = (kernels.assign_variable, CONTEXT, path, ref.local_name, value)
    return emit("Assign", *args, shape=ref.dims, dtype=ref.dtype, name=name, stateful=True)


@tf("assign_add")
def assign_add(ref: Any, value: Any, use_locking: Any = None, name: str | None = None) -> Tensor:
    return assign(ref, arithmetic.add(ref, value), name=name)


@tf("assign_sub")
def assign_sub(ref: Any, value: Any, use_locking: Any = None, name: str | None = None) -> Tensor:
    return assign(ref, arithmetic.subtract(ref, value), name=name)
