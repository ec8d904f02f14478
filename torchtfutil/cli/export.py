"""`torchtfutil export`."""

import zipfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from torchtfutil.cli import choosing, models, options
from torchtfutil.cli.convert import refuse_own_input
from torchtfutil.errors import Error
from torchtfutil.exporting import formats, programs
from torchtfutil.network.network import Network
from torchtfutil.storage.loading import load


def export(
    file: models.Model,
    out: Annotated[Path, typer.Argument(help="The file to write.", metavar="OUT")],
    format: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(formats.SUFFIXES)}. The default goes by OUT's suffix."),
    ] = None,
    network: options.NetworkChoice = None,
    component: Annotated[
        str | None, typer.Option(help="Only this part, such as mapping or synthesis.")
    ] = None,
    fixed: Annotated[
        list[str] | None,
        typer.Option("--set", help="Fix an argument: randomize_noise=False.", metavar="NAME=VALUE"),
    ] = None,
    exposed: Annotated[
        list[str] | None,
        typer.Option(
            "--expose",
            help="Make an argument an input, given a typical value: truncation_psi=0.7.",
            metavar="NAME=VALUE",
        ),
    ] = None,
    example: Annotated[
        Path | None,
        typer.Option(help="An .npz of arrays to check with, by input name.", metavar="FILE"),
    ] = None,
    library: Annotated[
        str | None, typer.Option(help="For tf-pickle: the module that defines Network.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(help="The largest difference allowed in the check.", min=0)
    ] = formats.TOLERANCE,
    inputs: models.Inputs = None,
    outputs: models.Outputs = None,
    checkpoint: models.Checkpoint = None,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Write a network for other tools, and check the result against it."""
    out = out.expanduser()
    format = formats.choose_format(out, format)
    for written in (out, programs.weights_path(out)) if format == "python" else (out,):
        refuse_own_input(str(Path(file).expanduser()), written)
    kwargs, typical = models.parse_settings(fixed), models.parse_settings(exposed, "--expose")
    if (graph := models.GraphOptions(inputs, outputs, checkpoint)).apply_to(file):
        content = graph.load(file, "cpu")
    else:
        content = load(file, device="cpu", trust=trust, source_path=source_path)
    if format in formats.PROGRAMS or network or component or example:
        content = _component(choosing.choose_network(content, network, file), component)
    formats.export(
        content,
        out,
        format=format,
        kwargs=kwargs,
        inputs=typical,
        example=_arrays(example, content) if example else None,
        library=library,
        tolerance=tolerance,
    )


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
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise Error(f"Cannot read {path}: {error}. Write it with numpy.savez.") from error
    if not arrays or arrays.keys() - set(net.input_names):
        raise Error(
            f"{path} holds {list(arrays)}, but the inputs of {net.name} are {net.input_names}."
        )
    return [arrays.get(name) for name in net.input_names]
