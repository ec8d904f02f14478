"""Graphs that tensorflow-cpu builds and runs."""

import numpy as np
import pytest
from graph_support import assert_graph_parity
from support import assert_close, randn

import torchtfutil as tfutil
from torchtfutil.compat.graphs import extract  # noqa: F401  (fills the table)
from torchtfutil.compat.ops.registry import CONVERTERS, REQUIRED

IMAGE = randn(2, 7, 6, 3)


def test_each_attribute_has_tensorflows_default():
    from tensorflow.python.framework import op_def_registry

    from torchtfutil.compat.graphs.nodes import Node

    for op, converter in CONVERTERS.items():
        attrs = getattr(op_def_registry.get(op), "attr", [])  # a plug-in's op is not there
        defaults = Node("", op, attrs={each.name: each.default_value for each in attrs})
        for name in converter.defaults.keys() & defaults.attrs:
            ours, theirs = converter.defaults[name], defaults.attr(name, REQUIRED)
            if theirs is not REQUIRED and ours is not None:  # which stands for an empty one
                ours = list(ours) if isinstance(ours, tuple) else ours
                assert ours == (pytest.approx(theirs) if type(theirs) is float else theirs), (
                    op,
                    name,
                )


W, DEPTHWISE, VECTOR = randn(3, 2, 3, 4), randn(3, 3, 3, 2), np.float32([0.5, 1.0, 2.0])
PADS, ONES, TWOS = [[0, 0], [1, 2], [2, 0], [0, 0]], [1, 1, 1, 1], [1, 2, 2, 1]
NORM = "x=x, scale=VECTOR, offset=-VECTOR, mean=VECTOR, variance=VECTOR"

CASES = {
    "unary": """[getattr(raw, op)(x=tf.sigmoid(x)) for op in (
        'Abs Acos Asin Asinh Atan Atanh Ceil Cos Cosh Erf Erfc Exp Expm1 Floor Inv Lgamma Log '
        'Log1p Neg Reciprocal Rint Round Rsqrt Sign Sin Sinh Sqrt Square Tan Tanh IsNan IsInf '
        'IsFinite ZerosLike OnesLike').split()]""",
    "binary": """[getattr(raw, op)(x=tf.abs(x) if op == 'Pow' else x, y=VECTOR) for op in (
        'Add AddV2 Sub Mul Div RealDiv FloorDiv FloorMod Mod Pow Maximum Minimum Atan2 DivNoNan '
        'MulNoNan Xlogy Xdivy SquaredDifference Equal NotEqual Less LessEqual Greater GreaterEqual'
        ).split()]""",
    "integers": """[getattr(raw, op)(x=tf.cast(9 * x, 'int32'), y=[-2, 3, 4]) for op in (
        'Div FloorDiv FloorMod Mod TruncateDiv BitwiseAnd BitwiseXor').split()]""",
    "activations": """[getattr(raw, op)(features=4 * x) for op in (
        'Relu Relu6 Elu Selu Softplus Softsign LeakyRelu').split()], tf.nn.softmax(x, 1),
        tf.nn.log_softmax(x), tf.nn.swish(x), tf.nn.l2_normalize(x, 3), tf.nn.lrn(x, 1, 2., .3, .7),
        raw.ClipByValue(t=x, clip_value_min=-.5, clip_value_max=.2), tf.nn.l2_loss(x)""",
    "convolutions": """tf.nn.conv2d(x, W, TWOS, 'SAME'), tf.nn.conv2d(x, W, ONES, PADS),
        raw.Conv2D(input=x, filter=W, strides=ONES, padding='SAME', dilations=TWOS),
        tf.nn.atrous_conv2d(x, W, 2, 'SAME'), tf.nn.conv1d(x[:, 0], W[0], 2, 'VALID'),
        tf.nn.separable_conv2d(x, DEPTHWISE, randn(1, 1, 6, 2), TWOS, 'SAME'),
        tf.nn.depthwise_conv2d(x, DEPTHWISE, ONES, 'SAME', rate=[2, 2]),
        tf.nn.conv3d(x[:, None], W[None], [1, 1, 2, 1, 1], 'SAME'), tf.nn.bias_add(x, VECTOR),
        tf.nn.dilation2d(x, W[..., 0], TWOS, ONES, 'SAME')""",
    "transposed": """tf.nn.conv2d_transpose(x, randn(4, 3, 2, 3), [tf.shape(x)[0], 13, 12, 2], 2),
        raw.Conv2DBackpropInput(input_sizes=[15, 13], filter=randn(3, 3, 2, 3), out_backprop=x,
                                strides=TWOS, padding='VALID'),
        tf.nn.depthwise_conv2d_backprop_input([2, 14, 12, 3], W[..., :1], x, TWOS, 'SAME'),
        tf.nn.conv3d_transpose(x[:, None], randn(1, 3, 3, 2, 3), [2, 2, 14, 12, 2], 2)""",
    # TensorFlow's kernel gives the first image's result for the whole batch.
    "fused": """raw.FusedPadConv2D(input=x[:1], paddings=PADS, filter=W, mode='REFLECT',
        strides=ONES, padding='SAME'),
        raw.FusedResizeAndPadConv2D(input=x[:1], size=[9, 13], paddings=PADS, filter=W,
        mode='SYMMETRIC', strides=TWOS, padding='VALID')""",
    "pools": """tf.nn.max_pool(x, 3, 2, 'SAME'), tf.nn.avg_pool(x, 3, 2, 'SAME'),
        raw.MaxPool(input=x, ksize=[1, 3, 3, 1], strides=ONES, padding='EXPLICIT',
                    explicit_paddings=[0, 0, 1, 2, 2, 0, 0, 0]),
        raw.MaxPoolV2(input=x, ksize=TWOS, strides=TWOS, padding='VALID'),
        tf.nn.max_pool(x, [1, 1, 1, 3], [1, 1, 1, 3], 'VALID'),
        tf.nn.max_pool_with_argmax(x, TWOS, TWOS, 'SAME'),
        tf.nn.avg_pool3d(x[:, None], 2, 1, 'SAME'),
        tf.extract_image_patches(x, [1, 3, 3, 1], TWOS, ONES, 'SAME')""",
    "norms": f"""[op({NORM}, is_training=mode)[: 3 if mode else 1] for mode in (False, True)
        for op in (raw.FusedBatchNorm, raw.FusedBatchNormV2, raw.FusedBatchNormV3)],
        raw.FusedBatchNormV3({NORM}, exponential_avg_factor=.3, epsilon=.1)[:3],
        tf.nn.moments(x, [1, 2]), tf.image.per_image_standardization(x)""",
    "resizing": """[f(x, tf.shape(x)[1:3] * 3 // 2, **options) for f in (tf.image.resize_bilinear,
        tf.image.resize_nearest_neighbor, tf.image.resize_bicubic) for options in ({},
        {'align_corners': True}, {'half_pixel_centers': True})], tf.image.resize_area(x, [3, 4]),
        tf.image.crop_and_resize(x, [[.1, .2, .9, 1.1]], [1], [4, 5])""",
    "filtered resizing": """[raw.ScaleAndTranslate(images=x, size=[5, 13], scale=[.6, 2.1],
        translation=[.3, -1.2], kernel_type=kernel, antialias=wide) for wide in (False, True)
        for kernel in 'lanczos1 lanczos3 lanczos5 gaussian box triangle keyscubic'.split()],
        tf.compat.v2.image.resize(x, tf.shape(x)[1:3] // 2, 'mitchellcubic', antialias=True)""",
    "unpooling": """[tf.gradients(y, z, tf.sin(y)) for z in (x, tf.round(x))
        for y in (tf.nn.max_pool(z, 2, 2, 'SAME'), tf.nn.max_pool(z, 3, 2, 'VALID'))]""",
    "images": """tf.image.rgb_to_hsv(tf.sigmoid(x)), tf.image.hsv_to_rgb(tf.sigmoid(x)),
        tf.image.rgb_to_yuv(x), tf.image.rgb_to_grayscale(x), tf.image.adjust_contrast(x, 2.),
        tf.image.convert_image_dtype(x, 'uint8', True), tf.image.flip_left_right(x),
        tf.image.resize_image_with_crop_or_pad(x, 9, 4), tf.image.central_crop(x, .5),
        tf.image.sobel_edges(x), tf.image.rot90(x), tf.image.total_variation(x)""",
    "arrangement": """tf.pad(x, PADS), tf.pad(x, PADS, constant_values=2),
        tf.pad(x, PADS, 'REFLECT'), tf.pad(x, PADS, 'SYMMETRIC'),
        tf.split(x, 3, 3), tf.split(x, [2, -1], 1), tf.unstack(x, axis=3), tf.stack([x, -x], 2),
        tf.concat([x, x], -1), raw.Concat(concat_dim=1, values=[x, x]), tf.tile(x, TWOS),
        tf.transpose(x), tf.squeeze(x[:, :1], 1), tf.expand_dims(x, -1), tf.reverse(x, [1, 3]),
        raw.Reverse(tensor=x, dims=[False, True, False, True]), tf.roll(x, 2, 1),
        tf.depth_to_space(tf.tile(x, [1, 1, 1, 4]), 2), tf.space_to_depth(x[:, 1:], 2),
        raw.SpaceToBatch(input=x, paddings=[[1, 0], [0, 0]], block_size=2),
        tf.identity_n([x, -x])""",
    "slices": """x[:, ::-2, None, 1], x[..., -1:], tf.slice(x, [0, 1, 2, 0], [-1, 3, -1, 2]),
        x[:, : tf.shape(x)[0]], tf.gather(x, [[2, 0]], axis=2), tf.gather_nd(x, [[1, 2]]),
        tf.gather(x, [[1], [3]], batch_dims=1), tf.boolean_mask(x, x > 0),
        tf.where(x > 0, x, 2 * x),
        tf.where_v2(x > 0, 1., x), tf.scatter_nd([[2], [0]], x[:, 0, 0], [4, 3])""",
    "reductions": """[f(x, [1, -1], True) for f in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max,
        tf.reduce_min, tf.reduce_prod, tf.reduce_logsumexp)], tf.reduce_mean(x), tf.argmax(x, 3),
        tf.argmin(x, 1, output_type='int32'), tf.reduce_any(x > 2, 0), tf.reduce_all(x < 2),
        tf.cumsum(x, 2, True, True), tf.nn.top_k(x, 2), tf.add_n([x, x, x]), tf.norm(x, axis=1)""",
    "products": """tf.matmul(x[0, 0], x[1, 0], transpose_a=True), tf.matmul(x, x, adjoint_b=True),
        tf.tensordot(x, W[0, 0], 1), tf.einsum('nhwc,nhwd->ncd', x, x),
        tf.svd(x[:, 0], compute_uv=False), tf.matrix_inverse(x[:, 0, :3] + 4 * tf.eye(3))""",
    "sizes": """tf.shape(x), tf.shape_n([x, x[0]]), tf.size(x, out_type='int64'), tf.rank(x),
        tf.fill(tf.shape(x)[:2], 2.), tf.range(tf.shape(x)[0]), tf.linspace(0., 1., 5),
        tf.reshape(x, [tf.reduce_prod(tf.gather(tf.shape(x), [0, 1])), -1]),
        tf.one_hot(tf.argmax(x, 3), 3), tf.broadcast_to(VECTOR, tf.shape(x)),
        tf.setdiff1d([0, 1, 2], [1]), tf.ensure_shape(x, [2, None, 6, 3])""",
    "constants": """[tf.constant(value, dtype, [2, 2]) for value in (1, [3, 0], [0, 1, 2, 3])
        for dtype in 'float16 float32 float64 int8 uint8 int16 int32 int64'.split()],
        tf.constant([True, False]), tf.imag(tf.constant([1 + 2j, 3j], 'complex64', [3]))""",
    "quantized": """tf.fake_quant_with_min_max_args(x, -1.1, 1.7),
        tf.fake_quant_with_min_max_vars(x, -.3, 1.7, 4, True),
        [tf.dequantize(tf.constant(np.uint8([0, 7, 255]), tf.quint8), -.31, 1.7, mode)
         for mode in ('MIN_COMBINED', 'MIN_FIRST')]""",
    "stitches": "tf.dynamic_stitch([[2, 0], [1, 2]], [x[0, :2], x[1, :2]])",
    "spectra": "tf.abs(tf.signal.fft2d(tf.complex(x, -x))), tf.real(tf.signal.rfft2d(x))",
    "conditions": """[tf.cond(tf.reduce_sum(x) * sign > 0, lambda: tf.cond(x[0, 0, 0, 0] > 0,
        lambda: [x + 1, x], lambda: [x * 2, -x]), lambda: [tf.exp(x), tf.ones_like(x)])
        for sign in (1, -1)], tf.case([(x[0, 0, 0, 0] < 0, lambda: 1)], lambda: 2)""",
}


@pytest.mark.parametrize("case", CASES)
def test_ops_match(tmp_path, case):
    def build(tf, x):
        return eval(f"[{CASES[case]}]", {**globals(), "tf": tf, "raw": tf.raw_ops, "x": x})

    assert_graph_parity(tmp_path, build, IMAGE)


@pytest.mark.parametrize("sign", [1, -1])
def test_functions_and_their_conditions_are_inlined(tmp_path, sign):
    def build(tf, x):
        @tf.function(autograph=False)
        def inner(x):
            y, mean, variance = tf.nn.fused_batch_norm(x, VECTOR, VECTOR)
            return variance, y + mean

        @tf.function(autograph=False)
        def outer(x):
            branches = lambda: inner(x), lambda: (tf.constant(VECTOR), x)
            return *tf.cond(x[0, 0, 0, 0] > 0, *branches), inner(2 * x)[0]

        return outer(x), outer(-x)[1]

    assert_graph_parity(tmp_path, build, sign * IMAGE)


def test_an_input_of_unknown_rank_takes_any(tmp_path):
    def build(tf, x, gain, other):
        return tf.nn.conv2d(x / gain, W, ONES, "SAME") + other

    arrays = IMAGE, np.float32(2)[...], randn(2, 7, 6, 4)
    net = assert_graph_parity(tmp_path, build, *arrays, shapes=[None] * 3)
    assert net.input_shapes[:2] == [[None] * 4, []]
    assert_close(net.run(*arrays, minibatch_size=1), net.run(*arrays))
    with pytest.raises(tfutil.Error, match=r"Conv2D.*\(2, 7, 6, 6\)|Conv2D.*\[2, 7, 6, 6\]"):
        net.run(np.tile(IMAGE, 2), *arrays[1:])  # which would pass for a grouped convolution


@pytest.mark.parametrize("rows", [1, 2])
def test_a_squeeze_of_free_axes_follows_each_call(tmp_path, rows):
    def build(tf, x):
        return tf.nn.softmax(tf.squeeze(tf.reduce_mean(x, [1, 2], True)))

    assert_graph_parity(tmp_path, build, IMAGE[:rows])


@pytest.mark.parametrize("rows", [1, 3])
def test_inputs_need_not_share_a_batch(tmp_path, rows):
    def build(tf, content, style, shares):
        return content * tf.reduce_mean(style, 0) * tf.reduce_sum(shares)

    arrays = IMAGE, randn(rows, 7, 6, 3), randn(5)
    net = assert_graph_parity(tmp_path, build, *arrays)
    assert_close(net.run(*arrays, minibatch_size=1), net.run(*arrays))


def test_an_output_of_one_row_is_not_repeated(tmp_path):
    assert_graph_parity(tmp_path, lambda tf, x: tf.reduce_mean(x[None], [1, 2]), IMAGE[0])


def test_random_ops_follow_their_distributions(tmp_path):
    from real_tensorflow import v1 as tf

    with tf.Graph().as_default() as graph:
        draws = [f([20_000]) for f in (tf.random_normal, tf.random_uniform, tf.truncated_normal)]
        draws += [tf.random_uniform([20_000], 2, 5, "int32"), tf.nn.dropout(tf.ones(20_000), 0.8)]
        draws += [tf.random.categorical(np.log([[1.0, 4.0]]), 20_000)]
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    net = tfutil.load_graph(tmp_path / "graph.pb", outputs=[y.name for y in draws])
    moments = [(y.mean(), y.std()) for y in net.run()]
    expected = [(0, 1), (0.5, 12**-0.5), (0, 0.8796), (3, (2 / 3) ** 0.5), (1, 0.5), (0.8, 0.4)]
    np.testing.assert_allclose(moments, expected, atol=0.025)
    assert not np.array_equal(net.run()[0], net.run()[0])


def test_assertions_hold_and_nothing_is_printed(tmp_path, capfd):
    def build(tf, x):
        with tf.control_dependencies([tf.assert_less(x, 9.0, message="text"), tf.print("text")]):
            return tf.check_numerics(tf.Print(x, ["text"]), "text")

    net = assert_graph_parity(tmp_path, build, IMAGE)
    capfd.readouterr()
    net.run(IMAGE)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(tfutil.Error, match="assert_less"):
        net.run(IMAGE + 9)


def test_the_savers_own_names_and_slices_are_followed(tmp_path):
    from real_tensorflow import v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder("float32", [None, 5], "x")
        w = tf.get_variable("w", [5, 3], partitioner=tf.fixed_size_partitioner(2))
        a, b = (tf.Variable(randn(3, seed=n), n == 1, name=name) for n, name in enumerate("ab"))
        y = tf.identity(tf.matmul(x, w) * a + b, "y")
        session.run(tf.global_variables_initializer())
        tf.train.Saver({"w": w, "a": b, "b": a}).save(session, str(tmp_path / "model"))
        expected = session.run(y, {x: randn(2, 5)})
    net = tfutil.load_graph(tmp_path)
    assert list(net.trainables) == ["w/part_0", "w/part_1", "b"]
    assert_close(net.run(randn(2, 5)), expected)


def test_a_saved_model_of_tensorflow_2(tmp_path):
    import tensorflow as tf
    from tensorflow.python.eager import context

    with context.eager_mode():
        model = tf.Module()
        model.w, model.calls = tf.Variable(W, name="w"), tf.Variable(0.0, False, name="w")

        @tf.function(autograph=False)
        def serve(image, counts):
            tf.cond(counts, lambda: model.calls.assign_add(1.0), lambda: model.calls.read_value())
            return {"b": tf.nn.conv2d(image, model.w, 1, "SAME"), "a": image + model.calls}

        specs = tf.TensorSpec([None, None, None, 3]), tf.TensorSpec([], "bool")
        tf.saved_model.save(model, tmp_path, serve.get_concrete_function(*specs))
        expected = [serve(IMAGE, tf.constant(counts)) for counts in (True, False, True)]
        expected = [[each[key].numpy() for key in "ab"] for each in expected]
    net = tfutil.load_graph(tmp_path)
    assert (net.input_names, net.output_names) == (["counts", "image"], ["a", "b"])
    assert ([v.ndim for v in net.trainables.values()], len(net.vars)) == ([4], 2)
    for counts, wanted in zip((True, False, True), expected, strict=True):
        for got, each in zip(net.run(counts, IMAGE), wanted, strict=True):
            assert_close(got, each)
    assert tfutil.load_graph(tmp_path, outputs="b", inputs=["image", "counts"]).num_outputs == 1
