"""Every input and output that a default or an error suggests loads, with TensorFlow's values."""

import ast
import contextlib
import io
import os
import random
import re

import numpy as np
import pytest
import torch
from graph_support import node, placeholder, text_graph
from PIL import Image
from real_tensorflow import v1 as tf
from support import assert_close

import torchtfutil as tfutil
from torchtfutil.base.arrays import STRING, dtype_name

ROUNDS = int(os.environ.get("TORCHTFUTIL_FUZZ_ROUNDS", 6))
SHAPE = [2, 3, 3]  # a batch of sequences, and also one picture
Image.fromarray(np.arange(18, dtype=np.uint8).reshape(SHAPE)).save(buffer := io.BytesIO(), "PNG")
PNG = buffer.getvalue()


def as_floats(pixels):
    return tf.reshape(tf.cast(pixels, tf.float32) / 20, SHAPE)


def text(*shape):
    return tf.placeholder(tf.string, shape)


def queued(dtype, shape):
    return tf.FIFOQueue(2, dtype, [shape]).dequeue()


def fed():
    return tf.placeholder(tf.float32, SHAPE)


def decoded_in_a_loop(texts):
    return as_floats(tf.map_fn(tf.image.decode_png, texts, tf.uint8))


def either_queue():
    source = lambda: queued(tf.float32, SHAPE)  # noqa: E731
    return tf.cond(tf.placeholder_with_default(False, [], "is_training"), source, source)


def dense(x):
    w = tf.Variable(lambda: tf.random.stateless_normal([3, 3], [1, 2]), use_resource=False)
    return lambda x=x: tf.einsum("...i,ij->...j", x, w)


def recurrent(x):
    layer = dense(x)
    steps, _ = tf.scan(lambda h, row: (tf.tanh(layer(row + h[0])), h[1] + row), x, (x[0], x[0]))
    return steps


def in_python(x):
    return tf.reshape(tf.py_func(np.negative, [x], tf.float32), x.shape)


def either(x, step):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.sigmoid(step(x)), lambda: tf.tanh(x))


def encoded_in_a_loop(x):
    texts = tf.map_fn(tf.image.encode_png, tf.cast(tf.abs(x) % 9, tf.uint8)[None], tf.string)
    return tf.identity(texts, "files")


def trained(x):
    loss = tf.reduce_mean(tf.squared_difference(x, fed()))
    tf.summary.scalar("loss", loss)
    with contextlib.suppress(ValueError):  # no gradient passes through Python
        tf.train.GradientDescentOptimizer(0.1).minimize(loss)


STARTS = [
    fed,
    lambda: queued(tf.float32, SHAPE),
    either_queue,
    lambda: as_floats(tf.image.decode_png(text())),
    lambda: as_floats(tf.image.decode_png(tf.read_file(queued(tf.string, [])))),
    lambda: decoded_in_a_loop(text(1)),
    lambda: decoded_in_a_loop(tf.read_file(text())[None]),
    lambda: as_floats(tf.map_fn(lambda x: tf.image.decode_png(tf.read_file(x)), text(1), tf.uint8)),
]
STEPS = [
    tf.tanh,
    recurrent,
    in_python,
    lambda x: x + fed(),
    lambda x: x + in_python(x),
    lambda x: either(x, dense(x)),
    lambda x: either(x, in_python),
    lambda x: tf.map_fn(lambda row: either(row, tf.square), x),
    lambda x: tf.map_fn(in_python, x),
]
ENDS = [tf.identity, trained, trained, encoded_in_a_loop, in_python]


@contextlib.contextmanager
def saved(folder, build, with_functions=False, with_shapes=True):
    """Yields a checker of the graph that `build` makes."""
    was_on = tf.control_flow_v2_enabled()
    (tf.enable_control_flow_v2 if with_functions else tf.disable_control_flow_v2)()
    try:
        with tf.Graph().as_default(), tf.Session() as session:
            build()
            session.run(tf.global_variables_initializer())
            path = (saver := tf.train.Saver()).save(session, str(folder / "model"))
            if not with_shapes:
                bare = session.graph.as_graph_def()
                tf.train.export_meta_graph(
                    f"{path}.meta", graph_def=bare, saver_def=saver.saver_def
                )
            yield Checker(session, path)
    finally:
        (tf.enable_control_flow_v2 if was_on else tf.disable_control_flow_v2)()


class Checker:
    def __init__(self, session, path):
        self.session, self.path, self.checked = session, path, []

    def load(self, **names):
        """It must load, and agree with TensorFlow."""
        net, graph = tfutil.load_graph(self.path, **names), self.session.graph
        self.checked.append(names)
        values = list(map(value_for, net.input_templates))
        outputs = net.run(*values, return_as_list=True)
        with contextlib.suppress(KeyError):  # TensorFlow has no names inside a function
            feeds, fetches = (
                [graph.get_tensor_by_name(name if ":" in name else f"{name}:0") for name in side]
                for side in (net.input_names, net.output_names)
            )
            expected = self.session.run(fetches, dict(zip(feeds, values, strict=True)))
            for y, wanted in zip(outputs, expected, strict=True):
                if wanted.dtype != object:
                    assert_close(y.reshape(wanted.shape), wanted)
        return net

    def follow(self, **names):
        """Loads with these names, or else with all that the error suggests. Gives that error."""
        try:
            tfutil.load_graph(self.path, **names)
        except tfutil.Error as error:
            message = str(error)
        else:
            self.load(**names)
            return ""
        count = len(self.checked)
        for inputs, outputs in re.findall(r"inputs=(\[.*?\]), outputs=(\[.*?\])", message):
            self.load(inputs=ast.literal_eval(inputs), outputs=ast.literal_eval(outputs))
        for output in listed(message, "Likely outputs:"):
            self.load(outputs=output)
            self.load(outputs=output, inputs=listed(message, "Likely inputs:"))
        if missing := listed(message, "also need"):
            self.load(**names | {"inputs": names["inputs"] + missing})
        assert len(self.checked) > count, message
        return message


def value_for(template):
    if template.dtype == STRING:
        return np.full(template.shape, PNG, object)
    is_batch = template.dtype == torch.uint8 and "map" in template.name  # of one picture
    shape = SHAPE[1:] if "strided_slice" in template.name else [1] * is_batch + SHAPE
    return np.random.RandomState(0).uniform(0, 3, shape).astype(dtype_name(template.dtype))


def listed(message, title):
    return re.findall(r"(\S+:\d+) \(", message.partition(title)[2].partition("\n")[0])


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_all_advice_on_a_random_graph_can_be_followed(tmp_path, seed):
    rng, last = random.Random(seed), []

    def build():
        x = dense(STARTS[(seed + 2) % len(STARTS)]())()
        for step in rng.choices(STEPS, k=2):
            x = step(x)
        last.append(x.name)
        rng.choice(ENDS)(x)

    with saved(tmp_path, build, seed % 3 == 2, seed % 5 < 3) as checker:
        checker.follow()
        checker.follow(inputs=[], outputs=last)
        operations = checker.session.graph.get_operations()
        enclosed = [op for op in operations if op.type in ("Tanh", "Sigmoid", "DecodePng")]
        if enclosed := [op.name for op in enclosed if "while" in op.name]:
            assert "is inside a" in checker.follow(outputs=rng.choice(enclosed))
            assert "is inside a" in checker.follow(inputs=rng.choice(enclosed), outputs=last)


@pytest.mark.parametrize("end", [tf.stop_gradient, trained])
@pytest.mark.parametrize(("has_head", "with_functions"), [(True, False), (False, True)])
def test_the_only_end_is_found_after_a_loop(tmp_path, end, has_head, with_functions):
    names = []

    def build():
        y = recurrent(fed())
        y = tf.sigmoid(dense(y)()) if has_head else y
        names.append((y if end is trained else end(y)).op.name)
        trained(y) if end is trained else None

    with saved(tmp_path, build, with_functions) as checker:
        net = checker.load()
    assert (net.input_names, net.output_names) == (["Placeholder"], names)


def test_a_loop_that_encodes_ends_in_its_strings(tmp_path):
    with saved(tmp_path, lambda: encoded_in_a_loop(dense(decoded_in_a_loop(text(1)))())) as checker:
        net = checker.load()
    assert (net.input_names, net.output_names) == (["Placeholder"], ["files"])


def test_a_tensor_array_is_refused_with_the_tensor_that_stacks_it(tmp_path):
    with saved(tmp_path, lambda: recurrent(fed())) as checker:
        message = checker.follow(outputs="scan/while/Exit_4")
    assert "is a tensor array" in message and "TensorArrayGatherV3:0" in message


def test_no_output_is_suggested_whose_variables_were_not_saved(tmp_path):
    with tf.Graph().as_default(), tf.Session() as session:
        fake = tf.tanh(dense(fed())(), "fake")
        saver = tf.train.Saver()
        trained(tf.sigmoid(dense(fake)(), "verdict"))
        session.run(tf.global_variables_initializer())
        message = Checker(session, saver.save(session, str(tmp_path / "model"))).follow()
    assert listed(message, "Likely outputs:") == ["fake:0"]


def test_both_ways_round_an_unsupported_op_are_named(tmp_path):
    steps = node("a", "Neg", "x"), node("b", "Unheard", "a"), node("y", "Abs", "b")
    with pytest.raises(tfutil.Error) as error:
        tfutil.load_graph(text_graph(tmp_path, placeholder("x", 3), *steps))
    assert str(error.value).split("\n  ")[1:] == [
        "inputs=['b:0'], outputs=['y:0']",
        "inputs=['x:0'], outputs=['a:0']",
    ]


def test_a_tensor_in_a_branch_can_be_named_unless_that_undoes_the_condition(tmp_path):
    steps = node("switch", "Switch", "x", "flag"), node("a", "Neg", "switch")
    steps += node("b", "Square", "switch:1"), node("c", "Add", "b", "switch:1")
    steps += (node("y", "Merge", "a", "c"),)
    path = text_graph(tmp_path, placeholder("x", 1), placeholder("flag", dtype="DT_BOOL"), *steps)
    assert tfutil.load_graph(path, outputs="b").run([3.0], True) == 9
    assert tfutil.load_graph(path, inputs=["x", "b", "flag"]).run([3.0], [5.0], True) == 8
    with pytest.raises(tfutil.Error, match=r"a:0 of .* is inside a branch.*The nearest that can"):
        tfutil.load_graph(path, inputs=["x", "a", "flag"])


def test_what_follows_a_switch_without_a_merge_is_in_no_branch(tmp_path):
    flag = placeholder("is_training", dtype="DT_BOOL")
    steps = node("switch", "Switch", "x", "is_training"), node("y", "Neg", "switch")
    net = tfutil.load_graph(text_graph(tmp_path, placeholder("x", 1), flag, *steps))
    assert net.run([2.0]) == -2
