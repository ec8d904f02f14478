"""Principal components of W, after GANSpace (Härkönen et al. 2020)."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from torchtfutil.base.devices import place_for_float64
from torchtfutil.base.errors import Error, whole_number
from torchtfutil.base.structures import leaves
from torchtfutil.base.transfers import upload
from torchtfutil.drawing import synthesis_part
from torchtfutil.drawing.direction_files import Directions
from torchtfutil.drawing.painter import Painter, Reached
from torchtfutil.drawing.seeds import checked_seed, seed_latents
from torchtfutil.network.network import Network

COUNT, SAMPLES = 10, 50_000
_BATCH = 500
Features = Callable[[Any, Any], torch.Tensor]


def find_directions(
    net: Network,
    count: int | None = None,
    *,
    samples: int = SAMPLES,
    seed: int = 0,
    classes: int | Iterable[int] | None = None,
) -> Directions:
    """The `count` principal components of W without truncation: by default 10, or all if fewer.

    Without a mapping network, they are the directions in Z that change the first layer most.
    The samples take the `classes` in turn, by default all. `seed` draws their latents.
    """
    painter = Painter(net).untruncated
    whole_number(samples, "samples", 2)
    wanted = COUNT if count is None else whole_number(count, "count", 1)
    batches = _batches(painter, samples, checked_seed(seed), classes)
    with synthesis_part.trial(net):
        shape, spread = (_spread_of_w if painter.has_w else _spread_of_z)(painter, batches, samples)
    if not spread.isfinite().all():
        raise Error(f"{net.name} gave values that are not finite. Its weights may have diverged.")
    variances, vectors = torch.linalg.eigh(spread.cpu())
    variances, vectors = variances.flip(0).numpy(), vectors.flip(1).T.numpy()
    # Along the others there is only the rounding of float32.
    rank = int((variances > max(variances[0], 0) * 1e-10).sum())
    if not rank or (count is not None and count > rank):
        raise Error(
            f"{samples} samples of {net.name} vary in {rank} directions, so there are not "
            f"{wanted}. Ask for fewer."
        )
    vectors = vectors[: min(wanted, rank)]
    variances, total = variances[: len(vectors)], variances.sum()
    largest = np.take_along_axis(vectors, np.abs(vectors).argmax(1)[:, None], 1)
    return Directions(
        components=(vectors * np.sign(largest)).reshape(-1, *shape),
        stdevs=np.sqrt(variances) if painter.has_w else np.ones(len(vectors)),
        shares=variances / total,
        space="w" if painter.has_w else "z",
        shape=painter.w_shape,
    )


def _batches(painter: Painter, samples: int, seed: int, classes: Any) -> Iterator[tuple[Any, Any]]:
    if classes is None and painter.num_classes is None:
        raise Error(f"{painter.net.name} does not tell how many classes it has. Give --class.")
    if classes is None and painter.num_classes:
        classes = range(painter.num_classes)
    if classes is not None:
        classes = np.array(list(classes) if isinstance(classes, Iterable) else [classes])
        if not len(classes):
            raise Error("The list of classes is empty. Give at least one, or None.")
        painter.labels(classes)
    random = np.random.RandomState(seed)  # the same on any device
    for start in range(0, samples, _BATCH):
        rows = np.arange(start, min(start + _BATCH, samples))
        z = torch.from_numpy(random.standard_normal([len(rows), *painter.latent_shape])).float()
        labels = None if classes is None else painter.labels(classes[rows % len(classes)])
        yield upload(z, painter.net.device), labels


def _spread_of_w(painter: Painter, batches: Any, samples: int) -> tuple[Any, torch.Tensor]:
    """The covariance of one layer's style if all layers get the same, and otherwise of all."""
    w = painter.to_w(seed_latents(painter.net, [0, 1]))
    layers = slice(1 if (w == w[..., :1, :]).all() else None)
    rows = (painter.to_w(*batch)[..., layers, :].flatten(1) for batch in batches)
    return w[..., layers, :].shape[1:], _covariance((x, x) for x in rows)


def _spread_of_z(painter: Painter, batches: Any, samples: int) -> tuple[Any, torch.Tensor]:
    """`A'A`, for the least-squares fit `y = Az + b` to the first layer.

    The paper takes the principal components of `y`, and finds their Z by regression. For a linear
    layer those are the eigenvectors of this matrix, which is much smaller than that of `y`.
    """
    size, features = int(np.prod(painter.latent_shape)), _first_layer(painter)
    if samples <= 2 * size:
        raise Error(f"Z has {size} numbers, so this needs more than {2 * size} samples.")
    pairs = ((z.flatten(1), features(z, labels).flatten(1)) for z, labels in batches)
    both = _covariance((z, torch.cat([z, y], 1)) for z, y in pairs)
    fit = torch.linalg.solve(both[:, :size], both[:, size:])
    return painter.latent_shape, fit @ fit.T


def _covariance(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    """Of the columns of the first with those of the second."""
    count = 0
    sums: Any = None
    for pair in pairs:
        x, y = (each.to(place_for_float64(each.device)).double() for each in pair)
        parts = [x.T @ y, x.sum(0), y.sum(0)]
        sums = parts if sums is None else [a.add_(b) for a, b in zip(sums, parts, strict=True)]
        count += len(x)
    products, x_sum, y_sum = sums
    return (products - torch.outer(x_sum, y_sum) / count) / (count - 1)


def _first_layer(painter: Painter) -> Features:
    """The output of the first layer that has weights and follows Z. The call ends there."""
    net = painter.net

    def output_of(name: str) -> Features:
        def features(z: Any, labels: Any) -> Any:
            found = []

            def stop(_module: Any, _args: Any, output: Any) -> None:
                found.append(leaves(output)[0])
                raise Reached

            hook = net.module.get_submodule(name).register_forward_hook(stop)
            with net._body.turn(writes=True), hook, suppress(Reached):
                painter.from_latents(z, labels)
            return found[0] if found else None

        return features

    for layer in net.list_layers():
        if layer.trainables and len(layer.output.shape) > 1 and layer.output.shape[0] is None:
            with suppress(AttributeError):  # a lone variable is no module
                y = output_of(layer.name)(seed_latents(net, [0, 1]), None)
                if y is not None and len(y) == 2 and not torch.equal(y[0], y[1]):
                    return output_of(layer.name)
    raise Error(
        f"{net.name} has neither a mapping network nor a layer with weights that follows its "
        "latents, so there is nothing to find directions in."
    )
