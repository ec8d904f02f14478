"""`tf.data` against TensorFlow, and what becomes of its threads."""

import gc
import gzip
import random
import threading
import time
from collections import namedtuple

import numpy as np
import pytest
from program_support import assert_program_parity, run_program

from torchtfutil.compat.scripts.graph import tf_errors

ROWS = np.arange(42, dtype=np.float32).reshape(7, 2, 3)
Pair = namedtuple("Pair", "left right")


def drained(tf, session, following, limit=60):
    """The elements up to the end, with the name of each error in its place."""
    found = []
    while len(found) < limit:
        try:
            found.append(session.run(following))
        except tf.errors.OutOfRangeError:
            break
        except tf.errors.OpError as error:
            found.append(type(error).__name__)
    return found


def read(tf, dataset, feeds=None):
    iterator = tf.data.make_initializable_iterator(dataset)
    following = iterator.get_next()
    kinds = [
        (x.dtype.name, x.shape.ndims and [-1 if n is None else n for n in x.shape.as_list()])
        for x in tf.nest.flatten(following)
    ]
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(iterator.initializer, feeds)
        return str(kinds), drained(tf, session, following)


def uneven():
    for count in (2, 0, 3, 1):
        yield np.ones([count, 2]) * count, [b"a"] * count


def faulty(tf, data):
    return data.range(7).map(lambda x: tf.gather([5, 6, 7], x % 4))


PIPELINES = {
    "structures": lambda tf, data: (
        data.from_tensor_slices({"b": Pair(ROWS, list("abcdefg")), "a": np.arange(7)})
        .map(lambda x: [x["b"].left[::-1] * 2, {"n": x["a"], "k": 1.5}, x["b"].right])
        .batch(3)
    ),
    "counts": lambda tf, data: (
        data.range(20, 1, -2).skip(1).repeat(3).shard(2, 1).take(11).batch(4, True).unbatch()
    ),
    "edges": lambda tf, data: (
        data.range(3).skip(-1).repeat().concatenate(data.range(2).take(-1).repeat(0))
    ).concatenate(data.from_tensors(np.int64(4)).cache().repeat(2).prefetch(-1)),
    "zip": lambda tf, data: data.zip(
        (data.range(9).filter(lambda x: x % 3 > 0), {"x": data.from_tensor_slices(ROWS)})
    ).enumerate(5),
    "flat_map": lambda tf, data: data.range(4).flat_map(
        lambda x: data.range(x).map(lambda y: (x, y)).prefetch(2)
    ),
    "interleave": lambda tf, data: data.from_tensor_slices(np.int64([3, 0, 5, 2, 4, 1])).interleave(
        lambda x: data.range(x * 10, x * 11), 3, 2
    ),
    "padded": lambda tf, data: data.from_generator(uneven, (tf.int32, tf.string)).padded_batch(
        3, ([None, 3], [-1]), (9, "?")
    ),
    "generator": lambda tf, data: data.from_generator(range, tf.int64, [], args=[4]),
    "errors": lambda tf, data: data.zip((faulty(tf, data), data.range(9))).prefetch(3).batch(2),
    "ignored": lambda tf, data: data.zip((faulty(tf, data), data.range(9))).apply(
        tf.data.experimental.ignore_errors()
    ),
    "uneven": lambda tf, data: data.range(3).map(lambda x: tf.range(x)).batch(2),
    "fused": lambda tf, data: data.range(7).apply(
        tf.data.experimental.map_and_batch(lambda x: x * x, 3, drop_remainder=True)
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_gives_tensorflows_elements(name):
    assert_program_parity(lambda tf: read(tf, PIPELINES[name](tf, tf.data.Dataset)))


STEPS = [
    lambda x, n: x.take(5 * n),
    lambda x, n: x.skip(n),
    lambda x, n: x.repeat(n),
    lambda x, n: x.shard(n, n - 1),
    lambda x, n: x.prefetch(n),
    lambda x, n: x.concatenate(x.take(n)),
    lambda x, n: x.filter(lambda y: y % 4 < n),
    lambda x, n: x.map(lambda y: y + n, n),
    lambda x, n: x.batch(n, n == 3).map(lambda y: y[::-1]).unbatch(),
    lambda x, n: x.zip((x, x.skip(n))).map(lambda a, b: a + b),
    lambda x, n: x.interleave(lambda y: x.range(y % 4), n, 4 - n),
]


@pytest.mark.parametrize("seed", range(4))
def test_random_pipelines(seed):
    def program(tf):
        draws, dataset = random.Random(seed), tf.data.Dataset.range(11)
        for step in draws.choices(STEPS, k=5):
            dataset = step(dataset, draws.randint(1, 3))
        return read(tf, dataset)

    assert_program_parity(program)


def test_sparse_tensors_pass_and_summaries_stay_inside():
    def program(tf):
        def sparse(x):
            tf.summary.scalar("inner", x)
            return tf.SparseTensor(tf.reshape(x, [1, 1]), [2.0], [3])

        dataset = tf.data.Dataset.range(3).map(sparse).skip(1).map(tf.sparse.to_dense)
        return read(tf, dataset)[1], tf.summary.merge_all() is None

    assert_program_parity(program)


def test_arguments_are_fed_at_initialization():
    def program(tf):
        size, rows = tf.placeholder(tf.int64, []), tf.placeholder(tf.float32, [None, 2, 3])
        scale, labels = tf.placeholder(tf.float32, []), tf.Variable(np.arange(7))
        dataset = tf.data.Dataset.from_tensor_slices((rows, labels))
        dataset = dataset.map(lambda x, y: (x * (scale + 1), y), num_parallel_calls=2).batch(size)
        return read(tf, dataset, {size: 3, rows: ROWS, scale: 2})

    assert_program_parity(program)


def test_every_kind_of_iterator():
    def program(tf):
        first, second = tf.data.Dataset.range(3), tf.data.Dataset.range(10, 14)
        free = tf.data.Iterator.from_structure(tf.int64, [])
        once, handle = tf.data.make_one_shot_iterator(second), tf.placeholder(tf.string, [])
        chosen = tf.data.Iterator.from_string_handle(handle, tf.int64).get_next()
        with pytest.raises(TypeError):
            free.make_initializer(first.batch(2))
        with tf.Session() as session:
            found = drained(tf, session, free.get_next(), 1)
            handles = session.run([free.string_handle(), once.string_handle()])
            for dataset in (first, second, first):
                session.run(free.make_initializer(dataset))
                found += [session.run(chosen, {handle: each}) for each in handles]
            found.append(drained(tf, session, free.get_next()))
        with tf.Session() as session:
            return found, drained(tf, session, once.get_next())

    assert_program_parity(program)


def test_files(tmp_path):
    def program(tf):
        for name in "ab":
            with tf.io.TFRecordWriter(str(tmp_path / f"{name}.rec"), "GZIP") as writer:
                for count in range(3):
                    writer.write(name.encode() * count)
        (tmp_path / "text").write_bytes(b"one\r\n\ntwo\nthree")
        (tmp_path / "text.gz").write_bytes(gzip.compress(b"one\ntwo\n"))
        text, data = str(tmp_path / "text"), tf.data
        files = data.Dataset.list_files(str(tmp_path / "*.rec"), shuffle=False)
        datasets = [
            data.TFRecordDataset(files, "GZIP", num_parallel_reads=2),
            files.flat_map(lambda path: data.TFRecordDataset(path, "GZIP")),
            data.TFRecordDataset(text).take(1).apply(data.experimental.ignore_errors()),
            data.TextLineDataset([text, text]),
            data.TextLineDataset(text + ".gz", "GZIP"),
            data.FixedLengthRecordDataset(text, 4, 1, 2),
        ]
        return [read(tf, each) for each in datasets]

    assert_program_parity(program)


def test_shuffles_follow_tensorflows_rules_for_seeds():
    def program(tf):
        def orders(**options):
            dataset = tf.data.Dataset.range(25).shuffle(10, **options).repeat(2)
            return [np.reshape(read(tf, dataset)[1], [2, 25]) for _ in range(2)]

        found = []
        for options in ({}, {"seed": 3}, {"seed": 3, "reshuffle_each_iteration": False}):
            (a, b), (c, _) = orders(**options)
            assert sorted(a) == sorted(b) == list(range(25)) != list(a)
            assert (a < np.arange(25) + 10).all()
            found.append([(a == b).all(), (a == c).all()])
        return found

    assert run_program(program) == [[False, False], [False, True], [True, True]]


def test_a_mapped_function_is_traced_once_and_sees_live_variables():
    def program(tf):
        shift, calls = tf.Variable(1.0), []

        def moved(x):
            calls.append(x)
            return shift, tf.random_uniform([])

        dataset = tf.data.Dataset.range(9).map(moved)
        following = dataset.make_one_shot_iterator().get_next()
        with tf.Session() as session:
            session.run(shift.initializer)
            first = session.run(following)
            session.run(shift.assign(5.0))
            second = session.run(following)
        assert (len(calls), first[0], second[0]) == (1, 1, 5) and first[1] != second[1]

    run_program(program)


def test_slow_functions_run_in_threads_and_keep_their_order():
    def program(tf):
        names = set()

        def slow(x):
            names.add(threading.get_ident())
            time.sleep(0.002 * (1 + x % 2))
            return x

        dataset = tf.data.Dataset.range(21).map(lambda x: tf.py_func(slow, [x], tf.int64), 3)
        assert read(tf, dataset)[1] == list(range(21)) and len(names) == 4

    run_program(program)


def input_threads():
    return {each for each in threading.enumerate() if each.name == "torchtfutil-input"}


def have_ended(threads):
    for each in threads:
        each.join(10)
    return bool(threads) and not any(each.is_alive() for each in threads)


def test_prefetch_is_bounded_and_its_threads_end():
    def program(tf):
        made, others = [], input_threads()

        def endless():
            while True:
                made.append(0)
                yield 0

        dataset = tf.data.Dataset.from_generator(endless, tf.int32).prefetch(10**9).prefetch(2)
        iterator = dataset.make_initializable_iterator()
        with tf.Session() as session:
            session.run(iterator.initializer), session.run(iterator.get_next())
            first = input_threads() - others
            time.sleep(0.2)
            assert 1 <= len(made) < 1100
            session.run(iterator.initializer), session.run(iterator.get_next())
            assert have_ended(first)
            second = input_threads() - others
        assert have_ended(second)

    run_program(program)


def test_a_generators_failure_reaches_the_run_and_is_no_end():
    def program(tf, error):
        def failing():
            yield 1
            raise error

        dataset = tf.data.Dataset.from_generator(failing, tf.int32).prefetch(4)
        following = dataset.make_one_shot_iterator().get_next()
        session = tf.Session()
        assert session.run(following) == 1
        return session, following

    session, following = run_program(lambda tf: program(tf, KeyError("cat")))
    with pytest.raises(tf_errors.UnknownError, match="cat"):
        session.run(following)
    session, following = run_program(lambda tf: program(tf, KeyboardInterrupt()))
    for expected in (KeyboardInterrupt, tf_errors.AbortedError):
        with pytest.raises(expected):
            session.run(following)


def test_bad_arguments():
    def program(tf):
        data = tf.data.Dataset
        with pytest.raises(ValueError, match="make_initializable_iterator"):
            data.range(tf.placeholder(tf.int64, [])).make_one_shot_iterator()
        with pytest.raises(ValueError, match="must agree"):
            data.from_tensor_slices(([1, 2], [1]))
        with pytest.raises(ValueError, match="boolean"):
            data.range(2).filter(lambda x: x)
        with pytest.raises(tf.errors.InvalidArgumentError, match="batch_size must be at least 1"):
            read(tf, data.range(2).batch(0))
        with pytest.raises(tf.errors.InvalidArgumentError, match="No files"):
            read(tf, data.list_files("/no/such/*.png"))
        assert (
            read(tf, data.from_generator(uneven, (tf.int32, tf.string), ([2, 2], None)))[1][1:]
            == ["InvalidArgumentError"] * 3
        )

    run_program(program)


def test_a_failure_behind_a_prefetch_is_no_end():
    def program(tf):
        dataset = tf.data.Dataset.range(0, 5, 0).prefetch(1)
        following = dataset.make_one_shot_iterator().get_next()
        with tf.Session() as session:
            for _ in range(2):
                with pytest.raises((tf.errors.InvalidArgumentError, tf.errors.AbortedError)):
                    session.run(following)

    run_program(program)


def test_a_session_that_is_dropped_ends_its_threads():
    def program(tf):
        others, dataset = input_threads(), tf.data.Dataset.range(99).map(tf.square).prefetch(2)
        session = tf.Session()
        session.run(dataset.make_one_shot_iterator().get_next())
        threads = input_threads() - others
        del session
        gc.collect()
        assert have_ended(threads)

    run_program(program)
