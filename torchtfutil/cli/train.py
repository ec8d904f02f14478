"""`torchtfutil train`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from torchtfutil.base import process_group
from torchtfutil.cli import options
from torchtfutil.cli.metrics import FeatureRange, Features, Layer, Perceptual
from torchtfutil.cli.option_values import parse_input, parse_json
from torchtfutil.datasets.fitting import Fit
from torchtfutil.gan import run_options
from torchtfutil.gan.log import lossy_output
from torchtfutil.gan.settings import Augment, Loss, Precision, Settings


def _setting(name: str, text: str) -> Any:
    """An option that is `None` unless given, so that a snapshot's value can stand."""
    return typer.Option(help=f"{text}  [default: {getattr(Settings, name)}]")


def _suited(text: str) -> Any:
    return typer.Option(help=f"{text}  [default: chosen for the run, and printed]")


def train(
    context: typer.Context,
    out: Annotated[Path | None, typer.Option(help="The run's folder.", metavar="DIR")] = None,
    data: Annotated[
        Path | None, typer.Option(help="A folder or zip of images, .npy, .npz or a TFRecord set.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(help="An .npy with a label for each image.")
    ] = None,
    fit: Annotated[Fit | None, _setting("fit", "For images of other proportions.")] = None,
    max_images: Annotated[
        int | None, typer.Option(help="Use only this many, chosen by --seed.")
    ] = None,
    resolution: Annotated[
        int | None, typer.Option(help="Build the networks for this size, and not for the data's.")
    ] = None,
    fine_tune: Annotated[
        str | None,
        typer.Option(
            "--fine-tune", help="Start from this file's (G, D, Gs), or its G.", metavar="FILE"
        ),
    ] = None,
    generator: Annotated[
        str | None, typer.Option(help="Start afresh from this function or module.", metavar="NAME")
    ] = None,
    discriminator: Annotated[
        str | None, typer.Option(help="Likewise. With --fine-tune it replaces D.", metavar="NAME")
    ] = None,
    g_kwargs: Annotated[str, typer.Option(help="Static arguments of G.", metavar="JSON")] = "{}",
    d_kwargs: Annotated[str, typer.Option(help="Static arguments of D.", metavar="JSON")] = "{}",
    latent_size: Annotated[
        int | None, typer.Option(help="Of a generator in torch.  [default: 128]", min=1)
    ] = None,
    conditional: Annotated[
        bool | None,
        typer.Option(
            "--conditional/--unconditional", help="Give the networks the data's classes, or none."
        ),
    ] = None,
    resume: Annotated[
        Path | None, typer.Option(help="Go on from a snapshot, or from the newest in a folder.")
    ] = None,
    kimg: Annotated[float | None, _setting("kimg", "Thousands of images in all.")] = None,
    batch: Annotated[int | None, _suited("Images a step, over all processes.")] = None,
    accumulate: Annotated[int | None, _suited("Passes a step.")] = None,
    loss: Annotated[Loss | None, _setting("loss", "Non-saturating with R1, or WGAN-GP.")] = None,
    penalty: Annotated[float | None, _suited("R1's gamma or WGAN-GP's lambda.")] = None,
    r1_interval: Annotated[int | None, _setting("r1_interval", "Steps between R1 steps.")] = None,
    learning_rate: Annotated[float | None, _setting("learning_rate", "Adam's rate.")] = None,
    ema_kimg: Annotated[float | None, _suited("Half-life of Gs.")] = None,
    ema_rampup: Annotated[
        float | None,
        typer.Option(
            help="Its limit, as a share of the images so far; 0 for none.  [default: 0.05]"
        ),
    ] = None,
    augment: Annotated[
        Augment | None, _suited("Of D's inputs, at an adaptive or a fixed strength.")
    ] = None,
    augment_strength: Annotated[
        float | None, typer.Option(help="From 0 to 1: the fixed strength, or the first with ada.")
    ] = None,
    augment_target: Annotated[
        float | None, _setting("augment_target", "The mean sign of real scores that ada keeps.")
    ] = None,
    augment_kimg: Annotated[
        float | None, _suited("The time in which ada can go from 0 to 1.")
    ] = None,
    augment_kinds: Annotated[
        str | None, _setting("augment_kinds", "Kinds of transform, or single ones.")
    ] = None,
    pl_weight: Annotated[float | None, _suited("Of the path-length penalty; 0 for none.")] = None,
    pl_interval: Annotated[int | None, _setting("pl_interval", "Steps between its steps.")] = None,
    freeze_d: Annotated[
        int | None, _setting("freeze_d", "How many of D's first layers are not trained.")
    ] = None,
    mirror: Annotated[bool | None, _setting("mirror", "Flip real images at random.")] = None,
    precision: Annotated[Precision | None, _setting("precision", "Autocast's type.")] = None,
    initial_resolution: Annotated[
        int | None, typer.Option(help="Grow from here. New networks start at 4.")
    ] = None,
    lod_hold_kimg: Annotated[float | None, _setting("lod_hold_kimg", "At each size.")] = None,
    lod_fade_kimg: Annotated[float | None, _setting("lod_fade_kimg", "Between sizes.")] = None,
    log_kimg: Annotated[float | None, _suited("Between lines of the log.")] = None,
    preview_kimg: Annotated[float | None, _suited("Between previews of G and Gs.")] = None,
    snapshot_kimg: Annotated[float | None, _suited("Between snapshots.")] = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            help="Of fid, kid, pr and ppl, for Gs at each snapshot; or none.", metavar="LIST"
        ),
    ] = None,
    features: Features = None,
    perceptual: Perceptual = None,
    layer: Layer = None,
    feature_range: FeatureRange = None,
    num_images: Annotated[
        int | None, typer.Option(help="Generated images for each metric.  [default: 50000]")
    ] = None,
    seed: Annotated[int | None, _setting("seed", "Of weights, data order and draws.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and print it all, but do not train.")
    ] = False,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    checkpoint: options.Checkpoint = None,
    device: options.Device = None,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Train or fine-tune a GAN, in one process or under torchrun."""
    if generator or discriminator or trust:
        sys.path.append(os.getcwd())  # where `python -m` would look too
    kwargs: dict[str, Any] = {
        "g_kwargs": parse_json(g_kwargs, "--g-kwargs"),
        "d_kwargs": parse_json(d_kwargs, "--d-kwargs"),
        "inputs": dict(map(parse_input, inputs)) if inputs else None,
    }
    with lossy_output():
        run_options.train(**context.params | kwargs)  # the options are its keywords
    process_group.leave()
