"""Recurrent cells that TensorFlow fuses into one op, and cuDNN's layers."""

from functools import partial
from typing import Any

from torchtfutil.compat.ops import arithmetic, arrangement, creation, loops, types
from torchtfutil.compat.ops.activations import sigmoid, tanh
from torchtfutil.compat.ops.arithmetic import matmul, where_v2
from torchtfutil.compat.ops.arrangement import concat, reshape, shape_of, split
from torchtfutil.compat.ops.registry import graph_op
from torchtfutil.compat.trace import Tensor


@graph_op("GRUBlockCell")
def gru_step(
    x: Tensor, h: Tensor, w_ru: Tensor, w_c: Tensor, b_ru: Tensor, b_c: Tensor
) -> list[Tensor]:
    reset, kept = split(sigmoid(matmul(concat([x, h], 1), w_ru) + b_ru), 2, 1)
    proposal = tanh(matmul(concat([x, h * reset], 1), w_c) + b_c)
    return [reset, kept, proposal, kept * (h - proposal) + proposal]


@graph_op("LSTMBlockCell")
def lstm_step(
    x: Tensor,
    c: Tensor,
    h: Tensor,
    *weights: Tensor,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> list[Tensor]:
    return _lstm("icfo", forget_bias, cell_clip, use_peephole, weights, x, c, h)


@graph_op("BlockLSTM")
def lstm_over_time(
    *inputs: Tensor, forget_bias: float = 1.0, cell_clip: float = 3.0, use_peephole: bool = False
) -> list[Tensor]:
    return _over_time(partial(_lstm, "icfo", forget_bias, cell_clip, use_peephole), *inputs)


@graph_op("BlockLSTMV2")
def lstm_over_time_v2(
    *inputs: Tensor, cell_clip: float = 0.0, use_peephole: bool = False
) -> list[Tensor]:
    return _over_time(partial(_lstm, "ifco", 0.0, cell_clip, use_peephole), *inputs)


def _lstm(
    order: str, forget_bias: float, clip: float, peeps: bool, weights: Any, x: Any, c: Any, h: Any
) -> list[Tensor]:
    if len(weights) != 5:
        raise ValueError(f"it takes 5 weights, not {len(weights)}")
    w, *peepholes, b = weights
    parts = dict(zip(order, split(matmul(concat([x, h], 1), w) + b, 4, 1), strict=True))
    by_gate = dict(zip("ifo", peepholes, strict=True))

    def gate(name: str, cell: Tensor, bias: float = 0.0) -> Tensor:
        return sigmoid((parts[name] + cell * by_gate[name] if peeps else parts[name]) + bias)

    let_in, kept, proposal = gate("i", c), gate("f", c, forget_bias), tanh(parts["c"])
    c = proposal * let_in + c * kept
    if clip > 0:  # TensorFlow's gradient takes no notice of the clipping
        c = types.with_gradient_of(c, arithmetic.clip_by_value(c, -clip, clip))
    let_out, squashed = gate("o", c), tanh(c)
    return [let_in, c, kept, let_out, proposal, squashed, squashed * let_out]


def _over_time(cell: Any, *inputs: Tensor) -> list[Tensor]:
    """The steps from `length` on give zeros."""
    if len(inputs) != 9:
        raise ValueError(f"it takes 9 inputs, not {len(inputs)}")
    length, xs, c, h, *weights = inputs

    def step(state: Any, x: Tensor) -> tuple[Any, Any]:
        results = cell(weights, x, *state)
        return [results[1], results[-1]], results

    stacks = loops.scanned(step, xs, [c, h], False, True, "steps")[1]
    return [where_v2(_is_within(xs, length), y, 0) for y in stacks]


def _is_within(xs: Tensor, lengths: Tensor) -> Tensor:
    """For each step and row, with a last axis of 1."""
    steps = types.cast(creation.range_(shape_of(xs)[0]), lengths.dtype)
    return arithmetic.less(steps[:, None, None], reshape(lengths, [-1, 1]))


@graph_op("CudnnRNN CudnnRNNV2 CudnnRNNV3", ignores="dropout is_training")  # between layers only
def cudnn_layer(
    xs: Tensor,
    h: Tensor,
    c: Tensor,
    params: Tensor,
    lengths: Any = None,
    *,
    rnn_mode: str = "lstm",
    input_mode: str = "linear_input",
    direction: str = "unidirectional",
    num_proj: int = 0,
    time_major: bool = True,
) -> list[Tensor]:
    """As Keras uses it. For several layers or directions, only cuDNN knows the weights' order."""
    is_plain = (input_mode, direction, num_proj) == ("linear_input", "unidirectional", 0)
    if rnn_mode not in ("lstm", "gru") or not is_plain or h.dims[not time_major] not in (1, None):
        raise ValueError("only one layer of a plain LSTM or GRU, in one direction, is supported")
    xs = xs if time_major else arrangement.transpose(xs, [1, 0, 2])
    gates, depth, units = 4 if rnn_mode == "lstm" else 3, shape_of(xs)[2], shape_of(h)[2]
    w, u, b, d = split(params, [units * gates * n for n in (depth, units, 1, 1)])
    w, u = reshape(w, [units * gates, depth]), reshape(u, [units * gates, units])

    def step(old: Any, row: Any) -> tuple[Any, Any]:
        given = matmul(row[0], w, transpose_b=True) + b
        held = matmul(old[0], u, transpose_b=True) + d
        if rnn_mode == "lstm":
            let_in, kept, proposal, let_out = split(given + held, 4, 1)
            cell = sigmoid(kept) * old[1] + sigmoid(let_in) * tanh(proposal)
            new = [sigmoid(let_out) * tanh(cell), cell]
        else:
            reset, kept, _ = split(sigmoid(given + held), 3, 1)
            proposal = tanh(split(given, 3, 1)[2] + reset * split(held, 3, 1)[2])
            new = [kept * (old[0] - proposal) + proposal]
        if lengths is None:
            return new, new[0]
        return list(map(partial(where_v2, row[1]), new, old)), where_v2(row[1], new[0], 0)

    rows = [xs] if lengths is None else [xs, _is_within(xs, lengths)]
    start = [reshape(x, [shape_of(xs)[1], units]) for x in (h, c)[: gates - 2]]
    ends, ys = loops.scanned(step, rows, start, False, True, "steps")
    ys = ys if time_major else arrangement.transpose(ys, [1, 0, 2])
    return [ys, *(reshape(x, shape_of(h)) for x in ends)]
