"""`restore`: stored values into a network that exists already."""

from typing import Literal

import torch
from torch import nn

from torchtfutil.base.arrays import DTYPE_NAMES, as_tensor, as_torch_dtype, dtype_name, for_torch
from torchtfutil.base.errors import Error, listing
from torchtfutil.base.maths import survives_cast
from torchtfutil.checkpoints import file_variables, name_map, name_pairs
from torchtfutil.checkpoints.axes import rival_orders
from torchtfutil.checkpoints.file_variables import NetworkReader
from torchtfutil.checkpoints.layouts import LAYOUTS, Layouts, Transpose
from torchtfutil.checkpoints.name_map import NameMapping
from torchtfutil.checkpoints.name_pairs import AVERAGE, RestoreReport
from torchtfutil.checkpoints.other_state import OtherState
from torchtfutil.checkpoints.stored_slots import StoredSlots
from torchtfutil.checkpoints.torch_layers import Destination, destinations
from torchtfutil.compat.formats.checkpoints import tensor_names
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader
from torchtfutil.compat.formats.pickles.records import StoredNetwork
from torchtfutil.network import module_state
from torchtfutil.network.carried_state import are_equal
from torchtfutil.network.network import Network
from torchtfutil.network.spectral_norms import refit_spectral_norms
from torchtfutil.network.stored_state import field
from torchtfutil.network.variable_copies import mismatch_error, warn_of_missing
from torchtfutil.storage import stored_file
from torchtfutil.storage.saved_file import NamedObject
from torchtfutil.storage.stored_file import PathOrFile, StoredFile
from torchtfutil.training.optimizer import Optimizer

SlotKeys = dict[str, dict[str, str]]  # by a variable's name, the stored key of each of its slots
_NO_SCALE = (
    "TensorFlow's norms may have no gamma (scale=False); if so, pass strict=False to keep the ones"
)


def restore(
    target: Network | nn.Module,
    path: PathOrFile,
    *,
    mapping: NameMapping = None,
    strict: bool = True,
    network: str | int | None = None,
    ema: bool | str = False,
    optimizer: Optimizer | None = None,
    layout: Literal["tensorflow", "torch"] | None = None,
    transpose: Transpose = None,
) -> RestoreReport:
    """Fill `target` from a checkpoint, a saved file or a pickle, running none of its code.

    Torch's layers get TensorFlow's names and layouts converted. Nothing changes unless all fits.

    - `mapping` leads from stored names to the target's: a dict of names or scopes, a list of
      `(pattern, replacement)` rules, or a function. `None` as a result leaves a variable out.
    - `strict` makes a leftover on either side an error, unless only training needs it.
    - `network` picks one of a file's networks by index, key or name (the default is the target's
      name), or a scope of a checkpoint.
    - `ema` prefers `NAME/ExponentialMovingAverage` to `NAME`; text gives another suffix.
    - `optimizer` receives the stored Adam or Momentum slots.
    - `layout` says whose layout the kernels have, where their names would mislead.
    - `transpose` is for variables whose own layout is not known, as in a layer of your own. From a
      variable, layer or class to `True` (convert as a kernel), `False` or an order of axes.
    """
    if not isinstance(target, Network | nn.Module):
        raise Error(f"restore fills a Network or an nn.Module, not a {type(target).__name__}.")
    if layout not in LAYOUTS:
        raise Error(f"layout must be 'tensorflow' or 'torch', not {layout!r}.")
    opened, scope, is_alike = file_variables.open_any(path), "", True
    if file_variables.holds_networks(opened):
        chosen = _choose(opened, target, network)
        opened, is_alike = NetworkReader(chosen, opened.title), _is_built_alike(target, chosen)
    elif network is not None:
        scope = str(network).rstrip("/")
    average = ema if isinstance(ema, str) else AVERAGE if ema else None
    with file_variables.as_reader(opened) as reader:
        transaction = _Transaction(target, reader, mapping, layout, transpose, average, scope)
        return transaction.run(strict, for_torch(optimizer), is_built_alike=is_alike)


def restore_from(
    target: Network | nn.Module, file: StoredFile, strict: bool, network: str | int | None
) -> RestoreReport:
    """For a resumed run: the networks get exactly their stored state, frozen layers included."""
    reader = NetworkReader(_choose(file, target, network), file.title)
    return _Transaction(target, reader).run(strict, exact=True)


def _choose(
    file: StoredFile, target: Network | nn.Module, network: str | int | None
) -> StoredNetwork:
    stored = dict(stored_file.find(file.content, StoredNetwork))
    names = {label: file_variables.name_of(each) for label, each in stored.items()}
    if network is None:
        network = next(iter(stored)) if len(stored) == 1 else _target_name(target)
    return stored[stored_file.choose(names, str(network), file.title, "network=")]


def _is_built_alike(target: Network | nn.Module, stored: StoredNetwork) -> bool:
    """Whether the static arguments agree. A module instance has none to compare."""
    state = stored_file.state_of(stored)
    if not isinstance(target, Network) or not getattr(state.get("torch_builder"), "name", None):
        return True
    if isinstance(getattr(target._builder, "func", None), nn.Module):
        return True
    ours, theirs = target.static_kwargs, field(state, "static_kwargs", dict)
    plain = [key for key, value in theirs.items() if not any(stored_file.find(value, NamedObject))]
    return ours.keys() == theirs.keys() and all(are_equal(ours[k], theirs[k]) for k in plain)


def _target_name(target: Network | nn.Module) -> str:
    return target.name if isinstance(target, Network) else type(target).__name__


class _Transaction:
    """Checks everything, reads everything, and only then writes.

    The options are as in `restore`. `average` is the suffix of the moving averages to use.
    """

    def __init__(
        self,
        target: Network | nn.Module,
        reader: CheckpointReader,
        mapping: NameMapping = None,
        layout: str | None = None,
        transpose: Transpose = None,
        average: str | None = None,
        scope: str = "",
    ) -> None:
        self._name, self._reader = _target_name(target), reader
        self._destinations = _destinations(target)
        origin, state = None, {}
        if isinstance(reader, NetworkReader):
            origin, state = reader.origin, reader.module_state
        prefix = f"{scope}/" if scope else ""
        stored = [name for key in reader if (name := tensor_names.plain(key)).startswith(prefix)]
        if scope and not stored:
            scopes = dict.fromkeys(name.partition("/")[0] for name in reader if "/" in name)
            raise Error(
                f"{reader.path} has no network called {scope!r}. Its outer scopes are "
                f"{listing(scopes) or 'none'}; pick with network=."
            )
        local = [name.removeprefix(prefix) for name in stored]
        if average:  # a file may hold the averages alone
            local += [name.removesuffix(f"/{average}") for name in local]
        local += [name for values in state.values() for name in values]
        self._rename = name_map.as_function(mapping, local, reader.path)
        sources, self._spare = name_pairs.list_sources(reader, self._rename, average, scope)
        self._parts = module_state.parts_of(target)
        self._resizable = module_state.resizable(self._parts)
        self._other = OtherState(self._parts, state, self._rename, sources, reader)
        self._pairs = name_pairs.pair(self._destinations, sources, _global_names(target))
        self._paired = [each for each in self._destinations if each.name in self._pairs]
        self._layouts = Layouts(self._destinations, self._pairs, reader, layout, origin, transpose)
        self._conversions = {each.name: self._layouts.conversion(each) for each in self._paired}

    def run(
        self,
        strict: bool,
        optimizer: Optimizer | None = None,
        exact: bool = False,
        is_built_alike: bool = True,
    ) -> RestoreReport:
        """`exact` is for resuming a run: it also unfreezes layers and resizes buffers.

        `is_built_alike` is false if the target's static arguments differ from the file's.
        """
        slots = None if optimizer is None else StoredSlots(self._reader, optimizer, self._rename)
        slot_keys = {
            each.name: keys
            for each in self._paired
            if slots and (keys := slots.keys_for(self._pairs[each.name].name))
        }
        self._check(self._report(set()), strict, slot_keys)
        self._refuse_guesses(slot_keys)
        values = [self._value(each, self._pairs[each.name].key) for each in self._paired]
        if optimizer is not None and slots is not None:
            if not slot_keys:
                raise Error(
                    f"{self._reader.path} has no {slots.kind} slots for the variables of "
                    f"{self._name}. Nothing was copied; restore without optimizer=."
                )
            carried = [
                (each.variable, {k: self._value(each, key) for k, key in own.items()})
                for each in self._paired
                if (own := slot_keys.get(each.name))
            ]
            optimizer._take_slots(carried, slots.shared())
        report = self._report(slots.used if slots else set())
        assignments = [(d.name, d.variable, v) for d, v in zip(self._paired, values, strict=True)]
        if not is_built_alike:
            self._other.keep_own_buffers(self._name)
        other = self._other.chosen(not report.missing, exact)
        module_state.fill(self._parts, assignments, other, exact)
        self._refit_spectral_norms()
        # No checkpoint of TensorFlow's has extra state, so its absence is no error.
        report.missing.extend(self._other.report.missing)
        report.missing.extend(self._other.unmatched_buffers())
        warn_of_missing(report, self._name, self._reader.path)
        return report

    def _refit_spectral_norms(self) -> None:
        """Recomputes singular vectors, unless the file gave them with an untransposed kernel."""
        filled = {id(each.variable) for each in self._paired}
        for each in self._paired:
            conversion = self._conversions[each.name]
            is_original = each.attribute in ("weight_orig", "original")
            if not (is_original and conversion and each.layer is not None):
                continue
            if conversion.axes or not filled.issuperset(map(id, each.layer.buffers())):
                refit_spectral_norms(each.layer)

    def _report(self, used_slots: set[str]) -> RestoreReport:
        sources = {each.name: self._pairs[each.name].key for each in self._paired}
        sources |= self._other.sources
        used = {*sources.values(), *used_slots, *self._other.report.unused}
        rest = [key for key in self._reader if key not in used]
        required = [each.name for each in self._destinations if not each.is_optional]
        return RestoreReport(
            copied=list(sources),
            missing=[name for name in required if name not in sources],
            unused=[key for key in rest if key not in self._spare] + self._other.report.unused,
            sources=sources,
            ignored=[key for key in rest if key in self._spare],
        )

    def _check(self, report: RestoreReport, strict: bool, slot_keys: SlotKeys) -> None:
        is_useless = not report.copied and bool(report.missing)
        problems = report.leftovers(self._name, self._reader.path) if strict or is_useless else []
        scales = {each.name for each in self._destinations if each.is_norm_scale}
        if strict and report.missing and scales.issuperset(report.missing):
            problems.append(_NO_SCALE)
        wrong = [
            problem
            for each in self._paired
            for key in self._keys(each, slot_keys)
            if (problem := self._misfit(each, key))
        ]
        if problems or wrong:
            all_problems = [*problems, listing(wrong, 4)] if wrong else problems
            raise mismatch_error(all_problems, self._name, self._reader.path)

    def _refuse_guesses(self, slot_keys: SlotKeys) -> None:
        doubts = []
        for each in self._paired:
            values = (as_tensor(self._reader[key], key) for key in self._keys(each, slot_keys))
            if axes := self._layouts.doubt(each, values):
                doubts.append((each, axes))
        if doubts:
            names = (f"{each.name} {list(each.shape)}" for each, _ in doubts)
            raise Error(
                f"The values in {self._reader.path} fit {listing(names)} whether or not they are "
                f"transposed, and nothing shows which layout {self._name} needs. Nothing was "
                "copied. To convert between TensorFlow's [..., in, out] and torch's [out, in, "
                f"...], pass {self._layouts.advice(doubts)}; give False to copy one as it is "
                "stored. A key may also be a layer or its class, and a lone True or False speaks "
                "for all."
            )

    def _keys(self, destination: Destination, slot_keys: SlotKeys) -> list[str]:
        """The stored keys of a variable and of its optimizer's slots."""
        return [self._pairs[destination.name].key, *slot_keys.get(destination.name, {}).values()]

    def _misfit(self, destination: Destination, key: str) -> str | None:
        info, variable = self._reader.tensors[key], destination.variable
        title = key if key == destination.name else f"{key} (for {destination.name})"
        if (conversion := self._conversions[destination.name]) is None:
            layer = type(destination.layer).__name__
            return f"{title} cannot be converted: TensorFlow arranges a {layer} in another way"
        may_resize = conversion.axes is None and destination.name in self._resizable
        if info.shape not in conversion.shapes and not may_resize:
            note = ""
            if conversion.axes is not None:
                note = f", which takes {list(conversion.shapes[0])} to transpose"
            if info.shape == destination.shape:
                note += f" (transpose={{{destination.name!r}: False}} copies it as it is)"
            elif orders := rival_orders(info.shape, destination.shape, harmless_too=True):
                note += f" ({self._layouts.advice([(destination, orders[0])])} makes it fit)"
            return (
                f"{title} is {list(info.shape)} in {self._reader.path} but "
                f"{list(variable.shape)} in {self._name}{note}"
            )
        is_known = info.dtype_name in DTYPE_NAMES
        if not (is_known and torch.can_cast(as_torch_dtype(info.dtype), variable.dtype)):
            return f"{title} is {info.dtype_name}, which {dtype_name(variable.dtype)} cannot hold"
        return None

    def _value(self, destination: Destination, key: str) -> torch.Tensor:
        value, dtype = as_tensor(self._reader[key], key), destination.variable.dtype
        if not survives_cast(value, dtype):
            problem = f"{key} has values beyond the range of {dtype_name(dtype)}"
            raise mismatch_error([problem], self._name, self._reader.path)
        conversion = self._conversions[destination.name]
        assert conversion is not None
        return conversion(value)


def _destinations(target: Network | nn.Module) -> list[Destination]:
    found = destinations(target)
    if empty := [x.name for x in found if nn.parameter.is_lazy(x.variable) or x.variable.is_meta]:
        raise Error(
            f"{_target_name(target)} has variables without memory: {listing(empty)}. Call a lazy "
            "module once, or move it off the meta device with to_empty, and then restore it."
        )
    return found


def _global_names(target: Network | nn.Module) -> dict[str, list[str]]:
    """A TensorFlow session stored a network's variables under its name or its scope."""
    if not isinstance(target, Network):
        return {}
    scoped = {local: name for name, local in target.var_global_to_local.items()}
    return {name: [f"{target.name}/{name}", scoped[name]] for name in target.vars}
