"""Settings, and questions about devices."""

import logging
from types import SimpleNamespace
from typing import Any

import torch

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.shapes import Dimension, TensorShape
from torchtfutil.compat.scripts.program_names import program


@program("ConfigProto")
class ConfigProto(SimpleNamespace):
    """Takes any setting. The choice of devices and the number of threads have an effect."""

    def __init__(self, **settings: Any) -> None:
        options = {name: SimpleNamespace() for name in ("optimizer_options", "rewrite_options")}
        nested = {"gpu_options": SimpleNamespace(), "graph_options": SimpleNamespace(**options)}
        super().__init__(**{"device_count": {}, **nested, **settings})


_LOGGER = logging.getLogger("tensorflow")

for _name, _member in {
    "GPUOptions": SimpleNamespace,
    "executing_eagerly": lambda: False,
    "logging.set_verbosity": _LOGGER.setLevel,
    "get_logger": lambda: _LOGGER,
    "test.is_gpu_available": lambda *args, **kwargs: torch.cuda.is_available(),
    "test.is_built_with_cuda": torch.backends.cuda.is_built,
    "test.gpu_device_name": lambda: "/device:GPU:0" if torch.cuda.is_available() else "",
    # Pickles refer to these by the modules in which TensorFlow defines them.
    "python.framework.dtypes.as_dtype": dtypes.as_dtype,
    "python.framework.tensor_shape.Dimension": Dimension,
    "python.framework.tensor_shape.TensorShape": TensorShape,
    "python.framework.tensor_shape.TensorShapeV1": TensorShape,
}.items():
    program(_name)(_member)
