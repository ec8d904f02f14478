"""Creating, initialising and setting variables, which are plain torch tensors."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from torchtfutil.base import autograd_history, host_copies, modes
from torchtfutil.base.arrays import as_tensor, as_torch_dtype, as_type, for_torch
from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error, suggestion
from torchtfutil.base.names import join_path
from torchtfutil.state.scopes import get_variable_scope
from torchtfutil.state.session import get_default_session


def get_variable(
    name: str,
    shape: Sequence[int] | None = None,
    dtype: Any = None,
    initializer: Any = None,
    *,
    trainable: bool = True,
) -> torch.Tensor:
    """Create or find a variable in the current scope: of the running network, or the session.

    `initializer` is a value, a function of the shape (`torch.randn`), or an in-place function of
    `torch.nn.init`. The default is Glorot uniform, as in TensorFlow. Under
    `with torch.device("meta")` the variable gets no values until `init_uninited_vars`.
    """
    scope, session = get_variable_scope(), get_default_session()
    store = session._store if scope._store is None else scope._store
    name = join_path(scope.name, name)
    tower = modes.tower.get() if scope._store is None else None
    reuse = scope.reuse
    if tower and not reuse and name in tower.unclaimed and store.has_variable(name):
        tower.unclaimed.remove(name)  # the tower made it in an earlier step
        reuse = True
    conflict = store.conflict(name, shape, reuse)
    if conflict == "exists":
        raise Error(f"Variable {name} exists already. Set reuse=True or AUTO_REUSE to share it.")
    if conflict == "missing":
        raise Error(
            f"Variable {name} does not exist, and cannot be created under reuse=True or after its "
            f"network was built.{suggestion(name, store.variables())}"
        )
    if store.has_variable(name):
        found = store.variable(name)
        if shape is not None and (conflict or None in tuple(shape)):  # no size may be left open
            raise Error(f"Variable {name} has shape {list(found.shape)}, not {list(shape)}.")
        return found
    is_value = initializer is not None and not callable(initializer)
    if is_value:
        initializer = as_tensor(initializer, f"The initializer of {name}").detach().clone()
        shape = initializer.shape if shape is None else shape
    if shape is None:
        raise Error(f"Variable {name} needs a shape, or a value as its initializer.")
    if dtype is None:
        keeps_type = is_value and not initializer.is_floating_point() and not trainable
        dtype = initializer.dtype if keeps_type else torch.float32
    deferred = scope._store is None and torch.get_default_device().type == "meta"
    placed = scope._placement(name) if scope._placement else None
    device = "meta" if deferred else scope._device or placed or session.device
    value = torch.empty(tuple(shape), dtype=as_torch_dtype(dtype), device=device)
    if not deferred:
        initialize(name, value, initializer)
    store.add_variable(name, value, trainable)
    store.initializers[name] = initializer
    if tower:
        tower.new_variables.append(name)
    return store.variable(name)


@torch.no_grad()
def initialize(name: str, variable: torch.Tensor, initializer: Any) -> None:
    function = initializer.func if isinstance(initializer, functools.partial) else initializer
    if initializer is None and not variable.is_floating_point():
        variable.zero_()
    elif initializer is None:
        limit = math.sqrt(6 / max(2, sum(fans(variable.shape))))
        variable.uniform_(-limit, limit)
    elif getattr(function, "__name__", "").endswith("_"):
        initializer(variable)
    else:
        value = initializer(tuple(variable.shape)) if callable(initializer) else initializer
        value = as_tensor(value, f"The initial value of {name}")
        assign([(name, variable, value.expand_as(variable) if value.ndim == 0 else value)])


def fans(shape: Sequence[int]) -> tuple[int, int]:
    """Fan-in and fan-out of a weight in TensorFlow's layout: [..., inputs, outputs]."""
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    field = math.prod(shape[:-2])
    return shape[-2] * field, shape[-1] * field


def init_uninited_vars(vars: Iterable[torch.Tensor] | None = None) -> None:
    """Give values to the session's variables that were made on the meta device.

    Every other variable got its value when it was created, and is left as it is.
    """
    session = get_default_session()
    own = session._store.variables()
    names = {id(variable): name for name, variable in own.items()}
    chosen = own if vars is None else vars
    for variable in chosen.values() if isinstance(chosen, Mapping) else chosen:
        _require_tensor(variable, "init_uninited_vars")
        if not variable.is_meta and not nn.parameter.is_lazy(variable):
            continue
        if (name := names.get(id(variable))) is None:
            raise Error(
                "init_uninited_vars knows no initializer for a tensor that get_variable did not "
                "make. Call its module once if that is lazy, or use to_empty and reset_parameters."
            )
        value = torch.empty_like(variable, device=session.device)
        initialize(name, value, session._store.initializers[name])
        if isinstance(variable, nn.Parameter):
            value = nn.Parameter(value, variable.requires_grad)
        torch.utils.swap_tensors(variable, value)


def set_vars(var_to_value_dict: Mapping[torch.Tensor | None, Any]) -> None:
    """Set variables in place: all of them, or none if a value does not fit. Skips `None` keys."""
    if not isinstance(var_to_value_dict, Mapping):
        raise Error("set_vars takes a dict from variables to their new values.")
    pairs = enumerate(var_to_value_dict.items())
    fill([(f"entry {i}", each, value) for i, (each, value) in pairs if each is not None])


def fill(entries: Sequence[tuple[str, torch.Tensor, Any]]) -> None:
    """Like `assign`, but a variable on the meta device first gets memory to hold its value."""
    init_uninited_vars([each for _, each, _ in entries if getattr(each, "is_meta", False)])
    assign(entries)


@torch.no_grad()
def assign(entries: Iterable[tuple[str, torch.Tensor, Any]]) -> None:
    """Copy each (name, variable, value), after checking them all."""
    checked = []
    for name, variable, value in entries:
        _require_tensor(variable := for_torch(variable), "set_vars")
        value = as_tensor(for_torch(value), f"The value for {name}")
        if value.shape != variable.shape:
            raise Error(
                f"The value for {name} has shape {list(value.shape)}, but the variable has shape "
                f"{list(variable.shape)}. Nothing was changed."
            )
        if value.is_complex() or not variable.is_floating_point():  # `copy_` could lose data
            as_type(value, variable.dtype, f"The value for {name}")
        checked.append((variable, value))
    variables, given = [variable for variable, _ in checked], [value for _, value in checked]
    with claim(reads=given, writes=variables):
        # A value that is itself being set, as in a swap, must be read before any write.
        written = {variable.untyped_storage().data_ptr() for variable in variables}
        values = [x.clone() if x.untyped_storage().data_ptr() in written else x for x in given]
        for variable, value in zip(variables, values, strict=True):
            host_copies.write(variable, value)
    autograd_history.note_writes(variables)


def caught_up(exact: torch.Tensor, variable: torch.Tensor) -> torch.Tensor:
    """The float32 copy of a 16-bit variable, with any values that the user has set since."""
    return torch.where(exact.to(variable.dtype) == variable, exact, variable)


def _require_tensor(variable: Any, caller: str) -> None:
    if not isinstance(variable, torch.Tensor):
        raise Error(
            f"{caller} takes variables, not {type(variable).__name__} objects. Get one by name "
            "with net.vars[name]."
        )
