"""Shared parameters act as a function's own, and a call that does not fit blames the source."""

import inspect

import pytest
from support import load_source

import torchtfutil as tfutil
from torchtfutil.compat.ops.neural import slim_norms
from torchtfutil.compat.ops.registry import ending_in


@ending_in(lambda a=1, b=2, c=3: (a, b, c))
def example(x, a=1, between=0, *, options):
    return x, a, between, options


def test_the_shared_parameters_follow_the_own_ones():
    assert str(inspect.signature(example)) == "(x, a=1, between=0, b=2, c=3)"
    assert example(9) == (9, 1, 0, (1, 2, 3))
    assert example(9, 8, 7, 6) == (9, 8, 7, (8, 6, 3))
    assert example(c=5, a=4, x=9) == (9, 4, 0, (4, 2, 5))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("upsample_2d(x, colour=1)", r"upsample_2d\(\) got an unexpected keyword argument"),
        ("tf.contrib.slim.fully_connected(x, 2, options=1)", "unexpected keyword argument"),
        ("tf.assert_rank(x, 2, None, None, None, None, None)", "too many positional"),
        ("tf.contrib.slim.batch_norm(x, colour=1)", r"batch_norm\(\) got an unexpected keyword"),
        ("tf.layers.dense(x)", "missing 1 required"),
        ("tf.layers.dense(x, 2, colour=1)", "unexpected keyword"),
        ("tf.layers.max_pooling1d(x, colour=1)", "unexpected keyword"),
        ("tf.layers.batch_normalization(x, colour=1)", "unexpected keyword"),
        ("tf.keras.layers.Conv2DTranspose(2, 3, colour=1)", "unexpected keyword"),
        ("tf.keras.layers.DepthwiseConv2D(3, colour=1)", "unexpected keyword"),
        ("tf.get_local_variable('v', [], colour=1)", "unexpected keyword"),
        ("tf.contrib.slim.model_variable('v', [], colour=1)", "unexpected keyword"),
        ("tflib.absolute_variable_scope('a', colour=1)", "unexpected keyword"),
        ("tf.contrib.slim.repeat(x, 2, tf.tanh)", "unexpected keyword"),
        ("tf.make_template('t', lambda: 0)(x)", "takes 0 positional"),
    ],
)
def test_a_wrong_call_is_blamed_on_the_source(body, message):
    with pytest.raises(tfutil.Error, match=f"cannot be built.*{message}"):
        load_source(body)


@pytest.mark.parametrize(
    "body",
    [
        "tf.cond(x[0, 0] > 0, f, f)",
        "tf.case([], f)",
        "tf.contrib.framework.smart_cond(True, f, f)",
        "tf.while_loop(f, lambda x: x, [x])",
        "tf.while_loop(lambda x: True, f, [x])",
        "tf.map_fn(f, x)",
        "tf.vectorized_map(f, x)",
        "tf.scan(f, x)",
        "tf.foldl(f, x)",
        "tf.custom_gradient(f)(x)",
        "tf.nest.map_structure(f, x)",
        "tf.get_variable('v', [], custom_getter=f)",
        "tf.layers.dense(x, 2, f)",
        "tf.contrib.slim.fully_connected(x, 2, f)",
        "tf.contrib.slim.fully_connected(x, 2, normalizer_fn=f)",
    ],
)
def test_a_callback_that_does_not_fit_is_blamed_on_the_source(body):
    with pytest.raises(tfutil.Error, match=r"cannot be built: TypeError: f\(\)"):
        load_source(body, "def f(a, b, c): pass")


def test_an_accident_behind_a_wrapper_is_still_ours(monkeypatch):
    monkeypatch.setattr(slim_norms, "standardized", None)
    with pytest.raises(tfutil.Error, match="bug in torchtfutil"):
        load_source("tf.contrib.slim.layer_norm(x)")


@pytest.mark.parametrize(
    "function",
    [
        "tf.image.resize_bilinear",
        "tf.image.resize_nearest_neighbor",
        "tf.image.resize_bicubic",
        "tf.global_variables",
        "tf.trainable_variables",
        "tf.nn.conv2d_transpose",
        "tf.nn.conv3d_transpose",
        "tf.igamma",
        "tf.random_normal",
        "tflib.is_tf_expression",
    ],
)
def test_source_can_read_the_name_of_a_function(function):
    body = f"tf.identity(x, tf.contrib.slim.add_arg_scope({function}).__name__)"
    assert load_source(body).output_names == [function.rpartition(".")[2]]


@pytest.mark.parametrize("attribute", ["__signature__", "__closure__", "func", "keywords"])
@pytest.mark.parametrize("function", ["image.resize_bilinear", "random_normal"])
def test_source_cannot_reach_behind_a_wrapper(function, attribute):
    with pytest.raises(tfutil.Error, match=attribute):
        load_source(f"tf.{function}.{attribute}")


def test_the_result_of_igamma_has_tensorflows_name():
    net = load_source("tf.igamma(x, x), tf.add(x, x)")
    assert net.output_names == ["Igamma", "Add"]
