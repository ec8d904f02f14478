"""A node of each op on seeded values of one type, wherever TensorFlow has a CPU kernel for it."""

import functools

import numpy as np
from real_tensorflow import v1 as tf
from tensorflow.python.framework import kernels, op_def_registry

_WINDOW = {"ksize": [1, 2, 2, 1], "strides": [1, 1, 2, 1], "padding": "SAME"}
_CUBE = {"ksize": [1, 2, 2, 2, 1], "strides": [1, 1, 1, 2, 1], "padding": "SAME"}
_STEPS = {"strides": [1, 1, 1, 1], "padding": "SAME"}
_RATES = {**_STEPS, "rates": [1, 1, 2, 1]}
_STEPS_3D = {"strides": [1] * 5, "padding": "SAME"}
_PADS, _PLACES, _BOXES = [[0, 1], [1, 0], [1, 1]], [[1, 0], [0, 2]], [[0.0, 0.25, 1.0, 0.75]]
_ARGMAX = np.arange(64, dtype=np.int64).reshape(2, 4, 4, 2) // 3

#: By ops, the inputs and then the attributes. A word stands for one of `values`. Without a line
#: here, an op gets "x", "y" and "z" for its inputs, or "x" and "y" for a list of them.
RECIPES = {
    "Div FloorDiv FloorMod Mod TruncateDiv TruncateMod RealDiv": ("x", "divisor"),
    "Pow": ("x", "small"),
    "Polygamma": ("small", "positive"),
    "Zeta Igamma Igammac": ("large", "positive"),
    "LeftShift RightShift": ("x", "shifts"),
    "Reciprocal Inv": ("divisor",),
    "Sum Mean Prod Max Min All Any EuclideanNorm ArgMax ArgMin Cumsum Cumprod": ("x", 1),
    "CumulativeLogsumexp ExpandDims": ("x", 1),
    "Reshape BroadcastTo": ("x", [1, 2, 3, 3]),
    "Transpose ConjugateTranspose": ("x", [2, 0, 1]),
    "Tile": ("x", [2, 1, 2]),
    "ReverseV2": ("x", [1]),
    "Reverse": ("x", [True, False, True]),
    "Roll": ("x", [1], [2]),
    "Slice": ("x", [0, 1, 0], [2, 2, -1]),
    "StridedSlice": ("x", [0, 2], [2, 0], [1, -1]),
    "StridedSliceGrad": ([2, 5, 3], [0, 4], [2, 1], [1, -1], "x"),
    "Pad": ("x", _PADS),
    "PadV2": ("x", _PADS, "scalar"),
    "MirrorPad": ("x", _PADS, {"mode": "REFLECT"}),
    "MirrorPadGrad": ("x", [[0, 0], [1, 0], [0, 1]], {"mode": "SYMMETRIC"}),
    "Fill": ([2, 3], "scalar"),
    "OneHot": ([1, -1, 0], 3, "scalar", "other_scalar"),
    "Select SelectV2": (np.arange(18).reshape(2, 3, 3) % 4 == 0, "x", "y"),
    "ConcatV2": (["x", "y"], 1),
    "Concat": (1, ["x", "y"]),
    "Split": (1, "x", {"num_split": 3}),
    "SplitV": ("x", [1, -1], 1, {"num_split": 2}),
    "Unpack": ("x", {"num": 2}),
    "Gather": ("x", [1, 0, 1]),
    "GatherV2": ("x", [2, 0], 1),
    "GatherNd": ("x", _PLACES),
    "ScatterNd": ([[1], [1], [0]], "matrix", [2, 3]),
    "TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin": (
        *("x", [[1, 0], [0, 2], [0, 0]], "matrix"),
    ),
    "SparseToDense": ([0, 1, 4], [5], "row", "scalar"),
    "SegmentSum SegmentMean SegmentProd SegmentMax SegmentMin": ("matrix", [0, 0, 2]),
    "UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin": (
        *("matrix", [2, 0, 2], 3),
    ),
    "DynamicPartition": ("matrix", [1, 0, 1], {"num_partitions": 2}),
    "DynamicStitch ParallelDynamicStitch": ([[3, 0], [1, 2]], ["x", "y"]),
    "SparseSegmentSum": ("matrix", [2, 0, 1], [0, 0, 1]),
    "TensorStridedSliceUpdate": ("matrix", [1], [2], [1], "row", {"shrink_axis_mask": 1}),
    "MatrixDiagV3": ("matrix", 1, -1, -1, "scalar"),
    "MatrixDiagPartV3": ("x", [-1, 1], "scalar"),
    "MatrixSetDiagV3": ("matrix", "row", 0),
    "SparseTensorDenseAdd": (np.int64([[0, 1], [1, 1], [2, 0]]), "row", np.int64([3, 3]), "matrix"),
    "ReverseSequence": ("x", [2, 3], {"seq_dim": 1}),
    "Bincount": ([1, 0, 1], 2, "row"),
    "Unique UniqueWithCounts": ("vector",),
    "LowerBound UpperBound": ("sorted", "matrix"),
    "TopKV2": ("x", 2),
    "HistogramFixedWidth": ("small", "bounds", 3),
    "BroadcastArgs BroadcastGradientArgs": ("sizes", "sizes"),
    "InvertPermutation": ("order",),
    "UnravelIndex": ("start", "sizes"),
    "LRNGrad MaxPoolGradGrad ListDiff": None,  # their inputs must agree, or be constants
    "BatchMatrixDiag BatchMatrixDiagPart BatchMatrixSetDiag": None,  # TensorFlow has dropped these
    "AsString EncodePng": None,
    "Range": ("start", "limit", "start"),
    "LinSpace": ("scalar", "other_scalar", 4),
    "Diag DiagPart": ("matrix",),
    "MatrixBandPart": ("x", 1, 0),
    "MatrixSetDiag": ("matrix", "row"),
    "MatMul": ("matrix", "matrix", {"transpose_b": True}),
    "BatchMatMulV3": ("x", "y", {"Tout": "type"}),
    "Einsum": (["x", "y"], {"equation": "bij,bjk->ik"}),
    "Cholesky MatrixInverse MatrixDeterminant LogMatrixDeterminant": ("definite",),
    "MatrixSolve MatrixTriangularSolve": ("definite", "matrix"),
    "MatrixSolveLs": ("definite", "matrix", np.float64(0.5)),
    "Svd": ("definite", {"compute_uv": False}),
    "SelfAdjointEigV2": ("definite", {"compute_v": False}),
    "RFFT": ("x", [2], {"Tcomplex": "complex type"}),
    "IRFFT": ("x", [4], {"Treal": "real type"}),
    "Complex": ("x", "y", {"Tout": "complex type"}),
    "Real Imag Angle ComplexAbs": ("x", {"Tout": "real type"}),
    "Bitcast": ("x", {"type": "uint8"}),
    "Cast": ("positive", {"DstT": "float32"}),
    "CheckNumerics": ("x", {"message": ""}),
    "ClipByValue": ("x", "start", "limit"),
    "BiasAdd BiasAddV1": ("x", "row"),
    "SoftmaxCrossEntropyWithLogits": ("matrix", "matrix"),
    "SparseSoftmaxCrossEntropyWithLogits": ("matrix", [2, 0, 1]),
    "MaxPool AvgPool MaxPoolWithArgmax": ("images", _WINDOW),
    "MaxPoolV2": ("images", [1, 2, 2, 1], [1, 2, 2, 1], {"padding": "VALID"}),
    "MaxPool3D AvgPool3D": ("volumes", _CUBE),
    "MaxPoolGrad": ("images", "images", "images", _WINDOW | _STEPS),
    "MaxPoolGradWithArgmax": ("images", "images", _ARGMAX, _WINDOW | _STEPS),
    "AvgPoolGrad": ([2, 4, 4, 2], "images", _WINDOW | _STEPS),
    "Conv2D DepthwiseConv2dNative": ("images", "filter", _STEPS),
    "Conv2DBackpropInput": ([2, 4, 4, 2], "filter", "images", _STEPS),
    "Conv2DBackpropFilter": ("images", [2, 2, 2, 2], "images", _STEPS),
    "Conv3D": ("volumes", "filter_3d", _STEPS_3D),
    "Conv3DBackpropInputV2": ([1, 2, 4, 4, 2], "filter_3d", "volumes", _STEPS_3D),
    "Dilation2D": ("images", "element", _RATES),
    "Dilation2DBackpropInput Dilation2DBackpropFilter": ("images", "element", "images", _RATES),
    "ExtractImagePatches": ("images", {"ksizes": [1, 2, 2, 1], **_RATES}),
    "LRN": ("images",),
    "FusedBatchNormV3": ("images", *np.float32([[1, 2]] * 4), {"is_training": False}),
    "SpaceToDepth": ("images", {"block_size": 2}),
    "DepthToSpace": ("deep", {"block_size": 2}),
    "SpaceToBatchND": ("images", [2], [[1, 1]]),
    "BatchToSpaceND": ("images", [2], [[1, 1]]),
    "SpaceToBatch": ("images", [[1, 1], [0, 0]], {"block_size": 2}),
    "BatchToSpace": ("deep", [[1, 0], [0, 0]], {"block_size": 2}),
    "ResizeBilinear ResizeBicubic ResizeArea ResizeNearestNeighbor": ("images", [3, 8]),
    "ResizeBilinearGrad": (np.ones([2, 3, 8, 2], np.float32), "images"),
    "ResizeNearestNeighborGrad": ("images", [2, 3]),
    "ScaleAndTranslate": ("images", [3, 8], [0.75, 2.0], [0.0, 0.0]),
    "CropAndResize": ("images", _BOXES, [1], [2, 3]),
    "ImageProjectiveTransformV2": (
        *("images", [[1.0, 0, 1, 0, 1, -1, 0, 0]], [4, 4], {"interpolation": "NEAREST"}),
    ),
    "RGBToHSV HSVToRGB": ("positive",),
    "AdjustHue AdjustSaturation AdjustContrastv2": ("positive", 0.25),
}
RECIPES = {op: recipe for ops, recipe in RECIPES.items() for op in ops.split()}
_SHAPES = {
    **dict.fromkeys("xyz", (2, 3, 3)),
    "scalar": (),
    "other_scalar": (),
    "row": (3,),
    "vector": (12,),
    "matrix": (3, 3),
    "images": (2, 4, 4, 2),
    "deep": (4, 1, 2, 4),
    "volumes": (1, 2, 4, 4, 2),
    "filter": (2, 2, 2, 2),
    "filter_3d": (2, 2, 2, 2, 2),
    "element": (2, 2, 2),
}


def values(dtype, seed):
    """Integers come from the whole range of their type, from its ends, and from around zero."""
    random, dtype = np.random.RandomState(seed), np.dtype(dtype)

    def draw(shape):
        if dtype.kind == "b":
            return random.random_sample(shape) < 0.5
        if dtype.kind not in "iu":
            real, imaginary = random.uniform(-2, 2, (2, *shape))
            return real + 1j * imaginary if dtype.kind == "c" else real
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        few = np.array([0, 1, 2, 7, high, high - 1, high // 2 + 1, low + 1, low // 99], dtype)
        anywhere = random.randint(low, high, shape, dtype)
        return np.where(random.random_sample(shape) < 0.5, random.choice(few, shape), anywhere)

    found = {name: draw(shape) for name, shape in _SHAPES.items()}
    found["divisor"] = np.where(found["y"] == 0, 3, found["y"]) if dtype.kind != "b" else found["y"]
    found["positive"] = found["x"] if dtype.kind in "iub" else random.uniform(0.1, 1, (2, 3, 3))
    found["small"], found["shifts"] = (random.randint(0, n, (2, 3, 3)) for n in (4, 70))
    found |= {"large": found["small"] + 2, "start": 2, "limit": 9, "bounds": [0, 3]}
    found["order"], found["sizes"] = [2, 0, 1], [2, 3]
    found["definite"] = [[4, 1, 0], [1, 3, 1], [0, 1, 2]]
    found["sorted"] = np.sort(draw((3, 5)))
    return {name: np.asarray(value).astype(dtype) for name, value in found.items()}


@functools.cache
def _kernels(op):
    found = kernels.get_registered_kernels_for_op(op).kernel
    return [each.constraint for each in found if each.device_type == "CPU" and not each.label]


def _has_kernel(node):
    def fits(limit):
        return node.node_def.attr[limit.name].type in limit.allowed_values.list.type

    return any(all(map(fits, limits)) for limits in _kernels(node.type))


def recipe_of(op):
    """None for an op that needs a line in `RECIPES` and has none."""
    if op in RECIPES:
        if RECIPES[op] is None:
            return None
        *inputs, last = RECIPES[op]
        return (inputs, last) if isinstance(last, dict) else ([*inputs, last], {})
    definition = op_def_registry.get(op)
    inputs = definition.input_arg if definition else ()
    given = {name for each in inputs for name in (each.type_attr, each.number_attr)}
    if not 0 < len(inputs) <= 3 or len(given - {""}) > 1 + bool(inputs[0].number_attr):
        return None
    lacks = {each.name for each in definition.attr if not each.HasField("default_value")} - given
    if lacks or definition.is_stateful or any(x.is_ref or not x.type_attr for x in inputs):
        return None
    return [["x", "y"] if each.number_attr else "xyz"[i] for i, each in enumerate(inputs)], {}


def results_of(op, tensors):
    """Those of a node on `tensors`, which are like `values`. Empty if it has no CPU kernel."""
    (inputs, attrs), dtype = recipe_of(op), tensors["x"].dtype
    types = {"type": dtype, "real type": dtype.real_dtype}
    types["complex type"] = tf.complex128 if dtype == tf.float64 else tf.complex64

    def given(each):
        if isinstance(each, list) and isinstance(each[0], str):
            return list(map(given, each))
        return tensors[each] if isinstance(each, str) else each

    names = [each.name for each in op_def_registry.get(op).input_arg]
    attrs = {k: types.get(v, v) if isinstance(v, str) else v for k, v in attrs.items()}
    inputs = dict(zip(names, map(given, inputs), strict=True))
    try:
        results = getattr(tf.raw_ops, op)(**inputs, **attrs, name=op)
    except TypeError:
        return []
    results = tf.nest.flatten(results)
    return results[: _DEFINED.get(op)] if _has_kernel(results[0].op) else []


# The other results of these are left unspecified.
_DEFINED = {"Svd": 1, "SelfAdjointEigV2": 1, "FusedBatchNormV3": 1}
