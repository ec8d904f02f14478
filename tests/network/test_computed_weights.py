"""Modules whose forward pass leaves a computed tensor in an attribute."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import torchtfutil as tfutil

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
X = torch.linspace(-1, 2, 12).reshape(4, 3)
NORMS = {
    "spectral": nn.utils.spectral_norm,
    "weight": nn.utils.weight_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 2),
}


class Normed(nn.Module):
    def __init__(self, norm="spectral"):
        super().__init__()
        self.layer = NORMS[norm](nn.Linear(3, 2))

    def forward(self, x):
        self.seen = [self.layer(x).view(-1, 2)]
        return self.seen[0]


def trained(func, **options):
    net = tfutil.Network("N", func, input_shapes=[[None, 3]], **options)
    optimizer = tfutil.Optimizer(learning_rate=0.1)
    optimizer.register_gradients(net(X, is_training=True).sin(), net)
    optimizer.apply_updates()
    assert not net.module.layer.weight.is_leaf
    return net


def averaged(net, _):
    average = net.clone()
    average.set_var("layer.bias", [9, 9])
    average.setup_as_moving_average_of(net, beta=0)()
    return average


def saved(net, folder):
    tfutil.save(net, folder / "net.safetensors")
    twin = net.clone()
    twin.set_var("layer.bias", [9, 9])
    tfutil.restore(twin, folder / "net.safetensors")
    return twin


COPIES = {
    "clone": lambda net, _: net.clone(),
    "update": lambda net, _: net.clone_and_update("B", dict(net.static_kwargs)),
    "deepcopy": lambda net, _: copy.deepcopy(nn.Sequential(net))[0],
    "pickle": lambda net, _: pickle.loads(pickle.dumps(net)),
    "save": saved,
    "average": averaged,
}


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("is_instance", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_a_copy_after_a_forward_pass_is_equal_and_independent(norm, is_instance, way, tmp_path):
    net = trained(Normed(norm)) if is_instance else trained(Normed, norm=norm)
    twin = COPIES[way](net, tmp_path)
    torch.testing.assert_close(twin.vars, net.vars, rtol=0, atol=0)
    results = [each(X, is_training=True) for each in (net, twin)]
    assert torch.equal(*results)
    results[1].sum().backward()
    assert all(each.grad is not None for each in twin.trainables.values())
    assert all(each.grad is None for each in net.trainables.values())


@pytest.mark.parametrize("norm", NORMS)
def test_a_reset_that_would_miss_the_weight_is_refused(norm):
    with pytest.raises(tfutil.Error, match=r"covers layer\.weight_"):
        trained(Normed(norm)).reset_vars()


class Tied(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.turned = self.weight.T

    def forward(self, x):
        return x @ self.turned


def test_a_view_of_a_parameter_follows_the_clones_parameter():
    twin = tfutil.Network("N", Tied, input_shapes=[[None, 3]]).clone()
    twin.set_var("weight", torch.eye(3))
    assert torch.equal(twin(X), X)
