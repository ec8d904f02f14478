import numpy as np
import pytest
from support import assert_close, assert_op_parity, load_source, randn

import torchtfutil as tfutil

IMAGE = (2, 6, 7, 3)
ONES, TWOS = [1, 1, 1, 1], [1, 2, 2, 1]


@pytest.mark.parametrize(
    "body",
    [
        "tf.nn.relu6(x * 5), tf.nn.crelu(x), tf.nn.crelu(x, axis=1), v[:2] * tf.nn.l2_loss(x)",
        "tf.nn.log_softmax(x), tf.nn.log_softmax(x, dim=1), tf.nn.leaky_relu(x, alpha=0.3)",
        "tf.nn.weighted_moments(x, [0, 2], tf.square(x[::-1, :, :1] + v))",
        "tf.nn.sufficient_statistics(x / 3, [0, 1], v / 3)[1:3]",
        "tf.nn.normalize_moments(*tf.nn.sufficient_statistics(x, [0, 1])[:3], v)",
        "tf.nn.normalize_moments(*tf.nn.sufficient_statistics(x, [0, 1], tf.stop_gradient(v)))",
        "tf.nn.batch_normalization(x, v, v * v, None, None, 0.1)",
        "tf.nn.batch_normalization(x, *tf.nn.moments(x, [0, 1, 2]), v, -v, 1e-3)",
        "tf.nn.batch_norm_with_global_normalization(x, v, v * v, v, v, 0.1, False)",
        "tf.nn.fused_batch_norm(x, v, v * 2)",
        "tf.nn.fused_batch_norm(x, v, v, [1.0, 2, 3], [2.0, 1, 4], 1e-9, is_training=False)[0]",
        "tf.nn.xw_plus_b(x[:, 0, 0], x[0, :3, 0], v), tf.nn.relu_layer(x[:, 0, 0], x[0, :3, 0], v)",
        "tf.nn.sigmoid_cross_entropy_with_logits(labels=tf.sigmoid(x[::-1]), logits=x * 3)",
        "tf.nn.weighted_cross_entropy_with_logits(tf.sigmoid(x[::-1]), x, v)",
        "tf.nn.softmax_cross_entropy_with_logits(labels=tf.nn.softmax(x[::-1]), logits=x)",
        "tf.nn.log_poisson_loss(x * x, x), tf.nn.leaky_relu(x, 1.5)",
        "tf.nn.log_poisson_loss(x * x + 0.1, x, True), tf.nn.dropout(x, keep_prob=1.0)",
    ],
)
def test_values_and_derivatives(body):
    assert_op_parity(body, x=IMAGE, v=(3,))


@pytest.mark.parametrize(
    "body",
    [
        # The second derivative of moments changed after TensorFlow 1.15: see test_recorded.py.
        "tf.nn.moments(x, [0, 1]) + tf.nn.moments(x, [-1], keep_dims=True)",
        "tf.nn.softsign(x), tf.nn.lrn(x), tf.nn.local_response_normalization(x, 1, 2.0, 0.3, 0.75)",
        "tf.nn.fused_batch_norm(x[:1, :1, :1], v, v, epsilon=0.1)",
        "tf.nn.fused_batch_norm(x[:, :1, :1], v, v, epsilon=0.1)",
        "x * tf.sign(tf.nn.fused_batch_norm(x[:1, :1, :1], v, v * 0, epsilon=1e-5)[0])",
        "tf.nn.softmax_cross_entropy_with_logits_v2(x * x, x, axis=1)",
        "tf.nn.sparse_softmax_cross_entropy_with_logits(labels=tf.argmax(x, 3), logits=-x)",
        "tf.nn.embedding_lookup(x[0], [[1, 0], [5, 1]])",
        "tf.nn.embedding_lookup([x[0]], [4, 2, 0], max_norm=4.5)",
        f"tuple(tf.nn.max_pool_with_argmax(x, [1, 3, 2, 1], {TWOS}, 'SAME'))",
        f"tf.nn.max_pool_with_argmax(x, {TWOS}, {TWOS}, 'VALID', include_batch_in_index=True)[1]",
        "(*tf.nn.top_k(tf.round(x), 2), tf.math.top_k(x).values, tf.nn.top_k(x, k=3).indices)",
        "tf.nn.in_top_k(x[:, :, 0, 0], [1, 4], 3), x * tf.nn.zero_fraction(tf.round(x))",
        f"tf.nn.dilation2d(x, x[0, :2, :3], {TWOS}, [1, 2, 1, 1], 'SAME')",
        f"tf.nn.erosion2d(x, x[0, :2, :3], {ONES}, {TWOS}, 'VALID')",
        f"tf.image.extract_patches(x, [1, 2, 3, 1], {TWOS}, [1, 2, 1, 1], 'SAME')",
        f"tf.extract_image_patches(x, {TWOS}, {ONES}, rates={ONES}, padding='VALID')",
        "tf.nn.pool(x, [2, 3], 'MAX', 'VALID', [2, 1])",
        "tf.nn.pool(x, [2, 2], 'AVG', 'VALID', [2, 2])",
    ],
)
def test_values_and_first_derivatives(body):
    assert_op_parity(body, gradients="first", x=IMAGE, v=(3,))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(
    "body",
    [
        "tf.nn.conv1d(x[:, 0], w[0], 2, P), tf.nn.convolution(x, w, P, dilation_rate=[2, 1])",
        "tf.nn.atrous_conv2d(x, w, 2, P), tf.nn.convolution(x[:, 0], w[0], P, [3])",
        f"tf.nn.separable_conv2d(x, w, tf.reshape(w, [1, 1, 6, 6]), {TWOS}, P)",
        f"tf.nn.depthwise_conv2d_native(x, w, {TWOS}, P)",
        f"tf.nn.conv2d_backprop_input([2, 6, 7, 3], w, tf.nn.conv2d(x, w, 2, P), {TWOS}, P)",
        "tf.nn.conv1d_transpose(tf.nn.conv1d(x[:, 0], w[0], 2, P), w[0], [2, 7, 3], 2, P)",
        "tf.nn.conv_transpose(tf.nn.conv2d(x, w, 2, P), w, [2, 6, 7, 3], 2, P)",
        "tf.nn.atrous_conv2d_transpose(tf.nn.atrous_conv2d(x, w, 2, P), w, [2, 6, 7, 3], 2, P)",
        "tf.nn.depthwise_conv2d_backprop_input("
        f"[2, 6, 7, 3], w, tf.nn.depthwise_conv2d(x, w, {TWOS}, P), {TWOS}, P)",
        "tf.nn.conv3d_transpose(tf.nn.conv3d(x[None], w[None], [1, 1, 2, 2, 1], P), w[None], "
        "[1, 2, 6, 7, 3], [1, 1, 2, 2, 1], P)[0]",
        "tf.nn.max_pool1d(x[:, 0], 3, 2, P), tf.nn.avg_pool1d(x[:, 0], 2, 2, P)",
        "tf.nn.max_pool_v2(x, 3, 2, P), tf.nn.avg_pool_v2(x[:, 0], 3, 2, P)",
        "tf.nn.pool(x, [3, 2], 'AVG', P, strides=[2, 2])",
    ],
)
def test_convolution_and_pooling(body, padding):
    body = f"P, w = {padding!r}, w / 4\nx = images\nreturn {body}"
    assert_op_parity(body, images=IMAGE, w=(2, 3, 3, 2))


@pytest.mark.parametrize("rate", ["0.75", "rate=0.25", "rate=tf.reduce_max(x) / 4"])
def test_dropout_keeps_the_mean(rate):
    y = load_source(f"tf.nn.dropout(x, {rate})").run(np.ones([4000, 3], np.float32))
    assert_close(np.unique(y), np.array([0, 4 / 3]))
    assert y.mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("sizes", ["[None, 1]", "tf.shape(x[:, :1])"])
def test_dropout_shares_noise_along_axes_of_one(sizes):
    net = load_source(f"tf.nn.dropout(x, 0.5, noise_shape={sizes})")
    y = net.run(np.ones([50, 3], np.float32))
    assert {tuple(row) for row in y} == {(0, 0, 0), (2, 2, 2)}


@pytest.mark.parametrize("ids", [[-1], [2]])
def test_an_embedding_refuses_ids_outside_it(ids):
    with pytest.raises(tfutil.Error, match="out of range"):
        load_source(f"tf.nn.embedding_lookup(x, {ids})").run(randn(2, 3))


def test_an_activity_regularizer_is_divided_by_the_batch_size():
    body = """
        layer = tf.layers.Dense(2, use_bias=False, name='d', activity_regularizer=tf.nn.l2_loss)
        y = layer(x)
        assert layer.trainable_weights == layer.weights and len(layer.weights) == 1
        return y + tf.add_n(tf.get_collection('regularization_losses'))
    """
    x, w = randn(4, 3), randn(3, 2, seed=1)
    got = load_source(body, variables=[("d/kernel", w)]).run(x)
    assert_close(got, x @ w + np.square(x @ w).sum() / 2 / 4)
