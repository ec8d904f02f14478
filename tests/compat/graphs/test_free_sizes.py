"""A graph saved at one size and given another, against the same graph built at that size."""

import numpy as np
import pytest
from support import assert_close, randn

import torchtfutil as tfutil

HELPERS = """
def dims(x):
    return x.shape.as_list()
def conv(x, stride=1, padding="SAME"):
    w = randn(*[3] * (len(x.shape) - 2), dims(x)[-1], 4) / 4
    return tf.tanh(tf.nn.convolution(x, w, padding, [stride] * (len(x.shape) - 2)))
def up(x, size=lambda n: 2 * n, padding="SAME", taps=3, batch=None):
    rows, *area, depth = dims(x)
    shape = [rows if batch is None else batch, *map(size, area), 2]
    op = tf.nn.conv2d_transpose if len(area) == 2 else tf.nn.conv3d_transpose
    return op(x, randn(*[taps] * len(area), 2, depth), shape, [1, *[2] * len(area), 1], padding)
def restored(x):
    return tf.nn.conv2d_transpose(conv(x, 2), randn(3, 3, 3, 4), dims(x), 2)
def resized(x, size):
    return tf.image.resize_bilinear(x, [size(n) for n in dims(x)[1:3]])
def shuffled(x):
    n, h, w, _ = dims(x)
    parts = tf.transpose(tf.reshape(conv(x), [n, h, w, 2, 2]), [0, 1, 3, 2, 4])
    return tf.reshape(parts, [-1, 2 * h, 2 * w, 1])
def summed(count, part):
    step = lambda i, y: (i + 1, y + part(i))
    return tf.while_loop(lambda i, y: i < count, step, (0, part(0)))[1]
def channels_first(x):
    n, h, w, c = dims(x)
    y, shape = tf.transpose(x, [0, 3, 1, 2]), [n, 2, 2 * h, 3 * w]
    return tf.nn.conv2d_transpose(y, randn(3, 3, 2, c), shape, [2, 3], "SAME", "NCHW")
"""


def saved(folder, body, shape, is_reference=False):
    """The graph's file; or for the reference, its input and output."""
    import real_tensorflow

    tf = real_tensorflow.v1
    with tf.Graph().as_default() as graph, tf.Session() as session:
        names = {"tf": tf, "randn": randn, "x": tf.placeholder("float32", shape, "x")}
        exec(HELPERS, names)
        y = tf.identity(eval(body, names), "y")
        if is_reference:
            return randn(*shape), session.run(y, {"x:0": randn(*shape)})
    (folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return folder / "graph.pb"


def freed(path, shape):
    return tfutil.load_graph(path, inputs={"x": shape}, outputs="y", device="cpu")


# An expression, the saved shape, shapes that it follows, and shapes that it refuses.
CASES = [
    ("up(up(conv(conv(x, 2), 2)))", (4, 8, 8), [(1, 13, 6)], []),
    ("up(x, lambda n: 2 * n + 1, 'VALID')", (1, 4, 5), [(2, 3, 7)], []),
    ("up(conv(x), lambda n: 2 * n + 2, 'VALID')", (1, 4, 5), [(2, 3, 7)], []),
    ("up(conv(x), lambda n: 2 * n - 1, batch=tf.shape(x)[0])", (2, 4, 5), [(3, 6, 3)], []),
    ("up(conv(x, 2))", (2, 4, 4, 6), [(1, 2, 7, 4)], []),
    ("restored(x)", (1, 7, 8), [(2, 11, 4)], [(1, 8, 8)]),
    ("tf.map_fn(lambda row: up(row[None])[0], x)", (None, 4, 4), [(3, 5, 2)], []),
    ("resized(conv(x), lambda n: 2 * n)", (2, 4, 4), [(1, 7, 3)], []),
    ("resized(conv(x, 2), lambda n: 2 * n)", (2, 8, 8), [(1, 4, 10)], [(1, 7, 8)]),
    ("tf.image.resize_bilinear(conv(x, 2), dims(x)[1:3])", (1, 9, 9), [(1, 6, 13)], []),
    ("tf.image.resize(conv(x, 2), tf.raw_ops.Shape(input=x)[1:3])", (1, 8, 8), [(1, 7, 4)], []),
    ("conv(tf.image.resize_bilinear(x, [7, 7]))", (1, 9, 10), [(2, 5, 12)], []),
    ("conv(resized(x, lambda n: 2 * n))", (1, 4, 4), [(2, 4, 4)], [(1, 6, 4)]),
    ("resized(conv(x), lambda n: n // 2)", (1, 8, 8), [], [(1, 4, 8)]),
    ("shuffled(x)", (1, 4, 6), [(2, 6, 4)], []),
    ("tf.reshape(conv(x), [dims(x)[0], -1])", (4, 2, 2), [(2, 4, 2)], []),
    ("tf.reshape(tf.reshape(x, [-1, 3]) * 2, [-1, *dims(x)[1:]])", (None, 4, 6), [(2, 6, 8)], []),
    ("tf.reshape(tf.reshape(x, [dims(x)[0], -1, 3]) * 2, dims(x))", (1, 4, 6), [(2, 6, 4)], []),
    ("tf.reshape(x, [-1, 2, *dims(x)[1:]])", (2, 4, 4), [(6, 3, 5)], []),
    ("tf.reshape(x, [-1, dims(x)[1] // 2, 2, *dims(x)[2:]])", (2, 4, 4), [(1, 4, 5)], [(2, 8, 4)]),
    ("tf.reshape(x, [1, -1, *dims(x)[2:]])", (1, 4, 4), [(1, 2, 6)], [(2, 4, 4)]),
    ("tf.reshape(x, [dims(x)[0], -1, *dims(x)[2:]])", (2, 4, 4), [(4, 2, 6)], []),
    ("tf.reshape(tf.reshape(x, [-1, 12]) * 2, [-1, *dims(x)[1:]])", (1, 2, 4), [(3, 5, 4)], []),
    ("x[..., 1 : dims(x)[2] - 1, :] + x[:, :1, 1:-1]", (1, 4, 6), [(2, 5, 6)], [(1, 4, 8)]),
    (
        "x[:, dims(x)[1] - 1] + x[:, 1, dims(x)[2] // 2 :][:, :1]",
        (1, 6, 6),
        [],
        [(1, 8, 6), (1, 6, 8)],
    ),
    ("x[:, 2:, tf.newaxis, ..., 1:, :]", (1, 6, 6), [(2, 8, 4)], []),
    ("tf.slice(x, [0, 0, 0, 0], [dims(x)[0], -1, -1, 3])", (1, 4, 4), [(1, 3, 5)], [(2, 4, 4)]),
    ("tf.gather(x, list(range(dims(x)[2]))[::-1], axis=-2)", (1, 4, 4), [(2, 5, 4)], [(1, 4, 6)]),
    ("tf.signal.frame(x, 64, 2, axis=1)", (1, 900, 1), [], [(1, 1000, 1)]),
    ("tf.abs(tf.signal.rfft(x[..., 0]))", (1, 4, 4), [(2, 5, 4)], [(1, 4, 8)]),
    ("tf.map_fn(tf.sin, x)", (2, 4, 4), [(2, 3, 5)], [(3, 4, 4)]),
    ("summed(dims(x)[1], lambda i: x[:, i])", (1, 4, 4), [(2, 4, 3)], [(1, 6, 4)]),
    ("summed(dims(x)[1] - 1, lambda i: tf.gather(x, i, axis=1))", (1, 4, 4), [], [(1, 6, 4)]),
    ("summed(tf.shape(x)[1], lambda i: tf.gather(x, i, axis=1))", (None, 4, 4), [(2, 6, 3)], []),
    ("summed(4, lambda i: tf.sin(x))", (1, 4, 4), [(2, 6, 3)], []),
    ("tf.nn.avg_pool(x, dims(x)[1:3], 1, 'VALID')", (1, 4, 4), [(2, 4, 4)], [(1, 5, 5)]),
]


@pytest.mark.parametrize(("body", "shape", "followed", "refused"), CASES)
def test_sizes_follow_the_input_or_refuse_it(tmp_path, body, shape, followed, refused):
    net = freed(saved(tmp_path, body, [*shape, 3]), [*[None] * len(shape), 3])
    for each in (shape, *followed):
        x, expected = saved(tmp_path, body, [*(n or 2 for n in each), 3], is_reference=True)
        assert_close(net.run(x), expected)
    for each in refused:
        with pytest.raises(tfutil.Error, match=r"saved_size_check.*Use the saved size"):
            net.run(randn(*each, 3))


def test_channels_first_at_another_fixed_size_is_stored_and_verified(tmp_path, command):
    path, file = saved(tmp_path, "channels_first(x)", [4, 3, 3, 3]), tmp_path / "net.safetensors"
    tfutil.save(freed(path, [1, 5, 2, 3]), file)
    net, x = tfutil.load(file), randn(1, 5, 2, 3)
    assert net.output_shape == [1, 2, 10, 6]
    assert "Matches" in command("verify", file)
    path = saved(tmp_path, "channels_first(x)", x.shape)
    assert np.array_equal(net.run(x), tfutil.load_graph(path, outputs="y").run(x))


def test_a_checked_size_is_verified(tmp_path, command):
    path = saved(tmp_path, "resized(conv(x, 2), lambda n: 2 * n)", [1, 8, 8, 3])
    assert "Matches" in command("verify", path, "--input", "x=?,?,?,3", "--size", 12)


def test_an_input_inside_the_graph(tmp_path):
    body = "resized(conv(tf.identity({}, 'inner')), lambda n: 2 * n)"
    x, expected = saved(tmp_path, body.format("x"), [1, 5, 3, 3], is_reference=True)
    ends = {"inputs": {"inner": [None, None, None, 3]}, "outputs": "y"}
    path = saved(tmp_path, body.format("x"), [1, 4, 4, 3])
    assert_close(tfutil.load_graph(path, **ends).run(x), expected)
    outside = "tf.reshape(tf.py_func(abs, [x], 'float32'), dims(x))"
    for each in (body, "tf.reshape(tf.identity({}, 'inner'), [-1, 4, 4, 3])"):
        with pytest.raises(tfutil.Error, match=r"\) holds a constant size, and the graph does not"):
            tfutil.load_graph(saved(tmp_path, each.format(outside), [1, 4, 4, 3]), **ends)


def test_beside_an_input_without_a_shape(tmp_path):
    body = "up(tf.reshape(x * tf.placeholder('float32', name='gain'), dims(x)))"
    x, expected = saved(tmp_path, "up(x * 2)", [1, 8, 6, 3], is_reference=True)
    inputs = {"x": [None, None, None, 3], "gain": None}
    net = tfutil.load_graph(saved(tmp_path, body, [1, 4, 3, 3]), inputs=inputs, outputs="y")
    assert_close(net.run(x, 2.0), expected)


@pytest.mark.parametrize("body", ["restored(x)", "x[:, 1:6]"])
def test_an_export_needs_sizes_that_settle_the_checks(tmp_path, body):
    path = saved(tmp_path, body, [1, 7, 7, 3])
    with pytest.raises(tfutil.Error, match="which an export cannot check"):
        tfutil.export(freed(path, [None, None, None, 3]), tmp_path / "net.py")
    tfutil.export(freed(path, [None, 7, 9, 3]), tmp_path / "net.py")
    assert "def load" in (tmp_path / "net.py").read_text()


def test_a_shape_that_is_checked_at_run_time_can_be_exported(tmp_path):
    path = saved(tmp_path, "tf.ensure_shape(x * 2, [None, 4, 4, 3])", [None, None, 4, 3])
    example = [randn(1, 4, 4, 3)]
    tfutil.export(tfutil.load_graph(path, outputs="y"), tmp_path / "net.py", example=example)
    assert "def load" in (tmp_path / "net.py").read_text()
