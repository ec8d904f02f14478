"""The members of `tfutil` and `dnnlib`."""

import math
from collections.abc import Callable
from typing import Any

from torchtfutil.base import dotted_names
from torchtfutil.compat.scripts.graph.program_session import Session, chosen_session, for_program
from torchtfutil.compat.scripts.library import downloads, submission
from torchtfutil.compat.scripts.library.script_network import Network
from torchtfutil.compat.scripts.program_names import PROGRAM_MEMBERS
from torchtfutil.compat.trace import Variable
from torchtfutil.network.stored_state import network_import_handlers
from torchtfutil.state import session, summaries, variables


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


def init_tf(config_dict: Any = None) -> None:
    session.init_tf(config_dict)
    chosen_session()


def create_session(config_dict: Any = None, force_as_default: bool = False) -> Session:
    return for_program(session.create_session(config_dict, force_as_default))


def run(*args: Any, **kwargs: Any) -> Any:
    return chosen_session().run(*args, **kwargs)


def set_vars(var_to_value_dict: Any) -> None:
    state, given = chosen_session().state, var_to_value_dict.items()
    variables.set_vars({state.memory_of(k) if isinstance(k, Variable) else k: v for k, v in given})


def _from(module: Any, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def _under(package: str, members: dict[str, Any]) -> dict[str, Any]:
    return {f"{package}.{name}": member for name, member in members.items()}


_COMMON = {
    "Network": Network,
    **{each.__name__: each for each in (init_tf, create_session, run, set_vars)},
}
_SUMMARIES = _from(summaries, "finalize_autosummaries save_summaries")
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
}
_UTIL = {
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
    "make_cache_dir_path": downloads.make_cache_dir_path,
    "submit_config": None,
}
PROGRAM_MEMBERS.update(_under("tfutil", _TFUTIL) | _under("dnnlib", _DNNLIB))
