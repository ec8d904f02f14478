"""Whole TensorFlow 1 programs on a GPU, against the same programs on the CPU."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import simulated_ranks
import torch
import torch.distributed as dist
from program_support import run_program, stand_in
from support import assert_close, randn
from tensorboard.compat.proto.summary_pb2 import Summary

import torchtfutil as tfutil
from torchtfutil.base import modes, process_group
from torchtfutil.base.structures import leaves
from torchtfutil.base.transfers import Download
from torchtfutil.compat.scripts.graph import equal_variables, program_devices
from torchtfutil.compat.scripts.graph.host_calls import host_operation
from torchtfutil.compat.scripts.train.rank_averages import averaged
from torchtfutil.state import session as sessions

IMAGES, LABELS = randn(8, 4, 4, 2), np.int64([0, 1, 2, 0, 2, 1, 1, 0])


def on(device, program, *args):
    with tfutil.create_session({"device": device}):
        return run_program(lambda tf: program(tf, *args))


def assert_alike(got, expected):
    for index, pair in enumerate(zip(leaves(got), leaves(expected), strict=True)):
        assert np.asarray(pair[0]).dtype == np.asarray(pair[1]).dtype
        assert_close(*pair, 1e-4, f"result {index}")


def figures(summary):
    return [[x.simple_value, x.histo.sum] for x in Summary.FromString(summary).value]


def classifier(tf, folder, watch=nullcontext):
    """The last of its steps runs under `watch`."""
    data = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).map(lambda x, y: (x * 2, y))
    images, labels = data.repeat().batch(4).make_one_shot_iterator().get_next()
    is_training, gain = tf.placeholder(tf.bool, []), tf.placeholder(tf.float32)
    start = tf.constant_initializer(randn(3, 3, 2, 3))
    y = tf.layers.conv2d(images, 3, 3, use_bias=False, kernel_initializer=start)
    y = tf.layers.batch_normalization(y, training=is_training)
    y = tf.image.resize_nearest_neighbor(tf.tanh(y), tf.shape(y)[1:3] * 2)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, tf.reduce_mean(y, [1, 2]))
    count = tf.train.get_or_create_global_step()
    rate = tf.train.exponential_decay(gain, count, 2, 0.5, staircase=True)
    rate *= tf.train.piecewise_constant(count, [1, 5], [1.0, 0.5, 0.25])
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        step = tf.train.AdamOptimizer(rate).minimize(loss, count)
    with tf.control_dependencies([step]):
        step = tf.train.ExponentialMovingAverage(0.9, count).apply(tf.trainable_variables())
    tf.summary.scalar("loss", loss), tf.summary.scalar("rate", rate), tf.summary.histogram("y", y)
    fetches, saver = [step, tf.summary.merge_all(), loss, y, count], tf.train.Saver()
    feeds = {is_training: True, gain: 0.1}
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(fetches, feeds)
        path = saver.save(session, str(folder / "model"))
        session.run(fetches, feeds)
        saver.restore(session, path)  # which the host's copies of counters must notice
        session.run(fetches, feeds)
        with watch() as seen:
            _, summary, *results = session.run(fetches, feeds)
        values = session.run(tf.global_variables())
        return [figures(summary), results, values], seen, session.device


@pytest.mark.parametrize("kind", ["gpu", "mps"])
def test_a_program_with_pipeline_optimizer_summaries_and_saver(request, kind, tmp_path):
    device = request.getfixturevalue(kind)
    results, _, used = on(device, classifier, tmp_path)
    assert used == device
    assert_alike(results, on_cpu(classifier, tmp_path)[0])


class CpuOnly:
    """`tf`, with sessions that ask for no GPU."""

    def __init__(self, tf):
        self._tf = tf

    def __getattr__(self, name):
        return getattr(self._tf, name)

    def Session(self):
        return self._tf.Session(config=self._tf.ConfigProto(device_count={"GPU": 0}))


def on_cpu(program, *args):
    return run_program(lambda tf: program(CpuOnly(tf), *args))


def test_a_training_step_waits_once(gpu, waits, tmp_path):
    assert len(found := on(gpu, classifier, tmp_path, waits)[1]) <= 1, found


def test_a_session_without_gpus_never_touches_one(gpu, logged, tmp_path):
    with tfutil.create_session({"device": gpu}), logged() as log:
        assert on_cpu(classifier, tmp_path)[2].type == "cpu"
    assert not any(vars(log).values())


def test_a_session_without_gpus_reaches_ranks_that_have_joined_with_one(gpu, monkeypatch, request):
    if gpu.type != "sim":
        pytest.skip("needs --gpu sim")
    simulated_ranks.install()
    dist.init_process_group(simulated_ranks.NAME, store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    equal_variables._equalize({((), "w"): (w := torch.ones(2))}, {}, w.device)
    monkeypatch.setattr(process_group, "get_world_size", lambda: 2)  # the other adds nothing
    (mean,), settings = averaged([w], [0.25])
    assert mean.is_cpu and (mean.tolist(), settings) == ([0.5, 0.5], [0.25])


@pytest.mark.parametrize("is_gpu", [True, False])
def test_the_device_option_of_run_holds_for_every_session(gpu, is_gpu, monkeypatch):
    monkeypatch.setattr(program_devices, "_Option", type("Own", (program_devices._Option,), {}))
    monkeypatch.setattr(sessions, "_Process", type("Own", (), {"session": None}))
    wanted, other = (gpu, torch.device("cpu"))[:: 1 if is_gpu else -1]
    monkeypatch.setattr(sessions.Session, "device", other)  # what a session would choose itself
    tf, tflib = stand_in(), stand_in("dnnlib.tflib")
    with modes.holding(sessions._entered, None), tf.Graph().as_default():
        program_devices.choose(wanted.type)
        made = [tf.Session(), tflib.create_session()]
        tflib.init_tf()
        made.append(tf.get_default_session())
        made[-1].close()
        assert {each.device for each in (*made, tfutil.get_default_session())} == {wanted}
        assert tf.test.is_gpu_available() == is_gpu
        assert CpuOnly(tf).Session().device.type == "cpu"


def two_towers(tf, watch=nullcontext):
    """In the manner of NVIDIA's loops. The first step overflows."""
    tflib, lod, rate = stand_in("dnnlib.tflib"), *(tf.placeholder(tf.float32, []) for _ in "ab")
    batch, nets, losses = tf.placeholder(tf.float32, [2, 4, 3]), [], []

    with tf.Session() as session:
        settings = {"use_loss_scaling": True, "loss_scaling_init": 126, "epsilon": 0.1}
        optimizer = tflib.Optimizer("T", learning_rate=rate, loss_scaling_dec=60, **settings)
        for index in range(2):
            with tf.device(f"/gpu:{index}"):
                nets.append(
                    net := nets[0].clone("copy") if nets else tflib.Network("N", "two_levels.build")
                )
                with tf.control_dependencies([tf.assign(net.find_var("lod"), lod)]):
                    y = net.get_output_for(x := batch[index])
                    penalty = tf.reduce_sum(tf.square(tf.gradients(y, x)[0]))
                    losses.append(tflib.autosummary.autosummary("L", tf.reduce_sum(y) + penalty))
                optimizer.register_gradients(losses[-1] * 100, net.trainables)
        average = nets[0].clone("average")
        step = [optimizer.apply_updates(), average.setup_as_moving_average_of(nets[0], 1 - rate)]
        for level in (0, 0, 2, 0, 2):
            with watch() as seen:
                found = session.run([losses, step], {batch: randn(2, 4, 3), lod: level, rate: 0.1})
        scale = session.run(optimizer.get_loss_scaling_var("/gpu:1"))
        return [found[0], scale, [net.get_var("w") for net in (*nets, average)]], seen


def test_two_towers_of_dnnlib_step_as_on_the_cpu(gpu, waits):
    (results, found), expected = on(gpu, two_towers, waits), on_cpu(two_towers)[0]
    assert_alike(results, expected)
    assert 66 < results[1] < 67
    assert np.abs(results[2][0].ravel() - np.cos(np.arange(9))).max() > 0.1
    assert len(found) <= min(2, torch.get_device_module(gpu).device_count()), found  # one a GPU


def test_each_tower_runs_on_its_gpu(gpu):
    def program(tf):
        x, towers, places = tf.placeholder(tf.float32, [None, 3]), [], {}
        w = tf.Variable(randn(3))
        for number in range(3):
            with tf.device(f"/gpu:{number}"):
                towers.append((tf.sin(x * w) + tf.ones_like(x) + sum(towers)) * x)
                host_operation("Look", partial(look, places, number), towers[-1])
        with tf.Session() as session:
            session.run(w.initializer)
            looks = [x for x in tf.get_default_graph().get_operations() if "Look" in x.name]
            results = session.run([towers, tf.gradients(towers, w), looks], {x: randn(2, 3)})
            return results[:2], places, tf.config.experimental.list_physical_devices("GPU")

    def look(places, number, state, x):
        places[number] = x.device

    (results, places, listed), count = on(gpu, program), torch.get_device_module(gpu).device_count()
    assert places == {k: torch.device(gpu.type, k % count) for k in range(3)}
    assert len(listed) == count
    assert_alike(results, on_cpu(program)[0])


def test_towers_draw_numbers_of_their_own_after_a_seed(gpu):
    def program(tf):
        draws = []
        for number in range(2):
            with tf.device(f"/gpu:{number}"):
                draws.append(tf.random_normal([3]))
        torch.manual_seed(1)  # as `tf.set_random_seed` does for the ops of networks
        with tf.Session() as session:
            return np.array([session.run(draws) for _ in range(2)])

    draws = on(gpu, program)
    assert len(np.unique(draws)) == 12
    np.testing.assert_array_equal(on(gpu, program), draws)


@pytest.mark.parametrize(
    ("kind", "dtype", "ids"), [("gpu", "float32", [1, -1, 3, 1]), ("mps", "float64", [1, 1])]
)
def test_a_sparse_step_changes_only_the_rows_that_were_looked_up(request, kind, dtype, ids):
    def program(tf):
        table, at = tf.Variable(np.zeros([3, 2], dtype)), tf.placeholder(tf.int32, [None])
        step = tf.train.GradientDescentOptimizer(1).minimize(tf.nn.embedding_lookup(table, at))
        with tf.Session() as session:
            session.run(table.initializer)
            return session.run([step, table], {at: ids})[1]

    assert_close(on(request.getfixturevalue(kind), program), [[0, 0], [-2, -2], [0, 0]])


def test_small_feeds_give_what_the_gpu_would_for_an_index_out_of_range(gpu):
    def program(tf):
        at = tf.placeholder(tf.int32, [3])
        ys = tf.gather([1.0, 2], at), tf.unsorted_segment_sum([1.0, 2, 3], at, 2)
        with tf.Session() as session:
            return session.run(ys[: 1 if gpu.type == "mps" else 2], {at: [1, 7, -1]})

    for got, expected in zip(on(gpu, program), [[2, 0, 0], [0, 1]], strict=False):
        assert_close(got, expected)


def test_an_orthogonal_start_needs_no_decomposition_on_mps(mps, logged):
    def program(tf):
        w = tf.get_variable("w", [3, 3], initializer=tf.orthogonal_initializer(seed=1))
        with tf.Session() as session:
            return session.run([w.initializer, w])[1]

    with logged() as log:
        w = on(mps, program)
    assert_close(w @ w.T, np.eye(3))
    assert not [name for name, _ in log.calls if "qr" in name]


def test_a_write_that_torch_does_not_count_is_seen_by_the_next_run(gpu):
    def program(tf):
        with tf.Session() as session:
            net = stand_in("dnnlib.tflib").Network("N", "two_levels.build")
            y, lod = net.get_output_for(tf.ones([1, 3])), net.find_var("lod")
            first = session.run(y)
            session.state.value_of(lod).data.fill_(1)
            return first[0], session.run(y)[0]

    sums = np.cos(np.arange(9)).reshape(3, 3).sum(0)
    assert_close(on(gpu, program), [np.tanh(sums), np.sin(sums)])


def test_a_count_that_another_thread_makes_during_a_wait_is_not_lost(gpu, monkeypatch):
    def program(tf):
        count = tf.Variable(0)
        step, rate = count.assign_add(1), tf.cond(count > 5, lambda: 1.0, lambda: 2.0)

        def wait(download):
            monkeypatch.undo()
            session.state.memory_of(count).add_(10)
            return download.wait()

        with tf.Session() as session:
            session.state.memory_of(count).fill_(3)
            monkeypatch.setattr(Download, "wait", wait)
            session.run(rate)
            return session.run(step)

    assert on(gpu, program) == 14


def test_float64_variables_of_a_program_stay_on_the_host(mps):
    def program(tf):
        x, total = tf.placeholder(tf.float32, [3]), tf.Variable(np.full(3, 1e9))
        step = tf.train.MomentumOptimizer(1e-3, 0.5).minimize(total * tf.cast(x, tf.float64))
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            session.run(step, {x: [1, 2, 3]})
            return session.run(total) - 1e9

    assert_close(on(mps, program), [-1e-3, -2e-3, -3e-3], 1e-4)


def test_a_bad_summary_fails_its_run(gpu):
    def program(tf):
        x = tf.placeholder(tf.float32)
        with tf.Session() as session, pytest.raises(tf.errors.InvalidArgumentError, match="Nan"):
            session.run(tf.summary.merge([tf.summary.histogram("h", x)]), {x: [np.nan] * 20})

    on(gpu, program)
