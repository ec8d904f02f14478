"""Summaries, which each call hands to the session, and set-up functions that do nothing."""

from contextvars import ContextVar
from typing import Any

from torch import fx

from torchtfutil.base.errors import printable
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.kernels import summary_kernels
from torchtfutil.compat.ops import types
from torchtfutil.compat.ops.registry import provide, tf
from torchtfutil.compat.trace import Tensor, convert, tracer
from torchtfutil.compat.trace.conversion import as_int
from torchtfutil.state import summaries

#: False while tracing for an export, which has no session to record in.
is_recorded = ContextVar("summaries are recorded", default=True)
_LONGEST_TAG = 200


def _record(kind: str, tag: str, value: Tensor, *conditions: Tensor) -> list[fx.Node]:
    """Returns the nodes that a control dependency on this summary must wait for."""
    trace = tracer.current()
    if trace.is_template or not is_recorded.get():
        return [] if value.node is None else [value.node]
    tag = printable("".join(tag)[:_LONGEST_TAG])
    node = trace.call(summary_kernels.record, kind, tag, value, *conditions)
    if not trace.is_program:  # which records only what it runs, as in TensorFlow
        trace.block.summaries.append(node)
    return [node]


@provide("dnnlib.tflib.autosummary tfutil")
def autosummary(name: str, value: Any, passthru: Any = None, condition: Any = True) -> Any:
    result = value if passthru is None else passthru
    if supervisor.current().importing:
        return result
    if tracer.in_program() and not any(isinstance(x, Tensor) for x in (value, passthru, condition)):
        return summaries.autosummary(name, value, passthru, condition)
    conditions = [] if condition is True else [convert(condition, dtypes.bool_)]
    nodes = _record("average", name, convert(value), *conditions)
    is_in_graph = isinstance(value, Tensor) or tracer.in_program()
    return types.identity_after(nodes, result) if is_in_graph else result


def _summary(kind: str, name: str, value: Any, suffix: str = "") -> Tensor:
    """Returns a tensor, so that the summary can be a control dependency."""
    trace = tracer.current()
    tag = trace.store.qualified(trace.unique_path(name)) + suffix
    return types.identity_after(_record(kind, tag, convert(value)), True)


@tf("summary.scalar", "contrib.summary.scalar")
def scalar(name: str, tensor: Any, *args: Any, **options: Any) -> Tensor:
    return _summary("scalar", name, tensor)


@tf("summary.histogram", "contrib.summary.histogram")
def histogram(name: str, values: Any = None, *args: Any, tensor: Any = None, **options: Any) -> Any:
    return _summary("histogram", name, tensor if values is None else values)


@tf("summary.image")
def image(name: str, tensor: Any, max_outputs: Any = 3, *args: Any, **options: Any) -> Tensor:
    return _summary("image", name, convert(tensor)[: as_int(max_outputs)], "/image")


@tf("contrib.summary.image")
def contrib_image(
    name: str, tensor: Any, bad_color: Any = None, max_images: Any = 3, *args: Any, **options: Any
) -> Tensor:
    return image(name, tensor, max_images)


@tf("summary.audio", "summary.text", "summary.tensor_summary")
@provide("dnnlib.tflib", "autosummary.autoimages")
def unwritten(name: Any = None, *args: Any, **options: Any) -> Tensor:
    """These kinds are not written. `save_summaries` warns of each by its name."""
    return _summary("other", name if isinstance(name, str) else "summary", True)


@tf("summary.merge", "summary.merge_all")
def merge(*args: Any, **kwargs: Any) -> Tensor:
    return convert(True)


@tf("contrib.nccl.python.ops.nccl_ops._validate_and_load_nccl_so")
@provide("dnnlib.tflib dnnlib.tflib.tfutil", "init_tf", "assert_tf_initialized")
@provide("tfutil", "init_tf")
def ignore(*args: Any, **kwargs: Any) -> None:
    pass
