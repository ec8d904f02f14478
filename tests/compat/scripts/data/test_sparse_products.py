"""Sparse tensors that are fed, thinned, scaled and multiplied by a matrix."""

import numpy as np
import pytest
from program_support import assert_program_parity, run_program

from torchtfutil.base.errors import Error

DRAW = np.random.RandomState(0)
INDICES = DRAW.randint(0, [4, 3], size=[9, 2])  # out of order, and some repeat
VALUES, MATRIX = np.float32(DRAW.randn(9)), np.float32(DRAW.randn(4, 3))


@pytest.mark.parametrize("shape", [None, [None, 3], [4, 3], "tensor"])
@pytest.mark.parametrize("adjoint_a", [False, True])
def test_a_product_and_its_gradients(shape, adjoint_a):
    def program(tf):
        sizes = tf.constant([4, 3], tf.int64) if shape == "tensor" else shape
        fed, b = tf.sparse_placeholder(tf.float32, sizes, "x"), tf.constant(MATRIX)
        a = tf.sparse_retain(fed, np.arange(9) % 4 > 0) * 3.0 / tf.constant(2.0)
        y = tf.sparse_tensor_dense_matmul(a, b, adjoint_a, not adjoint_a)
        slopes = tf.gradients(tf.sin(y), [b, a.values])
        with tf.Session() as session:
            got = session.run(
                [y, *map(tf.convert_to_tensor, slopes)], {fed: (INDICES, VALUES, [4, 3])}
            )
        return got, fed.values.name, y.shape.as_list()[1]

    assert_program_parity(program)


@pytest.mark.parametrize("index, width", [([0, 0], 5), ([0, 4], 4), ([0, -1], 4), ([2, 0], 4)])
def test_a_product_that_does_not_fit_is_refused(index, width):
    def program(tf):
        a = tf.sparse_placeholder(tf.float32)
        with tf.Session() as session, pytest.raises(tf.errors.InvalidArgumentError):
            session.run(tf.sparse.matmul(a, MATRIX), {a: ([index], [1.0], [2, width])})

    run_program(program)


@pytest.mark.parametrize(
    "use",
    [
        lambda tf, x: tf.train.batch([x], 2),
        lambda tf, x: tf.train.shuffle_batch({"x": x}, 2, 8, 4),
        lambda tf, x: tf.train.slice_input_producer([x]),
        lambda tf, x: tf.FIFOQueue(2, tf.float32).enqueue(x),
        lambda tf, x: tf.data.Dataset.from_tensor_slices(x),
        lambda tf, x: tf.data.Dataset.from_tensors(x).unbatch(),
    ],
)
def test_a_sparse_tensor_is_not_taken_for_its_three_parts(use):
    with pytest.raises(Error, match="a sparse tensor in"):
        run_program(lambda tf: use(tf, tf.SparseTensor([[0, 0], [0, 1]], [1.0, 2.0], [2, 2])))
