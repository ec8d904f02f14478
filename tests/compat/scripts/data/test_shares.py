"""What each rank reads. No rank sends a message for that, so one process can play them in turn."""

import random

import numpy as np
import pytest
from program_support import run_program

from torchtfutil.compat.scripts.data import datasets, iterators, queues, readers, stages

RANKS = 3


@pytest.fixture
def on_ranks(monkeypatch):
    def play(program):
        results = []
        for rank in range(RANKS):
            for module in (datasets, iterators, queues, readers, stages):
                monkeypatch.setattr(module, "get_world_size", lambda: RANKS)
                monkeypatch.setattr(module, "get_rank", lambda rank=rank: rank, raising=False)
            results.append(run_program(program))
        return results

    return play


def steps(tf, fetches, limit=100):
    found, coordinator = [], tf.train.Coordinator()
    with tf.Session() as session:
        session.run(tf.local_variables_initializer())
        tf.train.start_queue_runners(session, coordinator)
        with coordinator.stop_on_exception():
            while len(found) < limit:
                found.append(session.run(fetches))
        coordinator.request_stop()
        coordinator.join()
    return found


def read(tf, dataset, limit=100):
    return steps(tf, dataset.make_one_shot_iterator().get_next(), limit)


# Each keeps the elements, which are numbers below 100, or drops some.
STEPS = [
    lambda tf, x: x.map(lambda y: y + 0),
    lambda tf, x: x.shuffle(7),
    lambda tf, x: x.prefetch(2),
    lambda tf, x: x.cache(),
    lambda tf, x: x.batch(4).unbatch(),
    lambda tf, x: x.filter(lambda y: y % 5 > 0),
    lambda tf, x: x.skip(2),
    lambda tf, x: x.flat_map(lambda y: tf.data.Dataset.range(y, y + 1).shuffle(1)),
    lambda tf, x: x.enumerate().map(lambda _, y: y),
]


@pytest.mark.parametrize("seed", range(12))
def test_shares_are_disjoint_and_end_together(on_ranks, seed):
    draws = random.Random(seed)
    count, chosen = draws.randrange(20, 30), draws.choices(range(len(STEPS)), k=4)

    def program(tf):
        dataset = tf.data.Dataset.range(count)
        for index in chosen:
            dataset = STEPS[index](tf, dataset)
        return read(tf, dataset.shuffle(5).batch(2))

    total = len(np.concatenate(run_program(program)))
    shares = on_ranks(program)
    assert len({tuple(map(len, each)) for each in shares}) == 1
    seen = np.concatenate([np.concatenate(each) for each in shares])
    # After a shuffle, `skip` and then `filter` leave a number of elements that is up to chance.
    slack = 2 * chosen.count(6) * (5 in chosen)
    assert len(set(seen)) == len(seen) and abs(len(seen) - total // RANKS * RANKS) <= slack * RANKS


def test_zipped_datasets_stay_aligned_and_each_image_is_parsed_once(on_ranks):
    parsed = []

    def parse(x):
        parsed.append(int(x))
        return x

    def program(tf):
        data = tf.data.Dataset
        images = data.range(10).map(lambda x: tf.py_func(parse, [x], tf.int64))
        pairs = data.zip((images, data.range(10**9))).shuffle(99).repeat()
        mixed = data.zip((data.range(20).batch(2), data.range(0, 20, 2).map(tf.identity)))
        return read(tf, pairs, 10), read(tf, mixed.repeat(), 10)

    for pairs, mixed in on_ranks(program):
        assert sorted(pairs) == [(each, each) for each in range(10)]  # in three passes
        assert sorted((x[0], y) for x, y in mixed) == [(each, each) for each in range(0, 20, 2)]
    assert sorted(parsed) == sorted([*range(10)] * RANKS)


def test_a_set_of_one_batch_can_be_repeated(on_ranks):
    shares = on_ranks(lambda tf: read(tf, tf.data.Dataset.range(4).batch(4, True).repeat(), 2))
    assert np.array(shares).tolist() == [[[0, 1, 2, 3]] * 2] * RANKS


def test_one_pass_in_order_is_whole_unless_it_trains(on_ranks):
    def program(tf):
        dataset, options = tf.data.Dataset.range(6), tf.data.Options()
        x = tf.cast(dataset.make_one_shot_iterator().get_next(), tf.float32)
        options.experimental_distribute.auto_shard = False
        whole = [
            dataset,
            dataset.repeat(2).with_options(options),
            dataset.repeat(6).shard(RANKS, 0),
        ]
        return steps(tf, tf.gradients(x * x / 2, x)[0]), [len(read(tf, each)) for each in whole]

    assert on_ranks(program) == [([rank, rank + 3], [6, 12, 12]) for rank in range(RANKS)]


def test_queues_deal_files_or_their_records(on_ranks, tmp_path):
    (tmp_path / "lines").write_text("\n".join(map(str, range(13))))

    def program(tf):
        files = tf.train.string_input_producer([str(tmp_path / "lines")], 1)
        lines = [tf.TextLineReader().read(files)[1] for _ in range(2)]
        (number,) = tf.train.slice_input_producer([np.arange(13)], 1)
        batches = [tf.train.batch_join([[x] for x in lines], 2), tf.train.batch([number], 2, 3)]
        return steps(tf, batches)

    for seen in np.moveaxis(np.array(on_ranks(program)), 2, 0):
        assert seen.shape == (RANKS, 2, 2) and len(np.unique(seen)) == 12
