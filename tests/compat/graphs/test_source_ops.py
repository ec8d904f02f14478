"""Graph files have the ops of stored source, with those that `tf.gradients` leaves behind.

`assert_parity` checks the ops of each source that it runs in tensorflow-cpu. Here are the rest.
"""

import json

import numpy as np
import op_type_cases
import pytest
import torch
from graph_support import assert_graph_parity
from support import FIXTURES, assert_close, assert_graph_files_have, randn

import torchtfutil as tfutil

IMAGE, W = randn(2, 5, 6, 3), randn(3, 2, 3, 4)
VECTOR, ONES, TWOS = np.float32([0.5, 1.0, 2.0]), [1, 1, 1, 1], [1, 2, 2, 1]


def test_what_only_tensorflow_1_builds():
    recorded = json.loads((FIXTURES / "op_types.json").read_text())
    digests = {k: op_type_cases.digest(text) for k, (text, _) in op_type_cases.sources().items()}
    assert {k: v["digest"] for k, v in recorded.items()} == digests, "run record_op_types.py"
    assert_graph_files_have({op for each in recorded.values() for op in each["ops"].split()})


def test_an_op_without_a_converter_is_noticed():
    with pytest.raises(AssertionError, match="SparseSoftmax"):
        assert_graph_files_have(["Softmax", "SparseSoftmax"])


def evaluated(text, tf, x):
    def slopes(*ys, by=x):
        return [tf.gradients(tf.sin(y), by) for y in ys]

    names = {"tf": tf, "raw": tf.raw_ops, "x": x, "slopes": slopes}
    return eval(f"[{text}]", {**globals(), **names})


# The arithmetic of each op is in test_op_types.py. Here they have attributes and a free batch size.
CASES = {
    "pools": """slopes(tf.nn.avg_pool(x, 3, 2, 'SAME'), tf.nn.avg_pool3d(x[:, None], 2, 1, 'SAME'),
        *[tf.gradients(y, x, tf.sin(y))[0] for y in (tf.nn.max_pool(x, 3, 2, 'SAME'),
            tf.nn.max_pool3d(x[:, None], [1, 2, 2], 2, 'VALID'),
            raw.MaxPoolV2(input=x, ksize=TWOS, strides=TWOS, padding='SAME'))]),
        slopes(tf.nn.max_pool_with_argmax(x, TWOS, ONES, 'SAME')[0])""",
    "filters": """[slopes(tf.nn.conv2d(x, w, TWOS, 'SAME'),
        tf.nn.depthwise_conv2d(x, w, ONES, 'VALID'),
        tf.nn.conv3d(x[:, None], w[None], [1] * 5, 'SAME'),
        tf.nn.dilation2d(x, w[..., 0], TWOS, ONES, 'SAME'), by=[x, w])
        for w in [W * x[0, 0, 0, 0]]]""",
    "resizes": """slopes(tf.image.resize_bilinear(x, [7, 4], True),
        tf.image.resize_bicubic(x, [3, 9]),
        tf.image.resize_nearest_neighbor(x, [8, 4], half_pixel_centers=True),
        tf.compat.v2.image.resize(x, [4, 9], 'lanczos3'),
        tf.image.crop_and_resize(x, tf.sigmoid(x[0, :2, :4, 0]), [1, 0], [3, 4]))""",
    "norms": """slopes(tf.nn.lrn(x, 1, 2., .3, .7), tf.nn.bias_add(x, x[0, 0, 0])),
        [slopes(tf.nn.fused_batch_norm(x, scale, -scale, *given, is_training=not given)[0],
            by=[x, scale]) for scale in [tf.constant(VECTOR)]
            for given in ((), (VECTOR, VECTOR))]""",
    "arrangement": """slopes(tf.pad(x, [[0, 0], [2, 1], [0, 3], [0, 0]], 'REFLECT'),
        x[:, ::-2, None, 1],
        tf.concat([x, x * x, x[:1]], 0), tf.extract_image_patches(x, TWOS, TWOS, ONES, 'SAME'))""",
    "conditions": """[slopes(tf.cond(x[0, 0, 0, 0] * sign > 0, lambda: tf.tanh(x), lambda: x * x))
        for sign in (1, -1)]""",
    "searches": """tf.nn.in_top_k(x[:, 0, 0], [2, 0], 2), tf.parallel_stack([x[0], x[1]]),
        raw.InTopK(predictions=x[:, 0, 0], targets=[1, 1], k=1),
        tf.unique_with_counts(tf.round(tf.reshape(x, [-1]))),
        tf.math.cumulative_logsumexp(x, 1, reverse=True), tf.real(tf.signal.rfft3d(x))""",
    "matrices": """[tf.abs(y) for y in (*tf.qr(x[:, 0], True)[1:], *tf.linalg.eigh(x[:, 0, :3]))],
        tf.matrix_triangular_solve(x[:, 0, :3] + 3, x[:, 1, :3], False, True),
        tf.matmul(x[0, 0], x[1, 0], True, a_is_sparse=True)""",
    "sparse": """[(tf.sparse.sparse_dense_matmul(a, x[0, 0, :3], adjoint_a=True),
        tf.sparse.to_dense(tf.sparse.slice(a, [1, 0], [2, 2]), 7.))
        for a in [tf.SparseTensor([[0, 1], [1, 0], [2, 3]], x[0, 0, 0], [3, 4])]],
        slopes(tf.sparse_segment_sum(x, [1, 1], [0, 2]), tf.sparse_segment_mean(x, [1, 0], [1, 1]),
            tf.sparse_segment_sqrt_n(x, [1, 1], [0, 0]))""",
    "warps": """[raw.ImageProjectiveTransformV3(images=x, output_shape=[4, 7], fill_value=0.,
        transforms=[[.9, .2, 1, -.1, 1.1, 0, .01, 0]], interpolation=kind)
        for kind in ('NEAREST', 'BILINEAR')]""",
}


@pytest.mark.parametrize("case", CASES)
def test_values(tmp_path, case):
    assert_graph_parity(tmp_path, lambda tf, x: evaluated(CASES[case], tf, x), IMAGE)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_gradient_is_summed_over_a_free_axis_only_if_that_is_broadcast(tmp_path, rows):
    def build(tf, a, b):
        return tf.gradients(tf.sin(a * b), [a, b])

    assert_graph_parity(tmp_path, build, randn(rows, 3), randn(2, 3, seed=1))


def test_a_gradient_penalty_can_be_trained(tmp_path):
    expected = []

    def build(tf, x):
        y = tf.nn.avg_pool(
            tf.nn.leaky_relu(tf.nn.conv2d(tf.tanh(x), W, ONES, "SAME")), 2, 2, "SAME"
        )
        penalty = tf.square(tf.gradients(tf.nn.softplus(y), x)[0])
        expected.append(tf.gradients(penalty, x)[0].eval({x: IMAGE}))
        return penalty

    tfutil.save(assert_graph_parity(tmp_path, build, IMAGE), tmp_path / "net.safetensors")
    x = torch.tensor(IMAGE, requires_grad=True)
    tfutil.load(tmp_path / "net.safetensors")(x).sum().backward()
    assert_close(x.grad, expected[0], 1e-4)


def test_a_branch_that_draws_is_not_computed_again_for_its_gradient(tmp_path):
    def build(tf, x):
        y = tf.cond(x[0, 0] > 0, lambda: tf.nn.dropout(x, 0.5), lambda: x)
        return tf.gradients(tf.sin(y), x)

    with pytest.raises(tfutil.Error, match="a gradient through a branch that draws"):
        assert_graph_parity(tmp_path, build, randn(2, 3))


def test_poisson_draws(tmp_path):
    from real_tensorflow import v1 as tf

    with tf.Graph().as_default() as graph:
        y = tf.random_poisson(tf.placeholder("float32", [2]), [20000], tf.int32)
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    draws = tfutil.load_graph(tmp_path / "graph.pb", outputs=y.name).run([2.0, 9.0])
    assert draws.dtype == np.int32
    np.testing.assert_allclose([draws.mean(0), draws.var(0)], [[2, 9], [2, 9]], 0.04)
