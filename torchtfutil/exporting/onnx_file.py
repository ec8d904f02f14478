"""Converting to ONNX, and running the result in ONNX Runtime."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchtfutil.base.errors import Error

OPSET = 18
_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph
_DRAWS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def require_packages() -> None:
    for name in ("onnx", "onnxscript", "onnxruntime"):
        if importlib.util.find_spec(name) is None:
            raise Error(f"The onnx format needs {name}. Install torchtfutil with its `onnx` extra.")


def convert(program: torch.export.ExportedProgram, inputs: list[str], outputs: list[str]) -> bytes:
    if sum(each.nbytes for each in program.state_dict.values()) > _MAX_BYTES:
        raise Error("An ONNX file holds at most 2 GB. Export it as pt2, or a part of it at a time.")
    from onnxscript import optimizer

    _respell_conv3d(program.graph_module)
    # The full optimizer treats an epsilon of 1e-8 as zero, so only some of its passes run.
    options: Any = {"opset_version": OPSET, "optimize": False, "dynamo": True, "verbose": False}
    result = torch.onnx.export(program, input_names=inputs, output_names=outputs, **options)
    assert result is not None
    optimizer.inline(result.model)
    optimizer.fold_constants(result.model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(result.model)
    model = result.model_proto
    graph = model.graph
    for node in graph.node:  # stack traces, with paths of the user's machine
        del node.metadata_props[:]
    leading = [x.type.tensor_type.shape.dim[:1] for x in graph.input]
    batch = {dim.dim_param for dims in leading for dim in dims if dim.dim_param}
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in batch:
                dim.dim_param = "batch"
    return model.SerializeToString()


def _respell_conv3d(module: torch.fx.GraphModule) -> None:
    """Avoids conv3d, for which onnxscript makes up a bias of the wrong shape if it has none."""
    aten = torch.ops.aten
    for node in module.graph.find_nodes(op="call_function", target=aten.conv3d.default):
        defaults: Any = (None, None, None, [1] * 3, [0] * 3, [1] * 3, 1)
        filled = [*node.args, *defaults[len(node.args) :]]
        node.target, node.args = aten.convolution.default, (*filled[:6], False, [0] * 3, filled[6])
    module.recompile()


class _DrawRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.draws: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.randn, torch.rand, torch.randn_like, torch.rand_like):
            self.draws.append(result.clone())
        return result


def runner(stored: bytes, module: torch.nn.Module) -> Callable[..., Any]:
    """ONNX Runtime has a generator of its own, so it is fed the numbers that `module` draws."""
    import onnx

    model = onnx.load_from_string(stored)
    onnx.checker.check_model(model)
    graph, session = model.graph, _session(stored)  # the file must load as it is
    names = [x.name for x in graph.input]
    drawing = [node for node in graph.node if node.op_type in _DRAWS]
    for index, node in enumerate(drawing):
        kind = next((a.i for a in node.attribute if a.name == "dtype"), onnx.TensorProto.FLOAT)
        names.append(f"torchtfutil_draw_{index}")
        graph.input.append(onnx.helper.make_tensor_value_info(names[-1], kind, None))
        node.CopyFrom(onnx.helper.make_node("Identity", names[-1:], list(node.output)))
    session = _session(model.SerializeToString()) if drawing else session

    def run(*inputs: torch.Tensor) -> Any:
        with _DrawRecorder() as recorder:
            if drawing:
                module(*inputs)
        if len(recorder.draws) != len(drawing):
            raise ValueError("its random draws cannot be matched with ONNX's, to check the result")
        arrays = [x.numpy() for x in (*inputs, *recorder.draws)]
        return session.run(None, dict(zip(names, arrays, strict=True)))

    return run


def _session(stored: bytes) -> Any:
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.enable_cpu_mem_arena = False  # or the largest call's memory would stay taken
    return onnxruntime.InferenceSession(stored, options, ["CPUExecutionProvider"])
