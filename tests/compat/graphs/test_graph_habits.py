"""What the usual training scripts leave in a graph, and what `load_graph` makes of it."""

import numpy as np
import pytest
import torch
from graph_support import FORMS, constant, node, placeholder, text_graph, unpack
from real_tensorflow import v1 as tf
from support import assert_close, randn

import torchtfutil as tfutil

X, W = randn(4, 3), randn(3, 3, seed=1)


def exported(folder, build):
    """Saves what `build` makes, with variables that are references, as TensorFlow 1 has them."""
    with (
        tf.Graph().as_default(),
        tf.variable_scope("", use_resource=False),
        tf.Session() as session,
    ):
        build(lambda x: tf.matmul(x, tf.get_variable("w", initializer=W), name="product"))
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, str(folder / "model"))
    return folder


def source():
    return tf.placeholder("float32", [None, 3], "x")


def average(name="mean", shape=(3,)):
    return tf.get_variable(name, initializer=tf.zeros(shape), trainable=False)


@pytest.mark.parametrize(("name", "form"), [("dcgan", "frozen"), ("cyclegan", "meta")])
def test_moving_averages_are_no_outputs(tmp_path, name, form):
    folder, expected = unpack(tmp_path, name)
    assert_close(tfutil.load_graph(folder / FORMS[form]).run(expected["x"]), expected["inference"])


def test_checks_and_sizes_are_no_outputs(tmp_path):
    def build(layer):
        y = tf.check_numerics(layer(source()), "y")
        tf.Assert(tf.reduce_all(y < 99.0), [y * 3]).mark_used()
        y = tf.Print(y, [y * 4])
        tf.reshape(tf.tanh(y), tf.shape(y * 2), "last")

    net = tfutil.load_graph(exported(tmp_path, build))
    assert net.output_names == ["last"]
    assert_close(net.run(X), np.tanh(X @ W))


def test_the_unused_results_of_a_call_are_no_outputs(tmp_path):
    def build(layer):
        kept, _ = tf.function(lambda y: (-y, y * y), autograph=False)(layer(source()))
        tf.abs(kept, "last")

    assert tfutil.load_graph(exported(tmp_path, build)).output_names == ["last"]


@pytest.mark.parametrize("is_normed", [False, True])
def test_the_last_layer_is_the_output_only_if_the_loss_follows(tmp_path, is_normed):
    def build(layer):
        y = layer(x := source())
        y = y - tf.reduce_mean(y, 0) if is_normed else y
        tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_mean(tf.abs(y - x)))

    if is_normed:
        with pytest.raises(tfutil.Error, match="not clear"):
            tfutil.load_graph(exported(tmp_path, build))
    else:
        assert tfutil.load_graph(exported(tmp_path, build)).output_names == ["product"]


def test_a_batch_with_a_default_is_the_input_where_there_is_no_other(tmp_path):
    def build(layer):
        layer(tf.placeholder_with_default(tf.random_normal([2, 3]), [None, 3], "z"))

    assert_close(tfutil.load_graph(exported(tmp_path, build)).run(X), X @ W)


@pytest.mark.parametrize("name", ["test_phase", "not_training", "freeze_train"])
def test_the_opposite_of_a_training_flag_is_an_input(tmp_path, name):
    def build(layer):
        layer(source()) * tf.cast(tf.placeholder("bool", [], name), "float32")

    assert tfutil.load_graph(exported(tmp_path, build)).input_names == ["x", name]


@pytest.mark.parametrize("keyword", ["is_training", "phase"])
@pytest.mark.parametrize("is_collected", [False, True])
def test_updates_run_in_training_with_the_state_that_they_need(tmp_path, keyword, is_collected):
    def build(layer):
        y, mean = layer(source()), average()
        batch_mean, count = tf.reduce_mean(y, 0), tf.assign_add(average("count", ()), 1.0)
        update = tf.assign_sub(mean, (mean - batch_mean) / count, name="AssignMovingAvg")
        tf.add_to_collection("update_ops" if is_collected else "other", update)
        y - tf.where_v2(tf.placeholder("bool", [], "phase"), batch_mean, mean)

    net = tfutil.load_graph(exported(tmp_path, build))
    assert_close(net.run(X), X @ W)
    for batch, flag in ((X[:2], True), (X[2:], torch.tensor(True))):
        net.get_output_for(batch, **{keyword: flag})
    assert_close(net.run(X), X @ W - (X @ W).mean(0))


def test_a_variable_can_be_read_as_its_initialized_value(tmp_path):
    def build(layer):
        layer(source()) + (tf.get_variable("b", initializer=W[0]).initialized_value())

    assert_close(tfutil.load_graph(exported(tmp_path, build)).run(X), X @ W + W[0])


def test_frozen_state_and_embeddings_become_variables(tmp_path):
    axis = node("axis", "Const", dtype="type: DT_INT32", value="tensor { dtype: DT_INT32 }")
    parts = [placeholder("x", None, dtype="DT_INT32"), constant("table", [1, 2], 2), axis]
    parts += [node("embedding_lookup", "GatherV2", "table", "x", "axis"), constant("calls", [0])]
    parts += [constant("one", [1]), node("count", "AssignAdd", "calls", "one")]
    net = tfutil.load_graph(
        text_graph(tmp_path, *parts, node("y", "Mul", "embedding_lookup", "count"))
    )
    assert (list(net.vars), list(net.trainables)) == (["table", "calls"], ["table"])
    assert [net.run([1, 0]).tolist() for _ in range(2)] == [[2, 1], [4, 2]]


@pytest.mark.parametrize("is_negated", [False, True])
def test_the_frozen_statistics_of_an_unfused_norm_are_not_trained(tmp_path, is_negated):
    with tf.Graph().as_default() as graph:
        mean, variance, offset, scale = (
            tf.identity(tf.constant(abs(W[0]), name=name), f"{name}/ReadVariableOp")
            for name in "abcd"
        )
        if is_negated:  # as Keras 3 has it
            factor = tf.rsqrt(variance + 0.1) * scale
            source() * factor + (-mean * factor + offset)
        else:
            tf.nn.batch_normalization(source(), mean, variance, offset, scale, 0.1)
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    net = tfutil.load_graph(tmp_path / "graph.pb")
    assert (list(net.vars), list(net.trainables)) == (list("abcd"), list("cd"))


def test_arithmetic_on_sizes_is_no_layer(tmp_path):
    def build(layer):
        y = layer(source())
        tf.reshape(y, tf.shape(y) * [1, 1], "last")

    layers = tfutil.load_graph(exported(tmp_path, build)).list_layers()
    assert [each.name for each in layers] == ["x", "product", "last"]
