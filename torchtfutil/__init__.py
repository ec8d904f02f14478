"""Networks from NVIDIA's TensorFlow 1 utilities, in PyTorch and without TensorFlow.

The names listed here are the public interface. Everything in the submodules is internal.
"""

from torchtfutil import layers as layers
from torchtfutil.base.dotted_names import (
    call_func_by_name,
    find_obj_in_module,
    import_module,
    import_obj,
)
from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import Error, NetworkWarning
from torchtfutil.base.film_writer import save_film
from torchtfutil.base.limits import limits
from torchtfutil.base.maths import (
    exp2,
    flatten,
    is_tf_expression,
    lerp,
    lerp_clip,
    log2,
    shape_to_list,
)
from torchtfutil.base.pickled_names import _unpickle as _unpickle  # what pickles call
from torchtfutil.base.pil_images import image_grid, to_pil
from torchtfutil.base.pixel_ranges import convert_images_from_uint8, convert_images_to_uint8
from torchtfutil.base.process_group import get_rank, get_world_size
from torchtfutil.checkpoints import RestoreReport, load_checkpoint_vars, save_checkpoint_vars
from torchtfutil.checkpoints.module_checkpoint import save_checkpoint
from torchtfutil.checkpoints.proposal import Proposal
from torchtfutil.checkpoints.restoration import restore
from torchtfutil.datasets.record_dataset import TFRecordDataset
from torchtfutil.drawing.direction_files import Directions
from torchtfutil.drawing.direction_search import find_directions
from torchtfutil.drawing.film_paths import interpolate
from torchtfutil.drawing.latent_files import Latents
from torchtfutil.drawing.painter import Painter
from torchtfutil.drawing.seeds import seed_latents
from torchtfutil.drawing.stills import generate, map_seeds, mix_styles
from torchtfutil.drawing.walks import contact_sheet, walk
from torchtfutil.exporting.export_check import ExportReport
from torchtfutil.exporting.format_choice import export
from torchtfutil.gan.augmenter import Augmenter
from torchtfutil.gan.blends import blend
from torchtfutil.gan.run_options import train
from torchtfutil.judging.feature_network import FeatureNetwork
from torchtfutil.judging.judge import Judge, compute_metrics
from torchtfutil.judging.metric_kinds import Score
from torchtfutil.judging.projection import Projection, project
from torchtfutil.network.network import Network
from torchtfutil.network.stored_state import network_import_handlers
from torchtfutil.network.variable_copies import CopyReport
from torchtfutil.porting.mapping_proposal import propose_mapping
from torchtfutil.porting.port_comparison import PortReport, compare_port
from torchtfutil.state.scopes import (
    AUTO_REUSE,
    absolute_name_scope,
    absolute_variable_scope,
    get_variable_scope,
    name_scope,
    variable_scope,
)
from torchtfutil.state.session import (
    Session,
    create_session,
    get_default_session,
    init_tf,
    run,
    run_in_session,
)
from torchtfutil.state.summaries import (
    autosummary,
    create_summary_writer,
    finalize_autosummaries,
    save_summaries,
)
from torchtfutil.state.variables import get_variable, init_uninited_vars, set_vars
from torchtfutil.storage.loader import load, load_graph
from torchtfutil.storage.saved_file import save
from torchtfutil.training.optimizer import Optimizer

__version__ = "0.1.0"

__all__ = [
    "AUTO_REUSE",
    "Augmenter",
    "CopyReport",
    "Directions",
    "EasyDict",
    "Error",
    "ExportReport",
    "FeatureNetwork",
    "Judge",
    "Latents",
    "Network",
    "NetworkWarning",
    "Optimizer",
    "Painter",
    "PortReport",
    "Projection",
    "Proposal",
    "RestoreReport",
    "Score",
    "Session",
    "TFRecordDataset",
    "absolute_name_scope",
    "absolute_variable_scope",
    "autosummary",
    "blend",
    "call_func_by_name",
    "compare_port",
    "compute_metrics",
    "contact_sheet",
    "convert_images_from_uint8",
    "convert_images_to_uint8",
    "create_session",
    "create_summary_writer",
    "exp2",
    "export",
    "finalize_autosummaries",
    "find_directions",
    "find_obj_in_module",
    "flatten",
    "generate",
    "get_default_session",
    "get_rank",
    "get_variable",
    "get_variable_scope",
    "get_world_size",
    "image_grid",
    "import_module",
    "import_obj",
    "init_tf",
    "init_uninited_vars",
    "interpolate",
    "is_tf_expression",
    "lerp",
    "lerp_clip",
    "limits",
    "load",
    "load_checkpoint_vars",
    "load_graph",
    "log2",
    "map_seeds",
    "mix_styles",
    "name_scope",
    "network_import_handlers",
    "project",
    "propose_mapping",
    "restore",
    "run",
    "run_in_session",
    "save",
    "save_checkpoint",
    "save_checkpoint_vars",
    "save_film",
    "save_summaries",
    "seed_latents",
    "set_vars",
    "shape_to_list",
    "to_pil",
    "train",
    "variable_scope",
    "walk",
]
