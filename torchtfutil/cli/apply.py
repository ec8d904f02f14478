"""`torchtfutil apply`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from torchtfutil.base import picture_reader
from torchtfutil.base.errors import Error, counted, printable
from torchtfutil.base.pixel_ranges import parse_range
from torchtfutil.base.progress import with_progress
from torchtfutil.cli import (
    image_io,
    input_groups,
    models,
    options,
    string_files,
)
from torchtfutil.cli.file_feed import FileFeed
from torchtfutil.cli.input_groups import Group
from torchtfutil.cli.option_values import parse_settings, split_settings
from torchtfutil.cli.output_files import Outputs
from torchtfutil.cli.range_search import find_ranges
from torchtfutil.cli.result_files import ResultWriter, stems_of
from torchtfutil.datasets.file_trees import folded
from torchtfutil.network.network import Network
from torchtfutil.storage import network_choice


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
    taken, stated = parse_range(in_range), parse_range(out_range)
    source = models.ModelFile(model, inputs, outputs, checkpoint, trust, source_path, device)
    net = network_choice.choose_translator(source.load(), network, model)
    fixed, kwargs = split_settings(net, parse_settings(settings))
    feed = FileFeed(net, fixed, kwargs, resize)
    groups = input_groups.grouped(
        paths, [net.input_names[i] for i in feed.slots], out, feed.endings
    )
    _refuse_clashes(groups, net, out)
    writer = ResultWriter(net, out, Outputs("apply", [model, checkpoint], force), stated)
    from_arrays = [lead for lead, _ in groups if image_io.is_array(lead)]
    stems = [stem for lead in from_arrays for stem in stems_of(net, lead.stem)]
    writer.outputs.check([out / f"{stem}.npy" for stem in stems])
    with_pictures = [group for _, group in groups if feed.pictures_in(group)]
    read_here = dict.fromkeys(path for group in with_pictures for path in feed.decoded_in(group))
    picture_reader.name_lost_frames(
        {path: picture_reader.header(path).frames for path in read_here}
    )

    made = stated
    if taken is None and with_pictures:
        taken, made = find_ranges(feed, with_pictures[0], stated)
        if not feed.takes_only_strings:
            print(f"Taking black and white as {taken[0]:g} and {taken[1]:g}; --range sets others.")
    for lead, group in with_progress(groups):
        contents = feed.read(group)
        is_lit = all(each.dtype.kind not in "iuf" or each.max(initial=0) > 8 for each in contents)
        span = (made or taken) if group.index(lead) in feed.pictures_in(group) else None
        writer.write(feed.run(group, contents, taken), lead.stem, span, is_lit)
    print(printable(f"Wrote {counted(writer.count, 'file')} from {net.name} to {out}."))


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
    stems = (stem for lead, _ in groups for stem in stems_of(net, lead.stem))
    kinds = ("npy", *string_files.SUFFIXES)
    links = {os.path.realpath(out / f"{stem}.{kind}") for stem in stems for kind in kinds}
    if any(map(out.samefile, folders)) or not links.isdisjoint(map(os.path.realpath, files)):
        raise Error(f"{out} holds inputs, which the outputs could overwrite. Choose another --out.")
