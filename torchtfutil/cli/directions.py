"""`torchtfutil directions`."""

from typing import Annotated

import typer

from torchtfutil.base.errors import counted, printable
from torchtfutil.base.picture_writer import save_png
from torchtfutil.base.pil_images import as_pixels
from torchtfutil.cli import drawing_options, options
from torchtfutil.cli.models import ModelFile
from torchtfutil.cli.option_values import parse_amounts, parse_numbers
from torchtfutil.cli.output_files import Outputs
from torchtfutil.drawing import walks
from torchtfutil.drawing.direction_search import COUNT, SAMPLES, find_directions
from torchtfutil.drawing.painter import Painter
from torchtfutil.storage.network_choice import choose_generator


def directions(
    file: options.Model,
    out: options.OutFolder,
    count: Annotated[
        int | None, typer.Option(help=f"How many to keep.  [default: {COUNT}]", min=1)
    ] = None,
    samples: Annotated[int, typer.Option(help="Latents to find them from.", min=2)] = SAMPLES,
    seed: Annotated[int, typer.Option(help="Draws those latents.", min=0)] = 0,
    classes: Annotated[
        str | None,
        typer.Option(
            "--class",
            help="Their classes, by default all. The sheet shows the first.",
            metavar="LIST",
        ),
    ] = None,
    sheet_seed: Annotated[int, typer.Option(help="The picture on the sheet.", min=0)] = 0,
    amounts: drawing_options.Amounts = None,
    layers: Annotated[
        str | None,
        typer.Option("--layers", help="The layers that move on the sheet.", metavar="LIST"),
    ] = None,
    truncation_psi: drawing_options.TruncationPsi = None,
    truncation_cutoff: drawing_options.TruncationCutoff = None,
    network: options.NetworkChoice = None,
    graph_inputs: options.Inputs = None,
    graph_outputs: options.Outputs = None,
    checkpoint: options.Checkpoint = None,
    device: options.Device = None,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
    force: options.Force = False,
) -> None:
    """Write the principal components of W as directions.npz, and show them in directions.png."""
    class_list = None if classes is None else parse_numbers(classes, "--class")
    layer_list = None if layers is None else parse_numbers(layers, "--layers")
    amount_list = walks.AMOUNTS if amounts is None else parse_amounts(amounts)
    outputs, path = Outputs("directions", [file, checkpoint], force), out / "directions.npz"
    outputs.check([path])
    model = ModelFile(file, graph_inputs, graph_outputs, checkpoint, trust, source_path, device)
    net = choose_generator(model.load(), network, file)
    painter = Painter(net, truncation_psi, truncation_cutoff)
    found = find_directions(net, count, samples=samples, seed=seed, classes=class_list)
    shown = class_list[0] if class_list else 0 if painter.num_classes else None
    sheet = walks.contact_sheet(
        net, found, sheet_seed, amount_list, layer_list, classes=shown, **painter.truncation
    )
    found.save(path)
    outputs.record([path])
    save_png(as_pixels(sheet), path.with_suffix(".png"))
    where = "W" if painter.has_w else "the first layer"
    print(f"Direction  Standard deviation  Share of the variance in {where}")
    for index, (stdev, share) in enumerate(zip(found.stdevs, found.shares, strict=True)):
        print(f"{index:9}  {stdev:18.4g}  {share:.1%}")
    written = f"{counted(len(found), 'direction')} in {found.space.upper()} of {net.name}"
    print(printable(f"Wrote {written} to {path}, with {path.with_suffix('.png').name} beside it."))
