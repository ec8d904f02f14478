"""`inspect`, `convert`, `apply` and `verify` on graphs, and the last two on pickles."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from graph_support import FORMS, constant, node, placeholder, text_graph, unpack
from PIL import Image
from support import FIXTURES, assert_close, legacy_pickle, op_source, randn

import torchtfutil as tfutil
from torchtfutil.compat.graphs import extract  # noqa: F401  (fills the table)
from torchtfutil.compat.ops import MEMBERS
from torchtfutil.compat.ops.registry import CONVERTERS
from torchtfutil.compat.runtime import plans

PIXELS = np.random.RandomState(0).randint(256, size=[12, 16, 3]).astype(np.uint8)


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "in").mkdir()
    Image.fromarray(PIXELS).save(tmp_path / "in" / "a.b.png")
    return tmp_path / "in" / "a.b.png"


def picture(path):
    with Image.open(path) as image:
        return np.asarray(image)


def test_inspect_shows_layers_or_else_variables_and_candidates(tmp_path, command):
    folder, expected = unpack(tmp_path, "dcgan")
    assert "generator/conv2d_transpose_1" in command("inspect", folder / "saved_model")
    unclear = command("inspect", folder / FORMS["meta"])
    assert "discriminator/dense/kernel" in unclear and "Likely outputs: generator/Tanh" in unclear
    options = ["--input", "z=5,6", "--output", "fake", "--json"]
    (shown,) = json.loads(command("inspect", folder / "checkpoint", *options))["networks"]
    assert shown["outputs"] == [{"name": "fake", "shape": [5, 8, 8, 3], "dtype": "float32"}]
    assert shown["parameters"] == expected["training/gradient"].size - expected["x"].size
    command("inspect", folder / "frozen.pb", "--input", "z=a", error="Write a shape as in")


def test_convert_writes_a_network_or_its_variables(tmp_path, command):
    folder, expected = unpack(tmp_path, "dcgan")
    command("convert", folder / FORMS["meta"], tmp_path / "g.safetensors", "--output", "fake")
    net = tfutil.load(tmp_path / "g.safetensors")
    assert_close(net.run(expected["x"]), expected["inference"])
    command("convert", folder / "frozen.pb", tmp_path / "g.npz")
    with np.load(tmp_path / "g.npz") as arrays:
        assert set(arrays) == set(net.vars)
        assert all(np.array_equal(arrays[name], net.get_var(name)) for name in net.vars)


def test_apply_takes_arrays_as_they_are_and_images_in_a_range(tmp_path, command, photo):
    folder, expected = unpack(tmp_path, "cyclegan")
    np.save(photo.parent / "x.npy", expected["x"])
    printed = command("apply", folder / "frozen.pb", photo.parent, "--out", tmp_path / "out")
    assert "black and white as -1 and 1" in printed
    assert_close(np.load(tmp_path / "out" / "x.npy"), expected["inference"])
    y = tfutil.load_graph(folder / "frozen.pb").run(PIXELS[None] / 127.5 - 1)[0]
    assert np.abs(picture(tmp_path / "out" / "a.b.png") - (y + 1) * 127.5).max() < 0.501


def test_apply_fills_a_fixed_batch_and_resizes_only_when_asked(tmp_path, command, photo):
    args = ["apply", unpack(tmp_path, "pix2pix")[0] / "saved_model", photo, "--out", tmp_path / "o"]
    command(*args, error="is 16x12, but the network takes 12x12")
    command(*args, "--resize")
    assert picture(tmp_path / "o" / "a.b.png").shape == (12, 12, 3)


def test_apply_with_several_inputs_and_outputs(tmp_path, command, photo):
    inputs = [placeholder(name, None, None, 3) for name in "ab"]
    steps = node("sum", "Add", "a", "b"), node("mean", "Mul", "sum", "k"), node("up", "Abs", "b")
    path = text_graph(tmp_path, *inputs, placeholder("k"), *steps)
    Image.fromarray(PIXELS // 2).save(dark := photo.with_name("dark.png"))
    args = ["apply", path, photo, dark, "--out", tmp_path / "out", "--range", "0,255"]
    command(*args, error="also needs k")
    command(*args, "--set", "q=1", error="no input or argument 'q'")
    command(*args, photo, "--set", "k=1", error="takes 2 files at a time")
    command(*args, "--set", "k=0.5")
    assert np.abs(picture(tmp_path / "out" / "a.b.mean.png") - 0.75 * PIXELS).max() <= 0.75
    assert np.array_equal(picture(tmp_path / "out" / "a.b.up.png"), PIXELS // 2)
    command(*args, "--set", "k=9", error="far outside 0 to 255")  # the tests raise warnings
    command(*args, "--set", "k=9", "--out-range", "0,4590")
    assert np.abs(picture(tmp_path / "out" / "a.b.mean.png") - 0.75 * PIXELS).max() <= 0.75


def test_apply_runs_a_pickle_and_keeps_its_inputs(tmp_path, command, photo):
    source = op_source("-x", x=(1, 3, 12, 16))
    (path := tmp_path / "net.pkl").write_bytes(legacy_pickle(source).getvalue())
    command("apply", path, photo, "--out", tmp_path / "out")
    assert np.array_equal(picture(tmp_path / "out" / "a.b.png"), 255 - PIXELS)
    command("apply", path, photo, "--out", photo.parent, error="holds inputs")
    command("apply", path, photo, photo, "--out", tmp_path / "out", error="overwrite each other")
    command("apply", path, path, "--out", tmp_path / "out", error="it is no image")
    command("apply", path, photo, "--out", tmp_path / "out", "--range", "1", error="is no range")


def test_verify_passes_a_graph_with_dropout_in_training(tmp_path, command):
    path = unpack(tmp_path, "pix2pix")[0] / "saved_model"
    printed = command("verify", path, "--set", "is_training=true", "--set", "rate=0.5")
    assert "out: largest difference" in printed and "Matches TensorFlow" in printed


def test_verify_passes_a_graph_with_channels_first(tmp_path, command):
    first = {"data_format": 's: "NCHW"', "padding": 's: "SAME"'}
    window = "list { i: [1, 1, 2, 3] }"
    nodes = [
        constant("w", randn(12).tolist(), 2, 1, 3, 2),
        node("conv", "Conv2D", "x", "w", strides=window, **first),
        node("y", "AvgPool", "conv", ksize=window, strides=window, **first),
    ]
    assert "Matches" in command(
        "verify", text_graph(tmp_path, placeholder("x", 1, 3, 9, 8), *nodes)
    )


def test_verify_locates_an_error_planted_in_a_graphs_op(tmp_path, command, monkeypatch):
    right = CONVERTERS["Conv2DBackpropInput"]

    def mirrored(sizes, w, x, **attrs):
        return right.function(sizes, w[::-1], x, **attrs)

    monkeypatch.setitem(CONVERTERS, "Conv2DBackpropInput", replace(right, function=mirrored))
    place = "is generator/conv2d_transpose, at generator/conv2d_transpose/conv2d_transpose, by"
    command("verify", unpack(tmp_path, "pix2pix")[0] / "frozen.pb", "--batch", 3, error=place)


def test_verify_tells_an_error_in_the_passes(tmp_path, command, monkeypatch):
    def spoil(graph, mode, portable):
        graph.find_nodes(op="call_function", target=torch.tanh)[0].target = torch.sigmoid

    monkeypatch.setattr(plans, "restructure", spoil)
    path = text_graph(tmp_path, placeholder("x", None, 3), node("y", "Tanh", "x"))
    command("verify", path, error="use_passes(False)")


def test_stored_source_reaches_tensorflow_only_with_trust(tmp_path, command):
    command("verify", FIXTURES / "styled.pkl", error="add --trust")
    assert "Matches TensorFlow" in command("verify", FIXTURES / "styled.pkl", "--trust")


def test_verify_passes_a_transposed_convolution_with_channels_first(tmp_path, command):
    sizes = "tensor { dtype: DT_INT32 tensor_shape { dim { size: 4 } } int_val: [1, 3, 8, 9] }"
    options = {"data_format": 's: "NCHW"', "padding": 's: "SAME"'}
    options["strides"] = "list { i: [1, 1, 2, 3] }"
    nodes = [
        node("sizes", "Const", dtype="type: DT_INT32", value=sizes),
        constant("w", randn(18).tolist(), 3, 1, 3, 2),
        node("y", "Conv2DBackpropInput", "sizes", "w", "x", **options),
    ]
    path = text_graph(tmp_path, placeholder("x", 1, 2, 4, 3), *nodes)
    assert "Matches TensorFlow" in command("verify", path)


def test_verify_gives_tensorflow_the_modules_beside_the_source(tmp_path, command):
    (package := tmp_path / "blocks").mkdir()
    (package / "__init__.py").touch()
    (package / "gains.py").write_text("GAIN = 3\n")
    (package / "layers.py").write_text("from .gains import GAIN\nscaled = lambda x: GAIN * x\n")
    header = "import blocks.layers, math, not_installed.anywhere, tensorflow.contrib.slim as slim"
    source = op_source("blocks.layers.scaled(x) * math.pi", header, x=(1, 3))
    (path := tmp_path / "net.pkl").write_bytes(legacy_pickle(source).getvalue())
    assert "Matches TensorFlow" in command("verify", path, "--trust", "--source-path", tmp_path)


@pytest.mark.filterwarnings("ignore::torchtfutil.NetworkWarning")
def test_verify_gives_tensorflow_the_same_answers_about_an_absent_module(tmp_path, command):
    header = "import config\ntry:\n    from extras import SHIFT\nexcept ImportError:\n    SHIFT = 1"
    source = op_source("x * getattr(config, 'gain', 2) + SHIFT", header, x=(1, 3))
    (path := tmp_path / "net.pkl").write_bytes(legacy_pickle(source).getvalue())
    assert "Matches TensorFlow" in command("verify", path, "--trust")


def test_verify_says_when_tensorflow_cannot_run_the_source(tmp_path, command):
    source = op_source("tf.contrib.layers.flatten(x)", x=(1, 3))
    (path := tmp_path / "net.pkl").write_bytes(legacy_pickle(source).getvalue())
    command("verify", path, "--trust", error="The installed TensorFlow cannot run N")


@pytest.mark.parametrize("spoil", [lambda x: x * np.nan, lambda x: x[:1]])
def test_verify_fails_on_a_nan_or_another_shape(tmp_path, command, monkeypatch, spoil):
    source = op_source("tf.nn.elu(x)", x=(1, 3))
    (path := tmp_path / "net.pkl").write_bytes(legacy_pickle(source).getvalue())
    monkeypatch.setitem(MEMBERS, "tensorflow.nn.elu", spoil)
    command("verify", path, "--trust", "--tolerance", 1e30, error="departs from TensorFlow")


def test_verify_locates_an_error_planted_in_a_pickles_op(tmp_path, command, monkeypatch):
    body = """
        for name, function in (("A", tf.sin), ("B", tf.nn.elu), ("C", tf.tanh)):
            with tf.variable_scope(name):
                x = tf.cond(tf.size(x) > 0, lambda: function(x + tf.random_normal([3])), lambda: x)
        return x"""
    (path := tmp_path / "net.pkl").write_bytes(legacy_pickle(op_source(body, x=(1, 3))).getvalue())
    assert "Matches TensorFlow" in command("verify", path, "--trust")
    monkeypatch.setitem(MEMBERS, "tensorflow.nn.elu", MEMBERS["tensorflow.nn.relu"])
    command("verify", path, "--trust", error="The first layer that departs is B")


@pytest.mark.parametrize(
    ("op", "span", "level"), [("Sigmoid", "-1,1", 69), ("Tanh", "0,255", 128), ("Tanh", "0,1", 0)]
)
def test_apply_keeps_to_the_range_that_the_last_op_can_reach(tmp_path, command, op, span, level):
    path = text_graph(tmp_path, placeholder("x", None, None, None, 3), node("y", op, "x"))
    Image.new("RGB", (2, 2)).save(tmp_path / "black.png")
    command("apply", path, tmp_path / "black.png", "--out", tmp_path / "out", f"--range={span}")
    with Image.open(tmp_path / "out" / "black.png") as image:
        assert image.getpixel((0, 0)) == (level,) * 3
