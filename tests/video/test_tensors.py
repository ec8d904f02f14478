"""The numeric functions, against the same computations in tensorflow-cpu."""

import collections

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, randn
from torch import nn

import torchtfutil as tfutil
from torchtfutil import towers, video


@pytest.fixture
def tf():
    from real_tensorflow import v1

    with v1.Graph().as_default(), v1.Session():
        yield v1


@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "float64", "uint8", "int8", "uint16", "int16", "int32", "int64"]
)
def test_bytes_round_and_saturate_as_in_tensorflow(tf, dtype):
    if dtype.startswith("float"):
        steps = (np.arange(257) / 255.5).astype(dtype)
        around = [np.nextafter(steps, np.array(side, dtype)) for side in (-1, 2)]
        values = np.concatenate([steps, *around, [-np.inf, -1, 0.5, 1, 2, np.inf]]).astype(dtype)
    else:
        limits = np.iinfo(dtype)
        drawn = np.random.randint(limits.min, limits.max, 500, dtype)
        values = np.concatenate([drawn, np.array([limits.min, 0, 1, limits.max], dtype)])
    x = values.reshape(1, 1, -1, 1)
    expected = tf.image.convert_image_dtype(x, tf.uint8, saturate=True).eval()
    for function in (video.tensor_to_clip, video.tensor_to_image_batch):
        np.testing.assert_array_equal(function(x).numpy(), expected, strict=True)


@given(st.lists(st.integers(1, 3), min_size=6, max_size=6))
def test_every_pixel_lands_in_its_tile(shape):
    x = np.random.RandomState(0).randint(0, 256, shape, np.uint8)
    batch, time, height, width, _, samples = shape
    clip, images = video.tensor_to_clip(x), video.tensor_to_image_batch(x)
    assert clip.shape[:3] == (time, samples * height, batch * width)
    for b, t, s in np.ndindex(batch, time, samples):
        rows, frame = slice(s * height, (s + 1) * height), x[b, t, ..., s].tolist()
        assert clip[t, rows, b * width : (b + 1) * width].tolist() == frame
        assert images[b, rows, t * width : (t + 1) * width].tolist() == frame
    assert torch.equal(video.tensor_to_clip(x[..., 0]), clip[:, :height])


def test_pixel_distribution_inside_on_and_beyond_the_border(tf):
    height, width = 3, 4
    ys, xs = [-1.5, -0.25, 0, 0.75, 1, 2, 2.5, 3], [-1, -0.5, 0, 1.25, 3, 3.5, 4]
    points = np.float32([(y, x) for y in ys for x in xs])
    pos, costs = tf.constant(points), randn(height, width)
    corner = tf.floor(pos)
    expected = 0
    for offset in np.float32([(0, 0), (0, 1), (1, 0), (1, 1)]):
        share = tf.reduce_prod(offset * (pos - corner) + (1 - offset) * (1 - pos + corner), 1)
        index = tf.cast(tf.reduce_sum((corner + offset) * [width, 1], 1), tf.int32)
        expected += share[:, None] * tf.one_hot(index, height * width)
    expected = tf.reshape(expected, [-1, height, width])
    ours = torch.tensor(points, requires_grad=True)
    got = video.pixel_distribution(ours, height, width)
    assert_close(got.detach().numpy(), expected.eval())
    (gradient,) = torch.autograd.grad((got * torch.tensor(costs)).sum(), ours)
    assert_close(gradient.numpy(), tf.gradients(expected * costs, pos)[0].eval())
    assert video.pixel_distribution([[2.0, 3.0]], height, width)[0, 2, 3] == 1


def test_flow_to_rgb(tf):
    axes = np.float32([(0, 0), (1, 0), (-1, 0), (-1, -0.0), (0, 1), (0, -1), (-2, 2)])
    for flows in (axes, randn(2, 3, 4, 5, 2), np.ones([2, 2], np.float32)):
        length = tf.norm(flows, axis=-1)
        value = (length - tf.reduce_min(length)) / (tf.reduce_max(length) - tf.reduce_min(length))
        hue = tf.atan2(flows[..., 1], flows[..., 0]) / (2 * np.pi) + 0.5
        expected = tf.image.hsv_to_rgb(tf.stack([hue, tf.ones_like(hue), value], -1)).eval()
        assert_close(video.flow_to_rgb(flows), expected, equal_nan=True)
    assert not video.tensor_to_clip(video.flow_to_rgb(np.ones([1, 2, 2, 2]))).any()


def test_rearranging(tf):
    x = randn(2, 3, 4, 4, 2)

    def pooled(images, gain):
        return {"mean": images.mean([1, 2]) * gain, "rest": [images.sum([1, 2, 3])]}

    got = video.with_flat_batch(pooled)(x, gain=2)
    assert_close(got["mean"].numpy(), 2 * tf.reduce_mean(x, [2, 3]).eval())
    assert_close(got["rest"][0].numpy(), tf.reduce_sum(x, [2, 3, 4]).eval())
    assert video.with_flat_batch(pooled)(x[0, 0], 1)["mean"].shape == (2,)
    swapped = video.transpose_batch_time(torch.tensor(x))
    assert_close(swapped.numpy(), tf.transpose(x, [1, 0, 2, 3, 4]).eval())
    for other in (torch.ones(3), None):
        assert video.transpose_batch_time(other) is other
    padded = tf.pad(x, [(0, 3)] + [(0, 0)] * 4).eval()
    for length in (0, 1, 2, 5):
        assert_close(video.maybe_pad_or_slice(x, length).numpy(), padded[:length], 0)
    assert video.dimension({"a": x, "b": [towers.TensorSpec([None, None])]}, axis=1) == 3
    assert video.dimension([towers.TensorSpec([None])]) is video.dimension([]) is None


@pytest.mark.parametrize("dynamic", [True, False])
def test_an_lstm_unrolls_as_in_tensorflow(tf, dynamic):
    cell, x, zeros = nn.LSTMCell(3, 4), randn(5, 2, 3), np.zeros([2, 4], np.float32)
    weights = torch.cat([cell.weight_ih, cell.weight_hh, (cell.bias_ih + cell.bias_hh)[:, None]], 1)
    w = weights.detach().view(4, 4, -1)[[0, 2, 1, 3]].flatten(0, 1).T.numpy()  # its order of gates
    peepholes = dict.fromkeys(("wci", "wcf", "wco"), zeros[0])
    _, cells, *_, outputs = tf.raw_ops.BlockLSTM(
        seq_len_max=5,
        x=x,
        cs_prev=zeros,
        h_prev=zeros,
        w=w[:-1],
        b=w[-1],
        forget_bias=0,
        **peepholes,
    )
    got, (h, c) = tfutil.run(video.unroll_rnn(cell, x, use_dynamic_rnn=dynamic))
    assert_close(got, outputs.eval())
    assert_close(h, got[-1])
    assert_close(c, cells.eval()[-1])


def test_a_gru_cell_gives_what_its_layer_gives():
    layer, cell, x = nn.GRU(3, 4), nn.GRUCell(3, 4), torch.randn(5, 2, 3)
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in layer.state_dict().items()})
    assert_close(video.static_rnn(cell, x)[0], layer(x)[0])


State = collections.namedtuple("State", "total last")


@pytest.mark.parametrize("start", ["zero_state", "state_size"])
def test_nested_cells_share_their_variables_over_time(tf, start):
    def cell(inputs, state):
        total = state.total * tfutil.get_variable("decay", initializer=0.5) + inputs["a"]
        return [total, {"delayed": state.last}], State(total, inputs["b"][0])

    starts = {
        "zero_state": lambda n, dtype: State(torch.zeros(n, 3), torch.zeros(n, 2, 2)),
        "state_size": State(3, torch.Size([2, 2])),
    }
    setattr(cell, start, starts[start])
    a, b = randn(4, 2, 3), randn(4, 2, 2, 2)
    (totals, rest), state = tfutil.run(video.static_rnn(cell, {"a": a, "b": (b,)}, scope="core"))
    assert_close(totals, tf.scan(lambda total, x: total * 0.5 + x, a).eval())
    assert_close(rest["delayed"], np.concatenate([0 * b[:1], b[:-1]]))
    assert_close(state.last, b[-1])
    with tfutil.variable_scope("core", reuse=True):
        assert tfutil.get_variable("decay") == 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: video.tensor_to_clip(x), r"tensor must be of rank 4, 5 or 6.*\[2, 3, 4\]"),
        (lambda x: video.tensor_to_image_batch(x[None] > 0), "tensor must hold floats.*bool"),
        (lambda x: video.pixel_distribution(x, 2, 2), r"pos must be \[batch, 2\]"),
        (lambda x: video.pixel_distribution([[1, 2]], 2, 2), "pos must be floating-point"),
        (lambda x: video.pixel_distribution([[1.0, 2]], 0, 2), "height must be a whole number"),
        (lambda x: video.flow_to_rgb(x), "flows must have a last axis of 2"),
        (lambda x: video.dimension([x, x[0]]), r"inputs must agree on axis 0.*\[2, 3\]"),
        (lambda x: video.dimension(x, 3), "inputs must all have an axis 3"),
        (lambda x: video.maybe_pad_or_slice(x, -1), "desired_length"),
        (lambda x: video.with_flat_batch(torch.neg, 5)(x), "x must have at least 4 axes"),
        (lambda x: video.with_flat_batch(torch.sum, 2)(x), "tensors of 6 rows"),
        (lambda x: video.static_rnn(nn.GRU(4, 1), x), "cell must compute one step"),
        (lambda x: video.static_rnn(nn.GRUCell(5, 1), x), r"\[time, batch, 5\], not \[2, 3, 4\]"),
        (lambda x: video.static_rnn(nn.GRUCell(4, 1), x[:0]), "at least one time step"),
        (lambda x: video.static_rnn(lambda x, state: x, x), r"cell must return \(output, state\)"),
    ],
)
def test_mistakes_name_the_argument(call, message):
    with pytest.raises(tfutil.Error, match=message):
        call(torch.ones(2, 3, 4))
