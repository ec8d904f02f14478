"""Loops of graph files: TensorFlow 1's frames, and TensorFlow 2's While, against tensorflow-cpu."""

import itertools
import random
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from graph_support import node, placeholder, text_graph, unpack
from program_support import assert_program_parity
from support import assert_close, assert_gradients_close, randn

import torchtfutil as tfutil
from torchtfutil import limits
from torchtfutil.compat.kernels import control_kernels

X, W = randn(4, 3), randn(3, 3, seed=1)


@contextmanager
def session_of(version):
    """Version 1 writes frames, and version 2 writes While and tensor lists."""
    from real_tensorflow import v1 as tf

    was_second = tf.control_flow_v2_enabled()
    switch = tf.disable_control_flow_v2, tf.enable_control_flow_v2
    switch[version == 2]()
    try:
        with tf.Graph().as_default(), tf.Session() as session:
            yield tf, session
    finally:
        switch[was_second]()


def written(folder, build, version, x=X, shape=(None, 3), gradient=True, runs=True):
    """The network for `build(tf, x)`, with TensorFlow's outputs and its gradient by `x`."""
    with session_of(version) as (tf, session):
        given = tf.placeholder(x.dtype, shape, "x")
        outputs = [tf.identity(y, "y") for y in tf.nest.flatten(build(tf, given))]
        (folder / "graph.pb").write_bytes(session.graph_def.SerializeToString())
        slopes = tf.gradients(tf.sin(outputs[0]), given) if gradient else []
        expected = session.run([outputs, slopes], {given: x}) if runs else None
    names = {"inputs": ["x"], "outputs": [y.name for y in outputs]}
    return tfutil.load_graph(folder / "graph.pb", **names), expected


def assert_loop_parity(folder, build, version, x=X, **options):
    net, (outputs, slopes) = written(folder, build, version, x, **options)
    for passes in (False, True):
        results = net.use_passes(passes).run(x, return_as_list=True)
        for got, wanted in zip(results, outputs, strict=True):
            assert got.dtype == wanted.dtype
            assert_close(got, wanted)
        if slopes:
            given = torch.tensor(x, requires_grad=True)
            y = net.get_output_for(given, return_as_list=True)[0]
            assert_gradients_close(torch.autograd.grad(y.sin().sum(), given), slopes)
    return net


def until(tf, count, step, *state, **options):
    """The state after `count` turns of `step(i, *state)`."""

    def body(i, *rest):
        return i + 1, *tf.nest.flatten(step(i, *rest))

    return tf.while_loop(lambda i, *_: i < count, body, (0, *state), **options)[1:]


def mapped(tf, x):
    return tf.map_fn(lambda row: tf.tanh(row * tf.reduce_sum(x)), x)


def scanned(tf, x):
    return tf.scan(lambda state, row: tf.tanh(state + row), x, reverse=True), tf.foldl(tf.add, x)


def nested(tf, x):
    def inner(i, y):
        return until(tf, i, lambda j, z: tf.tanh(tf.matmul(z, W) + tf.cast(j, "float32")), y + x)

    return until(tf, 3, inner, x)


def with_a_condition(tf, x):
    def step(i, y):
        return tf.cond(y[0, 0] > 0, lambda: y - x * x, lambda: tf.abs(y) + 0.5)

    return until(tf, 5, step, x)


def in_conditions(tf, x):
    def looped():
        return until(tf, 3, lambda i, y: tf.sin(y) * x, x)[0]

    return [tf.cond(sign * x[0, 0] > 0, looped, lambda: -x) for sign in (np.sign(X[0, 0]), 0)]


def ended_by_the_data(tf, x):
    return tf.while_loop(lambda y: tf.reduce_max(tf.abs(y)) < 40, lambda y: [y * 1.5 + x], [x])


def without_turns(tf, x):
    return until(tf, 0, lambda i, y: y * 2, x)[0], tf.map_fn(tf.sin, x[:0])


def growing(tf, x):
    def step(i, y):  # the last row does not exist at the first turn
        last = tf.cond(i > 0, lambda: y[-1], lambda: tf.ones([3]))
        return tf.concat([y, [tf.sin(last + x[i])]], 0)

    free = tf.TensorShape([]), tf.TensorShape([None, 3])
    return until(tf, 3, step, tf.zeros([0, 3]), shape_invariants=free)


def recurrence_in_an_array(tf, x):
    def step(i, array):
        return tf.cond(
            i > 1, lambda: array.write(i + 1, array.read(i) * x), lambda: array.write(i + 1, x + 1)
        )

    start = tf.TensorArray("float32", 1, dynamic_size=True, clear_after_read=False).write(0, x)
    (array,) = until(tf, 4, step, start)
    return array.stack(), array.gather([3, 1]), array.concat(), array.size()


def read_before_any_write(tf, x):
    def step(i, array):
        last = tf.cond(i > 0, lambda: array.read(i - 1), lambda: x)
        return array.write(i, tf.tanh(tf.matmul(last, W)))

    return until(tf, 3, step, tf.TensorArray("float32", 3, clear_after_read=False))[0].stack()


def ragged_elements(tf, x):
    start = tf.TensorArray("float32", 3, infer_shape=False)
    (array,) = until(tf, 3, lambda i, array: array.write(i, x[: i + 1] * x[i]), start)
    parts = tf.TensorArray("float32", 2, infer_shape=False).split(x, [1, 3])
    return array.concat(), parts.read(1)


def with_blank_places(tf, x):
    array = tf.TensorArray("float32", 5, element_shape=[3]).scatter([3, 0], x[:2])
    return until(tf, 2, lambda i, array: array.write(i + 1, x[i] * x[3]), array)[0].stack()


def unchanged_variables(tf, x):
    return until(tf, 2, lambda i, y, w, same: (tf.matmul(y, w), w, same), x, W, x * 2)


def swapped_variables(tf, x):
    return until(tf, 3, lambda i, a, b: (b, a), x, x * x)


def cases(tf, x):
    def step(i, y):
        return tf.switch_case(i - 1, [lambda: y * x, lambda: tf.sin(y), lambda: y + 1])

    return until(tf, 5, step, x)


def cut_short(tf, x):
    return tf.while_loop(
        lambda *_: True, lambda a, b: (tf.sin(a), b), (x, x), maximum_iterations=3
    )[0]


PROGRAMS = (
    *(mapped, scanned, nested, with_a_condition, in_conditions, ended_by_the_data, without_turns),
    *(growing, recurrence_in_an_array, ragged_elements, with_blank_places, unchanged_variables),
    *(swapped_variables, cases, cut_short, read_before_any_write),
)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("build", PROGRAMS)
def test_values_and_gradients(tmp_path, build, version):
    assert_loop_parity(tmp_path, build, version)


def frozen(tf, function, *shapes):
    """Freezing turns If, Case and While into switches and Merge nodes."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    specs = (tf.TensorSpec(shape, "float32" if shape else "int32") for shape in shapes)
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    return convert_variables_to_constants_v2(traced)


@pytest.mark.parametrize(("count", "is_frozen"), [(1, False), (34, False), (5, True)])
def test_a_case_takes_its_branch_or_the_last(tmp_path, command, count, is_frozen):
    def build(tf, x):
        def choose(index, y):
            return [tf.switch_case(index, [lambda n=n: y + n for n in range(count)])]

        choose = frozen(tf, choose, [], [None, 3]) if is_frozen else choose
        return tf.map_fn(lambda i: choose(i, x)[0], tf.range(-1, count + 1), x.dtype)

    assert_loop_parity(tmp_path, build, 2, gradient=False)
    assert (b"_SwitchN" in (tmp_path / "graph.pb").read_bytes()) == is_frozen
    assert "Matches TensorFlow" in command("verify", tmp_path / "graph.pb", "--output", "y")


@pytest.mark.parametrize("count", [2, 3])
def test_a_frozen_condition_makes_only_the_checks_of_its_branch(tmp_path, count):
    def checked(x, number):
        tf.Assert(x[0, 0] > 2 * number, [x])
        return x * number

    def choose(index, x):
        ways = [lambda n=n: checked(x, n) for n in range(count)]
        return tf.cond(index > 0, *ways[::-1]) if count == 2 else tf.switch_case(index, ways)

    with session_of(2) as (tf, _):
        graph = frozen(tf, choose, [], [None, 3]).graph
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    net = tfutil.load_graph(tmp_path / "graph.pb")
    for index in range(count):
        x = np.full([1, 3], 2.0 * index + 1)
        assert_close(net.run(index, x), x * index)
        with pytest.raises(tfutil.Error, match="Assert"):
            net.run(index, x - 2)


def random_step(tf, choose, x, depth):
    """A function of a tensor, made of loops and conditions inside each other."""
    if not depth:
        scale, other = choose.uniform(0.5, 1.5), choose.choice([x, x[::-1], 0.5])
        return lambda y: tf.sin(y * scale + other)
    first, second = (random_step(tf, choose, x, choose.randrange(depth)) for _ in range(2))
    deep, count = random_step(tf, choose, x, depth - 1), choose.randrange(4)
    return choose.choice(
        [
            lambda y: second(until(tf, count, lambda i, z: deep(z), first(y))[0]),
            lambda y: tf.cond(y[count, 0] > 0, lambda: deep(y), lambda: first(y)),
            lambda y: tf.reduce_mean(tf.map_fn(deep, tf.stack([first(y), y])), 0),
            lambda y: tf.scan(lambda z, row: deep(z) * row, x[: count + 1], y)[-1],
        ]
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_nests(tmp_path, seed):
    def build(tf, x):
        return random_step(tf, random.Random(seed), x, 3)(x)

    assert_loop_parity(tmp_path, build, 1 + seed % 2, shape=X.shape)


def test_the_ops_of_tensor_lists(tmp_path):
    def build(tf, x):
        ops, kind = tf.raw_ops, {"element_shape": [3], "element_dtype": "float32"}
        pushed = ops.EmptyTensorList(max_num_elements=-1, **kind)
        for row in (x[0], x[1], x[2] * x[0]):
            pushed = ops.TensorListPushBack(input_handle=pushed, tensor=row)
        rest, last = ops.TensorListPopBack(input_handle=pushed, **kind)
        again = ops.TensorListSetItem(input_handle=rest, index=0, item=last)
        spread = ops.TensorListScatter(tensor=x[:2], indices=[3, 1], element_shape=[3])
        resized = [ops.TensorListResize(input_handle=pushed, size=size) for size in (5, 1)]
        blank = ops.TensorListReserve(
            element_shape=tf.shape(x), num_elements=2, element_dtype="float32"
        )
        stacks = (
            ops.TensorListStack(input_handle=a, **kind) for a in [again, rest, spread, *resized]
        )
        parts = ops.TensorListSplit(tensor=x, element_shape=[-1, 3], lengths=[1, 0, 3])
        return [
            *stacks,
            ops.TensorListStack(input_handle=blank, element_shape=-1, element_dtype="float32"),
            *ops.TensorListConcat(input_handle=parts, element_dtype="float32"),
            ops.TensorListLength(input_handle=spread),
        ]

    assert_loop_parity(tmp_path, build, 2, gradient=False)


@pytest.mark.parametrize("seed", range(3))
def test_an_array_keeps_its_elements_when_others_are_made_from_it(seed):
    choose, versions = random.Random(seed), [(control_kernels.new_array(600, True), [None] * 600)]
    for _ in range(300):
        array, plain = choose.choice(versions[-4:])
        if plain and choose.random() < 0.9:
            index, x = choose.randrange(len(plain)), torch.ones(choose.randrange(4))
            array = control_kernels.write(array, index, x, False, True, once=False)
            versions.append((array, [*plain[:index], x, *plain[index + 1 :]]))
        else:
            size = choose.choice([0, 255, 256, 257, 512, 600])
            versions.append((control_kernels.resized(array, size), (plain + [None] * size)[:size]))
    for array, plain in versions:
        assert [id(array.get(i)) for i in range(len(array))] == list(map(id, plain))
        assert array.nbytes == sum(x.nbytes for x in plain if x is not None)


@pytest.mark.parametrize("version", [1, 2])
def test_a_loop_follows_a_freed_shape(tmp_path, version):
    written(tmp_path, mapped, version, shape=X.shape)
    net = tfutil.load_graph(tmp_path / "graph.pb", inputs={"x": [4, None]}, outputs="y")
    x = randn(4, 7)
    assert_close(net.run(x), np.tanh(x * x.sum()))
    net = tfutil.load_graph(tmp_path / "graph.pb", inputs={"x": [None, 3]}, outputs="y")
    with pytest.raises(tfutil.Error, match="Use the saved size"):  # its count of turns is constant
        net.run(randn(5, 3))


@pytest.mark.parametrize("version", [1, 2])
def test_each_turn_draws_anew_and_the_outside_draws_once(tmp_path, version):
    def build(tf, x):
        outside = tf.random_normal([3])
        return tf.map_fn(lambda row: tf.stack([outside, tf.random_normal([3])]), x)

    y = written(tmp_path, build, version, gradient=False)[0].run(X)
    assert (y[0, 0] == y[1, 0]).all() and (y[0, 1] != y[1, 1]).all()


def saved_with_variables(folder, build, version):
    """The network, and what `build(tf, x)` gives in two runs, with its variables after them."""
    with session_of(version) as (tf, session):
        x = tf.placeholder("float32", [None, 3], "x")
        y, slopes = tf.identity(build(tf, x), "y"), None
        if trained := tf.trainable_variables():
            slopes = tf.gradients(tf.sin(y), trained, unconnected_gradients="zero")
        session.run(tf.global_variables_initializer())
        path = tf.train.Saver().save(session, str(folder / "model"))
        runs = [session.run([y, slopes or []], {x: X}) for _ in range(2)]
        values = session.run({each.op.name: each for each in tf.global_variables()})
    return tfutil.load_graph(path, inputs=["x"], outputs=["y"]), runs, values


@pytest.mark.parametrize(("version", "is_resource"), [(1, False), (1, True), (2, True)])
def test_a_loop_assigns_at_each_turn(tmp_path, version, is_resource):
    def build(tf, x):
        total = tf.Variable(1.0, trainable=False, name="total", use_resource=is_resource)

        def step(i, y):
            with tf.control_dependencies([y]):
                return y * tf.assign_add(total, 0.25)

        return until(tf, 3, step, x)[0]

    net, runs, values = saved_with_variables(tmp_path, build, version)
    for y, _ in runs:
        assert_close(net.run(X), y)
    assert net.get_var("total") == values["total"] == 2.5


@pytest.mark.parametrize("version", [1, 2])
def test_no_gradient_passes_a_loop_without_back_prop(tmp_path, version):
    def build(tf, x):
        a, b = (
            tf.Variable(W * n, name=name, use_resource=True) for n, name in ((1, "a"), (2, "b"))
        )

        def inner(i, y):
            return tf.matmul(y, a) + tf.map_fn(tf.tanh, tf.matmul(y, b), back_prop=False)

        return until(tf, 2, inner, x)[0] + until(tf, 2, inner, x, back_prop=False)[0]

    net, ((y, slopes), _), _ = saved_with_variables(tmp_path, build, version)
    ours = net(torch.tensor(X))
    assert_close(ours, y)
    found = torch.autograd.grad(
        ours.sin().sum(), [*net.trainables.values()], materialize_grads=True
    )
    assert_gradients_close(found, slopes)


@pytest.mark.parametrize("version", [1, 2])
def test_verify_compares_a_loop_unless_it_draws(tmp_path, command, version):
    def convolved(row):
        return tf.nn.conv2d(row[None, :, None, None], W[None, None], 1, "SAME", data_format="NCHW")

    from real_tensorflow import v1 as tf

    arguments = "verify", tmp_path / "graph.pb", "--output", "y"
    written(tmp_path, lambda tf, x: tf.map_fn(convolved, x), version, gradient=False, runs=False)
    assert "Matches TensorFlow" in command(*arguments)
    written(tmp_path, lambda tf, x: tf.map_fn(tf.random_shuffle, x), version, gradient=False)
    command(*arguments, error="draws at each turn of a loop")


def test_a_loop_without_a_counter_works_in_torch_func(tmp_path):
    net, (_, slopes) = written(tmp_path, ended_by_the_data, 1)
    assert_gradients_close([torch.func.grad(lambda x: net(x).sin().sum())(torch.tensor(X))], slopes)


@pytest.mark.parametrize("has_loop", [False, True])
def test_the_compiler_leaves_loops_and_arrays_to_python(tmp_path, has_loop):
    def build(tf, x):
        if has_loop:
            return recurrence_in_an_array(tf, x * 2)[0]
        return tf.TensorArray("float32", tf.shape(x)[0]).unstack(x * 2).read(1) + 1

    net, ((y,), _) = written(tmp_path, build, 1, gradient=False)
    assert_close(net.compile(backend="eager", dynamic=True).run(X), y)


def test_a_loop_is_one_layer(tmp_path):
    folder, expected = unpack(tmp_path, "convlstm")
    net = tfutil.load_graph(folder / "frozen.pb", inputs=["video"], outputs=["fake"])
    layers = net.list_layers()
    assert not [name for name, *_ in layers if "while/" in name and "Exit" not in name]
    assert all(output.shape[0] in (None, 3) for _, output, _ in layers)
    assert sum(len(held) for *_, held in layers) == len(net.trainables)
    assert not {name for name, *_ in layers} & net.trainables.keys()
    with pytest.raises(tfutil.Error, match="has a value at each turn"):
        net.get_activations(expected["x"], layers="generator/while/Sigmoid")


def test_a_write_that_reaches_its_reader_only_through_the_handle_is_refused(tmp_path):
    def build(tf, x):
        array = tf.TensorArray("float32", 1, element_shape=[3])
        with tf.control_dependencies([array.write(0, x[0]).flow]):
            return array.read(0)

    with pytest.raises(tfutil.Error, match="TensorArrayWriteV3 whose flow"):
        written(tmp_path, build, 1, gradient=False)


def test_a_program_imports_loops_and_their_training_graph(tmp_path):
    def save(tf):
        x, w = tf.placeholder("float32", [None, 3], "x"), tf.Variable(W, name="w")
        y = tf.identity(tf.map_fn(tf.sin, nested(tf, tf.matmul(x, w) / 4)[0]), "y")
        tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(y))
        session = tf.Session()
        session.run(w.initializer)
        return tf.train.Saver().save(session, str(tmp_path / "model"))

    def program(tf):
        session = tf.Session()
        tf.train.import_meta_graph(f"{path}.meta").restore(session, path)
        y = tf.get_default_graph().get_tensor_by_name("y:0")
        return session.run([y, tf.gradients(y, tf.trainable_variables())], {"x:0": X})

    with session_of(1) as (tf, _):
        path = save(tf)
    assert_program_parity(program)


# Limits


def endless(tf, x):
    return tf.while_loop(lambda y: True, lambda y: [tf.sin(y)], [x])


def stuck(tf, x):
    return tf.while_loop(lambda i, y: i < 3, lambda i, y: (i - 1, tf.sin(y)), [0, x])[1]


def overflowing(tf, x):
    last = 2**31 - 1
    return tf.while_loop(lambda i, y: i <= last, lambda i, y: (i + 1, tf.sin(y)), [last - 2, x])[1]


def doubling(tf, x, count=2**30):
    free = tf.TensorShape([]), tf.TensorShape([None, 3])
    return until(tf, count, lambda i, y: tf.concat([y, y], 0), x, shape_invariants=free)


def appending(tf, x):
    start = tf.TensorArray("float32", 0, dynamic_size=True)
    return until(tf, 2**30, lambda i, array: array.write(i, x + 1), start)[0].stack()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("build", "limit", "value"),
    [
        (endless, "loop_iterations", 100),
        (nested, "loop_iterations", 5),
        (stuck, "source_seconds", 0),
        (overflowing, "source_seconds", 0),
        (doubling, "source_bytes", 2**20),
        (appending, "source_bytes", 2**10),
        (lambda tf, x: doubling(tf, x, 60), "tensor_bytes", 2**20),
    ],
)
def test_a_loop_is_stopped_by_the_limits(tmp_path, monkeypatch, version, build, limit, value):
    net = written(tmp_path, build, version, gradient=False, runs=False)[0]
    net.output_shapes, net.module.plan({})  # traces, under the usual limits
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(
        tfutil.Error, match=rf"over torchtfutil.limits.{limit}. You can raise that.$"
    ):
        net.run(X)


@pytest.mark.parametrize(("build", "version"), [*itertools.product((mapped, cut_short), (1, 2))])
def test_a_loop_that_a_counter_bounds_may_take_its_time(tmp_path, monkeypatch, build, version):
    net, ((y,), _) = written(tmp_path, build, version)
    net.module.plan({})
    monkeypatch.setattr(limits, "source_seconds", 0)
    monkeypatch.setattr(limits, "source_bytes", 0)
    assert_close(net(torch.tensor(X, requires_grad=True)), y)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("y", "Exit", "x")], "is in no loop"),
        ([node("e", "Enter", "x"), node("y", "Exit", "e")], "has 0 conditions"),
        ([node("y", "TensorListLength", "x")], "needs a tensor array"),
    ],
)
def test_a_broken_loop_is_refused(tmp_path, nodes, message):
    with pytest.raises(tfutil.Error, match=message):
        tfutil.load_graph(text_graph(tmp_path, placeholder("x", None), *nodes), outputs="y")


def test_a_graph_that_is_nested_too_deep_is_not_called_damaged(tmp_path):
    def build(tf, x):
        return tf.case([(x[0, 0] < n, lambda: x) for n in range(33)], lambda: x)

    with pytest.raises(tfutil.Error, match="nested more than 32 deep, which is not supported"):
        written(tmp_path, build, 1, gradient=False, runs=False)


# Exports


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "build",
    [mapped, scanned, nested, with_a_condition, recurrence_in_an_array, with_blank_places, cases],
)
def test_a_loop_of_fixed_length_is_unrolled(tmp_path, build, version):
    net, (outputs, _) = written(tmp_path, build, version, shape=X.shape)
    tfutil.export(net, tmp_path / "model.py", verbose=False)
    exported = {"__file__": str(tmp_path / "model.py")}
    exec((tmp_path / "model.py").read_text(), exported)
    results = exported["load"]()(torch.tensor(X))
    for got, wanted in zip(results if len(outputs) > 1 else [results], outputs, strict=True):
        assert_close(got, wanted)


def test_an_unrolled_loop_holds_its_weights_once(tmp_path):
    import onnx
    import onnxruntime

    folder, expected = unpack(tmp_path, "convlstm")
    net = tfutil.load_graph(folder / "saved_model")
    tfutil.export(net, tmp_path / "model.onnx", verbose=False)
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"in": expected["x"]})
    assert_close(y, expected["inference"])
    held = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert sum(np.prod(each.dims) == 3 * 3 * 5 * 16 for each in held) == 1


@pytest.mark.parametrize("build", [mapped, ended_by_the_data, endless])
def test_any_other_loop_is_refused_by_an_export(tmp_path, monkeypatch, build):
    net = written(tmp_path, build, 1, gradient=False, runs=False)[0]
    monkeypatch.setattr(limits, "loop_iterations", 50)
    with pytest.raises(tfutil.Error, match=r"length is not fixed.*give that axis a size"):
        tfutil.export(net, tmp_path / "model.py")
    if build is mapped:
        fixed = tfutil.load_graph(tmp_path / "graph.pb", inputs={"x": [2, 3]}, outputs="y")
        assert tfutil.export(fixed, tmp_path / "model.py", verbose=False).difference < 1e-6
