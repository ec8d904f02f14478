"""Settings, and questions about devices."""

from collections import namedtuple
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from tensorboard.compat.proto import config_pb2, rewriter_config_pb2

from torchtfutil.base.devices import memory_limit
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ir.shapes import Dimension, TensorShape
from torchtfutil.compat.ops.types import keep_version_1_behavior
from torchtfutil.compat.scripts.graph.program_devices import count_gpus
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.towers.placement import gpu_kind

# The choice of devices and the number of threads have an effect. The rest tunes TensorFlow itself.
for _name in ("ConfigProto", "GPUOptions", "GraphOptions", "OptimizerOptions"):
    program(_name, f"core.protobuf.config_pb2.{_name}")(getattr(config_pb2, _name))
for _name in ("RunOptions", "RunMetadata"):
    program(_name, f"core.protobuf.config_pb2.{_name}")(getattr(config_pb2, _name))
program("core.protobuf.rewriter_config_pb2.RewriterConfig")(rewriter_config_pb2.RewriterConfig)

for _name in ("v2_tensorshape", "tensor_equality"):
    program(f"disable_{_name}")(keep_version_1_behavior)

# These choose between two ways in which TensorFlow does the same thing, so they are only noted.
_switches = {"resource_variables": False, "control_flow_v2": False}


def _offer_switch(name: str) -> None:
    program(f"enable_{name}")(lambda: _switches.update({name: True}))
    program(f"disable_{name}")(lambda: _switches.update({name: False}))
    program(f"{name}_enabled")(lambda: _switches[name])


for _name in _switches:
    _offer_switch(_name)


@program("enable_eager_execution", "enable_v2_behavior")
def enable_eager_execution(*args: Any, **kwargs: Any) -> NoReturn:
    supervisor.unsupported("eager execution")


PhysicalDevice = namedtuple("PhysicalDevice", "name device_type")
_CPU_MEMORY = 2**28  # what TensorFlow reports, whatever there is


def _devices(kind: str | None = None) -> list[tuple[str, int]]:
    found = [("CPU", 0), *(("GPU", index) for index in range(count_gpus()))]
    return [each for each in found if kind in (None, each[0])]


@program("python.client.device_lib.list_local_devices")
def list_local_devices(session_config: Any = None) -> list[SimpleNamespace]:
    return [_described(*each) for each in _devices()]


def _described(kind: str, index: int) -> SimpleNamespace:
    memory, text = _CPU_MEMORY, ""
    if kind == "GPU" and gpu_kind().type != "cuda":  # only CUDA's have properties
        memory, text = memory_limit(gpu_kind()), f"device: {index}, name: {gpu_kind()}"
    elif kind == "GPU":
        card = torch.cuda.get_device_properties(index)
        memory = card.total_memory
        text = f"device: {index}, name: {card.name}, compute capability: {card.major}.{card.minor}"
    name = f"/device:{kind}:{index}"
    return SimpleNamespace(
        name=name, device_type=kind, memory_limit=memory, physical_device_desc=text
    )


@program("config.experimental.list_physical_devices")
def list_physical_devices(device_type: str | None = None) -> list[PhysicalDevice]:
    return [PhysicalDevice(f"/physical_device:{k}:{i}", k) for k, i in _devices(device_type)]


@program("config.experimental.set_memory_growth", "config.set_soft_device_placement")
@program("debugging.set_log_device_placement")
def tune_tensorflow(*args: Any, **kwargs: Any) -> None:
    """torch always takes memory as it needs it, and an op runs where it can."""


# How TensorFlow adds up gradients changes only its use of memory.
for _value, _name in enumerate(("ADD_N", "EXPERIMENTAL_TREE", "EXPERIMENTAL_ACCUMULATE_N")):
    program(f"AggregationMethod.{_name}")(_value)
program("AggregationMethod.DEFAULT")(0)


for _name, _member in {
    "executing_eagerly": lambda: False,
    "python.ops.summary_op_util.skip_summary": lambda: False,  # true only for later replicas
    "test.is_gpu_available": lambda *args, **kwargs: bool(_devices("GPU")),
    "test.is_built_with_cuda": torch.backends.cuda.is_built,
    "test.gpu_device_name": lambda: "/device:GPU:0" if _devices("GPU") else "",
    # Pickles refer to these by the modules in which TensorFlow defines them.
    "python.framework.dtypes.as_dtype": dtypes.as_dtype,
    "python.framework.tensor_shape.Dimension": Dimension,
    "python.framework.tensor_shape.TensorShape": TensorShape,
    "python.framework.tensor_shape.TensorShapeV1": TensorShape,
}.items():
    program(_name)(_member)
