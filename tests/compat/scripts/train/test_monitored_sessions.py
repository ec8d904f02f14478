"""Monitored sessions, their hooks and the Supervisor, against TensorFlow."""

import glob
import logging
import os
import tempfile
import threading

import numpy as np
import pytest
from program_support import assert_program_parity, run_program

from torchtfutil.base.errors import Error


def model(tf):
    w, step = tf.Variable(4.0, name="w"), tf.train.get_or_create_global_step()
    tf.Variable(1, name="local", collections=[tf.GraphKeys.LOCAL_VARIABLES])
    tf.summary.scalar("five", 5.0)
    return w, step, tf.train.GradientDescentOptimizer(0.1).minimize(w * w, step)


def logged(tf, folder):
    paths = sorted(glob.glob(f"{folder}/events.*"))
    events = [each for path in paths for each in tf.train.summary_iterator(path)]
    statuses = [(x.step, x.session_log.status) for x in events if x.HasField("session_log")]
    return statuses, [(x.step, v.tag) for x in events for v in x.summary.value]


def test_training_stops_saves_and_resumes(tmp_path):
    def program(tf):
        folder, seen = tempfile.mkdtemp(dir=tmp_path), []
        for _ in range(2):
            with tf.Graph().as_default():
                w, _, train = model(tf)
                last = tf.train.FinalOpsHook(w)
                with tf.train.MonitoredTrainingSession(
                    checkpoint_dir=folder,
                    hooks=[tf.train.StopAtStepHook(5), last],
                    save_checkpoint_steps=2,
                    save_summaries_steps=3,
                    log_step_count_steps=0,
                ) as session:
                    while not session.should_stop():
                        session.run(train)
                    with pytest.raises(RuntimeError):
                        session.run(w)
                seen.append(last.final_ops_values)
        tf.summary.FileWriterCache.clear()
        files = sorted(each for each in os.listdir(folder) if not each.startswith("events"))
        statuses, summaries[:] = logged(tf, folder)
        return seen, files, statuses

    summaries = []  # ours: TensorFlow's hook races with the step, and is sometimes one early
    assert_program_parity(program)
    assert summaries == [(step, "five") for step in (1, 4, 6, 9)]


@pytest.mark.parametrize("ending", ["data", "mistake", "nan"])
def test_the_order_of_a_hooks_calls(ending):
    def program(tf):
        x, w, calls = tf.placeholder(tf.float32, []), tf.Variable(2.0), []

        class Hook(tf.train.SessionRunHook):
            def begin(self):
                self.product = x * w

            def after_create_session(self, session, coord):
                calls.append(session.run(w))

            def before_run(self, context):
                return tf.train.SessionRunArgs({"product": self.product})

            def after_run(self, context, values):
                calls.append(values.results)

            def end(self, session):
                calls.append("end")

        fed = iter([1, 2, np.nan if ending == "nan" else 3])
        hooks = [tf.train.FeedFnHook(lambda: {x: next(fed)}), tf.train.NanTensorHook(x), Hook()]
        scaffold = tf.train.Scaffold(init_fn=lambda _, session: w.load(10, session))
        try:
            with tf.train.SingularMonitoredSession(hooks, scaffold) as session:
                while not session.should_stop():
                    calls.append(session.run([x]))
                    if ending == "mistake":
                        session.run(w, {x: 1})
        except RuntimeError as error:
            calls.append(type(error).__name__)
        return calls, tf.get_default_graph().finalized

    assert_program_parity(program)


def test_the_plain_session_is_where_programs_look_for_it():
    def program(tf):
        with tf.train.MonitoredSession() as session:
            return type(session._sess._sess._sess._sess).__name__

    assert_program_parity(program)


def test_tensors_are_logged(caplog, monkeypatch):
    def program(tf):
        _, _, train = model(tf)
        hook = tf.train.LoggingTensorHook({"w": "w"}, 2, formatter=lambda x: f"{x['w']:.2f}")
        with tf.train.MonitoredSession(hooks=[hook]) as session:
            for _ in range(3):
                session.run(train)

    monkeypatch.setattr(logging.getLogger("tensorflow"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("tensorflow"), "propagate", False)
    with caplog.at_level(logging.INFO, "tensorflow"):
        run_program(program)
    assert caplog.messages == ["3.20", "2.05"]  # after the first and the third step


def test_a_supervisor_initializes_or_restores(tmp_path):
    def program(tf):
        folder, seen = tempfile.mkdtemp(dir=tmp_path), []
        for _ in range(2):
            with tf.Graph().as_default():
                w, _, train = model(tf)
                boss = tf.train.Supervisor(
                    logdir=folder,
                    save_summaries_secs=0,
                    save_model_secs=0,
                    init_fn=lambda _: seen.append("new"),
                    summary_writer=tf.summary.FileWriter(folder, filename_suffix=str(len(seen))),
                )
                with boss.managed_session() as session:
                    session.run(train)
                    boss.summary_computed(session, session.run(boss.summary_op))
                    boss.saver.save(session, boss.save_path, boss.global_step)
                    seen.append([session.run([w, "local:0"]), boss.should_stop()])
                    raise tf.errors.OutOfRangeError(None, None, "the data has run out")
                seen.append(boss.should_stop())
        return seen, logged(tf, folder)

    assert_program_parity(program)


def test_a_supervisor_reports_errors():
    def program(tf):
        w, _, _ = model(tf)
        with pytest.raises(KeyError), tf.train.Supervisor().managed_session():
            raise KeyError
        with pytest.raises(RuntimeError, match="not initialized: global_step"):
            tf.train.Supervisor(init_op=w.initializer).prepare_or_wait_for_session()

    assert_program_parity(program)


def test_timed_checkpoints_hold_one_steps_values(tmp_path):
    def program(tf):
        w, _, train = model(tf)
        tf.summary.scalar("slope", tf.gradients(w * w, w)[0])
        saver, saves = tf.train.Saver(max_to_keep=None), threading.Semaphore(0)
        save, saver.save = saver.save, lambda *x, **k: (save(*x, **k), saves.release())
        options = {"save_model_secs": 0.002, "save_summaries_secs": 0.002}
        boss = tf.train.Supervisor(logdir=str(tmp_path), saver=saver, **options)
        with boss.managed_session() as session:
            for _ in range(5):
                session.run(train)
                assert saves.acquire(timeout=60)
        assert {"five", "slope"} <= {tag for _, tag in logged(tf, tmp_path)[1]}
        paths = [str(each).removesuffix(".index") for each in tmp_path.glob("*.index")]
        return [[tf.train.load_variable(x, name) for name in ("w", "global_step")] for x in paths]

    values, steps = np.transpose(run_program(program))
    np.testing.assert_allclose(values, 4 * 0.8**steps, rtol=1e-5)


def test_a_worker_of_a_cluster_is_refused():
    with pytest.raises(Error, match="torchrun"):
        run_program(lambda tf: tf.train.MonitoredTrainingSession(is_chief=False))
