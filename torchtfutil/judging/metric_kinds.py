"""The metrics by name, and their results."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import NamedTuple

from torchtfutil.base.errors import Error, suggestion
from torchtfutil.judging.feature_network import INCEPTION, PERCEPTUAL, VGG

#: The most real images whose features are all held at once. FID holds none, and takes all.
MOST_HELD = 200_000


class Metric(NamedTuple):
    kind: str
    network: str  # the default's address
    most_reals: int | None = None
    space: str | None = None  # of the paths: "z", "w", or None for W where there is one
    is_full: bool = False  # or else the steps are taken at the paths' ends
    crops_face: bool = False


_FID, _PPL = Metric("fid", INCEPTION), Metric("ppl", PERCEPTUAL)
_KID, _PR = Metric("kid", INCEPTION, MOST_HELD), Metric("pr", VGG, MOST_HELD)
METRICS = {
    "fid": _FID,
    "kid": _KID,
    "pr": _PR,
    "ppl": _PPL,
    # NVIDIA's names.
    "fid50k_full": _FID,
    "kid50k_full": _KID,
    "pr50k3_full": _PR,
    "fid50k": _FID._replace(most_reals=50_000),
    "kid50k": _KID._replace(most_reals=50_000),
    "pr50k3": _PR._replace(most_reals=50_000),
    "ppl2_wend": _PPL._replace(space="w"),
    **{
        f"ppl_{space}{part}": _PPL._replace(space=space, is_full=part == "full", crops_face=True)
        for space in "zw"
        for part in ("full", "end")
    },
}


def chosen_metrics(names: str | Iterable[str]) -> dict[str, Metric]:
    listed = [
        each.strip().lower() for each in (names.split(",") if isinstance(names, str) else names)
    ]
    listed = ["pr" if each in ("precision", "recall") else each for each in listed]
    for name in (each for each in listed or [""] if each not in METRICS):
        raise Error(
            f"There is no metric {name!r}.{suggestion(name, METRICS)} There are: "
            f"{', '.join(METRICS)}."
        )
    return {name: METRICS[name] for name in listed}


@dataclass(frozen=True)
class Score:
    """One figure, with what it came from. `float(score)` is its value."""

    metric: str  #: The metric's name.
    value: float  #: The figure.
    features: str  #: The feature network.
    num_images: int  #: How many images were judged, or how many steps for a path length.
    num_reals: int  #: How many real images they were compared with.
    space: str | None = None  #: For a path length, "z" or "w".
    caveat: str | None = None  #: Why the figure may mislead.

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        counts = f"{self.num_images:,} images against {self.num_reals:,} real ones"
        if self.space:
            counts = f"{self.num_images:,} steps in {self.space.upper()}"
        return f"{self.metric} {self.value:.6g}  ({counts}; {self.features})"

    def json(self, **facts: object) -> str:
        """One line of JSON, with these further entries."""
        return json.dumps(facts | {k: v for k, v in asdict(self).items() if v is not None})
