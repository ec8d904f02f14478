"""Averages and histograms for TensorBoard."""

import math
import os
import re
import sys
import threading
import weakref
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

from torchtfutil import distributed
from torchtfutil.arrays import as_array
from torchtfutil.errors import Error
from torchtfutil.session import Session, get_default_session

Value = TypeVar("Value")


class _Summaries:
    """What one session has gathered since it was last saved."""

    def __init__(self) -> None:
        self.on_host: dict[str, list[float]] = {}  # name to [sum, count]
        self.on_devices: dict[tuple[str, torch.device], torch.Tensor] = {}
        self.histograms: dict[str, weakref.ref[Any]] = {}  # title to network

    def add(self, name: str, total: float, count: float) -> None:
        sums = self.on_host.setdefault(name, [0.0, 0.0])
        sums[0] += total
        sums[1] += count


_by_session: weakref.WeakKeyDictionary[Session, _Summaries] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def _summaries() -> _Summaries:
    session = get_default_session()
    return _by_session.get(session) or _by_session.setdefault(session, _Summaries())


def autosummary(name: str, value: Value) -> Value:
    """Add `value`'s elements to the average called `name`, and return `value` itself.

    A tensor is summed on its device, without waiting. A value whose sum is not finite is ignored.
    """
    if not isinstance(name, str):
        raise Error(f"autosummary takes a name first, then the value; got {type(name).__name__}.")
    summaries = _summaries()
    if isinstance(value, torch.Tensor):
        total = value.detach().sum(dtype=torch.float32).double()
        pair = torch.stack([total, torch.full_like(total, value.numel())])
        pair = torch.where(total.isfinite(), pair, 0.0)
        with _lock:
            earlier = summaries.on_devices.get((name, value.device))
            summaries.on_devices[name, value.device] = pair if earlier is None else earlier + pair
        return value
    if isinstance(value, int | float):
        amount, count = float(value), 1
    else:
        array = as_array(value, f"The value for the summary {name}")
        amount, count = float(array.sum(dtype=np.float64)), array.size
    if math.isfinite(amount):
        with _lock:
            summaries.add(name, amount, count)
    return value


def finalize_autosummaries() -> None:
    """Wait for the devices and collect their sums, as `save_summaries` does first.

    Unlike in TensorFlow, new names are welcome afterwards.
    """
    summaries = _summaries()
    with _lock:
        for (name, _), pair in summaries.on_devices.items():
            summaries.add(name, *pair.tolist())
        summaries.on_devices.clear()


def save_summaries(filewriter: Any, global_step: Any = None) -> dict[str, float]:
    """Write the averages since the last call, over all ranks, and start new ones.

    Every rank must call this, and gets the averages. Rank 0 writes them to its `SummaryWriter`;
    `None` in place of one writes nothing.
    """
    if filewriter is not None and not hasattr(filewriter, "add_scalar"):
        raise Error(
            f"save_summaries needs a SummaryWriter, not a {type(filewriter).__name__}. "
            "create_summary_writer(folder) makes one."
        )
    step = None if global_step is None else int(global_step)
    finalize_autosummaries()
    summaries, merged = _summaries(), _Summaries()
    with _lock:
        own, summaries.on_host = summaries.on_host, {}
    for sums in distributed.gather(own):
        for name, (total, count) in sums.items():
            merged.add(name, total, count)
    averages = {name: total / count for name, (total, count) in merged.on_host.items() if count}
    if filewriter is not None and distributed.get_rank() == 0:
        for name, average in averages.items():
            filewriter.add_scalar(name, average, step)
        for title, reference in summaries.histograms.items():
            if (network := reference()) is not None:
                _write_histograms(filewriter, title, network.trainables, step)
        filewriter.flush()
    return averages


def watch_weights(network: Any, title: str) -> None:
    _summaries().histograms[title] = weakref.ref(network)


def _write_histograms(writer: Any, title: str, variables: dict[str, Any], step: Any) -> None:
    for name, variable in variables.items():
        *scopes, last = re.split(r"[/.]", name)
        tag = f"{title}_{last}/{'_'.join(scopes)}" if scopes else f"{title}_toplevel/{last}"
        values = variable.detach().float().cpu()
        if (finite := values[values.isfinite()]).numel():
            writer.add_histogram(tag, finite, step)


def create_summary_writer(log_dir: str | os.PathLike[str], **kwargs: Any) -> Any:
    """A `torch.utils.tensorboard.SummaryWriter` on rank 0, and `None` on the other ranks."""
    if distributed.get_rank() != 0:
        return None
    # TensorBoard's own switch against importing TensorFlow, which takes seconds.
    switch = "tensorboard.compat.notf"
    needs_switch = "tensorflow" not in sys.modules and switch not in sys.modules
    if needs_switch:
        sys.modules[switch] = ModuleType(switch)
    try:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(os.fspath(log_dir), **kwargs)
    except OSError as error:
        raise Error(f"Cannot write summaries to {log_dir}: {error.strerror or error}.") from error
    finally:
        if needs_switch:
            del sys.modules[switch]
