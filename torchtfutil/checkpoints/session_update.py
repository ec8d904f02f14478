"""The parts of tensorpack's `varmanip` that work on a session's variables."""

import itertools
import operator
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import as_array, as_tensor, as_torch_dtype, dtype_name
from torchtfutil.base.errors import Error, suggestion, warn
from torchtfutil.base.maths import survives_cast
from torchtfutil.base.names import without_output_index
from torchtfutil.checkpoints import session_variables
from torchtfutil.checkpoints.axes import Shape, rival_orders
from torchtfutil.checkpoints.dictionaries import save_checkpoint_vars
from torchtfutil.checkpoints.torch_layers import Destination
from torchtfutil.state.collection_store import GraphKeys
from torchtfutil.state.session import Session, get_default_session
from torchtfutil.state.variables import fill

_CONVERT = "Use torchtfutil.restore, which converts layouts, or convert it and call set_vars."


class ShapeError(Error, ValueError):
    """A ValueError too, as tensorpack's callers expect."""


def get_savename_from_varname(
    varname: str, varname_prefix: str | None = None, savename_prefix: str | None = None
) -> str:
    """`varname` without `varname_prefix` and the character after it, under `savename_prefix`."""
    if varname_prefix is not None and varname.startswith(varname_prefix):
        varname = varname[len(varname_prefix) + 1 :]
    return varname if savename_prefix is None else f"{savename_prefix}/{varname}"


class SessionUpdate:
    """Sets variables by name. Unlike `restore`, it reshapes a value where that keeps its meaning.

    `vars_to_update` is a list of the session's variables, a dict by name, a `Network` or a module.
    """

    def __init__(
        self, sess: Session | None, vars_to_update: Any, ignore_mismatch: bool = False
    ) -> None:
        self.sess = session_variables.session_or_default(sess)
        self.ignore_mismatch = ignore_mismatch
        variables = session_variables.named(vars_to_update, self.sess)
        session_variables.require_writable(variables, vars_to_update, self.sess, "SessionUpdate")
        self.name_map = {f"{name}:0": variable for name, variable in variables.items()}
        others = session_variables.other_names(vars_to_update, self.sess)
        self._by_other_name: dict[str, list[torch.Tensor]] = {}
        for variable in variables.values():
            for name in set(others.get(id(variable), ())):
                self._by_other_name.setdefault(f"{name}:0", []).append(variable)
        self._layers = session_variables.layers_of(vars_to_update, self.sess)

    @staticmethod
    def relaxed_value_for_var(
        value: Any, var: torch.Tensor, ignore_mismatch: bool = False
    ) -> np.ndarray | None:
        """`value` reshaped and cast for `var`, with a warning for each change.

        Floats cast to any float, and integers only to a wider type. A value of another size, or
        one that a reshape would scramble, is an error, or `None` with `ignore_mismatch`.
        """
        if not isinstance(var, torch.Tensor):
            raise Error(f"The value comes first and then a variable, not a {type(var).__name__}.")
        return _relaxed(value, var, None, ignore_mismatch, "the variable")

    def update(self, prms: Mapping[str, Any]) -> None:
        """Set the variables from a dict: all, or none if one does not fit. `:0` is optional."""
        if not (isinstance(prms, Mapping) and all(isinstance(name, str) for name in prms)):
            raise Error("prms must be a dict from the variables' names to their values.")
        entries = []
        for given, value in prms.items():
            name = f"{without_output_index(given)}:0"
            others = self._by_other_name.get(name, [])
            if (
                variable := self.name_map.get(name, others[0] if len(others) == 1 else None)
            ) is None:
                raise Error(f"{given} is not in vars_to_update.{suggestion(name, self.name_map)}")
            known, shape = self._layers.get(id(variable)), tuple(variable.shape)
            if (value := _relaxed(value, variable, known, self.ignore_mismatch, given)) is None:
                continue
            is_foreign = session_variables.needs_conversion(name[:-2], variable, self._layers)
            if is_foreign and rival_orders(shape, shape):
                raise Error(
                    f"{given} is TensorFlow's name for a variable of torch's, and its value fits "
                    f"whether or not it is transposed. {_CONVERT}"
                )
            entries.append((name, variable, value))
        with self.sess.as_default():
            fill(entries)


def _relaxed(
    given: Any, var: torch.Tensor, known: Destination | None, ignore_mismatch: bool, name: str
) -> np.ndarray | None:
    value = as_array(given, f"The value for {name}")
    shapes = f"The value for {name} has shape {list(value.shape)}, not {list(var.shape)}"
    if value.shape != var.shape:
        is_same_size = value.size == var.numel()
        known = known or session_variables.layers_of(None, get_default_session()).get(id(var))
        if not (is_same_size and _keeps_meaning(value.shape, var, known)):
            if ignore_mismatch:
                warn(f"{shapes}, so it was skipped.")
                return None
            if is_same_size:
                raise ShapeError(f"{shapes}, and a reshape could scramble it. {_CONVERT}")
            raise ShapeError(f"{shapes}. Pass ignore_mismatch=True to skip it.")
        warn(f"{shapes}, so it was reshaped.")
        value = value.reshape(var.shape)
    wanted = np.dtype(dtype_name(var.dtype))
    if value.dtype.name != wanted.name:
        types = f"The value for {name} is {value.dtype.name}, not {wanted.name}"
        are_floats = var.is_floating_point() and as_torch_dtype(value.dtype).is_floating_point
        are_integers = value.dtype.kind in "iu" and wanted.kind in "iu"
        if not (are_floats or (are_integers and np.can_cast(value.dtype, wanted))):
            raise Error(f"{types}. Only floats, and integers that fit, are cast; convert it first.")
        if not survives_cast(as_tensor(value, name), var.dtype):
            raise Error(f"{types}, and has values beyond that type's range. Clip them first.")
        warn(f"{types}, so it was cast.")
    return value.astype(wanted, copy=False)


def _keeps_meaning(shape: Shape, var: torch.Tensor, known: Destination | None) -> bool:
    """Whether a reshape only joins or only splits neighbouring axes, and is no transposition."""
    wanted = tuple(var.shape)
    if rival_orders(shape, wanted):
        return False
    # Two shapes divide the elements at the same places where these running products agree.
    ours, theirs = ({1, *itertools.accumulate(x, operator.mul)} for x in (wanted, shape))
    is_torchs = not known.is_scoped if known else isinstance(var, torch.nn.Parameter)
    long = tuple(size for size in wanted if size > 1)
    if is_torchs and len(long) > 1:  # TensorFlow's would have its axes in another order
        is_square_kernel = len(shape) > 2 and shape[-2:] == long == long[::-1] and shape[0] == 1
        return ours == theirs and not (is_square_kernel and known and known.is_kernel)
    return ours <= theirs or theirs <= ours


def dump_session_params(path: str | os.PathLike[str]) -> None:
    """Save all variables of the session's networks, and its own trainable and model variables."""
    session = get_default_session()
    store, model = session._store, session._collections.items(GraphKeys.MODEL_VARIABLES)
    left_out = {
        id(each) for name, each in store.variables().items() if not store.is_trainable(name)
    }
    left_out -= set(map(id, model))
    variables = session_variables.all_variables(session)
    save_checkpoint_vars({f"{k}:0": v for k, v in variables if id(v) not in left_out}, path)
