"""`torchtfutil project`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from torchtfutil.base import picture_reader
from torchtfutil.base.errors import Error, printable
from torchtfutil.base.picture_writer import save_png, tiled
from torchtfutil.base.pil_images import as_pixels
from torchtfutil.base.pixel_ranges import parse_range
from torchtfutil.cli import metrics, options
from torchtfutil.cli.models import ModelFile
from torchtfutil.cli.output_files import Outputs
from torchtfutil.datasets.fitting import Fit
from torchtfutil.judging import projection
from torchtfutil.judging.projection import NO_NETWORK, ProjectedNoise
from torchtfutil.judging.projection_space import Space
from torchtfutil.storage.network_choice import choose_generator

_ENDINGS = ("-projected.npz", "-projected.png", "-compared.png")


def project(
    file: options.Model,
    photos: Annotated[list[Path], typer.Argument(help="Pictures of any size.", metavar="PHOTO...")],
    out: options.OutFolder,
    perceptual: Annotated[
        str | None,
        typer.Option(
            help="The network that compares pictures: a pickle or graph by path or URL, a Hugging "
            f"Face model, or {NO_NETWORK} for pixels alone. The default is LPIPS, which is "
            "downloaded.",
            metavar="MODEL",
        ),
    ] = None,
    layer: metrics.Layer = None,
    feature_range: metrics.FeatureRange = None,
    space: Annotated[
        Space | None,
        typer.Option(
            help="A style for each layer, one for all, or the latent. The default is w+, or z "
            "where there is no mapping network.",
            case_sensitive=False,
        ),
    ] = None,
    class_index: Annotated[
        int | None,
        typer.Option("--class", help="By default, the class is searched for too.", min=0),
    ] = None,
    steps: Annotated[int, typer.Option(help="Steps for each photo.", min=1)] = projection.STEPS,
    noise: Annotated[
        ProjectedNoise, typer.Option(help="Fitted to the photo, as stored in the network, or zero.")
    ] = ProjectedNoise.FIT,
    noise_weight: Annotated[
        float, typer.Option(help="How strictly fitted noise is kept white.", min=0)
    ] = 1,
    fit: Annotated[Fit, typer.Option(help="For a photo of another shape.")] = Fit.CROP,
    seed: Annotated[int, typer.Option(help="Draws the starts of the search.", min=0)] = 0,
    network: options.NetworkChoice = None,
    graph_inputs: options.Inputs = None,
    graph_outputs: options.Outputs = None,
    checkpoint: options.Checkpoint = None,
    device: options.Device = None,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
    force: options.Force = False,
) -> None:
    """Find the W that draws a photo, and write it for generate, with its picture."""
    if perceptual == NO_NETWORK and (layer or feature_range):
        raise Error("--layer and --feature-range go with a network as --perceptual.")
    out, photos = out.expanduser(), [each.expanduser() for each in photos]
    # A photo is a source too, so that another photo of its name does not replace its result.
    outputs = {x: Outputs("project", [file, checkpoint, x], force) for x in photos}
    _check_photos(photos)
    _check_folder(out)
    for photo in photos:
        outputs[photo].check([out / f"{photo.stem}{_ENDINGS[0]}"])
    paths = [out / f"{photo.stem}{ending}" for photo in photos for ending in _ENDINGS]
    Outputs("project", [file, checkpoint], force=True).check(paths, read=photos)

    model = ModelFile(file, graph_inputs, graph_outputs, checkpoint, trust, source_path, device)
    net = choose_generator(model.load(), network, file)
    judge = projection.perceptual_network(
        perceptual, net.device, layer=layer, value_range=parse_range(feature_range), trust=trust
    )
    print(printable(f"Comparing pixels{f', and features of {judge.title}' if judge else ''}."))
    for photo in photos:
        found = projection.project(
            net,
            photo,
            perceptual=judge or NO_NETWORK,
            space=space,
            class_index=class_index,
            steps=steps,
            noise=noise,
            noise_weight=noise_weight,
            fit=fit,
            seed=seed,
        )
        w_path, picture_path, pair_path = (out / f"{photo.stem}{x}" for x in _ENDINGS)
        found.latents.save(w_path)
        outputs[photo].record([w_path])
        save_png(as_pixels(found.picture), picture_path)
        save_png(tiled(map(as_pixels, (found.target, found.picture)), 2), pair_path)
        print(printable(f"{photo}: {_summary(found)}. Wrote {w_path}."), flush=True)


def _check_photos(photos: list[Path]) -> None:
    """A bad one is told before any time is spent."""
    by_name: dict[str, Path] = {}
    for photo in photos:
        if photo.is_dir():
            raise Error(f"{photo} is a folder. Name its pictures, as in {photo / '*.jpg'}.")
        picture_reader.read(photo, False)
        if (other := by_name.setdefault(photo.stem.casefold(), photo)) is not photo:
            raise Error(
                f"The results of {other} and {photo} would have the same names. Rename one, or "
                "project it with another --out."
            )


def _check_folder(out: Path) -> None:
    """Or a long search would end with nowhere to write its result."""
    place = next(x for x in (out, *out.absolute().parents) if os.path.lexists(x))
    if not (place.is_dir() and os.access(place, os.W_OK | os.X_OK)):
        raise Error(f"Cannot write to {out}: {place} is no writable folder. Choose another --out.")


def _summary(found: projection.Projection) -> str:
    text = f"{found.psnr:.1f} dB in {found.space.upper()}"
    if found.latents.classes is not None:
        text += f", class {found.latents.classes[0]}"
    if found.psnr_of_point != found.psnr:
        text += f" ({found.psnr_of_point:.1f} dB without the fitted noise)"
    return text
