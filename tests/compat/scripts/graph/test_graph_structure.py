"""Names, operations, variables' methods and threads, against TensorFlow."""

import threading

import numpy as np
import pytest
from program_support import assert_program_parity, run_in_tensorflow, run_program

from torchtfutil.base.errors import Error
from torchtfutil.compat.scripts.graph import op_names

IMAGES = np.random.default_rng(0).uniform(0.1, 0.9, (2, 4, 4, 4)).astype("float32")
ONES = [1, 1, 1, 1]
# The arguments after the first, for the functions that need any.
FURTHER = {
    **dict.fromkeys(("depth_to_space", "space_to_depth"), (2,)),
    **dict.fromkeys(("argmax", "argmin", "expand_dims", "reduce_prod"), (1,)),
    **dict.fromkeys(("nn.avg_pool", "nn.max_pool"), ([1, 2, 2, 1], ONES, "SAME")),
    **dict.fromkeys(
        ("nn.conv2d", "nn.depthwise_conv2d"), (np.ones((1, 1, 4, 2), "f"), ONES, "SAME")
    ),
    **{f"image.resize_{x}": ([2, 2],) for x in ("bilinear", "bicubic", "nearest_neighbor", "area")},
    **dict.fromkeys(
        "add atan2 div equal floordiv greater greater_equal less less_equal maximum minimum mod "  # noqa: SIM905
        "multiply not_equal pow squared_difference subtract truediv".split(),
        (0.5,),
    ),
    "broadcast_to": ([2, 4, 4, 4],),
    "cast": ("int32",),
    "check_numerics": ("message",),
    "clip_by_value": (0.2, 0.7),
    "gather": ([1, 0],),
    "gather_nd": ([[1, 0]],),
    "matmul": (IMAGES,),
    "nn.bias_add": ([1.0] * 4,),
    "nn.conv2d_transpose": (np.ones((1, 1, 2, 4), "f"), [2, 4, 4, 2], ONES),
    "nn.top_k": (2,),
    "pad": ([[0, 1]] * 4,),
    "placeholder_with_default": (None,),
    "reshape": ([2, 64],),
    "reverse": ([1],),
    "roll": (1, 1),
    "slice": ([0, 1, 1, 0], [1, 2, 2, -1]),
    "split": (2,),
    "strided_slice": ([0], [1]),
    "tile": (ONES,),
}
OTHER_OPERANDS = (
    *("nn.batch_normalization", "nn.embedding_lookup", "nn.softmax_cross_entropy_with_logits_v2"),
    *("image.convert_image_dtype", "unique"),
    *(
        "add_n",
        "assign",
        "assign_add",
        "assign_sub",
        "batch_to_space_nd",
        "concat",
        "fill",
        "group",
    ),
    *("logical_and", "logical_not", "logical_or", "no_op", "one_hot", "ones", "range", "stack"),
    *("random_normal", "random_uniform", "truncated_normal", "reduce_all", "reduce_any", "where"),
    *("scatter_add", "scatter_nd", "scatter_sub", "scatter_update", "where_v2", "zeros"),
    *("nn.conv1d", "nn.conv3d", "nn.dropout", "nn.sigmoid_cross_entropy_with_logits", "to_float"),
)


def test_plain_ops_are_fetched_by_tensorflows_names():
    listed = [*op_names._CAPITALIZED.split(), *op_names._AS_IT_IS.split(), *op_names._OTHERS]

    def program(tf):
        x, results = tf.placeholder(tf.float32, IMAGES.shape), {}
        for name in sorted(set(listed).difference(OTHER_OPERANDS)):
            *module, last = name.split(".")
            function = getattr(getattr(tf, module[0]) if module else tf, last)
            with tf.name_scope(f"of_{last}"):
                for key, options in (("a", {}), ("b", {}), ("c", {"name": "given"})):
                    y = function(x, *FURTHER.get(name, ()), **options)
                    results[name, key] = (y[-1] if isinstance(y, list | tuple) else y).name
        wanted = {name: text for (name, key), text in results.items() if key == "b"}
        return results, tf.Session().run(wanted, {"Placeholder:0": IMAGES})

    assert_program_parity(program)


def test_names_of_operators_and_other_ops():
    def program(tf):
        x, v = tf.placeholder(tf.float32, [None, 4, 4, 4], "x"), tf.Variable([1.0, 2.0])
        tf.nn.moments(x, [0]), tf.norm(x), tf.nn.softmax_cross_entropy_with_logits_v2(x, x)
        return [
            each.name
            for each in (
                *(x + x, 1 + x, x - 1, x * x, 2 * x, x / 2, x**2, -x, abs(x), x > 0, x[0], x @ x),
                *(tf.transpose(x), tf.concat([x, x], 1), tf.stack([x]), tf.add_n([x, x])),
                *(tf.zeros([2]), tf.ones([2]), tf.range(3), tf.fill([2], 1.0), tf.constant(1)),
                *(tf.random_normal([2]), tf.random_uniform([2], 1, 2), tf.truncated_normal([2])),
                *(tf.where(x > 0, x, x), tf.one_hot([1], 2), tf.cast(x, tf.float32, name="same")),
                *(tf.assign(v, v), v.assign_add(v), v.assign_sub(v), v.initializer, v.op),
                *(tf.group(x, v), tf.no_op(), tf.global_variables_initializer(), tf.shape(x)[0]),
                *(
                    tf.cond(v[0] > 0, lambda: -v, lambda: v),
                    tf.squeeze(x),
                    tf.add(x, x),
                ),
                *tf.unique(v),
                *tf.unstack(v),
            )
        ]

    assert run_program(program) == run_in_tensorflow(program)


def test_a_later_result_and_a_convolution_are_fed_by_name():
    def program(tf):
        y = tf.nn.conv2d(tf.constant(IMAGES), np.ones((1, 1, 4, 2), "f"), ONES, "SAME")
        a, b = tf.split(tf.transpose(y), 2)
        session = tf.Session()
        return [
            session.run(a - b, {"Conv2D:0": IMAGES[..., :2]}),
            session.run([a - b, "transpose:0"], {"split:1": np.ones((1, 4, 4, 2))}),
        ]

    assert_program_parity(program)


def test_operations_know_their_neighbours():
    def program(tf):
        x, w = (
            tf.placeholder(tf.float32, [None, 4, 4, 4], "x"),
            tf.Variable(IMAGES[:1, :1], name="w"),
        )
        kernel = tf.identity(w, "kernel")
        y = tf.nn.conv2d(x, kernel, ONES, "SAME")
        with tf.control_dependencies([done := tf.no_op("done")]):
            a, b = tf.unstack(tf.nn.relu(y), 4, axis=1)[:2]
        graph = tf.get_default_graph()
        relu = graph.get_operation_by_name("Relu")
        return [
            [each.name for each in (*y.op.inputs, *relu.control_inputs, *y.consumers())],
            [each.name for each in (*a.op.outputs, *done.values(), *(y * y).op.inputs)],
            [each.op.type for each in (x, w, y, a, x + x, tf.constant(1))] + [done.type, relu.type],
            [a.op is b.op, b.value_index, relu.graph is graph, relu in graph.get_operations()],
            [*relu.node_def.input, relu.node_def.op, x.op.get_attr("dtype") == tf.float32],
            [op.name for op in graph.get_operations() if op.type in ("Placeholder", "Conv2D")],
            [isinstance(each, kind) for each in (x, w, done) for kind in (tf.Tensor, tf.Operation)],
            [tf.assign(w, kernel).op.inputs[1] is kernel, tf.is_tensor(w), tf.is_tensor(done)],
        ]

    assert run_program(program) == run_in_tensorflow(program)


@pytest.mark.parametrize(
    ("name", "error"),
    [("x", ValueError), ("x:1", KeyError), ("y:0", KeyError), ("init:0", KeyError)],
)
def test_a_wrong_name_is_refused(name, error):
    def program(tf):
        tf.placeholder(tf.float32, name="x"), tf.global_variables_initializer()
        with pytest.raises(error):
            tf.get_default_graph().get_tensor_by_name(name)

    run_program(program), run_in_tensorflow(program)


def test_a_finalized_graph_runs_and_does_not_grow():
    def program(tf):
        v, graph = tf.Variable(2.0), tf.get_default_graph()
        (slope,), start, version = tf.gradients(v * v, v), v.initializer, graph.version
        graph.finalize()
        for change in (
            lambda: v + 1,
            lambda: tf.Variable(1),
            lambda: tf.add_to_collection("a", 1),
        ):
            with pytest.raises(RuntimeError, match="finalized"):
                change()
        session = tf.Session()
        session.run(start)
        return session.make_callable(slope, [v])(4.0), graph.version == version

    assert_program_parity(program)


def test_methods_of_variables():
    def program(tf):
        v, count = tf.Variable(IMAGES[0, 0]), tf.Variable(0)
        rows = tf.IndexedSlices(tf.ones([2, 4]), tf.constant([0, 3]))
        steps = [
            v[1:3, ::-2].assign([[1.0, 2.0], [3.0, 4.0]]),
            v[0, 0].assign(7.0),
            v.scatter_sub(rows),
            v.scatter_update(rows),
            v.scatter_nd_add([[1, 1], [1, 1]], [1.0, 2.0]),
            tf.scatter_nd_update(v, [[2]], [[5.0] * 4]),
            v.assign_add(v.value(), read_value=False),
            v.read_value(),
            *[limited := count.count_up_to(2)] * 2,
        ]
        session = tf.Session()
        session.run(tf.global_variables_initializer())
        results = [session.run(step) for step in steps]
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run(limited)
        return results

    assert_program_parity(program)


def test_gradients_are_overridden():
    def program(tf):
        tf.RegisterGradient("Guided")(lambda op, g: g * tf.cast(g > 0, g.dtype) * op.outputs[0])
        x = tf.constant([-1.2, 0.7, 2.4])
        with tf.get_default_graph().gradient_override_map({"Round": "Identity", "Relu": "Guided"}):
            y = tf.nn.relu(tf.round(x)) * [1.0, -1.0, 3.0]
        return tf.Session().run([y, *tf.gradients(y + tf.nn.relu(x), x)])

    assert_program_parity(program)


def test_an_override_that_would_be_missed_is_refused():
    def program(tf):
        with tf.get_default_graph().gradient_override_map({"MatMul": "Identity"}):
            tf.layers.dense(tf.ones([1, 2]), 2)

    with pytest.raises(Error, match="gradient_override_map for the MatMul"):
        run_program(program)


def test_each_thread_has_its_own_scopes_and_dependencies():
    def program(tf):
        graph, v, found = tf.get_default_graph(), tf.Variable(0), []

        def build():
            with graph.as_default():
                found.append(tf.constant(1, name="one"))

        with tf.name_scope("outer"), tf.control_dependencies([v.assign_add(1)]):
            thread = threading.Thread(target=build)
            thread.start(), thread.join()
        return found[0].name, tf.Session().run(found[0])

    assert_program_parity(program)
