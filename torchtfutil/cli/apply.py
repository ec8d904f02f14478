"""`torchtfutil apply`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

from torchtfutil.base import picture_reader
from torchtfutil.base.errors import Error, counted, listing, printable, warn
from torchtfutil.cli import image_io, input_groups, models, network_choice, options, value_ranges
from torchtfutil.cli.input_groups import Group
from torchtfutil.cli.option_values import parse_settings, split_settings
from torchtfutil.cli.output_files import Outputs
from torchtfutil.cli.progress import with_progress
from torchtfutil.cli.value_ranges import Range
from torchtfutil.gan.file_trees import folded
from torchtfutil.network.network import Network

_KEEPING_VALUES = ("Identity", "Transpose", "Reshape", "Squeeze", "ExpandDims", "DepthToSpace")


def apply(
    model: options.Model,
    files: Annotated[
        list[Path],
        typer.Argument(help="Images, .npy arrays, or a folder for each input.", metavar="INPUT..."),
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
    force: options.Force = False,
    device: options.Device = None,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Run an image-to-image network on images or arrays, and write its outputs."""
    paths, out = [path.expanduser() for path in files], out.expanduser()
    if missing := [path for path in paths if not path.exists()]:
        raise Error(f"There is no file {missing[0]}. Check the path.")
    taken, stated = value_ranges.parse(in_range), value_ranges.parse(out_range)
    source = models.ModelFile(model, inputs, outputs, checkpoint, trust, source_path, device)
    net = network_choice.choose_translator(source.load(), network, model)
    fixed, kwargs = split_settings(net, parse_settings(settings))
    job = _Job(net, _file_inputs(net, fixed), fixed, kwargs, resize)
    groups = input_groups.grouped(paths, [net.input_names[i] for i in job.slots], out)
    _refuse_clashes(groups, net, out)
    arrays = Outputs("apply", [model, checkpoint], force)
    from_arrays = [lead for lead, _ in groups if image_io.is_array(lead)]
    arrays.check([out / f"{stem}.npy" for lead in from_arrays for stem in _stems(net, lead.stem)])
    with_pictures = {p: group for _, group in groups for p in group if not image_io.is_array(p)}
    picture_reader.name_lost_frames({path: picture_reader.header(path) for path in with_pictures})

    made = stated
    if taken is None and with_pictures:
        taken, made = _find_ranges(job, next(iter(with_pictures.values())), stated)
        print(f"Taking black and white as {taken[0]:g} and {taken[1]:g}; --range sets others.")
    last_ops = _last_ops(net)
    for lead, group in with_progress(groups):
        contents = job.read(group)
        results = job.run(group, contents, taken)
        for stem, result, op in zip(_stems(net, lead.stem), results, last_ops, strict=True):
            picture = None if image_io.is_array(lead) else image_io.as_picture(result)
            if picture is None or taken is None:
                arrays.check([path := out / f"{stem}.npy"])
                image_io.write_array(result, path)
                arrays.record([path])
                continue
            span = value_ranges.reachable(made or taken, op, picture.dtype)
            span = stated if stated and picture.dtype != np.uint8 else span
            _check_picture(picture, span, stem, stated is not None, contents)
            image_io.write_picture(value_ranges.as_levels(picture, span), out / f"{stem}.png")
    written = counted(len(groups) * net.num_outputs, "file")
    print(printable(f"Wrote {written} from {net.name} to {out}."))


@dataclass
class _Job:
    """A network, with its fixed inputs and arguments. Only the files change between calls."""

    net: Network
    slots: list[int]  # the inputs that files fill
    fixed: dict[int, Any]
    kwargs: dict[str, Any]
    resize: bool

    def read(self, group: Group) -> list[np.ndarray]:
        templates = self.net.input_templates
        return [
            image_io.read_array(path, templates[index])
            if image_io.is_array(path)
            else image_io.read_picture(path, templates[index], self.resize)
            for index, path in zip(self.slots, group, strict=True)
        ]

    def run(self, group: Group, contents: list[np.ndarray], span: Range | None) -> list[np.ndarray]:
        """A network with a fixed batch size gets copies of one image; we keep the first result."""
        net, values, copies = self.net, dict(self.fixed), 1
        for index, path, array in zip(self.slots, group, contents, strict=True):
            template = net.input_templates[index]
            if span and not image_io.is_array(path):
                is_lone_integer = self.has_floats and not template.dtype.is_floating_point
                array = image_io.as_input(
                    array, template, value_ranges.BYTES if is_lone_integer else span
                )
            rows = next(iter(template.shape), None) or 1
            if array.shape[:1] == (1,) and rows > 1 and array.ndim > 3:
                array, copies = np.repeat(array, rows, 0), rows
            values[index] = array
        torch.manual_seed(0)
        try:
            given = map(values.get, range(net.num_inputs))
            results = net.run(*given, return_as_list=True, **self.kwargs)
        except Error as error:
            raise Error(f"{listing(map(str, group))}: {error}") from error
        return [y[:1] if copies > 1 and y.shape[:1] == (copies,) else y for y in results]

    @property
    def has_floats(self) -> bool:
        return any(self.net.input_templates[i].dtype.is_floating_point for i in self.slots)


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


def _refuse_clashes(groups: list[tuple[Path, Group]], net: Network, out: Path) -> None:
    """Raises if an output could overwrite another output, or an input."""
    leads: dict[str, int] = {}
    for index, (lead, _) in enumerate(groups):
        if (first := leads.setdefault(folded(lead.stem), index)) != index:
            raise Error(
                f"The outputs for {groups[first][0]} and {lead} would overwrite each other. "
                "Rename one, or run them with different --out folders."
            )
    if not out.is_dir():
        return
    files = {path for _, group in groups for path in group}
    folders = {each for path in files for each in (path.parent, path.resolve().parent)}
    stems = (stem for lead, _ in groups for stem in _stems(net, lead.stem))
    links = {os.path.realpath(out / f"{stem}.{kind}") for stem in stems for kind in ("png", "npy")}
    if any(map(out.samefile, folders)) or not links.isdisjoint(map(os.path.realpath, files)):
        raise Error(f"{out} holds inputs, which the outputs could overwrite. Choose another --out.")


def _find_ranges(job: _Job, group: Group, stated: Range | None) -> tuple[Range, Range | None]:
    """Runs a test card to find the input and output ranges. The second is None if it is implied."""
    contents, last_ops = job.read(group), _last_ops(job.net)
    places = [index for index, path in enumerate(group) if not image_io.is_array(path)]
    for index in places:
        contents[index] = value_ranges.card(*contents[index].shape)
    choices = value_ranges.choices(last_ops[0]) if job.has_floats else [value_ranges.BYTES]
    tried = {
        span: list(map(image_io.as_picture, job.run(group, contents, span))) for span in choices
    }
    shown = [(i, each) for i, each in enumerate(tried[choices[0]]) if each is not None]
    if not job.has_floats and (stated or all(each.dtype == np.uint8 for _, each in shown)):
        return value_ranges.BYTES, stated
    if shown:
        (index, first), size = shown[0], contents[places[0]].shape[:2]
        outputs = {span: each[index] for span, each in tried.items()}
        if found := value_ranges.find(outputs, size, stated, last_ops[index]):
            taken, made = found
            usual = value_ranges.reachable(taken, last_ops[index], first.dtype)
            return taken, None if made == usual else made
    raise Error(
        f"No file records which values {job.net.name} takes for black and white, and its output "
        "for a test picture leaves them in doubt. Look up how it was trained, and add --range 0,1, "
        "--range -1,1, --range 0,255 or another."
    )


def _check_picture(
    picture: np.ndarray, span: Range, name: str, is_stated: bool, inputs: list[np.ndarray]
) -> None:
    """Refuses an output that would be clipped or blank, unless --out-range asked for that."""
    levels = value_ranges.as_levels(picture, span)
    if not np.isfinite(levels).all():
        raise Error(f"The output for {name} is not finite. Check --range and --set.")
    found = f"The output for {name} runs from {picture.min():.3g} to {picture.max():.3g}"
    advice = "Check --range, or give the outputs' black and white with --out-range."
    if value_ranges.outside(levels, 64) > 0.1:
        if not is_stated:
            raise Error(f"{found}, far outside {span[0]:g} to {span[1]:g}. {advice}")
        warn(f"{found}, far outside {span[0]:g} to {span[1]:g}, and was clipped.")
    # A network that takes 0 to 255 and gives 0 to 1 would yield a black picture.
    is_tiny = picture.dtype.kind == "f" and 0 < np.abs(picture).max() < (span[1] - span[0]) / 128
    if is_tiny and not is_stated and span[1] > 2 and all(each.max() > 8 for each in inputs):
        raise Error(f"{found}, which is blank between {span[0]:g} and {span[1]:g}. {advice}")


def _last_ops(net: Network) -> list[str | None]:
    """The op that makes each output's values, or None if the network is no graph."""
    extract = getattr(getattr(net.module, "function", None), "extract", None)
    if extract is None:
        return [None] * net.num_outputs
    graph = extract.graph
    return [graph[graph.source(ref, _KEEPING_VALUES).node].op for _, ref in extract.outputs]


def _stems(net: Network, stem: str) -> list[str]:
    """The names of the files for each output, without their endings."""
    if net.num_outputs == 1:
        return [stem]
    names = [re.sub(r"\W+", "_", name)[-60:] for name in net.output_names]
    is_distinct = len({name.casefold() for name in names}) == len(names)
    return [f"{stem}.{name if is_distinct else index}" for index, name in enumerate(names)]
