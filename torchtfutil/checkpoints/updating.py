"""The parts of tensorpack's `varmanip` that work on a session's variables."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torchtfutil.arrays import as_array, as_torch_dtype, dtype_name
from torchtfutil.checkpoints import session_variables
from torchtfutil.checkpoints.dictionaries import save_checkpoint_vars
from torchtfutil.collection_store import GraphKeys
from torchtfutil.compat.checkpoints.reader import without_output_index
from torchtfutil.errors import Error, suggestion, warn
from torchtfutil.session import Session, get_default_session
from torchtfutil.variables import fill

_NOT_TRANSPOSED = " That is no transposition: to fill torch's layers, use torchtfutil.restore."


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
    """Sets variables by name. Unlike `restore`, it reshapes a value that has the right size.

    `vars_to_update` is a list of the session's variables, a dict by name, a `Network` or a module.
    """

    def __init__(
        self, sess: Session | None, vars_to_update: Any, ignore_mismatch: bool = False
    ) -> None:
        self.sess = session_variables.session_or_default(sess)
        self.ignore_mismatch = ignore_mismatch
        variables = session_variables.named(vars_to_update, self.sess)
        self.name_map = {f"{name}:0": variable for name, variable in variables.items()}

    @staticmethod
    def relaxed_value_for_var(
        value: Any, var: torch.Tensor, ignore_mismatch: bool = False
    ) -> np.ndarray | None:
        """`value` reshaped and cast for `var`, with a warning for each change.

        Floats cast to any float, and integers only to a wider type. A value of another size is an
        error, or `None` with `ignore_mismatch`.
        """
        if not isinstance(var, torch.Tensor):
            raise Error(f"The value comes first and then a variable, not a {type(var).__name__}.")
        return _relaxed(value, var, ignore_mismatch, "the variable")

    def update(self, prms: Mapping[str, Any]) -> None:
        """All of them, or none if one does not fit. The `:0` of a name is optional."""
        if not (isinstance(prms, Mapping) and all(isinstance(name, str) for name in prms)):
            raise Error("prms must be a dict from the variables' names to their values.")
        entries = []
        for given, value in prms.items():
            name = f"{without_output_index(given)}:0"
            if (variable := self.name_map.get(name)) is None:
                raise Error(f"{given} is not in vars_to_update.{suggestion(name, self.name_map)}")
            if (value := _relaxed(value, variable, self.ignore_mismatch, given)) is not None:
                entries.append((name, variable, value))
        with self.sess.as_default():
            fill(entries)


def _relaxed(given: Any, var: torch.Tensor, ignore_mismatch: bool, name: str) -> np.ndarray | None:
    value = as_array(given, f"The value for {name}")
    shapes = f"The value for {name} has shape {list(value.shape)}, not {list(var.shape)}"
    if value.size != var.numel():
        if not ignore_mismatch:
            raise ShapeError(f"{shapes}. Pass ignore_mismatch=True to skip it.")
        warn(f"{shapes}, so it was skipped.")
        return None
    if value.shape != var.shape:
        scrambles = value.squeeze().ndim > 1 and sorted(value.shape) == sorted(var.shape)
        warn(f"{shapes}, so it was reshaped.{_NOT_TRANSPOSED if scrambles else ''}")
        value = value.reshape(var.shape)
    wanted = np.dtype(dtype_name(var.dtype))
    if value.dtype.name != wanted.name:
        types = f"The value for {name} is {value.dtype.name}, not {wanted.name}"
        are_floats = var.is_floating_point() and as_torch_dtype(value.dtype).is_floating_point
        are_integers = value.dtype.kind in "iu" and wanted.kind in "iu"
        if not (are_floats or (are_integers and np.can_cast(value.dtype, wanted))):
            raise Error(f"{types}. Only floats, and integers that fit, are cast; convert it first.")
        warn(f"{types}, so it was cast.")
    return value.astype(wanted, copy=False)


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
