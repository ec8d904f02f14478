"""Finding the W, or the Z, from which a generator draws a given picture."""

import copy
import enum
import math
import numbers
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from torchtfutil.base.draws import seeded
from torchtfutil.base.errors import Error, listing, whole_number
from torchtfutil.base.picture_writer import as_image
from torchtfutil.base.pil_images import to_pil
from torchtfutil.base.progress import with_progress
from torchtfutil.datasets.fitting import fit_picture
from torchtfutil.drawing import noise_modes
from torchtfutil.drawing.latent_files import Latents
from torchtfutil.drawing.noise_modes import Noise
from torchtfutil.drawing.painter import Painter
from torchtfutil.drawing.points import points_of
from torchtfutil.drawing.seeds import checked_seed
from torchtfutil.judging.feature_network import PERCEPTUAL, FeatureNetwork
from torchtfutil.judging.projection_search import Search
from torchtfutil.judging.projection_space import SearchSpace, Space
from torchtfutil.network.network import Network

STEPS = 1000
#: As `perceptual`, it compares pixels alone.
NO_NETWORK = "none"


class ProjectedNoise(enum.StrEnum):
    FIT = "fit"
    STORED = "stored"
    NONE = "none"


@dataclass(frozen=True)
class Projection:
    """What `project` found."""

    latents: Latents  #: The point with its class and noise, for `generate`, `walk` and films.
    picture: Image.Image  #: What `generate` draws from `latents`.
    target: Image.Image  #: The given picture, fitted to the network.
    psnr: float  #: Of `picture` against `target`, in dB.
    psnr_of_point: float  #: The same without the fitted noise: what the point alone explains.
    space: str  #: "w+", "w" or "z".


def project(
    net: Network,
    picture: Any,
    *,
    perceptual: Any = None,
    space: str | None = None,
    class_index: int | None = None,
    steps: int = STEPS,
    noise: str = "fit",
    noise_weight: float = 1,
    fit: str = "crop",
    seed: int = 0,
) -> Projection:
    """Search for the point from which a generator draws `picture`, as `torchtfutil project` does.

    `picture` is a path, a Pillow image, or what `to_pil` takes, of any size. `perceptual` is a
    `FeatureNetwork`, what that opens, or "none" for pixels alone; the default is downloaded.
    `space` is "w+" (the default), "w" or "z". Without `class_index`, the class is searched for too.
    `noise` is "fit", "stored" or "none". The network and torch's random numbers stay as they were.
    """
    whole_number(steps, "steps", 1)
    if noise not in list(ProjectedNoise):
        raise Error(f"noise must be one of {listing(ProjectedNoise)}, not {noise!r}.")
    if not (isinstance(noise_weight, numbers.Real) and 0 <= float(noise_weight) < math.inf):
        raise Error(f"The noise weight must be a number of at least 0, not {noise_weight!r}.")
    seed, painter = checked_seed(seed), Painter(net)
    target = _fitted(picture, painter.image_shape, fit)
    mode = Noise.NONE if noise == ProjectedNoise.NONE else Noise.STORED
    if mode is Noise.NONE:
        noise_modes.check_silence(painter)

    with torch.inference_mode(False), torch.no_grad(), seeded(seed, net.device):
        # The search writes noise and takes gradients, so it has a copy of its own. That is in
        # float32, since the gradient of one pixel in a large picture rounds to zero in 16 bits.
        painter = Painter(copy.deepcopy(net).float())
        maps = painter.noise if noise == ProjectedNoise.FIT else {}
        painter.net.requires_grad_(False)
        where = SearchSpace(painter, space, class_index, mode, seed)
        pixels = torch.tensor(target[None], device=net.device)
        network = perceptual_network(perceptual, net.device)
        search = Search(where, pixels, network, list(maps.values()), noise_weight)
        for _ in with_progress(search.steps(steps), steps, "Projecting"):
            pass
        point, is_z = where.points(search.best), where.kind is Space.Z
        latents = Latents(
            w=None if is_z else point,
            z=point if is_z else None,
            classes=where.classes(search.best),
            noise={name: x[None] for name, x in maps.items()},
            noise_mode=mode.value,
        )
    wanted = as_image(target.transpose(1, 2, 0))
    (found,) = points_of(net, latents)
    drawn, bare = found.picture(), replace(found, own_noise={}).picture()
    scores = psnr(drawn, wanted), psnr(bare, wanted)
    return Projection(latents, drawn, wanted, *scores, where.kind.value)


def perceptual_network(
    perceptual: Any, device: torch.device, **options: Any
) -> FeatureNetwork | None:
    if isinstance(perceptual, str) and perceptual == NO_NETWORK:
        return None
    try:
        return FeatureNetwork.of(perceptual, PERCEPTUAL, "--perceptual", device=device, **options)
    except Error as error:
        raise Error(f"{error} --perceptual {NO_NETWORK} compares pixels alone.") from error


def psnr(a: Image.Image, b: Image.Image) -> float:
    error = np.square(np.asarray(a, float) - np.asarray(b, float)).mean()
    return 10 * math.log10(255**2 / error) if error else math.inf


def _fitted(picture: Any, shape: tuple[int, ...], fit: str) -> np.ndarray:
    if isinstance(picture, str | os.PathLike):
        return fit_picture(Path(picture), shape, fit)
    return fit_picture(picture if isinstance(picture, Image.Image) else to_pil(picture), shape, fit)
