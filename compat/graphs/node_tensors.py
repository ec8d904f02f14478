"""What a graph says about its tensors: constants' values, types and shapes."""

import math
from typing import Any

import numpy as np
from tensorboard.compat.proto.attr_value_pb2 import AttrValue

from torchtfutil.compat.formats.checkpoints.messages import DTYPES
from torchtfutil.compat.graphs import nodes
from torchtfutil.compat.graphs.nodes import Damaged, Graph, Node, Ref
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ir.shapes import Shape

_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "int64": "int64_val",
    "bool": "bool_val",
    "float16": "half_val",
    "bfloat16": "half_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
}
# The attributes that give the type of a result, in order of preference.
_TYPE_LISTS = ("output_types", "component_types", "Tdense", "Tout", "OUT_TYPE", "dtypes")
_TYPE_ATTRS = ("DstT", "out_type", "output_type", "Tout", "dtype", "element_dtype", "Tparams", "T")
_FIXED_TYPES = {
    **dict.fromkeys(("DecodeJpeg", "DecodeAndCropJpeg", "DecodeBmp", "DecodeGif"), nodes.UINT8),
    **dict.fromkeys(("ResizeBilinear", "ResizeBicubic", "ResizeArea"), nodes.FLOAT),
    **dict.fromkeys(("Equal", "NotEqual", "Less", "LessEqual", "Greater"), nodes.BOOL),
    **dict.fromkeys(("GreaterEqual", "LogicalAnd", "LogicalOr", "LogicalNot"), nodes.BOOL),
    **dict.fromkeys(("EncodeJpeg", "EncodePng", "AsString", "ScalarSummary"), nodes.STRING),
    **dict.fromkeys(("EncodeBase64", "DecodeBase64", "DecodeCompressed"), nodes.STRING),
    **dict.fromkeys(("EncodeJpegVariableQuality", "EncodeWav", "Substr"), nodes.STRING),
    **dict.fromkeys(("StringJoin", "ReduceJoin", "StringStrip", "StringLower"), nodes.STRING),
    **dict.fromkeys(("StringUpper", "RegexReplace", "StaticRegexReplace"), nodes.STRING),
    **dict.fromkeys(("RegexFullMatch", "StaticRegexFullMatch"), nodes.BOOL),
    **dict.fromkeys(("StringLength", "Rank", "TensorArraySizeV3", "TensorListLength"), nodes.INT32),
    **{f"NonMaxSuppression{version}": nodes.INT32 for version in ("", "V2", "V3", "V4")},
    "Where": nodes.INT64,
    "CropAndResize": nodes.FLOAT,
}
_DEFAULT_TYPES = {
    **dict.fromkeys(("ArgMax", "ArgMin"), nodes.INT64),
    **dict.fromkeys(("ReadFile", "ReaderRead", "ReaderReadV2"), nodes.STRING),
    **dict.fromkeys(("Shape", "Size", "ExtractJpegShape"), nodes.INT32),
    **dict.fromkeys(("LeakyRelu", "MaxPool", "LRN", "StringToNumber"), nodes.FLOAT),
}
_ARITHMETIC = ("Add", "AddV2", "Sub", "Mul", "Div", "RealDiv")
_LAST_WITH_VAGUE_SCALARS = 21  # up to this producer, a placeholder's empty shape is unknown


def constant_message(node: Node) -> Any:
    message = node.attr("value")
    if not hasattr(message, "tensor_content"):
        raise Damaged(f"the constant {node.name} has no value")
    return message


def constant_value(node: Node) -> np.ndarray:
    """A Const's array. If it lists too few values, the last one fills the rest."""
    message = constant_message(node)
    shape, dtype = nodes.shape_from(message.tensor_shape), DTYPES.get(message.dtype)
    if dtype is None:
        raise TypeError(f"values of type {type_name(message.dtype)} are not supported")
    if shape is None or None in shape:
        raise Damaged(f"the constant {node.name} has no definite shape")
    sizes: Any = shape
    count = math.prod(sizes)
    if dtype.hasobject:
        return _strings(node, count).reshape(sizes)
    if content := message.tensor_content:
        if len(content) != count * dtype.itemsize:
            raise Damaged(f"the constant {node.name} {list(shape)} has {len(content)} bytes")
        return np.frombuffer(content, dtype).reshape(sizes).copy()
    supervisor.spend(supervisor.ARRAY_BYTES, math.prod(n or 1 for n in sizes) * dtype.itemsize)
    listed = np.array(getattr(message, _FIELDS.get(dtype.name, "int_val")))
    if dtype.kind == "c":
        listed = listed[: len(listed) // 2 * 2].astype(np.float64).view(np.complex128)
    elif _FIELDS.get(dtype.name) == "half_val":
        listed = listed.astype(np.uint16).view(dtype)
    if len(listed) > count:
        raise Damaged(f"the constant {node.name} {list(shape)} has {len(listed)} values")
    values = np.empty(count, dtype)
    values[: len(listed)], values[len(listed) :] = listed, listed[-1] if len(listed) else 0
    return values.reshape(sizes)


def _strings(node: Node, count: int) -> np.ndarray:
    message = constant_message(node)
    texts = list(message.string_val) or [b""]
    if len(texts) > max(count, 1) or message.tensor_content:
        raise Damaged(f"the strings of the constant {node.name} do not fit its shape")
    supervisor.spend(supervisor.ARRAY_BYTES, count * (8 + len(texts[-1])))
    return np.array((texts + texts[-1:] * (count - len(texts)))[:count], object)


def write_tensor(message: Any, value: np.ndarray, code: int) -> None:
    message.dtype = code
    message.tensor_shape.CopyFrom(nodes.shape_attr(value.shape).shape)
    if code == nodes.STRING:
        message.string_val.extend(value.flat)
    else:
        message.tensor_content = value.tobytes()


def write_constant(message: Any, value: np.ndarray, code: int) -> None:
    """Gives a Const's NodeDef its attributes."""
    message.attr["dtype"].type = code
    write_tensor(message.attr["value"].tensor, value, code)


def constant_attrs(value: np.ndarray, code: int) -> dict[str, Any]:
    """The same attributes, for a `Node`."""
    held = AttrValue()
    write_tensor(held.tensor, value, code)
    return {"dtype": nodes.type_attr(code), "value": held}


def constant_texts(graph: Graph, ref: Ref) -> list[str]:
    node = graph[graph.source(ref).node]
    texts = constant_message(node).string_val if node.op == "Const" else ()
    return [each.decode(errors="backslashreplace") for each in texts]


def type_name(code: int | None) -> str:
    dtype = DTYPES.get(code or 0)
    return "unknown" if dtype is None else "string" if dtype.hasobject else dtype.name


def type_of(graph: Graph, ref: Ref) -> int | None:
    node = graph[ref.node]
    if node.op in _FIXED_TYPES:
        return _FIXED_TYPES[node.op]
    if node.op == "DecodeWav":
        return nodes.INT32 if ref.output else nodes.FLOAT
    if node.op.startswith("StringSplit"):
        return nodes.STRING if ref.output == 1 else nodes.INT64
    for name in (*_TYPE_LISTS, *_TYPE_ATTRS):
        code = node.attr(name)
        if isinstance(code, list):
            code = code[ref.output] if ref.output < len(code) else None
        if type(code) is int:
            return code % 100
    # Attributes that have their default may have been stripped.
    return nodes.UINT8 if node.op.startswith("Decode") else _DEFAULT_TYPES.get(node.op)


def has_plain_type(graph: Graph, ref: Ref) -> bool:
    """Whether it is known to hold numbers or strings."""
    return type_name(type_of(graph, ref)) in (*dtypes.BY_NAME, "string")


def shape_of(graph: Graph, ref: Ref, producer: int) -> Shape:
    """The shape that the file records for a tensor. Nothing is inferred."""
    node = graph[ref.node]
    if node.op.startswith("Placeholder"):
        shape = nodes.shape_from(node.attr("shape"))
        is_vague = node.op == "Placeholder" and producer <= _LAST_WITH_VAGUE_SCALARS
        if shape is not None and (shape or not is_vague):
            return shape
    for name in ("_output_shapes", "output_shapes"):
        if isinstance(listed := node.attr(name), list) and ref.output < len(listed):
            return nodes.shape_from(listed[ref.output])
    if node.op.startswith("QueueDequeue"):
        listed = graph[graph.source(node.input(0)).node].attr("shapes")
        if isinstance(listed, list) and ref.output < len(listed):
            row = nodes.shape_from(listed[ref.output])
            return row if row is None or len(node.inputs) == 1 else (None, *row)
    if node.op in ("DecodeJpeg", "DecodePng"):
        return None, None, node.attr("channels") or None
    return None


def channels_of(graph: Graph, name: str, consumers: dict[str, list[Node]]) -> int | None:
    """The depth that a convolution asks of this image, behind steps that keep the channels."""

    def shape(ref: Ref) -> Shape:
        node = graph[graph.source(ref, ("Identity", "ReadVariableOp")).node]
        if node.op == "Const":
            return nodes.shape_from(constant_message(node).tensor_shape)
        return nodes.shape_from(node.attr("shape")) if node.op in nodes.VARIABLES else None

    def onward(node: Node) -> list[str]:
        users = [each for each in consumers[node.name] if each.inputs[0] == Ref(node.name)]
        return [] if node.op == "Conv2D" else [each.name for each in users if keeps(each)]

    def keeps(node: Node) -> bool:
        by_scalar = node.op in _ARITHMETIC and shape(node.input(1)) == ()
        return by_scalar or node.op in ("Identity", "Cast", "Conv2D") or "Resize" in node.op

    for node in graph.ordered([name], onward):
        if node.op == "Conv2D" and node.attr("data_format", "NHWC") == "NHWC":
            return next(iter((shape(node.input(1)) or ())[2:]), None)
    return None


def described(graph: Graph, ref: Ref, producer: int) -> str:
    shape = shape_of(graph, ref, producer)
    sizes = "of unknown shape" if shape is None else list(shape)
    return f"{ref.node}:{ref.output} ({type_name(type_of(graph, ref))} {sizes})"
