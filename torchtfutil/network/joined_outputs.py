"""Joining the outputs of `run`'s minibatches, each along the axis that has its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchtfutil.base.arrays import fits
from torchtfutil.base.errors import Error
from torchtfutil.network.body import Template
from torchtfutil.network.input_checks import has_free_batch


def has_rows_first(templates: Sequence[Template], outputs: Sequence[Any]) -> bool:
    """Whether the outputs fit templates in which only the first axis is free."""
    return len(templates) == len(outputs) and all(
        has_free_batch(each) and None not in each.shape[1:] and fits(each.shape, np.shape(y))
        for each, y in zip(templates, outputs, strict=True)
    )


@dataclass
class JoinedOutputs:
    network: str
    total: int
    #: Those of the outputs, or none if they are not known.
    templates: Sequence[Template]
    #: Whether a scalar, or a single fixed row, is repeated for each row.
    repeats: bool
    #: Whether the network's own batch size is free, so that no fixed axis can have the rows.
    has_free_batch: bool
    #: Whether an output whose first axis has the right size needs no closer look.
    has_rows_first: bool
    #: The shapes of the outputs for this number of rows, or `None` if that call fails.
    shapes_for: Callable[[int], list[Any] | None]
    arrays: list[np.ndarray] = field(default_factory=list)
    _axes: list[int | None] = field(default_factory=list)

    def add(self, parts: Sequence[np.ndarray], rows: range) -> None:
        shapes = [self._declared(index, parts) for index in range(len(parts))]
        parts = [
            np.broadcast_to(part, [len(rows), *part.shape[1:]])
            if self._is_repeated(shape)
            else part
            for part, shape in zip(parts, shapes, strict=True)
        ]
        if len(rows) == self.total:
            self.arrays = [part.copy() for part in parts]
            return
        self._axes = self._axes or self._row_axes(parts, shapes, len(rows))
        for index, (part, axis) in enumerate(zip(parts, self._axes, strict=True)):
            if axis is not None and index == len(self.arrays):
                whole = [self.total if i == axis else size for i, size in enumerate(part.shape)]
                self.arrays.append(np.empty(whole, part.dtype))
            place = (*[slice(None)] * (axis or 0), slice(rows.start, rows.stop))
            if axis is None or part.shape != self.arrays[index][place].shape:
                raise Error(
                    f"Output {index} of {self.network} has shape {list(part.shape)} for "
                    f"{len(rows)} rows, so minibatches cannot be joined. Leave out minibatch_size, "
                    "num_gpus and any keyword that has one value for each row."
                )
            self.arrays[index][place] = part

    def _declared(self, index: int, parts: Sequence[np.ndarray]) -> list[int | None]:
        """The output's template, unless this call's keywords have made torch code give others."""
        part, is_known = parts[index], len(parts) == len(self.templates)
        shape = self.templates[index].shape if is_known else []
        if not self.has_free_batch and shape[:1] != [1] and shape:
            shape = [None, *shape[1:]]
        return shape if fits(shape, part.shape) else [None] * part.ndim

    def _is_repeated(self, shape: list[int | None]) -> bool:
        return self.repeats and shape[:1] in ([], [1]) and None not in shape

    def _row_axes(
        self, parts: Sequence[np.ndarray], shapes: Sequence[list[int | None]], rows: int
    ) -> list[int | None]:
        found = []
        for part, shape in zip(parts, shapes, strict=True):
            free = (
                [0] if self._is_repeated(shape) else [i for i, n in enumerate(shape) if n is None]
            )
            found.append([axis for axis in free if part.shape[axis] == rows])
        if self.has_rows_first and all(0 in axes for axes in found):
            return [0] * len(found)
        if any(axis > 0 for axes in found for axis in axes):  # it may have that size by chance
            count = 4 if rows == 2 else 2
            others = self.shapes_for(count)
            if others is None or len(others) != len(parts):
                return [0 if 0 in axes else None for axes in found]
            pairs = zip(found, others, strict=True)
            found = [[i for i in axes if other[i : i + 1] == (count,)] for axes, other in pairs]
        return [axes[0] if len(axes) == 1 else None for axes in found]
