"""Recurrent cells that are made of other cells."""

import zlib
from typing import Any

from torchtfutil.compat.ir.exposed import names
from torchtfutil.compat.ops import arithmetic, arrangement, initializers, tf_scopes
from torchtfutil.compat.ops.nests import NEST, flatten, map_structure, pack
from torchtfutil.compat.ops.neural.cells import (
    LSTMStateTuple,
    RNNCell,
    contrib_rnn,
    rnn_cell,
    with_batch,
)
from torchtfutil.compat.ops.neural.connections import dropout, xw_plus_b
from torchtfutil.compat.ops.neural.custom_layers import Layer
from torchtfutil.compat.ops.random_draws import random_uniform
from torchtfutil.compat.ops.registry import relay
from torchtfutil.compat.ops.tensor_arrays import TensorArray
from torchtfutil.compat.ops.tf_variables import get_variable
from torchtfutil.compat.trace import Tensor, convert


def _is_nested(value: Any) -> bool:
    return isinstance(value, NEST.kinds)


@rnn_cell()
class MultiRNNCell(RNNCell):
    def __init__(self, cells: Any, state_is_tuple: bool = True) -> None:
        super().__init__()
        if not (isinstance(cells, list | tuple) and cells):
            raise ValueError("MultiRNNCell needs a list of at least one cell")
        if not state_is_tuple and any(_is_nested(cell.state_size) for cell in cells):
            raise ValueError("cells whose states are tuples need state_is_tuple=True")
        self._cells, self._state_is_tuple = cells, state_is_tuple

    output_size = property(lambda self: self._cells[-1].output_size)

    @property
    def state_size(self) -> Any:
        sizes = tuple(cell.state_size for cell in self._cells)
        return sizes if self._state_is_tuple else sum(sizes)

    @property
    def _variables(self) -> tuple[Any, ...]:  # type: ignore[override]
        layers = (cell for cell in self._cells if isinstance(cell, Layer))
        return tuple(each for layer in layers for each in layer._variables)

    def _noted(self, variable: Any) -> Any:
        return variable

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        if not self._state_is_tuple:
            return super().zero_state(batch_size, dtype)
        return tuple(cell.zero_state(batch_size, dtype) for cell in self._cells)

    def call(self, inputs: Any, state: Any) -> Any:
        if not self._state_is_tuple:
            state = arrangement.split(state, [cell.state_size for cell in self._cells], 1)
        if not _is_nested(state) or len(state) != len(self._cells):
            raise ValueError(f"expected a tuple of {len(self._cells)} states, got {state!r:.80}")
        states = list(state)
        for index, cell in enumerate(self._cells):
            with tf_scopes.variable_scope(f"cell_{index}"):
                inputs, states[index] = relay(cell, inputs, states[index])
        return inputs, tuple(states) if self._state_is_tuple else arrangement.concat(states, 1)


class _Wrapper(RNNCell):
    """It has no scope of its own."""

    EXPOSED = RNNCell.EXPOSED | names("cell wrapped_cell")

    def __init__(self, cell: Any) -> None:
        super().__init__()
        self.cell = self.wrapped_cell = cell

    state_size = property(lambda self: self.cell.state_size)
    output_size = property(lambda self: self.cell.output_size)

    @property
    def _variables(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.cell._variables if isinstance(self.cell, Layer) else ()

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        return self.cell.zero_state(batch_size, dtype)


@rnn_cell()
class DeviceWrapper(_Wrapper):
    def __init__(self, cell: Any, device: Any) -> None:
        super().__init__(cell)
        self._device = device

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> Any:  # type: ignore[override]
        with tf_scopes.device(self._device):
            return relay(self.cell, inputs, state, scope=scope)


@rnn_cell()
class ResidualWrapper(_Wrapper):
    def __init__(self, cell: Any, residual_fn: Any = None) -> None:
        super().__init__(cell)
        self._residual_fn = residual_fn or (lambda *both: map_structure(_sum, *both))

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> Any:  # type: ignore[override]
        outputs, state = relay(self.cell, inputs, state, scope=scope)
        return relay(self._residual_fn, inputs, outputs), state


def _sum(x: Any, y: Tensor) -> Tensor:
    convert(x).shape.assert_is_compatible_with(y.shape)
    return y + x


def _all_but_memory(state: Any) -> Any:
    if isinstance(state, LSTMStateTuple):
        return LSTMStateTuple(c=False, h=True)
    return not isinstance(state, TensorArray)


def _chosen(visitor: Any, state: Any) -> list[bool]:
    """For each leaf, whether it is dropped out. A visitor answers for a whole or for its parts."""
    answer = relay(visitor, state)
    if not _is_nested(state):
        return [bool(answer)]
    outline = dict.fromkeys(state) if isinstance(state, dict) else [None] * len(state)
    parts = NEST.matching(outline, state)
    answers = flatten(answer) if _is_nested(answer) else [answer] * len(parts)
    pairs = zip(parts, answers, strict=True)
    found = (_chosen(visitor, part) if yes else [False] * len(flatten(part)) for part, yes in pairs)
    return [each for flags in found for each in flags]


@rnn_cell()
class DropoutWrapper(_Wrapper):
    def __init__(
        self,
        cell: Any,
        input_keep_prob: Any = 1.0,
        output_keep_prob: Any = 1.0,
        state_keep_prob: Any = 1.0,
        variational_recurrent: bool = False,
        input_size: Any = None,
        dtype: Any = None,
        seed: Any = None,
        dropout_state_filter_visitor: Any = None,
    ) -> None:
        super().__init__(cell)
        chances = {"input": input_keep_prob, "state": state_keep_prob, "output": output_keep_prob}
        if not all(isinstance(each, Tensor) or 0 <= each <= 1 for each in chances.values()):
            raise ValueError(f"the chances of keeping a value must be in [0, 1], got {chances}")
        self._chances = {k: p for k, p in chances.items() if isinstance(p, Tensor) or p < 1}
        self._seed, self._visitor = seed, dropout_state_filter_visitor or _all_but_memory
        self._noise: dict[str, list[Tensor]] = {}  # drawn once for all steps and the whole batch
        if not variational_recurrent:
            return
        if dtype is None or (input_size is None and "input" in self._chances):
            raise ValueError("variational dropout needs dtype, and input_size to drop inputs")
        sizes = {"input": input_size, "state": cell.state_size, "output": cell.output_size}
        for kind in self._chances:
            self._noise[kind] = [
                random_uniform(with_batch(1, size), dtype=dtype, seed=self._seed_for(kind, index))
                for index, size in enumerate(flatten(sizes[kind]))
            ]

    def _seed_for(self, kind: str, index: int) -> int | None:
        return (
            None if self._seed is None else zlib.crc32(f"{self._seed}{kind}{index}".encode()) >> 1
        )

    def _dropped(self, kind: str, values: Any) -> Any:
        if (chance := self._chances.get(kind)) is None:
            return values
        leaves = flatten(values)
        chosen = _chosen(self._visitor, values) if kind == "state" else [True] * len(leaves)
        for index in (index for index, is_chosen in enumerate(chosen) if is_chosen):
            x = convert(leaves[index])
            if self._noise:
                leaves[index] = x / chance * arithmetic.floor(self._noise[kind][index] + chance)
            else:
                leaves[index] = dropout(x, chance, seed=self._seed_for(kind, index))
        return pack(values, leaves)

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> Any:  # type: ignore[override]
        output, state = relay(self.cell, self._dropped("input", inputs), state, scope=scope)
        return self._dropped("output", output), self._dropped("state", state)


@contrib_rnn()
class OutputProjectionWrapper(RNNCell):
    def __init__(
        self, cell: Any, output_size: Any, activation: Any = None, reuse: Any = None
    ) -> None:
        super().__init__(_reuse=reuse)
        self._cell, self._output_size, self._activation = cell, output_size, activation

    state_size = property(lambda self: self._cell.state_size)
    output_size = property(lambda self: self._output_size)

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        return self._cell.zero_state(batch_size, dtype)

    def call(self, inputs: Any, state: Any) -> Any:
        x, state = relay(self._cell, inputs, state)
        kernel = get_variable("kernel", [x.shape[1], self._output_size], x.dtype)
        bias = get_variable("bias", [self._output_size], x.dtype, initializers.zeros)
        y = xw_plus_b(x, kernel, bias)
        return relay(self._activation, y) if self._activation else y, state
