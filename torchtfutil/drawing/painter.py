"""One way to call any generator: from latents, to W, and from W."""

import functools
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import nn

from torchtfutil.base import modes
from torchtfutil.base.arrays import as_tensor
from torchtfutil.base.errors import Error, whole_number
from torchtfutil.base.pil_images import has_channels_first
from torchtfutil.base.pixel_ranges import convert_images_from_uint8
from torchtfutil.drawing import synthesis_part
from torchtfutil.drawing.seeds import noise_variables, seed_latents
from torchtfutil.network import network_calls
from torchtfutil.network.network import Network
from torchtfutil.network.output_trees import as_list
from torchtfutil.storage.network_choice import draws_pictures, is_picture


class Reached(Exception):
    """A hook raises it to end a call, and so spare the costly rest of the network."""


class Painter:
    """Calls a generator of any family on tensors, differentiably, and in the mode of `run`.

    Pictures are float32, [batch, channels, height, width], from -1 to 1. W is what the synthesis
    network takes. Where there is no mapping network, Z stands in for it.

    The truncation is the network's own unless it is given. Other keywords go to each call.
    """

    net: Network  #: The generator.
    truncation: dict[
        str, Any
    ]  #: Those of `truncation_psi` and `truncation_cutoff` that were given.
    latent_shape: tuple[int, ...]  #: The shape of one Z.
    #: 0 if it is not conditional. None if it takes a class number, and does not tell how many.
    num_classes: int | None
    takes_class_numbers: bool  #: Whether a label is the number of a class, rather than one-hot.

    def __init__(
        self,
        net: Network,
        truncation_psi: float | None = None,
        truncation_cutoff: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(net, Network):
            raise Error(
                f"Drawing needs one Network, not a {type(net).__name__}. Pick the generator from "
                "what load returns, or wrap a torch module in a Network."
            )
        if not draws_pictures(net):
            raise Error(f"{net!r} does not make pictures from latents of a fixed size.")
        if truncation_psi is not None and not math.isfinite(truncation_psi):
            raise Error(f"truncation_psi must be a finite number, not {truncation_psi}.")
        if truncation_cutoff is not None:
            whole_number(truncation_cutoff, "truncation_cutoff", 0)
        given = {"truncation_psi": truncation_psi, "truncation_cutoff": truncation_cutoff}
        self.net, self.truncation = net, {k: v for k, v in given.items() if v is not None}
        self._kwargs = self.truncation | kwargs
        for name in net._body.unread_arguments(self._kwargs):
            flag = f" (--{name.replace('_', '-')})" if name in given else ""
            raise Error(f"{net.name} has no {name}{flag}. Leave it out.")
        self.latent_shape = tuple(size or 0 for size in net.input_shape[1:])
        self.takes_class_numbers, self.num_classes = label_form(net)
        self._has_noise_switch = self._reads("randomize_noise", False)

    def _reads(self, name: str, value: Any) -> bool:
        body = self.net._body
        return body.takes_argument(name) and name not in body.unread_arguments(
            self._kwargs | {name: value}
        )

    @functools.cached_property
    def untruncated(self) -> "Painter":
        """The same generator without truncation, as metrics and statistics of W need it."""
        kwargs = {k: v for k, v in self._kwargs.items() if k not in self.truncation}
        return Painter(self.net, 1 if self._reads("truncation_psi", 1) else None, **kwargs)

    @property
    def noise(self) -> dict[str, torch.Tensor]:
        """The live noise variables, by their names in `net.vars`."""
        return noise_variables(self.net)

    @functools.cached_property
    def image_shape(self) -> tuple[int, ...]:
        """(channels, height, width)."""
        with synthesis_part.trial(self.net):
            return tuple(self.from_latents(self._any_latents(1)).shape[1:])

    @functools.cached_property
    def _part(self) -> synthesis_part.Synthesis | None:
        if self.untruncated._kwargs != self._kwargs:
            return self.untruncated._part
        return synthesis_part.find(self.net, self.from_latents)

    @property
    def has_w(self) -> bool:
        """Whether it has a synthesis network, which makes the picture from W."""
        return self._part is not None

    @property
    def w_shape(self) -> tuple[int, ...]:
        """The shape of one W, which ends in (layers, width). Without W, it is `latent_shape`."""
        return self._part.w_shape if self._part else self.latent_shape

    @functools.cached_property
    def labels_pass_w(self) -> bool:
        """Whether the label reaches the picture in another way than through W."""
        if self.num_classes == 0 or not self.has_w:
            return self.num_classes != 0

        def picture(label: torch.Tensor | None = None) -> torch.Tensor:
            with synthesis_part.trial(self.net):
                return self.from_w(self.to_w(seed_latents(self.net, 0)), label)

        last = self.labels([(self.num_classes or 2) - 1])
        return not synthesis_part.are_alike(picture(), picture(last), picture)

    def labels(self, classes: Iterable[int] | None) -> torch.Tensor | None:
        """A label for each class number, as the network takes it. `None` stands for zeros."""
        if classes is None:
            return None
        numbers = as_tensor(classes if hasattr(classes, "shape") else list(classes), "classes")
        if numbers.ndim != 1 or (numbers.is_floating_point() and len(numbers)):
            raise Error(f"Classes must be a list of whole numbers, not {numbers.tolist()}.")
        count = math.inf if self.num_classes is None else self.num_classes
        for wrong in (x for x in numbers.tolist() if not 0 <= x < count):
            known = f"classes 0 to {count - 1}" if count else "no classes"
            raise Error(f"Class {wrong} does not fit {self.net.name}, which has {known}.")
        numbers = numbers.to(self.net.device, torch.int64)
        if self.takes_class_numbers:
            return numbers.reshape(-1, *[1] * len(self.net.input_shapes[1][1:]))
        return (numbers[:, None] == torch.arange(count, device=numbers.device)).float()

    def from_latents(
        self, latents: Any, labels: Any = None, random_noise: bool = False
    ) -> torch.Tensor:
        """Pictures from Z. `random_noise` has the network draw noise in place of reading `noise`.

        Of several outputs, the picture is the largest. Any further inputs are zeros.
        """
        net, kwargs = self.net, self._kwargs
        if self._has_noise_switch:
            kwargs = {"randomize_noise": random_noise} | kwargs
        inputs = [latents, labels, *[None] * net.num_inputs][: net.num_inputs]
        templates = net._body.signature_for(inputs, kwargs).outputs
        with network_calls.turn_to_call(net._body), modes.holding(network_calls.in_run, net):
            outputs = as_list(net(*inputs, **kwargs))
        places = [i for i, y in enumerate(outputs) if torch.is_tensor(y) and is_picture(y.shape)]
        place = max(places, key=lambda index: outputs[index].numel())
        images = outputs[place]
        if len(templates) == len(outputs) and templates[place].dtype == torch.float16:
            images = images.half()  # a CPU computes such layers in float32
        images = images if has_channels_first(images.shape[1:]) else images.movedim(-1, 1)
        return images.float() if images.is_floating_point() else convert_images_from_uint8(images)

    def to_w(self, latents: Any, labels: Any = None) -> torch.Tensor:
        """[batch, *w_shape], as the synthesis network gets it, which is after truncation."""
        if not self.has_w:
            return as_tensor(latents, "latents").to(self.net.device, torch.float32)
        found = []

        def stop(w: torch.Tensor) -> torch.Tensor:
            found.append(w.float())
            raise Reached

        with suppress(Reached), self.at_w(stop):
            self.from_latents(latents, labels)
        return found[0]

    def from_w(self, w: Any, labels: Any = None, random_noise: bool = False) -> torch.Tensor:
        """Pictures from [batch, *w_shape], which is not truncated again.

        The labels matter only if `labels_pass_w`.
        """
        if not self.has_w:
            return self.from_latents(w, labels, random_noise)
        given = as_tensor(w, "W")
        if given.shape[1:] != self.w_shape:
            wanted = [None, *self.w_shape]
            raise Error(f"W of {self.net.name} has shape {wanted}, not {list(given.shape)}.")
        # The whole network runs, so whatever else it gives the synthesis network is as ever.
        with self.at_w(lambda own: given.to(own)):
            return self.from_latents(self._any_latents(len(given)), labels, random_noise)

    def at_w(self, change: Callable[[torch.Tensor], torch.Tensor]) -> AbstractContextManager[None]:
        """A block in which any call of `net` goes on with `change(w)` in place of its W."""
        if self._part is None:
            raise Error(f"{self.net.name} has no W: it has no synthesis network of its own.")
        return self._part.changing(self.net, change)

    def _any_latents(self, count: int) -> torch.Tensor:
        return torch.ones(count, *self.latent_shape, device=self.net.device)


def label_form(net: Network) -> tuple[bool, int | None]:
    """Whether the second input is a class number rather than one-hot, and how many there are."""
    if net.num_inputs < 2:
        return False, 0
    shape, dtype = net.input_shapes[1], net.input_templates[1].dtype
    if len(shape) == 2 and (shape[1] != 1 or dtype.is_floating_point):
        return False, shape[1] or 0
    if len(shape) not in (1, 2) or shape[0] != net.input_shape[0]:
        return False, 0
    tables = {x.num_embeddings for x in net.module.modules() if isinstance(x, nn.Embedding)}
    return True, net.static_kwargs.get("label_size", tables.pop() if len(tables) == 1 else None)
