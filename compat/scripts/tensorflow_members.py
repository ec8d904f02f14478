"""The little of `tensorflow` that inference scripts touch: sessions, settings and variables."""

import logging
import re
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.shapes import Dimension, TensorShape
from torchtfutil.compat.scripts.alias_modules import not_covered
from torchtfutil.compat.scripts.script_network import held
from torchtfutil.compat.scripts.variable_proxies import VariableProxy
from torchtfutil.compat.trace.tensor import Op
from torchtfutil.state import session as sessions
from torchtfutil.state.session import Session, create_session


class ScriptGraph:
    """Networks belong to no graph here, so a graph can be entered and does nothing else."""

    def as_default(self) -> AbstractContextManager["ScriptGraph"]:
        return nullcontext(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        not_covered(f"Graph.{name}")


class ConfigProto(SimpleNamespace):
    """Takes any setting. The choice of devices and the number of threads have an effect."""

    def __init__(self, **settings: Any) -> None:
        options = {name: SimpleNamespace() for name in ("optimizer_options", "rewrite_options")}
        nested = {"gpu_options": SimpleNamespace(), "graph_options": SimpleNamespace(**options)}
        super().__init__(**{"device_count": {}, **nested, **settings})


class _OnlyAType(type):
    """For annotations and `isinstance`, which other libraries try on any `tensorflow`."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        not_covered(f"tf.{cls.__name__}")

    def __instancecheck__(cls, instance: Any) -> bool:
        return cls.__name__ == "Variable" and isinstance(instance, VariableProxy)


_GRAPH = ScriptGraph()


def _session(config: Any, is_default: bool) -> Session:
    config = config or ConfigProto()
    settings = {
        "device_count": config.device_count,
        "gpu_options.visible_device_list": getattr(config.gpu_options, "visible_device_list", ""),
        "intra_op_parallelism_threads": getattr(config, "intra_op_parallelism_threads", 0),
    }
    session = create_session(settings, force_as_default=is_default)
    vars(session)["graph"] = _GRAPH
    return session


def get_default_session() -> Session | None:
    """`None` until a session is set up, which tells a script to call `init_tf`."""
    session = sessions.get_default_session()
    return session if sessions._Process.configured or sessions._entered.get() else None


def global_variables(scope: str | None = None) -> list[VariableProxy]:
    found: list[Any] = [v for net in list(held.values()) for v in net.own_vars.values()]
    return [variable for variable in found if re.match(scope or "", variable.name)]


def global_variables_initializer() -> Op:
    """As in TensorFlow, this wipes the networks that were loaded before it was made."""
    networks = list(held.values())

    def initialize() -> None:
        for each in networks:
            each.reset_own_vars()

    return Op("init", initialize)


# These have no counterpart in torch.
_SWITCHES = ("disable_v2_behavior", "disable_eager_execution", "reset_default_graph")
_LEVELS = ("DEBUG", "INFO", "WARN", "ERROR", "FATAL")
_LOGGER = logging.getLogger("tensorflow")

MEMBERS: dict[str, Any] = {
    **dict.fromkeys(("__version__", "VERSION", "version.VERSION"), "1.15.5"),
    **dtypes.BY_NAME,
    **dict.fromkeys(_SWITCHES, lambda *args, **kwargs: None),
    **{name: _OnlyAType(name, (), {}) for name in ("Tensor", "Variable", "Operation")},
    "Session": lambda target="", graph=None, config=None: _session(config, False),
    "InteractiveSession": lambda target="", graph=None, config=None: _session(config, True),
    "get_default_session": get_default_session,
    "ConfigProto": ConfigProto,
    "GPUOptions": SimpleNamespace,
    "Graph": ScriptGraph,
    "get_default_graph": lambda: _GRAPH,
    "device": lambda device_name_or_function: nullcontext(),
    "name_scope": lambda name, default_name=None, values=None: nullcontext(name),
    "executing_eagerly": lambda: False,
    "is_tensor": lambda x: False,  # matplotlib asks, and would then call TensorFlow
    **dict.fromkeys(("set_random_seed", "random.set_random_seed"), torch.manual_seed),
    "assign": lambda ref, value, *args, **kwargs: ref.assign(value),
    "global_variables": global_variables,
    "trainable_variables": lambda scope=None: [v for v in global_variables(scope) if v.trainable],
    "global_variables_initializer": global_variables_initializer,
    **{f"logging.{level}": getattr(logging, level) for level in _LEVELS},
    "logging.set_verbosity": _LOGGER.setLevel,
    "get_logger": lambda: _LOGGER,
    "test.is_gpu_available": lambda *args, **kwargs: torch.cuda.is_available(),
    "test.is_built_with_cuda": torch.backends.cuda.is_built,
    "test.gpu_device_name": lambda: "/device:GPU:0" if torch.cuda.is_available() else "",
    # Pickles refer to these by the modules in which TensorFlow defines them.
    **dict.fromkeys(("as_dtype", "python.framework.dtypes.as_dtype"), dtypes.as_dtype),
    **dict.fromkeys(("Dimension", "python.framework.tensor_shape.Dimension"), Dimension),
    **dict.fromkeys(("TensorShape", "python.framework.tensor_shape.TensorShape"), TensorShape),
    "python.framework.tensor_shape.TensorShapeV1": TensorShape,
}
