"""Learning rates that depend on the global step."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from torchtfutil.compat.ops import tf_scopes, types
from torchtfutil.compat.ops.arithmetic import (
    ceil,
    cos,
    equal,
    exp,
    floor,
    log,
    minimum,
    negative,
    power,
    where_v2,
)
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.program_names import offer
from torchtfutil.compat.trace import Tensor, convert, convert_alike

_train = functools.partial(offer, "tensorflow.train tensorflow.python.training.learning_rate_decay")


def _schedule(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The formula gets each number as a tensor of the rate's type, and no `name`."""
    signature, title = inspect.signature(formula), formula.__name__.title().replace("_", "")
    last = inspect.Parameter("name", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
    signature = signature.replace(parameters=[*signature.parameters.values(), last])

    @functools.wraps(formula)
    def schedule(*args: Any, **kwargs: Any) -> Tensor:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        given, name = call.arguments, call.arguments.pop("name")
        if given["global_step"] is None:
            raise ValueError(f"global_step is required for {formula.__name__}.")
        dtype = convert(given["learning_rate"]).dtype
        with tf_scopes.name_scope(name, title) as scope:
            numbers = given.keys() - {"staircase", "cycle"}
            given = {k: types.cast(v, dtype) if k in numbers else v for k, v in given.items()}
            return types.identity(formula(**given), scope)

    schedule.__signature__ = signature  # type: ignore[attr-defined]
    return _train()(entry_point(schedule))


def _periods(step: Tensor, length: Tensor, staircase: bool) -> Tensor:
    return floor(step / length) if staircase else step / length


def _half_cosine(fraction: Tensor) -> Tensor:
    """Falls from 1 to 0 as the fraction goes from 0 to 1."""
    return (cos(fraction * math.pi) + 1.0) * 0.5


@_schedule
def exponential_decay(
    learning_rate: Any, global_step: Any, decay_steps: Any, decay_rate: Any, staircase: bool = False
) -> Tensor:
    return learning_rate * power(decay_rate, _periods(global_step, decay_steps, staircase))


@_schedule
def natural_exp_decay(
    learning_rate: Any, global_step: Any, decay_steps: Any, decay_rate: Any, staircase: bool = False
) -> Tensor:
    return learning_rate * exp(negative(decay_rate) * _periods(global_step, decay_steps, staircase))


@_schedule
def inverse_time_decay(
    learning_rate: Any, global_step: Any, decay_steps: Any, decay_rate: Any, staircase: bool = False
) -> Tensor:
    return learning_rate / (decay_rate * _periods(global_step, decay_steps, staircase) + 1.0)


@_schedule
def polynomial_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    end_learning_rate: Any = 0.0001,
    power: Any = 1.0,
    cycle: bool = False,
) -> Tensor:
    if cycle:
        decay_steps *= where_v2(equal(global_step, 0), 1.0, ceil(global_step / decay_steps))
    left = 1.0 - minimum(global_step, decay_steps) / decay_steps
    return (learning_rate - end_learning_rate) * left**power + end_learning_rate


@_schedule
def cosine_decay(
    learning_rate: Any, global_step: Any, decay_steps: Any, alpha: Any = 0.0
) -> Tensor:
    wave = _half_cosine(minimum(global_step, decay_steps) / decay_steps)
    return learning_rate * ((1.0 - alpha) * wave + alpha)


@_schedule
def cosine_decay_restarts(
    learning_rate: Any,
    global_step: Any,
    first_decay_steps: Any,
    t_mul: Any = 2.0,
    m_mul: Any = 1.0,
    alpha: Any = 0.0,
) -> Tensor:
    # The periods' lengths are a geometric series, whose sum has a special case for the ratio 1.
    time, are_even = global_step / first_decay_steps, equal(t_mul, 1.0)
    restarts = floor(where_v2(are_even, time, log(1.0 - time * (1.0 - t_mul)) / log(t_mul)))
    length = t_mul**restarts
    start = where_v2(are_even, restarts, (1.0 - length) / (1.0 - t_mul))
    wave = m_mul**restarts * _half_cosine((time - start) / length)
    return learning_rate * ((1.0 - alpha) * wave + alpha)


@_schedule
def linear_cosine_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    num_periods: Any = 0.5,
    alpha: Any = 0.0,
    beta: Any = 0.001,
) -> Tensor:
    step = minimum(global_step, decay_steps)
    wave = _half_cosine(num_periods * 2.0 * (step / decay_steps))
    return learning_rate * ((alpha + (decay_steps - step) / decay_steps) * wave + beta)


@offer("tensorflow.train", "piecewise_constant_decay")
@_train()
@entry_point
def piecewise_constant(x: Any, boundaries: Any, values: Any, name: str | None = None) -> Tensor:
    """A boundary itself still has the value before it."""
    if len(boundaries) != len(values) - 1:
        raise ValueError("piecewise_constant needs one more value than it has boundaries.")
    with tf_scopes.name_scope(name, "PiecewiseConstant"):
        x, (result, *later) = convert(x), convert_alike(*values)
        for boundary, value in zip(boundaries, later, strict=True):
            result = where_v2(x > types.cast(boundary, x.dtype), value, result)
        return types.identity(result)
