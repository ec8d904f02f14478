"""The summaries of tflib and tf.contrib. They have no part in a result, so none is recorded."""

from contextvars import ContextVar
from typing import Any

from torchtfutil.compat.ops.registry import provide, tf
from torchtfutil.compat.trace.conversion import convert
from torchtfutil.compat.trace.tensor import Tensor

#: False while tracing for an export, which has no session to record in.
is_recorded = ContextVar("summaries are recorded", default=True)


@tf("summary.audio", "summary.merge", "summary.tensor_summary", "summary.merge_all")
@tf(*(f"contrib.summary.{kind}" for kind in ("scalar", "histogram", "image")))
def summary(*args: Any, **kwargs: Any) -> Tensor:
    """A tensor, so that it can be a control dependency."""
    return convert(True)


@tf("contrib.nccl.python.ops.nccl_ops._validate_and_load_nccl_so")
@provide("dnnlib.tflib", "autosummary.autoimages")
@provide("dnnlib.tflib", "init_tf", "tfutil.init_tf")
@provide("dnnlib.tflib", "assert_tf_initialized", "tfutil.assert_tf_initialized")
@provide("tfutil", "init_tf")
def ignore(*args: Any, **kwargs: Any) -> None:
    pass


@provide("dnnlib.tflib.autosummary", "autosummary")
@provide("tfutil", "autosummary")
def autosummary(name: str, value: Any, passthru: Any = None, condition: Any = True) -> Any:
    return value if passthru is None else passthru
