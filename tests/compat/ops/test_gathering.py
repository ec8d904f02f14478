"""Picking, placing and reordering elements."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from program_support import assert_program_parity
from support import assert_op_parity, legacy_pickle, load_source, op_source, randn

import torchtfutil as tfutil

SHAPE = (2, 4, 6, 8)
IDS = "[2, 0, 2, -1]"
REDUCTIONS = ("sum", "mean", "max", "min")


@pytest.mark.parametrize(
    "body",
    [
        "tf.gather(x, [[3, 0], [1, 1]], axis=1), tf.gather(x, 2, axis=-1), tf.gather(x, [1, 1])",
        "tf.gather(x, tf.argsort(x[:, :3, :2, 0]), axis=3, batch_dims=1)",
        "tf.batch_gather(x, tf.argsort(x[..., 0])), x * tf.to_float(tf.gather(tf.shape(x), 0))",
        "tf.gather_nd(x, [[0, 1], [1, 3]]), tf.gather_nd(x, [[[1, 2, 3, 4]], [[0, 0, 0, 0]]])",
        "tf.gather_nd(x, tf.argsort(x[:, :3, :2, 0]), batch_dims=1)",
        "tf.scatter_nd([[1, 2], [0, 0], [1, 2], [0, 1]], x[0], [2, 3, 6, 8])",
        "tf.tensor_scatter_add(x, [[0, 1]], x[1, :1]), tf.tensor_scatter_sub(x, [[0]], x[1:])",
        "tf.tensor_scatter_update(x, [[1, 3], [0, 0]], 2 * x[0, :2])",
        "tf.boolean_mask(x, x[0, :, :, 0] > 0, axis=1), x[x[..., 0] > 0]",
        "tf.repeat(x, 2, 1), tf.repeat(x, [1, 0, 2, 1], axis=1), tf.repeat(x[0, 0, 0], 3)",
        "tuple(tf.dynamic_partition(x, tf.to_int32(x[..., 0] > 0), 2))",
        "tf.dynamic_stitch([[2, 0], [[1], [3]]], [x[0, :2], x[1, :2, None]])",
        "tf.roll(x, 1, 1), tf.roll(x, [-2, 11, 1], [2, -1, 2]), tf.roll(x, tf.shape(x)[0], 3)",
        "tf.reverse_sequence(x, [3, 0, 6, 1], seq_axis=2, batch_axis=1)",
        "tf.sort(x), tf.sort(x, 1, 'DESCENDING')",
        "tf.depth_to_space(x, 2), tf.space_to_depth(x, 2)",
        "tf.space_to_batch(x, [[1, 1], [0, 2]], 2), tf.space_to_batch_nd(x, [3], [[0, 2]])",
        "tf.batch_to_space(tf.concat([x, -x], 0), [[1, 0], [2, 1]], 2)",
        "tf.batch_to_space_nd(tf.concat([x, -x, 2 * x], 0), [2, 3], [[0, 1], [0, 0]])",
        "tf.strided_slice(x, [0, 3, 1], [2, 0, 5], [1, -1, 2], 1, 1)",
        "tf.strided_slice(x, [0, 0, 2], [0, 0, 3], None, 0, 0, 1, 2, 4)",
        "tf.pad(x[0, 0], [[1, 0], [0, 2]], constant_values=tf.stop_gradient(x[0, 0, 0, 0]))",
        "tuple(tf.meshgrid(x[0, 0, 0], x[0, 0, :2, 1]))",
        "tuple(tf.meshgrid(x[0, 0, 0], [1.0, 2.0], x[0, 0, :2, 1], indexing='ij'))",
        "x * tf.linspace(-1.0, 2.0, 8) + tf.linspace(3.0, 4.0, 1) + tf.eye(6, 8, [4])",
        ", ".join(f"tf.segment_{kind}(x[0], [0, 0, 2, 2])" for kind in REDUCTIONS),
        f"tf.unsorted_segment_sum(x[0], {IDS}, 4), tf.unsorted_segment_mean(x[0], {IDS}, 4)",
        f"tf.unsorted_segment_sqrt_n(x[0], {IDS}, 4)",
        "tf.unsorted_segment_max(tf.round(x[0]) + x[0] - tf.stop_gradient(x[0]), [1, 0, 1, 1], 2)",
    ],
)
def test_values_and_derivatives(body):
    assert_op_parity(body, x=SHAPE)


@pytest.mark.parametrize(
    "body",
    [
        "tf.argsort(n), tf.argsort(n, 1, 'DESCENDING'), tf.searchsorted(tf.sort(n), n, 'right')",
        "tf.invert_permutation(tf.argsort(x[0, 0, 0])), tf.unravel_index(n[0, 0, 0], [2, 3, 2])",
        "(tf.unique(n[0, 0, 0]).y, *tf.unique_with_counts(n[0, 1, 0]))",
        "tf.histogram_fixed_width(x, [-1, 1], 5), tf.histogram_fixed_width_bins(x, [-1.0, 1.0], 7)",
        "tf.confusion_matrix(n[0, 0, 0], n[1, 0, 0]), tf.sequence_mask(n), tf.sequence_mask(n, 3)",
        "tf.segment_prod(x[0], [0, 0, 2, 2]), tf.dynamic_stitch([[0, 1], 0], [x[0, :2], x[1, 0]])",
        f"tf.unsorted_segment_prod(x[0], {IDS}, 4), tf.unsorted_segment_min(n[0], {IDS}, 4)",
        f"tf.segment_mean(n[0] - 2, [0, 0, 2, 2]), tf.unsorted_segment_mean(n[0], {IDS}, 4)",
        "tf.sparse_segment_sum(x[0], [3, 1, 1], [0, 2, 2], num_segments=4)",
        "tf.sparse_segment_mean(x, [1, 0], [1, 1]), tf.sparse_segment_sqrt_n(x, [1, 1], [0, 0])",
        "[tf.size(x), tf.rank(x), tf.shape_n([x, x])[1][0]] * n[..., :3]",
        "tf.broadcast_dynamic_shape(tf.shape(x), [1, 1, 1, 1, 8]), tf.eye(tf.shape(x)[0])",
    ],
)
def test_values_and_first_derivatives(body):
    assert_op_parity(f"n = tf.to_int32(abs(x) * 3)\nreturn {body}", gradients="first", x=SHAPE)


@pytest.mark.parametrize(
    "body",
    [
        "tf.bincount(n), tf.bincount(n, x, maxlength=3), tf.bincount(n, minlength=20)",
        "tf.parallel_stack([x[1], x[0]])",
    ],
)
def test_values_that_have_no_gradient_in_tensorflow(body):
    assert_op_parity(f"n = tf.to_int32(abs(x) * 3)\nreturn {body}", gradients=False, x=SHAPE)


@pytest.mark.parametrize("name", ["depth_to_space", "space_to_depth"])
def test_blocks_are_ordered_alike_in_both_layouts(name):
    """TensorFlow's CPU kernels take only NHWC, which is compared above."""
    body = f"""
        last = tf.{name}(tf.transpose(x, [0, 2, 3, 1]), 2)
        return tf.{name}(x, 2, data_format='NCHW'), tf.transpose(last, [0, 3, 1, 2])
    """
    net = tfutil.load(legacy_pickle(op_source(body, x=(1, 8, 4, 6))))
    np.testing.assert_array_equal(*net.run(randn(2, 8, 4, 6)))


@pytest.mark.parametrize(
    "body",
    [
        "tf.gather(x, [-1], axis=1)",
        "tf.gather(x, tf.fill([tf.shape(x)[0], 1], 3), batch_dims=1)",
        "tf.gather_nd(x, [[0, 3]])",
        "tf.tensor_scatter_add(x, [[1, -1]], [1.0])",
        "tf.tensor_scatter_update(x, [[0, 3]], [1.0])",
    ],
)
def test_an_index_out_of_range_never_reaches_a_neighbour(body):
    with pytest.raises(tfutil.Error, match=r"out of (range|.*bounds)"):
        load_source(body).run(randn(2, 3))


@given(st.data(), hnp.array_shapes(min_dims=1, max_dims=3, max_side=4))
def test_gather_agrees_with_numpy(data, shape):
    axis = data.draw(st.integers(1, len(shape)))
    picks = st.integers(0, shape[axis - 1] - 1)
    indices = data.draw(
        hnp.arrays("int32", hnp.array_shapes(min_dims=0, max_dims=2), elements=picks)
    )
    source = op_source(f"tf.gather(x, {indices.tolist()}, axis={axis})", x=(1, *shape))
    x = randn(2, *shape)
    np.testing.assert_array_equal(tfutil.load(legacy_pickle(source)).run(x), x.take(indices, axis))


def test_scatters_into_variables():
    def program(tf):
        rows = tf.scatter_mul, tf.scatter_div, tf.scatter_min, tf.scatter_max
        elements = tf.scatter_nd_update, tf.scatter_nd_add, tf.scatter_nd_sub
        start = [[1.0, -2.0], [3.0, 0.5]]
        ys = [f(tf.Variable(start), [1, 1], [[2.0, -4.0], [5.0, 0.25]]) for f in rows]
        ys += [f(tf.Variable(start), [[1, 0], [0, 1]], [7.0, 9.0]) for f in elements]
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            return session.run(ys)

    assert_program_parity(program)
