"""Loops. A body is traced once, into a graph of its own, and runs as a Python loop."""

from collections.abc import Callable, Sequence
from typing import Any

from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.kernels import control_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, branches, tensor_arrays, types
from torchtfutil.compat.ops.nests import NEST, flatten, pack
from torchtfutil.compat.ops.registry import relay, tf
from torchtfutil.compat.ops.tensor_arrays import Carried, as_carried, block_input, node_of, shape_of
from torchtfutil.compat.trace import CONTEXT, Tensor, convert, emit_like, tracer

Kinds = list[tuple[Carried, shapes.Shape]]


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
    count, invariants = len(state), [shape_of(x) for x in state]
    if shape_invariants is not None:
        invariants = list(map(shapes.as_shape, NEST.matching(loop_vars, shape_invariants)))
    kinds: Kinds = list(zip(state, invariants, strict=True))
    _checked(state, kinds)
    if maximum_iterations is not None:
        left = convert(maximum_iterations)
        state, kinds = [*state, left], [*kinds, (left, ())]

    def test() -> list[Any]:
        inputs: list[Any] = [block_input(*kind) for kind in kinds]
        goes_on = convert(relay(cond, *pack(loop_vars, inputs[:count])), dtypes.bool_)
        return [arithmetic.logical_and(goes_on, inputs[-1] > 0) if inputs[count:] else goes_on]

    def turn() -> list[Carried]:
        inputs: list[Any] = [block_input(*kind) for kind in kinds]
        results = flatten(relay(body, *pack(loop_vars, inputs[:count])))
        return _checked([*results, *(each - 1 for each in inputs[count:])], kinds)

    blocks, captured, _ = branches.trace_blocks([test, turn])
    args = (*blocks, not supervisor.current().trusted, list(map(node_of, state)), captured)
    finals = _run(control_kernels.while_loop, args, kinds, back_prop, name or "while")
    result = pack(loop_vars, finals[:count])
    return result[0] if count == 1 and not return_same_structure else result


def _checked(values: Sequence[Any], kinds: Kinds) -> list[Carried]:
    if len(values) != len(kinds):
        raise ValueError(f"a loop carries {len(kinds)} values, but its body returns {len(values)}")
    results = [as_carried(value, like) for value, (like, _) in zip(values, kinds, strict=True)]
    for index, (x, (_, shape)) in enumerate(zip(results, kinds, strict=True)):
        if not isinstance(x, Tensor):
            continue
        if not x.shape.is_compatible_with(shape):
            raise ValueError(
                f"a loop variable of shape {shapes.TensorShape(shape)} is given the shape "
                f"{x.shape}; a tf.while_loop can allow that with shape_invariants"
            )
        if shapes.merge(x.static_shape, shape) != x.static_shape:  # so check it at run time
            args = (control_kernels.require_shape, x, shape)
            results[index] = emit_like("EnsureShape", *args, shape=shape)
    return results


def _run(kernel: Any, args: Any, kinds: Kinds, back_prop: bool, name: str) -> list[Carried]:
    trace = tracer.current()
    node = trace.call(kernel, CONTEXT, *args, path=trace.unique_path(name))
    results = tensor_arrays.block_results("Exit", node, kinds, None)
    return [
        x if back_prop or not isinstance(x, Tensor) else types.stop_gradient(x) for x in results
    ]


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
    kinds: Kinds = [(x, shape_of(x)) for x in state]
    output: Any = None

    def turn() -> list[Carried]:
        nonlocal output
        row = pack(elems, [block_input(x, x.dims[1:]) for x in sequences])
        new, output = step(pack(start, [block_input(*kind) for kind in kinds]), row)
        return [*_checked(flatten(new), kinds), *map(convert, flatten(output))]

    (block,), captured, (results,) = branches.trace_blocks([turn])
    rows: list[Any] = results[len(state) :]
    guarded, initial = not supervisor.current().trusted, list(map(node_of, state))
    outputs = [(y.dims, y.dtype.torch) for y in rows]
    args = (block, guarded, bool(reverse), sequences, initial, captured, outputs)
    stacks: Kinds = [(y, (length, *y.dims)) for y in rows]
    finals = _run(control_kernels.scan, args, kinds + stacks, back_prop, name)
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
