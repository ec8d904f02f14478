"""`save`, `load` and `restore`."""

import io
import json
import math
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FIXTURES, assert_matches, assert_same_variables, fixture_arrays, randn
from torch_networks import Classifier, nested

import torchtfutil as tfutil
from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.storage import json_values

SHAPES = {"input_shapes": [[None, 3]]}
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
trees = st.recursive(
    leaves, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(leaves, x), max_leaves=10
)


def through_json(value):
    text = json.dumps(json_values.encode(value, "value", lambda _: None), allow_nan=False)
    return json_values.Decoder({}).decode(json.loads(text))


@given(trees)
def test_plain_values_keep_their_types(value):
    assert repr(through_json(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        *(np.float64(0.1), np.float32(math.inf), np.int8(-3), np.bool_(True), np.str_("1")),
        *(np.arange(6, dtype=np.int16).reshape(2, 3).T, np.zeros([0, 2]), np.array(1.5)),
        *(np.float16, np.dtype("uint8"), torch.bfloat16, float, 1j, range(1, 9, 2), slice(2), {1}),
        *(
            bytearray(b"a"),
            frozenset([2]),
            np.array([[1, None], ["a", {}]], object),
            np.array({1: 2}),
        ),
        *(tfutil.EasyDict(tuple=1), OrderedDict(b=1, a=2), dtypes.float16),
        *(shapes.Dimension(None), shapes.TensorShape([None, 3])),
    ],
    ids=repr,
)
def test_other_values_keep_their_types(value):
    assert (type(through_json(value)), repr(through_json(value))) == (type(value), repr(value))


def test_structure_and_sharing_survive(styled, critic, tmp_path):
    styled.set_var("centre", [np.nan, -0.0, np.inf, 1e-45])
    path = tmp_path / "new földer" / "any name"
    tfutil.save({"G": styled, 7: (critic, [styled, styled.components.mapping]), "n": 1.5}, path)
    for got in (tfutil.load(path), tfutil.load(io.BytesIO(path.read_bytes()))):
        assert list(got) == ["G", 7, "n"]
        assert (type(got[7]), got[7][1]) == (tuple, [got["G"], got["G"].components.mapping])
        assert_same_variables(got["G"], styled)


def test_format_version_1_still_opens():
    got = tfutil.load(FIXTURES / "format_v1.safetensors", trust=True)
    assert_matches(got["styled"], fixture_arrays("styled"))
    assert got["note"] == ("text", 1, np.float32(0.5))
    assert got["torch"].get_var("head.bias").tolist() == [7, 7]


@pytest.mark.parametrize(
    "func", [Classifier, nested, Classifier()], ids=["class", "function", "instance"]
)
def test_torch_builders_need_trust_or_restore(func, tmp_path):
    net, other = (tfutil.Network("N", func, **SHAPES).clone() for _ in range(2))
    net.reset_vars()
    tfutil.save(net, tmp_path / "net")
    with pytest.raises(tfutil.Error, match=r"restore\(net, path\)"):
        tfutil.load(tmp_path / "net")
    assert tfutil.restore(other, tmp_path / "net").copied == list(net.vars)
    assert_same_variables(other, net)
    if not isinstance(func, Classifier):
        loaded = tfutil.load(tmp_path / "net", trust=True)
        np.testing.assert_array_equal(loaded.run(randn(2, 3)), net.run(randn(2, 3)))


def test_bfloat16_variables(tmp_path):
    net = tfutil.Network("N", Classifier().bfloat16(), **SHAPES)
    module = Classifier().bfloat16()
    tfutil.save(net, tmp_path / "net")
    tfutil.restore(module, tmp_path / "net")
    assert torch.equal(module.hidden.weight, net.vars["hidden.weight"])
    assert net.run(randn(2, 3)).dtype.name == "bfloat16"


def test_restore_picks_one_of_several(growing, critic, tmp_path):
    tfutil.save([critic, growing], tmp_path / "both")
    target = growing.clone()
    target.reset_vars()
    with pytest.raises(tfutil.Error, match=r"several networks called 'N'.*network="):
        tfutil.restore(target, tmp_path / "both")
    with pytest.raises(tfutil.Error, match="only in N: lod"):
        tfutil.restore(target, tmp_path / "both", network=0)
    tfutil.restore(target, tmp_path / "both", network=1)
    assert_same_variables(target, growing)


def test_a_failed_save_keeps_the_old_file(critic, tmp_path, monkeypatch):
    def disk_full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "net").write_text("old")
    with pytest.raises(tfutil.Error, match=r"networks\[1\], which is a object"):
        tfutil.save([critic, object()], tmp_path / "net")
    monkeypatch.setattr(safetensors.torch, "save_file", disk_full)
    with pytest.raises(tfutil.Error, match="No space left"):
        tfutil.save(critic, tmp_path / "net")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_network_can_replace_the_file_that_it_came_from(critic, tmp_path):
    tfutil.save(critic, tmp_path / "net")
    loaded = tfutil.load(tmp_path / "net")
    tfutil.save(loaded, tmp_path / "net")
    assert_same_variables(loaded, critic)
    (tmp_path / "plain").touch()
    assert (tmp_path / "net").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_bad_arguments(tmp_path):
    for path, options, message in [
        (tmp_path / "absent", {}, "No such file"),
        (tmp_path, {}, "Cannot read"),
        (io.StringIO(), {}, "'rb'"),
        (FIXTURES / "critic.pkl", {"device": "cuda:99"}, "cuda:99"),
        (FIXTURES / "critic.pkl", {"source_path": tmp_path / "absent"}, "source_path"),
    ]:
        with pytest.raises(tfutil.Error, match=message):
            tfutil.load(path, **options)


def test_a_class_among_the_arguments_is_saved_by_name(tmp_path):
    net = tfutil.Network("N", "torch_networks.stack", activation=torch.nn.Tanh, **SHAPES)
    tfutil.save(net, tmp_path / "net")
    with pytest.raises(tfutil.Error, match="importing that runs code"):
        tfutil.load(tmp_path / "net")
    assert tfutil.load(tmp_path / "net", trust=True).static_kwargs == {"activation": torch.nn.Tanh}
