"""Running a recurrent cell over a sequence, in a loop or unrolled."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ops import arithmetic, arrangement, creation, loops, tf_scopes, types
from torchtfutil.compat.ops.assertions import ensure_shape
from torchtfutil.compat.ops.nests import flatten, map_structure, pack
from torchtfutil.compat.ops.permutations import reverse_sequence
from torchtfutil.compat.ops.reductions import reduce_max
from torchtfutil.compat.ops.registry import relay, tf
from torchtfutil.compat.ops.subscripts import reverse
from torchtfutil.compat.trace import Tensor, convert


def _start(cell: Any, initial_state: Any, batch_size: Tensor, dtype: Any) -> Any:
    if initial_state is not None:
        return initial_state
    if not dtype:
        raise ValueError("without an initial_state, a recurrent network needs a dtype")
    if hasattr(cell, "get_initial_state"):
        return relay(cell.get_initial_state, inputs=None, batch_size=batch_size, dtype=dtype)
    return relay(cell.zero_state, batch_size, dtype)


def _lengths(sequence_length: Any) -> Tensor | None:
    if sequence_length is None:
        return None
    return ensure_shape(types.cast(sequence_length, dtypes.int32), [None])


def _step(cell: Any, x: Any, state: Any, time: Any, lengths: Tensor | None) -> tuple[Any, Any]:
    """A sequence that has ended keeps its state, and gives zeros."""
    output, new_state = relay(cell, x, state)
    if lengths is None:
        return output, new_state
    goes_on = arithmetic.greater(lengths, time)

    def chosen(new: Any, old: Any = None) -> Any:
        if not isinstance(new, Tensor) or new.rank == 0:  # such as a counter, which has no rows
            return new
        return arithmetic.where(goes_on, new, creation.zeros_like(new) if old is None else old)

    return map_structure(chosen, output), map_structure(chosen, new_state, state)


def _swapped(x: Any) -> Tensor:
    x = convert(x)
    return arrangement.transpose(x, [1, 0, *range(2, x.rank)]) if x.rank > 1 else x


@tf("nn.dynamic_rnn")
def dynamic_rnn(
    cell: Any,
    inputs: Any,
    sequence_length: Any = None,
    initial_state: Any = None,
    dtype: Any = None,
    parallel_iterations: Any = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: Any = None,
) -> tuple[Any, Any]:
    ordered: Callable[[Any], Tensor] = convert if time_major else _swapped
    with tf_scopes.variable_scope(scope or "rnn"):
        rows, lengths = map_structure(ordered, inputs), _lengths(sequence_length)
        first = flatten(rows)[0]
        steps, batch_size = arrangement.shape_of(first)[:2]
        start, turns = _start(cell, initial_state, batch_size, dtype), steps
        if lengths is not None:  # the loop ends with the longest sequence
            turns = arithmetic.minimum(steps, arithmetic.maximum(reduce_max(lengths), 1))
            rows = map_structure(lambda x: x[:turns], rows)

        def turn(state: Any, row: Any) -> Any:
            return _step(cell, row[1], state, row[0], lengths)[::-1]

        elements = (creation.range_(turns), rows)
        state, outputs = loops.scanned(turn, elements, start, False, True, "while")

        def whole(y: Tensor) -> Tensor:
            if lengths is not None:
                y = arrangement.pad(y, [[0, steps - turns], *[[0, 0]] * (y.rank - 1)])
            y.set_shape([*first.dims[:2], *y.dims[2:]][: y.rank])
            return ordered(y)

        return map_structure(whole, outputs), state


def _reversed(x: Any, lengths: Tensor | None, time_axis: int) -> Tensor:
    if lengths is None:
        return reverse(x, [time_axis])
    return reverse_sequence(x, lengths, time_axis, 1 - time_axis)


@tf("nn.bidirectional_dynamic_rnn")
def bidirectional_dynamic_rnn(
    cell_fw: Any,
    cell_bw: Any,
    inputs: Any,
    sequence_length: Any = None,
    initial_state_fw: Any = None,
    initial_state_bw: Any = None,
    dtype: Any = None,
    parallel_iterations: Any = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: Any = None,
) -> tuple[Any, Any]:
    lengths = _lengths(sequence_length)
    turn = partial(_reversed, lengths=lengths, time_axis=0 if time_major else 1)
    run = partial(dynamic_rnn, dtype=dtype, time_major=time_major)
    with tf_scopes.variable_scope(scope or "bidirectional_rnn"):
        ahead, last = run(cell_fw, inputs, lengths, initial_state_fw, scope="fw")
        back, first = run(
            cell_bw, map_structure(turn, inputs), lengths, initial_state_bw, scope="bw"
        )
    return (ahead, map_structure(turn, back)), (last, first)


@tf("nn.static_rnn", "contrib.rnn.static_rnn")
def static_rnn(
    cell: Any,
    inputs: Any,
    initial_state: Any = None,
    dtype: Any = None,
    sequence_length: Any = None,
    scope: Any = None,
) -> tuple[list[Any], Any]:
    if not (isinstance(inputs, list | tuple) and inputs):
        raise TypeError("static_rnn needs a list with an input for each step")
    with tf_scopes.variable_scope(scope or "rnn") as handle:
        batch_size = arrangement.shape_of(flatten(inputs[0])[0])[0]
        state, outputs = _start(cell, initial_state, batch_size, dtype), []
        lengths = _lengths(sequence_length)
        for time, x in enumerate(inputs):
            supervisor.spend(supervisor.STEPS)
            if time == 1:
                handle.reuse_variables()
            output, state = _step(cell, x, state, time, lengths)
            outputs.append(output)
        return outputs, state


def _reversed_list(steps: Any, lengths: Tensor | None) -> list[Any]:
    if lengths is None:
        return list(steps[::-1])
    stacks = (arrangement.stack(leaves) for leaves in zip(*map(flatten, steps), strict=True))
    columns = [arrangement.unstack(_reversed(each, lengths, 0)) for each in stacks]
    return [pack(steps[0], leaves) for leaves in zip(*columns, strict=True)]


@tf("nn.static_bidirectional_rnn", "contrib.rnn.static_bidirectional_rnn")
def static_bidirectional_rnn(
    cell_fw: Any,
    cell_bw: Any,
    inputs: Any,
    initial_state_fw: Any = None,
    initial_state_bw: Any = None,
    dtype: Any = None,
    sequence_length: Any = None,
    scope: Any = None,
) -> tuple[list[Any], Any, Any]:
    lengths = _lengths(sequence_length)
    with tf_scopes.variable_scope(scope or "bidirectional_rnn"):
        ahead, last = static_rnn(cell_fw, inputs, initial_state_fw, dtype, lengths, "fw")
        turned = _reversed_list(inputs, lengths)
        back, first = static_rnn(cell_bw, turned, initial_state_bw, dtype, lengths, "bw")
    pairs = ahead, _reversed_list(back, lengths)
    return map_structure(lambda *pair: arrangement.concat(pair, 1), *pairs), last, first
