"""Summaries of scalars, pictures, clips and curves, which `save_summaries` writes.

Each call checks all its values, then keeps a copy of each on its device. Encoding waits for the
write, so a summary that a later step replaces costs little.
"""

# mypy: disable-error-code="import-untyped"
import importlib.util
import numbers
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from tensorboard.util import tensor_util

from torchtfutil.base.arrays import as_tensor, to_numpy
from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.base.names import join_path
from torchtfutil.state.collection_store import GraphKeys
from torchtfutil.state.scopes import scoped_name
from torchtfutil.state.summaries import Summary, add_summary, channels_last
from torchtfutil.video import argument_checks, pixels, summary_values
from torchtfutil.video.summary_values import Proto

#: The collection that summaries of pictures and clips join by default, beside the usual one.
IMAGE_SUMMARIES = "image_summaries"
#: A collection for summaries that are written at evaluation. Pass it in `collections`.
EVAL_SUMMARIES = "eval_summaries"

_PICTURE_KEYS = (GraphKeys.SUMMARIES, IMAGE_SUMMARIES)
_MOST_IMAGES = 3  # of a batch; the original uses this default of tf.summary.image
_CURVE_RANGE = (-0.05, 1.05)  # fixed, on both axes of TensorBoard's PR curves

Values = Mapping[str, Any]
Encoders = dict[str, Callable[[], Any]]  # by the summary's name; each gives a `Summary`


def add_scalar_summaries(losses_or_metrics: Values, collections: Any = None) -> None:
    """One scalar summary for each entry. For a (loss, weight) pair, it is the loss."""
    _add(_scalars(losses_or_metrics, "losses_or_metrics"), collections)


def add_image_summaries(outputs: Values, max_outputs: int = 8, collections: Any = None) -> None:
    """One picture a batch entry, up to 3. Channels may be last, or before the height."""
    _add(_images(outputs, max_outputs), collections, _PICTURE_KEYS)


def add_gif_summaries(outputs: Values, max_outputs: int = 8, collections: Any = None) -> None:
    """One GIF of up to `max_outputs` clips, whose channels may come before the height too."""
    _add(_gifs(outputs, max_outputs), collections, _PICTURE_KEYS)


def add_summaries(outputs: Values, collections: Any = None) -> None:
    """By rank: 0 is a scalar, 4 a batch of images, and 5 or 6 a GIF. A warning names the rest."""
    kinds: Any = torch.Tensor | np.ndarray | numbers.Real
    ranks = {
        k: np.ndim(v) if isinstance(v, kinds) else None
        for k, v in argument_checks.named(outputs, "outputs").items()
    }

    def of_rank(*wanted: int) -> Values:
        return {name: outputs[name] for name, rank in ranks.items() if rank in wanted}

    scalars, pictures = _scalars(of_rank(0), "outputs"), _images(of_rank(4), 8, lenient=True)
    pictures |= _gifs(of_rank(5, 6), 8, lenient=True)
    if others := [repr(name) for name, rank in ranks.items() if rank not in (0, 4, 5, 6)]:
        warn(f"No summary is written of {listing(others)}: only ranks 0, 4, 5 and 6 have one.")
    _add(scalars, collections)
    _add(pictures, collections, _PICTURE_KEYS)


def add_plot_image_summaries(metrics: Values, collections: Any = None) -> None:
    """A picture of each metric as a line. It needs matplotlib."""

    def encode(tag: str, y: torch.Tensor) -> Any:
        return Proto(value=[summary_values.plot_value(tag, to_numpy(y))])

    summary_values.figure_class()
    encoders: Encoders = {}
    for tag, what, metric in _entries(metrics, "metrics", "image"):
        encoders[tag] = partial(encode, tag, summary_values.checked_lines(metric, what))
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
    tag = _scoped(name)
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
    tag, kept = _scoped(name), as_tensor(tensor, "tensor").detach()
    kept = kept.float() if kept.dtype == torch.bfloat16 else kept.clone()

    def encode() -> Any:
        proto = tensor_util.make_tensor_proto(to_numpy(kept))
        return Proto(value=[Proto.Value(tag=tag, tensor=proto)])

    return add_summary(tag, encode, collections)


def _add(encoders: Encoders, collections: Any, default: Any = None) -> None:
    for name, encode in encoders.items():
        add_summary(name, encode, default if collections is None else collections)


def _scoped(name: Any) -> str:
    if not isinstance(name, str):
        raise Error(f"name must be text, not {type(name).__name__}.")
    return scoped_name(name)


def _entries(values: Any, argument: str, suffix: str = "") -> list[tuple[str, str, Any]]:
    """(tag, description for errors, value). TensorBoard groups tags by their first part."""
    return [
        (_scoped(join_path(name.split("/")[0], name, suffix)), f"{argument}[{name!r}]", value)
        for name, value in argument_checks.named(values, argument).items()
    ]


def _scalars(values: Values, argument: str) -> Encoders:
    def encode(tag: str, number: torch.Tensor) -> Any:
        return Proto(value=[Proto.Value(tag=tag, simple_value=number.item())])

    encoders: Encoders = {}
    for tag, what, value in _entries(values, argument):
        loss = value[0] if isinstance(value, tuple) and len(value) == 2 else value
        number = argument_checks.ranked(loss, what, [0], "a scalar").detach()
        encoders[tag] = partial(encode, tag, number.to(torch.float32, copy=True))
    return encoders


def _images(outputs: Values, max_outputs: int, lenient: bool = False) -> Encoders:
    return {
        tag: partial(_encode_pictures, tag, batch[:_MOST_IMAGES])
        for tag, batch in _pictures(outputs, max_outputs, "image", 1, lenient).items()
    }


def _gifs(outputs: Values, max_outputs: int, lenient: bool = False) -> Encoders:
    clips = _pictures(outputs, max_outputs, "gif", 0, lenient)
    return {tag: partial(_encode_pictures, tag, clip[None]) for tag, clip in clips.items()}


def _pictures(
    outputs: Values, limit: int, suffix: str, axis: int, lenient: bool
) -> dict[str, torch.Tensor]:
    """With `lenient`, a shape that fits both layouts is left out with a warning, not refused."""
    count = argument_checks.whole_number(limit, "max_outputs", 0) if limit else None
    found = {}
    for tag, what, value in _entries(outputs, "outputs", suffix):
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
            found[tag] = pixels.side_by_side(frames[:count], what, axis)
    return found


def _encode_pictures(tag: str, pictures: torch.Tensor) -> Any:
    return Proto(
        value=[summary_values.picture_value(f"{tag}/{i}", x) for i, x in enumerate(pictures)]
    )


def _curves(metrics: Values, x_offset: float) -> Encoders:
    encoders = {}
    for (tag, what, metric), name in zip(_entries(metrics, "metrics"), metrics, strict=True):
        y = _points(metric, what)
        x = x_offset + torch.arange(len(y), device=y.device)
        encoders[f"{tag}/pr_curves"] = _curve(tag, x, y, name, "")
    return encoders


def _points(value: Any, what: str) -> torch.Tensor:
    points = argument_checks.ranked(value, what, [1], "a vector, of rank 1")
    if not len(points):
        raise Error(f"{what} must have at least one point, but is empty.")
    return points.detach().to(torch.float32, copy=True)


def _curve(tag: str, x: Any, y: torch.Tensor, title: str, description: str) -> Callable[[], Any]:
    x = _points(x, "x")
    if len(x) != len(y):
        raise Error(f"x and y must be equally long, but have {len(x)} and {len(y)} points.")

    def encode() -> Any:
        xs, ys = to_numpy(x), to_numpy(y)
        values = [summary_values.curve_value(f"{tag}/pr_curves", xs, ys, title, description)]
        low, high = _CURVE_RANGE
        is_cut_off = any(((each < low) | (each > high)).any() for each in (xs, ys))
        if is_cut_off and importlib.util.find_spec("matplotlib"):
            values.append(summary_values.plot_value(f"{tag}/plot", ys, xs))
        return Proto(value=values)

    return encode
