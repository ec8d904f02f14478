"""Summaries of scalars, pictures, clips and curves, which `save_summaries` writes.

Each call checks all its values, then keeps a copy of each on its device. Encoding waits for the
write, so a summary that a later step replaces costs little.
"""

import numbers
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import as_tensor, ranked
from torchtfutil.base.errors import Error, listing, warn, whole_number
from torchtfutil.base.names import join_path
from torchtfutil.base.structures import checked_dict
from torchtfutil.state.collection_store import GraphKeys
from torchtfutil.state.scopes import scoped_name
from torchtfutil.state.summaries import Summary, add_summary, channels_last
from torchtfutil.video import pixels, summary_values

#: The collection that summaries of pictures and clips join by default, beside the usual one.
IMAGE_SUMMARIES = "image_summaries"
#: A collection for summaries that are written at evaluation. Pass it in `collections`.
EVAL_SUMMARIES = "eval_summaries"

_PICTURE_KEYS = (GraphKeys.SUMMARIES, IMAGE_SUMMARIES)
_MOST_IMAGES = 3  # of a batch; the original uses this default of tf.summary.image

Values = Mapping[str, Any]
Encoders = dict[str, Callable[[], Any]]  # by the summary's name; each gives a `Summary`


def add_scalar_summaries(losses_or_metrics: Values, collections: Any = None) -> None:
    """One scalar summary for each entry. For a (loss, weight) pair, it is the loss."""
    _add(_scalars(losses_or_metrics, "losses_or_metrics"), collections)


def add_image_summaries(outputs: Values, max_outputs: int = 8, collections: Any = None) -> None:
    """One picture a batch entry, up to 3. Channels may be last, or before the height."""
    _add(_pictures(outputs, "image", max_outputs), collections, _PICTURE_KEYS)


def add_gif_summaries(outputs: Values, max_outputs: int = 8, collections: Any = None) -> None:
    """One GIF of up to `max_outputs` clips, whose channels may come before the height too."""
    _add(_pictures(outputs, "gif", max_outputs), collections, _PICTURE_KEYS)


def add_summaries(outputs: Values, collections: Any = None) -> None:
    """By rank: 0 is a scalar, 4 a batch of images, and 5 or 6 a GIF. A warning names the rest."""
    kinds: Any = torch.Tensor | np.ndarray | numbers.Real
    ranks = {
        k: np.ndim(v) if isinstance(v, kinds) else None
        for k, v in checked_dict(outputs, "outputs").items()
    }

    def of_rank(*wanted: int) -> Values:
        return {name: outputs[name] for name, rank in ranks.items() if rank in wanted}

    scalars = _scalars(of_rank(0), "outputs")
    pictures = _pictures(of_rank(4), "image", 8, lenient=True)
    pictures |= _pictures(of_rank(5, 6), "gif", 8, lenient=True)
    if others := [repr(name) for name, rank in ranks.items() if rank not in (0, 4, 5, 6)]:
        warn(f"No summary is written of {listing(others)}: only ranks 0, 4, 5 and 6 have one.")
    _add(scalars, collections)
    _add(pictures, collections, _PICTURE_KEYS)


def add_plot_image_summaries(metrics: Values, collections: Any = None) -> None:
    """A picture of each metric as a line. It needs matplotlib."""
    summary_values.figure_class()
    encoders: Encoders = {}
    for tag, what, metric in _entries(metrics, "metrics", "image"):
        lines = summary_values.checked_lines(metric, what)
        encoders[tag] = partial(summary_values.of_plot, tag, lines)
    _add(encoders, collections, [IMAGE_SUMMARIES])


def plot_summary(
    name: str,
    x: Any,
    y: Any,
    display_name: str | None = None,
    description: str | None = None,
    collections: Any = None,
) -> Summary:
    """A curve for TensorBoard's PR Curves tab, which shows only the unit square.

    If matplotlib is installed, a curve that leaves the square is also drawn as the picture
    `NAME/plot`.
    """
    tag = scoped_name(name)
    encode = _curve(tag, x, _points(y, "y"), display_name or name, description or "")
    return add_summary(f"{tag}/pr_curves", encode, collections)


def add_plot_summaries(metrics: Values, x_offset: float = 0, collections: Any = None) -> None:
    """`plot_summary` of each vector over `x_offset`, `x_offset + 1` and so on."""
    _add(_curves(metrics, x_offset), collections)


def add_plot_and_scalar_summaries(
    metrics: Values, x_offset: float = 0, collections: Any = None
) -> None:
    """`add_plot_summaries`, and the mean of each vector as a scalar."""
    curves = _curves(metrics, x_offset)
    means = {name: _points(metric, name).mean() for name, metric in metrics.items()}
    _add(_scalars(means, "metrics") | curves, collections)


def tensor_summary(name: str, tensor: Any, collections: Any = None) -> Summary:
    """A tensor as it is, such as `convert_tensor_to_gif_summary` takes."""
    tag, kept = scoped_name(name), as_tensor(tensor, "tensor").detach()
    kept = kept.float() if kept.dtype == torch.bfloat16 else kept.clone()
    return add_summary(tag, partial(summary_values.of_tensor, tag, kept), collections)


def _add(encoders: Encoders, collections: Any, default: Any = None) -> None:
    for name, encode in encoders.items():
        add_summary(name, encode, default if collections is None else collections)


def _entries(values: Any, argument: str, suffix: str = "") -> list[tuple[str, str, Any]]:
    """(tag, description for errors, value). TensorBoard groups tags by their first part."""
    return [
        (scoped_name(join_path(name.split("/")[0], name, suffix)), f"{argument}[{name!r}]", value)
        for name, value in checked_dict(values, argument).items()
    ]


def _scalars(values: Values, argument: str) -> Encoders:
    encoders: Encoders = {}
    for tag, what, value in _entries(values, argument):
        loss = value[0] if isinstance(value, tuple) and len(value) == 2 else value
        number = ranked(loss, what, [0], "a scalar").detach()
        encoders[tag] = partial(summary_values.of_scalar, tag, number.to(torch.float32, copy=True))
    return encoders


def _pictures(outputs: Values, kind: str, limit: int, lenient: bool = False) -> Encoders:
    """`kind` is "image" or "gif". `lenient` only warns of a shape that fits both layouts."""
    count = whole_number(limit, "max_outputs", 0) if limit else None
    encoders: Encoders = {}
    for tag, what, value in _entries(outputs, "outputs", kind):
        given = pixels.checked_frames(value, what)
        try:
            frames = channels_last(given, what)
        except Error:
            if not lenient:
                raise
            frames = None
        if frames is None or not frames.numel():  # feature maps, which the original skips too
            shape = list(given.shape)
            warn(
                f"No summary is written of {what}, of shape {shape}. Pictures need 1 or 3 "
                "channels, just before the height or just after the width."
            )
        else:
            tiled = pixels.side_by_side(frames[:count], what, axis=0 if kind == "gif" else 1)
            shown = tiled[None] if kind == "gif" else tiled[:_MOST_IMAGES]
            encoders[tag] = partial(summary_values.of_pictures, tag, shown)
    return encoders


def _curves(metrics: Values, x_offset: float) -> Encoders:
    encoders = {}
    for (tag, what, metric), name in zip(_entries(metrics, "metrics"), metrics, strict=True):
        y = _points(metric, what)
        x = x_offset + torch.arange(len(y), device=y.device)
        encoders[f"{tag}/pr_curves"] = _curve(tag, x, y, name, "")
    return encoders


def _points(value: Any, what: str) -> torch.Tensor:
    points = ranked(value, what, [1], "a vector, of rank 1")
    if not len(points):
        raise Error(f"{what} must have at least one point, but is empty.")
    return points.detach().to(torch.float32, copy=True)


def _curve(tag: str, x: Any, y: torch.Tensor, title: str, description: str) -> Callable[[], Any]:
    x = _points(x, "x")
    if len(x) != len(y):
        raise Error(f"x and y must be equally long, but have {len(x)} and {len(y)} points.")
    return partial(summary_values.of_curve, tag, x, y, title, description)
