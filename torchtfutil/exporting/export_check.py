"""Comparing an export with the network that it was made from."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import to_numpy
from torchtfutil.base.draws import seeded
from torchtfutil.base.errors import Error, listing, printable
from torchtfutil.network import input_checks, output_trees, probes
from torchtfutil.network.body import Template
from torchtfutil.network.network import Network

# A size of 1 is a special case to tracers, and a discriminator's groups change above 4.
_BATCH_SIZES = ((1,), (3, 4, 2, 16, 32))
_BEYOND_A_GROUP = (8, 16, 32)
_FREE_SIZES = (64, 128)
_TINY = float(np.finfo(np.float32).tiny)


@dataclass
class ExportReport:
    """What was written. `difference` is a fraction of the largest magnitude in an output."""

    paths: list[Path]
    difference: float
    batch_sizes: list[int]
    #: For the `rosinality` format: the call that makes the module for each entry.
    constructors: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def _include(self, found: float, calls: Sequence["Trial"]) -> None:
        self.difference = max(self.difference, found)
        self.batch_sizes = sorted({*self.batch_sizes, *(trial.rows for trial in calls)})

    def __str__(self) -> str:
        sizes = listing(map(str, self.batch_sizes))
        lines = [
            f"Wrote {' and '.join(map(str, self.paths))}.",
            f"It differs from the source by {self.difference:.1e} at most (batches of {sizes}).",
            *(f"{key}: {call}" for key, call in self.constructors.items()),
            *self.notes,
        ]
        return "\n".join(map(printable, lines))


@dataclass
class Trial:
    """One call of the source network. `arguments` are the keywords that are inputs."""

    inputs: list[torch.Tensor]
    arguments: dict[str, torch.Tensor]
    outputs: list[np.ndarray]

    @property
    def rows(self) -> int:
        return len(self.inputs[0]) if self.inputs[0].ndim else 1


@contextmanager
def same_draws() -> Iterator[None]:
    """Random numbers start from one seed, and the caller's sequence goes on afterwards."""
    with seeded(0), torch.no_grad():
        yield


def on_cpu(net: Network) -> Network:
    return net if net.device.type == "cpu" else copy.deepcopy(net).to("cpu")


def outputs_of(net: Network, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> list[np.ndarray]:
    with same_draws(), probes.buffers_preserved(net.module):
        templates = net._body.signature(kwargs).outputs
        if any(y.dtype == torch.float16 for y in templates):
            # `run` would round these, and an export keeps the float32 that a CPU computes.
            return list(map(to_numpy, net.get_output_for(*inputs, return_as_list=True, **kwargs)))
        outputs = list(net.run(*inputs, return_as_list=True, per_row=(), **kwargs))
    # `run` repeats an output without a batch axis for each row, and an export gives it once.
    for index, (y, template) in enumerate(zip(outputs, templates, strict=False)):
        if y.ndim and template.shape[:1] in ([], [1]) and None not in template.shape:
            outputs[index] = y[:1] if template.shape else y[0, ...]
    return outputs


def trials(
    net: Network,
    kwargs: Mapping[str, Any],
    exposed: Mapping[str, torch.Tensor] | None = None,
    example: Sequence[Any] | None = None,
    beyond_a_group: bool = False,
) -> list[Trial]:
    """Calls at several batch sizes, the largest last. The first has other `exposed` values."""
    exposed = dict(exposed or {})
    templates = net._body.signature({**kwargs, **exposed}).inputs
    if example is not None:
        example = input_checks.prepare(net.name, templates, example, net.device)
    others = {name: _other_value(x) for name, x in exposed.items()}
    found: list[Trial] = []
    failures: list[Error] = []
    for choices in (*_BATCH_SIZES, *[_BEYOND_A_GROUP] * beyond_a_group):
        for rows in choices:
            is_first = rows == 1
            inputs = _inputs(templates, rows, _FREE_SIZES[is_first], example)
            arguments = others if is_first else exposed
            try:
                outputs = outputs_of(net, inputs, {**kwargs, **arguments})
                found.append(Trial(inputs, arguments, outputs))
                break
            except Error as error:  # not every network takes every size
                failures.append(error)
    if not found and example is not None:
        raise failures[0]
    if not found:
        raise Error(
            f"{failures[-1]} These inputs were made up to check the export; give real ones with "
            "example= (--example)."
        )
    return found


def _other_value(value: torch.Tensor) -> torch.Tensor:
    """A value near enough to be valid too. Whole numbers may be indices or sizes, so they stay."""
    return torch.where(value == 0, 0.25, value * 0.75) if value.is_floating_point() else value


def idle_arguments(net: Network, kwargs: Mapping[str, Any], trial: Trial) -> list[str]:
    """The real-valued arguments that leave the outputs as they are when they change."""
    given, idle = {**kwargs, **trial.arguments}, []
    for name, value in given.items():
        if isinstance(value, float):
            other: Any = _other_value(torch.tensor(value, dtype=torch.float64)).item()
        elif name in trial.arguments and value.is_floating_point():
            other = _other_value(value)
        else:
            continue
        with suppress(Error):  # if the other value is refused, the argument is not idle
            outputs = outputs_of(net, trial.inputs, {**given, name: other})
            if all(map(np.array_equal, outputs, trial.outputs)):
                idle.append(name)
    return idle


def _inputs(
    templates: Sequence[Template], rows: int, free_size: int, given: Sequence[torch.Tensor] | None
) -> list[torch.Tensor]:
    if given is not None:
        pairs = zip(templates, given, strict=True)
        return [
            x[torch.arange(rows) % len(x)] if input_checks.has_free_batch(t) else x
            for t, x in pairs
        ]
    generator, made = torch.Generator().manual_seed(rows), []
    for each in templates:
        shape = [(free_size if i else rows) if n is None else n for i, n in enumerate(each.shape)]
        # Whole numbers, and single values for each row, are usually indices.
        is_index = not each.dtype.is_floating_point or each.shape == [None]
        values = torch.zeros(shape) if is_index else torch.randn(shape, generator=generator)
        made.append(values.to(each.dtype))
    return made


def difference(calls: Sequence[Trial], run: Callable[[Trial], Any], least: float = _TINY) -> float:
    """The largest error of `run`, as a fraction of the output's largest magnitude or of `least`.

    It is infinite if the shapes differ, or the places where the values are not finite.
    """
    pairs = []
    for trial in calls:
        with same_draws():
            result = run(trial)
        results = output_trees.as_list(result)
        arrays = [to_numpy(y) if isinstance(y, torch.Tensor) else np.asarray(y) for y in results]
        if [y.shape for y in arrays] != [y.shape for y in trial.outputs]:
            return math.inf
        pairs.append(list(zip(arrays, trial.outputs, strict=True)))
    return max(_output_difference(each, least) for each in zip(*pairs, strict=True))


def _output_difference(pairs: Sequence[tuple[np.ndarray, np.ndarray]], least: float) -> float:
    kind = np.result_type(pairs[0][1].dtype, np.float64)
    got, expected = (
        np.concatenate([x.ravel() for x in xs], dtype=kind) for xs in zip(*pairs, strict=True)
    )
    finite = np.isfinite(expected)
    if finite.size and not finite.any():
        raise Error(
            "The source network gives no finite value, so an export cannot be checked. If it "
            "needs inputs of a certain range, give some with example= (--example)."
        )
    is_alike = np.array_equal(got[~finite], expected[~finite], equal_nan=True)
    if not (is_alike and np.isfinite(got[finite]).all()):
        return math.inf
    largest = np.abs(expected[finite]).max(initial=least)
    return float(np.abs(got[finite] - expected[finite]).max(initial=0) / largest)


def require_close(what: str, found: float, tolerance: float, advice: str = "") -> None:
    if found == math.inf:
        raise Error(
            f"{what} gives other shapes than the source network, or values that are not finite "
            f"where its are, so nothing was written. {advice or 'Try another format.'}"
        )
    if not found <= tolerance:
        advice = advice or "If that is rounding and acceptable, raise tolerance= (--tolerance)."
        raise Error(
            f"{what} differs from the source network by {found:.1e}, where {tolerance:g} is "
            f"allowed, so nothing was written. {advice}"
        )
