"""`Judge` and `compute_metrics`: the metrics of a generator, or of a set of images."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchtfutil.base import process_group
from torchtfutil.base.draws import seeded
from torchtfutil.base.errors import Error, warn, whole_number
from torchtfutil.datasets import data as image_data
from torchtfutil.datasets.data import TrainingSet
from torchtfutil.datasets.fitting import as_fit
from torchtfutil.datasets.image_sets import ImageSet
from torchtfutil.drawing.seeds import checked_seed
from torchtfutil.judging import feature_cache, feature_distances
from torchtfutil.judging.feature_network import FeatureNetwork
from torchtfutil.judging.generated_images import GeneratedImages, own_painter
from torchtfutil.judging.metric_kinds import Metric, Score, chosen_metrics
from torchtfutil.judging.path_length import PathLength
from torchtfutil.judging.shared_jobs import shared, together
from torchtfutil.network.network import Network
from torchtfutil.state.session import checked_device

PathLike = str | os.PathLike[str]
Images = ImageSet | GeneratedImages
NUM_IMAGES = 50_000
_ENOUGH_FOR_FID = 10_000  # as its authors advise
_LEAST = {"fid": 2, "kid": 2, "pr": feature_distances.NEIGHBOURS + 1, "ppl": 1}


class Judge:
    """Computes the same metrics for one generator after another, or for sets of images.

    `data` is the real images, as `train` takes them, and `metrics` lists `fid`, `kid`, `pr`, `ppl`
    or NVIDIA's names. `features` is what `FeatureNetwork` opens; by default each metric downloads
    the network of its paper. Path length takes `perceptual`, or else `features`. The other options
    are those of `torchtfutil metrics`. Under torchrun, every rank must make it and call it.
    """

    def __init__(
        self,
        data: PathLike | TrainingSet | None = None,
        metrics: str | Iterable[str] = "fid",
        *,
        features: Any = None,
        perceptual: Any = None,
        layer: str | int | None = None,
        feature_range: Sequence[float] | None = None,
        num_images: int | None = None,
        max_images: int | None = None,
        labels: PathLike | None = None,
        fit: str = "crop",
        resolution: int | None = None,
        seed: int = 0,
        batch: int = 32,
        device: torch.device | str | None = None,
        trust: bool = False,
    ) -> None:
        self._metrics, self._seed = chosen_metrics(metrics), checked_seed(seed)
        self._batch = whole_number(batch, "--batch", 1)
        self._device = checked_device(process_group.own_device(device))
        least = max(_LEAST[each.kind] for each in self._metrics.values())
        self._count = (
            None if num_images is None else whole_number(num_images, "--num-images", least)
        )
        self._side = None if resolution is None else whole_number(resolution, "--resolution", 1)
        self._fit, self._label_file = as_fit(fit), Path(labels).expanduser() if labels else None
        self._compared = {k: v for k, v in self._metrics.items() if v.kind != "ppl"}
        if data is None and self._compared:
            raise Error(f"{next(iter(self._compared))} needs the real images. Give --data.")
        self._training_set = data if isinstance(data, TrainingSet) else None
        self._reals = data.images if isinstance(data, TrainingSet) else None
        self._networks: dict[str, FeatureNetwork] = {}
        process_group.join(self._device)

        with together():
            if isinstance(data, str | os.PathLike):
                self._reals = image_data.open_images(
                    Path(data).expanduser(), None, fit, max_images, seed
                )
            elif data is not None and self._reals is None:
                raise Error(f"data is the path of the real images, not a {type(data).__name__}.")
            self._require_enough(self._reals)
            options = {"layer": layer, "value_range": feature_range}
            self._open_networks(features, perceptual, options, trust)

    def _open_networks(self, features: Any, perceptual: Any, options: Any, trust: bool) -> None:
        opened: dict[Any, FeatureNetwork] = {}
        for name, metric in self._metrics.items():
            is_path_length = metric.kind == "ppl"
            source = perceptual if is_path_length and perceptual is not None else features
            # The layer and the range are those of the features, if there are both.
            is_second = (
                is_path_length and self._compared and (features is None or source is not features)
            )
            key = metric.network if source is None else id(source)
            if key not in opened:
                opened[key] = FeatureNetwork.of(
                    source,
                    metric.network,
                    "--perceptual" if is_path_length else "--features",
                    **({} if is_second else options),
                    device=self._device,
                    trust=trust,
                )
            self._networks[name] = opened[key]

    def _require_enough(self, images: ImageSet | None) -> None:
        for name, metric in self._compared.items():
            if images is not None and len(images) < _LEAST[metric.kind]:
                raise Error(
                    f"{name} needs {_LEAST[metric.kind]} images or more, and gets {len(images)} "
                    f"from {images.path}."
                )

    def scores(self, generator: Network | PathLike, warns: bool = True) -> dict[str, Score]:
        """By name, for a generator or for the path of a set of images.

        `pr` gives `precision` and `recall`. Each `caveat` is also a warning, if it `warns`. The
        generator and torch's random numbers are left as they were.
        """
        with self._at_work():
            judged, reals, walks = self._prepared(generator)
            scores = [*self._comparisons(judged, reals)]
            scores += [self._path_length(name, walk) for name, walk in walks.items()]
        for caveat in dict.fromkeys(each.caveat for each in scores):
            if caveat and warns and process_group.get_rank() == 0:
                warn(caveat)
        return {each.metric: each for each in scores}

    def check(self, generator: Network | PathLike) -> None:
        """Tries each metric on one image, so that a long run need not fail at its first scores."""
        with self._at_work():
            self._prepared(generator)

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        no_autocast = torch.autocast(self._device.type, enabled=False)
        with together(), seeded(0, self._device), torch.no_grad(), no_autocast:
            yield

    def _prepared(self, generator: Any) -> tuple[Images, Any, dict[str, PathLength]]:
        """All that can fail early does so here."""
        if not isinstance(generator, str | os.PathLike):
            return self._prepared_generator(generator)
        if self._reals is None or len(self._compared) < len(self._metrics):
            raise Error(f"Path length needs a generator, and {generator} is taken for images.")
        path = Path(generator).expanduser()
        judged = image_data.open_images(path, None, self._fit, self._count, self._seed)
        self._require_enough(judged)
        sets = (self._reals, judged) if len(judged.own_shapes) > 1 else (judged, self._reals)
        shape = (3, self._side, self._side) if self._side else sets[0].shape
        return judged.fitted_to(shape), self._reals.fitted_to(shape), {}

    def _prepared_generator(self, generator: Network) -> tuple[Any, Any, dict[str, PathLength]]:
        if self._side:
            raise Error("The real images are fitted to the generator. Leave out --resolution.")
        painter, count = own_painter(generator, self._device), self._count or NUM_IMAGES
        labelled, reals = self._training_set, self._reals
        if reals is not None and labelled is None:
            reals = reals.fitted_to(painter.image_shape)
            if painter.num_classes != 0:
                width = None if painter.takes_class_numbers else painter.num_classes
                labels = image_data.read_labels(reals, self._label_file, width)
                labelled = TrainingSet(reals, labels, width, self._seed)
        judged, walks = GeneratedImages(painter, count, self._seed, labelled), {}
        for name, metric in self._metrics.items():
            if metric.kind == "ppl":
                exact = own_painter(generator, self._device, in_float32=True)
                images = GeneratedImages(exact, count, self._seed, labelled)
                walks[name] = PathLength(images, self._networks[name], metric, self._batch)
                walks[name].squared_speeds(range(1))
            else:
                self._networks[name].features(judged.take(range(1)))
        return judged, reals, walks

    def _path_length(self, name: str, walk: PathLength) -> Score:
        network = self._networks[name]
        caveat = (
            f"{name} is mostly rounding error, since it changes with the length of the step. The "
            f"generator or {network.title} computes in less than float32, or is not smooth."
        )
        count, is_rounding = self._count or NUM_IMAGES, walk.is_rounding()
        return Score(
            name, walk.mean(), network.title, count, 0, walk.space, caveat * is_rounding or None
        )

    def _comparisons(self, judged: Images, reals: ImageSet) -> Iterator[Score]:
        for network in dict.fromkeys(self._networks[name] for name in self._compared):
            group = {k: v for k, v in self._compared.items() if self._networks[k] is network}
            holds_rows = any(each.kind != "fid" for each in group.values())
            ours = self._summary(judged, network, holds_rows)
            real = functools.cache(functools.partial(self._real_summary, reals, network))
            for name, metric in group.items():
                count = min(len(reals), metric.most_reals or len(reals))
                is_held = any(
                    each.kind != "fid" and count == min(len(reals), each.most_reals or 0)
                    for each in group.values()
                )
                a, b = real(count, is_held), ours
                if metric.kind == "fid":
                    a, b = self._as_gaussian(a, is_held), self._as_gaussian(b, holds_rows)
                score = Score(name, 0, network.title, len(judged), count)
                yield from self._compare(metric, a, b, score)

    def _compare(self, metric: Metric, real: Any, ours: Any, score: Score) -> Iterator[Score]:
        if metric.kind == "kid":
            value = feature_distances.kernel_distance(real, ours, self._seed, self._device)
            yield replace(score, value=value)
        elif metric.kind == "pr":
            values = feature_distances.precision_and_recall(real, ours, self._device)
            prefix = "" if score.metric == "pr" else f"{score.metric}_"
            for name, value in zip(("precision", "recall"), values, strict=True):
                yield replace(score, metric=prefix + name, value=value)
        else:
            fewest = min(score.num_images, score.num_reals)
            caveat = (
                f"FID comes out too high with few images, and one side has only {fewest:,}. "
                "Compare it only with figures from as many images, or use kid, which is unbiased."
            )
            value = feature_distances.frechet_distance(real, ours)
            yield replace(score, value=value, caveat=caveat if fewest < _ENOUGH_FOR_FID else None)

    def _as_gaussian(self, summary: torch.Tensor, is_rows: bool) -> torch.Tensor:
        batches = summary.split(feature_distances.BLOCK_ROWS)
        return feature_distances.gaussian(batches, self._device) if is_rows else summary

    def _real_summary(
        self, reals: ImageSet, network: FeatureNetwork, count: int, as_rows: bool
    ) -> torch.Tensor:
        if count < len(reals):  # the first ones might all be of one class
            order = np.random.default_rng(0).permutation(len(reals))
            reals = replace(reals, rows=reals.rows[np.sort(order[:count])])
        sample = self._features(reals, network, range(2))
        key = reals.fingerprint(), network._fingerprint, as_rows
        compute = functools.partial(self._summary, reals, network, as_rows)
        return feature_cache.cached(key, sample, compute)

    def _summary(self, images: Images, network: FeatureNetwork, as_rows: bool) -> torch.Tensor:
        """The features themselves, or only their mean and spread."""
        block, label = 1, "Real images"
        if isinstance(images, GeneratedImages):
            block, label = images.block, "Generated images"
        size = -(-self._batch // block) * block
        batches = shared(
            functools.partial(self._features, images, network), len(images), size, label
        )
        if not as_rows:
            return feature_distances.gaussian(batches, self._device)
        for index, batch in enumerate(batches):  # `cat` would hold them twice
            if not index:
                rows = batch.new_empty(len(images), batch.shape[1])
            rows[index * size :][:size] = batch
        return rows

    def _features(self, images: Images, network: FeatureNetwork, numbers: range) -> torch.Tensor:
        pixels = torch.as_tensor(images.take(numbers))
        features = torch.cat(list(map(network.features, pixels.split(self._batch)))).cpu()
        if not features.isfinite().all():
            raise Error(f"{network.title} gives features that are not finite. Choose another.")
        return features


def compute_metrics(
    generator: Network | PathLike,
    data: PathLike | None = None,
    metrics: str | Iterable[str] = "fid",
    **options: Any,
) -> dict[str, Score]:
    """The scores of a generator, or of a set of images, by name. The options are `Judge`'s."""
    if isinstance(generator, Network):
        options = {"device": generator.device} | options
    return Judge(data, metrics, **options).scores(generator)
