"""Which passes a call gets, and the cache of their results."""

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from torchtfutil.base import host_copies, modes, torch_internals
from torchtfutil.base.devices import is_capturing
from torchtfutil.base.errors import Error
from torchtfutil.compat.ir.blocks import (
    Block,
    Constant,
    Context,
    GraphStore,
    Path,
    blocks_of,
    held_blocks,
    nodes_within,
    recorded,
)
from torchtfutil.compat.ir.fx_nodes import arguments, attribute_of, calls
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.kernels import cheap_branches, control_kernels
from torchtfutil.compat.kernels.tuned import winograd
from torchtfutil.compat.kernels.tuned.magnitudes import is_moderate
from torchtfutil.compat.passes import (
    box_filters,
    channelwise,
    folds,
    host_steps,
    idioms,
    kernel_choice,
    modulation,
    needs,
    number_types,
    placements,
    product_sums,
    shortcuts,
    sibling_products,
    simplifications,
    transposes,
    unit_axes,
    weight_merges,
)
from torchtfutil.compat.passes.branch_choice import Assumptions, Judge
from torchtfutil.compat.passes.edits import Need, need_of
from torchtfutil.compat.passes.flat_copy import Flattener
from torchtfutil.compat.runtime.effects import Effects
from torchtfutil.compat.runtime.gpu_gaps import bridged
from torchtfutil.network.speed_settings import Tuning

_MAX_PLANS = 16  # for one trace


@dataclass(frozen=True)
class Mode:
    """All that the passes take for granted about a call, besides its `Assumptions`."""

    device: str
    differentiable: bool
    autocast: torch.dtype | None
    allows_winograd: bool
    tuning: Tuning
    assigned: int  # how many variables are known to be written by a forward pass
    folds: bool  # whether what depends only on variables is kept between calls
    is_converted: bool  # see `Context`
    need: Need = Need.CLOSE  # of the results

    @classmethod
    def of(cls, context: Context) -> "Mode":
        store, device = context.owner(()), context.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        flags = torch.is_grad_enabled(), autocast, winograd.is_allowed()
        state = store.tuning, len(store.assigned_names), context.reads.are_steady
        return cls(device, *flags, *state, context.is_converted)


@dataclass
class _Plan:
    mode: Mode
    assumptions: Assumptions
    function: Callable[..., Any]
    effects: Effects


_plans: weakref.WeakKeyDictionary[Block, list[_Plan]] = weakref.WeakKeyDictionary()
_planning = threading.Lock()
# A CUDA graph reads the constants of these plans at each replay, and does not keep them alive.
_captured: weakref.WeakKeyDictionary[GraphStore, dict[int, _Plan]] = weakref.WeakKeyDictionary()


def run(block: Block, context: Context, *args: Any, may_repeat: bool = True) -> Any:
    """Calls the block in its optimised form, or as it is where the passes do not apply.

    `may_repeat` is false if it has effects that cannot be undone, such as taking a batch.
    """
    if block.must_record(context):
        return recorded(block, partial(run, block, may_repeat=may_repeat), context, *args)
    block, mode = bridged(block, context), Mode.of(context)
    if context.observer is not None or not mode.tuning.passes or _is_transformed():
        return block(context, *args)
    if mode.device != "cpu":  # a look at the values would wait for a GPU
        with _guesses_for(block, context, may_repeat):
            return _plan_for(block, context, mode).function(context, *args)
    verbatim = replace(mode, need=Need.VERBATIM)
    if not all(map(is_moderate, args)):
        return _plan_for(block, context, verbatim).function(context, *args)
    plan = _plan_for(block, context, mode)
    if not may_repeat:
        return plan.function(context, *args)
    with plan.effects.undoing(context) as undo:
        results = plan.function(context, *args)
        # A rewrite that mishandles a NaN or an infinity always leaves one in the results.
        if all(map(is_moderate, results)):
            return results
        del results
        undo()
    with modes.holding(modes.probing, True):  # so that summaries are not recorded twice
        return _plan_for(block, context, verbatim).function(context, *args)


def _guesses_for(block: Block, context: Context, may_repeat: bool) -> AbstractContextManager[None]:
    """A call may guess which way its branches go only if all that it does can be undone."""
    guesses, effects = host_copies.guesses.get(), Effects.of(block)
    if guesses is None or not may_repeat or effects.records_summaries:
        return modes.holding(host_copies.guesses, None)
    guesses.keep(effects.variables(context))  # also without branches: another call may guess
    return nullcontext()


def _plan_for(block: Block, context: Context, mode: Mode, judge: Judge | None = None) -> _Plan:
    judge = judge or Judge(context)

    def known() -> _Plan | None:
        plans = (x for x in _plans.get(block, []) if x.mode == mode)
        return next((x for x in plans if x.assumptions.hold(judge)), None)

    plan, store = known(), context.owner(())
    if is_capturing(context.device):
        if plan is None:
            raise Error(
                f"{store.network_name} cannot prepare a new kind of call while a CUDA graph is "
                "being captured. Make the same call once before the capture."
            )
        _captured.setdefault(store, {})[id(plan)] = plan
    if plan is None:
        with _planning, torch.inference_mode(False), modes.collector_paused():
            if (plan := known()) is None:  # another thread may have made it meanwhile
                plan = _plan(block, context, mode, judge)
                _plans[block] = [plan, *_plans.get(block, [])][:_MAX_PLANS]
                # Its first call compiles it, and plans its branches. One with effects may wait.
                if not plan.effects.may_draw:
                    return replace(plan, function=modes.collector_paused()(plan.function))
    return plan


def _is_transformed() -> bool:
    """vmap, forward derivatives and torch's tracers cannot follow our kernels or read values."""
    is_traced = torch.jit.is_tracing() or torch.compiler.is_exporting()
    return is_traced or torch_internals.in_forward_ad() or torch_internals.in_func_transform()


def run_component(
    need: int, sources: Any, context: Context, path: Path, label: str, block: Block, *inputs: Any
) -> Any:
    """`sources` pairs the names of variables that the caller has set with those of their values."""
    pairs = [[(context.owner(owner), name) for owner, name in pair] for pair in sources]
    context = context.inside(path, label)
    mode, judge = replace(Mode.of(context), need=Need(need)), Judge(context, dict(pairs))  # type: ignore[arg-type]
    function = _plan_for(block, context, mode, judge).function if mode.tuning.passes else block
    return function(context, *inputs)


def run_branch(
    need: int, context: Context, pred: torch.Tensor, then: Block, other: Block, *inputs: Any
) -> Any:
    if cheap_branches.can_select(pred, (then, other), inputs):
        return cheap_branches.select(context, pred, (then, other), inputs)
    return _run_inner(then if pred else other, Need(need), context, *inputs)


def _run_inner(block: Block, need: Need, context: Context, *inputs: Any) -> Any:
    """A branch or a loop's body gets its passes when it first runs, and is never compiled."""
    mode = replace(Mode.of(context), need=need, folds=False)
    if mode.tuning.compile_options is not None:
        mode = replace(mode, tuning=replace(mode.tuning, compile_options=None))
    return _plan_for(block, context, mode).function(context, *inputs)


class _Turn(Block):
    """Stands for a loop's body, or for what a hooked child computes."""

    def __init__(self, block: Block, need: Need) -> None:
        super().__init__(block.graph)
        self._block, self._need = block, need

    def __call__(self, context: Context, *inputs: Any) -> Any:
        return _run_inner(self._block, self._need, context, *inputs)


def restructure(graph: fx.Graph, mode: Mode, portable: bool) -> None:
    """The rewrites that suit any device. A `portable` graph is left for a compiler to fuse."""
    needs.mark(graph, mode.need)
    number_types.settle(graph, mode.device == "cpu" and not mode.is_converted, mode.autocast)
    rules = simplifications.rules + transposes.rules
    rules += modulation.rules + modulation.portable_rules if portable else modulation.rules
    rules(graph)
    rules += idioms.rules
    rules(graph)
    if mode.differentiable and mode.device == "cpu" and not mode.autocast:
        box_filters.rules(graph)
    if not (mode.differentiable or mode.autocast or portable):
        (rules + idioms.inference_rules)(graph)


def _plan(block: Block, context: Context, mode: Mode, judge: Judge) -> _Plan:
    is_verbatim = mode.need == Need.VERBATIM
    compiles = mode.tuning.compile_options is not None and not (mode.differentiable or is_verbatim)
    # Hooks are Python, and each new set of them would be compiled again.
    compiles = compiles and not any("is_hooked" in x.meta for _, x in nodes_within(block.graph))
    graph, assumptions = Flattener(context, mode.differentiable, compiles, judge).flatten(block)
    restructure(graph, mode, portable=compiles)
    if mode.device != "cpu" and not compiles:
        host_steps.move_to_host(graph, context, with_variables=not mode.tuning.frozen)
    for node in graph.find_nodes(op="call_function", target=control_kernels.call_component):
        node.target, node.args = (
            run_component,
            (int(need_of(node)), node.meta["sources"], *node.args),
        )
    _plan_blocks_when_run(graph)
    if mode.differentiable or is_verbatim:
        kernel_choice.use_our_convolution(graph)
    elif not (mode.autocast or compiles):
        _lower_for_inference(graph, context, mode)
    placements.place(graph, context.device)
    function = _compiled(graph, context, mode.tuning) if compiles else Block(graph)
    return _Plan(mode, assumptions, function, Effects.of(block))


def _plan_blocks_when_run(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if calls(node, control_kernels.cond):
            node.target, node.args = run_branch, (int(need_of(node)), *node.args)
        elif calls(node, *control_kernels.LOOPS):
            body = arguments(node)[control_kernels.LOOPS[node.target].body]
            body.meta["value"] = _Turn(attribute_of(body), node.meta["need_of_turns"])
        elif "is_hooked" in node.meta:
            for held in held_blocks(node):
                held.meta["value"] = _Turn(attribute_of(held), need_of(node))


def _lower_for_inference(graph: fx.Graph, context: Context, mode: Mode) -> None:
    if mode.device == "cpu":
        (simplifications.rules + shortcuts.rules)(graph)
        kernel_choice.filter_rules(graph)
        kernel_choice.use_our_convolution(graph)  # for those that are left, such as 3D ones
        channelwise.share_moments(graph)
        channelwise.rules(graph)
        (channelwise.absorbing_rules + channelwise.rules)(graph)
    else:
        _save_calls(graph, context, mode)
    idioms.fusing_rules(graph)
    if mode.folds and mode.tuning.frozen:
        folds.fold(graph, context, folds.version)
    elif mode.folds and mode.device == "cpu":  # a GPU's weights cost too much to read back
        folds.fold(graph, context, folds.content)
    kernel_choice.reuse_buffers(graph)


def _save_calls(graph: fx.Graph, context: Context, mode: Mode) -> None:
    unit_axes.rules(graph)
    if mode.folds and mode.tuning.frozen:
        folds.mark(graph, context)
        weight_merges.gain_rules(graph)
        (unit_axes.rules + weight_merges.rules)(graph)
        sibling_products.batch(graph)
    product_sums.rules(graph)


def _compiled(graph: fx.Graph, context: Context, tuning: Tuning) -> Callable[..., Any]:
    left = [node for node in graph.nodes if _needs_python(node)]
    for node in left:
        node.target = torch.compiler.disable(node.target)
    block = Block(graph)
    for held in vars(block.attributes).values():
        if isinstance(held, Constant):
            held.on(context)  # a copy made by the first call would have the second compile again
    options = {"fullgraph": not left, **dict(tuning.compile_options or ())}
    function = torch.compile(block.as_function(), **options)
    return lambda context, *args: function(block.attributes, context, *args)


def _needs_python(node: fx.Node) -> bool:
    """The compiler takes the parts around loops, tensor arrays and branches that assign."""
    return any(blocks_of(node)) or kernel_of(node).not_portable == control_kernels.UNFIXED_ARRAY
