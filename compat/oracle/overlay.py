"""Real TensorFlow's version 1 API, with the convolutions that its CPU kernels refuse.

Channels-first data is transposed around the channels-last kernel, and a grouped convolution is
split into its groups. Runs under TensorFlow 1.15 (Python 3.7) and under tensorflow-cpu 2.
"""

from typing import Any

import tensorflow.compat.v1 as v1

v1.logging.set_verbosity(v1.logging.ERROR)
# Eager mode stays on for the rest of the process; all that is done here is inside a graph.
v1.disable_v2_tensorshape()
v1.disable_resource_variables()
v1.disable_control_flow_v2()
v1.disable_tensor_equality()


class Overlay:
    """A module with some of its members replaced."""

    def __init__(self, module: Any, **replacements: Any) -> None:
        self.__dict__.update(replacements, _module=module)

    def __getattr__(self, name: Any) -> Any:
        return getattr(self._module, name)


def _channels_last(values: Any) -> Any:
    if isinstance(values, (list, tuple)) and len(values) >= 4:
        return [values[0], *values[2:], values[1]]
    return values


def _in_any_layout(op: Any, *per_axis_names: Any) -> Any:
    """`per_axis_names` are the leading parameters after the data; None marks any other."""

    def wrapped(x: Any, *args: Any, data_format: Any = None, **kwargs: Any) -> Any:
        if data_format is None or not data_format.startswith("NC"):
            return op(x, *args, **kwargs)
        count = len(per_axis_names)
        leading = [_channels_last(a) if n else a for n, a in zip(per_axis_names, args)]
        kwargs = {name: _channels_last(value) for name, value in kwargs.items()}
        rank = len(data_format)
        x = v1.transpose(x, _channels_last(list(range(rank))))
        y = op(x, *leading, *args[count:], **kwargs)
        return v1.transpose(y, [0, rank - 1, *range(1, rank - 1)])

    return wrapped


def _grouped_conv2d(x: Any, w: Any, *args: Any, **kwargs: Any) -> Any:
    x, w = v1.convert_to_tensor(x), v1.convert_to_tensor(w)
    if "dilations" in kwargs:  # the CPU kernel has no gradient for these
        strides, padding = args
        return v1.nn.convolution(x, w, padding, [strides] * 2, kwargs["dilations"][1:3])
    groups = (x.shape[3].value or int(w.shape[2])) // int(w.shape[2])  # a template never runs
    if groups == 1:
        return v1.nn.conv2d(x, w, *args, **kwargs)
    pairs = zip(v1.split(x, groups, 3), v1.split(w, groups, 3))
    return v1.concat([v1.nn.conv2d(*pair, *args, **kwargs) for pair in pairs], 3)


def _grouped_conv2d_transpose(x: Any, w: Any, output_shape: Any, *args: Any, **kwargs: Any) -> Any:
    w = v1.convert_to_tensor(w)
    if isinstance(output_shape[3], v1.Tensor):  # only in a template, which never runs
        return v1.nn.conv2d_transpose(x, w, output_shape, *args, **kwargs)
    groups = int(output_shape[3]) // int(w.shape[2])
    shape = [*output_shape[:3], int(w.shape[2])]
    pairs = zip(v1.split(x, groups, 3), v1.split(w, groups, 3))
    return v1.concat([v1.nn.conv2d_transpose(*pair, shape, *args, **kwargs) for pair in pairs], 3)


tf = Overlay(
    v1,
    disable_eager_execution=lambda: None,
    disable_v2_behavior=lambda: None,
    nn=Overlay(
        v1.nn,
        conv2d=_in_any_layout(_grouped_conv2d, None, "strides", "padding"),
        conv2d_transpose=_in_any_layout(_grouped_conv2d_transpose, None, "output_shape", "strides"),
        conv3d=_in_any_layout(v1.nn.conv3d, None, "strides"),
        depthwise_conv2d=_in_any_layout(v1.nn.depthwise_conv2d, None, "strides"),
        avg_pool=_in_any_layout(v1.nn.avg_pool, "ksize", "strides"),
        avg_pool3d=_in_any_layout(v1.nn.avg_pool3d, "ksize", "strides"),
        max_pool=_in_any_layout(v1.nn.max_pool, "ksize", "strides"),
        max_pool3d=_in_any_layout(v1.nn.max_pool3d, "ksize", "strides"),
        bias_add=_in_any_layout(v1.nn.bias_add, None),
    ),
)
