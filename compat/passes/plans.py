"""Which passes a call gets, and the cache of their results."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torchtfutil.compat.fast import winograd
from torchtfutil.compat.passes import (
    channelwise,
    editing,
    folding,
    idioms,
    layout,
    lowering,
    modulation,
    shortcuts,
    simplify,
)
from torchtfutil.compat.passes.flatten import Assumptions, Path, flatten
from torchtfutil.compat.trace import autograd_kernels, dtypes, kernels
from torchtfutil.compat.trace.program import Block, Context
from torchtfutil.network.tuning import Tuning

_MAX_PLANS = 16  # for one trace


@dataclass(frozen=True)
class Mode:
    """All that the passes take for granted about a call, besides its `Assumptions`."""

    device: str
    differentiable: bool
    autocast: bool
    allows_winograd: bool
    tuning: Tuning
    assigned: int  # how many variables are known to be written by a forward pass

    @classmethod
    def of(cls, context: Context) -> "Mode":
        store, device = context.owner(()), context.device.type
        flags = torch.is_grad_enabled(), torch.is_autocast_enabled(device), winograd.is_allowed()
        return cls(device, *flags, store.tuning, len(store.assigned_names))


@dataclass
class _Plan:
    mode: Mode
    assumptions: Assumptions
    function: Callable[..., Any]


_plans: weakref.WeakKeyDictionary[Block, list[_Plan]] = weakref.WeakKeyDictionary()
_planning = threading.Lock()


def run(block: Block, context: Context, *args: Any) -> Any:
    """What `block(context, *args)` gives, sooner."""
    mode = Mode.of(context)
    if context.observer is not None or not mode.tuning.passes or _is_transformed():
        return block(context, *args)
    known = _plans.get(block, [])
    plan = next((x for x in known if x.mode == mode and x.assumptions.hold(context)), None)
    if plan is None:
        with _planning, torch.inference_mode(False):
            plan = _plan(block, context, mode)
            _plans[block] = [plan, *known][:_MAX_PLANS]
    return plan.function(context, *args)


def _is_transformed() -> bool:
    """vmap, forward derivatives and jit.trace cannot follow our kernels or the kept values."""
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    return has_tangents or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def run_component(context: Context, path: Path, label: str, block: Block, *inputs: Any) -> Any:
    return run(block, context.inside(path, label), *inputs)


def restructure(graph: fx.Graph, mode: Mode, portable: bool) -> None:
    """The rewrites that suit any device. A `portable` graph is left for a compiler to fuse."""
    types = {node.meta.get("dtype") for node in graph.nodes}
    rules = simplify.rules + layout.rules
    if is_single := _computes_in_float32(graph, mode):
        rules += simplify.float32_rules
    # Scaled activations can overflow in float16, where scaled weights do not.
    if is_single or not (mode.autocast or dtypes.float16 in types):
        rules += modulation.rules
    rules(graph)
    rules += idioms.rules
    rules(graph)
    if not (mode.differentiable or mode.autocast or portable):
        (rules + idioms.inference_rules)(graph)


def _computes_in_float32(graph: fx.Graph, mode: Mode) -> bool:
    inputs = {node.meta.get("dtype") for node in graph.find_nodes(op="placeholder")}
    return mode.device == "cpu" and not mode.autocast and dtypes.float16 not in inputs


def _plan(block: Block, context: Context, mode: Mode) -> _Plan:
    compiles = mode.tuning.compile_options is not None and not mode.differentiable
    graph, assumptions = flatten(block, context, differentiable=mode.differentiable, whole=compiles)
    if any(node.target is autograd_kernels.watch for node in graph.nodes):
        # tf.gradients relies on each step as it is.
        return _Plan(mode, assumptions, weakref.proxy(block))  # or its entry would never go
    restructure(graph, mode, portable=compiles)
    for node in graph.find_nodes(op="call_function", target=kernels.call_component):
        node.target = run_component
    if mode.differentiable:
        lowering.use_fast_derivatives(graph)
    elif not (mode.autocast or compiles):
        _lower_for_inference(graph, context, mode)
    result = editing.as_block(graph)
    return _Plan(mode, assumptions, _compiled(result, mode.tuning) if compiles else result)


def _lower_for_inference(graph: fx.Graph, context: Context, mode: Mode) -> None:
    if _computes_in_float32(graph, mode):
        (simplify.rules + shortcuts.rules)(graph)
        lowering.prepare_filters(graph)
        channelwise.share_moments(graph)
        channelwise.rules(graph)
        (channelwise.absorbing_rules + channelwise.rules)(graph)
    idioms.fusing_rules(graph)
    if mode.tuning.frozen:
        folding.fold(graph, context, folding.version)
    elif mode.device == "cpu":  # elsewhere, reading the weights back costs more than it saves
        folding.fold(graph, context, folding.content)
    lowering.reuse_buffers(graph)


def _compiled(block: Block, tuning: Tuning) -> Callable[..., Any]:
    options = {"fullgraph": True, **dict(tuning.compile_options or ())}
    function = torch.compile(block.as_function(), **options)
    return lambda context, *args: function(block.attributes, context, *args)
