"""Filling a network from a reader: check everything, read everything, and only then write."""

import torch
from torch import nn

from torchtfutil.arrays import DTYPE_NAMES, as_tensor, as_torch_dtype, dtype_name
from torchtfutil.checkpoints import mapping as mappings
from torchtfutil.checkpoints import pairing
from torchtfutil.checkpoints.pairing import RestoreReport, Source
from torchtfutil.checkpoints.slots import StoredSlots
from torchtfutil.checkpoints.torch_layers import Destination, destinations
from torchtfutil.compat.checkpoints import naming
from torchtfutil.compat.checkpoints.reader import CheckpointReader
from torchtfutil.errors import Error, listing
from torchtfutil.network.copying import mismatch_error, warn_of_missing
from torchtfutil.network.module_body import module_variables
from torchtfutil.network.network import Network
from torchtfutil.training.optimizer import Optimizer
from torchtfutil.variables import assign

LAYOUTS = (None, "tensorflow", "torch")
_NO_SCALE = (
    "TensorFlow's norms may have no gamma (scale=False); if so, pass strict=False to keep the ones"
)


def target_name(target: Network | nn.Module) -> str:
    return target.name if isinstance(target, Network) else type(target).__name__


class Filling:
    """`layout` is that of the stored kernels; with `None`, each one's name decides."""

    def __init__(
        self,
        target: Network | nn.Module,
        reader: CheckpointReader,
        *,
        mapping: mappings.NameMapping = None,
        layout: str | None = None,
        average: str | None = None,
        scope: str = "",
    ) -> None:
        self._name, self._reader, self._layout = target_name(target), reader, layout
        self._destinations = _destinations(target)
        prefix = f"{scope}/" if scope else ""
        stored = [name for key in reader if (name := naming.plain(key)).startswith(prefix)]
        if scope and not stored:
            scopes = dict.fromkeys(name.partition("/")[0] for name in reader if "/" in name)
            raise Error(
                f"{reader.path} has no network called {scope!r}. Its outer scopes are "
                f"{listing(scopes) or 'none'}; pick with network=."
            )
        local = [name.removeprefix(prefix) for name in stored]
        if average:  # a file may hold the averages alone
            local += [name.removesuffix(f"/{average}") for name in local]
        self._rename = mappings.as_function(mapping, local, reader.path)
        sources, self._spare = pairing.list_sources(reader, self._rename, average, scope)
        self._pairs = pairing.pair(self._destinations, sources, _global_names(target))
        self._paired = [each for each in self._destinations if each.name in self._pairs]

    def run(self, strict: bool, optimizer: Optimizer | None = None) -> RestoreReport:
        slots = None if optimizer is None else StoredSlots(self._reader, optimizer, self._rename)
        slot_keys = {
            each.name: keys
            for each in self._paired
            if slots and (keys := slots.keys_for(self._pairs[each.name].name))
        }
        self._check(self._report(set()), strict, slot_keys)
        values = [self._value(each, self._pairs[each.name].key) for each in self._paired]
        if optimizer is not None and slots is not None:
            if not slot_keys:
                raise Error(
                    f"{self._reader.path} has no {slots.kind} slots for the variables of "
                    f"{self._name}. Nothing was copied; restore without optimizer=."
                )
            carried = [
                (
                    each.variable,
                    {k: self._value(each, key) for k, key in slot_keys[each.name].items()},
                )
                for each in self._paired
                if each.name in slot_keys
            ]
            optimizer._take_slots(carried, slots.shared())
        assign((d.name, d.variable, v) for d, v in zip(self._paired, values, strict=True))
        report = self._report(slots.used if slots else set())
        warn_of_missing(report, self._name, self._reader.path)
        return report

    def _report(self, used_slots: set[str]) -> RestoreReport:
        sources = {each.name: self._pairs[each.name].key for each in self._paired}
        used = {*sources.values(), *used_slots}
        rest = [key for key in self._reader if key not in used]
        return RestoreReport(
            copied=list(sources),
            missing=[
                d.name for d in self._destinations if not (d.name in sources or d.is_optional)
            ],
            unused=[key for key in rest if key not in self._spare],
            sources=sources,
            ignored=[key for key in rest if key in self._spare],
        )

    def _check(
        self, report: RestoreReport, strict: bool, slot_keys: dict[str, dict[str, str]]
    ) -> None:
        is_useless = not report.copied and bool(report.missing)
        problems = report.leftovers(self._name, self._reader.path) if strict or is_useless else []
        missing = set(report.missing)
        if (
            strict
            and missing
            and all(d.is_norm_scale for d in self._destinations if d.name in missing)
        ):
            problems.append(_NO_SCALE)
        wrong = [
            problem
            for each in self._paired
            for key in (self._pairs[each.name].key, *slot_keys.get(each.name, {}).values())
            if (problem := self._misfit(each, key))
        ]
        if problems or wrong:
            all_problems = [*problems, listing(wrong, 4)] if wrong else problems
            raise mismatch_error(all_problems, self._name, self._reader.path)

    def _misfit(self, destination: Destination, key: str) -> str | None:
        info, variable = self._reader.tensors[key], destination.variable
        title = key if key == destination.name else f"{key} (for {destination.name})"
        is_tensorflows = self._has_tensorflow_layout(destination)
        if destination.is_rearranged and is_tensorflows:
            layer = type(destination.layer).__name__
            return f"{title} cannot be converted: TensorFlow arranges a {layer} in another way"
        shapes = destination.tensorflow_shapes() if is_tensorflows else [tuple(variable.shape)]
        if info.shape not in shapes:
            converts = is_tensorflows and destination.is_kernel
            note = f", which takes {list(shapes[0])} in TensorFlow's layout" if converts else ""
            return (
                f"{title} is {list(info.shape)} in {self._reader.path} but "
                f"{list(variable.shape)} in {self._name}{note}"
            )
        is_known = info.dtype_name in DTYPE_NAMES
        if not (is_known and torch.can_cast(as_torch_dtype(info.dtype), variable.dtype)):
            return f"{title} is {info.dtype_name}, which {dtype_name(variable.dtype)} cannot hold"
        return None

    def _has_tensorflow_layout(self, destination: Destination) -> bool:
        if not (destination.is_kernel or destination.is_rearranged):
            return False
        if self._layout is not None:
            return self._layout == "tensorflow"
        source = self._pairs[destination.name]
        is_torchs = destination.is_called_as_in_torch(source.name)
        if is_torchs is None and source.key == source.name:  # unlike an object checkpoint's key
            return self._decide_by_shape(destination, source)
        return not is_torchs

    def _decide_by_shape(self, destination: Destination, source: Source) -> bool:
        """A variable called just `weight` may come from either side."""
        shape = self._reader.tensors[source.key].shape
        if shape != destination.variable.shape:
            return True
        if destination.is_kernel and shape in destination.tensorflow_shapes():
            raise Error(
                f"{source.name} {list(shape)} in {self._reader.path} fits {destination.name} "
                "whether or not it is transposed. Pass layout='tensorflow' or layout='torch'."
            )
        return False

    def _value(self, destination: Destination, key: str) -> torch.Tensor:
        value, dtype = as_tensor(self._reader[key], key), destination.variable.dtype
        if not _survives_cast(value, dtype):
            problem = f"{key} has values beyond the range of {dtype_name(dtype)}"
            raise mismatch_error([problem], self._name, self._reader.path)
        is_tensorflows = self._has_tensorflow_layout(destination)
        return destination.from_tensorflow(value) if is_tensorflows else value


def _survives_cast(value: torch.Tensor, dtype: torch.dtype) -> bool:
    """Rounding is accepted, and overflow is not."""
    if value.dtype == dtype:
        return True
    cast = value.to(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.equal(cast.isfinite(), value.isfinite())
    return torch.equal(cast.double(), value.double())


def _destinations(target: Network | nn.Module) -> list[Destination]:
    root = target.module if isinstance(target, Network) else target
    variables = target.vars if isinstance(target, Network) else module_variables(target)
    if empty := [k for k, v in variables.items() if nn.parameter.is_lazy(v) or v.is_meta]:
        raise Error(
            f"{target_name(target)} has variables without memory: {listing(empty)}. Call a lazy "
            "module once, or move it off the meta device with to_empty, and then restore it."
        )
    return destinations(variables, root)


def _global_names(target: Network | nn.Module) -> dict[str, list[str]]:
    """A TensorFlow session stored a network's variables under its name or its scope."""
    if not isinstance(target, Network):
        return {}
    scoped = {local: name for name, local in target.var_global_to_local.items()}
    return {name: [f"{target.name}/{name}", scoped[name]] for name in target.vars}
