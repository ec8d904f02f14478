"""TensorFlow checkpoints, read and written without TensorFlow."""

from torchtfutil.checkpoints.dictionaries import (
    get_all_checkpoints,
    get_checkpoint_path,
    load_checkpoint_vars,
    load_chkpt_vars,
    save_checkpoint_vars,
    save_chkpt_vars,
)
from torchtfutil.checkpoints.file_variables import open_checkpoint
from torchtfutil.checkpoints.name_pairs import RestoreReport
from torchtfutil.checkpoints.roles import add_roles, get_roles, restore_variables, save_variables
from torchtfutil.checkpoints.saver import get_checkpoint_restore_saver
from torchtfutil.checkpoints.session_update import (
    SessionUpdate,
    dump_session_params,
    get_savename_from_varname,
)
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader, TensorInfo
from torchtfutil.compat.formats.checkpoints.tensor_names import is_training_name

__all__ = [
    "CheckpointReader",
    "RestoreReport",
    "SessionUpdate",
    "TensorInfo",
    "add_roles",
    "dump_session_params",
    "get_all_checkpoints",
    "get_checkpoint_path",
    "get_checkpoint_restore_saver",
    "get_roles",
    "get_savename_from_varname",
    "is_training_name",
    "load_checkpoint_vars",
    "load_chkpt_vars",
    "open_checkpoint",
    "restore_variables",
    "save_checkpoint_vars",
    "save_chkpt_vars",
    "save_variables",
]
