"""One call of a network, here and in real TensorFlow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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

#: Gives a file's pixels or samples, if it has any, and the most that rounding can move one.
Decoder = Callable[[bytes], tuple[np.ndarray, float] | None]
_FEWEST_LEVELS = 32  # of a picture or a sound. Fewer are a mask or labels, where a step is no noise


class Difference(NamedTuple):
    """Fractions of TensorFlow's largest magnitude."""

    largest: float
    #: Only where rounding explains the largest. Any noise tips some values over to the next level,
    #: so only the mean tells how large the noise is.
    mean: float | None = None

    @property
    def size(self) -> float:
        return self.largest if self.mean is None else self.mean


@dataclass
class Comparison:
    outputs: list[tuple[str, Difference]]
    #: The steps of the unoptimised graph, in the order in which they ran.
    steps: dict[str, float]


def compare(
    net: Network,
    inputs: Sequence[np.ndarray],
    kwargs: Mapping[str, Any],
    seed: int,
    decode: Decoder,
) -> Comparison:
    start = {name: to_numpy(variable) for name, variable in net.vars.items()}
    steps: dict[str, np.ndarray] = {}

    def keep(path: str, value: torch.Tensor) -> None:
        steps[path] = to_numpy(value) if torch.is_tensor(value) else for_caller(value)

    for watcher in (keep, None):
        torch.manual_seed(seed)
        try:
            with modes.holding(observer, watcher):
                outputs = net.run(*inputs, return_as_list=True, per_row=(), **kwargs)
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
    ends = zip(net.output_names, outputs, expected, strict=True)
    return Comparison(
        [(name, difference(ours, theirs, decode)) for name, ours, theirs in ends],
        {k: difference(ours, layers[k], decode).size for k, ours in steps.items() if k in layers},
    )


def difference(ours: Any, theirs: Any, decode: Decoder) -> Difference:
    """Files are compared by what they hold, which two encoders may pack differently."""
    if not isinstance(ours, bytes) and ours.dtype != object:
        return _of_numbers(ours, theirs, int(ours.dtype == np.uint8))
    a, b = np.array(ours, object), np.array(theirs, object)
    if a.shape != b.shape:
        return Difference(np.inf)
    found = [_of_files(x, y, decode) for x, y in zip(a.flat, b.flat, strict=True) if x != y]
    return max(found, key=lambda each: each.size, default=Difference(0))


def _of_files(ours: bytes, theirs: bytes, decode: Decoder) -> Difference:
    a, b = decode(ours), decode(theirs)
    if a is None or b is None or ours[:3] != theirs[:3]:  # the start tells the format
        return Difference(np.inf)
    return _of_numbers(a[0], *b)


def _of_numbers(ours: np.ndarray, theirs: Any, rounding: float) -> Difference:
    """Infinite for another shape, or where only one of the two is finite."""
    a, b = (np.asarray(x).astype(complex if np.iscomplexobj(x) else float) for x in (ours, theirs))
    if a.shape != b.shape:
        return Difference(np.inf)
    finite = np.isfinite(b)
    is_alike = np.array_equal(a[~finite], b[~finite], equal_nan=True)
    if not (is_alike and np.isfinite(a[finite]).all()):
        return Difference(np.inf)
    gaps, peak = np.abs(a[finite] - b[finite]), float(np.abs(b[finite]).max(initial=0))
    largest = float(gaps.max(initial=0))
    if 0 < largest <= rounding and peak >= _FEWEST_LEVELS:
        return Difference(largest / peak, float(gaps.mean()) / peak)
    return Difference(largest / (peak or 1))
