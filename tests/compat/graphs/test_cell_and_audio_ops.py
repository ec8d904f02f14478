"""Fused cells and audio features. TensorFlow has cuDNN's only on a GPU, so torch's stand in."""

import numpy as np
import pytest
import torch
from graph_support import assert_graph_parity
from support import assert_close, assert_gradients_close, randn

import torchtfutil as tfutil

WEIGHTS = {"w": randn(7, 16), "b": randn(16)} | {f"wc{g}": randn(4, seed=ord(g)) for g in "ifo"}


def test_cells(tmp_path):
    def build(tf, x, c, h):
        ops, state = tf.raw_ops, {"cs_prev": c, "h_prev": h, **WEIGHTS}
        gates = {"w_ru": randn(7, 8), "w_c": randn(7, 4), "b_ru": randn(8), "b_c": randn(4)}
        xs, options = tf.transpose(x, [1, 0, 2]), {"cell_clip": 0.5, "use_peephole": True}
        short = ops.BlockLSTM(seq_len_max=3, x=xs, forget_bias=0.3, **state, **options)
        return [
            ops.GRUBlockCell(x=xs[0], h_prev=h, **gates),
            ops.LSTMBlockCell(x=xs[0], **state),
            ops.BlockLSTMV2(seq_len_max=5, x=xs, **state),
            short.cs,
            short.h,
        ]

    assert_graph_parity(tmp_path, build, randn(2, 5, 3), randn(2, 4) * 4, randn(2, 4, seed=1))


def test_the_gradient_ignores_clipping(tmp_path):
    from real_tensorflow import v1 as tf

    with tf.Graph().as_default() as graph, tf.Session() as session:
        x, zeros = tf.placeholder("float32", [None, 2, 3], "x"), np.zeros([2, 4], np.float32)
        state = {"cs_prev": zeros, "h_prev": zeros, **WEIGHTS}
        y = tf.raw_ops.BlockLSTM(seq_len_max=5, x=x, cell_clip=0.3, **state).h
        expected = session.run(tf.gradients(y, x), {x: randn(5, 2, 3)})
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    net = tfutil.load_graph(tmp_path / "graph.pb", outputs=y.name, device="cpu")
    x = torch.tensor(randn(5, 2, 3), requires_grad=True)
    assert_gradients_close(torch.autograd.grad(net(x).sum(), x), expected)


def cudnn_network(folder, layer, op, h, **options):
    from real_tensorflow import v1 as tf

    params = torch.cat([each.flatten() for each in layer.parameters()]).numpy(force=True)
    mode = type(layer).__name__.lower()
    with tf.Graph().as_default() as graph:
        given = {"input": tf.placeholder("float32", [None, None, 3]), "params": params}
        results = getattr(tf.raw_ops, op)(input_h=h, input_c=-h, rnn_mode=mode, **given, **options)
    (folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    outputs = [y.name for y in results[: 3 if mode == "lstm" else 2]]
    return tfutil.load_graph(folder / "graph.pb", outputs=outputs, device="cpu")


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_cudnn_layers(tmp_path, kind):
    torch.manual_seed(0)
    layer, x, h = kind(3, 4), torch.randn(5, 2, 3), torch.randn(1, 2, 4)
    start, rnn = (h, -h) if kind is torch.nn.LSTM else h, torch.nn.utils.rnn

    def check(results, y, ends):
        for got, expected in zip(results, [y, *ends], strict=True):
            assert_close(got.reshape(expected.shape), expected)

    check(cudnn_network(tmp_path, layer, "CudnnRNN", h.numpy())(x), *layer(x, start))
    options = {"sequence_lengths": [5, 2], "time_major": False}
    net = cudnn_network(tmp_path, layer, "CudnnRNNV3", h.numpy().swapaxes(0, 1), **options)
    y, ends = layer(rnn.pack_padded_sequence(x, [5, 2]), start)
    check(net(x.transpose(0, 1)), rnn.pad_packed_sequence(y, batch_first=True)[0], ends)
    with pytest.raises(tfutil.Error, match="only one layer"):
        cudnn_network(tmp_path, kind(3, 4, 2), "CudnnRNNV2", randn(2, 2, 4))


def test_audio_features(tmp_path):
    def build(tf, samples, rate):
        power = tf.raw_ops.AudioSpectrogram(
            input=samples, window_size=100, stride=60, magnitude_squared=True
        )
        limits = {"lower_frequency_limit": 0, "upper_frequency_limit": 3100.5}
        return [
            power,
            tf.raw_ops.AudioSpectrogram(input=samples, window_size=33, stride=50),
            tf.raw_ops.AudioSpectrogram(input=samples, window_size=512, stride=1),
            tf.raw_ops.Mfcc(spectrogram=power, sample_rate=rate),
            tf.raw_ops.Mfcc(
                spectrogram=power, sample_rate=8000, dct_coefficient_count=40, **limits
            ),
        ]

    tone = np.sin(np.arange(400) * 0.3, dtype=np.float32)
    samples = np.stack([tone, randn(400), 0 * tone], 1)
    net = assert_graph_parity(tmp_path, build, samples, np.array(11025, np.int32))
    with pytest.raises(tfutil.Error, match="half the sample rate"):
        net.run(samples, 4000)
