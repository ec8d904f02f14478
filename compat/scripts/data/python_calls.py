"""`tf.py_func`: a program's own Python function as an operation."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.scripts.graph import gradient_overrides, tf_errors
from torchtfutil.compat.scripts.graph.array_values import from_array, to_array
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.graph.host_calls import host_operation, host_tensors
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.trace import convert, tracer

_ERRORS = (
    (ValueError | TypeError, tf_errors.InvalidArgumentError),
    (StopIteration, tf_errors.OutOfRangeError),
    (MemoryError, tf_errors.ResourceExhaustedError),
    (NotImplementedError, tf_errors.UnimplementedError),
    (Exception, tf_errors.UnknownError),
)


def as_op_error(error: Exception) -> tf_errors.OpError:
    """What a run raises when the program's own function or generator has raised `error`."""
    kind = next(kind for cause, kind in _ERRORS if isinstance(error, cause))
    return kind.of(f"{type(error).__name__}: {error}")


def _checked(returned: Any, wanted: list[dtypes.DType], label: str) -> list[Any]:
    """Nothing is cast, as in TensorFlow: a Python float is a float64."""
    is_several = isinstance(returned, list | tuple)
    values = [] if returned is None else list(returned) if is_several else [returned]
    if len(values) != len(wanted):
        raise ValueError(f"{label} returns {len(values)} values, but Tout lists {len(wanted)}")
    for index, (value, dtype) in enumerate(zip(values, wanted, strict=True)):
        found = dtypes.string if isinstance(value, bytes) else np.asarray(value).dtype
        if dtype != found:
            raise TypeError(f"value {index} of {label} is {found.name}, but Tout has {dtype.name}")
    return values


@program()
@entry_point
def py_func(
    func: Callable[..., Any], inp: Any, Tout: Any, stateful: bool = True, name: str | None = None
) -> Any:
    """It is called in each run that needs it, even if it is not `stateful`."""
    if not callable(func):
        raise ValueError(f"tf.py_func needs a function, not a {type(func).__name__}.")
    if not isinstance(inp, list | tuple):
        raise TypeError(f"The inputs of tf.py_func must be a list, not {inp!r:.80}.")
    is_several, inputs = isinstance(Tout, list | tuple), [convert(each) for each in inp]
    given = [x.dtype for x in inputs]
    wanted = [dtypes.as_dtype(each) for each in (Tout if is_several else [Tout])]
    label = getattr(func, "__name__", "the function")

    def call(state: SessionState, *values: Any) -> tuple[Any, ...]:
        arrays = [to_array(*pair)[()] for pair in zip(values, given, strict=True)]
        try:
            pairs = zip(_checked(func(*arrays), wanted, label), wanted, strict=True)
            # A copy, since the function may fill the same array at its next call.
            return tuple(from_array(value, dtype, state.device).clone() for value, dtype in pairs)
        except Exception as error:
            raise as_op_error(error) from error

    op = "PyFunc" if stateful else "PyFuncStateless"
    if not wanted:
        return host_operation(op, call, *inputs, name=name)
    trace: Any = tracer.current()
    gradient, kinds = trace.overrides.get(op), [(None, each) for each in wanted]
    with trace.changed(overrides={}):
        outputs = host_tensors(op, call, *inputs, results=kinds, name=name)
        if gradient is not None:
            outputs = gradient_overrides.applied(gradient, inputs, outputs)
    return outputs if is_several else outputs[0]


@program()
def numpy_function(func: Callable[..., Any], inp: Any, Tout: Any, name: str | None = None) -> Any:
    return py_func(func, inp, Tout, name=name)
