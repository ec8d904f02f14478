"""Prepared weights are reused, and never stale."""

import copy
import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from support import assert_close, fixture_network, load_source, randn

import torchtfutil as tfutil
from torchtfutil.compat.kernels.tuned.filters import TransposedFilter

NAME = "Painter/Block1/weight"


def draw(net, **kwargs):
    return net.run(randn(2, 5), None, **{"randomize_noise": False, **kwargs})


def step(net, **options):
    net.vars[NAME].grad = torch.ones_like(net.vars[NAME])
    torch.optim.Adam([net.vars[NAME]], 0.5, **options).step()


def other():
    net = fixture_network("styled")
    net.reset_trainables()
    return net


def our_step(net, **options):
    optimizer = tfutil.Optimizer(learning_rate=0.5, **options)
    optimizer.register_gradients(net(randn(2, 5), None).sum(), net.trainables)
    optimizer.apply_updates()


def swap_two_values(net):
    flat = net.vars[NAME].detach().numpy().reshape(-1)
    flat[[0, 1]] = flat[[1, 0]]


VERSIONED = {
    "set_var": lambda net: net.set_var(NAME, net.get_var(NAME) + 1),
    "Adam": step,
    "Optimizer": our_step,
    "copy_vars_from": lambda net: net.copy_vars_from(other()),
    "moving average": lambda net: net.setup_as_moving_average_of(other(), 0.5)(),
    "load_state_dict": lambda net: net.module.load_state_dict(other().module.state_dict()),
    "assigned state": lambda net: net.module.load_state_dict(
        other().module.state_dict(), assign=True
    ),
    "new data": lambda net: setattr(net.vars[NAME], "data", net.vars[NAME].data + 1),
    "a value that the forward pass copies": lambda net: net.set_var("contrast", 2),
}
UNVERSIONED = {
    "fused Adam": lambda net: step(net, fused=True),
    "data": lambda net: net.vars[NAME].data.add_(1),
    "NumPy": swap_two_values,
}


@pytest.mark.parametrize(
    ("change", "frozen"),
    [(name, False) for name in VERSIONED | UNVERSIONED] + [(name, True) for name in VERSIONED],
)
def test_the_next_call_sees_a_change(styled, change, frozen):
    before = draw(styled.freeze() if frozen else styled)
    (VERSIONED | UNVERSIONED)[change](styled)
    after = draw(styled)
    assert abs(after - before).max() > 1e-3
    assert_close(after, draw(styled.clone().use_passes(False)))


@pytest.fixture
def preparations():
    real = TransposedFilter.__init__
    with mock.patch.object(TransposedFilter, "__init__", side_effect=real, autospec=True) as spy:
        yield spy


def test_only_what_a_change_touches_is_prepared_again(styled, preparations):
    draw(styled)
    assert preparations.call_count == 2
    styled.set_var("Painter/noise0", randn(1, 1, 4, 6))
    draw(styled, truncation_psi=0.1)
    draw(styled, randomize_noise=True)
    assert preparations.call_count == 2
    step(styled)
    draw(styled)
    assert preparations.call_count == 3


def test_a_frozen_network_does_not_read_its_weights(styled):
    before = draw(styled.freeze())
    styled.vars[NAME].data.add_(1)
    assert_close(draw(styled), before)
    assert_close(draw(styled.unfreeze()), draw(styled.clone().use_passes(False)))


def test_training_follows_inference_mode(styled):
    with torch.inference_mode():
        before = draw(styled)
    assert_close(draw(styled), before)
    styled(randn(2, 5), None).sum().backward()
    assert all(each.grad.abs().sum() > 0 for each in styled.trainables.values())


def test_caches_keep_no_network_alive_and_stay_out_of_copies():
    net = fixture_network("styled")
    assert_close(draw(net), draw(copy.deepcopy(net)))
    weight = weakref.ref(net.vars[NAME])
    del net
    gc.collect()
    assert weight() is None


def test_the_library_s_optimizer_is_seen_when_frozen_even_if_fused(styled):
    before = draw(styled.freeze())
    our_step(styled, tf_optimizer=torch.optim.Adam, fused=True)
    assert abs(draw(styled) - before).max() > 1e-3
    assert_close(draw(styled), draw(styled.clone().use_passes(False)))


def doubling():
    body = 'x + tf.transpose(tf.get_variable("v", [3, 1]))[:, :] * 2, x + tf.squeeze(v())'
    header = 'def v(): return tf.split(tf.get_variable("u", [3, 1]), 1)[0]'
    return load_source(body, header, [(name, np.ones((3, 1), "f")) for name in "vu"])


def test_no_kept_value_lives_in_a_variable_s_former_memory():
    net, zeros = doubling(), np.zeros((1, 3))
    net.run(zeros)
    backup = net.vars["u"].data.clone()
    net.vars["u"].data.fill_(5)
    net.vars["u"].data = backup
    assert_close(net.run(zeros)[1], zeros + 1)


def test_new_memory_at_an_old_address_is_seen_when_frozen():
    net, memory = doubling().freeze(), np.ones((3, 1), "f")
    for value in (1, 2):
        memory[:] = value
        net.vars["v"].data = torch.from_numpy(memory)
        assert_close(net.run(np.zeros((1, 3)))[0], np.full((1, 3), 2.0 * value))


def test_a_frozen_copy_from_inference_mode_sees_changes():
    with torch.inference_mode():
        net = copy.deepcopy(doubling()).freeze()
        for value in (1, 2):
            net.set_var("v", np.full((3, 1), value))
            assert_close(net.run(np.zeros((1, 3)))[0], np.full((1, 3), 2.0 * value))
