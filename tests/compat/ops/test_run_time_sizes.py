"""Shapes, paddings and shifts that mix numbers, Dimensions and tensors, in a program's graph."""

import pytest
from program_support import assert_program_parity, run_program
from support import assert_op_parity, randn


def test_lists_may_mix_numbers_dimensions_and_tensors():
    def program(tf):
        x, n = tf.placeholder(tf.float32, [None, 4, 6, 3]), tf.placeholder(tf.int32)
        real, wide = tf.placeholder(tf.float32, [2]), tf.placeholder(tf.int64, [])
        vector, pairs = tf.placeholder(tf.int32, [None]), tf.placeholder(tf.int32)
        four, batch, w = x.shape[1], tf.shape(x)[0], tf.constant(randn(2, 2, 5, 3))
        widths = [[0, 0], [real[0], real[1]], [real[1], 1], [0, 0]]
        ys = [tf.pad(x, widths, mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")]
        ys += [
            tf.pad(x, pairs),
            tf.reshape(x, [real[0], four, -1]),
            tf.tile(x, [n, 1, four, 1]),
            tf.tile(x[0, 0], vector),
            tf.slice(x[0, 0], vector - 1, vector),
            tf.slice(x, [0, n, 0, 0], [batch, n, four, -1]),
            tf.roll(x, [n, batch], [1, 2]),
            tf.zeros([n, four]) + tf.fill([n, 1], 3.0),
            tf.broadcast_to(x[0, :, 0, 0], [n, four]),
            tf.eye(n, batch_shape=[batch]),
            tf.one_hot(vector, n + 2),
            tf.range(wide),
            tf.repeat(x, n, 1),
            tf.split(x, [n, -1], 2)[1],
            tf.nn.top_k(x, n)[0],
            tf.nn.conv2d_transpose(x, w, [n, four * 2, 12, 5], [1, 2, 2, 1]),
            tf.image.resize_bilinear(x, vector),
            tf.image.resize_images(x, [n * 3, four]),
            tf.image.rot90(x, n + 1),
            tf.convert_to_tensor([n, n + 1, 1], tf.float32),
        ]
        free = tf.placeholder(tf.float32, [None, None, 3])
        ys += [
            tf.image.resize_with_crop_or_pad(free, n, 9),
            tf.image.resize_image_with_pad(free, 5, 5),
            tf.image.central_crop(free, 0.5),
            tf.image.crop_to_bounding_box(free, n, 1, n, 3),
        ]
        feeds = {x: randn(2, 4, 6, 3), n: 2, real: [2.0, 1.0], wide: 3, vector: [3, 2]}
        feeds |= {pairs: [[0, 1], [2, 0], [0, 0], [1, 1]], free: randn(4, 6, 3)}
        with tf.Session() as session:
            return session.run([ys, tf.gradients(tf.sin(ys[1]), x)], feeds)

    assert_program_parity(program)


def test_a_joined_shape_keeps_the_sizes_that_are_known():
    def program(tf):
        n, x = tf.placeholder(tf.int32, []), tf.placeholder(tf.float32, [None, None, 3])
        shapes = [tf.stack([n, 4, 3]), tf.concat([[n], tf.shape(x)[2:], [4]], 0)]
        ys = [tf.reshape(x, shape) for shape in shapes]
        ys.append(tf.image.resize_with_crop_or_pad(x, 2, 5))
        with tf.Session() as session:
            return [str(y.shape.as_list()) for y in ys], session.run(ys, {n: 2, x: randn(2, 4, 3)})

    assert_program_parity(program)


def test_a_vector_of_unknown_length_is_checked_when_it_runs():
    def program(tf):
        counts = tf.placeholder(tf.int32, [None])
        y = tf.tile(tf.ones([2, 2]), counts)
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf.Session().run(y, {counts: [1, 2, 3]})

    run_program(program)


def test_stored_source_pads_by_real_numbers():
    body = """
        widths = tf.ceil(tf.reduce_max(tf.sigmoid(x), [0, 1]) * 2)
        y = tf.pad(x, [[0, 0], [widths[0], widths[1]], [0, 0]], 'REFLECT')
        return y[:, :5] + tf.zeros([5, 2])
    """
    assert_op_parity(body, x=(2, 4, 2))


def test_axes_and_steps_may_be_fed():
    def program(tf):
        x, axis = tf.placeholder(tf.float32, [None, 2, 4]), tf.placeholder(tf.int32, [])
        order, some = tf.placeholder(tf.int32, [3]), tf.placeholder(tf.int32, [None])
        ys = [tf.reduce_sum(x, axis), tf.reduce_max(x, some, True), tf.transpose(x, order)]
        ys += [tf.reverse(x, [axis]), tf.concat([x, x * 2], axis), tf.gather(x, [1], axis=axis)]
        ys += [*tf.split(x, 2, axis), tf.expand_dims(x, axis), x[:, ::-1, ::axis]]
        ys += [tf.strided_slice(x[0], [1, 3], [0, 0], [-1, axis]), *tf.gradients(ys[2] ** 2, x)]
        feeds = [{axis: 1, order: [2, 0, 1], some: [0, 2]}, {axis: -1, order: [1, 0, 2], some: [1]}]
        with tf.Session() as session:
            return [session.run(ys, {x: randn(2, 2, 4), **feed}) for feed in feeds]

    assert_program_parity(program)


def test_a_tensor_array_takes_rows_at_places_that_are_fed():
    def program(tf):
        places, x = tf.placeholder(tf.int32, [None]), tf.constant(randn(3, 2))
        array = tf.TensorArray(tf.float32, 1, dynamic_size=True).scatter(places, x)
        y = array.identity().stack()
        with tf.variable_scope("a", regularizer=tf.reduce_sum):
            tf.get_variable("w", [], regularizer=tf.no_regularizer)
        results = [y, tf.gradients(y[0] ** 2, x), tf.losses.get_regularization_losses()]
        return tf.Session().run(results, {places: [2, 0, 1]})

    assert_program_parity(program)
