"""What a user has done to their own module is respected."""

import copy
import warnings

import numpy as np
import pytest
import torch
from support import assert_close, randn
from torch import nn
from torch_networks import Classifier

import torchtfutil as tfutil
from torchtfutil import backend as K
from torchtfutil import towers

X = torch.tensor(randn(8, 3))


def wrap(module, **options):
    return tfutil.Network("N", module, input_shapes=[[None, 3]], **options)


def test_a_layer_that_is_unfrozen_later_is_trained():
    module = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1))
    net = wrap(module)
    early = net.clone()
    assert list(net.trainables) == ["1.weight", "1.bias"]
    module[0].requires_grad_(True)
    expected = module[0].bias - 0.5 * len(X) * module[1].weight[0]
    optimizer = tfutil.Optimizer("T", "tf.train.GradientDescentOptimizer", 0.5)
    optimizer.register_gradients(net(X).sum(), net.trainables)
    optimizer.apply_updates()
    assert_close(net.get_var("0.bias"), expected.detach().numpy())
    assert list(early.trainables) == ["1.weight", "1.bias"]


def test_toggling_gradients_loses_no_trainable():
    module = nn.Linear(3, 1).requires_grad_(False)
    net = wrap(module)
    module.requires_grad_(True)
    net(X)
    module.requires_grad_(False)
    assert list(net.trainables) == list(net.clone().trainables) == ["weight", "bias"]


def in_tower(net):
    with towers.TowerContext("tower", True):
        net(X)


TRAINING_CALLS = [
    lambda net: net(X, is_training=True),
    lambda net: net.run(X, is_training=True),
    lambda net: K.Function(K.TensorSpec([None, 3]), net, training=True)(X),
    lambda net: K.Function(K.TensorSpec([None, 3]), net.module, training=True)(X),
    in_tower,
]


@pytest.mark.parametrize("call", TRAINING_CALLS)
def test_a_frozen_norm_stays_frozen(call):
    module = nn.Sequential(nn.BatchNorm1d(3).eval(), nn.BatchNorm1d(3))
    call(wrap(module))
    assert [int(each.num_batches_tracked) for each in module] == [0, 1]
    assert [each.training for each in module] == [False, True]
    call(wrap(module.eval()))  # the mode of the whole module freezes nothing
    assert [int(each.num_batches_tracked) for each in module] == [1, 2]


@pytest.mark.parametrize("call", TRAINING_CALLS[2:])
def test_a_wholly_frozen_network_ignores_the_mode_around_it(call):
    module = Classifier().eval().requires_grad_(False)
    call(wrap(module))
    assert module.norm.num_batches_tracked == 0


def test_a_frozen_component_stays_frozen():
    def outer(x, components):
        if "inner" not in components:
            components.inner = wrap(Classifier)
        return components.inner(x)

    net = wrap(outer)
    net.components.inner.module.eval()
    in_tower(net)
    assert net.get_var("N/norm.num_batches_tracked") == 0


def test_copies_keep_a_norm_frozen():
    net = wrap(Classifier)
    net.module.norm.eval()
    twin = net.clone(scale=2.0)
    net.update({"scale": 3.0})
    for each in (net, twin):
        assert (each.module.training, each.module.norm.training) == (True, False)


def test_a_modules_own_train_method_is_undone():
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    net = wrap(Merging(3, 1))
    net.run(X)
    assert not net.module.merged


def test_an_average_that_was_frozen_before_wrapping_is_averaged():
    net = wrap(nn.Linear(3, 1))
    net.set_var("bias", [0.0])
    average = wrap(copy.deepcopy(net.module).requires_grad_(False))
    net.set_var("bias", [1.0])
    average.setup_as_moving_average_of(net, beta=0.75)()
    assert average.get_var("bias") == 0.25


def test_a_source_that_is_thawed_only_for_its_steps_is_averaged():
    net = wrap(nn.Linear(3, 1).requires_grad_(False))
    net.set_var("bias", [0.0])
    average = net.clone()
    net.module.requires_grad_(True)
    net.module(X).mean().backward()
    torch.optim.SGD(net.module.parameters(), 1).step()
    net.module.requires_grad_(False)
    average.setup_as_moving_average_of(net, beta=0.75)()
    assert average.get_var("bias") == -0.25


def test_a_users_compile_around_a_call_is_silent():
    net = wrap(nn.Linear(3, 1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        result = torch.compile(lambda x: net(x, is_training=True), backend="eager")(X)
    assert not [each for each in caught if "Dynamo" in str(each.message)]
    assert torch.equal(result, net.module(X))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_average_in_16_bits_moves(dtype):
    net = wrap(nn.Linear(3, 1).to(dtype))
    net.set_var("bias", [1.0])
    average = net.clone()
    net.set_var("bias", [2.0])
    for start in (1.0, 4.0):
        average.set_var("bias", [start])
        for step in range(200):
            with torch.inference_mode(step % 2 == 0):
                average.setup_as_moving_average_of(net, beta=0.9998)()
        expected = 2 + (start - 2) * 0.9998**200
        assert average.module.bias == torch.tensor(expected, dtype=dtype)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("width", [2, 40])
def test_the_average_of_a_spectral_norm_has_norm_one(norm, width):
    net, average = (wrap(norm(nn.Linear(3, width, bias=False))) for _ in range(2))
    update = average.setup_as_moving_average_of(net, beta=0.7)
    for _ in range(3):
        update()
        assert np.linalg.norm(average.run(np.eye(3)), 2) == pytest.approx(1, abs=1e-5)
