"""What a session has for TensorBoard: averages, histograms and other summaries."""

import math
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch

from torchtfutil.base import modes, process_group
from torchtfutil.base.arrays import as_array
from torchtfutil.base.devices import widest_float
from torchtfutil.base.errors import Error
from torchtfutil.base.torch_internals import write_summary
from torchtfutil.base.transfers import Download, arrived, upload
from torchtfutil.state.collection_store import GraphKeys
from torchtfutil.state.session import Session, get_default_session


@dataclass(frozen=True, eq=False)
class Summary:
    """Values that are encoded only when written. Calling it gives a serialised `Summary`."""

    name: str
    encode: Callable[[], Any]
    collections: frozenset[str]
    #: Its tower does not keep one of its collections, so it is written only on request.
    muted: bool

    def __call__(self) -> bytes:
        return self.encode().SerializeToString()


class _Summaries:
    """What one session has gathered since it was last saved."""

    def __init__(self) -> None:
        self.on_host: dict[str, list[float]] = {}  # name to [sum, count]
        # A sum and a count too, as parts that are yet to be added up.
        self.on_devices: dict[tuple[str, torch.device], list[torch.Tensor]] = {}
        self.histograms: dict[str, weakref.ref[Any]] = {}  # title to network
        self.pending: dict[str, Summary] = {}  # the latest of each name

    def add(self, name: str, total: float, count: float) -> None:
        sums = self.on_host.setdefault(name, [0.0, 0.0])
        sums[0] += total
        sums[1] += count

    def add_on_device(self, name: str, pair: torch.Tensor) -> None:
        parts = self.on_devices.setdefault((name, pair.device), [])
        if not parts:
            parts.append(pair)
        elif pair.dtype == torch.float64:
            parts[0] = parts[0] + pair
        else:  # float32 would drift, so what rounding leaves out is carried on (Kahan)
            due = sum(parts[1:], pair)
            total = parts[0] + due
            parts[:] = total, due - (total - parts[0])


_by_session: weakref.WeakKeyDictionary[Session, _Summaries] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def _summaries() -> _Summaries:
    session = get_default_session()
    return _by_session.get(session) or _by_session.setdefault(session, _Summaries())


def is_recording() -> bool:
    return not (modes.probing.get() or GraphKeys.SUMMARIES in _frozen_keys())


def autosummary(name: str, value: Any, passthru: Any = None, condition: Any = True) -> Any:
    """Add `value`'s elements to the average called `name`, if `condition` holds.

    Returns `passthru` if there is one, and otherwise `value` itself.

    A tensor is summed on its device, without waiting. A value whose sum is not finite is ignored,
    and so is any in a tower other than the main training tower.
    """
    if not isinstance(name, str):
        raise Error(f"autosummary takes a name first, then the value; got {type(name).__name__}.")
    if is_recording():
        _add_to_average(name, value, condition)
    return value if passthru is None else passthru


def _add_to_average(name: str, value: Any, condition: Any) -> None:
    summaries = _summaries()
    total: Any
    if isinstance(value, torch.Tensor):
        total, count = value.detach().sum(dtype=torch.float32), value.numel()
    elif isinstance(value, int | float):
        total, count = float(value), 1
    else:
        array = as_array(value, f"The value for the summary {name}")
        total, count = float(array.sum(dtype=np.float64)), array.size
    device = total.device if torch.is_tensor(total) else None
    if torch.is_tensor(condition) and not condition.is_cpu and (not device or total.is_cpu):
        # Reading the condition would wait for its GPU, so the value is sent there.
        total, device = torch.from_numpy(np.array(float(total))), condition.device
    if device is not None:
        total = upload(total.to(widest_float(device)), device)
        is_wanted = (
            upload(condition.bool(), device) if torch.is_tensor(condition) else bool(condition)
        )
        pair = torch.stack([total, torch.full_like(total, count)])
        with _lock:
            summaries.add_on_device(name, torch.where(total.isfinite() & is_wanted, pair, 0.0))
    elif condition and math.isfinite(total):
        with _lock:
            summaries.add(name, total, count)


def add_summary(name: str, encode: Callable[[], Any], collections: Any) -> Summary:
    """Keep a summary for the next `save_summaries`, in place of any earlier one of this name."""
    keys = _keys(GraphKeys.SUMMARIES if collections is None else collections)
    summary = Summary(name, encode, keys - _frozen_keys(), bool(keys & _frozen_keys()))
    for key in keys:
        get_default_session()._collections.add(key, summary, token=name)
    if summary.collections and not modes.probing.get():
        summaries = _summaries()
        with _lock:
            # Towers may share a name, and a muted one must not displace the main tower's summary.
            summaries.pending[f"{name}:muted" if summary.muted else name] = summary
    return summary


def channels_last(
    x: torch.Tensor, what: str, depths: Container[int] = (1, 3)
) -> torch.Tensor | None:
    """Pictures in TensorFlow's layout, from that or torch's. `None` if neither fits.

    The axes are [batch, (time,) height, width, channels, (samples)].
    """
    last = min(x.ndim - 1, 4)
    first, second, third = x.shape[last - 2 : last + 1]
    if third in (1, 3) or (third in depths and first not in (1, 3)):
        return x
    if first not in depths:
        return None
    if first == second != third:
        raise Error(
            f"{what} has shape {list(x.shape)}, which may be thin pictures or {first} x {first} "
            "feature maps. Move the channels of pictures behind the width, and leave maps out."
        )
    return x.movedim(last - 2, last)


def _frozen_keys() -> frozenset[str]:
    return run.frozen_keys if (run := modes.tower.get()) else frozenset()


def _keys(collections: Any) -> frozenset[str]:
    keys = list(collections) if isinstance(collections, list | tuple | set) else [collections]
    if not all(isinstance(key, str) for key in keys):
        raise Error(f"collections must be a list of collection names, not {collections!r}.")
    return frozenset(keys)


def finalize_autosummaries() -> None:
    """Wait for the devices and collect their sums, as `save_summaries` does first.

    Unlike in TensorFlow, new names are welcome afterwards.
    """
    summaries = _summaries()
    with _lock:
        found = arrived([Download(parts) for parts in summaries.on_devices.values()])
        for (name, _), parts in zip(summaries.on_devices, found, strict=True):
            for each in parts:
                summaries.add(name, *each.tolist())
        summaries.on_devices.clear()


def save_summaries(
    filewriter: Any, global_step: Any = None, *, collections: str | Iterable[str] | None = None
) -> dict[str, float]:
    """Write the averages since the last call, over all ranks, and start new ones.

    Every rank must call this, and gets the averages. Rank 0 writes them to its `SummaryWriter`;
    `None` in place of one writes nothing. Rank 0's waiting summaries of `torchtfutil.video` are
    written too. `collections` narrows the choice; averages belong to `GraphKeys.SUMMARIES`.
    """
    if filewriter is not None and not hasattr(filewriter, "add_scalar"):
        raise Error(
            f"save_summaries needs a SummaryWriter, not a {type(filewriter).__name__}. "
            "create_summary_writer(folder) makes one."
        )
    step = None if global_step is None else int(global_step)
    keys = None if collections is None else _keys(collections)
    has_averages = keys is None or GraphKeys.SUMMARIES in keys
    averages = take_averages() if has_averages else None
    write_summaries(filewriter if process_group.get_rank() == 0 else None, step, averages, keys)
    return averages or {}


def take_averages() -> dict[str, float]:
    """The averages over all ranks since the last call. Every rank must call this."""
    finalize_autosummaries()
    summaries, merged = _summaries(), _Summaries()
    with _lock:
        own, summaries.on_host = summaries.on_host, {}
    for sums in process_group.gather(own):
        for name, (total, count) in sums.items():
            merged.add(name, total, count)
    return {name: total / count for name, (total, count) in merged.on_host.items() if count}


def write_summaries(
    writer: Any,
    step: int | None,
    averages: dict[str, float] | None,
    keys: frozenset[str] | None = None,
) -> None:
    """Write the waiting summaries, and any averages with the histograms. One rank can do it."""
    summaries = _summaries()
    if writer is not None and averages is not None:
        for name, average in averages.items():
            writer.add_scalar(name, average, step)
        for title, reference in summaries.histograms.items():
            if (network := reference()) is not None:
                _write_histograms(writer, title, network.trainables, step)
    for slot, summary in summaries.pending.copy().items():
        if summary.muted if keys is None else not keys & summary.collections:
            continue
        if writer is not None:
            write_summary(writer, summary.encode(), step)
        with _lock:
            if summaries.pending.get(slot) is summary:
                del summaries.pending[slot]
    if writer is not None:
        writer.flush()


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
    if process_group.get_rank() != 0:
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
