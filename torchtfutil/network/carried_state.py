"""Copying from one network to another: variables, and the other state of torch modules."""

from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from torchtfutil.base.arrays import view_as_numpy
from torchtfutil.base.draws import draws_undone
from torchtfutil.base.errors import counted, listing, warn
from torchtfutil.base.torch_internals import tree_flatten
from torchtfutil.network import module_state, variable_copies
from torchtfutil.network.body import Body, BuiltNetwork
from torchtfutil.network.module_state import ModuleState, capture, torch_parts
from torchtfutil.network.variable_copies import CopyReport


def copy_from(
    target: BuiltNetwork,
    source: BuiltNetwork,
    which: Literal["vars", "own_vars", "trainables"],
    strict: bool,
) -> CopyReport:
    """Copy all whose names match, or nothing if a shape differs or `strict` finds a leftover."""
    state = {} if which == "trainables" else between(target._body, source, which == "vars")
    variables, values = getattr(target, which), getattr(source, which)
    if which == "trainables":  # it is enough that one of the two networks trains a variable
        values = {k: v for k, v in source.vars.items() if k in variables or k in values}
    name, parts = target.name, module_state.parts_of(target)
    other = source.name if source.name != name else f"the other {name}"
    report = variable_copies.match(variables, values)
    problems = report.leftovers(name, other) if strict else []
    fixed = module_state.of_fixed_size(variables, parts)
    if wrong := variable_copies.misfits(fixed, values, name, other):
        problems.append(listing(wrong, 4))
    if problems:
        raise variable_copies.mismatch_error(problems, name, other)
    module_state.fill(parts, [(key, variables[key], values[key]) for key in report.copied], state)
    variable_copies.warn_of_missing(report, name, other)
    if report.unused:
        warn(
            f"{name} has no place for {counted(len(report.unused), 'variable')} of {other}, which "
            f"were not copied: {listing(report.unused)}."
        )
    target.copy_report = report
    return report


def between(target: Body, source: BuiltNetwork, components: bool = True) -> ModuleState:
    """The source's extra state and non-persistent buffers that the target has places for."""
    theirs = capture(torch_parts(source._body, components))
    ours = capture(torch_parts(target, components))
    state = {
        "entries": {k: v for k, v in theirs["entries"].items() if k in ours["entries"]},
        "tensors": {
            k: v
            for k, v in theirs["tensors"].items()
            if v is not None and k in ours["tensors"] and _has_room(ours["tensors"][k], v)
        },
    }
    if not any(state.values()) or are_built_alike(target, source._body):
        return state
    # A value that a new build of the source has too comes from its arguments, so it is not copied.
    fresh = capture(torch_parts(_built_again(source), components))
    return {
        kind: {k: v for k, v in values.items() if not are_equal(v, fresh[kind].get(k))}
        for kind, values in state.items()
    }


def are_built_alike(target: Body, source: Body) -> bool:
    """Whether they have the same code and arguments. For a module instance we assume so."""
    if isinstance(source.torch_code, nn.Module):
        return True
    is_same_code = target.torch_code is source.torch_code
    return is_same_code and are_equal(dict(target.static_kwargs), dict(source.static_kwargs))


def _has_room(held: torch.Tensor | None, value: torch.Tensor) -> bool:
    is_dense = value.layout == torch.strided
    return is_dense and (held is None or not held.numel() or held.shape == value.shape)


def _built_again(network: BuiltNetwork) -> Body:
    device = network.device
    with draws_undone(device):
        return network._builder.build(network.name, network._body.static_kwargs, device, {})


def are_equal(a: Any, b: Any) -> bool:
    (ours, our_form), (theirs, their_form) = tree_flatten(a), tree_flatten(b)
    pairs = zip(map(_comparable, ours), map(_comparable, theirs), strict=True)
    return our_form == their_form and all(x is y or np.array_equal(x, y) for x, y in pairs)


def _comparable(leaf: Any) -> Any:
    return view_as_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf
