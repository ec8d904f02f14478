"""`torchtfutil generate`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from torchtfutil.base import picture_writer
from torchtfutil.base.errors import Error, counted, printable
from torchtfutil.base.film_writer import check_film, save_film
from torchtfutil.base.pil_images import as_pixels
from torchtfutil.base.progress import with_progress
from torchtfutil.cli import drawing_options, options
from torchtfutil.cli.models import ModelFile
from torchtfutil.cli.option_values import parse_amounts, parse_numbers
from torchtfutil.cli.output_files import Outputs
from torchtfutil.drawing import walks
from torchtfutil.drawing.direction_files import Directions
from torchtfutil.drawing.direction_search import find_directions
from torchtfutil.drawing.film_paths import loop_through
from torchtfutil.drawing.latent_files import Latents
from torchtfutil.drawing.noise_modes import Noise
from torchtfutil.drawing.points import Point, as_latents, points_of
from torchtfutil.drawing.stills import mixing_grid
from torchtfutil.storage.network_choice import choose_generator

_FRAMES = _FPS = 25
_FILMS = "--gif, --mp4 or --png-frames"


def generate(
    file: options.Model,
    out: options.OutFolder,
    seeds: Annotated[
        str | None,
        typer.Option(help="Numbers and ranges, such as 0-15 or 7,20-23.", metavar="LIST"),
    ] = None,
    w: Annotated[
        list[str] | None,
        typer.Option(
            "--w",
            "--projected-w",
            "--dlatents",
            help="Draw from this .npz or .npy file of W. Repeat for more.",
            metavar="FILE",
        ),
    ] = None,
    save_w: Annotated[
        bool, typer.Option("--save-w", help="Also write w.npz, with the W of each picture.")
    ] = False,
    grid: Annotated[bool, typer.Option("--grid", help="Also write all as grid.png.")] = False,
    gif: Annotated[
        bool, typer.Option("--gif", help="Write interpolation.gif, a loop through the seeds.")
    ] = False,
    mp4: Annotated[bool, typer.Option("--mp4", help="Write that loop as mp4.")] = False,
    png_frames: Annotated[
        bool, typer.Option("--png-frames", help="Write that loop as a folder of pictures.")
    ] = False,
    frames: Annotated[
        int | None,
        typer.Option(help=f"For a film: frames from seed to seed.  [default: {_FRAMES}]", min=1),
    ] = None,
    fps: Annotated[
        float | None, typer.Option(help=f"For a film: frames a second.  [default: {_FPS}]")
    ] = None,
    mix: Annotated[
        str | None,
        typer.Option(help="Write mixing.png, with these seeds as its columns.", metavar="LIST"),
    ] = None,
    direction: Annotated[
        int | None, typer.Option(help="Walk along the direction of this number.", min=0)
    ] = None,
    directions: Annotated[
        str | None,
        typer.Option(
            help="For --direction: the file of `torchtfutil directions`. Without it, they are "
            "found with that command's defaults.",
            metavar="FILE",
        ),
    ] = None,
    amounts: drawing_options.Amounts = None,
    layers: Annotated[
        str | None,
        typer.Option(
            "--styles",
            "--layers",
            help="For --mix: the layers that columns give, by default the first half. For "
            "--direction: those that move, by default all.",
            metavar="LIST",
        ),
    ] = None,
    truncation_psi: drawing_options.TruncationPsi = None,
    truncation_cutoff: drawing_options.TruncationCutoff = None,
    classes: Annotated[
        str | None,
        typer.Option("--class", help="A class, or several as in 0-9.", metavar="LIST"),
    ] = None,
    noise: Annotated[
        Noise | None,
        typer.Option(
            help="Drawn from the seed, as stored in the network, new each time, or zero. The "
            "default is seed, but stored for a loop and --mix. A file of W has its own."
        ),
    ] = None,
    network: options.NetworkChoice = None,
    graph_inputs: options.Inputs = None,
    graph_outputs: options.Outputs = None,
    checkpoint: options.Checkpoint = None,
    device: options.Device = None,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
    force: options.Force = False,
) -> None:
    """Draw pictures or a film from seeds or from W. A seed gives what StyleGAN2's script draws."""
    is_film, is_walk = gif or mp4 or png_frames, direction is not None
    if seeds is None and not w:
        raise Error("Say what to draw: --seeds, as in 0-15, or --w with a file of W.")
    if sum([grid, gif, mp4, png_frames, mix is not None]) > 1 or (is_walk and mix is not None):
        raise Error("Choose one of --grid, --gif, --mp4, --png-frames and --mix, which is no walk.")
    if (frames or fps is not None) and not is_film:
        raise Error(f"--frames and --fps go with {_FILMS}.")
    if layers is not None and mix is None and not is_walk:
        raise Error("--styles goes with --mix or --direction.")
    if (directions, amounts) != (None, None) and not is_walk:
        raise Error("--directions and --amounts go with --direction. Add it, with a number.")
    given = {"--seeds": seeds, "--mix": mix, "--styles": layers, "--class": classes}
    seed_list, columns, layer_list, class_list = (
        None if text is None else parse_numbers(text, flag) for flag, text in given.items()
    )
    amount_list = walks.AMOUNTS if amounts is None else parse_amounts(amounts)
    frames, fps = frames or _FRAMES, _FPS if fps is None else fps
    suffix = ".gif" if gif else ".mp4" if mp4 else ""
    outputs, w_path = Outputs("generate", [file, checkpoint], force), out / "w.npz"
    outputs.check([w_path] * save_w, read=[*(w or ()), *filter(None, [directions])])
    if is_film:
        check_film(out / f"interpolation{suffix}", fps)
        outputs.check([out / "interpolation.mp4"] * (mp4 and not is_walk))
    for path in w or ():  # a bad file is told before the network is built
        Latents.load(path)
    found = None if directions is None else Directions.load(directions)

    model = ModelFile(file, graph_inputs, graph_outputs, checkpoint, trust, source_path, device)
    net = choose_generator(model.load(), network, file)
    seeds_noise = Noise.STORED if columns or (is_film and not is_walk) else Noise.SEED
    settings = (class_list, truncation_psi, truncation_cutoff, noise, seeds_noise)
    starts = points = points_of(net, [seed_list or [], w or []], *settings)
    width = len(class_list) if class_list and 1 < len(class_list) < len(points) else None
    if direction is not None:
        painter = starts[0].painter
        sampled = class_list if painter.num_classes is None else None  # otherwise, all of them
        found = found or find_directions(net, direction + 1, classes=sampled)
        step = walks.step_of(painter, found, direction, layer_list)
        starts = [x.named(f"{x.name}-direction{direction}") for x in starts]
        points = [moved for each in starts for moved in walks.along(each, step, amount_list)]
        width = len(amount_list) if len(amount_list) > 1 else width
    latents = as_latents(points) if save_w else None

    if is_film:
        if is_walk:
            films = {x.name: walks.swing(x, step, amount_list, frames) for x in starts}
        else:
            films = {"interpolation": loop_through(points, frames)}
        count = frames * (4 if is_walk else len(points))
        paths = [out / f"{name}{suffix}" for name in films]
        outputs.check(paths * mp4)
        for target, film in zip(paths, films.values(), strict=True):
            save_film(with_progress(film, count), target, fps)
            outputs.record([target] * mp4)
        written, place = counted(count, "frame"), paths[0]
        if len(paths) > 1:
            written, place = f"{len(paths)} films of {written}", out
    elif columns:
        written, place = "a style-mixing grid", out / "mixing.png"
        picture = mixing_grid(points, points_of(net, columns, *settings), layer_list)
        picture_writer.save_png(as_pixels(picture), place)
    else:
        written, place, pictures = counted(len(points), "picture"), out, _saved(points, out)
        if grid:
            whole = picture_writer.tiled(pictures, width, len(points))
            picture_writer.save_png(whole, out / "grid.png")
        for _ in pictures:  # without a grid, nothing has asked for them yet
            pass
    print(printable(f"Wrote {written} from {net.name} to {place}."))
    if latents is not None:
        latents.save(w_path)
        outputs.record([w_path])
        space = "Z" if latents.w is None else "W"
        print(printable(f"Wrote {counted(len(latents), 'row')} of {space} to {w_path}."))


def _saved(points: Sequence[Point], out: Path) -> Iterator[np.ndarray]:
    for point in with_progress(points):
        pixels = as_pixels(point.picture())
        picture_writer.save_png(pixels, out / f"{point.name}.png")
        yield pixels
