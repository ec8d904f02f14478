"""The keywords of `run` that hold one value for each row.

An array as long as the batch may be that long by chance, as one gain for each of three channels is
beside three rows. Only the network can tell, so it is tried on another number of rows.
"""

import itertools
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import DTYPE_NAMES, as_array, as_tensor
from torchtfutil.base.errors import Error, counted, listing, suggestion
from torchtfutil.base.structures import leaves, map_leaves
from torchtfutil.network.body import BuiltNetwork

#: Calls the network on these rows, and gives the shapes of its outputs, or `None` if it fails.
Rehearsal = Callable[[Sequence[int], dict[str, Any]], list[Any] | None]
_MOST_TRIES = 64


class Form(Enum):
    """What a call gets of a keyword, in the order of preference."""

    WHOLE = auto()
    TENSOR_ROWS = auto()  # the values of its rows, as a tensor on the network's device
    ROWS = auto()  # the same, of the type that was given
    VALUE = auto()  # one row's value, so only rows with equal values share a call


@dataclass(frozen=True)
class RowKeywords:
    kwargs: Mapping[str, Any]
    forms: Mapping[str, Form]

    def of(self, rows: Sequence[int], network: BuiltNetwork) -> dict[str, Any]:
        """All keywords of a call on these rows."""
        cut = {k: _cut(self.kwargs[k], form, rows, network) for k, form in self.forms.items()}
        return {**self.kwargs, **cut}

    def groups(self, rows: range) -> list[range]:
        """The runs of rows that one call can take."""
        held = [as_array(self.kwargs[k], k) for k, v in self.forms.items() if v is Form.VALUE]
        if not held:
            return [rows]
        steps = [i for i in rows[1:] if any(np.any(x[i] != x[i - 1]) for x in held)]
        return [range(*ends) for ends in itertools.pairwise([rows.start, *steps, rows.stop])]


def is_cut(forms: Mapping[str, Form]) -> bool:
    return not {Form.TENSOR_ROWS, Form.ROWS}.isdisjoint(forms.values())


def _length(value: Any) -> int | None:
    """That of an array or a list of numbers, or the one that all arrays in a container have."""
    if _is_number_list(value):
        return len(value)
    lengths = {len(x) if _is_array(x) else None for x in leaves(value)}
    return lengths.pop() if len(lengths) == 1 else None


def candidates(kwargs: Mapping[str, Any], per_row: Any) -> list[str]:
    """The keywords that may have one value for each row, if their length is right."""
    if per_row is None:
        return [name for name, value in kwargs.items() if _length(value)]
    names = list(per_row) if isinstance(per_row, list | tuple | set) else [per_row]
    for name in names:
        if not isinstance(name, str) or name not in kwargs:
            hint = suggestion(str(name), kwargs)
            raise Error(f"per_row must list keywords of this call, and {name!r} is none.{hint}")
    return names


def choose(
    network: BuiltNetwork,
    kwargs: Mapping[str, Any],
    names: Collection[str],
    is_stated: bool,
    total: int,
    rehearse: Rehearsal,
) -> RowKeywords:
    """The first forms that the network takes. `is_stated` if the user has named the keywords."""
    if is_stated and (wrong := [name for name in names if _length(kwargs[name]) != total]):
        raise Error(
            f"{listing(wrong)} must be an array or a list with one value for each of "
            f"{counted(total, 'row')}, since per_row names it."
        )
    options = {
        name: list(_forms(network, kwargs[name], is_stated))
        for name in names
        # For a single row, all forms of an array with more axes come to the same.
        if _length(kwargs[name]) == total and (total > 1 or is_stated or _is_vector(kwargs[name]))
    }
    if not (options and total):
        return RowKeywords(kwargs, {})
    trials = _Trials(network, kwargs, total, rehearse)
    tries = (dict(zip(options, each, strict=True)) for each in itertools.product(*options.values()))
    for forms in itertools.islice(tries, _MOST_TRIES):
        if (shapes := trials.shapes(forms)) is not None:
            for name in (k for k, form in forms.items() if form is Form.WHOLE and total > 1):
                forms[name] = trials.second_thought(forms, name, shapes, options[name])
            return RowKeywords(kwargs, forms)
    # No form works, so the call itself will say why.
    return RowKeywords(kwargs, {name: each[0] for name, each in options.items()})


@dataclass
class _Trials:
    network: BuiltNetwork
    kwargs: Mapping[str, Any]
    total: int
    rehearse: Rehearsal

    def __post_init__(self) -> None:
        # Even sizes suit networks that form groups. One size could be another axis's by chance.
        sizes = [1] if self.total == 1 else [size for size in (2, 4, 8) if size != self.total][:2]
        self.batches = [[index % self.total for index in range(size)] for size in sizes]

    def shapes(self, forms: Mapping[str, Form]) -> list[Any] | None:
        """Those of the outputs for the last batch that is tried, or `None` if one fails."""
        keywords = RowKeywords(self.kwargs, forms)
        for rows in self.batches if is_cut(forms) else self.batches[:1]:
            if (found := self.rehearse(rows, keywords.of(rows, self.network))) is None:
                break
        return found

    def second_thought(
        self, forms: Mapping[str, Form], name: str, shapes: list[Any], options: list[Form]
    ) -> Form:
        """The form of a keyword that the network can take whole, giving these shapes."""
        value, as_rows, rows = self.kwargs[name], {**forms, name: Form.ROWS}, self.batches[-1]
        if (full := self.shapes(as_rows)) is not None:
            # It may have any length. A loop over the rows would miss the last one's value.
            fewer = RowKeywords(self.kwargs, as_rows).of(rows, self.network)
            fewer[name] = _cut(value, Form.ROWS, rows[:-1], self.network)
            is_needed = [x[:1] for x in self.rehearse(rows, fewer) or ()] != [x[:1] for x in full]
            return Form.ROWS if is_needed else Form.WHOLE
        may_differ = Form.VALUE in options and _varies(value)
        if may_differ and self.shapes({**forms, name: Form.VALUE}) == shapes:
            raise Error(
                f"{name} has {self.total} values, which {self.network.name} can take as one for "
                f"each of the {self.total} rows, or as a whole for every row. Add "
                f"per_row=[{name!r}] for the first, or per_row=[] for the second."
            )
        return Form.WHOLE


def _forms(network: BuiltNetwork, value: Any, is_stated: bool) -> Iterator[Form]:
    if not is_stated:
        yield Form.WHOLE
    if network._body.torch_code is not None:
        yield Form.TENSOR_ROWS
    yield Form.ROWS
    if _is_number_list(value) or (_is_array(value) and (is_stated or _has_one_a_row(value))):
        yield Form.VALUE


def _cut(value: Any, form: Form, rows: Sequence[int], network: BuiltNetwork) -> Any:
    if form is Form.WHOLE:
        return value
    if form is Form.VALUE:
        own = value[rows[0]]
        return own.item() if _is_array(value) and _has_one_a_row(value) else own
    if _is_number_list(value):
        value = [value[index] for index in rows]
        return value if form is Form.ROWS else _as_input(value, network)
    value = map_leaves(lambda x: x[list(rows)], value)
    return value if form is Form.ROWS else map_leaves(lambda x: _as_input(x, network), value)


def _as_input(value: Any, network: BuiltNetwork) -> torch.Tensor:
    tensor = as_tensor(value, "A keyword").to(network.device)
    if torch.is_tensor(value) or not tensor.is_floating_point():
        return tensor
    floats = (x.dtype for x in network._body.signature().inputs if x.dtype.is_floating_point)
    return tensor.to(next(floats, torch.float32))


def _is_array(value: Any) -> bool:
    is_numeric = isinstance(value, np.ndarray) and value.dtype.name in DTYPE_NAMES
    return (is_numeric or torch.is_tensor(value)) and value.ndim > 0


def _is_number_list(value: Any) -> bool:
    """A tuple of numbers is a setting, such as a size."""
    return isinstance(value, list) and all(isinstance(x, numbers.Real | np.bool_) for x in value)


def _is_vector(value: Any) -> bool:
    return _is_number_list(value) or (_is_array(value) and value.ndim == 1)


def _has_one_a_row(array: Any) -> bool:
    return set(array.shape[1:]) <= {1}


def _varies(value: Any) -> bool:
    array = as_array(value, "A keyword")
    return bool(np.any(array != array[0]))
