"""`torchtfutil apply`."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

from torchtfutil.cli import image_io, models, options
from torchtfutil.cli.image_io import Range
from torchtfutil.cli.progress import with_progress
from torchtfutil.cli.settings import parse_settings, split_settings
from torchtfutil.errors import Error, counted, listing, printable
from torchtfutil.network.body import Template
from torchtfutil.network.network import Network

_BOUNDED: dict[str | None, Range] = {"Tanh": (-1.0, 1.0), "Sigmoid": (0.0, 1.0)}


def apply(
    model: options.Model,
    files: Annotated[
        list[Path], typer.Argument(help="Images, .npy arrays, or folders.", metavar="INPUT...")
    ],
    out: options.OutFolder,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    checkpoint: options.Checkpoint = None,
    network: options.NetworkChoice = None,
    settings: options.Settings = None,
    in_range: Annotated[
        str | None,
        typer.Option("--range", help="Black and white, as in 0,255.", metavar="LOW,HIGH"),
    ] = None,
    out_range: Annotated[
        str | None, typer.Option(help="Of the outputs, if it is another.", metavar="LOW,HIGH")
    ] = None,
    resize: Annotated[
        bool, typer.Option("--resize", help="Scale images to a network's fixed size.")
    ] = False,
    device: options.Device = None,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Run an image-to-image network on images or arrays, and write its outputs."""
    graph, paths = models.GraphOptions(inputs, outputs, checkpoint), image_io.listed(files)
    net = _choose(models.open_networks(model, graph, network, device, trust, source_path), model)
    fixed, kwargs = split_settings(net, parse_settings(settings))
    slots = _file_inputs(net, fixed)
    if len(paths) % len(slots):
        raise Error(
            f"{net.name} takes {len(slots)} files at a time, for "
            f"{listing(net.input_names[i] for i in slots)}, but there are {len(paths)}."
        )
    groups = [paths[start : start + len(slots)] for start in range(0, len(paths), len(slots))]
    _refuse_clashes([group[0] for group in groups], paths, out)
    templates = net.input_templates
    last_op = _last_op(net)
    given = _parse_range(in_range) or _usual_range(last_op, templates[slots[0]])
    made = _parse_range(out_range) or _output_range(last_op, given)
    if in_range is None and not all(map(image_io.is_array, paths)):
        print(f"Taking black and white as {given[0]:g} and {given[1]:g}; --range sets others.")

    written = 0
    for group in with_progress(groups):
        values = dict(fixed)
        for index, path in zip(slots, group, strict=True):
            values[index] = image_io.read(path, templates[index], given, resize)
        results = _run(net, values, slots, kwargs, group[0])
        for stem, result in zip(_stems(net, group[0].stem), results, strict=True):
            image_io.write(result, out / stem, made, as_array=image_io.is_array(group[0]))
            written += 1
    print(printable(f"Wrote {counted(written, 'file')} from {net.name} to {out}."))


def _choose(networks: dict[str, Network], title: str) -> Network:
    fitting = {
        key: net
        for key, net in networks.items()
        if len(networks) == 1
        or all(any(len(s) > 2 for s in side) for side in (net.input_shapes, net.output_shapes))
    }
    if not fitting:
        raise Error(
            f"None of these networks in {title} makes images from images: "
            f"{listing(map(repr, networks.values()))}. Pick one with --network."
        )
    averaged = [net for key, net in fitting.items() if "Gs" in (key, net.name)]
    if len(fitting) > 1 and not averaged:
        held = listing(f"{key} ({net.name})" for key, net in fitting.items())
        raise Error(f"{title} has several networks for images: {held}. Pick one with --network.")
    return (averaged or list(fitting.values()))[-1]


def _file_inputs(net: Network, fixed: dict[int, Any]) -> list[int]:
    """The positions of the inputs that files fill. Labels of no width need nothing."""
    shapes = {i: s for i, s in enumerate(net.input_shapes) if i not in fixed and 0 not in s}
    slots = [i for i, shape in shapes.items() if len(shape) > 2] or list(shapes)[:1]
    if others := [net.input_names[i] for i in shapes if i not in slots]:
        raise Error(
            f"{net.name} also needs {listing(others)}. Give values, as in --set {others[0]}=1."
        )
    if not slots:
        raise Error(f"{net.name} has no input left for the files. Name one with --input.")
    return slots


def _refuse_clashes(named: list[Path], paths: list[Path], out: Path) -> None:
    if twice := [stem for stem, n in Counter(p.stem.casefold() for p in named).items() if n > 1]:
        raise Error(
            f"Several inputs are called {twice[0]}, so their outputs would overwrite each other. "
            "Rename them, or run them with different --out folders."
        )
    if out.expanduser().resolve() in {each for p in paths for each in _folders_of(p)}:
        raise Error(f"{out} holds inputs, which the outputs could overwrite. Choose another --out.")


def _folders_of(path: Path) -> tuple[Path, Path]:
    return path.parent.resolve(), path.resolve().parent


def _parse_range(text: str | None) -> Range | None:
    if text is None:
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        low = high = math.nan
    if not (math.isfinite(high - low) and low < high):
        raise Error(f"{text!r} is no range. Write black and white, as in -1,1 or 0,255.")
    return low, high


def _usual_range(last_op: str | None, template: Template) -> Range:
    """The legacy libraries' range; for a graph, that of a last Tanh, or else 0 to 1."""
    if not template.dtype.is_floating_point:
        return 0.0, 255.0
    return (-1.0, 1.0) if last_op in (None, "Tanh") else (0.0, 1.0)


def _output_range(last_op: str | None, given: Range) -> Range:
    """That of the inputs, unless the last op cannot reach it."""
    low, high = _BOUNDED.get(last_op, given)
    return given if low <= given[0] and given[1] <= high else (low, high)


def _last_op(net: Network) -> str | None:
    """The op that makes a graph's first output, or None for another kind of network."""
    extract = getattr(getattr(net.module, "function", None), "extract", None)
    if extract is None:
        return None
    return extract.graph[extract.graph.source(extract.outputs[0][1]).node].op


def _run(
    net: Network, values: dict[int, Any], slots: list[int], kwargs: dict[str, Any], path: Path
) -> list[np.ndarray]:
    """A network with a fixed batch size gets copies of one image, and we keep the first result."""
    copies = 1
    for index in slots:
        rows, array = net.input_shapes[index][:1], values[index]
        if array.shape[:1] == (1,) and rows and (rows[0] or 1) > 1 and array.ndim > 3:
            values[index], copies = np.repeat(array, rows[0] or 1, 0), rows[0] or 1
    torch.manual_seed(0)
    try:
        results = net.run(*map(values.get, range(net.num_inputs)), return_as_list=True, **kwargs)
    except Error as error:
        raise Error(f"{path}: {error}") from error
    return [y[:1] if copies > 1 and y.shape[:1] == (copies,) else y for y in results]


def _stems(net: Network, stem: str) -> list[str]:
    if net.num_outputs == 1:
        return [stem]
    names = [re.sub(r"\W+", "_", name)[-60:] for name in net.output_names]
    is_distinct = len({name.casefold() for name in names}) == len(names)
    return [f"{stem}.{name if is_distinct else index}" for index, name in enumerate(names)]
