"""`torchtfutil train`."""

import dataclasses
import enum
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from torchtfutil.base import process_group
from torchtfutil.base.errors import Error
from torchtfutil.cli import options
from torchtfutil.cli.option_values import parse_json
from torchtfutil.gan.log import lossy_output
from torchtfutil.gan.players import Recipe
from torchtfutil.gan.settings import Augment, Loss, Precision, Settings
from torchtfutil.gan.start import Start


def _setting(name: str, text: str) -> Any:
    """An option that is `None` unless given, so that a snapshot's value can stand."""
    return typer.Option(help=f"{text}  [default: {getattr(Settings, name)}]")


def train(
    context: typer.Context,
    out: Annotated[Path | None, typer.Option(help="The run's folder.", metavar="DIR")] = None,
    data: Annotated[
        Path | None, typer.Option(help="A folder or zip of images, .npy, .npz or a TFRecord set.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(help="An .npy with a label for each image.")
    ] = None,
    network: Annotated[
        str | None,
        typer.Option("--fine-tune", help="Start from the (G, D, Gs) in this file.", metavar="FILE"),
    ] = None,
    generator: Annotated[
        str | None, typer.Option(help="Start afresh from this function or module.", metavar="NAME")
    ] = None,
    discriminator: Annotated[str | None, typer.Option(help="Likewise.", metavar="NAME")] = None,
    g_kwargs: Annotated[str, typer.Option(help="For --generator.", metavar="JSON")] = "{}",
    d_kwargs: Annotated[str, typer.Option(help="For --discriminator.", metavar="JSON")] = "{}",
    latent_size: Annotated[
        int | None, typer.Option(help="Of a generator in torch.  [default: 128]", min=1)
    ] = None,
    conditional: Annotated[
        bool, typer.Option("--conditional", help="Build new networks for the data's labels.")
    ] = False,
    resume: Annotated[
        Path | None, typer.Option(help="Go on from a snapshot, or from the newest in a folder.")
    ] = None,
    kimg: Annotated[float | None, _setting("kimg", "Thousands of images in all.")] = None,
    batch: Annotated[int | None, _setting("batch", "Images a step, over all processes.")] = None,
    accumulate: Annotated[int | None, _setting("accumulate", "Passes a step.")] = None,
    loss: Annotated[Loss | None, _setting("loss", "Non-saturating with R1, or WGAN-GP.")] = None,
    penalty: Annotated[float | None, _setting("penalty", "R1's gamma or WGAN-GP's lambda.")] = None,
    r1_interval: Annotated[int | None, _setting("r1_interval", "Steps between R1 steps.")] = None,
    learning_rate: Annotated[float | None, _setting("learning_rate", "Adam's rate.")] = None,
    ema_kimg: Annotated[float | None, _setting("ema_kimg", "Half-life of Gs.")] = None,
    ema_rampup: Annotated[
        float | None, _setting("ema_rampup", "Limits that to this share of the images so far.")
    ] = None,
    augment: Annotated[Augment | None, _setting("augment", "Of D's inputs.")] = None,
    augment_strength: Annotated[
        float | None, typer.Option(help="From 0 to 1: the fixed strength, or the first with ada.")
    ] = None,
    augment_target: Annotated[float | None, _setting("augment_target", "Of ada.")] = None,
    augment_kimg: Annotated[float | None, _setting("augment_kimg", "From 0 to 1.")] = None,
    augment_kinds: Annotated[str | None, _setting("augment_kinds", "Transforms.")] = None,
    pl_weight: Annotated[float | None, _setting("pl_weight", "Path-length penalty.")] = None,
    pl_interval: Annotated[int | None, _setting("pl_interval", "Steps between its steps.")] = None,
    freeze_d: Annotated[int | None, _setting("freeze_d", "D's first layers to keep.")] = None,
    mirror: Annotated[bool | None, _setting("mirror", "Flip real images at random.")] = None,
    precision: Annotated[Precision | None, _setting("precision", "Autocast's type.")] = None,
    initial_resolution: Annotated[
        int | None, typer.Option(help="Grow from here. New networks start at 4.")
    ] = None,
    lod_hold_kimg: Annotated[float | None, _setting("lod_hold_kimg", "At each size.")] = None,
    lod_fade_kimg: Annotated[float | None, _setting("lod_fade_kimg", "Between sizes.")] = None,
    log_kimg: Annotated[float | None, _setting("log_kimg", "Between summaries.")] = None,
    snapshot_kimg: Annotated[float | None, _setting("snapshot_kimg", "Between snapshots.")] = None,
    seed: Annotated[int | None, _setting("seed", "Of weights, data order and draws.")] = None,
    device: options.Device = None,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Train or fine-tune a GAN, in one process or under torchrun."""
    if bool(generator) != bool(discriminator) or (network and generator):
        raise Error("Give either --fine-tune, or both --generator and --discriminator.")
    if not (network or generator or resume):
        raise Error(
            "Say what to train: --fine-tune, --generator with --discriminator, or --resume."
        )
    if not generator and (conditional or latent_size or (g_kwargs, d_kwargs) != ("{}", "{}")):
        raise Error("--conditional, --latent-size and the kwargs are for use with --generator.")
    if out is None:
        if resume is None:
            raise Error("--out is needed: the folder for snapshots, pictures and summaries.")
        out = resume if resume.is_dir() else resume.parent

    if device and ":" in device and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise Error(f"--device {device} would put all ranks on one GPU. Use --device cuda.")
    if generator or trust:
        sys.path.append(os.getcwd())  # where `python -m` would look too
    recipe = None
    if generator and discriminator:
        kwargs = parse_json(g_kwargs, "--g-kwargs"), parse_json(d_kwargs, "--d-kwargs")
        recipe = Recipe(generator, discriminator, *kwargs, latent_size or 128, conditional)
    given = {field.name: context.params[field.name] for field in dataclasses.fields(Settings)}
    given |= {"data": data, "labels": labels}
    changes = {name: _plain(value) for name, value in given.items() if value is not None}
    with lossy_output():
        Start(out, changes, network, recipe, resume, device, trust, source_path).train()
    process_group.leave()


def _plain(value: Any) -> Any:
    if isinstance(value, Path):
        return str(value.expanduser().absolute())  # so that a run resumes from any folder
    return value.value if isinstance(value, enum.Enum) else value
