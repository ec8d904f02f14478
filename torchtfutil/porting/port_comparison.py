"""`compare_port`, and its report."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from torchtfutil.base.errors import Error, listing, printable
from torchtfutil.network.network import Network
from torchtfutil.porting import originals
from torchtfutil.porting.departures import Departure, Search
from torchtfutil.porting.pairings import Pairing
from torchtfutil.porting.recordings import Step
from torchtfutil.porting.twin_runs import TwinRuns, require_plain
from torchtfutil.storage.stored_file import PathOrFile

_INDICES = torch.int32, torch.int64


class Pair(NamedTuple):
    """`original` is `None`, and `difference` infinite, where no partner was found."""

    name: str
    original: str | None
    difference: float


@dataclass(frozen=True)
class PortReport:
    """What `compare_port` found. It is true if the port matches, and prints as a summary.

    `layers` and `outputs` hold the port's name, the original's name and their difference, as a
    fraction of the original's largest magnitude. `departures` are in the order of execution.
    """

    matches: bool
    layers: list[Pair]
    outputs: list[Pair]
    departures: list[Departure]
    notes: list[str] = field(default_factory=list)

    @property
    def layer(self) -> str | None:
        """The port's first layer that departs."""
        return self.departures[0].layer if self.departures else None

    @property
    def cause(self) -> str | None:
        """Why the first layer departs, if that was found."""
        return self.departures[0].cause if self.departures else None

    @property
    def difference(self) -> float:
        """The largest difference in an output."""
        return max((each.difference for each in self.outputs), default=math.inf)

    def __bool__(self) -> bool:
        return self.matches

    def __repr__(self) -> str:
        rows = [("Port", "Original", "Difference")]
        for name, other, gap in (*self.layers, *self.outputs):
            rows.append((name or "(module)", other or "-", f"{gap:.1e}" if gap < math.inf else "-"))
        first, second = (max(len(row[i]) for row in rows) for i in range(2))
        lines = [f"{a:{first}}  {b:{second}}  {c}" for a, b, c in rows]
        lines.append("")
        if self.matches:
            lines.append(f"The port matches, within {self.difference:.1e}.")
        for index, each in enumerate(self.departures):
            place = (each.layer or "the module itself") + (f" ({each.line})" if each.line else "")
            opening = "With that mended, it departs" if index else "The port departs"
            lines += [f"{opening} at {place}: {each.cause or 'cause unknown'}.", f"  {each.remedy}"]
        return "\n".join(map(printable, [*lines, *self.notes]))


def compare_port(
    module: nn.Module,
    original: Network | PathOrFile,
    *inputs: Any,
    module_inputs: Any = None,
    tolerance: float | None = None,
    network: str | int | None = None,
    outputs: str | Sequence[str] | None = None,
    **kwargs: Any,
) -> PortReport:
    """Run your module beside the original, and find the layers that depart, and why.

    - `original` is a `Network`, or the path of a graph or a pickle. `outputs` is as in
      `load_graph`, and `network` picks one of a file's networks.
    - `inputs` and the other keywords are for the original. Without inputs, random ones are used.
    - `module_inputs` are for the module, by place or as a dict of keywords, if it takes others.
    - `tolerance` is a fraction of a tensor's largest magnitude. The default is 1e-5, and up to
      1e-3 for a tensor that rounding alone moves that far.
    """
    module = require_plain(module, "compare_port")
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance > 0):
        raise Error(f"tolerance must be a positive number, not {tolerance!r}.")
    net = originals.open_original(module, original, network, outputs)
    runs = TwinRuns(module, net, inputs, module_inputs, kwargs, tolerance)
    _require_outputs(runs)
    pairing = runs.pairing()
    if (failure := pairing.run.failure) and not any(x.variables for x in pairing.run.steps):
        raise Error(
            f"{type(module).__name__} fails on inputs of the shapes {runs.feeds[0].shapes} "
            f"({_told(failure)}). Pass what it takes as module_inputs=."
        ) from failure
    search = Search(runs, pairing)
    # A layer that is called twice departs twice, but needs one change.
    departures = list(dict.fromkeys(search.departures()))
    if (feed := runs.feeds[0]).is_swapped:
        advice = (
            f"It agrees further when it gets {listing(feed.names)}, in that order. If it is meant "
            "to, give the parameters of forward those names, or pass module_inputs=."
        )
        departures.insert(0, Departure("", "", "input order", advice))
    names = _output_names(runs, pairing)
    ends = [Pair(names[a], names[b], difference) for a, b, difference in pairing.outputs]
    notes = list(_notes(runs, pairing, search.pairing, len(departures)))
    matches = pairing.matches and not departures
    if matches and module.training and not kwargs.get("is_training"):
        notes.append("It was compared in eval(), so call that before you use it.")
    return PortReport(matches, _layers(pairing, search.pairing), ends, departures, notes)


def _output_names(runs: TwinRuns, pairing: Pairing) -> dict[Step, str]:
    """Of both sides."""
    ours, theirs = pairing.run.outputs, runs.reference.run.outputs
    keys = pairing.run.output_keys or range(len(ours))
    names = {step: f"output {key}" for step, key in zip(ours, keys, strict=True)}
    names |= {step: step.name for step in theirs}
    return names | dict(zip(theirs, runs.original.output_names, strict=False))


def _require_outputs(runs: TwinRuns) -> None:
    run, name = runs.reference.run, runs.original.name
    advice = " These inputs were made up; pass real ones after the original."
    advice = advice if runs.is_made_up else ""
    if run.failure:
        raise Error(f"{run.failure}{advice}") from run.failure
    if not any(each.sketch and each.sketch.is_telling for each in run.outputs):
        raise Error(
            f"The outputs of {name} are constant or not finite, so a wrong port could give them "
            f"too.{advice or ' Pass other inputs.'}"
        )


def _layers(pairing: Pairing, mended: Pairing) -> list[Pair]:
    """A layer that departs has the partner that it finds once the faults are mended."""
    pairs, later = [], {step.key: other for step, other in mended.partners.items()}
    for name, step in pairing.run.layers:
        other = pairing.partners.get(step) or later.get(step.key)
        if other and other.sketch and step.sketch:
            pairs.append(Pair(name, other.name, step.sketch.difference(other.sketch)))
        else:
            pairs.append(Pair(name, None, math.inf))
    return pairs


def _notes(runs: TwinRuns, first: Pairing, mended: Pairing, count: int) -> Iterator[str]:
    """`count` is the number of departures."""
    names = _output_names(runs, first)
    compared = {step for each in first.outputs for step in (each.ours, each.theirs)}
    if failure := first.run.failure:
        yield f"The port fails on {runs.feeds[0].shapes}: {_told(failure)}."
    elif not compared:
        yield "The port returns no tensor."
    elif left := [name for step, name in names.items() if step not in compared]:
        yield f"Nothing was compared with {listing(left)}."
    if count and mended.matches:
        difference = max(each.difference for each in mended.outputs)
        changes = "that change" if count == 1 else f"those {count} changes"
        yield f"With {changes} it matches, within {difference:.1e}."
    if runs.is_made_up and any(x.ndim and x.dtype in _INDICES for x in runs.inputs):
        yield "The made-up integers were only 0 and 1. Pass real inputs for a fuller check."


def _told(failure: Exception) -> str:
    return f"{type(failure).__name__}: {str(failure).rstrip('.')}"
