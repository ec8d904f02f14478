"""Records TensorFlow 1.15's recurrent cells in tests/fixtures/cells.npz. Run it with that version.

Each case has its variables under `CASE|NAME`, and its outputs for `x` under `CASE`.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.keras.saving import hdf5_format

X = np.random.RandomState(0).standard_normal([2, 5, 3]).astype(np.float32)
cells, contrib, keras = tf.nn.rnn_cell, tf.contrib.rnn, tf.keras.layers
cudnn = tf.contrib.cudnn_rnn
SIGMOID = {"recurrent_activation": "sigmoid", "return_sequences": True}


def one_way(cell, x):
    return tf.nn.dynamic_rnn(cell, x, dtype=tf.float32)[0]


def two_way(forward, backward, x):
    return tf.concat(tf.nn.bidirectional_dynamic_rnn(forward, backward, x, dtype=tf.float32)[0], 2)


def stack(kind, **options):
    return [kind(4, **options) for _ in range(2)]


def multi(kind, **options):
    return cells.MultiRNNCell(stack(kind, **options))


def fused(x):
    outputs, _ = contrib.LSTMBlockFusedCell(4)(tf.transpose(x, [1, 0, 2]), dtype=tf.float32)
    return tf.transpose(outputs, [1, 0, 2])


CASES = {
    "basic": lambda x: one_way(cells.BasicLSTMCell(4), x),
    "forget": lambda x: one_way(cells.LSTMCell(4, forget_bias=0.3), x),
    "block": lambda x: one_way(contrib.LSTMBlockCell(4), x),
    "fused": fused,
    "projected": lambda x: one_way(multi(cells.LSTMCell, num_proj=2), x),
    "two_way": lambda x: two_way(*stack(cells.LSTMCell), x),
    "two_way_stack": lambda x: contrib.stack_bidirectional_dynamic_rnn(
        stack(cells.LSTMCell), stack(cells.LSTMCell), x, dtype=tf.float32
    )[0],
    "two_stacks": lambda x: two_way(multi(cells.LSTMCell), multi(cells.LSTMCell), x),
    "cudnn_lstm": lambda x: one_way(multi(cudnn.CudnnCompatibleLSTMCell), x),
    "cudnn_gru": lambda x: one_way(multi(cudnn.CudnnCompatibleGRUCell), x),
    "plain": lambda x: one_way(cells.BasicRNNCell(4), x),
    "gru": lambda x: one_way(cells.GRUCell(4), x),
    "block_gru": lambda x: one_way(contrib.GRUBlockCellV2(4), x),
    "peepholes": lambda x: one_way(cells.LSTMCell(4, use_peepholes=True), x),
    "layer_norm": lambda x: one_way(contrib.LayerNormBasicLSTMCell(4), x),
    "keras_lstm": lambda x: keras.Bidirectional(keras.LSTM(4, **SIGMOID))(x),
    "keras_gru": lambda x: keras.GRU(4, reset_after=True, **SIGMOID)(x),
    "keras_old_gru": lambda x: keras.GRU(4, **SIGMOID)(x),
    "keras_plain": lambda x: keras.SimpleRNN(4, return_sequences=True)(x),
}
# These need a GPU, so Keras's own converter gives their weights to the layer that does not.
FROM_CUDNN = {
    "keras_cudnn_lstm": (4, lambda: keras.LSTM(4, **SIGMOID)),
    "keras_cudnn_gru": (3, lambda: keras.GRU(4, reset_after=True, **SIGMOID)),
}


def main():
    arrays, random = {"x": X}, np.random.RandomState(1)

    def noise(shape):
        return random.uniform(-0.8, 0.8, shape).astype(np.float32)

    for case, build in CASES.items():
        with tf.Graph().as_default(), tf.Session() as session:
            output = build(tf.constant(X))
            for variable in tf.global_variables():
                arrays[case + "|" + variable.op.name] = value = noise(variable.shape.as_list())
                variable.load(value, session)
            arrays[case] = session.run(output)
    for case, (gates, make) in FROM_CUDNN.items():
        with tf.Graph().as_default(), tf.Session() as session:
            layer = make()
            output = layer(tf.constant(X))
            values = [noise(shape) for shape in ([3, 4 * gates], [4, 4 * gates], [8 * gates])]
            converted = hdf5_format.preprocess_weights_for_loading(layer, list(values))
            for index, name in enumerate(["kernel", "recurrent_kernel", "bias"]):
                arrays[case + "|cu_dnn/" + name] = values[index]
                layer.weights[index].load(converted[index], session)
            arrays[case] = session.run(output)
    np.savez_compressed(Path(__file__).resolve().parents[2] / "tests/fixtures/cells.npz", **arrays)


if __name__ == "__main__":
    main()
