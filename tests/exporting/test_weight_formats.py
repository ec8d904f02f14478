"""rosinality and tf-pickle."""

import pickletools

import numpy as np
import pytest
import torch
from support import assert_same_variables, fixture_network, legacy_pickle, op_source

import torchtfutil as tfutil


def generator(**kwargs):
    return tfutil.Network("G", "skip_styled.generator", **kwargs)


def test_the_rosinality_layout(tmp_path, capsys):
    g, d = generator(mapping_lrmul=1.0), tfutil.Network("D", "skip_styled.discriminator")
    averaged = g.clone("Gs")
    averaged.set_var("S/4x4/Conv/noise_strength", 7)
    tfutil.export((g, d, averaged), tmp_path / "model.pt")
    printed = capsys.readouterr().out
    assert "g_ema: Generator(size=8, style_dim=6, n_mlp=1, channel_multiplier=2)" in printed
    assert "d: Discriminator(size=8, channel_multiplier=2)" in printed
    stored = torch.load(tmp_path / "model.pt", weights_only=True)
    assert stored.keys() == {"g_ema", "g", "d", "latent_avg"}
    assert torch.equal(stored["latent_avg"], g.vars["dlatent_avg"])
    assert stored["g_ema"]["conv1.noise.weight"].tolist() == [7]
    assert stored["g"]["conv1.noise.weight"].tolist() == [g.get_var("S/4x4/Conv/noise_strength")]
    assert (
        stored["g"]["convs.0.conv.weight"][0, 5, 9, 0, 1]
        == g.vars["S/8x8/Conv0_up/weight"][2, 1, 9, 5]
    )
    assert torch.allclose(stored["g"]["style.1.bias"], 100 * g.vars["M/Dense0/bias"])
    assert stored["d"]["convs.1.skip.0.kernel"][1, 1] == 9 / 64


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: generator(width=8), r"const is \[1, 8, 4, 4\], where the layout fixes \[1, 512"),
        (lambda: generator(slope=0.1), "variables fit, but the results differ"),
        (lambda: fixture_network("growing"), "lacks the components"),
        (lambda: fixture_network("critic"), "holds a generator"),
    ],
)
def test_what_rosinality_cannot_express_is_refused(make, reason, tmp_path):
    with pytest.raises(tfutil.Error, match=reason):
        tfutil.export(make(), tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())


def named_in(path):
    return {arg for op, arg, _ in pickletools.genops(path.read_bytes()) if "GLOBAL" in op.name}


NUMPY_1 = {"numpy.core.multiarray _reconstruct", "numpy ndarray", "numpy dtype"}
NUMPY_1 |= {"numpy.core.multiarray scalar"}


@pytest.mark.parametrize(
    ("name", "library"), [("growing", "tfutil"), ("styled_v5", "dnnlib.tflib.network")]
)
def test_a_pickle_names_only_what_the_old_libraries_have(name, library, tmp_path):
    net, path = fixture_network(name), tmp_path / "back.pkl"
    with torch.no_grad():
        next(iter(net.trainables.values())).add_(1)
    assert tfutil.export((net, net.clone("Gs")), path).difference == 0
    assert named_in(path) == {f"{library} Network", *NUMPY_1}
    assert_same_variables(tfutil.load(path)[1], net)


def test_pickled_arguments(tmp_path):
    path, options = tmp_path / "back.pkl", tfutil.EasyDict(kind=np.bool_)
    net = tfutil.load(legacy_pickle(op_source("x", x=(1, 3)), static_kwargs={}, version=4))
    net.static_kwargs.options = options
    tfutil.export(net, path)
    assert named_in(path) == {"dnnlib.tflib.network Network", "dnnlib.util EasyDict", "numpy bool_"}
    tfutil.export(net, path, library="tfutil")
    assert tfutil.load(path).__getstate__()["version"] == 2
    net.static_kwargs.options = generator
    with pytest.raises(tfutil.Error, match="generator is among the values to store"):
        tfutil.export(net, path)


def test_what_a_legacy_pickle_cannot_hold(styled, tmp_path):
    with pytest.raises(tfutil.Error, match="components, which tfutil lacks"):
        tfutil.export(styled, tmp_path / "back.pkl", library="tfutil")
    net = tfutil.Network("N", torch.nn.Linear(3, 4), input_shapes=[[None, 3]])
    with pytest.raises(tfutil.Error, match="no TensorFlow 1 build function"):
        tfutil.export(net, tmp_path / "back.pkl")
