"""TensorFlow's names for the results of its plain ops, by which programs fetch and feed them.

The op takes one name, however many nodes compute it here. Those nodes cannot be found by name, and
take none of the names that later ops would get. So `transpose:0` is never a step of a convolution.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import fx

from torchtfutil.base.names import join_path
from torchtfutil.compat.ir.op_types import type_for
from torchtfutil.compat.ops import types
from torchtfutil.compat.ops.registry import MEMBERS
from torchtfutil.compat.scripts.graph import gradient_overrides
from torchtfutil.compat.trace import Operation, Tensor, Variable, tracer

# The op's default name is the function's, in capitals.
_CAPITALIZED = (
    "abs acos add add_n asin assign assign_add assign_sub atan atan2 batch_to_space_nd "
    "broadcast_to cast ceil check_numerics cos cosh cumprod cumsum equal erf exp expand_dims expm1 "
    "fill floor gather_nd greater greater_equal identity is_finite is_inf is_nan less less_equal "
    "log log1p logical_and logical_not logical_or maximum minimum no_op not_equal pad "
    "placeholder_with_default pow rank reciprocal reshape rint roll round rsqrt scatter_add "
    "scatter_nd scatter_sub scatter_update shape sigmoid sign sin sinh size slice sqrt square "
    "squared_difference squeeze stop_gradient strided_slice tan tanh tile depth_to_space "
    "space_to_depth nn.avg_pool nn.bias_add nn.elu nn.leaky_relu nn.log_softmax nn.max_pool "
    "nn.relu nn.relu6 nn.selu nn.softmax nn.softplus nn.softsign image.resize_bilinear "
    "image.resize_bicubic image.resize_nearest_neighbor image.resize_area"
)
# It is the function's own.
_AS_IT_IS = (
    "clip_by_value concat div floordiv one_hot ones ones_like random_normal random_uniform range "
    "split stack transpose truediv truncated_normal unstack zeros zeros_like nn.conv2d_transpose "
    "nn.l2_normalize"
)
# What follows a slash is the name of the last op in the function's name scope.
_OTHERS = {
    "argmax": "ArgMax",
    "argmin": "ArgMin",
    "gather": "GatherV2",
    "group": "group_deps",
    "matmul": "MatMul",
    "mod": "FloorMod",
    "multiply": "Mul",
    "negative": "Neg",
    "reverse": "ReverseV2",
    "subtract": "Sub",
    "to_float": "ToFloat",
    "to_int32": "ToInt32",
    "to_int64": "ToInt64",
    "where": "Select",
    "where_v2": "SelectV2",
    **{f"reduce_{x}": x.title() for x in ("all", "any", "max", "mean", "min", "prod", "sum")},
    "nn.conv1d": "conv1d/Squeeze",
    "nn.conv2d": "Conv2D",
    "nn.conv3d": "Conv3D",
    "nn.depthwise_conv2d": "depthwise",
    "nn.dropout": "dropout/mul_1",
    "nn.l2_loss": "L2Loss",
    "nn.lrn": "LRN",
    "nn.sigmoid_cross_entropy_with_logits": "logistic_loss",
    "nn.top_k": "TopKV2",
}
_OPERATORS = {
    **{x: x for x in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or")},
    **{f"r{x}": x for x in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or")},
    "lt": "Less",
    "le": "LessEqual",
    "gt": "Greater",
    "ge": "GreaterEqual",
    "neg": "Neg",
    "abs": "Abs",
    "invert": "LogicalNot",
    "matmul": "matmul",
    "getitem": "strided_slice",
}
# TensorFlow's type, where the name does not tell it.
_TYPES = {
    "group_deps": "NoOp",
    "logistic_loss": "Add",
    "split": "Split",
    "unstack": "Unpack",
    "conv1d/Squeeze": "Squeeze",
    "dropout/mul_1": "Mul",
    **dict.fromkeys(("ToFloat", "ToInt32", "ToInt64"), "Cast"),
    **dict.fromkeys(("random_normal", "random_uniform", "truncated_normal"), "Add"),
    **dict.fromkeys(("zeros", "ones", "ones_like"), "Fill"),
}
_MAY_PASS_ON = ("Cast", "ToFloat", "ToInt32", "ToInt64", "AddN")  # their operand, with its name


@functools.cache
def _defaults() -> dict[Any, str]:
    names = {x: x.rpartition(".")[2] for x in f"{_CAPITALIZED} {_AS_IT_IS}".split()}
    names |= {x: names[x].title().replace("_", "") for x in _CAPITALIZED.split()}
    names |= {"log1p": "Log1p", "batch_to_space_nd": "BatchToSpaceND", **_OTHERS}
    return {MEMBERS[key]: names[x] for x in names if (key := f"tensorflow.{x}") in MEMBERS}


def default_name(function: Any, operator: str = "") -> str:
    """Empty for a function that makes several of TensorFlow's ops, which keep their own names."""
    return _OPERATORS.get(operator.strip("_"), "") or _defaults().get(function, "")


@functools.cache
def _place_of_name(function: Any) -> int:
    listed = inspect.signature(function).parameters.values()
    parameters = [each.name for each in listed if each.kind == each.POSITIONAL_OR_KEYWORD]
    return parameters.index("name") if "name" in parameters else -1


def as_one_op(call: Callable[[], Any], default: str, function: Any, args: Any, kwargs: Any) -> Any:
    """The result of `call`, which calls `function` with these arguments."""
    trace: Any = tracer.current()
    place, kind = _place_of_name(function), _TYPES.get(default) or type_for(default)
    given = kwargs.get("name", args[place] if 0 <= place < len(args) else None)
    newest = next(iter(reversed(trace.block.graph.nodes)))
    with trace.hidden():
        result = call()
        results = list(result) if isinstance(result, list | tuple) else [result]
        if not results or not all(isinstance(y, Tensor) for y in results):
            return result
        is_operand = any(_is_older(y, newest) for y in results)
        if is_operand and default in _MAY_PASS_ON and not (given and default == "AddN"):
            return result
        results = [types.identity(y) if _is_older(y, newest) else y for y in results]
        if kind in trace.overrides:
            operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            results = gradient_overrides.applied(trace.overrides[kind], operands, results)
    results = [y if y.node else _unnamed(y) for y in results]
    first, _, last = default.partition("/")
    with trace.changed(overrides={}):
        trace.name_results(results, join_path(trace.unique_path(given or first), last), kind)
    if not isinstance(result, list | tuple):
        return results[0]
    return result._make(results) if hasattr(result, "_make") else type(result)(results)


def _is_older(y: Tensor, newest: fx.Node) -> bool:
    if isinstance(y, Variable) or y.is_imported:
        return True
    return y.node is not None and (y.node.graph is not newest.graph or y.node <= newest)


def _unnamed(y: Tensor) -> Tensor:
    """A size or a constant may be an operand too, which keeps its name."""
    result = Tensor(y.static_shape, y.dtype, value=y.value, sizes=y.sizes)
    return result.op if isinstance(y, Operation) else result
