"""Dense, convolutional and embedding layers."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ops import activations, arithmetic, arrangement, convolution, types
from torchtfutil.compat.ops.neural.connections import embedding_lookup
from torchtfutil.compat.ops.neural.layer_base import BaseLayer, offer_in_keras, offer_in_layers
from torchtfutil.compat.ops.registry import relay, tf
from torchtfutil.compat.trace import Tensor


def _biased(layer: Any, y: Tensor, units: Any, axis: int) -> Tensor:
    if not layer.use_bias:
        return y
    bias = layer.weight("bias", [units], layer.bias_initializer, layer.bias_regularizer)
    return activations.add_along(y, bias, axis)


# These declare runs of parameters. A dataclass takes those of its last base first.


@dataclass(eq=False)
class _Units:
    units: Any


@dataclass(eq=False)
class _Window:
    filters: Any
    kernel_size: Any
    strides: Any = 1
    padding: Any = "valid"
    data_format: Any = None
    rank: int = field(default=2, kw_only=True)

    def geometry(self, x: Tensor) -> tuple[convolution.Layout, list[int], Any, int]:
        """The layout, the window, the number of channels and their axis."""
        layout = convolution.Layout.named(self.data_format, self.rank)
        axis = self.rank + 1 if layout.channels_last else 1
        return layout, layout.spatial(self.kernel_size), layout.reorder(x.dims)[1], axis


@dataclass(eq=False)
class _DilatedWindow(_Window):
    dilation_rate: Any = 1


@dataclass(eq=False)
class _OneKernel(BaseLayer):
    activation: Any = None
    use_bias: Any = True
    kernel_initializer: Any = None
    bias_initializer: Any = "zeros"
    kernel_regularizer: Any = None
    bias_regularizer: Any = None
    activity_regularizer: Any = None
    kernel_constraint: Any = None
    bias_constraint: Any = None
    trainable: Any = True
    name: Any = None


@dataclass(eq=False)
class Dense(_OneKernel, _Units):
    def call(self, x: Tensor, training: Any) -> Tensor:
        shape = [x.dims[-1], int(self.units)]
        w = self.weight("kernel", shape, self.kernel_initializer, self.kernel_regularizer)
        return _biased(self, arithmetic.matmul(x, w), shape[1], x.rank - 1)


@dataclass(eq=False)
class Conv(_OneKernel, _DilatedWindow):
    def call(self, x: Tensor, training: Any) -> Tensor:
        layout, window, channels, axis = self.geometry(x)
        shape, padding = [*window, channels, self.filters], self.padding.upper()
        w = self.weight("kernel", shape, self.kernel_initializer, self.kernel_regularizer)
        if padding == "CAUSAL" and self.rank == 1:
            reach = (window[0] - 1) * layout.spatial(self.dilation_rate)[0]
            padding = layout.arrange((0, 0), (0, 0), [(reach, 0)])
        y = convolution.convolve(layout, x, w, self.strides, padding, self.dilation_rate)
        return _biased(self, y, self.filters, axis)


@dataclass(eq=False)
class ConvTranspose(_OneKernel, _Window):
    output_padding: Any = field(default=None, kw_only=True)
    dilation_rate: Any = field(default=1, kw_only=True)

    def call(self, x: Tensor, training: Any) -> Tensor:
        layout, window, channels, axis = self.geometry(x)
        shape, padding = [*window, self.filters, channels], self.padding.upper()
        w = self.weight("kernel", shape, self.kernel_initializer, self.kernel_regularizer)
        batch, _, *area = layout.reorder(list(arrangement.shape_of(x)))
        strides, rates = layout.spatial(self.strides), layout.spatial(self.dilation_rate)
        for index, (size, stride, rate) in enumerate(zip(window, strides, rates, strict=True)):
            span, extra = (size - 1) * rate + 1, self.output_padding
            if extra is None:
                last = stride if padding == "SAME" else max(span, stride)
            else:
                extra = extra[index] if isinstance(extra, list | tuple) else extra
                last = (span % 2 if padding == "SAME" else span) + extra
            area[index] = (area[index] - 1) * stride + last
        sizes = layout.arrange(batch, self.filters, area)
        y = convolution.convolve_transposed(layout, x, w, sizes, strides, padding, rates, None)
        return _biased(self, y, self.filters, axis)


@dataclass(eq=False)
class SeparableConv(BaseLayer, _DilatedWindow):
    """Without `filters`, only the depthwise half."""

    depth_multiplier: Any = 1
    activation: Any = None
    use_bias: Any = True
    depthwise_initializer: Any = None
    pointwise_initializer: Any = None
    bias_initializer: Any = "zeros"
    depthwise_regularizer: Any = None
    pointwise_regularizer: Any = None
    bias_regularizer: Any = None
    activity_regularizer: Any = None
    depthwise_constraint: Any = None
    pointwise_constraint: Any = None
    bias_constraint: Any = None
    trainable: Any = True
    name: Any = None

    def call(self, x: Tensor, training: Any) -> Tensor:
        layout, window, channels, axis = self.geometry(x)
        options = (self.depthwise_initializer, self.depthwise_regularizer)
        w = self.weight("depthwise_kernel", [*window, channels, self.depth_multiplier], *options)
        w, units = arrangement.reshape(w, [*window, 1, -1]), channels * self.depth_multiplier
        padding = self.padding.upper()
        y = convolution.convolve(layout, x, w, self.strides, padding, self.dilation_rate)
        if self.filters is None:
            return _biased(self, y, units, axis)
        options = (self.pointwise_initializer, self.pointwise_regularizer)
        w = self.weight("pointwise_kernel", [*[1] * self.rank, units, self.filters], *options)
        y = convolution.convolve(layout, y, w, 1, "VALID")
        return _biased(self, y, self.filters, axis)


@dataclass(eq=False)
class Embedding(BaseLayer):
    input_dim: Any
    output_dim: Any
    embeddings_initializer: Any = "uniform"
    embeddings_regularizer: Any = None
    activity_regularizer: Any = None
    embeddings_constraint: Any = None
    mask_zero: Any = False
    input_length: Any = None

    def call(self, x: Tensor, training: Any) -> Tensor:
        options = (self.embeddings_initializer, self.embeddings_regularizer)
        shape, dtype = [self.input_dim, self.output_dim], self.dtype or dtypes.float32
        table = self.weight("embeddings", shape, *options, dtype=dtype)
        return embedding_lookup(table, types.cast(x, dtypes.int64))


def _keras_transpose(
    filters: Any,
    kernel_size: Any,
    strides: Any = 1,
    padding: Any = "valid",
    output_padding: Any = None,
    data_format: Any = None,
    **kwargs: Any,
) -> BaseLayer:
    args = (filters, kernel_size, strides, padding, data_format)
    return relay(ConvTranspose, *args, output_padding=output_padding, **kwargs)


def _keras_depthwise(
    kernel_size: Any,
    strides: Any = 1,
    padding: Any = "valid",
    depth_multiplier: Any = 1,
    data_format: Any = None,
    **kwargs: Any,
) -> BaseLayer:
    args = (None, kernel_size, strides, padding, data_format)
    return relay(SeparableConv, *args, depth_multiplier=depth_multiplier, **kwargs)


def _offer(make: Any, class_name: str, function_name: str, in_keras: Any = None) -> None:
    construct = offer_in_layers(make, class_name)

    @tf(f"layers.{function_name}")
    def apply(inputs: Any, *args: Any, reuse: Any = None, **kwargs: Any) -> Tensor:
        # The function uses a given name as it is, whereas the class would number a repeated one.
        name = construct(*args, **kwargs).name
        return construct(*args, _scope=name, _reuse=reuse, **kwargs)(inputs)

    aliases = {class_name.replace("Conv", "Convolution")} - {class_name}
    offer_in_keras(in_keras or make, class_name, *aliases)


_offer(Dense, "Dense", "dense")
offer_in_keras(Embedding, "Embedding")
offer_in_keras(_keras_depthwise, "DepthwiseConv2D")
for _n in (1, 2, 3):
    _offer(partial(Conv, rank=_n), f"Conv{_n}D", f"conv{_n}d")
for _n in (1, 2):
    _offer(partial(SeparableConv, rank=_n), f"SeparableConv{_n}D", f"separable_conv{_n}d")
for _n in (2, 3):
    _names = f"Conv{_n}DTranspose", f"conv{_n}d_transpose"
    _offer(partial(ConvTranspose, rank=_n), *_names, partial(_keras_transpose, rank=_n))
