"""`restore`: stored values into a network that exists already."""

from dataclasses import replace
from typing import Literal

import torch
from torch import nn

from torchtfutil.base.arrays import dtype_name, for_torch
from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.base.maths import survives_cast
from torchtfutil.checkpoints import cell_differences
from torchtfutil.checkpoints.cell_differences import ForgetBias
from torchtfutil.checkpoints.layouts import Transpose
from torchtfutil.checkpoints.name_map import NameMapping
from torchtfutil.checkpoints.name_pairs import Recipe, RestoreReport
from torchtfutil.checkpoints.other_state import OtherState
from torchtfutil.checkpoints.recurrent_cells import CellVariable
from torchtfutil.checkpoints.singular_vectors import SingularVector
from torchtfutil.checkpoints.stored_slots import StoredSlots
from torchtfutil.checkpoints.torch_layers import Destination, Values
from torchtfutil.checkpoints.transforms import Transform
from torchtfutil.checkpoints.value_sources import Opened, ValueSource, open_source, stored_network
from torchtfutil.checkpoints.variable_match import Match, Options, SlotKeys
from torchtfutil.compat.formats.checkpoints.bundle import BundleReader
from torchtfutil.compat.formats.checkpoints.v1 import V1Reader
from torchtfutil.network import module_state
from torchtfutil.network.network import Network
from torchtfutil.network.spectral_norms import refit_spectral_norms
from torchtfutil.network.variable_copies import warn_of_missing
from torchtfutil.storage.stored_file import StoredFile
from torchtfutil.training.optimizer import Optimizer


def restore(
    target: Network | nn.Module,
    path: ValueSource,
    *,
    mapping: NameMapping = None,
    strict: bool = True,
    network: str | int | None = None,
    ema: bool | str = False,
    optimizer: Optimizer | None = None,
    layout: Literal["tensorflow", "torch"] | None = None,
    transpose: Transpose = None,
    transform: Transform = None,
    forget_bias: ForgetBias = None,
) -> RestoreReport:
    """Fill `target` from a checkpoint, a saved file or a pickle, running none of its code.

    `path` may also be a dict of arrays or tensors, a `Network` or a module. Torch's layers get
    TensorFlow's names and layouts converted. Nothing changes unless all fits.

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
    - `transform` changes stored values before their layout is converted: a dict from stored names
      to functions of an array, or one function of the name and the array.
    - `forget_bias` is that of TensorFlow's LSTM cells, which no file holds: a number, or a dict by
      the target's layers. The default is TensorFlow's, 1.
    """
    if not isinstance(target, nn.Module):
        raise Error(f"restore fills a Network or an nn.Module, not a {type(target).__name__}.")
    options = Options(mapping, strict, network, ema, layout, transpose, transform, forget_bias)
    opened = open_source(path, target, network)
    with opened.reader:
        report = _Transaction(target, opened, options).run(for_torch(optimizer))
    return replace(report, _recipe=Recipe(path, options))


def restore_from(
    target: Network | nn.Module, file: StoredFile, strict: bool, network: str | int | None
) -> RestoreReport:
    """For a resumed run: the networks get exactly their stored state, frozen layers included."""
    opened = stored_network(file, target, network)._replace(is_built_alike=True)
    return _Transaction(target, opened, Options(strict=strict)).run(exact=True)


class _Transaction:
    """Checks everything, reads everything, and only then writes."""

    def __init__(self, target: Network | nn.Module, opened: Opened, options: Options) -> None:
        self._opened, self._parts = opened, module_state.parts_of(target)
        self._match = match = Match(target, opened, options)
        self._other = OtherState(
            self._parts, opened.state, match.rename, match.sources, opened.reader
        )

    def run(self, optimizer: Optimizer | None = None, exact: bool = False) -> RestoreReport:
        """`exact` is for resuming a run: it also unfreezes layers and resizes buffers."""
        match, reader = self._match, self._opened.reader
        slots = None if optimizer is None else StoredSlots(reader, optimizer, match.rename)
        slot_keys = {
            name: keys
            for name, source in match.pairs.items()
            if slots and (keys := slots.keys_for(source.name))
        }
        self._refuse_other_training(slot_keys)
        if problems := match.problems(self._report(set()), slot_keys, both_ways=True):
            raise match.error(problems)
        match.refuse_guesses(slot_keys)
        values: Values = {}
        for each in match.paired:
            values |= each.to_torch(self._value(each, match.pairs[each.name].key), values)
        tensors = {name: x for each in match.paired for name, x in each.tensors.items()}
        self._warn_of_other_functions()
        if optimizer is not None and slots is not None:
            if not slot_keys:
                raise Error(
                    f"{match.path} has no {slots.kind} slots for the variables of "
                    f"{match.name}. Nothing was copied; restore without optimizer=."
                )
            carried = [(tensors[name], own) for name, own in self._slots(slot_keys).items()]
            optimizer._take_slots(carried, slots.shared())
        report = self._report(slots.used if slots else set())
        if not self._opened.is_built_alike:
            self._other.keep_own_buffers(match.name)
        other = self._other.chosen(not report.missing, exact)
        assignments = [(name, tensors[name], value) for name, value in values.items()]
        module_state.fill(self._parts, assignments, other, exact)
        self._refit_spectral_norms({id(tensors[name]) for name in values})
        # No checkpoint of TensorFlow's has extra state, so its absence is no error.
        report.missing.extend(self._other.report.missing)
        report.missing.extend(self._other.unmatched_buffers())
        warn_of_missing(report, match.name, match.path)
        return report

    def _report(self, used_slots: set[str]) -> RestoreReport:
        other = self._other
        report = self._match.report({*used_slots, *other.sources.values(), *other.report.unused})
        report.sources.update(other.sources)
        report.copied.extend(other.sources)
        report.unused.extend(other.report.unused)
        return report

    def _value(self, destination: Destination, key: str) -> torch.Tensor:
        value, dtype = self._match.value(key), destination.variable.dtype
        if not survives_cast(value, dtype):
            raise self._match.error([f"{key} has values beyond the range of {dtype_name(dtype)}"])
        return value

    def _slots(self, slot_keys: SlotKeys) -> dict[str, Values]:
        """Each tensor's slots, which are laid out as it is."""
        slots: dict[str, Values] = {}
        for each in self._match.paired:
            is_cell = isinstance(each, CellVariable)
            linear = replace(each, forget_bias=None) if isinstance(each, CellVariable) else each
            for slot, key in slot_keys.get(each.name, {}).items():
                earlier = {
                    name: slots.get(name, {}).get(slot, torch.zeros_like(tensor))
                    for name, tensor in each.tensors.items()
                    if is_cell
                }
                for name, value in linear.to_torch(self._value(each, key), earlier).items():
                    if each.tensors[name].requires_grad or not is_cell:
                        slots.setdefault(name, {})[slot] = value
        return slots

    def _refuse_other_training(self, slot_keys: SlotKeys) -> None:
        """Raises where the stored slots would not carry TensorFlow's training on."""
        match = self._match
        trained = [each for each in match.paired if each.name in slot_keys]
        if changed := [x.name for x in trained if match.pairs[x.name].key in match.reader.changed]:
            raise Error(
                f"The transform changes {listing(changed)}, so the stored slots no longer suit "
                "them. Nothing was copied; restore without optimizer=."
            )
        sums = [
            list(x.tensors.items()) for x in trained if isinstance(x, CellVariable) and x.is_sum
        ]
        if doubled := [name for _, (name, second) in sums if second.requires_grad]:
            raise Error(
                "torch's cells add two biases where TensorFlow's have one, which would then move "
                f"twice as fast. Nothing was copied. Freeze {listing(doubled)} with "
                "requires_grad_(False), or restore without optimizer=."
            )

    def _warn_of_other_functions(self) -> None:
        match = self._match
        if isinstance(self._opened.reader, BundleReader | V1Reader):
            keys = {name: each.key for name, each in match.pairs.items()}
            cell_differences.warn_of_old_keras(match.paired, keys)
        if other := [
            x for x in match.paired if isinstance(x, SingularVector) and not x.has_same_matrix
        ]:
            warn(
                f"torch takes the spectral norm of {listing(x.kernel.name for x in other)} over "
                "other axes than TensorFlow. The outputs agree in eval(), but a call in train() "
                f"moves to another norm. {other[0].advice}"
            )

    def _refit_spectral_norms(self, filled: set[int]) -> None:
        """Recomputes singular vectors, unless the source gave some that suit the new kernel."""
        paired = self._match.paired
        converted = {each.layer for each in paired if isinstance(each, SingularVector)}
        for each in paired:
            if each.attribute in ("weight_orig", "original") and each.layer is not None:
                is_stale = each.conversion.axes and each.layer not in converted
                if is_stale or not filled.issuperset(map(id, each.layer.buffers())):
                    refit_spectral_norms(each.layer)
