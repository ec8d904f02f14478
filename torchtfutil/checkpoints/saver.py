"""video_prediction's `get_checkpoint_restore_saver`, and the saver that it gives."""

import os
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import dtype_name
from torchtfutil.base.errors import Error, listing, printable
from torchtfutil.checkpoints import session_variables
from torchtfutil.checkpoints.dictionaries import get_checkpoint_path, write_values
from torchtfutil.checkpoints.file_variables import open_checkpoint
from torchtfutil.checkpoints.session_variables import Variables
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader
from torchtfutil.network import variable_copies
from torchtfutil.state.session import Session, current_value, get_default_session
from torchtfutil.state.variables import fill

_STEP = "global_step"


def read_matching(
    variables: Variables, reader: CheckpointReader
) -> list[tuple[str, torch.Tensor, np.ndarray]]:
    """Entries for `fill`. As in TensorFlow's Saver, shapes and types must be the same."""
    stored = reader.tensors
    wrong = [f"{name} is not stored" for name in variables if name not in stored]
    wrong += variable_copies.misfits(variables, stored, "the session", reader.path)
    wrong += [
        f"{name} is stored as {stored[name].dtype_name}, not {dtype_name(variable.dtype)}"
        for name, variable in variables.items()
        if name in stored and stored[name].dtype_name != dtype_name(variable.dtype)
    ]
    if wrong:
        raise variable_copies.mismatch_error([listing(wrong, 4)], "the session", reader.path)
    return [(name, variable, reader[name]) for name, variable in variables.items()]


class Saver:
    """Variables by their stored names. `sess` is accepted, but the tensors need none."""

    def __init__(self, var_list: Variables, filename: str) -> None:
        self.var_list = var_list
        # An op is a callable here, so `sess.run(saver.saver_def.restore_op_name)` restores.
        self.saver_def = SimpleNamespace(restore_op_name=lambda: self.restore(None, filename))

    def restore(self, sess: Session | None, save_path: str | os.PathLike[str]) -> None:
        with open_checkpoint(save_path) as reader:
            fill(read_matching(self.var_list, reader))

    def save(
        self,
        sess: Session | None,
        save_path: str | os.PathLike[str],
        global_step: Any = None,
        *,
        write_meta_graph: bool = True,
        write_state: bool = True,
    ) -> str:
        """Returns the prefix. Older checkpoints are kept, and no `.meta` file is written."""
        step = "" if global_step is None else f"-{int(current_value(global_step, _STEP))}"
        return write_values(self.var_list, f"{os.fspath(save_path)}{step}", write_state=write_state)


def get_checkpoint_restore_saver(
    checkpoint: str | os.PathLike[str],
    var_list: Any = None,
    skip_global_step: bool = False,
    restore_to_checkpoint_mapping: Callable[[str, Collection[str]], str] | None = None,
) -> tuple[Saver, str]:
    """A saver of the variables that the checkpoint has, and its path. Prints the leftovers.

    The mapping gets a variable's name, with `:0`, and the stored names. It returns one of those.
    """
    path, session = get_checkpoint_path(checkpoint), get_default_session()
    given = {} if var_list is None else session_variables.named(var_list, session)
    wanted: Variables = {}
    given = given or dict(session_variables.all_variables(session))
    session_variables.require_writable(given, var_list, session, "A saver")
    with open_checkpoint(path) as reader:
        stored, others = dict(reader.tensors), session_variables.other_names(var_list, session)
        keys = session_variables.stored_names(given, others, reader)
    graph_names = session_variables.graph_names(var_list, session)
    for ours, variable in given.items():
        name = ours if isinstance(var_list, Mapping) else graph_names.get(id(variable), ours)
        key = keys.get(ours, name)
        if restore_to_checkpoint_mapping is not None:
            key = restore_to_checkpoint_mapping(f"{name}:0", stored.keys())
        if wanted.setdefault(key, variable) is not variable and key in stored:
            raise Error(
                f"{key!r} is the stored name of {name} and of another variable. Leave one of them "
                "out of var_list, or give it another with restore_to_checkpoint_mapping."
            )
    if skip_global_step:
        wanted.pop(_STEP, None)
        stored.pop(_STEP, None)
    report = variable_copies.match(wanted, stored)
    for heading, names in (
        (f"Not restored, because {path} lacks them:", report.missing),
        (f"In {path}, but without a variable to fill:", report.unused),
    ):
        if names:
            print(*map(printable, [heading, *sorted(map(str, names))]), sep="\n  ")
    if not report.copied:
        raise Error(f"{path} has none of the variables. Pass restore_to_checkpoint_mapping.")
    variables = {name: wanted[name] for name in report.copied}
    layers = session_variables.layers_of(var_list, session)
    if wrong := [
        k for k, v in variables.items() if session_variables.needs_conversion(k, v, layers)
    ]:
        raise Error(
            f"A saver copies values as they are, but torch's layers may need {listing(wrong, 4)} "
            f"of {path} in another layout. Use torchtfutil.restore, which converts them."
        )
    return Saver(variables, path), path
