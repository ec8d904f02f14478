"""Deciding which stored tensor belongs in which variable, from names alone."""

import collections
import difflib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchtfutil.base.errors import Error, counted, listing
from torchtfutil.base.names import join_path
from torchtfutil.checkpoints.name_map import Rename
from torchtfutil.checkpoints.recurrent_cells import CellVariable, cell_keys
from torchtfutil.checkpoints.torch_layers import Destination
from torchtfutil.compat.formats.checkpoints import tensor_names
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader
from torchtfutil.network.variable_copies import CopyReport

AVERAGE = "ExponentialMovingAverage"


class Recipe:
    """The source and the options of a call of `restore`, for `save_checkpoint`."""

    def __init__(self, source: Any, options: Any) -> None:
        is_path = isinstance(source, str | os.PathLike)
        self.source = os.path.abspath(os.path.expanduser(source)) if is_path else source
        self.options = options

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored report is plain data, without the functions and networks that this may hold."""
        return type(None), ()


@dataclass(frozen=True)
class RestoreReport(CopyReport):
    """What `restore` copied and left over.

    `sources` gives the stored name of each variable in `copied`. `ignored` was left out on purpose:
    by the mapping, or because only training needs it.
    """

    sources: dict[str, str] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    # For each missing variable, the unused ones that fit it in shape and role.
    _fitting: dict[str, list[str]] | None = field(default=None, repr=False, compare=False)
    _recipe: Recipe | None = field(default=None, repr=False, compare=False)

    def nearest(self, name: str) -> str | None:
        """The name most like this missing or unused one, of the other side's leftovers that fit."""
        if self._fitting is None:
            others = self.unused if name in self.missing else self.missing
        elif name in self.missing:
            others = self._fitting.get(name, [])
        else:
            others = [each for each, fitting in self._fitting.items() if name in fitting]
        by_key = {_comparable(each): each for each in others}
        found = difflib.get_close_matches(_comparable(name), by_key, 1, 0)
        return by_key[found[0]] if found else None

    def leftovers(self, target: str = "the target", source: str = "the source") -> list[str]:
        """A line for each side that has unmatched names, with the nearest on the other side."""
        sides = ((target, self.missing), (source, self.unused))
        return [f"only in {side}: {self._with_nearest(names)}" for side, names in sides if names]

    def _with_nearest(self, names: list[str], limit: int = 8) -> str:
        hints = [(name, self.nearest(name)) for name in names[:limit]]
        shown = [f"{name} (nearest: {near})" if near else name for name, near in hints]
        return listing([*shown, *names[limit:]], limit)


@dataclass
class Source:
    """A stored variable. `key` is the tensor to read, which may be its moving average.

    `second_name` is the name that the variable had before an object checkpoint gave it a key.
    """

    name: str
    key: str
    renamed: str
    second_name: str | None = None


def list_sources(
    reader: CheckpointReader, rename: Rename, average: str | None, scope: str
) -> tuple[list[Source], set[str]]:
    """The stored variables, and the keys that may stay unused without an error."""
    keys = {tensor_names.plain(key): key for key in reader}
    spare = tensor_names.training_only(reader)
    shadows = {}
    for name, key in keys.items():
        if (suffix := name.rpartition("/")[2]) in (AVERAGE, average):
            spare.add(key)
            if suffix == average:
                shadows[tensor_names.owner_of(name, keys) or name.rpartition("/")[0]] = key
    if average and not shadows:
        raise Error(f"{reader.path} holds no moving averages: no name ends in /{average}.")
    objects, sources = tensor_names.stored_objects(reader), []
    own_names = {key: name for each in objects for key, name in each.items() if name}
    for name, key in (keys | shadows).items():
        local = name.removeprefix(f"{scope}/") if scope else name
        is_wanted = reader.tensors[key].is_numeric and (not scope or local != name)
        try:
            renamed = rename(local) if is_wanted else None
        except LookupError as error:
            if key not in spare:
                raise Error(f"mapping has no answer for {local!r}: {error!r}.") from error
            renamed = None
        if renamed is None or name in shadows:
            spare.add(keys.get(name, key))
        if renamed is not None:
            second = own_names.get(key) if renamed == local else None
            sources.append(Source(name, key, tensor_names.plain(renamed), second))
            if name in shadows:
                spare.discard(key)
    return sources, spare


def pair(
    destinations: Sequence[Destination],
    sources: Iterable[Source],
    global_names: Mapping[str, Sequence[str]],
) -> dict[str, Source]:
    """From each destination's name to its source, if it has one."""
    exact, loose, second = (collections.defaultdict[str, list[Source]](list) for _ in range(3))
    has_cells = any(isinstance(each, CellVariable) for each in destinations)
    for source in sources:
        exact[source.renamed].append(source)
        for key in _loose_keys(source.renamed, has_cells):
            loose[key].append(source)
        for key in _loose_keys(source.second_name, has_cells) if source.second_name else ():
            second[key].append(source)

    pairs: dict[str, Source] = {}
    taken: set[str] = set()
    for table in (exact, loose, second):  # so that a guess never takes what a sure match needs
        for destination in destinations:
            if destination.name in pairs:
                continue
            for name in [destination.name, *global_names.get(destination.name, ())]:
                wanted = [name] if table is exact else _accepted_keys(destination, name)
                found = {s.name: s for k in wanted for s in table.get(k, ()) if s.name not in taken}
                if len(found) > 1:
                    raise Error(
                        f"{counted(len(found), 'stored variable')} could fill {destination.name}: "
                        f"{listing(found)}. Choose one with mapping=. Nothing was copied."
                    )
                if found:
                    (pairs[destination.name],) = found.values()
                    taken.update(found)
                    break
    return pairs


def _key(name: str) -> str:
    """torch separates scopes with dots, and TensorFlow with slashes."""
    return name.replace(".", "/")


def _comparable(name: str) -> str:
    """The name in torch's words. Otherwise `kernel` would look more like `bias` than `weight`."""
    key = re.sub(r"(kernel|weights|gamma|\bw)$", "weight", _key(tensor_names.plain(name)).lower())
    return re.sub(r"(biases|beta|\bb)$", "bias", key).replace("moving_", "running_")


def _loose_keys(name: str, as_cell: bool) -> set[str]:
    """The name, also with its ending (such as `W` or `mean/EMA`) in lower case, or as a cell's."""
    key = _key(name)
    lowered = re.sub(r"[^/]+(/EMA)?$", lambda ending: ending[0].lower(), key, count=1)
    return {key, lowered, *(cell_keys(key) if as_cell else ())}


def _accepted_keys(destination: Destination, name: str) -> list[str]:
    prefix = name.removesuffix(destination.name).removesuffix("/")
    scope = _key(join_path(prefix, destination.scope))
    if isinstance(destination, CellVariable):
        return [_key(name), *destination.keys_in(scope)]
    return [_key(name), *(join_path(scope, other) for other in destination.endings)]
