"""A `Network` in the role of a feature network."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchtfutil.base.errors import Error, listing
from torchtfutil.compat.kernels.resize_kernels import resize
from torchtfutil.judging import graph_features
from torchtfutil.judging.smooth_resize import smoothly_resized
from torchtfutil.network.network import Network
from torchtfutil.network.speed_settings import Tunable

Range = tuple[float, float]
BYTES: Range = (0, 255)
_LUMA = (0.299, 0.587, 0.114)
MOST_MAPS = 5


def takes_pictures(shape: Sequence[int | None]) -> bool:
    return len(shape) in (3, 4) and not {shape[-3], shape[-1]}.isdisjoint((1, 3))


def trial_pictures(device: torch.device) -> torch.Tensor:
    """Two pictures of noise, always the same, to try a network on."""
    seeded = torch.Generator().manual_seed(0)
    return (torch.rand(2, 3, 64, 64, generator=seeded) * 255).round().to(device)


def by_position(x: torch.Tensor, aspect: float = 1) -> torch.Tensor:
    """[batch, positions, channels] of a layer in either layout, for pictures of this aspect."""
    if x.ndim == 4:
        as_last, as_first = (abs(math.log(x.shape[i] / x.shape[i + 1] / aspect)) for i in (1, 2))
        x = x if as_last < as_first else x.movedim(1, -1)
    return x.reshape(len(x), -1, x.shape[-1] if x.ndim > 1 else 1)


class NetworkFeatures:
    """It takes the network for its own. Pictures are RGB from 0 to 255, with channels first."""

    def __init__(
        self, network: Network, layer: str | None, value_range: Range | None, end: str | None = None
    ) -> None:
        """`layer` is the user's choice, and `end` the one to take otherwise."""
        self._network = network.eval().requires_grad_(False).freeze()
        shapes, shape = network.input_shapes, network.input_shape
        self.compares_pairs = shapes[1:] == [shape]
        others = [] if self.compares_pairs else shapes[1:]
        if not takes_pictures(shape) or any(len(each) != 2 for each in others):
            raise Error(
                f"A feature network takes grey or RGB pictures, and at most labels besides, but "
                f"this is {network!r}. Choose another network."
            )
        self._is_graph = graph_features.is_graph(network)
        self._channels_first = shape[-3] in (1, 3) and shape[-1] not in (1, 3)
        self._channels, *self._size = (
            shape[-3:] if self._channels_first else shape[-1:] + shape[-3:-1]
        )
        self._rows = shape[0] if len(shape) == 4 else 1  # in each call, if that is fixed
        self.takes_floats = network.input_templates[0].dtype.is_floating_point
        self.card = trial_pictures(network.device)
        self._is_layer_chosen, self._layer = layer is not None, layer
        self._range = value_range or self._likely_range()
        if not self.compares_pairs:
            self._layer = end or layer or self._likely_layer()
            self._separate_rows_that_mix()
        self.details = [f"layer {self._layer}"] * bool(self._layer)
        self.details += ["range {:g},{:g}".format(*self._range)] * (self._range != BYTES)

    def features(self, pictures: torch.Tensor) -> torch.Tensor:
        (x,) = self._call([pictures], [self._layer] if self._layer else [])
        return by_position(x, self._aspect(pictures)).mean(1)

    def maps(self, pictures: torch.Tensor) -> list[torch.Tensor]:
        aspect = self._aspect(pictures)
        return [by_position(x, aspect) for x in self._call([pictures], self._map_layers)]

    def distances(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        (x,) = self._call([a, b], [self._layer] if self._layer else [])
        return x.reshape(len(a), -1).mean(1)

    def identity(self) -> Iterator[Any]:
        """All that the features depend on, but for code that is not stored."""
        yield from (self.details, dict(self._network.static_kwargs))
        yield from (x for x in self._network._builder.state().values() if type(x) in (str, bytes))
        yield from self._network.vars.values()

    def _aspect(self, pictures: torch.Tensor) -> float:
        height, width = (a or b for a, b in zip(self._size, pictures.shape[2:], strict=True))
        return height / width

    def _call(self, pictures: Sequence[torch.Tensor], layers: list[str]) -> list[torch.Tensor]:
        """These layers, or else the first output."""
        network, count = self._network, len(pictures[0])
        rows, is_batched, parts = self._rows or count, len(network.input_shape) == 4, []
        for batches in zip(*(self._prepared(x).split(rows) for x in pictures), strict=True):
            filled = [torch.cat([x, x[:1].expand(rows - len(x), -1, -1, -1)]) for x in batches]
            inputs: list[Any] = [x if is_batched else x[0] for x in filled]
            inputs += [None] * (network.num_inputs - len(inputs))
            if layers and layers != network.output_names:
                parts.append(list(network.get_activations(*inputs, layers=layers).values()))
            else:
                parts.append(network(*inputs, return_as_list=True)[:1])
        joined = (
            torch.cat([x if x.shape[:1] == (rows,) else x[None] for x in each])
            for each in zip(*parts, strict=True)
        )
        return [x[:count].float() for x in joined]

    def _prepared(self, x: torch.Tensor) -> torch.Tensor:
        if self._channels == 1:
            x = sum(weight * x[:, i : i + 1] for i, weight in enumerate(_LUMA))  # type: ignore[assignment]
        size = [wanted or own for wanted, own in zip(self._size, x.shape[2:], strict=True)]
        if size != list(x.shape[2:]):
            if self._is_graph:  # as TF-GAN feeds its Inception graph
                x = resize(x, size, "bilinear", False, False)
            else:
                x = smoothly_resized(x, size, "bilinear")
        low, high = self._range
        x = x * ((high - low) / 255) + low
        x = x if self.takes_floats else x.round().clamp(low, high)
        return x if self._channels_first else x.movedim(1, -1)

    def _likely_range(self) -> Range:
        """No file records it. The right one gives the first layer values around zero."""
        network = self._network
        is_stored = isinstance(network.module, Tunable)
        is_metric_pickle = is_stored and not self._is_graph and self._size == [None, None]
        if is_metric_pickle or not self.takes_floats:
            return BYTES
        offsets: dict[Range, float] = {}
        if is_stored:
            network.use_passes(False)  # they may fold the scaling into the weights
        # TensorFlow's own tools subtract 128 and divide by 128.
        for each in ((-1, 127 / 128 if self._is_graph else 1), (0, 1), BYTES):
            self._range = each
            with _FirstLayer() as first:
                self._call([self.card] * (1 + self.compares_pairs), [])
            spread, centre = first.seen or (0, 0)
            offsets[self._range] = abs(centre) / spread if spread > 0.03 else math.inf
        if is_stored:
            network.use_passes(True)
        return next(each for each, x in offsets.items() if x <= min(offsets.values()) + 0.1)

    def _likely_layer(self) -> str | None:
        """The output, unless that is a verdict: then the last layer ahead of it."""
        if self._is_graph:
            return graph_features.ahead_of_classifier(self._network)
        output = self.features(self.card)
        are_chances = output.min() >= 0 and (output.sum(1) - 1).abs().max() < 1e-4
        if output.shape[1] > 1 and not are_chances:
            return None
        shapes = self._layer_shapes()
        ahead = [name for name, shape in shapes.items() if shape[1:] != [output.shape[1]]]
        if not ahead:
            raise Error(
                f"{self._network.name} gives scores and no features. Name one of its layers with "
                f"--layer: {listing(each.name for each in self._network.list_layers())}."
            )
        return ahead[-1]

    def _layer_shapes(self) -> dict[str, list[int | None]]:
        """Of the layers after the inputs that a call computes for each picture."""
        network = self._network
        shapes = {each.name: each[1].shape for each in network.list_layers()}
        return {
            name: shape
            for name, shape in shapes.items()
            if len(shape) > 1 and shape[0] in (None, network.input_shape[0], self._rows)
            if name not in (*network.input_names, *network.vars)
        }

    @functools.cached_property
    def _map_layers(self) -> list[str]:
        """The last layer of each size, as in LPIPS."""
        names = [name for name, shape in self._layer_shapes().items() if len(shape) == 4]
        by_size = {}
        for name in [] if self._is_layer_chosen else names:
            try:
                with torch.no_grad():
                    x = by_position(self._call([self.card], [name])[0], self._aspect(self.card))
            except Error:  # it is in a branch that is not taken
                continue
            if x.shape[2] > 3:  # and so is no longer the picture itself
                by_size[x.shape[1]] = name
        return [*by_size.values()][:MOST_MAPS] or ([self._layer] if self._layer else [])

    def _separate_rows_that_mix(self) -> None:
        """A discriminator's features, for one, depend on the rest of the batch."""
        if self._rows is None:
            alone = self.features(self.card[:1])
            try:
                other = self.features(torch.cat([self.card[:1], self.card[1:] / 4]))[:1]
                is_apart = bool((alone - other).abs().max() <= 1e-4 * alone.abs().max())
            except (Error, RuntimeError):  # a constant in it holds the batch size
                is_apart = False
            self._rows = None if is_apart else 1


class _FirstLayer(TorchFunctionMode):
    """Notes the spread and the mean of what the first convolution is given."""

    seen: tuple[float, ...] = ()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.conv2d and not self.seen:
            self.seen = tuple(map(float, torch.std_mean(args[0].float())))
        return func(*args, **(kwargs or {}))
