"""The members of `tfutil` and `dnnlib`."""

import math
from collections.abc import Callable
from typing import Any

from torchtfutil.base import dotted_names, maths, pixel_ranges
from torchtfutil.base.easydict import EasyDict
from torchtfutil.compat.scripts import downloads, submission
from torchtfutil.compat.scripts.script_network import Network, Optimizer
from torchtfutil.network.stored_state import network_import_handlers
from torchtfutil.state import scopes, session, summaries, variables


def import_handler(handler_func: Callable[..., Any]) -> Callable[..., Any]:
    network_import_handlers.append(handler_func)
    return handler_func


def call_func_by_name(*args: Any, func_name: str, **kwargs: Any) -> Any:
    return dotted_names.import_obj(func_name)(*args, **kwargs)


def construct_class_by_name(*args: Any, class_name: str, **kwargs: Any) -> Any:
    return dotted_names.import_obj(class_name)(*args, **kwargs)


def format_time(seconds: float) -> str:
    """As in 5s, 1m 05s, 2h 01m 05s and 3d 02h 01m."""
    minutes, whole = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = list(zip((*divmod(hours, 24), minutes, whole), "dhms", strict=True))
    while len(parts) > 1 and not parts[0][0]:
        del parts[0]
    return " ".join(f"{n:0{2 if i else 1}d}{unit}" for i, (n, unit) in enumerate(parts[:3]))


def _from(module: Any, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def _under(package: str, members: dict[str, Any]) -> dict[str, Any]:
    return {f"{package}.{name}": member for name, member in members.items()}


_COMMON = {
    "Network": Network,
    "Optimizer": Optimizer,
    **_from(session, "init_tf create_session run"),
    **_from(variables, "set_vars"),
    **_from(maths, "is_tf_expression shape_to_list flatten log2 exp2 lerp lerp_clip"),
    **_from(scopes, "absolute_name_scope absolute_variable_scope"),
    **_from(pixel_ranges, "convert_images_from_uint8 convert_images_to_uint8"),
}
_SUMMARIES = _from(summaries, "autosummary finalize_autosummaries save_summaries")
_TFUTIL = {
    **_COMMON,
    **_SUMMARIES,
    "network_import_handlers": network_import_handlers,
    **_from(session, "run_in_session"),
    **_from(variables, "init_uninited_vars"),
    **_from(dotted_names, "import_module find_obj_in_module import_obj call_func_by_name"),
}
_TFLIB = {
    **_COMMON,
    **_under("autosummary", _SUMMARIES),
    "init_uninitialized_vars": lambda target_vars=None: variables.init_uninited_vars(target_vars),
    "assert_tf_initialized": session.get_default_session,  # which makes one if there is none
    "network.Network": Network,
    "network.import_handler": import_handler,
    "optimizer.Optimizer": Optimizer,
}
_UTIL = {
    "EasyDict": EasyDict,
    "Logger": submission.Logger,
    "format_time": format_time,
    "tuple_product": math.prod,
    "get_obj_by_name": dotted_names.import_obj,
    "get_module_from_obj_name": dotted_names.import_module,
    "get_obj_from_module": dotted_names.find_obj_in_module,
    "call_func_by_name": call_func_by_name,
    "construct_class_by_name": construct_class_by_name,
    **_from(downloads, "open_url is_url set_cache_dir make_cache_dir_path"),
}
_SUBMIT = {
    **_from(submission, "SubmitConfig SubmitTarget PathType submit_run make_run_dir_path"),
    **dict.fromkeys(("get_path_from_template", "convert_path"), submission.get_path_from_template),
}
_DNNLIB = {
    **_SUBMIT,
    **_under("submission.submit", _SUBMIT),
    **dict.fromkeys(("RunContext", "submission.run_context.RunContext"), submission.RunContext),
    **_under("util", _UTIL),
    **_under("tflib", _TFLIB),
    "EasyDict": EasyDict,
    "make_cache_dir_path": downloads.make_cache_dir_path,
    "submit_config": None,
}
MEMBERS = _under("tfutil", _TFUTIL) | _under("dnnlib", _DNNLIB)
