"""The names and shapes that a module's variables get in a checkpoint that has no original."""

import collections
from collections.abc import Mapping
from dataclasses import replace

import torch

from torchtfutil.base.errors import Error, listing, suggestion
from torchtfutil.base.names import join_path
from torchtfutil.checkpoints import layouts, variable_table
from torchtfutil.checkpoints.name_map import scopes_of
from torchtfutil.checkpoints.torch_layers import Destination, Values
from torchtfutil.checkpoints.value_sources import Target
from torchtfutil.checkpoints.variable_match import Options, filled_destinations
from torchtfutil.compat.formats.checkpoints.tensor_names import plain

_USE_LIKE = "Pass the original checkpoint, or the report of restoring from it, as like=."


def usual_template(target: Target, options: Options) -> tuple[Values, Options]:
    """What stands in for an original, and the options that match it to the target."""
    mapping = {} if options.mapping is None else options.mapping
    if not isinstance(mapping, Mapping):
        raise Error(f"Rules and functions lead only from the stored names. {_USE_LIKE}")
    if given := [x for x in ("network", "ema", "transform") if getattr(options, x)]:
        raise Error(f"{given[0]}= speaks of what is stored already. {_USE_LIKE}")
    if options.layout == "torch":
        raise Error("For torch's layouts, give the state_dict to save_checkpoint_vars.")
    back = _reversed(mapping)
    groups = variable_table.all_forms(filled_destinations(target))
    named = {value: () for value in mapping.values() if value}
    variables = [x for x in variable_table.choose_forms(groups, {}, named) if not x.is_optional]
    stated = layouts.stated_conversions(options.transpose, variables)
    unstated = [each for each in variables if each.name not in stated]
    if unknown := [x.name for x in unstated if not (x.has_known_layout or x.is_scoped)]:
        raise Error(
            f"Nothing shows how TensorFlow lays out {listing(unknown)}. Pass transpose=True to "
            "convert from [out, in, ...] to [..., in, out], False to write them as they are, or a "
            f"dict of those by variable, layer or class. Or: {_USE_LIKE}"
        )
    cells = collections.Counter(scope for scope, _ in {(x.scope, x.cell) for x in variables})
    template: Values = {}
    names: dict[str, str] = {}
    used: set[str] = set()
    for each in variables:
        name, key = _stored_name(each, back, cells[each.scope] > 1)
        used.update(() if key is None else [key, "", *scopes_of(key)])
        if names.setdefault(name, each.name) != each.name:
            raise Error(f"{names[name]} and {each.name} would both be called {name}. {_USE_LIKE}")
        shape = stated[each.name].shapes[0] if each.name in stated else each.shapes[0]
        template[name] = torch.ones((), dtype=each.variable.dtype, device="cpu").expand(shape)
    if unused := [value for value in back if value not in used]:
        scopes = {scope for each in variables for scope in scopes_of(each.name)}
        raise Error(
            f"mapping leads from {back[unused[0]]!r} to {unused[0]!r}, which is no variable "
            f"or layer of the module.{suggestion(unused[0], scopes)}"
        )
    return template, replace(options, mapping=names, layout="tensorflow")


def _slashed(name: str) -> str:
    return name.replace(".", "/").rstrip("/")


def _reversed(mapping: Mapping[str, str | None]) -> dict[str, str]:
    back: dict[str, str] = {}
    for key, value in mapping.items():
        if not (isinstance(key, str) and isinstance(value, str | None)):
            raise Error(f"mapping must lead from names to names or None, not {key!r} to {value!r}.")
        if value is not None and back.setdefault(_slashed(value), key) != key:
            raise Error(
                f"mapping leads from both {back[_slashed(value)]!r} and {key!r} to {value!r}, so "
                f"it cannot be reversed. {_USE_LIKE}"
            )
    return {value: plain(key).rstrip("/") for value, key in back.items()}


def _stored_name(
    variable: Destination, back: Mapping[str, str], is_stacked: bool
) -> tuple[str, str | None]:
    """The name, and the key of `back` that gave it."""
    scope, endings = _slashed(variable.scope), variable.endings
    cell = join_path(scope, variable.cell)
    if is_stacked or cell in back:
        scope = cell
    spellings = [_slashed(variable.name), *(join_path(scope, each) for each in endings if each)]
    if (key := next((each for each in spellings if each in back), None)) is not None:
        return back[key], key
    usual = variable.name if variable.is_scoped else spellings[min(1, len(endings))]
    if variable.is_kernel and len(variable.shapes) > 1:
        usual = join_path(scope, "depthwise_kernel")
    for outer in [*scopes_of(usual), ""]:
        if (key := _slashed(outer)) in back:
            return join_path(back[key], usual[len(outer) :].lstrip("/")), key
    return usual, None
