"""Calling a generator or a discriminator of any family, from its inputs' and outputs' shapes.

Here images are [batch, channels, height, width], and labels are floats in the generator's form.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F

from torchtfutil.base.errors import Error
from torchtfutil.base.picture_writer import CHANNEL_COUNTS
from torchtfutil.base.pil_images import has_channels_first
from torchtfutil.drawing.painter import label_form
from torchtfutil.network.network import Network


class GeneratorCall:
    """Of several outputs the image is the largest. Inputs after the label get zeros."""

    def __init__(self, net: Network) -> None:
        self.net, shapes = net, net.output_shapes
        places = [place for place, shape in enumerate(shapes) if _is_image(shape)]
        pictures = [place for place in places if _as_nchw(shapes[place])[0] in CHANNEL_COUNTS]
        if not places or None in net.input_shape[1:] or len(net.input_shape) < 2:
            raise Error(f"{net!r} must make images of one size from latents of one size.")
        self._place = max(pictures or places, key=lambda place: math.prod(shapes[place][1:]))  # type: ignore[arg-type]
        self.image_shape = _as_nchw(shapes[self._place])
        self._has_channels_last = _has_channels_last(shapes[self._place])
        # A discriminator may give its feature maps too.
        given = _as_nchw(net.input_shape) if _is_image(net.input_shape) else (0, 0, 0)
        if given[1] >= self.image_shape[1] and given[2] >= self.image_shape[2]:
            raise Error(f"{net!r} makes images from images, and not from latents.")
        if not net.output_templates[self._place].dtype.is_floating_point:
            raise Error(
                f"{net.name} gives integer pixels, which have no gradient. For a graph, choose the "
                "tensor before them with --output."
            )
        #: `classes` is None if it takes a class number and does not tell how many there are.
        self.takes_numbers, self.classes = label_form(net)
        if self.classes is None and net.input_names[1] in self._unused():
            self.classes = 0

    @property
    def label_shape(self) -> list[Any]:
        """Without the batch axis: `[0]` for no label, and `[]` for a class number."""
        return [] if self.takes_numbers and self.classes != 0 else [self.classes]

    @property
    def zeroed_inputs(self) -> list[str]:
        """Those that the image depends on, but that training has no values for."""
        others = self.net.input_names[1 + (self.takes_numbers or self.classes != 0) :]
        return [name for name in others if name not in self._unused()]

    def _unused(self) -> Any:
        return self.net._body.unused_inputs({"is_training": True})

    def labels(self, numbers: torch.Tensor) -> torch.Tensor:
        """The labels of these classes."""
        return numbers.float() if not self.label_shape else _one_hot(numbers, self.label_shape[0])

    def __call__(self, labels: torch.Tensor) -> torch.Tensor:
        """From random latents, as in training."""
        shape: Any = [len(labels), *self.net.input_shape[1:]]
        return self.images(torch.randn(shape, device=labels.device), labels, is_training=True)

    def images(self, latents: torch.Tensor, labels: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        given = [_as_input(labels, self.net, 1)] if self.classes != 0 else []
        images = _outputs(self.net, [latents, *given], **kwargs)[self._place]
        return images.movedim(-1, 1) if self._has_channels_last else images


class CriticCall:
    """It may take the image at several sizes, and take, predict or score each label."""

    def __init__(self, net: Network, generator: GeneratorCall) -> None:
        self.net, G = net, generator.net
        inputs, outputs = net.input_shapes, [shape[1:] for shape in net.output_shapes]
        self.image_shapes = [_as_nchw(shape) for shape in inputs if _is_image(shape)]
        count, channels = len(self.image_shapes), generator.image_shape[0]
        if not all(_is_image(shape) and _as_nchw(shape)[0] == channels for shape in inputs[:count]):
            count = 0
        if not count or max(self.image_shapes) != generator.image_shape:
            raise Error(f"The images of {G!r} do not fit {net!r}.")
        self.classes = classes = generator.classes
        takes = inputs[count][1:] if len(inputs) > count else [0]
        self._takes_label = takes != [0] and (classes != 0 or bool(takes))
        if self._takes_label and classes is None and takes not in ([], [1]):
            self.classes = classes = takes[0]
        own_form = [shape[1:] for shape in G.input_shapes[1:2]]
        is_misfit = self._takes_label and takes not in ([], [classes], *own_form)
        if is_misfit or len(inputs) > count + 1:
            raise Error(f"{net!r} must take no further input but the label of {G!r}.")

        singles = [place for place, shape in enumerate(outputs) if shape in ([], [1])]
        rows = [place for place, shape in enumerate(outputs) if len(shape) == 1]
        rows = [] if self._takes_label or classes == 0 else [x for x in rows if x not in singles]
        rows = [place for place in rows if classes in (None, outputs[place][0])]
        if not (singles or rows):
            raise Error(f"{net!r} must give one score for each image, or one for each class.")
        self._score = (singles or rows)[0]
        self._scores_each_class = not singles
        self._logits = rows[0] if singles and rows else None
        if rows:
            self.classes = outputs[rows[0]][0]
        self.uses_label = self._takes_label or bool(rows) or classes == 1

    def __call__(self, images: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """The scores, and the losses of the labels if it predicts them as in AC-GAN, or else 0."""
        net, inputs = self.net, []
        for (_, height, width), shape in zip(self.image_shapes, net.input_shapes, strict=False):
            factors = images.shape[2] // height, images.shape[3] // width
            scaled = images if factors == (1, 1) else F.avg_pool2d(images, factors)
            inputs.append(scaled.movedim(1, -1) if _has_channels_last(shape) else scaled)
        if self._takes_label:
            inputs.append(_as_input(labels, net, len(inputs)))
        outputs = _outputs(net, inputs, is_training=True)
        scores = outputs[self._score].float()
        if self._scores_each_class:
            return (scores * _one_hot(labels, scores.shape[1])).sum(1), 0.0
        if self._logits is None:
            return scores.reshape(-1), 0.0
        logits = outputs[self._logits].float()
        targets = _one_hot(labels, logits.shape[1])
        return scores.reshape(-1), F.cross_entropy(logits, targets, reduction="none")


def _is_image(shape: list[Any]) -> bool:
    return len(shape) == 4 and None not in shape[1:]


def _has_channels_last(shape: list[Any]) -> bool:
    return shape[3] in CHANNEL_COUNTS and not has_channels_first(shape[1:])


def _as_nchw(shape: list[Any]) -> tuple[int, ...]:
    return (shape[3], *shape[1:3]) if _has_channels_last(shape) else tuple(shape[1:])


def _one_hot(labels: torch.Tensor, width: int) -> torch.Tensor:
    """Rows stay as they are."""
    if labels.ndim == 2:
        return labels
    return (labels[:, None] == torch.arange(width, device=labels.device)).float()


def _as_input(labels: torch.Tensor, net: Network, place: int) -> torch.Tensor:
    template = net.input_templates[place]
    shape, dtype = template.shape[1:], template.dtype
    if shape and (shape != [1] or dtype.is_floating_point):
        return _one_hot(labels, shape[0] or 0)
    numbers = labels.argmax(1) if labels.ndim == 2 else labels
    return numbers.reshape(-1, *[1] * len(shape)).to(dtype)


def _outputs(net: Network, inputs: list[torch.Tensor], **kwargs: Any) -> list[torch.Tensor]:
    """A graph that takes a fixed number of rows gets them, with some repeated."""

    def call(*given: torch.Tensor) -> list[torch.Tensor]:
        rest = [None] * (net.num_inputs - len(given))
        return net.get_output_for(*given, *rest, return_as_list=True, **kwargs)

    rows, fixed = len(inputs[0]), net.input_shape[0]
    if fixed in (None, rows):
        return call(*inputs)
    picks = torch.arange(math.ceil(rows / fixed) * fixed, device=inputs[0].device) % rows
    parts = [call(*(x[each] for x in inputs)) for each in picks.split(fixed)]
    return [torch.cat(torch.atleast_1d(each))[:rows] for each in zip(*parts, strict=True)]
