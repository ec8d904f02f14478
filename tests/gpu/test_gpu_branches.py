"""Branches on a GPU: few waits for the host, and never the branch of an earlier `lod`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from program_support import run_program
from support import assert_close, fixture_network, load_source, randn

import torchtfutil as tfutil
from torchtfutil.base import host_copies, modes

Z, QUIET = randn(3, 8), {"randomize_noise": False}


@pytest.fixture(scope="module")
def pair(request):
    if request.config.option.gpu is None:
        pytest.skip("needs --gpu cuda, mps or sim")
    with tfutil.create_session({"device": "cpu", "rnd.tf_random_seed": 0}):
        on_cpu = tfutil.Network("G", "deep_styled.generator", levels=3, depth=1, grows=True)
    return on_cpu.clone().to(request.config.option.gpu), on_cpu.use_passes(False)


@pytest.fixture
def net(pair):
    pair[0].copy_vars_from(pair[1])
    return pair[0].unfreeze()


def expected_at(pair, lod):
    pair[1].set_var("lod", lod)
    expected = pair[1].run(Z, None, **QUIET)
    pair[1].set_var("lod", 0)
    return expected


def load_state(net, lod):
    state = net.state_dict()
    net.load_state_dict({k: v * 0 + lod if k.endswith(".lod") else v for k, v in state.items()})


RECORDED = {
    "set_var": lambda net, lod: net.set_var("lod", lod),
    "copy_": lambda net, lod: net.vars["lod"].copy_(torch.tensor(lod)),
    "load_state_dict": load_state,
    "new data": lambda net, lod: setattr(net.vars["lod"], "data", net.vars["lod"] * 0 + lod),
}
ROUTES = RECORDED | {"data": lambda net, lod: net.vars["lod"].data.fill_(lod)}
CALLS = {
    "run": lambda net: net.run(Z, None, minibatch_size=2, **QUIET),
    "call": lambda net: net(Z, None, **QUIET),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("frozen", [False, True])
def test_the_next_call_sees_a_new_lod(pair, net, frozen, call):
    CALLS[call](net.freeze() if frozen else net)
    routes = RECORDED if frozen and call == "call" else ROUTES
    for index, change in enumerate(routes.values(), 1):
        change(net, index % 3)
        assert_close(CALLS[call](net), expected_at(pair, index % 3))


def test_freezing_forgets_what_was_known_before(pair, net):
    with torch.no_grad():
        net.freeze()(Z, None, **QUIET)
        net.unfreeze().vars["lod"].data.fill_(1)
        net.vars["Mapping/weight0"].data.neg_()
        assert_close(
            net.freeze()(Z, None, **QUIET), net.clone().use_passes(False)(Z, None, **QUIET)
        )


@pytest.mark.parametrize("frozen", [False, True])
def test_a_run_waits_once(net, waits, frozen):
    net = net.freeze() if frozen else net
    for lod, psi in [(1, 0.3), (0.5, 0.4), (0.5, np.full((6, 1), 0.7)), (2, torch.tensor(0.1))]:
        with waits() as found:
            net.set_var("lod", lod)
            net.run(Z, None, minibatch_size=2, psi=psi)
        assert len(found) == 1, found


def test_a_run_of_a_network_without_components_waits_once(gpu, waits):
    net = fixture_network("growing", gpu)
    with waits() as found:
        net.run(randn(4, 6), None, minibatch_size=1)
    assert len(found) == 1, found


def test_a_wrong_guess_leaves_no_trace(net):
    def observe(change):
        net.set_var("centre", np.zeros(8))
        net.set_var("lod", 0)
        change(net, 1)
        torch.manual_seed(0)
        images = net.run(Z, None, minibatch_size=2, is_training=True)
        return images, net.get_var("centre"), torch.rand(2, device=net.device)

    for got, expected in zip(observe(ROUTES["data"]), observe(ROUTES["set_var"]), strict=True):
        assert_close(got, expected)


def test_a_wrong_guess_gives_no_other_thread_its_noise_again(net):
    def draw_meanwhile(images):
        with ThreadPoolExecutor(1) as pool:
            drawn.append(pool.submit(other.run, np.zeros((1, 3))).result().tolist())
        return images

    other, drawn = load_source("x + tf.random_normal([3])").to(net.device), []
    net.set_var("lod", 0)
    ROUTES["data"](net, 1)
    net.run(Z, None, output_transform=draw_meanwhile, **QUIET)
    first, second = drawn
    assert first != second


def test_a_wrong_guess_undoes_the_rows_that_have_no_branch(gpu):
    body = """
        lod, count = (tf.get_variable(name, [], trainable=False) for name in ("lod", "count"))
        if kwargs.get("mode", "").startswith("count"):
            return x + tf.assign_add(count, 1)
        return tf.cond(lod < 1, lambda: x, lambda: -x)
    """
    net = load_source(body, variables=[("lod", np.float32(0)), ("count", np.float32(0))]).to(gpu)
    net.set_var("lod", 0)
    net.vars["lod"].data.fill_(1)
    found = net.run(np.ones((2, 3)), mode=["count", "branch"], per_row=["mode"])
    assert found.tolist() == [[2] * 3, [-1] * 3]


def test_a_program_branches_on_the_variable_that_it_trains(gpu, monkeypatch):
    def program(tf):
        w = tf.Variable(1.5)
        loss = tf.cond(w > 0, lambda: w * 1, lambda: -w)
        step = tf.train.GradientDescentOptimizer(1.0).minimize(loss)
        with tf.Session() as session:
            session.run(w.initializer)
            return [session.run([loss, step])[0] for _ in range(4)]

    # Python may give each run's short-lived tensors the addresses of the last run's.
    monkeypatch.setattr(host_copies, "id", lambda _: 0, raising=False)
    with tfutil.create_session({"device": gpu}):
        assert run_program(program) == [1.5, 0.5, 0.5, 0.5]


def test_hooks_never_see_a_wrong_guess(pair, net):
    for hooked in (net, net.components.synthesis):
        seen = []
        net.set_var("lod", 0)
        with hooked.register_forward_hook(lambda _, x, y, seen=seen: seen.append(y)):
            net.vars["lod"].data.fill_(2)
            net.run(Z, None, **QUIET)
        (images,) = seen
        assert_close(images, expected_at(pair, 2))


def test_a_wrong_guess_that_fails_is_made_again(gpu):
    body = """
        is_split = tf.get_variable("v", []) > 0
        return tf.cond(is_split, lambda: tf.reshape(-tf.reshape(x, [2, -1]), [-1, 3]), lambda: x)
    """
    net = load_source(body, variables=[("v", np.float32(1))]).to(gpu)
    net.run(randn(2, 3))
    with pytest.raises(tfutil.Error, match="reshaped"):
        net.run(randn(1, 3))
    net.vars["v"].data.zero_()
    assert_close(net.run(randn(1, 3)), randn(1, 3))


def test_a_training_call_waits_only_for_a_lod_that_nobody_vouches_for(net, gpu, waits):
    z = torch.tensor(Z, device=gpu)

    def count():
        with waits() as found:
            for lod in (1.5, 0.5):
                net.set_var("lod", lod)
                net(z, None, is_training=True).sum().backward()
        return len(found)

    assert count() == 2
    with modes.holding(host_copies.are_trusted, True):
        assert count() == 0
    net.freeze()
    assert count() == 0


def test_a_cheap_branch_is_selected_without_a_wait(gpu, waits):
    body = """
        is_taken = tf.reduce_sum(x) > 0
        cut = tf.cond(is_taken, lambda: tf.random_uniform([], 1, 5, tf.int32), lambda: 9)
        return x * 0 + tf.cast(cut, tf.float32) + tf.random_uniform([])
    """
    net, ones = load_source(body).to(gpu), torch.ones(1, 3, device=gpu)
    plain = net.clone().use_passes(False)
    for sign, low, high in [(1, 1, 5), (-1, 9, 10)]:
        results = []
        for each in (net, plain):
            torch.manual_seed(0)
            with waits() as found:
                results.append(each(ones * sign))
            assert not found
        assert torch.equal(*results)
        assert low <= results[0][0, 0] < high


@pytest.mark.parametrize(("sign", "expected"), [(1, 6), (-1, -9)])
def test_activations_come_from_the_branch_that_is_taken(gpu, sign, expected):
    body = """
        def layer(gain):
            with tf.variable_scope("Layer"):
                return total * gain
        total = tf.reduce_sum(x)
        return x * tf.cond(total > 0, lambda: layer(2), lambda: layer(3))
    """
    found = load_source(body).to(gpu).get_activations(np.full((1, 3), sign, "f"), layers="Layer")
    assert found["Layer"].item() == expected


def test_a_branch_that_is_not_taken_spoils_no_gradient(gpu):
    body = "s = tf.reduce_sum(x); return x + tf.cond(s > 0, lambda: tf.sqrt(s), lambda: s * 2)"
    x = torch.full((1, 3), -1.0, device=gpu, requires_grad=True)
    load_source(body).to(gpu)(x).sum().backward()
    assert x.grad.tolist() == [[7] * 3]


def test_conditions_round_as_the_gpu_does(gpu):
    body = 'tf.cond(tf.cast(tf.get_variable("v", []), tf.float16) > 2, lambda: x, lambda: -x)'
    net = load_source(body, variables=[("v", np.float32(2.0001))]).to(gpu)
    assert_close(net.run(randn(1, 3)), -randn(1, 3))
    assert_close(net.cpu().run(randn(1, 3)), randn(1, 3))


def test_conditions_on_a_large_variable_stay_on_the_gpu(gpu):
    body = 'tf.cond(tf.reduce_sum(tf.get_variable("v", [99])) > 0, lambda: x, lambda: -x)'
    net = load_source(body, variables=[("v", np.ones(99, "f"))]).to(gpu)
    for sign in (1, -1):
        net.vars["v"].data.fill_(sign)
        assert_close(net.run(randn(1, 3)), sign * randn(1, 3))


def test_an_empty_batch_leaves_no_copy_of_what_it_would_have_assigned(gpu):
    source = """v = tf.get_variable("v", [], trainable=False)
y = tf.cond(v > 0, lambda: x, lambda: -x)
with tf.control_dependencies([y]): done = tf.assign(v, 1.0)
with tf.control_dependencies([done]): return tf.identity(y)"""
    net = load_source(source, variables=[("v", np.float32(0))]).to(gpu).freeze()
    net(randn(0, 3))
    assert net.get_var("v") == 0
    assert net(np.ones((1, 3), np.float32)).tolist() == [[-1] * 3]
