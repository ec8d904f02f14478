"""Loops. A body is traced once, into a graph of its own, and runs as a Python loop."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard

from torchtfutil.base.errors import Error
from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.kernels import control_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, branches, tensor_arrays, types
from torchtfutil.compat.ops.nests import NEST, flatten, pack
from torchtfutil.compat.ops.registry import relay, tf
from torchtfutil.compat.ops.tensor_arrays import (
    Carried,
    TensorArray,
    as_carried,
    block_input,
    either_of,
    node_of,
)
from torchtfutil.compat.trace import CONTEXT, Tensor, convert, emit_like, tracer

Step = Callable[[list[Any]], Any]  # is given the state
_HIGHEST_GUESSED_RANK = 5


@tf("while_loop")
def while_loop(
    cond: Any,
    body: Any,
    loop_vars: Any,
    shape_invariants: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
    maximum_iterations: Any = None,
    return_same_structure: bool = False,
) -> Any:
    state = [as_carried(leaf) for leaf in flatten(loop_vars)]
    count, kinds = len(state), list(map(_kind, state))
    if shape_invariants is not None:
        pairs = zip(kinds, NEST.matching(loop_vars, shape_invariants), strict=True)
        kinds = [
            Tensor(shapes.as_shape(s), x.dtype) if isinstance(x, Tensor) else x for x, s in pairs
        ]
    _checked(state, kinds)
    if maximum_iterations is not None:
        left = convert(maximum_iterations)
        state, kinds = [*state, left], [*kinds, Tensor((), left.dtype)]

    def test(inputs: list[Any]) -> Tensor:
        goes_on = convert(relay(cond, *pack(loop_vars, inputs[:count])), dtypes.bool_)
        return arithmetic.logical_and(goes_on, inputs[-1] > 0) if inputs[count:] else goes_on

    def turn(inputs: list[Any]) -> list[Carried]:
        results = flatten(relay(body, *pack(loop_vars, inputs[:count])))
        return _checked([*results, *(each - 1 for each in inputs[count:])], kinds)

    args, ends = _traced_while(test, turn, state, kinds)
    finals = _run(control_kernels.while_loop, args, ends, back_prop, name or "while")
    result = pack(loop_vars, finals[:count])
    return result[0] if count == 1 and not return_same_structure else result


def while_with_any_shapes(test: Step, turn: Step, state: list[Carried]) -> list[Carried]:
    """For a loop that does not say which sizes stay the same. Its functions only add operations.

    It is traced again with fewer known sizes, until a turn keeps those that are left.
    """
    kinds, guesses, failures = state, _guesses(state), []
    while True:
        try:
            args, ends = _traced_while(test, turn, state, kinds)
        except Error as failure:
            failures.append(failure)
            if supervisor.current().exhausted:
                raise
            if not (kinds := next(guesses, [])):
                raise failures[0] from failures[0].__cause__
            continue
        if _facts(ends) == _facts(kinds):
            return _run(control_kernels.while_loop, args, ends, True, "while")
        kinds = ends


def _guesses(state: list[Carried]) -> Iterator[list[Carried]]:
    """Other descriptions of the state, for a turn that cannot be traced for the first one."""
    # It may make no sense for the first sizes, as when it takes the last of no rows.
    vague = [
        Tensor((None,) * x.rank, x.dtype) if isinstance(x, Tensor) and x.static_shape else x
        for x in state
    ]
    if _facts(vague) != _facts(state):
        yield vague
    # It may read what only an earlier turn writes. That write then corrects the guess.
    if any(map(_lacks_rank, state)):
        for rank in range(_HIGHEST_GUESSED_RANK + 1):
            yield [x.with_shape((None,) * rank) if _lacks_rank(x) else x for x in state]


def _lacks_rank(x: Carried) -> TypeGuard[TensorArray]:
    return isinstance(x, TensorArray) and x.is_blank and bool(x.reads_without_rank)


def _traced_while(
    test: Step, turn: Step, state: list[Carried], kinds: list[Carried]
) -> tuple[Any, list[Carried]]:
    """The kernel's arguments, and what is known of the state after any number of turns."""
    blocks, captured, (_, results) = branches.trace_blocks(
        [lambda: [test([*map(block_input, kinds)])], lambda: turn([*map(block_input, kinds)])]
    )
    args = (*blocks, not supervisor.current().trusted, list(map(node_of, state)), captured)
    return args, list(map(either_of, kinds, results))


def _kind(x: Carried) -> Carried:
    """An array that can grow has another length at each turn."""
    return x.changed(length=None) if isinstance(x, TensorArray) and x.dynamic_size else x


def _facts(kinds: list[Carried]) -> list[object]:
    return [
        x.static_shape if isinstance(x, Tensor) else (x.static_shape, x.length, x.is_blank)
        for x in kinds
    ]


def _checked(values: Sequence[Any], kinds: list[Carried]) -> list[Carried]:
    if len(values) != len(kinds):
        raise ValueError(f"a loop carries {len(kinds)} values, but its body returns {len(values)}")
    results = list(map(as_carried, values, kinds))
    for index, (x, like) in enumerate(zip(results, kinds, strict=True)):
        if not isinstance(x, Tensor):
            continue
        if not x.shape.is_compatible_with(shape := like.static_shape):
            raise ValueError(
                f"a loop variable of shape {shapes.TensorShape(shape)} is given the shape "
                f"{x.shape}; a tf.while_loop can allow that with shape_invariants"
            )
        if (merged := shapes.merge(x.static_shape, shape)) != x.static_shape:  # so check it later
            args = (control_kernels.require_shape, x, shape)
            results[index] = emit_like("EnsureShape", *args, shape=merged)
    return results


def _run(kernel: Any, args: Any, kinds: list[Carried], back_prop: bool, name: str) -> list[Any]:
    trace = tracer.current()
    node = trace.call(kernel, CONTEXT, *args, path=trace.unique_path(name))
    results = tensor_arrays.block_results("Exit", node, kinds, None)
    return results if back_prop else list(map(tensor_arrays.stop_gradient, results))


def scanned(
    step: Callable[[Any, Any], tuple[Any, Any]],
    elems: Any,
    start: Any,
    reverse: bool,
    back_prop: bool,
    name: str,
) -> tuple[Any, Any]:
    """The last state and the stacked outputs. `step` maps (state, row) to (state, output)."""
    sequences = [convert(leaf) for leaf in flatten(elems)]
    if not all(x.rank for x in sequences):
        raise ValueError("a loop over elements cannot take a scalar")
    length = next((x.dims[0] for x in sequences if x.dims[0] is not None), None)
    state = [as_carried(leaf) for leaf in flatten(start)]
    kinds = list(map(_kind, state))
    output: Any = None

    def turn() -> list[Carried]:
        nonlocal output
        row = pack(elems, [block_input(Tensor(x.dims[1:], x.dtype)) for x in sequences])
        new, output = step(pack(start, map(block_input, kinds)), row)
        return [*_checked(flatten(new), kinds), *map(convert, flatten(output))]

    (block,), captured, (results,) = branches.trace_blocks([turn])
    rows: list[Any] = results[len(state) :]
    guarded, initial = not supervisor.current().trusted, list(map(node_of, state))
    outputs = [(y.dims, y.dtype.torch) for y in rows]
    args = (block, guarded, bool(reverse), sequences, initial, captured, outputs)
    ends = [*map(either_of, kinds, results), *(Tensor((length, *y.dims), y.dtype) for y in rows)]
    finals = _run(control_kernels.scan, args, ends, back_prop, name)
    return pack(start, finals[: len(state)]), pack(output, finals[len(state) :])


@tf("map_fn")
def map_fn(
    fn: Any,
    elems: Any,
    dtype: Any = None,
    parallel_iterations: Any = None,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    name: str | None = None,
) -> Any:
    def step(state: Any, row: Any) -> tuple[Any, Any]:
        form = pack(row, [x.dtype for x in flatten(row)]) if dtype is None else dtype
        pairs = zip(flatten(relay(fn, row)), flatten(form), strict=True)
        return state, pack(form, [convert(*pair) for pair in pairs])

    return scanned(step, elems, (), False, back_prop, name or "map")[1]


@tf("vectorized_map")
def vectorized_map(fn: Any, elems: Any) -> Any:
    return scanned(lambda state, row: (state, relay(fn, row)), elems, (), False, True, "map")[1]


def _first_and_rest(elems: Any, reverse: bool) -> tuple[Any, Any]:
    """Without an initial value, a loop starts from its first element."""
    sequences = [convert(leaf) for leaf in flatten(elems)]
    first, rest = (-1, slice(None, -1)) if reverse else (0, slice(1, None))
    return pack(elems, [x[first] for x in sequences]), pack(elems, [x[rest] for x in sequences])


@tf("scan")
def scan(
    fn: Any,
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    reverse: bool = False,
    name: str | None = None,
) -> Any:
    start, rest = _first_and_rest(elems, reverse) if initializer is None else (initializer, elems)
    options = (rest, start, reverse, back_prop, name or "scan")
    results = flatten(scanned(lambda *args: (relay(fn, *args),) * 2, *options)[1])
    if initializer is None:
        parts = ([first[None], y] for first, y in zip(flatten(start), results, strict=True))
        results = [arrangement.concat(pair[::-1] if reverse else pair, 0) for pair in parts]
    return pack(start, results if back_prop else map(types.stop_gradient, results))


def _fold(reverse: bool) -> Callable[..., Any]:
    def apply(
        fn: Any,
        elems: Any,
        initializer: Any = None,
        parallel_iterations: int = 10,
        back_prop: bool = True,
        swap_memory: bool = False,
        name: str | None = None,
    ) -> Any:
        if initializer is None:
            initializer, elems = _first_and_rest(elems, reverse)
        args = (elems, initializer, reverse, back_prop, name or "fold")
        return scanned(lambda state, row: (relay(fn, state, row), ()), *args)[0]

    return apply


tf("foldl")(_fold(reverse=False))
tf("foldr")(_fold(reverse=True))
