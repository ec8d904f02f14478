"""A dataset is a node of the graph, whose value in a run is a `Stage`.

So its arguments can be tensors that are fed at initialization, and a function can return one.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torchtfutil.base.process_group import text_of_rank_0
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.scripts.data import elements
from torchtfutil.compat.scripts.data.dataset_functions import BoundFunction, TracedFunction
from torchtfutil.compat.scripts.data.stages import Seed, Stage
from torchtfutil.compat.scripts.graph.host_calls import host_operation
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.graph.tf_errors import InvalidArgumentError
from torchtfutil.compat.trace import Tensor, convert


class DatasetNode(elements.Structured):
    def __init__(self, specs: Any, handle: Tensor) -> None:
        self.element_spec, self._handle = specs, handle


@dataclass(frozen=True)
class Operand:
    """An argument whose value is `value(state, values of the inputs)` at initialization."""

    inputs: list[Any]
    value: Callable[[SessionState, Any], Any]


def tensors(given: Iterable[Tensor]) -> Operand:
    """Its value is an element. A constant is not copied, since it can be a whole training set."""
    given = list(given)

    def value(state: SessionState, values: Any) -> elements.Element:
        computed = iter(elements.owned(values))
        return tuple(next(computed) if x.constant is None else x.constant for x in given)

    return Operand([x for x in given if x.constant is None], value)


def setting(given: Any, what: str = "", least: int | None = None) -> Operand:
    """Its value is a Python number, list or bytes. `what` names one that must be whole."""
    is_count = isinstance(given, float) and given.is_integer()
    x = convert(int(given) if is_count else given)
    if what and not (x.dtype.is_integer or x.dtype is dtypes.bool_):
        raise TypeError(f"{what} must be a whole number, not {given!r:.80}.")
    source = tensors([x])

    def value(state: SessionState, values: Any) -> Any:
        number = source.value(state, values)[0].tolist()
        if least is not None and number < least:
            raise InvalidArgumentError.of(f"{what} must be at least {least}, but is {number}.")
        return number

    return Operand(source.inputs, value)


def seed_of(seed: Any, op: str) -> Operand:
    """TensorFlow's rule: the op's seed, or with only the graph's seed, the op's identity."""
    graph = default_graph()
    place = graph.trace.unique_path(f"{op}/seed")
    own = setting(place if seed is None else seed)
    common, is_fixed = graph.seed, seed is not None or graph.seed is not None

    def value(*given: Any) -> Seed:
        # A program that draws its seed has another on each rank, and the shares would overlap.
        return Seed(text_of_rank_0(place, f"{common} {own.value(*given)}"), is_fixed)

    return Operand(own.inputs, value)


def _operand(argument: Any) -> Operand:
    if isinstance(argument, Operand):
        return argument
    if isinstance(argument, DatasetNode):
        return Operand([argument._handle], lambda state, values: values[0])
    if isinstance(argument, TracedFunction):
        block = argument.block
        return Operand(argument.captured, lambda state, x: BoundFunction(block, state, x))
    return Operand([], lambda state, values: argument)


def stage_node(op: str, make: Callable[..., Stage], *args: Any) -> Tensor:
    """`make` is given the value of each argument."""
    operands = list(map(_operand, args))

    def build(state: SessionState, *values: Any) -> Stage:
        return make(*(x.value(state, y) for x, y in zip(operands, values, strict=True)))

    return host_operation(f"{op}Dataset", build, *(each.inputs for each in operands)).result
