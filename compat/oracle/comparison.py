"""One call of a network, here and in real TensorFlow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchtfutil.base import modes
from torchtfutil.base.arrays import to_numpy
from torchtfutil.base.errors import Error
from torchtfutil.compat.graphs.graph_module import GraphModule
from torchtfutil.compat.kernels.string_values import for_caller
from torchtfutil.compat.oracle.graph_session import GraphSession
from torchtfutil.compat.oracle.source_session import SourceSession
from torchtfutil.compat.runtime.traced_module import observer
from torchtfutil.network.network import Network
from torchtfutil.state.variables import set_vars

_JPEG = (b"\xff\xd8\xff", b"_9j_")  # how one starts, and how its base64 does


@dataclass
class Comparison:
    """Differences by name, as fractions of TensorFlow's largest magnitude."""

    outputs: list[tuple[str, float]]
    #: The steps of the unoptimised graph, in the order in which they ran.
    steps: dict[str, float]


def compare(
    net: Network,
    inputs: Sequence[np.ndarray],
    kwargs: Mapping[str, Any],
    seed: int,
    decode: Callable[[bytes], np.ndarray | None],
) -> Comparison:
    """`decode` gives the pixels or samples of a file, which two encoders may pack differently."""
    start = {name: to_numpy(variable) for name, variable in net.vars.items()}
    steps: dict[str, np.ndarray] = {}

    def keep(path: str, value: torch.Tensor) -> None:
        steps[path] = to_numpy(value) if torch.is_tensor(value) else for_caller(value)

    for watcher in (keep, None):
        torch.manual_seed(seed)
        try:
            with modes.holding(observer, watcher):
                outputs = net.run(*inputs, return_as_list=True, **kwargs)
        finally:
            set_vars({net.vars[name]: value for name, value in start.items()})
    graph = net.module.function if isinstance(net.module, GraphModule) else None
    try:
        oracle = SourceSession(net) if graph is None else GraphSession(graph, start)
        with oracle.session:
            expected, layers = oracle.run(inputs, kwargs, steps)
    except Error:
        raise
    except Exception as error:  # stored source can raise anything
        reason = str(getattr(error, "message", error)).strip()[:400].rstrip(".")
        raise Error(
            f"The installed TensorFlow cannot run {net.name}, so there is nothing to compare with "
            f"({type(error).__name__}: {reason})."
        ) from error

    def files_apart(ours: bytes, theirs: bytes) -> float:
        a, b = decode(ours), decode(theirs)
        return np.inf if a is None or b is None else difference(a, b, ours.startswith(_JPEG))

    def apart(ours: Any, theirs: Any) -> float:
        if not isinstance(ours, bytes) and ours.dtype != object:
            return difference(ours, theirs)
        a, b = np.array(ours, object), np.array(theirs, object)
        files = [(x, y) for x, y in zip(a.flat, b.flat, strict=False) if x != y]
        return (
            max((files_apart(*each) for each in files), default=0) if a.shape == b.shape else np.inf
        )

    ends = zip(net.output_names, outputs, expected, strict=True)
    return Comparison(
        [(name, apart(ours, theirs)) for name, ours, theirs in ends],
        {path: apart(ours, layers[path]) for path, ours in steps.items() if path in layers},
    )


def difference(ours: np.ndarray, theirs: Any, is_lossy: bool = False) -> float:
    """Infinite for another shape, or where only one of the two is finite."""
    a, b = (np.asarray(x).astype(complex if np.iscomplexobj(x) else float) for x in (ours, theirs))
    if a.shape != b.shape:
        return np.inf
    finite = np.isfinite(b)
    is_alike = np.array_equal(a[~finite], b[~finite], equal_nan=True)
    if not (is_alike and np.isfinite(a[finite]).all()):
        return np.inf
    largest = np.abs(a[finite] - b[finite]).max(initial=0)
    if is_lossy or (largest == 1 and ours.dtype == np.uint8):
        # Any noise tips some levels over, or some blocks of a JPEG. The mean tells how large it is.
        largest = np.abs(a - b).mean()
    return float(largest / (np.abs(b[finite]).max(initial=0) or 1))
