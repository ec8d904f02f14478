"""dnnlib's Optimizer against a `tf.train` optimizer of real TensorFlow on the mean loss."""

import math

import numpy as np
import pytest
import torch
from program_support import run_in_tensorflow, run_program, stand_in
from support import assert_close, randn

import torchtfutil

SGD = "tf.train.GradientDescentOptimizer"
ADAM = {"learning_rate": 0.1, "beta1": 0.5, "epsilon": 0.1}
BATCHES = randn(3, 2, 2, 2, 4)  # by step, accumulation, tower and registration


@pytest.fixture
def tflib():
    return stand_in("dnnlib.tflib")


def model(tf, **options):
    return [tf.Variable(randn(4, seed=seed), **options) for seed in (1, 2)]


def loss_of(tf, variables, batch):
    """The second variable has no gradient."""
    return tf.reduce_sum(tf.sin(variables[0] * batch))


def bounded(tf):
    return {"constraint": lambda x: tf.clip_by_value(x, -0.4, 9.0)}


@pytest.mark.parametrize("kind", ["by name", "SimpleAdam", "subclass", "constraint"])
def test_towers_and_accumulation_step_along_the_mean_of_everything(tflib, kind):
    def variables_of(tf):
        return model(tf, **(bounded(tf) if kind == "constraint" else {}))

    def joined(tf):
        variables, batch = variables_of(tf), tf.placeholder(tf.float32)
        loss = loss_of(tf, variables, batch) / 8 + 0 * variables[1][0]
        step = tf.train.AdamOptimizer(**ADAM).minimize(loss)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for each in BATCHES:
                session.run(step, {batch: each})
            return session.run(variables)

    def program(tf):
        class Own(tf.train.AdamOptimizer):
            def apply_gradients(self, pairs):
                return super().apply_gradients(pairs)

        classes = {"SimpleAdam": "dnnlib.tflib.optimizer.SimpleAdam", "subclass": Own}
        chosen = classes.get(kind, "tf.train.AdamOptimizer")
        count, batch = tf.placeholder(tf.int32, []), tf.placeholder(tf.float32, [2, 2, 4])
        options = {"minibatch_multiplier": count, "report_mem_usage": True, **ADAM}
        optimizer, towers = tflib.Optimizer("T", chosen, use_loss_scaling=True, **options), []
        with tf.Session() as session:
            for index in range(2):
                with tf.device(f"/gpu:{index}"):
                    towers.append(variables_of(tf))
                    for part in range(2):
                        loss = loss_of(tf, towers[-1], batch[index, part])
                        optimizer.register_gradients(loss, dict(enumerate(towers[-1])))
            session.run(tf.variables_initializer([*towers[0], *towers[1]]))
            step = optimizer.apply_updates()
            for each in BATCHES.reshape(6, 2, 2, 4):
                session.run(step, {batch: each, count: 2})
            return session.run(towers)

    expected, (first, second) = run_in_tensorflow(joined), run_program(program)
    np.testing.assert_array_equal(first, second)
    for got, wanted in zip(first, expected, strict=True):
        assert_close(got, wanted)


def test_overflows_are_skipped_and_the_summary_has_the_scale_that_was_used(tflib):
    def program(tf):
        w, gain = tf.Variable(1.0, trainable=False), tf.placeholder(tf.float32, [])
        optimizer = tflib.Optimizer("A/B", SGD, 0.5, True, 4, 0.25, 2)  # as tfutil orders them
        optimizer.register_gradients(w * gain, vars=[w])
        with tf.Session() as session:
            session.run(w.initializer)
            step = optimizer.apply_updates()
            for each in (1, 1, math.inf, 1):
                session.run(step, {gain: each})
            one = tf.constant(1.0)
            scaled = optimizer.apply_loss_scaling(one), optimizer.undo_loss_scaling(one)
            values = session.run([w, optimizer.get_loss_scaling_var(""), *scaled])
            return values, torchtfutil.save_summaries(None)

    values, summaries = run_program(program)
    assert values == pytest.approx([-0.5, 2.75, 2**2.75, 2**-2.75])
    assert summaries == {
        "A.B/learning_rate": 0.5,
        "A.B/overflow_frequency": 0.25,
        "A.B/loss_scaling_log2": (4 + 4.25 + 4.5 + 2.5) / 4,
    }


def test_sharing_and_resetting_the_slots(tflib):
    def program(tf):
        w, settings = tf.Variable(0.0), ("tf.train.MomentumOptimizer", 1.0)
        first = tflib.Optimizer("First", *settings, momentum=0.5)
        second, idle = (tflib.Optimizer(x, *settings, share=first, momentum=0.5) for x in "AB")
        first.register_gradients(w * 4, [w])
        second.register_gradients(w * 1, [w])
        with tf.Session() as session:
            session.run(w.initializer)
            steps, seen = [x.apply_updates(allow_no_op=True) for x in (first, second, idle)], []
            for step in (*steps, None, steps[1]):
                second.reset_optimizer_state() if step is None else session.run(step)
                seen.append(session.run(w))
            return seen

    assert run_program(program) == [-4, -7, -7, -7, -8]


def test_mistakes_are_named(tflib):
    def program(tf):
        w, optimizer = tf.Variable([1.0]), tflib.Optimizer("T")
        with pytest.raises(ValueError, match="T has no gradients"):
            optimizer.apply_updates()
        with pytest.raises(ValueError, match="same settings"):
            tflib.Optimizer(learning_rate=2.0, share=optimizer)
        optimizer.register_gradients(w * w, [w])
        with tf.device("/gpu:1"), pytest.raises(ValueError, match="needs a clone"):
            optimizer.register_gradients(w * w, [w])
        with pytest.raises(TypeError, match="cannot also train torch tensors"):
            optimizer.register_gradients(torch.ones(()), [w])

    run_program(program)


@pytest.mark.parametrize("kind", [SGD, "torch.optim.SGD", "the stand-in's class"])
def test_given_torch_tensors_it_steps_at_once(tflib, kind):
    kind = kind if "." in kind else stand_in().train.GradientDescentOptimizer
    w, optimizer = torch.ones(2, requires_grad=True), tflib.Optimizer("T", kind, 0.25)
    optimizer.register_gradients(optimizer.apply_loss_scaling(w.square().sum()), {"w": w})
    assert optimizer.apply_updates() is True
    assert w.tolist() == [0.5, 0.5]


def test_nccl_and_memory_statistics():
    def program(tf):
        parts = []
        for index in range(3):
            with tf.device(f"/gpu:{index}"):
                parts.append(tf.constant([index, 2.0]))
        nccl = stand_in("tensorflow.python.ops.nccl_ops")
        sums, memory = nccl.all_sum(parts), tf.contrib.memory_stats.MaxBytesInUse()
        assert [x.device for x in sums] == [x.device for x in parts]
        with tf.Session(config=tf.ConfigProto(device_count={"GPU": 0})) as session:
            return session.run([sums, nccl.all_max(parts)[0], memory])

    sums, largest, memory = run_program(program)
    assert (np.array(sums).tolist(), largest.tolist()) == ([[3, 6]] * 3, [2, 2])
    assert (memory, memory.dtype) == (0, np.int64)
