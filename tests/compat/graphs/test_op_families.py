"""Colours, cross-entropies, segments, scatters, diagonals, sequences and partitions in graphs."""

import numpy as np
import pytest
import torch
from graph_support import assert_graph_parity, constant, node, placeholder, text_graph
from support import assert_close, assert_gradients_close, randn

import torchtfutil as tfutil

X = randn(4, 5, 3)
ALIGNMENTS = ("LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT")
BANDS = (0, 2, -4, [1, 1], [-3, -1], [1, 2], [-2, 1], [-4, 2])
SORTED, IDS, PLACES = [0, 0, 3, 3], [2, -1, 0, 2], [[1, 2], [3, 0], [1, 2]]

# `n` is `x` in whole numbers. TensorFlow has gradients for the first list of each case.
CASES = {
    "colours": """[], [tf.image.adjust_hue(y, turn) for y in (x, tf.round(x)) for turn in (-.9, .3)]
        + [tf.image.adjust_saturation(x, factor) for factor in (-1., .4, 3 * x[0, 0, 0])]
        + [tf.image.rgb_to_hsv(x), tf.image.hsv_to_rgb(x), tf.image.adjust_contrast(x, -.5)]""",
    "cross-entropies": """[*raw.SoftmaxCrossEntropyWithLogits(features=x[0], labels=x[1]),
        raw.SparseSoftmaxCrossEntropyWithLogits(features=x[:, 0], labels=[2, 0, 0, 1])[0],
        tf.nn.softmax_cross_entropy_with_logits_v2(tf.sigmoid(x), 30 * x, axis=1)],
        [raw.SparseSoftmaxCrossEntropyWithLogits(features=x[:, 0], labels=[2, 0, 0, 1]),
        raw.SoftmaxCrossEntropyWithLogits(features=x[0, :, :1], labels=x[1, :1]),
        raw.SoftmaxCrossEntropyWithLogits(features=x[0, :0], labels=x[1, :0])]""",
    "sorted segments": """[getattr(raw, 'Segment' + op)(data=x, segment_ids=SORTED)
        for op in ('Sum', 'Mean', 'Max', 'Min', 'Prod')],
        [getattr(raw, 'Segment' + op)(data=y, segment_ids=ids)
        for op in ('Sum', 'Mean', 'Max', 'Min', 'Prod')
        for y, ids in ((n, SORTED), (x[:0], np.int64([])))]""",
    "unsorted segments": """[getattr(raw, 'UnsortedSegment' + op)(data=x, segment_ids=IDS,
        num_segments=3)[::2] for op in ('Sum', 'Max', 'Min', 'Prod')],
        [getattr(raw, op)(data=y, segment_ids=SORTED, num_segments=5) for y in (n, x / 0)
        for op in ('UnsortedSegmentMax', 'UnsortedSegmentMin')]""",
    # On a CPU only XLA has these.
    "counted segments": """[], tf.function(lambda: [getattr(raw, f'Segment{op}V2')(data=x,
        segment_ids=SORTED, num_segments=5)[i] for op in ('Sum', 'Max', 'Min', 'Prod')
        for i in (0, 1)], autograph=False, jit_compile=True)()""",
    "chosen rows": """[f(x, [3, 1, 1, 0], SORTED, num_segments=count) for count in (None, 6)
        for f in (tf.sparse_segment_sum, tf.sparse_segment_mean, tf.sparse_segment_sqrt_n)], []""",
    "counts": """[], [raw.Bincount(arr=abs(n[0, 0]), size=3, weights=w) for w in (x[0, 0], [])]
        + [raw.DenseBincount(input=abs(n[key]), size=4, weights=x[key][:end], binary_output=binary)
        for key in (0, (0, 0)) for end, binary in ((9, False), (0, False), (0, True))]""",
    "scatters": """[getattr(raw, 'TensorScatter' + op)(tensor=y, indices=PLACES, updates=y[0, :3])
        for op in ('Add', 'Sub', 'Min', 'Max') for y in (x, x + tf.stop_gradient(tf.round(x) - x))]
        + [raw.TensorStridedSliceUpdate(input=x, begin=[1, 4], end=[0, 0], strides=[1, -2],
        value=x[0, :2], shrink_axis_mask=1)],
        [getattr(raw, 'TensorScatter' + op)(tensor=n, indices=PLACES, updates=n[0, :3])
        for op in ('Update', 'Sub', 'Min', 'Max')]
        + [raw.ScatterNdNonAliasingAdd(input=x, indices=PLACES, updates=x[0, :3])]
        + [op(x=x + k, i=[2, 0], v=x[:2]) for k, op in
        enumerate((raw.InplaceUpdate, raw.InplaceAdd, raw.InplaceSub), 1)]""",
    "diagonals read": """[raw.MatrixDiagPartV3(input=x, k=k, padding_value=7., align=align)
        for k, align in zip(BANDS, ALIGNMENTS * 2)] + [raw.MatrixDiagPart(input=x)],
        [raw.MatrixDiagPartV2(input=tf.transpose(n), k=[-2, 3], padding_value=n[0, 0, 0]),
        raw.MatrixDiagPartV2(input=x[:0], k=[-1, 1], padding_value=0.)]""",
    "diagonals set": """[raw.MatrixSetDiagV3(input=y, k=k, align=align, diagonal=
        raw.MatrixDiagPartV3(input=2 * y, k=k, padding_value=7., align='RIGHT_RIGHT'))
        for y in [tf.ensure_shape(x, X.shape)] for k, align in zip(BANDS, ALIGNMENTS[::-1] * 2)]
        + [raw.MatrixSetDiag(input=x, diagonal=x[:, 0])],
        [raw.MatrixSetDiagV2(input=X > 0, diagonal=n[:, :4] < 0, k=[-2, 1]),
        tf.eye(tf.shape(x)[0], 6)]""",
    "diagonals made": """[tf.linalg.diag(x, k=k, num_rows=rows, num_cols=columns, padding_value=7.,
        align=align) for k, rows, columns, align in ((1, -1, -1, 'LEFT_LEFT'),
        (-2, -1, 6, 'LEFT_LEFT'), ([-2, 2], -1, -1, 'LEFT_RIGHT'), ([1, 5], 3, 9, 'RIGHT_LEFT'),
        ([-5, -1], 7, -1, 'RIGHT_RIGHT'))],
        [raw.MatrixDiagV2(diagonal=n, k=[-2, 2], num_rows=tf.reduce_max(n), num_cols=-1,
        padding_value=n[0, 0, 0]), tf.linalg.diag(x[:, :0])]""",
    "sequences": """[tf.reverse_sequence(x, [5, 0, 3, 1], 1),
        tf.reverse_sequence(x, np.int64([4, 2, 3]), 0, 2)], [tf.sequence_mask(abs(n[0]))]""",
    "labels": """[], [raw.CTCGreedyDecoder(inputs=tf.round(x), sequence_length=[4, 0, 3, 4, 1],
        merge_repeated=merges, blank_index=blank) for merges, blank in ((True, -1), (False, 0))]""",
    "comparisons": """[], [op(x=n, y=other, incompatible_shape_error=False)
        for op in (raw.Equal, raw.NotEqual) for other in (n[0, 0], [1, 2])]""",
    "computed axes": """[f(x, [axis + 2, axis][:count], keeps) for axis in [n[0, 0, 0] * 0 - 3]
        for f in (tf.reduce_sum, tf.reduce_max) for count, keeps in ((1, True), (2, False))]
        + [tf.expand_dims(x, n[0, 0, :1] * 0 - 2), tf.expand_dims(x, [[1]])],
        [tf.reduce_any(n > 4, n[0, 0, 0] * 0 + 1), tf.reduce_mean(n, n[0, 0] * 0 + [2, 0, 1]),
        tf.reduce_prod(x, n[0, 0, :2] * 0 + [2, 0], True), tf.reduce_min(x[:0], n[0, 0, 0] * 0)]""",
    "partitions": """[*tf.dynamic_partition(x, [2, 0, 2, 2], 4),
        *tf.dynamic_partition(x, abs(n[..., 0]) % 2, 2), *tf.dynamic_partition(x, 1, 2)],
        [raw.ParallelDynamicStitch(indices=[[[2], [0]], 1], data=[x[:2, None], x[3]])]""",
}


def case_results(case, tf, x):
    names = {"tf": tf, "raw": tf.raw_ops, "x": x, "n": tf.cast(3 * x, "int32")}
    return eval(f"({CASES[case]})", {**globals(), **names})


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_match(tmp_path, case):
    from real_tensorflow import v1 as tf

    net = assert_graph_parity(tmp_path, lambda tf, x: case_results(case, tf, x), X)
    with tf.Graph().as_default(), tf.Session() as session:
        given = tf.placeholder("float32", X.shape)
        smooth, _ = case_results(case, tf, given)
        gradients = [tf.convert_to_tensor(tf.gradients(tf.sin(y), given)[0]) for y in smooth]
        expected = session.run(gradients, {given: X})
    x = torch.tensor(X, requires_grad=True)
    for index, (y, wanted) in enumerate(zip(net(x), expected, strict=False)):
        got = torch.autograd.grad(y.sin().sum(), x, retain_graph=True)
        assert_gradients_close(got, [wanted], what=f"output {index}")


def test_diagonals_can_be_chosen_at_run_time(tmp_path):
    def build(tf, x, k):
        band = tf.linalg.diag_part(x, k=k)
        band.set_shape([None] * 3)
        return band, tf.linalg.set_diag(x, -band, k=k), tf.linalg.diag(band, k=k)

    net = assert_graph_parity(tmp_path, build, X, np.int32([-2, 1]), shapes=[X.shape, [2]])
    with pytest.raises(tfutil.Error, match="a band of several diagonals"):
        net.run(X, [1, 1])
    with pytest.raises(tfutil.Error, match="no diagonals from -9 to 1"):
        net.run(X, [-9, 1])


@pytest.mark.parametrize("is_fed", [False, True])
def test_an_absurd_matrix_is_refused(tmp_path, is_fed):
    from real_tensorflow import v1 as tf

    with tf.Graph().as_default() as graph:
        x, k = tf.placeholder("float32", [None]), tf.placeholder("int32", [])
        y = tf.linalg.diag(x, k=k if is_fed else 10**8)
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with pytest.raises(tfutil.Error, match="tensor_bytes"):
        net = tfutil.load_graph(tmp_path / "graph.pb", inputs=[x.name, k.name], outputs=y.name)
        net.run([1.0], 10**8)


def test_the_first_form_of_contrast_clips(tmp_path):
    limits = [constant(name, value) for name, value in (("f", 3), ("low", -1), ("high", 2))]
    change = node("y", "AdjustContrast", "x", "f", "low", "high")
    net = tfutil.load_graph(text_graph(tmp_path, placeholder("x", 4, 5, 3), *limits, change))
    assert_close(net.run(X), np.clip(3 * X - 2 * X.mean((0, 1)), -1, 2))


@pytest.mark.parametrize("is_resource", [False, True])
def test_scatters_change_variables_in_every_call(tmp_path, is_resource):
    from real_tensorflow import v1 as tf

    def changed(start, change):
        variable = tf.Variable(start, use_resource=is_resource)
        with tf.control_dependencies([change(variable)]):
            return variable.read_value() + 0

    def after(variable, turn, row):
        with tf.control_dependencies([tf.scatter_sub(variable, turn, row)]):
            return turn + 1

    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder("float32", X.shape, "x")
        rows = [tf.IndexedSlices(x[:3], [2, 0, 2]), tf.IndexedSlices(x[0, 0, 0], [[1], [3]])]
        changes = [
            *(
                lambda v, kind=kind, each=each: getattr(v, f"scatter_{kind}")(each)
                for kind in ("update", "add", "sub", "mul", "div", "min", "max")
                for each in rows
            ),
            *(
                lambda v, kind=kind: getattr(v, f"scatter_nd_{kind}")(PLACES, x[0, :3])
                for kind in ("update", "add", "sub", "min", "max")
            ),
            lambda v: v[1:, ::-2].assign(x[:3, :3]),
            lambda v: tf.scatter_add(tf.assign(v, x), [1, 1], x[:2]),
            lambda v: tf.while_loop(lambda i: i < 3, lambda i: after(v, i, x[i]), [0]),
        ]
        ys = [changed(randn(*X.shape, seed=1), change) for change in changes]
        divisors = tf.IndexedSlices([-2, 3], [0, 0])
        ys += [changed([100, 5], lambda v: v.scatter_div(divisors))]
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, str(tmp_path / "model"))
        expected = [session.run(ys, {x: X}) for _ in range(2)]
    net = tfutil.load_graph(tmp_path, inputs="x", outputs=[y.name for y in ys])
    for wanted in expected:
        for y, got, each in zip(ys, net.run(X), wanted, strict=True):
            assert_close(got, each, what=y.name)
        tfutil.save(net, tmp_path / "net.safetensors")
        net = tfutil.load(tmp_path / "net.safetensors")


def test_an_export_keeps_the_lowest_number_of_an_empty_segment(tmp_path):
    net = assert_graph_parity(tmp_path, lambda tf, x: tf.unsorted_segment_max(x, IDS, 3), X)
    tfutil.export(net, tmp_path / "model.py", example=[X], verbose=False)
    assert "3.4028234663852886e+38" in (tmp_path / "model.py").read_text()


def test_a_float16_input_meets_constants(tmp_path):
    def build(tf, x):
        return tf.matmul(x, np.ones((3, 2), "float16")), tf.scatter_nd([[1], [1]], x[:2], [3, 3])

    assert_graph_parity(tmp_path, build, np.round(4 * X[0]).astype("float16"))
