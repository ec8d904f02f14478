"""odin's `eval`."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from torchtfutil.backend import fed_values
from torchtfutil.backend.fed_values import Step, Updates
from torchtfutil.backend.session_values import arrays
from torchtfutil.base.errors import Error, listing, suggestion
from torchtfutil.base.structures import leaves, map_leaves
from torchtfutil.state.session import get_default_session
from torchtfutil.towers.named_tensors import network_variables, plain_name


def eval(
    x: Any,
    feed_dict: Mapping[Any, Any] | None = None,
    update_before: Any = None,
    update_after: Any = None,
    options: Any = None,
    run_metadata: Any = None,
) -> Any:
    """The NumPy values of tensors and callables. A list gives a tuple, and a dict a dict.

    A string is a Python literal, or the name of a variable or of a tensor from `towers.identity`.
    It is never run as code. With a `trace_level` in `options`, `run_metadata` gets the timings of
    torch's operators.
    """
    before, after = Updates(update_before, "update_before"), Updates(update_after, "update_after")
    if not isinstance(feed_dict, Mapping | None):
        raise Error(f"feed_dict must be a dict, not {type(feed_dict).__name__}.")
    values = {
        fed_values.slot_for(key, "A key of feed_dict", f"number {index}"): value
        for index, (key, value) in enumerate((feed_dict or {}).items())
    }
    fetches = map_leaves(_resolved, x)
    _check_feeds(
        [*filter(callable, leaves(fetches)), *before.callables(), *after.callables()], values
    )
    fed = [slot.variable for slot in values if slot.variable is not None]
    fed_values.refuse_computed(fetches, [*fed, *before.variables()], "x")
    fed_values.refuse_computed([v for _, v in after.pairs], before.variables(), "update_after")
    for updates in (before, after):
        updates.refuse_fed(fed)
    with fed_values.feeding(values) as feeds, _traced(options, run_metadata):
        before.apply(Step(feeds))
        results = arrays(Step(feeds).value(fetches))
        after.apply(Step(feeds))
    return tuple(results) if isinstance(x, list) else results


def _resolved(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor | bool) or callable(leaf):
        return leaf
    if not isinstance(leaf, str):
        raise Error(f"x must hold tensors, callables or strings, not {type(leaf).__name__}.")
    try:
        literal = ast.literal_eval(leaf.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        session, name = get_default_session(), plain_name(leaf)
        known = network_variables(session) | session._collections.tensors()
        known |= session._store.variables()
        if name in known:
            return known[name]
        raise Error(
            f"{leaf!r:.80} in x is neither a Python literal nor the name of a tensor; eval runs no "
            f"code.{suggestion(name, known)}"
        ) from None
    return lambda: literal


def _check_feeds(functions: list[Any], values: Mapping[fed_values.Feed, Any]) -> None:
    """Refuse a feed that nothing takes, before any variable has changed."""
    names = [slot.name for slot in values]
    used = {x for each in functions for part in fed_values.bind(each, names, ()) for x in part}
    if unused := [repr(s.name) for s in values if s.variable is None and s.name not in used]:
        raise Error(f"feed_dict has {listing(unused)}, which no callable has as a parameter.")


@contextmanager
def _traced(options: Any, run_metadata: Any) -> Iterator[None]:
    if run_metadata is None or not getattr(options, "trace_level", 0):
        yield
        return
    if not hasattr(run_metadata, "step_stats"):
        raise Error(f"run_metadata must be a RunMetadata, not {type(run_metadata).__name__}.")
    with torch.autograd.profiler.profile() as profile:
        yield
    device = run_metadata.step_stats.dev_stats.add(device="/device:CPU:0")
    for event in profile.function_events:
        start, duration = int(event.time_range.start), int(event.time_range.elapsed_us())
        device.node_stats.add(
            node_name=event.name, all_start_micros=start, all_end_rel_micros=duration
        )
