"""Assertions, and TensorFlow's printing and logging, which do nothing here."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.kernels import control_kernels
from torchtfutil.compat.ops import arithmetic, branches, elementwise, reductions, types
from torchtfutil.compat.ops.registry import either, ending_in, provide, tf
from torchtfutil.compat.trace import Tensor, convert, convert_alike, emit, emit_like, tracer
from torchtfutil.compat.trace.conversion import as_int, as_ints

_register = partial(provide, "tensorflow tensorflow.debugging")


class _Report(NamedTuple):
    """The parameters that assertions end with."""

    data: Any = None
    summarize: Any = None
    message: Any = None
    name: str | None = None


def _holds(condition: Tensor, claim: str, report: _Report) -> Tensor:
    """An operation that fails unless `condition` is true throughout."""
    notes = [each for each in (report.message, *(report.data or ())) if isinstance(each, str)]
    text = " ".join([f"the assertion {claim} does not hold.", *notes])[:500]
    args = (control_kernels.require, reductions.reduce_all(condition), text)
    return emit("Assert", *args, shape=(), dtype=dtypes.bool_, name=report.name).op


@_register("Assert")
def assert_true(
    condition: Any, data: Any, summarize: Any = None, name: str | None = None
) -> Tensor:
    return _holds(convert(condition, dtypes.bool_), "tf.Assert", _Report(data, name=name))


def _register_comparison(of_two: str, of_one: str | None, symbol: str, compare: Any) -> None:
    @_register(f"assert_{of_two}")
    @ending_in(_Report)
    def against_other(x: Any, y: Any, report: _Report) -> Tensor:
        return _holds(compare(x, y), f"x {symbol} y", report)

    @ending_in(_Report)
    def against_zero(x: Any, report: _Report) -> Tensor:
        return _holds(compare(convert(x), 0), f"x {symbol} 0", report)

    if of_one:
        _register(f"assert_{of_one}")(against_zero)


_register_comparison("equal", None, "==", arithmetic.equal)
_register_comparison("none_equal", None, "!=", arithmetic.not_equal)
_register_comparison("less", "negative", "<", arithmetic.less)
_register_comparison("less_equal", "non_positive", "<=", arithmetic.less_equal)
_register_comparison("greater", "positive", ">", arithmetic.greater)
_register_comparison("greater_equal", "non_negative", ">=", arithmetic.greater_equal)


@_register("assert_near")
@ending_in(_Report)
def assert_near(x: Any, y: Any, rtol: Any = None, atol: Any = None, *, report: _Report) -> Tensor:
    x, y = convert_alike(x, y)
    default = 10 * float(np.finfo(x.dtype.name).eps)
    rtol, atol = (default if each is None else each for each in (rtol, atol))
    near = arithmetic.less(arithmetic.absolute(x - y), arithmetic.absolute(y) * rtol + atol)
    return _holds(near, "x is near y", report)


def _rank_check(x: Any, fits: Callable[[int], bool], report: _Report) -> Tensor:
    """Ranks are known while tracing, so this fails at once or never."""
    x = convert(x)
    if not fits(x.rank):
        raise ValueError(f"a tensor of shape {x.shape} has the wrong rank. {report.message or ''}")
    return branches.no_op()


@_register("assert_rank")
@ending_in(_Report)
def assert_rank(x: Any, rank: Any, report: _Report) -> Tensor:
    return _rank_check(x, lambda actual: actual == as_int(rank), report)


@_register("assert_rank_at_least")
@ending_in(_Report)
def assert_rank_at_least(x: Any, rank: Any, report: _Report) -> Tensor:
    return _rank_check(x, lambda actual: actual >= as_int(rank), report)


@_register("assert_rank_in")
@ending_in(_Report)
def assert_rank_in(x: Any, ranks: Any, report: _Report) -> Tensor:
    return _rank_check(x, lambda actual: actual in as_ints(ranks), report)


@_register("assert_type")
def assert_type(tensor: Any, tf_type: Any, message: Any = None, name: str | None = None) -> Tensor:
    convert(convert(tensor), tf_type)
    return branches.no_op()


def _after(check: Tensor, x: Tensor, name: str | None) -> Tensor:
    return types.identity_after([tracer.current().node_of(check)], x, name)


@_register("check_numerics")
def check_numerics(tensor: Any, message: Any, name: str | None = None) -> Tensor:
    x = convert(tensor)
    check = _holds(elementwise.is_finite(x), "x is finite", _Report(message=message))
    return _after(check, x, name)


@tf("verify_tensor_all_finite", "debugging.assert_all_finite")
def assert_all_finite(
    t: Any = None, msg: Any = None, name: str | None = None, x: Any = None, message: Any = None
) -> Tensor:
    return check_numerics(either(x, t), either(message, msg), name)


@tf("ensure_shape")
def ensure_shape(x: Any, shape: Any, name: str | None = None) -> Tensor:
    x, wanted = convert(x), shapes.as_shape(shape)
    dims = shapes.merge(x.static_shape, wanted)
    y = emit_like("EnsureShape", control_kernels.require_shape, x, wanted, shape=dims, name=name)
    if y.node is not None:  # a check that can fail must run even if its value goes unused
        y.node.meta["stateful"] = dims != x.static_shape
    return y


# Stored source is untrusted, so these write nothing to the terminal or the logs.


@tf("Print")
def print_and_pass(
    input_: Any,
    data: Any,
    message: Any = None,
    first_n: Any = None,
    summarize: Any = None,
    name: str | None = None,
) -> Tensor:
    return _after(branches.group([x for x in data if isinstance(x, Tensor)]), convert(input_), name)


@tf("print")
def silent_operation(*inputs: Any, **options: Any) -> Tensor:
    return branches.group([x for x in inputs if isinstance(x, Tensor)])


_LEVELS = {"DEBUG": 10, "INFO": 20, "WARN": 30, "ERROR": 40, "FATAL": 50}
for _name, _level in _LEVELS.items():
    tf(f"logging.{_name}")(_level)


@tf(*(f"logging.{name.lower()}" for name in (*_LEVELS, "warning", "log", "set_verbosity")))
def silent_log(*args: Any, **kwargs: Any) -> None:
    pass
