"""Deciding in which order a stored tensor's axes go into its variable."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from torchtfutil.base.errors import Error, listing, suggestion
from torchtfutil.checkpoints import uses
from torchtfutil.checkpoints.axes import (
    Axes,
    Conversion,
    Shape,
    inverse,
    permuted,
    rival_orders,
    to_torch,
)
from torchtfutil.checkpoints.name_map import scopes_of
from torchtfutil.checkpoints.name_pairs import Source
from torchtfutil.checkpoints.torch_layers import Destination
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader

Statement = bool | Sequence[int]
Transpose = Mapping[Any, Statement] | bool | None
Kind = tuple[Any, ...]


class Layouts:
    """`layout` and `transpose` are as in `restore`.

    `origin` is "torch" or "tensorflow", if the file says which made its network.
    """

    def __init__(
        self,
        destinations: Sequence[Destination],
        pairs: Mapping[str, Source],
        reader: CheckpointReader,
        layout: str | None,
        origin: str | None,
        transpose: Transpose,
    ) -> None:
        self._paired = [each for each in destinations if each.name in pairs]
        self._pairs, self._reader, self._layout, self._origin = pairs, reader, layout, origin
        self._stated = _statements(transpose, destinations)
        self._uses: dict[nn.Module, dict[int, uses.Uses]] = {}
        self._is_state_dict = any(
            each.is_called_as_in_torch(pairs[each.name].name) for each in self._paired
        )

    def conversion(self, destination: Destination) -> Conversion | None:
        """How to convert the stored tensor. `None` if transposing is not enough."""
        if destination.form:
            return Conversion(destination.shapes)
        if (stated := self._stated.get(destination.name)) is None:
            is_known = destination.is_kernel or destination.is_rearranged
            stated = is_known and self._needs_transposing(destination)
            if stated and destination.is_rearranged:
                return None
        return _conversion(destination, stated)

    def doubt(self, destination: Destination, values: Iterable[torch.Tensor]) -> Axes | None:
        """A transposition that would fit too and change the values, if nothing rules it out."""
        if destination.name in self._stated or destination.has_known_layout:
            return None
        if self._stored_shape(destination) != destination.shape:
            return None
        rivals = rival_orders(destination.shape, destination.shape)
        if not rivals or self._is_in_own_layout(destination):
            return None
        return next((x for v in values for x in rivals if not torch.equal(v, v.permute(x))), None)

    def advice(self, orders: Sequence[tuple[Destination, Axes]]) -> str:
        """The `transpose=` argument that asks for these orders of axes."""
        entries = (f"{each.name!r}: {axes == _other_layout(each) or axes}" for each, axes in orders)
        return f"transpose={{{listing(entries)}}}"

    def _stored_shape(self, destination: Destination) -> Shape:
        return self._reader.tensors[self._pairs[destination.name].key].shape

    def _stored_layout(self, destination: Destination) -> str | None:
        """Whether the stored tensor has the layout of "torch" or "tensorflow". `None` if unsure."""
        if self._layout or self._origin == "tensorflow":
            return self._layout or self._origin
        source = self._pairs[destination.name]
        is_torchs = destination.is_called_as_in_torch(source.name)
        if is_torchs or (is_torchs is None and (self._origin or self._is_state_dict)):
            return "torch"
        if self._is_state_dict and "/" not in source.name and not destination.is_scoped:
            return None  # a state_dict's layer with an unusual name for its kernel
        # An object checkpoint's key, or an average's, is TensorFlow's whatever the name.
        is_open = self._origin or (is_torchs is None and source.key == source.name)
        return None if is_open else "tensorflow"

    def _needs_transposing(self, destination: Destination) -> bool:
        """For a layer that we know: whether the stored tensor has TensorFlow's layout."""
        layout, shape = self._stored_layout(destination), self._stored_shape(destination)
        if layout == "torch" or shape != destination.shape:
            return layout != "torch"
        if not destination.is_kernel or shape not in destination.transposition.shapes:
            return layout == "tensorflow"
        if layout is None and rival_orders(shape, shape):
            raise Error(
                f"{self._pairs[destination.name].name} {list(shape)} in {self._reader.path} fits "
                f"{destination.name} whether or not it is transposed. Pass layout='tensorflow' if "
                "it is [..., in, out], or layout='torch' if it is [out, in, ...]."
            )
        return not self._has_tensorflows_layout(destination)

    def _is_in_own_layout(self, destination: Destination) -> bool:
        """For a layer that we do not know: whether the stored tensor is laid out as it is."""
        layout = self._stored_layout(destination)
        if layout is None and destination.is_scoped and not destination.is_traced:
            return True  # a torch function made both the file and the target
        if layout == ("tensorflow" if self._has_tensorflows_layout(destination) else "torch"):
            return True
        return self._kind(destination) in self._settled_kinds

    @functools.cached_property
    def _settled_kinds(self) -> set[Kind | None]:
        """The kinds with a variable that fits only untransposed, which settles its square ones."""
        return {
            self._kind(each)
            for each in self._paired
            if not (each.has_known_layout or each.name in self._stated)
            and self._stored_shape(each) == each.shape
            and not rival_orders(each.shape, each.shape, harmless_too=True)
        } - {None}

    def _kind(self, destination: Destination) -> Kind | None:
        """A key shared by variables that the same code uses. `None` if that is not known."""
        layer, rank = destination.layer, len(destination.shape)
        if destination.is_traced:
            return destination.name.rpartition("/")[2], rank
        if destination.is_scoped:
            return (seen, rank) if (seen := self._uses_of(destination)) else None
        is_users = layer is not None and not type(layer).__module__.startswith("torch.")
        return (type(layer), destination.attribute, rank) if is_users else None

    def _has_tensorflows_layout(self, destination: Destination) -> bool:
        layer = destination.layer
        is_changed = isinstance(layer, nn.Linear) and type(layer).forward is not nn.Linear.forward
        if destination.is_traced or not (destination.is_scoped or is_changed):
            return destination.is_traced
        return uses.are_tensorflows(self._uses_of(destination))

    def _uses_of(self, destination: Destination) -> uses.Uses | None:
        layer = destination.layer
        assert layer is not None
        if layer not in self._uses:
            self._uses[layer] = uses.watch(layer, [*layer.parameters(), *layer.buffers()])
        return self._uses[layer].get(id(destination.variable))


def stated_conversions(
    transpose: Transpose, destinations: Sequence[Destination]
) -> dict[str, Conversion]:
    """The conversions that `transpose=` asks for, by the variables' names."""
    stated = _statements(transpose, destinations)
    return {x.name: _conversion(x, stated[x.name]) for x in destinations if x.name in stated}


def _conversion(destination: Destination, stated: Statement) -> Conversion:
    if stated is False:
        return Conversion([destination.shape])
    if stated is True and destination.is_kernel:
        return destination.transposition
    axes = _other_layout(destination) if stated is True else tuple(stated)
    return Conversion([permuted(destination.shape, inverse(axes))], axes)


def _other_layout(destination: Destination) -> Axes:
    """The order of axes that `transpose=True` stands for."""
    axes = to_torch(len(destination.shape))
    return inverse(axes) if destination.is_traced else axes


def _statements(transpose: Transpose, destinations: Sequence[Destination]) -> dict[str, Statement]:
    """What `transpose=` says of each variable. The most specific key decides."""
    if not isinstance(transpose, Mapping | bool | None):
        raise Error(f"transpose must be True, False or a dict, not {transpose!r:.80}.")
    if transpose is None:
        return {}
    table = {"": transpose} if isinstance(transpose, bool) else dict(transpose)
    stated, known = {}, {""}
    for each in (x for x in destinations if not x.form):
        keys: list[Any] = [each.name]
        if not each.has_known_layout:
            keys += [*type(each.layer).__mro__, *scopes_of(each.name), ""]
        known.update(keys)
        if (key := next((key for key in keys if key in table), None)) is not None:
            stated[each.name] = _checked(table[key], each)
    if unknown := [key for key in table if key not in known]:
        key, names = unknown[0], [each for each in known if isinstance(each, str)]
        raise Error(
            f"The key {key!r} of transpose is no variable of the target, nor a layer or class "
            f"that holds one of unknown layout.{suggestion(str(key), names)}"
        )
    return stated


def _checked(statement: Any, destination: Destination) -> Statement:
    rank = len(destination.shape)
    if isinstance(statement, bool):
        return statement and rank > 1
    is_order = isinstance(statement, list | tuple) and all(type(x) is int for x in statement)
    if not (is_order and sorted(statement) == list(range(rank))):
        raise Error(
            f"transpose takes True, False or an order of the axes 0 to {rank - 1} for "
            f"{destination.name} {list(destination.shape)}, not {statement!r:.80}."
        )
    return statement
