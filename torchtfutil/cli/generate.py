"""`torchtfutil generate`."""

import enum
import math
import re
import secrets
from typing import Annotated, Any

import numpy as np
import torch
import typer
from rich.console import Console
from rich.progress import track

from torchtfutil import pictures
from torchtfutil.cli import options
from torchtfutil.errors import Error, counted, warn
from torchtfutil.images import convert_images_to_uint8
from torchtfutil.network.layers import printable
from torchtfutil.network.network import Network
from torchtfutil.storage import reading
from torchtfutil.storage.loading import load
from torchtfutil.variables import set_vars

_MAX_SEEDS = 10_000_000


class Noise(enum.StrEnum):
    SEED = "seed"
    STORED = "stored"
    RANDOM = "random"


def generate(
    file: options.File,
    seeds: Annotated[str, typer.Option(help="Numbers and ranges, such as 0-15 or 7,20-23.")],
    out: options.OutFolder,
    grid: Annotated[bool, typer.Option("--grid", help="Also write all as grid.png.")] = False,
    truncation_psi: Annotated[
        float | None,
        typer.Option("--truncation-psi", "--trunc", help="The default is the file's own."),
    ] = None,
    truncation_cutoff: Annotated[
        int | None, typer.Option(help="Truncate only this many layers.", min=0)
    ] = None,
    class_index: Annotated[
        int | None, typer.Option("--class", help="The class, for a conditional network.", min=0)
    ] = None,
    noise: Annotated[
        Noise, typer.Option(help="Drawn from the seed, as stored in the file, or new each time.")
    ] = Noise.SEED,
    network: Annotated[
        str | None,
        typer.Option(help="Index, key or name. The default is Gs or the last generator."),
    ] = None,
    device: options.Device = None,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Write seedNNNN.png for each seed: the pictures that StyleGAN2's own script draws."""
    seed_list = parse_seeds(seeds)
    content = load(file, device=device, trust=trust, source_path=source_path)
    generator = _choose_generator(content, network, file)
    kwargs = _arguments(generator, truncation_psi, truncation_cutoff, noise)
    labels = _labels(generator, class_index)
    noise_variables = _noise_variables(generator) if noise is Noise.SEED else []

    drawn, console = [], Console(stderr=True)
    for seed in track(seed_list, "", console=console, disable=not console.is_terminal):
        random = np.random.RandomState(seed)
        latents = random.standard_normal([1, *generator.input_shape[1:]])  # type: ignore[list-item]
        set_vars({each: random.standard_normal(tuple(each.shape)) for each in noise_variables})
        # For networks that draw random numbers of their own.
        torch.manual_seed(secrets.randbits(63) if noise is Noise.RANDOM else seed)
        picture = _picture(
            generator, generator.run(latents, *labels, return_as_list=True, **kwargs)
        )
        pictures.save_png(picture, out / f"seed{seed:04d}.png")
        if grid:
            drawn.append(picture)
    if grid:
        pictures.save_png(pictures.tiled(drawn), out / "grid.png")
    print(printable(f"Wrote {counted(len(seed_list), 'picture')} from {generator.name} to {out}."))


def parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in re.sub(r"\s*[-\N{EN DASH}]\s*", "-", text).replace(",", " ").split() or [text]:
        match = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10}))?", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last < 2**32 or len(seeds) + last - first >= _MAX_SEEDS:
            raise Error(
                f"--seeds cannot take {part!r}. Give up to {_MAX_SEEDS:,} seeds from 0 to "
                f"{2**32 - 1}, as numbers and rising ranges such as 0-15 or 7,20-23."
            )
        seeds += range(first, last + 1)
    return seeds


def _is_picture(shape: Any) -> bool:
    return len(shape) == 4 and any(shape[axis] in pictures.CHANNEL_COUNTS for axis in (1, 3))


def _draws_pictures(network: Network) -> bool:
    latents = network.input_shape
    takes_latents = len(latents) > 1 and None not in latents[1:] and not _is_picture(latents)
    return takes_latents and any(map(_is_picture, network.output_shapes))


def _choose_generator(content: Any, wanted: str | None, title: str) -> Network:
    networks = dict(reading.find(content, Network))
    if wanted is not None:
        names = {key: each.name for key, each in networks.items()}
        key = reading.choose(names, wanted, title, "--network")
        networks = {key: networks[key]}
    generators = {key: each for key, each in networks.items() if _draws_pictures(each)}
    if not generators:
        raise Error(
            f"None of these networks in {title} makes pictures from latents: "
            f"{', '.join(map(repr, networks.values()))}. Use Network.run from Python."
        )
    # Training scripts store the moving average, which draws best, as Gs and last.
    averaged = [each for key, each in generators.items() if "Gs" in (key, each.name)]
    return (averaged or list(generators.values()))[-1]


def _arguments(net: Network, psi: float | None, cutoff: int | None, noise: Noise) -> dict[str, Any]:
    if psi is not None and not math.isfinite(psi):
        raise Error(f"--truncation-psi must be a finite number, not {psi}.")
    given = {"truncation_psi": psi, "truncation_cutoff": cutoff}
    kwargs: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    for name in kwargs:
        if not net._body.takes_argument(name):
            raise Error(f"{net.name} has no {name}. Leave out --{name.replace('_', '-')}.")
    if net._body.takes_argument("randomize_noise"):
        kwargs["randomize_noise"] = noise is Noise.RANDOM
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


def _noise_variables(net: Network) -> list[torch.Tensor]:
    """The variables that StyleGAN2's script fills from the seed, in its order."""
    trained = set(map(id, net.trainables.values()))
    variables = net.components.get("synthesis", net).vars.items()
    return [v for name, v in variables if name.startswith("noise") and id(v) not in trained]


def _picture(net: Network, outputs: list[np.ndarray]) -> np.ndarray:
    """The largest of the outputs that are pictures, as bytes."""
    images = max((each for each in outputs if _is_picture(each.shape)), key=np.size)
    if not np.isfinite(images).all():
        raise Error(f"{net.name} gave values that are not finite. Its weights may have diverged.")
    channels_first = images.shape[1] in pictures.CHANNEL_COUNTS
    return convert_images_to_uint8(images, nchw_to_nhwc=channels_first)[0].numpy()
