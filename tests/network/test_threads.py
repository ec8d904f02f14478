"""Threads that share a network. Each test forces an overlap, and none measures time."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import assert_close, load_source, randn
from torch import nn

import torchtfutil as tfutil
from torchtfutil import backend
from torchtfutil.base import claims

PATIENCE = 60  # only turns a hang into a failure


def start_and_stall(pool, function):
    """Start it in another thread, and come back when it has ended or is waiting for its turn."""
    future = pool.submit(function)
    while not future.done() and all(each.is_granted for each in list(claims._queue.claims)):
        threading.Event().wait(0.001)
    return future


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as threads:
        yield threads


def test_runs_and_training_calls_keep_their_own_modes(pool):
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    net, x = tfutil.Network("N", module, input_shapes=[[None, 3]]), randn(8, 3)
    expected = module[2](module[0](torch.tensor(x)) / np.sqrt(1 + 1e-5)).detach().numpy()
    for result in pool.map(lambda _: net.run(x), range(200)):
        assert_close(result, expected)
    assert module[1].num_batches_tracked == 0

    # Another network round the same layer is called while the first is in evaluation mode.
    other, futures = tfutil.Network("M", module[1], input_shapes=[[None, 4]]), []

    def overlap(*_):
        futures.append(start_and_stall(pool, lambda: other(torch.randn(8, 4))))

    with module[0].register_forward_hook(overlap):
        assert_close(net.run(x), expected)
    futures[0].result(PATIENCE)
    assert module[1].num_batches_tracked == 1
    assert all(each.training for each in module.modules())


def scaling():
    return load_source("x * tf.get_variable('w', [])", variables=[("w", np.float32(1))])


def step(net):
    optimizer = tfutil.Optimizer("T", "tf.train.GradientDescentOptimizer", 1.0)
    optimizer.register_gradients(-net.vars["w"], net)
    optimizer.apply_updates()


def other(value):
    net = scaling()
    net.set_var("w", value)
    return net


@pytest.mark.parametrize(
    "write",
    [
        lambda net: net.set_var("w", 2.0),
        lambda net: tfutil.set_vars({net.vars["w"]: 2.0}),
        lambda net: net.copy_vars_from(other(2.0)),
        lambda net: net.setup_as_moving_average_of(other(3.0), beta=0.5)(),
    ],
)
def test_a_write_waits_for_all_minibatches_of_a_run(pool, write):
    net, futures = scaling(), []

    def overlap(y):
        if not futures:
            futures.append(start_and_stall(pool, lambda: write(net)))
        return y

    assert (net.run(np.ones([3, 3]), minibatch_size=1, output_transform=overlap) == 1).all()
    futures[0].result(PATIENCE)
    assert (net.run(np.ones([3, 3])) == 2).all()


def through_checkpoint(net, folder):
    tfutil.save_checkpoint_vars(net.vars, folder / "w.npz")
    return np.load(folder / "w.npz")["w"]


@pytest.mark.parametrize(
    "read",
    [
        lambda net, _: tfutil.run(net.vars)["w"],
        lambda net, _: backend.get_value(net.vars)["w"],
        lambda net, _: tfutil.blend(other(0.0), net, 1).get_var("w"),
        through_checkpoint,
    ],
)
def test_a_read_waits_for_the_end_of_a_write(pool, read, tmp_path):
    net = scaling()
    with claims.claim(writes=net.vars.values()):
        net.set_var("w", 2.0)
        future = start_and_stall(pool, lambda: read(net, tmp_path))
        assert not future.done()
        net.set_var("w", 3.0)
    assert future.result(PATIENCE) == 3


def test_readers_share_but_do_not_pass_a_waiting_writer(pool):
    thing, order = object(), []

    def take(label, **use):
        with claims.claim(**use):
            order.append(label)

    with claims.claim(reads=[thing]):
        pool.submit(take, "beside", reads=[thing]).result(PATIENCE)
        writer = start_and_stall(pool, lambda: take("writer", writes=[thing]))
        reader = pool.submit(take, "reader", reads=[thing])
        pool.submit(take, "unrelated", writes=[object()]).result(PATIENCE)
        take("nested", writes=[thing])
    writer.result(PATIENCE), reader.result(PATIENCE)
    assert order == ["beside", "unrelated", "nested", "writer", "reader"]


def test_threads_that_would_wait_for_each_other_get_an_error(pool):
    thing = object()

    def read_then_write():
        with claims.claim(reads=[thing]), claims.claim(writes=[thing]):
            return "done"

    with claims.claim(reads=[thing]):
        future = start_and_stall(pool, read_then_write)
        with pytest.raises(tfutil.Error, match="wait for each other"):
            read_then_write()
    assert future.result(PATIENCE) == "done"
