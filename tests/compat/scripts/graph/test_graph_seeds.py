import numpy as np
import pytest
from program_support import assert_program_parity

DRAWS = {
    "uniform": lambda tf, seed: tf.random_uniform([40], seed=seed),
    "integers": lambda tf, seed: tf.random_uniform([40], 0, 99, tf.int32, seed),
    "normal": lambda tf, seed: tf.random_normal([40], seed=seed),
    "truncated": lambda tf, seed: tf.truncated_normal([40], seed=seed),
    "shuffle": lambda tf, seed: tf.random_shuffle(tf.range(40), seed),
    "classes": lambda tf, seed: tf.multinomial(tf.zeros([1, 9]), 40, seed),
    "gamma": lambda tf, seed: tf.random_gamma([40], 2.0, seed=seed),
    "poisson": lambda tf, seed: tf.random_poisson(5.0, [40], seed=seed),
    "crop": lambda tf, seed: tf.random_crop(tf.range(10**6), [2], seed),
    "dropout": lambda tf, seed: tf.nn.dropout(tf.ones([60]), rate=0.5, seed=seed),
    "glorot": lambda tf, seed: tf.glorot_normal_initializer(seed)([5, 8]),
    "orthogonal": lambda tf, seed: tf.orthogonal_initializer(seed=seed)([5, 8]),
}


@pytest.mark.parametrize("graph_seed", [None, 3])
def test_the_same_draws_are_equal_as_in_tensorflow(graph_seed):
    def program(tf):
        tf.set_random_seed(graph_seed)
        ops = [draw(tf, seed) for draw in DRAWS.values() for seed in (7001, 7001, 8001, None, None)]
        runs = []
        for _ in range(2):
            with tf.Session() as session:
                runs += [session.run(ops), session.run(ops)]
        by_kind = (
            [x for run in runs for x in run[start : start + 5]] for start in range(0, len(ops), 5)
        )
        return [np.array([[np.array_equal(a, b) for a in xs] for b in xs]) for xs in by_kind]

    assert_program_parity(program)
