"""Kernels of checks, branches, components, loops and tensor arrays."""

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtfutil.base.limits import limits
from torchtfutil.compat.ir.blocks import Block, Context
from torchtfutil.compat.ir.kernel import Continuity, Effect, kernel
from torchtfutil.compat.ir.shapes import Dims, Shape, merge
from torchtfutil.compat.kernels import cheap_branches, run_limits, value_kernels
from torchtfutil.compat.kernels.list_values import Elements
from torchtfutil.compat.kernels.run_limits import refuse


@kernel(effect=Effect.CHECK)
def require(condition: Tensor, message: str) -> Tensor:
    if not condition:
        raise ValueError(message)
    return condition


@kernel(continuity=Continuity.REARRANGES)
def require_shape(x: Tensor, shape: Shape) -> Tensor:
    merge(tuple(x.shape), shape)
    return x


@kernel(effect=Effect.CHECK)
def require_room(item_bytes: int, sizes: Sequence[int], copies_of: Tensor | None) -> None:
    needed = item_bytes * math.prod(sizes) * (1 if copies_of is None else copies_of.numel())
    if needed > limits.tensor_bytes:
        refuse(f"a tensor needs {needed:,} bytes", "tensor_bytes")


# Branches and components


@kernel(not_portable="a branch that assigns variables", reads_operand=1)
def cond(context: Context, pred: Tensor, then: Block, other: Block, *operands: Any) -> Any:
    if cheap_branches.can_select(pred, (then, other), operands):
        return cheap_branches.select(context, pred, (then, other), operands)
    return (then if pred else other)(context, *operands)


@kernel(uses_variables=True)
def call_component(
    context: Context, path: Sequence[str], label: str, block: Block, *inputs: Tensor
) -> Any:
    return block(context.inside(path, label), *inputs)


# Loops

_UNFIXED_LOOP = "a loop whose length is not fixed, or is too great to unroll"


@kernel(effect=Effect.STATE, not_portable=_UNFIXED_LOOP)
def while_loop(
    context: Context, test: Block, body: Block, guarded: bool, state: Any, captured: Any
) -> Any:
    """Both blocks take the state and then what is captured."""
    with run_limits.metered(guarded) as meter, ExitStack() as stack:
        if meter:
            turns = run_limits.most_turns(context, test, body, (*state, *captured))
            promised = math.floor(turns) + 1 if 0 <= turns <= limits.loop_iterations else 0
            start = sum(x.nbytes for x in state)
        for turn in itertools.count():
            if not test(context, *state, *captured)[0]:
                break
            if meter:
                if turn == promised:  # a counter can overflow, or be too large to change
                    stack.enter_context(meter.open_ended())
                meter.count_turn(max(sum(x.nbytes for x in state) - start, 0))
            state = body(context, *state, *captured)
    return state


@kernel(effect=Effect.STATE, not_portable=_UNFIXED_LOOP)
def scan(
    context: Context,
    body: Block,
    guarded: bool,
    reverse: bool,
    sequences: Sequence[Tensor],
    state: Any,
    captured: Any,
    outputs: Sequence[tuple[Dims, torch.dtype]],
) -> Any:
    """`body` maps a row of each sequence and the state to a new state and a row of each output.

    Returns the last state and then the outputs.
    """
    count, rows = len(sequences[0]), []
    if any(len(each) != count for each in sequences):
        raise ValueError(f"the sequences of a loop have {[len(x) for x in sequences]} rows")
    # Unlike indexing, this makes the gradient of a sequence once, and not at each turn.
    is_short = not guarded or count <= limits.loop_iterations
    parts = [x.unbind() if is_short else x for x in sequences]
    with run_limits.metered(guarded) as meter:
        for index in range(count)[:: -1 if reverse else 1]:
            if meter:
                meter.count_turn()
            results = body(context, *(x[index] for x in parts), *state, *captured)
            state = results[: len(state)]
            rows.append(results[len(state) :])
    rows = rows[::-1] if reverse else rows
    stacks = [_stacked(context, [row[i] for row in rows], *kind) for i, kind in enumerate(outputs)]
    return *state, *stacks


class _Places(NamedTuple):
    """Among the arguments of a loop's kernel."""

    body: int
    captured: int


LOOPS: dict[Any, _Places] = {while_loop: _Places(2, 5), scan: _Places(1, 6)}


def _stacked(context: Context, rows: list[Tensor], shape: Shape, dtype: torch.dtype) -> Tensor:
    if rows:
        return torch.stack(rows)
    return value_kernels.fill(context, [0, *(size or 0 for size in shape or ())], 0, dtype)


# Tensor arrays

UNFIXED_ARRAY = "a tensor array whose size or places are not fixed"
_on_array = kernel(continuity=Continuity.UNBOUNDED, not_portable=UNFIXED_ARRAY)
_by_places = kernel(continuity=Continuity.UNBOUNDED, not_portable=UNFIXED_ARRAY, reads_operand=1)


@_on_array
def new_array(size: int, guarded: bool, shape: Any = None) -> Elements:
    """A negative size in `shape` is unknown."""
    dims = None if shape is None else tuple(None if n is None or n < 0 else n for n in shape)
    return resized(Elements(0, guarded, dims), size)


@_on_array
def resized(array: Elements, size: int) -> Elements:
    _require_places(array, size)
    return array.resized(size)


def _require_places(array: Elements, count: int) -> None:
    if count < 0:
        raise ValueError(f"a tensor array cannot have {count} places")
    if array.guarded and count > limits.loop_iterations:
        refuse(f"a tensor array has {count:,} places", "loop_iterations")


# The writes take `guarded` because stored graphs of programs give it. The array knows it too.


@_on_array
def write(
    array: Elements, index: int, x: Tensor, grows: bool, guarded: bool, once: bool = True
) -> Elements:
    return _written(array, [index], [x], grows, once)


@_by_places
def write_each(
    array: Elements, indices: Tensor, x: Tensor, grows: bool, guarded: bool, once: bool = True
) -> Elements:
    _require_places(array, len(x))
    return _written(array, indices.tolist(), x.unbind(), grows, once)


@_on_array
def write_all(
    array: Elements, x: Tensor, grows: bool, guarded: bool, once: bool = True
) -> Elements:
    _require_places(array, len(x))
    return _written(array, range(len(x)), x.unbind(), grows, once)


@_by_places
def write_parts(
    array: Elements, lengths: Tensor, x: Tensor, grows: bool, guarded: bool, once: bool = True
) -> Elements:
    _require_places(array, len(lengths))
    return _written(array, range(len(lengths)), x.split(lengths.tolist()), grows, once)


def _written(
    array: Elements, places: Sequence[int], values: Sequence[Tensor], grows: bool, once: bool
) -> Elements:
    if len(places) != len(values):
        raise ValueError(f"{len(values)} rows cannot be written to {len(places)} places")
    if grows and (size := max(places, default=-1) + 1) > len(array):
        array = resized(array, size)
    new: dict[int, Tensor] = {}
    for index, x in zip(places, values, strict=True):
        if not 0 <= index < len(array) or (once and (index in new or array.get(index) is not None)):
            raise IndexError(
                f"place {index} of a tensor array of size {len(array)} cannot be written"
            )
        new[index] = x
    return array.written(new)


@kernel(differentiable=False, not_portable=UNFIXED_ARRAY)
def detached(array: Elements) -> Elements:
    return array.written({index: x.detach() for index, x in array.items()})


@_by_places
def selected(array: Elements, indices: Tensor) -> Elements:
    blank = new_array(len(indices), array.guarded, array.shape)
    found = enumerate(_element(array, index) for index in indices.tolist())
    return blank.written({index: x for index, x in found if x is not None})


def _element(array: Elements, index: int) -> Tensor | None:
    if not 0 <= index < len(array):
        raise IndexError(f"a tensor array of size {len(array)} has no place {index}")
    return array.get(index)


@_on_array
def read(context: Context, array: Elements, index: int, shape: Shape, dtype: torch.dtype) -> Tensor:
    """A place that was never written holds zeros."""
    if (x := _element(array, index)) is not None:
        return x
    if (sizes := merge(shape, array.shape)) is None or None in sizes:
        raise ValueError(f"place {index} of a tensor array is read before it is written")
    if array.guarded:
        require_room(dtype.itemsize, sizes, None)  # type: ignore[arg-type]
    return value_kernels.fill(context, sizes, 0, dtype)  # type: ignore[arg-type]


@_on_array
def stack(context: Context, array: Elements, shape: Shape, dtype: torch.dtype) -> Tensor:
    known = shape if len(array) else merge(shape, array.shape)
    return _stacked(context, _all_elements(context, array, shape, dtype), known, dtype)


@_on_array
def concatenate(context: Context, array: Elements, shape: Shape, dtype: torch.dtype) -> Tensor:
    if not array:
        return stack(context, array, shape, dtype).flatten(0, 1)
    return torch.cat(_all_elements(context, array, shape, dtype))


@kernel(differentiable=False, not_portable=UNFIXED_ARRAY)
def lengths(context: Context, array: Elements, shape: Shape, dtype: torch.dtype) -> Tensor:
    rows = [len(x) for x in _all_elements(context, array, shape, dtype)]
    return value_kernels.pack_sizes(context, rows, torch.int64)


def _all_elements(context: Context, array: Elements, *kind: Any) -> list[Tensor]:
    """They are about to be joined, and the same tensor may stand in any number of places."""
    found: Any = list(map(array.get, range(len(array))))
    blanks = [index for index, x in enumerate(found) if x is None]
    zeros: Any = read(context, array, blanks[0], *kind) if blanks else None
    if array.guarded:
        require_room(1, [array.nbytes + (len(blanks) and len(blanks) * zeros.nbytes)], None)
    return [zeros if x is None else x for x in found]
