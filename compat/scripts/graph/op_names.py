"""TensorFlow's names for the results of its plain ops, by which programs fetch and feed them.

The op takes one name, however many nodes compute it here. Those nodes cannot be found by name, and
take none of the names that later ops would get. So `transpose:0` is never a step of a convolution.
"""

import functools
import inspect
import itertools
import re
import sys
from collections.abc import Callable
from typing import Any

from torch import fx

from torchtfutil.base.names import join_path
from torchtfutil.compat.ir.op_types import type_for
from torchtfutil.compat.ops import types
from torchtfutil.compat.ops.registry import MEMBERS, member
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
    "unique": "Unique",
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
    "nn.batch_normalization": "batchnorm/add_1",
    "nn.embedding_lookup": "embedding_lookup/Identity",
    "nn.softmax_cross_entropy_with_logits_v2": "softmax_cross_entropy_with_logits/Reshape_2",
    "image.convert_image_dtype": "convert_image",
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
    "convert_image": "Cast",
    **dict.fromkeys(("ToFloat", "ToInt32", "ToInt64"), "Cast"),
    **dict.fromkeys(("random_normal", "random_uniform", "truncated_normal"), "Add"),
    **dict.fromkeys(("zeros", "ones", "ones_like"), "Fill"),
}
_MAY_PASS_ON = ("Cast", "ToFloat", "ToInt32", "ToInt64", "AddN")  # their operand, with its name
# What these make is inside a name scope of their own.
_SCOPES = {"cond": "cond", "case": "case", "while_loop": "while", "map_fn": "map", "scan": "scan"}
# The files whose other functions only compute. One that takes several steps gets its own name.
_PLAIN_FILES = (
    *("activations", "arithmetic", "arrangement", "colours", "connections", "convolution"),
    *("creation", "cross_entropy", "decompositions", "elementwise", "gathers", "linalg"),
    *("normalization", "permutations", "pictures", "reductions", "resizes", "segments"),
    *("random_draws", "similarity", "spectral", "subscripts", "warps", "windows"),
)
Call = Callable[[Any, Any], Any]  # from positional and keyword arguments


@functools.cache
def _rules() -> dict[Any, Callable[..., Any]]:
    names = {x: x.rpartition(".")[2] for x in f"{_CAPITALIZED} {_AS_IT_IS}".split()}
    names |= {x: names[x].title().replace("_", "") for x in _CAPITALIZED.split()}
    names |= {"log1p": "Log1p", "batch_to_space_nd": "BatchToSpaceND", **_OTHERS}
    rules: dict[Any, Callable[..., Any]] = {
        function: functools.partial(_as_one_op, key.rpartition(".")[2], is_known=False)
        for key, function in MEMBERS.items()
        if inspect.isfunction(function) and function.__module__.rpartition(".")[2] in _PLAIN_FILES
    }
    rules |= {member(x): functools.partial(_as_one_op, name) for x, name in names.items()}
    return rules | {member(x): functools.partial(_in_scope, name) for x, name in _SCOPES.items()}


def naming(function: Any, operator: str = "") -> Callable[[Call, Any, Any], Any]:
    """What makes a call of `function`, and names its results. A layer names its own."""
    default = _OPERATORS.get(operator.strip("_"))
    rule = functools.partial(_as_one_op, default) if default else _rules().get(function)
    if rule is None:
        return lambda call, args, kwargs: call(args, kwargs)
    return functools.partial(rule, function)


@functools.cache
def _place_of_name(function: Any) -> int:
    listed = inspect.signature(function).parameters.values()
    parameters = [each.name for each in listed if each.kind == each.POSITIONAL_OR_KEYWORD]
    return parameters.index("name") if "name" in parameters else sys.maxsize


def _given_name(function: Any, args: Any, kwargs: Any) -> Any:
    return kwargs.get("name", next(iter(args[_place_of_name(function) :]), None))


def _in_scope(default: str, function: Any, call: Call, args: Any, kwargs: Any) -> Any:
    with tracer.current().scopes.name_scope(_given_name(function, args, kwargs) or default):
        unnamed = [None if i == _place_of_name(function) else x for i, x in enumerate(args)]
        return call(unnamed, {key: x for key, x in kwargs.items() if key != "name"})


def _as_one_op(
    default: str, function: Any, call: Call, args: Any, kwargs: Any, is_known: bool = True
) -> Any:
    """Unless `default` is known to be TensorFlow's, a single step keeps the name that it has."""
    trace: Any = tracer.current()
    given = _given_name(function, args, kwargs)
    newest = next(iter(reversed(trace.block.graph.nodes)))
    with trace.hidden():
        result = call(args, kwargs)
        results = list(result) if isinstance(result, list | tuple) else [result]
        if not results or not all(isinstance(y, Tensor) for y in results):
            return result
        is_operand = any(_is_older(y, newest) for y in results)
        if is_operand and default in _MAY_PASS_ON and not (given and default == "AddN"):
            return result
        if not is_known:
            if is_operand or any(y.node is None for y in results):
                return result
            default = _only_step(results, newest) or default
        kind = _TYPES.get(default) or type_for(re.sub(r".*/|_\d+$", "", default))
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


def _only_step(results: list[Tensor], newest: fx.Node) -> str:
    """The name of the one op that has made these, if there was no other."""
    made = itertools.takewhile(lambda node: node is not newest, reversed(newest.graph.nodes))
    if any("dtype" in x.meta and all(x is not y.node for y in results) for x in made):
        return ""
    return results[0].name.rpartition("/")[2].partition(":")[0]


def _is_older(y: Tensor, newest: fx.Node) -> bool:
    if isinstance(y, Variable) or y.is_imported:
        return True
    return y.node is not None and (y.node.graph is not newest.graph or y.node <= newest)


def _unnamed(y: Tensor) -> Tensor:
    """A size or a constant may be an operand too, which keeps its name."""
    result = Tensor(y.static_shape, y.dtype, constant=y.constant, sizes=y.sizes)
    return result.op if isinstance(y, Operation) else result
