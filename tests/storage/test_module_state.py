"""All of a torch module's state goes through files and copies."""

import json
import pickle

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from stateful import Bank, Fading, Hooked, Shifting, Whole, around
from support import FIXTURES, assert_close, randn
from torch import nn
from torch.nn.utils import parametrizations

import torchtfutil as tfutil
from torchtfutil import checkpoints
from torchtfutil.checkpoints.restoration import restore_from
from torchtfutil.storage.stored_file import read_file

X = torch.from_numpy(randn(5, 3))


def network(func=Whole, **kwargs):
    return tfutil.Network("N", func, input_shapes=[[None, 3]], **kwargs)


def used(func=Whole, **kwargs):
    net = network(func, **kwargs)
    for each in net.module.modules():
        if isinstance(each, Whole):
            each.use()
        if isinstance(each, Hooked):
            each.label = "7"
        if isinstance(each, Bank):
            each.rows = torch.ones(2, 3)
    return net


def flags(module):
    return [x.training for x in module.modules()], [x.requires_grad for x in module.parameters()]


@pytest.fixture
def saved(tmp_path):
    def save(net):
        tfutil.save(net, tmp_path / "net")
        return tmp_path / "net"

    return save


def metadata(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()


@pytest.mark.parametrize("func", [Whole, Hooked, Bank, around])
def test_every_way_gives_the_same_network(saved, func):
    net = used(func)
    restored, resumed, copied, path = network(func), network(func), network(func), saved(net)
    report = tfutil.restore(restored, path)
    assert (report.missing, report.unused) == ([], [])
    restore_from(resumed, read_file(path, False), strict=True, network=None)
    copied.copy_vars_from(net)
    for other in (
        restored,
        resumed,
        tfutil.load(path, trust=True),
        pickle.loads(pickle.dumps(net)),
    ):
        assert torch.equal(other(X), net(X))
        assert flags(other.module) == flags(net.module)
        assert all(torch.equal(other.vars[k], v) for k, v in net.vars.items())
    if func is not Bank:  # whose buffer has outgrown a new build's
        restored.update()
    resumed.copy_trainables_from(net)
    for other in (copied, restored, resumed, net.clone(), net.clone_and_update(kwargs={})):
        np.testing.assert_array_equal(other.run(X), net.run(X))


def test_a_bare_module_under_other_names(saved):
    net, outer = used(), nn.ModuleDict({"body": Whole()})
    tfutil.restore(outer, saved(net), mapping=lambda name: f"body.{name}")
    assert torch.equal(outer.body(X), net(X))
    assert outer.body.second.weight is outer.body.first.weight
    other = Whole(gain=2.0)
    tfutil.restore(other, saved(net), mapping={"gains": None, "norm.training": None})
    assert (other.gains.tolist(), other.norm.training) == ([2, 2, 2], True)


def test_new_arguments_decide_only_what_follows_from_them():
    net = used()
    twice, clone = 2 * net.run(X), net.clone(gain=2.0, cache=9)
    net.update({"gain": 2.0})
    for other in (clone, net):
        np.testing.assert_array_equal(other.run(X), twice)


def test_restore_leaves_the_buffers_that_other_arguments_made(saved):
    net, other = used(), network(gain=2.0)
    with pytest.warns(tfutil.NetworkWarning, match="keeps its own .* buffers phases, gains"):
        tfutil.restore(other, saved(net))
    assert (other.module.gains.tolist(), other.module.late.tolist()) == ([2] * 3, [1] * 3)
    assert other.module.fade.alpha == 0.25
    for alike in (network(gain=2.0), network(Whole())):
        tfutil.restore(alike, saved(other))
        assert torch.equal(alike(X), other(X))


def test_a_bare_module_cannot_be_saved(saved):
    with pytest.raises(tfutil.Error, match="Wrap a module in one first"):
        saved(Whole())


def test_a_moving_average_follows_the_other_state():
    net, average = network(), network()
    step = average.setup_as_moving_average_of(net, beta=0.0)
    net.module.use()
    step()
    np.testing.assert_array_equal(average.run(X), net.run(X))


def test_a_cache_of_another_size(saved):
    net, other = used(), Whole(cache=9)
    with pytest.warns(tfutil.NetworkWarning, match="cache is \\[9\\]"):
        tfutil.restore(other, saved(net))
    assert (len(other.cache), torch.equal(other(X), net(X))) == (9, True)
    net.module.cache = torch.ones(6)
    assert tfutil.load(saved(net), trust=True).module.cache.tolist() == [1] * 6


def test_a_buffer_that_a_mapping_misses_is_reported(saved):
    with pytest.warns(tfutil.NetworkWarning, match="no value for 1 variable.*phases"):
        tfutil.restore(Whole(), saved(used()), mapping={"phases": "angles"})


def test_restore_unfreezes_nothing(saved):
    net, other = used(), Whole(frozen=True).eval()
    tfutil.restore(other, saved(net))
    assert not any([*flags(other)[0], other.first.bias.requires_grad])
    net.module.eval().requires_grad_(False)
    tfutil.restore(other := Whole(), saved(net))
    assert (any(flags(other)[0]), all(flags(other)[1])) == (False, True)
    with pytest.warns(tfutil.NetworkWarning, match="no value for 1 variable"):
        tfutil.restore(other := Whole(), saved(net), mapping={"count": None}, strict=False)
    assert all(flags(other)[0])


def test_load_keeps_types_and_what_was_unfrozen(saved):
    net = network(frozen=True)
    net.module.double().requires_grad_()
    with torch.no_grad():
        net.module.first.bias += 1e-12
    for other in (tfutil.load(saved(net), trust=True), pickle.loads(pickle.dumps(net))):
        assert other.module.first.bias.tolist() == net.module.first.bias.tolist()
        assert "first.bias" in other.trainables


def test_extra_state_without_a_partner(saved):
    plain, fading = (nn.Sequential(nn.Linear(3, 3), x) for x in (nn.Identity(), Fading()))
    with pytest.raises(tfutil.Error, match=r"only in .*net: 1\._extra_state"):
        tfutil.restore(plain, saved(network(fading)))
    with pytest.warns(tfutil.NetworkWarning, match=r"1\._extra_state"):
        tfutil.restore(fading, saved(network(plain)))
    assert metadata(saved(network(plain)))["torchtfutil.version"] == "1"


def test_state_that_is_refused_changes_nothing(saved):
    shifting, fading = (nn.Sequential(nn.Linear(3, 3), x) for x in (Shifting(), Fading()))
    before = shifting(X)
    with pytest.raises(tfutil.Error, match="left as it was"):
        tfutil.restore(shifting, saved(network(fading.eval())))
    assert torch.equal(shifting(X), before) and shifting.training
    net = network(fading)
    fading[1].alpha = nn.Tanh
    with pytest.raises(tfutil.Error, match="restore imports nothing"):
        tfutil.restore(net, saved(net))
    fading[1].alpha = object()
    with pytest.raises(tfutil.Error, match=r"Cannot save 1\._extra_state of N\['alpha'\]"):
        saved(net)


def test_a_write_to_a_hooks_copy_is_refused():
    net = network(Hooked)
    for write in (
        lambda: checkpoints.SessionUpdate(None, net),
        lambda: checkpoints.SessionUpdate(None, net.module),
        lambda: net.setup_as_moving_average_of(net.clone()),
        lambda: net.set_var("weight", net.get_var("weight")),
    ):
        with pytest.raises(tfutil.Error, match="cannot set weight"):
            write()


def test_version_1_has_a_tensor_of_extra_state_among_the_variables(tmp_path):
    builder = {"kind": "torch", "function": "stateful.Shifting", "input_shapes": [[None, 3]]}
    entry = {"name": "N", "builder": builder | {"input_dtypes": None}, "components": {}}
    entry |= {"static_kwargs": {"dict": []}, "variables": [["_extra_state", "t"]]}
    content = json.dumps({"root": {"network": 0}, "networks": [entry], "sources": []})
    header = {"torchtfutil.version": "1", "torchtfutil.content": content}
    safetensors.torch.save_file({"t": torch.tensor([1.0, 2.0])}, tmp_path / "old", header)
    tfutil.restore(module := Shifting(), tmp_path / "old")
    assert module.shifts == tfutil.load(tmp_path / "old", trust=True).module.shifts == [1, 2]


def test_format_version_2_opens():
    module = tfutil.load(FIXTURES / "format_v2.safetensors", trust=True).module
    assert (module.fade.alpha, module.shift.shifts, module.count) == (0.25, [1, 2], 2**40 + 1)
    assert (module.phases.tolist(), module.late.tolist()) == ([1j, 2, 3 + 4j], [1, 1, 1])
    assert (module.norm.training, module.second.bias.requires_grad) == (False, False)


@pytest.mark.parametrize("wrap", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_a_spectral_norm_follows_its_new_kernel(tmp_path, wrap):
    layer, kernel = wrap(nn.Linear(3, 3, False)).eval(), randn(3, 3)
    tfutil.save_checkpoint_vars({"kernel": kernel}, tmp_path / "m.npz")
    with pytest.warns(tfutil.NetworkWarning, match="no value for 2 variables"):
        tfutil.restore(layer, tmp_path / "m.npz", strict=False)
    wanted = X.numpy() @ kernel / np.linalg.norm(kernel, 2)
    assert_close(layer(X).detach(), wanted)


def test_a_network_built_after_restore_variables_takes_its_values(tmp_path):
    net = network(nn.Linear(3, 3))
    prefix = checkpoints.save_variables(net, tmp_path / "m")
    with tfutil.create_session({"device": "cpu"}):
        checkpoints.restore_variables(prefix)
        assert torch.equal(network(nn.Linear(3, 3))(X), net(X))


@pytest.mark.parametrize("fault", [AttributeError, TypeError, ValueError, RuntimeError])
def test_a_fault_that_is_no_check_does_not_blame_the_file(monkeypatch, fault):
    def fail(_):
        raise fault("injected")

    monkeypatch.setattr(safetensors.torch, "load_file", fail)
    with pytest.raises(tfutil.Error, match="a bug in torchtfutil"):
        tfutil.load(FIXTURES / "format_v2.safetensors")
