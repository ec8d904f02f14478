"""A Network inside a user's own module."""

import copy
import io
import pickle
import zipfile
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import twins
from graph_support import unpack
from support import FIXTURES, assert_close, fixture_network, randn
from torch import distributed, nn
from torch_networks import Classifier

import torchtfutil as tfutil


class Outer(nn.Module):
    def __init__(self, net, **kwargs):
        super().__init__()
        self.net, self.gain, self.kwargs = net, nn.Parameter(torch.tensor(2.0)), kwargs

    def forward(self, x):
        return self.gain * self.net(x, *[None] * (self.net.num_inputs - 1), **self.kwargs)


@pytest.fixture(params=["source", "graph", "module"])
def outer(request, tmp_path):
    if request.param == "source":
        return Outer(fixture_network("styled"), randomize_noise=False)
    if request.param == "graph":
        return Outer(tfutil.load_graph(unpack(tmp_path, "pix2pix")[0] / "saved_model"))
    return Outer(tfutil.Network("N", Classifier, input_shapes=[[None, 3]]))


def batch(outer):
    return torch.tensor(randn(3, *outer.net.input_shape[1:]))


def reloaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_its_variables_belong_to_each_kind_of_parent(outer):
    net = outer.net
    for parent in (nn.Sequential(net), nn.ModuleList([net]), nn.ModuleDict({"a": net})):
        assert set(parent.parameters()) == set(net.trainables.values())
        assert set(parent.state_dict(keep_vars=True).values()) == set(net.vars.values())
    assert set(outer.state_dict()) == {"gain"} | {
        f"net.module.{k}" for k in net.module.state_dict()
    }
    outer.eval()(batch(outer)).square().sum().backward()
    assert all(each.grad is not None for each in outer.parameters())
    outer.requires_grad_(False)
    assert not outer(batch(outer)).requires_grad and net.trainables


def test_a_state_dict_goes_back(outer):
    x, state = batch(outer), copy.deepcopy(outer.state_dict())
    expected = outer.eval()(x)
    for each in outer.net.trainables.values():
        each.data.mul_(0.5)
    assert not torch.allclose(outer(x), expected)
    outer.load_state_dict(state)
    assert_close(outer(x), expected, 0)


def test_train_and_eval_are_is_training(outer):
    x, results = batch(outer), []
    for mode in (True, False):
        twin = Outer(outer.net.clone(), **outer.kwargs, is_training=mode)
        assert outer.train(mode).net.training is mode
        for each in (outer, twin):
            torch.manual_seed(0)
            results.append(each(x))
        assert_close(*results[-2:], 0)
    assert not torch.allclose(results[0], results[2])
    rest = [None] * (outer.net.num_inputs - 1)
    assert_close(2 * outer.train().net.run(x, *rest, **outer.kwargs), results[2])


@pytest.mark.parametrize("outer", ["source", "graph"], indirect=True)
def test_a_frozen_one_stays_out_of_training_until_it_learns(outer):
    def result(module):
        torch.manual_seed(0)
        return module(batch(outer))

    fixed, trained = (
        result(Outer(outer.net.clone(), **outer.kwargs, is_training=mode)) for mode in (False, True)
    )
    before = copy.deepcopy(outer.state_dict())
    outer.net.requires_grad_(False)
    for each in (outer.train(), copy.deepcopy(outer), reloaded(outer)):
        assert_close(result(each), fixed)
        assert not each.net.training
    assert not outer.net.clone_and_update(kwargs=outer.net.static_kwargs).training
    torch.testing.assert_close(outer.state_dict(), before, rtol=0, atol=0)
    for learns in (True, False):  # as a GAN loop switches it
        assert_close(result(outer.requires_grad_(learns)), trained)
        assert outer.train().net.training


@pytest.mark.parametrize("copied", [copy.deepcopy, reloaded])
def test_a_copy_keeps_values_mode_and_frozen_parameters(outer, copied):
    next(outer.net.parameters()).requires_grad_(False)
    for mode in (True, False):
        twin, results = copied(outer.train(mode)), []
        assert twin.net.training is mode and list(twin.net.children()) == [twin.net.module]
        assert not set(twin.parameters()) & set(outer.parameters())
        flags = [[p.requires_grad for p in each.parameters()] for each in (outer, twin)]
        assert flags[0] == flags[1]
        for each in (outer, twin):
            torch.manual_seed(0)
            results.append(each(batch(outer)))
        assert_close(*results, 0)


def test_it_moves_with_its_parent(outer):
    assert outer.to("meta").net.device.type == "meta"
    assert all(each.is_meta for each in outer.net.vars.values())


def test_a_network_without_variables_moves_too():
    net = tfutil.Network("N", nn.Tanh, input_shapes=[[None, 3]])
    assert nn.Sequential(net).to("meta")(torch.ones(2, 3)).is_meta


def test_ddp_trains_it(outer, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    twin, x = copy.deepcopy(outer.eval()), batch(outer)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        for each in (nn.parallel.DistributedDataParallel(outer), twin):
            optimizer = torch.optim.SGD(each.parameters(), 0.01)
            for _ in range(2):
                optimizer.zero_grad()
                each(x).square().mean().backward()
                optimizer.step()
    finally:
        distributed.destroy_process_group()
    for ours, plain in zip(outer.parameters(), twin.parameters(), strict=True):
        assert_close(ours, plain)


def test_the_parent_can_be_wrapped_in_turn(outer):
    x, was_training = batch(outer), outer.net.training
    whole = tfutil.Network("Whole", outer, input_shapes=[outer.net.input_shape])
    assert set(whole.trainables.values()) == set(outer.parameters())
    got = whole.clone().run(x)
    assert outer.net.training is was_training
    assert_close(got, copy.deepcopy(outer).eval()(x))
    results = []
    for call in (partial(whole.clone(), is_training=True), outer.train()):
        torch.manual_seed(0)
        results.append(call(x))
    assert_close(*results)


@pytest.mark.parametrize("kind", twins.KINDS)
def test_the_parent_is_exported_for_any_batch(kind, tmp_path):
    parent, x = nn.Sequential(twins.twin(kind, tmp_path)), torch.tensor(twins.X)
    program = torch.export.export(parent, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert_close(program.module()(x[:3]), twins.Plain()(x[:3]))


@pytest.mark.parametrize("outer", ["graph"], indirect=True)
def test_it_is_first_traced_in_an_export_and_works_on(outer):
    x, twin = batch(outer), copy.deepcopy(outer.eval())
    program = torch.export.export(outer, (x,)).module()
    outer.net.use_passes(False)  # so that it needs the constants that the export has used
    for each in (program, outer):
        assert_close(each(x), twin(x))


class Holder(nn.Module):
    is_child, has_alias = True, False

    def __init__(self):
        super().__init__()
        net = fixture_network("styled")
        (setattr if self.is_child else object.__setattr__)(self, "net", net)
        self.alias, self.layer = net.module if self.has_alias else None, nn.Linear(5, 5)

    def forward(self, x):
        return self.net(self.layer(x), None, randomize_noise=False)


@pytest.mark.parametrize("has_alias", [False, True])
def test_a_file_from_when_a_network_was_no_child(has_alias, monkeypatch, tmp_path):
    monkeypatch.setattr(Holder, "has_alias", has_alias)
    with mock.patch.object(Holder, "is_child", False):
        old = tfutil.Network("N", Holder, input_shapes=[[None, 5]])
    for each in old.trainables.values():
        each.data.mul_(0.5)
    tfutil.save(old, tmp_path / "old.safetensors")
    with nullcontext() if has_alias else pytest.warns(match="lacks the network net"):
        new = tfutil.load(tmp_path / "old.safetensors", trust=True)
    assert_close(new.run(randn(2, 5)), old.run(randn(2, 5)))


def test_the_child_follows_an_update_and_cannot_be_replaced():
    net = tfutil.Network("N", Classifier, input_shapes=[[None, 3]])
    net.update({"scale": 3})
    assert list(net.children()) == [net.module]
    with pytest.raises(tfutil.Error, match="cannot be replaced"):
        net.module = nn.Tanh()


def test_a_pickle_of_version_3():
    with zipfile.ZipFile(FIXTURES / "pickles_v3.zip") as archive:
        data = archive.read("flags.pkl")
    for net in (pickle.loads(data), tfutil.load(io.BytesIO(data))):
        assert net.training and [p.requires_grad for p in net.parameters()] == [False, True]
        assert_close(net(torch.ones(1, 3)), [[5, 5, 5]])
        assert_close(net.eval()(torch.ones(1, 3)), [[2, 2, 2]])
