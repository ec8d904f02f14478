"""TensorFlow checkpoints, read and written without TensorFlow."""

from torchtfutil.checkpoints.dictionaries import (
    get_all_checkpoints,
    get_checkpoint_path,
    load_checkpoint_vars,
    load_chkpt_vars,
    save_checkpoint_vars,
    save_chkpt_vars,
)
from torchtfutil.checkpoints.opening import open_checkpoint
from torchtfutil.checkpoints.pairing import RestoreReport
from torchtfutil.compat.checkpoints.naming import is_training_name
from torchtfutil.compat.checkpoints.reader import CheckpointReader, TensorInfo

__all__ = [
    "CheckpointReader",
    "RestoreReport",
    "TensorInfo",
    "get_all_checkpoints",
    "get_checkpoint_path",
    "is_training_name",
    "load_checkpoint_vars",
    "load_chkpt_vars",
    "open_checkpoint",
    "save_checkpoint_vars",
    "save_chkpt_vars",
]
