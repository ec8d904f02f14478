"""Uses of the functions that no test runs in tensorflow-cpu, and that layer_cases.py lacks.

scripts/tf1/record_op_types.py notes the ops that TensorFlow 1.15 builds for them.
"""

import runpy
import zlib
from pathlib import Path

NETWORKS = Path(__file__).parent / "networks"
#: In the form of layer_cases.py.
CASES = {
    "more initializers": """
        choices = (
            tf.initializers.zeros(), tf.initializers.ones(), tf.initializers.random_normal(),
            tf.initializers.truncated_normal(), tf.initializers.random_uniform(),
            tf.initializers.variance_scaling(), tf.initializers.glorot_normal(),
            tf.initializers.orthogonal(),
        )
        return tf.assign_add(tf.get_variable('v', [4, 4]), sum(each([4, 4]) for each in choices))
    """,
    "cells": """
        cells = [tf.nn.rnn_cell.BasicRNNCell(4), tf.nn.rnn_cell.GRUCell(4)]
        cells += [tf.nn.rnn_cell.LSTMCell(4, True, 1.0, num_proj=4, proj_clip=1.0)]
        cells += [tf.nn.rnn_cell.ResidualWrapper(tf.nn.rnn_cell.BasicLSTMCell(4))]
        cells += [tf.nn.rnn_cell.DeviceWrapper(tf.contrib.rnn.LayerNormBasicLSTMCell(4), '/cpu:0')]
        cell = tf.nn.rnn_cell.DropoutWrapper(tf.nn.rnn_cell.MultiRNNCell(cells), 0.5, 0.5, 0.5)
        cell = tf.contrib.rnn.OutputProjectionWrapper(cell, 2)
        assert issubclass(tf.contrib.rnn.LayerRNNCell, (tf.nn.rnn_cell.RNNCell, tf.layers.Layer))
        lengths, steps = tf.to_int32(row[:, 0, 0]), tf.unstack(row[:, :2], axis=1)
        options = dict(sequence_length=lengths, dtype='float32')
        pair = tf.nn.rnn_cell.LSTMStateTuple(cells[0], cells[0])
        return (
            tf.nn.static_rnn(cell, steps, **options)[0][-1],
            tf.nn.static_bidirectional_rnn(*pair, steps, **options)[0][-1],
            tf.nn.dynamic_rnn(cell, row, **options)[0],
            *tf.nn.bidirectional_dynamic_rnn(*pair, row, **options)[0],
        )
    """,
    "random pictures": """
        y = tf.image.random_flip_up_down(tf.image.random_flip_left_right(x[..., :3]))
        z = tf.image.random_contrast(tf.image.random_brightness(y, 0.1), 0.5, 2)
        z = tf.image.random_saturation(tf.image.random_hue(z, 0.1), 0.5, 2)
        return y + tf.stop_gradient(z) + tf.image.random_flip_left_right(y[0])
    """,
    "more of slim": """
        w = tf.contrib.framework.variable('w', [4])
        tf.contrib.framework.get_trainable_variables(), tf.contrib.framework.get_local_variables()
        tf.contrib.framework.get_variables_by_suffix('w')
        tf.contrib.framework.get_variables_by_name('w')
        tf.contrib.framework.get_unique_variable(w.op.name)
        tf.contrib.framework.get_variables_to_restore()
        tf.contrib.slim.utils.get_variable_collections(None, 'w')
        tf.contrib.slim.utils.collect_named_outputs('ends', 'x', x)
        tf.contrib.slim.utils.convert_collection_to_dict('ends')
        both = tf.contrib.layers.sum_regularizer([tf.contrib.layers.l1_regularizer(0.1)] * 2)
        y = x * tf.contrib.layers.apply_regularization(both, [w])
        return (
            tf.contrib.layers.convolution(y * tf.losses.get_regularization_loss(), 2, 3),
            tf.contrib.layers.convolution1d(row, 2, 3), tf.contrib.layers.convolution3d(box, 2, 3),
            tf.contrib.layers.convolution3d_transpose(box, 2, 3), tf.contrib.layers.bias_add(x),
            tf.contrib.layers.one_hot_encoding(tf.argmax(x, 3), 4),
        )
    """,
    "more warps": """
        turns = tf.contrib.image.angles_to_projective_transforms(x[:, 0, 0, 0], 4.0, 6.0)
        shifts = tf.contrib.image.translations_to_projective_transforms(x[:, 0, 0, :2])
        both = tf.contrib.image.compose_transforms(turns, shifts)
        matrices = tf.contrib.image.flat_transforms_to_matrices(both)
        y = tf.contrib.image.translate(tf.contrib.image.rotate(x, 0.5), [1.0, 2.0])
        return y, tf.contrib.image.matrices_to_flat_transforms(matrices)
    """,
}


def sources():
    """By the name of a case, source that only TensorFlow 1.15 runs, and its build function."""
    short = runpy.run_path(f"{NETWORKS}/layer_cases.py")
    found = {k: (short["source"](body), "build") for k, body in {**short["CASES"], **CASES}.items()}
    layered = (NETWORKS / "layered.py").read_text()
    return {**found, **{f"layered {f}": (layered, f) for f in ("layers", "slim", "keras")}}


def digest(source):
    return zlib.crc32(source.encode())
