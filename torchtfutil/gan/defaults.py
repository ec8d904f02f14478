"""The settings that follow the run: its images' size and number, its length and its networks."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torchtfutil.base import process_group
from torchtfutil.base.errors import Error
from torchtfutil.gan.path_lengths import PathLengths
from torchtfutil.gan.players import Players
from torchtfutil.gan.settings import Augment, Loss, Settings

_GROUP = 4  # of minibatch standard deviation, in most discriminators
_PLENTY_OF_IMAGES = 100_000  # from about here on, Karras et al. (2020) gain nothing by augmenting
_LARGEST_ADJUSTMENT = 0.02  # of the augmentation's strength, which moves every fourth step


def merged(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A snapshot's settings, if any, under the given ones."""
    chosen = stored | given
    if stored and chosen["loss"] != stored["loss"] and "penalty" not in given:
        del chosen["penalty"]  # R1's gamma is no value for WGAN-GP's lambda
    tuning = [name for name in given if name.startswith("augment_")]
    if tuning and "augment" not in given and chosen.setdefault("augment", "ada") == Augment.NONE:
        raise Error(
            f"The run does not augment, so --{tuning[0].replace('_', '-')} would do nothing. Add "
            "--augment ada or --augment fixed."
        )
    return chosen


def suited(chosen: dict[str, Any], players: Players, count: int, is_new: bool) -> Settings:
    """`chosen`, with the rest made to suit a run on `count` images."""
    given, ranks = Settings(**chosen), process_group.get_world_size()
    pixels = math.prod(players.image_shape[1:])
    is_r1 = given.loss == Loss.R1
    batch, accumulate = _batch_and_passes(chosen, math.sqrt(pixels), count, ranks)
    # The strength must be able to rise before D has learnt the set by heart, and within the run.
    augment_kimg = min(500 if is_new else 100, count / 10, given.kimg / 5)
    found: dict[str, Any] = {
        "batch": batch,
        "accumulate": accumulate,
        "penalty": _rounded(max(0.0002 * pixels / batch, 0.1)) if is_r1 else 10,
        "ema_kimg": batch * 10 / 32,
        "ema_rampup": 0.05,
        "augment": (Augment.ADA if is_r1 and count < _PLENTY_OF_IMAGES else Augment.NONE).value,
        "augment_kimg": _rounded(max(augment_kimg, 4 * batch / 1000 / _LARGEST_ADJUSTMENT)),
    }
    if "pl_weight" not in chosen and is_r1 and pixels >= 64**2 and not players.grows:
        with suppress(Error):
            PathLengths(players)
            found["pl_weight"] = 2
    settings = replace(given, **(found | chosen))
    settings.check_batch(ranks)
    return settings


def _batch_and_passes(
    chosen: dict[str, Any], side: float, count: int, ranks: int
) -> tuple[int, int]:
    """Each pass is a power of two, or for a given batch a multiple of the group if it can be."""
    room = max(4096 / side, _GROUP)  # the rows that one device holds: 4 at 1024 pixels
    passes = chosen.get("accumulate")
    if "batch" not in chosen:
        rows = min(room, 32, 64 / ranks, count / 2 / ranks) / (passes or 1)
        rows = max(2 ** math.floor(math.log2(rows)), _GROUP)
        return rows * ranks * (passes or 1), passes or 1
    share = chosen["batch"] // ranks
    if passes is None and share > room:
        fitting = [rows for rows in range(_GROUP, int(room) + 1, _GROUP) if share % rows == 0]
        passes = share // max(fitting, default=share)
    return chosen["batch"], passes or 1


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
