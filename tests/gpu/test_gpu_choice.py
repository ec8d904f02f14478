"""On a machine with a GPU, work goes where the user has put it."""

import numpy as np
import pytest
import torch
from graph_support import constant, node, placeholder, text_graph
from judge_support import metric_pickle, pixels
from PIL import Image
from support import FIXTURES, assert_close, fixture_network, randn
from torch import nn

import torchtfutil as tfutil
from torchtfutil.state.session import Session

STYLED = FIXTURES / "styled.pkl"


@pytest.fixture
def cpu_only(fresh_session, monkeypatch):
    """Nothing may ask for the default device: the GPU may be busy, or torch may not support it."""
    monkeypatch.setattr(Session.device, "func", lambda _: pytest.fail("It asked for the GPU."))
    with tfutil.create_session():
        yield


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(pixels(1, height=8)[0].transpose(1, 2, 0)).save("photo.png")
    np.savez("data.npz", images=pixels(8, height=8), labels=np.arange(8) % 2)
    metric_pickle(tmp_path / "features.pkl")
    nodes = placeholder("x", None, None, None, 3), constant("k", [0.5]), node("y", "Mul", "x", "k")
    return text_graph(tmp_path, *nodes)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tfutil.Network("Inner", nn.Linear(3, 2), input_shapes=[[None, 3]])

    def forward(self, x):
        return self.inner(x)


def test_the_library_on_the_cpu_needs_no_gpu(files, cpu_only):
    net = tfutil.load(STYLED, device="cpu")
    tfutil.save(net.clone(truncation_psi=0.5), "net")
    tfutil.load("net", device="cpu").run(randn(2, 5), None, num_gpus=2)
    tfutil.load_graph(files, device="cpu").run(randn(1, 2, 2, 3))
    optimizer = tfutil.Optimizer()
    loss = tfutil.autosummary("Loss", net(torch.ones(2, 5), None).mean())
    optimizer.register_gradients(loss, net.trainables)
    assert optimizer.apply_updates()


def test_a_network_inside_another_is_built_on_its_device(files, cpu_only):
    with tfutil.create_session({"device": "cpu"}):
        net = tfutil.Network("Outer", Outer, input_shapes=[[None, 3]])
    twin = net.clone_and_update(kwargs={})
    twin.reset_vars()
    assert twin.module.inner.device.type == "cpu"


@pytest.mark.filterwarnings("ignore:FID comes out too high")
@pytest.mark.parametrize(
    "line",
    [
        "inspect NET",
        "convert NET out.safetensors",
        "export NET out.py",
        "blend NET NET out.safetensors",
        "generate NET --seeds 1 --class 0 --out out --device cpu",
        "directions NET --class 0 --samples 50 --out out --device cpu",
        "project NET photo.png --steps 2 --perceptual none --out out --device cpu",
        "metrics NET --data data.npz --features features.pkl --num-images 8 --device cpu",
        "train --fine-tune NET --data data.npz --kimg 0.008 --batch 4 --out out --device cpu",
        "apply GRAPH photo.png --range 0,255 --out out --device cpu",
    ],
)
def test_a_command_on_the_cpu_needs_no_gpu(files, cpu_only, command, line):
    assert command(*({"NET": STYLED, "GRAPH": files}.get(word, word) for word in line.split()))


def test_a_graph_applied_to_a_picture(strictest, files, command):
    command("apply", files, "photo.png", "--range", "0,255", "--out", "out", "--device", strictest)
    with Image.open("photo.png") as photo, Image.open("out/photo.png") as result:
        assert np.abs(np.array(result) - np.array(photo) / 2).max() <= 0.5


def test_files_and_exports_of_a_network_on_a_gpu(strictest, tmp_path):
    net, z, quiet = fixture_network("styled", strictest), randn(2, 5), {"randomize_noise": False}
    expected = net.run(z, None, **quiet)
    tfutil.save_checkpoint(net, tmp_path / "model")
    tfutil.export(net, tmp_path / "net.pkl")
    net.reset_vars()
    tfutil.restore(net, tmp_path / "model")
    for each in (net, tfutil.load(tmp_path / "net.pkl")):
        assert_close(each.run(z, None, **quiet), expected)
    assert net.device == strictest


def test_float64_variables_are_refused_by_a_gpu_without_them(mps, styled, tmp_path):
    styled.double()
    tfutil.save(styled, tmp_path / "net")
    for move in (lambda: styled.to(mps), lambda: tfutil.load(tmp_path / "net", device=mps)):
        with pytest.raises(tfutil.Error, match=r"has no float64.*float\(\)"):
            move()
    assert {x.device.type for x in styled.vars.values()} == {"cpu"}
    assert styled.float().to(mps).device == mps
    with pytest.raises(tfutil.Error, match="has no float64"):
        styled.to(torch.float64)
