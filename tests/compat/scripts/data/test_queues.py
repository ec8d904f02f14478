"""Queues, readers and their runners against TensorFlow."""

import threading

import numpy as np
import pytest
from program_support import assert_program_parity, run_program


def run_to_end(tf, fetches, limit=200):
    found, coordinator = [], tf.train.Coordinator()
    with tf.Session() as session:
        session.run(tf.local_variables_initializer())
        threads = tf.train.start_queue_runners(session, coordinator)
        with coordinator.stop_on_exception():
            while len(found) < limit:
                found.append(session.run(fetches))
        coordinator.request_stop()
        coordinator.join(threads, stop_grace_period_secs=10)
    return found


def test_a_queue_by_hand():
    def program(tf):
        queue = tf.FIFOQueue(9, [tf.float32, tf.string], [[2], []], names=["x", "s"])
        with tf.Session() as session:
            session.run(queue.enqueue({"x": [1, 2], "s": "a"}))
            session.run(queue.enqueue_many({"x": np.ones([4, 2]), "s": list("bcde")}))
            found = [session.run(each) for each in (queue.dequeue(), queue.dequeue_many(2))]
            session.run(queue.close())
            with pytest.raises(tf.errors.CancelledError):
                session.run(queue.enqueue({"x": [1, 2], "s": "a"}))
            with pytest.raises(tf.errors.OutOfRangeError):
                session.run(queue.dequeue_many(3))
            found.append(session.run([queue.size(), queue.is_closed()]))
            return found, session.run(queue.dequeue_up_to(3))

    assert_program_parity(program)


@pytest.mark.parametrize("is_short", [False, True])
def test_batches_of_a_producer(is_short):
    def program(tf):
        x, name = tf.train.slice_input_producer([np.eye(5), list("abcde")], 2, shuffle=False)
        tensors = {"x": x, "name": name, "ragged": tf.range(tf.argmax(x))}
        options = {"dynamic_pad": True, "allow_smaller_final_batch": is_short}
        batch = tf.train.batch(tensors, 4, capacity=2, **options)
        names = [each.name for each in tf.local_variables()]
        return names, str(batch["x"].shape.as_list()), run_to_end(tf, batch)

    assert_program_parity(program)


def test_shuffled_batches_hold_each_element_once_an_epoch():
    def program(tf):
        queue = tf.train.range_input_producer(30, num_epochs=2)
        sources = [[queue.dequeue_many(3)] for _ in range(2)]
        batch = tf.train.shuffle_batch_join(sources, 6, 20, 10, enqueue_many=True)
        found = np.ravel(run_to_end(tf, batch))
        assert list(found[:30]) != sorted(found[:30])
        return np.sort(found)

    assert_program_parity(program)


def test_readers(tmp_path):
    paths = [str(tmp_path / name) for name in "ab"]

    def program(tf):
        for path in paths:
            with tf.io.TFRecordWriter(path) as writer:
                writer.write(b"one\ntwo"), writer.write(b"three\n")
        readers = [
            tf.WholeFileReader(),
            tf.TFRecordReader(),
            tf.TextLineReader(skip_header_lines=1),
            tf.FixedLengthRecordReader(10, 3, 4, hop_bytes=7),
        ]
        found = []
        for reader in readers:
            queue = tf.train.string_input_producer(paths, num_epochs=1, shuffle=False)
            found.append(reader.read(queue))
        queue = tf.train.string_input_producer(paths, num_epochs=1, shuffle=False)
        found.append(tf.TFRecordReader().read_up_to(queue, 3))
        return [[list(x) for x in run_to_end(tf, list(each))] for each in found]

    assert_program_parity(program)


def test_ops_with_one_seed_stay_in_step_in_threads():
    def program(tf):
        draws = [tf.random_uniform([], seed=5) for _ in range(2)]
        found = np.array(run_to_end(tf, tf.train.batch(draws, 20, num_threads=4), 5))
        assert (found[:, 0] == found[:, 1]).all() and len(np.unique(found)) == 100

    run_program(program)


def test_a_runners_error_reaches_the_program():
    def program(tf):
        queue = tf.train.string_input_producer(["/no/such/file"])
        batch = tf.train.batch([tf.WholeFileReader().read(queue)[1]], 2)
        with pytest.raises(tf.errors.NotFoundError, match="/no/such/file"):
            run_to_end(tf, batch)
        with tf.Session() as session, pytest.raises(tf.errors.NotFoundError):
            threads = tf.train.start_queue_runners()
            session.run(batch)
        for thread in threads:
            thread.join(10)
        assert threads and not any(each.is_alive() for each in threads)

    run_program(program)


def test_a_coordinator_reports_the_first_error_and_late_threads():
    def program(tf):
        coordinator, calls = tf.train.Coordinator(), []

        def count():
            calls.append(0)
            if len(calls) == 3:
                raise KeyError("third")

        tf.train.LooperThread.loop(coordinator, 0.001, count)
        with pytest.raises(KeyError, match="third"):
            coordinator.join()
        coordinator.clear_stop()
        release = threading.Event()
        (late := threading.Thread(target=release.wait)).start()
        coordinator.request_stop(tf.errors.OutOfRangeError(None, None, "end"))
        try:
            with pytest.raises(RuntimeError, match="still running"):
                coordinator.join([late], stop_grace_period_secs=0)
        finally:
            release.set()
        return len(calls), coordinator.joined

    assert_program_parity(program)
