"""The descent of projection: from many starts to one point, and its noise."""

import math
from collections.abc import Iterator, Sequence

import torch

from torchtfutil.base.errors import Error
from torchtfutil.judging.feature_network import FeatureNetwork
from torchtfutil.judging.projection_losses import PictureLoss, noise_structure, restore_variance
from torchtfutil.judging.projection_space import Candidates, SearchSpace, Space

_SAMPLES, _TYPICAL = 256, 8
#: How many of the best rows go on, and for what share of the steps. The winner has the rest.
_HEATS = ((16, 0.03), (4, 0.07))
_MAIN = 0.5  # the share before the polish
#: The squared error at 40 dB. A point that comes so close has the right noise, or needs none.
_CLOSE = 4e-4
_PIXELS_IN_A_CALL = 2**18
_SHARED_RATE, _LAYER_RATE, _NOISE_RATE = 0.1, 0.05, 0.1
_POLISH = 0.3  # of the point's rates, in the last part
_RAMP_UP, _RAMP_DOWN = 0.05, 0.25
_JITTER, _JITTER_END = 0.05, 0.75


class Search:
    """`target` is a batch of one picture of bytes. The `noise` variables are changed in place."""

    best: Candidates

    def __init__(
        self,
        space: SearchSpace,
        target: torch.Tensor,
        network: FeatureNetwork | None,
        noise: Sequence[torch.Tensor],
        noise_weight: float,
    ) -> None:
        self._space, self._noise, self._noise_weight = space, noise, noise_weight
        self._name = space.painter.net.name
        # A feature network may enlarge small pictures, which takes memory too.
        pixels = max(target[0, 0].numel(), 256**2 if network else 1)
        self._batch = max(_PIXELS_IN_A_CALL // pixels, 1)
        self._loss = PictureLoss(target, network, self._pictures(space.samples(_TYPICAL)))
        self._require_gradient()

    def steps(self, count: int) -> Iterator[None]:
        """Takes a step for each item. Afterwards, `best` has one row."""
        one_of_each = (self._space.painter.num_classes or 0) + 1
        rows, left = self._space.samples(max(min(_SAMPLES, count), one_of_each)), count
        for size, share in _HEATS:
            rows, left = self._best_of(rows, size), left - int(share * count)
            yield from self._descent(rows, int(share * count), by_layer=False)
        self.best = rows = self._best_of(rows, 1)
        by_layer, most = self._space.kind is Space.W_PLUS, int(_MAIN * count)
        # Noise waits for the point, so as to get only what that cannot explain. But if wrong noise
        # is most of the error, a style for each layer would only learn to make up for it.
        noise = self._noise if self._is_error_mostly_noise() else ()
        yield from self._descent(rows, most, by_layer and not noise, noise)
        if self._loss.squared_error(self._space.pictures(rows)) > _CLOSE:
            noise = self._noise
        yield from self._descent(rows, left - most, by_layer, noise, is_polish=True)
        self._best_of(rows, 1)  # which refuses a point that has left the finite numbers

    def _is_error_mostly_noise(self) -> bool:
        """The negated noise is as likely as the stored one, unless the target has that."""
        pictures = []
        for _ in range(2):
            for x in self._noise:
                x.neg_()
            pictures.append(self._space.pictures(self.best))
        negated, stored = map(self._loss.squared_error, pictures)
        a, b = (x.clamp(-1, 1) for x in pictures)
        of_wrong_noise = float((a - b).square().mean()) / 2
        return stored < 2 * of_wrong_noise and negated - stored < 1.5 * of_wrong_noise

    def _require_gradient(self) -> None:
        row = self._space.samples(1)
        with torch.enable_grad():
            offset = row.shared.requires_grad_()
            total = self._space.pictures(row).sin().sum()
            if total.requires_grad:
                total.backward(inputs=[offset])
        if offset.grad is None or not offset.grad.any():
            raise Error(
                f"The picture of {self._name} has no gradient, as when it is rounded to bytes, so "
                "there is nothing to follow. Use a network that ends before the rounding; for a "
                "graph, name that tensor with --output."
            )

    def _pictures(self, rows: Candidates, jitter: float = 0) -> Iterator[torch.Tensor]:
        for start in range(0, len(rows), self._batch):
            part = rows[start : start + self._batch]
            part.shared = part.shared + jitter * self._space.normal(*part.shared.shape)
            yield self._space.pictures(part)

    def _best_of(self, rows: Candidates, count: int) -> Candidates:
        losses = torch.cat(list(map(self._loss, self._pictures(rows))))
        if not (finite := int(losses.isfinite().sum())):
            raise Error(
                f"{self._name} gave values that are not finite. Its weights may have diverged."
            )
        return rows[losses.nan_to_num(math.inf).argsort()[: min(count, finite)]]

    def _descent(
        self,
        rows: Candidates,
        count: int,
        by_layer: bool,
        noise: Sequence[torch.Tensor] = (),
        is_polish: bool = False,
    ) -> Iterator[None]:
        groups = [[rows.shared], [rows.by_layer] * by_layer, noise]
        variables = [x.requires_grad_() for group in groups for x in group]
        adam = torch.optim.Adam([{"params": group} for group in groups], eps=1e-12)
        scale = _POLISH if is_polish else 1
        rates = (_SHARED_RATE * scale, _LAYER_RATE * scale, _NOISE_RATE)
        for step in range(count):
            done = (step + 0.5) / count
            for group, rate in zip(adam.param_groups, rates, strict=True):
                group["lr"] = rate * _pace(done)
            jitter = 0 if is_polish else _JITTER * max(1 - done / _JITTER_END, 0) ** 2
            adam.zero_grad()
            with torch.enable_grad():
                for pictures in self._pictures(rows, jitter):
                    loss = self._loss(pictures).sum()
                    if noise:  # in proportion, so that the weight holds however close it comes
                        loss = loss + loss.detach() * self._noise_weight * noise_structure(noise)
                    loss.backward(inputs=variables)
            adam.step()
            for x in noise:
                restore_variance(x)
            yield


def _pace(done: float) -> float:
    """The learning rate rises in a line, holds, and falls along a cosine."""
    return min(done / _RAMP_UP, 1) * math.sin(math.pi / 2 * min((1 - done) / _RAMP_DOWN, 1)) ** 2
