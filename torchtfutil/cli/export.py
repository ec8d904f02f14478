"""`torchtfutil export`."""

import functools
import zipfile
import zlib
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from torchtfutil.base.errors import Error
from torchtfutil.cli import models, options
from torchtfutil.cli.option_values import parse_settings
from torchtfutil.cli.options import repeatable
from torchtfutil.cli.output_files import Outputs
from torchtfutil.exporting import format_choice, programs
from torchtfutil.network.network import Network
from torchtfutil.storage import network_choice


def export(
    file: options.Model,
    out: Annotated[Path, typer.Argument(help="The file to write.", metavar="OUT")],
    format: Annotated[
        str | None,
        typer.Option(
            help=f"{', '.join(format_choice.SUFFIXES)}. The default goes by OUT's suffix.",
            metavar="NAME",
        ),
    ] = None,
    network: options.NetworkChoice = None,
    component: Annotated[
        str | None,
        typer.Option(help="Only this part, such as mapping or synthesis.", metavar="KEY"),
    ] = None,
    fixed: Annotated[
        list[str] | None,
        repeatable("--set", "NAME=VALUE", "Fix a keyword argument, such as randomize_noise=false."),
    ] = None,
    exposed: Annotated[
        list[str] | None,
        repeatable(
            "--expose",
            "NAME=VALUE",
            "Make a keyword argument an input, of the type of a value: truncation_psi=0.7.",
        ),
    ] = None,
    example: Annotated[
        Path | None,
        typer.Option(help="An .npz of arrays to check with, by input name.", metavar="FILE"),
    ] = None,
    library: Annotated[
        str | None,
        typer.Option(help="For tf-pickle: the module that defines Network.", metavar="MODULE"),
    ] = None,
    tolerance: options.ExportTolerance = None,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    checkpoint: options.Checkpoint = None,
    force: options.Force = False,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Write a network for other tools, and check the result against it."""
    out = out.expanduser()
    format = format_choice.choose_format(out, format)
    to_write = [out, programs.weights_path(out)] if format == "python" else [out]
    kwargs, typical = parse_settings(fixed), parse_settings(exposed, "--expose")
    model = models.ModelFile(file, inputs, outputs, checkpoint, trust, source_path)
    files = Outputs("export", [file, checkpoint], force)
    content = model.load(check=functools.partial(files.check, to_write))
    if format in format_choice.PROGRAMS or network or component:
        content = _component(network_choice.choose_network(content, network, file), component)
    arrays = None
    if example:
        arrays = _arrays(example, network_choice.choose_network(content, None, file))
    report = format_choice.export(
        content,
        out,
        format=format,
        kwargs=kwargs,
        expose=typical,
        example=arrays,
        library=library,
        tolerance=tolerance,
        verbose=False,
    )
    files.record(to_write)
    print(report)


def _component(net: Network, wanted: str | None) -> Network:
    if wanted is None:
        return net
    for key, part in net.components.items():
        if wanted in (key, part.name):
            return part
    raise Error(
        f"{net.name} has no component {wanted!r}. It has: {', '.join(net.components) or 'none'}."
    )


def _arrays(path: Path, net: Network) -> list[np.ndarray | None]:
    try:
        with path.expanduser().open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            arrays = dict(file)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"Cannot read {path}: {error}. Write it with numpy.savez.") from error
    if not arrays or arrays.keys() - set(net.input_names):
        raise Error(
            f"{path} holds {list(arrays)}, but the inputs of {net.name} are {net.input_names}."
        )
    return [arrays.get(name) for name in net.input_names]
