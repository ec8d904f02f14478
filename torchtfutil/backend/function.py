"""odin's `Function`: arrays in and arrays out, with updates and minibatches."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from rich import progress
from rich.console import Console

from torchtfutil.backend import fed_values
from torchtfutil.backend.fed_values import Feed, Step, Updates
from torchtfutil.backend.session_values import arrays
from torchtfutil.base import modes
from torchtfutil.base.arrays import as_array
from torchtfutil.base.errors import Error, listing, suggestion, whole_number
from torchtfutil.base.structures import leaves, zip_leaves
from torchtfutil.towers import specs

Values = dict[Feed, Any]


class Function:
    """Feeds `inputs`, computes `outputs`, and then applies `updates`.

    `inputs` are `TensorSpec`s, names or variables: one, a list, or a dict by name. `outputs` are
    callables, networks or variables. A callable takes the inputs that its parameters name, or all
    of them in order. `updates` are callables, or pairs of a variable and a value or callable.
    `defaults` gives values to inputs that a call leaves out, and to further names.

    `training` sets the mode during a call. With `batch_size`, the arrays among `batch_vars` (by
    default, all) are cut into minibatches. Unless `strict`, arguments that fit no input are
    dropped.
    """

    def __init__(
        self,
        inputs: Any,
        outputs: Any,
        updates: Any = [],  # noqa: B006
        defaults: Mapping[Any, Any] = {},
        training: bool | None = None,
        batch_size: int | None = None,
        batch_vars: Any = [],  # noqa: B006
        strict: bool = False,
    ) -> None:
        if batch_size is not None:
            whole_number(batch_size, "batch_size", 1)
        self.training, self.batch_size, self._strict = training, batch_size, bool(strict)
        self.inputs, self.outputs = leaves([] if inputs is None else inputs), leaves(outputs)
        self._slots = _input_slots(inputs, self.inputs)
        self.inputs_name = [slot.name for slot in self._slots]
        self._known = list(zip(self.inputs, self._slots, strict=True))
        self.defaults, self.batch_vars = dict(defaults), leaves(batch_vars)
        self._defaults = {self._slot(k, "defaults"): v for k, v in self.defaults.items()}
        fed = [*self._slots, *self._defaults]
        self._batched = [self._slot(each, "batch_vars") for each in self.batch_vars]
        if strangers := [slot.name for slot in self._batched if slot not in fed]:
            raise Error(f"batch_vars has {listing(strangers)}, which is not among the inputs.")
        self._fetches, self._updates = outputs, Updates(updates, "updates")
        self._check(fed)

    @property
    def input_shape(self) -> list[tuple[int | None, ...] | None]:
        """The shape of each input, or `None` for one that takes any shape."""
        return [slot.spec.shape if slot.spec else None for slot in self._slots]

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        """Inputs go by name, or by position and shape. `show_progress=True` shows a bar."""
        show_progress = kwargs.pop("show_progress", False)
        values = self._matched(inputs, kwargs)
        batched, total = self._batching(values)
        if self.batch_size is None or total <= self.batch_size:
            return self._step(values)
        starts = range(0, total, self.batch_size)
        shown: Iterable[int] = starts
        if show_progress:
            shown = progress.track(starts, description="", console=Console())
        results = [
            self._step(values | {slot: values[slot][i : i + starts.step] for slot in batched})
            for i in shown
        ]
        sizes = [min(starts.step, total - start) for start in starts]
        return zip_leaves(lambda parts, what: _joined(parts, sizes, what), results, "outputs")

    def _slot(self, key: Any, argument: str) -> Feed:
        slot = fed_values.slot_for(key, f"An entry of {argument}", f"input{len(self._known)}")
        for given, known in self._known:
            if given is key or (known.name == slot.name and slot.variable is None):
                return known
        self._known.append((key, slot))
        return slot

    def _check(self, fed: list[Feed]) -> None:
        for each in self.outputs:
            if not (callable(each) or isinstance(each, torch.Tensor)):
                raise Error(f"outputs must hold callables or variables, not {type(each).__name__}.")
        for each in [*self.outputs, *(value for _, value in self._updates.pairs)]:
            if isinstance(each, torch.Tensor) and not each.is_leaf:
                raise Error(
                    "outputs or updates has a computed tensor, which would keep its present value "
                    "in every call. Pass a callable that computes it."
                )
        for function in [*filter(callable, self.outputs), *self._updates.callables()]:
            fed_values.bind(function, [slot.name for slot in fed], self._positional())
        self._updates.refuse_fed([slot.variable for slot in fed if slot.variable is not None])

    def _positional(self) -> list[str]:
        return [slot.name for slot in self._slots if slot.variable is None]

    def _matched(self, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Values:
        by_name = {slot.name: slot for slot in (*self._slots, *self._defaults)}
        for name in kwargs:
            if name not in by_name:
                hint = suggestion(name, by_name) or f" Its inputs: {listing(by_name)}."
                raise Error(f"The function has no input {name!r}.{hint}")
        values = {by_name[name]: value for name, value in kwargs.items()}
        open_slots = [slot for slot in self._slots if slot not in values]
        if inputs and not open_slots:
            raise Error("The function was given inputs by position, and all of them by name too.")
        if len(inputs) < len(open_slots):  # the last inputs with defaults are the ones left out
            optional = [slot for slot in reversed(open_slots) if slot in self._defaults]
            left_out = optional[: len(open_slots) - len(inputs)]
            open_slots = [slot for slot in open_slots if slot not in left_out]
        values = self._defaults | values | self._by_shape(open_slots, inputs)
        for slot, value in values.items():
            if slot.spec is not None:
                what = f"Input {slot.name}"
                values[slot] = value if hasattr(value, "shape") else as_array(value, what)
                specs.check_shape(slot.spec, values[slot].shape, what)
        return values

    def _by_shape(self, slots: list[Feed], inputs: Sequence[Any]) -> Values:
        shapes = [_shape(each) for each in inputs]
        fitting = [
            [i for i, shape in enumerate(shapes) if not s.spec or specs.has_shape(s.spec, shape)]
            for s in slots
        ]
        chosen: list[int] = []
        for candidates in fitting:  # in order, passing over the arguments that do not fit
            chosen += [i for i in candidates if i > max(chosen, default=-1)][:1]
        if len(chosen) < len(slots) and not self._strict:  # in any order, if only one is possible
            orders = (each for each in itertools.product(*fitting) if len(set(each)) == len(each))
            possible = list(itertools.islice(orders, 2)) if len(inputs) >= len(slots) else []
            chosen = list(possible[0]) if len(possible) == 1 else []
        if len(chosen) < len(slots) or (self._strict and len(inputs) != len(slots)):
            expected = (f"{s.name} {_shown(s.spec.shape if s.spec else None)}" for s in slots)
            raise Error(
                f"The given inputs have the shapes {listing(map(_shown, shapes)) or '(none)'}, "
                f"which cannot be matched to {listing(expected)}. Check them, or pass them by name."
            )
        return {slot: inputs[index] for slot, index in zip(slots, chosen, strict=True)}

    def _batching(self, values: Values) -> tuple[list[Feed], int]:
        if self.batch_size is None:
            return [], 0
        candidates = self._batched or [slot for slot in values if slot.variable is None]
        rows = {s: len(values[s]) for s in candidates if len(getattr(values[s], "shape", ()))}
        if len(set(rows.values())) > 1:
            sizes = listing(f"{slot.name} has {count}" for slot, count in rows.items())
            raise Error(
                f"The inputs must have equally many rows to be cut into minibatches, but {sizes}. "
                "Name those to cut in batch_vars."
            )
        return list(rows), next(iter(rows.values()), 0)

    def _step(self, values: Values) -> Any:
        mode = modes.holding(modes.training, bool(self.training))
        with nullcontext() if self.training is None else mode, fed_values.feeding(values) as feeds:
            step = Step(feeds, self._positional())
            results = arrays(step.value(self._fetches))
            self._updates.apply(step)
        return list(results) if type(results) is tuple else results


def _input_slots(inputs: Any, flat: list[Any]) -> list[Feed]:
    slots = [fed_values.slot_for(x, f"inputs[{i}]", f"input{i}") for i, x in enumerate(flat)]
    if isinstance(inputs, Mapping):
        if len(inputs) != len(slots):
            raise Error("As a dict, inputs must have one TensorSpec or variable for each name.")
        slots = [slot._replace(name=name) for slot, name in zip(slots, inputs, strict=True)]
    names = [slot.name for slot in slots]
    if len(set(names)) < len(names):
        raise Error(f"inputs must have different names, but has {listing(names)}.")
    return slots


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape if hasattr(value, "shape") else as_array(value, "An input").shape)


def _shown(shape: Iterable[int | None] | None) -> str:
    return "of any shape" if shape is None else str(list(shape))


def _joined(parts: list[Any], sizes: list[int], what: str) -> Any:
    """Scalars make a vector. Arrays join along the first axis that follows the minibatches."""
    if all(part is None for part in parts):
        return None
    shapes = [np.shape(part) for part in parts]
    if not any(shapes):
        return np.array(parts)
    axes = (i for i, along in enumerate(zip(*shapes, strict=False)) if list(along) == sizes)
    try:
        return np.concatenate(parts, axis=next(axes, -1))
    except ValueError as error:
        found = listing(map(_shown, shapes))
        raise Error(f"{what} cannot be joined over minibatches: it has shapes {found}.") from error
