"""Which ops and attributes are supported. Any other attribute could change a result unnoticed."""

import re
from collections.abc import Iterable
from typing import Any

from torchtfutil.base.errors import counted, listing

# Importing these files registers their ops.
from torchtfutil.compat.graphs import (  # noqa: F401
    array_ops,
    audio_ops,
    axis_ops,
    cell_ops,
    decoding_ops,
    diagonal_ops,
    example_ops,
    filtered_resize,
    gradient_ops,
    image_ops,
    index_ops,
    list_ops,
    numeric_ops,
    picture_ops,
    quantization_ops,
    string_ops,
    stylegan_ops,
)
from torchtfutil.compat.graphs.nodes import (
    EXITS,
    MERGES,
    RESOURCE_ASSIGNMENTS,
    SWITCHES,
    VARIABLES,
    Node,
)
from torchtfutil.compat.ops.registry import CONVERTERS

#: The ops that give a graph its structure, which `frames` handles itself.
STRUCTURAL = (
    *(*VARIABLES, *SWITCHES, *MERGES, *EXITS),
    *("Const", "Placeholder", "PlaceholderWithDefault", "NoOp"),
)
_OUTSIDE = re.compile(r"PyFunc|File|Save|Restore|Reader|Summary")

# The attributes that no converter reads. These repeat the number and the types of the inputs.
_OF_INPUTS = (
    "N R S T U TI Ta Tb Tk SrcT Index Taxis Tblock_shape Tcrops Tdim Tidx Tindex Tindices Tlen "
    "Tmultiples Tnumsegments Tpaddings Tparams Tperm Tshape Tshift Tlabels Tsegmentids shape_type"
)
# These choose among kernels that agree. Random numbers come from torch, whatever the seeds.
_HINTS = "use_cudnn_on_gpu use_locking validate_indices grad_a grad_b grad_x grad_y seed seed2"
_ALWAYS_HARMLESS = frozenset(f"{_OF_INPUTS} {_HINTS}".split())
# By attribute, the ops in which it follows from the inputs, is read outside the converter, or
# matters only in cases that are refused.
_HARMLESS = {
    "Tout": "Real Imag Angle Complex ComplexAbs RandomUniformInt",
    "Tcomplex": "FFT FFT2D IFFT IFFT2D RFFT RFFT2D IRFFT IRFFT2D FFT3D IFFT3D RFFT3D IRFFT3D",
    "Treal": "RFFT RFFT2D RFFT3D IRFFT IRFFT2D IRFFT3D",
    "compute_v": "SelfAdjointEigV2",
    "TInput": "MaxPool3DGrad",
    **dict.fromkeys(("a_is_sparse", "b_is_sparse"), "SparseMatMul"),
    **dict.fromkeys(("ksize", "strides", "padding", "Targmax"), "MaxPoolGradWithArgmax"),
    "OUT_TYPE": "DecodeCSV",
    **dict.fromkeys(("Tdense", "sparse_types"), "ParseExample ParseExampleV2 ParseSingleExample"),
    **dict.fromkeys(("num_sparse", "ragged_value_types", "ragged_split_types"), "ParseExampleV2"),
    "sparse_keys": "ParseSingleExample",
    "index_type": "Fill",
    "message": "PreventGradient",
    "num_split": "SplitV",
    "sparse_gradient": " ".join(op for op in CONVERTERS if op.startswith("SparseSegment")),
    "summarize": "Assert",
    "validate_shape": "Assign AssignVariableOp",
    "value": "Const",
    "shape": "AccumulateNV2 ParallelConcat Placeholder PlaceholderWithDefault "
    + " ".join(VARIABLES),
    "dtype": (
        "ImageProjectiveTransform ImageProjectiveTransformV2 ImageProjectiveTransformV3 "
        "Const Placeholder PlaceholderWithDefault ReadVariableOp ResourceGather RandomPoisson "
        "TensorArrayReadV3 TensorArrayGatherV3 TensorArrayConcatV3 "
        f"IsVariableInitialized {' '.join(VARIABLES + RESOURCE_ASSIGNMENTS)}"
    ),
    "element_dtype": " ".join(op for op in CONVERTERS if op.startswith("TensorList")),
    "num_elements": "TensorListStack",
    **dict.fromkeys(("frame_name", "is_constant", "parallel_iterations"), "Enter RefEnter"),
    **dict.fromkeys(
        ("clear_after_read", "identical_element_shapes", "tensor_array_name"), "TensorArrayV3"
    ),
    **dict.fromkeys(
        ("container", "shared_name", "debug_name", "allowed_devices"), " ".join(VARIABLES)
    ),
}
# Only the default is supported, in these spellings.
_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "bad_indices_policy": ("", "DEFAULT", "ERROR"),
}


def is_supported(op: str) -> bool:
    return op in CONVERTERS or op in STRUCTURAL


def is_refused(node: Node) -> bool:
    return not is_supported(node.op) or bool(unread(node))


def complaint(needed: Iterable[Node], title: str) -> str:
    """The sentences that list the nodes which are refused. Empty if there are none."""
    names: dict[str, list[str]] = {}
    for node in filter(is_refused, needed):
        kind = node.op
        if is_supported(node.op):
            given = listing(f"{name}={node.attr(name)!r:.40}" for name in unread(node))
            kind += f" with the attribute {given}"
        names.setdefault(kind, []).append(node.name)
    if not names:
        return ""
    places = "; ".join(f"{op} ({listing(each, 3)})" for op, each in list(names.items())[:100])
    is_outside = any(map(_OUTSIDE.search, names))
    note = " A graph never gets to read or write a file or call Python." * is_outside
    return (
        f"{title} needs {counted(len(names), 'op')} that {'is' if len(names) == 1 else 'are'} not "
        f"supported: {places}.{note}"
    )


def unread(node: Node) -> list[str]:
    """The node's attributes that would be ignored, though they may matter."""
    read = CONVERTERS[node.op].defaults if node.op in CONVERTERS else ()
    return sorted(name for name in node.attrs if name not in read and not _is_harmless(node, name))


def _is_harmless(node: Node, name: str) -> bool:
    """A name with an underscore is a note of TensorFlow's runtime, and no part of the op."""
    if name.startswith("_") or name in _ALWAYS_HARMLESS:
        return True
    return node.op in _HARMLESS.get(name, "").split() or node.attr(name) in _DEFAULTS.get(name, ())
