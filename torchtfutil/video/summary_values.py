"""Numbers, pictures and curves as the `Summary` messages that TensorBoard reads."""

# mypy: disable-error-code="import-untyped"
import importlib.util
import io
from typing import Any

import numpy as np
import torch
from google.protobuf.message import DecodeError
from PIL import Image
from tensorboard.compat.proto import summary_pb2
from tensorboard.plugins.pr_curve import metadata as curve_metadata
from tensorboard.util import tensor_util

from torchtfutil.base import picture_writer
from torchtfutil.base.arrays import as_tensor, ranked, to_numpy
from torchtfutil.base.errors import Error
from torchtfutil.video import pixels

Proto: Any = summary_pb2.Summary
FRAMES_PER_SECOND = 4
_CURVE_RANGE = (-0.05, 1.05)  # fixed, on both axes of TensorBoard's PR curves


def of_scalar(tag: str, number: torch.Tensor) -> Any:
    return Proto(value=[Proto.Value(tag=tag, simple_value=number.item())])


def of_tensor(tag: str, x: torch.Tensor) -> Any:
    return Proto(value=[Proto.Value(tag=tag, tensor=tensor_util.make_tensor_proto(to_numpy(x)))])


def of_pictures(tag: str, pictures: torch.Tensor) -> Any:
    return Proto(value=[_picture_value(f"{tag}/{i}", x) for i, x in enumerate(pictures)])


def of_plot(tag: str, y: torch.Tensor, x: np.ndarray | None = None) -> Any:
    png = _plot(to_numpy(y), x)
    width, height = Image.open(io.BytesIO(png)).size
    return Proto(value=[_image_value(tag, png, height, width, 4)])


def of_curve(tag: str, x: torch.Tensor, y: torch.Tensor, title: str, description: str) -> Any:
    """In the form of a precision-recall curve, and as a plot too if that form cuts it off."""
    xs, ys = to_numpy(x), to_numpy(y)
    counts = np.ones([4, len(ys)])  # only filler
    rows = tensor_util.make_tensor_proto(np.stack([*counts, ys[::-1], xs[::-1]], dtype=np.float32))
    metadata = curve_metadata.create_summary_metadata(title, description, len(ys))
    values = [Proto.Value(tag=f"{tag}/pr_curves", metadata=metadata, tensor=rows)]
    low, high = _CURVE_RANGE
    is_cut_off = any(((each < low) | (each > high)).any() for each in (xs, ys))
    if is_cut_off and importlib.util.find_spec("matplotlib"):
        values += of_plot(f"{tag}/plot", y, xs).value
    return Proto(value=values)


def _picture_value(tag: str, picture: torch.Tensor) -> Any:
    """Bytes of [height, width, channels] as a PNG, or with a time axis first as a looping GIF."""
    *_, height, width, channels = picture.shape
    array = to_numpy(picture).reshape(-1, height, width, channels)
    file = io.BytesIO()
    if picture.ndim == 3:
        picture_writer.as_image(array[0]).save(file, "PNG")
    else:
        picture_writer.write_gif(array, file, FRAMES_PER_SECOND)
    return _image_value(tag, file.getvalue(), height, width, channels)


def _image_value(tag: str, encoded: bytes, height: int, width: int, channels: int) -> Any:
    sizes = {"height": height, "width": width, "colorspace": channels}
    return Proto.Value(tag=tag, image=Proto.Image(encoded_image_string=encoded, **sizes))


def plot_buf(y: Any) -> bytes:
    """A PNG of a line through `y`, or of one line a column. It needs matplotlib."""
    return _plot(to_numpy(checked_lines(y, "y")))


def checked_lines(value: Any, what: str) -> torch.Tensor:
    lines = ranked(value, what, (0, 1, 2), "[points] or [points, lines]")
    return lines.detach().to(torch.float32, copy=True)


def figure_class() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise Error("Plots need matplotlib. Install torchtfutil with its `plot` extra.") from error
    return Figure


def _plot(y: np.ndarray, x: np.ndarray | None = None) -> bytes:
    figure = figure_class()(figsize=(3, 3))
    axes = figure.subplots()
    axes.plot(*([y] if x is None else [x, y]))
    axes.yaxis.grid(True)
    figure.tight_layout(pad=0)
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def convert_tensor_to_gif_summary(summ: Any) -> Any:
    """A `Summary` in which each tensor of frames has become a GIF. Other values are kept.

    `summ` is a `Summary` of TensorBoard or TensorFlow, its bytes, or what `tensor_summary` returns.
    """
    summ = summ() if callable(summ) else summ
    summ = summ.SerializeToString() if hasattr(summ, "SerializeToString") else summ
    try:
        values = Proto.FromString(summ).value
    except (TypeError, DecodeError) as error:
        raise Error(f"summ must be a Summary or its bytes, not {summ!r:.40}.") from error
    return Proto(value=[_as_gif(each) if each.HasField("tensor") else each for each in values])


def _as_gif(value: Any) -> Any:
    what = f"The tensor {value.tag!r} in summ"
    frames = as_tensor(tensor_util.make_ndarray(value.tensor), what)
    ranked(frames, what, (4, 5), "4-D or 5-D: [(batch,) time, height, width, channels]")
    if not (1 <= frames.shape[-1] <= 4 and frames.numel()):
        shape = list(frames.shape)
        raise Error(f"{what} must have pixels of 1, 2, 3 or 4 channels, but has shape {shape}.")
    return _picture_value(value.tag, pixels.side_by_side(frames, what, axis=0))
