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
from torchtfutil.base.structures import Walker, leaves, map_leaves
from torchtfutil.base.transfers import upload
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


Forms = dict[str, Form]


@dataclass(frozen=True)
class RowKeywords:
    kwargs: Mapping[str, Any]
    forms: Forms
    total: int  # rows

    def of(self, rows: Sequence[int], network: BuiltNetwork) -> dict[str, Any]:
        """All keywords of a call on these rows."""
        given = self.kwargs
        cut = {k: _cut(given[k], form, rows, self.total, network) for k, form in self.forms.items()}
        return {**given, **cut}

    def groups(self, rows: range) -> list[range]:
        """The runs of rows that one call can take."""
        held = [self.kwargs[k] for k, form in self.forms.items() if form is Form.VALUE]
        if not held:
            return [rows]
        steps = [i for i in rows[1:] if any(_differ(x[i], x[i - 1]) for x in held)]
        return [range(*ends) for ends in itertools.pairwise([rows.start, *steps, rows.stop])]


def is_cut(forms: Forms) -> bool:
    return not {Form.TENSOR_ROWS, Form.ROWS}.isdisjoint(forms.values())


def candidates(kwargs: Mapping[str, Any], per_row: Any) -> list[str]:
    """The keywords that may have one value for each row, if their length is right."""
    if per_row is None:
        return [k for k, v in kwargs.items() if _is_list(v) or any(map(_is_array, leaves(v)))]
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
    if is_stated and (wrong := [name for name in names if not _has_rows(kwargs[name], total)]):
        raise Error(
            f"{listing(wrong)} must be an array or a list with one value for each of "
            f"{counted(total, 'row')}, since per_row names it."
        )
    options = {
        name: list(_forms(network, kwargs[name], total, is_stated))
        for name in names
        if _has_rows(kwargs[name], total)
        and (total > 1 or is_stated or _matters_for_one_row(network, kwargs[name]))
    }
    if not (options and total):
        return RowKeywords(kwargs, {}, total)
    trials = _Trials(network, kwargs, total, rehearse)
    products = itertools.islice(itertools.product(*options.values()), _MOST_TRIES)
    tries = [dict(zip(options, each, strict=True)) for each in products]
    # Tracing computes nothing, and often leaves one form. That one needs no trial.
    tries = list(filter(trials.can_trace, tries)) or tries[:1]
    return RowKeywords(kwargs, tries[0] if len(tries) == 1 else trials.best(tries, options), total)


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
        # The network may write into a list that it is given.
        self.kwargs = {k: v[:] if type(v) is list else v for k, v in self.kwargs.items()}

    def _calls(self, forms: Forms) -> Iterator[tuple[list[int], dict[str, Any]]]:
        for rows in self.batches if is_cut(forms) else self.batches[:1]:
            yield rows, RowKeywords(self.kwargs, forms, self.total).of(rows, self.network)

    def can_trace(self, forms: Forms) -> bool:
        """Always true of torch code."""
        try:
            for _, kwargs in self._calls(forms):
                self.network._body.signature(kwargs)
        except Error:
            return False
        return True

    def shapes(self, forms: Forms) -> list[Any] | None:
        """Those of the outputs for the last batch that is tried, or `None` if one fails."""
        for rows, kwargs in self._calls(forms):
            if (found := self.rehearse(rows, kwargs)) is None:
                break
        return found

    def best(self, tries: list[Forms], options: Mapping[str, list[Form]]) -> Forms:
        with self.network._body.turn(writes=True):
            for forms in tries:
                if (shapes := self.shapes(forms)) is None:
                    continue
                for name, form in forms.items():
                    # A tuple of numbers that works as a whole is a setting, such as a size.
                    value = self.kwargs[name]
                    is_setting = isinstance(value, tuple) and _are_numbers(value)
                    if form is Form.WHOLE and self.total > 1 and not is_setting:
                        forms[name] = self.second_thought(forms, name, shapes, options[name])
                return forms
        return tries[0]  # no form works, so the call itself will say why

    def second_thought(
        self, forms: Forms, name: str, shapes: list[Any], options: list[Form]
    ) -> Form:
        """The form of a keyword that the network can take whole, giving these shapes."""
        value, as_rows = self.kwargs[name], {**forms, name: Form.ROWS}
        if self.shapes(as_rows) is not None:
            return Form.ROWS if self.is_looped_over(as_rows, name) else Form.WHOLE
        may_differ = Form.VALUE in options and any(_differ(x, value[0]) for x in value)
        if may_differ and self.shapes({**forms, name: Form.VALUE}) == shapes:
            raise Error(
                f"{name} has {self.total} values, which {self.network.name} can take as one for "
                f"each of the {self.total} rows, or as a whole for every row. Add "
                f"per_row=[{name!r}] for the first, or per_row=[] for the second."
            )
        return Form.WHOLE

    def is_looped_over(self, forms: Forms, name: str) -> bool:
        """Without the last row's value, a loop fails, or gives what it gives without that row."""
        keywords, rows = RowKeywords(self.kwargs, forms, self.total), [0, 1, 2, 3][: self.total]
        usual, fewer = (keywords.of(each, self.network) for each in (rows, rows[:-1]))
        if (full := self.rehearse(rows, usual)) is None:
            return False
        if (short := self.rehearse(rows, usual | {name: fewer[name]})) is None:
            return self.total > 2  # with two values, a loop has failed on the four rows of a trial
        without = [] if short == full else self.rehearse(rows[:-1], fewer) or []
        return any(a != b == c for a, b, c in zip(full, short, without, strict=False))


def _forms(network: BuiltNetwork, value: Any, total: int, is_stated: bool) -> Iterator[Form]:
    if not is_stated:
        yield Form.WHOLE
    if network._body.torch_code is not None and (_are_numbers(value) or _is_table(value, total)):
        yield Form.TENSOR_ROWS
    yield Form.ROWS
    if _has_one_a_row(value) or (is_stated and (_is_array(value) or not _is_table(value, total))):
        yield Form.VALUE


def _cut(value: Any, form: Form, rows: Sequence[int], total: int, network: BuiltNetwork) -> Any:
    if form is Form.WHOLE:
        return value
    if form is Form.VALUE:
        own = value[rows[0]]
        return own.item() if _is_array(value) and _has_one_a_row(value) else own
    if not _is_table(value, total):
        value = [value[index] for index in rows]
        return value if form is Form.ROWS else _as_input(value, network)
    place = slice(rows.start, rows.stop) if isinstance(rows, range) else list(rows)
    value = map_leaves(lambda x: x[place], value)
    return value if form is Form.ROWS else map_leaves(lambda x: _as_input(x, network), value)


def _as_input(value: Any, network: BuiltNetwork) -> torch.Tensor:
    tensor = as_tensor(value, "A keyword")
    if not torch.is_tensor(value) and tensor.is_floating_point():
        floats = (x.dtype for x in network._body.signature().inputs if x.dtype.is_floating_point)
        tensor = tensor.to(next(floats, torch.float32))
    return upload(tensor, network.device)


def _is_array(value: Any) -> bool:
    is_numeric = isinstance(value, np.ndarray) and value.dtype.name in DTYPE_NAMES
    return (is_numeric or torch.is_tensor(value)) and value.ndim > 0


def _are_numbers(value: Any) -> bool:
    is_sequence = isinstance(value, list | tuple)
    return is_sequence and all(isinstance(x, numbers.Real | np.bool_) for x in value)


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or _are_numbers(value)


def _is_table(value: Any, total: int) -> bool:
    """Arrays that each have the rows. In any other list, the items are the rows."""
    fit = (_is_array(x) and len(x) == total for x in Walker().leaves(value))
    return all(fit) and bool(leaves(value))


def _has_rows(value: Any, total: int) -> bool:
    return _is_table(value, total) or (_is_list(value) and len(value) == total)


def _has_one_a_row(value: Any) -> bool:
    return set(value.shape[1:]) <= {1} if _is_array(value) else _are_numbers(value)


def _matters_for_one_row(network: BuiltNetwork, value: Any) -> bool:
    """Whether the forms differ even then: a vector may become a number, and an array a tensor."""
    has_arrays = _is_table(value, 1) and not all(map(torch.is_tensor, leaves(value)))
    is_vector = value.ndim == 1 if _is_array(value) else _are_numbers(value)
    return is_vector or (has_arrays and network._body.torch_code is not None)


def _differ(first: Any, second: Any) -> bool:
    """Other values than numbers, texts and arrays are taken to differ."""
    if _is_array(first) and _is_array(second):
        return not np.array_equal(as_array(first, "A keyword"), as_array(second, "A keyword"))
    is_plain = all(np.isscalar(x) or getattr(x, "ndim", 1) == 0 for x in (first, second))
    return not is_plain or bool(first != second)
