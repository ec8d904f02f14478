"""The limits that hold while a stranger's graph runs, and what its loops have used of them."""

import math
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from torchtfutil.base import modes, torch_internals
from torchtfutil.base.devices import HOST
from torchtfutil.base.known_values import known
from torchtfutil.base.limits import limits
from torchtfutil.compat.ir.blocks import Block, Context, blocks_of
from torchtfutil.compat.ir.fx_nodes import arguments, attribute_of, calls, needed_for, pruned_copy
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.kernels import value_kernels


class OverLimit(ValueError):
    """A ValueError, so that the graph adds the operation's name and line."""


def refuse(problem: str, limit: str) -> NoReturn:
    raise OverLimit(f"{problem}, which is over torchtfutil.limits.{limit}. You can raise that.")


class Meter:
    """What a loop has used, with all the loops inside it."""

    def __init__(self) -> None:
        self.turns, self.saved_bytes, self._saved_storages = 0, 0, set[int]()
        self._seconds = 0.0  # of the open-ended loops that have ended
        self._start: float | None = None  # of the one that runs

    def count_turn(self, grown_bytes: int = 0) -> None:
        self.turns += 1
        if self.turns > limits.loop_iterations:
            refuse(f"a loop takes more than {limits.loop_iterations:,} turns", "loop_iterations")
        grown_bytes *= 2  # the next turn holds the old values and the new ones at once
        if grown_bytes > limits.tensor_bytes:
            refuse(f"a loop piles up more than {limits.tensor_bytes:,} bytes", "tensor_bytes")
        if self._start is None:
            return
        if self._seconds + time.thread_time() - self._start > limits.source_seconds:
            refuse(f"a loop takes more than {limits.source_seconds} s", "source_seconds")
        if grown_bytes + self.saved_bytes > limits.source_bytes:
            refuse(f"a loop piles up more than {limits.source_bytes:,} bytes", "source_bytes")

    @contextmanager
    def open_ended(self) -> Iterator[None]:
        """For a loop that may never end, whose time and memory are therefore bounded too."""
        with ExitStack() as stack:
            if self._start is None:
                self._start = time.thread_time()
                stack.callback(self._stop, self._start)
                # Autograd keeps something of every turn. torch.func takes no hooks to measure that.
                if torch.is_grad_enabled() and not torch_internals.in_func_transform():
                    stack.enter_context(saved_tensors_hooks(self._note, value_kernels.identity))
            yield

    def _stop(self, start: float) -> None:
        self._seconds, self._start = self._seconds + time.thread_time() - start, None

    def _note(self, x: Tensor) -> Tensor:
        storage = x.untyped_storage()
        if storage.data_ptr() not in self._saved_storages:
            self._saved_storages.add(storage.data_ptr())
            self.saved_bytes += storage.nbytes()
        return x.detach()


_meter: ContextVar[Meter | None] = ContextVar("loop meter", default=None)


@contextmanager
def metered(guarded: bool) -> Iterator[Meter | None]:
    if not guarded or _meter.get():
        yield _meter.get()
        return
    with modes.holding(_meter, meter := Meter()):
        yield meter


#: By a loop's test: for each counter, a block that gives two numbers, and how fast they close in.
_counters: weakref.WeakKeyDictionary[Block, list[tuple[Block, Any]]] = weakref.WeakKeyDictionary()


def most_turns(context: Context, test: Block, body: Block, inputs: Sequence[Any]) -> float:
    """What the counters of a loop allow, as `i` does in `i < n` if each turn adds 1 to it."""
    if test not in _counters:
        _counters[test] = list(_find_counters(test.graph, body.graph))
    turns = [math.inf]
    for block, step in _counters[test]:
        low, high = (torch.as_tensor(x).cpu().double() for x in _bounds(block, context, inputs))
        turns.append(float((high - low).max()) / step)
    return min(turns)


def _bounds(block: Block, context: Context, inputs: Sequence[Any]) -> Any:
    """Worked out on the host if that knows enough, which saves waiting for a GPU."""
    values, given = [*map(known, inputs)], block.graph.find_nodes(op="placeholder")[1:]
    if all(getattr(x, "is_cpu", True) for x, node in zip(values, given, strict=True) if node.users):
        return block(replace(context, device=HOST), *values)
    return block(context, *inputs)


def _find_counters(test: fx.Graph, body: fx.Graph) -> Iterator[tuple[Block, Any]]:
    given, own = (each.find_nodes(op="placeholder")[1:] for each in (test, body))
    results = [*arguments(body.output_node())[0]]
    steps = dict(zip(given, map(_step, own, results + own[len(results) :]), strict=True))

    def step_of(x: Any) -> Any:
        if not isinstance(x, fx.Node) or x in steps:
            return steps.get(x, 0)
        return None if any(steps.get(n, 0) != 0 or _varies(n) for n in needed_for([x])) else 0

    pending, seen = [*arguments(test.output_node())[0]], set()
    while pending:
        if (node := _source(pending.pop())) not in seen and calls(node, torch.logical_and):
            pending += node.args
        elif calls(node, torch.lt, torch.le, torch.gt, torch.ge):
            pair = [*map(_source, node.args[:: 1 if calls(node, torch.lt, torch.le) else -1])]
            low, high = map(step_of, pair)
            if None not in (low, high) and low > high:
                yield _block_for(pair, given), low - high
        seen.add(node)


def _block_for(values: list[Any], inputs: list[fx.Node]) -> Block:
    graph, copies = pruned_copy([x for x in values if isinstance(x, fx.Node)], inputs)
    graph.output_node().args = (fx.map_arg(tuple(values), copies.__getitem__),)
    return Block(graph)


def _varies(node: fx.Node) -> bool:
    return node.meta.get("stateful") or kernel_of(node).uses_variables or any(blocks_of(node))


def _step(before: fx.Node, after: fx.Node) -> Any:
    """The number that each turn adds to a loop's variable, or None if it does something else."""
    if (after := _source(after)) is before:
        return 0
    if not calls(after, torch.add, torch.sub):
        return None
    x, step = map(_source, after.args)
    if calls(step, value_kernels.constant) and attribute_of(step.args[1]).value.numel() == 1:
        step = attribute_of(step.args[1]).value.item()
    if x is not before or not isinstance(step, int | float):
        return None
    return step if calls(after, torch.add) else -step


def _source(x: Any) -> Any:
    while calls(x, value_kernels.identity):
        x = x.args[0]
    return x
