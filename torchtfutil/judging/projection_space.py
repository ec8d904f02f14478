"""Where projection searches: W, W+ or Z, in coordinates that give every direction a like scale."""

import enum
from dataclasses import dataclass, replace

import torch

from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.base.transfers import upload
from torchtfutil.drawing import noise_modes
from torchtfutil.drawing.noise_modes import Noise
from torchtfutil.drawing.painter import Painter

_STATISTICS_ROWS, _STATISTICS_BATCH = 4096, 256
#: Added to the spread of each direction of W, as a share of the mean spread.
_LEAST_SPREAD = 0.25
_NO_CLASS = -1


class Space(enum.StrEnum):
    W_PLUS = "w+"
    W = "w"
    Z = "z"


@dataclass
class Candidates:
    """Rows of points: each is a start, and the offsets from it that are optimised."""

    starts: torch.Tensor
    classes: torch.Tensor
    labels: torch.Tensor | None
    shared: torch.Tensor  #: For all layers alike.
    by_layer: torch.Tensor

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: torch.Tensor | slice) -> "Candidates":
        return replace(self, **{key: x[rows] for key, x in vars(self).items() if x is not None})


class SearchSpace:
    def __init__(
        self, painter: Painter, space: str | None, class_index: int | None, noise: Noise, seed: int
    ) -> None:
        name, self._noise = painter.net.name, noise
        if space is not None and str(space).lower() not in list(Space):
            raise Error(f"The space must be one of {listing(Space)}, not {space!r}.")
        self.kind = Space(space.lower()) if space else Space.W_PLUS if painter.has_w else Space.Z
        if self.kind is not Space.Z and not painter.has_w:
            raise Error(f"{name} has no mapping network, and so no W. Use --space z.")
        self.painter = painter if self.kind is Space.Z else painter.untruncated
        self._random = torch.Generator().manual_seed(seed)  # on the CPU, for the same on any device
        if class_index is None and painter.num_classes is None:
            warn(f"{name} does not tell how many classes it has. Without --class, it is class 0.")
            class_index = 0
        # No class is a candidate too: `generate` draws that unless it is given one.
        self._classes = [*range(painter.num_classes or 0)]
        if not (self._classes and painter.takes_class_numbers):
            self._classes.append(_NO_CLASS)
        if class_index is not None:
            painter.labels([class_index])
            self._classes = [int(class_index)]
        # Where the class is a part of W, the search may well leave the one that it starts in.
        self._keeps_class = class_index is not None or self.kind is Space.Z or painter.labels_pass_w
        if self.kind is not Space.Z:
            self._mean, self._basis = self._statistics()

    def normal(self, *shape: int) -> torch.Tensor:
        return upload(torch.randn(shape, generator=self._random), self.painter.net.device)

    def samples(self, count: int) -> Candidates:
        """Points that the generator could draw itself, in W under every strength of truncation."""
        starts, classes, labels = self._drawn(count)
        if self.kind is Space.Z:
            return Candidates(starts, classes, labels, 0 * starts, 0 * starts)
        w = self.painter.to_w(starts, labels)[..., :1, :]
        psi = torch.rand(count, *[1] * (w.ndim - 1), generator=self._random).sqrt().to(w)
        starts = torch.lerp(self._mean, w, psi)
        return Candidates(starts, classes, labels, 0 * w, w.new_zeros(count, *self.painter.w_shape))

    def points(self, rows: Candidates) -> torch.Tensor:
        if self.kind is Space.Z:
            return rows.starts + rows.shared
        return rows.starts + (rows.shared + rows.by_layer) @ self._basis

    def pictures(self, rows: Candidates) -> torch.Tensor:
        draw = self.painter.from_latents if self.kind is Space.Z else self.painter.from_w
        # A network that draws random numbers of its own gets those that `generate` gives it.
        with noise_modes.applied(self.painter, self._noise, 0, {}) as is_random:
            return draw(self.points(rows), rows.labels, is_random)

    def classes(self, rows: Candidates) -> list[int] | None:
        """As a file of W has them."""
        found = rows.classes.tolist()
        return found if self._keeps_class and _NO_CLASS not in found else None

    def _drawn(self, count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Latents, classes and labels."""
        order = torch.randperm(max(count, len(self._classes)), generator=self._random)[:count]
        classes = torch.tensor(self._classes)[order % len(self._classes)]
        classes, labels = classes.to(self.painter.net.device), None
        if self._classes != [_NO_CLASS]:
            labels = self.painter.labels(classes.clamp(min=0))
            assert labels is not None
            labels[classes == _NO_CLASS] = 0
        return self.normal(count, *self.painter.latent_shape), classes, labels

    def _statistics(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean of W, and the square root of its covariance."""
        rows, net = [], self.painter.net
        for _ in range(_STATISTICS_ROWS // _STATISTICS_BATCH):
            z, _, labels = self._drawn(_STATISTICS_BATCH)
            rows.append(self.painter.to_w(z, labels)[..., :1, :].cpu().double())
        w = torch.cat(rows)
        if not w.isfinite().all():
            raise Error(f"The W of {net.name} is not finite. Its weights may have diverged.")
        variances, axes = torch.linalg.eigh(torch.atleast_2d(w.flatten(0, -2).T.cov()))
        spreads = variances.clamp(min=0).sqrt()
        basis = axes * (spreads + _LEAST_SPREAD * spreads.mean()) @ axes.T
        return w.mean(0).to(net.device, torch.float32), basis.to(net.device, torch.float32)
