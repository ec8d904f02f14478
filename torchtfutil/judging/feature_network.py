"""The network that metrics and projection look at pictures with."""

import copy
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from torch import nn

from torchtfutil.base.addresses import without_secrets
from torchtfutil.base.arrays import as_tensor
from torchtfutil.base.draws import seeded
from torchtfutil.base.errors import Error, OptionNeeded, listing
from torchtfutil.base.precision import true_float32
from torchtfutil.checkpoints.model_file import ModelFile
from torchtfutil.network.network import Network
from torchtfutil.state.session import checked_device
from torchtfutil.storage import stored_file
from torchtfutil.storage.downloader import DownloadError
from torchtfutil.storage.model_sources import located

_NVIDIA = "https://nvlabs-fi-cdn.nvidia.com/stylegan2-ada/pretrained/metrics"
#: The networks that the papers' figures come from.
INCEPTION = "http://download.tensorflow.org/models/image/imagenet/inception-2015-12-05.tgz"
VGG = f"{_NVIDIA}/vgg16.pkl"
PERCEPTUAL = f"{_NVIDIA}/vgg16_zhang_perceptual.pkl"
# A name that ends as a file's does is a mistyped path, and is not looked up.
_HUB_NAME = re.compile(r"\w[\w.-]*/(?!.*\.[a-z]+$)\w[\w.-]*(@[\w.-]+)?")
_PERCEPTUAL_SIZE = 256


class FeatureNetwork:
    """A network that turns pictures into features, or measures how alike they look.

    `source` is a pickle, graph or saved file by path or URL, a Hugging Face model by name or
    folder, a `Network`, or a torch module. `layer` and `value_range`, the values of black and
    white that it takes, are found from its structure unless given.

    The methods take pixels from 0 to 255 as [batch, channels, height, width], of any size.
    """

    title: str  #: Its name, with the layer and the range.

    def __init__(
        self,
        source: str | os.PathLike[str] | nn.Module,
        *,
        layer: str | int | None = None,
        value_range: Sequence[float] | None = None,
        device: torch.device | str | None = None,
        trust: bool = False,
    ) -> None:
        self._device = device = checked_device(device)
        is_range = value_range is None or (
            len(value_range) == 2 and value_range[0] < value_range[1]
        )
        if not is_range:
            raise Error(f"A feature network's range is black, then white, not {value_range}.")
        layer = None if layer is None else str(layer)
        with seeded(0, device), torch.no_grad(), self._in_float32():
            name, self._body = _open(source, layer, value_range, device, trust)
            self.title = ", ".join([without_secrets(name), *self._body.details])
            a, b = self._body.card.split(1)
            probe = self.distance_to(b) if self._body.compares_pairs else self.features
            first, second = probe(a), probe(a)
        if not (
            first.isfinite().all() and (first - second).abs().max() <= 1e-4 * first.abs().max()
        ):
            raise Error(
                f"{self.title} gives features that are random or not finite. Choose another "
                "network, or an earlier layer with --layer."
            )

    @staticmethod
    def of(source: Any, default: str, flag: str, **options: Any) -> "FeatureNetwork":
        """`source` as it is or opened, and for `None` the address `default`."""
        if isinstance(source, FeatureNetwork):
            return source
        try:
            return FeatureNetwork(default if source is None else source, **options)
        except Error as error:
            if source is not None:
                raise
            by_hand = f"Get it in another way, and give the file's path with {flag}. Or name"
            raise Error(
                f"{error} That is the default network, which gives the papers' figures. "
                f"{by_hand if isinstance(error, DownloadError) else 'Name'} another network, as in "
                f"{flag} facebook/dinov2-small after pip install 'transformers>=5'."
            ) from error

    def features(self, pixels: Any) -> torch.Tensor:
        """A row of float32 for each picture."""
        if self._body.compares_pairs:
            raise Error(
                f"{self.title} compares two pictures and gives no features. It suits --perceptual; "
                "name another network with --features."
            )
        with torch.no_grad(), self._in_float32():
            return self._body.features(self._as_rgb(pixels))

    def distance_to(self, target: Any) -> Callable[[Any], torch.Tensor]:
        """A differentiable function that gives each picture's squared perceptual distance.

        `target` is one picture, or one for each. Both are averaged down to about 256 pixels.
        """
        body = self._body
        if not body.takes_floats:
            raise Error(
                f"{self.title} takes whole numbers, so it cannot see small changes. Name another "
                "network with --perceptual."
            )

        def embedded(pixels: Any) -> list[torch.Tensor]:
            x = self._as_rgb(pixels)
            x = F.avg_pool2d(x, max(min(x.shape[2:]) // _PERCEPTUAL_SIZE, 1))
            return [x] if body.compares_pairs else [F.normalize(y, dim=2) for y in body.maps(x)]

        def distances(pixels: Any) -> torch.Tensor:
            with self._in_float32():
                pairs = list(zip(embedded(pixels), fixed, strict=True))
                if body.compares_pairs:
                    return body.distances(*torch.broadcast_tensors(*pairs[0]))
                return torch.stack([(a - b).square().sum(2).mean(1) for a, b in pairs]).mean(0)

        with torch.no_grad(), self._in_float32():
            fixed = embedded(target)
        return distances

    @functools.cached_property
    def _fingerprint(self) -> str:
        digest = xxhash.xxh3_128(self._device.type.encode())
        for part in self._body.identity():
            if isinstance(part, torch.Tensor):
                part = (
                    part.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
                )
            digest.update(part if isinstance(part, bytes) else repr(part).encode())
        return digest.hexdigest()

    @contextmanager
    def _in_float32(self) -> Iterator[None]:
        with true_float32(), torch.autocast(self._device.type, enabled=False):
            yield

    def _as_rgb(self, pixels: Any) -> torch.Tensor:
        x = as_tensor(pixels, "pixels").to(self._device).float()
        if x.ndim != 4 or not 1 <= x.shape[1] <= 4:
            raise Error(
                "A feature network takes grey or RGB pictures, with or without alpha, as [batch, "
                f"channels, height, width], but these are {list(x.shape)}."
            )
        if x.shape[1] in (2, 4):  # over white, as transparent pictures are read everywhere
            x = 255 + (x[:, :-1] - 255) * (x[:, -1:] / 255)
        return x.expand(-1, 3, -1, -1)


def _open(
    source: Any, layer: str | None, value_range: Any, device: torch.device, trust: bool
) -> tuple[str, Any]:
    # Graphs are slow to import.
    from torchtfutil.judging import graph_features, hub_features, network_features

    value_range = None if value_range is None else tuple(value_range)
    if isinstance(source, nn.Module):
        network = copy.deepcopy(source).to(device)
        if not isinstance(network, Network):
            shapes = [[None, 3, None, None]]
            network = Network(type(source).__name__, network, input_shapes=shapes).to(device)
        return network.name, network_features.NetworkFeatures(network, layer, value_range)
    if not isinstance(source, str | os.PathLike):
        raise Error(f"A feature network is a path, a name or a module, not {source!r:.80}.")

    name, found, takes_bytes = os.fspath(source), None, False
    is_on_hub = _HUB_NAME.fullmatch(name) and not Path(name).parent.is_dir()
    with located(f"hf://{name}" if is_on_hub else name, with_config=True) as path:
        if hub_features.is_transformers_folder(folder := Path(path).expanduser()):
            if value_range:
                raise OptionNeeded(f"{name} knows its own range. Leave out --feature-range.")
            return name, hub_features.HubFeatures(name, folder, layer, device)
        with ModelFile(path, None, None, None, trust, None, str(device)).unpacked() as model:
            if model.is_graph:
                content, found, takes_bytes = graph_features.open_graph_features(model, layer)
            else:
                content = model.load()
    networks = [each for _, each in stored_file.find(content, Network)]
    fitting = [each for each in networks if network_features.takes_pictures(each.input_shape)]
    if len(fitting) != 1:
        raise Error(
            f"{name} must hold one network that takes pictures, but holds "
            f"{listing(map(repr, networks))}. Name another file."
        )
    value_range = value_range or (network_features.BYTES if takes_bytes else None)
    return name, network_features.NetworkFeatures(fitting[0], layer, value_range, found)
