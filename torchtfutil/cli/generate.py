"""`torchtfutil generate`."""

import enum
import math
from typing import Annotated, Any

import numpy as np
import typer

from torchtfutil.base import picture_writer
from torchtfutil.base.errors import Error, counted, printable, warn
from torchtfutil.base.progress import with_progress
from torchtfutil.cli import options
from torchtfutil.cli.option_values import parse_numbers
from torchtfutil.drawing import seed_pictures
from torchtfutil.drawing.seeds import seed_latents
from torchtfutil.network.network import Network
from torchtfutil.storage import network_choice
from torchtfutil.storage.loader import load

_FRAMES = _FPS = 25


class Noise(enum.StrEnum):
    SEED = "seed"
    STORED = "stored"
    RANDOM = "random"


def generate(
    file: options.File,
    seeds: Annotated[
        str, typer.Option(help="Numbers and ranges, such as 0-15 or 7,20-23.", metavar="LIST")
    ],
    out: options.OutFolder,
    grid: Annotated[bool, typer.Option("--grid", help="Also write all as grid.png.")] = False,
    gif: Annotated[
        bool, typer.Option("--gif", help="Write interpolation.gif, a loop through the seeds.")
    ] = False,
    frames: Annotated[
        int | None,
        typer.Option(help=f"For --gif: frames from seed to seed.  [default: {_FRAMES}]", min=1),
    ] = None,
    fps: Annotated[
        int | None,
        typer.Option(help=f"For --gif: frames a second.  [default: {_FPS}]", min=1, max=50),
    ] = None,
    mix: Annotated[
        str | None,
        typer.Option(help="Write mixing.png, with these seeds as its columns.", metavar="LIST"),
    ] = None,
    styles: Annotated[
        str | None,
        typer.Option(
            help="For --mix: the layers that columns give. The default is the first half.",
            metavar="LIST",
        ),
    ] = None,
    truncation_psi: Annotated[
        float | None,
        typer.Option(
            "--truncation-psi",
            "--trunc",
            help="0 gives the average picture, and 1 no truncation. The default is the file's own.",
        ),
    ] = None,
    truncation_cutoff: Annotated[
        int | None, typer.Option(help="Truncate only this many layers.", min=0)
    ] = None,
    class_index: Annotated[
        int | None, typer.Option("--class", help="The class, for a conditional network.", min=0)
    ] = None,
    noise: Annotated[
        Noise | None,
        typer.Option(
            help="Drawn from the seed, as stored in the file, or new each time. The default is "
            "seed, but stored for --gif and --mix."
        ),
    ] = None,
    network: options.NetworkChoice = None,
    device: options.Device = None,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Write seedNNNN.png for each seed: the pictures that StyleGAN2's own script draws."""
    seed_list = parse_numbers(seeds, "--seeds")
    columns = None if mix is None else parse_numbers(mix, "--mix")
    layers = None if styles is None else parse_numbers(styles, "--styles")
    if sum([grid, gif, mix is not None]) > 1:
        raise Error("Choose one of --grid, --gif and --mix.")
    if (layers and not columns) or ((frames or fps) and not gif):
        raise Error("--styles goes with --mix, and --frames and --fps go with --gif.")
    frames, fps = frames or _FRAMES, fps or _FPS
    if gif and len(seed_list) < 2:
        raise Error("--gif goes from seed to seed. Give it two or more.")
    noise = noise or (Noise.STORED if gif or columns else Noise.SEED)
    content = load(file, device=device, trust=trust, source_path=source_path)
    generator = network_choice.choose_generator(content, network, file)
    kwargs = _arguments(generator, truncation_psi, truncation_cutoff, noise)
    painter = seed_pictures.Painter(generator, _labels(generator, class_index), kwargs)

    def start(seed: int) -> np.ndarray:
        painter.noise_seed = None if noise is Noise.RANDOM else seed
        return seed_latents(generator, seed, set_noise=noise is Noise.SEED)

    start(seed_list[0])  # a film or a mixing grid keeps this noise throughout
    if gif:
        count, path = len(seed_list) * frames, out / "interpolation.gif"
        film = seed_pictures.interpolation(painter, seed_list, frames)
        picture_writer.save_gif(with_progress(film, count), path, fps)
        written = counted(count, "frame")
    elif columns:
        written, path = "a style-mixing grid", out / "mixing.png"
        picture = seed_pictures.style_mixing(painter, seed_list, columns, layers)
        picture_writer.save_png(picture, path)
    else:
        written, path, drawn = counted(len(seed_list), "picture"), out, []
        for seed in with_progress(seed_list):
            picture = painter.from_latents(start(seed))
            picture_writer.save_png(picture, out / f"seed{seed:04d}.png")
            if grid:
                drawn.append(picture)
        if grid:
            picture_writer.save_png(picture_writer.tiled(drawn), out / "grid.png")
    print(printable(f"Wrote {written} from {generator.name} to {path}."))


def _arguments(net: Network, psi: float | None, cutoff: int | None, noise: Noise) -> dict[str, Any]:
    if psi is not None and not math.isfinite(psi):
        raise Error(f"--truncation-psi must be a finite number, not {psi}.")
    given = {"truncation_psi": psi, "truncation_cutoff": cutoff}
    kwargs: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if net._body.takes_argument("randomize_noise"):
        kwargs["randomize_noise"] = noise is Noise.RANDOM
    for name in net._body.unread_arguments(kwargs):
        if name in given:
            raise Error(f"{net.name} has no {name}. Leave out --{name.replace('_', '-')}.")
        del kwargs[name]
    return kwargs


def _labels(net: Network, class_index: int | None) -> list[Any]:
    """The inputs after the latents: a label, if one is asked for, and otherwise zeros."""
    labels: list[Any] = [None] * (net.num_inputs - 1)
    shape = net.input_shapes[1] if labels else []
    is_index, classes = len(shape) == 1, (shape[1] or 0) if len(shape) == 2 else 0
    if class_index is None:
        if classes:
            warn(f"{net.name} has {classes} classes; without --class its label is all zeros.")
    elif is_index:
        labels[0] = np.array([class_index])
    elif class_index < classes:
        labels[0] = np.arange(classes)[None] == class_index
    else:
        known = f"classes 0 to {classes - 1}" if classes else "no classes"
        raise Error(f"--class {class_index} does not fit {net.name}, which has {known}.")
    return labels
