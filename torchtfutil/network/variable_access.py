"""Finding, reading, writing, resetting, moving and copying the variables of a network."""

import weakref
from typing import Any

import torch
from torch import nn

from torchtfutil.base.arrays import to_numpy
from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error, counted, listing, suggestion, warn
from torchtfutil.base.process_group import same_draws_on_every_rank
from torchtfutil.network import carried_state, module_state, variable_copies
from torchtfutil.network.body import Body, BuiltNetwork, Variables
from torchtfutil.network.module_state import ModuleState
from torchtfutil.network.variable_copies import CopyReport
from torchtfutil.state.session import Session, get_default_session
from torchtfutil.state.variables import assign

#: By global name, what `restore_variables` created before the network that needs it was built.
unclaimed: weakref.WeakKeyDictionary[Session, Variables] = weakref.WeakKeyDictionary()


def by_local_name(body: Body, only_trainables: bool = False) -> Variables:
    """The body's own variables, then those of each component under the component's name."""
    found = body.own_vars()
    if only_trainables:
        found = {name: each for name, each in found.items() if body.is_trainable(name)}
    for part in body.components.values():
        inner = by_local_name(part._body, only_trainables)
        found.update({f"{part.name}/{name}": each for name, each in inner.items()})
    return found


def local_names(network: BuiltNetwork) -> dict[str, str]:
    """Each variable's global name, to its local one."""
    names = {f"{network.scope}/{name}": name for name in network._body.own_vars()}
    for part in network._body.components.values():
        names.update({k: f"{part.name}/{v}" for k, v in local_names(part).items()})
    return names


def find(network: BuiltNetwork, wanted: torch.Tensor | str) -> torch.Tensor | None:
    if not isinstance(wanted, str):
        return wanted
    known = network.vars
    if wanted in known:
        return known[wanted]
    return known.get(local_names(network).get(wanted.removesuffix(":0"), ""))


def _existing(network: BuiltNetwork, wanted: torch.Tensor | str) -> torch.Tensor:
    variable = find(network, wanted)
    if not isinstance(variable, torch.Tensor):
        hint = suggestion(str(wanted), network.vars) or " net.vars lists them."
        raise Error(f"{network.name} has no variable {wanted!r}.{hint}")
    return variable


def local_name(network: BuiltNetwork, wanted: torch.Tensor | str) -> str:
    if isinstance(wanted, str) and wanted.startswith(f"{network.scope}/"):
        return wanted.removesuffix(":0").removeprefix(f"{network.scope}/")
    variable = _existing(network, wanted)
    for name, candidate in network.vars.items():
        if candidate is variable:
            return name
    raise Error(f"That tensor is not a variable of {network.name}.")


def read(network: BuiltNetwork, wanted: torch.Tensor | str) -> Any:
    variable = _existing(network, wanted)
    with claim(reads=[variable]):
        return to_numpy(variable)[()]


def write(network: BuiltNetwork, wanted: torch.Tensor | str, value: Any) -> None:
    name = wanted if isinstance(wanted, str) else "the variable"
    module_state.refuse_computed(network, [name], "set_var")
    assign([(name, _existing(network, wanted), value)])


def reset(network: BuiltNetwork, components: bool = True, only_trainables: bool = False) -> None:
    body = network._body
    with body.turn(writes=True):
        for part in body.components.values() if components else ():
            reset(part, only_trainables=only_trainables)
        names = [name for name in body.own_vars() if not only_trainables or body.is_trainable(name)]
        with same_draws_on_every_rank(network.name, network.device):
            body.reset(names)


def take_restored(network: BuiltNetwork) -> None:
    """Give a new network the values that `restore_variables` has read for it in advance."""
    if restored := unclaimed.get(get_default_session()):
        names, variables = local_names(network), network.vars
        found = [name for name in names if name in restored]
        assign((name, variables[names[name]], restored[name]) for name in found)
        for name in found:
            del restored[name]


def device_of(module: nn.Module, default: torch.device) -> torch.device:
    return next((each.device for each in module.parameters()), None) or next(
        (each.device for each in module.buffers()), default
    )


def move(network: BuiltNetwork, device: torch.device) -> None:
    network._device = device
    with network._body.turn(writes=True):
        for part in network._body.components.values():
            move(part, device)
        for buffer in network.module.buffers():
            buffer.data = buffer.data.to(device)  # Module.to would replace it
        network.module.to(device)


def copy_vars(
    target: BuiltNetwork, source: BuiltNetwork, strict: bool, components: bool = True
) -> CopyReport:
    state = carried_state.between(target._body, source, components)
    ours, theirs = (x.vars if components else x._body.own_vars() for x in (target, source))
    return _copy(target, ours, source.name, theirs, state, strict)


def copy_trainables(target: BuiltNetwork, source: BuiltNetwork, strict: bool) -> CopyReport:
    ours, theirs = target.trainables, source.trainables
    values = {k: v for k, v in source.vars.items() if k in ours or k in theirs}
    return _copy(target, ours, source.name, values, {}, strict)


def _copy(
    target: BuiltNetwork,
    variables: Variables,
    source_name: str,
    values: Variables,
    state: ModuleState,
    strict: bool,
) -> CopyReport:
    """Copy all whose names match, or nothing if a shape differs or `strict` finds a leftover."""
    name, parts = target.name, module_state.parts_of(target)
    other = source_name if source_name != name else f"the other {name}"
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
