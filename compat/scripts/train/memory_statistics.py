"""`tf.contrib.memory_stats`. It tells of a GPU's memory, so without one every figure is 0."""

from collections.abc import Callable
from functools import partial

import torch

from torchtfutil.base.devices import memory_in_use, memory_limit
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.scripts.graph.host_calls import host_operation, host_tensors
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.trace import Operation, Tensor, convert
from torchtfutil.state.summaries import autosummary

_MEASURES: dict[str, Callable[[torch.device], int]] = {
    "BytesInUse": memory_in_use,
    "MaxBytesInUse": partial(memory_in_use, is_peak=True),
    "BytesLimit": memory_limit,
}


def _statistic(op: str) -> Callable[[], Tensor]:
    def measure(state: SessionState, probe: torch.Tensor) -> tuple[torch.Tensor]:
        """An argument arrives on the device of the operation's tower."""
        return (torch.full((), _MEASURES[op](probe.device), device=probe.device),)

    return lambda: host_tensors(op, measure, convert(0), results=[((), dtypes.int64)])[0]


for _op in _MEASURES:
    program(f"contrib.memory_stats.{_op}")(_statistic(_op))


def report_memory(name: str, after: Tensor) -> Operation:
    """An autosummary of the gigabytes that are in use on a GPU once `after` is computed."""

    def report(state: SessionState, x: torch.Tensor) -> None:
        if not x.is_cpu:
            autosummary(name, memory_in_use(x.device) / 2**30)

    return host_operation("BytesInUse", report, after, is_continuous=True)
