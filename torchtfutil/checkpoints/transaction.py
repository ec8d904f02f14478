"""Filling a network from a reader: check everything, read everything, and only then write."""

import torch
from torch import nn

from torchtfutil.base.arrays import DTYPE_NAMES, as_tensor, as_torch_dtype, dtype_name
from torchtfutil.base.errors import Error, listing
from torchtfutil.base.maths import survives_cast
from torchtfutil.checkpoints import name_map, name_pairs
from torchtfutil.checkpoints.axes import rival_orders
from torchtfutil.checkpoints.file_variables import NetworkReader
from torchtfutil.checkpoints.layouts import Layouts, Transpose
from torchtfutil.checkpoints.name_pairs import RestoreReport
from torchtfutil.checkpoints.other_state import OtherState
from torchtfutil.checkpoints.stored_slots import StoredSlots
from torchtfutil.checkpoints.torch_layers import Destination, destinations
from torchtfutil.compat.formats.checkpoints import tensor_names
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader
from torchtfutil.network import module_state
from torchtfutil.network.network import Network
from torchtfutil.network.spectral_norms import refit_spectral_norms
from torchtfutil.network.variable_copies import mismatch_error, warn_of_missing
from torchtfutil.training.optimizer import Optimizer

SlotKeys = dict[str, dict[str, str]]  # by a variable's name, the stored key of each of its slots
_NO_SCALE = (
    "TensorFlow's norms may have no gamma (scale=False); if so, pass strict=False to keep the ones"
)


def target_name(target: Network | nn.Module) -> str:
    return target.name if isinstance(target, Network) else type(target).__name__


class Transaction:
    """The options are as in `restore`. `average` is the suffix of the moving averages to use."""

    def __init__(
        self,
        target: Network | nn.Module,
        reader: CheckpointReader,
        mapping: name_map.NameMapping = None,
        layout: str | None = None,
        transpose: Transpose = None,
        average: str | None = None,
        scope: str = "",
    ) -> None:
        self._name, self._reader = target_name(target), reader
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
            f"{target_name(target)} has variables without memory: {listing(empty)}. Call a lazy "
            "module once, or move it off the meta device with to_empty, and then restore it."
        )
    return found


def _global_names(target: Network | nn.Module) -> dict[str, list[str]]:
    """A TensorFlow session stored a network's variables under its name or its scope."""
    if not isinstance(target, Network):
        return {}
    scoped = {local: name for name, local in target.var_global_to_local.items()}
    return {name: [f"{target.name}/{name}", scoped[name]] for name in target.vars}
