"""Old, damaged and hostile graphs, written by hand."""

import contextlib
import random
import warnings

import numpy as np
import pytest
from graph_support import constant, dims, node, placeholder, text_graph, unpack
from support import FIXTURES, assert_close, randn

import torchtfutil as tfutil

X = placeholder("x", None, 3)


def test_an_old_producers_empty_shape_is_unknown_and_its_attributes_may_be_absent(tmp_path):
    attrs = {"strides": "list { i: [1, 1, 1, 1] }", "padding": 's: "VALID"'}
    nodes = placeholder("x"), constant("w", [2], 2, 2, 1, 1), node("y", "Conv2D", "x", "w", **attrs)
    net = tfutil.load_graph(text_graph(tmp_path, *nodes, producer=21))
    assert net.input_shape == [None, None, None, 1]
    assert net.run(np.ones([1, 2, 3, 1])).tolist() == [[[[8], [8]]]]
    with pytest.raises(tfutil.Error, match=r"y \(Conv2D of float32 \(\)"):
        tfutil.load_graph(text_graph(tmp_path, *nodes, producer=22))


def test_the_batch_norm_of_the_first_graphs(tmp_path):
    values = [constant(name, [value], 3) for name, value in zip("mvbg", (1, 3, 5, 7), strict=True)]
    attrs = {"variance_epsilon": "f: 1", "scale_after_normalization": "b: false"}
    norm = node("y", "BatchNormWithGlobalNormalization", *"xmvbg", **attrs)
    net = tfutil.load_graph(text_graph(tmp_path, X, *values, norm))
    assert (list(net.vars), list(net.trainables)) == (list("mvbg"), list("bg"))
    assert_close(net.run(randn(2, 3)), (randn(2, 3) - 1) / 2 + 5)


def test_a_saved_model_in_text_form(tmp_path):
    ends = 'inputs { key: "a" value { name: "x:0" } } outputs { key: "b" value { name: "y:0" } }'
    graphs = (
        f'meta_graphs {{ meta_info_def {{ tags: "{tag}" }} '
        f"graph_def {{ {X} {node('y', op, 'x')} }} "
        f'signature_def {{ key: "any" value {{ {ends} }} }} }}'
        for tag, op in (("train", "Abs"), ("serve", "Neg"))
    )
    (tmp_path / "saved_model.pbtxt").write_text("# A comment\n" + "".join(graphs))
    net = tfutil.load_graph(tmp_path)
    assert net.input_names + net.output_names == ["a", "b"]
    assert net.run([[1, 2, -3]]).tolist() == [[-1, -2, 3]]


def test_a_deep_graph_needs_no_recursion(tmp_path):
    chain = [node(f"n{n + 1}", "Neg", f"n{n}") for n in range(1201)]
    net = tfutil.load_graph(text_graph(tmp_path, placeholder("n0", 1), *chain))
    assert net.use_passes(False).run([2]) == -2


def test_unsupported_ops_are_listed_at_once_and_can_be_cut_away(tmp_path):
    steps = zip("abcde", ["PyFunc", "Odd", "Odd", "ReadFile", "Neg"], "xabcd", strict=True)
    path = text_graph(tmp_path, X, *(node(*each) for each in steps), node("f", "WriteFile", "e"))
    with pytest.raises(tfutil.Error, match=r"3 ops .*PyFunc \(a\); Odd \(b, c\); ReadFile \(d\)"):
        tfutil.load_graph(path, outputs="e")
    assert tfutil.load_graph(path, inputs="d", outputs="e").run([1.0]) == -1


FUNCTION = """library { function { signature { name: "F" input_arg { name: "a" type: DT_FLOAT }
    output_arg { name: "b" type: DT_FLOAT } } ret { key: "b" value: "c:b:0" }
    node_def { name: "c" op: "F" input: "a" } %s } }"""
HUGE = f"tensor {{ dtype: DT_INT32 tensor_shape {{ {dims(2)} }} int_val: 1000000 }}"


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("y", "Neg", "z")], "needs 'z', which is not there"),
        ([node("y", "Neg", "x"), node("y", "Abs", "x")], "two nodes are called 'y'"),
        ([node("y", "Add", "x", "z"), node("z", "Neg", "y")], "depends on itself"),
        ([node("y", "Neg", "x:3")], "no tensor x:3"),
        ([node("z", "Neg", "x"), node("y", "Neg", "z:3")], "has no output 3"),
        ([node("y", "Add", "x")], r"y \(Add of float32 \(\?, 3\)\) fails"),
        ([node("y", "MirrorPad", "x", "x")], "attribute mode is missing"),
        ([node("y", "VariableShape", "x", "x")], "cannot take 2 inputs"),
        ([node("y", "Multinomial", "x", "x", "x")], "cannot take 3 inputs"),
        ([node("y", "Merge", "x", "x")], "not the two branches"),
        ([node("y", "Switch")], "has only 0 inputs"),
        ([node("y", "Const")], "has no value"),
        ([constant("y", [1, 2, 3], 2)], "has 3 values"),
        ([constant("y", [1], 10**6, 10**6)], "limits.source_bytes, which you can raise.$"),
        ([node("n", "Const", value=HUGE), node("y", "Tile", "x", "n")], "limits.tensor_bytes"),
        ([node("y", "PartitionedCall", "x", f='func { name: "F" }')], "function .* is missing"),
        ([node("y", "F", "x"), FUNCTION % ""], "F calls itself"),
        ([node("y", "F", "x"), FUNCTION % 'node_def { name: "d" op: "F" input: "a" }'], "limits"),
        ([placeholder("s", dtype="DT_VARIANT"), node("y", "Neg", "s")], "has the type"),
        (["node { name: "], "text form that is cut off"),
    ],
)
def test_faults_have_clear_errors(tmp_path, monkeypatch, nodes, message):
    monkeypatch.setattr(tfutil.limits, "unpickled_objects", 4000)
    with pytest.raises(tfutil.Error, match=message):
        tfutil.load_graph(text_graph(tmp_path, X, *nodes), outputs="y")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "outptu"}, "no tensor 'outptu'. Did you mean 'output'"),
        ({"outputs": []}, "outputs is empty"),
        ({"outputs": 3}, "must be a list"),
        ({"inputs": [None]}, "are names of tensors"),
        ({"inputs": ["x"]}, r"also need z:0 \(float32 \[3\]\)"),
        ({"inputs": ["x", "z", "x:0"]}, "twice"),
        ({"inputs": {"x": "wide", "z": None}}, "must be a list of sizes"),
        ({"inputs": {"x": [2, 4], "z": None}}, "cannot be broadcast"),
    ],
)
def test_wrong_names_and_shapes(tmp_path, options, message):
    path = text_graph(tmp_path, X, placeholder("z", 3), node("output", "Add", "x", "z"))
    with pytest.raises(tfutil.Error, match=message):
        tfutil.load_graph(path, **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<html>Sign in</html>", "is a web page"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ((FIXTURES / "critic.pkl").read_bytes(), "Open it with torchtfutil.load"),
        (b"\n\x20\n\x01x\x12\x03Ne", "cut off or damaged"),
        (None, "No such file"),
    ],
    ids=range(6),
)
def test_other_files_are_told_apart(tmp_path, content, message):
    if content is not None:
        (tmp_path / "model.pb").write_bytes(content)
    with pytest.raises(tfutil.Error, match=message):
        tfutil.load_graph(tmp_path / "model.pb")


def test_encodings_of_a_text_graph(tmp_path):
    path = text_graph(tmp_path, X, node("output", "Neg", "x"))
    text, names = f"# modèle\r\n{path.read_text()}", tfutil.load_graph(path).output_names
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert tfutil.load_graph(path).output_names == names
    path.write_bytes(text.encode("cp1252"))
    with pytest.raises(tfutil.Error, match=r"encoding is not UTF-8.*Save it as UTF-8"):
        tfutil.load_graph(path)


def test_changed_bytes_give_a_network_or_an_error(tmp_path):
    folder, expected = unpack(tmp_path, "pix2pix")
    original, draw, loaded = (folder / "frozen.pb").read_bytes(), random.Random(0), 0
    for _ in range(40):
        data = bytearray(original)
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(7)
        (folder / "frozen.pb").write_bytes(data)
        with contextlib.suppress(tfutil.Error), warnings.catch_warnings(action="ignore"):
            tfutil.load_graph(folder / "frozen.pb").use_passes(False).run(expected["x"])
            loaded += 1
    assert 0 < loaded < 40
