"""The members of `tfutil` and `dnnlib` that have no file of their own here."""

import inspect
import math
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from torchtfutil.base import dotted_names
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.scripts.library import downloads, submission
from torchtfutil.compat.scripts.library.script_network import Network
from torchtfutil.compat.scripts.program_names import offer
from torchtfutil.compat.trace import Tensor
from torchtfutil.network.stored_state import network_import_handlers

_UTIL, _SUBMIT = "dnnlib.util", "dnnlib dnnlib.submission dnnlib.submission.submit"


def _offer_from(module: Any, names: str, packages: str) -> None:
    for name in names.split():
        offer(packages, name)(getattr(module, name))


offer("tfutil dnnlib.tflib dnnlib.tflib.network")(Network)
offer("tfutil", "network_import_handlers")(network_import_handlers)
offer("dnnlib.tflib.network", "_import_handlers")(network_import_handlers)
offer("dnnlib.tflib", "TfExpression")(Tensor)
offer("dnnlib.tflib", "TfExpressionEx")(Tensor | int | float | np.ndarray)
_offer_from(dotted_names, "import_module find_obj_in_module import_obj call_func_by_name", "tfutil")

offer(_UTIL, "tuple_product")(math.prod)
offer(_UTIL, "get_obj_by_name")(dotted_names.import_obj)
offer(_UTIL, "get_module_from_obj_name")(dotted_names.import_module)
offer(_UTIL, "get_obj_from_module")(dotted_names.find_obj_in_module)
offer(_UTIL)(submission.Logger)
_offer_from(downloads, "open_url is_url set_cache_dir", _UTIL)
offer(f"dnnlib {_UTIL}")(downloads.make_cache_dir_path)

offer("dnnlib", "submit_config")(None)
offer("dnnlib dnnlib.submission.run_context")(submission.RunContext)
offer(_SUBMIT, "get_path_from_template", "convert_path")(submission.get_path_from_template)
_offer_from(submission, "SubmitConfig SubmitTarget PathType submit_run make_run_dir_path", _SUBMIT)
_offer_from(submission, "get_template_from_path get_user_name set_user_name_override", _SUBMIT)


@offer("dnnlib.tflib.network")
def import_handler(handler_func: Callable[..., Any]) -> Callable[..., Any]:
    network_import_handlers.append(handler_func)
    return handler_func


@offer("dnnlib.tflib dnnlib.tflib.custom_ops")
def get_plugin(cuda_file: Any, extra_nvcc_options: Any = (), *args: Any, **kwargs: Any) -> NoReturn:
    """The libraries' own two operations never ask for one here."""
    supervisor.unsupported(f"a CUDA plug-in of its own ({Path(cuda_file).name})")


@offer(_UTIL)
def call_func_by_name(*args: Any, func_name: str, **kwargs: Any) -> Any:
    return dotted_names.import_obj(func_name)(*args, **kwargs)


@offer(_UTIL)
def construct_class_by_name(*args: Any, class_name: str, **kwargs: Any) -> Any:
    return dotted_names.import_obj(class_name)(*args, **kwargs)


@offer(_UTIL)
def get_module_dir_by_obj_name(obj_name: str) -> str:
    return os.path.dirname(inspect.getfile(dotted_names.import_module(obj_name)[0]))


@offer(_UTIL)
def is_top_level_function(obj: Any) -> bool:
    home = sys.modules.get(getattr(obj, "__module__", ""))
    return callable(obj) and hasattr(home, getattr(obj, "__name__", ""))


@offer(_UTIL)
def get_top_level_function_name(obj: Any) -> str:
    is_script = obj.__module__ == "__main__"
    return f"{Path(inspect.getfile(obj)).stem if is_script else obj.__module__}.{obj.__name__}"


@offer(_UTIL)
def is_pickleable(obj: Any) -> bool:
    try:
        return bool(pickle.dumps(obj))
    except Exception:  # an object's own `__reduce__` may raise anything
        return False


@offer(_UTIL)
def format_time(seconds: float) -> str:
    """As in 5s, 1m 05s, 2h 01m 05s and 3d 02h 01m."""
    minutes, whole = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = list(zip((*divmod(hours, 24), minutes, whole), "dhms", strict=True))
    while len(parts) > 1 and not parts[0][0]:
        del parts[0]
    return " ".join(f"{n:0{2 if i else 1}d}{unit}" for i, (n, unit) in enumerate(parts[:3]))
