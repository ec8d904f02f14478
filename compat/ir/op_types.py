"""TensorFlow's type of an operation, from its default name or the name of a torch function."""

import functools

# TensorFlow's type, where it is not just the given name in capitals.
_TYPES = {
    name: kind
    for kind, names in {
        "AddV2": "add",
        "RealDiv": "div truediv true_divide",
        "FloorDiv": "floordiv floor_divide",
        "FloorMod": "mod remainder",
        "MatMul": "matmul mm linear",
        "Conv1D": "conv1d",
        "Conv2D": "conv2d",
        "Conv3D": "conv3d",
        "Conv2DBackpropInput": "conv_transpose2d conv2d_transpose",
        "Conv3DBackpropInputV2": "conv_transpose3d conv3d_transpose",
        "DepthwiseConv2dNative": "depthwise",
        "AvgPool": "avg_pool2d",
        "MaxPool": "max_pool2d",
        "FusedBatchNormV3": "batch_norm FusedBatchNorm",
        "ConcatV2": "cat concat concatenate",
        "Pack": "stack",
        "StridedSlice": "getitem",
        "Slice": "narrow",
        "Max": "amax",
        "Min": "amin",
        "ArgMax": "argmax",
        "ArgMin": "argmin",
        "Equal": "eq",
        "NotEqual": "ne",
        "Less": "lt",
        "LessEqual": "le",
        "Greater": "gt",
        "GreaterEqual": "ge",
        "AvgPool3D": "avg_pool3d",
        "MaxPool3D": "max_pool3d",
        "Reshape": "view flatten unflatten",
        "Transpose": "permute t",
        "ExpandDims": "unsqueeze",
        "StopGradient": "detach",
        "Select": "where",
        "Range": "arange",
        "Identity": "output",
        "Maximum": "clip_by_value",
        "Mul": "l2_normalize dropout",
        "LogicalAnd": "and",
        "LogicalOr": "or",
        "LogicalXor": "xor",
        "ResizeNearestNeighbor": "ResizeNearest",
        "GatherV2": "embedding_lookup boolean_mask",
        "Cast": "to",
        "RandomStandardNormal": "normal randn randn_like",
        "RandomUniform": "uniform rand rand_like",
    }.items()
    for name in names.split()
}


@functools.cache
def type_for(name: str) -> str:
    words = name.strip("_")
    return _TYPES.get(words) or "".join(word[:1].upper() + word[1:] for word in words.split("_"))
