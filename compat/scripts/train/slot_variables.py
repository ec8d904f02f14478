"""Slots: the variables that go with another variable, named after it as in TensorFlow."""

from functools import partial
from typing import Any

from torchtfutil.compat.ops import initializers, tf_scopes, tf_variables
from torchtfutil.compat.scripts.program_names import offer
from torchtfutil.compat.trace import Tensor, Variable

_slot_creator = partial(offer, "tensorflow.python.training.slot_creator")


@_slot_creator()
def create_slot_with_initializer(
    primary: Tensor,
    initializer: Any,
    shape: Any,
    dtype: Any,
    name: str,
    colocate_with_primary: bool = True,
) -> Variable:
    """The second slot of one name is numbered, as in `w/Adam` and `w/Adam_1`."""
    label = f"{primary.op.name}/{name}"
    with (
        tf_scopes.init_scope(),
        tf_scopes.device(primary.device or None),
        tf_scopes.variable_scope(None, label, auxiliary_name_scope=False),
    ):
        shape = shape if callable(initializer) else None
        return tf_variables.get_variable("", shape, dtype, initializer, trainable=False)


@_slot_creator()
def create_slot(
    primary: Tensor, val: Tensor, name: str, colocate_with_primary: bool = True
) -> Variable:
    return create_slot_with_initializer(primary, val, None, None, name)


@_slot_creator()
def create_zeros_slot(
    primary: Tensor, name: str, dtype: Any = None, colocate_with_primary: bool = True
) -> Variable:
    dtype = dtype or primary.dtype
    return create_slot_with_initializer(primary, initializers.zeros, primary.shape, dtype, name)
