"""Kernels of checks, branches, components, loops and tensor arrays."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from torchtfutil.base import modes
from torchtfutil.base.limits import limits
from torchtfutil.base.structures import TUPLES
from torchtfutil.compat.ir.blocks import Block, Context
from torchtfutil.compat.ir.kernel import Continuity, Effect, kernel
from torchtfutil.compat.ir.shapes import Dims, Shape, merge
from torchtfutil.compat.ir.supervisor import TRUST_HINT
from torchtfutil.compat.kernels import value_kernels

Elements = tuple[Tensor | None, ...]  # a tensor array; None where nothing is written yet


class OverLimit(ValueError):
    """A ValueError, so that the graph adds the operation's name and line."""


def refuse(problem: str, limit: str) -> NoReturn:
    raise OverLimit(f"{problem}, which is over torchtfutil.limits.{limit}. {TRUST_HINT}")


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


@kernel(not_portable="a branch that assigns variables")
def cond(context: Context, pred: Tensor, then: Block, other: Block, *operands: Any) -> Any:
    return (then if pred else other)(context, *operands)


@kernel(uses_variables=True)
def call_component(
    context: Context, path: Sequence[str], label: str, block: Block, *inputs: Tensor
) -> Any:
    return block(context.inside(path, label), *inputs)


# Loops


class _Meter:
    """What a loop of untrusted source has used, with all the loops inside it."""

    def __init__(self) -> None:
        self.turns, self.start = 0, time.thread_time()
        self.saved_bytes, self._saved_storages = 0, set[int]()

    def count_turn(self) -> None:
        self.turns += 1
        if self.turns > limits.loop_iterations:
            refuse(f"a loop takes more than {limits.loop_iterations:,} turns", "loop_iterations")

    def check_cost(self, grown_bytes: int) -> None:
        if time.thread_time() - self.start > limits.source_seconds:
            refuse(f"a loop takes more than {limits.source_seconds} s", "source_seconds")
        # The next turn holds the old values and the new ones at once.
        if 2 * grown_bytes + self.saved_bytes > limits.source_bytes:
            refuse(f"a loop piles up more than {limits.source_bytes:,} bytes", "source_bytes")

    def note_saved(self, x: Tensor) -> Tensor:
        storage = x.untyped_storage()
        if storage.data_ptr() not in self._saved_storages:
            self._saved_storages.add(storage.data_ptr())
            self.saved_bytes += storage.nbytes()
        return x.detach()


_meter: ContextVar[_Meter | None] = ContextVar("loop meter", default=None)


@contextmanager
def _metered(guarded: bool) -> Iterator[_Meter | None]:
    if not guarded or _meter.get():
        yield _meter.get()
        return
    with modes.holding(_meter, meter := _Meter()):
        yield meter


def _bytes_in(values: Sequence[Any]) -> int:
    return sum(x.nbytes for x in TUPLES.leaves(values) if x is not None)


@kernel(effect=Effect.STATE, not_portable="tf.while_loop")
def while_loop(
    context: Context, test: Block, body: Block, guarded: bool, state: Any, captured: Any
) -> Any:
    """Both blocks take the state and then what is captured."""
    with _metered(guarded) as meter, ExitStack() as stack:
        if meter and torch.is_grad_enabled():  # autograd keeps something of every turn
            stack.enter_context(saved_tensors_hooks(meter.note_saved, value_kernels.identity))
        start = _bytes_in(state)
        while test(context, *state, *captured)[0]:
            if meter:
                meter.count_turn()
                meter.check_cost(max(_bytes_in(state) - start, 0))
            state = body(context, *state, *captured)
    return state


@kernel(effect=Effect.STATE, not_portable="tf.map_fn or tf.scan")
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
    with _metered(guarded) as meter:
        for index in range(count)[:: -1 if reverse else 1]:
            if meter:
                meter.count_turn()
            results = body(context, *(x[index] for x in parts), *state, *captured)
            state = results[: len(state)]
            rows.append(results[len(state) :])
    rows = rows[::-1] if reverse else rows
    stacks = [stack(context, [row[i] for row in rows], *kind) for i, kind in enumerate(outputs)]
    return *state, *stacks


# Tensor arrays


@kernel(not_portable="tf.TensorArray")
def new_array(size: int, guarded: bool) -> Elements:
    if guarded and size > limits.loop_iterations:
        refuse(f"a tensor array has {size:,} places", "loop_iterations")
    return (None,) * size


@kernel(continuity=Continuity.UNBOUNDED)
def write(array: Elements, index: int, x: Tensor, grows: bool, guarded: bool) -> Elements:
    if grows and index >= len(array):
        array += new_array(index + 1, guarded)[len(array) :]
    if not 0 <= index < len(array) or array[index] is not None:
        raise IndexError(f"place {index} of a tensor array of size {len(array)} cannot be written")
    return (*array[:index], x, *array[index + 1 :])


def write_each(array: Elements, indices: Tensor, x: Tensor, grows: bool, guarded: bool) -> Elements:
    new_array(len(x), guarded)
    places = indices.tolist()
    rows = dict(zip(places, x.unbind(), strict=True))
    if grows:
        array += new_array(max(places, default=-1) + 1, guarded)[len(array) :]
    if len(rows) < len(places) or not all(0 <= i < len(array) and array[i] is None for i in rows):
        raise IndexError(f"some places of a tensor array of size {len(array)} cannot be written")
    return tuple(rows.get(index, old) for index, old in enumerate(array))


@kernel(continuity=Continuity.UNBOUNDED)
def write_all(array: Elements, x: Tensor, grows: bool, guarded: bool) -> Elements:
    new_array(len(x), guarded)
    if (len(x) > len(array) and not grows) or any(each is not None for each in array[: len(x)]):
        raise IndexError(f"{len(x)} rows cannot be written to a tensor array of size {len(array)}")
    return (*x.unbind(), *array[len(x) :])


@kernel(continuity=Continuity.UNBOUNDED)
def read(context: Context, array: Elements, index: int, shape: Shape, dtype: torch.dtype) -> Tensor:
    """A place that was never written holds zeros."""
    if not 0 <= index < len(array):
        raise IndexError(f"a tensor array of size {len(array)} has no place {index}")
    if (x := array[index]) is not None:
        return x
    sizes: Any = next((each.shape for each in array if each is not None), shape)
    if sizes is None or None in sizes:
        raise ValueError(f"place {index} of a tensor array is read before it is written")
    return value_kernels.fill(context, sizes, 0, dtype)


@kernel(continuity=Continuity.UNBOUNDED)
def stack(context: Context, array: Any, shape: Shape, dtype: torch.dtype) -> Tensor:
    if not array:
        return value_kernels.fill(context, [0, *(size or 0 for size in shape or ())], 0, dtype)
    return torch.stack([read(context, array, index, shape, dtype) for index in range(len(array))])


@kernel(continuity=Continuity.UNBOUNDED)
def concatenate(context: Context, array: Elements, shape: Shape, dtype: torch.dtype) -> Tensor:
    if not array:
        return stack(context, array, shape, dtype).flatten(0, 1)
    return torch.cat([read(context, array, index, shape, dtype) for index in range(len(array))])
