"""Networks from NVIDIA's TensorFlow 1 utilities, in PyTorch and without TensorFlow.

The names listed here are the public interface. Everything in the submodules is internal.
"""

from torchtfutil.blending import blend
from torchtfutil.checkpoints import RestoreReport, load_checkpoint_vars, save_checkpoint_vars
from torchtfutil.distributed import get_rank, get_world_size
from torchtfutil.easydict import EasyDict
from torchtfutil.errors import Error, NetworkWarning
from torchtfutil.exporting.checking import ExportReport
from torchtfutil.exporting.formats import export
from torchtfutil.images import convert_images_from_uint8, convert_images_to_uint8
from torchtfutil.importing import call_func_by_name, find_obj_in_module, import_module, import_obj
from torchtfutil.limits import limits
from torchtfutil.maths import exp2, flatten, is_tf_expression, lerp, lerp_clip, log2, shape_to_list
from torchtfutil.network.copying import CopyReport
from torchtfutil.network.network import Network
from torchtfutil.network.state import network_import_handlers
from torchtfutil.scopes import (
    AUTO_REUSE,
    absolute_name_scope,
    absolute_variable_scope,
    get_variable_scope,
    name_scope,
    variable_scope,
)
from torchtfutil.session import (
    Session,
    create_session,
    get_default_session,
    init_tf,
    run,
    run_in_session,
)
from torchtfutil.storage.graph_loading import load_graph
from torchtfutil.storage.loading import load
from torchtfutil.storage.restoring import restore
from torchtfutil.storage.safetensors_file import save
from torchtfutil.summaries import (
    autosummary,
    create_summary_writer,
    finalize_autosummaries,
    save_summaries,
)
from torchtfutil.training.optimizer import Optimizer
from torchtfutil.variables import get_variable, init_uninited_vars, set_vars

__version__ = "0.1.0"

__all__ = [
    "AUTO_REUSE",
    "CopyReport",
    "EasyDict",
    "Error",
    "ExportReport",
    "Network",
    "NetworkWarning",
    "Optimizer",
    "RestoreReport",
    "Session",
    "absolute_name_scope",
    "absolute_variable_scope",
    "autosummary",
    "blend",
    "call_func_by_name",
    "convert_images_from_uint8",
    "convert_images_to_uint8",
    "create_session",
    "create_summary_writer",
    "exp2",
    "export",
    "finalize_autosummaries",
    "find_obj_in_module",
    "flatten",
    "get_default_session",
    "get_rank",
    "get_variable",
    "get_variable_scope",
    "get_world_size",
    "import_module",
    "import_obj",
    "init_tf",
    "init_uninited_vars",
    "is_tf_expression",
    "lerp",
    "lerp_clip",
    "limits",
    "load",
    "load_checkpoint_vars",
    "load_graph",
    "log2",
    "name_scope",
    "network_import_handlers",
    "restore",
    "run",
    "run_in_session",
    "save",
    "save_checkpoint_vars",
    "save_summaries",
    "set_vars",
    "shape_to_list",
    "variable_scope",
]
