"""Which stored tensor stands for which of a target's variables, and whether it all fits."""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import nn

from torchtfutil.base.arrays import DTYPE_NAMES, as_tensor, as_torch_dtype, dtype_name
from torchtfutil.base.errors import Error, listing
from torchtfutil.checkpoints import cell_differences, name_map, name_pairs, variable_table
from torchtfutil.checkpoints.axes import Shape, rival_orders
from torchtfutil.checkpoints.cell_differences import ForgetBias
from torchtfutil.checkpoints.layouts import Layouts, Transpose
from torchtfutil.checkpoints.name_map import NameMapping
from torchtfutil.checkpoints.name_pairs import AVERAGE, RestoreReport, Source
from torchtfutil.checkpoints.proposal import Proposal
from torchtfutil.checkpoints.torch_layers import Destination, destinations
from torchtfutil.checkpoints.transforms import ChangedReader, Transform, ValueChanges
from torchtfutil.checkpoints.value_sources import Opened, Target, name_of_target
from torchtfutil.compat.formats.checkpoints import tensor_names
from torchtfutil.network import module_state
from torchtfutil.network.network import Network
from torchtfutil.network.variable_copies import mismatch_error

SlotKeys = Mapping[str, Mapping[str, str]]  # by a variable's name, the stored key of each slot
_NO_SCALE = (
    "TensorFlow's norms may have no gamma (scale=False); if so, pass strict=False to keep the ones"
)
_ATTENTION = (
    "nn.MultiheadAttention joins projections that TensorFlow stores apart, so write it with an "
    "nn.Linear for each and scaled_dot_product_attention"
)
_PROPOSE = "torchtfutil.propose_mapping(module, path) proposes a mapping from the shapes and order"


@dataclass(frozen=True)
class Options:
    """The arguments that `restore` and `save_checkpoint` share."""

    mapping: NameMapping = None
    strict: bool = True
    network: str | int | None = None
    ema: bool | str = False
    layout: str | None = None
    transpose: Transpose = None
    transform: Transform = None
    forget_bias: ForgetBias = None

    def __post_init__(self) -> None:
        if self.layout not in (None, "tensorflow", "torch"):
            raise Error(f"layout must be 'tensorflow' or 'torch', not {self.layout!r}.")
        if isinstance(proposal := self.mapping, Proposal):
            proposal._require_settled()
            for name, own in ("transpose", proposal.transpose), ("transform", proposal._reshapes()):
                if own and isinstance(given := getattr(self, name), Mapping | None):
                    object.__setattr__(self, name, {**own, **(given or {})})


class Match:
    """`paired` are those of the target's `variables` that have a source in `pairs`.

    Each of them converts as this source needs. `reader` gives the values after the transform.
    """

    def __init__(self, target: Target, opened: Opened, options: Options) -> None:
        self.name, self.path = name_of_target(target), opened.reader.path
        self._strict, self._scope = options.strict, opened.scope
        average = options.ema if isinstance(options.ema, str) else AVERAGE if options.ema else None
        self.stored_names = _local_names(opened, average)
        self.rename = name_map.as_function(options.mapping, self.stored_names, self.path)
        self.sources, self._spare = name_pairs.list_sources(
            opened.reader, self.rename, average, opened.scope
        )
        groups = variable_table.all_forms(filled_destinations(target))
        candidates = [each for forms in groups for form in forms for each in form]
        pairs = name_pairs.pair(candidates, self.sources, _global_names(target, candidates))
        self.transform = ValueChanges(options.transform, self.stored_names, "transform", self.path)
        self.reader = ChangedReader(opened.reader, dict(self._transformed(opened, pairs)))
        self._shapes = {key: info.shape for key, info in self.reader.tensors.items()}
        paired_shapes = {name: self._shapes[each.key] for name, each in pairs.items()}
        self.variables = variable_table.choose_forms(groups, self._shapes, paired_shapes)
        self.pairs = {x.name: pairs[x.name] for x in self.variables if x.name in pairs}
        self._other_forms = {id(x.variable): x for forms in groups for x in reversed(forms[0])}
        self._resizable = module_state.resizable(module_state.parts_of(target))
        self._layouts = Layouts(
            self.variables,
            self.pairs,
            self.reader,
            options.layout,
            opened.origin,
            options.transpose,
        )
        paired = [each for each in self.variables if each.name in self.pairs]
        paired = [replace(each, chosen=self._layouts.conversion(each)) for each in paired]
        names = {name: f"{x.name} {x.second_name}" for name, x in self.pairs.items()}
        self.paired = cell_differences.with_forget_bias(paired, names, options.forget_bias)

    def local_name(self, source: Source) -> str:
        """The name that a mapping or a transform knows it by."""
        return source.name.removeprefix(f"{self._scope}/") if self._scope else source.name

    def _transformed(
        self, opened: Opened, pairs: Mapping[str, Source]
    ) -> Iterator[tuple[str, np.ndarray]]:
        for source in pairs.values():
            if self.transform.covers(name := self.local_name(source)):
                changed = self.transform(name, stored := opened.reader[source.key])
                if not np.array_equal(changed, stored, equal_nan=changed.dtype.kind == "f"):
                    yield source.key, changed

    def value(self, key: str) -> torch.Tensor:
        return as_tensor(self.reader[key], key)

    def report(self, used: Collection[str] = ()) -> RestoreReport:
        """`used` are the keys that something other than a variable has taken."""
        sources = {name: each.key for name, each in self.pairs.items()}
        taken = {*sources.values(), *used}
        rest = [key for key in self.reader if key not in taken]
        missing = [x for x in self.variables if not (x.is_optional or x.name in sources)]
        unused = [key for key in rest if key not in self._spare]
        by_shape = collections.defaultdict(list)
        for key in unused:
            by_shape[self._shapes[key]].append(key)
        return RestoreReport(
            copied=list(sources),
            missing=[name for x in missing for name in (x.tensors if x.role == "u" else [x.name])],
            unused=unused,
            sources=sources,
            ignored=[key for key in rest if key in self._spare],
            _fitting={each.name: _fitting(each, by_shape) for each in missing},
        )

    def problems(self, report: RestoreReport, slot_keys: SlotKeys, both_ways: bool) -> list[str]:
        """What does not fit. Unless `both_ways`, the source may have more than the target."""
        is_useless = not report.copied and bool(report.missing)
        is_incomplete = bool(report.missing or (both_ways and report.unused))
        has_leftovers = is_useless or (self._strict and is_incomplete)
        stored = {name: each.name for name, each in self.pairs.items()}
        if differences := cell_differences.refusals(self.paired, stored, self._shapes):
            return differences
        problems = report.leftovers(self.name, self.path) if has_leftovers else []
        scales = {each.name for each in self.variables if each.role == "scale"}
        if has_leftovers and report.missing and scales.issuperset(report.missing):
            problems.append(_NO_SCALE)
        elif has_leftovers and report.missing and report.unused:
            unfilled = (x.layer for x in self.variables if x.name in report.missing)
            is_attention = any(isinstance(x, nn.MultiheadAttention) for x in unfilled)
            differences = cell_differences.refusals(self.variables, stored, self._shapes)
            problems += differences or [_ATTENTION if is_attention else _PROPOSE]
        taken = set(map(self.local_name, self.pairs.values()))
        if not problems and (idle := [x for x in self.transform.names if x not in taken]):
            problems.append(
                f"transform names {listing(idle)}, which no variable takes (averages go by the "
                "name of their variable)"
            )
        wrong = [
            problem
            for each in self.paired
            for key in self._keys(each, slot_keys)
            if (problem := self._misfit(each, key))
        ]
        return [*problems, listing(wrong, 4)] if wrong else problems

    def error(self, problems: list[str]) -> Error:
        return mismatch_error(problems, self.name, self.path)

    def refuse_guesses(self, slot_keys: SlotKeys, own_too: bool = False) -> None:
        """Raises if a layout is in doubt. With `own_too`, the target's values count as well."""
        doubts = []
        for each in self.paired:
            stored = map(self.value, self._keys(each, slot_keys))
            if axes := self._layouts.doubt(each, chain(stored, [each.variable] * own_too)):
                doubts.append((each, axes))
        if doubts:
            names = (f"{each.name} {list(each.shape)}" for each, _ in doubts)
            raise Error(
                f"The values in {self.path} fit {listing(names)} whether or not they are "
                f"transposed, and nothing shows which layout {self.name} needs. Nothing was "
                "copied. To convert between TensorFlow's [..., in, out] and torch's [out, in, "
                f"...], pass {self._layouts.advice(doubts)}; give False to copy one as it is "
                "stored. A key may also be a layer or its class, and a lone True or False speaks "
                "for all."
            )

    def _keys(self, destination: Destination, slot_keys: SlotKeys) -> list[str]:
        """The stored keys of a variable and of its optimizer's slots."""
        return [self.pairs[destination.name].key, *slot_keys.get(destination.name, {}).values()]

    def _misfit(self, destination: Destination, key: str) -> str | None:
        info, variable = self.reader.tensors[key], destination.variable
        title = key if key == destination.name else f"{key} (for {destination.name})"
        if key in self.reader.changed:
            title += ", after the transform,"
        if (conversion := destination.chosen) is None:
            layer = type(destination.layer).__name__
            other = self._other_forms.get(id(variable), destination)
            hint = f" (map it to {other.name}, or its scope to the layer)" if other.form else ""
            return (
                f"{title} cannot be converted: TensorFlow arranges a {layer} in another way{hint}"
            )
        may_resize = conversion.axes is None and destination.name in self._resizable
        if destination.form and info.shape not in destination.shapes:
            return (
                f"{title} is {list(info.shape)} in {self.path}, but {self.name} takes "
                f"{list(destination.shapes[0])}{cell_differences.size_note(destination)}"
            )
        if info.shape not in destination.shapes and not may_resize:
            note = ""
            if conversion.axes is not None:
                note = f", which takes {list(conversion.shapes[0])} to transpose"
            if info.shape == destination.shape:
                note += f" (transpose={{{destination.name!r}: False}} copies it as it is)"
            elif orders := rival_orders(info.shape, destination.shape, harmless_too=True):
                note += f" ({self._layouts.advice([(destination, orders[0])])} makes it fit)"
            return (
                f"{title} is {list(info.shape)} in {self.path} but "
                f"{list(variable.shape)} in {self.name}{note}"
            )
        is_known = info.dtype_name in DTYPE_NAMES
        if not (is_known and torch.can_cast(as_torch_dtype(info.dtype), variable.dtype)):
            return f"{title} is {info.dtype_name}, which {dtype_name(variable.dtype)} cannot hold"
        return None


def filled_destinations(target: Target) -> list[Destination]:
    found = destinations(target)
    if empty := [x.name for x in found if nn.parameter.is_lazy(x.variable) or x.variable.is_meta]:
        raise Error(
            f"{name_of_target(target)} has variables without memory: {listing(empty)}. Call a lazy "
            "module once, or move it off the meta device with to_empty, and then restore it."
        )
    return found


def _local_names(opened: Opened, average: str | None) -> list[str]:
    """The names that a mapping may speak of."""
    reader, prefix = opened.reader, f"{opened.scope}/" if opened.scope else ""
    stored = [name for key in reader if (name := tensor_names.plain(key)).startswith(prefix)]
    if prefix and not stored:
        scopes = dict.fromkeys(name.partition("/")[0] for name in reader if "/" in name)
        raise Error(
            f"{reader.path} has no network called {opened.scope!r}. Its outer scopes are "
            f"{listing(scopes) or 'none'}; pick with network=."
        )
    local = [name.removeprefix(prefix) for name in stored]
    if average:  # a file may hold the averages alone
        local += [name.removesuffix(f"/{average}") for name in local]
    return local + [name for values in opened.state.values() for name in values]


def _global_names(target: Target, variables: Sequence[Destination]) -> dict[str, list[str]]:
    """A TensorFlow session stored a network's variables under its name or its scope."""
    if not isinstance(target, Network):
        return {}
    scoped = {local: name for name, local in target.var_global_to_local.items()}
    return {
        each.name: [
            f"{target.name}/{each.name}",
            scoped.get(each.name, f"{target.scope}/{each.name}"),
        ]
        for each in variables
    }


def _fitting(destination: Destination, by_shape: Mapping[Shape, list[str]]) -> list[str]:
    """The stored keys whose shape and role would suit a variable."""
    own = destination.shape
    found: dict[str, str] = {}
    for shape, keys in by_shape.items():
        is_open = not destination.has_known_layout and rival_orders(shape, own, harmless_too=True)
        if shape in destination.shapes or is_open:
            found |= {key: tensor_names.plain(key) for key in keys}
        elif shape == own:
            found |= {key: key for key in keys if destination.is_called_as_in_torch(key)}
    usual = [key for key, name in found.items() if destination.may_be_called(name, False)]
    return usual or [key for key, name in found.items() if destination.may_be_called(name)]
