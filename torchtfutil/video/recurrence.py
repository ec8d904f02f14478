"""Running a recurrent cell over time."""

from typing import Any

import torch
from torch import nn

from torchtfutil.base.arrays import as_tensor
from torchtfutil.base.errors import Error
from torchtfutil.base.structures import Walker, leaves, map_leaves, zip_leaves
from torchtfutil.state.scopes import variable_scope
from torchtfutil.video.sequences import dimension

_STATE_SIZES = Walker(is_leaf=lambda size: isinstance(size, torch.Size))


def unroll_rnn(
    cell: Any, inputs: Any, scope: Any = None, use_dynamic_rnn: bool = True
) -> tuple[Any, Any]:
    """`static_rnn`. Every length is known here, so `use_dynamic_rnn` changes nothing."""
    return static_rnn(cell, inputs, scope)


def static_rnn(cell: Any, inputs: Any, scope: Any = None) -> tuple[Any, Any]:
    """The stacked outputs and the last state, for nested inputs of [time, batch, ...].

    `cell` is an `nn.RNNCell`, `GRUCell` or `LSTMCell`, or maps (input, state) to (output, state).
    It starts from its `zero_state(batch_size, dtype)`, or zeros of its `state_size`, or `None`.
    """
    if isinstance(cell, nn.RNNBase) or not callable(cell):
        raise Error(f"cell must compute one step, as nn.LSTMCell does; got {type(cell).__name__}.")
    inputs = map_leaves(lambda each: as_tensor(each, "inputs"), inputs)
    length, batch_size = dimension(inputs, 0), dimension(inputs, 1)
    if not length or batch_size is None:
        raise Error("inputs must hold tensors of [time, batch, ...] with at least one time step.")
    if _returns_only_state(cell):
        _check_torch_input(cell, inputs)
    # Split once: indexing at each step would make a full-sized gradient for each.
    steps = {id(each): each.unbind() for each in leaves(inputs)}
    outputs = []
    with variable_scope(scope or "rnn") as own_scope:
        state = _start(cell, batch_size, leaves(inputs))
        for time in range(length):
            with variable_scope(own_scope, reuse=time > 0):
                now = map_leaves(lambda each: steps[id(each)][time], inputs)  # noqa: B023
                output, state = _step(cell, now, state)
            outputs.append(output)
    return zip_leaves(_stacked, outputs, "The cell's output"), state


def _returns_only_state(cell: Any) -> bool:
    return isinstance(cell, nn.RNNCellBase) and not hasattr(cell, "zero_state")


def _check_torch_input(cell: nn.RNNCellBase, inputs: Any) -> None:
    what = f"inputs of a {type(cell).__name__} must be"
    if not isinstance(inputs, torch.Tensor) or inputs.shape[2:] != (cell.input_size,):
        found = list(inputs.shape) if isinstance(inputs, torch.Tensor) else type(inputs).__name__
        raise Error(f"{what} one tensor of [time, batch, {cell.input_size}], not {found}.")
    if inputs.dtype != cell.weight_ih.dtype and not torch.is_autocast_enabled(inputs.device.type):
        raise Error(f"{what} {cell.weight_ih.dtype}, as its weights are, not {inputs.dtype}.")


def _start(cell: Any, batch_size: int, inputs: list[torch.Tensor]) -> Any:
    dtype = next((each.dtype for each in inputs if each.is_floating_point()), torch.float32)

    def zeros(size: Any) -> Any:
        shape = [size] if isinstance(size, int) else size
        return inputs[0].new_zeros(batch_size, *shape, dtype=dtype)

    if hasattr(cell, "zero_state"):
        with inputs[0].device:
            return cell.zero_state(batch_size, dtype)
    return _STATE_SIZES.map(zeros, cell.state_size) if hasattr(cell, "state_size") else None


def _step(cell: Any, inputs: Any, state: Any) -> tuple[Any, Any]:
    result = cell(inputs, state)
    if _returns_only_state(cell):
        return result[0] if isinstance(result, tuple) else result, result
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise Error(f"cell must return (output, state), but returned a {type(result).__name__}.")
    return result[0], result[1]


def _stacked(steps: list[Any], what: str) -> torch.Tensor:
    if not all(map(torch.is_tensor, steps)) or len({each.shape for each in steps}) > 1:
        raise Error(f"{what} must be a tensor of the same shape at every step.")
    return torch.stack(steps)
