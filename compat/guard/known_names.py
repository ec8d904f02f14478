"""Which names the libraries had that old source was written for, whether we support them or not.

The list of TensorFlow 1.15, NumPy 1.18 and Python 3.7 is recorded. Each of its lines is a package
or class with its members. A line such as `tensorflow.Tensor()` has the members that are methods.
"""

import functools
import re
from importlib import resources

from torchtfutil.compat.ir.exposed import names

_V1 = re.compile(r"^tensorflow(\.compat\.v1\b)+")
_MAX_DEPTH = 12
_ABBREVIATIONS = {"tf": "tensorflow", "np": "numpy", "tensorflow_core": "tensorflow"}
_PYTHON_2 = names("ConfigParser Queue StringIO __builtin__ cPickle cStringIO urllib2 urlparse")

_SESSIONS = "create_session run set_vars"
_TFUTIL = f"{_SESSIONS} TfExpression TfExpressionEx init_uninitialized_vars"
# What some version of NVIDIA's libraries has, apart from what stored source is given.
_NVIDIA = {
    "dnnlib": "PathType RunContext SubmitConfig SubmitTarget convert_path get_path_from_template "
    "make_cache_dir_path make_run_dir_path submission submit_config submit_run",
    "dnnlib.tflib": f"{_TFUTIL} Optimizer custom_ops get_plugin optimizer",
    "dnnlib.tflib.autosummary": "enable_custom_scalars finalize_autosummaries save_summaries",
    "dnnlib.tflib.network": "import_handler",
    "dnnlib.tflib.ops.fused_bias_act": "activation_funcs",
    "dnnlib.tflib.tfutil": _TFUTIL,
    "dnnlib.util": "Logger ask_yes_no construct_class_by_name copy_files_and_create_dirs "
    "format_time get_dtype_and_ctype get_module_dir_by_obj_name get_module_from_obj_name "
    "get_obj_from_module get_top_level_function_name is_pickleable is_top_level_function is_url "
    "list_dir_recursively_with_ignore make_cache_dir_path open_url set_cache_dir tuple_product",
    "tfutil": f"{_SESSIONS} Network Optimizer finalize_autosummaries find_obj_in_module "
    "import_module init_uninited_vars network_import_handlers save_summaries",
}
_NETWORK_METHODS = names(
    "clone convert copy_own_vars_from copy_trainables_from copy_vars_from find_var get_output_for "
    "get_var get_var_local_name list_layers list_ops print_layers reset_own_vars reset_trainables "
    "reset_vars run set_var setup_as_moving_average_of setup_weight_histograms"
)
_NETWORK_FIELDS = names(
    "components input_names input_shape input_shapes input_templates name num_inputs num_outputs "
    "output_names output_shape output_shapes output_templates own_vars scope static_kwargs "
    "trainables var_global_to_local vars"
)


@functools.cache
def _members() -> dict[str, frozenset[str]]:
    text = resources.files(__package__).joinpath("known_names.txt").read_text("utf-8")
    return {name: frozenset(rest) for name, *rest in map(str.split, text.splitlines())} | {
        "tflib.Network": _NETWORK_METHODS | _NETWORK_FIELDS | set(dir(object)),
        "tflib.Network()": _NETWORK_METHODS,
    }


def members(owner: str) -> frozenset[str]:
    """Empty if the package or class is not listed."""
    listed = _members()
    return listed.get(owner) or listed.get(_V1.sub("tensorflow", owner), frozenset())


def exists(dotted: str) -> bool | None:
    """`None` if the list does not reach that far."""
    first, *rest = dotted.split(".", _MAX_DEPTH)
    owner, answer = first, first in _members() or None
    for name in rest:
        if (listed := members(owner)) and name not in listed:
            return False
        owner, answer = f"{owner}.{name}", True if listed else None
    return False if first in _PYTHON_2 else answer


def is_nvidias(dotted: str) -> bool:
    """Whether it is, or is inside, one of the names of dnnlib and tfutil that source lacks."""
    parts = dotted.split(".", _MAX_DEPTH)
    owners = (".".join(parts[:count]) for count in range(len(parts)))
    return any(x in _NVIDIA.get(owner, "").split() for owner, x in zip(owners, parts, strict=True))


def spelled_out(name: str) -> str:
    first, dot, rest = name.partition(".")
    return _ABBREVIATIONS.get(first, first) + dot + rest if dot else name


def short(name: str) -> str:
    return name.replace("tensorflow", "tf", 1) if name.startswith("tensorflow.") else name
