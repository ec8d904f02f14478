"""The `nn.Module` that a graph becomes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchtfutil.base import modes
from torchtfutil.base.arrays import fits
from torchtfutil.base.errors import Error
from torchtfutil.base.pickled_names import pickled_by_name
from torchtfutil.compat.graphs.frames import NodeFailure
from torchtfutil.compat.graphs.graph_function import RANKS, UPDATES, GraphFunction, guarded
from torchtfutil.compat.graphs.graph_layers import find_layers
from torchtfutil.compat.graphs.guesses import LIKELY_RANKS, OtherRank
from torchtfutil.compat.ir.blocks import StepFailure
from torchtfutil.compat.ir.shapes import SIZE_CHECK, Dims
from torchtfutil.compat.runtime.arguments import Slot
from torchtfutil.compat.runtime.build_call import Program
from torchtfutil.compat.runtime.hooked_blocks import Places
from torchtfutil.compat.runtime.traced_module import TracedModule, observer
from torchtfutil.network.body import Outputs, Signature

_SHAPES = "<shapes>"  # among a call's arguments; no node can have this name
_MOST_RANKS = 8  # that one call finds out, each with another trace


@pickled_by_name
class GraphModule(TracedModule[GraphFunction]):
    """TensorFlow takes any rank where a graph gives none, so such a call gets its own trace."""

    _slots: list[Slot]
    trust_hint = ""  # a graph has no code to trust

    def forward(self, *inputs: Any, **dynamic_kwargs: Any) -> Outputs:
        kwargs = self.fitted(inputs, dynamic_kwargs, exactly=True)
        if _may_update() and self.function.updates_in({**self.static_kwargs, **kwargs}, inputs):
            kwargs = {**kwargs, UPDATES: True}
        return self._with_found_ranks(inputs, kwargs)

    def _with_found_ranks(self, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Outputs:
        """A call that assigns nothing can be made again, if it has assumed a wrong rank."""
        try:
            return super().forward(*inputs, **kwargs)
        except Error as error:
            other, known = error.__cause__, dict(kwargs.get(RANKS, ()))
            can_repeat = not self.assigned_names and len(known) < _MOST_RANKS
            if not (can_repeat and isinstance(other, OtherRank) and other.node not in known):
                raise
            kwargs = {**kwargs, RANKS: (*known.items(), (other.node, other.rank))}
            try:
                self.plan(kwargs)
            except Error:
                raise error from None
        return self._with_found_ranks(inputs, kwargs)

    def fitted(
        self, inputs: Sequence[Any], kwargs: Mapping[str, Any], exactly: bool = False
    ) -> Mapping[str, Any]:
        """The arguments, with the shapes to trace for if the template's will not do."""
        kwargs = {name: bool(x) if _is_flag(x) else x for name, x in kwargs.items()}
        self.function.require_whole({**self.static_kwargs, **kwargs})
        usual = [x.dims for x in self.template.inputs]
        if len(inputs) != len(usual):
            return kwargs
        given = [_shape_of(x) for x in inputs]
        shapes = list(usual)
        for index, (shape, slot) in enumerate(zip(given, self.function.declared, strict=True)):
            if shape is not None and slot.shape is None and len(shape) != len(usual[index]):
                shapes[index] = (None,) * len(shape)
        for index in _unbatched(shapes, given):
            shapes[index] = ((given[index] or ())[0], *shapes[index][1:])
        if exactly and self.function.assumed.has_sizes:
            pairs = zip(shapes, given, strict=True)
            shapes = [b if b is not None and fits(a, b) else a for a, b in pairs]
        return kwargs if shapes == usual else {**kwargs, _SHAPES: tuple(shapes)}

    def build(self, device: torch.device | None) -> Program:
        failures, function = [], self.function
        with guarded(self.network_name):
            for function.assumed.rank in LIKELY_RANKS:
                for self._slots in function.guesses():
                    try:
                        return self._labelled(super().build(device))
                    except NodeFailure as failure:
                        images = sum(len(x.shape or ()) == 4 for x in self._slots)
                        failures.append((images, failure))
                if not function.assumed.has_ranks:
                    break
        likeliest = max(failures, key=lambda pair: pair[0])[1]
        raise self._explained(likeliest) from likeliest.accident

    def layer_names(self) -> list[str]:
        return [layer.name for layer in find_layers(self.function, self.template, {})]

    def places(self, program: Program, hooked: Collection[str]) -> Places:
        ends = {layer.name: layer.output.name for layer in find_layers(self.function, program, {})}
        return Places({*ends, *hooked}, ends, {})

    def template_slots(self) -> list[Slot]:
        return self._slots

    def _top_level_program(self, kwargs: dict[str, Any], has_array_inputs: bool) -> Program:
        inputs, kwargs = self.template.inputs, dict(kwargs)
        shapes = kwargs.pop(_SHAPES, [x.static_shape for x in inputs])
        slots = [Slot(shape, x.dtype) for shape, x in zip(shapes, inputs, strict=True)]
        try:
            with guarded(self.network_name):
                return self._labelled(self.program(slots, kwargs, has_array_inputs))
        except NodeFailure as failure:
            raise self._explained(failure) from failure.__cause__

    def _labelled(self, program: Program) -> Program:
        """The last part of a node's name, such as `Tanh`, does not tell it from others."""
        inputs = zip(program.signature.inputs, self.function.input_names, strict=True)
        outputs = zip(program.signature.outputs, self.function.extract.outputs, strict=True)
        program.signature = Signature(
            [replace(x, name=name) for x, name in inputs],
            [replace(y, name=name) for y, (name, _) in outputs],
        )
        return program

    def _explained(self, failure: NodeFailure) -> Error:
        return failure.reported(
            f"{self.network_name} cannot be built: {failure}. Check the inputs and their shapes, "
            f"which inputs={{name: shape}} sets.{_on_saved_sizes(str(failure))}"
        )

    def _explain(self, failure: StepFailure, tensors: Sequence[torch.Tensor]) -> str:
        return super()._explain(failure, tensors) + _on_saved_sizes(failure.path)


def _on_saved_sizes(place: str) -> str:
    return (SIZE_CHECK in place) * (
        " That node holds a size that suits the input which the graph was saved with, and nothing "
        "says what it should be for this one. Use the saved size, or save the graph again at yours."
    )


def _may_update() -> bool:
    """TensorFlow runs `update_ops` with a training step, and not to fetch outputs or layers."""
    tower = modes.tower.get()
    is_frozen = tower is not None and "update_ops" in tower.frozen_keys
    is_looked_at = modes.probing.get() or observer.get() is not None
    return torch.is_grad_enabled() and not (is_frozen or is_looked_at)


def _is_flag(value: Any) -> bool:
    """Branches are chosen while tracing, where an array has no value."""
    is_array = isinstance(value, np.ndarray | torch.Tensor)
    return is_array and value.ndim == 0 and isinstance(value.item(), bool)


def _shape_of(value: Any) -> tuple[int, ...] | None:
    """None for what the checks of the inputs will deal with."""
    try:
        return None if value is None else tuple(np.shape(value))
    except (ValueError, TypeError, RuntimeError):
        return None


def _unbatched(shapes: list[Dims], given: list[tuple[int, ...] | None]) -> list[int]:
    """The inputs whose first axis is free but is not the batch, and which are thus never split.

    Those are one image beside a batch, or a vector of another length. If the rows differ in any
    other way, there is no batch.
    """
    rows = {
        index: actual[0]
        for index, (shape, actual) in enumerate(zip(shapes, given, strict=True))
        if actual and shape[:1] == (None,)
    }
    # Lists, since the free sizes of an export cannot be in a set.
    counts = [count for index, count in rows.items() if len(shapes[index]) > 1] or [*rows.values()]
    batch = next((count for count in counts if count != 1), 1)
    if any(count not in (batch, 1) for count in counts):
        return list(rows)
    return [index for index, count in rows.items() if count != batch]
