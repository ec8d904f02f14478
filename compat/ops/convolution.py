"""Convolution and pooling, in either layout."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.shapes import Dims
from torchtfutil.compat.kernels import window_kernels
from torchtfutil.compat.ops import arrangement
from torchtfutil.compat.ops.registry import either, named, tf
from torchtfutil.compat.trace import Tensor, conversion, convert, convert_alike, emit_like, tracer

Item = TypeVar("Item")


class Layout:
    """Translates between a `data_format` and torch's channels-first order."""

    def __init__(self, data_format: str | None, spatial_rank: int) -> None:
        if not 1 <= spatial_rank <= 3:
            raise ValueError(f"expected 3, 4 or 5 axes, got {spatial_rank + 2}")
        axes = "DHW"[-spatial_rank:]
        if spatial_rank == 1 and data_format in ("NHWC", "NCHW"):
            data_format = data_format.replace("H", "")
        if data_format not in (None, f"N{axes}C", f"NC{axes}"):
            raise ValueError(f"data_format must be N{axes}C or NC{axes}, got {data_format!r}")
        self.spatial_rank, self.channels_last = spatial_rank, data_format != f"NC{axes}"

    @classmethod
    def of(cls, spatial_rank: int, channels_first: bool) -> "Layout":
        return cls("NC" + "DHW"[-spatial_rank:] if channels_first else None, spatial_rank)

    @classmethod
    def named(cls, data_format: Any, spatial_rank: int) -> "Layout":
        """From the `data_format` of tf.layers and Keras."""
        if data_format not in (None, "channels_last", "channels_first"):
            raise ValueError(
                f"data_format must be channels_last or channels_first, got {data_format!r}"
            )
        return cls.of(spatial_rank, data_format == "channels_first")

    def reorder(self, values: Sequence[Item]) -> list[Item]:
        """Puts a list with one value for each axis into torch's order."""
        if len(values) != self.spatial_rank + 2:
            raise ValueError(f"expected {self.spatial_rank + 2} axes, got {len(values)}")
        return [values[0], values[-1], *values[1:-1]] if self.channels_last else list(values)

    def arrange(self, batch: Item, channels: Item, area: Sequence[Item]) -> list[Item]:
        return [batch, *area, channels] if self.channels_last else [batch, channels, *area]

    def enter(self, x: Tensor) -> Tensor:
        x.set_shape([None] * (self.spatial_rank + 2))
        order = self.reorder(range(x.rank))
        return arrangement.transpose(x, order) if self.channels_last else x

    def leave(self, y: Tensor, name: str | None = None) -> Tensor:
        order = self.arrange(0, 1, range(2, y.rank))
        return arrangement.transpose(y, order, name) if self.channels_last else y

    def emit(
        self, op: str, function: Any, x: Tensor, *args: Any, shape: Dims, name: str | None = None
    ) -> Tensor:
        """`x` and `shape` are channels-first; the result is in this layout."""
        inner = None if self.channels_last else name  # the last step gets the name
        if self.channels_last and tracer.in_program():  # which may fetch it by the op's
            name, inner = name or op, f"{op}/channels_first"
        return self.leave(emit_like(op, function, x, *args, shape=shape, name=inner), name)

    def spatial(self, value: Any) -> list[int]:
        """Strides, dilations or a window, given once, for each spatial axis, or for each axis."""
        values = [1] if value is None else conversion.as_ints(value)
        if min(values, default=0) < 1:
            raise ValueError(f"strides, dilations and windows must be positive, got {values}")
        if len(values) in (1, self.spatial_rank):
            return values * (self.spatial_rank // len(values))
        batch, channels, *rest = self.reorder(values)
        if (batch, channels) != (1, 1):
            supervisor.unsupported("a stride or window across the batch or the channels")
        return rest

    def padding(self, value: Any) -> window_kernels.Padding:
        if not isinstance(value, str):
            return self.reorder([conversion.as_ints(pair) for pair in value])[2:]
        if value not in ("SAME", "VALID"):
            raise ValueError(f"padding must be SAME or VALID, got {value!r}")
        return "SAME" if value == "SAME" else [(0, 0)] * self.spatial_rank


IMAGES = Layout("NHWC", 2)


def output_sizes(
    sizes: Dims, spans: Dims, strides: list[int], padding: window_kernels.Padding
) -> Dims:
    results: list[int | None] = []
    for axis, (size, span, stride) in enumerate(zip(sizes, spans, strides, strict=True)):
        if size is not None and isinstance(padding, str):
            results.append(-(-size // stride))
        elif size is None or span is None or isinstance(padding, str):
            results.append(None)
        elif size + sum(padding[axis]) < span:
            raise ValueError(f"a window of {list(spans)} does not fit an image of {list(sizes)}")
        else:
            results.append((size + sum(padding[axis]) - span) // stride + 1)
    return tuple(results)


def _torch_weight(w: Tensor) -> Tensor:
    return arrangement.transpose(w, [w.rank - 1, w.rank - 2, *range(w.rank - 2)])


def convolve(
    layout: Layout, x: Any, w: Any, strides: Any, padding: Any, dilations: Any = 1, name: Any = None
) -> Tensor:
    x, w = convert_alike(x, w)
    x, w = layout.enter(x), _torch_weight(w)
    strides, dilations = layout.spatial(strides), layout.spatial(dilations)
    padding = layout.padding(padding)
    if x.dims[1] and w.dims[1] and x.dims[1] % w.dims[1]:
        raise ValueError(f"the input has {x.dims[1]} channels, but the filter takes {w.dims[1]}")
    pairs = zip(w.dims[2:], dilations, strict=True)
    spans = tuple(None if size is None else (size - 1) * gap + 1 for size, gap in pairs)
    shape = (x.dims[0], w.dims[0], *output_sizes(x.dims[2:], spans, strides, padding))
    op, args = f"Conv{layout.spatial_rank}D", (w, strides, padding, dilations)
    return layout.emit(op, window_kernels.convolve, x, *args, shape=shape, name=name)


def convolve_transposed(
    layout: Layout, x: Any, w: Any, size: Any, strides: Any, padding: Any, dilations: Any, name: Any
) -> Tensor:
    x, w = convert_alike(x, w)
    x, w = layout.enter(x), _torch_weight(w)
    sizes = layout.reorder(conversion.as_sizes(size, x.rank))
    x.set_shape([None, w.dims[0], *[None] * layout.spatial_rank])
    args = (w, sizes, layout.spatial(strides), layout.padding(padding), layout.spatial(dilations))
    op, shape = f"conv{layout.spatial_rank}d_transpose", conversion.static(sizes)
    return layout.emit(op, window_kernels.convolve_transposed, x, *args, shape=shape, name=name)


def as_grouped_filter(w: Tensor) -> Tensor:
    """A depthwise filter, for a convolution with one group for each channel."""
    return arrangement.reshape(w, [*arrangement.shape_of(w)[:2], 1, -1])


@tf("nn.conv2d")
def conv2d(
    input: Any,
    filter: Any = None,
    strides: Any = None,
    padding: Any = None,
    use_cudnn_on_gpu: bool = True,
    data_format: str = "NHWC",
    dilations: Any = (1, 1, 1, 1),
    name: str | None = None,
    filters: Any = None,
) -> Tensor:
    w = either(filters, filter)
    return convolve(Layout(data_format, 2), input, w, strides, padding, dilations, name)


@tf("nn.conv3d")
def conv3d(
    input: Any,
    filter: Any = None,
    strides: Any = None,
    padding: Any = None,
    data_format: str = "NDHWC",
    dilations: Any = (1, 1, 1, 1, 1),
    name: str | None = None,
    filters: Any = None,
) -> Tensor:
    w = either(filters, filter)
    return convolve(Layout(data_format, 3), input, w, strides, padding, dilations, name)


@tf("nn.depthwise_conv2d")
def depthwise_conv2d(
    input: Any,
    filter: Any,
    strides: Any,
    padding: Any,
    rate: Any = None,
    name: str | None = None,
    data_format: str | None = None,
    dilations: Any = None,
) -> Tensor:
    x, w = convert_alike(input, filter)
    layout = Layout(data_format, 2)
    layout.enter(x).set_shape([None, w.dims[2], None, None])
    w, dilations = as_grouped_filter(w), either(dilations, rate)
    return convolve(layout, x, w, strides, padding, dilations, name)


def _transposed_convolution(spatial_rank: int, default_format: str) -> Callable[..., Tensor]:
    def apply(
        value: Any = None,
        filter: Any = None,
        output_shape: Any = None,
        strides: Any = None,
        padding: Any = "SAME",
        data_format: str = default_format,
        name: str | None = None,
        input: Any = None,
        filters: Any = None,
        dilations: Any = None,
    ) -> Tensor:
        x, w = either(input, value), either(filters, filter)
        layout = Layout(data_format, spatial_rank)
        return convolve_transposed(layout, x, w, output_shape, strides, padding, dilations, name)

    return apply


tf("nn.conv2d_transpose")(named("conv2d_transpose", _transposed_convolution(2, "NHWC")))
tf("nn.conv3d_transpose")(named("conv3d_transpose", _transposed_convolution(3, "NDHWC")))


def pool(
    layout: Layout, x: Any, kind: str, ksize: Any, strides: Any, padding: Any, name: Any = None
) -> Tensor:
    """`kind` is "avg" or "max"."""
    x = layout.enter(convert(x))
    if not (x.dtype.is_floating or (x.dtype.is_integer and kind == "max")):
        raise TypeError(f"{kind} pooling cannot take {x.dtype.name} values; use tf.cast")
    window, strides = layout.spatial(ksize), layout.spatial(strides)
    padding = layout.padding(padding)
    shape = (*x.dims[:2], *output_sizes(x.dims[2:], tuple(window), strides, padding))
    op, args = f"{kind.title()}Pool{'3D' * (len(window) == 3)}", (kind, window, strides, padding)
    return layout.emit(op, window_kernels.pool, x, *args, shape=shape, name=name)


def pooling(kind: str, spatial_rank: int | None) -> Callable[..., Tensor]:
    """Without `spatial_rank`, the input's rank decides."""

    def apply(
        value: Any = None,
        ksize: Any = None,
        strides: Any = None,
        padding: Any = None,
        data_format: str | None = None,
        name: str | None = None,
        input: Any = None,
    ) -> Tensor:
        x = convert(either(input, value))
        layout = Layout(data_format, spatial_rank or x.rank - 2)
        return pool(layout, x, kind, ksize, strides, padding, name)

    return apply


for _kind in ("avg", "max"):
    tf(f"nn.{_kind}_pool", f"nn.{_kind}_pool2d")(pooling(_kind, 2))
    for _suffix, _rank in {"1d": 1, "3d": 3, "_v2": None}.items():
        tf(f"nn.{_kind}_pool{_suffix}")(pooling(_kind, _rank))
