"""`torchtfutil apply`."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

from torchtfutil.base import picture_reader, picture_writer
from torchtfutil.base.arrays import STRING
from torchtfutil.base.errors import Error, counted, listing, printable, warn
from torchtfutil.cli import (
    image_io,
    input_groups,
    models,
    network_choice,
    options,
    string_files,
    value_ranges,
)
from torchtfutil.cli.input_groups import Group
from torchtfutil.cli.option_values import parse_settings, split_settings
from torchtfutil.cli.output_files import Outputs
from torchtfutil.cli.progress import with_progress
from torchtfutil.cli.string_files import StringInput
from torchtfutil.cli.value_ranges import Range, Sample
from torchtfutil.gan.file_trees import folded
from torchtfutil.network.network import Network

_KEEPING_VALUES = ("Identity", "Transpose", "Reshape", "Squeeze", "ExpandDims", "DepthToSpace")
#: By the kind of file that a string input takes, the further files of a folder that it gets.
_ENDINGS = {"WAV": ".wav", "other": "", "": ""}


def apply(
    model: options.Model,
    files: Annotated[
        list[Path],
        typer.Argument(
            help="Images, .npy arrays, files for a string input, or a folder for each input.",
            metavar="INPUT...",
        ),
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
    job = _Job(net, fixed, kwargs, resize)
    endings = [_ENDINGS[each.kind] for each in job.strings.values() if each.kind in _ENDINGS]
    groups = input_groups.grouped(paths, [net.input_names[i] for i in job.slots], out, endings)
    _refuse_clashes(groups, net, out)
    writer = _Writer(net, out, Outputs("apply", [model, checkpoint], force), stated)
    from_arrays = [lead for lead, _ in groups if image_io.is_array(lead)]
    stems = [stem for lead in from_arrays for stem in _stems(net, lead.stem)]
    writer.outputs.check([out / f"{stem}.npy" for stem in stems])
    with_pictures = [group for _, group in groups if job.pictures_in(group)]
    ours = (
        g[i] for g in with_pictures for i in job.pictures_in(g) if job.slots[i] not in job.strings
    )
    picture_reader.name_lost_frames(
        {path: picture_reader.header(path) for path in dict.fromkeys(ours)}
    )

    made = stated
    if taken is None and with_pictures:
        taken, made = _find_ranges(job, with_pictures[0], stated)
        if job.slots != list(job.strings):
            print(f"Taking black and white as {taken[0]:g} and {taken[1]:g}; --range sets others.")
    for lead, group in with_progress(groups):
        contents = job.read(group)
        is_lit = all(each.dtype.kind not in "iuf" or each.max(initial=0) > 8 for each in contents)
        span = (made or taken) if group.index(lead) in job.pictures_in(group) else None
        writer.write(job.run(group, contents, taken), lead.stem, span, is_lit)
    print(printable(f"Wrote {counted(writer.count, 'file')} from {net.name} to {out}."))


class _Job:
    """A network, with its fixed inputs and arguments. Only the files change between calls."""

    def __init__(
        self, net: Network, fixed: dict[int, Any], kwargs: dict[str, Any], resize: bool
    ) -> None:
        self.net, self.fixed, self.kwargs, self.resize = net, fixed, kwargs, resize
        self.slots = _file_inputs(net, fixed)
        self.strings = {i: StringInput.of(net, i) for i in self.slots if _is_string(net, i)}
        self.has_floats = any(net.input_templates[i].dtype.is_floating_point for i in self.slots)
        if resize and self.slots == list(self.strings):
            raise Error(
                f"{net.name} decodes the files itself, so --resize cannot scale them. Leave it "
                "out, or name a tensor after the decoder with --input."
            )

    def pictures_in(self, group: Group) -> list[int]:
        """The places of the files that go in as pictures, decoded or not."""
        return [
            place
            for place, (index, path) in enumerate(zip(self.slots, group, strict=True))
            if not image_io.is_array(path)
            if index not in self.strings or self.strings[index].takes_pictures
        ]

    def read(self, group: Group) -> list[np.ndarray]:
        return [self._content(*each) for each in zip(self.slots, group, strict=True)]

    def _content(self, index: int, path: Path) -> np.ndarray:
        template = self.net.input_templates[index]
        if image_io.is_array(path):
            return image_io.read_array(path, template)
        if index in self.strings:
            return self.strings[index].filled(image_io.read_bytes(path))
        return image_io.read_picture(path, template, self.resize)

    def run(self, group: Group, contents: list[np.ndarray], span: Range | None) -> list[np.ndarray]:
        """A network with a fixed batch size gets copies of one image; we keep the first result."""
        net, values, copies = self.net, dict(self.fixed), 1
        for index, path, array in zip(self.slots, group, contents, strict=True):
            template = net.input_templates[index]
            rows = next(iter(template.shape), None) or 1
            if array.dtype == object:
                copies = max(copies, rows)
            elif span and not image_io.is_array(path):
                is_lone_integer = self.has_floats and not template.dtype.is_floating_point
                array = image_io.as_input(
                    array, template, value_ranges.BYTES if is_lone_integer else span
                )
            if array.shape[:1] == (1,) and rows > 1 and array.ndim > 3:
                array, copies = np.repeat(array, rows, 0), rows
            values[index] = array
        torch.manual_seed(0)
        try:
            given = map(values.get, range(net.num_inputs))
            results = net.run(*given, return_as_list=True, **self.kwargs)
        except Error as error:
            raise Error(f"{listing(map(str, group))}: {error}") from error
        results = [np.array(y, object) if isinstance(y, bytes) else y for y in results]
        return [y[:1] if copies > 1 and y.shape[:1] == (copies,) else y for y in results]


@dataclass
class _Writer:
    net: Network
    folder: Path
    outputs: Outputs
    stated: Range | None  # by --out-range
    count: int = 0

    def write(self, results: list[np.ndarray], name: str, span: Range | None, is_lit: bool) -> None:
        """Without a `span`, no result is a picture. `is_lit` says that no input is black."""
        net = self.net
        for stem, result, op in zip(_stems(net, name), results, _last_ops(net), strict=True):
            if result.dtype == object:
                for file, data in string_files.files_in(result, stem):
                    self._save(image_io.write_bytes, data, file)
            elif span is None or (picture := image_io.as_picture(result)) is None:
                self._save(image_io.write_array, result, f"{stem}.npy")
            else:
                own = value_ranges.reachable(span, op, picture.dtype)
                own = self.stated if self.stated and picture.dtype != np.uint8 else own
                _check_picture(picture, own, stem, self.stated is not None, is_lit)
                self._save(
                    picture_writer.save_png, value_ranges.as_pixels(picture, own), f"{stem}.png"
                )

    def _save(self, write: Callable[[Any, Path], None], content: Any, name: str) -> None:
        """A PNG replaces any other. Other files replace only what this command wrote."""
        path = self.folder / name
        guarded = [] if path.suffix == ".png" else [path]
        self.outputs.check(guarded)
        write(content, path)
        self.outputs.record(guarded)
        self.count += 1


def _is_string(net: Network, index: int) -> bool:
    return net.input_templates[index].dtype == STRING


def _file_inputs(net: Network, fixed: dict[int, Any]) -> list[int]:
    """The positions of the inputs that files fill. Labels of no width need nothing."""
    shapes = {i: s for i, s in enumerate(net.input_shapes) if i not in fixed and 0 not in s}
    slots = [
        i
        for i, shape in shapes.items()
        if (StringInput.of(net, i).kind if _is_string(net, i) else len(shape) > 2)
    ] or list(shapes)[:1]
    if others := [i for i in shapes if i not in slots]:
        names = [net.input_names[i] for i in others]
        example = f"{names[0]}=1"
        if _is_string(net, others[0]):
            example = f'"{names[0]}={np.full([n or 1 for n in shapes[others[0]]], "a").tolist()!r}"'
        raise Error(f"{net.name} also needs {listing(names)}. Give values, as in --set {example}.")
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
    kinds = ("npy", *string_files.SUFFIXES)
    links = {os.path.realpath(out / f"{stem}.{kind}") for stem in stems for kind in kinds}
    if any(map(out.samefile, folders)) or not links.isdisjoint(map(os.path.realpath, files)):
        raise Error(f"{out} holds inputs, which the outputs could overwrite. Choose another --out.")


def _find_ranges(job: _Job, group: Group, stated: Range | None) -> tuple[Range, Range | None]:
    """Runs a test card to find the input and output ranges. The second is None if it is implied."""
    kinds = {each.dtype for each in job.net.output_templates}
    if not job.has_floats and (stated or kinds <= {torch.uint8, STRING}):
        return value_ranges.BYTES, stated
    contents, last_ops, sizes = job.read(group), _last_ops(job.net), []
    for place in job.pictures_in(group):
        reader = job.strings.get(job.slots[place])
        pixels = string_files.decoded(contents[place].flat[0]) if reader else contents[place]
        if pixels is None:
            raise Error(f"{group[place]} is no PNG, JPEG, GIF or BMP file that a graph can decode.")
        sizes.append(pixels.shape[-3:-1])
        pixels = value_ranges.card(*pixels.shape[-3:])
        contents[place] = reader.filled(reader.file_of(pixels)) if reader else pixels
    choices = value_ranges.choices(last_ops[0]) if job.has_floats else [value_ranges.BYTES]
    tried = {span: list(map(_sample, job.run(group, contents, span))) for span in choices}
    shown = [(i, each) for i, each in enumerate(tried[choices[0]]) if each is not None]
    if not job.has_floats and all(each.values.dtype == np.uint8 for _, each in shown):
        return value_ranges.BYTES, stated
    if shown:
        index, first = shown[0]
        outputs: Any = {span: each[index] for span, each in tried.items()}
        if found := value_ranges.find(outputs, sizes[0], stated, last_ops[index]):
            taken, made = found
            usual = value_ranges.reachable(taken, last_ops[index], first.values.dtype)
            return taken, None if made == usual else made
    if job.slots == list(job.strings):
        raise Error(
            f"No file records which values {job.net.name} gives for black and white, and its "
            "output for a test picture leaves them in doubt. Add --out-range 0,1, --out-range "
            "-1,1, --out-range 0,255 or another."
        )
    raise Error(
        f"No file records which values {job.net.name} takes for black and white, and its output "
        "for a test picture leaves them in doubt. Look up how it was trained, and add --range 0,1, "
        "--range -1,1, --range 0,255 or another."
    )


def _sample(result: np.ndarray) -> Sample | None:
    """Of an output that is a picture, or the file of one."""
    values = (
        string_files.decoded(result.item())
        if result.dtype == object and result.size == 1
        else result
    )
    picture = None if values is None else image_io.as_picture(values)
    return None if picture is None else Sample.of(picture)


def _check_picture(
    picture: np.ndarray, span: Range, name: str, is_stated: bool, is_lit: bool
) -> None:
    """Refuses an output that would be clipped or blank, unless --out-range asked for that."""
    low, high = float(picture.min()), float(picture.max())
    if not np.isfinite([low, high]).all():
        raise Error(f"The output for {name} is not finite. Check --range and --set.")
    found = f"The output for {name} runs from {low:.3g} to {high:.3g}"
    advice = "Check --range, or give the outputs' black and white with --out-range."
    if value_ranges.outside(picture, span, 64) > 0.1:
        if not is_stated:
            raise Error(f"{found}, far outside {span[0]:g} to {span[1]:g}. {advice}")
        warn(f"{found}, far outside {span[0]:g} to {span[1]:g}, and was clipped.")
    # A network that takes 0 to 255 and gives 0 to 1 would yield a black picture.
    is_tiny = picture.dtype.kind == "f" and 0 < max(-low, high) < (span[1] - span[0]) / 128
    if is_tiny and not is_stated and span[1] > 2 and is_lit:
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
