"""What forks do differently, and how what they need and we lack is reported."""

import numpy as np
import pytest
from support import legacy_pickle, load_source, op_source

import torchtfutil as tfutil

ONES = np.ones([1, 3])
VARIADIC = """
import tensorflow as tf, dnnlib.tflib as tflib
def total(*inputs, **_):
    for x in inputs:
        x.set_shape([None, 3])
    return sum(inputs[1:], inputs[0])
def build(*inputs, components=None, **_):
    if not components:
        components.inner = tflib.Network(num_inputs=len(inputs), name='Inner', func_name=total)
    return components.inner.get_output_for(*inputs)
"""


def saved_and_loaded(net, folder):
    tfutil.save(net, folder / "saved")
    return tfutil.load(folder / "saved")


def test_the_state_counts_variadic_inputs_and_keeps_its_extra_keys(tmp_path):
    net = tfutil.load(legacy_pickle(VARIADIC, version=4, num_inputs=3, note={"step": 7}))
    for each in (net, net.clone(is_validation=True), saved_and_loaded(net, tmp_path)):
        assert each.input_names == ["input_0", "input_1", "input_2"]
        assert each.run(ONES, 2 * ONES, None)[0, 0] == 3
        assert each.__getstate__()["note"] == {"step": 7}
    with pytest.raises(tfutil.Error, match=r"names no inputs.*num_inputs"):
        tfutil.load(legacy_pickle(VARIADIC, version=4))


def test_the_constructor_counts_variadic_inputs(tmp_path, monkeypatch):
    (tmp_path / "variadic.py").write_text(VARIADIC)
    monkeypatch.syspath_prepend(tmp_path)
    net = tfutil.Network("N", func="variadic.build", num_inputs=2)
    assert (net.run(ONES, ONES)[0, 0], net.static_kwargs) == (2, {})


def test_inputs_without_a_batch_axis_and_integer_labels():
    body = "x * rho + tf.to_float(tf.cast(labels, tf.int32) * 10)[:, None] + shift"
    source = op_source(f"labels.set_shape([None])\nreturn {body}", x=(1, 3), rho=(1,), shift=())
    net = tfutil.load(legacy_pickle(source.replace("(x, rho", "(x, labels, rho")))
    got = net.run(np.ones([3, 3]), np.array([0, 1, 2]), [2.0], 0.5, minibatch_size=2)
    assert got[:, 0].tolist() == [2.5, 12.5, 22.5]


def test_tensors_made_at_import():
    header = (
        "TAPS = tf.reshape(tf.constant([1, 2, 3.0]), [1, 3]) * 2\nunused = tf.random_normal([1])"
    )
    assert load_source("x * TAPS", header).run(ONES).tolist() == [[2, 4, 6]]
    with pytest.raises(tfutil.Error, match="outside a build function"):
        load_source("x * unused", header)


@pytest.mark.parametrize("trust", [False, True])
def test_a_module_calls_itself_by_dotted_name(trust):
    header = "def twice(x):\n    return 2 * x"
    body = """
        x = dnnlib.util.call_func_by_name(x, func_name='training.networks.twice')
        x = dnnlib.util.get_obj_by_name('tf.square')(x)
        return dnnlib.util.get_obj_by_name('networks.twice')(x)
    """
    assert load_source(body, header, trust=trust).run(ONES)[0, 0] == 8
    with pytest.raises(tfutil.Error, match=r"training\.networks\.thrice.*source_path"):
        load_source(body.replace("s.twice", "s.thrice"), header, trust=trust)


def test_an_import_that_is_taken_for_the_module_itself_warns():
    header = "from training import networks\ndef twice(x):\n    return 2 * x"
    with pytest.warns(tfutil.NetworkWarning, match="its own twice"):
        assert load_source("networks.twice(x)", header).run(ONES)[0, 0] == 2


def test_late_imports_and_additions_to_dnnlib_are_saved(tmp_path):
    (tmp_path / "dnnlib/tflib").mkdir(parents=True)
    (tmp_path / "dnnlib/tflib/tfutil.py").write_text("def added(x):\n    return x + 1")
    (tmp_path / "late.py").write_text("from later import GAIN")
    (tmp_path / "later.py").write_text("GAIN = 5")
    body = "if kwargs.get('more'):\n    import late\n    x *= late.GAIN\nreturn tflib.added(x)"
    net = saved_and_loaded(load_source(body, source_path=tmp_path), tmp_path)
    assert net.run(ONES, more=True)[0, 0] == 6


@pytest.mark.parametrize(
    ("header", "function"),
    [
        ("import tensorflow.compat.v1 as v1; v1.disable_v2_behavior()", "v1.compat.v1.nn.relu"),
        ("from tensorflow.compat import v1", "v1.nn.relu"),
        ("from tensorflow.compat.v1.nn import *", "relu"),
        ("from tensorflow.python.ops import nn_ops", "nn_ops.relu"),
        ("from tensorflow.python.ops.nn import *", "relu"),
        ("import tensorflow.python.ops.math_ops as m", "(lambda x: m.maximum(x, 0.0))"),
        ("from gans.dnnlib import tflib as t", "(lambda x: t.lerp(x, abs(x), 0.5))"),
        ("from gans import tfutil", "(lambda x: tfutil.lerp(x, abs(x), 0.5))"),
        ("from . import tfutil", "(lambda x: tfutil.lerp(x, abs(x), 0.5))"),
    ],
)
def test_other_names_of_modules(header, function):
    assert load_source(f"{function}(x)", header).run([[-1, 0, 2]]).tolist() == [[0, 0, 2]]


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("    ", "\t"),
        lambda text: "\ufeff# -*- coding: utf-8 -*-\r\n" + text,
        lambda text: text.replace("tensorflow as", "tensorflow.compat.v1 as"),
    ],
)
def test_source_as_editors_leave_it(edit):
    source = op_source("if True:\n    return 2 * \\\n    tf.exp(x)", x=(1, 3))
    assert tfutil.load(legacy_pickle(edit(source))).run(0 * ONES)[0, 0] == 2


def test_numpy_scalars_as_arguments(tmp_path):
    body = """
        n, name = kwargs['n'], kwargs['name']
        with tf.variable_scope(name.lower()):
            x = tf.tile(tf.cast(x, kwargs['dtype']), [1, n]) * tf.get_variable(name, [3 * n])
        return tf.reshape(kwargs['gain'] * x, [-1] + [3] * (n - 1) + [n]) if kwargs['on'] else x
    """
    kwargs = {"n": np.int64(2), "gain": np.float64(0.5), "on": np.True_}
    kwargs |= {"name": np.str_("W"), "dtype": np.str_("float32")}
    source, variables = op_source(body, x=(1, 3)), [("w/W", np.full(6, 3, "f4"))]
    net = tfutil.load(legacy_pickle(source, variables, static_kwargs=kwargs))
    assert saved_and_loaded(net, tmp_path).run(ONES).tolist() == [[[1.5] * 2] * 3]


def test_a_decorated_build_function_keeps_its_inputs():
    source = op_source("x", "import functools", x=(1, 3))
    source += "\nbuild = functools.wraps(build)(lambda *a, f=build, **k: 2 * f(*a, **k))"
    assert tfutil.load(legacy_pickle(source)).input_names == ["x"]


def test_all_missing_names_are_reported_and_dead_code_is_not():
    body = """\
        y = tf.decode_csv(x) * 2
        if kwargs.get('never'):
            y = tf.read_file(y)
        with tf.WholeFileReader() as reader:
            y += tf.cast(y, tf.variant) + reader.size
        return tf.nn.relu(tf.decode_csv(y))
    """
    with pytest.raises(tfutil.Error) as caught:
        load_source(body, "def dead():\n    tf.write_file()")
    assert str(caught.value).startswith(
        "N uses 3 TensorFlow functions that are not supported: tf.decode_csv (stored source, "
        "line 8), tf.WholeFileReader (line 11), tf.variant (line 12). `torchtfutil inspect"
    )


def test_names_beyond_a_dead_end_are_only_suspected():
    header = "def helper(x):\n    return tf.read_file(x)\ndef dead():\n    tf.write_file()"
    expected = r"tf\.decode_csv, which.*may also need tf\.read_file \(stored source, line 5\)\. `"
    with pytest.raises(tfutil.Error, match=expected):
        load_source("a, b = tf.decode_csv(x)\nreturn helper(a)", header)


def test_a_trace_with_guesses_is_never_kept():
    net = load_source("tf.decode_csv(x) if kwargs.get('odd') else x")
    for _ in range(2):
        with pytest.raises(tfutil.Error, match="decode_csv"):
            net.run(ONES, odd=True)
    assert net.run(ONES)[0, 0] == 1


def test_scalars_of_a_forks_library_are_kept_in_their_places(tmp_path):
    body = "x * tf.get_variable('gain', [])"
    stored = {"epochs": np.float32(7), "gain": np.float32(2), "epochs_1": np.int64(9)}
    net = load_source(body, variables=stored.items())
    tfutil.save(net, tmp_path / "n")
    for each in (net, net.clone(), tfutil.load(tmp_path / "n")):
        assert {name: each.get_var(name) for name in each.vars} == stored
        assert list(each.vars) == list(stored)
        assert each.run(ONES)[0, 0] == 2
    net.reset_vars()
    assert net.get_var("epochs") == 0


@pytest.mark.parametrize(
    ("name", "shape"), [("gain_1", ()), ("gain2", ()), ("Conv/epochs", ()), ("epochs", (1,))]
)
def test_a_variable_that_may_belong_to_the_source_is_never_left_unused(name, shape):
    stored = [("gain", np.float32(2)), (name, np.zeros(shape, np.float32))]
    with pytest.raises(tfutil.Error, match=f"only in the file: {name}"):
        load_source("x * tf.get_variable('gain', [])", variables=stored)


def test_fractions_reduce_an_aspect_ratio():
    body = """
        ratio = fractions.Fraction(768, 1280)
        near = fractions.Fraction(0.333).limit_denominator(10)
        return x * [ratio.numerator, ratio.denominator, near.denominator]
    """
    assert load_source(body, "import fractions").run(ONES).tolist() == [[3, 5, 3]]
